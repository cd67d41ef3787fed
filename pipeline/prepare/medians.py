"""Each column's exact median, in a few passes and in memory that does not grow with the rows.

Floats are ordered as 64-bit keys. A pass counts the keys of a bracket in bins, and the bin that holds the
wanted rank becomes the next bracket, from its least key to its greatest, until those are the same.
"""

from functools import partial as bind
from itertools import count

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import kernel
from tileknn.pipeline.prepare.reduce import Passes, Sums, pass_bytes
from tileknn.pipeline.slab import Slab
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, power_of_two_below

_BINS_IN_ALL = 2**16
_SIGN, _LAST_KEY = np.uint64(2**63), np.uint64(2**64 - 1)


def _bins(columns: int) -> int:
    return power_of_two_below(min(max(_BINS_IN_ALL // max(1, columns), 4), 2**11))


def _sums_bytes(columns: int) -> int:
    return 2 * 3 * 8 * columns * _bins(columns)


def medians_bytes(view: View) -> int:
    return pass_bytes(view, _sums_bytes(view.width))


def stored_medians_bytes(view: View) -> int:
    """Estimate the disk space of the checkpoints. Later passes have fewer columns left."""
    return 3 * _sums_bytes(view.width)


def medians(passes: Passes, view: View, columns: Array) -> Array:
    """Find these columns' medians over the usable rows, ignoring NaN. A column of only NaN gets NaN."""
    # One search for the lower and one for the upper of the two middle values.
    searched, bins = np.repeat(columns, 2), _bins(len(columns))
    low, high = np.zeros(len(searched), np.uint64), np.full(len(searched), _LAST_KEY)
    ranks, filled = np.zeros(len(searched), np.int64), np.zeros(len(searched), np.int64)
    for number in count():
        if not len(unsettled := np.flatnonzero(low < high)):
            break
        measure = bind(_measure, searched[unsettled], low[unsettled], high[unsettled], bins)
        sums = passes.reduce(f"medians-{number}", view, measure, _combine, _sums_bytes(len(columns)))
        through = sums["counts"].cumsum(axis=1)
        if not number:
            filled = through[:, -1]
            ranks = (filled - np.tile([1, 0], len(columns))) // 2
        chosen = np.arange(len(unsettled)), (through > ranks[unsettled, None]).argmax(axis=1)
        ranks[unsettled] -= through[chosen] - sums["counts"][chosen]
        low[unsettled], high[unsettled] = sums["least"][chosen], sums["greatest"][chosen]
    lower, upper = np.where(filled > 0, _floats(low), np.nan).reshape(-1, 2).T
    with np.errstate(over="ignore", under="ignore"):
        return np.where(np.isinf(lower + upper), lower / 2 + upper / 2, (lower + upper) / 2)


def _floats(keys: Array) -> Array:
    return np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(np.float64)


def _measure(columns: Array, low: Array, high: Array, bins: int, slab: Slab) -> Sums:
    shape = len(columns), bins
    # A bin is a power of two wide: the least with which they span the bracket.
    shifts = np.maximum(0, np.frexp((high - low).astype(np.float64))[1] - bins.bit_length() + 1)
    sums = np.zeros(shape, np.int64), np.full(shape, _LAST_KEY), np.zeros(shape, np.uint64)
    # Always a copy, so that one compiled kernel serves every dtype and read-only rows too.
    _count(np.array(slab.array, np.float64, order="C"), columns, low, high, shifts.astype(np.uint64), *sums)
    return dict(zip(("counts", "least", "greatest"), sums, strict=True))


@kernel
def _count(
    values: Array,
    columns: Array,
    low: Array,
    high: Array,
    shifts: Array,
    counts: Array,
    least: Array,
    greatest: Array,
) -> None:
    for search in range(len(columns)):
        first, span, shift = low[search], high[search] - low[search], shifts[search]
        for row in range(len(values)):
            value = values[row, columns[search]]
            bits = np.float64(value).view(np.int64)
            key = np.int64(bits ^ (bits >> 63 & (2**63 - 1))).view(np.uint64) ^ _SIGN
            if key - first <= span and value == value:
                place = (key - first) >> shift
                counts[search, place] += 1
                least[search, place] = min(least[search, place], key)
                greatest[search, place] = max(greatest[search, place], key)


def _combine(first: Sums, second: Sums) -> Sums:
    return {
        "counts": first["counts"] + second["counts"],
        "least": np.minimum(first["least"], second["least"]),
        "greatest": np.maximum(first["greatest"], second["greatest"]),
    }
