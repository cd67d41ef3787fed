"""The estimators that predict numbers."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from tileknn.jobs.estimators.parameters import documented
from tileknn.jobs.estimators.voters import NearestVoter, RadiusVoter, Voter
from tileknn.pipeline.outcomes import Outcomes
from tileknn.storage.rows import Array, MemoryRows


class _Regressor(RegressorMixin, Voter):  # type: ignore[misc]
    def _fit_outputs(self, y: Any) -> None:
        self._outcomes = [Outcomes(MemoryRows(one)) for one in self._checked_outputs(y, "float64").T]

    def predict(self, X: Any) -> Array:
        """Give the weighted mean of the neighbors' targets: one for each query, or queries × outputs.

        `X` has the queries. If it is None, each training row is predicted from the others.
        """
        means = self._vote(X, "prediction", np.nan)
        if np.isnan(means[0]).any():  # In scikit-learn's words, so that a filter for its warning holds.
            message = "One or more samples have no neighbors within specified radius; predicting NaN."
            warnings.warn(message, stacklevel=2)
        return self._joined(means)


@documented()
@dataclass(eq=False, repr=False)
class KNeighborsRegressor(_Regressor, NearestVoter):
    """Predicts the mean of the nearest training rows' targets.

    >>> KNeighborsRegressor(2).fit([[0], [1], [9]], [1.0, 3.0, 50.0]).predict([[0.4]])
    array([2.])
    """


@documented()
@dataclass(eq=False, repr=False)
class RadiusNeighborsRegressor(_Regressor, RadiusVoter):
    """Predicts the mean of the targets of all training rows within a radius. A query that has none gets
    NaN, and a warning.

    >>> RadiusNeighborsRegressor(2.0).fit([[0], [1], [9]], [1.0, 3.0, 50.0]).predict([[0.4], [8]])
    array([ 2., 50.])
    """
