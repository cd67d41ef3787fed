"""The one order of summation, as vector code.

Feature f of the leading multiple of 8 goes to lane f mod 8. The lanes are added in halves, and the
remaining features are added one by one. No operation is fused or reordered, so every CPU gives the same
bits, whatever the width of its registers and however many pairs of rows are summed side by side.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.types import UniTuple, float64, int64

from tileknn.pipeline.kernels.codegen.compiler import ARRAY, operation
from tileknn.pipeline.kernels.codegen.simd import (
    FLOAT64,
    INT64,
    Builder,
    Value,
    apply,
    broadcast,
    constant,
    halve,
    join,
    load,
    pick,
    shaped,
)

LANES = 8

# Turns differences into the terms of the sum. The last argument is Minkowski's p.
Terms = Callable[[Builder, list[Value], Value], list[Value]]
# Makes those differences, each of a value from either row.
Pairing = Callable[[Builder, Value, Value], Value]

plus, minus, times = ir.IRBuilder.fadd, ir.IRBuilder.fsub, ir.IRBuilder.fmul


def negatives(builder: Builder, differences: list[Value], p: Value) -> list[Value]:
    return [builder.fneg(difference) for difference in differences]


def nonzeros(builder: Builder, differences: list[Value], p: Value) -> list[Value]:
    """Gives 1 where two values differ. The difference of two finite floats is 0 only if they are equal."""
    zero, one = constant(differences[0], 0.0), constant(differences[0], 1.0)
    return [builder.select(builder.fcmp_ordered("==", each, zero), zero, one) for each in differences]


def squares(builder: Builder, differences: list[Value], p: Value) -> list[Value]:
    return [builder.fmul(difference, difference) for difference in differences]


def magnitudes(builder: Builder, differences: list[Value], p: Value) -> list[Value]:
    return [apply(builder, "fabs", difference) for difference in differences]


def whole_powers(builder: Builder, differences: list[Value], p: Value) -> list[Value]:
    """Raise to a whole p by squaring and multiplying, from the highest bit of p down."""
    bases = magnitudes(builder, differences, p)
    powers = [cgutils.alloca_once_value(builder, base) for base in bases]
    exponent = builder.fptosi(p, INT64)
    highest = builder.sub(INT64(63), builder.ctlz(exponent, cgutils.false_bit))
    with cgutils.for_range(builder, highest) as loop:
        for power in powers:
            builder.store(builder.fmul(builder.load(power), builder.load(power)), power)
        bit = builder.lshr(exponent, builder.sub(builder.sub(highest, loop.index), INT64(1)))
        with builder.if_then(builder.trunc(bit, ir.IntType(1))):
            for power, base in zip(powers, bases, strict=True):
                builder.store(builder.fmul(builder.load(power), base), power)
    return [builder.load(power) for power in powers]


def fractional_powers(builder: Builder, differences: list[Value], p: Value) -> list[Value]:
    """Compute 2^(p log2 |d|) by two series, because the C library's pow takes one number at a time."""
    # As one long vector, so that the steps of the long chains interleave.
    scalar = differences[0].type == FLOAT64
    vectors = [broadcast(builder, each, 1) if scalar else each for each in differences]
    base = apply(builder, "fabs", join(builder, vectors))
    power = _exp2(builder, builder.fmul(_log2(builder, base), _like(builder, p, base)))
    # For p >= 1 the power of a subnormal is below anything that a sum in the safe range can feel.
    is_tiny = builder.fcmp_ordered("<", base, constant(base, 2.0**-1022))
    power = builder.select(is_tiny, constant(base, 0.0), power)
    if scalar:
        return [builder.extract_element(power, INT64(n)) for n in range(len(vectors))]
    return [pick(builder, power, range(n * LANES, (n + 1) * LANES)) for n in range(len(vectors))]


def _polynomial(builder: Builder, x: Value, coefficients: list[float]) -> Value:
    total = constant(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = builder.fadd(builder.fmul(total, x), constant(x, coefficient))
    return total


def _log2(builder: Builder, x: Value) -> Value:
    """Compute log2 x. With x = 2^e m and m within a factor √2 of 1, ln m = 2 artanh((m - 1) / (m + 1))."""
    bits = builder.bitcast(x, shaped(x, INT64))
    root_of_half = constant(bits, 0x3FE6A09E667F3BCD)
    exponent = builder.ashr(builder.sub(bits, root_of_half), constant(bits, 52))
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, constant(bits, 52))), x.type)
    one = constant(x, 1.0)
    ratio = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
    coefficients = [2 * 1.4426950408889634 / (2 * n + 1) for n in range(10)]
    series = _polynomial(builder, builder.fmul(ratio, ratio), coefficients)
    whole = builder.sitofp(builder.trunc(exponent, shaped(x, ir.IntType(32))), x.type)
    return builder.fadd(whole, builder.fmul(ratio, series))


def _exp2(builder: Builder, x: Value) -> Value:
    """Compute 2^x by a series. It gives 0 below 2^-1022.5 and infinity above 2^1023.5."""
    x = smaller(builder, larger(builder, x, constant(x, -1023.0)), constant(x, 1024.0))
    # Adding this rounds to a whole number and leaves the biased exponent in the lowest bits.
    shifter = constant(x, 2.0**52 + 1023)
    shifted = builder.fadd(x, shifter)
    fraction = builder.fsub(x, builder.fsub(shifted, shifter))
    bits = builder.bitcast(shifted, shaped(x, INT64))
    scale = builder.bitcast(builder.shl(bits, constant(bits, 52)), x.type)
    coefficients = [math.prod([0.6931471805599453] * n) / math.factorial(n) for n in range(14)]
    return builder.fmul(_polynomial(builder, fraction, coefficients), scale)


def larger(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def smaller(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _like(builder: Builder, scalar: Value, like: Value) -> Value:
    return broadcast(builder, scalar, like.type.count) if isinstance(like.type, ir.VectorType) else scalar


def widen(builder: Builder, value: Value) -> Value:
    wide = shaped(value, FLOAT64)
    if isinstance(getattr(value.type, "element", value.type), ir.IntType):
        return builder.uitofp(value, wide)
    return value if value.type == wide else builder.fpext(value, wide)


def summation(
    terms: Terms,
    combine: Callable[[Builder, Value, Value], Value] = plus,
    *,
    side: int = 1,
    unit: bool = False,
    divided: bool = False,
    pairing: Pairing = minus,
    mean: bool = False,
) -> Any:
    """An operation `(a, a_scales, i, b, b_scales, j, p, divisor)` that gives side × side totals.

    They are those of rows i, i + 1, ... of `a` with rows j, j + 1, ... of `b`; the last row stands in for
    any beyond it. With `unit`, each row is first multiplied by its scale. With `divided`, each difference
    is divided by `divisor`. Another `pairing` puts something else in place of the differences.
    With `mean`, each total is divided by the number of features.
    """

    @totals_operation(side)
    def summed(builder: Builder, *arguments: Any) -> list[Value]:
        a, a_scales, i, b, b_scales, j, p, divisor = arguments

        def sources(array: Any, scales: Any, first: Value) -> list[tuple[Value, Value]]:
            rows = array.run(first, side)
            return [(array.row(row), load(builder, scales.data, row) if unit else None) for row in rows]

        a_rows, b_rows = sources(a, a_scales, i), sources(b, b_scales, j)

        def accumulate(totals: list[Value], feature: Value, lanes: int | None) -> None:
            def read(row: Value, scale: Value) -> Value:
                value = widen(builder, load(builder, row, feature, lanes))
                return builder.fmul(value, _like(builder, scale, value)) if unit else value

            left, right = [read(*row) for row in a_rows], [read(*row) for row in b_rows]
            differences = [pairing(builder, x, y) for x in left for y in right]
            if divided:
                differences = [builder.fdiv(each, _like(builder, divisor, each)) for each in differences]
            for total, term in zip(totals, terms(builder, differences, p), strict=True):
                builder.store(combine(builder, builder.load(total), term), total)

        features = a.shape[1]
        whole = builder.and_(features, INT64(-LANES))
        totals = [cgutils.alloca_once_value(builder, FLOAT64(0.0)) for _ in range(side * side)]
        with builder.if_then(builder.icmp_signed(">", whole, INT64(0))):
            vectors = [
                cgutils.alloca_once_value(builder, ir.VectorType(FLOAT64, LANES)(None)) for _ in totals
            ]
            with cgutils.for_range_slice(builder, INT64(0), whole, INT64(LANES)) as (feature, _):
                accumulate(vectors, feature, LANES)
            for total, vector in zip(totals, vectors, strict=True):
                builder.store(halve(builder, builder.load(vector), combine), total)
        with cgutils.for_range_slice(builder, whole, features, INT64(1)) as (feature, _):
            accumulate(totals, feature, None)
        found = [builder.load(total) for total in totals]
        if mean:
            found = [builder.fdiv(total, builder.sitofp(features, FLOAT64)) for total in found]
        return found

    return summed


def totals_operation(side: int) -> Callable[[Callable[..., list[Value]]], Any]:
    """The decorator of an operation that has the arguments and the result of a `summation`."""
    return operation(
        UniTuple(float64, side * side), ARRAY, ARRAY, int64, ARRAY, ARRAY, int64, float64, float64
    )
