"""A sink turns each block's neighbors into rows of arrays, and a receipt proves that they were written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tileknn.pipeline.engine.tally import Tally, tally_from_json, tally_to_json
from tileknn.pipeline.search.question import Neighbors
from tileknn.storage.rows import Array, Rows, WritableRows
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder, has_files

ArrayTypes = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # Name → a row's shape and its dtype.


class Finished(NamedTuple):
    """What a finished block hands back."""

    block: Range
    tally: Tally
    pieces: Sequence[str] = ()  # The files of a spill that hold its records, if it left any.

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels from a worker as small as its receipt, however many classes there are."""
        return _finished_from, (self.block, tally_to_json(self.tally), self.pieces)


def _finished_from(block: Range, stored_tally: dict[str, Any], pieces: Sequence[str]) -> Finished:
    return Finished(block, tally_from_json(stored_tally), pieces)


@dataclass(frozen=True)
class Receipts:
    """The proofs of finished blocks. Each names what its block wrote: chunks of `arrays`, or pieces of a
    spill in the same folder."""

    folder: Folder
    arrays: Mapping[str, WritableRows] = field(default_factory=dict)

    def finish(self, finished: Finished, columns: Mapping[str, Array] | None = None) -> Finished:
        """Write the block's rows of each array, and only then the receipt that marks it as done."""
        start, stop = finished.block
        digests = {name: self.arrays[name].write(start, values) for name, values in (columns or {}).items()}
        receipt = {"digests": digests, "pieces": finished.pieces, "tally": tally_to_json(finished.tally)}
        self.folder.save_json(f"{start}-{stop}.done", receipt)
        return finished

    def names(self) -> list[str]:
        return [name for name in self.folder.names() if name.endswith(".done")]

    def vouched_for(self, name: str) -> Finished | None:
        """The block of this receipt, if all that it wrote is still as it was written."""
        if (receipt := self.folder.load_json(name)) is None:
            return None
        block = Range(*map(int, name.removesuffix(".done").split("-")))
        digests = {key: array.stored_digest(*block) for key, array in self.arrays.items()}
        if digests != receipt["digests"] or not has_files(self.folder, receipt["pieces"]):
            return None
        return Finished(block, tally_from_json(receipt["tally"]), receipt["pieces"])


@dataclass(frozen=True)
class Sink:
    """What becomes of each block's neighbors: rows of these arrays, and counts."""

    columns: ArrayTypes
    chunk_rows: int
    row_bytes: int  # What making one row takes.
    consume: Callable[[Neighbors], tuple[Mapping[str, Array], Tally]]
    roles: Sequence[str] = ()  # The training set's columns that it looks up for each neighbor.

    def receipts(self, folder: Folder, rows: int, target: Folder) -> Receipts:
        """The arrays of so many rows in `target`, with their receipts in `folder`."""
        return Receipts(folder / "receipts", make_arrays(target, self.columns, rows, self.chunk_rows))

    def write_block(self, receipts: Receipts, block: Range, found: Neighbors) -> Finished:
        columns, tally = self.consume(found)
        return receipts.finish(Finished(block, tally), {name: columns[name] for name in self.columns})


class Answered(NamedTuple):
    """The arrays that a sink has filled, and the sum of its counts."""

    arrays: Mapping[str, Rows]
    tally: Tally


def make_arrays(folder: Folder, columns: ArrayTypes, rows: int, chunk_rows: int) -> dict[str, WritableRows]:
    return {
        name: folder.array(name, (rows, *shape), dtype, chunk_rows)
        for name, (shape, dtype) in columns.items()
    }


def neighbor_columns(k: int) -> ArrayTypes:
    return {"indices": ((k,), np.dtype(np.int64)), "distances": ((k,), np.dtype(np.float64))}


def with_gaps(values: Array, present: Array, gap: Any) -> Array:
    """`values` at the places marked `present`, and `gap` elsewhere."""
    if len(values) == len(present):
        return values
    spread = np.full((len(present), *values.shape[1:]), gap, values.dtype)
    spread[present] = values
    return spread


def plain_lists(found: Neighbors) -> tuple[dict[str, Array], Tally]:
    """The neighbors as they are, with an empty list for each query that is a bad row."""
    usable = found.status == 0
    indices, distances = with_gaps(found.indices, usable, -1), with_gaps(found.distances, usable, np.nan)
    return {"indices": indices, "distances": distances}, {}


def plain_sink(k: int, chunk_rows: int) -> Sink:
    return Sink(neighbor_columns(k), chunk_rows, 64 * k, plain_lists)
