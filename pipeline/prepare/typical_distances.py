"""How far training rows stand from their own neighbors: the yardstick for a query that is too far."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tileknn.pipeline.cells.route import Question, Router
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.predict.result_rows import make_arrays, mean_distance, with_gaps
from tileknn.pipeline.query_rows import Listed, spread_sample
from tileknn.pipeline.search.plan import Work, result_chunk_rows, work_of
from tileknn.pipeline.search.tasks import Neighbors, Search
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows, WritableRows
from tileknn.storage.workspace.folder import Folder

TYPICAL_SAMPLE = 2000


@dataclass(frozen=True)
class _MeanDistances:
    arrays: Mapping[str, WritableRows]
    chunk_rows: int
    row_bytes: int

    def consume(self, found: Neighbors) -> tuple[dict[str, Array], Tally]:
        return {"mean": with_gaps(mean_distance(found.distances), found.status == 0, np.nan)}, {}


def typical_work(training: View, k: int) -> Work:
    rows = min(len(training.dataset), TYPICAL_SAMPLE)
    return work_of(
        training,
        rows,
        training,
        k + 1,
        result_chunk_rows(rows, training.stored_row_values, 16 * k),
        64 * k,
    )


def typical_distances(
    engine: Engine, training: View, k: int, folder: Folder, cells: Mapping[str, Rows]
) -> Array:
    """For a sample of training rows, the mean distance to their k nearest other rows; ascending."""
    sample = Listed(spread_sample(len(training.dataset), TYPICAL_SAMPLE))
    chunk_rows = typical_work(training, k).chunk_rows
    arrays = make_arrays(folder, {"mean": ((), np.dtype(np.float64))}, len(sample), chunk_rows)
    sink = _MeanDistances(arrays, chunk_rows, 64 * k)
    search = Search(training, sample, training, k, True, sink, folder / "partials", folder / "receipts")
    Router(engine).search([Question(search, folder / "cells", model_cells=cells)], "profiling")
    means = arrays["mean"].read(0, len(sample))
    return np.sort(means[~np.isnan(means)])
