"""The running top k of each query: k sorted places, and behind them a short queue of newcomers.

A full queue is sorted and merged in with one backward pass. That reads memory in order and moves each
place once a batch, where a heap would miss the cache at every level for every row. A small k needs no
queue: its few vectors of places are shifted whole.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined, shared
from tileknn.pipeline.kernels.codegen.places import shift_in
from tileknn.pipeline.kernels.costs import MOST_WITHOUT_QUEUE, place_count
from tileknn.pipeline.kernels.rows import Floats, Integers
from tileknn.pipeline.kernels.scratch import aligned
from tileknn.pipeline.kernels.tags import NO_TAGS, OwnTags
from tileknn.pipeline.kernels.topk import TopK, precedes


class RunningTopK(NamedTuple):
    """The nearest rows that each query has met so far.

    A row beyond the last query's is where a queue is sorted.
    """

    k: int
    distances: Floats
    indices: Integers
    tags: OwnTags
    queued: Integers

    @staticmethod
    def start(queries: int, k: int, seed: TopK | None, tags: OwnTags = NO_TAGS) -> "RunningTopK":
        shape = (queries + 1, place_count(k))
        kind = RunningTopK if k <= MOST_WITHOUT_QUEUE else QueuedTopK
        best = kind(
            k, aligned(shape, np.float64), aligned(shape, np.int64), tags, np.zeros(queries, np.int64)
        )
        best.distances.fill(np.inf)
        best.indices.fill(-1)
        if seed is not None:
            best.distances[:-1, :k], best.indices[:-1, :k] = seed
        return best

    @property
    def most_copies(self) -> int:
        """How many identical rows can be neighbors of one query."""
        return self.k

    @contextlib.contextmanager
    def restoring(self, queries: NDArray[np.uint64]) -> Iterator[None]:
        """Have these queries forget, on leaving, the rows that they were offered inside this context."""
        before = self.distances[queries], self.indices[queries], self.queued[queries]
        yield
        self.distances[queries], self.indices[queries], self.queued[queries] = before

    def limits(self) -> Floats:
        """The k-th sorted distance of each query. No row beyond it can be in the result."""
        return self.distances[:-1, self.k - 1].copy()

    def ties_lose_from(self, row: int) -> NDArray[np.bool_]:
        """For each query, whether this row and all later ones would lose a tie at its limit."""
        return self.indices[:-1, self.k - 1] < row

    def result(self) -> TopK:
        if self.queued.any():
            _merge_queues(self)
        return TopK(self.distances[:-1, : self.k].copy(), self.indices[:-1, : self.k].copy())


class QueuedTopK(RunningTopK):
    """A running top k with a queue. As a type of its own, it spares a small k the time to compile that."""


def admit_nearest(best: RunningTopK, query: int, distance: float, index: int) -> None:
    shift_in(best.distances, best.indices, query, distance, index)


def admit_to_queue(best: QueuedTopK, query: int, distance: float, index: int) -> None:
    k, distances, indices, _, queued = best
    row, last = np.uint64(query), np.uint64(k - 1)
    place = np.uint64(k + queued[row])
    distances[row, place], indices[row, place] = distance, index
    queued[row] += precedes(distance, index, distances[row, last], indices[row, last])
    if k + queued[row] == distances.shape[1]:
        merge_queue(best, query)


@inlined
def _insert(best: RunningTopK, query: int, end: int, gap: int, distance: float, index: int) -> int:
    """Move the places before `end` that come after a row `gap` to the right, and put the row before them.

    Returns the number of places that stayed.
    """
    distances, indices = best.distances, best.indices
    row = np.uint64(query)
    while end > 0:
        source, target = np.uint64(end - 1), np.uint64(end - 1 + gap)
        other = distances[row, source]
        if other <= distance and (other < distance or indices[row, source] < index):
            break
        distances[row, target], indices[row, target] = other, indices[row, source]
        end -= 1
    distances[row, np.uint64(end - 1 + gap)], indices[row, np.uint64(end - 1 + gap)] = distance, index
    return end


@shared
def merge_queue(best: RunningTopK, query: int) -> None:
    """Sort a query's queue, and merge it into its k places."""
    k, distances, indices, _, queued = best
    row, spare, count = np.uint64(query), np.uint64(len(queued)), queued[query]
    # A newcomer's rank is the number of newcomers before it. Counting vectorizes and never branches.
    for place in range(np.uint64(k), np.uint64(k + count)):
        distance, index, rank = distances[row, place], indices[row, place], 0
        for other in range(np.uint64(k), np.uint64(k + count)):
            rank += precedes(distances[row, other], indices[row, other], distance, index)
        distances[spare, rank], indices[spare, rank] = distance, index
    end = k
    for gap in range(count, 0, -1):
        end = _insert(best, query, end, gap, distances[spare, gap - 1], indices[spare, gap - 1])
    queued[query] = 0


@bare_kernel
def _merge_queues(best: RunningTopK) -> None:
    for query in range(len(best.queued)):
        merge_queue(best, query)
