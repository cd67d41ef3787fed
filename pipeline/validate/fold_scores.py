"""One search of a fold scores every k and weighting, each from a prefix of its neighbors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial as bind
from typing import NamedTuple

import numpy as np

from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.scores import add_classes, sum_errors
from tileknn.pipeline.predict.vote import Voting
from tileknn.pipeline.search.question import Neighbors
from tileknn.pipeline.search.sink import Answered, Sink, neighbor_columns, plain_lists, with_gaps
from tileknn.pipeline.search.sizes import result_chunk_rows
from tileknn.pipeline.validate.roc_auc import area_bytes, first_of_class, fold_areas
from tileknn.storage.rows import Array, Rows, ranges
from tileknn.storage.workspace.checkpoints import Range

_PARTS_OF_LONE_FOLD = 5
_COUNTS_BYTES = 2**23
_RANK = np.dtype(np.int32)


class GridPoint(NamedTuple):
    """One of the settings that share a search."""

    k: int
    voting: Voting


@dataclass(frozen=True)
class FoldScorer:
    """How a fold's predictions are tallied."""

    outcomes: Outcomes
    # Counts by class and grid point can outgrow memory, so tasks store their predictions instead, which
    # are counted afterwards, a few points at a time. Accuracy needs no such counts.
    by_class: bool
    by_share: bool  # For the area under the ROC curve, tasks store the neighbors' classes.
    parts: int  # A lone fold is tallied in several parts, whose scatter gives a standard error.

    @staticmethod
    def of(outcomes: Outcomes, scoring: str | None, folds: int) -> "FoldScorer":
        by_class = outcomes.classes is not None and scoring not in ("accuracy", "roc_auc")
        return FoldScorer(outcomes, by_class, scoring == "roc_auc", _PARTS_OF_LONE_FOLD if folds == 1 else 1)

    def count(self, truth: Array, prediction: Array, part: Array, chunk_rows: int) -> Array:
        if self.outcomes.classes is None:
            return sum_errors(truth, prediction, part, chunk_rows)
        return np.array([[part.sum()], [part.sum()], [(truth == prediction)[part].sum()]])

    def area_bytes(self, rows: int, chunk_rows: int, k: int) -> int:
        """The memory that `FoldGrid.areas` needs."""
        classes = self.outcomes.classes
        if classes is None or not self.by_share:
            return 0
        return area_bytes(rows, chunk_rows, k, len(classes), self.parts)

    @property
    def counts_bytes(self) -> int:
        """The bytes of one grid point's counts by class."""
        classes = self.outcomes.classes
        return 0 if classes is None or not self.by_class else self.parts * 3 * 8 * len(classes)


@dataclass(frozen=True)
class FoldGrid:
    """The settings that share a fold's search, and how each is scored from it."""

    scorer: FoldScorer
    points: Sequence[GridPoint]

    def sink(self, rows: int, width: int) -> Sink:
        """The sink of a fold of so many rows, each of so many stored values."""
        scorer, k, points = self.scorer, max(point.k for point in self.points), len(self.points)
        columns = neighbor_columns(k) | {"status": ((), np.dtype(np.uint8))}
        if scorer.by_class or scorer.by_share:
            columns |= {"part": ((), _RANK), "truth": ((), _RANK)}
        if scorer.by_class:
            columns["predictions"] = ((points,), _RANK)
        if scorer.by_share:
            columns |= {"ranks": ((k,), _RANK), "is_first": ((k,), np.dtype(bool))}
        predictions_bytes = scorer.by_class * _RANK.itemsize * points
        chunk_rows = result_chunk_rows(rows, width, 16 * k + predictions_bytes)
        row_bytes = (128 + 48 * scorer.by_share) * (k + 1) + 3 * predictions_bytes
        return Sink(columns, chunk_rows, row_bytes, bind(self._consume, chunk_rows), [scorer.outcomes.role])

    def _consume(self, chunk_rows: int, found: Neighbors) -> tuple[dict[str, Array], Tally]:
        scorer, usable = self.scorer, found.status == 0
        neighbors, truth = scorer.outcomes.at(found.indices, found.looked_up), scorer.outcomes.at(found.rows)
        part_of_row = np.where(usable, found.rows % scorer.parts, -1)
        predictions = (
            with_gaps(voting.vote(found.distances[:, :k], neighbors[:, :k]).prediction, usable, 0)
            for k, voting in self.points
        )
        columns = plain_lists(found)[0] | {"status": found.status}
        tally = {"duplicates": np.array((found.distances[:, 0] == 0).sum())}
        if scorer.by_class or scorer.by_share:
            columns["part"], columns["truth"] = part_of_row.astype(_RANK), truth.astype(_RANK)
        if scorer.by_share:
            columns["ranks"] = with_gaps(neighbors.astype(_RANK), usable, -1)
            columns["is_first"] = with_gaps(first_of_class(neighbors), usable, False)
        elif scorer.by_class:
            columns["predictions"] = np.stack([ranks.astype(_RANK) for ranks in predictions], axis=1)
        else:
            parts = [part_of_row == part for part in range(scorer.parts)]
            tally["points"] = np.array(
                [[scorer.count(truth, one, part, chunk_rows) for part in parts] for one in predictions]
            )
        return columns, tally

    def areas(self, arrays: Mapping[str, Rows]) -> list[tuple[float, list[float]]]:
        """For each point, the area under the finished fold's ROC curve, and under those of its parts."""
        assert self.scorer.outcomes.classes is not None
        classes, parts = len(self.scorer.outcomes.classes), self.scorer.parts
        points = (bind(fold_areas, arrays, k, voting, classes) for k, voting in self.points)
        return [(areas(1)[0], areas(parts) if parts > 1 else []) for areas in points]

    def point_tallies(self, searched: Answered) -> Iterator[Array]:
        """For each point in turn, its tallies by part."""
        if not self.scorer.by_class:
            yield from searched.tally["points"]
            return
        for points in ranges(0, len(self.points), max(1, _COUNTS_BYTES // self.scorer.counts_bytes)):
            yield from self._count_classes(searched.arrays, Range(*points))

    def _count_classes(self, arrays: Mapping[str, Rows], points: Range) -> Array:
        assert self.scorer.outcomes.classes is not None
        counts = np.zeros((points.rows, self.scorer.parts, 3, len(self.scorer.outcomes.classes)), np.int64)
        for chunk in ranges(0, arrays["part"].shape[0], arrays["part"].chunk_rows):
            part_of_row, truth, predictions = (
                arrays[name].read(*chunk) for name in ("part", "truth", "predictions")
            )
            for part in range(self.scorer.parts):
                rows = np.flatnonzero(part_of_row == part)
                for total, point in zip(counts[:, part], range(*points), strict=True):
                    add_classes(total, truth[rows], predictions[rows, point])
        return counts


def counting_bytes(scorer: FoldScorer) -> int:
    """The memory of `point_tallies`: two rounds of counts, a chunk, and the scores' temporaries."""
    return scorer.by_class * (2 * _COUNTS_BYTES + 4 * scorer.counts_bytes + 2**24)
