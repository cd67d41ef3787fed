"""What a shuffle and a join take in memory, disk and time. Light to import: no Arrow."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.sizes import column_bytes
from tileknn.pipeline.view import View
from tileknn.storage.rows import MemoryRows, Rows
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import Dataset

PAIR_BYTES = 24  # Of a pair within a radius, as it is spilled: its query, its row and their distance.
_REQUEST_BYTES = 16
_JOIN_NANOSECONDS = 150  # For each neighbor.
_SETUP_NANOSECONDS = 2e8


@dataclass
class ShuffleSizes:
    """The sizes of a shuffle's files. They depend on no plan, so any run can take up another's pieces."""

    piece_bytes: int = 2**24
    most_slices: int = 512

    @property
    def task_bytes(self) -> int:
        """The memory of a task: a piece's worth of records as read, as joined, as sorted and as written."""
        return 4 * self.piece_bytes

    def passes(self, buckets: int) -> int:
        return next(count for count in range(1, 64) if self.most_slices**count >= buckets)

    def disk_bytes(self, size: int) -> int:
        """The disk that a shuffle takes for so many bytes of records."""
        return size * self.passes(math.ceil(size / self.piece_bytes))


SIZES = ShuffleSizes()


def value_bytes(dataset: Dataset, role: str) -> int:
    """The most that one value of a column takes on its way, with its key."""
    dtype = dataset.columns[role].dtype
    return 8 + (8 + dataset.longest_text if dtype == TEXT else dtype.itemsize)


def join_bytes(dataset: Dataset, role: str, neighbors: int) -> int:
    """The disk that a join of one column takes for so many neighbors."""
    return sum(SIZES.disk_bytes(neighbors * size) for size in (_REQUEST_BYTES, value_bytes(dataset, role)))


def joining_bytes(dataset: Dataset, roles: Iterable[str]) -> int:
    """The memory of a join's task: a range of a column, and requests and values on their way."""
    return max((5 * SIZES.piece_bytes + dataset.columns[role].read_overhead for role in roles), default=0)


def direct_nanoseconds(column: Rows, blocks: int, neighbors: int) -> float:
    """The time that lookups take if each block reads the chunks that hold its neighbors."""
    chunks = min(neighbors, blocks * math.ceil(column.shape[0] / column.chunk_rows))
    return chunks * column.chunk_rows * (400 if column.dtype == TEXT else column.dtype.itemsize / 4)


def worth_joining(dataset: Dataset, roles: Iterable[str], blocks: int, neighbors: int) -> list[str]:
    """The roles for which one join is faster than a lookup by each block. It reads the column once itself."""
    return [
        role
        for role in roles
        if not isinstance(column := dataset.columns[role], MemoryRows)
        and direct_nanoseconds(column, blocks - 1, neighbors)
        > _JOIN_NANOSECONDS * neighbors + _SETUP_NANOSECONDS
    ]


def arranged_row_bytes(view: View) -> int:
    """The bytes that one row takes in a cell, with its original number, its check and its group."""
    return view.searched_row_bytes + 16 + 8 * (view.groups is not None)


def arranging_bytes(view: View) -> int:
    """The memory of a task that tries cells, or puts rows into them."""
    return SIZES.task_bytes + view.fixed_bytes + 2**23


def sorting_bytes(question: Question) -> int:
    """The memory of a task that puts pairs in order."""
    queries = question.queries
    return (
        5 * SIZES.piece_bytes + queries.fixed_bytes + column_bytes(queries.dataset, question.training.dataset)
    )
