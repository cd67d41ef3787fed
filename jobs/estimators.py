"""Estimators that stand in for scikit-learn's neighbors estimators, built on `search` and the vote.

They take scikit-learn's parameters, of which `algorithm` and `leaf_size` have no effect, and
`n_jobs=None` means all cores. `memory` and `cluster` are the jobs' options. `X` may be sparse, an `AnnData`,
or a Zarr or Dask array, which is never loaded whole; `y` and what the methods return are in memory. As in
scikit-learn, haversine takes radians and gives them. A fitted estimator may keep an index of `X`, such as a
tree, so fit it again after changing `X`.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from tileknn.errors import InputError
from tileknn.jobs.api import perform
from tileknn.jobs.inputs.input import Input, is_lazy
from tileknn.jobs.inputs.rules import Usage, check_resolved
from tileknn.jobs.kept import KeptIndex
from tileknn.jobs.result import Result
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.settings.spelling import for_estimator, spelling
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.answers import Predictor
from tileknn.pipeline.predict.vote import Voting
from tileknn.storage.readers.formats.in_memory import has_mask, is_frame, is_instance
from tileknn.storage.readers.open_source import load_array
from tileknn.storage.readers.source import Request
from tileknn.storage.rows import Array, MemoryRows


def _is_source(X: Any) -> bool:
    """Whether `X` must bypass scikit-learn's checks, which would load it whole or lose its gene names."""
    # An HDF5 array is loaded, since its file may be closed before the estimator is done with it.
    return (is_lazy(X) and not is_instance(X, "h5py", "Dataset")) or is_instance(X, "anndata", "AnnData")


def _loaded(values: Any, name: str) -> Any:
    """Load an array whose mask or attributes scikit-learn's checks would drop."""
    if not (has_mask(values) or (is_lazy(values) and not is_frame(values))):
        return values
    with _as_parameters(()):
        return load_array(values, name)


def _as_parameters(options: Iterable[str]) -> AbstractContextManager[None]:
    """Have errors name these options as scikit-learn does, and advise no other."""
    renamed = {"k": "n_neighbors", "workers": "n_jobs"}
    return spelling(partial(for_estimator, {name: renamed.get(name, name) for name in options}))


# A dataclass's constructor only stores its parameters, which is just what scikit-learn asks.
@dataclass(eq=False, repr=False)
class _Neighbors(BaseEstimator):  # type: ignore[misc]
    n_neighbors: int = 5
    _: KW_ONLY
    algorithm: str = "auto"
    leaf_size: int = 30
    metric: str = "minkowski"
    p: float = 2
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    memory: str | int | None = None
    cluster: str | None = None

    def _options(self) -> dict[str, Any]:
        extra = dict(self.metric_params or {})
        p = extra.pop("p", self.p)
        if extra:
            raise InputError(f"metric_params takes only p, not {', '.join(extra)}.")
        return {
            "k": self.n_neighbors,
            "metric": self.metric,
            "p": p if self.metric == "minkowski" else None,
            "workers": self.n_jobs if self.n_jobs and self.n_jobs > 0 else None,
            "memory": self.memory,
            "cluster": self.cluster,
        }

    def fit(self, X: Any, y: Any = None) -> Self:
        with _as_parameters(options := self._options()):
            Settings.parse("search", options)
            source = Input(X, Request(), "train").source if _is_source(X) else None
        self._kept = KeptIndex()
        if source is None:
            self._training = validate_data(self, _loaded(X, "X"), accept_sparse="csr")
            self.n_samples_fit_ = self._training.shape[0]
            return self
        # Its values are checked as they are read.
        self.n_samples_fit_, self.n_features_in_ = source.estimate_rows(), source.layout.width
        self._training = X
        self.__dict__.pop("feature_names_in_", None)
        return self

    def _checked(self, X: Any) -> Any:
        if X is None or _is_source(X):
            return X
        return validate_data(self, _loaded(X, "X"), reset=False, accept_sparse="csr")

    def _search(self, query: Any, options: dict[str, Any]) -> Result:
        with _as_parameters(options):
            return perform(
                "search", self._training, query, options, returns_arrays=True, every_column=True, radians=True
            )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _graph(self, distances: Array, indices: Array, offsets: Array, mode: str) -> Any:
        values = distances.ravel() if mode == "distance" else np.ones(indices.size)
        return csr_matrix((values, indices.ravel(), offsets), shape=(len(offsets) - 1, self.n_samples_fit_))

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Find the nearest training rows, as distances and indices, each queries × neighbors.

        Without `X`, each training row is searched for among the others.
        """
        check_is_fitted(self)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if isinstance(k, int) and k > self.n_samples_fit_ - (X is None):
            raise InputError(
                f"n_neighbors is {k}, but the training set has only n_samples = {self.n_samples_fit_}."
            )
        query, options = self._checked(X), self._options() | {"k": k}
        with _as_parameters(options):
            settings = replace(Settings.parse("search", options), radians=True)
        distances, indices = self._kept.nearest(
            self._training, query, settings, partial(self._search, query, options)
        )
        return (distances, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Give the neighbors as a CSR matrix, queries × training rows, of ones or (by `mode`) distances."""
        _check_mode(mode)
        distances, indices = self.kneighbors(X, n_neighbors)
        return self._graph(distances, indices, np.arange(len(indices) + 1) * indices.shape[1], mode)


def _check_mode(mode: str) -> None:
    if mode not in ("connectivity", "distance"):
        raise InputError(f"mode is {mode!r}, but must be 'connectivity' or 'distance'.")


def _lists(values: Array, offsets: Array) -> Array:
    """Split flat values at `offsets` into an array that holds an array for each query."""
    return np.fromiter(np.split(values, offsets[1:-1]), object, len(offsets) - 1)


@dataclass(eq=False, repr=False, kw_only=True)
class NearestNeighbors(_Neighbors):
    """Finds exact neighbors, in the order of distance and then of training row.

    >>> NearestNeighbors(n_neighbors=1).fit([[0.0], [4.0]]).kneighbors([[3.0]], return_distance=False)
    array([[1]])
    """

    radius: float = 1.0

    def _within(self, X: Any, radius: float | None) -> Result:
        check_is_fitted(self)
        options = self._options() | {"radius": self.radius if radius is None else radius}
        del options["k"]
        return self._search(self._checked(X), options)

    def radius_neighbors(
        self,
        X: Any = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Find the rows within the radius, as distances and indices: an array a query, always sorted."""
        found = self._within(X, radius)
        indices = _lists(found.indices, found.offsets)
        return (_lists(found.distances, found.offsets), indices) if return_distance else indices

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: float | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """Give the rows within the radius as a CSR matrix, as `kneighbors_graph` does the nearest."""
        _check_mode(mode)
        found = self._within(X, radius)
        return self._graph(found.distances, found.indices, found.offsets, mode)


@dataclass(eq=False, repr=False, kw_only=True)
class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Neighbors):  # type: ignore[misc]
    """Turns rows into the graph of their nearest training rows, for `metric="precomputed"` and for scanpy.
    A graph of distances has one more in each row, since a training row is its own first neighbor.

    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0.0], [4.0], [5.0]]).indices.tolist()
    [0, 1, 1, 2, 2, 1]
    """

    mode: str = "distance"

    def fit(self, X: Any, y: Any = None) -> Self:
        _check_mode(self.mode)
        self._n_features_out = super().fit(X).n_samples_fit_
        return self

    def transform(self, X: Any) -> Any:
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)


@dataclass(eq=False, repr=False, kw_only=True)
class _Voters(MultiOutputMixin, _Neighbors):  # type: ignore[misc]
    weights: str | None = "uniform"
    temperature: float = 1.0

    def _fit_outputs(self, X: Any, y: Any, dtype: str | None) -> Array:
        """Store `X` as the training rows, and return `y`, checked, as rows × outputs."""
        self._voting()  # Refuses bad parameters.
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        super().fit(X)
        values: Array = check_array(_loaded(y, "y"), ensure_2d=False, dtype=dtype, input_name="y")
        if len(values) != self.n_samples_fit_:
            raise InputError(
                f"X and y have inconsistent numbers of samples: {self.n_samples_fit_} and {len(values)}."
            )
        self.outputs_2d_ = values.ndim == 2
        return values.reshape(len(values), -1)

    def _voting(self, classes: Array | None = None) -> Voting:
        rules = {name: getattr(self, name, None) for name in ("weights", "temperature", "ties")}
        with _as_parameters([*rules, "metric"]):
            settings = Settings.parse("predict", rules | {"metric": self.metric})
            check_resolved(Usage("predict", settings), only="weights")
        class_counts = None if classes is None else np.ones(len(classes))
        return Voting(settings.weights[0], settings.temperature, settings.ties, class_counts)

    def _column(self, name: str, X: Any) -> list[Array]:
        """For each output, the named column of the result that `predict` would give."""
        distances, indices = self.kneighbors(X)
        predictors = (Predictor(one, self._voting(one.classes)) for one in self._outcomes)
        return [predictor.column(name, distances, indices) for predictor in predictors]


@dataclass(eq=False, repr=False, kw_only=True)
class KNeighborsRegressor(RegressorMixin, _Voters):  # type: ignore[misc]
    """Predicts the mean of the neighbors' targets. `weights` is uniform, distance or softmax.

    >>> KNeighborsRegressor(2).fit([[0], [1], [9]], [1.0, 3.0, 50.0]).predict([[0.4]])
    array([2.])
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        self._outcomes = [Outcomes(MemoryRows(one)) for one in self._fit_outputs(X, y, "float64").T]
        return self

    def predict(self, X: Any) -> Array:
        means = self._column("prediction", X)
        return np.stack(means, axis=1) if self.outputs_2d_ else means[0]


@dataclass(eq=False, repr=False, kw_only=True)
class KNeighborsClassifier(ClassifierMixin, _Voters):  # type: ignore[misc]
    """Predicts the class that the neighbors vote for. `weights` is uniform, distance or softmax. Ties go to
    the lowest label, because scikit-learn requires `predict` to be the argmax of `predict_proba`.

    >>> KNeighborsClassifier(3).fit([[0], [4], [5]], ["a", "b", "b"]).predict([[3]]).tolist()
    ['b']
    """

    ties: str = "lowest"

    def fit(self, X: Any, y: Any = None) -> Self:
        labels = self._fit_outputs(X, y, None)
        if self.outputs_2d_ and labels.shape[1] == 1:
            column_or_1d(labels, warn=True)
            self.outputs_2d_ = False
        check_classification_targets(labels if self.outputs_2d_ else labels[:, 0])
        # The votes are for the classes' ranks, since the classes may be of any type.
        ranked = [np.unique(column, return_inverse=True) for column in labels.T]
        self._classes = [classes for classes, _ in ranked]
        self._outcomes = [Outcomes(MemoryRows(ranks), np.arange(len(classes))) for classes, ranks in ranked]
        self.classes_ = self._classes if self.outputs_2d_ else self._classes[0]
        return self

    def predict(self, X: Any) -> Array:
        ranks = self._column("prediction", X)
        labels = [classes[own] for classes, own in zip(self._classes, ranks, strict=True)]
        return np.stack(labels, axis=1) if self.outputs_2d_ else labels[0]

    def predict_proba(self, X: Any) -> Any:
        """Give each class's share of the vote, queries × `classes_`; for several outputs, a list of such."""
        shares = self._column("proba", X)
        return shares if self.outputs_2d_ else shares[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
