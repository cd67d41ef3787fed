"""What a block's neighbors say of its queries: the vote, and all that follows from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from tileknn.pipeline.ordered_math import ordered_sum
from tileknn.pipeline.outcomes import Outcomes, Truth
from tileknn.pipeline.predict.coverage import ClassMisfits, Coverage, spreads
from tileknn.pipeline.predict.vote import Votes, Voting
from tileknn.pipeline.search.question import Neighbors
from tileknn.pipeline.search.sink import with_gaps
from tileknn.pipeline.slab import SPLIT_VOTE, TOO_FAR
from tileknn.storage.rows import Array
from tileknn.storage.store.labels import placeholder
from tileknn.storage.store.lists import filled
from tileknn.storage.store.result_columns import COLUMNS, Block


def mean_distance(distances: Array) -> Array:
    """Each query's mean distance to the neighbors that it has; NaN if it has none."""
    if not np.isnan(distances[:, -1]).any():
        return ordered_sum(distances / distances.shape[1])
    counts = np.count_nonzero(~np.isnan(distances), axis=1)
    return np.where(counts > 0, ordered_sum(np.nan_to_num(distances) / counts.clip(min=1)[:, None]), np.nan)


@dataclass(frozen=True)
class Predictor:
    """How neighbors become a prediction, and what that is compared with."""

    outcomes: Outcomes
    voting: Voting
    truth: Truth | None = None
    proba: bool = False
    min_confidence: float | None = None
    max_distance: float | None = None  # Of the mean distance to the neighbors.
    baseline: float | None = None  # The one answer that the predictions are compared with.
    coverage: Coverage | None = None

    def column(self, name: str, distances: Array, indices: Array) -> Array:
        """A column of the vote, such as `prediction`, for queries that all have their neighbors."""
        found = Neighbors(np.arange(len(indices)), np.zeros(len(indices), np.uint8), distances, indices)
        return COLUMNS[name].values(cast(Block, Answers(found, self)))

    def misfits(self, found: Neighbors) -> Array:
        """For each training row as a query: its mean distance, and the two parts of its conformal score."""
        answers = Answers(found, self)
        parts = answers.misfits(self.outcomes.at(found.rows[answers.usable]))
        return np.column_stack([answers.mean_distance, parts])


class Answers:
    """The answers to a block of queries. Each is worked out on first use. A search has no predictor."""

    def __init__(self, found: Neighbors, predictor: Predictor | None) -> None:
        self.found, self._predictor = found, predictor
        self.usable, self.indices, self.distances = found.status == 0, found.indices, found.distances

    @property
    def predictor(self) -> Predictor:
        assert self._predictor is not None
        return self._predictor

    @property
    def known(self) -> Truth:
        assert self.predictor.truth is not None
        return self.predictor.truth

    @property
    def coverage(self) -> Coverage:
        assert self.predictor.coverage is not None
        return self.predictor.coverage

    @cached_property
    def mean_distance(self) -> Array:
        return mean_distance(self.found.distances)

    @cached_property
    def _voted_for(self) -> Array:
        """Each neighbor's class rank or target."""
        return self.predictor.outcomes.at(filled(self.indices), self.found.looked_up)

    @cached_property
    def _votes(self) -> Votes:
        return self.predictor.voting.vote(self.distances, self._voted_for)

    @cached_property
    def neighbor_outcomes(self) -> Array:
        return self.predictor.outcomes.labels(self._voted_for)

    @cached_property
    def neighbor_shares(self) -> Array:
        return self.predictor.voting.neighbor_shares(self.distances, self._voted_for)

    @cached_property
    def confidence(self) -> Array:
        return self._votes.confidence

    @cached_property
    def class_shares(self) -> Array:
        assert self.predictor.outcomes.classes is not None
        return self._votes.by_class(self._voted_for, len(self.predictor.outcomes.classes))

    @cached_property
    def _spreads(self) -> Array:
        return spreads(self._voted_for, self.neighbor_shares, self._votes.prediction)

    @cached_property
    def class_scores(self) -> ClassMisfits:
        assert self._votes.shares is not None
        return ClassMisfits.of(self._voted_for, self._votes.shares, self.distances, self.mean_distance)

    @cached_property
    def limits(self) -> Array:
        return self.coverage.limits_at(self.distances[:, 0])

    @cached_property
    def interval(self) -> tuple[Array, Array]:
        return self.coverage.interval(self._votes.prediction, self._spreads, self.limits)

    @cached_property
    def sets(self) -> tuple[Array, Array]:
        assert self.predictor.outcomes.classes is not None
        return self.coverage.sets(self.class_scores, self.predictor.outcomes.classes, self.limits)

    def misfits(self, true: Array) -> Array:
        """For each row's true class, the two parts of its score. For its target, the error and the spread."""
        if self.predictor.outcomes.classes is not None:
            scores = self.class_scores.at(true)
            return np.column_stack([scores.real, scores.imag])
        with np.errstate(over="ignore"):
            return np.column_stack([np.abs(true - self._votes.prediction), self._spreads])

    @cached_property
    def status_codes(self) -> Array:
        """The search's status codes, with those of the predictions that are withheld."""
        codes, places = self.found.status.copy(), np.flatnonzero(self.usable)
        if (predictor := self._predictor) is None:
            return codes
        if predictor.min_confidence is not None:
            codes[places[self.confidence < predictor.min_confidence]] = SPLIT_VOTE
        if predictor.max_distance is not None:
            codes[places[self.mean_distance > predictor.max_distance]] = TOO_FAR
        return codes

    @cached_property
    def predicted(self) -> Array:
        """Each query's class rank or number, whether it is withheld or not."""
        return with_gaps(self._votes.prediction, self.usable, self.predictor.outcomes.nothing)

    @cached_property
    def prediction(self) -> Array:
        outcomes = self.predictor.outcomes
        return outcomes.labels(np.where(self.status_codes == 0, self.predicted, outcomes.nothing))

    @cached_property
    def true(self) -> Array:
        """Each query's own target, or the rank of its class among the queries' classes."""
        return self.known.outcomes.at(self.found.rows)

    @cached_property
    def truth(self) -> Array:
        """Each query's own label or target. The number that stands for none is no training class either."""
        labels, trained = self.known.outcomes.labels(self.true), self.predictor.outcomes.classes
        if trained is None or not labels.dtype.kind == trained.dtype.kind == "i":
            return labels
        return np.where(self.true < 0, np.minimum(labels, placeholder(trained)), labels)

    @cached_property
    def correct(self) -> Array:
        true = self.known.shared_rank[self.true]
        return np.where((self.status_codes == 0) & (true >= 0), true == self.predicted, -1).astype(np.int8)
