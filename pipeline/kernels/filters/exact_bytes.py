"""The filter for rows of bytes. Its integer arithmetic is exact, so it keeps only what beats the k-th."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.cpus import current_cpu
from tileknn.pipeline.kernels.codegen.scalars import add_int32
from tileknn.pipeline.kernels.codegen.tiles import tiles_for
from tileknn.pipeline.kernels.filters.centering import batches_of
from tileknn.pipeline.kernels.filters.refine import Survivors
from tileknn.pipeline.kernels.filters.tile_runner import TileRunner
from tileknn.pipeline.kernels.metric import L1, L2, L_INFINITY, FilterBound
from tileknn.pipeline.kernels.rows import Floats, KernelRows
from tileknn.pipeline.kernels.scratch import Scratch

_LARGEST_TOTAL = 2**31 - 1


class ByteFilter:
    """The exact filter for bytes.

    The L1 and L∞ norms are the tile's own total. For L2, with 128 taken from every byte,

        |q - x|^2 <= S   if and only if   |x|^2 - 2 q.x <= S - |q|^2,

    and both sides fit in an int32 whenever the largest squared distance does.
    """

    def __init__(self, queries: KernelRows, bound: FilterBound, scratch: Scratch) -> None:
        cpu, norm = current_cpu(), bound.norm
        tiles = tiles_for(cpu)
        self._squared = norm == L2
        self._is_root = self._squared and not bound.squared  # Whether a distance is the root of its total.
        tile = {L2: tiles.whole_products, L1: tiles.differences, L_INFINITY: tiles.largest}[norm]
        self.name, self.panel_rows = f"8-bit exact ({cpu.name})", tile.width
        count, features = queries.values.shape
        self._runner = TileRunner(tile, count, features, scratch)
        self._squares = np.zeros(count, np.int32)
        sums = self._encode(queries.values, 0, self._runner.query_codes, self._squares)
        self._runner.query_terms[0] = -tile.bias * sums

    def _encode(
        self, values: NDArray[Any], bias: int, codes: NDArray[Any], squares: NDArray[np.int32]
    ) -> NDArray[np.int32]:
        sums = np.zeros(len(values), np.int32)
        if self._squared:
            _center_bytes(values, bias, codes, squares, sums)
        else:
            codes[:, : values.shape[1]] = values
        return sums

    def load(self, train: KernelRows) -> None:
        squares = np.zeros(len(train.values), np.int32)
        for which, values, codes in self._runner.filling(len(squares), batches_of(train.values)):
            self._encode(values, self._runner.tile.bias, codes, squares[which])
        self._runner.put_row_terms(squares)

    def survivors(
        self, panels: NDArray[np.intp], limits: Floats, ties_lose: NDArray[np.bool_]
    ) -> Iterator[Survivors]:
        # The largest total that can still win is the one nearest to the limit, or the one before it.
        capped = np.minimum(limits, 2.0**32)
        with np.errstate(under="ignore"):
            nearest = np.rint(capped * capped if self._is_root else capped)
        distances = np.sqrt(nearest) if self._is_root else nearest
        largest = nearest - ((distances > capped) | ((distances == capped) & ties_lose))
        self._runner.query_terms[1] = np.minimum(largest, _LARGEST_TOTAL) - self._squares
        return self._runner.survivors(panels)


@bare_kernel
def _center_bytes(
    values: NDArray[np.uint8],
    bias: int,
    codes: NDArray[Any],
    squares: NDArray[np.int32],
    sums: NDArray[np.int32],
) -> None:
    for row in range(len(values)):
        square = total = np.int32(0)
        for feature in range(values.shape[1]):
            code = np.int64(values[row, feature]) - 128
            codes[row, feature] = code + bias
            square, total = add_int32(square, code * code), add_int32(total, code)
        squares[row], sums[row] = square, total
