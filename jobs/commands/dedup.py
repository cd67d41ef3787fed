"""`dedup` keeps each row unless an earlier kept row is within a radius."""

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
from tileknn.jobs.summary import PlanSummary
from tileknn.pipeline.answer import Answering, BlockReader
from tileknn.pipeline.dedup.sizes import bucket_count, stretches
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.prepare.prepared import Prepared, prepare
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.prepare.typical_distances import typical_rows, typical_search
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.question import Question, require_rows
from tileknn.pipeline.search.sink import Answered, plain_sink
from tileknn.pipeline.stages.dedup import Dedup
from tileknn.pipeline.stages.leaves import among_kept, leaves_work
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, MemoryRows, take
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store
from tileknn.storage.wording import each_of
from tileknn.storage.workspace.folder import Folder

_HASHES_ROUTE = "hashes"


def dedup_stages(planning: Planning) -> list[Stage[Any]]:
    job, dataset = planning.job, planning.sketch(planning.job.train)
    if planning.knows_rows(job.train):
        require_rows(1, dataset.good_rows, dataset.name, exclude_self=False)
    training = _training(job, dataset)
    ready = prepare_stage(training, bind(_prepare, job))
    decided = _dedup_stage(planning, training, ready)

    def answer(run: Run, folder: Folder) -> Answered:
        return _answering(run[ready].view).run(run.engine, run[decided], folder, folder / "result")

    def store(run: Run, folder: Folder) -> Store:
        prepared, (arrays, tally) = run[ready], run[answered]
        builder = _builder(prepared.training.dataset)
        summary = feature_findings(len(dataset), prepared)  # Bad rows are in the result, with their status.
        describe_answers(summary, builder, tally)
        summary["duplicates"] = int(tally["duplicates"])
        if job.settings.radius:
            summary["warnings"] += column_warnings(job.settings, prepared)
        # Only a report shows these distances, and none can be made later of an output that is a table.
        if run.claims.output is None or run.claims.output.output.is_store or job.settings.report is not None:
            arrays = {**arrays, "typical_distance": MemoryRows(_nearest_others(job, prepared, run, folder))}
        return store_result(job, run, answered, builder, arrays, summary)

    result, does = PlannedResult(_builder(dataset), len(dataset)), "Write each row's decision"
    answered = answer_stage(planning, _answering(training.sketch), result, does, answer)
    outputs = output_stages(planning, summarize_stage(planning, store, result), result)
    return [*read_stages(job), ready, decided, answered, *outputs]


def _training(job: Job, dataset: Dataset) -> TrainingSet:
    training, schema = training_set(job, dataset), job.train.schema
    # A scaling changes no equal rows, but its rounding could make unequal ones equal.
    is_unscaled = schema is not None and schema.purpose == "equal" and "scale" not in job.settings.given
    return replace(training, steps=()) if is_unscaled and job.model is None else training


def _prepare(job: Job, run: Run, folder: Folder) -> Prepared:
    prepared = prepare(_training(job, run.datasets["train"]), run.engine, folder)
    _ = prepared.view  # It is fitted on first use, which belongs to this stage.
    return prepared


def _nearest_others(job: Job, prepared: Prepared, run: Run, folder: Folder) -> Array:
    """For a sample of the rows, the distance to the nearest row that may be a duplicate, ascending."""
    view = _dedup(job, prepared.view).view
    rows = typical_rows(view)
    rows = rows if view.mask is None else rows[view.mask.holds(take(view.mask.folds, rows))]
    rows = rows[view.statuses(rows) == 0]
    if len(rows) < 2:
        return np.empty(0)
    search = typical_search(view, [1], prepared.training.indexes, job.settings.among and "same_group")
    return np.sort(search.of_rows(rows).run(run.engine, folder).values[:, 0])


def _dedup_stage(planning: Planning, training: TrainingSet, ready: Stage[Prepared]) -> Stage[BlockReader]:
    """The stage that decides the rows. It is planned as if all were kept."""
    settings, planned = planning.job.settings, _dedup(planning.job, training.sketch)
    view, rows, radius, search = planned.view, len(training.dataset), planned.radius, None
    if not planned.by_hashes:
        question = among_kept(replace(view), Consecutive(0, rows), view, radius)
        sink = plain_sink(1, leaves_work(view, radius).chunk_rows)
        search = planning.planner.plan(question, sink, planning.sampler(training, question))

    def run(run: Run, folder: Folder) -> BlockReader:
        dedup = _dedup(planning.job, run[ready].view)
        tries_cells = search is None or bool(search.route.forecast)
        return dedup.run(run.engine, _answering(dedup.view).block_rows, folder, tries_cells=tries_cells)

    def needs() -> Needs:
        if search is None:
            tasks = len(stretches(view))
            figures = PlanSummary(rows=rows, training_rows=rows, tasks=tasks)
            read = training.dataset.feature_bytes
            return Needs(tasks + bucket_count(view), planned.disk_bytes, 0, read, figures=figures)
        # The largest search is of one half among the other.
        cells = search.cell_bytes(planning.planner.capacity) * 2 // 3 * (not planning.planner.in_memory)
        return search_needs(leaves_work(view, radius), planning).plus(Needs(0, planned.disk_bytes, cells))

    better = "an earlier" if settings.prefer is None else "a preferred"
    does = f"Keep {each_of(rows, 'row')} unless {better} kept one{' of its group' * bool(settings.among)}"
    route = _HASHES_ROUTE if search is None else search.route.name
    return Stage(
        "dedup", f"{does} is within {radius:g}", run, needs, task_bytes=planned.task_bytes, route=route
    )


def _dedup(job: Job, view: View) -> Dedup:
    groups = view.dataset.columns["group"] if job.settings.among else None
    return Dedup(replace(view, groups=groups).selected(), job.settings.radius or 0.0)


def _builder(dataset: Dataset) -> ResultBuilder:
    return ResultBuilder(dataset, dataset, 1, purpose="dedup")


def _answering(view: View) -> Answering:
    rows = len(view.dataset)
    return Answering(Question(view, Consecutive(0, rows), view, 1), _builder(view.dataset).sink(rows))
