"""What a filter lets through, and the true distance for each of those pairs.

Survivors are an n × 2 array of int64. A record holds `query << 32 | row` and a mask, whose bit b stands for
the pair (query, row + b). Bits beyond the last row mean nothing.
"""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.byte_sums import BYTE_SUM_FEATURES, byte_summation
from tileknn.pipeline.kernels.compiler import bare_kernel
from tileknn.pipeline.kernels.distance import formula_of
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Rows
from tileknn.pipeline.kernels.scalars import lowest_bit, prefetch
from tileknn.pipeline.kernels.selection import Heaps, offer
from tileknn.pipeline.kernels.targets import current_target

Survivors = NDArray[np.int64]

_RECORDS_AHEAD = 4
_PREFETCHED_BYTES = 2048


def refine(
    survivors: Survivors,
    queries: Rows,
    train: Rows,
    numbers: NDArray[np.int64],
    metric: Metric,
    limits: NDArray[np.float64],
    heaps: Heaps,
) -> tuple[int, int]:
    """Offer each survivor to its heap. Returns how many were below the `limits` of the filter, and how many not."""
    whole = (
        train.values.dtype == np.uint8
        and metric.name != "cosine"
        and train.values.shape[1] in BYTE_SUM_FEATURES
    )
    return _refiner(metric, whole)(survivors, queries, train, numbers, limits, heaps)


@functools.cache
def _refiner(metric: Metric, whole: bool) -> Callable[..., tuple[int, int]]:
    formula = formula_of(metric)
    totals = byte_summation(metric.name, current_target()) if whole else formula.totals(1)
    finish = formula.finish

    @bare_kernel
    def refine(
        survivors: Survivors,
        queries: Rows,
        train: Rows,
        numbers: NDArray[np.int64],
        limits: NDArray[np.float64],
        heaps: Heaps,
    ) -> tuple[int, int]:
        useful = seen = 0
        fetched = min(train.values.strides[0], _PREFETCHED_BYTES)
        for record in range(len(survivors)):
            ahead = min(record + _RECORDS_AHEAD, len(survivors) - 1)
            coming = (survivors[ahead, 0] & 0xFFFFFFFF) + lowest_bit(survivors[ahead, 1])
            for byte in range(0, fetched, 64):
                prefetch(train.values, coming, byte)

            query, first, mask = (
                survivors[record, 0] >> 32,
                survivors[record, 0] & 0xFFFFFFFF,
                survivors[record, 1],
            )
            while mask:
                row = first + lowest_bit(mask)
                if row >= len(numbers):
                    break
                mask &= mask - 1
                total = totals(
                    queries.values, queries.scales, query, train.values, train.scales, row, 2.0, 1.0
                )[0]
                distance = finish(total, queries, query, train, row, 2.0)
                offer(heaps, query, distance, numbers[row])
                useful += distance < limits[query]
                seen += 1
        return useful, seen - useful

    return refine
