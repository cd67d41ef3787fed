"""Cross-validation's tasks: score every setting from one search, and assemble the best one's rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally, add_tallies
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.result_rows import (
    ArrayTypes,
    ResultBuilder,
    ResultSink,
    make_arrays,
    neighbor_columns,
    with_gaps,
)
from tileknn.pipeline.predict.scores import add_classes, sum_errors
from tileknn.pipeline.predict.vote import Voting
from tileknn.pipeline.query_rows import InFold
from tileknn.pipeline.search.plan import Capacity, column_bytes, result_chunk_rows
from tileknn.pipeline.search.tasks import Neighbors
from tileknn.pipeline.shuffle.costs import join_bytes, joining_bytes, worth_joining
from tileknn.pipeline.validate.folds import LEFT_OUT, Folds
from tileknn.pipeline.validate.roc_auc import VoteShares, area_bytes, first_of_class
from tileknn.pipeline.view import NOT_VALIDATED, View
from tileknn.storage.rows import Array, Rows, WritableRows, ranges, take
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:  # It loads Arrow.
    from tileknn.pipeline.shuffle.lookups import Joined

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

    def columns(self, k: int, points: int) -> ArrayTypes:
        columns = neighbor_columns(k) | {"status": ((), np.dtype(np.uint8))}
        if self.by_class or self.by_share:
            columns |= {"part": ((), _RANK), "truth": ((), _RANK)}
        if self.by_class:
            columns["predictions"] = ((points,), _RANK)
        if self.by_share:
            columns |= {"ranks": ((k,), _RANK), "is_first": ((k,), np.dtype(bool))}
        return columns

    def chunk_rows(self, rows: int, width: int, k: int, points: int) -> int:
        return result_chunk_rows(rows, width, 16 * k + self.by_class * _RANK.itemsize * points)

    def row_bytes(self, k: int, points: int) -> int:
        return (128 + 48 * self.by_share) * (k + 1) + self.by_class * 3 * _RANK.itemsize * points

    def area_bytes(self, rows: int, chunk_rows: int, k: int) -> int:
        """What `FoldSink.areas` needs."""
        classes = self.outcomes.classes
        if classes is None or not self.by_share:
            return 0
        return area_bytes(rows, chunk_rows, k, len(classes), self.parts)

    @property
    def counts_bytes(self) -> int:
        """Of one grid point's counts by class."""
        classes = self.outcomes.classes
        return 0 if classes is None or not self.by_class else self.parts * 3 * 8 * len(classes)


@dataclass(frozen=True)
class FoldSink:
    """Keeps a fold's neighbors at the largest k, and votes for each point from a prefix of them."""

    scorer: FoldScorer
    points: Sequence[GridPoint]
    arrays: Mapping[str, WritableRows]
    chunk_rows: int
    row_bytes: int

    @staticmethod
    def into(
        folder: Folder, scorer: FoldScorer, points: Sequence[GridPoint], rows: int, width: int
    ) -> "FoldSink":
        k = max(point.k for point in points)
        chunk_rows = scorer.chunk_rows(rows, width, k, len(points))
        arrays = make_arrays(folder, scorer.columns(k, len(points)), rows, chunk_rows)
        return FoldSink(scorer, points, arrays, chunk_rows, scorer.row_bytes(k, len(points)))

    def consume(self, found: Neighbors) -> tuple[dict[str, Array], Tally]:
        scorer, usable = self.scorer, found.status == 0
        neighbors, truth = scorer.outcomes.at(found.indices, found.looked_up), scorer.outcomes.at(found.rows)
        part_of_row = np.where(usable, found.rows % scorer.parts, -1)
        predictions = (
            with_gaps(voting.vote(found.distances[:, :k], neighbors[:, :k]).prediction, usable, 0)
            for k, voting in self.points
        )
        columns = {
            "indices": with_gaps(found.indices, usable, -1),
            "distances": with_gaps(found.distances, usable, np.nan),
            "status": found.status,
        }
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
                [[scorer.count(truth, one, part, self.chunk_rows) for part in parts] for one in predictions]
            )
        return columns, tally

    @property
    def area_bytes(self) -> int:
        rows, k = self.arrays["indices"].shape
        return self.scorer.area_bytes(rows, self.chunk_rows, k)

    def areas(self) -> list[tuple[float, list[float]]]:
        """For each point, the area under the finished fold's ROC curve, and under those of its parts."""
        assert self.scorer.outcomes.classes is not None
        classes, parts = len(self.scorer.outcomes.classes), self.scorer.parts
        votes = (VoteShares(self.arrays, k, voting, classes) for k, voting in self.points)
        return [(one.areas(1)[0], one.areas(parts) if parts > 1 else []) for one in votes]

    def point_tallies(self, tally: Tally) -> Iterator[Array]:
        """For each point in turn, its tallies by part. `tally` is the finished search's."""
        if not self.scorer.by_class:
            yield from tally["points"]
            return
        for points in ranges(0, len(self.points), max(1, _COUNTS_BYTES // self.scorer.counts_bytes)):
            yield from self._count_classes(Range(*points))

    def _count_classes(self, points: Range) -> Array:
        assert self.scorer.outcomes.classes is not None
        counts = np.zeros((points.rows, self.scorer.parts, 3, len(self.scorer.outcomes.classes)), np.int64)
        for chunk in ranges(0, self.arrays["part"].shape[0], self.chunk_rows):
            part_of_row, truth, predictions = (
                self.arrays[name].read(*chunk) for name in ("part", "truth", "predictions")
            )
            for part in range(self.scorer.parts):
                rows = np.flatnonzero(part_of_row == part)
                for total, point in zip(counts[:, part], range(*points), strict=True):
                    add_classes(total, truth[rows], predictions[rows, point])
        return counts


def counting_bytes(scorer: FoldScorer) -> int:
    """What `point_tallies` needs: two rounds of counts, a chunk, and the scores' temporaries."""
    return scorer.by_class * (2 * _COUNTS_BYTES + 4 * scorer.counts_bytes + 2**24)


class Validated(NamedTuple):
    """A fold's rows and their stored neighbors."""

    query_rows: InFold
    neighbors: Mapping[str, Rows]
    class_rows: Rows | None  # If the classes are balanced: what `Folds.count_classes` gave.


def without_fold(voting: Voting, class_rows: Rows | None) -> Voting:
    """A vote that is balanced for all the folds, balanced for the training rows of one."""
    if class_rows is None or voting.class_counts is None:
        return voting
    ranks, held_out = class_rows.read(0, class_rows.shape[0]).T
    counts = voting.class_counts.copy()
    counts[ranks] = np.maximum(counts[ranks] - held_out, 1)
    return replace(voting, class_counts=counts)


def _assembly_row_bytes(builder: ResultBuilder, largest_k: int) -> int:
    """The block's own row, the making of it, and the fold's neighbors as read and as narrowed."""
    return builder.stored_row_bytes + builder.row_bytes + 48 * (largest_k + 1)


def assembly_bytes(whole: View, builder: ResultBuilder, largest_k: int, rows: int) -> int:
    """What a task of `assemble` needs for that many rows."""
    return rows * _assembly_row_bytes(builder, largest_k) + whole.fixed_bytes + column_bytes(whole.dataset)


def _assembly_plan(
    capacity: Capacity, whole: View, builder: ResultBuilder, largest_k: int, folds: int
) -> tuple[int, list[str]]:
    """The rows of a block, and the roles that are joined."""
    rows, needed = len(whole.dataset), partial(assembly_bytes, whole, builder, largest_k)
    workers, task_bytes = capacity.share(needed(chunk_rows := builder.chunk_rows(rows)))
    spare = min(task_bytes - needed(0), 2**28)
    most_rows = min(spare // _assembly_row_bytes(builder, largest_k), math.ceil(rows / workers))
    block_rows = chunk_rows * max(1, most_rows // chunk_rows)
    # Each fold of each block would look up its own neighbors.
    lookups = math.ceil(rows / block_rows) * folds
    roles = worth_joining(whole.dataset, builder.neighbor_roles, lookups, rows * builder.k)
    return block_rows, roles if roles and capacity.has_room(joining_bytes(whole.dataset, roles)) else []


def assembly_disk_bytes(
    capacity: Capacity, whole: View, builder: ResultBuilder, largest_k: int, folds: int
) -> int:
    """Beside the result. 0 under a ceiling that is too small, which the plan refuses."""
    if not capacity.has_room(
        assembly_bytes(whole, builder, largest_k, builder.chunk_rows(len(whole.dataset)))
    ):
        return 0
    roles = _assembly_plan(capacity, whole, builder, largest_k, folds)[1]
    return sum(join_bytes(whole.dataset, role, len(whole.dataset) * builder.k) for role in roles)


def assemble(
    engine: Engine,
    folder: Folder,
    working: Folder,
    whole: View,
    assigned: Folds,
    builder: ResultBuilder,
    folds: Sequence[Validated],
) -> tuple[ResultSink, Tally]:
    """Write one setting's out-of-fold predictions, with each row's fold number."""
    rows, numbers = len(whole.dataset), assigned.numbers
    never_validated = LEFT_OUT if assigned.scheme.by == "time" else len(folds)
    builder = replace(builder, fold_of=partial(_shown_folds, numbers, len(folds), never_validated))
    sink = ResultSink.into(folder, builder, rows)
    largest_k = folds[0].neighbors["indices"].shape[1]
    needed = partial(assembly_bytes, whole, builder, largest_k)
    block_rows, roles = _assembly_plan(engine.capacity(), whole, builder, largest_k, len(folds))
    blocks = [Range(*block) for block in ranges(0, rows, block_rows)]
    looked_up: Sequence[Joined | None] = [None] * len(blocks)
    if roles:
        from tileknn.pipeline.shuffle.lookups import join

        asked = [partial(_asked, folds, builder.k, block) for block in blocks]
        looked_up = join(
            engine,
            working / f"lookups-{block_rows}",
            whole.dataset,
            roles,
            asked,
            queries=rows,
            k=builder.k,
            block_rows=block_rows,
            task_bytes=needed(block_rows),
        )
    tasks = (
        partial(_assemble_block, whole, numbers, folds, sink, *one)
        for one in zip(blocks, looked_up, strict=True)
    )
    return sink, reduce(add_tallies, engine.map(tasks, needed(block_rows)))


def _shown_folds(numbers: Rows, folds: int, never_validated: int, rows: Array) -> Array:
    """The rows' folds as the result shows them. Rows that only train get the fold `never_validated`."""
    own = take(numbers, rows)
    return np.where(own == folds, never_validated, own)


def _found(fold: Validated, k: int, block: Range) -> Neighbors | None:
    """Of the fold's rows in a block of the dataset, if it has any."""
    within = Range(fold.query_rows.before(block.start), fold.query_rows.before(block.stop))
    if not within.rows:
        return None
    status = fold.neighbors["status"].read(*within)
    distances, indices = (
        fold.neighbors[name].read(*within)[status == 0, :k] for name in ("distances", "indices")
    )
    return Neighbors(fold.query_rows.mask.rows(*block), status, distances, indices)


def _asked(folds: Sequence[Validated], k: int, block: Range) -> Iterator[tuple[Array, Array]]:
    for fold in folds:
        if (found := _found(fold, k, block)) is not None:
            yield found.rows[found.status == 0], found.indices


def _assemble_block(
    whole: View,
    numbers: Rows,
    folds: Sequence[Validated],
    sink: ResultSink,
    block: Range,
    joined: "Joined | None",
) -> Tally:
    """Write a block of the result in row order, each row answered from its own fold's search."""
    fold_of_row = numbers.read(*block)
    columns = {
        name: np.empty((block.rows, *array.shape[1:]), array.dtype) for name, array in sink.arrays.items()
    }
    total: Tally = {}

    def place(builder: ResultBuilder, found: Neighbors) -> Tally:
        answers, tally = builder.answer(found, sink.chunk_rows)
        for name, values in answers.items():
            columns[name][found.rows - block.start] = values
        return add_tallies(total, tally)

    k, predictor = sink.builder.k, sink.builder.predictor
    assert predictor is not None
    look_up = None if joined is None else joined.load()
    for fold in folds:
        if (found := _found(fold, k, block)) is not None:
            if look_up is not None:
                found = found._replace(looked_up=look_up(found.rows[found.status == 0]))
            voting = without_fold(predictor.voting, fold.class_rows)
            total = place(replace(sink.builder, predictor=replace(predictor, voting=voting)), found)
    others = block.start + np.flatnonzero((fold_of_row < 0) | (fold_of_row >= len(folds)))
    if len(others):
        slabs = whole.slabs(*block, max(1, 2**22 // whole.row_bytes), others)
        status = np.concatenate([slab.status for slab in slabs])
        status[status == 0] = NOT_VALIDATED
        total = place(sink.builder, Neighbors(others, status, np.empty((0, k)), np.empty((0, k), np.int64)))
    if "errors" in total:
        # Again, by the result's chunks. The folds' sums were rounded at the edges of the plan's blocks.
        truth, prediction = columns["truth"], columns["prediction"]
        judged = ~np.isnan(truth) & ~np.isnan(prediction)
        total["errors"] = sum_errors(truth, prediction, judged, sink.chunk_rows)
    for name, array in sink.arrays.items():
        array.write(block.start, columns[name])
    return total
