"""The search of a KD-tree over one slab, for rows of few features or of low intrinsic dimension.

Every row of a node lies in the node's box, so in each feature it is at least as far from the query as the
box's nearest point is, and a total grows with each difference. The tree combines its terms in an order of
its own. For n terms of one sign that changes a total by less than a share n 2^-52, and a term that is not
quite monotonic changes it by less than 2^-30. A box or a row is skipped only if its total exceeds the
ceiling of the k-th distance by more than both, so every tie is visited.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.columns import (
    BOX_LANES,
    ROW_LANES,
    box_keys,
    row_totals,
    smallest,
    take_nearest,
    within,
)
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.codegen.scalars import bit_count, lowest_bit, prefetch
from tileknn.pipeline.kernels.codegen.sums import LANES
from tileknn.pipeline.kernels.collector import Collector, admit, is_own
from tileknn.pipeline.kernels.distance import formula_of, pruning_formula
from tileknn.pipeline.kernels.formula import Formula
from tileknn.pipeline.kernels.kdtree_build import (
    CHILDREN,
    DEEPEST,
    FIRST_CHILD,
    START,
    STOP,
    KDTree,
    build_tree,
    tree_order,
)
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Floats, Integers, KernelRows, Positions, spaced
from tileknn.pipeline.kernels.scratch import aligned

KD_TREE = "KD-tree"
_TRIAL_QUERIES = 48
_QUERIES_AHEAD = 2


class KDTreeSearch:
    """Searches for one block of queries, building a tree for each slab."""

    def __init__(self, queries: KernelRows, metric: Metric) -> None:
        self._queries, self._metric = queries, metric
        self._order: Positions | None = None

    def add(self, train: KernelRows, numbers: Integers, best: Collector, most_visits: float = np.inf) -> bool:
        """Search the slab, unless a trial shows that a query visits more nodes than that, on average."""
        queries, metric, unit = self._queries, self._metric, self._metric.definition.unit_rows
        tree = build_tree(train, numbers, unit, best.most_copies, best.tags.mask)
        if most_visits < np.inf:
            tried = spaced(len(queries.values), _TRIAL_QUERIES).astype(np.uint64)
            with best.restoring(tried):
                visits = search_tree(queries, tried, tree, metric, best, most_visits * len(tried))
            if visits > most_visits * len(tried):
                return False
        if self._order is None:
            own = _are_the_same(queries.values, train.values)
            self._order = tree.order if own else tree_order(queries, unit)
        search_tree(queries, self._order, tree, metric, best)
        return True


def search_tree(
    queries: KernelRows,
    order: Positions,
    tree: KDTree,
    metric: Metric,
    best: Collector,
    most_visits: float = np.inf,
) -> int:
    """Search the tree for the queries that `order` lists. Returns how many nodes they visited."""
    search = depth_first(formula_of(metric), pruning_formula(metric))
    return search(
        queries, order, tree, float(metric.p), best, most_visits, Descent.start(tree, best.tags.mask)
    )


class Descent(NamedTuple):
    """The working arrays of a search that goes depth first."""

    node_tags: Integers
    point: Floats
    totals: Floats
    path: Integers
    keys: Integers

    @staticmethod
    def start(tree: KDTree, tag_mask: int) -> "Descent":
        point, totals = np.empty(tree.rows.values.shape[1]), aligned((ROW_LANES,), np.float64)
        path, keys = np.empty(DEEPEST, np.int64), aligned((DEEPEST, BOX_LANES), np.int64)
        return Descent(_node_tags(tree, tag_mask), point, totals, path, keys)


@inlined
def slack_of(features: int) -> float:
    """The factor by which a total must exceed a ceiling for its box or row to be skipped."""
    return 1 + 2.0**-29 + features * 2.0**-51


def _node_tags(tree: KDTree, tag_mask: int) -> Integers:
    """For each node, the tag that all its rows share, or -1. Without tags the array is empty."""
    if not tag_mask:
        return np.empty(0, np.int64)
    tags, first, last = tree.numbers & tag_mask, tree.nodes[:, START], tree.nodes[:, STOP] - 1
    changes = np.append(0, np.cumsum(tags[1:] != tags[:-1]))
    return np.where(changes[first] == changes[last], tags[first], -1)


def _are_the_same(a: NDArray[np.generic], b: NDArray[np.generic]) -> bool:
    """Whether two arrays look equal in a sample. A mistake only changes the order of the queries."""
    sample = spaced(len(a), 16)
    return a.shape == b.shape and np.array_equal(a[sample], b[sample])


@functools.cache
def leaf_distance(formula: Formula, bound: Formula) -> Callable[..., float]:
    """A function for kernels, which gives a pair's true distance from the total that a leaf has given it."""
    true_totals, finish, own_terms = formula.totals(1), formula.finish, bound == formula

    @inlined
    def distance(total: float, a: KernelRows, i: int, b: KernelRows, j: int, p: float) -> float:
        if not own_terms or a.values.shape[1] >= LANES:  # Then the leaf has other terms, or another order.
            total = true_totals(a.values, a.scales, i, b.values, b.scales, j, p, 1.0)[0]
        return finish(total, a, i, b, j, p)

    return distance


@functools.cache
def depth_first(formula: Formula, bound: Formula) -> Callable[..., int]:
    distance_of, unit = leaf_distance(formula, bound), formula.unit
    rows_within = row_totals(bound.terms, bound.combine, unit)
    measure_boxes = box_keys(bound.terms, bound.combine)
    ceiling_of, own_terms = bound.ceiling, bound == formula

    @bare_kernel
    def search(
        queries: KernelRows,
        order: Positions,
        tree: KDTree,
        p: float,
        best: Collector,
        most_visits: float,
        descent: Descent,
    ) -> int:
        """Search depth first, nearest child first. Returns the visits, and stops after `most_visits`."""
        node_tags, point, totals, path, keys = descent
        train, nodes, features, last, visits = tree.rows, tree.nodes, len(point), np.uint64(best.k - 1), 0
        slack, exact = slack_of(features), own_terms and features < LANES
        for place in range(len(order)):
            if visits > most_visits:
                break
            query, ahead = order[place], order[min(place + _QUERIES_AHEAD, len(order) - 1)]
            for byte in range(0, 128, 64):
                prefetch(queries.values, ahead, byte)
                prefetch(best.distances, ahead, byte)
                prefetch(best.indices, ahead, byte)
            for feature in range(features):
                point[feature] = queries.values[query, feature] * (queries.scales[query] if unit else 1.0)
            ceiling = ceiling_of(best.distances[query, last], p) * slack
            node, level = np.uint64(0), -1
            while True:
                visits += 1
                if best.tags.mask and node_tags[node] == best.tags.own[query]:
                    pass
                elif nodes[node, CHILDREN]:
                    level += 1
                    path[np.uint64(level)] = first = nodes[node, FIRST_CHILD]
                    measure_boxes(
                        point, tree.boxes, 2 * first * features, nodes[node, CHILDREN], p, keys, level
                    )
                else:
                    start, stop = nodes[node, START], nodes[node, STOP]
                    first = start
                    while first < stop:
                        for byte in range(0, 6 * 64, 64):
                            prefetch(tree.numbers, first, byte)
                            if not exact:
                                prefetch(tree.order, first, byte)
                        at = start * features + first - start
                        mask = rows_within(
                            point, tree.leaves, at, stop - start, tree.scales, first, p, ceiling, totals
                        )
                        mask &= ~(-2 << min(stop - first, ROW_LANES) - 1)
                        unchecked = mask if best.tags.mask else 0
                        while unchecked:
                            lane = lowest_bit(unchecked)
                            unchecked &= unchecked - 1
                            mask ^= is_own(best, query, tree.numbers[np.uint64(first + lane)]) << lane
                        while mask:
                            # Of many rows the nearest go first, and the new limit drops the others.
                            batch = smallest(totals, mask, best.k) if bit_count(mask) > best.k + 4 else mask
                            mask ^= batch
                            unread = 0 if exact else batch
                            while unread:
                                row = tree.order[np.uint64(first + lowest_bit(unread))]
                                unread &= unread - 1
                                prefetch(train.values, row, 0)
                                prefetch(train.values, row, 64)
                            while batch:
                                lane = lowest_bit(batch)
                                batch &= batch - 1
                                met, total = np.uint64(first + lane), totals[np.uint64(lane)]
                                distance = distance_of(total, queries, query, train, tree.order[met], p)
                                admit(best, int(np.int64(query)), distance, tree.numbers[met])
                            ceiling = ceiling_of(best.distances[query, last], p) * slack
                            if mask:
                                mask &= within(totals, ceiling)
                        visits += first > start
                        first += ROW_LANES
                lane = 0
                while level >= 0:
                    total, lane = take_nearest(keys, level)
                    if total <= ceiling:
                        break
                    level -= 1
                if level < 0:
                    break
                node = np.uint64(path[np.uint64(level)] + lane)
        return visits

    return search
