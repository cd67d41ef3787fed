"""One block of queries against only the cells that it cannot rule out.

Each query first searches the cells around its home, which gives it a tight limit. Any other cell is read
only if its bounds let it hold a row within some query's limit, and is searched by those queries alone.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tileknn.pipeline.kernels.cells import LEAST_PAIRS, PAIRS_A_QUERY
from tileknn.pipeline.kernels.cells.partition import QUERY_BITS, Askers, Partition, points_of
from tileknn.pipeline.kernels.cells.visits import RunReader, Visits, in_batches, visit_stored, wanted_rows
from tileknn.pipeline.kernels.finds import Finds, NearestFinds
from tileknn.pipeline.kernels.rows import Floats, Integers

_HOME_ROWS_PER_NEIGHBOR = 4
# With no more rows than this to a query, one tree over many cells is faster than a scan of each.
_ROWS_PER_TREE_QUERY = 16
# The same for the cells around, where a query would scan each cell that it asks for.
_ROWS_PER_TREE_PAIR, _FEWEST_TREE_PAIRS = 48, 256
_QUERY_MASK = 2**QUERY_BITS - 1


class Cells(NamedTuple):
    """The cells of rows that are stored cell after cell."""

    partition: Partition
    starts: Integers  # Each cell's first row, and the number of rows.
    bounds: Floats
    for_trees: bool  # Whether the rows have so few dimensions that a tree is the way to search them.


class CellScan:
    """Searches the cells that a block's queries cannot rule out, and hands the rows to `finds`."""

    def __init__(self, finds: Finds, cells: Cells, read: RunReader, slab_rows: int) -> None:
        self._finds, self._cells, self._read, self._slab_rows = finds, cells, read, slab_rows
        self._total = int(cells.starts[-1])
        assert isinstance(finds.queries, np.ndarray)
        points = points_of(finds.queries, finds.metric)
        homes = cells.partition.homes(points)
        order = np.argsort(homes.astype(np.min_scalar_type(len(cells.starts))), kind="stable")
        around, asking = _around_homes(cells, np.bincount(homes), finds.k, slab_rows)
        self._home_visits = Visits(cells.starts[around], asking, order)
        self._home_run = np.empty_like(homes)
        self._home_run[order] = np.repeat(np.arange(len(asking)), asking[:, 1] - asking[:, 0])
        self._askers = Askers(
            points, homes, around[:, 0].take(self._home_run), around[:, 1].take(self._home_run)
        )

    def search(self, start: int, stop: int) -> None:
        """Search the rows stored from `start` to `stop`. A top k is left without those that a home elsewhere
        proves to be too far: their places hold the index -1, at a distance that k rows of that home beat."""
        is_seeded = self._finds.seen_rows > 0
        if not is_seeded:
            self._take_limits_from_outside(start, stop)
        self._visit(self._home_visits.within(start, stop), self._total * is_seeded)
        for pairs in self._other_pairs(start, stop):
            if self._cells.for_trees:
                pairs = self._visit_surroundings(pairs, start, stop)
            self._visit(self._visits(pairs).within(start, stop), self._total)

    def _visit(self, visits: Visits, seen_rows: int) -> None:
        visit_stored(self._finds, visits, self._read, self._slab_rows, seen_rows)

    def _visits(self, pairs: Integers) -> Visits:
        pairs = np.sort(pairs)
        edges = np.append(np.flatnonzero(np.diff(pairs >> QUERY_BITS, prepend=-1)), len(pairs))
        cells, asking = pairs[edges[:-1]] >> QUERY_BITS, np.stack([edges[:-1], edges[1:]], axis=1)
        return Visits(self._cells.starts[cells[:, None] + np.arange(2)], asking, pairs & _QUERY_MASK)

    def _visit_surroundings(self, pairs: Integers, start: int, stop: int) -> Integers:
        """Search the cells around each crowded run of homes in one tree, and return the pairs left. Its
        queries have all searched the same cells before, so none meets a row twice."""
        runs, is_left = self._home_run[pairs & _QUERY_MASK], np.ones(len(pairs), bool)
        order, counts = np.argsort(runs, kind="stable"), np.bincount(runs)
        ends = counts.cumsum()
        for run in np.flatnonzero(counts >= _FEWEST_TREE_PAIRS):
            own = order[ends[run] - counts[run] : ends[run]]
            visits = self._visits(pairs[own]).within(start, stop)
            if np.diff(visits.runs).sum() <= _ROWS_PER_TREE_PAIR * len(own):
                asking = np.unique(visits.queries)
                for rows, numbers in self._read(in_batches(visits.runs, self._slab_rows)):
                    self._finds.scan(asking, [wanted_rows(rows, numbers)], len(rows), self._total)
                is_left[own] = False
        return pairs[is_left]

    def _take_limits_from_outside(self, start: int, stop: int) -> None:
        runs, asking, queries = self._home_visits
        outside = (runs[:, 0] < start) | (runs[:, 1] > stop)
        if outside.any() and isinstance(self._finds, NearestFinds):
            self._visit(Visits(runs[outside], asking[outside], queries), 0)
            self._finds.keep_only_limits()

    def _other_pairs(self, start: int, stop: int) -> Iterator[Integers]:
        """Yield the pairs of a query and a cell that no bound rules out, as many at a time as fit."""
        starts = self._cells.starts
        find = self._cells.partition.pair_finder(self._cells.bounds, self._askers, self._finds.metric)
        room = np.empty(max(PAIRS_A_QUERY * len(self._askers.points), LEAST_PAIRS), np.int64)
        first, last = int(np.searchsorted(starts, start, "right")) - 1, int(np.searchsorted(starts, stop))
        width = last - first
        while first < last:
            width = min(width, last - first)
            found = find(self._finds.limits(), first, first + width, room)
            if found > len(room):
                width //= 2
                continue
            yield room[:found]
            first += width
            width *= 1 + (4 * found < len(room))


def _around_homes(cells: Cells, residents: Integers, k: int, slab_rows: int) -> tuple[Integers, Integers]:
    """The ranges of cells that are searched first, and the range of queries that searches each. The queries
    are in the order of their homes, and `residents` counts those of each cell."""
    homes, starts = np.flatnonzero(residents), cells.starts
    before = np.append(0, residents[homes].cumsum())
    edges = np.arange(len(homes) + 1)
    if cells.for_trees:
        edges = np.array(
            _crowded_runs(starts[homes].tolist(), starts[homes + 1].tolist(), before.tolist(), slab_rows)
        )
    first, stop = homes[edges[:-1]], homes[edges[1:] - 1] + 1
    least, step = min(_HOME_ROWS_PER_NEIGHBOR * k, int(starts[-1])), 1
    while (short := starts[stop] - starts[first] < least).any():
        first[short] = np.maximum(first[short] - step, 0)
        stop[short] = np.minimum(stop[short] + step, len(starts) - 1)
        step *= 2
    return np.stack([first, stop], axis=1), np.array(list(pairwise(before[edges].tolist())), np.int64)


def _crowded_runs(starts: list[int], stops: list[int], before: list[int], slab_rows: int) -> list[int]:
    """The edges of the runs of homes that have enough queries to pay for one tree."""
    edges = [0]
    for home in range(1, len(starts)):
        queries = before[home + 1] - before[edges[-1]]
        if stops[home] - starts[edges[-1]] > min(slab_rows, _ROWS_PER_TREE_QUERY * queries):
            edges.append(home)
    return [*edges, len(starts)]
