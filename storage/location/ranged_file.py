"""A remote file as a seekable stream, fetched one range at a time."""

import errno
import io
import os
from collections.abc import Callable
from typing import BinaryIO

_LEAST_READ_AHEAD, _MOST_READ_AHEAD = 2**16, 2**23


def open_by_ranges(read: Callable[[int, int], bytes], size: int, name: str) -> BinaryIO:
    """Open a seekable stream that `read` feeds. An fsspec driver's own would not retry in mid-stream."""
    from fsspec.spec import AbstractBufferedFile  # A job on local files is spared the import.

    class RetriedFile(AbstractBufferedFile):  # type: ignore[misc]
        fetched_to = 0

        def _fetch_range(self, start: int, end: int) -> bytes:
            # A long read takes few requests, while a look at a header or an index stays cheap.
            grown = min(4 * self.cache.blocksize, _MOST_READ_AHEAD)
            self.cache.blocksize = grown if start == self.fetched_to else _LEAST_READ_AHEAD
            self.fetched_to = end
            return read(start, end)

        def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
            try:
                return int(super().seek(offset, whence))
            except ValueError as error:  # Parsers expect what a local file raises.
                raise OSError(errno.EINVAL, str(error)) from None

    file = RetriedFile(None, name, block_size=_LEAST_READ_AHEAD, size=size)
    return io.BufferedReader(file)
