"""An array of several axes as rows of pixels, in the order that `reshape` would give them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tileknn.storage.readers.arrays.chunked import (
    Box,
    BoxReader,
    ChunkedArray,
    Transposed,
    box_shape,
    spilled,
)
from tileknn.storage.readers.arrays.raw_array import BATCH_BYTES, RawArray
from tileknn.storage.rows import Array, ranges

_PIECE_BYTES = 2**20  # Axes are swapped a piece at a time, so that the piece stays in the CPU's cache.
_PIECES_HELD = 3


class Pixels(RawArray):
    """The rows of a chunked array: one for each place along `axes`, with a value for each along `features`.

    Each chunk is decoded once, whatever its shape. But an array that lacks some of `axes` is repeated along
    those, and read again for each repeat.
    """

    def __init__(
        self, stored: ChunkedArray, own: Sequence[str], axes: Mapping[str, int], features: str | None = None
    ) -> None:
        """`own` names the stored array's axes. Without `features`, a row is a single value."""
        lengths = [*(axes.values() or [1]), stored.shape[own.index(features)] if features else 1]
        order = [own.index(name) if name in own else None for name in (*(axes or [None]), features)]
        self._array = Transposed(stored, order, lengths)
        self.name, self.dtype = stored.name, stored.dtype
        self.shape = (math.prod(lengths[:-1]), lengths[-1]) if features else (math.prod(lengths),)

    @property
    def _fixed_bytes(self) -> int:
        return self._array.overhead + _PIECES_HELD * max(_PIECE_BYTES, self.row_bytes)

    @property
    def least_memory(self) -> int:
        array = self._array
        held = list(map(min, array.chunks, array.shape))
        if self.dtype.hasobject:  # Text of varying length cannot go through the temporary file.
            thick = next((axis for axis, length in enumerate(held) if length > 1), len(held))
            held[thick + 1 :] = array.shape[thick + 1 :]
        one_read = max(math.prod(held) * self.item_bytes, self.row_bytes, _PIECE_BYTES)
        return self._fixed_bytes + (array.copies - 1) * one_read

    def batches(self, memory: int) -> Iterator[Array]:
        # The caller holds only pieces, and none of what was read before.
        room = max(memory, self.least_memory) - self._fixed_bytes
        with self._array.reader() as read:
            yield from self._rows(read, (), room // (self._array.copies - 1) // self.item_bytes)

    def _rows(self, read: BoxReader, outer: Box, most: int) -> Iterator[Array]:
        """The rows at one place of the first axes, read at most so many values at a time."""
        array, axis = self._array, len(outer)
        whole = tuple(slice(0, length) for length in array.shape[axis + 1 :])
        each, ample = math.prod(box_shape(whole)), min(most, BATCH_BYTES // self.item_bytes)
        for start, stop in array.chunk_ranges(axis, ample // each):
            box = (*outer, slice(start, stop), *whole)
            if stop - start == 1 and each > ample and len(whole) > 1:
                yield from self._rows(read, box[: axis + 1], most)
            elif (stop - start) * each <= most:
                yield from self._pieces(read(box).__getitem__, box)
            else:
                with spilled(array, read, box, ample) as read_again:
                    yield from self._pieces(read_again, box)

    def _pieces(self, read: BoxReader, box: Box) -> Iterator[Array]:
        """A box's rows in order. `read` takes places within the box."""
        shape, most = box_shape(box), max(self.width, _PIECE_BYTES // self.item_bytes)
        axis = next(at for at in range(len(shape)) if math.prod(shape[at + 1 :]) <= most)
        whole = tuple(slice(0, length) for length in shape[axis + 1 :])
        steps = [*[1] * axis, most // math.prod(shape[axis + 1 :])]
        for sides in itertools.product(*(ranges(0, *one) for one in zip(shape, steps, strict=False))):
            piece = read((*itertools.starmap(slice, sides), *whole))
            yield np.array(piece, order="C").reshape(-1, *self.shape[1:])
