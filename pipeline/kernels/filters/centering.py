"""Moves rows of any offset and magnitude into float32 near the origin, where the filters work.

A row x, times its scale, stands for z = M clip(gain (x - center)), in exact arithmetic. The center cancels
in a difference, and neither the clipping nor the optional basis M lengthens one, so

    |z_q - z_x| <= gain |q - x|        in the metric's norm.

The float32 vector that is computed for z misses it by at most the row's `error`.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.scalars import add_in_any_order, clamp
from tileknn.pipeline.kernels.costs import BATCH_VALUES
from tileknn.pipeline.kernels.metric import FilterBound, Metric
from tileknn.pipeline.kernels.rows import Floats, KernelRows, spaced
from tileknn.pipeline.kernels.scratch import Scratch

Vectors = NDArray[np.float32]
Batch = tuple[slice, NDArray[Any]]  # Which rows it holds, and their values or vectors.

FLOAT32_ROUNDING = 2.0**-24
# A float32 sum of up to 2^17 terms of one sign, in any order, is off by less than this factor.
SUM_SLACK = 1.01
# Sums of squares of clipped values stay far below float32's largest.
CLIP = 2.0**40
# More than all that underflow can take from a norm, even where subnormals are flushed to zero.
UNDERFLOW = 2.0**-50
# Farther than any two clipped rows are apart, and its square is still a float32.
_EVERYWHERE = 2.0**60


@dataclass(frozen=True)
class Centering:
    """The center, gain and optional basis that take rows to the vectors on which float filters work."""

    metric: Metric
    center: Floats
    gain: float
    basis: Vectors | None = None  # Features × width.

    @classmethod
    @np.errstate(under="ignore")
    def around(cls, rows: KernelRows, metric: Metric, most: int = 64) -> "Centering":
        """Fit a centering to up to `most` of the rows. Its center is the mean of those near their median, so
        that outliers cost no precision."""
        which = spaced(len(rows.values), most)
        sample = rows.values[which] * rows.scales[which, None]
        median = np.sort(sample, axis=0)[len(sample) // 2]
        offsets = sample - median
        spreads = np.abs(offsets).max(axis=1)
        typical = float(np.sort(spreads)[len(spreads) // 2] or spreads.max() or 1.0)
        near = offsets[spreads / 4 <= typical]
        center = median + (near / len(near)).sum(axis=0)
        gain = 2.0 ** min(max(-math.frexp(typical)[1], -1022), 1023)
        return cls(metric, center, gain)

    @property
    def _bound(self) -> FilterBound:
        bound = self.metric.definition.filter_bound
        assert bound is not None, "only a metric with a bound is filtered"
        return bound

    @property
    def order(self) -> float:
        """The order of the norm in which the metric is bounded."""
        return 2.0 if self.metric.definition.negated_product else self._bound.norm.order

    @property
    def width(self) -> int:
        return len(self.center) if self.basis is None else self.basis.shape[1]

    def reach(self, limits: Floats) -> Floats:
        """For each limit, the largest |z_q - z_x| of a pair whose true distance is within it."""
        with np.errstate(over="ignore", under="ignore"):
            lengths: Floats = self._bound.length(limits)
            return np.minimum(lengths * self.gain * (1 + 2.0**-30), _EVERYWHERE)

    def farthest(self, lengths: Floats) -> Floats:
        """For each length, the largest true distance of a pair whose gain |q - x| is within it."""
        assert self._bound.distance is not None
        with np.errstate(over="ignore", under="ignore"):
            limits = self._bound.distance(lengths / self.gain) * (1 + 2.0**-28)
        return np.where(lengths < _EVERYWHERE, limits, np.inf)

    @functools.cached_property
    def _error_per_length(self) -> float:
        """The error as a share of the euclidean length of y, the computed clip(gain (x - center)).

        Each y_f is rounded in float64 and in float32, which is less than 2 roundings of |y_f|. A product with
        a column m of the basis, summed in any order, adds at most 1.01 n roundings of |y| |m|.
        """
        features = len(self.center)
        if self.basis is None:
            return 2 * FLOAT32_ROUNDING * (math.sqrt(features) if self.order == 1 else 1.0)
        columns = np.linalg.norm(self.basis.astype(np.float64), axis=0)
        return (SUM_SLACK * features + 2) * FLOAT32_ROUNDING * float(np.linalg.norm(columns, self.order))

    def batches(
        self,
        rows: KernelRows,
        errors: Floats,
        scratch: Scratch,
        unprojected: Callable[[slice, Vectors], None] | None = None,
    ) -> Iterator[Batch]:
        """Yield the vectors of `rows`, a few whole panels at a time, and fill `errors` by the end.

        `unprojected` is shown each batch as it is without the basis.
        """
        for which, values in batches_of(rows.values):
            vectors = scratch.array("centered", values.shape, np.float32)
            move = _mover(self.metric.definition.unit_rows)
            move(values, rows.scales[which], self.center, self.gain, vectors, errors[which])
            if unprojected is not None:
                unprojected(which, vectors)
            if self.basis is not None:
                projected = scratch.array("projected", (len(vectors), self.width), np.float32)
                with np.errstate(all="ignore"):
                    vectors = np.matmul(vectors, self.basis, out=projected)
            yield which, vectors
        errors[:] = (SUM_SLACK * np.sqrt(errors) + UNDERFLOW) * self._error_per_length + UNDERFLOW

    def vectors(self, rows: KernelRows, scratch: Scratch) -> tuple[Vectors, Floats]:
        """The vectors of all these rows at once, and their errors."""
        vectors, errors = np.empty((len(rows.values), self.width), np.float32), np.empty(len(rows.values))
        for which, batch in self.batches(rows, errors, scratch):
            vectors[which] = batch
        return vectors, errors


def batches_of(values: NDArray[Any]) -> Iterator[Batch]:
    """Cut rows into runs that stay in cache from pass to pass. Each starts a panel of any tile."""
    step = max(1, BATCH_VALUES // (64 * values.shape[1])) * 64
    for start in range(0, len(values), step):
        yield slice(start, min(start + step, len(values))), values[start : start + step]


@functools.cache
def _mover(unit: bool) -> Callable[..., None]:
    @bare_kernel
    def move(
        values: NDArray[Any], scales: Floats, center: Floats, gain: float, out: Vectors, squares: Floats
    ) -> None:
        for row in range(len(values)):
            total, scale = np.float32(0), scales[row] if unit else 1.0
            for feature in range(values.shape[1]):
                moved = clamp((values[row, feature] * scale - center[feature]) * gain, -CLIP, CLIP)
                out[row, feature] = moved
                total = add_in_any_order(total, moved * moved)
            squares[row] = total

    return move
