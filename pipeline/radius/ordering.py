"""Sorts pairs by query, distance and row, and drops repeats. Too many for memory are first split on disk."""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial as bind

import numpy as np

from tileknn.pipeline.kernels.pair_sort import sort_pairs
from tileknn.pipeline.kernels.running_pairs import Pairs
from tileknn.pipeline.radius.tiles import PAIR_COLUMNS
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.shuffle.costs import PAIR_BYTES, SIZES
from tileknn.storage.rows import Array, ranges
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import Batch, RecordType, Spill

# Gives the same pairs each time, about a piece's worth at once.
PairReader = Callable[[], Iterable[Pairs]]

_RECORDS = RecordType({"query": PAIR_COLUMNS["index"], **PAIR_COLUMNS})
_SAMPLED_A_SLICE = 16
_KEYED_AT_ONCE = 2**16


def in_order(read: PairReader, folder: Folder) -> Iterator[Pairs]:
    """The pairs in order, a batch at a time. `folder` is used only if they are too many for memory."""
    most = SIZES.piece_bytes // PAIR_BYTES
    count, held = _count(read, most)
    if count > most:
        yield from _by_slices(read, count, min(math.ceil(2 * count / most), SIZES.most_slices), folder)
    elif count:
        pairs = sort_pairs(held)
        is_repeat = _repeats(pairs.queries) & _repeats(pairs.indices)
        yield pairs.take(np.append(True, ~is_repeat)) if is_repeat.any() else pairs


def _count(read: PairReader, most: int) -> tuple[int, list[Pairs]]:
    """The number of pairs, and the pairs themselves if there are no more than `most`."""
    count, held = 0, list[Pairs]()
    for pairs in read():
        count += len(pairs.queries)
        held = [*held, pairs] if count <= most else []
    return count, held


def _by_slices(read: PairReader, count: int, slices: int, folder: Folder) -> Iterator[Pairs]:
    share = _SAMPLED_A_SLICE * slices / count
    sample = sort_pairs(
        [one.take(spread_sample(len(one.queries), math.ceil(share * len(one.queries)))) for one in read()]
    )
    edges = sample.take(np.arange(1, slices) * len(sample.queries) // slices)
    name = uuid.uuid4().hex  # A second copy of this task must not remove the first's.
    spill = Spill(folder / name, _RECORDS, Range(0, slices), 1, SIZES.piece_bytes)
    pieces = spill.write("all", _keyed(read, edges))
    for number in range(slices):
        yield from in_order(bind(_read_slice, spill, pieces, number), folder)
    folder.remove(name)


def _keyed(read: PairReader, edges: Pairs) -> Iterator[Batch]:
    """The pairs as records, keyed by their slices. Finding those takes several times their own memory."""
    for pairs in read():
        for start, stop in ranges(0, len(pairs.queries), _KEYED_AT_ONCE):
            some, keys = _in_slices(pairs.take(slice(start, stop)), edges)
            yield _RECORDS.batch(keys, query=some.queries, index=some.indices, distance=some.distances)


def _in_slices(pairs: Pairs, edges: Pairs) -> tuple[Pairs, Array]:
    """The pairs in order, and how many edges each comes after, or equals."""
    # The lowest bit of a row's number marks a pair, and so puts it behind an edge that it equals.
    both = sort_pairs(
        [edges._replace(indices=2 * edges.indices), pairs._replace(indices=2 * pairs.indices + 1)]
    )
    is_edge = both.indices % 2 == 0
    return both._replace(indices=both.indices // 2).take(~is_edge), is_edge.cumsum()[~is_edge]


def _read_slice(spill: Spill, pieces: list[str], number: int) -> Iterator[Pairs]:
    for batch in spill.read(pieces, number):
        yield Pairs(*(_RECORDS.column(batch, name) for name in _RECORDS.columns))


def _repeats(values: Array) -> Array:
    """Whether each value after the first equals the one before it."""
    return np.asarray(values[1:] == values[:-1])
