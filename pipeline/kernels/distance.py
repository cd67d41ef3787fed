"""The one true distance of each metric: a total from `sums`, and the step that finishes it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen import bit_sums, sums
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.formula import Formula
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import LARGEST_SAFE, RESCUE, SMALLEST_SAFE, KernelRows, kernel_rows

_largest_difference = sums.summation(sums.magnitudes, sums.larger)
_divided_squares = sums.summation(sums.squares, divided=True)
_divided_whole_powers = sums.summation(sums.whole_powers, divided=True)
_divided_fractional_powers = sums.summation(sums.fractional_powers, divided=True)
_of_products = functools.partial(sums.summation, pairing=sums.times)
_mean = functools.partial(sums.summation, mean=True)


@inlined
def _as_it_is(total: float, a: KernelRows, i: int, b: KernelRows, j: int, p: float) -> float:
    return total


@inlined
def _half(total: float, a: KernelRows, i: int, b: KernelRows, j: int, p: float) -> float:
    """The cosine distance. For unit vectors, 1 - cos = |u - v|^2 / 2, and this form does not cancel."""
    return 0.5 * total if total < 4.0 else 2.0


@inlined
def _square_root(total: float, a: KernelRows, i: int, b: KernelRows, j: int, p: float) -> float:
    if total >= SMALLEST_SAFE or a.values.itemsize < 8:  # Narrower differences cannot underflow.
        return math.sqrt(total)
    return (
        math.sqrt(_divided_squares(a.values, a.scales, i, b.values, b.scales, j, p, 1 / RESCUE)[0]) / RESCUE
    )


@inlined
def _whole_power(base: float, exponent: int) -> float:
    bit = 1
    while 2 * bit <= exponent:
        bit *= 2
    power = base
    while bit > 1:
        bit >>= 1
        power *= power
        if exponent & bit:
            power *= base
    return power


@inlined
def _whole_root(total: float, p: float) -> float:
    """The largest float whose power is at most `total`. The C library's pow only says where to look."""
    bits = np.float64(math.pow(total, 1 / p)).view(np.int64)
    while _whole_power(np.int64(bits).view(np.float64), int(p)) <= total:
        bits += 1
    while _whole_power(np.int64(bits).view(np.float64), int(p)) > total:
        bits -= 1
    return np.int64(bits).view(np.float64)


@inlined
def _fractional_root(total: float, p: float) -> float:
    return math.pow(total, 1 / p)


def _rescued_root(root: Callable[[float, float], float], divided_powers: Any) -> Callable[..., float]:
    @inlined
    def finish(total: float, a: KernelRows, i: int, b: KernelRows, j: int, p: float) -> float:
        largest = 1.0
        if not SMALLEST_SAFE <= total <= LARGEST_SAFE:
            # Divided by the largest difference, the terms sum to between 1 and the number of features.
            largest = _largest_difference(a.values, a.scales, i, b.values, b.scales, j, p, 1.0)[0]
            if largest == 0.0:
                return 0.0
            total = divided_powers(a.values, a.scales, i, b.values, b.scales, j, p, largest)[0]
        return largest * root(total, p)

    return finish


@inlined
def _same_ceiling(limit: float, p: float) -> float:
    return limit


@inlined
def _double_ceiling(limit: float, p: float) -> float:
    return 2 * limit * (1 + 2.0**-30) + SMALLEST_SAFE if limit < 2 else math.inf


@inlined
def _square_ceiling(limit: float, p: float) -> float:
    return limit * limit * (1 + 2.0**-30) + SMALLEST_SAFE


@inlined
def _power_ceiling(limit: float, p: float) -> float:
    power = math.pow(limit * (1 + 2.0**-30), p) + SMALLEST_SAFE
    return power if power < LARGEST_SAFE / 2 else math.inf


EUCLIDEAN = Formula(sums.squares, _square_root, _square_ceiling)
SQEUCLIDEAN = Formula(sums.squares, _as_it_is, _same_ceiling)
COSINE = Formula(sums.squares, _half, _double_ceiling)
MANHATTAN = Formula(sums.magnitudes, _as_it_is, _same_ceiling)
CHEBYSHEV = Formula(sums.magnitudes, _as_it_is, _same_ceiling, sums.larger)
NEGATED_PRODUCT = Formula(sums.negatives, _as_it_is, _same_ceiling, summation=_of_products)
HAMMING = Formula(sums.nonzeros, _as_it_is, _same_ceiling, summation=_mean)
HAMMING_OF_BITS = Formula(bit_sums.share_of_all, _as_it_is, _same_ceiling, summation=bit_sums.bit_summation)
JACCARD_OF_BITS = Formula(bit_sums.share_of_union, _as_it_is, _same_ceiling, summation=bit_sums.bit_summation)
_WHOLE = Formula(sums.whole_powers, _rescued_root(_whole_root, _divided_whole_powers), _power_ceiling)
_FRACTIONAL = Formula(
    sums.fractional_powers, _rescued_root(_fractional_root, _divided_fractional_powers), _power_ceiling
)


def minkowski(p: float) -> Formula:
    return _WHOLE if p.is_integer() and p < 2**53 else _FRACTIONAL


def minkowski_bound(p: float) -> Formula:
    """The formula by which trees prune. High powers soon overflow a ceiling, and are near chebyshev."""
    return minkowski(p) if p <= 16 else CHEBYSHEV


@functools.cache
def formula_of(metric: Metric) -> Formula:
    return metric.definition.formula(float(metric.p))._replace(unit=metric.definition.unit_rows)


def pruning_formula(metric: Metric) -> Formula:
    """The formula by whose totals a tree rules out a box."""
    bound = metric.definition.kdtree_bound
    return formula_of(metric) if bound is None else bound(float(metric.p))


@functools.cache
def pair_distance(formula: Formula) -> Callable[[KernelRows, int, KernelRows, int, float], float]:
    """A function for kernels, which gives the distance from row i of `a` to row j of `b`."""
    totals, finish = formula.totals(1), formula.finish

    @inlined
    def distance(a: KernelRows, i: int, b: KernelRows, j: int, p: float) -> float:
        return finish(totals(a.values, a.scales, i, b.values, b.scales, j, p, 1.0)[0], a, i, b, j, p)

    return distance


@functools.cache
def _all_pairs(formula: Formula) -> Callable[[KernelRows, KernelRows, float, NDArray[np.float64]], None]:
    distance = pair_distance(formula)

    @bare_kernel
    def all_pairs(a: KernelRows, b: KernelRows, p: float, out: NDArray[np.float64]) -> None:
        for i in range(out.shape[0]):
            for j in range(out.shape[1]):
                out[i, j] = distance(a, i, b, j, p)

    return all_pairs


def pairwise(a: NDArray[Any], b: NDArray[Any], metric: Metric) -> NDArray[np.float64]:
    """The true distance from every row of `a` to every row of `b`. Meant for small samples."""
    out = np.empty((len(a), len(b)))
    dtype = np.dtype(np.float64)
    _all_pairs(formula_of(metric))(
        kernel_rows(a, dtype, metric), kernel_rows(b, dtype, metric), float(metric.p), out
    )
    return out
