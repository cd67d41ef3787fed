"""Helpers for LLVM's vector IR, in which the distance and the tiles are written."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

Builder = Any
Value = Any

INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT32, FLOAT64 = ir.FloatType(), ir.DoubleType()


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def apply(builder: Builder, name: str, *arguments: Value) -> Value:
    """Call an LLVM intrinsic whose result has the type of its arguments."""
    kind = arguments[0].type
    is_vector = isinstance(kind, ir.VectorType)
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
    return call(builder, f"llvm.{name}.{suffix}", kind, *arguments)


def constant(like: Value, number: float) -> Value:
    """A constant of the type of `like`, with `number` in every lane."""
    kind = like.type
    return kind([number] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


def shaped(like: Value, element: Any) -> Any:
    """The type with as many lanes as `like`, each an `element`."""
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def pick(builder: Builder, vector: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, len(lanes))(list(lanes)))


def broadcast(builder: Builder, scalar: Value, lanes: int) -> Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
    return pick(builder, single, [0] * lanes)


def join(builder: Builder, vectors: list[Value]) -> Value:
    """Join equally long vectors, a power of two of them, into one."""
    if len(vectors) == 1:
        return vectors[0]
    lower, upper = join(builder, vectors[: len(vectors) // 2]), join(builder, vectors[len(vectors) // 2 :])
    lanes = 2 * lower.type.count
    return builder.shuffle_vector(lower, upper, ir.VectorType(INT32, lanes)(list(range(lanes))))


def recast(builder: Builder, vector: Value, element: Any) -> Value:
    """The same bits of an integer vector, cut into lanes of another width."""
    bits = vector.type.count * vector.type.element.width
    return builder.bitcast(vector, ir.VectorType(element, bits // element.width))


def load(builder: Builder, pointer: Value, offset: Value, lanes: int | None = None) -> Value:
    """Load one element, or `lanes` of them, from an address that need not be aligned."""
    address = builder.gep(pointer, [offset])
    if lanes is None:
        return builder.load(address)
    vector = ir.VectorType(pointer.type.pointee, lanes)
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)


def store(builder: Builder, vector: Value, pointer: Value, offset: Value) -> None:
    """Store a vector at an address that need not be aligned."""
    builder.store(vector, builder.bitcast(builder.gep(pointer, [offset]), vector.type.as_pointer()), align=1)


def halve(builder: Builder, vector: Value, combine: Callable[[Builder, Value, Value], Value]) -> Value:
    """Combine the lower half of the lanes with the upper, until one lane is left."""
    while (half := vector.type.count // 2) >= 1:
        lower, upper = pick(builder, vector, range(half)), pick(builder, vector, range(half, 2 * half))
        vector = combine(builder, lower, upper)
    return builder.extract_element(vector, INT32(0))


class ArrayArgument:
    """A C-contiguous array argument of an operation."""

    def __init__(self, context: Any, builder: Builder, kind: Any, value: Value) -> None:
        fields = context.make_array(kind)(context, builder, value)
        self._builder = builder
        self.data = fields.data
        self.shape = cgutils.unpack_tuple(builder, fields.shape)

    def row(self, index: Value) -> Value:
        """The address at which `array[index]` starts."""
        for extent in self.shape[1:]:
            index = self._builder.mul(index, extent)
        return self._builder.gep(self.data, [index])

    def run(self, first: Value, count: int) -> list[Value]:
        """The indices of `count` rows from the first on. The last row stands in for any beyond it."""
        builder, last = self._builder, self._builder.sub(self.shape[0], INT64(1))
        return [first, *(apply(builder, "smin", builder.add(first, INT64(n)), last) for n in range(1, count))]
