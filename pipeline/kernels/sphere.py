"""Places on a sphere: their unit vectors, and the arc between two of those.

The kernels see only the vectors, whose squared difference is 4 sin^2 of half the arc. So trees and filters
prune by the straight line, and neither the poles nor the date line is special. Sines and arcsines come from
fixed series in IEEE arithmetic, because those of the C library differ between platforms.
"""

import math
from functools import partial as bind
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen import sums
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.formula import Formula
from tileknn.pipeline.kernels.metric import EARTH_KILOMETRES
from tileknn.pipeline.kernels.rows import SMALLEST_SAFE, Floats, KernelRows, contiguous

# A right angle as the sum of two floats, the first of which has exact multiples; and the radians in a unit.
AngleUnit = tuple[float, float, float]

_DEGREES = 90.0, 0.0, math.pi / 180
_RADIANS = 1.5707963267341256, 6.077100506506192e-11, 1.0

# In the square of the argument, from the highest power down. What each leaves out is below 2^-57.
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(9)))
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in reversed(range(9)))
_ARCSINE = tuple(math.comb(2 * n, n) / (4**n * (2 * n + 1)) for n in reversed(range(7)))
_LARGEST_ARCSINE_SQUARE = 2.0**-8


def _vectors(places: NDArray[Any], unit: AngleUnit) -> Floats:
    vectors = np.empty((len(places), 3))
    _fill_vectors(contiguous(places, np.dtype(np.float64)).reshape(-1), unit, vectors.reshape(-1))
    return vectors


vectors_of_degrees, vectors_of_radians = bind(_vectors, unit=_DEGREES), bind(_vectors, unit=_RADIANS)


@inlined
def _sine_and_cosine(angle: float, unit: AngleUnit) -> tuple[float, float]:
    """The sine and the cosine. Right angles come off first, exactly in degrees, so 180 equals -180."""
    turns = np.rint(angle / unit[0])
    rest = ((angle - turns * unit[0]) - turns * unit[1]) * unit[2]
    sine = cosine = 0.0
    for term in range(len(_SINE)):
        sine, cosine = sine * (rest * rest) + _SINE[term], cosine * (rest * rest) + _COSINE[term]
    sine, quadrant = sine * rest, np.int32(turns)
    sign = -1.0 if quadrant & 2 else 1.0
    return sign * (cosine if quadrant & 1 else sine), sign * (-sine if quadrant & 1 else cosine)


@bare_kernel
def _fill_vectors(angles: Floats, unit: AngleUnit, vectors: Floats) -> None:
    for row in range(len(angles) // 2):
        height, width = _sine_and_cosine(angles[np.uint64(2 * row)], unit)
        sine, cosine = _sine_and_cosine(angles[np.uint64(2 * row + 1)], unit)
        vectors[np.uint64(3 * row)] = width * cosine
        vectors[np.uint64(3 * row + 1)] = width * sine
        vectors[np.uint64(3 * row + 2)] = height


@inlined
def _arc(squared_chord: float) -> float:
    """The arc of a chord, up to a right angle. The arc is halved until a short series is enough."""
    square, factor = squared_chord / 4, 2.0
    while square > _LARGEST_ARCSINE_SQUARE:
        square, factor = square / (2 + 2 * math.sqrt(1 - square)), 2 * factor
    series = 0.0
    for term in range(len(_ARCSINE)):
        series = series * square + _ARCSINE[term]
    return factor * math.sqrt(square) * series


def _on_sphere(radius: float) -> Formula:
    @inlined
    def finish(total: float, a: KernelRows, i: int, b: KernelRows, j: int, p: float) -> float:
        is_far = total > 2
        if is_far:  # The chord hardly grows there, and the one to the antipode is the better measure.
            total = 0.0
            for axis in range(3):
                total += (a.values[i, axis] + b.values[j, axis]) * (a.values[i, axis] + b.values[j, axis])
        arc = _arc(total)
        return radius * (math.pi - arc if is_far else arc)

    @inlined
    def ceiling(limit: float, p: float) -> float:
        """The ceiling for an arc. A total is within a share 2^-45 of 4 sin^2 of half the arc that it finishes
        as. For a far pair that is because its two squared chords add up to 4, within 2^-47. The margin also
        covers any C library's sine, whose last bits thus never show."""
        chord = 2 * math.sin(min(limit / radius, math.pi) / 2)
        return chord * chord * (1 + 2.0**-30) + SMALLEST_SAFE

    return Formula(sums.squares, finish, ceiling)


IN_KILOMETRES, IN_RADIANS = _on_sphere(EARTH_KILOMETRES), _on_sphere(1.0)
