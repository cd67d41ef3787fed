"""How far a batch stands from the training set: column by column, and by neighbor distance.

Three things can happen to a column, and each has its own measure: it moves or spreads (`_move`), changes its
unit (`_rescaling`), or collapses to one value (`_collapse`). Its shift is the largest of them.
docs/reference/gates.md gives their scales, and benchmarks/drift.py their rates of error.

A category has one measure, `category_shift`, over the shares of its values. `gap_shifts` applies it to
whether an imputed number is missing, which the medians would hide.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tileknn.pipeline.census import Census
from tileknn.pipeline.ordered_math import exp_negative, log
from tileknn.pipeline.statistics import Statistics, fits
from tileknn.storage.rows import Array, ranges

# A column has moved when its shift passes this.
NOTABLE_SHIFT = 0.5
UNUSUAL_QUANTILE = 0.99

_FALSE_ALARMS = 0.002  # For each measure and batch. The columns share it.
_WILD_VALUES = 6  # So many values, however far out, are a heavy tail and no change of spread.
_FLAG_VALUES = 4  # So many equal values, and no others but zeros, make a flag.
_DEAD = 2.0**-20  # A dimension is dead below this share of the median deviation.
_EMBEDDING_WIDTH = 32  # Fewer columns are more likely a table's.
_COLUMNS_AT_ONCE = 2**16

_Sums = TypeVar("_Sums", Statistics, Census)


@dataclass(frozen=True)
class Columns:
    """The statistics and the census of the columns of a training set or of a batch."""

    statistics: Statistics
    census: Census
    dtype: np.dtype[Any]

    def between(self, start: int, stop: int) -> "Columns":
        def cut(sums: _Sums) -> _Sums:
            return replace(sums, **{name: one[start:stop] for name, one in vars(sums).items() if one.ndim})

        return Columns(cut(self.statistics), cut(self.census), self.dtype)

    @property
    def rows(self) -> float:
        return float(self.statistics.rows)

    @cached_property
    def size(self) -> Array:
        """The root mean square of each column."""
        return np.asarray(np.hypot(self.statistics.mean, self.statistics.std))

    @cached_property
    def log_mean(self) -> Array:
        return np.asarray(self.census.log_sum / np.maximum(self.census.nonzero, 1))

    @cached_property
    def log_scatter(self) -> Array:
        return np.asarray(np.maximum(0, self.census.log_squares - self.census.log_sum * self.log_mean))


class Change(IntEnum):
    """What has happened to a column."""

    MEAN = 0
    SPREAD = 1
    UNIT = 2
    COLLAPSE = 3


class Shifts(NamedTuple):
    """How far each column has drifted, and in which way."""

    shift: Array
    change: Array
    direction: Array  # Positive for up. For a change of unit, log2 of the factor.
    value: Array  # For a collapse: to what.


def column_shifts(training: Columns, batch: Columns, *, one_unit: bool) -> Shifts:
    """Measure each column's drift. `one_unit`: they are unnamed and unscaled, as an embedding's are."""
    width = len(training.statistics.mean)
    if not batch.rows or not width:
        return Shifts(*np.zeros((4, width)))
    # Chance explains whatever is likelier than exp(-surprise).
    surprise = float(log(np.array(width / _FALSE_ALARMS)))
    with np.errstate(all="ignore"):
        noise = _rounding(training, batch)
        if one_unit and width >= _EMBEDDING_WIDTH:
            noise = np.maximum(noise, _DEAD * quantile(np.sort(training.statistics.std), 0.5))
        shifts = [
            _shifts(training.between(*edges), batch.between(*edges), noise[slice(*edges)], surprise)
            for edges in ranges(0, width, _COLUMNS_AT_ONCE)
        ]
    return Shifts(*map(np.concatenate, zip(*shifts, strict=True)))


def category_shift(training: Array, batch: Array, categories: int) -> float:
    """Twice the share of the batch that would have to change its value to match the training rows, less what
    chance explains: from 0 to 2. The arrays count the rows with each value."""
    if not batch.sum():
        return 0.0
    before, now = training / training.sum(), batch / batch.sum()
    rows, pooled = 1 / (1 / training.sum() + 1 / batch.sum()), (training + batch) / (training + batch).sum()
    # The distance that chance gives on average, and McDiarmid's bound on how far it strays from that.
    surprise = float(log(np.array(categories / _FALSE_ALARMS)))
    chance = np.sqrt(pooled * (1 - pooled) / rows).sum() + np.sqrt(2 * surprise / rows)
    # A value that none of many training rows had is no chance, even in a few rows.
    novel = now[-1] - np.count_nonzero(training == 1) / training.sum() - 1 / batch.sum()
    return float(
        max(0, np.abs(now - before).sum() - chance, 2 * novel - np.sqrt(2 * surprise / training.sum()))
    )


def gap_shifts(training: Array, training_rows: float, batch: Array, batch_rows: float) -> Array:
    """How far each number's share of missing values has changed. The arrays count the rows that lack it."""
    shifts = np.zeros(len(training))
    for at in np.flatnonzero(training + batch).tolist():
        before = np.array([training[at], training_rows - training[at], 0])
        shifts[at] = category_shift(before, np.array([batch[at], batch_rows - batch[at], 0]), len(shifts))
    return shifts


def _shifts(training: Columns, batch: Columns, noise: Array, surprise: float) -> Shifts:
    before, now = training.statistics, batch.statistics
    constant = before.high - before.low <= noise
    mean, spread = _move(before, now, constant)
    rescaling = _rescaling(training, batch, surprise)
    value = np.where(2 * batch.census.nonzero < batch.rows, 0.0, batch.census.leader)
    collapse = np.where(constant & (value != 0), 0, _collapse(training, batch, value, surprise))
    shift = np.maximum.reduce([np.hypot(mean, spread), rescaling, collapse])
    shift[np.hypot(now.mean - before.mean, now.std - before.std) <= noise] = 0
    # The most telling account goes first: a new unit or a collapse moves the mean too.
    doublings = batch.log_mean - training.log_mean
    scaled_alike = np.abs(_log2_ratio(now.std, before.std) - doublings) < np.abs(doublings) / 2
    is_unit = (rescaling > NOTABLE_SHIFT) & (scaled_alike | constant | (rescaling == shift))
    cases = [collapse > NOTABLE_SHIFT, is_unit, spread > mean]
    change = np.select(cases, [Change.COLLAPSE, Change.UNIT, Change.SPREAD], Change.MEAN)
    direction = np.select(cases, [0, doublings, now.std - before.std], now.mean - before.mean)
    return Shifts(np.nan_to_num(shift), change, direction, value)


def _rounding(training: Columns, batch: Columns) -> Array:
    """How far the coarser of the two precisions alone could move each column's mean and deviation."""
    noise: Array = 16 * np.spacing(training.size)
    for dtype in (np.float32, np.float16):
        if _rounded_to(dtype, training, batch) or _rounded_to(dtype, batch, training):
            limits = np.finfo(dtype)
            noise = 2 * np.maximum(training.size * float(limits.eps), float(limits.smallest_subnormal))
    return noise


def _rounded_to(dtype: type[np.floating[Any]], these: Columns, others: Columns) -> bool:
    """Whether these rows have that precision, though they may have been widened again since."""
    ours, theirs = (
        fits(one.statistics.low, dtype) & fits(one.statistics.high, dtype) for one in (these, others)
    )
    # Whole numbers and constants fit by nature, and a column or two by chance.
    rounded = ~theirs & (these.statistics.high > these.statistics.low)
    return bool(these.dtype == dtype or (ours.all() and rounded.sum() >= 4))


def _move(training: Statistics, batch: Statistics, constant: Array) -> tuple[Array, Array]:
    """The changes of the mean and of the deviation, less what chance explains, in training deviations."""
    rows, extent = 1 / (1 / batch.rows + 1 / training.rows), training.high - training.low
    moved = np.abs(batch.mean - training.mean)
    wider, narrower = np.maximum(training.std, batch.std), np.minimum(training.std, batch.std)
    # One rare value moves a mean by up to extent / rows, and a variance by up to reach² / rows.
    mean = np.maximum(0, moved - 4 * wider / np.sqrt(rows) - extent / rows)
    reach = np.maximum(*(np.maximum(one.high - one.mean, one.mean - one.low) for one in (training, batch)))
    tame = wider * np.sqrt(np.fmax(0, 1 - _WILD_VALUES * (reach / wider) ** 2 / rows))
    spread = np.maximum(0, tame - narrower)
    # A column that is nearly always one value has a tiny deviation, and its rare others are no drift.
    unit = np.maximum(training.std, extent / 20)
    # A constant column has no unit: its measure is the root of the share of rows that differ.
    differing = np.fmax(0, moved / np.hypot(moved, batch.std) - 1 / np.sqrt(rows))
    return np.where(constant, differing, mean / unit), np.where(constant, 0, spread / unit)


def _rescaling(training: Columns, batch: Columns, surprise: float) -> Array:
    """How many times the values that are not zero have doubled or halved, less what chance explains.

    A new unit adds the same to every logarithm, and logarithms have light tails however skewed the values
    are. So this is Student's test of their means, with Bernstein's term for samples of a few values.
    """
    before, now = training.census.nonzero, batch.census.nonzero
    values, freedom = 1 / (1 / before + 1 / now), before + now - 2
    # The half stands for the other values that a few equal ones, such as counts of 1, may not yet have shown.
    deviation = np.sqrt((training.log_scatter + batch.log_scatter + 0.5) / freedom)
    student = freedom * (1 / exp_negative(2 * surprise / np.maximum(freedom, 1)) - 1)
    chance = deviation * (np.sqrt(student / values) + surprise / 2 / values)
    # A flag has one value besides zero. However rare it is, a value eight times that is no chance.
    is_flag = (before >= _FLAG_VALUES) & (training.log_scatter + batch.log_scatter < 1e-6 * freedom)
    chance = np.where(is_flag, np.minimum(chance, 3), chance)
    doublings = batch.log_mean - training.log_mean
    beyond_chance = np.sqrt(np.fmax(0, doublings**2 - chance**2))
    # An offset, or tiny values rounded to zero, move the logarithms too. Unlike a unit, they change the
    # logarithms' spread or the share of zeros, and then only what the column's size bears out counts.
    spreads = (np.sqrt(one.log_scatter / one.census.nonzero) + 0.1 for one in (training, batch))
    reshaped = np.abs(_log2_ratio(*spreads)) > 0.25 + 4 / np.sqrt(values)
    reshaped |= _surprise(before, training.rows, now, batch.rows) > surprise
    borne_out = np.fmax(0, np.sign(doublings) * _log2_ratio(batch.size, training.size))
    return np.asarray(np.where(reshaped, np.minimum(beyond_chance, borne_out), beyond_chance))


def _collapse(training: Columns, batch: Columns, value: Array, surprise: float) -> Array:
    """By how many powers of ten the rows that differ from `value` have become rarer, up to 2, unless chance
    explains it. Training has at least `before` such rows, and the batch at most `now`."""
    census, statistics = training.census, training.statistics
    by_vote = (training.rows + np.where(census.leader == value, -census.lead, census.lead)) / 2
    by_cantelli = training.rows / (1 + (statistics.std / (value - statistics.mean)) ** 2)
    before = np.fmax(np.maximum(by_vote, training.rows - census.nonzero), by_cantelli)
    before = np.where(value == 0, census.nonzero, before)
    now = np.where(value == 0, batch.census.nonzero, batch.rows - batch.census.lead)
    # Rounding tiny values to zero makes the others rarer too, but takes nothing from their squares.
    was, remains = (np.hypot(one.mean - value, one.std) for one in (statistics, batch.statistics))
    rarer = np.minimum(before / training.rows / (now / batch.rows), (was / remains) ** 2)
    rarer = np.clip(np.nan_to_num(rarer), 1, 100)
    beyond_chance = _surprise(before, training.rows, now, batch.rows) > surprise
    return np.where(beyond_chance, log(rarer) / log(np.array(10.0)), 0)


def _surprise(first: Array, first_rows: float, second: Array, second_rows: float) -> Array:
    """The log of the likelihood ratio against two counts of rows having the same share."""
    share = (first + second) / (first_rows + second_rows)
    total: Array = np.zeros(len(share))
    for count, rows in ((first, first_rows), (second, second_rows)):
        for seen, expected in ((count, rows * share), (rows - count, rows * (1 - share))):
            total += np.where((seen > 0) & (expected > 0), seen * log(seen / expected), 0)
    return total


def _log2_ratio(first: Array, second: Array) -> Array:
    return np.asarray(log(first / second) / log(np.array(2.0)))


def quantile(ascending: Array, share: float) -> float:
    return float(ascending[min(len(ascending) - 1, int(share * len(ascending)))])
