"""What a filter lets through, and the true distance for each of those pairs.

Survivors are an n × 2 array of int64. A record holds `query << 32 | row` and a mask, whose bit b stands for
the pair (query, row + b). Bits beyond the last row mean nothing.
"""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.byte_sums import BYTE_SUM_FEATURES, byte_summation
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.codegen.cpus import current_cpu
from tileknn.pipeline.kernels.codegen.scalars import lowest_bit, prefetch
from tileknn.pipeline.kernels.collector import Collector, admit
from tileknn.pipeline.kernels.distance import formula_of
from tileknn.pipeline.kernels.formula import Formula
from tileknn.pipeline.kernels.metric import Metric, Norm
from tileknn.pipeline.kernels.rows import Floats, Integers, KernelRows, Positions

Survivors = NDArray[np.int64]

BATCH = 512
PAIRS_AHEAD = 4
_PREFETCHED_BYTES = 256


def refine(
    survivors: Survivors,
    queries: KernelRows,
    train: KernelRows,
    numbers: Integers,
    metric: Metric,
    limits: Floats,
    best: Collector,
) -> tuple[int, int]:
    """Offer each survivor to its query. Returns how many were below `limits`, and how many not."""
    values, bound = train.values, metric.definition.filter_bound
    whole = metric.exact_on_bytes and values.dtype == np.uint8 and values.shape[1] in BYTE_SUM_FEATURES
    refiner = _refiner(formula_of(metric), bound.norm if bound and whole else None)
    batch = np.zeros(BATCH, np.uint64), np.zeros(BATCH, np.uint64), np.empty(BATCH)
    return refiner(survivors, queries, train, numbers, float(metric.p), limits, best, *batch)


@inlined
def unpack_pairs(
    survivors: Survivors, record: int, rows: int, query_rows: Positions, train_rows: Positions
) -> tuple[int, int]:
    """Spell out the pairs of the next records. Returns the next record and the number of pairs."""
    count = np.uint64(0)
    while record < len(survivors) and count < BATCH - 64:
        head, mask = survivors[np.uint64(record), 0], survivors[np.uint64(record), 1]
        while mask:
            for _ in range(4):  # Few masks have more bits, so the loop around this one is easy to predict.
                row = (head & 0xFFFFFFFF) + lowest_bit(mask)
                query_rows[count], train_rows[count] = head >> 32, row
                count += np.uint64((mask != 0) & (row < rows))
                mask &= mask - 1
        record += 1
    return record, np.int64(count)  # type: ignore[return-value]


@functools.cache
def _refiner(formula: Formula, byte_norm: Norm | None) -> Callable[..., tuple[int, int]]:
    totals = byte_summation(byte_norm, current_cpu()) if byte_norm else formula.totals(1)
    finish = formula.finish

    @bare_kernel
    def refine(
        survivors: Survivors,
        queries: KernelRows,
        train: KernelRows,
        numbers: Integers,
        p: float,
        limits: Floats,
        best: Collector,
        query_rows: Positions,
        train_rows: Positions,
        distances: Floats,
    ) -> tuple[int, int]:
        """Works in batches, a loop for each step, so that no mispredicted branch holds up the distances."""
        # A literal 0 would have `unpack_pairs` compiled twice.
        record: int = np.int64(0)  # type: ignore[assignment]
        useful = seen = 0
        long_row_bytes = train.values.strides[0] if 1024 < train.values.strides[0] <= 4096 else 0
        while record < len(survivors):
            record, count = unpack_pairs(survivors, record, len(numbers), query_rows, train_rows)
            passed = np.uint64(0)
            for pair in range(count):
                ahead = np.uint64(min(pair + PAIRS_AHEAD, count - 1))
                for byte in range(0, _PREFETCHED_BYTES, 64):
                    prefetch(train.values, train_rows[ahead], byte)
                    prefetch(queries.values, query_rows[ahead], byte)
                following = train_rows[np.uint64(min(pair + 1, count - 1))]
                for byte in range(_PREFETCHED_BYTES, long_row_bytes, 64):
                    prefetch(train.values, following, byte)
                query, row = query_rows[pair], train_rows[pair]
                total = totals(queries.values, queries.scales, query, train.values, train.scales, row, p, 1.0)
                distances[pair] = finish(total[0], queries, query, train, row, p)
            for pair in range(count):
                query, distance = query_rows[pair], distances[pair]
                query_rows[passed], train_rows[passed], distances[passed] = query, train_rows[pair], distance
                passed += np.uint64(distance <= limits[query])
                useful += distance < limits[query]
            for place in range(passed):
                asking: int = np.int64(query_rows[place])  # type: ignore[assignment]
                admit(best, asking, distances[place], numbers[train_rows[place]])
            seen += count
        return useful, seen - useful

    return refine
