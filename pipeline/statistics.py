"""Statistics of columns, which can be taken from some rows at a time and joined."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileknn.pipeline.kernels.rows import contiguous
from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import Matrix, SparseMatrix

_BY_COLUMN = ("mean", "spread", "low", "high")
# Some metrics take any finite value. Statistics stop at this one, so that no difference overflows.
_LARGEST = np.finfo(np.float64).max / 4


def fits(values: Array, dtype: type[np.floating[Any]]) -> Array:
    """Mark the values that a narrower float type holds exactly."""
    with np.errstate(over="ignore", under="ignore"):
        return np.asarray(values.astype(dtype) == values)


def _units(low: Array, high: Array) -> Array:
    """The power of two that brings each column's range into [0, 1], and so rounds nothing."""
    return np.asarray(np.ldexp(1.0, np.clip(np.frexp(high - low)[1], -1000, 1000)))


@dataclass(frozen=True)
class Statistics:
    """The mean, spread and range of each column. `spread` is the root of the summed squared deviations:
    their sum itself would overflow or vanish for values that distances still handle."""

    rows: Array
    mean: Array
    spread: Array
    low: Array
    high: Array

    @property
    def std(self) -> Array:
        return self.spread / np.sqrt(max(1, int(self.rows)))  # type: ignore[no-any-return]

    @property
    def overflows(self) -> Array:
        """Whether each column's values are so large that these are only lower bounds."""
        return np.asarray(np.maximum.reduce([-self.low, self.high, self.spread]) >= _LARGEST)

    @property
    def varies(self) -> Array:
        """Whether each column's values differ by more than rounding noise: a few steps of the last bit.
        The values show their precision, and not their dtype, which must never change an answer."""
        largest = np.maximum(np.abs(self.low), np.abs(self.high))
        narrow = fits(self.low, np.float32) & fits(self.high, np.float32)
        noise = np.where(narrow, 8 * 2.0**29, 16) * np.spacing(largest) * (largest >= 2.0**-1022)
        # Counts and times are whole numbers, or halves and quarters, and exact however large they are.
        exact = (self.low % 0.25 == 0) & (self.high % 0.25 == 0) & (largest < 2.0**63)
        return np.asarray(self.high - self.low > np.where(exact, 0, noise))

    @staticmethod
    def of(values: Matrix) -> "Statistics":
        if not len(values):
            nothing = np.zeros(values.shape[1])
            return Statistics(np.array(0), nothing, nothing, nothing + np.inf, nothing - np.inf)
        if isinstance(values, SparseMatrix):
            return Statistics._of_sparse(values)
        if values.dtype == np.float16:  # NumPy would convert each value anew in each pass.
            values = contiguous(values, np.dtype(np.float32))
        low, high = values.min(axis=0).astype(np.float64), values.max(axis=0).astype(np.float64)
        if max(-low.min(initial=0), high.max(initial=0)) > _LARGEST:
            return Statistics.of(values.clip(-_LARGEST, _LARGEST))
        with np.errstate(under="ignore", over="ignore"):
            unit = _units(low, high)
            shifted = np.subtract(values, low, dtype=np.float64, order="C")
            shifted *= 1 / unit
            center = shifted.sum(axis=0) / len(values)
            shifted -= center
            shifted *= shifted
            spread = np.minimum(np.sqrt(shifted.sum(axis=0)) * unit, _LARGEST)
            return Statistics(np.array(len(values)), low + center * unit, spread, low, high)

    @staticmethod
    def _of_sparse(rows: SparseMatrix) -> "Statistics":
        columns, count = rows.columns, len(rows)
        values = rows.values.astype(np.float64).clip(-_LARGEST, _LARGEST)
        zeros = count - np.bincount(columns, minlength=rows.width)
        low, high = np.where(zeros, 0, np.inf), np.where(zeros, 0, -np.inf)
        np.minimum.at(low, columns, values)
        np.maximum.at(high, columns, values)
        with np.errstate(under="ignore", over="ignore"):
            unit = _units(low, high)
            shifted, zero = (values - low[columns]) / unit[columns], np.where(zeros, -low, 0) / unit
            center = (np.bincount(columns, shifted, rows.width) + zeros * zero) / count
            squares = np.bincount(columns, (shifted - center[columns]) ** 2, rows.width)
            spread = np.minimum(np.sqrt(squares + zeros * (zero - center) ** 2) * unit, _LARGEST)
            return Statistics(np.array(count), low + center * unit, spread, low, high)

    def with_flags(self, counts: Array) -> "Statistics":
        """Append the statistics of one-hot columns, each of which is 1 in so many rows."""
        shares = counts / self.rows
        flags = shares, np.sqrt(counts * (1 - shares)), np.floor(shares), np.ceil(shares)
        by_column = zip((getattr(self, name) for name in _BY_COLUMN), flags, strict=True)
        return Statistics(self.rows, *map(np.concatenate, by_column))

    def joined(self, other: "Statistics") -> "Statistics":
        if not self.rows or not other.rows:
            return self if self.rows else other
        rows, shift = self.rows + other.rows, other.mean - self.mean
        with np.errstate(under="ignore", over="ignore"):
            between = np.minimum(np.abs(shift) * np.sqrt(self.rows / rows * other.rows), _LARGEST)
            largest = (terms := np.stack([self.spread, other.spread, between])).max(axis=0)
            spread = largest * np.sqrt(((terms / np.where(largest > 0, largest, 1)) ** 2).sum(axis=0))
        spread = np.minimum(spread, _LARGEST)
        mean = self.mean + shift * (other.rows / rows)
        return Statistics(
            np.array(rows), mean, spread, np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        )

    def arrays(self) -> dict[str, Array]:
        """The statistics as the named arrays of a model or a checkpoint."""
        columns = {f"feature_{name}": getattr(self, name) for name in _BY_COLUMN}
        return {"usable_rows": self.rows.reshape(1)} | columns

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Statistics":
        return Statistics(arrays["usable_rows"][0], *(arrays[f"feature_{name}"] for name in _BY_COLUMN))
