"""The vote of a query's nearest rows, or of those within a radius, for each output of an estimator."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial as bind
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_array

from tileknn.errors import InputError
from tileknn.jobs.estimators.base import NeighborsEstimator, loaded
from tileknn.jobs.estimators.kept import Lists, SomeQueries, pairs_at_once
from tileknn.jobs.estimators.parameters import as_parameters, search_options
from tileknn.jobs.estimators.searches import NearestSearches, RadiusSearches
from tileknn.jobs.inputs.rules import Usage, check_resolved
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.answers import Predictor
from tileknn.pipeline.predict.vote import Voting
from tileknn.pipeline.radius.estimate import TooManyPairsError
from tileknn.storage.rows import Array

_FASTEST_GROWTH = 256  # From one batch of queries to the next, which may lie among denser rows.
_RETREAT = 8  # A batch with too many pairs is tried again so many times shorter.
_VOTES_AT_ONCE = 2**15


@dataclass(eq=False, repr=False, kw_only=True)
class Voter(MultiOutputMixin, NeighborsEstimator, ABC):  # type: ignore[misc]
    """The base of the classifiers and the regressors."""

    weights: str | None = "uniform"
    temperature: float = 1.0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._voting(None)

    def _checked_outputs(self, y: Any, dtype: str | None) -> Array:
        """Check `y`, and give it as rows × outputs."""
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        values: Array = check_array(loaded(y, "y"), ensure_2d=False, dtype=dtype, input_name="y")
        if len(values) != self.n_samples_fit_:
            raise InputError(
                f"X and y have inconsistent numbers of samples: {self.n_samples_fit_} and {len(values)}."
            )
        self.outputs_2d_ = values.ndim == 2
        self._outcomes: list[Outcomes]  # The caller makes them of the columns.
        return values.reshape(len(values), -1)

    def _voting(self, classes: Array | None) -> Voting:
        rules = {name: getattr(self, name, None) for name in ("weights", "temperature", "ties")}
        with as_parameters([*rules, "metric"]):
            settings = Settings.parse("predict", rules | {"metric": search_options(self)["metric"]})
            check_resolved(Usage("predict", settings), only="weights")
        class_counts = None if classes is None else np.ones(len(classes))
        return Voting(settings.weights[0], settings.temperature, settings.ties, class_counts)

    def _predictors(self) -> list[Predictor]:
        return [Predictor(one, self._voting(one.classes)) for one in self._outcomes]

    @abstractmethod
    def _vote(self, X: Any, column: str, gap: float) -> list[Array]:
        """For each output, that column of the result that the job `predict` would give. A query without
        neighbors gets the `gap`."""

    def _joined(self, outputs: list[Array]) -> Array:
        """Join the predictions of all outputs, in the shape that `y` had."""
        return np.stack(outputs, axis=1) if self.outputs_2d_ else outputs[0]


@dataclass(eq=False, repr=False)
class NearestVoter(Voter, NearestSearches):
    """An estimator whose voters are the nearest rows."""

    def _vote(self, X: Any, column: str, gap: float) -> list[Array]:
        distances, indices = self.kneighbors(X)
        return [predictor.column(column, distances, indices) for predictor in self._predictors()]


@dataclass(eq=False, repr=False)
class RadiusVoter(Voter, RadiusSearches):
    """An estimator whose voters are the rows within a radius."""

    def _vote(self, X: Any, column: str, gap: float) -> list[Array]:
        """Search a batch of queries at a time, since all their pairs together need not fit in memory."""
        queries, blocks = self._queries(X), []
        vote, count = bind(_vote_on_lists, self._predictors(), column, gap), self._count(queries)
        with as_parameters(options := search_options(self)):
            most = pairs_at_once(Settings.parse("search", options))
        start, step, growth = 0, max(1, most // 2 // max(1, self.n_samples_fit_)), _FASTEST_GROWTH
        while start < (count or 1):
            step = min(step, count - start) if count else 1
            batch = (
                SomeQueries(slice(start, start + step), most if step > 1 else None)
                if count
                else SomeQueries()
            )
            try:
                blocks += (voted := self._within(queries, None, batch, vote))
            except TooManyPairsError:
                if step == 1:
                    raise
                step, growth = max(1, step // _RETREAT), 2
                continue
            start, pairs = start + step, sum(block.pairs for block in voted)
            step = max(1, min(step * most // 2 // (pairs + 1), step * growth))
        return [np.concatenate(parts) for parts in zip(*(block.outputs for block in blocks), strict=True)]


class _Voted(NamedTuple):
    outputs: list[Array]
    pairs: int  # That have voted.


def _vote_on_lists(predictors: list[Predictor], column: str, gap: float, lists: Lists) -> _Voted:
    # The vote of no query gives each column's shape and type.
    blanks = (one.column(column, np.empty((0, 1)), np.empty((0, 1), np.int64)) for one in predictors)
    outputs = [np.full((len(lists.offsets) - 1, *one.shape[1:]), gap, one.dtype) for one in blanks]
    for queries, distances, indices in _padded(lists):
        for output, predictor in zip(outputs, predictors, strict=True):
            output[queries] = predictor.column(column, distances, indices)
    return _Voted(outputs, len(lists.indices))


def _padded(lists: Lists) -> Iterator[tuple[Array, Array, Array]]:
    """The queries that have neighbors, some at a time, with their lists padded to one length as the vote
    takes them. They go by descending length, so that little of that is padding."""
    lengths = np.diff(lists.offsets)
    waiting = np.argsort(-lengths)[: np.count_nonzero(lengths)]
    while len(waiting):
        longest = int(lengths[waiting[0]])
        queries, waiting = np.split(waiting, [max(1, _VOTES_AT_ONCE // longest)])
        places = lists.offsets[queries, None] + np.arange(longest)
        distances, indices = (one.take(places, mode="clip") for one in (lists.distances, lists.indices))
        is_padding = np.arange(longest) >= lengths[queries, None]
        distances[is_padding], indices[is_padding] = np.nan, -1
        yield queries, distances, indices
