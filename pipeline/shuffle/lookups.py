"""The ids, labels or targets of neighbors, at a cost that follows the result and not blocks × training rows.

A block's neighbors lie all over the training set, so a block that looks them up itself reads nearly the whole
column. Where many blocks would, one join does it for all: each request is sent to the part of the column that
it names, and each value back to the block that asked.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial as bind
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.shuffle.buckets import Bucket, Shuffle, lost_records
from tileknn.pipeline.shuffle.costs import SIZES, joining_bytes, value_bytes, worth_joining
from tileknn.storage.rows import Array, Rows, ranges
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.lists import filled
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import Batch, RecordType, keys_of

# Gives the positions of some queries, and their neighbors' rows.
Asked = Callable[[], Iterable[tuple[Array, Array]]]

_REQUEST = RecordType({"place": ((), np.dtype(np.int64))})
_FEWEST_PARTS = 16


class Joined(NamedTuple):
    """The values that one block of queries has asked for."""

    buckets: Mapping[str, Bucket]  # By role.
    k: int

    def load(self) -> Callable[[Array], dict[str, Array]]:
        """Gives them, by role, for the queries at any of the block's positions."""
        batches = {role: bucket.in_order() for role, bucket in self.buckets.items()}
        return lambda positions: {role: self._values(role, batches[role], positions) for role in batches}

    def _values(self, role: str, batch: Batch, positions: Array) -> Array:
        keys, firsts = keys_of(batch), positions * self.k
        places = np.searchsorted(keys, firsts)
        if (np.searchsorted(keys, firsts + self.k) - places < self.k).any():
            raise lost_records()
        wanted = batch.take((places[:, None] + np.arange(self.k)).ravel())
        return self.buckets[role].spill.records.column(wanted, "value").reshape(-1, self.k)


def join(
    engine: Engine,
    folder: Folder,
    dataset: Dataset,
    roles: Sequence[str],
    asked: Sequence[Asked],
    *,
    queries: int,
    k: int,
    block_rows: int,
    task_bytes: int,
) -> list[Joined]:
    """For each block of `block_rows` queries. `task_bytes` is what it takes to answer one block."""
    by_role = {}
    for role in roles:
        column = dataset.columns[role]
        part_rows = min(SIZES.piece_bytes // value_bytes(dataset, role), len(dataset) // _FEWEST_PARTS)
        part_rows = column.chunk_rows * max(1, part_rows // column.chunk_rows)
        requests = Shuffle.into(engine, folder / f"{role}-requests", _REQUEST, len(dataset), part_rows)
        tasks = (requests.task(str(number), bind(_requests, one)) for number, one in enumerate(asked))
        engine.run(tasks, task_bytes)
        records = RecordType({"value": ((), column.dtype)})
        values = Shuffle.into(engine, folder / f"{role}-values", records, queries * k, block_rows * k)
        most = SIZES.piece_bytes // (4 * value_bytes(dataset, role))
        tasks = (
            values.task(str(part.keys.start), bind(_replies, column, part, records, max(1, most)))
            for part in requests.buckets()
        )
        engine.run(tasks, joining_bytes(dataset, [role]))
        by_role[role] = values.buckets()
    return [
        Joined({role: by_role[role][block] for role in roles}, k)
        for block in range(-(-queries // block_rows))
    ]


def join_stored(
    engine: Engine, folder: Folder, dataset: Dataset, roles: Sequence[str], indices: Rows, block_rows: int
) -> list[Joined]:
    """For each block of a stored array of rows, or of rows × k. It joins only the roles worth it."""
    count, k = indices.shape[0], math.prod(indices.shape[1:])
    blocks = ranges(0, count, block_rows)
    roles = worth_joining(dataset, roles, len(blocks), count * k)
    if roles and not engine.capacity().has_room(joining_bytes(dataset, roles)):
        roles = []
    asked = [bind(_stored, indices, *block) for block in blocks]
    sizes = {"queries": count, "k": k, "block_rows": block_rows}
    task_bytes = SIZES.piece_bytes + 64 * k * block_rows + indices.read_overhead
    # Under another ceiling the blocks may differ.
    return join(engine, folder / str(block_rows), dataset, roles, asked, **sizes, task_bytes=task_bytes)


def _stored(indices: Rows, start: int, stop: int) -> Iterator[tuple[Array, Array]]:
    found = indices.read(start, stop).reshape(stop - start, -1)
    usable = np.flatnonzero(found[:, 0] >= 0)
    yield start + usable, found[usable]


def _requests(asked: Asked) -> Iterator[Batch]:
    for positions, indices in asked():
        k = indices.shape[1]
        yield _REQUEST.batch(filled(indices).ravel(), place=(positions[:, None] * k + np.arange(k)).ravel())


def _replies(column: Rows, requests: Bucket, records: RecordType, most: int) -> Iterator[Batch]:
    chunks = ranges(*requests.keys, max(column.chunk_rows, 2**12))
    values = pa.concat_arrays([records.to_arrow("value", column.read(*chunk)) for chunk in chunks])
    for batch in requests.batches():
        for start in range(0, len(batch), most):
            some = batch.slice(start, most)
            found = values.take(keys_of(some) - requests.keys.start)
            yield records.batch(_REQUEST.column(some, "place"), value=found)
