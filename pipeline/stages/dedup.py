"""The stage that keeps each row unless an earlier kept row is within a radius.

At radius 0, hashes bring the equal rows together. Otherwise `leaves.py` decides the rows in turn: where they
are, or in a copy if they have an order of preference or only some of them take part.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial as bind

from tileknn.pipeline.answer import Answering, BlockReader
from tileknn.pipeline.dedup.sizes import shuffled_bytes, shuffling_bytes
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.shuffle.costs import arranged_row_bytes
from tileknn.pipeline.stages.leaves import (
    decide_leaves,
    decided_neighbors,
    leaf_rows,
    leaves_work,
    numbering_sink,
)
from tileknn.pipeline.view import View
from tileknn.storage.rows import ranges
from tileknn.storage.workspace.folder import Folder

_DECISION_BYTES = 32  # A row's nearest kept row as it is decided, and as searches have found it.
_RANK_BYTES = 16
_RETURNED_ROWS = 2**18


@dataclass(frozen=True)
class Dedup:
    """The stage for one view, which may be a sketch: the way that it takes, what that needs, and its run."""

    view: View  # With groups, if rows of different groups are never duplicates.
    radius: float

    @property
    def by_hashes(self) -> bool:
        return self.radius == 0 and self.view.metric.definition.resolution is not None

    @property
    def _is_ranked(self) -> bool:
        return "prefer" in self.view.dataset.columns

    @property
    def _copies_rows(self) -> bool:
        """Whether leaves would be of a copy of the rows."""
        return self._is_ranked or self.view.mask is not None

    @property
    def task_bytes(self) -> int:
        """The least memory of a task. Values too fine for the metric's resolution are left to the leaves."""
        may_have_leaves = not self.by_hashes or bool(self.view.metric.definition.resolution)
        leaves = may_have_leaves * leaves_work(self.view, self.radius).least_task_bytes
        return max(leaves, (self.by_hashes or self._copies_rows) * shuffling_bytes(self.view))

    @property
    def disk_bytes(self) -> int:
        """The disk that it takes if all rows are kept, without the cells of its searches."""
        rows = len(self.view.dataset)
        shuffled = shuffled_bytes(self.view) + self._is_ranked * rows * _RANK_BYTES
        kept = rows * (arranged_row_bytes(self.view) + _DECISION_BYTES)
        return shuffled if self.by_hashes else kept + self._copies_rows * (shuffled + kept)

    def run(self, engine: Engine, block_rows: int, folder: Folder, *, tries_cells: bool) -> BlockReader:
        """Decide all rows. Returns the reader of blocks of so many, in which a kept row has an empty list."""
        if self.by_hashes or self._copies_rows:
            return self._run_in_another_order(engine, block_rows, folder, tries_cells)
        decided = decide_leaves(engine, self.view, self.radius, folder, tries_cells=tries_cells)
        return bind(decided_neighbors, decided)

    def _run_in_another_order(
        self, engine: Engine, block_rows: int, folder: Folder, tries_cells: bool
    ) -> BlockReader:
        from tileknn.pipeline.dedup.copies import TooFineError, find_copies
        from tileknn.pipeline.dedup.decisions import duplicates_in_copy, in_row_order
        from tileknn.pipeline.dedup.ranked import ranked_copy
        from tileknn.pipeline.dedup.ranks import preference_ranks

        view, radius, finders = self.view, self.radius, []
        ranks = preference_ranks(engine, view, folder / "preference") if self._is_ranked else None
        if self.by_hashes:
            with suppress(TooFineError):
                return find_copies(engine, view, ranks, block_rows, folder)
        if (copy := ranked_copy(engine, view, ranks, folder / "ranked")) is not None:
            rows, numbered = len(copy.dataset), folder / "numbered"
            decided = decide_leaves(engine, copy, radius, folder / "leaves", tries_cells=tries_cells)
            sink = numbering_sink(copy, min(rows, leaf_rows(copy)))
            numbering = Answering(Question(copy, Consecutive(0, rows), copy, 1), sink)
            arrays, _ = numbering.run(engine, bind(decided_neighbors, decided), numbered, numbered)
            own = copy.dataset.columns["id"]
            finders = [
                bind(duplicates_in_copy, own, arrays, *some) for some in ranges(0, rows, _RETURNED_ROWS)
            ]
        return in_row_order(engine, view, finders, block_rows, folder / "duplicates")
