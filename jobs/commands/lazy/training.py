"""A training set that is ready for a graph. Stored rows stay where they are, and all others are copied into
memory. So the graph needs no file of its own, and leaves none behind."""

import functools
from contextlib import ExitStack
from dataclasses import replace
from functools import partial as bind
from typing import Any, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.cluster.resources import local_capacity
from tileknn.jobs.commands.query import ready_stages
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import selecting
from tileknn.jobs.outputs.claims import Claims
from tileknn.jobs.plan.needs import check_ceiling
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Run
from tileknn.jobs.progress import show_progress
from tileknn.jobs.stages.inputs import read_stages
from tileknn.jobs.stages.search import Ready
from tileknn.pipeline.engine.blas_threads import serial_blas
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.planner import Planner
from tileknn.pipeline.prepare.groups import Numbering, numberings, numbers_of
from tileknn.pipeline.view import SELECTED
from tileknn.storage.rows import Array, ComputedRows, Rows, WrappedRows
from tileknn.storage.store.chunks import row_bytes
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.manifest import Origin
from tileknn.storage.workspace.folder import MemoryFolder

_COPIES = 3  # Of rows in memory: Dask pickles them for a worker, which unpickles them.


class LazyTraining(NamedTuple):
    """The prepared question, and what a graph of it is planned with."""

    ready: Ready
    planning: Planning
    query_numbering: Numbering | None  # What makes numbers of the queries' groups, if they need that.


class _HeldRows(WrappedRows):
    """A column that a process works out once, and holds. A pickle has only the way to work it out."""

    def __init__(self, computed: Rows) -> None:
        super().__init__(computed)
        self._computed = computed

    def __reduce__(self) -> tuple[Any, ...]:
        return _HeldRows, (self._computed,)

    @functools.cached_property
    def _values(self) -> Array:
        return self._computed.read(0, self.shape[0])

    def read(self, start: int, stop: int) -> Array:
        return self._values[start:stop]

    def take(self, positions: Array) -> Array:
        return np.asarray(self._values[positions])


def prepare_now(job: Job, queries: Dataset) -> LazyTraining:
    """Run the job's stages that come before its search. `queries` is a sketch."""
    settings, held = job.settings, _held_bytes(job)
    capacity = replace(local_capacity(settings), held_bytes=held)
    if _COPIES * held > max(capacity.spare_bytes, capacity.least_bytes):
        raise InputError(
            f"With compute=False, {job.train.source.name} would take {held / 1e6:,.0f} MB in the graph, "
            "which is too much for the memory ceiling. Store it first, by `import_data` or `fit` with "
            f"`-o train.zarr`, or use {capacity.setting_for(_COPIES * held)}."
        )
    _ = job.train.fingerprint  # Taken first, so that staging checks that it reads the same rows.
    with show_progress(quiet=settings.quiet) as observer, serial_blas():
        engine = Engine(Threads(capacity), observer, is_shared=True, held_bytes=held)
        run = Run(engine, MemoryFolder(), Origin(), Claims(ExitStack(), None, {}))
        staging = {stage.name: stage for stage in read_stages(job)}
        run.execute([staging["read train"]], only_staging=True)
        dataset, query_numbering = _with_held_columns(job, run.datasets["train"], queries)
        run.datasets["train"] = dataset
        run.execute([staging["select"]] if "select" in staging else [], only_staging=True)
        run.datasets |= {"train": dataset, "query": queries}
        planning = Planning(job, Planner(capacity, engine, in_memory=True), run.datasets)
        stages = ready_stages(planning).stages
        check_ceiling(stages, capacity, settings)
        run.execute(stages, only_staging=False)
    return LazyTraining(run[stages[-1]], planning, query_numbering)


def _held_bytes(job: Job) -> int:
    """The memory for what is copied of the training rows, and for what is worked out of each."""
    train, sketch = job.train, job.train.sketch()
    size = len(sketch) * (8 * (job.settings.among is not None) + (job.settings.where is not None))
    if train.stored and not train.in_memory:
        return size
    size += sum(row_bytes(column.shape, column.dtype) for column in sketch.columns.values())
    return size if train.reads_files_in_place else size + sketch.feature_bytes


def _with_held_columns(job: Job, dataset: Dataset, queries: Dataset) -> tuple[Dataset, Numbering | None]:
    """The dataset with the columns that `--where` and `--among` go by, and the numbering of query groups."""
    columns, for_queries = dict(selecting(job, dataset).columns), None
    if SELECTED in columns:
        columns[SELECTED] = _HeldRows(columns[SELECTED])
    if job.settings.among is not None:
        groups, bundles = columns["group"], job.indexes.bundles
        own, for_queries = numberings([groups.dtype, queries.columns["group"].dtype], bundles)
        if own is not None:
            numbers = ComputedRows(groups.shape, np.dtype(np.int64), bind(numbers_of, own, groups))
            columns["group"] = _HeldRows(numbers)
        columns["group"] = bundles.get("numbers", columns["group"])
    return replace(dataset, columns=columns), for_queries
