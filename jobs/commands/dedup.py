"""`dedup` keeps each row unless an earlier kept row is within a radius."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial as bind
from typing import Any

import numpy as np

from tileknn.jobs.findings.answers import describe_answers, feature_findings
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import training_set
from tileknn.jobs.plan.disk_use import PlannedResult
from tileknn.jobs.plan.needs import search_needs
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.stages.inputs import prepare_stage, read_stages
from tileknn.jobs.stages.outputs import output_stages, store_result, summarize_stage
from tileknn.jobs.stages.search import answer_stage
from tileknn.pipeline.answer import Answering
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.prepare.training_set import Prepared, TrainingSet, prepare
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.question import Question, require_rows
from tileknn.pipeline.search.sink import Answered, plain_sink
from tileknn.pipeline.shuffle.costs import grouped_row_bytes
from tileknn.pipeline.stages.dedup import decide, decided_neighbors, dedup_work
from tileknn.pipeline.view import View
from tileknn.storage.rows import MemoryRows, Rows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store
from tileknn.storage.workspace.folder import Folder

_DECISION_BYTES = 32  # A row's nearest kept row as it is decided, and as searches have found it.


def dedup_stages(planning: Planning) -> list[Stage[Any]]:
    job, dataset = planning.job, planning.sketch(planning.job.train)
    if planning.knows_rows(job.train):
        require_rows(1, dataset.good_rows, dataset.name, exclude_self=False)
    training = _training(job, dataset)
    ready = prepare_stage(training, bind(_prepare, job))
    decided = _dedup_stage(planning, training, ready)

    def answer(run: Run, folder: Folder) -> Answered:
        found = bind(decided_neighbors, run[decided])
        return _answering(run[ready].view).run(run.engine, found, folder, folder / "result")

    def store(run: Run, _: Folder) -> Store:
        prepared, (arrays, tally) = run[ready], run[answered]
        builder = _builder(prepared.training.dataset)
        summary = feature_findings(len(dataset), prepared)  # Bad rows are in the result, with their status.
        describe_answers(summary, builder, tally)
        summary["duplicates"] = int(tally["duplicates"])
        if job.settings.radius:
            summary["warnings"] += column_warnings(job.settings, prepared)
        arrays = {**arrays, "typical_distance": MemoryRows(np.asarray(prepared.typical_distances))}
        return store_result(job, run, answered, builder, arrays, summary)

    result, does = PlannedResult(_builder(dataset), len(dataset)), "Write each row's decision"
    answered = answer_stage(planning, _answering(training.sketch), result, does, answer)
    outputs = output_stages(planning, summarize_stage(planning, store, result), result)
    return [*read_stages(job), ready, decided, answered, *outputs]


def _training(job: Job, dataset: Dataset) -> TrainingSet:
    training, schema = training_set(job, dataset), job.train.schema
    # No row's equals depend on a scaling, but its rounding could add some.
    is_unscaled = schema is not None and schema.purpose == "equal" and "scale" not in job.settings.given
    return replace(training, steps=()) if is_unscaled and job.model is None else training


def _prepare(job: Job, run: Run, folder: Folder) -> Prepared:
    prepared = prepare(_training(job, run.datasets["train"]), run.engine, folder)
    _ = prepared.view
    return prepared


def _dedup_stage(
    planning: Planning, training: TrainingSet, ready: Stage[Prepared]
) -> Stage[Mapping[str, Rows]]:
    """The stage that decides the rows. It is planned as if all were kept, and searched among each other."""
    view, rows, radius = training.sketch, len(training.dataset), planning.job.settings.radius or 0.0
    question, work = Question(replace(view), Consecutive(0, rows), view, 1, radius), dedup_work(view)
    search = planning.planner.plan(
        question, plain_sink(1, work.chunk_rows), planning.sampler(training, question)
    )

    def run(run: Run, folder: Folder) -> Mapping[str, Rows]:
        return decide(
            run.engine, run[ready].view, radius, folder, tries_cells=search.route.forecast is not None
        )

    def needs() -> Needs:
        # The largest search is of one half among the other.
        cells = search.cell_bytes(planning.planner.capacity) * 2 // 3 * (not planning.planner.in_memory)
        own = Needs(0, rows * (grouped_row_bytes(view) + _DECISION_BYTES), cells)
        return search_needs(work, planning).plus(own)

    does = f"Keep each of {rows:,} rows unless an earlier kept one is within {radius:g}"
    return Stage("dedup", does, run, needs, task_bytes=work.least_task_bytes, route=search.route.name)


def _builder(dataset: Dataset) -> ResultBuilder:
    return ResultBuilder(dataset, dataset, 1, purpose="dedup")


def _answering(view: View) -> Answering:
    rows = len(view.dataset)
    return Answering(Question(view, Consecutive(0, rows), view, 1), _builder(view.dataset).sink(rows))
