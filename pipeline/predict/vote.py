"""The vote, which turns a query's neighbors into a label or a number."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import kernel
from tileknn.pipeline.ordered_math import exp_negative, ordered_sum
from tileknn.storage.rows import Array


class Votes(NamedTuple):
    """The outcome of the vote, for each row."""

    prediction: Array  # The winning class's rank, or the number.
    confidence: Array
    shares: Array | None  # Per neighbor: its class's share of the vote.

    def by_class(self, neighbors: Array, classes: int) -> Array:
        """Every class's share, rows × classes, given the neighbors' ranks."""
        shares = np.zeros((len(neighbors), classes))
        shares[np.arange(len(neighbors))[:, None], neighbors] = self.shares
        return shares


@dataclass(frozen=True)
class Voting:
    """The rules of a vote."""

    weights: str
    temperature: float
    ties: str
    class_counts: Array | None  # What each class's votes are divided by; None for regression.

    def vote(self, distances: Array, outcomes: Array) -> Votes:
        """Holds the vote. `outcomes` has each neighbor's class rank or target; both arrays are rows × k."""
        weights = self._weights(distances)
        if self.class_counts is None:
            mean = _weighted_mean(outcomes, weights)
            return Votes(mean, np.full(len(mean), np.nan), None)
        winners, shares = np.empty(len(distances), np.int64), np.empty(distances.shape)
        _sum_votes(
            np.ascontiguousarray(outcomes), weights, self.class_counts, self.ties == "lowest", winners, shares
        )
        rows = np.arange(len(winners))
        return Votes(outcomes[rows, winners], shares[rows, winners], shares)

    def neighbor_shares(self, distances: Array, outcomes: Array) -> Array:
        """Each neighbor's own share of its row's vote."""
        weights = self._weights(distances)
        if self.class_counts is not None:
            weights = weights / self.class_counts[outcomes]
        return np.asarray(weights / ordered_sum(weights)[:, None])

    def _weights(self, distances: Array) -> Array:
        if np.isnan(distances[:, -1]).any():  # The empty places of a short list have no say.
            absent = np.isnan(distances)
            return np.where(absent, 0.0, self._weights(np.where(absent, distances[:, :1], distances)))
        if self.weights == "uniform":
            return np.ones(distances.shape)
        nearest = distances[:, :1]
        with np.errstate(over="ignore", divide="ignore", under="ignore"):
            if self.weights == "softmax":
                return exp_negative((distances - nearest) / self.temperature)
            # A power of two leaves the ratios of 1/d exact, and keeps tiny distances from overflowing it.
            inverse = 1 / np.ldexp(distances, -np.frexp(nearest)[1])
        return np.ascontiguousarray(np.where(nearest == 0, distances == 0, inverse))


def _weighted_mean(targets: Array, weights: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        mean: Array = ordered_sum(weights * targets) / ordered_sum(weights)
        if (lost := ~np.isfinite(mean)).any():
            # The sum overflowed, though a mean lies between its targets.
            targets, weights = targets[lost], weights[lost]
            small = ordered_sum(weights * (targets * 2.0**-64)) / ordered_sum(weights)
            mean[lost] = np.clip(small * 2.0**64, targets.min(axis=1), targets.max(axis=1))
    return mean


@kernel
def _sum_votes(
    classes: Array, weights: Array, class_counts: Array, lowest_wins: bool, winners: Array, shares: Array
) -> None:
    """Give each neighbor its class's share of the row's vote, and each row its winner's place."""
    totals = np.zeros(len(class_counts))
    for row in range(len(classes)):
        for place in range(classes.shape[1]):
            totals[classes[row, place]] += weights[row, place]
        for place in range(classes.shape[1]):
            shares[row, place] = totals[classes[row, place]] / class_counts[classes[row, place]]
        everything, best = 0.0, 0
        for place in range(classes.shape[1]):
            if totals[classes[row, place]] != 0:  # Counted once: at the class's nearest neighbor.
                everything += shares[row, place]
                totals[classes[row, place]] = 0.0
        for place in range(classes.shape[1]):
            shares[row, place] /= everything
            if shares[row, place] > shares[row, best] or (
                lowest_wins
                and shares[row, place] == shares[row, best]
                and classes[row, place] < classes[row, best]
            ):
                best = place
        winners[row] = best
