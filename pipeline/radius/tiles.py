"""The tasks of a search for every row within a radius.

A scan spills its pairs, keyed by their queries, and a checkpoint names the pieces that hold them. Among the
training rows themselves, a query looks only for later rows, and each pair counts both ways.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial as bind
from typing import TYPE_CHECKING

import numpy as np

from tileknn.pipeline.search.sink import Finished
from tileknn.pipeline.search.tasks import Scanned, SearchTasks
from tileknn.storage.rows import Array, ranges
from tileknn.storage.workspace.checkpoints import LostPartialError, Partial, Range
from tileknn.storage.workspace.folder import has_files

if TYPE_CHECKING:  # They load Numba and Arrow.
    from tileknn.pipeline.cells.arranged_rows import ArrangedRows
    from tileknn.pipeline.kernels.running_pairs import Pairs
    from tileknn.storage.workspace.spill import Batch, Spill

PAIR_COLUMNS = {"index": ((), np.dtype(np.int64)), "distance": ((), np.dtype(np.float64))}


@dataclass(frozen=True)
class RadiusTasks(SearchTasks[list[str]]):
    """The tasks that find the pairs within a radius, and leave them in a spill."""

    spill: "Spill"
    arranged: "ArrangedRows | None"  # The queries, if they are searched in the order of their cells.
    own_row: int | None  # In a search of the training rows: the row of the first query.
    mirrors: bool

    def first_row(self, block: Range) -> int:
        return block.start if self.mirrors else 0

    def scan(
        self, block: Range, span: Range, slab_rows: int, so_far: list[str] | None
    ) -> tuple[list[str], Scanned]:
        from tileknn.pipeline.kernels.finds import FindsWithin

        question, view, pieces, scanned = self.question, self.question.queries, list(so_far or ()), Scanned()
        span, rows = Range(max(span.start, self.first_row(block)), span.stop), question.query_rows.rows(block)
        with self.spill.writing("-".join(map(str, (*block, *span))), pieces) as add:
            for some in view.slices(rows) if span.rows > 0 else ():
                if not len((queries := view.gather(rows[some], slab_rows)).values):
                    continue
                start, groups = block.start + some.start, view.groups_of(queries)
                positions = start + np.flatnonzero(queries.status == 0)
                if self.arranged is not None:
                    positions = self.arranged.numbers(start, block.start + some.stop)
                hand_on, metric = bind(self._spill, add, positions), question.training.metric
                radius = question.radius_at(positions)
                finds = FindsWithin(queries.values, metric, question.tagger(groups), radius, hand_on)
                self.scanner.scan(question.training, finds, groups, span, slab_rows)
                scanned = scanned.after(finds)
        return pieces, scanned

    def _spill(self, add: Callable[["Batch"], None], positions: Array, found: "Pairs") -> None:
        found = found._replace(queries=positions[found.queries])
        ways = [found]
        if self.mirrors:
            later = found.take(found.indices > found.queries)
            ways = [later, later._replace(queries=later.indices, indices=later.queries)]
        elif self.own_row is not None:
            ways = [found.take(found.indices != self.own_row + found.queries)]
        for queries, indices, distances in ways:
            for some in (slice(*one) for one in ranges(0, len(queries), self.spill.piece_bytes // 64)):
                add(self.spill.records.batch(queries[some], index=indices[some], distance=distances[some]))

    def merged(self, first: list[str], second: list[str]) -> list[str]:
        return first + second

    def save(self, partial: Partial, found: list[str]) -> None:
        self.partials.save_json(partial.name, found)

    def load(self, partial: Partial, block: Range) -> list[str]:
        pieces: list[str] | None = self.partials.load_json(partial.name)
        if pieces is None:
            raise LostPartialError(partial)
        return pieces

    def check(self, partial: Partial) -> None:
        if not has_files(self.spill.folder, self.load(partial, partial.block)):
            raise LostPartialError(partial)

    def finish(self, block: Range, found: list[str]) -> Finished:
        return self.receipts.finish(Finished(block, {}, found))

    def seed(self, partial: Partial) -> None:
        """Leave a checkpoint without pairs, where an earlier result has them."""
        self.save(partial, [])
