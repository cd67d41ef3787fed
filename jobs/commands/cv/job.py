"""`cv`: one search per fold, metric and scaling serves every k and weighting."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from tileknn.jobs.commands.cv.advice import Evidence, advise
from tileknn.jobs.commands.cv.best import (
    FoldScore,
    choose,
    score_areas,
    score_baseline,
    score_fold,
    score_setting,
    shortfall,
)
from tileknn.jobs.commands.cv.grid import scheme_of, usable_k
from tileknn.jobs.findings.answers import describe_answers, first_findings, store_result
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.findings.label_checks import check_labels
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import training_set, voting_of
from tileknn.jobs.plan.cell_plan import cells_of_model, cells_of_search
from tileknn.jobs.plan.disk_use import (
    PlannedResult,
    fitting_bytes,
    model_bytes,
    output_bytes,
    staged_bytes,
    stored_bytes,
)
from tileknn.jobs.plan.dry_run import describe_plan
from tileknn.jobs.plan.job import Maker, Run
from tileknn.jobs.summary import PlanSummary
from tileknn.pipeline.cells.prospect import Prospect, may_keep_cells
from tileknn.pipeline.cells.route import Question
from tileknn.pipeline.outcomes import Outcomes, Truth
from tileknn.pipeline.predict.result_rows import Predictor, ResultBuilder
from tileknn.pipeline.prepare.training_set import TrainingSet, prepare
from tileknn.pipeline.search.plan import Capacity, work_of
from tileknn.pipeline.search.tasks import Search, require_rows
from tileknn.pipeline.validate.fold_scores import (
    FoldScorer,
    FoldSink,
    GridPoint,
    Validated,
    assemble,
    assembly_bytes,
    assembly_disk_bytes,
    counting_bytes,
    without_fold,
)
from tileknn.pipeline.validate.folds import Folds, assign_folds
from tileknn.pipeline.view import LENIENT_METRIC, Mask, View
from tileknn.storage.rows import Array, MemoryRows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store

# Searches run side by side until their transforms, votes and tallies take this much.
_ROUND_BYTES = 2**24
_TALLY_BYTES = 2000  # For each grid point and part of a search.
# What is remembered of a finished search, and for each of its grid points.
_SEARCH_BYTES, _SCORE_BYTES = 3000, 300
_RECEIPT_BYTES = 80  # On disk, for each grid point or array of a search.

Space = tuple[str, str]  # A metric and a scaling.


class _FoldSearch(NamedTuple):
    space: Space
    question: Question
    sink: FoldSink
    validated: Validated


@dataclass
class _Searched:
    """What is kept of the searches in one space, fold by fold."""

    view: View  # The first fold's.
    folds: list[Validated] = field(default_factory=list)
    scores: list[list[FoldScore]] = field(default_factory=list)  # Folds × grid points.
    duplicates: int = 0


class _Rounds(NamedTuple):
    searches: int  # Side by side.
    held_bytes: int  # By the job, beside its tasks.


class ValidationJob(Maker):
    """Scores a grid of settings, and keeps the best one's out-of-fold predictions."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._train, self._outcome, self._scheme = job.train, job.outcome, scheme_of(job)

    def _training_set(self, dataset: Dataset, space: Space, mask: Mask) -> TrainingSet:
        """A fold's. Its classes are counted when the folds are dealt, and k is checked against them."""
        settings = replace(self.settings, metric=space[:1], scale=space[1:], k=(1,))
        return replace(training_set(settings, dataset, None), mask=mask)

    def plan(self, capacity: Capacity) -> PlanSummary:
        settings, dataset = self.settings, self._train.sketch()
        if self._train.source.rows is not None:
            require_rows(
                settings.k[-1] if "k" in settings.given else 1, len(dataset), dataset.name, exclude_self=True
            )
        return self._plan(capacity, dataset)

    def _plan(self, capacity: Capacity, dataset: Dataset) -> PlanSummary:
        settings, scheme, whole = self.settings, self._scheme, self._whole(dataset)
        assert whole.outcomes is not None
        trainings, scorer = self._sketches(dataset), self._scorer(whole.outcomes)
        rows = math.ceil(min(len(dataset), scheme.sample or len(dataset)) * scheme.shares[0])
        k, points = settings.k[-1], len(settings.k) * len(settings.weights)
        row_bytes, cells, areas = scorer.row_bytes(k, points), [], []
        for training in trainings:
            view = training.sketch
            chunk_rows = scorer.chunk_rows(rows, view.stored_row_values, k, points)
            areas.append(scorer.area_bytes(rows, chunk_rows, k))
            work = work_of(view, rows, view, k + 1, chunk_rows, row_bytes)
            prospect = Prospect(view, view, k + 1, work, row_bytes, False, [whole.outcomes.role])
            cells.append(cells_of_search(settings, capacity, prospect, training, self.inputs))
        builder = self._builder(dataset, whole.outcomes, k, settings.weights[0], None)
        passes = [whole.task_bytes, counting_bytes(scorer), *(training.task_bytes for training in trainings)]
        passes += areas
        passes.append(assembly_bytes(whole.raw, builder, k, builder.chunk_rows(len(dataset))))
        rounds, searches = self._rounds(dataset, scorer), len(trainings) * scheme.validated
        fitted = sum(
            fitting_bytes(one) for one in trainings[: len(settings.scale)] if one.steps or one.is_encoded
        )
        neighbors = len(trainings) * stored_bytes(scorer.columns(k, points), rows, chunk_rows, 0)
        working = (
            (16 if scheme.by == "time" else 8) * len(dataset)
            + fitting_bytes(whole)
            + scheme.validated * (fitted + neighbors)
        )
        working += searches * (points + 4) * _RECEIPT_BYTES
        if settings.save_model is not None and settings.dry_run:
            # It is fitted once the staged rows are gone.
            model = output_bytes(settings.save_model, model_bytes(self._train, trainings[-1]))
            working += model - staged_bytes(settings, self._train)
            if may_keep_cells(trainings[-1].sketch, k + 1):
                widest = replace(trainings[-1], mask=None, k=k)
                working += cells_of_model(capacity, cells[-1].work, widest, self._train).disk_bytes
        if settings.dry_run:  # The ids and labels are joined once the cells are gone.
            joining = assembly_disk_bytes(capacity, whole.raw, builder, k, scheme.validated)
            working += max(0, joining - max(one.disk_bytes for one in cells))
        plan = describe_plan(
            settings,
            replace(capacity, held_bytes=rounds.held_bytes),
            max(cells, key=lambda one: (one.summary is not None, one.disk_bytes, one.work.least_task_bytes)),
            self.inputs,
            result=PlannedResult.of(builder, len(dataset)),
            working_bytes=working,
            pass_bytes=max(*passes, *(one.work.least_task_bytes for one in cells)),
            searches=searches,
            side_by_side=rounds.searches,
        )
        return plan | {"rows": len(dataset)}

    def _sketches(self, dataset: Dataset) -> list[TrainingSet]:
        """A fold's training set in each space, for their sizes."""
        mask = Mask(MemoryRows(np.empty(0)), 0, inside=False)  # It only has to be there, to be counted.
        spaces = product(self.settings.metric, self.settings.scale)
        return [self._training_set(dataset, space, mask) for space in spaces]

    def _scorer(self, outcomes: Outcomes) -> FoldScorer:
        return FoldScorer.of(outcomes, self.settings.scoring, self._scheme.validated)

    def _rounds(self, dataset: Dataset, scorer: FoldScorer) -> _Rounds:
        settings, trainings = self.settings, self._sketches(dataset)
        points, searches = len(settings.k) * len(settings.weights), len(trainings) * self._scheme.validated
        views = [training.sketch for training in trainings]
        transform = max(sum(one.nbytes for one in (view.transform, view.encoding) if one) for view in views)
        each = transform + 8 * dataset.class_count + points * scorer.parts * _TALLY_BYTES
        side_by_side = min(searches, max(1, _ROUND_BYTES // each))
        # The first fold's transforms, the statistics of all the rows, and the scores stay to the end.
        kept = len(settings.scale) * transform // 2 + 32 * len(trainings[0].encoding.numbers)
        kept += searches * (_SEARCH_BYTES + points * _SCORE_BYTES)
        return _Rounds(side_by_side, side_by_side * each + kept)

    def build(self, run: Run) -> Store:
        settings, dataset = self.settings, run.dataset(self._train)
        warnings = check_labels(dataset) if self._outcome == "label" else []
        self._plan(run.engine.capacity(), dataset.sketch())  # Only now are the classes and the texts known.
        prepared = prepare(self._whole(dataset), run.engine, run.folder)
        whole, outcomes, found = prepared.training.raw, prepared.training.outcomes, prepared.profile
        assert outcomes is not None and settings.scoring is not None
        require_rows(1, found.rows, dataset.name, exclude_self=True)
        folds = assign_folds(whole, outcomes, found, self._scheme, run.folder)
        if folds.scheme != self._scheme:  # Only now is it known how many groups there are to leave out.
            self._scheme = folds.scheme
            self._plan(run.engine.capacity(), dataset.sketch())
        ks = usable_k(settings, folds, dataset.name)
        searched = self._search_all(run, whole, outcomes, folds, ks)
        results = [
            score_setting(k, metric, weights, scale, [fold[point] for fold in one.scores])
            for (metric, scale), one in searched.items()
            for point, (weights, k) in enumerate(product(settings.weights, ks))
        ]
        summary = first_findings(len(dataset), prepared) | choose(results, settings.scoring)
        best = summary["best"]
        winner = searched[best["metric"], best["scale"]]
        builder = self._builder(dataset, outcomes, best["k"], best["weights"], folds.class_counts)
        sink, tally = assemble(run.engine, run.result, run.folder, whole, folds, builder, winner.folds)
        describe_answers(summary, builder, tally)
        summary |= score_baseline(folds, outcomes, settings.scoring)
        if (sentence := shortfall(summary)) is not None:
            summary |= {"shortfall": sentence, "warnings": [sentence, *summary["warnings"]]}
        unsigned = (one for one in searched.values() if not one.view.metric.definition.signed)
        duplicates = min((one.duplicates for one in unsigned), default=0)
        space = replace(winner.view, mask=None, skip_bad_rows=True)
        summary["warnings"] += warnings + advise(
            Evidence(replace(settings, k=ks), best, found, folds, outcomes, duplicates, space)
        )
        summary["warnings"] += column_warnings(settings, prepared, best["scale"])
        return store_result(run, self.command, self._train, sink, summary)

    def _builder(
        self, dataset: Dataset, outcomes: Outcomes, k: int, weights: str, class_counts: Array | None
    ) -> ResultBuilder:
        voting = voting_of(self.settings, weights, outcomes, class_counts)
        predictor = Predictor(outcomes, voting, Truth.beside(outcomes, outcomes), self.settings.proba)
        return ResultBuilder(dataset, dataset, k, predictor)

    def _whole(self, dataset: Dataset) -> TrainingSet:
        """All rows, as they are. One that some setting cannot take is left out of every setting, so that
        all are compared on the same rows."""
        settings = self.settings
        keeps_zeros = "none" in settings.scale and settings.pca is None
        strict = (metric for metric in settings.metrics if keeps_zeros and metric.definition.screens_rows)
        return TrainingSet(
            dataset,
            next(strict, LENIENT_METRIC),
            1,
            settings.bad_rows == "skip",
            outcome=self._outcome,
            imputes=settings.impute == "median",
        )

    def _search_all(
        self, run: Run, whole: View, outcomes: Outcomes, folds: Folds, ks: tuple[int, ...]
    ) -> dict[Space, _Searched]:
        """In rounds, of which only scores are kept, so that more folds take no more memory."""
        settings, scorer = self.settings, self._scorer(outcomes)
        assert settings.scoring is not None
        side_by_side, run.engine.held_bytes = self._rounds(whole.dataset, scorer)
        rounds = math.ceil(self._scheme.validated * len(settings.metric) * len(settings.scale) / side_by_side)
        waiting, searched = self._searches(run, whole, scorer, folds, ks), dict[Space, _Searched]()
        for number in range(1, rounds + 1):
            searches = list(islice(waiting, side_by_side))
            stage = "searching" if rounds == 1 else f"searching, round {number} of {rounds}"
            tallies = run.router.search([one.question for one in searches], stage)
            sinks = [one.sink for one in searches if scorer.by_share]
            areas = run.engine.map(
                (sink.areas for sink in sinks), max((sink.area_bytes for sink in sinks), default=0)
            )
            for tally in tallies:
                one = searches.pop(0)
                kept = searched.setdefault(one.space, _Searched(one.question.search.training))
                if scorer.by_share:
                    kept.scores.append([score_areas(*point) for point in next(areas)])
                else:
                    points = one.sink.point_tallies(tally)
                    kept.scores.append(
                        [score_fold(parts, settings.scoring, one.space[0]) for parts in points]
                    )
                kept.folds.append(one.validated)
                kept.duplicates += int(tally["duplicates"])
                del one  # Its transform would otherwise outlast the next one's fitting.
        return searched

    def _searches(
        self, run: Run, whole: View, scorer: FoldScorer, folds: Folds, ks: tuple[int, ...]
    ) -> Iterator[_FoldSearch]:
        settings, loo = self.settings, self._scheme.leave_one_out
        overall = voting_of(settings, settings.weights[0], scorer.outcomes, folds.class_counts)
        for fold in range(self._scheme.validated):
            mask, query_rows = folds.training(fold), folds.validation(fold)
            class_rows = None
            if settings.class_weight == "balanced" and not loo:
                class_rows = folds.count_classes(fold, scorer.outcomes, run.folder)
            voting = without_fold(overall, class_rows)
            points = [
                GridPoint(k, replace(voting, weights=weights)) for weights, k in product(settings.weights, ks)
            ]
            for scale in settings.scale:
                # The steps are fitted to the rows as they are, so one transform serves every metric.
                training = self._training_set(whole.dataset, (settings.metric[0], scale), mask)
                fitted = prepare(training, run.engine, run.folder, f"fold-{fold}").view
                for name, metric in zip(settings.metric, settings.metrics, strict=True):
                    view = replace(training, metric=metric).searched(fitted)
                    folder = run.folder / f"{name}-{scale}-{fold}"
                    sink = FoldSink.into(folder, scorer, points, len(query_rows), view.stored_row_values)
                    folders = folder / "partials", folder / "receipts"
                    search = Search(replace(view, mask=None), query_rows, view, ks[-1], loo, sink, *folders)
                    validated = Validated(query_rows, sink.arrays, class_rows)
                    question = Question(search, folder / "cells", [scorer.outcomes.role])
                    yield _FoldSearch((name, scale), question, sink, validated)
