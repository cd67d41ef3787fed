"""safetensors: a header in JSON, and then each tensor's bytes.

Its own library reads only local files, and gives NumPy no bfloat16, so the header is read here.
"""

import json
from typing import NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.bfloat16 import Bfloat16Array
from tileknn.storage.readers.arrays.binary import BinaryArray, read_exactly
from tileknn.storage.readers.arrays.raw_array import Container, RawArray
from tileknn.storage.readers.content.compression import damaged
from tileknn.storage.readers.source import Request

_MOST_HEADER_BYTES = 10**8  # As in the format's own library.
_DTYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}"
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}


class _Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # In the file, in bytes.
    stop: int


class SafetensorsFile(Container):
    """The tensors of a file, by name."""

    def __init__(self, location: Location, request: Request) -> None:
        self.name, self._location = str(location), location
        with location.open() as file:
            length = int.from_bytes(read_exactly(file, 8, self.name), "little")
            header = read_exactly(file, length, self.name) if length <= _MOST_HEADER_BYTES else b""
        try:
            entries = {name: one for name, one in json.loads(header).items() if name != "__metadata__"}
            self._tensors = {
                name: _Tensor(
                    str(one["dtype"]), tuple(one["shape"]), *(8 + length + at for at in one["data_offsets"])
                )
                for name, one in entries.items()
            }
            counts = [count for one in entries.values() for count in (*one["shape"], *one["data_offsets"])]
            if not all(type(count) is int and count >= 0 for count in counts):
                raise ValueError
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise damaged(self.name, "it has no valid safetensors header") from None
        end = max((tensor.stop for tensor in self._tensors.values()), default=8 + length)
        if (size := location.size()) != end:
            raise damaged(self.name, f"its header promises {end:,} bytes, but it holds {size:,}")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._tensors.items()}

    def array(self, path: str) -> RawArray | None:
        if (tensor := self._tensors.get(path)) is None:
            return None
        name, location = f"{self.name}/{path}", self._location
        if tensor.dtype not in _DTYPES:
            raise InputError(f"{name} holds {tensor.dtype}, which tileknn does not read. Save it as float16.")
        dtype = np.dtype(_DTYPES[tensor.dtype])
        array = BinaryArray(
            name,
            tensor.shape,
            dtype,
            location.open,
            tensor.start,
            can_seek=not location.is_web,
            ends_stream=False,
        )
        array.check_size(tensor.stop)
        return Bfloat16Array(array) if tensor.dtype == "BF16" else array
