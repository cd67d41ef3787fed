"""How far training rows stand from their own neighbors: the yardstick for a query that is too far."""

from collections.abc import Sequence
from functools import partial as bind

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.predict.answers import mean_distance
from tileknn.pipeline.query_rows import Listed
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import Sink, with_gaps
from tileknn.pipeline.search.sizes import result_chunk_rows
from tileknn.pipeline.stages.nearest import plan_and_find
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array
from tileknn.storage.store.model import ModelIndexes
from tileknn.storage.workspace.folder import Folder

SAMPLED_ROWS = 2000
# A model with codes keeps them for each of these too, since finding them takes far longer than a small batch.
KEPT_K = range(1, 33)


def typical_rows(training: View) -> Array:
    return spread_sample(len(training.dataset), SAMPLED_ROWS)


def typical_search(training: View, ks: Sequence[int], indexes: ModelIndexes) -> tuple[Question, Sink]:
    """The search of a sample of the training rows among all the others, for each of these k."""
    k, sample = max(ks), Listed(typical_rows(training))
    chunk_rows = result_chunk_rows(len(sample), training.stored_row_values, 16 * k)
    sink = Sink({"mean": ((len(ks),), np.dtype(np.float64))}, chunk_rows, 64 * k, bind(_mean_distances, ks))
    return Question(training, sample, training, k, exclude_self=True, indexes=indexes), sink


def typical_distances(
    engine: Engine, training: View, ks: Sequence[int], folder: Folder, indexes: ModelIndexes
) -> Array:
    """For each k, the mean distances of a sample of training rows to their k nearest others, ascending."""
    means = search_sample(engine, *typical_search(training, ks, indexes), folder, "profiling")["mean"]
    return np.sort(means[~np.isnan(means[:, 0])].T)


def search_sample(
    engine: Engine, question: Question, sink: Sink, folder: Folder, title: str
) -> dict[str, Array]:
    """Run the search of a sample, and read all that its sink has written."""
    # Its cells are not those of the job's own search, which the summary tells of.
    cells_before = engine.counts.cells, engine.counts.cell_bytes
    arrays = plan_and_find(engine, question, sink, folder, title)
    engine.counts.cells, engine.counts.cell_bytes = cells_before
    return {name: array.read(0, len(question)) for name, array in arrays.items()}


def _mean_distances(ks: Sequence[int], found: Neighbors) -> tuple[dict[str, Array], Tally]:
    means = np.column_stack([mean_distance(found.distances[:, :k]) for k in ks])
    return {"mean": with_gaps(means, found.status == 0, np.nan)}, {}
