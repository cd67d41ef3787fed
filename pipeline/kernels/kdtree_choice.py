"""Chooses the slabs that are searched by a KD-tree.

With few features the shapes alone can show that a tree pays. Otherwise it depends on how many directions
the rows use nearby. A sample estimates that, and if it is low, the tree is built and tried on a few queries.
After a refusal the tree rests, and longer each time in a row.
"""

import math

import numpy as np

from tileknn.pipeline.kernels import timing
from tileknn.pipeline.kernels.codegen.cpus import current_cpu
from tileknn.pipeline.kernels.collector import Collector
from tileknn.pipeline.kernels.costs import (
    NARROW_FEATURES,
    fits_tree,
    tree_row_nanoseconds,
    tree_visit_nanoseconds,
    tree_visits,
)
from tileknn.pipeline.kernels.kdtree import KDTreeSearch
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Integers, KernelRows, spaced
from tileknn.pipeline.kernels.running_topk import RunningTopK

_SAMPLE_ROWS, _PROBE_STEP, _COLUMNS_AT_ONCE = 512, 16, 64
_NEAR, _FAR = 2, 8  # Ranks of neighbors within the sample.
# A sample is taken only if the rest of the scan would take this many times as long.
_WORTH_A_SAMPLE = 50
# Rows of few directions blur a filter more than its estimate says, so a tree that comes near is kept.
_TRIAL_MARGIN = 2
# However many rows a radius holds, each costs as much on any path. Only the nodes around them count.
_K_OF_A_RADIUS = 8


class TreeChooser:
    """Searches those slabs of one scan for which a tree is the fastest path."""

    def __init__(self, queries: KernelRows, metric: Metric, best: Collector, *, has_limits: bool) -> None:
        """`has_limits` says whether the queries have met other rows before."""
        self._search, self._metric, self._best = KDTreeSearch(queries, metric), metric, best
        self._count, self._features = len(queries.values), int(queries.values.shape[1])
        self._k = best.k if isinstance(best, RunningTopK) else _K_OF_A_RADIUS
        self._dimension: float | None = None  # As long as trees win.
        self._resting = self._rest_slabs = 0
        self._filters_fail = False
        # In wider rows, a tree's first leaves cost as much as a filter's warm-up.
        self._warms_up = (
            isinstance(best, RunningTopK) and not has_limits and self._features <= NARROW_FEATURES
        )

    def add(self, train: KernelRows, numbers: Integers, rows_left: int, filters_fail: bool) -> bool:
        """Search the slab if a tree pays, and say whether it did. `rows_left` includes the slab's."""
        features, metric, rows = self._features, self._metric, len(numbers)
        warm_up = timing.warm_up(features, metric, self._k, rows) / rows if self._warms_up else 0
        self._warms_up = False

        def allowed_visits(dimension: float, margin: float = 1) -> float:
            scanning = self._scanning(dimension, filters_fail, warm_up / margin)
            spare = margin * (scanning - tree_row_nanoseconds(features) / self._count)
            return spare * rows / tree_visit_nanoseconds(features, metric, current_cpu().vector_bytes)

        def pays(dimension: float) -> bool:
            return tree_visits(dimension, self._k) < allowed_visits(dimension)

        if fits_tree(features, metric) and pays(features):
            return self._search.add(train, numbers, self._best)
        newly_failing, self._filters_fail = filters_fail and not self._filters_fail, filters_fail
        if self._resting and not newly_failing:
            self._resting -= 1
            return False
        if self._dimension is None:
            at_stake = self._scanning(features, filters_fail, warm_up) * self._count * max(rows, rows_left)
            if rows < _SAMPLE_ROWS or not pays(1) or at_stake < _WORTH_A_SAMPLE * timing.sample(features):
                return False
            self._dimension = intrinsic_dimension(train)
        if pays(self._dimension) and self._search.add(
            train, numbers, self._best, allowed_visits(self._dimension, _TRIAL_MARGIN)
        ):
            self._resting = self._rest_slabs = 0
            return True
        self._dimension, self._resting = None, self._rest_slabs
        self._rest_slabs = 3 * self._rest_slabs + 2
        return False

    def _scanning(self, dimension: float, filters_fail: bool, warm_up: float = 0) -> float:
        """The nanoseconds that a pair takes without a tree. `warm_up` is its share of a filter's."""
        features, metric = self._features, self._metric
        bound, plain = metric.definition.filter_bound, timing.plain(features, metric).pair
        if bound is None or filters_fail:
            return plain
        # 256 levels a feature tell few rows apart when the directions are few.
        blurred = 0.03**dimension * timing.survivor(features, metric, 8)
        return min(timing.tiles(features, bound.norm).per_pair(self._count) + blurred + warm_up, plain)


def intrinsic_dimension(rows: KernelRows) -> float:
    """Estimate d from a sample, where the rows within a distance grow in number as its d-th power."""
    sample, features = spaced(len(rows.values), _SAMPLE_ROWS), rows.values.shape[1]
    squares = np.zeros((len(sample[::_PROBE_STEP]), len(sample)))
    with np.errstate(all="ignore"):
        for start in range(0, features, _COLUMNS_AT_ONCE):
            values = rows.values[sample, start : start + _COLUMNS_AT_ONCE] * rows.scales[sample, None]
            values -= np.sort(values[::_PROBE_STEP], axis=0)[len(squares) // 2]
            lengths = np.vecdot(values, values)
            squares += lengths[::_PROBE_STEP, None] + lengths - 2 * values[::_PROBE_STEP] @ values.T
        squares.sort(axis=1)
        # Copies count as rows along a line, except those of a row so common that the filters drop them.
        growths = np.fmin(np.log(squares[:, _FAR] / squares[:, _NEAR]) / 2, math.log(_FAR / _NEAR))
        growth = np.where(squares[:, len(sample) // 2] > 0, growths, 0).mean()
        return float(np.clip(math.log(_FAR / _NEAR) / growth, 1, features))
