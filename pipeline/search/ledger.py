"""What of a search is done, as its checkpoints show, and what is left, in blocks of any size."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial as bind
from itertools import compress
from typing import Any, NamedTuple

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally, add_tallies
from tileknn.pipeline.search.sink import Finished, Receipts
from tileknn.pipeline.search.tasks import SearchTasks, is_intact
from tileknn.storage.workspace.checkpoints import Partial, Range, listed_partials


class Pending(NamedTuple):
    """A block that is not finished, and its checkpoints."""

    block: Range
    partials: list[Partial]  # They cover the block; their spans are disjoint and ascend.

    @property
    def scanned_rows(self) -> int:
        return sum(partial.span.rows for partial in self.partials)


@dataclass
class Ledger:
    """The finished blocks of one search, and the checkpoints of the others."""

    queries: int
    training_rows: int = 1
    done: list[Range] = field(default_factory=list)  # Ascending; neighbors are joined.
    partials: set[Partial] = field(default_factory=set)  # As they were found.
    tally: Tally = field(default_factory=dict)
    pieces: set[str] = field(default_factory=set)  # Those that the finished blocks have spilled.

    @staticmethod
    def read(engine: Engine, receipts: Receipts, queries: int, task_bytes: int) -> "Ledger":
        """The blocks that are finished. Workers check each receipt, since a power cut can damage many."""
        ledger = Ledger(queries)
        if names := receipts.names():
            for finished in engine.map(
                (bind(Receipts.vouched_for, receipts, name) for name in names), task_bytes
            ):
                if finished is not None and not ledger._overlaps(finished.block):
                    ledger.finish(finished)
        return ledger

    @staticmethod
    def of_search(engine: Engine, search: SearchTasks[Any]) -> "Ledger":
        """The blocks that a search has finished, and those checkpoints of the others that are intact."""
        task_bytes = search.work.least_task_bytes
        ledger = Ledger.read(engine, search.receipts, len(search.question), task_bytes)
        ledger.training_rows = len(search.question.training.dataset)
        if partials := listed_partials(search.partials):
            checks = engine.map((bind(is_intact, search, partial) for partial in partials), task_bytes)
            ledger.partials = set(compress(partials, list(checks)))
        return ledger

    def _overlaps(self, block: Range) -> bool:
        before = bisect_left(self.done, (block.stop,))
        return before > 0 and block.start < self.done[before - 1].stop

    def finish(self, finished: Finished) -> None:
        self.tally = add_tallies(self.tally, finished.tally)
        self.pieces.update(finished.pieces)
        start, stop = finished.block
        first = last = bisect_left(self.done, finished.block)
        if first and self.done[first - 1].stop == start:
            first -= 1
            start = self.done[first].start
        if last < len(self.done) and self.done[last].start == stop:
            stop = self.done[last].stop
            last += 1
        self.done[first:last] = [Range(start, stop)]

    def pending(self, block_rows: int) -> Iterator[Pending]:
        """The blocks that are left, cut at the edges of earlier ones so as to use their checkpoints."""
        edges = sorted({0, self.queries, *(edge for partial in self.partials for edge in partial.block)})
        covering = defaultdict[int, list[Partial]](list)  # By the edge that follows.
        for partial in self.partials:
            for edge in range(*(bisect_right(edges, row) for row in partial.block)):
                covering[edge].append(partial)
        start = 0
        for done in [*self.done, Range(self.queries, self.queries)]:
            while start < done.start:
                edge = bisect_right(edges, start)
                stop = min(start + block_rows, done.start, edges[edge])
                yield Pending(Range(start, stop), _best(covering[edge]))
                start = stop
            start = done.stop

    @property
    def pairs_done(self) -> int:
        finished = sum(block.rows for block in self.done) * self.training_rows
        return finished + sum(left.block.rows * left.scanned_rows for left in self.pending(self.queries))


def _best(partials: Iterable[Partial]) -> list[Partial]:
    best: list[Partial] = []
    for partial in sorted(partials, key=lambda one: (one.span.start, -one.span.stop, one.block)):
        if not best or best[-1].span.stop <= partial.span.start:
            best.append(partial)
    return best
