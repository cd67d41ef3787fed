"""`fit`: keep rows, settings, transform and training profile together."""

from dataclasses import replace

from tileknn.jobs.findings.answers import first_findings
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.findings.label_checks import check_labels
from tileknn.jobs.inputs.training_options import training_set
from tileknn.jobs.plan.cell_plan import PlannedCells, cells_of_model
from tileknn.jobs.plan.disk_use import (
    existing_bytes,
    fitting_bytes,
    model_bytes,
    output_bytes,
    staged_bytes,
)
from tileknn.jobs.plan.dry_run import describe_plan
from tileknn.jobs.plan.job import Maker, Run
from tileknn.jobs.summary import PlanSummary
from tileknn.pipeline.cells.prospect import grouping_bytes, may_keep_cells
from tileknn.pipeline.prepare.training_set import TrainingSet, prepare
from tileknn.pipeline.prepare.typical_distances import typical_work
from tileknn.pipeline.search.plan import Capacity
from tileknn.pipeline.search.tasks import require_rows
from tileknn.storage.rows import MemoryRows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import ModelManifest
from tileknn.storage.store.model import CELL_PREFIX


class FitJob(Maker):
    """Makes a model."""

    def _training(self, dataset: Dataset) -> TrainingSet:
        return replace(training_set(self.settings, dataset, self.job.outcome), watched=True)

    def plan(self, capacity: Capacity) -> PlanSummary:
        dataset = self.job.train.sketch()
        if self.job.train.source.rows is not None:
            require_rows(self.settings.k[0], len(dataset), dataset.name, exclude_self=False)
        return self._plan(capacity, dataset)

    def _plan(self, capacity: Capacity, dataset: Dataset) -> PlanSummary:
        settings, training = self.settings, self._training(dataset)
        view, cells = training.sketch, PlannedCells(typical_work(training.sketch, training.k))
        may_group = may_keep_cells(view, training.k + 1)
        if settings.dry_run and may_group:
            cells = cells_of_model(capacity, cells.work, training, self.job.train)
        plan = describe_plan(
            settings,
            capacity,
            cells,
            self.inputs,
            result=None,
            working_bytes=fitting_bytes(training),
            pass_bytes=max(training.task_bytes, may_group * grouping_bytes(view)),
        )
        if settings.dry_run:  # What is staged is part of the model, and the old one is counted already.
            counted = staged_bytes(settings, self.job.train) + existing_bytes(settings.output)
            plan["bytes_to_write"] += (
                output_bytes(settings.output, model_bytes(self.job.train, training)) - counted
            )
        return plan | {"rows": len(dataset)}

    def build(self, run: Run) -> Store:
        # What has to be staged is staged where the model will be.
        dataset = run.dataset(self.job.train, run.result)
        if self.job.outcome is not None:
            other = "target" if self.job.outcome == "label" else "label"
            roles = {role: name for role, name in dataset.layout.roles.items() if role != other}
            dataset = replace(dataset, layout=replace(dataset.layout, roles=roles))
        self._plan(run.engine.capacity(), dataset.sketch())  # Only now are the classes and the texts known.
        warnings = check_labels(dataset)
        prepared = prepare(self._training(dataset), run.engine, run.folder)
        _ = prepared.statistics  # This pass names the first bad row, where a sample might name any.
        prepared.keep_cells(run.router, run.result)
        fitted = {name: MemoryRows(values) for name, values in prepared.model_arrays().items()}
        summary = first_findings(len(dataset), prepared)
        summary["warnings"] += warnings + column_warnings(self.settings, prepared)
        described = replace(dataset.manifest(run.origin, summary), kind="model")
        manifest = ModelManifest(**vars(described), fitted_arrays=tuple(sorted(fitted)))
        cells = {CELL_PREFIX + name: rows for name, rows in prepared.cells.items()}
        return run.result.make_store(manifest, dataset.arrays() | fitted | cells)
