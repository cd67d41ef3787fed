"""One KD-tree of all training rows. Nothing changes it once it is built, so threads can share it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.scalars import prefetch
from tileknn.pipeline.kernels.costs import TREE_BATCH_PLACES, place_count
from tileknn.pipeline.kernels.kdtree import search_tree
from tileknn.pipeline.kernels.kdtree_build import TaskRunner, build_tree, tree_order
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Integers, Positions, frozen, kernel_rows
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.topk import TopK

_ROWS_AHEAD = 8
_NOBODY = np.empty(0, np.int64)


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
        self._unit = metric.definition.unit_rows
        self._tree = build_tree(self._rows, frozen(numbers), self._unit, most_neighbors, run=run)

    def __len__(self) -> int:
        return len(self._rows.values)

    def nearest(self, queries: NDArray[Any], k: int, own: Integers | None = None) -> TopK:
        """Each query's k nearest rows, but for the one that `own` names for it. There must be so many.

        Near queries are searched together, and so few at a time that their running top k stays in cache.
        """
        rows, length = kernel_rows(queries, self._dtype, self._metric), k + (own is not None)
        top = TopK(np.empty((len(queries), k)), np.empty((len(queries), k), np.int64))
        order, step = tree_order(rows, self._unit), max(1, TREE_BATCH_PLACES // place_count(length))
        for start in range(0, len(order), step):
            places = order[start : start + step]
            batch, best = rows.take(places.view(np.int64)), RunningTopK.start(len(places), length, None)
            in_turn = np.arange(len(places), dtype=np.uint64)
            search_tree(batch, in_turn, self._rows, self._tree, self._metric, best)
            best.settle()
            _put_back(best, places, _NOBODY if own is None else own.take(places.view(np.int64)), top)
        return top


@bare_kernel
def _put_back(best: RunningTopK, places: Positions, own: Integers, top: TopK) -> None:
    """Copy each query's neighbors to its place in `top`, without its own row if `own` has any."""
    k = top.indices.shape[1]
    for query in range(len(places)):
        place, ahead = places[query], places[min(query + _ROWS_AHEAD, len(places) - 1)]
        for byte in (0, 4 * k, 8 * k - 1):
            prefetch(top.distances, ahead, byte)
            prefetch(top.indices, ahead, byte)
        itself, passed = own[query] if len(own) else -1, np.uint64(0)
        for rank in range(np.uint64(k)):
            passed |= np.uint64(best.indices[query, rank] == itself)
            top.distances[place, rank] = best.distances[query, rank + passed]
            top.indices[place, rank] = best.indices[query, rank + passed]
