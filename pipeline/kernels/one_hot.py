"""The loops that encode a table's rows: filled numbers, and a flag for each category's value."""

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.rows import Floats, Integers


@bare_kernel
def find_places(values: Floats, column: int, codes: Floats, places: Integers) -> None:
    """Find each row's value of one column among the ascending codes. One that is absent gets len(codes)."""
    count = len(codes)
    has_gap = count > 0 and np.isnan(codes[count - 1])
    for row in range(len(values)):
        value, place, left = values[row, column], 0, count
        while left > 1:  # A binary search without branches, which rows in any order would mispredict.
            half = left // 2
            place += half * (codes[place + half] <= value)
            left -= half
        found = count > 0 and codes[place] == value
        places[row] = place if found else count - (has_gap and np.isnan(value))


@bare_kernel
def fill_gaps(values: Floats, numbers: Integers, medians: Floats, encoded: Floats) -> None:
    for row in range(len(values)):
        for at in range(len(numbers)):
            value, median = values[row, numbers[at]], medians[at]
            encoded[row, at] = 0.0 if np.isnan(median) else median if np.isnan(value) else value


@bare_kernel
def set_flags(places: Integers, start: int, count: int, encoded: Floats) -> None:
    for row in range(len(places)):
        if places[row] < count:
            encoded[row, start + places[row]] = 1.0
