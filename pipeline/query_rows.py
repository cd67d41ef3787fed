"""Which rows of a dataset are the queries."""

from dataclasses import dataclass

import numpy as np

from tileknn.pipeline.view import Mask
from tileknn.storage.rows import Array, ranges
from tileknn.storage.workspace.checkpoints import Range


@dataclass(frozen=True)
class Consecutive:
    """The rows from `start` up to `stop`."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def rows(self, block: Range) -> Array:
        return np.arange(self.start + block.start, self.start + block.stop)


@dataclass(frozen=True)
class Listed:
    """The rows at ascending positions."""

    positions: Array

    def __len__(self) -> int:
        return len(self.positions)

    def rows(self, block: Range) -> Array:
        return self.positions[block.start : block.stop]


@dataclass(frozen=True)
class InFold:
    """The rows of one fold."""

    mask: Mask
    before_chunk: Array  # The fold's rows before each chunk of the fold numbers, and after the last.

    def __len__(self) -> int:
        return int(self.before_chunk[-1])

    def rows(self, block: Range) -> Array:
        step = self.mask.folds.chunk_rows
        first = int(np.searchsorted(self.before_chunk, block.start, "right")) - 1
        last = int(np.searchsorted(self.before_chunk, block.stop))
        chunks = ranges(first * step, min(last * step, self.mask.folds.shape[0]), step)
        rows = np.concatenate([self.mask.rows(*chunk) for chunk in chunks])
        return rows[block.start - self.before_chunk[first] :][: block.rows]

    def before(self, row: int) -> int:
        """How many of the fold's rows precede `row`."""
        chunk = row // self.mask.folds.chunk_rows
        return int(self.before_chunk[chunk]) + len(self.mask.rows(chunk * self.mask.folds.chunk_rows, row))


# Their `rows` turns a block, which counts queries, into ascending positions in their dataset.
QueryRows = Consecutive | Listed | InFold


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
