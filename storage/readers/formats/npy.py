"""NumPy's .npy. Nothing in one is ever unpickled."""

import io
import warnings
from functools import partial

from numpy.lib import format as npy_format

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.binary import BinaryArray, Opener
from tileknn.storage.readers.arrays.raw_array import Container, SingleArray
from tileknn.storage.readers.content.compression import damaged, open_decompressed
from tileknn.storage.readers.source import Request

_HEADER_BYTES = 2**14  # NumPy itself refuses a header of over 10,000.


def open_npy(location: Location, request: Request) -> Container:
    array = read_header(str(location), partial(open_decompressed, location))
    refuse_objects(array)
    array.check_file(location)
    return SingleArray(array)


def read_header(name: str, opener: Opener) -> BinaryArray:
    with opener() as stream:
        head = io.BytesIO(stream.read(_HEADER_BYTES))
    try:
        # NumPy warns of the headers that Python 2 wrote, and reads them well.
        with warnings.catch_warnings(action="ignore"):
            major, _ = npy_format.read_magic(head)
            read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
            shape, fortran_order, dtype = read(head)
    except Exception:  # The header is Python source, and its parser has many exceptions.
        raise damaged(name, "it has no valid .npy header") from None
    if min(shape, default=0) < 0 or dtype.subdtype or not dtype.itemsize:
        raise damaged(name, "it has no valid .npy header")
    return BinaryArray(name, shape, dtype, opener, head.tell(), fortran_order)


def refuse_objects(array: BinaryArray) -> None:
    if array.dtype.hasobject:
        raise InputError(
            f"{array.name} holds pickled Python objects, and loading those could run code. Save it again "
            "as numbers or as text, such as with `array.astype(str)`."
        )
