"""How far training rows stand from their own neighbors: the yardstick for a query that is too far."""

from collections.abc import Sequence
from functools import partial as bind

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.predict.answers import mean_distance
from tileknn.pipeline.prepare.sample_search import SampleSearch
from tileknn.pipeline.query_rows import Listed
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array
from tileknn.storage.store.model import ModelIndexes
from tileknn.storage.workspace.folder import Folder

SAMPLED_ROWS = 2000
# A model with codes keeps them for each of these too, since finding them takes far longer than a small batch.
KEPT_K = range(1, 33)


def typical_rows(training: View) -> Array:
    return spread_sample(len(training.dataset), SAMPLED_ROWS)


def typical_search(
    training: View, ks: Sequence[int], indexes: ModelIndexes, among: str | None = None
) -> SampleSearch:
    """The search of a sample of the training rows among the others, for each of these k."""
    sample = Listed(typical_rows(training))
    question = Question(training, sample, training, max(ks), among=among, exclude_self=True, indexes=indexes)
    return SampleSearch(question, "profiling", bind(_mean_distances, ks), len(ks), neighbor_bytes=64)


def typical_distances(
    engine: Engine, training: View, ks: Sequence[int], folder: Folder, indexes: ModelIndexes
) -> Array:
    """For each k, the mean distances of distinct rows to the k nearest that are no copies, ascending."""
    search = typical_search(training, ks, indexes)
    found = search.run(engine, folder)
    means = search.without_copies(engine, folder, found)
    # Where all rows are alike, or each has thousands of copies, a row that has none is unusual.
    return np.sort((means if len(means) else found.values).T)


def _mean_distances(ks: Sequence[int], found: Neighbors) -> Array:
    return np.column_stack([mean_distance(found.distances[:, :k]) for k in ks])
