"""Conformal intervals and sets of classes, which hold the truth for a given share of the rows.

A score says how badly an outcome fits a row's neighbors. Of n training rows, each scored from the others,
take the score of rank ⌈(n + 1) × share⌉ as the limit. A new row like them is as likely to take any rank among
them, so its truth is within the limit that often. Its answer is every outcome that is.

Rows that have a copy among the training rows have a limit of their own. A copy may be another case with the
same features or the same case again, and only the queries show which: in the latter they have none.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.ordered_math import ordered_sum
from tileknn.storage.rows import Array
from tileknn.storage.store.labels import label_text

# Of more classes, a set lists only those that some neighbor has.
MOST_LISTED_CLASSES = 32
_LARGEST = float(np.finfo(np.float64).max)
_ROUNDING = 1 + 2.0**-48  # Widens an interval so that rounding loses no target that is just at the limit.


def spreads(targets: Array, shares: Array, prediction: Array) -> Array:
    """How much each row's neighbors disagree: their mean distance from the prediction, as they vote."""
    with np.errstate(over="ignore"):
        return ordered_sum(shares * np.abs(targets - prediction[:, None]).clip(max=_LARGEST))


class ClassMisfits(NamedTuple):
    """How badly each class fits each row: first by its share of the vote, and then by a distance, since few
    neighbors give few different shares. The two are a complex number, which NumPy orders in that way."""

    ranks: Array  # Of the neighbors' classes,
    voted: Array  # and a score for each. A class has the lowest of its neighbors' scores.
    others: Array  # The score of any class without a vote. The farther the neighbors, the likelier it is.

    @staticmethod
    def of(ranks: Array, shares: Array, distances: Array, mean_distance: Array) -> "ClassMisfits":
        others = -1j * mean_distance
        voted = 1j * np.nan_to_num(distances, nan=_LARGEST) - shares
        return ClassMisfits(ranks, np.where(shares > 0, voted, others[:, None]), others)

    def at(self, classes: Array) -> Array:
        """Each row's score for one class."""
        return np.asarray(
            np.where(self.ranks == classes[:, None], self.voted, self.others[:, None]).min(axis=1)
        )


@dataclass(frozen=True)
class Calibration:
    """The scores of training rows, ascending. They serve any coverage."""

    scores: Array  # Of distinct rows, without their copies. For a target: error / (spread + `floor`).
    copied: Array  # Of the rows that have copies, with those.
    rows: int  # How many were sampled and had neighbors.
    floor: float = 0.0

    @staticmethod
    def of(alone: Array, copied: Array, rows: int, *, by_class: bool) -> "Calibration":
        """The calibration from the two kinds' misfits, which have two parts for each row."""
        if by_class:
            pairs = [np.sort(kind[:, 0] + 1j * kind[:, 1]) for kind in (alone, copied)]
            return Calibration(pairs[0], pairs[1], rows)
        # A few neighbors often agree by chance, which must not leave an interval without width.
        halves = (math.fsum((kind[:, 1] / (2 * max(1, len(kind)))).tolist()) for kind in (alone, copied))
        floor = max(halves) or 1.0
        with np.errstate(over="ignore", invalid="ignore"):
            first, second = (np.sort(kind[:, 0] / (kind[:, 1] + floor)) for kind in (alone, copied))
        if not (np.isfinite(first).all() and np.isfinite(second).all()):
            raise InputError("The targets are so large that their errors overflow. Rescale them.")
        return Calibration(first, second, rows, floor)

    def arrays(self) -> dict[str, Array]:
        scores = np.concatenate([self.scores, self.copied])
        arrays = {"calibration_score": scores.real}
        if len(self.copied):
            arrays["calibration_counts"] = np.array([len(self.scores), self.rows])
        if np.iscomplexobj(scores):
            return arrays | {"calibration_tie": scores.imag}
        return arrays | {"calibration_floor": np.array([self.floor])}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Calibration":
        scores = arrays["calibration_score"]
        scores = scores + 1j * arrays["calibration_tie"] if "calibration_tie" in arrays else scores
        alone, rows = map(int, arrays.get("calibration_counts", [len(scores)] * 2))
        return Calibration(
            scores[:alone], scores[alone:], rows, float(arrays.get("calibration_floor", [0])[0])
        )

    def coverage(self, share: float, classes: int, calibrated_on: str) -> "Coverage":
        """The limits for this share. `calibrated_on` tells which rows could be scored, if too few were."""
        exact, kinds = Fraction(str(share)), (self.scores, self.copied)
        if self.rows < (least := math.ceil(exact / (1 - exact))):
            raise InputError(
                f"`--coverage {share}` needs at least {least} {calibrated_on}, and "
                f"there are {self.rows}. Give more rows{', or ask for less' * bool(self.rows)}."
            )
        # A kind with too few rows for a limit of its own takes its highest score, or the other's wider limit.
        own = [kind[: math.ceil((len(kind) + 1) * exact)][-1:] for kind in kinds]
        limits = np.array(
            [
                one[0] if len(kind) >= least else np.concatenate(own).max()
                for kind, one in zip(kinds, own, strict=True)
            ]
        )
        most = min(1000 * int((kind.real < 0).sum()) // (len(kind) + 1) for kind in kinds if len(kind)) / 1000
        if classes > MOST_LISTED_CLASSES and limits.min().real == 0:
            raise _too_many_classes(share, classes, most)
        return Coverage(share, (limits[0], limits[1]), self.floor, self.rows, most)


def _too_many_classes(share: float, classes: int, most: float) -> InputError:
    return InputError(
        f"For `--coverage {share}`, some sets would have to list all {classes:,} classes, since too often no "
        f"neighbor has the true one. Use a larger `-k`{f', or a coverage of at most {most}' * (most > 0)}."
    )


@dataclass(frozen=True)
class Coverage:
    """The limits of the scores for one share of the rows. A plan knows only the share."""

    share: float
    limits: tuple[complex, complex] = math.nan, math.nan  # For a query without a copy, and for one with.
    floor: float = 0.0
    calibration_rows: int = 0
    most_voted: float = 0.0  # Up to this share, sets need only classes that have a vote.

    def limits_at(self, nearest: Array) -> Array:
        """Each query's limit, given the distance to its nearest neighbor."""
        return np.where(nearest == 0, self.limits[1], self.limits[0])

    def interval(self, prediction: Array, spreads: Array, limits: Array) -> tuple[Array, Array]:
        with np.errstate(over="ignore"):
            reach = limits * (spreads + self.floor).clip(max=_LARGEST) * _ROUNDING
            return (prediction - reach).clip(min=-_LARGEST), (prediction + reach).clip(max=_LARGEST)

    def sets(self, scores: ClassMisfits, classes: Array, limits: Array) -> tuple[Array, Array]:
        """Each row's set as text, such as `cat|dog`, and its number of classes."""

        @functools.cache
        def spelled(ranks: tuple[int, ...]) -> str:
            names = map(label_text, classes[[rank for rank in ranks if rank >= 0]].tolist())
            return "|".join(name.replace("\\", "\\\\").replace("|", "\\|") for name in names)

        members = np.sort(np.where(scores.voted <= limits[:, None], scores.ranks, -1), axis=1)
        members[:, 1:][members[:, 1:] == members[:, :-1]] = -1
        members.sort(axis=1)
        texts = np.array([spelled(tuple(row)) for row in members.tolist()], object)
        sizes = (members >= 0).sum(axis=1)
        if (is_all := scores.others <= limits).any():
            if len(classes) > MOST_LISTED_CLASSES:  # Only now is it known that a query needs this limit.
                raise _too_many_classes(self.share, len(classes), self.most_voted)
            texts[is_all], sizes[is_all] = spelled(tuple(range(len(classes)))), len(classes)
        return texts, sizes
