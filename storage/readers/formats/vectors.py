"""The files of nearest-neighbor benchmarks: .fvecs, .ivecs, .bvecs, .fbin, .u8bin and .i8bin."""

import struct
from typing import Any

import numpy as np

from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.binary import BinaryArray, read_exactly
from tileknn.storage.readers.arrays.raw_array import Container, DerivedArray, RawArray, SingleArray
from tileknn.storage.readers.content.compression import damaged
from tileknn.storage.readers.source import Request
from tileknn.storage.rows import Array

_DTYPES = {"fvecs": "<f4", "ivecs": "<i4", "bvecs": "u1", "fbin": "<f4", "u8bin": "u1", "i8bin": "i1"}


def _vecs(location: Location, dtype: np.dtype[Any]) -> RawArray:
    """Open an .fvecs file or the like, in which each row starts with its length as a little-endian int32."""
    name, size = str(location), location.size()
    with location.open() as file:
        (width,) = struct.unpack("<i", read_exactly(file, 4, name))
    record_bytes = 4 + width * dtype.itemsize
    if width < 1 or size % record_bytes:
        raise damaged(name, f"its {size:,} bytes are no whole number of rows of {width:,} values")

    def values(start: int, batch: Array) -> Array:
        lengths = batch[:, :4].view("<i4")[:, 0]
        if len(wrong := np.flatnonzero(lengths != width)):
            # No later row can be found after this one, so it cannot be skipped.
            raise damaged(
                name, f"row {start + wrong[0]} has {lengths[wrong[0]]:,} values, and row 0 {width:,}"
            )
        return batch[:, 4:].view(dtype)

    records = BinaryArray(name, (size // record_bytes, record_bytes), np.dtype("u1"), location.open, 0)
    return DerivedArray(name, (records.shape[0], width), dtype, [records], values)


def open_vectors(location: Location, request: Request) -> Container:
    name, suffix = str(location), location.name.lower().rpartition(".")[2]
    dtype = np.dtype(_DTYPES[suffix])
    if suffix.endswith("vecs"):
        return SingleArray(_vecs(location, dtype))
    with location.open() as file:
        shape = struct.unpack("<II", read_exactly(file, 8, name))
    array = BinaryArray(name, shape, dtype, location.open, 8, can_seek=not location.is_web)
    array.check_size(location.size())
    return SingleArray(array)
