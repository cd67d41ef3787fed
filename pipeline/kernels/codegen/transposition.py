"""Turns rows of words into a tile's panel, a square of whole vectors at a time."""

from typing import Any

from llvmlite import ir
from numba.types import int64, none

from tileknn.pipeline.kernels.codegen.compiler import ARRAY, operation
from tileknn.pipeline.kernels.codegen.simd import INT32, INT64, Builder, load, store
from tileknn.pipeline.kernels.codegen.tiles import Tile


def transposition(tile: Tile) -> Any:
    """An operation `(words, row, word, panels, panel, lane)`. It moves `tile.lanes` rows and as many words,
    from that row and word on, to that lane of a panel. The last row stands in for any beyond it."""
    lanes = tile.lanes

    @operation(none, ARRAY, int64, int64, ARRAY, int64, int64)
    def transpose(builder: Builder, *arguments: Any) -> None:
        words, row, word, panels, panel, lane = arguments
        half = lanes // 2
        zips = [
            ir.VectorType(INT32, lanes)([start + n // 2 + n % 2 * lanes for n in range(lanes)])
            for start in (0, half)
        ]
        vectors = [load(builder, words.row(one), word, lanes) for one in words.run(row, lanes)]
        # Each round rotates the bits of (vector, lane) by one, and these rounds make the two change places.
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in zips]
        first = builder.add(builder.mul(word, INT64(tile.width)), lane)
        for n, vector in enumerate(vectors):
            store(builder, vector, panels.row(panel), builder.add(first, INT64(n * tile.width)))

    return transpose
