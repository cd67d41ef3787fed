"""The 8-bit filter for manhattan and chebyshev: one grid of 256 levels, with an offset for each column.

Measured in steps of the grid, a row's z (see `centering`) is clipped to [0, 255], which lengthens no
difference, and rounded to codes c that miss it by at most r. By the triangle inequality a pair within
reach R has

    |c_q - c_x| - r_x  <=  R + r_q.

The tile gives the norm of the difference exactly; r_x is rounded up, and then the left is a whole number.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.cpus import current_cpu
from tileknn.pipeline.kernels.codegen.scalars import add_in_any_order, clamp, nearest_whole
from tileknn.pipeline.kernels.codegen.tiles import tiles_for
from tileknn.pipeline.kernels.filters.centering import FLOAT32_ROUNDING, SUM_SLACK, Centering, Vectors
from tileknn.pipeline.kernels.filters.refine import Survivors
from tileknn.pipeline.kernels.filters.tile_runner import TileRunner
from tileknn.pipeline.kernels.rows import Floats, KernelRows
from tileknn.pipeline.kernels.scratch import Scratch

# Above any total of the tile, and twice it is still an int32.
_EVERYTHING = 2**29
# A position of at most 255 is rounded twice on its way.
_POSITION_ERROR = 512 * FLOAT32_ROUNDING


class GridFilter:
    """The 8-bit filter for the L1 and L∞ norms."""

    def __init__(
        self, queries: KernelRows, centering: Centering, sample: KernelRows, scratch: Scratch
    ) -> None:
        cpu = current_cpu()
        tile = tiles_for(cpu).differences if centering.order == 1 else tiles_for(cpu).largest
        self.name, self.panel_rows = f"8-bit filter ({cpu.name})", tile.width
        self._centering, self._scratch = centering, scratch
        self._lows, self._steps_per_unit = _fit_grid(centering.vectors(sample, scratch)[0], centering.order)
        count = len(queries.values)
        self._runner = TileRunner(tile, count, centering.width, scratch)
        misses, errors = np.empty(count), np.empty(count)
        for which, vectors in centering.batches(queries, errors, scratch):
            _snap(vectors, self._lows, self._steps_per_unit, self._runner.query_codes[which], misses[which])
        self._query_residuals = self._residuals(misses, errors)

    def _residuals(self, misses: Floats, errors: Floats) -> Floats:
        errors = errors * float(self._steps_per_unit)
        if self._centering.order == 1:
            return SUM_SLACK * misses + self._centering.width * _POSITION_ERROR + errors
        return 0.5 + _POSITION_ERROR + errors

    def load(self, train: KernelRows) -> None:
        count = len(train.values)
        misses, errors = np.empty(count), np.empty(count)
        batches = self._centering.batches(train, errors, self._scratch)
        for which, vectors, codes in self._runner.filling(count, batches):
            _snap(vectors, self._lows, self._steps_per_unit, codes, misses[which])
        residuals = np.minimum(np.ceil(self._residuals(misses, errors)), _EVERYTHING)
        self._runner.put_row_terms(-residuals.astype(np.int32))

    def survivors(
        self, panels: NDArray[np.intp], limits: Floats, ties_lose: NDArray[np.bool_]
    ) -> Iterator[Survivors]:
        with np.errstate(under="ignore"):
            reach = self._centering.reach(limits) * float(self._steps_per_unit)
        self._runner.query_terms[1] = np.minimum(reach + self._query_residuals, _EVERYTHING)
        return self._runner.survivors(panels)


def _fit_grid(sample: Vectors, order: float) -> tuple[Vectors, np.float32]:
    """The grid that loses least on the sample: a wide one rounds coarsely, and a narrow one clips."""
    ordered = np.sort(sample, axis=0)
    lowest, middle, highest = ordered[0], ordered[len(ordered) // 2], ordered[-1]
    # A few wild rows are best clipped away, whatever that costs them.
    spreads = np.sort(np.abs(sample - middle).max(axis=1))
    span = max(min(float((highest - lowest).max()), 4 * float(spreads[len(spreads) * 9 // 10])), 2.0**-40)
    rounding = (sample.shape[1] / 4 if order == 1 else 1.0) / 255

    def lows_for(span: float) -> Vectors:
        lows: Vectors = np.maximum(np.minimum(middle - span / 2, highest - span), lowest)
        return lows

    def loss(span: float) -> float:
        excess = np.maximum(np.abs(sample - (lows_for(span) + span / 2)) - span / 2, 0)
        clipped = np.sort(excess.sum(axis=1) if order == 1 else excess.max(axis=1))
        return span * rounding + float(clipped[: len(clipped) * 9 // 10 + 1].mean())

    with np.errstate(under="ignore"):
        span = min((span / 2**halvings for halvings in range(6)), key=loss)
        return lows_for(span), np.float32(255 / span)


@bare_kernel
def _snap(
    vectors: Vectors, lows: Vectors, steps_per_unit: np.float32, codes: NDArray[np.uint8], misses: Floats
) -> None:
    for row in range(len(vectors)):
        total = np.float32(0)
        for feature in range(vectors.shape[1]):
            position = clamp((vectors[row, feature] - lows[feature]) * steps_per_unit, 0.0, 255.0)
            code = nearest_whole(position)
            codes[row, feature] = code
            total = add_in_any_order(total, abs(position - np.float32(code)))
        misses[row] = total
