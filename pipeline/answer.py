"""The answer stage: for neighbors that are found already, look up their ids and labels, and write each row.

They may come from a search in the order of the cells, a stored search, the folds of `cv`, the decisions of
`dedup` or the pairs within a radius. A plain search does the same within its last scan of each block.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial as bind
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from tileknn.pipeline.engine.capacity import Capacity
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.search.ledger import Ledger
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import Answered, Finished, Receipts, Sink
from tileknn.pipeline.search.sizes import column_bytes
from tileknn.pipeline.shuffle.costs import SIZES, join_bytes, joining_bytes, value_bytes, worth_joining
from tileknn.pipeline.slab import NO_NEIGHBOR
from tileknn.storage.rows import Rows, ranges
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:  # It loads Arrow.
    from tileknn.pipeline.shuffle.buckets import Bucket

_FEWEST_BLOCKS = 8
# Gives the neighbors of one of the stage's blocks.
BlockReader = Callable[[Range], Neighbors]


@dataclass(frozen=True)
class Answering:
    """The answer stage of one question: its sizes, and its run."""

    question: Question
    sink: Sink
    # Where a task finds its block's neighbors itself: the rows that suit that, and the bytes for each.
    searched_rows: int | None = None
    searching_row_bytes: int = 0

    @property
    def neighbor_bytes(self) -> int:
        """The bytes of one query's neighbors, with all that is looked up for them."""
        values = sum(value_bytes(self.question.training.dataset, role) for role in self.sink.roles)
        return 8 + self.question.list_length * (16 + values)

    @functools.cached_property
    def block_rows(self) -> int:
        """The queries whose neighbors one task reads. Any run that has as many can take up a join."""
        if self.searched_rows is not None:
            return self.sink.chunk_rows * math.ceil(self.searched_rows / self.sink.chunk_rows)
        fits = min(SIZES.piece_bytes // self.neighbor_bytes, len(self.question) // _FEWEST_BLOCKS)
        return self.sink.chunk_rows * max(1, fits // self.sink.chunk_rows)

    @property
    def blocks(self) -> list[Range]:
        return [Range(*block) for block in ranges(0, len(self.question), self.block_rows)]

    @property
    def least_task_bytes(self) -> int:
        return self._task_bytes(self.sink.chunk_rows)

    def _task_bytes(self, written_rows: int) -> int:
        queries, training = self.question.queries, self.question.training
        held = self.block_rows * (3 * self.neighbor_bytes + self.searching_row_bytes) + queries.fixed_bytes
        return held + column_bytes(queries.dataset, training.dataset) + written_rows * self.sink.row_bytes

    def _written_rows(self, capacity: Capacity) -> int:
        """The rows that a task makes and writes at a time."""
        spare = capacity.share(self.least_task_bytes)[1] - self._task_bytes(0)
        chunk_rows = self.sink.chunk_rows
        most = self.block_rows if self.searched_rows is None else replace(self, searched_rows=None).block_rows
        return min(most, self.block_rows, spare // self.sink.row_bytes // chunk_rows * chunk_rows)

    def peak_bytes(self, capacity: Capacity) -> int:
        """The memory of a process while the stage writes."""
        task_bytes = self._task_bytes(self._written_rows(capacity))
        return capacity.peak_bytes(min(len(self.blocks), capacity.share(task_bytes)[0]), task_bytes)

    def passes(self, capacity: Capacity) -> int:
        """How often it asks for each block's neighbors."""
        return 1 + len(self._joined_roles(capacity))

    def _joined_roles(self, capacity: Capacity) -> list[str]:
        """The roles that are looked up for all blocks at once."""
        dataset, count = self.question.training.dataset, len(self.question)
        lookups = math.ceil(count / self._written_rows(capacity))
        roles = worth_joining(dataset, self.sink.roles, lookups, count * (self.question.k or 0))
        return roles if roles and capacity.has_room(joining_bytes(dataset, roles)) else []

    def disk_bytes(self, capacity: Capacity) -> int:
        """The disk that its joins take, beside the result."""
        dataset, neighbors = self.question.training.dataset, len(self.question) * (self.question.k or 0)
        return sum(join_bytes(dataset, role, neighbors) for role in self._joined_roles(capacity))

    def run(
        self,
        engine: Engine,
        found: BlockReader,
        folder: Folder,
        target: Folder,
        *,
        counts_tasks: bool = False,
        title: str = "writing",
    ) -> Answered:
        """Write the blocks that an earlier run has not. The arrays go to `target`. A job that has no
        scans `counts_tasks` of this stage for its summary."""
        count, capacity, blocks = len(self.question), engine.capacity(), self.blocks
        receipts, step = self.sink.receipts(folder, count, target), self._written_rows(capacity)
        ledger = Ledger.read(engine, receipts, count, task_bytes := self._task_bytes(step))
        left = [
            Range(*rows)
            for one in ledger.pending(max(1, count))
            for rows in ranges(*one.block, self.block_rows)
        ]
        engine.observer.begin(title, count, sum(block.rows for block in ledger.done))
        if counts_tasks:
            engine.counts.tasks += len(blocks)
            engine.counts.reused += len(blocks) - len({rows.start // self.block_rows for rows in left})
        joined = {}
        for role in self._joined_roles(capacity) if left else ():
            from tileknn.pipeline.shuffle.lookups import join

            own = folder / "lookups" / str(self.block_rows)
            joined[role] = join(engine, own, self.question, role, found, blocks, task_bytes)
        tasks = (
            bind(
                _write,
                self.sink,
                receipts,
                found,
                blocks[number],
                {role: buckets[number] for role, buckets in joined.items()},
                [Range(at, min(at + step, stop)) for start, stop in parts for at in range(start, stop, step)],
            )
            for number, parts in groupby(left, lambda rows: rows.start // self.block_rows)
        )
        for written in engine.map(tasks, task_bytes):
            for finished in written:
                ledger.finish(finished)
                engine.observer.advance(finished.block.rows, ledger.tally)
        if joined:
            engine.clear(folder / "lookups")
        return Answered(receipts.arrays, ledger.tally)


def _write(
    sink: Sink,
    receipts: Receipts,
    found: BlockReader,
    block: Range,
    joined: Mapping[str, "Bucket"],
    left: Sequence[Range],
) -> list[Finished]:
    neighbors = found(block)
    if joined:
        from tileknn.pipeline.shuffle.lookups import looked_up

        neighbors = looked_up(joined, neighbors)
    return [
        sink.write_block(receipts, rows, neighbors.take(slice(*np.subtract(rows, block.start))))
        for rows in left
    ]


def stored_neighbors(question: Question, indices: Rows, distances: Rows, block: Range) -> Neighbors:
    """A block's neighbors, from arrays that have a row for each query."""
    rows = question.query_rows.rows(block)
    usable = (status := question.queries.statuses(rows)) == 0
    return Neighbors(rows, status, distances.read(*block)[usable], indices.read(*block)[usable])


def answered_neighbors(question: Question, indices: Rows, distances: Rows, block: Range) -> Neighbors:
    """A block's neighbors from a finished result, where it does not matter why a list is empty."""
    found = indices.read(*block)
    has_any = found[:, 0] >= 0
    status = np.where(has_any, 0, NO_NEIGHBOR).astype(np.uint8)
    return Neighbors(question.query_rows.rows(block), status, distances.read(*block)[has_any], found[has_any])
