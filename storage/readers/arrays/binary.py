"""Arrays that lie in a stream of bytes, one value after another."""

import io
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import IO, Any, cast

import numpy as np
from numpy.typing import DTypeLike

from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.raw_array import RawArray, describe_shape
from tileknn.storage.readers.content.compression import compression_of, damaged
from tileknn.storage.rows import Array, ranges

MOST_DEFLATE_RATIO = 1032
_READ_BYTES = 2**20

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def read_array(stream: IO[bytes], shape: tuple[int, ...] | int, dtype: DTypeLike, name: str) -> Array:
    values = np.empty(shape, dtype)
    # A little at a time, because a decompressor holds a second copy of whatever it is asked for.
    content = values.reshape(-1).view(np.uint8)
    for start, stop in ranges(0, len(content), _READ_BYTES):
        if cast(io.BufferedIOBase, stream).readinto(content[start:stop].data) < stop - start:
            raise damaged(name, "it ends early")
    return values


@dataclass
class BinaryArray(RawArray):
    """An array that starts `offset` bytes into the stream that `open` gives."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    open: Opener
    offset: int
    fortran_order: bool = False
    can_seek: bool = False  # Whether a row is reached without reading those before it.
    wanted: tuple[int, int] | None = None  # The rows that `batches` gives, if not all.
    ends_stream: bool = True  # Whether nothing may follow it.

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def check_size(self, size: int) -> None:
        if size != self.end:
            raise damaged(
                self.name,
                f"its header promises {describe_shape(self.shape)} values of {self.dtype.name}, "
                f"{self.end:,} bytes in all, but it holds {size:,}",
            )

    def check_file(self, location: Location) -> None:
        """Check the size of the file, compressed or not, that holds nothing but this array."""
        size = location.size()
        with location.open() as file:
            method = compression_of(file)
        self.can_seek = method is None and (location.is_local or not (location.is_web or self.fortran_order))
        # This spares a pass over the file: gzip ends with the size of its last stream, modulo 2^32.
        if method == "gzip" and self.end <= size * MOST_DEFLATE_RATIO:
            trailer = int.from_bytes(location.read(size - 4, size), "little")
            if trailer == self.end % 2**32:
                return
        with self.open() as stream:
            self.check_size(stream.seek(0, io.SEEK_END))

    def cuts(self, rows: int) -> list[int]:
        return list(range(0, self.shape[0], rows)) if self.can_seek else []

    def between(self, start: int, stop: int) -> RawArray:
        return replace(self, wanted=(start, stop))

    def batches(self, memory: int) -> Iterator[Array]:
        first, last = self.wanted or (0, self.shape[0])
        row_ranges = ranges(first, last, self.batch_rows(memory))
        with self.open() as stream:
            if self.fortran_order and (len(row_ranges) > 1 or self.wanted):
                yield from self._gather_columns(stream, row_ranges)
                return
            stream.seek(self.offset + first * self.width * self.dtype.itemsize)
            for start, stop in row_ranges:
                shape = (stop - start, *self.shape[1:])
                if self.fortran_order:
                    yield read_array(stream, shape[::-1], self.dtype, self.name).T
                else:
                    yield read_array(stream, shape, self.dtype, self.name)
            # Only a read at the end makes a decompressor compare its checksum.
            if self.ends_stream and last == self.shape[0] and stream.read(1):
                raise damaged(self.name, "it holds more than its header promises")

    def _gather_columns(self, stream: IO[bytes], row_ranges: list[tuple[int, int]]) -> Iterator[Array]:
        with ExitStack() as stack:
            if not isinstance(getattr(stream, "raw", None), io.FileIO):
                # Seeking back would decompress or download the array again for each batch.
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, copy, _READ_BYTES)
                stream = copy
            for start, stop in row_ranges:
                columns = np.empty((self.width, stop - start), self.dtype)
                for position in range(self.width):
                    stream.seek(self.offset + (position * self.shape[0] + start) * self.dtype.itemsize)
                    columns[position] = read_array(stream, stop - start, self.dtype, self.name)
                yield columns.reshape(*self.shape[:0:-1], stop - start).T
