"""Indexes: what a process works out once from all training rows, and holds for many searches.

Each kind is one record in `INDEXES`. An index changes the time of a search, and never its answer.
"""

from collections.abc import Callable
from functools import partial as bind
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from tileknn.pipeline.codes import sizes as code_sizes
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.kernels.costs import costs, fits_tree, scan_pair_nanoseconds, tree_nanoseconds
from tileknn.pipeline.sampling import RowSource
from tileknn.pipeline.shuffle.costs import grouping_bytes
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array
from tileknn.storage.workspace.folder import MemoryFolder

if TYPE_CHECKING:  # They load Numba.
    from tileknn.pipeline.kernels.kdtree_index import TreeIndex
    from tileknn.pipeline.kernels.topk import TopK

# Fewer rows are scanned in a moment, which spares compiling the tree's kernels.
_FEWEST_TREE_ROWS = 2**12


class Index(Protocol):
    """Training rows in a form that is quick to search. Several threads may search it at once."""

    def nearest(self, queries: Array, k: int) -> "TopK":
        """The k nearest rows of each of these screened queries, of which there is at least one."""


class IndexKind(NamedTuple):
    """A kind of index. Each function is given the training rows, the kernels' dtype and the largest k."""

    # The nanoseconds of one query, or None if such an index does not suit these rows.
    query_nanoseconds: Callable[[View, np.dtype[Any], int], float | None]
    held_bytes: Callable[[View, np.dtype[Any], int], int]  # The most, also while it is built.
    build: Callable[[Engine, View, np.dtype[Any], int], Index]


def _tree_query(view: View, dtype: np.dtype[Any], k: int) -> float | None:
    rows, width, metric = len(view.dataset), view.width, view.metric
    if view.sparse or rows < _FEWEST_TREE_ROWS or not fits_tree(width, metric):
        return None
    nanoseconds = tree_nanoseconds(width, width, metric, k)
    return nanoseconds if nanoseconds < rows * scan_pair_nanoseconds(width, metric, k) else None


def tree_bytes(view: View, dtype: np.dtype[Any], k: int) -> int:
    """The memory of a tree of all rows, with the rows and their numbers as read and as copied."""
    row_bytes = costs(view.width, dtype, view.dtype, view.metric, k).train_row_bytes
    return len(view.dataset) * (row_bytes + 2 * view.searched_row_bytes + 16)


def build_tree(engine: Engine, view: View, dtype: np.dtype[Any], k: int) -> "TreeIndex":
    """Read the view's usable rows, and sort them into one tree. The engine must be this process's threads."""
    from tileknn.pipeline.kernels.kdtree_index import TreeIndex

    source, count = RowSource(view), 0
    values, numbers = np.empty((len(source), view.width), view.dtype), np.empty(len(source), np.int64)
    for part in engine.map((bind(source.read, one) for one in source.stretches()), grouping_bytes(view)):
        start, count = count, count + len(part.numbers)
        values[start:count], numbers[start:count] = part.array, part.numbers
    return TreeIndex(values[:count], numbers[:count], dtype, view.metric, k, bind(engine.run, task_bytes=1))


def _code_query(view: View, dtype: np.dtype[Any], k: int) -> float | None:
    if not code_sizes.may_keep_codes(view) or k > code_sizes.MOST_USUAL_K:
        return None
    return len(view.dataset) * scan_pair_nanoseconds(view.width, view.metric, k)


def _code_bytes(view: View, dtype: np.dtype[Any], k: int) -> int:
    return code_sizes.code_bytes(view) + code_sizes.coding_bytes(view)


def _build_codes(engine: Engine, view: View, dtype: np.dtype[Any], k: int) -> Index:
    from tileknn.pipeline.codes.making import make_codes
    from tileknn.pipeline.codes.scanner import CodeIndex, CodeScanner

    codes = make_codes(engine, view, k, MemoryFolder(), MemoryFolder())
    return CodeIndex(view, CodeScanner.of_model(codes, view.metric))


# The first that suits the rows and has room is the one that a fitted estimator keeps.
INDEXES = (IndexKind(_tree_query, tree_bytes, build_tree), IndexKind(_code_query, _code_bytes, _build_codes))
