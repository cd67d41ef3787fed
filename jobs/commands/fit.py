"""`fit` keeps rows, settings, transform and training profile together, as a model."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial as bind
from typing import Any

from tileknn.jobs.findings.answers import coverage_findings, first_findings
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.findings.label_checks import check_labels
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import training_set
from tileknn.jobs.plan.disk_use import dataset_bytes, staged_bytes
from tileknn.jobs.plan.needs import cell_needs, search_needs
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.stages.calibration import calibration_stage
from tileknn.jobs.stages.inputs import prepare_stage, read_stages
from tileknn.jobs.stages.outputs import output_stages, summarize_stage
from tileknn.pipeline.cells.forecast import model_bundle_count
from tileknn.pipeline.codes import sizes as code_sizes
from tileknn.pipeline.planner import may_keep_bundles, may_keep_cells, model_cell_bytes
from tileknn.pipeline.prepare.groups import make_bundles
from tileknn.pipeline.prepare.prepared import Prepared, prepare
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.prepare.typical_distances import KEPT_K, SAMPLED_ROWS, typical_search
from tileknn.pipeline.routes import Search
from tileknn.pipeline.sampling import RowSource
from tileknn.pipeline.search.question import Question, require_rows
from tileknn.pipeline.shuffle.costs import arranging_bytes
from tileknn.storage.rows import MemoryRows, Rows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import FORMAT_VERSION, ModelManifest
from tileknn.storage.store.model import ModelIndexes
from tileknn.storage.workspace.folder import Folder

_Indexing = Stage[Mapping[str, Rows]]
_Ready = Stage[tuple[Prepared, list[str]]]


def fit_stages(planning: Planning) -> list[Stage[Any]]:
    job, dataset = planning.job, planning.sketch(planning.job.train)
    if planning.knows_rows(job.train):
        require_rows(job.settings.k[0], dataset.good_rows, dataset.name, exclude_self=False)
    training, (read,) = _training(job, dataset), read_stages(job)
    sample = typical_search(training.sketch, [training.k], ModelIndexes())
    ready = prepare_stage(training, bind(_prepare, job))
    indexing, index_bytes = _index_stages(planning, training, sample.question, ready)
    if "codes" in indexing:
        sample = typical_search(training.sketch, [*KEPT_K, training.k], ModelIndexes())
    typical = Search(sample.question, sample.sink)

    def indexed(run: Run) -> tuple[Prepared, ModelIndexes]:
        return run[ready][0], ModelIndexes(**{kind: run[stage] for kind, stage in indexing.items()})

    calibrating = []
    if job.settings.coverage is not None and job.outcome is not None:
        calibrating.append(
            calibration_stage(planning, training, indexed, lambda _, scores, limit: (scores, limit))
        )

    def model_bytes() -> int:
        return dataset_bytes(job.train) + training.fitted_bytes + index_bytes

    def profile(run: Run, _: Folder) -> Store:
        (prepared, indexes), warnings = indexed(run), run[ready][1]
        fitted = {name: MemoryRows(values) for name, values in prepared.model_arrays(indexes).items()}
        dataset, summary = prepared.training.dataset, first_findings(len(training.dataset), prepared)
        summary["warnings"] += warnings + column_warnings(job.settings, prepared, job.better_scale)
        for calibration, coverage in (run[stage] for stage in calibrating):
            fitted |= {name: MemoryRows(values) for name, values in calibration.arrays().items()}
            summary["coverage"] = coverage_findings(coverage, {}, by_class=job.outcome == "label")
        described = replace(dataset.manifest(run.origin, summary), kind="model")
        is_later = indexes.codes or indexes.bundles or summary.keys() & {"column_weights", "coverage"}
        if is_later or job.settings.format_version > described.format_version:
            described = replace(described, format_version=FORMAT_VERSION)
        manifest = ModelManifest(**vars(described), fitted_arrays=tuple(sorted(fitted)))
        arrays = dataset.arrays() | fitted | indexes.arrays()
        return _model_folder(run).make_store(manifest, arrays)

    def needs() -> Needs:
        copied = dataset_bytes(job.train) - staged_bytes(job.settings, job.train)
        own = Needs(0, copied + training.fitted_bytes, figures={"rows": len(dataset)})
        return search_needs(typical.work, planning).plus(own)

    does = "Measure how far rows stand from their neighbors, and store them with all that was fitted"
    # Whether a model has cells must not depend on the ceiling, so there is always room to try them.
    trial_bytes = may_keep_cells(sample.question) * arranging_bytes(training.sketch)
    task_bytes = max(typical.least_task_bytes, trial_bytes)
    stored = Stage("profile", does, profile, needs, task_bytes=task_bytes)
    outputs = output_stages(planning, summarize_stage(planning, lambda run, _: run[stored]), model_bytes)
    return [read, ready, *indexing.values(), *calibrating, stored, *outputs]


def _index_stages(
    planning: Planning, training: TrainingSet, question: Question, ready: _Ready
) -> tuple[dict[str, _Indexing], int]:
    """The stages that make the model's indexes, by kind, and the bytes that those add to it."""
    stages, size, planner = dict[str, _Indexing](), 0, planning.planner
    if (arranged := _cell_stage(planning, training, question, ready)) is not None:
        stages["cells"], size = arranged, model_cell_bytes(training.sketch)[0]
    codes = None if stages else _code_stage(training, ready)  # Cells save more time than codes.
    for kind, stage in {"codes": codes, "bundles": _bundle_stage(training, ready)}.items():
        if stage is None:
            continue
        needs = stage.needs()
        held = planner.in_memory * (size + needs.lasting_disk + needs.passing_disk)
        # A model in memory does without what has no room there.
        if not held or planner.capacity.has_room(held + stage.task_bytes):
            stages[kind] = replace(stage, run=bind(_holding, held, stage), held_bytes=held)
            size += needs.lasting_disk
    return stages, size


def _holding(held: int, stage: _Indexing, run: Run, folder: Folder) -> Mapping[str, Rows]:
    return stage.run(replace(run, engine=run.engine.holding(held)), folder)


def _model_folder(run: Run) -> Folder:
    """The folder that becomes the model. It is where the rows were staged, so they need no second copy."""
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


def _cell_stage(
    planning: Planning, training: TrainingSet, question: Question, ready: _Ready
) -> _Indexing | None:
    """The stage that arranges the rows in the model's cells, if it is to have any."""
    view, sample = training.sketch, planning.sampler(training, question)
    if (forecast := planning.planner.cells_for_model(question, sample)) is None:
        return None
    size, working = model_cell_bytes(view)

    def arrange(run: Run, folder: Folder) -> Mapping[str, Rows]:
        from tileknn.pipeline.cells.scanner import CellScanner

        engine = run.engine.holding((size + working) * folder.in_memory)
        scanner = CellScanner.arranged_anew(engine, run[ready][0].view, forecast, folder, _model_folder(run))
        if scanner is None:
            return {}
        engine.counts.cells, engine.counts.cell_bytes = scanner.partition.count, size
        return scanner.model_arrays()

    def needs() -> Needs:
        cells = cell_needs(forecast, planning, sample(), size)
        return cells._replace(tasks=len(RowSource(view).stretches()), lasting_disk=size, passing_disk=working)

    does = "Arrange near rows in cells, so that a batch reads only some"
    return Stage("arrange", does, arrange, needs, reads=forecast, task_bytes=arranging_bytes(view))


def _code_stage(training: TrainingSet, ready: _Ready) -> _Indexing | None:
    """The stage that makes the model's codes, if it is to have any."""
    if not code_sizes.may_keep_codes(view := training.sketch):
        return None

    def code(run: Run, folder: Folder) -> Mapping[str, Rows]:
        from tileknn.pipeline.codes.making import make_codes

        return make_codes(run.engine, run[ready][0].view, training.k, folder, _model_folder(run))

    tasks = math.ceil(len(view.dataset) / code_sizes.block_rows(view))
    # The typical distances that such a model keeps are in the working files too.
    size = code_sizes.code_bytes(view) + 2 * 8 * len(KEPT_K) * SAMPLED_ROWS
    needs = Needs(tasks, size, read_bytes=2 * view.dataset.feature_bytes)
    does = "Keep the rows in 8 bits too, so that a batch reads those"
    return Stage("code", does, code, lambda: needs, task_bytes=code_sizes.coding_bytes(view))


def _bundle_stage(training: TrainingSet, ready: _Ready) -> _Indexing | None:
    """The stage that stores the rows of each group together, if the model is to have them so."""
    if not may_keep_bundles(view := training.sketch):
        return None
    view, rows = replace(view, groups=view.dataset.columns["group"]), len(view.dataset)
    size, working = model_cell_bytes(view)

    def bundle(run: Run, folder: Folder) -> Mapping[str, Rows]:
        return make_bundles(run.engine, run[ready][0].view, folder, _model_folder(run))

    # Groups that are text have their numbers in the model too, and in the stage's folder.
    size += 8 * (2 * rows + model_bundle_count(rows))
    needs = Needs(len(RowSource(view).stretches()), size, working, 2 * view.dataset.feature_bytes)
    does = "Store each group's rows together, so that a batch reads only its own groups"
    return Stage("bundle", does, bundle, lambda: needs, task_bytes=arranging_bytes(view))
