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
