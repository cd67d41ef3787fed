"""How far training rows stand from their own neighbors: the yardstick for a query that is too far."""

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.planner import Planner
from tileknn.pipeline.predict.result_rows import mean_distance
from tileknn.pipeline.query_rows import Listed, spread_sample
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import Sink, with_gaps
from tileknn.pipeline.search.sizes import result_chunk_rows
from tileknn.pipeline.stages.nearest import Placed, find_nearest
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array
from tileknn.storage.store.model import ModelIndexes
from tileknn.storage.workspace.folder import Folder

_SAMPLED_ROWS = 2000


def typical_search(training: View, k: int, indexes: ModelIndexes) -> tuple[Question, Sink]:
    """The search of a sample of the training rows among all the others."""
    sample = Listed(spread_sample(len(training.dataset), _SAMPLED_ROWS))
    chunk_rows = result_chunk_rows(len(sample), training.stored_row_values, 16 * k)
    sink = Sink({"mean": ((), np.dtype(np.float64))}, chunk_rows, 64 * k, _mean_distances)
    return Question(training, sample, training, k, exclude_self=True, indexes=indexes), sink


def typical_distances(engine: Engine, training: View, k: int, folder: Folder, indexes: ModelIndexes) -> Array:
    """For a sample of training rows, the mean distance to their k nearest other rows, ascending."""
    question, sink = typical_search(training, k, indexes)
    search = Planner(engine.capacity(), engine, folder.in_memory, folder).plan(
        question, sink, lambda: question
    )
    # Its cells are not those of the job's own search, which the summary tells of.
    cells_before = engine.counts.cells, engine.counts.cell_bytes
    ((arrays, _),) = find_nearest(engine, [Placed(search, folder, folder)], "profiling")
    engine.counts.cells, engine.counts.cell_bytes = cells_before
    means = arrays["mean"].read(0, len(question))
    return np.sort(means[~np.isnan(means)])


def _mean_distances(found: Neighbors) -> tuple[dict[str, Array], Tally]:
    return {"mean": with_gaps(mean_distance(found.distances), found.status == 0, np.nan)}, {}
