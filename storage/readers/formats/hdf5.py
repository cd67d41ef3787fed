"""HDF5 files, anndata's .h5ad and netCDF-4 among them."""

import gc
import math
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

import h5py
import numpy as np

from tileknn.errors import DamagedChunkError, InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.chunked import BoxReader, ChunkedArray
from tileknn.storage.readers.arrays.hierarchy import ATTRIBUTES, ArrayOrGroup, Hierarchy
from tileknn.storage.readers.content.unread import (
    CELL_RANGER,
    FILTERED_HDF5,
    FILTERED_NETCDF,
    LOOM,
    PANDAS_HDF5,
)
from tileknn.storage.readers.source import Request
from tileknn.storage.rows import ranges

_LIBRARY_BYTES = 2**20  # Buffers for conversion, and the index of the chunks.
_MOST_CHUNKS_A_READ = 256  # HDF5 keeps several kilobytes for each chunk that a read touches.
_BYTES_A_CHUNK = 2**13
_CELL_RANGER_ARRAYS = ("barcodes", "data", "indices", "indptr", "shape")
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"  # It marks a dataset without values.
# netCDF's default fill values. Bytes have one too, but by convention it is a value like any other.
_NETCDF_FILLS: dict[str, float] = {"i2": 1 - 2**15, "u2": 2**16 - 1, "i4": 1 - 2**31, "u4": 2**32 - 1}
_NETCDF_FILLS |= {"i8": 2 - 2**63, "u8": 2**64 - 2, "f4": 15.0 * 2**119, "f8": 15.0 * 2**119}


class _RemoteFile:
    """A file that pauses the garbage collector while it is read. h5py then holds its lock, and waits for the
    thread that downloads. A collection on that thread, of any object of h5py's, would wait for the lock."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, size: int) -> bytes:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return self._file.read(size)
        finally:
            if was_enabled:
                gc.enable()


class OpenFile:
    """Stands in for a `Location` where the caller has the file open, and may have changed it since."""

    def __init__(self, given: Any, name: str) -> None:
        if not given:
            raise InputError(f"The HDF5 file of {name} is closed. Keep it open, or pass its path.")
        self.file, self._name = given.file, str(given.file.filename)

    def __str__(self) -> str:
        return self._name


@contextmanager
def _open(location: Location | OpenFile, cache_bytes: int = 0) -> Iterator[Any]:
    """Open the file for one read. Nothing stays open between reads, so a source needs no closing."""
    try:
        with ExitStack() as stack:
            if isinstance(location, OpenFile):
                yield location.file
                return
            file = location.url if location.is_local else _RemoteFile(stack.enter_context(location.open()))
            yield stack.enter_context(h5py.File(file, "r", rdcc_nbytes=cache_bytes))
    except InputError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"{location} cannot be read as HDF5: {error}. If it is cut off or damaged, copy it again; if "
            "another program is writing it, let that finish."
        ) from None


class _Dataset(ChunkedArray):
    def __init__(self, location: Location | OpenFile, path: str, fill_missing: bool) -> None:
        self._location, self._path, self.name = location, path, f"{location}/{path}"
        with _open(location) as file:
            dataset = file[path]
            self.shape, self.dtype = dataset.shape, dataset.dtype
            self._is_chunked = dataset.chunks is not None
            self.chunks = dataset.chunks or (1,) * max(1, len(self.shape))
            self._chunk_counts = [
                -(-length // size) for length, size in zip(self.shape, self.chunks, strict=False)
            ]
            # These read as fill values when the other file is gone, and a change there would go unseen.
            if dataset.is_virtual or dataset.external or dataset.file != file:
                raise InputError(f"{self.name} keeps its values in other files. Name those files instead.")
            if dataset.dtype.hasobject and h5py.check_string_dtype(dataset.dtype) is None:
                raise InputError(f"{self.name} holds lists or references. Save it as a plain array.")
            _check_filters(dataset, str(location))
            if dataset.size and not fill_missing:
                self._check_written(dataset)
        self._chunk_bytes = math.prod(self.chunks) * self.item_bytes
        self.overhead = _LIBRARY_BYTES
        if self._is_chunked:
            touched = max(
                min(_MOST_CHUNKS_A_READ, math.prod(self._chunk_counts)), math.prod(self._chunk_counts[1:])
            )
            self.overhead += 3 * self._chunk_bytes + touched * _BYTES_A_CHUNK

    def _check_written(self, dataset: Any) -> None:
        expected = math.prod(self._chunk_counts) if self._is_chunked else 1
        written = dataset.id.get_num_chunks() if self._is_chunked else int(dataset.id.get_storage_size() > 0)
        if written < expected:
            raise DamagedChunkError(
                f"{self.name} has {written:,} of its {expected:,} chunks; the rest were never written. "
                f"To read them as the fill value ({dataset.fillvalue}), pass `--missing-chunks fill`."
            )

    def chunk_ranges(self, axis: int, most: int = 1) -> Iterator[tuple[int, int]]:
        if self._is_chunked and not axis:
            side_by_side = math.prod(self._chunk_counts[1:])
            most = min(most, self.chunks[0] * (_MOST_CHUNKS_A_READ // side_by_side))
        return super().chunk_ranges(axis, most)

    @contextmanager
    def reader(self) -> Iterator[BoxReader]:
        # A chunk that the cache cannot hold is read a row at a time, many times more slowly.
        with _open(self._location, self._chunk_bytes) as file:
            yield file[self._path].__getitem__


class Hdf5File(Hierarchy):
    """The groups and arrays of an HDF5 file."""

    def __init__(self, location: Location | OpenFile, request: Request) -> None:
        self._location, self._fill_missing = location, request.fill_missing_chunks
        super().__init__(str(location))

    def look_up(self, path: str) -> ArrayOrGroup | None:
        with _open(self._location) as file:
            item = file.get(path or "/")
            if not isinstance(item, h5py.Group | h5py.Dataset):
                return None
            if "pandas_type" in item.attrs:  # It has one array for each type, so that none is the table.
                raise PANDAS_HDF5.refusal(Location.of(self.name), item.name)
            if isinstance(item, h5py.Group) and all(name in item for name in _CELL_RANGER_ARRAYS):
                raise CELL_RANGER.refusal(Location.of(self.name), item.name)
            if item.name == "/matrix" and "row_attrs" in file and "col_attrs" in file:
                raise LOOM.refusal(Location.of(self.name))
            attributes = {key: _plain(item.attrs[key]) for key in ATTRIBUTES if key in item.attrs}
            if isinstance(item, h5py.Group):
                return ArrayOrGroup(attributes)
            # HDF5's "empty" dataset has no shape, and is no array.
            if item.shape is None or str(_plain(item.attrs.get("NAME"))).startswith(_BARE_DIMENSION):
                return None
            if item.dtype.names:
                attributes.setdefault("encoding-type", "rec-array")
            if "_FillValue" not in attributes and (mark := _default_fill(item, self.name)) is not None:
                attributes["_FillValue"] = mark
            open_array = partial(_Dataset, self._location, path, fill_missing=self._fill_missing)
            fill_value = item.fillvalue if item.dtype.kind in "iuf" else None
            return ArrayOrGroup(attributes, item.shape, open_array, _dimensions(item), fill_value)

    def attributes(self, key: str) -> dict[str, Any]:
        with _open(self._location) as file:
            stored = {name: _plain(value) for name, value in file[key or "/"].attrs.items()}
        # netCDF stores a number as an array of one.
        return {name: one[0] if np.shape(one) == (1,) else one for name, one in stored.items()}

    def children(self, path: str) -> list[str]:
        with _open(self._location) as file:
            return [name for name in file[path or "/"] if isinstance(name, str)]


def _check_filters(dataset: Any, file: str) -> None:
    """Refuse an array that needs a plugin, for lack of which HDF5 would call it damaged."""
    settings = dataset.id.get_create_plist()
    for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            kind = FILTERED_NETCDF if _is_variable(dataset) else FILTERED_HDF5
            raise kind._replace(title=f"{kind.title} (number {number})").refusal(Location.of(file))


def _is_variable(dataset: Any) -> bool:
    """Whether netCDF wrote this array."""
    return "DIMENSION_LIST" in dataset.attrs or "_Netcdf4Dimid" in dataset.attrs


def _default_fill(dataset: Any, file: str) -> float | None:
    """What netCDF puts where a variable that has no mark of its own was never written."""
    mark = _NETCDF_FILLS.get(dataset.dtype.str[1:])
    if mark is None or not _is_variable(dataset) or dataset.fillvalue != mark:
        return None
    if dataset.ndim != 1:
        return mark
    _check_filters(dataset, file)
    # Whole numbers that may have gaps become text as ids or truth, so only real gaps count.
    pieces = (dataset[start:stop] for start, stop in ranges(0, len(dataset), 2**17))
    return mark if any((piece == mark).any() for piece in pieces) else None


def _dimensions(dataset: Any) -> tuple[str, ...] | None:
    """The names of a netCDF variable's dimensions, which are HDF5's scales."""
    if "DIMENSION_LIST" not in dataset.attrs:
        return (posixpath.basename(dataset.name),) if dataset.is_scale and dataset.ndim == 1 else None
    return tuple(posixpath.basename(axis[0].name or "") if len(axis) else "" for axis in dataset.dims)


def _plain(value: Any) -> Any:
    return str(value, "utf-8") if isinstance(value, bytes | np.bytes_) else value
