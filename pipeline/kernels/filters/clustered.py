"""A filter for queries that lie in a few tight clusters, each of which gets a centering of its own.

A float filter misses a row by a share of its distance from the center. Between tight clusters that is more
than the distances within them. Near a cluster's own center it is far less, and other clusters' rows are far
enough to be dropped however coarse their codes are. The bounds hold for any centering and any queries, so
the clusters decide only the time.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.costs import BATCH_VALUES, FITTED_VALUES
from tileknn.pipeline.kernels.filters.interface import Filter
from tileknn.pipeline.kernels.filters.refine import Survivors
from tileknn.pipeline.kernels.metric import FilterBound, Metric
from tileknn.pipeline.kernels.plain import plain_scan
from tileknn.pipeline.kernels.rows import Floats, KernelRows, frozen
from tileknn.pipeline.kernels.running_topk import RunningTopK

# With more clusters, so few rows share a query's cluster that all of them may pass.
_MOST_CLUSTERS = 16
_FEWEST_QUERIES = 32  # For each cluster, since each has every row encoded anew.
_SAMPLED_QUERIES = 128
# Within so many of a query's limits of the center, 8 bits still tell its neighbors from other rows.
_LIMITS_FROM_CENTER = 4
_LOWER_HALF = 0xFFFFFFFF


def tight_clusters(
    queries: KernelRows, limits: Floats, metric: Metric, bound: FilterBound
) -> list[NDArray[np.intp]]:
    """The queries of each cluster, or no clusters unless there are several and most queries lie in them."""
    count, features = queries.values.shape
    size = min(count, _SAMPLED_QUERIES, FITTED_VALUES // (4 * features))
    # At random, since even steps could meet only one of the clusters whose rows take turns.
    asked = np.random.default_rng(0).choice(count, size, replace=False)
    sample = queries.take(asked)
    with np.errstate(over="ignore", under="ignore"):
        points = sample.values * sample.scales[:, None]
        apart = np.array([np.linalg.norm(points - point, bound.norm.order, axis=1) for point in points])
        is_near = apart <= _LIMITS_FROM_CENTER * bound.length(limits[asked])
    leaders, is_left = [], np.ones(size, bool)
    for _ in range(min(_MOST_CLUSTERS, count // _FEWEST_QUERIES)):
        followers = (is_near & is_left).sum(axis=1)
        if followers.max() < 2:
            break
        leaders.append(leader := followers.argmax())
        is_left &= ~is_near[leader]
    if len(leaders) < 2 or 2 * is_left.sum() > size:
        return []
    nearest = RunningTopK.start(count, 1, None)
    plain_scan(queries, sample.take(np.array(leaders)), frozen(np.arange(len(leaders))), metric, nearest)
    homes = nearest.result().indices[:, 0]
    return [np.flatnonzero(homes == home) for home in np.unique(homes)]


class ClusteredFilter:
    """Runs one filter for each cluster of queries. They share a scratch, so each loads its rows in turn."""

    def __init__(
        self, queries: KernelRows, clusters: list[NDArray[np.intp]], build: Callable[[KernelRows], Filter]
    ) -> None:
        self._filters = [(members, build(queries.take(members))) for members in clusters]
        self.name, self.panel_rows = self._filters[0][1].name, self._filters[0][1].panel_rows
        self._batch_panels = max(1, BATCH_VALUES // (self.panel_rows * queries.values.shape[1]))
        self._train: KernelRows | None = None

    def load(self, train: KernelRows) -> None:
        self._train = train

    def survivors(
        self, panels: NDArray[np.intp], limits: Floats, ties_lose: NDArray[np.bool_]
    ) -> Iterator[Survivors]:
        assert self._train is not None
        for start in range(0, len(panels), self._batch_panels):
            chosen = panels[start : start + self._batch_panels]
            places = (chosen[:, None] * self.panel_rows + np.arange(self.panel_rows)).ravel()
            # The last row stands in for those that the last panel lacks.
            rows = self._train.take(np.minimum(places, len(self._train.values) - 1))
            for members, own in self._filters:
                own.load(rows)
                for records in own.survivors(np.arange(len(chosen)), limits[members], ties_lose[members]):
                    heads = records[:, 0]
                    records[:, 0] = members[heads >> 32] << 32 | places[heads & _LOWER_HALF]
                    yield records
