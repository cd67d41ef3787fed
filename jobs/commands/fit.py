"""`fit` keeps rows, settings, transform and training profile together, as a model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial as bind
from typing import Any

from tileknn.jobs.findings.answers import first_findings
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.findings.label_checks import check_labels
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import training_set
from tileknn.jobs.plan.disk_use import dataset_bytes, staged_bytes
from tileknn.jobs.plan.needs import cell_needs, search_needs
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.stages.inputs import prepare_stage, read_stages
from tileknn.jobs.stages.outputs import output_stages, summarize_stage
from tileknn.pipeline.planner import may_keep_cells, model_cell_bytes
from tileknn.pipeline.prepare.training_set import Prepared, TrainingSet, prepare
from tileknn.pipeline.prepare.typical_distances import typical_search
from tileknn.pipeline.routes import Search
from tileknn.pipeline.sampling import RowSource
from tileknn.pipeline.search.question import Question, require_rows
from tileknn.pipeline.shuffle.costs import grouping_bytes
from tileknn.storage.rows import MemoryRows, Rows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import ModelManifest
from tileknn.storage.store.model import ModelIndexes
from tileknn.storage.workspace.folder import Folder


def fit_stages(planning: Planning) -> list[Stage[Any]]:
    job, dataset = planning.job, planning.sketch(planning.job.train)
    if planning.knows_rows(job.train):
        require_rows(job.settings.k[0], dataset.good_rows, dataset.name, exclude_self=False)
    training, (read,) = _training(job, dataset), read_stages(job)
    question, sink = typical_search(training.sketch, training.k, ModelIndexes())
    ready = prepare_stage(training, bind(_prepare, job))
    grouped = _group_stage(planning, training, question, ready)
    typical = Search(question, sink)

    def model_bytes() -> int:
        cells = 0 if grouped is None else model_cell_bytes(training.sketch)[0]
        return dataset_bytes(job.train) + training.fitted_bytes + cells

    def profile(run: Run, _: Folder) -> Store:
        (prepared, warnings), indexes = run[ready], ModelIndexes({} if grouped is None else run[grouped])
        fitted = {name: MemoryRows(values) for name, values in prepared.model_arrays(indexes).items()}
        dataset, summary = prepared.training.dataset, first_findings(len(training.dataset), prepared)
        summary["warnings"] += warnings + column_warnings(job.settings, prepared)
        described = replace(dataset.manifest(run.origin, summary), kind="model")
        manifest = ModelManifest(**vars(described), fitted_arrays=tuple(sorted(fitted)))
        arrays = dataset.arrays() | fitted | indexes.arrays()
        return _model_folder(run).make_store(manifest, arrays)

    def needs() -> Needs:
        copied = dataset_bytes(job.train) - staged_bytes(job.settings, job.train)
        own = Needs(0, copied + training.fitted_bytes, figures={"rows": len(dataset)})
        return search_needs(typical.work, planning).plus(own)

    does = "Measure how far rows stand from their neighbors, and store them with all that was fitted"
    # Whether a model has cells must not depend on the ceiling, so there is always room to try them.
    task_bytes = max(typical.least_task_bytes, may_keep_cells(question) * grouping_bytes(training.sketch))
    stored = Stage("profile", does, profile, needs, task_bytes=task_bytes)
    outputs = output_stages(planning, summarize_stage(planning, lambda run, _: run[stored]), model_bytes)
    return [read, ready, *([] if grouped is None else [grouped]), stored, *outputs]


def _model_folder(run: Run) -> Folder:
    """The folder that becomes the model. What has to be staged is there already."""
    return run.folders["read train"] / "train"


def _training(job: Job, dataset: Dataset) -> TrainingSet:
    if job.outcome is not None:
        other = "target" if job.outcome == "label" else "label"
        roles = {role: name for role, name in dataset.layout.roles.items() if role != other}
        dataset = replace(dataset, layout=replace(dataset.layout, roles=roles))
    return replace(training_set(job, dataset), watched=True)


def _prepare(job: Job, run: Run, folder: Folder) -> tuple[Prepared, list[str]]:
    training = _training(job, run.datasets["train"])
    warnings, prepared = check_labels(training.dataset), prepare(training, run.engine, folder)
    _ = prepared.statistics  # This pass names the first bad row, where a sample might name any.
    return prepared, warnings


def _group_stage(
    planning: Planning, training: TrainingSet, question: Question, ready: Stage[tuple[Prepared, list[str]]]
) -> Stage[Mapping[str, Rows]] | None:
    """The stage that groups the rows into the model's cells, if it is to have any."""
    view, sample = training.sketch, planning.sampler(training, question)
    if (forecast := planning.planner.cells_for_model(question, sample)) is None:
        return None
    size, working = model_cell_bytes(view)

    def group(run: Run, folder: Folder) -> Mapping[str, Rows]:
        from tileknn.pipeline.cells.scanner import CellScanner

        engine = run.engine.holding((size + working) * folder.in_memory)
        scanner = CellScanner.grouped_anew(engine, run[ready][0].view, forecast, folder, _model_folder(run))
        if scanner is None:
            return {}
        engine.counts.cells, engine.counts.cell_bytes = scanner.partition.count, size
        return scanner.model_arrays()

    def needs() -> Needs:
        cells = cell_needs(forecast, planning, sample(), size)
        return cells._replace(tasks=len(RowSource(view).stretches()), lasting_disk=size, passing_disk=working)

    does = "Group near rows into cells, so that a batch reads only some"
    return Stage("group", does, group, needs, reads=forecast, task_bytes=grouping_bytes(view))
