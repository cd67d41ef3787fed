"""The exact area under the ROC curve, from a fold's stored neighbors or a result's shares, in bounded memory.

A class's area is the share of the pairs, of one of its rows and one of another class, in which its own
row gives it more of the vote. A tie counts half. The true classes' shares of a batch of rows are sorted,
and the other shares of all rows are looked up among them. The counts are integers, so the size of a
batch does not show in the score.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tileknn.pipeline.outcomes import Truth
from tileknn.pipeline.predict.vote import Voting
from tileknn.storage.rows import Array, Rows, ranges

_BATCH_ROWS = 2**19
_BATCH_ROW_BYTES, _NEIGHBOR_BYTES, _CLASS_BYTES = 80, 192, 96


def area_bytes(rows: int, chunk_rows: int, k: int, classes: int, parts: int) -> int:
    """The memory that the areas of that many rows need."""
    batch = min(rows, max(_BATCH_ROWS, chunk_rows)) * _BATCH_ROW_BYTES
    return batch + min(rows, chunk_rows) * k * _NEIGHBOR_BYTES + classes * parts * _CLASS_BYTES


def first_of_class(ranks: Array) -> Array:
    """Mark each neighbor that is the nearest of its class. The marks hold for every smaller k too."""
    order = np.argsort(ranks, axis=1, kind="stable")
    is_first = np.empty(ranks.shape, bool)
    np.put_along_axis(is_first, order, np.diff(np.take_along_axis(ranks, order, 1), prepend=-1) != 0, 1)
    return is_first


class _Shares(NamedTuple):
    """Shares of the vote, each as curve + share × i. NumPy orders those by curve, and then by share."""

    own: Array  # Of each row's true class.
    others: Array  # Of the other classes among its neighbors. All the rest are 0.


def _areas(like: Rows, classes: int, parts: int, read: Callable[[int, int], _Shares]) -> list[float]:
    """Compute the area under the ROC curve of each part of the rows, which are `read` in `like`'s chunks.
    With two classes it is the second's, and with more the mean over those that occur. With one, NaN."""
    rows, step, curves = like.shape[0], like.chunk_rows, parts * classes
    positives, doubled_wins = np.zeros(curves, np.int64), np.zeros(curves, np.int64)
    above_zero, listed = np.zeros(curves, np.int64), np.zeros(curves, np.int64)
    for batch in ranges(0, rows, step * max(1, _BATCH_ROWS // step)):
        own = np.sort(np.concatenate([read(*chunk).own for chunk in ranges(*batch, step)]))
        counts = np.bincount(_curve(own), minlength=curves)
        positives += counts
        above_zero += np.bincount(_curve(own[own.imag > 0]), minlength=curves)
        ends, listed[:] = np.cumsum(counts), 0
        for chunk in ranges(0, rows, step):
            others = np.sort(read(*chunk).others)  # Sorted, they are found several times as fast.
            below, through = np.searchsorted(own, others), np.searchsorted(own, others, "right")
            np.add.at(doubled_wins, _curve(others), 2 * ends[_curve(others)] - below - through)
            np.add.at(listed, _curve(others), 1)
    negatives = np.repeat(positives.reshape(parts, -1).sum(axis=1), classes) - positives
    doubled_wins += (negatives - listed) * (positives + above_zero)
    wanted = slice(1 if classes == 2 else 0, None)
    won, pairs = (one.reshape(parts, -1)[:, wanted] for one in (doubled_wins, 2 * positives * negatives))
    return list(map(_mean_share, won, pairs))


def fold_areas(arrays: Mapping[str, Rows], k: int, voting: Voting, classes: int, parts: int) -> list[float]:
    """The areas of one setting's votes on a fold: of all its rows if `parts` is 1, or else of each part."""

    def read(start: int, stop: int) -> _Shares:
        part, truth = arrays["part"].read(start, stop), arrays["truth"].read(start, stop)
        usable = part >= 0
        distances, ranks, is_first = (
            arrays[name].read(start, stop)[usable, :k] for name in ("distances", "ranks", "is_first")
        )
        shares = voting.vote(distances, ranks.astype(np.int64)).shares
        assert shares is not None
        truth, offset = truth[usable], part[usable] % parts * classes
        is_own = ranks == truth[:, None]
        is_other = is_first & ~is_own
        return _Shares(
            offset + truth + 1j * np.where(is_own, shares, 0).max(axis=1),
            (offset[:, None] + ranks)[is_other] + 1j * shares[is_other],
        )

    return _areas(arrays["part"], classes, parts, read)


def result_area(arrays: Mapping[str, Rows], truth: Truth, first_row: int) -> float:
    """The area of the `proba` of a result's scored rows, of which the first is at `first_row` among the
    queries. A class that training lacks has no share."""

    def read(start: int, stop: int) -> _Shares:
        scored = np.flatnonzero(arrays["correct"].read(start, stop) >= 0)
        true = truth.shared_rank[truth.outcomes.at(first_row + start + scored)]
        proba = arrays["proba"].read(start, stop)[scored]
        rows, ranks = np.nonzero(proba)
        shares, is_own, own = proba[rows, ranks], ranks == true[rows], np.zeros(len(scored))
        own[rows[is_own]] = shares[is_own]
        return _Shares(true + 1j * own, ranks[~is_own] + 1j * shares[~is_own])

    return _areas(arrays["proba"], len(truth.names), 1, read)[0]


def _curve(shares: Array) -> Array:
    return shares.real.astype(np.int64)


def _mean_share(won: Array, pairs: Array) -> float:
    areas = (won[pairs > 0] / pairs[pairs > 0]).tolist()
    return math.fsum(areas) / len(areas) if areas else math.nan
