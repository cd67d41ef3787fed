"""The searches of `cv`: one for each fold, metric and scaling serves every k and weighting."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial as bind
from itertools import islice, product
from typing import NamedTuple, TypeVar

import numpy as np

from tileknn.jobs.commands.cv.best import FoldScore, score_areas, score_fold, score_setting
from tileknn.jobs.commands.cv.grid import scheme_of
from tileknn.jobs.inputs.training_options import training_set, voting_of
from tileknn.jobs.plan.disk_use import stored_bytes
from tileknn.jobs.plan.needs import route_needs, search_needs
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.planner import Sampler
from tileknn.pipeline.predict.vote import Voting
from tileknn.pipeline.prepare.column_weights import weights_by_feature
from tileknn.pipeline.prepare.prepared import Prepared, prepare
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.query_rows import Consecutive, InFold, QueryRows
from tileknn.pipeline.routes import Search
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.stages.nearest import Placed, find_nearest
from tileknn.pipeline.validate.fold_scores import FoldGrid, FoldScorer, GridPoint, counting_bytes
from tileknn.pipeline.validate.folds import Folds, FoldScheme
from tileknn.pipeline.validate.out_of_fold import Validated, without_fold
from tileknn.pipeline.view import Mask, View
from tileknn.storage.rows import Array, MemoryRows, Rows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.findings import SettingScore
from tileknn.storage.wording import counted
from tileknn.storage.workspace.folder import Folder

# Searches run side by side until their transforms, votes and tallies take this much.
_ROUND_BYTES = 2**24
_TALLY_BYTES = 2000  # For each grid point and part of a search.
# What is remembered of a finished search, and for each of its grid points.
_SEARCH_BYTES, _SCORE_BYTES = 3000, 300
_RECEIPT_BYTES = 80  # On disk, for each grid point or array of a search.

Space = tuple[str, str]  # A metric and a scaling.
T = TypeVar("T")


@dataclass
class SpaceScores:
    """What is remembered of the searches under one metric and scaling, fold by fold."""

    view: View  # The first fold's.
    folds: list[Validated] = field(default_factory=list)
    scores: list[list[FoldScore]] = field(default_factory=list)  # Folds × grid points.
    duplicates: int = 0
    learned: list[Array] = field(default_factory=list)  # Each fold's column weights, if it learns them.


class _FoldSearch(NamedTuple):
    space: Space
    placed: Placed
    grid: FoldGrid
    query_rows: InFold
    class_rows: Rows | None


class GridPlan:
    """The plan of all searches. The folds of one space are alike, so they take one route."""

    def __init__(self, planning: Planning, dataset: Dataset) -> None:
        settings, scheme = planning.job.settings, scheme_of(planning.job)
        self._planning, self._settings, self._scheme = planning, settings, scheme
        mask = Mask(MemoryRows(np.empty(0)), 0, inside=False)  # It stands for a fold's, for the sizes.
        spaces = list(product(settings.metric, settings.scale))
        self.trainings = {space: self._training(dataset, space, mask) for space in spaces}
        outcomes = Outcomes.of(dataset, str(planning.job.outcome))
        self._scorer = FoldScorer.of(outcomes, settings.scoring, scheme.validated)
        rows = math.ceil(min(len(dataset), scheme.sample or len(dataset)) * scheme.shares[0])
        grid = self._grid(self._scorer, voting_of(settings, settings.weights[0], outcomes, None), settings.k)
        _, held_bytes = self._rounds(self._scorer, scheme.validated)
        capacity = replace(planning.planner.capacity, held_bytes=held_bytes)
        planner = replace(planning.planner, capacity=capacity)
        self._searches, self._samplers = dict[Space, Search](), dict[Space, Sampler]()
        for space, training in self.trainings.items():
            question = self._question(view := training.sketch, Consecutive(0, rows), settings.k[-1], scheme)
            sample = self._samplers[space] = planning.sampler(training, question)
            sink = grid.sink(rows, view.stored_row_values)
            self._searches[space] = planner.plan(question, sink, sample, "-".join(space))

    def _training(self, dataset: Dataset, space: Space, mask: Mask) -> TrainingSet:
        """A fold's training set. Its classes are counted when the folds are dealt, and k is checked then."""
        settings = replace(self._settings, metric=space[:1], scale=space[1:], k=(1,))
        job = replace(self._planning.job, settings=settings, outcome=None)
        return replace(training_set(job, dataset), mask=mask)

    def _question(self, view: View, query_rows: QueryRows, k: int, scheme: FoldScheme) -> Question:
        return Question(
            replace(view, mask=None), query_rows, view.selected(), k, exclude_self=scheme.leave_one_out
        )

    def _grid(self, scorer: FoldScorer, voting: Voting, ks: Sequence[int]) -> FoldGrid:
        points = product(self._settings.weights, ks)
        return FoldGrid(scorer, [GridPoint(k, replace(voting, weights=weights)) for weights, k in points])

    def _rounds(self, scorer: FoldScorer, folds: int) -> tuple[int, int]:
        """How many searches run side by side, and the bytes that the job holds beside their tasks."""
        settings, trainings = self._settings, list(self.trainings.values())
        points, searches = len(settings.k) * len(settings.weights), len(trainings) * folds
        views = [training.sketch for training in trainings]
        transform = max(sum(one.nbytes for one in (view.transform, view.encoding) if one) for view in views)
        each = transform + 8 * views[0].dataset.class_count + points * scorer.parts * _TALLY_BYTES
        side_by_side = min(searches, max(1, _ROUND_BYTES // each))
        # The first fold's transforms, the statistics of all the rows, and the scores stay to the end.
        lasting = len(settings.scale) * transform // 2 + 32 * len(trainings[0].encoding.numbers)
        lasting += searches * 8 * views[0].dataset.layout.width * trainings[0].learns
        lasting += searches * (_SEARCH_BYTES + points * _SCORE_BYTES)
        return side_by_side, side_by_side * each + lasting

    def stage(self, run: Callable[[Run, Folder], T]) -> Stage[T]:
        settings, scorer, folds = self._settings, self._scorer, self._scheme.validated
        count, points = folds * len(self._searches), len(settings.k) * len(settings.weights)
        side_by_side, held_bytes = self._rounds(scorer, folds)
        space, largest = max(
            self._searches.items(), key=lambda one: (one[1].route.has_cells, one[1].least_task_bytes)
        )
        rows, sink = len(largest.question), largest.sink

        def needs() -> Needs:
            scalings = {repr(one.steps): one for one in reversed(self.trainings.values())}.values()
            fitted = sum(one.checkpoint_bytes for one in scalings if one.is_fitted)
            each = stored_bytes(sink.columns, rows, sink.chunk_rows, 0) + (points + 4) * _RECEIPT_BYTES
            searching = search_needs(largest.work, self._planning, count, side_by_side, held_bytes)
            cells = route_needs(largest, self._planning, self._samplers[space])
            return searching.plus(Needs(0, folds * fitted + count * each), cells)

        passes = [counting_bytes(scorer), scorer.area_bytes(rows, sink.chunk_rows, settings.k[-1])]
        return Stage(
            "validate",
            f"Score {counted(points * len(self._searches), 'setting')} from {count:,} searches",
            run,
            needs,
            task_bytes=max(*passes, *(one.least_task_bytes for one in self._searches.values())),
            held_bytes=held_bytes,
            route=largest.route.name,
        )

    def search(
        self, engine: Engine, folder: Folder, prepared: Prepared, folds: Folds, ks: tuple[int, ...]
    ) -> dict[Space, SpaceScores]:
        """Search in rounds, of which only scores are remembered, so that more folds take no more memory."""
        settings, outcomes, count = self._settings, prepared.training.outcomes, folds.scheme.validated
        assert settings.scoring is not None and outcomes is not None
        # Only now are all groups to leave out known.
        scorer = FoldScorer.of(outcomes, settings.scoring, count)
        side_by_side, held_bytes = self._rounds(scorer, count)
        engine, rounds = engine.holding(held_bytes), math.ceil(count * len(self._searches) / side_by_side)
        waiting = self._fold_searches(engine, folder, prepared.training.dataset, scorer, folds, ks)
        found = dict[Space, SpaceScores]()
        for number in range(1, rounds + 1):
            searches = list(islice(waiting, side_by_side))
            title = "searching" if rounds == 1 else f"searching, round {number} of {rounds}"
            answers = find_nearest(engine, [one.placed for one in searches], title)
            area_bytes = max(
                scorer.area_bytes(len(one.query_rows), one.placed.search.sink.chunk_rows, ks[-1])
                for one in searches
            )
            tasks = [
                bind(one.grid.areas, own.arrays)
                for one, own in zip(searches, answers, strict=True)
                if scorer.by_share
            ]
            areas = engine.map(tasks, area_bytes)
            for answered in answers:
                one = searches.pop(0)
                own = found.setdefault(one.space, SpaceScores(one.placed.search.question.training))
                if scorer.by_share:
                    own.scores.append([score_areas(*point) for point in next(areas)])
                else:
                    points = one.grid.point_tallies(answered)
                    own.scores.append([score_fold(parts, settings.scoring, one.space[0]) for parts in points])
                own.folds.append(Validated(one.query_rows, answered.arrays, one.class_rows))
                own.duplicates += int(answered.tally["duplicates"])
                if self.trainings[one.space].learns:
                    own.learned.append(weights_by_feature(one.placed.search.question.training))
                del one  # Its transform would otherwise outlast the next one's fitting.
        return found

    def _fold_searches(
        self,
        engine: Engine,
        folder: Folder,
        dataset: Dataset,
        scorer: FoldScorer,
        folds: Folds,
        ks: tuple[int, ...],
    ) -> Iterator[_FoldSearch]:
        settings = self._settings
        overall = voting_of(settings, settings.weights[0], scorer.outcomes, folds.class_counts)
        for fold in range(folds.scheme.validated):
            mask, query_rows, class_rows = folds.training(fold), folds.validation(fold), None
            if settings.class_weight == "balanced" and not folds.scheme.leave_one_out:
                class_rows = folds.count_classes(fold, scorer.outcomes, folder)
            grid = self._grid(scorer, without_fold(overall, class_rows), ks)
            for scale in settings.scale:
                fitted = None
                for name in settings.metric:
                    training = self._training(dataset, (name, scale), mask)
                    # Other steps are fitted to the rows as they are, so one transform serves every metric.
                    if fitted is None or training.learns:
                        fitted = prepare(training, engine, folder, f"fold-{fold}").view
                    view, own = training.searched(fitted), folder / f"{name}-{scale}-{fold}"
                    sink = grid.sink(len(query_rows), view.stored_row_values)
                    question = self._question(view, query_rows, ks[-1], folds.scheme)
                    search = Search(question, sink, self._searches[name, scale].route)
                    yield _FoldSearch((name, scale), Placed(search, own, own), grid, query_rows, class_rows)


def setting_scores(
    settings: Settings, ks: Sequence[int], found: Mapping[Space, SpaceScores]
) -> list[SettingScore]:
    return [
        score_setting(k, metric, weights, scale, [fold[point] for fold in one.scores])
        for (metric, scale), one in found.items()
        for point, (weights, k) in enumerate(product(settings.weights, ks))
    ]
