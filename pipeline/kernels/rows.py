"""Rows in the form that the kernels take: one of three dtypes, read-only, with a scale a row."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.scalars import from_half
from tileknn.pipeline.kernels.codegen.sums import negatives, squares, summation
from tileknn.pipeline.kernels.costs import working_dtype
from tileknn.pipeline.kernels.metric import Metric

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Positions = NDArray[np.uint64]

# A sum between these lost nothing that matters to underflow, and did not overflow.
SMALLEST_SAFE = 2.0**-900
LARGEST_SAFE = 2.0**900
# Exact as a factor, and brings any sum of squares from outside the safe range into float64's.
RESCUE = 2.0**600


class KernelRows(NamedTuple):
    """Rows of uint8, float32 or float64, each with a scale.

    Under a metric of unit rows, a row times its scale is its unit vector. Otherwise the scales are 1.
    """

    values: NDArray[Any]
    scales: NDArray[np.float64]

    def between(self, start: int, stop: int) -> "KernelRows":
        return KernelRows(self.values[start:stop], self.scales[start:stop])

    def take(self, which: NDArray[np.intp]) -> "KernelRows":
        return KernelRows(frozen(self.values.take(which, axis=0)), self.scales[which])


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only view. Numba would compile once for writable arrays and again for the others."""
    view = array.view()
    view.flags.writeable = False
    return view


def contiguous(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The array as read-only, aligned and in C order. It is copied only if need be."""
    if array.dtype == np.float16 and dtype in (np.float32, np.float64) and _is_plain(array):
        values = np.empty(array.shape, dtype)
        _widen_halves(frozen(array).reshape(-1).view(np.uint16), values.reshape(-1))
        return frozen(values)
    values = np.ascontiguousarray(array, dtype)
    return frozen(values if values.flags.aligned else values.copy())


def _is_plain(array: NDArray[Any]) -> bool:
    return array.flags.c_contiguous and array.flags.aligned


@bare_kernel
def _widen_halves(halves: NDArray[np.uint16], out: NDArray[Any]) -> None:
    """NumPy converts float16 one value at a time, which takes longer than a search for a few queries."""
    for place in range(len(halves)):
        out[place] = from_half(halves[place])


def spaced(count: int, most: int) -> NDArray[np.intp]:
    """Up to `most` evenly spaced positions below `count`."""
    taken = min(count, most)
    return np.arange(taken) * count // taken


def kernel_rows(array: NDArray[Any], dtype: np.dtype[Any], metric: Metric) -> KernelRows:
    """Convert rows to the form that the kernels take. `dtype` must hold every value exactly."""
    if (conversion := metric.definition.conversion) is not None:
        array, dtype = conversion.convert(array), np.dtype(conversion.dtype)
    values = contiguous(array, dtype)
    if not metric.definition.unit_rows:
        return KernelRows(values, np.ones(len(values)))
    sums = squared_norms(values)
    if dtype == np.float64 and (factors := rescue_factors(sums)) is not None:
        with np.errstate(under="ignore"):
            values = frozen(values * factors[:, None])
        sums = squared_norms(values)
    return KernelRows(values, 1 / np.sqrt(sums))


def rescue_factors(sums: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """The factors that bring rows with these sums of squares into the safe range, if any is outside."""
    if not ((sums < SMALLEST_SAFE) | (sums > LARGEST_SAFE)).any():
        return None
    return np.where(sums < SMALLEST_SAFE, RESCUE, np.where(sums > LARGEST_SAFE, 1 / RESCUE, 1.0))


def as_bytes(rows: NDArray[Any]) -> NDArray[Any]:
    """Convert whole numbers from -128 to 255 to the bytes that hold them."""
    return (
        rows.view(np.uint8)
        if rows.dtype.kind in "iu" and rows.itemsize == 1
        else rows.astype(np.int16).astype(np.uint8)
    )


def nonzero_bits(rows: NDArray[Any]) -> NDArray[np.uint8]:
    """Pack a bit for each feature, set where it is not 0, eight to a byte."""
    return np.packbits(rows if rows.dtype == np.bool_ else rows != 0, axis=1)


def centered(rows: NDArray[Any]) -> Floats:
    """Take each row's mean away, and multiply it by the number of features.

    The first value comes off first, so an offset costs no precision. Nothing is divided, so small whole
    numbers stay exact, and only a constant row becomes zeros.
    """
    values, out = contiguous(rows, working_dtype(rows.dtype, np.float32)), np.empty(rows.shape)
    _center(values, np.zeros((1, rows.shape[1])), np.ones(1), out)
    return out


_negated_sum = summation(negatives)


@bare_kernel
def _center(values: NDArray[Any], origin: Floats, unused: Floats, out: Floats) -> None:
    features = values.shape[1]
    for row in range(len(values)):
        first = np.float64(values[row, 0])
        for feature in range(features):
            out[row, feature] = values[row, feature] - first
        total = _negated_sum(out, unused, row, origin, unused, 0, 2.0, 1.0)[0]
        for feature in range(features):
            out[row, feature] = out[row, feature] * features + total


def squared_norms(values: NDArray[Any]) -> NDArray[np.float64]:
    sums = np.empty(len(values))
    _sum_squares(values, np.zeros((1, values.shape[1]), values.dtype), sums)
    return sums


_squares = summation(squares)


@bare_kernel
def _sum_squares(values: NDArray[Any], origin: NDArray[Any], sums: NDArray[np.float64]) -> None:
    for row in range(len(values)):
        sums[row] = _squares(values, sums, row, origin, sums, 0, 2.0, 1.0)[0]
