"""The methods that find neighbors, and the two estimators that do nothing else."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from sklearn import get_config
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from tileknn.errors import InputError
from tileknn.jobs.estimators.base import NeighborsEstimator
from tileknn.jobs.estimators.kept import Lists, SomeQueries
from tileknn.jobs.estimators.parameters import as_parameters, documented, search_options
from tileknn.jobs.inputs.rules import Usage, check_resolved
from tileknn.jobs.settings.options import Settings
from tileknn.storage.rows import Array

T = TypeVar("T")


def _check_mode(mode: str) -> None:
    if mode not in ("connectivity", "distance"):
        raise InputError(f"mode is {mode!r}, but must be 'connectivity' or 'distance'.")


def _graph(lists: Lists, training_rows: int, mode: str) -> Any:
    values = lists.distances if mode == "distance" else np.ones(len(lists.indices))
    kind = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
    return kind((values, lists.indices, lists.offsets), shape=(len(lists.offsets) - 1, training_rows))


def _split(values: Array, offsets: Array) -> Array:
    """Split flat values at `offsets` into an array that holds an array for each query."""
    parts = (values[start:stop] for start, stop in pairwise(offsets.tolist()))
    return np.fromiter(parts, object, len(offsets) - 1)


@dataclass(eq=False, repr=False)
class NearestSearches(NeighborsEstimator):
    """The methods of the estimators that look for a number of nearest rows."""

    n_neighbors: int = 5

    def _check_parameters(self) -> None:
        super()._check_parameters()
        with as_parameters(["k"]):
            Settings.parse("search", {"k": self.n_neighbors})

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Find the nearest training rows. Returns their distances and their indices, each queries ×
        neighbors, in the order of distance and then of training row.

        `X` has the queries. Without it, each training row is searched for among the others. `n_neighbors`
        overrides the estimator's. If `return_distance` is false, only the indices are returned.
        """
        queries = self._queries(X)
        options = search_options(self) | {"k": self.n_neighbors if n_neighbors is None else n_neighbors}
        with as_parameters(options):
            (k,) = Settings.parse("search", options).k
            if k > self.n_samples_fit_ - (X is None):
                raise InputError(
                    f"n_neighbors is {k}, but the training set has only n_samples = {self.n_samples_fit_}."
                )
            distances, indices = self._searched.nearest(queries, options | {"k": k})
        return (distances, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Give the nearest training rows as a CSR matrix of queries × training rows.

        `X` has the queries. Without it, each training row is searched for among the others. `n_neighbors`
        overrides the estimator's. For each neighbor, the matrix holds a 1 if `mode` is "connectivity", and
        its distance if that is "distance".
        """
        _check_mode(mode)
        distances, indices = self.kneighbors(X, n_neighbors)
        offsets = np.arange(len(indices) + 1) * indices.shape[1]
        return _graph(Lists(distances.ravel(), indices.ravel(), offsets), self.n_samples_fit_, mode)


@dataclass(eq=False, repr=False)
class RadiusSearches(NeighborsEstimator):
    """The methods of the estimators that look for all rows within a radius."""

    radius: float = 1.0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.radius is not None and self._checked_radius(self.radius).ndim:
            raise InputError("radius must be one number. Give one for each query to radius_neighbors.")

    def _checked_radius(self, radius: Any) -> Array:
        radii = np.asarray(radius)
        if radii.dtype.kind not in "iuf" or radii.ndim > 1 or np.isnan(radii).any():
            raise InputError(f"radius is {radius!r}, but must be a number, or one for each query.")
        lowest = max(float(radii.min(initial=0)), -sys.float_info.max)
        options = {"metric": search_options(self)["metric"], "radius": lowest}
        with as_parameters(options):
            check_resolved(Usage("search", Settings.parse("search", options)), only="radius")
        return radii.astype(np.float64)

    def _within(self, queries: Any, radius: Any, batch: SomeQueries, finish: Callable[[Lists], T]) -> list[T]:
        """Search for a batch of the checked queries, and give what `finish` makes of each block."""
        radii, options = self._checked_radius(self.radius if radius is None else radius), search_options(self)
        if radii.ndim and len(radii) != (count := self._count(queries)):
            queried = "an unknown number of" if count is None else count
            raise InputError(f"radius has {len(radii)} values, but there are {queried} queries.")
        with as_parameters([*options, "radius"]):
            return self._searched.within(queries, options, radii, batch, finish)

    def _lists(self, X: Any, radius: Any) -> Lists:
        return Lists.joined(self._within(self._queries(X), radius, SomeQueries(), lambda lists: lists))

    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """Find the training rows within a radius. Returns their distances and their indices, each as an
        array that holds an array for each query, in the order of distance and then of training row.

        `X` has the queries. Without it, each training row is searched for among the others. `radius`
        overrides the estimator's: a number, which may be infinite, or an array with one for each query. A row
        at just that distance counts. If `return_distance` is false, only the indices are returned.
        `sort_results` has no effect, since the neighbors are always sorted by distance.
        """
        found = self._lists(X, radius)
        indices = _split(found.indices, found.offsets)
        return (_split(found.distances, found.offsets), indices) if return_distance else indices

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """Give the training rows within a radius as a CSR matrix of queries × training rows.

        `X` has the queries. Without it, each training row is searched for among the others. `radius`
        overrides the estimator's: a number, which may be infinite, or an array with one for each query. A row
        at just that distance counts. For each neighbor, the matrix holds a 1 if `mode` is "connectivity", and
        its distance if that is "distance". `sort_results` has no effect, since the neighbors are always
        sorted by distance.
        """
        _check_mode(mode)
        return _graph(self._lists(X, radius), self.n_samples_fit_, mode)


@documented()
@dataclass(eq=False, repr=False, kw_only=True)
class NearestNeighbors(NearestSearches, RadiusSearches):
    """Finds the exact nearest training rows of each query, or all those within a radius.

    >>> NearestNeighbors(n_neighbors=1).fit([[0.0], [4.0]]).kneighbors([[3.0]], return_distance=False)
    array([[1]])
    """

    radius: float = 1.0


@documented()
@dataclass(eq=False, repr=False, kw_only=True)
class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NearestSearches):  # type: ignore[misc]
    """Turns rows into the graph of their nearest training rows, for `metric="precomputed"` and for scanpy.

    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0.0], [4.0], [5.0]]).indices.tolist()
    [0, 1, 1, 2, 2, 1]
    """

    mode: str = "distance"

    def _check_parameters(self) -> None:
        super()._check_parameters()
        _check_mode(self.mode)

    def _fit_outputs(self, y: Any) -> None:
        self._n_features_out = self.n_samples_fit_

    def transform(self, X: Any) -> Any:
        """Give the nearest training rows as a CSR matrix of queries × training rows. A graph of distances
        has one more neighbor in each row, since a training row is its own first neighbor.

        `X` has the queries.
        """
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)
