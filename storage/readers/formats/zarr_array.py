"""The chunks of a Zarr array that another program wrote.

Zarr decodes them. But it reads an absent chunk, an empty shard or a hole in a shard as fill values,
without a word, and decodes at once all the chunks that a selection touches. So it reads through a strict
store, and is asked for a few chunks at a time.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import math
import re
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.buffer import cpu
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, StorePath

from tileknn.errors import DamagedChunkError, InputError, RunError
from tileknn.storage.location import Location, with_retries
from tileknn.storage.readers.arrays.chunked import Box, ChunkedArray, box_shape
from tileknn.storage.readers.bad_rows import check_exact
from tileknn.storage.rows import Array, Rows, ranges

# A search reads its rows many times, so past these one pass into a staged copy is cheaper.
_MOST_CHUNK_ROW_BYTES = 2**28
_LEAST_CHUNK_BYTES = 2**14
_MANY_CHUNKS = 2**12

# Several chunks at once share the cost of a call to Zarr, and hide a network's delay.
_MOST_CHUNKS_AT_ONCE = 8
_LOCAL_BYTES_AT_ONCE = 2**19
_REMOTE_BYTES_AT_ONCE = 2**23
_CODEC_BYTES = 2**19  # A decompressor's own state.

_HOLE = 2**64 - 1  # In a shard's index, the offset and the length of a chunk that was not written.
NOT_THERE = (FileNotFoundError, NotADirectoryError)
_OPENING = threading.Lock()  # Warning filters are shared by all threads.
# Not the pool of Zarr's event loop, which a caller's store may need while these threads wait for it.
_FETCHING = ThreadPoolExecutor(2 * _MOST_CHUNKS_AT_ONCE, "tileknn-zarr")


def location_of(store: Store, key: str = "") -> Location | None:
    """Where a store, or a key in it, is, if a path or a URL with options can say it."""
    root = None
    if isinstance(store, LocalStore):
        root = Location.of(store.root)
    elif isinstance(store, FsspecStore):
        filesystem = getattr(store.fs, "sync_fs", store.fs)
        options = {
            name: value for name, value in filesystem.storage_options.items() if name != "asynchronous"
        }
        is_chained = not options.keys().isdisjoint(("fo", "fs", "target_protocol"))
        if not (filesystem.storage_args or is_chained):
            root = replace(Location.of(filesystem.unstrip_protocol(store.path)), options=options)
    return root / key if root and key else root


@dataclass(frozen=True)
class StoreKey:
    """Stands in for a `Location` in a caller's own store, which may hold options that a URL cannot."""

    store: Store
    title: str
    key: str = ""

    def __str__(self) -> str:
        return f"{self.title}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> StoreKey:
        return StoreKey(self.store, self.title, f"{self.key}/{name}".strip("/"))

    @property
    def is_local(self) -> bool:
        return "://" not in self.title

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        wanted = None if stop is None else RangeByteRequest(start, stop)
        content = with_retries(lambda: sync(self.store.get(self.key, cpu.buffer_prototype, wanted)), self)
        if content is None:
            raise FileNotFoundError(str(self))
        return content.to_bytes()

    def size(self) -> int:
        return with_retries(lambda: sync(self.store.getsize(self.key)), self)

    def names(self) -> list[str]:
        async def listed() -> list[str]:
            return sorted([name async for name in self.store.list_dir(self.key)])

        return with_retries(lambda: sync(listed()), self)


class _StrictStore(Store):
    """The chunks of one array, where an absent, empty or cut one is an error.

    It is no `WrapperStore`: newer ones hand some reads straight to the store within, unchecked.
    """

    supports_writes = supports_deletes = supports_listing = False
    # Reading an array whose metadata is known calls none of these.
    exists = get_partial_values = set = delete = list = list_dir = list_prefix = None  # type: ignore[assignment]

    def __init__(self, array: ZarrArray) -> None:
        super().__init__(read_only=True)
        self._array = array

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        content = await asyncio.wrap_future(_FETCHING.submit(self._fetch, key, byte_range))
        return None if content is None else prototype.buffer.from_bytes(content)

    def _fetch(self, key: str, wanted: RangeByteRequest | SuffixByteRequest | None) -> bytes | None:
        file = self._array.folder / key
        try:
            if isinstance(wanted, SuffixByteRequest):
                size = file.size()
                wanted = RangeByteRequest(max(0, size - wanted.suffix), size)
            content = file.read(wanted.start, wanted.end) if wanted else file.read()
        except NOT_THERE:
            self._array.meet_absent(str(file))
            return None
        if not content:
            raise _damaged(file, "is empty")
        # Blosc trusts the length in its header, and would read past the end of a shorter chunk.
        if self._array.ends_in_blosc and int.from_bytes(content[12:16], "little") != len(content):
            raise _damaged(file, "has the wrong length")
        return content


class ZarrArray(ChunkedArray):
    """One array of a store. It is thread-safe, pickles as its folder and metadata, and opens again on
    first use."""

    def __init__(self, folder: Location | StoreKey, metadata: dict[str, Any], fill_missing: bool) -> None:
        self.name, self.folder = str(folder), folder
        self._metadata, self._fill_missing = {**metadata, "attributes": {}}, fill_missing
        self._opened: Any = None
        try:
            self._sharding, codecs = _codecs_of(metadata)
            array = self._open()
            self.shape, self.chunks, self._shards = array.shape, array.chunks, array.shards
            if 0 in self.chunks:
                raise ValueError("its chunks hold nothing")
        except (ValueError, LookupError, TypeError, ImportError, ArithmeticError, RuntimeError) as error:
            raise InputError(
                f"{folder} is a Zarr array that tileknn cannot read: {str(error).rstrip('.')}. Save it again "
                "with Zarr's default settings."
            ) from None
        self.dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        self.ends_in_blosc = not self._sharding and codecs[-1].endswith("blosc")
        self.file_shape = self._shards or self.chunks
        self._step = self._largest_step()
        # Each codec makes a copy, and a decompressor's growing buffer one more.
        self.overhead = min(len(codecs) + 1, 4) * math.prod(self._step) * self.item_bytes + _CODEC_BYTES
        if self._shards:
            self.overhead += 3 * 16 * math.prod(self._shards) // math.prod(self.chunks)  # Its index.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def _open(self) -> Any:
        if self._opened is None:
            # Zarr warns writers of codecs and types outside its specification. A reader has no choice.
            with _OPENING, warnings.catch_warnings(action="ignore"):
                self._opened = zarr.Array.from_dict(StorePath(_StrictStore(self)), dict(self._metadata))
        return self._opened

    def _largest_step(self) -> list[int]:
        """The shape, in whole chunks, of the most that Zarr is asked for at once."""
        most_bytes = _LOCAL_BYTES_AT_ONCE if self.folder.is_local else _REMOTE_BYTES_AT_ONCE
        left = min(_MOST_CHUNKS_AT_ONCE, most_bytes // (math.prod(self.chunks) * self.item_bytes))
        step = list(self.chunks)
        for axis in reversed(range(len(step))):
            count = max(1, min(left, math.ceil(self.shape[axis] / step[axis])))
            step[axis] *= count
            left //= count
        return step

    def in_place(self, memory: int) -> Rows | None:
        too_tall = self.chunk_row_bytes > min(memory - self.overhead, _MOST_CHUNK_ROW_BYTES)
        chunk_size = math.prod(self.chunks)
        too_fine = chunk_size * self.item_bytes < _LEAST_CHUNK_BYTES
        if too_tall or (too_fine and math.prod(self.shape) > _MANY_CHUNKS * chunk_size):
            return None
        chunk_rows = max(1, min(self.chunks[0], self.shape[0]))
        return _ZarrRows(self, (self.shape[0], self.width), self.dtype, chunk_rows, self.overhead)

    def read(self, box: Box) -> Array:
        result = np.empty(box_shape(box), self.dtype)
        if result.size:
            for shard_box in _split(box, self._shards) if self._shards else ():
                self._check_shard(shard_box)
            for step_box in _split(box, self._step):
                self._decode(step_box, result[_relative(step_box, box)] if box else result)
        return result

    def _decode(self, box: Box, target: Array) -> None:
        try:
            if self.dtype.kind in "biuf":
                self._open().get_basic_selection(box, out=cpu.NDBuffer.from_numpy_array(target))
            else:
                target[...] = self._open()[box]
        except Exception as error:  # Each codec has its own exceptions.
            if isinstance(error, RunError | MemoryError) or getattr(error, "errno", None):
                raise
            # One by one, to name the first chunk at fault.
            if len(chunk_boxes := list(_split(box, self.chunks))) > 1:
                for chunk_box in chunk_boxes:
                    self._decode(chunk_box, target[_relative(chunk_box, box)])
            if isinstance(error, InputError):
                raise
            raise _damaged(self.file_of(box), f"cannot be decoded ({error})") from None

    def file_of(self, box: Box) -> Location | StoreKey:
        position = tuple(side.start // size for side, size in zip(box, self.file_shape, strict=True))
        return self.folder / str(self._open().metadata.encode_chunk_key(position))

    def _check_shard(self, box: Box) -> None:
        """Look up this box's chunks in their shard's index. No store can see a hole there, since Zarr
        fills it without asking, and the answer would be silently wrong."""
        shard, counts = self.file_of(box), np.floor_divide(self._shards, self.chunks)
        try:
            size = shard.size()
        except NOT_THERE:
            return  # The store meets that.
        entry_bytes = 16 * math.prod(counts.tolist())
        index_bytes = entry_bytes + 4 * (len(self._sharding["index_codecs"]) - 1)  # With its checksum.
        if size < index_bytes:
            raise _damaged(shard, "is cut off" if size else "is empty")
        start = 0 if self._sharding.get("index_location") == "start" else size - index_bytes
        index = np.frombuffer(shard.read(start, start + entry_bytes), "<u8").reshape(*counts, 2)
        wanted = tuple(
            slice(side.start % outer // inner, (side.stop - 1) % outer // inner + 1)
            for side, outer, inner in zip(box, self._shards, self.chunks, strict=True)
        )
        holes = (index[wanted] == _HOLE).all(axis=-1)
        offsets, lengths = index[wanted][~holes].T
        if ((lengths == 0) | (lengths > size) | (offsets > size - lengths)).any():
            raise _damaged(shard, "is cut off, or has a damaged index")
        if holes.any():
            position = np.argwhere(holes)[0] + np.floor_divide([side.start for side in box], self.chunks)
            self.meet_absent(f"{position.tolist()} in the shard {shard}")

    def meet_absent(self, chunk: str) -> None:
        """Raise, unless this chunk may be read as the fill value."""
        try:
            (self.folder / ("zarr.json" if self._metadata.get("zarr_format") == 3 else ".zarray")).size()
        except NOT_THERE:  # To a worker that cannot see the store, every chunk looks merely absent.
            raise RunError(
                f"{self.name} is gone, or this worker cannot see it. Put it where all workers reach it."
            ) from None
        if not self._fill_missing:
            raise DamagedChunkError(
                f"Chunk {chunk} is missing. If it was lost, restore it. Zarr also leaves out a chunk that "
                f"holds only the fill value ({self._open().fill_value}): if so, pass `--missing-chunks fill`."
            )


@dataclass(frozen=True)
class _ZarrRows:
    """A Zarr array as flattened `Rows`."""

    array: ZarrArray
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int
    read_overhead: int

    def read(self, start: int, stop: int) -> Array:
        rows = self.array.read(self._box(start, stop)).reshape(stop - start, self.shape[1])
        check_exact(rows, self.array.name, start)
        return rows

    def files(self, start: int, stop: int) -> Iterator[Location]:
        """The files that hold these rows, where the store has a location."""
        files = map(self.array.file_of, _split(self._box(start, stop), self.array.file_shape))
        located = (location_of(one.store, one.key) if isinstance(one, StoreKey) else one for one in files)
        return filter(None, located)

    def _box(self, start: int, stop: int) -> Box:
        return (slice(start, stop), *(slice(0, length) for length in self.array.shape[1:]))


def _codecs_of(metadata: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The settings of the shards, if any, and the names of a chunk's codecs in the order of encoding."""
    sharding: dict[str, Any] = {}
    if metadata.get("zarr_format") != 3:
        codecs = [*(metadata.get("filters") or ()), metadata.get("compressor")]
        names = ["bytes", *(codec["id"] for codec in codecs if codec)]
    elif metadata["chunk_grid"]["name"] != "regular":
        raise ValueError("its chunks differ in size")
    elif (names := _names(metadata["codecs"])) == ["sharding_indexed"]:
        sharding = metadata["codecs"][0]["configuration"]
        names, index = _names(sharding["codecs"]), sharding["index_codecs"]
        if _names(index) not in (["bytes"], ["bytes", "crc32c"]) or '"big"' in json.dumps(index):
            raise ValueError("its shard index has an unusual encoding")
    if "sharding_indexed" in names:
        raise ValueError("its shards are nested, or wrapped in other codecs")
    # At any depth, since a codec's settings may name another.
    chain = json.dumps([metadata.get(key) for key in ("codecs", "filters", "compressor")])
    if any("pickle" in name for name in (*names, *re.findall(r'"(?:id|name)": "([^"]*)', chain))):
        raise ValueError("it holds pickles, and loading those could run code")
    return sharding, names


def _names(codecs: list[Any]) -> list[str]:
    return [codec if isinstance(codec, str) else codec["name"] for codec in codecs]


def _split(box: Box, sizes: tuple[int, ...] | list[int]) -> Iterator[Box]:
    """The box, cut along each axis at the multiples of its size."""
    cuts = (ranges(side.start, side.stop, size) for side, size in zip(box, sizes, strict=True))
    return itertools.product(*(itertools.starmap(slice, one) for one in cuts))


def _relative(inner: Box, outer: Box) -> Box:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(side.start - origin.start, side.stop - origin.start) for side, origin in pairs)


def _damaged(file: Location | StoreKey, fault: str) -> DamagedChunkError:
    return DamagedChunkError(f"Chunk {file} {fault}. Restore it from a copy, or write that store again.")
