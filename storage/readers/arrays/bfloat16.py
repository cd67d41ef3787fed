"""Arrays of bfloat16, which are read as float32."""

import numpy as np

from tileknn.storage.readers.arrays.raw_array import DerivedArray, RawArray
from tileknn.storage.rows import Array, ComputedRows, MemoryRows, Rows, power_of_two_below


def from_bfloat16(bits: RawArray) -> RawArray:
    """Read as float32 an array that holds the bits of bfloat16, which NumPy has no type for."""
    return _Bfloat16(bits.name, bits.shape, np.dtype(np.float32), [bits], _widened)


class _Bfloat16(DerivedArray):
    """An array of bfloat16. One in memory is widened as it is read, and never as a whole."""

    def in_place(self, memory: int) -> Rows | None:
        if not isinstance(bits := self.stored[0].in_place(memory), MemoryRows):
            return None
        chunk_rows = power_of_two_below(2**16 // self.row_bytes)  # So that rows are not picked one by one.
        return ComputedRows(bits.shape, self.dtype, lambda *rows: _widened(0, bits.read(*rows)), chunk_rows)


def _widened(start: int, bits: Array) -> Array:
    # A bfloat16 is the upper half of a float32, so this is exact.
    halves = bits if bits.dtype.kind == "u" else bits.view(np.uint16)
    return np.asarray(np.left_shift(halves, 16, dtype=np.uint32)).view(np.float32)
