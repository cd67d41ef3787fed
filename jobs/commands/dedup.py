"""`dedup`: keep each row unless an earlier kept row is within a radius."""

from dataclasses import replace

import numpy as np

from tileknn.jobs.findings.answers import describe_answers, feature_findings, store_result
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import training_set
from tileknn.jobs.plan.cell_plan import PlannedCells, cells_of_search
from tileknn.jobs.plan.disk_use import PlannedResult, fitting_bytes
from tileknn.jobs.plan.dry_run import describe_plan
from tileknn.jobs.plan.job import Maker, Run
from tileknn.jobs.summary import PlanSummary
from tileknn.jobs.text import some_of
from tileknn.pipeline.cells.prospect import Prospect, grouped_row_bytes
from tileknn.pipeline.dedup.decide import decide, dedup_work
from tileknn.pipeline.dedup.result import write_decisions
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.prepare.training_set import TrainingSet, prepare
from tileknn.pipeline.search.plan import Capacity
from tileknn.pipeline.search.tasks import require_rows
from tileknn.storage.layout import Layout
from tileknn.storage.readers.columns.survey import DATE, FREE_TEXT
from tileknn.storage.rows import MemoryRows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store

_DECISION_BYTES = 32  # A row's nearest kept row as it is decided, and as searches have found it.


class DedupJob(Maker):
    """Makes the result of `dedup`."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._data, self._model, self._radius = job.train, job.model, job.settings.radius or 0.0

    def _training(self, dataset: Dataset) -> TrainingSet:
        return training_set(self.settings, dataset, None, self._model)

    def plan(self, capacity: Capacity) -> PlanSummary:
        return self._plan(capacity, self._data.sketch())

    def _plan(self, capacity: Capacity, dataset: Dataset) -> PlanSummary:
        """It allows for every row to be kept. The largest search is of one half among the other."""
        settings, rows, training = self.settings, len(dataset), self._training(dataset)
        view, work = training.sketch, dedup_work(training.sketch)
        whole = Prospect(view, view, 1, work, _DECISION_BYTES, is_self_search=False)
        cells = cells_of_search(settings, capacity, whole, replace(training, model=None), self.inputs)
        result = PlannedResult(ResultBuilder(dataset, dataset, 1, purpose="dedup"), rows, 0)
        return describe_plan(
            settings,
            capacity,
            PlannedCells(work, cells.disk_bytes * 2 // 3),
            self.inputs,
            result=result,
            working_bytes=fitting_bytes(training) + rows * (grouped_row_bytes(view) + _DECISION_BYTES),
            pass_bytes=training.task_bytes,
        )

    def build(self, run: Run) -> Store:
        dataset = run.dataset(self._data)
        require_rows(1, len(dataset) - dataset.skipped, dataset.name, exclude_self=False)
        self._plan(run.engine.capacity(), dataset.sketch())
        prepared = prepare(self._training(dataset), run.engine, run.folder)
        if run.shared and self._data.in_memory:  # Other processes could not reach a model's cells.
            prepared.cells = {}
        summary = feature_findings(len(dataset), prepared)  # Bad rows are in the result, with their status.
        decided = decide(run.router, prepared.view, self._radius, run.folder / "decided")
        builder = ResultBuilder(dataset, dataset, 1, purpose="dedup")
        sink, tally = write_decisions(run.engine, builder, decided, run.result, run.folder / "ids")
        describe_answers(summary, builder, tally)
        summary["duplicates"] = int(tally["duplicates"])
        if summary["duplicates"]:
            summary["warnings"] += _not_compared(dataset.layout)
        if self._radius:
            summary["warnings"] += column_warnings(self.settings, prepared)
        sample = MemoryRows(np.asarray(prepared.typical_distances))
        sink = replace(sink, arrays={**sink.arrays, "typical_distance": sample})
        return store_result(run, self.command, self._data, sink, summary)


def _not_compared(layout: Layout) -> list[str]:
    """A warning, if columns that may tell rows apart were left out unasked."""
    if not (names := [name for name, reason in layout.left_out.items() if reason in (FREE_TEXT, DATE)]):
        return []
    return [
        f"Rows count as duplicates even if they differ in {some_of(names)}: free text and dates are no "
        "features. To compare such a column, name it in `--categorical`; to ignore it, in `--drop`."
    ]
