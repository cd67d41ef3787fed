"""Single operations that Numba does not offer, for use inside kernels."""

from llvmlite import ir
from numba.types import float32, int32, int64, uint16, void

from tileknn.pipeline.kernels.codegen.compiler import ARRAY, operation
from tileknn.pipeline.kernels.codegen.simd import (
    FLOAT32,
    INT8,
    INT32,
    ArrayArgument,
    Builder,
    Value,
    apply,
    call,
)
from tileknn.pipeline.kernels.codegen.sums import larger, smaller


@operation(int64, int64)
def lowest_bit(builder: Builder, mask: Value) -> Value:
    """The position of the lowest set bit, or 64 if there is none."""
    return builder.cttz(mask, ir.IntType(1)(0))


@operation(int64, int64)
def bit_count(builder: Builder, mask: Value) -> Value:
    return builder.ctpop(mask)


@operation(void, ARRAY, int64, int64)
def prefetch(builder: Builder, array: ArrayArgument, row: Value, byte: Value) -> None:
    """Ask for the cache line at that byte of that row. Any address is allowed."""
    address = builder.gep(builder.bitcast(array.row(row), INT8.as_pointer()), [byte])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))


@operation(float32, float32, float32)
def add_in_any_order(builder: Builder, total: Value, term: Value) -> Value:
    """Add to a float32 sum that LLVM may vectorize. Use it only in bounds that hold for every order."""
    return builder.fadd(total, term, flags=("reassoc", "nsz"))


@operation(int32, int32, int32)
def add_int32(builder: Builder, total: Value, term: Value) -> Value:
    """Add in 32 bits. Numba would widen the sum to 64, which halves the lanes."""
    return builder.add(total, term)


@operation(float32, float32, float32, float32)
def clamp(builder: Builder, value: Value, low: Value, high: Value) -> Value:
    """Clamp a value, without the care for NaN that keeps min and max from vectorizing."""
    return smaller(builder, larger(builder, value, low), high)


@operation(int32, int32, float32)
def larger_magnitude(builder: Builder, bits: Value, value: Value) -> Value:
    """The larger of `bits` and the bits of |value|, which are ordered as the magnitudes are."""
    magnitude = builder.and_(builder.bitcast(value, INT32), INT32(0x7FFFFFFF))
    return apply(builder, "smax", bits, magnitude)


@operation(float32, int32)
def from_bits(builder: Builder, bits: Value) -> Value:
    """The float32 with these bits. Numba's `view` takes as long to compile as a small kernel."""
    return builder.bitcast(bits, FLOAT32)


@operation(float32, uint16)
def from_half(builder: Builder, half: Value) -> Value:
    """The value of a float16's bits. LLVM's own conversion calls a library on CPUs without an instruction."""
    bits = builder.zext(half, INT32)
    magnitude = builder.and_(bits, INT32(0x7FFF))
    is_finite = builder.icmp_signed("<", magnitude, INT32(0x7C00))
    bias = builder.select(is_finite, INT32((127 - 15) << 23), INT32((255 - 31) << 23))
    normal = builder.add(builder.shl(magnitude, INT32(13)), bias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, FLOAT32), FLOAT32(2.0**-24)), INT32)
    unsigned = builder.select(builder.icmp_signed("<", magnitude, INT32(0x400)), subnormal, normal)
    sign = builder.shl(builder.xor(bits, magnitude), INT32(16))
    return builder.bitcast(builder.or_(unsigned, sign), FLOAT32)


@operation(int32, float32)
def nearest_whole(builder: Builder, value: Value) -> Value:
    """Round to an int32, for magnitudes below 2^22: adding a shifter leaves it in the lowest bits."""
    shifter = value.type(1.5 * 2**23)
    shifted = builder.bitcast(builder.fadd(value, shifter), INT32)
    return builder.sub(shifted, builder.bitcast(shifter, INT32))
