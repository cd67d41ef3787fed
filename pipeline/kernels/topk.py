"""The k nearest rows of each query, in the one order: by distance, then by training row."""

import math
from typing import NamedTuple

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.rows import Floats, Integers, contiguous


class TopK(NamedTuple):
    """The k nearest training rows of each query, as two arrays of queries × k.

    Each row is sorted by (distance, index); unfilled places hold a limit, such as inf, and -1.
    """

    distances: Floats
    indices: Integers

    def take(self, which: Integers | slice) -> "TopK":
        """The top k of some of the queries. With a slice, it shares their arrays."""
        if isinstance(which, slice):
            return TopK(self.distances[which], self.indices[which])
        return TopK(self.distances.take(which, axis=0), self.indices.take(which, axis=0))

    @classmethod
    def empty(cls, queries: int, k: int, radius: float = math.inf) -> "TopK":
        """A top k without rows, which will take none beyond the radius."""
        return cls(np.full((queries, k), math.nextafter(radius, math.inf)), np.full((queries, k), -1))


def merge(a: TopK, b: TopK) -> TopK:
    """Each query's k nearest in two top ks, which must come from disjoint training rows."""
    merged = TopK(np.empty(a.distances.shape), np.empty(a.distances.shape, np.int64))
    a, b = (TopK(*(contiguous(array, array.dtype) for array in top)) for top in (a, b))
    _merge(a, b, merged)
    return merged


@inlined
def precedes(distance: float, index: int, other_distance: float, other_index: int) -> bool:
    # Without short-circuits there is no branch to mispredict.
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@bare_kernel
def _merge(a: TopK, b: TopK, merged: TopK) -> None:
    for query in range(merged.distances.shape[0]):
        i = j = 0
        for place in range(merged.distances.shape[1]):
            first = a.distances[query, i], a.indices[query, i]
            second = b.distances[query, j], b.indices[query, j]
            from_b = precedes(second[0], second[1], first[0], first[1])
            merged.distances[query, place], merged.indices[query, place] = second if from_b else first
            i += 1 - from_b
            j += from_b
