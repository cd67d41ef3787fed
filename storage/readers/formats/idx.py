"""IDX, the format of MNIST and its kin, compressed or not."""

import struct
from functools import partial

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.binary import BinaryArray, read_exactly
from tileknn.storage.readers.arrays.raw_array import Container, SingleArray
from tileknn.storage.readers.content.compression import open_decompressed
from tileknn.storage.readers.source import Request

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def open_idx(location: Location, request: Request) -> Container:
    name = str(location)
    with open_decompressed(location) as stream:
        zeros, code, rank = struct.unpack(">HBB", read_exactly(stream, 4, name))
        if zeros or code not in _DTYPES:
            raise InputError(f"{name} does not begin as an IDX file does. Check the path.")
        shape = struct.unpack(f">{rank}I", read_exactly(stream, 4 * rank, name))
    array = BinaryArray(
        name, shape, np.dtype(_DTYPES[code]), partial(open_decompressed, location), 4 + 4 * rank
    )
    array.check_file(location)
    return SingleArray(array)
