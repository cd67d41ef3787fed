"""One block of queries against a stream of training slabs. The path changes the time, never the result."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels import timing
from tileknn.pipeline.kernels.byte_narrowing import narrow_to_bytes
from tileknn.pipeline.kernels.collector import Collector
from tileknn.pipeline.kernels.costs import working_dtype
from tileknn.pipeline.kernels.filters.chooser import FilterChooser
from tileknn.pipeline.kernels.kdtree import KD_TREE
from tileknn.pipeline.kernels.kdtree_choice import TreeChooser
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.plain import PLAIN, plain_scan
from tileknn.pipeline.kernels.rows import Integers, KernelRows, contiguous, kernel_rows
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.scratch import Scratch
from tileknn.pipeline.kernels.substrings import SUBSTRINGS, search_by_substrings
from tileknn.pipeline.kernels.topk import TopK

# A plain scan that takes less than this is over before anything cleverer is set up.
_SETUP_NANOSECONDS = 5e6
# A scan that carries on from others is part of a larger job, which has no kernels left to load.
SEEDED_SETUP_NANOSECONDS = 5e5
_BYTES, _NUMBERS = np.dtype(np.uint8), np.dtype(np.int64)


class CollectingScan:
    """A search that hands the rows it finds to a collector. One scan belongs to one thread.

    The collector's limits are as tight as after `seen_rows` rows taken at random, and `expected_rows` says
    how many rows will be added in all.
    `queries` must stay unchanged while the scan lives. `paths` names the paths that did the work.
    """

    def __init__(
        self, queries: NDArray[Any], best: Collector, metric: Metric, *, expected_rows: int, seen_rows: int
    ) -> None:
        self.paths: set[str] = set()
        self._given, self._best, self._metric = queries, best, metric
        self._scratch = Scratch()
        self._seen, self._end = seen_rows, seen_rows + expected_rows
        plain = len(queries) * expected_rows * timing.plain(queries.shape[1], metric).pair
        setup = SEEDED_SETUP_NANOSECONDS if seen_rows else _SETUP_NANOSECONDS
        self._small = plain < setup or self._end < 4 * best.k
        # What is made of the queries follows the dtype in which the slabs are searched.
        self._queries: KernelRows | None = None
        self._chooser: FilterChooser | None = None
        self._trees: TreeChooser | None = None
        self._byte_offset: int | None = None
        if not self._small and len(queries) >= 4:
            self._narrow_queries()

    def add(self, train: NDArray[Any], rows: Integers) -> None:
        """Search one slab. `rows` are its row numbers: new ones, in any order."""
        if not len(train) or not len(self._given):
            return
        queries, slab = self._in_one_dtype(train)
        numbers = contiguous(rows, _NUMBERS)
        if self._small:
            plain_scan(queries, slab, numbers, self._metric, self._best)
            self.paths.add(PLAIN)
        elif self._add_by_tree(queries, slab, numbers):
            self.paths.add(KD_TREE)
        elif search_by_substrings(queries, slab, numbers, self._metric, self._best):
            self.paths.add(SUBSTRINGS)
        else:
            if self._chooser is None:
                self._chooser = FilterChooser(
                    queries, self._metric, self._best, self._scratch, self._seen, self._end
                )
            self._chooser.add(slab, numbers, self.paths)
        self._seen += len(numbers)

    def _narrow_queries(self) -> None:
        for offset in self._metric.definition.byte_offsets:
            narrow = narrow_to_bytes(self._given, offset, Scratch())
            if narrow is not None:
                self._queries, self._byte_offset = kernel_rows(narrow, _BYTES, self._metric), offset
                return

    def _in_one_dtype(self, train: NDArray[Any]) -> tuple[KernelRows, KernelRows]:
        if self._queries is not None and self._byte_offset is not None:
            narrow = narrow_to_bytes(train, self._byte_offset, self._scratch)
            if narrow is not None:
                return self._queries, kernel_rows(narrow, _BYTES, self._metric)
            self._queries = self._byte_offset = None
        conversion = self._metric.definition.conversion
        dtype = np.dtype(conversion.dtype) if conversion else working_dtype(self._given.dtype, train.dtype)
        if self._queries is None or self._queries.values.dtype != dtype:
            self._chooser = self._trees = None
            self._queries = kernel_rows(self._given, dtype, self._metric)
        return self._queries, kernel_rows(train, dtype, self._metric)

    def _add_by_tree(self, queries: KernelRows, slab: KernelRows, numbers: Integers) -> bool:
        if not self._metric.definition.kdtree:
            return False
        self._trees = self._trees or TreeChooser(queries, self._metric, self._best, has_limits=self._seen > 0)
        filters_fail = self._chooser is not None and self._chooser.struggling
        return self._trees.add(slab, numbers, self._end - self._seen, filters_fail)


class Scan(CollectingScan):
    """A search for the k nearest training rows of each query. `seed` is the result for earlier rows."""

    def __init__(
        self, queries: NDArray[Any], k: int, metric: Metric, seed: TopK | None = None, *, expected_rows: int
    ) -> None:
        self._top = RunningTopK.start(len(queries), k, seed)
        super().__init__(queries, self._top, metric, expected_rows=expected_rows, seen_rows=rows_seen(seed))

    def result(self) -> TopK:
        return self._top.result()


def rows_seen(seed: TopK | None) -> int:
    """Estimate how many rows a seed was searched among, supposing that they were the first."""
    return 0 if seed is None else int(seed.indices.max(initial=-1)) + 1
