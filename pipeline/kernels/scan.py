"""One block of queries against a stream of training slabs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels import selection
from tileknn.pipeline.kernels.costs import working_dtype
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.plain import plain_scan
from tileknn.pipeline.kernels.rows import frozen, prepare
from tileknn.pipeline.kernels.topk import TopK


class Scan:
    def __init__(
        self, queries: NDArray[Any], k: int, metric: Metric, seed: TopK | None = None, *, expected_rows: int
    ) -> None:
        self.paths: set[str] = set()
        self._queries, self._metric = queries, metric
        self._heaps = selection.start(len(queries), k, seed)

    def add(self, train: NDArray[Any], rows: NDArray[np.int64]) -> None:
        if not len(train) or not len(self._queries):
            return
        dtype = working_dtype(self._queries.dtype, train.dtype)
        queries, slab = prepare(self._queries, dtype, self._metric), prepare(train, dtype, self._metric)
        plain_scan(queries, slab, frozen(np.ascontiguousarray(rows, np.int64)), self._metric, self._heaps)
        self.paths.add("plain scan")

    def result(self) -> TopK:
        return selection.in_order(self._heaps)
