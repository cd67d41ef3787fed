"""The rows that an estimator is fitted to, and scikit-learn's answer for zero vectors under cosine.

A zero vector has no direction, so the jobs refuse it. To scikit-learn it is at distance 1 from every row,
which is how a text without a known word gets an answer. So where the queries are in memory, the zero vectors
in memory are left out of the search, and then put into its lists at that distance.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.sparse import issparse

from tileknn.jobs.estimators.kept import Lists, Searcher, SomeQueries, is_in_memory
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.kernels.running_pairs import Pairs
from tileknn.pipeline.radius.estimate import most_pairs, too_many_pairs
from tileknn.storage.rows import Array

T = TypeVar("T")

_ZERO_DISTANCE = 1.0


class _Directed(NamedTuple):
    """The training rows without their zero vectors."""

    searcher: Searcher
    zeros: Array  # The positions of those that are left out.

    def positions(self, indices: Array) -> Array:
        """The positions among all training rows of the searcher's rows at these indices."""
        return indices + (self.zeros - np.arange(len(self.zeros))).searchsorted(indices, "right")


class TrainingRows:
    """An estimator's training rows. Its searches take the options of `search`, and checked queries, with
    None for the rows themselves. A copy or a pickle has only the rows."""

    def __init__(self, values: Any, count: int) -> None:
        self.values, self._count, self._searcher = values, count, Searcher(values)

    def __reduce__(self) -> tuple[type["TrainingRows"], tuple[Any, int]]:
        return TrainingRows, (self.values, self._count)

    @cached_property
    def _directed(self) -> _Directed:
        is_zero = _is_zero(self.values)
        searcher = Searcher(self.values[~is_zero]) if is_zero.any() else self._searcher
        return _Directed(searcher, np.flatnonzero(is_zero))

    def _meets_zeros(self, queries: Any, options: dict[str, Any]) -> bool:
        if queries is not None and not is_in_memory(queries):
            return False
        is_cosine = Settings.parse("search", {"metric": options["metric"]}).metric == ("cosine",)
        return is_cosine and bool(len(self._directed.zeros) or _is_zero(queries).any())

    def nearest(self, queries: Any, options: dict[str, Any]) -> tuple[Array, Array]:
        """Find the distances and the indices of each query's k nearest rows."""
        if not self._meets_zeros(queries, options):
            return self._searcher.nearest(queries, options)
        (searcher, zeros), k = self._directed, options["k"]
        asked, listed = self.values if queries is None else queries, k + (queries is None)
        is_zero = _is_zero(asked)
        # Each list has room for the nearest rows with a direction, and then for the first zero vectors.
        shape = len(is_zero), listed + len(zeros[:listed])
        distances, indices = np.full(shape, np.inf), np.full(shape, -1)
        if (directed := min(listed, self._count - len(zeros))) and not is_zero.all():
            near, rows = searcher.nearest(_without(asked, is_zero), options | {"k": directed})
            distances[~is_zero, :directed], indices[~is_zero, :directed] = (
                near,
                self._directed.positions(rows),
            )
        distances[~is_zero, listed:], indices[~is_zero, listed:] = _ZERO_DISTANCE, zeros[:listed]
        distances[is_zero, :listed], indices[is_zero, :listed] = _ZERO_DISTANCE, np.arange(listed)
        if queries is None:
            distances[indices == np.arange(self._count)[:, None]] = np.inf
        order = np.lexsort((indices, distances))[:, :k]
        return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)

    def within(
        self,
        queries: Any,
        options: dict[str, Any],
        radius: Array,
        batch: SomeQueries,
        finish: Callable[[Lists], T],
    ) -> list[T]:
        """Find all training rows within the radius of a batch of the queries, and give what `finish` makes
        of each block's lists."""
        rows, whole = batch.rows, batch._replace(rows=slice(None))
        if is_in_memory(queries) and rows != slice(None):
            queries, batch = queries[rows], whole
        if not self._meets_zeros(queries, options):
            return self._searcher.within(queries, options, radius, batch, finish)
        (searcher, zeros), asked = self._directed, self.values[rows] if queries is None else queries
        is_zero, found = _is_zero(asked), []
        reaches = radius >= np.full(len(is_zero), _ZERO_DISTANCE)
        tied = (reaches & is_zero, np.arange(self._count)), (reaches & ~is_zero, zeros)
        count = sum(int(some.sum()) * len(others) for some, others in tied)
        if count > most_pairs(len(is_zero), self._count, batch.pair_limit):
            raise too_many_pairs(count, len(is_zero), float(radius.max()), "a radius below 1")
        for some, others in tied:
            positions = np.flatnonzero(some).repeat(len(others))
            found.append(
                Pairs(positions, np.tile(others, some.sum()), np.full(len(positions), _ZERO_DISTANCE))
            )
        if len(zeros) < self._count and not is_zero.all():
            own = radius[~is_zero] if radius.ndim else radius
            blocks = searcher.within(_without(asked, is_zero), options, own, whole, lambda one: one)
            lists = Lists.joined(blocks)
            positions = np.flatnonzero(~is_zero).repeat(np.diff(lists.offsets))
            found.append(Pairs(positions, self._directed.positions(lists.indices), lists.distances))
        if queries is None:
            found = [pairs.take(pairs.indices != pairs.queries + (rows.start or 0)) for pairs in found]
        return [finish(Lists.of(found, len(is_zero)))]


def _is_zero(rows: Any) -> Array:
    """Whether each row is a zero vector. Of rows that are not in memory, none is known to be one."""
    if issparse(rows):
        return np.asarray(np.diff(np.append(0, np.cumsum(rows.data != 0))[rows.indptr]) == 0)
    return np.asarray(~rows.any(axis=1)) if is_in_memory(rows) else np.zeros(0, bool)


def _without(rows: Any, is_zero: Array) -> Any:
    return rows[~is_zero] if is_zero.any() else rows
