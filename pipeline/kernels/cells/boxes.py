"""Cells that are the leaves of a tree of cuts along single features, each bounded by its rows' box.

The proof is the KD-tree's. Every row of a node lies in the node's box, so in each feature it is at least as
far from the query as the box's nearest point is, and the metric claims to grow with each difference. A node
is ruled out only if the total to that point exceeds the limit's ceiling, so every tie is visited. The total
is not finished into a distance: the point need not be a row that the metric takes, such as one on the sphere.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.cells.partition import QUERY_BITS, Askers, PairFinder, Points
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.distance import pruning_formula
from tileknn.pipeline.kernels.formula import Formula
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Floats, Integers, frozen

_DEEPEST = 64
# A node's first child follows it. A leaf has no second child, which is written as 0.
_AXIS, _SECOND, _FIRST_CELL, _STOP_CELL = range(4)


@dataclass(frozen=True)
class Boxes:
    """A partition by cuts. A cell's bounds are its lowest values, and then its highest, negated."""

    nodes: Integers
    cuts: Floats  # A point goes to the second child if it is above its node's.

    @staticmethod
    def fitted(sample: Points, cells: int) -> "Boxes":
        """Fit cuts to a sample, for about that many cells and at most twice as many."""
        nodes, cuts = np.zeros((4 * cells, 4), np.int64), np.zeros(4 * cells)
        pending = np.empty((_DEEPEST + 2, 4), np.int64)
        used = _grow(sample.copy(), max(1, 3 * len(sample) // (2 * cells)), nodes, cuts, pending)
        return Boxes(nodes[:used].copy(), cuts[:used].copy())

    @property
    def count(self) -> int:
        return int(self.nodes[0, _STOP_CELL])

    def homes(self, points: Points) -> Integers:
        own, second = np.arange(len(self.nodes)), self.nodes[:, _SECOND]
        # A leaf is both of its own children, so that going down takes no branch.
        steps = np.stack([own + (second > 0), np.where(second, second, own), self.nodes[:, _AXIS]], axis=1)
        leaves = np.zeros(len(points), np.uint32)
        _descend(steps.astype(np.uint32), frozen(self.cuts), points, leaves)
        return self.nodes[:, _FIRST_CELL].take(leaves)

    def bounds(self, points: Points, cell: int) -> Floats:
        box = np.full(2 * points.shape[1], np.inf)
        _enclose(points, box)
        return box

    def pair_finder(self, bounds: Floats, askers: Askers, metric: Metric) -> PairFinder:
        nodes, boxes = frozen(self.nodes), np.empty((len(self.nodes), bounds.shape[1]))
        _enclose_nodes(nodes, frozen(bounds), boxes)
        # The points are unit vectors already, and a scale of 1 changes no bit.
        find = _pair_finder(pruning_formula(metric)._replace(unit=False))
        spare = np.empty((1, askers.points.shape[1])), np.empty(_DEEPEST + 2, np.int64)
        return functools.partial(find, nodes, boxes, askers, float(metric.p), *spare)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"nodes": self.nodes, "cuts": self.cuts}


@inlined
def _widest_cut(sample: Points, start: int, stop: int) -> tuple[int, float]:
    """The feature that strays most from its mean, and that mean: unlike a median, it parts tied values."""
    axis, cut, widest, share = 0, 0.0, -1.0, 1 / (stop - start)
    for feature in range(sample.shape[1]):
        mean = spread = 0.0
        for row in range(start, stop):
            mean += (sample[row, feature] - sample[start, feature]) * share
        mean += sample[start, feature]
        for row in range(start, stop):
            spread += abs(sample[row, feature] - mean) * share
        if spread > widest:
            axis, cut, widest = feature, mean, spread
    return axis, cut


@bare_kernel
def _grow(sample: Points, most_rows: int, nodes: Integers, cuts: Floats, pending: Integers) -> int:
    """Cut the sample until no leaf has more rows, as far as there is room. Returns the number of nodes."""
    pending[0, 0], pending[0, 1], pending[0, 2], pending[0, 3] = 0, len(sample), 0, -1
    top, used, cells = 1, 0, 0
    while top:
        top -= 1
        start, stop, depth, parent = pending[top, 0], pending[top, 1], pending[top, 2], pending[top, 3]
        node, used, middle = used, used + 1, start
        if parent >= 0:
            nodes[parent, _SECOND] = node
        nodes[node, _FIRST_CELL] = cells
        if stop - start > most_rows and depth < _DEEPEST and used + top + 2 <= len(nodes):
            axis, cut = _widest_cut(sample, start, stop)
            nodes[node, _AXIS], cuts[node] = axis, cut
            for row in range(start, stop):
                if sample[row, axis] <= cut:
                    for feature in range(sample.shape[1]):
                        moved = sample[row, feature]
                        sample[row, feature], sample[middle, feature] = sample[middle, feature], moved
                    middle += 1
        if start < middle < stop:
            pending[top, 0], pending[top, 1], pending[top, 2], pending[top, 3] = middle, stop, depth + 1, node
            top += 1
            pending[top, 0], pending[top, 1], pending[top, 2], pending[top, 3] = start, middle, depth + 1, -1
            top += 1
        else:
            cells += 1
    for node in range(used - 1, -1, -1):
        second = nodes[node, _SECOND]
        nodes[node, _STOP_CELL] = nodes[second, _STOP_CELL] if second else nodes[node, _FIRST_CELL] + 1
    return used


@bare_kernel
def _descend(steps: NDArray[np.uint32], cuts: Floats, points: Points, at: NDArray[np.uint32]) -> None:
    # Many points go down a level at a time, so that their waits overlap.
    for first in range(0, len(points), 32):
        moved = 1
        while moved:
            moved = 0
            for row in range(np.uint64(first), np.uint64(min(first + 32, len(points)))):
                node = at[row]
                at[row] = steps[node, np.uint64(points[row, steps[node, 2]] > cuts[node])]
                moved += at[row] != node


@bare_kernel
def _enclose(points: Points, box: Floats) -> None:
    features = points.shape[1]
    for row in range(len(points)):
        for feature in range(features):
            box[feature] = min(box[feature], points[row, feature])
            box[features + feature] = min(box[features + feature], -points[row, feature])


@bare_kernel
def _enclose_nodes(nodes: Integers, bounds: Floats, boxes: Floats) -> None:
    for node in range(len(nodes) - 1, -1, -1):
        second, cell = nodes[node, _SECOND], nodes[node, _FIRST_CELL]
        for side in range(bounds.shape[1]):
            boxes[node, side] = (
                min(boxes[node + 1, side], boxes[second, side]) if second else bounds[cell, side]
            )


@functools.cache
def _pair_finder(formula: Formula) -> Callable[..., int]:
    totals, ceiling = formula.totals(1), formula.ceiling

    @bare_kernel
    def find_pairs(
        nodes: Integers,
        boxes: Floats,
        askers: Askers,
        p: float,
        corner: Floats,
        pending: Integers,
        limits: Floats,
        first_cell: int,
        stop_cell: int,
        pairs: Integers,
    ) -> int:
        points, features, found = askers.points, askers.points.shape[1], 0
        for query in range(len(points)):
            reach = ceiling(limits[query], p) * (1 + 2.0**-29)
            searched, searched_stop = askers.first[query], askers.stop[query]
            pending[0], top = 0, 1
            while top:
                top -= 1
                node = pending[top]
                first, stop = nodes[node, _FIRST_CELL], nodes[node, _STOP_CELL]
                is_empty, is_searched = boxes[node, 0] == np.inf, searched <= first < stop <= searched_stop
                if is_empty or is_searched or stop <= first_cell or stop_cell <= first:
                    continue
                # Around its home, no box would rule anything out.
                if not first <= askers.homes[query] < stop:
                    for feature in range(features):
                        low, high = boxes[node, feature], -boxes[node, features + feature]
                        corner[0, feature] = min(max(points[query, feature], low), high)
                    # This formula reads no scales, so any array stands in for them.
                    if totals(points, limits, query, corner, limits, 0, p, 1.0)[0] > reach:
                        continue
                if nodes[node, _SECOND]:
                    pending[top], pending[top + 1] = nodes[node, _SECOND], node + 1
                    top += 2
                elif found == len(pairs):
                    return found + 1
                else:
                    pairs[found] = first << QUERY_BITS | query
                    found += 1
        return found

    return find_pairs
