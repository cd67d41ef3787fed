"""The filter for sparse rows: an inverted index of a block's queries, through which training rows stream.

A slab is searched in two passes. The first adds up each row's overlap with the queries that have its columns,
and takes the pairs whose overlap is positive. The second takes all others, which are no nearer than their own
terms say. It comes last because such rows are nearly tied, in their thousands: under cosine only the rounding
of the true distance orders them. By then, most queries have a limit that rules them all out. For the
others, `disjoint` finds that order.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined, shared
from tileknn.pipeline.kernels.codegen.scalars import lowest_bit
from tileknn.pipeline.kernels.collector import Collector, is_own, is_within, offer
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Floats, Integers
from tileknn.pipeline.kernels.scratch import aligned
from tileknn.pipeline.kernels.sparse.disjoint import PANEL_ROWS, TOTALS, Panel, panel_kernels
from tileknn.pipeline.kernels.sparse.distance import (
    PairFunction,
    SparseKernelRows,
    pair_overlap,
    sparse_distance,
)
from tileknn.pipeline.kernels.sparse.overlaps import Overlap, slack

INVERTED_INDEX = "inverted index"
_COLUMN, _FIRST, _STOP = range(3)
_WORD = 64
_SAMPLE_VALUES = 64  # Enough to show most rows that are not whole.
_NO_POWER = 2.0  # Only minkowski reads p, and it has no index.
_FEW_POSTINGS = 16  # With under one for so many queries, it is quicker to go through them again.


class _Index(NamedTuple):
    """For each column, the queries that have it and their values: its postings."""

    # A hash table of columns and the ranges of their postings. -1 marks a free slot.
    slots: NDArray[np.int32]
    queries: NDArray[np.uint32]
    values: Floats


class _Pairing(NamedTuple):
    """A block's queries and one slab, with what the bound needs of each."""

    queries: SparseKernelRows
    train: SparseKernelRows
    numbers: Integers
    query_own: Floats  # Lowered by the slack,
    train_own: Floats  # and so are these.
    slack: float
    # A pair within its query's limit has an overlap of at least this and the row's own.
    needed: Floats


class InvertedIndex:
    """Searches sparse slabs for one block of queries, through an index of the queries' columns."""

    def __init__(self, queries: SparseKernelRows, metric: Metric, overlap: Overlap, best: Collector) -> None:
        self._queries, self._overlap, self._best = queries, overlap, best
        self._kernels = _kernels(overlap, sparse_distance(metric))
        self._index, self._own = _index_of(queries), self._own_of(queries)
        self._longest, self._is_whole = queries.longest, _has_small_whole_values(queries)
        count = len(self._own) + -len(self._own) % _WORD
        self._sums, self._needed = aligned((count,), np.float64), aligned((count,), np.float64)
        self._sums.fill(0)
        self._needed.fill(np.inf)

    def _own_of(self, rows: SparseKernelRows) -> Floats:
        own = np.empty(len(rows.starts) - 1)
        self._kernels.add_up(rows, own)
        return own

    def add(self, train: SparseKernelRows, numbers: Integers) -> None:
        owns, spare = [self._own, self._own_of(train)], 0.0
        if not (self._overlap.counts or (self._is_whole and _has_small_whole_values(train))):
            spare = slack(self._longest + train.longest)
            with np.errstate(under="ignore"):
                owns = [own * (1 - spare) - self._overlap.underflow for own in owns]
        pairing = _Pairing(self._queries, train, numbers, owns[0], owns[1], spare, self._needed)
        self._kernels.overlapping(pairing, self._index, self._sums, self._best)
        if len(rows := np.flatnonzero(self._needed.min() + pairing.train_own <= 0)):
            rows = rows[np.lexsort((numbers[rows], pairing.train_own[rows]))]
            asking = np.flatnonzero(self._needed + pairing.train_own[rows[0]] <= 0)
            self._kernels.others(pairing, rows, asking, Panel.blank(), self._best)


def _has_small_whole_values(rows: SparseKernelRows) -> bool:
    """Whether no sum of a pair's terms can round."""
    if (rows.values[:_SAMPLE_VALUES] % 1).any():
        return False
    largest = float(np.abs(rows.values).max())
    is_small = largest < 2.0**24 and largest * largest * rows.longest < 2.0**48
    return is_small and bool((rows.values == np.rint(rows.values)).all())


def _index_of(queries: SparseKernelRows) -> _Index:
    order = np.argsort(queries.columns[:-1], kind="stable")
    columns = queries.columns[order]
    edges = np.flatnonzero(np.diff(columns, prepend=-1, append=-2))
    slots = np.full((1 << (2 * len(edges)).bit_length(), 3), -1, np.int32)
    owners = np.repeat(np.arange(len(queries.starts) - 1, dtype=np.uint32), np.diff(queries.starts))
    _fill_slots(slots, columns, edges)
    return _Index(slots, owners[order], queries.values[order])


@inlined
def _slot_of(slots: NDArray[np.int32], column: int) -> np.uint64:
    """The hash table's slot for a column, or a free slot if it has none."""
    last = np.uint64(len(slots) - 1)
    slot = (np.uint64(column) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & last
    while (slots[slot, _COLUMN] != column) & (slots[slot, _COLUMN] >= 0):
        slot = (slot + np.uint64(1)) & last
    return slot


@bare_kernel
def _fill_slots(slots: NDArray[np.int32], columns: NDArray[np.int32], edges: Integers) -> None:
    for term in range(len(edges) - 1):
        column = columns[edges[term]]
        slot = _slot_of(slots, column)
        slots[slot, _COLUMN], slots[slot, _FIRST], slots[slot, _STOP] = column, edges[term], edges[term + 1]


class _Kernels(NamedTuple):
    add_up: Callable[[SparseKernelRows, Floats], None]
    overlapping: Callable[[_Pairing, _Index, Floats, Collector], None]
    others: Callable[[_Pairing, Integers, Integers, Panel, Collector], None]


@functools.cache
def _kernels(overlap: Overlap, distance_of: PairFunction) -> _Kernels:
    own_term, shared_term, finish, ceiling, underflow, _ = overlap
    overlap_between, (load_panel, add_up_panel) = pair_overlap(overlap), panel_kernels(own_term)

    @bare_kernel
    def add_up(rows: SparseKernelRows, own: Floats) -> None:
        for row in range(len(own)):
            total = 0.0
            for at in range(rows.starts[row], rows.starts[row + 1]):
                total += own_term(rows.values[np.uint64(at)])
            own[row] = total

    @inlined
    def note_limit(pairing: _Pairing, best: Collector, query: int) -> None:
        own, limit = pairing.query_own[query], best.distances[query, best.k - 1]
        pairing.needed[query] = own - ceiling(limit, own, pairing.train.width)

    @shared
    def measure(pairing: _Pairing, best: Collector, query: int, row: int, overlap: float) -> None:
        number, both = pairing.numbers[row], pairing.query_own[query] + pairing.train_own[row]
        least = finish(both - overlap, both, pairing.train.width)
        if is_within(best, query, least, number) and not is_own(best, query, number):
            offer(best, query, distance_of(pairing.queries, query, pairing.train, row, _NO_POWER), number)
            note_limit(pairing, best, query)

    @bare_kernel
    def overlapping(pairing: _Pairing, index: _Index, sums: Floats, best: Collector) -> None:
        train, needed, slots = pairing.train, pairing.needed, index.slots
        for query in range(len(pairing.query_own)):
            note_limit(pairing, best, query)
        for row in range(len(pairing.numbers)):
            postings, own = 0, pairing.train_own[row]
            for at in range(train.starts[row], train.starts[row + 1]):
                slot, value = _slot_of(slots, train.columns[np.uint64(at)]), train.values[np.uint64(at)]
                first, stop = slots[slot, _FIRST], slots[slot, _STOP]
                postings += stop - first
                for posting in range(np.uint32(first), np.uint32(stop)):
                    sums[index.queries[posting]] += shared_term(index.values[posting], value, pairing.slack)
            if postings * _FEW_POSTINGS >= len(sums):
                for base in range(0, len(sums), _WORD):
                    passing = 0
                    for lane in range(_WORD):
                        found, least = sums[np.uint64(base + lane)], needed[np.uint64(base + lane)] + own
                        passing |= ((found > 0) & (found >= least)) << lane
                    while passing:
                        query = base + lowest_bit(passing)
                        measure(pairing, best, query, row, sums[query])
                        passing &= passing - 1
                    for lane in range(_WORD):
                        sums[np.uint64(base + lane)] = 0.0
            elif postings:
                for at in range(train.starts[row], train.starts[row + 1]):
                    slot = _slot_of(slots, train.columns[np.uint64(at)])
                    for posting in range(np.uint32(slots[slot, _FIRST]), np.uint32(slots[slot, _STOP])):
                        asking = index.queries[posting]
                        found, sums[asking] = sums[asking], 0.0
                        if (found > 0) & (found >= needed[asking] + own):
                            measure(pairing, best, int(np.int64(asking)), row, found)

    @shared
    def meet_panel(pairing: _Pairing, best: Collector, query: int, rows: Integers, totals: Floats) -> None:
        queries, train = pairing.queries, pairing.train
        for place in range(len(rows)):
            row, number = rows[place], pairing.numbers[rows[place]]
            both = pairing.query_own[query] + pairing.train_own[row]
            least = finish(max(totals[place] - underflow, both), both, train.width)
            if is_within(best, query, least, number) and not is_own(best, query, number):
                distance = distance_of(queries, query, train, row, _NO_POWER)
                if not is_within(best, query, distance, number):
                    continue
                # This sum has the bits of the first pass's, so each pair is offered in just one of them.
                if not overlap_between(queries, query, train, row, pairing.slack) > 0:
                    offer(best, query, distance, number)
                    note_limit(pairing, best, query)

    @bare_kernel
    def others(pairing: _Pairing, rows: Integers, asking: Integers, panel: Panel, best: Collector) -> None:
        """Search the pairs without overlap. `rows` ascend by own terms, so one ruled out ends a query."""
        count, totals = len(asking), panel.sums[TOTALS]
        for start in range(0, len(rows), PANEL_ROWS):
            some, left, is_loaded = rows[start : start + PANEL_ROWS], 0, False
            own, earliest = pairing.train_own[some[0]], pairing.numbers[some[0]]
            for row in some:
                earliest = min(earliest, pairing.numbers[row])
            for query in asking[:count]:
                asking[left] = query
                left += pairing.needed[query] + own <= 0
                both = pairing.query_own[query] + own
                if is_within(best, query, finish(both, both, pairing.train.width), earliest):
                    if not is_loaded:
                        load_panel(panel, pairing.train, some)
                        is_loaded = True
                    add_up_panel(panel, pairing.queries, query)
                    meet_panel(pairing, best, query, some, totals)
            if not (count := left):
                break

    return _Kernels(add_up, overlapping, others)
