"""Single operations that Numba does not offer, for use inside kernels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tileknn.pipeline.kernels.codegen.simd import INT8, INT32, Builder, Value, apply, call, unpack


def _lowest_bit(_: Any, mask: Any) -> Any:
    """The position of the lowest set bit, or 64 if there is none."""

    def generate(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


def _bit_count(_: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return builder.ctpop(values[0])

    return types.int64(types.int64), generate


def _prefetch(_: Any, array: Any, row: Any, byte: Any) -> Any:
    """Ask for the cache line at that byte of that row. Any address is allowed."""

    def generate(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        array, row, byte = unpack(context, builder, signature, values)
        address = builder.gep(builder.bitcast(array.row(row), INT8.as_pointer()), [byte])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64), generate


def _add_in_any_order(_: Any, total: Any, term: Any) -> Any:
    """Add to a float32 sum that LLVM may vectorize. Use it only in bounds that hold for every order."""

    def generate(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return builder.fadd(*values, flags=("reassoc", "nsz"))

    return types.float32(types.float32, types.float32), generate


def _add_int32(_: Any, total: Any, term: Any) -> Any:
    """Add in 32 bits. Numba would widen the sum to 64, which halves the lanes."""

    def generate(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return builder.add(*values)

    return types.int32(types.int32, types.int32), generate


def _clamp(_: Any, value: Any, low: Any, high: Any) -> Any:
    """Clamp a value, without the care for NaN that keeps min and max from vectorizing."""

    def generate(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        value, low, high = values
        value = builder.select(builder.fcmp_ordered(">", value, low), value, low)
        return builder.select(builder.fcmp_ordered("<", value, high), value, high)

    return types.float32(types.float32, types.float32, types.float32), generate


def _larger_magnitude(_: Any, bits: Any, value: Any) -> Any:
    """The larger of `bits` and the bits of |value|, which are ordered as the magnitudes are."""

    def generate(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        magnitude = builder.and_(builder.bitcast(values[1], INT32), INT32(0x7FFFFFFF))
        return apply(builder, "smax", values[0], magnitude)

    return types.int32(types.int32, types.float32), generate


def _nearest_whole(_: Any, value: Any) -> Any:
    """Round to an int32, for magnitudes below 2^22: adding a shifter leaves it in the lowest bits."""

    def generate(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        shifter = values[0].type(1.5 * 2**23)
        shifted = builder.bitcast(builder.fadd(values[0], shifter), INT32)
        return builder.sub(shifted, builder.bitcast(shifter, INT32))

    return types.int32(types.float32), generate


lowest_bit = intrinsic(_lowest_bit)
bit_count = intrinsic(_bit_count)
prefetch = intrinsic(_prefetch)
add_in_any_order = intrinsic(_add_in_any_order)
add_int32 = intrinsic(_add_int32)
clamp = intrinsic(_clamp)
larger_magnitude = intrinsic(_larger_magnitude)
nearest_whole = intrinsic(_nearest_whole)
