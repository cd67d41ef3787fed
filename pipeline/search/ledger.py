"""What of a search is done, as its checkpoints show, and what is left, in blocks of any size."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial as bind
from itertools import compress
from typing import Any, NamedTuple

from tileknn.pipeline.engine.tally import Tally, add_tallies, tally_from_json
from tileknn.pipeline.search.tasks import Finished, Search
from tileknn.storage.workspace.checkpoints import Partial, Range, is_whole, listed_partials

Runner = Callable[[Iterable[Callable[[], Any]]], Iterable[Any]]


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
    training_rows: int
    done: list[Range] = field(default_factory=list)  # Ascending; neighbors are joined.
    partials: set[Partial] = field(default_factory=set)  # As they were found.
    tally: Tally = field(default_factory=dict)

    @staticmethod
    def read(search: Search, run: Runner) -> "Ledger":
        """Every checkpoint is checked, since a power cut can damage many. `run` runs the checks."""
        ledger = Ledger(len(search.query_rows), len(search.training.dataset))
        if partials := listed_partials(search.partials):
            checks = (bind(is_whole, search.partials, partial, search.kept) for partial in partials)
            ledger.partials = set(compress(partials, list(run(checks))))
        if receipts := [name for name in search.receipts.names() if name.endswith(".done")]:
            for finished in run(bind(_vouched_for, search, name) for name in receipts):
                if finished is not None and not ledger._overlaps(finished.block):
                    ledger.finish(finished)
        return ledger

    def _overlaps(self, block: Range) -> bool:
        before = bisect_left(self.done, (block.stop,))
        return before > 0 and block.start < self.done[before - 1].stop

    def finish(self, finished: Finished) -> None:
        self.tally = add_tallies(self.tally, finished.tally)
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
        """Blocks never straddle the edge of an earlier plan's block, so they can use its checkpoints."""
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


def _vouched_for(search: Search, name: str) -> Finished | None:
    """A receipt counts only if its block's chunks are still as they were written."""
    if (receipt := search.receipts.load_json(name)) is None:
        return None
    block = Range(*map(int, name.removesuffix(".done").split("-")))
    digests = {key: array.stored_digest(*block) for key, array in search.sink.arrays.items()}
    return Finished(block, tally_from_json(receipt["tally"])) if digests == receipt["digests"] else None


def _best(partials: Iterable[Partial]) -> list[Partial]:
    best: list[Partial] = []
    for partial in sorted(partials, key=lambda one: (one.span.start, -one.span.stop, one.block)):
        if not best or best[-1].span.stop <= partial.span.start:
            best.append(partial)
    return best
