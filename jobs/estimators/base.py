"""What all estimators have: their common parameters, `fit`, the fitted attributes, cloning and pickling."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from tileknn.jobs.estimators.parameters import PRECOMPUTED, as_parameters, is_client, search_options
from tileknn.jobs.estimators.precomputed import Precomputed, check_distances
from tileknn.jobs.estimators.training import TrainingRows
from tileknn.jobs.inputs.input import Input, is_lazy
from tileknn.jobs.settings.options import Settings
from tileknn.storage.readers.formats.in_memory import has_mask, is_frame, is_instance
from tileknn.storage.readers.open_source import load_array
from tileknn.storage.readers.source import Request, Source


def _is_source(X: Any) -> bool:
    """Whether `X` must bypass scikit-learn's checks, which would load it whole or lose its gene names."""
    # An HDF5 array is loaded, since its file may be closed before the estimator is done with it.
    return (is_lazy(X) and not is_instance(X, "h5py", "Dataset")) or is_instance(X, "anndata", "AnnData")


def _source_of(X: Any) -> Source:
    with as_parameters(()):
        return Input(X, Request(), "train").source


def loaded(values: Any, name: str) -> Any:
    """Load an array whose mask or attributes scikit-learn's checks would drop."""
    if not (has_mask(values) or (is_lazy(values) and not is_frame(values))):
        return values
    with as_parameters(()):
        return load_array(values, name)


# A dataclass's constructor only stores its parameters, which is just what scikit-learn asks.
@dataclass(eq=False, repr=False, kw_only=True)
class NeighborsEstimator(BaseEstimator):  # type: ignore[misc]
    """The base of the estimators, which keeps the training rows."""

    algorithm: str = "auto"
    leaf_size: int = 30
    metric: str = "minkowski"
    p: float = 2
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    memory: str | int | None = None
    cluster: Any = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the training rows, and return the estimator. They are not copied, so fit again after
        changing them.

        `X` is an array, a frame or a sparse matrix, or else a Zarr or Dask array or an `AnnData`, which is
        never loaded whole. `y` has a classifier's labels or a regressor's targets: one for each row, or rows
        × outputs. Other estimators ignore it.
        """
        self.__dict__.pop("_training", None)  # A fit that fails must not leave half of the last one.
        self._check_parameters()
        if _is_source(X):  # Its values are checked as they are read.
            source = _source_of(X)
            self.n_samples_fit_, self.n_features_in_ = source.estimate_rows(), source.layout.width
            self.__dict__.pop("feature_names_in_", None)
        else:
            X = validate_data(self, loaded(X, "X"), accept_sparse="csr")
            self.n_samples_fit_ = X.shape[0]
        if self.metric == PRECOMPUTED:
            check_distances(X, self.n_samples_fit_)
        self._fit_outputs(y)
        (metric,) = Settings.parse("search", search_options(self)).metrics
        self.effective_metric_ = metric.name if self.metric == "minkowski" else self.metric
        self.effective_metric_params_ = {"p": metric.p, "w": None} if metric.definition.takes_p else {}
        self._training = TrainingRows(X, self.n_samples_fit_)
        return self

    def _check_parameters(self) -> None:
        with as_parameters(options := search_options(self)):
            Settings.parse("search", options)

    def _fit_outputs(self, y: Any) -> None:
        """Keep what the estimator needs beside the training rows."""

    def _queries(self, X: Any) -> Any:
        """Check that the estimator is fitted, and that it can search for `X`."""
        check_is_fitted(self)
        if X is not None and not _is_source(X):
            X = validate_data(self, loaded(X, "X"), reset=False, accept_sparse="csr")
        if self.metric == PRECOMPUTED:
            check_distances(self._training.values if X is None else X, self.n_samples_fit_)
        return X

    @property
    def _searched(self) -> TrainingRows | Precomputed:
        """What answers a search under the present metric."""
        return Precomputed(self._training.values) if self.metric == PRECOMPUTED else self._training

    def _count(self, queries: Any) -> int | None:
        """The number of these checked queries, unless only reading them would tell."""
        rows = self._training.values if queries is None else queries
        return _source_of(rows).rows if _is_source(rows) else int(rows.shape[0])

    @property
    def _fit_X(self) -> Any:
        """The training rows, by the name under which cleanlab reads them from scikit-learn's estimators."""
        check_is_fitted(self)
        return self._training.values

    def __sklearn_is_fitted__(self) -> bool:
        return isinstance(vars(self).get("_training"), TrainingRows)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == PRECOMPUTED
        return tags

    def __sklearn_clone__(self) -> Any:
        if not is_client(self.cluster):
            return super().__sklearn_clone__()
        return copy.copy(self).__sklearn_clone__().set_params(cluster=self.cluster)

    def __getstate__(self) -> dict[str, Any]:
        """A client cannot be copied, so its scheduler's address stands for it. A closed one has none."""
        state: dict[str, Any] = super().__getstate__()
        if not is_client(self.cluster):
            return state
        return state | {"cluster": self.cluster.scheduler and self.cluster.scheduler.address}
