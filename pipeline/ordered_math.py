"""Sums in one fixed order. BLAS and libm would tie their last bits to the batch and the CPU."""

import math

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import kernel
from tileknn.pipeline.kernels.codegen.projecting import TILE_AXES, TILE_ROWS, project_tile
from tileknn.storage.rows import Array

_CACHED_ROWS = 8 * TILE_ROWS


def project(values: Array, basis: Array) -> Array:
    """Compute `values @ basis`, with each entry summed in column order."""
    projected = np.empty((len(values), basis.shape[1]))
    flat = np.zeros(basis.size + TILE_AXES)  # The last tile reads beyond the last axis.
    flat[: basis.size].reshape(basis.shape)[:] = basis
    _project(np.ascontiguousarray(values, np.float64), flat, np.empty((TILE_ROWS, TILE_AXES)), projected)
    return projected


@kernel
def _project(values: Array, basis: Array, tile: Array, projected: Array) -> None:
    rows, axes = projected.shape
    for start in range(0, rows, _CACHED_ROWS):
        for axis in range(0, axes, TILE_AXES):
            for row in range(start, min(start + _CACHED_ROWS, rows), TILE_ROWS):
                project_tile(values, row, basis, axes, axis, tile)
                for place in range(min(TILE_ROWS, rows - row)):
                    for lane in range(min(TILE_AXES, axes - axis)):
                        projected[row + place, axis + lane] = tile[place, lane]


_LOG_2_HIGH = 0.693147180369123816490  # Ends in zero bits, so its whole multiples are exact.
_LOG_2_LOW = 1.90821492927058770002e-10


def exp_negative(values: Array) -> Array:
    """Compute exp(−values), for values ≥ 0, from IEEE arithmetic alone."""
    values = np.minimum(values, 800.0)
    halvings = np.rint(values / _LOG_2_HIGH)
    rest = (halvings * _LOG_2_HIGH - values) + halvings * _LOG_2_LOW
    series = np.zeros(values.shape)
    for power in range(13, -1, -1):
        series = series * rest + 1 / math.factorial(power)
    return np.ldexp(series, -halvings.astype(np.int32))


def log(values: Array) -> Array:
    """The natural logarithm of values ≥ 0, from IEEE arithmetic alone."""
    mantissa, exponent = np.frexp(values)
    with np.errstate(invalid="ignore"):
        ratio = (mantissa - math.sqrt(0.5)) / (mantissa + math.sqrt(0.5))
    series = np.zeros(values.shape)
    for power in range(19, 0, -2):
        series = series * ratio * ratio + 2 / power
    finite = (exponent - 0.5) * (_LOG_2_HIGH + _LOG_2_LOW) + ratio * series
    return np.select([values == 0, values == 1, values == np.inf], [-np.inf, 0, np.inf], finite)


def ordered_sum(values: Array) -> Array:
    """The sum of each row, from left to right."""
    return np.cumsum(values, axis=1)[:, -1]
