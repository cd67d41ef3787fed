"""Rounds vectors to 8 bits: a row becomes v, a step of its own times whole codes in [-127, 127]."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.scalars import (
    add_in_any_order,
    add_int32,
    from_bits,
    larger_magnitude,
    nearest_whole,
)
from tileknn.pipeline.kernels.filters.centering import FLOAT32_ROUNDING, SUM_SLACK, Vectors
from tileknn.pipeline.kernels.rows import Floats

# The facts of a row: its step, |v|^2, at least the distance from v to the vector, and the sum of its codes.
STEP, SQUARE, MISS, CODE_SUM = range(FACTS := 4)


@bare_kernel
def quantize(vectors: Vectors, bias: int, codes: NDArray[Any], facts: Floats) -> None:
    """Write each vector's codes, with `bias` added, and its facts."""
    # The misses are taken from quotients of at most 127 that were themselves rounded twice.
    unseen = 256 * FLOAT32_ROUNDING * math.sqrt(vectors.shape[1])
    # A pass of its own, so that no row waits for its divisions.
    for row in range(len(vectors)):
        largest = np.int32(0)
        for feature in range(vectors.shape[1]):
            largest = larger_magnitude(largest, vectors[row, feature])
        facts[row, STEP] = np.float32(from_bits(largest) / 127 + 2.0**-60)
    for row in range(len(vectors)):
        step = facts[row, STEP]
        inverse = np.float32(1 / step)
        squares = total = np.int32(0)
        misses = np.float32(0)
        for feature in range(vectors.shape[1]):
            quotient = vectors[row, feature] * inverse
            code = nearest_whole(quotient)
            codes[row, feature] = code + bias
            miss = quotient - np.float32(code)
            squares, total = add_int32(squares, code * code), add_int32(total, code)
            misses = add_in_any_order(misses, miss * miss)
        facts[row, SQUARE], facts[row, CODE_SUM] = step * step * squares, total
        facts[row, MISS] = step * (SUM_SLACK * math.sqrt(np.float64(misses)) + unseen)
