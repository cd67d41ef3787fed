"""Vector code for the KD-tree: one point against many rows or boxes, each of them a lane.

A block of n rows is stored feature by feature, n values each. A block of n boxes has, for each feature,
n lows and then n highs. Whole vectors are read, so an array needs that many values after its last block.
The terms are combined from the first feature to the last, which below 8 features is the order of `sums`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.types import Tuple, float64, int64, void

from tileknn.pipeline.kernels.codegen.compiler import ARRAY, operation
from tileknn.pipeline.kernels.codegen.simd import (
    FLOAT64,
    INT32,
    INT64,
    ArrayArgument,
    Builder,
    Value,
    apply,
    broadcast,
    constant,
    halve,
    join,
    load,
    shaped,
    store,
)
from tileknn.pipeline.kernels.codegen.sums import LANES, Terms, larger, smaller, widen

ROW_LANES, BOX_LANES = 64, 16
_UNRANKED_BITS = 32 + 6  # Of a total: a key has 32 bits, and a lane takes the lowest of them.

Combine = Callable[[Builder, Value, Value], Value]


def _totals(
    builder: Builder,
    terms: Terms,
    combine: Combine,
    point: Any,
    p: Value,
    lanes: int,
    other: Callable[[Value, Value, int], Value],
) -> Value:
    """Emit a point's totals with many lanes. `other(value, feature, first lane)` gives what to subtract."""
    firsts = range(0, lanes, LANES)
    totals = [cgutils.alloca_once_value(builder, ir.VectorType(FLOAT64, LANES)(None)) for _ in firsts]
    with cgutils.for_range(builder, point.shape[0]) as loop:
        value = broadcast(builder, load(builder, point.data, loop.index), LANES)
        differences = [builder.fsub(value, other(value, loop.index, first)) for first in firsts]
        for total, term in zip(totals, terms(builder, differences, p), strict=True):
            builder.store(combine(builder, builder.load(total), term), total)
    return join(builder, [builder.load(total) for total in totals])


def _at_most(builder: Builder, totals: Value, ceiling: Value) -> Value:
    lanes = totals.type.count
    flags = builder.fcmp_ordered("<=", totals, broadcast(builder, ceiling, lanes))
    return builder.zext(builder.bitcast(flags, ir.IntType(lanes)), INT64)


def row_totals(terms: Terms, combine: Combine, unit: bool) -> Any:
    """An operation `(point, blocks, at, n, scales, row, p, ceiling, out)` for `ROW_LANES` rows of a block.

    Their first feature starts at `blocks[at]` and their scales at `scales[row]`. It writes their totals to
    `out`, and gives a mask of those that are at most the ceiling.
    """

    @operation(int64, ARRAY, ARRAY, int64, int64, ARRAY, int64, float64, float64, ARRAY)
    def rows_within(builder: Builder, *arguments: Any) -> Value:
        point, blocks, at, count, scales, row, p, ceiling, out = arguments

        def rows(value: Value, feature: Value, first: int) -> Value:
            column = builder.add(builder.add(at, INT64(first)), builder.mul(feature, count))
            read = widen(builder, load(builder, blocks.data, column, LANES))
            if unit:
                return builder.fmul(read, load(builder, scales.data, builder.add(row, INT64(first)), LANES))
            return read

        totals = _totals(builder, terms, combine, point, p, ROW_LANES, rows)
        store(builder, totals, out.data, INT64(0))
        return _at_most(builder, totals, ceiling)

    return rows_within


def _box_totals(builder: Builder, terms: Terms, combine: Combine, *arguments: Any) -> Value:
    """Emit a point's totals to the nearest point of each box in a block."""
    point, blocks, at, count, p = arguments

    def nearest(value: Value, feature: Value, first: int) -> Value:
        column = builder.add(builder.add(at, INT64(first)), builder.mul(feature, builder.add(count, count)))
        raised = larger(builder, value, load(builder, blocks.data, column, LANES))
        return smaller(builder, raised, load(builder, blocks.data, builder.add(column, count), LANES))

    return _totals(builder, terms, combine, point, p, BOX_LANES, nearest)


def boxes_within(terms: Terms, combine: Combine) -> Any:
    """An operation `(point, blocks, at, n, p, ceiling)` that gives a mask of the boxes in a block whose
    nearest point has a total of at most the ceiling."""

    @operation(int64, ARRAY, ARRAY, int64, int64, float64, float64)
    def mask_boxes(builder: Builder, *arguments: Any) -> Value:
        point, blocks, at, count, p, ceiling = arguments
        totals = _box_totals(builder, terms, combine, point, blocks, at, count, p)
        return builder.and_(
            _at_most(builder, totals, ceiling), builder.sub(builder.shl(INT64(1), count), INT64(1))
        )

    return mask_boxes


def box_keys(terms: Terms, combine: Combine) -> Any:
    """An operation `(point, blocks, at, n, p, keys, level)` that fills `keys[level]` for a block of boxes.

    A key is the bits of the total to a box's nearest point, with the box's lane in place of the lowest.
    So keys sort as the totals do, and a key without its lane is at most the total. Spare lanes get -1.
    """

    @operation(void, ARRAY, ARRAY, int64, int64, float64, ARRAY, int64)
    def fill_keys(builder: Builder, *arguments: Any) -> None:
        point, blocks, at, count, p, keys, level = arguments
        totals = _box_totals(builder, terms, combine, point, blocks, at, count, p)
        bits = builder.bitcast(totals, shaped(totals, INT64))
        lanes = bits.type(list(range(BOX_LANES)))
        marked = builder.or_(builder.and_(bits, constant(bits, -BOX_LANES)), lanes)
        used = builder.icmp_signed("<", lanes, broadcast(builder, count, BOX_LANES))
        store(builder, builder.select(used, marked, constant(bits, -1)), keys.row(level), INT64(0))

    return fill_keys


@operation(Tuple([float64, int64]), ARRAY, int64)
def take_nearest(builder: Builder, keys: ArrayArgument, level: Value) -> list[Value]:
    """Remove the least key of `keys[level]`. Gives its total and its lane, or NaN if none is left."""
    left = load(builder, keys.row(level), INT64(0), BOX_LANES)
    least = halve(builder, left, lambda _, a, b: apply(builder, "umin", a, b))
    taken = builder.icmp_signed("==", left, broadcast(builder, least, BOX_LANES))
    store(builder, builder.select(taken, constant(left, -1), left), keys.row(level), INT64(0))
    total = builder.bitcast(builder.and_(least, INT64(-BOX_LANES)), FLOAT64)
    lane = builder.and_(least, INT64(BOX_LANES - 1))
    return [total, lane]


@operation(int64, ARRAY, float64)
def within(builder: Builder, totals: ArrayArgument, ceiling: Value) -> Value:
    """A mask of those of a leaf's totals that are at most the ceiling."""
    return _at_most(builder, load(builder, totals.data, INT64(0), ROW_LANES), ceiling)


def _ranks(builder: Builder, totals: ArrayArgument, mask: Value, end: Value) -> Value:
    """Emit the rank of each total in `mask`, by its `ranked_part` and then its lane. All lie before `end`."""
    bits = builder.bitcast(load(builder, totals.data, INT64(0), ROW_LANES), ir.VectorType(INT64, ROW_LANES))
    leading = builder.trunc(builder.lshr(bits, constant(bits, 32)), shaped(bits, INT32))
    marked = builder.or_(
        builder.and_(leading, constant(leading, -ROW_LANES)), leading.type(list(range(ROW_LANES)))
    )
    flags = ir.VectorType(ir.IntType(1), ROW_LANES)
    keys = builder.select(builder.bitcast(mask, flags), marked, constant(marked, 2**31 - 1))
    stored = cgutils.alloca_once_value(builder, keys)
    ranks = cgutils.alloca_once_value(builder, keys.type(None))
    with cgutils.for_range(builder, end) as loop:
        other = load(builder, builder.bitcast(stored, INT32.as_pointer()), loop.index)
        after = builder.icmp_signed(">", keys, broadcast(builder, other, ROW_LANES))
        builder.store(builder.add(builder.load(ranks), builder.zext(after, keys.type)), ranks)
    return builder.load(ranks)


@operation(float64, float64)
def ranked_part(builder: Builder, total: Value) -> Value:
    """A total cut off after the leading bits by which it is ranked. No total of a later rank is smaller."""
    return builder.bitcast(builder.and_(builder.bitcast(total, INT64), INT64(-(2**_UNRANKED_BITS))), FLOAT64)


@operation(void, ARRAY, int64, ARRAY)
def rank_totals(builder: Builder, totals: ArrayArgument, count: Value, ranks: ArrayArgument) -> None:
    """Give each of the first `count` totals a rank of its own, by their `ranked_part`."""
    store(builder, _ranks(builder, totals, INT64(-1), count), ranks.data, INT64(0))


@operation(int64, ARRAY, int64, int64)
def smallest(builder: Builder, totals: ArrayArgument, mask: Value, count: Value) -> Value:
    """The bits of `mask` for the `count` of its totals that are smallest by their `ranked_part`."""
    ranks = _ranks(builder, totals, mask, builder.sub(INT64(64), builder.ctlz(mask, cgutils.false_bit)))
    first = builder.icmp_signed("<", ranks, broadcast(builder, builder.trunc(count, INT32), ROW_LANES))
    return builder.and_(mask, builder.bitcast(first, INT64))
