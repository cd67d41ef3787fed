"""One KD-tree of all training rows. Nothing changes it once it is built, so threads can share it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.kdtree import search_tree
from tileknn.pipeline.kernels.kdtree_build import TaskRunner, build_tree, tree_order
from tileknn.pipeline.kernels.kdtree_sweep import sweep_tree
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.plain import plain_scan
from tileknn.pipeline.kernels.rows import Integers, KernelRows, Positions, frozen, kernel_rows
from tileknn.pipeline.kernels.running_pairs import Pairs, Radius, RunningPairs
from tileknn.pipeline.kernels.scratch import Scratch
from tileknn.pipeline.kernels.tags import NO_TAGS
from tileknn.pipeline.kernels.topk import TopK

_FIRST_QUERIES, _FASTEST_GROWTH = 256, 16  # Of those that search a radius at once.
_LEAST_OWN_SHARE = 64  # For one in so many rows, a pass over all costs as much as sorting them.


class TreeIndex:
    """Finds up to `most_neighbors` nearest rows, for queries whose values `dtype` holds exactly."""

    def __init__(
        self,
        rows: NDArray[Any],
        numbers: Integers,
        dtype: np.dtype[Any],
        metric: Metric,
        most_neighbors: int,
        run: TaskRunner,
    ) -> None:
        self._rows, self._dtype, self._metric = kernel_rows(rows, dtype, metric), dtype, metric
        self._unit, self._numbers = metric.definition.unit_rows, numbers
        self._tree = build_tree(self._rows, frozen(numbers), self._unit, most_neighbors, run=run)

    def __len__(self) -> int:
        return len(self._rows.values)

    def nearest(
        self, queries: NDArray[Any], k: int, own: Integers | None = None, scratch: Scratch | None = None
    ) -> TopK:
        """Each query's k nearest rows, but for the one that `own` names for it. There must be so many.
        The result lies in `scratch`, if that is given."""
        rows = kernel_rows(queries, self._dtype, self._metric)
        shape, scratch = (len(queries), k), scratch or Scratch()
        top = TopK(scratch.array("distances", shape, np.float64), scratch.array("indices", shape, np.int64))
        sweep_tree(rows, self._order(rows, own), own, self._tree, self._metric, top)
        return top

    def within(self, queries: NDArray[Any], radius: Radius) -> Iterator[Pairs]:
        """All pairs within the radius, in batches and in no order. It takes an index of `EVERY_COPY`."""
        rows, metric = kernel_rows(queries, self._dtype, self._metric), self._metric
        order, best = tree_order(rows, self._unit), RunningPairs.start(len(queries), radius, NO_TAGS)
        start, step = 0, _FIRST_QUERIES
        while start < len(order):
            asking = order[start : start + step]
            search_tree(rows, asking, self._tree, metric, best)
            fullness, found = best.fullness, best.drain()
            step = max(1, int(len(asking) / max(1.25 * fullness, 1 / _FASTEST_GROWTH)))
            done = len(asking)
            if (
                fullness > 1
            ):  # The queries search in turn, so those before the one that found no room are done.
                found = found.take(slice(-1))
                cut = int(found.queries[-1])
                done, found = int((asking == cut).argmax()), found.take(found.queries != cut)
                if not len(found.queries):
                    yield from self._of_one_query(rows, cut, best.distances[cut, 0])
                    done += 1
            yield Pairs(found.queries.copy(), found.indices.copy(), found.distances.copy())
            start += done

    def find_within(self, queries: NDArray[Any], radius: Radius, hand_on: Callable[[Pairs], None]) -> None:
        """Hand on each batch that `within` gives."""
        for pairs in self.within(queries, radius):
            hand_on(pairs)

    def _of_one_query(self, queries: KernelRows, query: int, radius: float) -> Iterator[Pairs]:
        """The pairs of a query that alone has more than a collector can hold, from so many rows at a time."""
        best = RunningPairs.start(1, radius, NO_TAGS)
        for start in range(0, len(self), step := len(best.found) - 1):
            rows, numbers = self._rows.between(start, start + step), self._numbers[start : start + step]
            plain_scan(queries.between(query, query + 1), rows, frozen(numbers), self._metric, best)
            found = best.drain()
            yield Pairs(found.queries + query, found.indices.copy(), found.distances.copy())

    def _order(self, queries: KernelRows, own: Integers | None) -> Positions:
        """An order in which near queries follow each other. A large run of the tree's own rows has one."""
        if own is not None and len(own) * _LEAST_OWN_SHARE > len(self):
            first = int(self._numbers.searchsorted(own[0]))
            if np.array_equal(self._numbers[first : first + len(own)], own):
                order = np.empty(len(own) + 1, np.uint64)
                _pick_run(self._tree.order, first, order)
                return order[:-1]
        return tree_order(queries, self._unit)


@bare_kernel
def _pick_run(order: Positions, first: int, picked: Positions) -> None:
    """Fill all but the last of `picked` with as many rows from `first` on, counted from there, in `order`."""
    count, found = np.uint64(len(picked) - 1), np.uint64(0)
    for row in order:
        picked[found] = place = row - np.uint64(first)
        found += np.uint64(place < count)
