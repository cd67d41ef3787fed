"""Records on their way into another order: files that are sorted into slices, each of which is read alone.

A piece starts with a table that has each slice's offset and digest. The slices follow, as Arrow batches.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial as bind
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tileknn.errors import RunError
from tileknn.storage.prefetch import map_ahead_if_waiting
from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT, as_bytes, row_bytes
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder, MemoryFolder

_KEY = "key"
_SUFFIX = ".piece"
_ENTRY = struct.Struct("<QQQ")  # A slice's start, its stop and its digest.
_LARGEST_PIECE = 2**33
_READS_AT_ONCE = 16

Batch = Any  # Arrow's record batch.


class _Entry(NamedTuple):
    piece: str
    number: int
    start: int
    stop: int
    digest: int


@dataclass(frozen=True)
class RecordType:
    """The columns that travel with each key: name → a row's shape and its dtype."""

    columns: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]

    @functools.cached_property
    def schema(self) -> Any:
        types = {
            name: pa.large_string() if dtype == TEXT else pa.binary(row_bytes(shape, dtype))
            for name, (shape, dtype) in self.columns.items()
        }
        return pa.schema({_KEY: pa.int64(), **types})

    def to_arrow(self, name: str, values: Array) -> Any:
        kind = self.schema.field(name).type
        if values.dtype == TEXT:
            return pa.array(values, kind)
        content = as_bytes(np.ascontiguousarray(values))
        return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(content)])

    def batch(self, keys: Array, **columns: Any) -> Batch:
        """Records with these keys and columns, which are NumPy's arrays or Arrow's."""
        arrays = (
            self.to_arrow(name, one) if isinstance(one, np.ndarray) else one for name, one in columns.items()
        )
        return pa.record_batch([pa.array(keys, pa.int64()), *arrays], schema=self.schema)

    def column(self, batch: Batch, name: str) -> Array:
        (shape, dtype), column = self.columns[name], batch[name]
        if dtype == TEXT:
            return np.asarray(column.to_numpy(zero_copy_only=False))
        content = column.buffers()[1] if len(column) else b""
        values = np.frombuffer(
            content, dtype, len(column) * math.prod(shape), column.offset * column.type.byte_width
        )
        return values.reshape(len(column), *shape)


def keys_of(batch: Batch) -> Array:
    return np.asarray(batch[_KEY].to_numpy())


def joined(batches: Sequence[Batch], records: RecordType) -> Batch:
    if not batches:
        return pa.RecordBatch.from_pylist([], records.schema)
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


@dataclass(frozen=True)
class Spill:
    """A folder of pieces, whose records have their keys in `keys`. A slice covers `stride` keys."""

    folder: Folder
    records: RecordType
    keys: Range
    stride: int
    piece_bytes: int

    @property
    def slices(self) -> int:
        return -(-self.keys.rows // self.stride)

    def slice_keys(self, number: int) -> Range:
        start = self.keys.start + number * self.stride
        return Range(start, min(start + self.stride, self.keys.stop))

    def pieces(self) -> list[str]:
        return [name for name in self.folder.names() if name.endswith(_SUFFIX)]

    def write(self, name: str, batches: Iterable[Batch]) -> list[str]:
        """Leave these records, and return the names of their pieces."""
        with self.writing(name, pieces := list[str]()) as add:
            for batch in batches:
                add(batch)
        return pieces

    @contextmanager
    def writing(self, name: str, pieces: list[str]) -> Iterator[Callable[[Batch], None]]:
        """Take one task's records, in as many pieces as they need. Their names are added to `pieces`."""
        waiting, waiting_bytes = list[Batch](), 0

        def flush() -> None:
            nonlocal waiting_bytes
            if waiting:
                batch, waiting[:], waiting_bytes = joined(waiting, self.records), [], 0
                pieces.append(self._write_piece(name, batch))
                del batch
                # Arrow would keep what it has freed until several more pieces are written.
                pa.default_memory_pool().release_unused()

        def add(batch: Batch) -> None:
            nonlocal waiting_bytes
            if waiting_bytes + batch.nbytes > self.piece_bytes:
                flush()
            waiting.append(batch)
            waiting_bytes += batch.nbytes

        yield add
        flush()

    def _write_piece(self, name: str, batch: Batch) -> str:
        """Write a piece, named after its content, since two copies of a task may cut theirs differently."""
        numbers = ((keys_of(batch) - self.keys.start) // self.stride).astype(np.min_scalar_type(self.slices))
        edges = np.append(0, np.bincount(numbers, minlength=self.slices).cumsum()).tolist()
        batch = batch.take(np.argsort(numbers, kind="stable"))
        table, contents, offset = [], [], self.slices * _ENTRY.size
        for number, (start, stop) in enumerate(pairwise(edges)):
            content = memoryview(batch.slice(start, stop - start).serialize() if start < stop else b"")
            table.append(
                _ENTRY.pack(offset, offset + len(content), xxhash.xxh3_64_intdigest(content, number))
            )
            contents.append(content)
            offset += len(content)
        piece = f"{name}-{xxhash.xxh3_64_hexdigest(head := b''.join(table))}{_SUFFIX}"
        self.folder.write(piece, head, *contents)
        return piece

    def read(self, pieces: Sequence[str], number: int) -> Iterator[Batch]:
        """One slice of each piece, about a piece's worth at a time."""
        schema = self.records.schema
        entries = map_ahead_if_waiting(bind(self._entry, number=number), pieces, _READS_AT_ONCE)
        for group in _grouped(entries, self.piece_bytes):
            contents = filter(None, map_ahead_if_waiting(self._content, group, _READS_AT_ONCE))
            yield joined(
                [pa.ipc.read_record_batch(pa.py_buffer(one), schema) for one in contents], self.records
            )

    def _entry(self, piece: str, number: int) -> _Entry:
        stored = self.folder.read(piece, number * _ENTRY.size, (number + 1) * _ENTRY.size)
        entry = _Entry(piece, number, *_ENTRY.unpack(stored.ljust(_ENTRY.size, b"\0")))
        if not 0 < entry.start <= entry.stop < _LARGEST_PIECE:
            raise _damaged(piece)
        return entry

    def _content(self, entry: _Entry) -> bytes:
        content = self.folder.read(entry.piece, entry.start, entry.stop) if entry.start < entry.stop else b""
        if xxhash.xxh3_64_intdigest(content, entry.number) != entry.digest:
            raise _damaged(entry.piece)
        return content

    def drop_if_damaged(self, piece: str) -> None:
        (held := MemoryFolder()).write(piece, self.folder.read(piece))  # One request, not two a slice.
        copy = replace(self, folder=held)
        try:
            for number in range(self.slices):
                copy._content(copy._entry(piece, number))
        except RunError:
            self.folder.remove(piece)


def _grouped(entries: Iterable[_Entry], most_bytes: int) -> Iterator[list[_Entry]]:
    """Consecutive entries, as many at a time as fit, and at least one."""
    group, size = list[_Entry](), 0
    for entry in entries:
        if group and size + entry.stop - entry.start > most_bytes:
            yield group
            group, size = [], 0
        group.append(entry)
        size += entry.stop - entry.start
    if group:
        yield group


def _damaged(piece: str) -> RunError:
    return RunError(f"Checkpoint {piece} is damaged. Run the same command again, which makes it anew.")
