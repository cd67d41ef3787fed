"""What a block of queries has found so far, through any number of scans by any of its queries."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial as bind
from typing import TYPE_CHECKING, Any

import numpy as np

from tileknn.pipeline.kernels.collector import Collector
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Floats, Integers
from tileknn.pipeline.kernels.running_pairs import Pairs, Radius, RunningPairs
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.scan import CollectingScan
from tileknn.pipeline.kernels.sparse.scan import SparseScan
from tileknn.pipeline.kernels.tags import Tagger
from tileknn.pipeline.kernels.topk import TopK

if TYPE_CHECKING:
    from tileknn.storage.sparse_matrix import Matrix

Asking = Integers | slice
# Given a number of rows or runs and a function that searches a range of them, collects each just once.
Filler = Callable[[int, Callable[[int, int], None]], None]


class Finds(ABC):
    """A block's queries and the rows found for them, with the `paths` taken and the `pairs` searched.

    Row numbers are given to it as `tagger` has tagged them.
    """

    k: int  # The rows that a query needs for a limit.
    seen_rows: int  # The limits began as tight as after so many rows taken at random.

    def __init__(self, queries: "Matrix", metric: Metric, tagger: Tagger) -> None:
        self.queries, self.metric, self.tagger = queries, metric, tagger
        self.paths: set[str] = set()
        self.pairs = 0

    @abstractmethod
    def limits(self) -> Floats: ...

    @abstractmethod
    def collecting(self, asking: Asking) -> AbstractContextManager[tuple[Collector, Filler]]:
        """Gives a collector for these queries and a function that fills it, and then stores its rows."""

    def scan(
        self,
        asking: Asking,
        slabs: Iterable[tuple["Matrix", Integers]],
        expected_rows: int,
        seen_rows: int = 0,
    ) -> None:
        """Search these slabs, each with its rows' numbers, for the queries that are `asking`."""
        queries = self.queries[asking] if isinstance(asking, slice) else self.queries.take(asking, axis=0)
        seen_rows = max(seen_rows, self.seen_rows)
        with self.collecting(asking) as (best, fill):
            scan: CollectingScan | SparseScan
            if isinstance(queries, np.ndarray):
                scan = CollectingScan(
                    queries, best, self.metric, expected_rows=expected_rows, seen_rows=seen_rows
                )
            else:
                scan = SparseScan(queries, best, self.metric)
            for rows, numbers in slabs:
                fill(len(rows), bind(_add_rows, scan, rows, numbers))
                self.pairs += len(queries) * len(rows)
        self.paths |= scan.paths


def _add_rows(scan: CollectingScan | SparseScan, rows: Any, numbers: Integers, start: int, stop: int) -> None:
    scan.add(rows[start:stop], numbers[start:stop])


class NearestFinds(Finds):
    """The k nearest rows of each query."""

    def __init__(
        self, queries: "Matrix", metric: Metric, tagger: Tagger, seed: TopK, seen_rows: int = 0
    ) -> None:
        """Starts from `seed`, which is overwritten. A place of it without a row may hold a limit."""
        super().__init__(queries, metric, tagger)
        self._top = TopK(seed.distances, tagger.tagged(seed.indices))
        self.k, self.seen_rows = seed.indices.shape[1], seen_rows

    def limits(self) -> Floats:
        return self._top.distances[:, -1].copy()

    @contextmanager
    def collecting(self, asking: Asking) -> Iterator[tuple[Collector, Filler]]:
        seed = self._top.take(asking)
        best = RunningTopK.start(len(seed.indices), self.k, seed, self.tagger.tags.of(asking))
        yield best, lambda count, search: search(0, count)
        self._top.distances[asking], self._top.indices[asking] = best.result()

    def keep_only_limits(self) -> None:
        """Forget the rows found so far. Any row that would beat the k-th or tie with it is still taken."""
        with np.errstate(under="ignore"):
            self._top.distances[:] = np.nextafter(self._top.distances[:, -1:], np.inf)
        self._top.indices[:] = -1

    def result(self) -> TopK:
        return TopK(self._top.distances, self.tagger.untagged(self._top.indices))


class FindsWithin(Finds):
    """All rows within a radius of each query. They are handed on in batches, in no order."""

    k, seen_rows = 0, 2**40

    def __init__(
        self,
        queries: "Matrix",
        metric: Metric,
        tagger: Tagger,
        radius: Radius,
        hand_on: Callable[[Pairs], None],
    ) -> None:
        super().__init__(queries, metric, tagger)
        self._radii, self._hand_on = np.full(len(queries), radius, np.float64), hand_on

    def limits(self) -> Floats:
        return self._radii.copy()

    @contextmanager
    def collecting(self, asking: Asking) -> Iterator[tuple[Collector, Filler]]:
        positions = np.arange(len(self.queries))[asking] if isinstance(asking, slice) else asking
        best = RunningPairs.start(len(positions), self._radii[asking], self.tagger.tags.of(asking))
        step = 2**60

        def fill(count: int, search: Callable[[int, int], None]) -> None:
            """Search all rows or runs. Any whose pairs found no room are searched again, fewer at once."""
            nonlocal step
            start = 0
            while start < count:
                search(start, stop := min(start + step, count))
                fullness, found = best.fullness, best.drain()
                if fullness > 1:
                    assert stop - start > 1
                    step = max(1, math.floor((stop - start) / (1.25 * fullness)))
                    continue
                start, step = stop, step * 2 if 4 * fullness < 1 and step < count else step
                if fullness:
                    indices = self.tagger.untagged(found.indices).copy()
                    self._hand_on(Pairs(positions[found.queries], indices, found.distances.copy()))

        yield best, fill
