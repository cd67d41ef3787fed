"""safetensors: a header in JSON, and then each tensor's bytes.

Its own library reads only local files, and gives NumPy no bfloat16, so the header is read here.
"""

import json

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.bfloat16 import from_bfloat16
from tileknn.storage.readers.arrays.binary import BinaryArray, read_array
from tileknn.storage.readers.arrays.raw_array import Container, RawArray
from tileknn.storage.readers.content.compression import damaged
from tileknn.storage.readers.source import Request

_MOST_HEADER_BYTES = 10**8  # As in the format's own library.
_DTYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}"
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}


class SafetensorsFile(Container):
    """The tensors of a file, by name."""

    def __init__(self, location: Location, request: Request) -> None:
        super().__init__(str(location))
        with location.open() as file:
            length = read_array(file, 1, "<u8", self.name).item()
            header = read_array(file, length if length <= _MOST_HEADER_BYTES else 0, "u1", self.name)
        self._tensors: dict[str, tuple[str, int]] = {}  # The type of each, and where in the file it stops.
        self.arrays: dict[str, BinaryArray] = {}
        try:
            for path, entry in json.loads(header.tobytes()).items():
                if path != "__metadata__":
                    shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
                    if not all(type(count) is int and count >= 0 for count in (*shape, start, stop)):
                        raise ValueError
                    self._tensors[path] = (kind := str(entry["dtype"])), 8 + length + stop
                    name, dtype = f"{self.name}/{path}", np.dtype(_DTYPES.get(kind, "V"))
                    array = BinaryArray(name, shape, dtype, location.open, 8 + length + start)
                    array.can_seek, array.ends_stream = not location.is_web, False
                    self.arrays[path] = array
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise damaged(self.name, "it has no valid safetensors header") from None
        end = max((stop for *_, stop in self._tensors.values()), default=8 + length)
        if (size := location.size()) != end:
            raise damaged(self.name, f"its header promises {end:,} bytes, but it holds {size:,}")

    def array(self, path: str) -> RawArray | None:
        if path not in self._tensors:
            return None
        array, (kind, stop) = self.arrays[path], self._tensors[path]
        if kind not in _DTYPES:
            raise InputError(f"{array.name} holds {kind}, which tileknn does not read. Save it as float16.")
        array.check_size(stop)
        return from_bfloat16(array) if kind == "BF16" else array
