"""Learn one weight for each column of some rows in memory.

Each row is predicted from its neighbors among the others, with votes that fall off as exp(−distance), and
gradient descent on the weights' logarithms lowers the squared error. The neighbors come from the exact search
and every sum has one order, so the weights have the same bits on any plan and any CPU.
"""

from dataclasses import dataclass

import numpy as np

from tileknn.pipeline.kernels.costs import costs
from tileknn.pipeline.kernels.finds import NearestFinds
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.tags import Tagger
from tileknn.pipeline.kernels.topk import TopK
from tileknn.pipeline.ordered_math import exp_negative, log, ordered_sum, project
from tileknn.storage.rows import Array, ranges

_ROUNDS, _ROUND_ROWS = 12, 1024  # A round finds the voters of so many rows anew,
_BATCH_ROWS, _BATCH_VALUES = 128, 2**19  # and takes a step for each batch of them.
_VOTERS = 64
_FIRST_SPREAD = 1.0  # At the start, the nearest voter counts about e to this power times the farthest.
_RATE, _MOMENTUM, _MEMORY = 0.4, 0.8, 0.95  # Of Adam's steps.
_PULL = 10.0  # Draws the logarithms toward their mean, against the sum of all rows' relative errors.
_STRETCH = 1.5  # The pull keeps the logarithms' pattern free of noise, but leaves them too small.
# The votes by which weights are judged, by rank. They fall off slowly, so that they stand for any usual k.
_JUDGES = 1 / np.arange(3.0, 43.0)


@dataclass(frozen=True)
class LabeledRows:
    """Rows in a random order, and what is known of them."""

    rows: Array  # As they would be searched without weights.
    owners: Array  # For each of their columns, ascending, the number of its weight. A category has several.
    outcomes: Array  # Classes as whole numbers from 0, or targets as floats of at most 1.
    groups: Array  # A row is never predicted from its own group. Without groups, equal rows are one.

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: Array | slice) -> "LabeledRows":
        return LabeledRows(self.rows[which], self.owners, self.outcomes[which], self.groups[which])

    @property
    def sizes(self) -> Array:
        """How many columns each weight has."""
        return np.bincount(self.owners)

    def variances(self) -> Array:
        """The variance in the columns of each weight. What may be rounding noise counts as none."""
        centered = self.rows - self.rows[0]
        centered -= ordered_sum(centered.T) / len(self)
        centered *= centered
        variances = ordered_sum(centered.T) / len(self)
        return np.bincount(self.owners, variances * (np.sqrt(variances) > 2.0**-40 * abs(self.rows[0])))


def total(values: Array) -> float:
    """The sum of the values from first to last, which is the same on every CPU."""
    return float(ordered_sum(values[None])[0])


def descent_bytes(rows: int, width: int, metric: Metric) -> int:
    """The memory that learning from so many rows and judging the weights take, with the rows themselves."""
    scans = [costs(width, np.float64, np.float64, one, _VOTERS) for one in (metric, _smooth(metric))]
    scanning = max(
        one.fixed_bytes + _ROUND_ROWS * one.query_row_bytes + rows * one.train_row_bytes for one in scans
    )
    return scanning + 8 * (
        4 * rows * (width + 8) + _ROUND_ROWS * (3 * width + 8 * _VOTERS) + 4 * _BATCH_VALUES
    )


def learned_logs(known: LabeledRows, metric: Metric) -> Array:
    """The logarithms of the weights. They start equal or standardizing, whichever errs less."""
    variances, some = known.variances(), known.take(slice(_ROUND_ROWS))
    standardizing = 1 / np.sqrt(np.where((variances > 0) & (known.sizes == 1), variances, 1))
    starts = np.ones(len(variances)), standardizing
    start = min(starts, key=lambda weights: total(errors(known, some, weights, metric)))
    return log(start) + _STRETCH * _descend(known, start, _smooth(metric))


def errors(known: LabeledRows, asked: LabeledRows, weights: Array, metric: Metric) -> Array:
    """The squared error of a vote by rank for each asked row. For classes, that is the Brier score."""
    voters = _nearest(known, asked, weights, metric, len(_JUDGES))
    votes = (voters >= 0) * _JUDGES
    return _vote(votes / ordered_sum(votes)[:, None], known.outcomes[voters], asked.outcomes)[0]


def _smooth(metric: Metric) -> Metric:
    """The metric whose slopes the descent follows."""
    return metric if metric.name == "manhattan" else Metric("euclidean")


def _nearest(known: LabeledRows, asked: LabeledRows, weights: Array, metric: Metric, k: int) -> Array:
    """Each asked row's k nearest among the known rows of other groups, and -1 where those are too few."""
    factors, found = weights[known.owners], []
    weighted = known.rows * factors
    for block in ranges(0, len(asked), _ROUND_ROWS):
        queries = asked.take(slice(*block))
        tagger = Tagger(queries.groups)
        finds = NearestFinds(queries.rows * factors, metric, tagger, TopK.empty(len(queries), k))
        finds.scan(slice(None), [(weighted, tagger.tagged(np.arange(len(known)), known.groups))], len(known))
        found.append(finds.result().indices)
    return np.concatenate(found)


def _vote(shares: Array, votes: Array, truths: Array) -> tuple[Array, Array]:
    """Each row's squared error, and half of its slope by each voter's share."""
    if votes.dtype.kind == "f":
        misses = ordered_sum(shares * votes) - truths
        return misses * misses, misses[:, None] * votes
    pairs = votes + (votes.max() + 1) * np.arange(len(votes))[:, None]  # Of a row and a class.
    places = np.unique(pairs.ravel(), return_inverse=True)[1]
    of_class = np.bincount(places, shares.ravel())[places].reshape(votes.shape)
    is_right = votes == truths[:, None]
    return 1 + ordered_sum(shares * (of_class - 2 * is_right)), of_class - is_right


def _descend(known: LabeledRows, start: Array, metric: Metric) -> Array:
    """The logarithms of the factors by which the weights `start` had better change."""
    power = 1 if metric.name == "manhattan" else 2
    points, caps = _points(known, start)
    batch_rows = max(1, min(_BATCH_ROWS, _BATCH_VALUES // (_VOTERS * len(start))))
    round_rows = batch_rows * (_ROUND_ROWS // _BATCH_ROWS)
    adam, unit = _Adam(len(start), _ROUNDS * round_rows // batch_rows), 0.0
    for first in range(0, _ROUNDS * round_rows, round_rows):
        asked = np.arange(first, first + round_rows) % len(known)
        weights = start * exp_negative((adam.logs.max() - adam.logs) / power)
        voters = _nearest(known, known.take(asked), weights, metric, _VOTERS)
        voters = np.where(voters >= 0, voters, voters[:, :1])
        for batch in ranges(0, round_rows, batch_rows):
            rows, near = asked[slice(*batch)], voters[slice(*batch)]
            gaps = np.abs(points[near] - points[rows, None]).reshape(-1, len(start))
            gaps = np.minimum(gaps if power == 1 else gaps * gaps, caps)
            factors = exp_negative(np.maximum(-adam.logs, 0)) / exp_negative(np.maximum(adam.logs, 0))
            distances = project(gaps, factors[:, None]).reshape(near.shape)
            distances -= distances.min(axis=1, keepdims=True)
            if not unit and len(spreads := distances.max(axis=1)[distances.any(axis=1)]):
                unit = _FIRST_SPREAD / float(np.median(spreads))
            by_distance = _slopes(distances * unit, known.outcomes[near], known.outcomes[rows])
            slopes = unit * factors * project(by_distance.reshape(1, -1), gaps)[0]
            adam.step(slopes + _PULL * (adam.logs - total(adam.logs) / len(start)) / len(known))
    return adam.logs / power


def _points(known: LabeledRows, start: Array) -> tuple[Array, Array]:
    """The rows with one column for each weight, and the most that each can add to a distance.

    A category's values are numbers at least 2 apart, and add 2 if they differ, as its flags would.
    """
    sizes = known.sizes
    firsts = sizes.cumsum() - sizes
    points = np.ascontiguousarray(known.rows[:, firsts] * start)
    for at in np.flatnonzero(sizes > 1):
        flags = known.rows[:, firsts[at] : firsts[at] + sizes[at]]
        points[:, at] = 2 * (flags.argmax(axis=1) + flags.any(axis=1))
    return points, np.where(sizes > 1, 2.0, np.inf)


def _slopes(distances: Array, votes: Array, truths: Array) -> Array:
    """The slope of the logarithm of a batch's error by each voter's distance."""
    shares = exp_negative(distances)
    shares /= ordered_sum(shares)[:, None]
    squares, by_share = _vote(shares, votes, truths)
    by_distance: Array = 2 * shares * (ordered_sum(shares * by_share)[:, None] - by_share)
    return by_distance / max(total(squares), 2.0**-200)


class _Adam:
    """Gradient descent with momentum, whose steps are about as long in every column and shrink at the end."""

    def __init__(self, count: int, steps: int) -> None:
        self.logs, self._mean, self._square = np.zeros((3, count))
        self._steps, self._left, self._remembered = steps, steps, 0.0

    def step(self, slopes: Array) -> None:
        self._mean += (1 - _MOMENTUM) * (slopes - self._mean)
        self._square += (1 - _MEMORY) * (slopes * slopes - self._square)
        self._remembered += (1 - _MEMORY) * (1 - self._remembered)
        rate = _RATE * min(1, 2 * self._left / self._steps)
        self.logs -= rate * self._mean / (np.sqrt(self._square / self._remembered) + 2.0**-100)
        self._left -= 1
