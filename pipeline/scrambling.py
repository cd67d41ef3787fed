"""A hash of whole numbers that never changes, and the samples and digests that rest on it."""

import numpy as np

from tileknn.storage.rows import Array


def scramble(values: Array, seed: int) -> Array:
    """SplitMix64's mixing step. Unlike NumPy's generators, it is the same in every release."""
    mixed: Array = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def spread_sample(rows: int, size: int) -> Array:
    """One row from each of `size` equal stretches; all rows if there are no more than that."""
    if rows <= size:
        return np.arange(rows)
    starts = np.arange(size + 1) * rows // size
    return starts[:-1] + (scramble(starts[:-1], 0) % np.diff(starts).astype(np.uint64)).astype(np.int64)


def rows_digest(values: Array) -> int:
    """A digest of a set of numbers. Those of several sets add up to that of their union, modulo 2⁶⁴."""
    return int(scramble(values, 0).sum())
