"""Vector code that puts a row among a query's sorted places, with no branch to mispredict."""

import math

from llvmlite import ir
from numba.core import cgutils
from numba.types import float64, int64, void

from tileknn.pipeline.kernels.codegen.compiler import ARRAY, operation
from tileknn.pipeline.kernels.codegen.simd import (
    INT32,
    INT64,
    ArrayArgument,
    Builder,
    Value,
    broadcast,
    constant,
    load,
    store,
)
from tileknn.pipeline.kernels.codegen.sums import larger, smaller
from tileknn.pipeline.kernels.costs import PLACE_LANES


@operation(void, ARRAY, ARRAY, int64, float64, int64)
def shift_in(
    builder: Builder, distances: ArrayArgument, indices: ArrayArgument, query: Value, *scalars: Value
) -> None:
    """Insert a row, given as its distance and its index, among a query's places.

    Those after it move one to the right, and the last falls off. The places must fill whole vectors.
    """
    rows = distances.row(query), indices.row(query)
    new = [broadcast(builder, scalar, PLACE_LANES) for scalar in scalars]
    one_back = ir.VectorType(INT32, PLACE_LANES)(list(range(PLACE_LANES - 1, 2 * PLACE_LANES - 1)))

    def come_after(places: list[Value]) -> Value:
        tie = builder.and_(
            builder.fcmp_ordered("==", new[0], places[0]), builder.icmp_signed("<", new[1], places[1])
        )
        return builder.or_(builder.fcmp_ordered("<", new[0], places[0]), tie)

    # Before the first place stands one that comes after no row.
    first = constant(new[0], -math.inf), constant(new[1], -1)
    last = [cgutils.alloca_once_value(builder, each) for each in first]
    with cgutils.for_range_slice(builder, INT64(0), distances.shape[1], INT64(PLACE_LANES)) as (at, _):
        old = [load(builder, row, at, PLACE_LANES) for row in rows]
        left = [
            builder.shuffle_vector(builder.load(before), each, one_back)
            for before, each in zip(last, old, strict=True)
        ]
        # Not "the old value unless it moves", which becomes a masked store that stalls the next load.
        store(builder, larger(builder, left[0], smaller(builder, old[0], new[0])), rows[0], at)
        unmoved = builder.select(come_after(old), new[1], old[1])
        store(builder, builder.select(come_after(left), left[1], unmoved), rows[1], at)
        for before, each in zip(last, old, strict=True):
            builder.store(each, before)
