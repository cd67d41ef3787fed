"""Arrays stored in chunks of any shape, which can only be decoded whole."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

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
        with self.reader() as read:
            if self.copies * self.chunk_row_bytes + self.overhead > memory and not self.dtype.hasobject:
                step = self.batch_rows(memory - self.least_memory)
                for start, stop in self.chunk_ranges(0):
                    yield from self._through_file(read, start, stop, step)
                return
            most_rows = min((memory - self.overhead) // self.copies, BATCH_BYTES) // self.row_bytes
            whole_rows = tuple(slice(0, length) for length in self.shape[1:])
            for start, stop in self.chunk_ranges(0, most_rows):
                yield read((slice(start, stop), *whole_rows))

    def _through_file(self, read: BoxReader, start: int, stop: int, step: int) -> Iterator[Array]:
        """Read a chunk row too large for memory: decode each chunk into a file, and gather rows there."""
        axes = ([slice(*side) for side in self.chunk_ranges(axis)] for axis in range(1, len(self.shape)))
        offsets = []
        with tempfile.TemporaryFile() as file:
            for columns in itertools.product(*axes):
                offsets.append((columns, file.tell()))
                np.ascontiguousarray(read((slice(start, stop), *columns)), self.dtype).tofile(file)
            for first, last in ranges(0, stop - start, step):
                batch = np.empty((last - first, *self.shape[1:]), self.dtype)
                for columns, offset in offsets:
                    inside = batch[(slice(None), *columns)]
                    file.seek(offset + first * inside[:1].nbytes)
                    inside[...] = read_array(file, inside.shape, self.dtype, self.name)
                yield batch


class Transposed(ChunkedArray):
    """A chunked array with its axes in another order."""

    def __init__(self, array: ChunkedArray, order: tuple[int, ...]) -> None:
        self._array, self._order = array, order
        self.name, self.dtype = array.name, array.dtype
        self.overhead, self.copies = array.overhead, array.copies
        self.shape = tuple(array.shape[axis] for axis in order)
        self.chunks = tuple(array.chunks[axis] for axis in order)

    def chunk_ranges(self, axis: int, most: int = 1) -> Iterator[tuple[int, int]]:
        return self._array.chunk_ranges(self._order[axis], most)

    @contextmanager
    def reader(self) -> Iterator[BoxReader]:
        with self._array.reader() as read:
            yield lambda box: read(tuple(box[at] for at in np.argsort(self._order))).transpose(self._order)
