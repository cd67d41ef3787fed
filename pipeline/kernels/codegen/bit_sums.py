"""The distances of two rows of packed bits. The counts are whole numbers, so only the division rounds."""

from typing import Any

from numba.core import cgutils

from tileknn.pipeline.kernels.codegen.simd import FLOAT64, INT64, Builder, Value, apply, load
from tileknn.pipeline.kernels.codegen.sums import Terms, totals_operation


def share_of_all(builder: Builder, counts: list[Value], p: Value) -> list[Value]:
    differing, _, bits = counts
    return [builder.fdiv(differing, bits)]


def share_of_union(builder: Builder, counts: list[Value], p: Value) -> list[Value]:
    """Jaccard's distance, which is 0 for two rows without any bit."""
    differing, either, _ = counts
    return [builder.fdiv(differing, apply(builder, "maxnum", either, FLOAT64(1.0)))]


def bit_summation(share: Terms, combine: Any, *, side: int, unit: bool) -> Any:
    """An operation with the arguments and the result of a `sums.summation`.

    `share` gives a pair's total from three counts: the bits that differ, those set in either row, and all.
    """

    @totals_operation(side)
    def counted(builder: Builder, *arguments: Any) -> list[Value]:
        a, _, i, b, _, j, p, _ = arguments
        a_rows, b_rows = (
            [array.row(row) for row in array.run(first, side)] for array, first in ((a, i), (b, j))
        )
        counts = [
            [cgutils.alloca_once_value(builder, INT64(0)) for _ in range(2)] for _ in range(side * side)
        ]

        def count(start: Value, stop: Value, size: int) -> None:
            def read(row: Value) -> Value:
                word = load(builder, row, byte, size if size > 1 else None)
                return builder.bitcast(word, INT64) if size > 1 else builder.zext(word, INT64)

            with cgutils.for_range_slice(builder, start, stop, INT64(size)) as (byte, _):
                pairs = [(x, y) for x in map(read, a_rows) for y in map(read, b_rows)]
                for totals, pair in zip(counts, pairs, strict=True):
                    for total, bits in zip(totals, (builder.xor(*pair), builder.or_(*pair)), strict=True):
                        builder.store(builder.add(builder.load(total), builder.ctpop(bits)), total)

        whole = builder.and_(a.shape[1], INT64(-8))
        count(INT64(0), whole, 8)
        count(whole, a.shape[1], 1)
        every_bit, shares = builder.mul(a.shape[1], INT64(8)), []
        for totals in counts:
            found = [*map(builder.load, totals), every_bit]
            shares += share(builder, [builder.sitofp(each, FLOAT64) for each in found], p)
        return shares

    return counted
