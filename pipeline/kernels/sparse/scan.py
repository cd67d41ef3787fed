"""One block of sparse queries against a stream of sparse slabs."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.collector import Collector, offer
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.plain import PLAIN
from tileknn.pipeline.kernels.rows import Integers, contiguous
from tileknn.pipeline.kernels.sparse.distance import SparseKernelRows, sparse_distance, sparse_kernel_rows
from tileknn.pipeline.kernels.sparse.inverted import INVERTED_INDEX, InvertedIndex
from tileknn.pipeline.kernels.sparse.overlaps import overlap_of

if TYPE_CHECKING:
    from tileknn.storage.sparse_matrix import SparseMatrix

# Runs of rows as (start, stop); for each, the (start, stop) of its queries in the third array.
Runs = tuple[Integers, Integers, Integers]


class SparseScan:
    """The `CollectingScan` of sparse rows. Under a metric without a bound, every pair is measured."""

    def __init__(self, queries: "SparseMatrix", best: Collector, metric: Metric) -> None:
        self.paths: set[str] = set()
        self._count, self._best, self._metric = len(queries), best, metric
        self._queries, overlap = sparse_kernel_rows(queries, metric), overlap_of(metric)
        self._index = None if overlap is None else InvertedIndex(self._queries, metric, overlap, best)

    def add(self, train: "SparseMatrix", rows: Integers) -> None:
        if not len(train) or not self._count:
            return
        slab, numbers = sparse_kernel_rows(train, self._metric), contiguous(rows, np.dtype(np.int64))
        if self._index is not None:
            self._index.add(slab, numbers)
        else:
            runs = np.array([[0, len(train)]]), np.array([[0, self._count]]), np.arange(self._count)
            plain_visitor(self._metric)(self._queries, slab, numbers, float(self._metric.p), runs, self._best)
        self.paths.add(PLAIN if self._index is None else INVERTED_INDEX)


@functools.cache
def plain_visitor(metric: Metric) -> Callable[..., None]:
    distance_of = sparse_distance(metric)

    @bare_kernel
    def visit_plainly(
        queries: SparseKernelRows,
        train: SparseKernelRows,
        numbers: Integers,
        p: float,
        visits: Runs,
        best: Collector,
    ) -> None:
        runs, asking, members = visits
        for run in range(len(runs)):
            for row in range(runs[run, 0], runs[run, 1]):
                for place in range(asking[run, 0], asking[run, 1]):
                    query = members[place]
                    offer(best, query, distance_of(queries, query, train, row, p), numbers[row])

    return visit_plainly
