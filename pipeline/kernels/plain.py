"""The plain scan: the true distance of every pair, in tiles. It needs no preparation and no luck."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.compiler import bare_kernel
from tileknn.pipeline.kernels.distance import Formula, formula_of
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Rows
from tileknn.pipeline.kernels.selection import Heaps, offer

PLAIN = "plain scan"
_CACHED_BYTES = 256 * 1024


def plain_scan(queries: Rows, train: Rows, numbers: NDArray[np.int64], metric: Metric, heaps: Heaps) -> None:
    side = 2
    group = side * max(1, _CACHED_BYTES // (side * train.values[0].nbytes))
    _scanner(formula_of(metric), side)(queries, train, numbers, float(metric.p), group, heaps)


@functools.cache
def _scanner(formula: Formula, side: int) -> Callable[..., None]:
    tile, finish = formula.totals(side), formula.finish

    @bare_kernel
    def scan(
        queries: Rows, train: Rows, numbers: NDArray[np.int64], p: float, group: int, heaps: Heaps
    ) -> None:
        count, rows = len(queries.values), len(train.values)
        for start in range(0, rows, group):
            for i in range(0, count, side):
                for j in range(start, min(start + group, rows), side):
                    totals = tile(queries.values, queries.scales, i, train.values, train.scales, j, p, 1.0)
                    for pair in range(side * side):
                        query, row = i + pair // side, j + pair % side
                        if query < count and row < rows:
                            offer(
                                heaps,
                                query,
                                finish(totals[pair], queries, query, train, row, p),
                                numbers[row],
                            )

    return scan
