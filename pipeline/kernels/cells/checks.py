"""A check word for each row. A chunk's checksum would have a whole chunk read for a few of its rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.rows import Integers, contiguous

_ODD = np.uint64(0x9E3779B97F4A7C15)
_FEWEST_FOR_VECTORS = 8


def check_words(rows: NDArray[Any], numbers: Integers, runs: Integers) -> Integers:
    """Hash each row's values, its number and its place in `runs`, where the rows are stored. Every factor is
    odd, so any flipped bit changes the word, and the place shows rows that are zeroed or shifted."""
    words = contiguous(rows, rows.dtype).view(f"u{rows.dtype.itemsize}")
    checks = np.empty(len(rows), np.uint64)
    factors = (2 * np.arange(2, 2 + rows.shape[1], dtype=np.uint64) + np.uint64(1)) * _ODD
    _add_words(words, factors, contiguous(numbers, numbers.dtype), contiguous(runs, runs.dtype), checks)
    return checks.view(np.int64)


@bare_kernel
def _add_words(
    words: NDArray[Any],
    factors: NDArray[np.uint64],
    numbers: Integers,
    runs: Integers,
    checks: NDArray[np.uint64],
) -> None:
    row = np.uint64(0)
    for run in range(len(runs)):
        for place in range(runs[run, 0], runs[run, 1]):
            total = np.uint64(place + 1 + 3 * numbers[row]) * _ODD
            if words.shape[1] < _FEWEST_FOR_VECTORS:
                for column in range(_FEWEST_FOR_VECTORS):  # Unrolled, and so spared a vector loop's start.
                    if column < words.shape[1]:
                        total += np.uint64(words[row, column]) * factors[column]
            else:
                for column in range(words.shape[1]):
                    total += np.uint64(words[row, column]) * factors[column]
            checks[row] = total
            row += np.uint64(1)
