"""bfloat16, which NumPy lacks. It is the upper half of a float32, so widening it is exact."""

from collections.abc import Iterator

import numpy as np

from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.rows import Array


class Bfloat16Array(RawArray):
    """Reads as float32 an array that holds the bits of bfloat16 in any type of two bytes."""

    dtype = np.dtype(np.float32)

    def __init__(self, bits: RawArray) -> None:
        self.name, self.shape, self._bits = bits.name, bits.shape, bits

    @property
    def least_memory(self) -> int:
        return self._bits.least_memory + super().least_memory

    def batches(self, memory: int) -> Iterator[Array]:
        spare = (memory - self.least_memory) // 2
        for stored in self._bits.batches(self._bits.least_memory + spare):
            step = self.batch_rows(spare)
            for start in range(0, len(stored), step):
                bits = stored[start : start + step]
                wide = (bits if bits.dtype.kind == "u" else bits.view(np.uint16)).astype(np.uint32)
                wide <<= 16
                yield wide.view(np.float32)

    def cuts(self, rows: int) -> list[int]:
        return self._bits.cuts(rows)

    def between(self, start: int, stop: int) -> RawArray:
        return Bfloat16Array(self._bits.between(start, stop))

    def transposed(self, order: tuple[int, ...]) -> RawArray:
        return Bfloat16Array(self._bits.transposed(order))
