"""The totals of one query with a panel of rows that share no column with it, side by side.

Such a pair's terms are each row's own, so only their order is to be found: in each lane, the query's terms
and the row's take turns by column. The terms are added in just that order, and so each total has the bits of
the true distance's. It costs a small part of that, since the rows fill vectors.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import inlined, shared
from tileknn.pipeline.kernels.codegen.sums import LANES
from tileknn.pipeline.kernels.rows import Floats, Integers
from tileknn.pipeline.kernels.scratch import aligned
from tileknn.pipeline.kernels.sparse.distance import SparseKernelRows

PANEL_ROWS = 64
TOTALS = LANES  # The lane of the last few features, whose sums go on from those of all the others.
# The time grows with the product of two rows' lengths, and a true distance's only with their sum.
_MOST_LEVELS, _LONGEST_QUERY = 48, 512
assert LANES == 8, "`add_up` spells out how the lanes are added"


class Panel(NamedTuple):
    """Up to 64 sparse rows, laid out by lane. Level i of a lane has each row's i-th nonzero in that lane."""

    columns: Integers  # Lanes × levels × rows, and -1 where a row has no more.
    terms: Floats
    depths: Integers  # The levels in use.
    sums: Floats  # Lanes × rows.
    places: Integers  # Room for a number a lane.

    @staticmethod
    def blank() -> "Panel":
        shape = (LANES + 1, _MOST_LEVELS, PANEL_ROWS)
        columns, terms = aligned(shape, np.int64), aligned(shape, np.float64)
        depths, places = np.zeros((2, LANES + 1), np.int64)
        return Panel(columns, terms, depths, aligned(shape[::2], np.float64), places)


@inlined
def _lane_of(column: int, width: int) -> int:
    return column & (LANES - 1) if column < width & -LANES else TOTALS


@inlined
def _add_between(panel: Panel, lane: int, low: int, high: int) -> None:
    """Add the rows' terms between two of the query's columns. A row that has the second gets -inf."""
    columns, terms, sums = panel.columns[lane], panel.terms[lane], panel.sums[lane]
    for level in range(panel.depths[lane]):
        for row in range(PANEL_ROWS):
            column, term = columns[np.uint64(level), row], terms[np.uint64(level), row]
            term = term if (low < column) & (column < high) else 0.0
            sums[row] += -np.inf if column == high else term


@functools.cache
def panel_kernels(own_term: Callable[[float], float]) -> tuple[Callable[..., None], Callable[..., None]]:
    """The two functions by which kernels load a panel and add up its totals with a query."""

    @shared
    def load(panel: Panel, train: SparseKernelRows, rows: Integers) -> None:
        """Lay out the rows at these positions."""
        panel.depths[:] = 0
        for place in range(len(rows)):
            panel.places[:] = 0
            for at in range(train.starts[rows[place]], train.starts[rows[place] + 1]):
                lane = _lane_of(train.columns[at], train.width)
                level = panel.places[lane]
                if level == _MOST_LEVELS:
                    panel.terms[lane, 0, place] = -np.inf
                    break
                if level == panel.depths[lane]:
                    panel.columns[lane, level, :] = -1
                    panel.depths[lane] += 1
                panel.columns[lane, level, place] = train.columns[at]
                panel.terms[lane, level, place] = own_term(train.values[at])
                panel.places[lane] += 1

    @inlined
    def take_turn(panel: Panel, lane: int, column: int, value: float) -> None:
        _add_between(panel, lane, panel.places[lane], column)
        panel.places[lane], sums, term = column, panel.sums[lane], own_term(value)
        for row in range(PANEL_ROWS):
            sums[row] += term

    @shared
    def add_up(panel: Panel, queries: SparseKernelRows, query: int) -> None:
        """Leave the totals in the lane `TOTALS`: -inf for a pair that shares a column or is too long."""
        at, stop, width, sums = queries.starts[query], queries.starts[query + 1], queries.width, panel.sums
        if stop - at > _LONGEST_QUERY:
            sums[TOTALS, :] = -np.inf
            return
        for lane in range(LANES + 1):
            panel.places[lane] = -1
            for row in range(PANEL_ROWS):
                sums[lane, row] = 0.0
        while at < stop and queries.columns[at] < width & -LANES:
            take_turn(panel, _lane_of(queries.columns[at], width), queries.columns[at], queries.values[at])
            at += 1
        for lane in range(LANES):
            _add_between(panel, lane, panel.places[lane], width)
        for row in range(PANEL_ROWS):  # In halves.
            even = (sums[0, row] + sums[4, row]) + (sums[2, row] + sums[6, row])
            sums[TOTALS, row] = even + ((sums[1, row] + sums[5, row]) + (sums[3, row] + sums[7, row]))
        for last in range(at, stop):
            take_turn(panel, TOTALS, queries.columns[last], queries.values[last])
        _add_between(panel, TOTALS, panel.places[TOTALS], width)

    return load, add_up
