"""Our own Zarr arrays: whole rows in each chunk, uncompressed, with a CRC-32C.

Their chunks are read straight into NumPy buffers on the calling thread. Zarr's own path copies each
chunk twice, on one event loop that all threads share, and would be slower than the search.
"""

import io
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise, repeat
from operator import add
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import xxhash

from tileknn.errors import DamagedChunkError
from tileknn.storage.location import Location
from tileknn.storage.location.systems import write_out
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.rows import Array, Rows, StretchReader, power_of_two_below, ranges

TEXT = np.dtype(object)
TEXT_BYTES = 160  # A short Python string, its pointer and its encoded form.
_CHECKSUM_BYTES = 4
CHUNK_BYTES = 2**22
_MOST_CACHED_BYTES, _CHUNKS_IN_FLIGHT = 2**28, 8
REQUEST_BYTES = 2**20  # An object store sends about so many in the time that one more request takes.
_LENGTH_BYTES = 4  # Before each text, and before them all for their number.
_FEW_TEXTS = 16
CHUNK_NAME = r"c|(c\.)?\d+(\.\d+)*"


def row_bytes(row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return math.prod(row_shape) * (TEXT_BYTES if dtype == TEXT else dtype.itemsize)


def chunk_rows_for(row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    most_rows = 2**12 if dtype == TEXT else 2**18  # Text may be far longer than is usual.
    return power_of_two_below(min(most_rows, CHUNK_BYTES // max(1, row_bytes(row_shape, dtype))))


def checksum(content: Array | bytes) -> bytes:
    return int(google_crc32c.value(content)).to_bytes(_CHECKSUM_BYTES, "little")


def has_its_checksum(stored: bytes) -> bool:
    """Whether these bytes end in the checksum of the others."""
    return checksum(np.frombuffer(stored, np.uint8)[:-_CHECKSUM_BYTES]) == stored[-_CHECKSUM_BYTES:]


def checked_content(stored: bytes) -> bytes:
    """The stored bytes without their checksum. Empty if that fails."""
    return stored[:-_CHECKSUM_BYTES] if has_its_checksum(stored) else b""


def as_bytes(values: Array) -> Array:
    return values.reshape(-1).view(np.uint8)


class DigestSoFar(NamedTuple):
    """A digest of an array's first chunks, which can be carried on over those that are appended."""

    chunks: int = 0
    digest: str = ""


@dataclass(frozen=True)
class ChunkedRows:
    """An array in a folder of chunks."""

    location: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int
    spare_names: bool = False  # `0.0` for `c.0.0`, while a commit keeps two versions in one folder.
    known: DigestSoFar = field(default_factory=DigestSoFar)
    will_be_synced: bool = field(default=False, compare=False)
    extends: "ChunkedRows | None" = None  # Until an append's commit: the array that has its first chunks.

    @property
    def read_overhead(self) -> int:
        """The bytes that a read needs besides its result: a chunk that it cuts into, and its download."""
        return 3 * row_bytes(self.chunk_shape, self.dtype)

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.chunk_rows, *self.shape[1:]

    @property
    def whole_chunks(self) -> int:
        return self.shape[0] // self.chunk_rows

    def has_chunks_like(self, other: "ChunkedRows") -> bool:
        return (self.dtype, self.chunk_shape) == (other.dtype, other.chunk_shape)

    def with_length(self, rows: int) -> "ChunkedRows":
        """This array with so many rows. If they fill less than one chunk, the chunk is cut to fit."""
        return replace(self, shape=(rows, *self.shape[1:]), chunk_rows=max(1, min(rows, self.chunk_rows)))

    def chunk_location(self, start: int) -> Location:
        if self.extends is not None and start // self.chunk_rows < self.extends.whole_chunks:
            return self.extends.chunk_location(start)
        key = [str(start // self.chunk_rows), *"0" * (len(self.shape) - 1)]
        return self.location / ".".join(key if self.spare_names else ["c", *key])

    def chunk_files(self) -> Iterator[Location]:
        return map(self.chunk_location, range(0, self.shape[0], self.chunk_rows))

    def digest_so_far(self) -> DigestSoFar:
        """The digest of the chunks that are full, from their checksums."""
        digest = self.known.digest
        starts = (chunk * self.chunk_rows for chunk in range(self.known.chunks, self.whole_chunks))
        read = self._stored_checksum
        for stored in map(read, starts) if self.location.is_local else map_ahead(read, starts, threads=8):
            digest = xxhash.xxh3_128_hexdigest(digest.encode() + stored)
        return DigestSoFar(self.whole_chunks, digest)

    def last_checksum(self) -> str:
        """The checksum of the last chunk, if that is not full."""
        return self._stored_checksum(self.shape[0]).hex() if self.shape[0] % self.chunk_rows else ""

    def _stored_checksum(self, start: int) -> bytes:
        location, length = self.chunk_location(start), row_bytes(self.chunk_shape, self.dtype)
        try:
            if self.dtype == TEXT:
                return location.read()[-_CHECKSUM_BYTES:]
            return location.read(length, length + _CHECKSUM_BYTES)
        except FileNotFoundError:
            raise _damaged(location, "is missing") from None

    def read(self, start: int, stop: int) -> Array:
        first = start % self.chunk_rows
        if self.dtype != TEXT and self.chunk_rows < 2 * (stop - start) <= 2 * (self.chunk_rows - first):
            # Only while it sums up `bytes` does the checksum's library let other threads run.
            chunk = self._checked_content(start).view(self.dtype).reshape(self.chunk_shape)
            return chunk[first : first + stop - start]
        values = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for first, last in ranges(start, stop, self.chunk_rows):
            target = values[first - start : last - start]
            if last - first == self.chunk_rows:
                self._read_chunk(first, target)
            else:
                self._read_chunk(first, chunk := np.empty(self.chunk_shape, self.dtype))
                target[...] = chunk[first % self.chunk_rows :][: last - first]
        return values

    def read_runs(self, runs: Array, reader: StretchReader | None = None) -> Array:
        size, is_local = row_bytes(self.shape[1:], self.dtype), self.location.is_local
        values = np.empty((int((runs[:, 1] - runs[:, 0]).sum()), *self.shape[1:]), self.dtype)
        starts, lengths = _cut_runs(runs, self.chunk_rows)
        chunks, offsets = starts // self.chunk_rows, starts % self.chunk_rows * size
        # One request costs less than several, even with the bytes in between.
        windows = offsets // REQUEST_BYTES * (not is_local)
        firsts = np.flatnonzero(np.diff(chunks, prepend=-1) | np.diff(windows, prepend=-1)).tolist()
        target, edges = as_bytes(values), np.append(0, size * lengths.cumsum())

        def read(request: tuple[int, int]) -> None:
            first, stop = request
            location = self.chunk_location(int(starts[first]))
            own_offsets, own_edges = offsets[first:stop], edges[first : stop + 1]
            if reader is not None and is_local:
                # What goes wrong here is met again below, and told there.
                with suppress(OSError), io.FileIO(location.url) as file:
                    if reader(file.fileno(), own_offsets, target, own_edges):
                        return
            _read_stretches(location, own_offsets.tolist(), target, own_edges.tolist())

        requests = pairwise([*firsts, len(starts)])
        list(map(read, requests) if is_local else map_ahead(read, requests, threads=16))
        return values

    def pick_texts(self, start: int, places: Array) -> Array:
        """Some texts of the chunk that begins at row `start`. If they are few, no others are decoded."""
        content = self._checked_content(start)
        is_few = _FEW_TEXTS * places.size < self.chunk_rows and len(self.shape) == 1
        if not is_few or (edges := _text_edges(content, self.chunk_rows)) is None:
            return np.asarray(self._texts(start, content)[places])
        spans = zip(edges[places.ravel()].tolist(), edges[places.ravel() + 1].tolist(), strict=True)
        texts = (str(content.data[first + _LENGTH_BYTES : stop], "utf-8") for first, stop in spans)
        return np.fromiter(texts, TEXT, places.size).reshape(places.shape)

    def _read_chunk(self, start: int, chunk: Array) -> None:
        if self.dtype == TEXT:
            chunk[...] = self._texts(start, self._checked_content(start))
        else:
            self._checked_content(start, as_bytes(chunk))

    def _texts(self, start: int, content: Array) -> Array:
        texts: Array = _text_codec().decode(content)
        if texts.size != math.prod(self.chunk_shape):
            raise _damaged(self.chunk_location(start), "has the wrong length")
        return texts.reshape(self.chunk_shape)

    def _checked_content(self, start: int, target: Array | None = None) -> Array:
        """The bytes of a chunk, which are read into `target` if there is one."""
        location = self.chunk_location(start)
        try:
            file: Any = location.open() if location.is_local else io.BytesIO(location.read())
            with file:
                if self.dtype == TEXT:
                    stored = file.read()
                    content, trailer = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
                else:
                    content = file.read(row_bytes(self.chunk_shape, self.dtype)) if target is None else target
                    if target is not None:
                        file.readinto(target.data)
                    trailer = file.read(_CHECKSUM_BYTES + 1)
        except FileNotFoundError:
            raise _damaged(location, "is missing") from None
        if not len(content) or len(trailer) != _CHECKSUM_BYTES:
            raise _damaged(location, "has the wrong length")
        if checksum(content) != trailer:
            raise _damaged(location, "fails its checksum")
        return np.frombuffer(content, np.uint8)

    def write(self, start: int, values: Array) -> str:
        assert start % self.chunk_rows == 0 and values.dtype == self.dtype
        checksums = []
        for first, last in ranges(start, start + len(values), self.chunk_rows):
            content, stored = self.encode(values[first - start : last - start])
            self.chunk_location(first).write(content, stored)
            if self.will_be_synced and self.location.is_local:
                self._write_behind(first)
            checksums.append(stored)
        return b"".join(checksums).hex()

    def _write_behind(self, start: int) -> None:
        """Send a chunk on to the disk. Of a large array, an earlier chunk leaves the system's cache, so that
        the same memory serves again and the inputs are not pushed out."""
        write_out(self.chunk_location(start).url)
        earlier = start - _CHUNKS_IN_FLIGHT * self.chunk_rows
        if earlier >= 0 and row_bytes(self.shape, self.dtype) > _MOST_CACHED_BYTES and self.dtype != TEXT:
            write_out(self.chunk_location(earlier).url)

    def encode(self, values: Array) -> tuple[memoryview, bytes]:
        """The content and the checksum of the chunk that holds these rows."""
        chunk = np.ascontiguousarray(values)
        if len(chunk) < self.chunk_rows:
            shape = (self.chunk_rows - len(chunk), *self.shape[1:])
            chunk = np.concatenate([chunk, np.full(shape, "" if self.dtype == TEXT else 0, self.dtype)])
        content = np.frombuffer(_encoded_texts(chunk), np.uint8) if self.dtype == TEXT else as_bytes(chunk)
        return content.data, checksum(content)

    def stored_digest(self, start: int, stop: int) -> str:
        digest = ""
        for first, _ in ranges(start, stop, self.chunk_rows):
            with suppress(FileNotFoundError):
                stored = self.chunk_location(first).read()
                if has_its_checksum(stored):
                    digest += stored[-_CHECKSUM_BYTES:].hex()
        return digest


def _encoded_texts(texts: Array) -> Any:
    """The codec's bytes: the number of texts, and then each. One that fills a chunk is encoded once."""
    flat = texts.ravel()
    if flat[0] is flat[-1] and flat.tolist().count(flat[0]) == len(flat):
        return len(flat).to_bytes(4, "little") + bytes(_text_codec().encode(flat[:1]))[4:] * len(flat)
    return _text_codec().encode(texts)


class ChunkAppender:
    """Writes an array's chunks as its rows come, from row `start` on."""

    def __init__(self, array: ChunkedRows, start: int = 0) -> None:
        self.dtype, self._array = array.dtype, array
        self._chunk = np.empty(array.chunk_shape, array.dtype)
        self._written = self._added = start  # The rows between these two wait in `_chunk`.

    def add(self, values: Array) -> None:
        start, chunk_rows = self._added, len(self._chunk)
        for first, last in ranges(start, start + len(values), chunk_rows):
            rows, self._added = values[first - start : last - start], last
            if len(rows) < chunk_rows or rows.dtype != self.dtype:
                self._chunk[first - self._written : last - self._written] = rows
                rows = self._chunk[: last - self._written]
            if last % chunk_rows == 0:
                self._write(self._written, rows)
                self._written = last

    def start_with(self, earlier: Rows) -> None:
        """Begin with the rows of the array that this one will extend. Whole chunks that stay as they are,
        are neither read nor written."""
        if isinstance(earlier, ChunkedRows) and earlier.has_chunks_like(self._array):
            self._array = replace(self._array, known=earlier.digest_so_far(), extends=earlier)
            self._written = self._added = earlier.whole_chunks * earlier.chunk_rows
        for start, stop in ranges(self._added, earlier.shape[0], len(self._chunk)):
            self.add(earlier.read(start, stop))

    def finish(self) -> ChunkedRows:
        self._array = self._array.with_length(self._added)
        self._flush()
        return self._array

    def _flush(self) -> None:
        if self._added > self._written:
            self._write(self._written, self._chunk[: self._added - self._written])

    def _write(self, start: int, rows: Array) -> None:
        self._array.write(start, rows)


def _cut_runs(runs: Array, chunk_rows: int) -> tuple[Array, Array]:
    """The starts and the lengths of the runs, once they are cut where chunks end."""
    starts, stops = runs[runs[:, 0] < runs[:, 1]].T
    counts = (stops - 1) // chunk_rows - starts // chunk_rows + 1
    chunks = np.repeat(starts // chunk_rows - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    starts = np.maximum(np.repeat(starts, counts), chunks * chunk_rows)
    return starts, np.minimum(np.repeat(stops, counts), (chunks + 1) * chunk_rows) - starts


def _read_stretches(chunk: Location, offsets: list[int], target: Array, edges: list[int]) -> None:
    """Fill the bytes of `target` between each two edges with those of the chunk from that offset on."""
    whole = target.data
    stretches, first = [whole[start:stop] for start, stop in pairwise(edges)], 0
    try:
        if chunk.is_local:
            file: io.FileIO | io.BytesIO = io.FileIO(chunk.url)
        else:
            first, stop = min(offsets), max(map(add, offsets, map(len, stretches)))
            file = io.BytesIO(chunk.read(first, stop))
    except FileNotFoundError:
        raise _damaged(chunk, "is missing") from None
    with file:
        if chunk.is_local and hasattr(os, "preadv"):  # One call of the system for each, and not two.
            filled = sum(map(os.preadv, repeat(file.fileno()), zip(stretches), offsets))
        else:
            filled = 0
            for offset, stretch in zip(offsets, stretches, strict=True):
                file.seek(offset - first)
                filled += file.readinto(stretch)
    if filled != edges[-1] - edges[0]:
        raise _damaged(chunk, "has the wrong length")


def _text_edges(content: Array, count: int) -> Array | None:
    """Where each of a chunk's texts begins, with its length, and where the last ends. None unless the zeros
    of the lengths give them away, as they do where texts have under 256 bytes and none of those is 0."""
    is_zero = content[_LENGTH_BYTES:] == 0
    starts = np.flatnonzero(is_zero[1:] > is_zero[:-1]) + _LENGTH_BYTES
    # The empty texts that fill up a last chunk are all zeros.
    empty = len(content) - _LENGTH_BYTES * np.arange(count - len(starts), -1, -1)
    edges = np.append(starts, empty)
    if len(edges) != count + 1 or edges[0] != _LENGTH_BYTES or edges[-2] + _LENGTH_BYTES > len(content):
        return None
    if (gaps := np.diff(edges) - _LENGTH_BYTES).min() < 0:
        return None
    lengths = np.ndarray(len(content) - _LENGTH_BYTES + 1, "<u4", content, strides=(1,))[edges[:-1]]
    return edges if np.array_equal(lengths, gaps) else None


def _text_codec() -> Any:
    from numcodecs import VLenUTF8

    return VLenUTF8()


def _damaged(chunk: Location, fault: str) -> DamagedChunkError:
    return DamagedChunkError(f"Chunk {chunk} {fault}. Restore it from a copy, or make that store again.")
