"""What a job is, and what it has to build with."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tileknn.jobs.inputs.ingest import Crew
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.summary import CellSummary, PlanSummary, Summary
from tileknn.pipeline.cells.route import Router
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.search.plan import Capacity
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import Origin
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:
    from tileknn.pipeline.predict.result_rows import ResultBuilder


@dataclass
class Run:
    """One attempt at a job: its engine, its workspace, and the inputs that it has staged."""

    engine: Engine
    folder: Folder
    shared: bool  # Whether other processes do the work.
    origin: Origin
    has_output: bool
    datasets: dict[str, Dataset] = field(default_factory=dict)
    builder: "ResultBuilder | None" = None  # What made the result's rows.

    @functools.cached_property
    def result(self) -> Folder:
        return self.folder / "result"

    @functools.cached_property
    def router(self) -> Router:
        return Router(self.engine)

    def cell_summary(self) -> Summary:
        """Nothing for a job without cells."""
        router, engine = self.router, self.engine
        if not router.cells:
            return {}
        cells = CellSummary(count=max(router.cells), bytes=router.disk_bytes)
        if engine.pairs_covered:
            cells["skipped"] = max(0, 1 - engine.pairs_scanned / engine.pairs_covered)
        return {"cells": cells}

    def crew(self, source: Input) -> Crew | None:
        """What stages an input, if tasks can."""
        if source.ingest is None:
            return None
        return Crew(self.engine, self.folder / f"{source.part}-sections", self.shared)

    def dataset(self, source: Input, folder: Folder | None = None) -> Dataset:
        folder = folder or self.folder / source.part
        self.datasets[source.part] = source.dataset(
            folder,
            self.engine.observer,
            shared=self.shared,
            has_output=self.has_output,
            crew=self.crew(source),
        )
        return self.datasets[source.part]


class Maker(ABC):
    """Makes a job's store. The runner does the rest."""

    def __init__(self, job: Job) -> None:
        self.job, self.command, self.settings, self.inputs = job, job.command, job.settings, job.inputs

    @abstractmethod
    def plan(self, capacity: Capacity) -> PlanSummary:
        """Refuse what cannot work, and size the rest, without reading any rows."""

    @abstractmethod
    def build(self, run: Run) -> Store:
        """The output, as a store in `run.result`. Its manifest must not depend on the plan."""
