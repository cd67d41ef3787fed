"""Keeps each row unless an earlier kept row is within a radius: the definition of `dedup`, in memory.

The first half of the rows is decided first. The second half then searches what was kept of it, and is decided
in the same way. So a row meets only kept rows, and very many copies of one cost one pair each.
"""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tileknn.pipeline.kernels.cells.visits import visit_own_groups
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.costs import working_dtype
from tileknn.pipeline.kernels.distance import formula_of, pair_distance
from tileknn.pipeline.kernels.finds import NearestFinds
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Integers, contiguous
from tileknn.pipeline.kernels.sparse.distance import any_kernel_rows, sparse_distance
from tileknn.pipeline.kernels.substrings import SUBSTRINGS, thin_by_substrings
from tileknn.pipeline.kernels.tags import Tagger
from tileknn.pipeline.kernels.topk import TopK

if TYPE_CHECKING:
    from tileknn.storage.sparse_matrix import Matrix

_ONE_BY_ONE_ROWS = 256


def thin(
    rows: "Matrix", numbers: Integers, groups: Integers | None, metric: Metric, nearest: TopK
) -> set[str]:
    """Decide which rows are kept, and return the paths taken. `nearest` has each row's nearest earlier kept
    row so far, or else -1 and the least distance beyond the radius. Afterwards the rows with -1 are kept.
    With `groups`, a row meets only those of its own."""
    is_dense, numbers = isinstance(rows, np.ndarray), contiguous(numbers, numbers.dtype)
    dtype = working_dtype(rows.dtype, rows.dtype)
    if len(rows) <= _ONE_BY_ONE_ROWS:
        distance = pair_distance(formula_of(metric)) if is_dense else sparse_distance(metric)
        own = np.zeros(len(rows), np.int64) if groups is None else groups.astype(np.int64)
        points, kept = any_kernel_rows(rows, dtype, metric), np.empty(len(rows), np.int64)
        _one_by_one(distance)(points, numbers, own, float(metric.p), nearest, kept)
        return set()
    if isinstance(rows, np.ndarray) and groups is None and thin_by_substrings(rows, numbers, metric, nearest):
        return {SUBSTRINGS}
    first, second = slice(len(rows) // 2), slice(len(rows) // 2, None)
    paths = thin(rows[first], numbers[first], _of(groups, first), metric, nearest.take(first))
    later = nearest.take(second)
    if len(kept := np.flatnonzero(nearest.indices[first, 0] < 0)):
        slabs = [(rows.take(kept, axis=0), numbers[kept], _of(groups, kept))]
        paths |= meet(
            rows[second], int(numbers[second][0]), _of(groups, second), metric, later, slabs, len(kept)
        )
    return paths | thin(rows[second], numbers[second], _of(groups, second), metric, later)


def _of(groups: Integers | None, which: Integers | slice) -> Integers | None:
    return None if groups is None else groups[which]


def meet(
    rows: "Matrix",
    first_number: int,
    groups: Integers | None,
    metric: Metric,
    nearest: TopK,
    kept: Iterable[tuple["Matrix", Integers, Integers | None]],
    count: int,
) -> set[str]:
    """Bring `nearest` up to date with `count` earlier kept rows, which come with their numbers and groups."""
    finds = NearestFinds(rows, metric, Tagger(), nearest, first_number)
    if groups is None:
        finds.scan(slice(None), (slab[:2] for slab in kept), count)
    else:
        visit_own_groups(finds, groups, kept)
    return finds.paths


@functools.cache
def _one_by_one(distance_of: Callable[..., float]) -> Callable[..., None]:
    @bare_kernel
    def one_by_one(
        rows: Any, numbers: Integers, groups: Integers, p: float, nearest: TopK, kept: Integers
    ) -> None:
        count = 0
        for row in range(len(numbers)):
            for place in range(count):
                if groups[kept[place]] != groups[row]:
                    continue
                distance = distance_of(rows, row, rows, kept[place], p)
                if distance < nearest.distances[row, 0]:  # A tie stays with the earlier row.
                    nearest.distances[row, 0], nearest.indices[row, 0] = distance, numbers[kept[place]]
            kept[count] = row
            count += nearest.indices[row, 0] < 0

    return one_by_one
