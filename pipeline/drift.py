"""How far a batch stands from the training set: column by column, and by neighbor distance."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tileknn.pipeline.answers import make_arrays, mean_distance, with_gaps
from tileknn.pipeline.engine import Engine
from tileknn.pipeline.picks import Listed, spread_sample
from tileknn.pipeline.plan import Work, result_chunk_rows, work_of
from tileknn.pipeline.scores import Tally
from tileknn.pipeline.search import Found, Search
from tileknn.pipeline.survey import Statistics
from tileknn.pipeline.view import View
from tileknn.storage.folder import Folder
from tileknn.storage.rows import Array, WritableRows

TYPICAL_SAMPLE = 2000
# A column has moved when its shift passes this many training standard deviations.
NOTABLE_SHIFT = 0.5
UNUSUAL_QUANTILE = 0.99


def column_shifts(training: Statistics, batch: Statistics) -> Array:
    """Per column: the joint change of mean and standard deviation, in the training set's standard
    deviations, less what chance explains in samples of these sizes."""
    with np.errstate(all="ignore"):
        mean_change = np.abs(batch.mean - training.mean)
        change = np.hypot(mean_change, batch.std - training.std)
        # A column that is nearly always one value has a tiny deviation, and its rare others are no drift.
        unit = np.maximum(training.std, (training.high - training.low) / 20)
        # For a constant column there is no unit: the measure is the root of the share of rows that differ.
        shifts = np.where(unit > 0, change / unit, mean_change / np.hypot(mean_change, batch.std))
    chance = 3.5 * np.sqrt(1 / batch.rows + 1 / training.rows)
    return np.maximum(0, np.nan_to_num(shifts, posinf=np.finfo(float).max) - chance)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _MeanDistances:
    arrays: Mapping[str, WritableRows]
    chunk_rows: int
    row_bytes: int

    def digest(self, found: Found) -> tuple[dict[str, Array], Tally]:
        return {"mean": with_gaps(mean_distance(found.distances), found.status == 0, np.nan)}, {}


def typical_work(training: View, k: int) -> Work:
    rows = min(len(training.dataset), TYPICAL_SAMPLE)
    return work_of(
        training,
        rows,
        training,
        k + 1,
        result_chunk_rows(rows, training.dataset.layout.width, 16 * k),
        64 * k,
    )


def typical_distances(engine: Engine, training: View, k: int, folder: Folder) -> Array:
    """For a sample of training rows, the mean distance to their k nearest other rows; ascending."""
    sample = Listed(spread_sample(len(training.dataset), TYPICAL_SAMPLE))
    chunk_rows = typical_work(training, k).chunk_rows
    arrays = make_arrays(folder, {"mean": ((), np.dtype(np.float64))}, len(sample), chunk_rows)
    sink = _MeanDistances(arrays, chunk_rows, 64 * k)
    engine.search(
        [Search(training, sample, training, k, True, sink, folder / "partials", folder / "receipts")],
        "profiling",
    )
    means = arrays["mean"].read(0, len(sample))
    return np.sort(means[~np.isnan(means)])


def quantile(ascending: Array, share: float) -> float:
    return float(ascending[min(len(ascending) - 1, int(share * len(ascending)))])
