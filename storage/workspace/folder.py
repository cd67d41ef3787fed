"""Where a run keeps what it writes: a folder on a disk or an object store, or one in memory."""

import io
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.location import PARTIAL_SUFFIX, Location
from tileknn.storage.rows import Array, MemoryRows, Rows, WritableRows, ranges
from tileknn.storage.store.chunks import ChunkAppender, ChunkedRows, checked_content, checksum, chunk_rows_for
from tileknn.storage.store.group import Store, open_held_store, with_digests
from tileknn.storage.store.manifest import DatasetManifest, Manifest
from tileknn.storage.store.metadata import write_metadata


class Appender(Protocol):
    """An array whose length is not known until its last row has come."""

    dtype: np.dtype[Any]

    def add(self, values: Array) -> None: ...

    def start_with(self, earlier: Rows) -> None:
        """Begin with the rows of an existing array."""

    def finish(self) -> Rows: ...


class Folder(Protocol):
    """A place for a run's arrays and checkpoints."""

    in_memory: ClassVar[bool]  # Whether what it holds counts against the memory ceiling.

    def __truediv__(self, name: str) -> "Folder":
        """A folder in this one, made if need be."""

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], chunk_rows: int) -> WritableRows:
        """An array that tasks fill, a chunk each."""

    def appender(self, name: str, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> Appender: ...

    def make_store(self, manifest: Manifest, arrays: Mapping[str, Rows]) -> Store:
        """Make this folder a store of `arrays`, copying those that are not here yet."""

    def for_output(self) -> "Folder":
        """The same folder, for arrays that will be committed as they are, and so synced."""
        return self

    def earlier_store(self) -> Store | None:
        """The store that an earlier run made here, if it is still whole."""
        return None

    def names(self) -> list[str]:
        """The files from which a run can resume."""

    def write(self, name: str, *parts: bytes | memoryview) -> None:
        """Leave a file for a later task."""

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes of a file, or none if it is absent."""

    def remove(self, name: str) -> None: ...

    def clear(self) -> None:
        for name in self.names():
            self.remove(name)

    def save_json(self, name: str, value: Any) -> None:
        """Leave a note, with a checksum, for a later task or run."""
        self._save(name, json.dumps(value).encode())

    def load_json(self, name: str) -> Any:
        """The note of this name, or None if it is absent or damaged."""
        content = self._load(name)
        return json.loads(content) if content else None

    def save_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        self._save(name, buffer.getbuffer())

    def load_arrays(self, name: str) -> dict[str, Array] | None:
        content = self._load(name)
        return dict(np.load(io.BytesIO(content))) if content else None

    def _save(self, name: str, content: bytes | memoryview) -> None:
        self.write(name, content, checksum(np.frombuffer(content, np.uint8)))

    def _load(self, name: str) -> bytes:
        return checked_content(self.read(name))


@dataclass(frozen=True)
class DiskFolder(Folder):
    """A folder that outlives its run, and that other processes can reach."""

    location: Location
    will_be_synced: bool = field(default=False, compare=False)
    in_memory: ClassVar[bool] = False

    def for_output(self) -> "DiskFolder":
        return replace(self, will_be_synced=True)

    def __truediv__(self, name: str) -> "DiskFolder":
        (self.location / name).make_folder()
        return DiskFolder(self.location / name)

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], chunk_rows: int) -> ChunkedRows:
        return ChunkedRows(
            (self / name).location, shape, dtype, chunk_rows, will_be_synced=self.will_be_synced
        )

    def appender(self, name: str, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> Appender:
        return ChunkAppender(self.array(name, (0, *row_shape), dtype, chunk_rows_for(row_shape, dtype)))

    def continued(self, name: str, earlier: Rows) -> Rows:
        """Make an array here that extends `earlier` by no rows, so that a commit leaves its chunks as they
        are."""
        (appender := self.appender(name, earlier.shape[1:], earlier.dtype)).start_with(earlier)
        return appender.finish()

    def make_store(self, manifest: Manifest, arrays: Mapping[str, Rows]) -> Store:
        stored = {name: self._hold(name, rows) for name, rows in arrays.items()}
        folders = [self.location, *(rows.location for rows in stored.values())]
        for folder in folders if self.location.is_local else ():
            for leftover in filter(PARTIAL_SUFFIX.search, folder.names()):  # Of a run that was killed.
                (folder / leftover).remove()
        manifest = replace(manifest, arrays=tuple(sorted(stored)))
        if isinstance(manifest, DatasetManifest):
            manifest = with_digests(manifest, stored)
        write_metadata(self.location, manifest, stored)
        return Store(manifest, stored, self.location)

    def _hold(self, name: str, rows: Rows) -> ChunkedRows:
        if isinstance(rows, ChunkedRows) and rows.location.parent == self.location:
            return rows
        chunk_rows = max(1, min(rows.shape[0], chunk_rows_for(rows.shape[1:], rows.dtype)))
        copy = self.array(name, rows.shape, rows.dtype, chunk_rows)
        for start, stop in ranges(0, rows.shape[0], -(-rows.chunk_rows // chunk_rows) * chunk_rows):
            copy.write(start, rows.read(start, stop))
        return copy

    def earlier_store(self) -> Store | None:
        try:
            (store := open_held_store(self.location)).verify()
        except InputError:  # None was finished, or a power cut took what was never synced.
            return None
        return store

    def names(self) -> list[str]:
        return self.location.names()

    def write(self, name: str, *parts: bytes | memoryview) -> None:
        (self.location / name).write(*parts)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            return (self.location / name).read(start, stop)
        except FileNotFoundError:
            return b""

    def remove(self, name: str) -> None:
        (self.location / name).remove()


class _OwnRows(MemoryRows):
    """Rows that a `MemoryFolder` made, unlike a caller's array, which may go on changing."""


class _MemoryAppender:
    def __init__(self, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.dtype, self._parts = dtype, [np.empty((0, *row_shape), dtype)]

    def add(self, values: Array) -> None:
        self._parts.append(values.astype(self.dtype))

    def start_with(self, earlier: Rows) -> None:
        self.add(earlier.read(0, earlier.shape[0]))

    def finish(self) -> Rows:
        return _OwnRows(np.concatenate(self._parts))


@dataclass(frozen=True)
class MemoryFolder(Folder):
    """A folder for a job that must not touch the disk. No later run can reach it."""

    in_memory: ClassVar[bool] = True
    _files: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)
    _folders: dict[str, "MemoryFolder"] = field(default_factory=dict, compare=False, repr=False)

    def __truediv__(self, name: str) -> "MemoryFolder":
        return self._folders.setdefault(name, MemoryFolder())

    def array(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], chunk_rows: int) -> WritableRows:
        return _OwnRows(np.empty(shape, dtype), chunk_rows)

    def appender(self, name: str, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> Appender:
        return _MemoryAppender(row_shape, dtype)

    def make_store(self, manifest: Manifest, arrays: Mapping[str, Rows]) -> Store:
        return Store(manifest, {name: self._hold(rows) for name, rows in arrays.items()})

    def _hold(self, rows: Rows) -> Rows:
        return rows if isinstance(rows, _OwnRows) else _OwnRows(rows.read(0, rows.shape[0]).copy())

    def names(self) -> list[str]:
        return sorted([*self._files, *self._folders])

    def write(self, name: str, *parts: bytes | memoryview) -> None:
        self._files[name] = b"".join(parts)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        return self._files.get(name, b"")[start:stop]

    def remove(self, name: str) -> None:
        self._files.pop(name, None)
        self._folders.pop(name, None)

    def save_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        """Leave nothing, since only a later run would read them."""


def has_files(folder: Folder, names: Iterable[str]) -> bool:
    return all(folder.read(name, 0, 1) for name in names)


def saved_arrays(folder: Folder, name: str, make: Callable[[], dict[str, Array]]) -> dict[str, Array]:
    """The arrays that an earlier run saved under this name. If none did, they are made and saved."""
    if (arrays := folder.load_arrays(name)) is None:
        folder.save_arrays(name, arrays := make())
    return arrays
