"""Sorts pairs by query, distance and row: a radix sort from the leading digit, and then an insertion sort.

A run of pairs is dealt into buckets by the first key in which they differ, over just the range that this key
has among them. Each dealing settles at least four bits of that range, so any input takes linear time.
"""

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.rows import Integers, Positions
from tileknn.pipeline.kernels.running_pairs import Pairs

_Keys = tuple[Integers, Integers, Integers]

_LONGEST_INSERTED = 16
_MOST_BUCKETS = 2**12  # So many places to write to stay in cache.


def sort_pairs(batches: list[Pairs]) -> Pairs:
    """Join batches of pairs, and sort them. The list is emptied, which frees them early."""
    no_pairs = Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
    pairs = Pairs(*map(np.concatenate, zip(no_pairs, *batches, strict=True)))
    batches.clear()
    count, bits = len(pairs.queries), pairs.distances.view(np.int64)
    runs, ends = np.empty((count // _LONGEST_INSERTED + 1, 2), np.uint64), np.empty(_MOST_BUCKETS, np.uint64)
    _sort(
        (pairs.queries, bits, pairs.indices),
        runs,
        ends,
        np.empty(count, np.uint64),
        np.empty(count, np.int64),
    )
    return pairs


@inlined
def _flip_negatives(bits: Integers) -> None:
    """Turn the bits of floats into integers that ascend as they do, or turn those back."""
    for place in range(len(bits)):
        bits[place] ^= bits[place] >> 63 & 2**63 - 1


@inlined
def _deal(keys: _Keys, start: int, stop: int, ends: Positions, places: Positions, spare: Integers) -> int:
    """Deal a run into buckets, and give their number. It is 0 if all its pairs are equal."""
    first, low, high = -1, 0, 0
    while low == high:
        if (first := first + 1) == len(keys):
            return 0
        key = keys[first]
        low = high = key[start]
        for place in range(start, stop):
            low, high = min(low, key[place]), max(high, key[place])
    span, shift = np.uint64(high) - np.uint64(low), np.uint64(0)
    while span >> shift >= min(np.uint64(2) * (stop - start), np.uint64(len(ends))):
        shift += np.uint64(1)
    buckets = int(np.int64(span >> shift)) + 1
    ends[:buckets] = 0
    for place in range(start, stop):
        places[place] = bucket = (np.uint64(key[place]) - np.uint64(low)) >> shift
        ends[bucket] += np.uint64(1)
    free = start
    for each in range(buckets):
        ends[each], free = free, free + ends[each]
    for place in range(start, stop):
        bucket = places[place]
        places[place] = ends[bucket]
        ends[bucket] += np.uint64(1)
    for number in range(first, len(keys)):  # The earlier keys are the same throughout.
        key = keys[number]
        for place in range(start, stop):
            spare[places[place]] = key[place]
        for place in range(start, stop):
            key[place] = spare[place]
    return buckets


@inlined
def _insert_each(keys: _Keys) -> None:
    queries, bits, indices = keys
    for place in range(1, len(queries)):
        own, free = (queries[place], bits[place], indices[place]), np.uint64(place)
        while free:
            last = free - np.uint64(1)
            if (queries[last], bits[last], indices[last]) <= own:
                break
            queries[free], bits[free], indices[free] = queries[last], bits[last], indices[last]
            free = last
        queries[free], bits[free], indices[free] = own


@bare_kernel
def _sort(keys: _Keys, runs: Positions, ends: Positions, places: Positions, spare: Integers) -> None:
    """Sort the keys in place. `runs` is a stack of the runs that are too long for the insertion sort."""
    _flip_negatives(keys[1])
    runs[0, 0], runs[0, 1], waiting = 0, len(places), int(len(places) > _LONGEST_INSERTED)
    while waiting:
        waiting -= 1
        start = runs[waiting, 0]
        for bucket in range(_deal(keys, start, runs[waiting, 1], ends, places, spare)):
            if ends[bucket] - start > _LONGEST_INSERTED:
                runs[waiting, 0], runs[waiting, 1] = start, ends[bucket]
                waiting += 1
            start = ends[bucket]
    _insert_each(keys)
    _flip_negatives(keys[1])
