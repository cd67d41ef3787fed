"""`search` and `predict`: one search of TRAIN for the rows of QUERY."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.commands.asking import Asked
from tileknn.jobs.commands.stored_search import (
    check_same_bad_rows,
    check_votable,
    nearest_of,
    search_to_update,
)
from tileknn.jobs.findings.answers import (
    compare_with_training,
    describe_answers,
    first_findings,
    store_result,
)
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.findings.drift import describe_drift, measure_batch
from tileknn.jobs.findings.label_checks import check_labels
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import training_set, voting_of
from tileknn.jobs.plan.cell_plan import PlannedCells, cells_of_search
from tileknn.jobs.plan.disk_use import PlannedResult, fitting_bytes
from tileknn.jobs.plan.dry_run import describe_plan
from tileknn.jobs.plan.job import Maker, Run
from tileknn.jobs.plan.radius_plan import planned_estimate
from tileknn.jobs.summary import PlanSummary
from tileknn.pipeline.cells.prospect import Prospect
from tileknn.pipeline.outcomes import Outcomes, Truth
from tileknn.pipeline.predict.baseline import constant_answer
from tileknn.pipeline.predict.drift import UNUSUAL_QUANTILE, quantile
from tileknn.pipeline.predict.result_rows import Predictor, ResultBuilder
from tileknn.pipeline.prepare.groups import group_numbers
from tileknn.pipeline.prepare.profile import sums_bytes
from tileknn.pipeline.prepare.training_set import Prepared, TrainingSet, prepare
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.radius.search import PLANNED_NEIGHBORS, sorting_bytes, working_bytes
from tileknn.pipeline.radius.tiles import tile_work
from tileknn.pipeline.search.plan import Capacity, work_of
from tileknn.pipeline.search.tasks import ANY_ROW, Rule, require_rows
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, ranges
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store


class QueryJob(Maker):
    """Makes the result of `search` or `predict`."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._train, self._query, self._model, self._outcome = job.train, job.query, job.model, job.outcome
        self._stored, self._watches_drift = job.stored_search, job.watches_drift
        radius, self._has_k = job.settings.radius, job.k is not None
        self._rule = Rule(math.inf if radius is None else radius, job.settings.among)

    def _require_rows(self, rows: int, name: str) -> None:
        """Where lists may be short, one row will do."""
        is_full = self._rule == ANY_ROW
        require_rows(
            self.settings.k[0] if is_full else 1, rows, name, exclude_self=is_full and self._query is None
        )

    def plan(self, capacity: Capacity) -> PlanSummary:
        dataset = self._train.sketch()
        if self._train.source.rows is not None:
            self._require_rows(len(dataset), dataset.name)
        if self._stored is not None and self.settings.dry_run:
            check_votable(self._stored, self.settings, self.inputs)
        return self._plan(capacity, dataset, dataset if self._query is None else self._query.sketch())

    def _plan(self, capacity: Capacity, dataset: Dataset, queries: Dataset) -> PlanSummary:
        settings, exclude_self = self.settings, self._query is None
        training = self._training(dataset)
        predictor = None if training.outcomes is None else self._predictor(training.outcomes, None, queries)
        builder = replace(self._plain_builder(queries, dataset), predictor=predictor)
        rows = len(self._query_rows(queries, exact=self.inputs[-1].source.rows is not None))
        view, k = training.sketch, builder.k + exclude_self
        query_view = replace(view, dataset=queries)
        work = work_of(query_view, rows, view, k, builder.chunk_rows(rows), builder.row_bytes)
        is_self_search = exclude_self and rows == len(dataset)
        roles = builder.neighbor_roles if settings.radius is None else ()
        prospect = Prospect(query_view, view, k, work, builder.row_bytes, is_self_search, roles)
        cells = (
            PlannedCells(work)
            if self._stored
            else cells_of_search(settings, capacity, prospect, training, self.inputs)
        )
        result, pass_bytes = PlannedResult.of(builder, rows), training.task_bytes
        working = fitting_bytes(training) + self._watches_drift * sums_bytes(training.raw, census=True)
        working += 8 * (len(dataset) + len(queries)) * (settings.among is not None)
        if settings.radius is not None:
            result = result._replace(pairs=(pairs := self._expected_pairs(capacity, training, rows)))
            working += working_bytes(builder, rows, pairs, has_k=self._has_k)
            cells = cells if self._has_k else cells._replace(work=tile_work(cells.work))
            pass_bytes = max(pass_bytes, sorting_bytes(query_view, builder))
        plan = describe_plan(
            settings,
            capacity,
            cells,
            self.inputs,
            result=result,
            working_bytes=working,
            pass_bytes=pass_bytes,
        )
        return plan if result.pairs is None or not settings.dry_run else plan | {"pairs": result.pairs}

    def _expected_pairs(self, capacity: Capacity, training: TrainingSet, queries: int) -> int:
        """Only a dry run reads a sample. A real one does once its rows are prepared."""
        if not self.settings.dry_run:
            return 0
        estimate, rows = (
            planned_estimate(capacity, training, self.inputs, self._rule.radius),
            len(training.dataset),
        )
        if self._has_k:
            return min(estimate.pairs(queries, rows), queries * self.settings.k[0])
        if self.settings.among is None:
            estimate.check(queries, rows, self._rule.radius)
        return estimate.pairs(queries, rows)

    def _training(self, dataset: Dataset) -> TrainingSet:
        training = training_set(self.settings, dataset, self._outcome, self._model)
        is_short = self.settings.radius is not None or (
            self.settings.among is not None and training.k > len(dataset)
        )
        return replace(training, watched=self._watches_drift, k=1 if is_short else training.k)

    def _plain_builder(self, queries: Dataset, dataset: Dataset) -> ResultBuilder:
        k = self.settings.k[0] if self._has_k else PLANNED_NEIGHBORS
        fills = not self._training(dataset).is_searched_sparse
        return ResultBuilder(
            queries, dataset, k, includes_self=self.settings.include_self, fills_queries=fills
        )

    def _query_rows(self, queries: Dataset, *, exact: bool = True) -> Consecutive:
        start, stop = self.settings.rows
        if exact and start and start >= len(queries):
            raise InputError(f"`--rows` starts at {start}, but {queries.name} has only {len(queries)} rows.")
        return Consecutive(start, max(start, len(queries) if stop is None else min(stop, len(queries))))

    def _predictor(self, outcomes: Outcomes, class_counts: Array | None, queries: Dataset) -> Predictor:
        voting = voting_of(self.settings, self.settings.weights[0], outcomes, class_counts)
        truth = None
        if self._outcome is not None and self._outcome in queries.columns:
            truth = Truth.beside(outcomes, Outcomes.of(queries, self._outcome))
        return Predictor(outcomes, voting, truth, self.settings.proba, self.settings.min_confidence)

    def _builder(self, prepared: Prepared, queries: Dataset) -> ResultBuilder:
        training = prepared.training
        builder = self._plain_builder(queries, training.dataset)
        limit = self.settings.max_distance_quantile
        # A model's own distances say nothing of a search that passes over some of its rows.
        is_compared = limit is not None or (self._model is not None and self._rule == ANY_ROW)
        typical = prepared.typical_distances if is_compared else np.empty(0)
        if len(typical) and self._query is not None:
            builder = replace(builder, unusual_distance=quantile(typical, UNUSUAL_QUANTILE))
        if training.outcomes is None:
            return builder
        counts = prepared.class_counts if self.settings.class_weight == "balanced" else None
        predictor = self._predictor(training.outcomes, counts, queries)
        if limit is not None and len(typical):
            predictor = replace(predictor, max_distance=quantile(typical, limit))
        if predictor.truth is not None:
            bad_count = skipped["count"] if (skipped := prepared.skipped) else 0
            chunks = ranges(0, len(training.dataset), 2**18)
            usable = (prepared.view.usable_rows(*chunk, bad_count) for chunk in chunks)
            predictor = replace(predictor, baseline=constant_answer(training.outcomes, usable))
        return replace(builder, predictor=predictor)

    def build(self, run: Run) -> Store:
        settings, exclude_self = self.settings, self._query is None
        earlier = None
        if self._stored is not None:
            check_votable(self._stored, settings, self.inputs)
        elif settings.update and settings.output is not None:
            earlier = search_to_update(
                settings.output, run.origin, self.inputs, self._training(self._train.sketch())
            )
        dataset = run.dataset(self._train)
        warnings = check_labels(dataset) if self._outcome == "label" else []
        self._require_rows(len(dataset) - dataset.skipped, dataset.name)
        queries = dataset if self._query is None else run.dataset(self._query)
        query_rows = self._query_rows(queries)
        # Only now are the classes and the texts known.
        self._plan(run.engine.capacity(), dataset.sketch(), queries.sketch())
        prepared = prepare(self._training(dataset), run.engine, run.folder)
        # Other processes could not reach a model's cells, and they know nothing of groups.
        if (run.shared and self._train.in_memory) or settings.among is not None:
            prepared.cells = {}
        summary = first_findings(len(query_rows), prepared)
        if "id" in dataset.columns and "id" not in queries.columns:
            warnings.append(
                f"{queries.name} has no ids as the training rows have, so positions stand for them. "
                "If it has some elsewhere, name them with `--query-id`."
            )
        summary["warnings"] += warnings
        builder = self._builder(prepared, queries)
        query_view = (
            prepared.view
            if exclude_self
            else prepared.applied(prepared.view, queries, skip_bad_rows=settings.bad_rows == "skip")
        )
        if self._stored is not None:
            check_same_bad_rows(self._stored, summary)
        views = self._with_groups(run, prepared.view, query_view)
        asked = Asked(*views, query_rows, builder, exclude_self, self._rule, prepared.cells)
        if self._stored is not None:
            sink, tally = asked.voted(run, *nearest_of(self._stored, builder.k))
        elif settings.radius is None:
            sink, tally = asked.nearest(run, earlier)
        else:
            sink, tally = asked.within(run, earlier, has_k=self._has_k)
            summary["pairs"] = sink.arrays["indices"].shape[0]
        describe_answers(summary, builder, tally)
        compare_with_training(summary, builder.predictor, tally, prepared.training.metric)
        if self._watches_drift and len(query_rows):
            batch = measure_batch(run, prepared, query_view, (query_rows.start, query_rows.stop))
            describe_drift(summary, prepared, queries, batch, tally, scaled=settings.scale[0] != "none")
        summary["warnings"] += column_warnings(settings, prepared)
        percentiles = None
        if builder.unusual_distance is not None:
            percentiles = tuple(quantile(prepared.typical_distances, share / 100) for share in range(101))
        later: dict[str, Any] = {}
        if run.has_output:
            later["searched"] = {one.part: one.features_digest() for one in self.inputs}
            later["training_version"] = self._train.store.manifest.version_id if self._train.store else ""
        return store_result(
            run, self.command, self.inputs[-1], sink, summary, query_rows.start, percentiles, **later
        )

    def _with_groups(self, run: Run, training: View, queries: View) -> tuple[View, View]:
        if self.settings.among is None or self._stored is not None:
            return training, queries
        views = [training] if queries is training else [training, queries]
        numbers = group_numbers(run.engine, [view.dataset for view in views], run.folder)
        views = [replace(view, groups=own) for view, own in zip(views, numbers, strict=True)]
        return views[0], views[-1]
