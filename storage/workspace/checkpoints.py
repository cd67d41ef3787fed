"""Checkpoints of unfinished blocks: what some queries have found among some training rows."""

from typing import NamedTuple

import numpy as np

from tileknn.errors import RunError
from tileknn.storage.rows import Array
from tileknn.storage.workspace.folder import Folder


class Range(NamedTuple):
    """The rows from `start` up to `stop`."""

    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Partial(NamedTuple):
    """The block of queries and the span of training rows that a checkpoint covers. That is all that a run
    with another plan needs to know of it."""

    block: Range
    span: Range

    @property
    def name(self) -> str:
        return "-".join(map(str, (*self.block, *self.span))) + ".topk"


class LostPartialError(RunError):
    """A checkpoint is gone or damaged, so its rows must be scanned again."""

    def __str__(self) -> str:
        return f"Checkpoint {self.args[0].name} was damaged and is dropped."


def record_bytes(k: int) -> int:
    """What a checkpoint takes for each query: distances, indices, a status and a check."""
    return 8 * (2 * k + 2)


def listed_partials(folder: Folder) -> list[Partial]:
    bounds = (
        list(map(int, name.removesuffix(".topk").split("-")))
        for name in folder.names()
        if name.endswith(".topk")
    )
    return [Partial(Range(*four[:2]), Range(*four[2:])) for four in bounds]


def _check_words(records: Array, first_row: int) -> Array:
    """A check for each row, so that a smaller block can read a slice. The factors are odd, so any flipped
    bit changes the sum; the row number catches zeroed and shifted data."""
    factors = (2 * np.arange(records.shape[1] - 1, dtype=np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    sums: Array = np.einsum("ij,j->i", records[:, :-1], factors)
    return sums + np.arange(first_row + 1, first_row + 1 + len(records), dtype=np.uint64)


def save_partial(folder: Folder, partial: Partial, distances: Array, indices: Array, status: Array) -> None:
    k = distances.shape[1]
    records = np.empty((len(status), 2 * k + 2), np.uint64)
    records[:, :k] = distances.view(np.uint64)
    records[:, k:-2] = indices.view(np.uint64)
    records[:, -2] = status
    records[:, -1] = _check_words(records, partial.block.start)
    folder.write(partial.name, records.data)


def load_partial(folder: Folder, partial: Partial, block: Range, k: int) -> tuple[Array, Array, Array]:
    """The distances, indices and status codes of `block`, which the partial covers."""
    size = record_bytes(k)
    start = (block.start - partial.block.start) * size
    content = folder.read(partial.name, start, start + block.rows * size)
    if len(content) == block.rows * size:
        records = np.frombuffer(content, np.uint64).reshape(block.rows, -1)
        if np.array_equal(records[:, -1], _check_words(records, block.start)):
            return (
                records[:, :k].view(np.float64).copy(),
                records[:, k:-2].view(np.int64).copy(),
                records[:, -2].astype(np.uint8),
            )
    raise LostPartialError(partial)
