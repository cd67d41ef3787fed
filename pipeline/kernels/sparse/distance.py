"""Sparse rows as the kernels take them, and their true distance.

Where both rows are 0 the term is 0, and adding it changes no sum. So two rows are packed into short dense
ones, in which every other feature keeps its lane and its place in that lane's order, and the dense distance
is run on those.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.codegen.sums import LANES
from tileknn.pipeline.kernels.distance import formula_of, pair_distance
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Floats, Integers, KernelRows, kernel_rows, rescue_factors
from tileknn.pipeline.kernels.sparse.overlaps import Overlap, overlap_of
from tileknn.pipeline.kernels.sparse.splice import LOPSIDED, LaidRow, Row, splice

if TYPE_CHECKING:
    from tileknn.storage.sparse_matrix import Matrix, SparseMatrix


class SparseKernelRows(NamedTuple):
    """Rows in CSR form, with one spare value at the end. Under a metric of unit rows they are scaled."""

    starts: Integers
    columns: NDArray[np.int32]
    values: Floats
    width: int
    packed: Floats  # Room for a pair of its longest rows. All zeros between uses.
    lane_ends: Integers
    laid: LaidRow

    @property
    def longest(self) -> int:
        return int(np.diff(self.starts).max(initial=0))


# The last argument is p for a distance, and the slack for an overlap.
PairFunction = Callable[[SparseKernelRows, int, SparseKernelRows, int, float], float]


def sparse_kernel_rows(matrix: "SparseMatrix", metric: Metric) -> SparseKernelRows:
    lengths = matrix.lengths
    longest = int(lengths.max(initial=0))
    room = min(matrix.width, 2 * LANES * longest) + LANES * (longest // LOPSIDED + 1)
    rows = SparseKernelRows(
        np.array(matrix.starts, np.int64),
        np.concatenate([matrix.columns, [0]], dtype=np.int32, casting="same_kind"),
        np.concatenate([matrix.values, [0.0]], dtype=np.float64),
        matrix.width,
        np.zeros((2, room)),
        np.zeros(LANES, np.int64),
        LaidRow.blank(longest, matrix.width),
    )
    if metric.definition.unit_rows:
        with np.errstate(under="ignore"):
            if (factors := rescue_factors(sums := _squared_norms(rows))) is not None:
                rows.values[:-1] *= np.repeat(factors, lengths)
                sums = _squared_norms(rows)
            rows.values[:-1] *= np.repeat(1 / np.sqrt(sums), lengths)
    return rows


def any_kernel_rows(rows: "Matrix", dtype: np.dtype[Any], metric: Metric) -> KernelRows | SparseKernelRows:
    """Convert dense or sparse rows to the form that the kernels take. Only dense ones need `dtype`."""
    return (
        kernel_rows(rows, dtype, metric) if isinstance(rows, np.ndarray) else sparse_kernel_rows(rows, metric)
    )


def _squared_norms(rows: SparseKernelRows) -> Floats:
    products = np.empty(len(rows.starts) - 1)
    _with_themselves(sparse_distance(Metric("ip")))(rows, products)
    return -products


@functools.cache
def _with_themselves(distance: PairFunction) -> Callable[[SparseKernelRows, Floats], None]:
    @bare_kernel
    def with_themselves(rows: SparseKernelRows, found: Floats) -> None:
        for row in range(len(found)):
            found[row] = distance(rows, row, rows, row, 2.0)

    return with_themselves


@inlined
def _in_lanes(rows: SparseKernelRows, row: int) -> Row:
    """A row's nonzeros, without those in the last few features, which are summed one by one."""
    start, stop = rows.starts[row], rows.starts[row + 1]
    while stop > start and rows.columns[np.uint64(stop - 1)] >= rows.width & -LANES:
        stop -= 1
    return Row(rows.columns[start:stop], rows.values[start:stop])


@inlined
def _merge(a: SparseKernelRows, i: int, b: SparseKernelRows, j: int, packed: Floats) -> int:
    """Pack two rows' lanes, a nonzero at a time. Returns the width that they take."""
    left, left_stop, right, right_stop = a.starts[i], a.starts[i + 1], b.starts[j], b.starts[j + 1]
    in_lanes, ends, depth = a.width & -LANES, a.lane_ends, 0
    for lane in range(LANES):
        ends[lane] = 0
    while True:  # Nothing in it branches on the order of the columns, which cannot be predicted.
        first, second = a.columns[np.uint64(left)], b.columns[np.uint64(right)]
        first, second = first if left < left_stop else a.width, second if right < right_stop else a.width
        column = min(first, second)
        if column >= in_lanes:
            return depth
        lane = column & (LANES - 1)
        place = np.uint64(ends[np.uint64(lane)] + lane)
        ends[np.uint64(lane)] += LANES
        depth = max(depth, ends[np.uint64(lane)])
        packed[0, place] = a.values[np.uint64(left)] * (first == column)
        packed[1, place] = b.values[np.uint64(right)] * (second == column)
        left, right = left + (first == column), right + (second == column)


@inlined
def _pack_last(rows: SparseKernelRows, row: int, packed: Floats) -> None:
    """Pack a row's last few features, which belong to no lane."""
    for at in range(rows.starts[row] + len(_in_lanes(rows, row).columns), rows.starts[row + 1]):
        packed[rows.columns[at] & (LANES - 1)] = rows.values[at]


@inlined
def _pack(a: SparseKernelRows, i: int, b: SparseKernelRows, j: int, packed: Floats) -> int:
    """Pack two sparse rows into short dense ones. Returns their width."""
    first, second = _in_lanes(a, i), _in_lanes(b, j)
    if len(first.columns) >= LOPSIDED * (len(second.columns) + 1):
        depth = splice(a.laid, i, first, second, packed[0], packed[1])
    elif len(second.columns) >= LOPSIDED * (len(first.columns) + 1):
        depth = splice(b.laid, j, second, first, packed[1], packed[0])
    else:
        depth = _merge(a, i, b, j, packed)
    _pack_last(a, i, packed[0, depth:])
    _pack_last(b, j, packed[1, depth:])
    return depth + a.width % LANES


@functools.cache
def pair_overlap(overlap: Overlap) -> PairFunction:
    """A function for kernels, which gives two rows' overlap at a slack, summed by ascending column."""
    shared = overlap.shared

    @inlined
    def overlap_between(a: SparseKernelRows, i: int, b: SparseKernelRows, j: int, slack: float) -> float:
        left, right, total = a.starts[i], b.starts[j], 0.0
        while left < a.starts[i + 1] and right < b.starts[j + 1]:
            first, second = a.columns[left], b.columns[right]
            if first == second:
                total += shared(a.values[left], b.values[right], slack)
            left, right = left + (first <= second), right + (second <= first)
        return total

    return overlap_between


@functools.cache
def sparse_distance(metric: Metric) -> PairFunction:
    """A function for kernels, which gives the distance from row i of `a` to row j of `b`."""
    if (overlap := overlap_of(metric)) is not None and overlap.counts:
        return _counted(pair_overlap(overlap), overlap.distance)
    dense_distance = pair_distance(formula_of(metric)._replace(unit=False))

    @inlined
    def by_packing(a: SparseKernelRows, i: int, b: SparseKernelRows, j: int, p: float) -> float:
        packed = a.packed if a.packed.shape[1] >= b.packed.shape[1] else b.packed
        width = _pack(a, i, b, j, packed)
        # The scales are not read.
        first, second = KernelRows(packed[:1, :width], a.values), KernelRows(packed[1:, :width], a.values)
        distance = dense_distance(first, 0, second, 0, p)
        for place in range(width):
            packed[0, place] = packed[1, place] = 0.0
        return distance

    return by_packing


def _counted(overlap_between: PairFunction, finish: Callable[[float, float, int], float]) -> PairFunction:
    @inlined
    def by_counting(a: SparseKernelRows, i: int, b: SparseKernelRows, j: int, p: float) -> float:
        both = float(a.starts[i + 1] - a.starts[i] + b.starts[j + 1] - b.starts[j])
        return finish(both - overlap_between(a, i, b, j, 0.0), both, a.width)

    return by_counting
