"""Vector code for a matrix product in which every entry is summed in column order, with nothing fused."""

from llvmlite import ir
from numba.core import cgutils
from numba.types import int64, void

from tileknn.pipeline.kernels.codegen.compiler import ARRAY, operation
from tileknn.pipeline.kernels.codegen.simd import (
    FLOAT64,
    INT64,
    ArrayArgument,
    Builder,
    Value,
    broadcast,
    load,
    store,
)

TILE_ROWS, TILE_AXES = 6, 8


@operation(void, ARRAY, int64, ARRAY, int64, int64, ARRAY)
def project_tile(
    builder: Builder,
    values: ArrayArgument,
    first_row: Value,
    basis: ArrayArgument,
    axes: Value,
    first_axis: Value,
    tile: ArrayArgument,
) -> None:
    """Fill `tile` with the entries of some rows and axes, whose totals stay in registers.

    `basis` is flat, with `axes` values for each column, and room for a whole tile after the last.
    """
    rows = [values.row(row) for row in values.run(first_row, TILE_ROWS)]
    totals = [cgutils.alloca_once_value(builder, ir.VectorType(FLOAT64, TILE_AXES)(None)) for _ in rows]
    with cgutils.for_range(builder, values.shape[1]) as column:
        weights = load(
            builder, basis.data, builder.add(builder.mul(column.index, axes), first_axis), TILE_AXES
        )
        for row, total in zip(rows, totals, strict=True):
            terms = builder.fmul(broadcast(builder, load(builder, row, column.index), TILE_AXES), weights)
            builder.store(builder.fadd(builder.load(total), terms), total)
    for place, total in enumerate(totals):
        store(builder, builder.load(total), tile.data, INT64(place * TILE_AXES))
