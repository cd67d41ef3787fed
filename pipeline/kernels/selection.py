"""The running top-k: for each query a heap whose root, in column 0, is the k-th nearest so far."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.topk import TopK, precedes


class Heaps(NamedTuple):
    distances: NDArray[np.float64]
    indices: NDArray[np.int64]


def start(queries: int, k: int, seed: TopK | None) -> Heaps:
    if seed is None:
        return Heaps(np.full((queries, k), np.inf), np.full((queries, k), -1, np.int64))
    # A row in descending order is a heap.
    return Heaps(seed.distances[:, ::-1].copy(), seed.indices[:, ::-1].copy())


def in_order(heaps: Heaps) -> TopK:
    ordered = Heaps(heaps.distances.copy(), heaps.indices.copy())
    _sort(ordered)
    return TopK(*ordered)


@inlined
def _replace_root(heaps: Heaps, query: int, size: int, distance: float, index: int) -> None:
    distances, indices = heaps
    place, child = 0, 1
    while child < size:
        sibling = child + (child + 1 < size)
        child += precedes(
            distances[query, child], indices[query, child], distances[query, sibling], indices[query, sibling]
        )
        if not precedes(distance, index, distances[query, child], indices[query, child]):
            break
        distances[query, place], indices[query, place] = distances[query, child], indices[query, child]
        place, child = child, 2 * child + 1
    distances[query, place], indices[query, place] = distance, index


@inlined
def offer(heaps: Heaps, query: int, distance: float, index: int) -> None:
    """Keep the training row `index` if it comes before the query's k-th. Rows may come in any order."""
    if precedes(distance, index, heaps.distances[query, 0], heaps.indices[query, 0]):
        _replace_root(heaps, query, heaps.distances.shape[1], distance, index)


@bare_kernel
def _sort(heaps: Heaps) -> None:
    distances, indices = heaps
    for query in range(distances.shape[0]):
        for last in range(distances.shape[1] - 1, 0, -1):
            distance, index = distances[query, last], indices[query, last]
            distances[query, last], indices[query, last] = distances[query, 0], indices[query, 0]
            _replace_root(heaps, query, last, distance, index)
