"""Keeps each row unless an earlier kept row is within a radius: the definition of `dedup`, in memory.

The first half of the rows is decided first. The second half then searches what was kept of it, and is decided
in the same way. So a row meets only kept rows, and very many copies of one cost one pair each.
"""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.costs import working_dtype
from tileknn.pipeline.kernels.distance import formula_of, pair_distance
from tileknn.pipeline.kernels.finds import NearestFinds
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Integers, contiguous
from tileknn.pipeline.kernels.sparse.distance import any_kernel_rows, sparse_distance
from tileknn.pipeline.kernels.tags import Tagger
from tileknn.pipeline.kernels.topk import TopK

if TYPE_CHECKING:
    from tileknn.storage.sparse_matrix import Matrix

_ONE_BY_ONE_ROWS = 256


def thin(rows: "Matrix", numbers: Integers, metric: Metric, nearest: TopK) -> set[str]:
    """Decide which rows are kept, and return the paths taken. `nearest` has each row's nearest earlier kept
    row so far, or else -1 and the least distance beyond the radius. Afterwards the rows with -1 are kept."""
    if len(rows) <= _ONE_BY_ONE_ROWS:
        points = any_kernel_rows(rows, working_dtype(rows.dtype, rows.dtype), metric)
        distance = (
            pair_distance(formula_of(metric)) if isinstance(rows, np.ndarray) else sparse_distance(metric)
        )
        numbers, kept = contiguous(numbers, numbers.dtype), np.empty(len(rows), np.int64)
        _one_by_one(distance)(points, numbers, float(metric.p), nearest, kept)
        return set()
    first, second = slice(len(rows) // 2), slice(len(rows) // 2, None)
    paths = thin(rows[first], numbers[first], metric, nearest.take(first))
    later = nearest.take(second)
    if len(kept := np.flatnonzero(nearest.indices[first, 0] < 0)):
        slabs = [(rows.take(kept, axis=0), numbers[kept])]
        paths |= meet(rows[second], int(numbers[second][0]), metric, later, slabs, len(kept))
    return paths | thin(rows[second], numbers[second], metric, later)


def meet(
    rows: "Matrix",
    first_number: int,
    metric: Metric,
    nearest: TopK,
    kept: Iterable[tuple["Matrix", Integers]],
    count: int,
) -> set[str]:
    """Bring `nearest` up to date with `count` earlier kept rows, which come with their numbers."""
    finds = NearestFinds(rows, metric, Tagger(), nearest, first_number)
    finds.scan(slice(None), kept, count)
    return finds.paths


@functools.cache
def _one_by_one(distance_of: Callable[..., float]) -> Callable[..., None]:
    @bare_kernel
    def one_by_one(rows: Any, numbers: Integers, p: float, nearest: TopK, kept: Integers) -> None:
        count = 0
        for row in range(len(numbers)):
            for place in range(count):
                distance = distance_of(rows, row, rows, kept[place], p)
                if distance < nearest.distances[row, 0]:  # A tie stays with the earlier row.
                    nearest.distances[row, 0], nearest.indices[row, 0] = distance, numbers[kept[place]]
            kept[count] = row
            count += nearest.indices[row, 0] < 0

    return one_by_one
