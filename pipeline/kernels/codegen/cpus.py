"""The instructions that each kind of CPU brings to the 8-bit tiles. A new CPU is one row of `CPU_KINDS`.

Each step takes a vector of totals and two vectors of the same type, whose lanes are words of codes. It
adds to each total what that lane's codes contribute.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from tileknn.pipeline.kernels.codegen.simd import (
    INT8,
    INT16,
    INT64,
    Builder,
    Value,
    apply,
    call,
    constant,
    load,
    pick,
    recast,
)

Step = Callable[[Builder, Value, Value, Value], Value]


def _bits(vector: Value) -> int:
    return int(vector.type.count * vector.type.element.width)


def byte_gaps(builder: Builder, a: Value, b: Value) -> Value:
    """Compute |a - b| for each unsigned byte."""
    a, b = recast(builder, a, INT8), recast(builder, b, INT8)
    return builder.sub(apply(builder, "umax", a, b), apply(builder, "umin", a, b))


def _vpdpbusd(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    if llvm.llvm_version_info >= (22,):  # Earlier releases declare the bytes as 32-bit lanes.
        train, query = recast(builder, train, INT8), recast(builder, query, INT8)
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{_bits(total)}", total.type, total, train, query)


def _vpmaddwd(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    # On 16-bit codes, because the byte form, vpmaddubsw, saturates.
    name = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}[_bits(total)]
    pairs = call(builder, name, total.type, recast(builder, train, INT16), recast(builder, query, INT16))
    return builder.add(total, pairs)


def _vpsadbw(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    name = {256: "llvm.x86.avx2.psad.bw", 512: "llvm.x86.avx512.psad.bw.512"}[_bits(total)]
    sums = call(builder, name, total.type, recast(builder, train, INT8), recast(builder, query, INT8))
    return builder.add(total, sums)


def _sdot(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    train, query = recast(builder, train, INT8), recast(builder, query, INT8)
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, train, query)


def _uabd_udot(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    gaps = byte_gaps(builder, train, query)
    return call(builder, "llvm.aarch64.neon.udot.v4i32.v16i8", total.type, total, gaps, constant(gaps, 1))


def _generic_products(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    half = constant(total, 16)
    for x, y in ((builder.shl(train, half), builder.shl(query, half)), (train, query)):
        total = builder.add(total, builder.mul(builder.ashr(x, half), builder.ashr(y, half)))
    return total


def _generic_differences(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    gaps = recast(builder, byte_gaps(builder, train, query), INT16)
    pairs = builder.add(builder.and_(gaps, constant(gaps, 0xFF)), builder.lshr(gaps, constant(gaps, 8)))
    pairs = builder.bitcast(pairs, total.type)
    low, high = builder.and_(pairs, constant(pairs, 0xFFFF)), builder.lshr(pairs, constant(pairs, 16))
    return builder.add(total, builder.add(low, high))


def largest_gaps(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    """Track the largest difference in each byte. Every CPU compiles this plain form well."""
    largest = apply(builder, "umax", recast(builder, total, INT8), byte_gaps(builder, train, query))
    return builder.bitcast(largest, total.type)


def _table_of_bits(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    """Count the differing bits of 4-bit codes. The query's, in the upper half of its byte, picks the table of
    its distances to all 16, and one shuffle looks up a vector of training codes in that."""
    distances = bytearray((a ^ b).bit_count() for a in range(16) for b in range(16))
    tables = builder.module.globals.get("bit distances") or cgutils.global_constant(
        builder, "bit distances", cgutils.make_bytearray(distances)
    )
    start = builder.zext(builder.extract_element(query, INT64(0)), INT64)
    table = load(builder, builder.bitcast(tables, INT8.as_pointer()), start, 16)
    repeated = pick(builder, table, [lane % 16 for lane in range(total.type.count)])
    name = {256: "llvm.x86.avx2.pshuf.b", 512: "llvm.x86.avx512.pshuf.b.512"}[_bits(total)]
    return builder.add(total, call(builder, name, total.type, repeated, train))


def _generic_bits(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    return builder.add(total, apply(builder, "ctpop", builder.xor(train, query)))


def unequal_bytes(builder: Builder, total: Value, train: Value, query: Value) -> Value:
    """Count, in each byte, the codes that differ. Every CPU compiles this plain form well."""
    return builder.add(total, builder.zext(builder.icmp_unsigned("!=", train, query), total.type))


class Products(NamedTuple):
    """How a CPU sums products of signed codes.

    A code has `code_bytes`, and the training codes are stored with `bias` added.
    """

    step: Step
    code_bytes: int
    bias: int = 0


class Differences(NamedTuple):
    """How a CPU sums the absolute differences of bytes, `word_bytes` of them into each lane."""

    step: Step
    word_bytes: int


class BitCounts(NamedTuple):
    """How a CPU counts, in each byte, the bits in which two codes differ. A code has `bits` of them."""

    step: Step
    bits: int


class CpuKind(NamedTuple):
    """A family of CPUs: the LLVM features that mark it, its vector registers and its 8-bit instructions."""

    name: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    products: Products
    differences: Differences
    short_products: Step  # For 16-bit codes.
    bit_counts: BitCounts = BitCounts(_generic_bits, 8)

    def __repr__(self) -> str:
        return self.name


_VNNI, _WORDS, _SAD = Products(_vpdpbusd, 1, 128), Products(_vpmaddwd, 2), Differences(_vpsadbw, 8)
_TABLE = BitCounts(_table_of_bits, 4)

# The first row whose features the CPU has is taken.
CPU_KINDS = (
    CpuKind("AVX-512 VNNI", ("avx512bw", "avx512vnni"), 64, 32, _VNNI, _SAD, _vpmaddwd, _TABLE),
    CpuKind("AVX-512", ("avx512bw",), 64, 32, _WORDS, _SAD, _vpmaddwd, _TABLE),
    CpuKind("AVX-VNNI", ("avx2", "avxvnni"), 32, 16, _VNNI, _SAD, _vpmaddwd, _TABLE),
    CpuKind("AVX2", ("avx2",), 32, 16, _WORDS, _SAD, _vpmaddwd, _TABLE),
    CpuKind("NEON", ("dotprod",), 16, 32, Products(_sdot, 1), Differences(_uabd_udot, 4), _generic_products),
    CpuKind(
        "generic",
        (),
        16,
        16,
        Products(_generic_products, 2),
        Differences(_generic_differences, 4),
        _generic_products,
    ),
)


def cpu_kind_for(triple: str, cpu_name: str, features: str) -> CpuKind:
    """The best kind for an LLVM triple, CPU name and feature list such as "+avx2,-avx512f"."""
    flags = set(features.split(","))

    def has(feature: str) -> bool:
        if f"+{feature}" in flags or f"-{feature}" in flags:
            return f"+{feature}" in flags
        return _implies(triple, cpu_name, features, feature)

    return next(cpu for cpu in CPU_KINDS if all(map(has, cpu.features)))


# For each feature, an operation and the instruction that LLVM picks for it only if it has that feature.
_PRODUCT_OF_BYTES = """
define i32 @probe(<32 x i8> %a, <32 x i8> %b) {
  %x = zext <32 x i8> %a to <32 x i32>
  %y = EXTEND <32 x i8> %b to <32 x i32>
  %product = mul <32 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v32i32(<32 x i32> %product)
  ret i32 %sum
}
declare i32 @llvm.vector.reduce.add.v32i32(<32 x i32>)
"""
_SUM_OF_BYTES = """
define <64 x i8> @probe(<64 x i8> %a, <64 x i8> %b) {
  %sum = add <64 x i8> %a, %b
  ret <64 x i8> %sum
}
"""
_PROBES = {
    "avx2": (("x86_64",), _SUM_OF_BYTES, r"vpaddb\s.*[yz]mm"),
    "avx512bw": (("x86_64",), _SUM_OF_BYTES, r"vpaddb\s.*zmm"),
    "avx512vnni": (("x86_64",), _PRODUCT_OF_BYTES.replace("EXTEND", "sext"), r"vpdpbusd"),
    "avxvnni": (("x86_64",), _PRODUCT_OF_BYTES.replace("EXTEND", "sext"), r"\{vex\}\s+vpdpbusd"),
    "dotprod": (("aarch64", "arm64"), _PRODUCT_OF_BYTES.replace("EXTEND", "zext"), r"udot"),
}


def _implies(triple: str, cpu_name: str, features: str, feature: str) -> bool:
    """Whether a CPU has a feature that no list spells out. Only the code that LLVM emits tells."""
    architecture, source, instruction = _PROBES[feature]
    if not triple.startswith(architecture):
        return False
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu_name, features=features)
    return re.search(instruction, machine.emit_assembly(llvm.parse_assembly(source))) is not None


@functools.cache
def current_cpu() -> CpuKind:
    """The kind of CPU that Numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can set."""
    with global_compiler_lock:
        return cpu_kind_for(*cpu_target.target_context.codegen().magic_tuple())
