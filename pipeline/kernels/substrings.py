"""The index of substrings, for hamming within a few bits: a query meets only the rows that share one with it.

A row's bit codes are those of `filters/counts.py`, so a pair within a limit differs in at most r of them,
where r is the largest count that the limit allows. Take any r + 1 sets of bits, of which no two share a bit.
Each differing bit lies in one set at most, so some set has none: there the two codes are equal. A table for
each set lists the rows by a hash of those bits, and so the pair shares a slot in at least one table. It is
offered, with its true distance, from the first set in which the codes are equal, and thus once.

Rows that crowd a few slots make the index useless. So the pairs that share a slot are counted, and the rows
are left to a scan if they are too many.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels import timing
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.codegen.scalars import bit_count, prefetch
from tileknn.pipeline.kernels.collector import Collector, offer
from tileknn.pipeline.kernels.costs import fits_substrings, working_dtype
from tileknn.pipeline.kernels.distance import formula_of, pair_distance
from tileknn.pipeline.kernels.filters.counts import bit_codes, code_count, most_differing
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Floats, Integers, KernelRows, contiguous, kernel_rows, spaced
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.topk import TopK

SUBSTRINGS = "substrings"
_SAMPLE_ROWS, _QUERIES_AHEAD = 256, 4
_ODD = np.uint64(0x9E3779B97F4A7C15)
_NO_LIMIT = 2**62
# Of the time that tables save, the pairs in their slots may take this share. Thinning knows their number only
# as it goes, so an attempt that it gives up has spent its share.
_SEARCH_SHARE, _THINNING_SHARE = 1 / 2, 1 / 12

Words = NDArray[np.uint64]


class _Tables(NamedTuple):
    """For each set of bits, the rows of a slab by their slots."""

    masks: Words  # Sets × words.
    shift: np.uint64  # It takes a hash to its slot.
    codes: Words  # Rows × words.
    slots: NDArray[np.uint32]  # Sets × slots × the start and the stop of their rows.
    rows: NDArray[np.uint32]


def search_by_substrings(
    queries: KernelRows, train: KernelRows, numbers: Integers, metric: Metric, best: Collector
) -> bool:
    """Search a slab, unless a scan would be faster. Returns whether it did."""
    if metric.definition.count_bound is None:
        return False
    pairs = len(queries.values) * len(numbers)
    if (planned := _plan(queries, train, metric, best.limits(), pairs, _SEARCH_SHARE)) is None:
        return False
    tables, most_met = planned
    asking = _words(queries.values, queries.values[0], metric)
    if not _make_room(tables, asking, most_met):
        return False
    _enter_all(tables)
    return _prober(metric)(tables, asking, queries, train, numbers, best, False, _NO_LIMIT)


def thin_by_substrings(values: NDArray[Any], numbers: Integers, metric: Metric, nearest: TopK) -> bool:
    """Do as `thinning.thin` does, unless it turns out slow. Returns whether it did. Only kept rows enter the
    tables, so copies crowd no slot."""
    numbers = contiguous(numbers, numbers.dtype)
    if not fits_substrings(values.shape[1], metric, float(nearest.distances.max())):
        return False
    rows = kernel_rows(values, working_dtype(values.dtype, values.dtype), metric)
    pairs = len(numbers) ** 2 // 2
    if (planned := _plan(rows, rows, metric, nearest.distances[:, 0], pairs, _THINNING_SHARE)) is None:
        return False
    (tables, most_met), best = planned, RunningTopK.start(len(numbers), 1, nearest)
    _make_room(tables, tables.codes[:0], _NO_LIMIT)
    if not _prober(metric)(tables, tables.codes, rows, rows, numbers, best, True, most_met):
        return False
    nearest.distances[:], nearest.indices[:] = best.result()
    return True


def _plan(
    queries: KernelRows, train: KernelRows, metric: Metric, limits: Floats, pairs: int, share: float
) -> tuple[_Tables, int] | None:
    """Empty tables and the most pairs that may share a slot, or None if the index cannot pay."""
    (rows, columns), bound = train.values.shape, metric.definition.count_bound
    if bound is None or not fits_substrings(columns, metric, limit := float(limits.max())):
        return None
    features = columns * (8 if bound.packed else 1)
    sets = int(most_differing(np.array([limit]), np.zeros(1, bool), features)[0]) + 1
    index = timing.substrings(sets, features, columns)
    scan = pairs * timing.counts(code_count(columns, bound, True), columns).pair
    most_met = share * (scan - 2 * (rows + len(queries.values)) * index.row) / index.pair
    if most_met <= 0:
        return None
    sample = _words(train.values[spaced(rows, _SAMPLE_ROWS)], queries.values[0], metric)
    masks, bits = _masks(sample, sets)
    if sets * pairs * 2.0**-bits > most_met:
        return None
    slot_bits = max(1, min(math.ceil(bits) + 1, rows.bit_length() - 1))
    slots, listed = np.zeros((sets, 2**slot_bits, 2), np.uint32), np.empty((sets, rows), np.uint32)
    codes = _words(train.values, queries.values[0], metric)
    return _Tables(masks, np.uint64(64 - slot_bits), codes, slots, listed), int(most_met)


def _words(values: NDArray[Any], first: NDArray[Any], metric: Metric) -> Words:
    """The rows' bit codes, filled up with zeros to whole words."""
    assert metric.definition.count_bound is not None
    codes = bit_codes(values, first, metric.definition.count_bound)
    words = np.zeros((len(codes), -(-codes.shape[1] // 8)), np.uint64)
    words.view(np.uint8)[:, : codes.shape[1]] = codes
    return words


def _masks(sample: Words, sets: int) -> tuple[Words, float]:
    """Cut the bits into runs that tell rows apart equally well, and say how many fair bits each is worth."""
    shares = np.unpackbits(sample.view(np.uint8), axis=1, bitorder="little").mean(axis=0)
    worth = -np.log2(shares**2 + (1 - shares) ** 2)
    each = float(worth.sum()) / sets
    owners = np.searchsorted(each * np.arange(1, sets), worth.cumsum() - worth / 2)
    return np.packbits(owners == np.arange(sets)[:, None], axis=1, bitorder="little").view(np.uint64), each


@inlined
def _slot(tables: _Tables, table: int, codes: Words, row: int) -> np.uint64:
    mixed = np.uint64(0)
    for word in range(codes.shape[1]):
        mixed = ((mixed >> np.uint64(29)) ^ mixed ^ (codes[row, word] & tables.masks[table, word])) * _ODD
    return mixed >> tables.shift


@bare_kernel
def _make_room(tables: _Tables, asking: Words, most_met: int) -> bool:
    """Give each slot the room for its rows. Returns False once these queries would meet too many."""
    slots, met = tables.slots, 0
    for table in range(len(slots)):
        for row in range(len(tables.codes)):
            slots[table, _slot(tables, table, tables.codes, row), 1] += 1
        for query in range(len(asking)):
            met += slots[table, _slot(tables, table, asking, query), 1]
        if met > most_met:
            return False
        start = 0
        for slot in range(slots.shape[1]):
            size = slots[table, slot, 1]
            slots[table, slot, 0] = slots[table, slot, 1] = start
            start += size
    return True


@inlined
def _enter(tables: _Tables, table: int, row: int) -> None:
    slot = _slot(tables, table, tables.codes, row)
    tables.rows[table, tables.slots[table, slot, 1]] = row
    tables.slots[table, slot, 1] += 1


@bare_kernel
def _enter_all(tables: _Tables) -> None:
    for table in range(len(tables.masks)):
        for row in range(len(tables.codes)):
            _enter(tables, table, row)


@inlined
def _prefetch(tables: _Tables, asking: Words, query: int) -> None:
    """Ask for the slots of a later query, and for the rows in the slots of a nearer one."""
    near, far = min(query + _QUERIES_AHEAD, len(asking) - 1), min(query + 2 * _QUERIES_AHEAD, len(asking) - 1)
    for table in range(len(tables.masks)):
        first = np.uint64(table * tables.slots.shape[1])
        prefetch(tables.slots, 0, int(np.int64(first + _slot(tables, table, asking, far))) * 8)
        start = tables.slots[table, _slot(tables, table, asking, near), 0]
        prefetch(tables.rows, table, int(np.int64(start)) * 4)


@inlined
def _first_equal_set(tables: _Tables, asking: Words, query: int, row: int) -> int:
    for table in range(len(tables.masks)):
        differing = np.uint64(0)
        for word in range(asking.shape[1]):
            differing |= (asking[query, word] ^ tables.codes[row, word]) & tables.masks[table, word]
        if not differing:
            return table
    return -1


@functools.cache
def _prober(metric: Metric) -> Callable[..., bool]:
    distance = pair_distance(formula_of(metric))

    @bare_kernel
    def probe(
        tables: _Tables,
        asking: Words,
        queries: KernelRows,
        train: KernelRows,
        numbers: Integers,
        best: Collector,
        enters_kept: bool,
        most_met: int,
    ) -> bool:
        sets, met = len(tables.masks), 0
        for query in range(len(asking)):
            _prefetch(tables, asking, query)
            for table in range(sets):
                slot = _slot(tables, table, asking, query)
                start, stop = tables.slots[table, slot, 0], tables.slots[table, slot, 1]
                met += int(np.int64(stop) - np.int64(start))
                for place in range(start, stop):
                    row, differing = tables.rows[table, np.uint64(place)], 0
                    for word in range(asking.shape[1]):
                        differing += bit_count(np.int64(asking[query, word] ^ tables.codes[row, word]))
                    if differing < sets and _first_equal_set(tables, asking, query, row) == table:
                        found = distance(queries, query, train, int(np.int64(row)), 2.0)
                        offer(best, query, found, numbers[row])
            if met > most_met:
                return False
            if enters_kept and best.indices[query, 0] < 0:
                for table in range(sets):
                    _enter(tables, table, query)
        return True

    return probe
