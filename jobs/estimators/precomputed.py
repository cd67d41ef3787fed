"""`metric="precomputed"`: each row of a matrix already holds its distances to the training rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import issparse

from tileknn.errors import InputError
from tileknn.jobs.estimators.kept import Lists, SomeQueries, is_in_memory
from tileknn.pipeline.kernels.running_pairs import Pairs
from tileknn.storage.rows import Array, ranges

T = TypeVar("T")

_VALUES_AT_ONCE = 2**20


def check_distances(matrix: Any, training_rows: int) -> None:
    if not is_in_memory(matrix) or matrix.shape[1] != training_rows:
        raise InputError(
            'Under metric="precomputed", X must be an array or a sparse matrix in memory, with a column for '
            "each training row."
        )
    if (matrix.data if issparse(matrix) else matrix).min(initial=0) < 0:
        raise InputError('Negative values in data: under metric="precomputed", X holds distances.')


@dataclass(frozen=True)
class Precomputed:
    """Answers the searches of `TrainingRows` by picking from distances. In a sparse matrix, only the stored
    entries can be neighbors."""

    values: Any  # The distances among the training rows.

    def nearest(self, queries: Any, options: dict[str, Any]) -> tuple[Array, Array]:
        matrix, k = self._matrix(queries), options["k"]
        radius = np.full(matrix.shape[0], np.inf)
        if not issparse(matrix):  # Only the rows up to the k-th distance need sorting.
            rank = k - (queries is not None)
            for start, stop in ranges(0, len(matrix), max(1, _VALUES_AT_ONCE // matrix.shape[1])):
                radius[start:stop] = np.partition(matrix[start:stop], rank)[:, rank]
        distances, indices, offsets = self._lists(queries, radius, slice(None))
        if (fewest := np.diff(offsets).min()) < k:
            raise InputError(f"n_neighbors is {k}, but a row of the precomputed graph has only {fewest}.")
        places = offsets[:-1, None] + np.arange(k)
        return distances[places], indices[places]

    def within(
        self,
        queries: Any,
        options: dict[str, Any],
        radius: Array,
        batch: SomeQueries,
        finish: Callable[[Lists], T],
    ) -> list[T]:
        return [finish(self._lists(queries, radius, batch.rows))]

    def _lists(self, queries: Any, radius: Array, rows: slice) -> Lists:
        matrix = self._matrix(queries)[rows]
        radii = np.broadcast_to(radius, count := matrix.shape[0])
        if issparse(matrix):
            positions, indices = np.arange(count).repeat(np.diff(matrix.indptr)), matrix.indices
            distances = matrix.data
        else:
            positions, indices = np.nonzero(matrix <= radii[:, None])
            distances = matrix[positions, indices]
        is_neighbor = distances <= radii[positions]
        if queries is None:
            is_neighbor &= indices != positions + (rows.start or 0)
        pairs = Pairs(positions, indices.astype(np.int64), distances.astype(np.float64))
        return Lists.of([pairs.take(is_neighbor)], count)

    def _matrix(self, queries: Any) -> Any:
        return self.values if queries is None else queries
