"""The plain scan: the true distance of every pair, in tiles. It needs no preparation and no luck."""

import functools
from collections.abc import Callable

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.collector import Collector, offer
from tileknn.pipeline.kernels.distance import formula_of
from tileknn.pipeline.kernels.formula import Formula
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Integers, KernelRows

PLAIN = "plain scan"
_CACHED_BYTES = 256 * 1024
# Even if they overflow the cache, since all queries come from memory once for each group of rows.
_FEWEST_CACHED_PAIRS = 8


def plain_scan(
    queries: KernelRows, train: KernelRows, numbers: Integers, metric: Metric, best: Collector
) -> None:
    group = 2 * max(_FEWEST_CACHED_PAIRS, _CACHED_BYTES // (2 * train.values[0].nbytes))
    _scanner(formula_of(metric))(queries, train, numbers, float(metric.p), group, best)


@functools.cache
def _scanner(formula: Formula) -> Callable[..., None]:
    tile, finish, ceiling = formula.totals(2), formula.finish, formula.ceiling

    @bare_kernel
    def scan(
        queries: KernelRows, train: KernelRows, numbers: Integers, p: float, group: int, best: Collector
    ) -> None:
        count, rows = len(queries.values), len(train.values)
        for start in range(0, rows, group):
            for i in range(0, count, 2):
                first = second = np.inf
                for j in range(start, min(start + group, rows), 2):
                    totals = tile(queries.values, queries.scales, i, train.values, train.scales, j, p, 1.0)
                    if (min(totals[0], totals[1]) > first) & (min(totals[2], totals[3]) > second):
                        continue
                    for pair in range(4):
                        query, row = i + pair // 2, j + pair % 2
                        if query < count and row < rows and totals[pair] <= (first if pair < 2 else second):
                            distance = finish(totals[pair], queries, query, train, row, p)
                            offer(best, query, distance, numbers[row])
                    first = ceiling(best.distances[i, best.k - 1], p)
                    second = ceiling(best.distances[min(i + 1, count - 1), best.k - 1], p)

    return scan
