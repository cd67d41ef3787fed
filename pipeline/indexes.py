"""Indexes: what a process works out once from all training rows, and holds for many searches.

Each kind is one record in `INDEXES`. An index changes the time of a search, and never its answer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial as bind
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from tileknn.pipeline.codes import sizes as code_sizes
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.kernels.costs import costs, fits_tree, scan_pair_nanoseconds, tree_nanoseconds
from tileknn.pipeline.sampling import RowSource
from tileknn.pipeline.search.tasks import EveryRow, Scanner
from tileknn.pipeline.shuffle.costs import arranging_bytes
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, ranges
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import MemoryFolder

if TYPE_CHECKING:  # They load Numba.
    from tileknn.pipeline.kernels.finds import Finds
    from tileknn.pipeline.kernels.kdtree_index import TreeIndex
    from tileknn.pipeline.kernels.running_pairs import Pairs, Radius
    from tileknn.pipeline.kernels.topk import TopK

# Fewer rows are scanned in a moment, which spares compiling the tree's kernels.
_FEWEST_TREE_ROWS = 2**12
_WAITING_BYTES = 2**24  # For the pairs that codes have let through, and that wait for their floats.


class Index(Protocol):
    """Training rows in a form that is quick to search. Several threads may search it at once."""

    def nearest(self, queries: Array, k: int) -> "TopK":
        """The k nearest rows of each of these screened queries, of which there is at least one."""

    def find_within(self, queries: Array, radius: "Radius", hand_on: Callable[["Pairs"], None]) -> None:
        """Hand on all pairs within the radius, in batches and in no order. Its k must be `EVERY_COPY`."""


@dataclass(frozen=True)
class ScannedRows:
    """The index that holds rows in memory as they are, and meets them through a scanner."""

    view: View
    scanner: Scanner = field(default_factory=EveryRow)

    def nearest(self, queries: Array, k: int) -> "TopK":
        from tileknn.pipeline.kernels.finds import NearestFinds
        from tileknn.pipeline.kernels.tags import Tagger
        from tileknn.pipeline.kernels.topk import TopK

        found = TopK.empty(len(queries), k)
        for some in starmap(
            slice, ranges(0, len(queries), max(1, _WAITING_BYTES // code_sizes.query_bytes(k)))
        ):
            self._scan(finds := NearestFinds(queries[some], self.view.metric, Tagger(), found.take(some)))
            found.distances[some], found.indices[some] = finds.result()
        return found

    def find_within(self, queries: Array, radius: "Radius", hand_on: Callable[["Pairs"], None]) -> None:
        from tileknn.pipeline.kernels.finds import FindsWithin
        from tileknn.pipeline.kernels.tags import Tagger

        self._scan(FindsWithin(queries, self.view.metric, Tagger(), radius, hand_on))

    def _scan(self, finds: "Finds") -> None:
        span = Range(0, len(self.view.dataset))
        self.scanner.scan(self.view, finds, None, span, code_sizes.slab_rows(self.view))


class IndexKind(NamedTuple):
    """A kind of index. Each function is given the training rows, the kernels' dtype and the largest k.
    An index that is to serve a radius is built with `EVERY_COPY` as its k."""

    # The nanoseconds of one query, or None if such an index does not suit these rows.
    query_nanoseconds: Callable[[View, np.dtype[Any], int], float | None]
    held_bytes: Callable[[View, np.dtype[Any], int], int]  # The most memory that it takes, even in building.
    build: Callable[[Engine, View, np.dtype[Any], int], Index]


def tree_query_nanoseconds(view: View, dtype: np.dtype[Any], k: int) -> float | None:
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
    for part in engine.map((bind(source.read, one) for one in source.stretches()), arranging_bytes(view)):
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
    from tileknn.pipeline.codes.scanner import CodeScanner

    codes = make_codes(engine, view, min(k, code_sizes.MOST_USUAL_K), MemoryFolder(), MemoryFolder())
    return ScannedRows(view, CodeScanner.of_model(codes, view.metric))


# The first that suits the rows and has room is the one that a fitted estimator keeps.
INDEXES = (
    IndexKind(tree_query_nanoseconds, tree_bytes, build_tree),
    IndexKind(_code_query, _code_bytes, _build_codes),
)
