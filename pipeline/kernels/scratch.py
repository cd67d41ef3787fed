"""Buffers that a scan uses again and again, because fresh memory costs a page fault every 4 KB."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_CACHE_LINE = 64


class Scratch:
    def __init__(self) -> None:
        self._buffers: dict[str, NDArray[np.uint8]] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An array with arbitrary contents that starts on a cache line. It replaces the last of that name."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            raw = np.empty(size + _CACHE_LINE, np.uint8)
            self._buffers[name] = raw[-raw.ctypes.data % _CACHE_LINE :]
        return self._buffers[name][:size].view(dtype).reshape(shape)
