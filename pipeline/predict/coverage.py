"""Conformal intervals and sets of classes, which hold the truth for a given share of the rows.

A score says how badly an outcome fits a row's neighbors. Of n training rows, each scored from the others,
take the score of rank ⌈(n + 1) × share⌉ as the limit. A new row like them is as likely to take any rank among
them, so its truth is within the limit that often. Its answer is every outcome that is.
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

    scores: Array  # For a target: its error, over the neighbors' spread plus `floor`.
    floor: float = 0.0

    @staticmethod
    def of_targets(errors: Array, spreads: Array) -> "Calibration":
        # A few neighbors often agree by chance, which must not leave an interval without width.
        floor = math.fsum((spreads / (2 * max(1, len(spreads)))).tolist()) or 1.0
        with np.errstate(over="ignore", invalid="ignore"):
            scores = errors / (spreads + floor)
        if not np.isfinite(scores).all():
            raise InputError("The targets are so large that their errors overflow. Rescale them.")
        return Calibration(np.sort(scores), floor)

    def arrays(self) -> dict[str, Array]:
        if np.iscomplexobj(self.scores):
            return {"calibration_score": self.scores.real, "calibration_tie": self.scores.imag}
        return {"calibration_score": self.scores, "calibration_floor": np.array([self.floor])}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Calibration":
        if "calibration_tie" in arrays:
            return Calibration(arrays["calibration_score"] + 1j * arrays["calibration_tie"])
        return Calibration(arrays["calibration_score"], float(arrays["calibration_floor"][0]))

    def coverage(self, share: float, classes: int, calibrated_on: str) -> "Coverage":
        """The limit for this share. `calibrated_on` tells which rows could be scored, if they are too few."""
        exact, rows = Fraction(str(share)), len(self.scores)
        if (rank := math.ceil((rows + 1) * exact)) > rows:
            raise InputError(
                f"`--coverage {share}` needs at least {math.ceil(exact / (1 - exact))} {calibrated_on}, and "
                f"there are {rows}. Give more rows{', or ask for less' * bool(rows)}."
            )
        limit = complex(self.scores[rank - 1])
        if classes > MOST_LISTED_CLASSES and limit.real == 0:
            most = 1000 * int((self.scores.real < 0).sum()) // (rows + 1) / 1000
            raise InputError(
                f"For `--coverage {share}`, some sets would have to list all {classes:,} classes, since too "
                f"often no neighbor has the true one. Use a larger `-k`, or a coverage of at most {most}."
            )
        return Coverage(share, limit, self.floor, rows)


@dataclass(frozen=True)
class Coverage:
    """The limit of the scores for one share of the rows. A plan knows only the share."""

    share: float
    limit: complex = math.nan
    floor: float = 0.0
    calibration_rows: int = 0

    def interval(self, prediction: Array, spreads: Array) -> tuple[Array, Array]:
        with np.errstate(over="ignore"):
            reach = self.limit.real * (spreads + self.floor).clip(max=_LARGEST) * _ROUNDING
            return (prediction - reach).clip(min=-_LARGEST), (prediction + reach).clip(max=_LARGEST)

    def sets(self, scores: ClassMisfits, classes: Array) -> tuple[Array, Array]:
        """Each row's set as text, such as `cat|dog`, and its number of classes."""

        @functools.cache
        def spelled(ranks: tuple[int, ...]) -> str:
            names = map(label_text, classes[[rank for rank in ranks if rank >= 0]].tolist())
            return "|".join(name.replace("\\", "\\\\").replace("|", "\\|") for name in names)

        members = np.sort(np.where(scores.voted <= self.limit, scores.ranks, -1), axis=1)
        members[:, 1:][members[:, 1:] == members[:, :-1]] = -1
        members.sort(axis=1)
        texts = np.array([spelled(tuple(row)) for row in members.tolist()], object)
        sizes = (members >= 0).sum(axis=1)
        if (is_all := scores.others <= self.limit).any():
            texts[is_all], sizes[is_all] = spelled(tuple(range(len(classes)))), len(classes)
        return texts, sizes
