"""The usable rows of a view on their way into another order, each with its number, rank and group."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial as bind
from typing import Any

import numpy as np
import pyarrow as pa

from tileknn.pipeline.dedup.sizes import BESIDE_BYTES, bucket_count, shuffling_bytes, slab_rows, stretches
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.shuffle.buckets import Bucket, Shuffle
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows
from tileknn.storage.sparse_matrix import COLUMN, Matrix, SparseMatrix
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import Batch, RecordType

# Gives the keys of some rows, from their values and from the other columns of their records.
KeyMaker = Callable[[Matrix, Mapping[str, Array]], Array]


@dataclass(frozen=True)
class RowRecords(RecordType):
    """The records of a view's rows. Those of sparse rows differ in length."""

    view: View
    beside: Mapping[str, Rows]  # The rows' `rank` and `group`, if they have any.

    @staticmethod
    def of(view: View, ranks: Rows | None) -> "RowRecords":
        beside = {name: rows for name, rows in (("rank", ranks), ("group", view.groups)) if rows is not None}
        dtypes = {"number": np.dtype(np.int64)} | {name: rows.dtype for name, rows in beside.items()}
        values = {} if view.sparse else {"values": ((view.width,), view.dtype)}
        return RowRecords({**{name: ((), dtype) for name, dtype in dtypes.items()}, **values}, view, beside)

    @functools.cached_property
    def schema(self) -> Any:
        ragged = [pa.field(name, pa.large_binary()) for name in ("columns", "values") if self.view.sparse]
        return pa.schema([*RecordType(self.columns).schema, *ragged])

    def order(self, batch: Batch) -> Array:
        """What ascends in the order in which the rows are decided."""
        return self.column(batch, "rank" if "rank" in self.beside else "number")

    def groups(self, batch: Batch) -> Array | None:
        return self.column(batch, "group") if "group" in self.beside else None

    def values(self, batch: Batch) -> Matrix:
        if not self.view.sparse:
            return self.column(batch, "values")
        starts, columns = _from_ragged(batch["columns"], COLUMN)
        return SparseMatrix(
            starts, columns, _from_ragged(batch["values"], self.view.dtype)[1], self.view.width
        )

    def sizes(self, batch: Batch) -> Array:
        """The bytes of each record, at most."""
        if isinstance(values := self.values(batch), SparseMatrix):
            return np.asarray(BESIDE_BYTES + values.lengths * (COLUMN.itemsize + values.itemsize))
        return np.full(len(batch), BESIDE_BYTES + self.view.searched_row_bytes)

    def read(self, key_maker: KeyMaker, stretch: Range) -> Iterator[Batch]:
        """The records of the rows in a range, but for bad rows and those outside the view's mask."""
        beside = {name: rows.read(*stretch) for name, rows in self.beside.items()}
        for slab in self.view.slabs(*stretch, slab_rows(self.view)):
            if not len(values := slab.values):
                continue
            columns = {"number": slab.usable_rows}
            columns |= {name: own[slab.usable_rows - stretch.start] for name, own in beside.items()}
            if isinstance(values, SparseMatrix):
                parts = {"columns": values.columns, "values": values.values}
                parts = {name: _to_ragged(values.starts, flat) for name, flat in parts.items()}
            else:
                parts = {"values": values}
            yield self.batch(key_maker(values, columns), **columns, **parts)


def shuffle_rows(
    engine: Engine, records: RowRecords, key_maker: KeyMaker, bucket_keys: int, folder: Folder
) -> list[Bucket]:
    """Bring the rows together in `bucket_count` buckets, each of which covers so many keys."""
    view = records.view
    shuffle = Shuffle.into(engine, folder, records, bucket_count(view) * bucket_keys, bucket_keys)
    cut, done = stretches(view), set(folder.names())
    engine.counts.tasks += len(cut)
    engine.counts.reused += sum(f"{stretch.start}.done" in done for stretch in cut)
    engine.observer.begin("shuffling", len(view.dataset))
    tasks = (shuffle.task(str(stretch.start), bind(records.read, key_maker, stretch)) for stretch in cut)
    return shuffle.run(tasks, shuffling_bytes(view), (stretch.rows for stretch in cut))


def _to_ragged(starts: Array, flat: Array) -> Any:
    offsets, content = starts * flat.itemsize, np.ascontiguousarray(flat).view(np.uint8)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(starts) - 1, buffers)


def _from_ragged(column: Any, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Where each record's entries start, and all the entries."""
    if not len(column):
        return np.zeros(1, np.int64), np.empty(0, dtype)
    _, offsets, content = column.buffers()
    starts = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset) // dtype.itemsize
    flat = np.frombuffer(content or b"", dtype, starts[-1] - starts[0], starts[0] * dtype.itemsize)
    return starts - starts[0], flat
