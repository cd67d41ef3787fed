"""The totals of `sums` for two rows of bytes, in integers, and the product of two rows of codes.

Every partial sum of the float64 form is a whole number below 2^53 and so exact: any order gives its bits.
"""

import functools
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.types import int32, int64

from tileknn.pipeline.kernels.codegen.compiler import ARRAY, operation
from tileknn.pipeline.kernels.codegen.cpus import CpuKind, byte_gaps, largest_gaps
from tileknn.pipeline.kernels.codegen.simd import (
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    ArrayArgument,
    Builder,
    Value,
    apply,
    broadcast,
    constant,
    halve,
    load,
    recast,
    shaped,
)
from tileknn.pipeline.kernels.codegen.sums import totals_operation
from tileknn.pipeline.kernels.metric import L1, L2, L_INFINITY, Norm

# A row must fill the widest vector, and a 32-bit lane must hold a quarter of the squares.
BYTE_SUM_FEATURES = range(64, 2**17 + 1)


def _step(builder: Builder, norm: Norm, cpu: CpuKind, totals: list[Value], a: Value, b: Value) -> list[Value]:
    """Add what two vectors of bytes contribute to the totals."""
    if norm != L2:
        single = cpu.differences.step if norm == L1 else largest_gaps
        return [single(builder, totals[0], a, b)]
    # The squares of even and odd bytes have a total each, so that neither waits.
    gaps = recast(builder, byte_gaps(builder, a, b), INT16)
    halves = builder.and_(gaps, constant(gaps, 0xFF)), builder.lshr(gaps, constant(gaps, 8))
    words = [builder.bitcast(half, a.type) for half in halves]
    return [cpu.short_products(builder, total, word, word) for total, word in zip(totals, words, strict=True)]


def byte_summation(norm: Norm, cpu: CpuKind) -> Any:
    """An operation with the arguments and the result of a 1 × 1 `sums.summation`."""

    @totals_operation(1)
    def summed(builder: Builder, *arguments: Any) -> list[Value]:
        a, _, i, b, _, j, _, _ = arguments
        size, word_bytes = cpu.vector_bytes, cpu.differences.word_bytes if norm == L1 else 4
        vector = ir.VectorType(ir.IntType(8 * word_bytes), size // word_bytes)
        rows, last = (a.row(i), b.row(j)), builder.sub(a.shape[1], INT64(size))

        # The last vector overlaps the one before it, so the bytes that both hold are cleared in it.
        shared = broadcast(
            builder, builder.trunc(builder.and_(builder.neg(last), INT64(size - 1)), INT8), size
        )
        fresh = builder.icmp_unsigned(">=", shared.type(list(range(size))), shared)
        ends = [builder.select(fresh, load(builder, row, last, size), shared.type(None)) for row in rows]
        firsts = _step(
            builder, norm, cpu, [vector(None)] * 2, *(builder.bitcast(end, vector) for end in ends)
        )
        running = [cgutils.alloca_once_value(builder, first) for first in firsts]
        with cgutils.for_range_slice(builder, INT64(0), last, INT64(size)) as (feature, _):
            codes = [builder.bitcast(load(builder, row, feature, size), vector) for row in rows]
            updated = _step(builder, norm, cpu, [builder.load(each) for each in running], *codes)
            for each, value in zip(running, updated, strict=True):
                builder.store(value, each)

        lanes = functools.reduce(builder.add, [builder.load(each) for each in running])
        if norm == L_INFINITY:
            total = halve(builder, recast(builder, lanes, INT8), lambda _, x, y: apply(builder, "umax", x, y))
            total = builder.zext(total, INT64)
        else:
            lanes = builder.zext(lanes, shaped(lanes, INT64)) if vector.element == INT32 else lanes
            total = halve(builder, lanes, ir.IRBuilder.add)
        return [builder.sitofp(total, FLOAT64)]

    return summed


def code_products(cpu: CpuKind) -> Any:
    """An operation `(queries, i, train, j)`: the inner product of two rows of a tile's codes, modulo 2^32.

    The queries are words that fill whole vectors. A training row may be longer.
    """
    lanes = cpu.vector_bytes // 4

    @operation(int32, ARRAY, int64, ARRAY, int64)
    def products(builder: Builder, queries: ArrayArgument, i: Value, train: ArrayArgument, j: Value) -> Value:
        rows = train.row(j), queries.row(i)
        total = cgutils.alloca_once_value(builder, ir.VectorType(INT32, lanes)(None))
        with cgutils.for_range_slice(builder, INT64(0), queries.shape[1], INT64(lanes)) as (word, _):
            codes = [load(builder, row, word, lanes) for row in rows]
            builder.store(cpu.products.step(builder, builder.load(total), *codes), total)
        return halve(builder, builder.load(total), ir.IRBuilder.add)

    return products
