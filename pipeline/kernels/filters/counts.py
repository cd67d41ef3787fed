"""The filters for hamming and jaccard, which count in integers where two rows' codes differ.

A code is a bit, or a byte, that only a feature's value decides. So features whose codes differ differ
themselves, and the count D of such codes is at most the true count. For rows of bits it is the true count.

Under hamming, the largest count within a limit is found by the distance's own division. Under jaccard, two
rows with a and b bits set have (a + b + D) / 2 in their union, and so

    2 D / (a + b + D) <= L   if and only if   D <= (a + b) L / (2 - L).

The tile has that factor in 65,536ths, rounded up. It stops at 65,535 of them, which passes every D below
a + b, and so every pair that is nearer than 1.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.cpus import current_cpu
from tileknn.pipeline.kernels.codegen.tiles import tiles_for
from tileknn.pipeline.kernels.costs import MOST_COUNTED_FEATURES
from tileknn.pipeline.kernels.filters.centering import batches_of
from tileknn.pipeline.kernels.filters.refine import Survivors
from tileknn.pipeline.kernels.filters.tile_runner import TileRunner
from tileknn.pipeline.kernels.metric import CountBound
from tileknn.pipeline.kernels.rows import Floats, KernelRows
from tileknn.pipeline.kernels.scratch import Scratch

_WHOLE = 2**16
_SCRAMBLER = 0x9E3779B97F4A7C15


def code_count(columns: int, bound: CountBound, by_bits: bool) -> int:
    """The number of codes, each in a byte of its own, that the tile takes for a row."""
    if not by_bits:
        return columns
    return (columns if bound.packed else -(-columns // 8)) * 8 // current_cpu().bit_counts.bits


def bit_codes(values: NDArray[Any], first: NDArray[Any], bound: CountBound) -> NDArray[Any]:
    """The rows' bits, eight to a byte. Of rows that are not packed, a bit says whether the value is another
    than in the row `first`. That loses nothing on features of two values."""
    return values if bound.packed else np.packbits(values != first, axis=1)


def most_differing(limits: Floats, ties_lose: NDArray[np.bool_], features: int) -> Floats:
    """The largest count that is within each hamming limit."""
    with np.errstate(under="ignore"):
        nearest = np.rint((capped := np.minimum(limits, 1.5)) * features)
    distances = nearest / features
    return np.asarray(nearest - ((distances > capped) | ((distances == capped) & ties_lose)))


class CountFilter:
    """Counts the bits, or the bytes, in which two rows' codes differ.

    The bits are those of `bit_codes`, by the first query. A byte is the value itself, or else a hash of it.
    """

    def __init__(self, queries: KernelRows, bound: CountBound, by_bits: bool, scratch: Scratch) -> None:
        cpu = current_cpu()
        tile = tiles_for(cpu).differing_bits if by_bits else tiles_for(cpu).differing_bytes
        self.name, self.panel_rows = f"{'bit' if by_bits else 'byte'} counts ({cpu.name})", tile.width
        count, columns = queries.values.shape
        self._bound, self._by_bits, self._first = bound, by_bits, queries.values[0]
        self._in_halves = by_bits and cpu.bit_counts.bits == 4
        self._features = columns * (8 if bound.packed else 1)
        self._runner = TileRunner(tile, count, code_count(columns, bound, by_bits), scratch)
        for which, values in batches_of(queries.values):
            self._encode(values, self._runner.query_codes[which], self._runner.query_terms[0, which])
        if self._in_halves:
            self._runner.query_codes[:] <<= 4

    def _encode(self, values: NDArray[Any], codes: NDArray[Any], set_bits: NDArray[np.int32]) -> None:
        if self._bound.of_union:
            set_bits[:] = np.bitwise_count(values).sum(axis=1, dtype=np.uint16)
        values = bit_codes(values, self._first, self._bound) if self._by_bits else _hashed(values)
        if self._in_halves:
            np.bitwise_and(values, 15, out=codes[:, : values.shape[1]])
            np.right_shift(values, 4, out=codes[:, values.shape[1] :])
        else:
            codes[:] = values

    def load(self, train: KernelRows) -> None:
        set_bits = np.zeros(len(train.values), np.int32)
        for which, values, codes in self._runner.filling(len(set_bits), batches_of(train.values)):
            self._encode(values, codes, set_bits[which])
        self._runner.put_row_terms(set_bits)

    def survivors(
        self, panels: NDArray[np.intp], limits: Floats, ties_lose: NDArray[np.bool_]
    ) -> Iterator[Survivors]:
        terms, capped = self._runner.query_terms, np.minimum(limits, 1.5)
        with np.errstate(under="ignore"):
            if self._bound.of_union:
                takes_all, takes_none = (capped > 1) | ((capped == 1) & ~ties_lose), (capped == 0) & ties_lose
                factors = np.minimum(np.ceil(capped / (2 - capped) * _WHOLE * (1 + 2.0**-40)), _WHOLE - 1)
                terms[1] = np.select([takes_all, takes_none], [MOST_COUNTED_FEATURES, -1], 0)
                terms[2] = np.where(takes_all, 0, factors)
            else:
                terms[1] = most_differing(limits, ties_lose, self._features)
        return self._runner.survivors(panels)


def _hashed(values: NDArray[Any]) -> NDArray[Any]:
    """Hash each value to a number below 256. Adding 0 makes one value of -0 and 0."""
    if values.dtype == np.uint8:
        return values
    bits: NDArray[Any] = (values + 0).view(f"u{values.itemsize}")
    bits ^= bits >> 4 * values.itemsize
    bits *= _SCRAMBLER >> 64 - 8 * values.itemsize | 1
    bits >>= 8 * values.itemsize - 8
    return bits
