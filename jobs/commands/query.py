"""`search` and `predict` ask one question of TRAIN for the rows of QUERY."""

import math
from dataclasses import replace
from functools import partial as bind
from typing import Any, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.findings.answers import (
    BALANCED_SHARES,
    compare_with_training,
    describe_answers,
    first_findings,
    query_warnings,
)
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.findings.drift import Measured, describe_drift, measure_batch
from tileknn.jobs.findings.label_checks import check_labels
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import training_set, voting_of
from tileknn.jobs.outputs.stored_search import searched_digests
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.stages.calibration import calibration_stage
from tileknn.jobs.stages.inputs import prepare_stage, read_stages
from tileknn.jobs.stages.kept import KeptArrays, neighbor_columns_stage
from tileknn.jobs.stages.outputs import neighbors_stage, output_stages, store_result, summarize_stage
from tileknn.jobs.stages.scores import area_stage
from tileknn.jobs.stages.search import Ready, search_stage
from tileknn.pipeline.predict.answers import Predictor
from tileknn.pipeline.predict.coverage import Calibration, Coverage
from tileknn.pipeline.predict.drift import UNUSUAL_QUANTILE, quantile
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.predict.scores import constant_answer
from tileknn.pipeline.prepare.prepared import Prepared, prepare
from tileknn.pipeline.prepare.profile import sums_bytes
from tileknn.pipeline.prepare.reduce import pass_tasks
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.question import MOST_PAIRS_HELD, Question, require_rows
from tileknn.pipeline.search.sink import Answered
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, ranges
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store
from tileknn.storage.store.lists import NeighborIds
from tileknn.storage.store.model import ModelIndexes
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.writers.export import TABLE_SUFFIXES
from tileknn.storage.writers.sizes import HELD_ID_BYTES


class Preparation(NamedTuple):
    """The sketches of a job's training set and question, and the stages that make them ready to search."""

    training: TrainingSet
    question: Question
    stages: list[Stage[Ready]]  # The last has the outcome that counts.


def ready_stages(planning: Planning) -> Preparation:
    job = planning.job
    dataset, queries = planning.sketch(job.train), planning.sketch(job.inputs[-1])
    if planning.knows_rows(job.train):
        is_full = job.settings.radius is None and job.settings.among is None  # Or else one row will do.
        k, usable = job.settings.k[0] if is_full else 1, dataset.good_rows
        require_rows(k, usable, dataset.name, exclude_self=is_full and job.query is None)
    if (start := job.settings.rows[0]) and start >= len(queries) and planning.knows_rows(job.inputs[-1]):
        raise InputError(f"`--rows` starts at {start}, but {queries.name} has only {len(queries)} rows.")
    training = _training(job, dataset)
    question = _question(job, training, training.sketch, replace(training.sketch, dataset=queries))
    stages = [prepared := prepare_stage(training, bind(_prepare, planning))]
    if job.settings.coverage is not None:
        stages.append(
            calibration_stage(planning, training, bind(_indexed, prepared), bind(_calibrated, job, prepared))
        )
    return Preparation(training, question, stages)


def query_stages(planning: Planning) -> list[Stage[Any]]:
    job, (training, question, preparing) = planning.job, ready_stages(planning)
    queries, ready = question.queries.dataset, preparing[-1]
    search, result = search_stage(planning, training, question, _builder(job, training, queries), ready)
    area = area_stage(result, job.settings.rows[0], ready, search)
    drift = _drift_stage(training, question, ready) if job.watches_drift else None
    kept = neighbor_columns_stage(
        planning, question, result, lambda run: (run[ready].question.training, run[search].arrays["indices"])
    )
    in_result = kept if job.command == "search" else None
    summarized = summarize_stage(planning, bind(_store, job, ready, search, area, drift, in_result), result)
    neighbors = None
    if job.settings.neighbors is not None:
        neighbors = neighbors_stage(planning, question, result, summarized, lambda run: run[ready][1:3], kept)
    finding: list[Stage[Any]] = [one for one in (search, area, kept, drift) if one is not None]
    return [*read_stages(job), *preparing, *finding, *output_stages(planning, summarized, result, neighbors)]


def _training(job: Job, dataset: Dataset) -> TrainingSet:
    settings, training = job.settings, training_set(job, dataset)
    is_short = settings.radius is not None or (settings.among is not None and training.k > len(dataset))
    return replace(training, watched=job.watches_drift, k=1 if is_short else training.k)


def _question(job: Job, training: TrainingSet, rows: View, queries: View) -> Question:
    """The job's question about these views, which may be sketches."""
    settings, (start, stop), count = job.settings, job.settings.rows, len(queries.dataset)
    if settings.among is not None:
        rows, queries = (replace(view, groups=view.dataset.columns.get("group")) for view in (rows, queries))
    return Question(
        queries=rows if job.query is None else queries,
        query_rows=Consecutive(start, max(start, count if stop is None else min(stop, count))),
        training=rows.selected(),
        k=job.k,
        radius=math.inf if settings.radius is None else settings.radius,
        among=settings.among,
        exclude_self=job.query is None,
        indexes=training.indexes,
        radii=settings.radii,
        pair_limit=settings.pair_limit,
    )


def _builder(
    job: Job, training: TrainingSet, queries: Dataset, class_counts: Array | None = None
) -> ResultBuilder:
    """The builder of the result, as far as the shapes decide it."""
    settings, outcomes, predictor = job.settings, training.outcomes, None
    if outcomes is not None:
        voting = voting_of(settings, settings.weights[0], outcomes, class_counts)
        coverage = None if settings.coverage is None else Coverage(settings.coverage)
        predictor = Predictor(
            outcomes, voting, None, settings.proba, settings.min_confidence, coverage=coverage
        )
    return ResultBuilder(
        queries,
        training.dataset,
        job.k or MOST_PAIRS_HELD,  # Flat lists are cut into chunks as lists of that length are.
        predictor,
        includes_self=settings.include_self,
        fills_queries=not training.is_searched_sparse,
        defers_ids=_defers_ids(job, training.dataset, len(queries)),
    ).for_queries(queries)


def _defers_ids(job: Job, training: Dataset, queries: int) -> bool:
    """Whether the writer of a table can hold all the text ids, and has more lines to write than that. To
    store the neighbors' ids on the way would then take longer than the writing."""
    ids, output = training.columns.get("id"), (job.settings.output or "").lower()
    if job.command != "search" or ids is None or ids.dtype != TEXT or not output.endswith(TABLE_SUFFIXES):
        return False
    fits = len(training) * (training.longest_text + 4) <= HELD_ID_BYTES
    return fits and queries * (job.k or 1) >= len(training)


def _prepared_builder(job: Job, prepared: Prepared, question: Question) -> ResultBuilder:
    """The builder of the result, with what it takes from the training rows."""
    training, limit = prepared.training, job.settings.max_distance_quantile
    # A model's own distances say nothing of a search that passes over some of its rows.
    meets_all = not question.may_be_short and question.training.mask is None
    is_compared = limit is not None or (job.model is not None and job.watches_drift and meets_all)
    typical = prepared.typical_distances if is_compared else np.empty(0)
    is_balanced = training.outcomes is not None and job.settings.class_weight == "balanced"
    builder = _builder(
        job, training, question.queries.dataset, prepared.class_counts if is_balanced else None
    )
    if len(typical) and job.query is not None:
        builder = replace(builder, unusual_distance=quantile(typical, UNUSUAL_QUANTILE))
    if (predictor := builder.predictor) is None:
        return builder
    if limit is not None and len(typical):
        predictor = replace(predictor, max_distance=quantile(typical, limit))
    if predictor.truth is not None:
        bad_count = skipped["count"] if (skipped := prepared.skipped) else 0
        chunks = ranges(0, len(training.dataset), 2**18)
        usable = (prepared.view.usable_rows(*chunk, bad_count) for chunk in chunks)
        predictor = replace(predictor, baseline=constant_answer(predictor.outcomes, usable))
    return replace(builder, predictor=predictor)


def _prepare(planning: Planning, run: Run, folder: Folder) -> Ready:
    job = planning.job
    dataset, queries = run.datasets["train"], run.datasets[job.inputs[-1].name]
    warnings = check_labels(dataset) if job.outcome == "label" else []
    warnings += [] if job.settings.is_lazy else query_warnings(dataset, queries, are_pixels=bool(job.map))
    prepared = prepare(_training(job, dataset), run.engine, folder)
    query_view = prepared.applied(prepared.view, queries, skip_bad_rows=job.settings.bad_rows == "skip")
    question = _question(job, prepared.training, prepared.view, query_view)
    findings = first_findings(len(question), prepared)
    findings["warnings"] += warnings
    searched = {}
    if run.claims.output is not None or planning.earlier is not None:
        searched = searched_digests(job, run.engine, prepared, question, planning.earlier)
    if job.settings.coverage is None:
        return Ready(prepared, question, _prepared_builder(job, prepared, question), findings, searched)
    # The rest waits for the calibration, whose search may give the typical distances too.
    return Ready(prepared, question, _builder(job, prepared.training, queries), findings, searched)


def _indexed(ready: Stage[Ready], run: Run) -> tuple[Prepared, ModelIndexes]:
    return run[ready].prepared, run[ready].question.indexes


def _calibrated(job: Job, ready: Stage[Ready], run: Run, _: Calibration, coverage: Coverage) -> Ready:
    builder = _prepared_builder(job, run[ready].prepared, run[ready].question)
    assert builder.predictor is not None
    return run[ready]._replace(
        builder=replace(builder, predictor=replace(builder.predictor, coverage=coverage))
    )


def _drift_stage(training: TrainingSet, planned: Question, ready: Stage[Ready]) -> Stage[Measured | None]:
    def measure(run: Run, folder: Folder) -> Measured | None:
        prepared, question, *_ = run[ready]
        rows = question.query_rows
        assert isinstance(rows, Consecutive)
        return (
            measure_batch(run.engine, folder, prepared, question.queries, (rows.start, rows.stop))
            if len(rows)
            else None
        )

    def needs() -> Needs:
        return Needs(pass_tasks(planned.queries), sums_bytes(training.raw, census=True))

    return Stage("drift", "Compare the queries' columns with the training rows'", measure, needs)


def _store(
    job: Job,
    ready: Stage[Ready],
    search: Stage[Answered],
    area: Stage[float | None] | None,
    drift: Stage[Measured | None] | None,
    kept: Stage[KeptArrays] | None,
    run: Run,
    folder: Folder,
) -> Store:
    (prepared, _, builder, summary, searched), (arrays, tally) = run[ready], run[search]
    if job.settings.radius is not None:
        summary["pairs"] = arrays["indices"].shape[0]
    describe_answers(summary, builder, tally)
    compare_with_training(summary, builder.predictor, tally, prepared.training.metric)
    if area is not None and (roc_auc := run[area]) is not None:
        summary["scores"]["roc_auc"] = roc_auc
    if job.settings.class_weight == "balanced" and builder.predictor is not None:
        summary["warnings"].append(BALANCED_SHARES)
    if drift is not None and (measured := run[drift]) is not None:
        scaled = job.settings.scale[0] != "none"
        describe_drift(summary, prepared, builder.queries, measured, tally, scaled=scaled)
    summary["warnings"] += column_warnings(job.settings, prepared, job.better_scale)
    more: dict[str, Any] = {} if kept is None else {"of_neighbors": run[kept]}
    if builder.unusual_distance is not None:
        more["typical_distances"] = tuple(quantile(prepared.typical_distances, at / 100) for at in range(101))
    if run.claims.output is not None:
        version = job.train.store.manifest.version_id if job.train.store else ""
        more |= {"searched": searched, "training_version": version}
    store = store_result(job, run, search, builder, arrays, summary, **more)
    if not builder.defers_ids:
        return store
    named = NeighborIds(store.arrays["indices"], builder.training.columns["id"])
    return replace(store, arrays={**store.arrays, "neighbor_id": named})
