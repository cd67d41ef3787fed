"""The search of a KD-tree for near queries that have found nothing yet, a group of them at a time.

Going depth first, each step waits for the one before it. But near queries have about the same k-th distance.
So a group takes the largest of the group before it as a guess, and collects all rows within that, in steps
that do not depend on each other. Boxes and rows are ruled out by the bound that `kdtree` proves, so no row
within the guess is missed. A query whose k-th row is within the guess therefore has its exact neighbors. Any
other, and any that meets more nodes or rows than it has room for, starts again depth first.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.columns import (
    BOX_LANES,
    ROW_LANES,
    boxes_within,
    rank_totals,
    ranked_part,
    row_totals,
)
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.codegen.scalars import bit_count, lowest_bit, prefetch
from tileknn.pipeline.kernels.codegen.sums import LANES
from tileknn.pipeline.kernels.collector import admit
from tileknn.pipeline.kernels.costs import MOST_WITHOUT_QUEUE
from tileknn.pipeline.kernels.distance import formula_of, pruning_formula
from tileknn.pipeline.kernels.formula import Formula
from tileknn.pipeline.kernels.kdtree import Descent, depth_first, leaf_distance, slack_of
from tileknn.pipeline.kernels.kdtree_build import CHILDREN, FIRST_CHILD, START, STOP, KDTree
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Floats, Integers, KernelRows, Positions, frozen
from tileknn.pipeline.kernels.running_topk import RunningTopK, merge_queue
from tileknn.pipeline.kernels.scratch import aligned
from tileknn.pipeline.kernels.topk import TopK, precedes

_GROUP_BITS = 5
_GROUP = 2**_GROUP_BITS
_MOST_VISITS = 256 * _GROUP
# So many of a mask's bits are taken whether set or not, which spares a branch that is hard to predict.
_CHILDREN_AT_ONCE, _ROWS_AT_ONCE = 2, 8
_FETCHED = 512
_LONGEST_REST = 31  # The groups that go depth first after guesses have kept failing.
_ONE, _VISITS_AHEAD = np.uint64(1), np.uint64(16)


class _Group(NamedTuple):
    """The working arrays of a group of queries."""

    queries: KernelRows
    best: RunningTopK
    points: Floats  # The queries times their scales.
    visits: Integers  # Each is `node << _GROUP_BITS | query`.
    counts: Integers  # Of each query's rows. Beyond `ROW_LANES`, some had no room.
    totals: Floats  # Those rows' totals,
    places: Integers  # and their places in the order of the leaves.
    ranks: NDArray[np.int32]
    by_rank: NDArray[np.uint8]  # For each query, where in its list the row of each rank is.
    fetched: Positions  # Leaves that are in cache, by the low bits of their numbers.
    unanswered: Positions


def sweep_tree(
    queries: KernelRows, order: Positions, own: Integers | None, tree: KDTree, metric: Metric, top: TopK
) -> int:
    """Fill `top` with each query's nearest rows, without the one that `own` names for it. In `order`, near
    queries should follow each other. Returns the number of queries that a guess has served."""
    features, listed = queries.values.shape[1], (_GROUP, ROW_LANES + _ROWS_AT_ONCE)
    group = _Group(
        KernelRows(np.empty((_GROUP, features), queries.values.dtype), np.ones(_GROUP)),
        RunningTopK.start(_GROUP, top.indices.shape[1] + (own is not None), None),
        np.empty((_GROUP, features)),
        np.empty(_MOST_VISITS + 2 * BOX_LANES, np.int64),
        np.empty(_GROUP, np.int64),
        aligned(listed, np.float64),
        aligned(listed, np.int64),
        aligned((ROW_LANES,), np.int32),
        np.empty((_GROUP, ROW_LANES), np.uint8),
        np.zeros(_FETCHED, np.uint64),
        np.empty(_GROUP, np.uint64),
    )
    sweep, descent = _sweeper(formula_of(metric), pruning_formula(metric)), Descent.start(tree, 0)
    own = np.empty(0, np.int64) if own is None else own
    return sweep(queries, order, frozen(own), tree, float(metric.p), top, group, descent)


@functools.cache
def _collector(bound: Formula, unit: bool) -> Callable[..., bool]:
    rows_within = row_totals(bound.terms, bound.combine, unit)
    children_within = boxes_within(bound.terms, bound.combine)

    @inlined
    def collect(tree: KDTree, group: _Group, size: int, p: float, ceiling: float, totals: Floats) -> bool:
        """List each query's rows under the ceiling, breadth first. Says whether the visits had room."""
        nodes, visits, features = tree.nodes, group.visits, group.points.shape[1]
        for query in range(size):
            visits[query], group.counts[query] = query, 0
        done, end = np.uint64(0), np.uint64(size)
        while done < end <= _MOST_VISITS:
            node, member = np.uint64(visits[done] >> _GROUP_BITS), np.uint64(visits[done] & _GROUP - 1)
            point, done = group.points[member], done + _ONE
            _fetch_leaf(tree, group, np.uint64(visits[min(done + _VISITS_AHEAD, end - _ONE)] >> _GROUP_BITS))
            if nodes[node, CHILDREN]:
                first, children = nodes[node, FIRST_CHILD], nodes[node, CHILDREN]
                mask = children_within(point, tree.boxes, 2 * first * features, children, p, ceiling)
                at, end = end, end + np.uint64(bit_count(mask))
                while True:
                    for _ in range(_CHILDREN_AT_ONCE):
                        visits[at] = first + lowest_bit(mask) << _GROUP_BITS | np.int64(member)
                        at, mask = at + _ONE, mask & mask - 1
                    if not mask:
                        break
                continue
            start, rows = nodes[node, START], nodes[node, STOP] - nodes[node, START]
            mask = rows_within(
                point, tree.leaves, start * features, rows, tree.scales, start, p, ceiling, totals
            )
            mask &= ~(-2 << min(rows, ROW_LANES) - 1)
            at = np.uint64(group.counts[member])
            group.counts[member] = count = np.int64(at) + (bit_count(mask) if rows <= ROW_LANES else rows)
            while count <= ROW_LANES:
                for _ in range(_ROWS_AT_ONCE):
                    lane = lowest_bit(mask) & ROW_LANES - 1
                    group.totals[member, at], group.places[member, at] = totals[np.uint64(lane)], start + lane
                    at, mask = at + _ONE, mask & mask - 1
                if not mask:
                    break
        return bool(done == end)

    return collect


@inlined
def _fetch_leaf(tree: KDTree, group: _Group, node: np.uint64) -> None:
    """Ask for all that a leaf has in memory, unless that was done a short while ago."""
    if group.fetched[node % np.uint64(_FETCHED)] != node:
        group.fetched[node % np.uint64(_FETCHED)] = node
        start, features = tree.nodes[node, START], group.points.shape[1]
        rows = 0 if tree.nodes[node, CHILDREN] else min(tree.nodes[node, STOP] - start, ROW_LANES)
        for byte in range(0, rows * features * tree.leaves.itemsize, 64):
            prefetch(tree.leaves, start * features, byte)
        for byte in range(0, rows * 8, 64):
            prefetch(tree.numbers, start, byte)
            prefetch(tree.order, start, byte)


@inlined
def _rank(tree: KDTree, group: _Group, member: int, read: int) -> None:
    """Fill a query's `by_rank`, and ask for the first so many of its rows, which will be `read`."""
    train, count, by_rank = tree.rows, group.counts[member], group.by_rank[member]
    rank_totals(group.totals[member], count, group.ranks)
    for listed in range(np.uint64(count)):
        by_rank[np.uint32(group.ranks[listed])] = listed
    for rank in range(read):
        row = tree.order[np.uint64(group.places[member, by_rank[rank]])]
        prefetch(train.values, row, 0)
        prefetch(train.values, row, train.values.strides[0] - 1)


@functools.cache
def _chooser(formula: Formula, bound: Formula) -> Callable[..., None]:
    distance_of, ceiling_of = leaf_distance(formula, bound), bound.ceiling

    @inlined
    def choose(tree: KDTree, p: float, group: _Group, query: int) -> None:
        """Make a query's top k of its ranked rows. Ranks are rough, so each row's order is checked."""
        queries, best, member = group.queries, group.best, np.uint64(query)
        features, k = group.points.shape[1], np.uint64(best.k)
        distances, indices = best.distances[member], best.indices[member]
        farthest, its_number = -np.inf, -1
        for rank in range(np.uint64(group.counts[member])):
            listed = group.by_rank[member, rank]
            total, place = group.totals[member, listed], np.uint64(group.places[member, listed])
            if rank >= k and ranked_part(total) > ceiling_of(distances[k - _ONE], p) * slack_of(features):
                break  # So are all later totals.
            distance = distance_of(total, queries, member, tree.rows, tree.order[place], p)
            number = tree.numbers[place]
            if rank < k and precedes(farthest, its_number, distance, number):
                distances[rank], indices[rank] = farthest, its_number = distance, number
            else:
                admit(best, query, distance, number)

    return choose


@inlined
def _take_in(queries: KernelRows, places: Positions, group: _Group, unit: bool) -> None:
    """Make the queries at these places the group's."""
    for member in range(len(places)):
        group.queries.scales[member] = scale = queries.scales[places[member]] if unit else 1.0
        for feature in range(group.points.shape[1]):
            group.queries.values[member, feature] = value = queries.values[places[member], feature]
            group.points[member, feature] = value * scale


@inlined
def _fetch_query(queries: KernelRows, own: Integers, top: TopK, place: np.uint64) -> None:
    """Ask for a query, and for where its neighbors go."""
    prefetch(queries.values, place, 0)
    prefetch(queries.values, place, queries.values.strides[0] - 1)
    prefetch(own, place, 0)
    for byte in (0, top.indices.strides[0] // 2, top.indices.strides[0] - 1):
        prefetch(top.distances, place, byte)
        prefetch(top.indices, place, byte)


@inlined
def _hand_over(best: RunningTopK, member: int, own: Integers, top: TopK, place: np.uint64) -> None:
    """Copy a query's neighbors to its place in `top`, without its own row."""
    if best.queued[member]:
        merge_queue(best, member)
    distances, indices = best.distances[member], best.indices[member]
    itself, passed = own[place] if len(own) else -1, np.uint64(0)
    for rank in range(np.uint64(top.indices.shape[1])):
        passed |= np.uint64(indices[rank] == itself)
        top.distances[place, rank] = distances[rank + passed]
        top.indices[place, rank] = indices[rank + passed]


@inlined
def _forget(best: RunningTopK, member: int) -> None:
    for place in range(np.uint64(best.distances.shape[1])):
        best.distances[np.uint64(member), place], best.indices[np.uint64(member), place] = np.inf, -1


@functools.cache
def _sweeper(formula: Formula, bound: Formula) -> Callable[..., int]:
    collect, choose = _collector(bound, formula.unit), _chooser(formula, bound)
    search, ceiling_of = depth_first(formula, bound), bound.ceiling
    own_terms, unit = bound == formula, formula.unit

    @bare_kernel
    def sweep(
        queries: KernelRows,
        order: Positions,
        own: Integers,
        tree: KDTree,
        p: float,
        top: TopK,
        group: _Group,
        descent: Descent,
    ) -> int:
        best, features, k = group.best, group.points.shape[1], group.best.k
        read = 1 if own_terms and features < LANES else k  # A total of 0 is always worked out again.
        guess, served, resting, rest = np.inf, 0, 0, 0
        for first in range(0, len(order), _GROUP):
            places = order[first : first + _GROUP]
            size, unanswered, reach = len(places), 0, ceiling_of(guess, p) * slack_of(features)
            _take_in(queries, places, group, unit)
            # For a larger k, a guess would too often take in more rows than can be ranked.
            is_tried = not resting and reach < np.inf and k <= MOST_WITHOUT_QUEUE
            is_collected = is_tried and collect(tree, group, size, p, reach, descent.totals)
            for member in range(size):
                if is_collected and k <= group.counts[member] <= ROW_LANES:
                    _rank(tree, group, member, read)
                else:
                    group.counts[member] = 0
            for member in range(size):
                _fetch_query(queries, own, top, order[min(first + _GROUP + member, len(order) - 1)])
                _forget(best, member)
                choose(tree, p, group, member)
                if not (group.counts[member] and best.distances[member, k - 1] <= guess):
                    _forget(best, member)
                    group.unanswered[unanswered], unanswered = member, unanswered + 1
            if unanswered:
                search(group.queries, group.unanswered[:unanswered], tree, p, best, np.inf, descent)
            served, guess, resting = served + size - unanswered, -np.inf, max(0, resting - 1)
            if is_tried:
                resting, rest = (rest, min(2 * rest + 1, _LONGEST_REST)) if 2 * unanswered > size else (0, 0)
            for member in range(size):
                _hand_over(best, member, own, top, places[member])
                guess = max(guess, best.distances[member, k - 1])
        return served

    return sweep
