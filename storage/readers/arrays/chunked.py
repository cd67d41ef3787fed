"""Arrays stored in chunks of any shape, which can only be decoded whole."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO

import numpy as np

from tileknn.storage.readers.arrays.binary import read_array
from tileknn.storage.readers.arrays.raw_array import BATCH_BYTES, RawArray
from tileknn.storage.rows import Array, ranges

Box = tuple[slice, ...]  # A start and a stop along each axis.
BoxReader = Callable[[Box], Array]


class ChunkedArray(RawArray):
    """An array stored in chunks. A "chunk row" is the chunks side by side that make up whole rows."""

    chunks: tuple[int, ...]  # The largest chunk's shape.
    overhead: int  # What reading a box takes besides its result.
    copies = 2  # The batch being read, and the one that the caller still holds.

    def read(self, box: Box) -> Array:
        raise NotImplementedError

    def reader(self) -> AbstractContextManager[BoxReader]:
        """Open the array for a pass. One that needs no opening gives only `read`."""
        return nullcontext(self.read)

    def chunk_ranges(self, axis: int, most: int = 1) -> Iterator[tuple[int, int]]:
        """Runs of whole chunks along one axis: each at most `most` long, or a single chunk."""
        length, step = self.shape[axis], self.chunks[axis] * max(1, most // self.chunks[axis])
        return ((start, min(start + step, length)) for start in range(0, length, step))

    @property
    def chunk_row_bytes(self) -> int:
        return min(self.chunks[0], self.shape[0]) * self.row_bytes

    @property
    def least_memory(self) -> int:
        by_chunk_row = self.copies * self.chunk_row_bytes
        by_chunk = math.prod(map(min, self.chunks, self.shape)) * self.item_bytes + 4 * self.row_bytes
        # Text of varying length cannot go through the temporary file.
        return self.overhead + (by_chunk_row if self.dtype.hasobject else min(by_chunk_row, by_chunk))

    def batches(self, memory: int) -> Iterator[Array]:
        whole_rows = tuple(slice(0, length) for length in self.shape[1:])
        with self.reader() as read:
            if self.copies * self.chunk_row_bytes + self.overhead > memory and not self.dtype.hasobject:
                step = self.batch_rows(memory - self.least_memory)
                for start, stop in self.chunk_ranges(0):
                    with spilled(self, read, (slice(start, stop), *whole_rows)) as read_again:
                        for rows in ranges(0, stop - start, step):
                            yield read_again((slice(*rows), *whole_rows))
                return
            most_rows = min((memory - self.overhead) // self.copies, BATCH_BYTES) // self.row_bytes
            for start, stop in self.chunk_ranges(0, most_rows):
                yield read((slice(start, stop), *whole_rows))


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


@contextmanager
def spilled(array: ChunkedArray, read: BoxReader, box: Box, most: int = 0) -> Iterator[BoxReader]:
    """Decode a box of whole chunks into a temporary file, in tiles of one chunk or up to `most` values.

    What it gives reads places within the box: one along each of the first axes, a range along the next, and
    all of the others. Those are one stretch of each tile.
    """
    room, sides = most // math.prod(map(min, array.chunks, box_shape(box))), list[list[tuple[int, int]]]()
    for axis, side in reversed(list(enumerate(box))):
        count = max(1, min(room, -(-(side.stop - side.start) // array.chunks[axis])))
        runs = array.chunk_ranges(axis, count * array.chunks[axis])
        cut = ((max(start, side.start), min(stop, side.stop)) for start, stop in runs)
        sides.insert(0, [(start - side.start, stop - side.start) for start, stop in cut if start < stop])
        room //= count

    def read_again(wanted: Box) -> Array:
        values = np.empty(box_shape(wanted), array.dtype)
        touched = (
            [(start, stop) for start, stop in runs if start < side.stop and side.start < stop]
            for runs, side in zip(sides, wanted, strict=True)
        )
        origin = np.array([side.start for side in wanted])
        for tile in itertools.product(*touched):
            starts, stops = np.transpose(tile)
            first = np.maximum(starts, origin)
            inside = values[tuple(map(slice, first - origin, stops - origin))]
            before = int(np.ravel_multi_index(tuple(first - starts), tuple(stops - starts)))
            file.seek(offsets[tile] + before * array.dtype.itemsize)
            inside[...] = read_array(file, inside.shape, array.dtype, array.name)
        return values

    with tempfile.TemporaryFile() as file:
        offsets = {}
        for tile in itertools.product(*sides):
            offsets[tile] = file.tell()
            placed = (slice(at.start + a, at.start + b) for at, (a, b) in zip(box, tile, strict=True))
            _write_in_order(read(tuple(placed)).astype(array.dtype, copy=False), file)
        yield read_again


def _write_in_order(values: Array, file: IO[bytes]) -> None:
    """Write the values in C order, without a copy of them all."""
    for piece in np.nditer(values, ["external_loop", "buffered"], order="C", buffersize=2**15):
        file.write(np.ascontiguousarray(piece).view(np.uint8).data)


class Transposed(ChunkedArray):
    """A chunked array with its axes in another order. None in `order` is a new axis, along which the values
    are repeated. Its length is that in `shape`."""

    def __init__(
        self, array: ChunkedArray, order: Sequence[int | None], shape: Sequence[int] | None = None
    ) -> None:
        self._array, self._order = array, order
        self.name, self.dtype = array.name, array.dtype
        self.overhead, self.copies = array.overhead, array.copies
        self.shape = tuple(shape or (array.shape[axis] for axis in order if axis is not None))
        self.chunks = tuple(1 if axis is None else array.chunks[axis] for axis in order)

    def chunk_ranges(self, axis: int, most: int = 1) -> Iterator[tuple[int, int]]:
        own = self._order[axis]
        return super().chunk_ranges(axis, most) if own is None else self._array.chunk_ranges(own, most)

    @contextmanager
    def reader(self) -> Iterator[BoxReader]:
        stored = [axis for axis in self._order if axis is not None]
        new = [at for at, axis in enumerate(self._order) if axis is None]

        def transposed(box: Box) -> Array:
            values = np.asarray(read(tuple(box[self._order.index(at)] for at in sorted(stored))), self.dtype)
            return np.broadcast_to(np.expand_dims(values.transpose(stored), new), box_shape(box))

        with self._array.reader() as read:
            yield transposed
