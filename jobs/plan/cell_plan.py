"""What `--dry-run` says of cells. It has no fitted steps, so it fits them to its sample, in memory."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial as bind
from typing import NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import CellSummary
from tileknn.pipeline.cells.forecast import Forecast, Kind, glimpse, of_bundles, trial_rows, try_cells
from tileknn.pipeline.cells.prospect import Prospect, choose_for_model, model_cell_bytes
from tileknn.pipeline.cells.route import kept_forecast
from tileknn.pipeline.engine.engine import Engine, Silent
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.prepare.training_set import Prepared, TrainingSet, prepare
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.plan import Capacity, Work
from tileknn.pipeline.view import LENIENT_METRIC, View
from tileknn.storage.sparse_matrix import Matrix, no_rows, stack
from tileknn.storage.sparse_rows import held_in_memory
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.folder import MemoryFolder

_SAMPLED_QUERIES, _USUAL_GROUP_ROWS = 1024, 1000


class PlannedCells(NamedTuple):
    """How cells change a plan."""

    work: Work
    disk_bytes: int = 0
    summary: CellSummary | None = None


def cells_of_search(
    settings: Settings, capacity: Capacity, prospect: Prospect, training: TrainingSet, inputs: list[Input]
) -> PlannedCells:
    """Only a dry run reads a sample. A real one decides once its rows are prepared."""
    if settings.among == "same_group" and settings.dry_run:
        return _bundles(capacity, prospect)
    if not settings.dry_run or not prospect.work.queries or settings.update:
        return PlannedCells(prospect.work)
    in_memory = settings.output is None and not settings.is_shared and all(one.in_memory for one in inputs)
    forecast, is_kept = kept_forecast(training.model_cells), bool(training.model_cells)
    asked: list[Mapping[Kind, int]] = []
    if forecast is None:

        def trial(counts: Mapping[Kind, int]) -> list[Forecast]:
            asked.append(counts)
            return _trial(
                capacity,
                training,
                inputs,
                prospect.k,
                counts,
                math.inf if settings.radius is None else settings.radius,
            )

        forecast = prospect.choose(capacity, trial, in_memory=in_memory)
    elif not prospect.fits(forecast, capacity, from_model=True, in_memory=in_memory):
        forecast = None
    if forecast is None:
        may_err = bool(asked) and not in_memory and any(map(_shows_only_first_rows, inputs))
        return PlannedCells(prospect.work, prospect.disk_bytes(capacity, from_model=False) if may_err else 0)
    size = prospect.disk_bytes(capacity, from_model=is_kept)
    return PlannedCells(prospect.skipping_work(forecast), size * (not in_memory), _summary(forecast, size))


def _bundles(capacity: Capacity, prospect: Prospect) -> PlannedCells:
    """The groups' sizes are not known yet, so it counts room for bundles if small groups would get any."""
    rows = len(prospect.training.dataset)
    forecast = of_bundles(rows, prospect.training.row_values, _USUAL_GROUP_ROWS / max(1, rows))
    if not prospect.work.queries or not prospect.bundles_pay(capacity, forecast, in_memory=False):
        return PlannedCells(prospect.work)
    return PlannedCells(prospect.skipping_work(forecast), prospect.disk_bytes(capacity, from_model=False))


def cells_of_model(capacity: Capacity, work: Work, training: TrainingSet, train: Input) -> PlannedCells:
    view, k = training.sketch, training.k + 1
    forecast = choose_for_model(view, k, bind(_trial, capacity, training, [train], k))
    size, working = model_cell_bytes(view)
    if forecast is None:
        return PlannedCells(work, (size + working) * _shows_only_first_rows(train))
    return PlannedCells(work, size + working, _summary(forecast, size))


def _shows_only_first_rows(source: Input) -> bool:
    """They may not be like the rest, so a plan counts the room for cells whatever they show."""
    return not source.stored and source.source.in_place is None


def _summary(forecast: Forecast, size: int) -> CellSummary:
    return {"count": forecast.cells, "skipped": 1 - forecast.share, "bytes": size}


def _trial(
    capacity: Capacity,
    training: TrainingSet,
    inputs: list[Input],
    k: int,
    counts: Mapping[Kind, int],
    radius: float = math.inf,
) -> list[Forecast]:
    with suppress(InputError):  # The run itself reports what is wrong with the rows.
        prepared = prepared_sample(
            capacity, training, _sample(inputs[0], trial_rows(counts, training.sketch.width))
        )
        queries = None
        if len(inputs) > 1 and len(asked := _sample(inputs[1], _SAMPLED_QUERIES)):
            queries = prepared.applied(prepared.view, asked, skip_bad_rows=True), Consecutive(0, len(asked))
        return try_cells(prepared.view, queries, counts, len(training.dataset), k, radius)
    return []


def prepared_sample(capacity: Capacity, training: TrainingSet, sample: Dataset) -> Prepared:
    few = replace(training, dataset=sample, k=1, skip_bad_rows=True, outcome=None, mask=None, watched=False)
    engine = Engine(Threads(replace(capacity, processes=1, threads=1)), Silent())
    return prepare(few, engine, MemoryFolder())


def _sample(source: Input, size: int) -> Dataset:
    """The rows that the run would try, or where they cannot be picked out yet, the first."""
    dataset = source.sketch()
    if _shows_only_first_rows(source):
        return Dataset(dataset.name, dataset.layout, held_in_memory(_first_rows(source, size)))
    rows = Dataset(dataset.name, dataset.layout, dataset.features)
    return glimpse(View(rows, LENIENT_METRIC, True), None, size).dataset


def _first_rows(source: Input, size: int) -> Matrix:
    parts = [no_rows(source.layout.width, source.layout.dtype, sparse=source.layout.is_sparse)]
    for batch in source.source.batches(with_features=True):
        assert batch.features is not None
        good = np.delete(np.arange(batch.rows), [bad.position for bad in batch.bad_rows])
        parts.append(batch.features[good[:size]])
        if sum(map(len, parts)) >= size:
            break
    return stack(parts)
