"""The plain binary files of benchmarks: MNIST's IDX, and .fvecs, .ivecs, .bvecs, .fbin, .u8bin and .i8bin."""

from functools import partial
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.binary import BinaryArray, read_array
from tileknn.storage.readers.arrays.raw_array import Container, DerivedArray, RawArray, SingleArray
from tileknn.storage.readers.content.compression import damaged, open_decompressed
from tileknn.storage.readers.source import Request
from tileknn.storage.rows import Array

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_DTYPES = {"fvecs": "<f4", "ivecs": "<i4", "bvecs": "u1", "fbin": "<f4", "u8bin": "u1", "i8bin": "i1"}


def open_idx(location: Location, request: Request) -> Container:
    name = str(location)
    with open_decompressed(location) as stream:
        *zeros, code, rank = read_array(stream, 4, "u1", name).tolist()
        if any(zeros) or code not in _IDX_DTYPES:
            raise InputError(f"{name} does not begin as an IDX file does. Check the path.")
        shape = tuple(read_array(stream, rank, ">u4", name).tolist())
        dtype, offset = np.dtype(_IDX_DTYPES[code]), stream.tell()
    array = BinaryArray(name, shape, dtype, partial(open_decompressed, location), offset)
    array.check_file(location)
    return SingleArray(array)


def _vecs(location: Location, dtype: np.dtype[Any]) -> RawArray:
    """Open an .fvecs file or the like, in which each row starts with its length as a little-endian int32."""
    name, size = str(location), location.size()
    with location.open() as file:
        width = read_array(file, 1, "<i4", name).item()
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
        shape = tuple(read_array(file, 2, "<u4", name).tolist())
    array = BinaryArray(name, shape, dtype, location.open, 8, can_seek=not location.is_web)
    array.check_size(location.size())
    return SingleArray(array)
