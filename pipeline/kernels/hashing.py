"""Hashes of dense rows, and a table that brings equal keys together. They only propose equal rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.rows import Integers, contiguous

_ODD, _OTHER_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)


def row_hashes(values: NDArray[Any]) -> NDArray[np.uint64]:
    """Hash each row of one of the kernels' dtypes. Rows of equal values get equal hashes, -0 being 0."""
    hashes = np.empty(len(values), np.uint64)
    _hash_rows(contiguous(values, values.dtype), hashes)
    return hashes


@bare_kernel
def _hash_rows(values: NDArray[Any], hashes: NDArray[np.uint64]) -> None:
    for row in range(len(values)):
        total = np.uint64(0)
        for column in range(values.shape[1]):
            bits = np.float64(np.float64(values[row, column]) + 0.0).view(np.uint64)
            bits = ((bits ^ (bits >> np.uint64(32))) + np.uint64(column) * _ODD) * _OTHER_ODD
            total += (bits ^ (bits >> np.uint64(29))) * _ODD
        hashes[row] = total


def first_with_key(keys: Integers) -> Integers:
    """For each key, the first position that has the same. Their low bits must be well mixed."""
    table, firsts = np.full(2 << len(keys).bit_length(), -1, np.int32), np.empty(len(keys), np.int64)
    _find_firsts(contiguous(keys, keys.dtype), table, firsts)
    return firsts


@bare_kernel
def _find_firsts(keys: Integers, table: NDArray[np.int32], firsts: Integers) -> None:
    last = len(table) - 1
    for place in range(len(keys)):
        slot = keys[place] & last
        while table[slot] >= 0 and keys[table[slot]] != keys[place]:
            slot = (slot + 1) & last
        if table[slot] < 0:
            table[slot] = place
        firsts[place] = table[slot]
