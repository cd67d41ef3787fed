"""Sorts the rows of a slab into nested boxes, in the layout that `codegen/columns` reads.

A node has up to 16 children, which come from halving its rows again and again. Only positions move while
it is built, so wide rows cost little more than narrow ones. The splits decide the speed and nothing else:
each box is measured afterwards from the rows that it holds.
"""

import functools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.columns import BOX_LANES, ROW_LANES
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined, shared
from tileknn.pipeline.kernels.codegen.scalars import prefetch
from tileknn.pipeline.kernels.rows import Floats, Integers, KernelRows, Positions, frozen

DEEPEST = 32
# The columns of `nodes`. The children of a node follow each other, and a leaf has none.
START, STOP, FIRST_CHILD, CHILDREN, _DEPTH = range(5)
_ROWS_PER_NODE = 16  # At least, on average; a lopsided tree that runs out of nodes keeps larger leaves.
_TOP_NODES = 1 + BOX_LANES
_SAMPLE_ROWS, _OUT_OF_ORDER = 16, 3
# A node of this many rows seldom has more leaves than it has room for.
_TWIG_ROWS = 9 * ROW_LANES


class KDTree(NamedTuple):
    """A slab's rows in the order of the leaves, and the range of them and the box that each node has."""

    rows: KernelRows  # As they were given.
    order: Positions
    nodes: Integers  # The first is the root, which is never a leaf.
    numbers: Integers  # In the order of the leaves, as are the scales.
    scales: Floats
    leaves: NDArray[Any]  # A block of rows for each leaf, from its start × features.
    boxes: Floats  # A block of boxes for each other node, from its first child × 2 × features.


# Runs independent tasks to their end, in any order or side by side.
TaskRunner = Callable[[Iterable[Callable[[], object]]], None]


def tree_order(rows: KernelRows, unit: bool) -> Positions:
    """The rows in the order of a tree's leaves. Searched so, each finds in cache what the one before read."""
    count = len(rows.values)
    order, nodes = _root(count)
    _splitter(rows, frozen(np.arange(count)), unit, count, 0)(order, nodes, 0, 1, False)
    return order


def build_tree(
    rows: KernelRows,
    numbers: Integers,
    unit: bool,
    most_copies: int,
    tag_mask: int = 0,
    run: TaskRunner | None = None,
) -> KDTree:
    """Sort rows into a tree. Where identical rows fill a leaf, it holds only those that can be among the
    first `most_copies` that a query may meet. With `run`, each branch of the root is built by a task."""
    count, features = rows.values.shape
    order, nodes = _root(count)
    used = _splitter(rows, numbers, unit, most_copies, tag_mask)(order, nodes, 0, 1, run is not None)
    tree = KDTree(
        rows,
        order,
        nodes if run else nodes[:used],
        np.zeros(count, np.int64),
        np.ones(count * unit + ROW_LANES),
        np.zeros(count * features + ROW_LANES, rows.values.dtype),
        np.zeros(2 * (len(nodes) if run else used) * features + BOX_LANES),
    )
    fill = _filler(unit)

    def build_branch(node: int) -> None:
        """Build one branch of the root. Its nodes go to a range of their own, which follows from its rows."""
        start, stop = nodes[node, [START, STOP]].tolist()
        first, last = (_TOP_NODES + row // _ROWS_PER_NODE for row in (start, stop))
        # Its rows lie all over the slab. Copied together, they stay in cache from one split to the next.
        own = order[start:stop].astype(np.int64)
        near, order[start:stop] = (rows.take(own), frozen(numbers.take(own))), np.arange(stop - start)
        end = _splitter(*near, unit, most_copies, tag_mask)(order, nodes[:last], node, first, False)
        fill(*near, tree, first, end)
        fill(*near, tree, node, node + 1)
        order[start:stop] = own.take(order[start:stop].view(np.int64))

    if run is not None:
        run(partial(build_branch, node) for node in range(1, used))
    fill(rows, numbers, tree, 0, 1 if run else used)
    return tree


def _root(count: int) -> tuple[Positions, Integers]:
    """The `order` and the `nodes` of a tree that has only its root so far."""
    nodes = np.zeros((_TOP_NODES + count // _ROWS_PER_NODE, 5), np.int64)
    nodes[0, STOP] = count
    return np.arange(count, dtype=np.uint64), nodes


def _splitter(
    rows: KernelRows, numbers: Integers, unit: bool, most_copies: int, tag_mask: int
) -> Callable[..., int]:
    """The kernel `split` for these rows, with room to work in."""
    spare = np.empty(len(numbers), np.uint64), np.empty((2, rows.values.shape[1])), np.empty(_SAMPLE_ROWS)
    return partial(_partitioner(unit), rows, numbers, most_copies, tag_mask, *spare)


@functools.cache
def _reader(unit: bool) -> Callable[[KernelRows, Any, Any], float]:
    @inlined
    def value(rows: KernelRows, row: np.uint64, feature: np.uint64) -> float:
        read = np.float64(rows.values[row, np.uint64(feature)])
        return read * rows.scales[row] if unit else read

    return value


@inlined
def _are_halves_apart(keys: Floats) -> bool:
    """Whether nearly all of the first half are below the second, or above. By chance that is 1 in 1,000."""
    half, below, above = _SAMPLE_ROWS // 2, 0, 0
    for first in range(half):
        for second in range(half, _SAMPLE_ROWS):
            below, above = below + (keys[first] < keys[second]), above + (keys[first] > keys[second])
    return max(below, above) >= half * half - _OUT_OF_ORDER


@functools.cache
def _halver(unit: bool) -> Callable[..., int]:
    value = _reader(unit)

    @inlined
    def halve(
        rows: KernelRows, order: Positions, start: int, stop: int, spare: Positions, box: Floats, keys: Floats
    ) -> int:
        """Split a range near the median of its widest feature. Returns where, or 0 for identical rows."""
        count, axis, widest = stop - start, 0, 0.0
        step = count // _SAMPLE_ROWS
        while widest == 0 and step:
            for feature in range(box.shape[1]):
                box[0, feature], box[1, feature] = np.inf, -np.inf
            for place in range(start + step // 2, stop, step):
                row = order[np.uint64(place)]
                for feature in range(box.shape[1]):
                    read, low, high = value(rows, row, feature), box[0, feature], box[1, feature]
                    box[0, feature] = read if read < low else low
                    box[1, feature] = read if read > high else high
            for feature in range(box.shape[1]):
                width = box[1, feature] - box[0, feature]
                axis, widest = feature if width > widest else axis, width if width > widest else widest
            step = 1 if step > 1 else 0  # Where the sample's rows are identical, all are looked at.
        if widest == 0:
            return 0

        for place in range(_SAMPLE_ROWS):
            spaced = start + (2 * place + 1) * count // (2 * _SAMPLE_ROWS)
            keys[place] = value(rows, order[np.uint64(spaced)], axis)
        if _are_halves_apart(keys):  # As in a sorted table or along a path. Then no row need move.
            return start + count // 2
        pivot = -np.inf
        for place in range(_SAMPLE_ROWS):
            smaller = 0
            for other in range(_SAMPLE_ROWS):
                smaller += keys[other] < keys[place]
            key = keys[place] if 2 * smaller <= _SAMPLE_ROWS else -np.inf
            pivot = key if key > pivot else pivot
        # With a row of the box below it and one not, neither side is empty.
        low = box[0, axis]
        pivot = min(pivot, box[1, axis]) if pivot > low else np.nextafter(low, np.inf)

        # A stable partition without a branch: each row is written to both sides and counted on one.
        left, right = np.uint64(start), np.uint64(0)
        for place in range(np.uint64(start), np.uint64(stop)):
            row = order[place]
            below = np.uint64(value(rows, row, axis) < pivot)
            order[left] = spare[right] = row
            left, right = left + below, right + (np.uint64(1) - below)
        for place in range(right):
            order[left + place] = spare[place]
        return int(np.int64(left))

    return halve


@shared
def _keep_lowest(numbers: Integers, order: Positions, start: int, stop: int, most: int) -> int:
    """Bring the `most` rows with the lowest numbers to the front of a range. Returns where they end."""
    if stop - start <= most:
        return stop
    for place in range(start + 1, stop):
        row, free, before = order[place], place, min(place, start + most) - 1
        while before >= start and numbers[order[before]] > numbers[row]:
            order[free] = order[before]
            free, before = before, before - 1
        order[free] = row
    return start + most


@shared
def _keep_first(numbers: Integers, order: Positions, start: int, stop: int, most: int, tag_mask: int) -> int:
    """Like `_keep_lowest`, for tagged rows. Of twice as many rows, a query may meet `most` unless it has the
    tag of their majority. So the lowest of the other tags stay too."""
    end = _keep_lowest(numbers, order, start, stop, 2 * most if tag_mask else most)
    majority, lead, others = 0, 0, end
    for place in range(start, end):
        tag = numbers[order[place]] & tag_mask
        majority = majority if lead else tag
        lead += 1 if tag == majority else -1
    for place in range(end, stop):
        if numbers[order[place]] & tag_mask != majority:
            order[others], order[place] = order[place], order[others]
            others += 1
    return _keep_lowest(numbers, order, end, others, most)


@functools.cache
def _partitioner(unit: bool) -> Callable[..., int]:
    halve = _halver(unit)

    @bare_kernel
    def split(
        rows: KernelRows,
        numbers: Integers,
        most_copies: int,
        tag_mask: int,
        spare: Positions,
        box: Floats,
        keys: Floats,
        order: Positions,
        nodes: Integers,
        node: int,
        free: int,
        only_children: bool,
    ) -> int:
        """Split a node breadth first, and put its descendants at `free` and after. Returns where they end."""
        used = free
        while True:
            start, stop, depth = nodes[node, START], nodes[node, STOP], nodes[node, _DEPTH]
            first = used
            if node == 0 or (stop - start > ROW_LANES and depth < DEEPEST and used + 2 <= len(nodes)):
                # Children of this size give full nodes further down, where nearly all nodes are.
                aim = ROW_LANES if stop - start <= 2 * _TWIG_ROWS else _TWIG_ROWS
                nodes[used, START], nodes[used, STOP], nodes[used, _DEPTH] = start, stop, depth + 1
                used += 1
                while used < min(first + BOX_LANES, len(nodes)):
                    largest, most = 0, aim
                    for child in range(first, used):
                        size = (nodes[child, STOP] - nodes[child, START]) * (nodes[child, _DEPTH] <= DEEPEST)
                        largest, most = child if size > most else largest, max(size, most)
                    if not largest:
                        break
                    start, stop = nodes[largest, START], nodes[largest, STOP]
                    middle = halve(rows, order, start, stop, spare, box, keys)
                    if middle:
                        nodes[used, START], nodes[used, STOP], nodes[used, _DEPTH] = middle, stop, depth + 1
                        nodes[largest, STOP] = middle
                        used += 1
                    else:
                        nodes[largest, STOP] = _keep_first(numbers, order, start, stop, most_copies, tag_mask)
                        nodes[largest, _DEPTH] = DEEPEST + 1  # Too deep for any further split.
            nodes[node, FIRST_CHILD], nodes[node, CHILDREN] = first, used - first
            node = max(node + 1, free)
            if only_children or node == used:
                return used

    return split


@functools.cache
def _filler(unit: bool) -> Callable[..., None]:
    value = _reader(unit)

    @bare_kernel
    def fill(rows: KernelRows, numbers: Integers, tree: KDTree, low_node: int, stop_node: int) -> None:
        """Lay out the children of a range of nodes: the boxes of all, and the rows of the leaves."""
        _, order, nodes, _, _, leaves, boxes = tree
        features = rows.values.shape[1]
        for node in range(stop_node - 1, low_node - 1, -1):  # Children come after their parent.
            first, children = nodes[node, FIRST_CHILD], nodes[node, CHILDREN]
            for lane in range(children):
                start, stop = nodes[first + lane, START], nodes[first + lane, STOP]
                inner, count = nodes[first + lane, FIRST_CHILD], nodes[first + lane, CHILDREN]
                for place in range(np.uint64(start), np.uint64(start if count else stop)):
                    prefetch(rows.values, order[place], 0)
                    tree.numbers[place] = numbers[order[place]]
                    if unit:
                        tree.scales[place] = rows.scales[order[place]]
                for feature in range(features):
                    low, high = np.inf, -np.inf
                    if count:
                        at = 2 * (inner * features + feature * count)
                        for box in range(np.uint64(at), np.uint64(at + count)):
                            low, high = min(low, boxes[box]), max(high, boxes[box + np.uint64(count)])
                    else:
                        at = start * features + feature * (stop - start) - start
                        for place in range(start, stop):
                            row = order[np.uint64(place)]
                            leaves[np.uint64(at + place)] = rows.values[row, feature]
                            read = value(rows, row, feature)
                            low, high = read if read < low else low, read if read > high else high
                    at = 2 * (first * features + feature * children) + lane
                    boxes[at], boxes[at + children] = low, high

    return fill
