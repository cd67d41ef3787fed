"""Sorts pairs by query, distance and row, and drops repeats. Too many for memory are first split on disk."""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial as bind

import numpy as np

from tileknn.pipeline.kernels.running_pairs import Pairs
from tileknn.pipeline.query_rows import spread_sample
from tileknn.pipeline.radius.tiles import PAIR_COLUMNS
from tileknn.pipeline.shuffle.costs import PAIR_BYTES, SIZES
from tileknn.storage.rows import Array
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import RecordType, Spill

# Gives the same pairs each time, about a piece's worth at once.
PairReader = Callable[[], Iterable[Pairs]]

_RECORDS = RecordType({"query": PAIR_COLUMNS["index"], **PAIR_COLUMNS})
_SAMPLED_A_SLICE = 16


def in_order(read: PairReader, folder: Folder) -> Iterator[Pairs]:
    """The pairs in order, a batch at a time. `folder` is used only if they are too many for memory."""
    most, held, count = SIZES.piece_bytes // PAIR_BYTES, list[Pairs](), 0
    for pairs in read():
        count += len(pairs.queries)
        held = [*held, pairs] if count <= most else []
    if count > most:
        yield from _by_slices(read, count, min(math.ceil(2 * count / most), SIZES.most_slices), folder)
    elif count:
        pairs, held = _joined(held), []
        pairs = pairs.take(_order(pairs))
        yield pairs.take(np.append(True, (np.diff(pairs.queries) != 0) | (np.diff(pairs.indices) != 0)))


def _by_slices(read: PairReader, count: int, slices: int, folder: Folder) -> Iterator[Pairs]:
    share = _SAMPLED_A_SLICE * slices / count
    sample = _joined(
        [one.take(spread_sample(len(one.queries), math.ceil(share * len(one.queries)))) for one in read()]
    )
    edges = sample.take(_order(sample)[np.arange(1, slices) * len(sample.queries) // slices])
    name = uuid.uuid4().hex  # A second copy of this task must not remove the first's.
    spill = Spill(folder / name, _RECORDS, Range(0, slices), 1, SIZES.piece_bytes)
    with spill.writing("all", pieces := list[str]()) as add:
        for pairs in read():
            add(
                _RECORDS.batch(
                    _slices_of(pairs, edges),
                    query=pairs.queries,
                    index=pairs.indices,
                    distance=pairs.distances,
                )
            )
    for number in range(slices):
        yield from in_order(bind(_read_slice, spill, pieces, number), folder)
    folder.remove(name)


def _slices_of(pairs: Pairs, edges: Pairs) -> Array:
    """How many edges each pair comes after, or equals."""
    both = _joined([edges, pairs])
    order, slices = _order(both), np.empty(len(both.queries), np.int64)
    slices[order] = np.cumsum(order < len(edges.queries))
    return slices[len(edges.queries) :]


def _read_slice(spill: Spill, pieces: list[str], number: int) -> Iterator[Pairs]:
    for batch in spill.read(pieces, number):
        yield Pairs(*(_RECORDS.column(batch, name) for name in _RECORDS.columns))


def _joined(batches: list[Pairs]) -> Pairs:
    return Pairs(*map(np.concatenate, zip(*batches, strict=True)))


def _order(pairs: Pairs) -> Array:
    """The stable order by query, distance and row. Ties are few, so this beats one sort by all three."""
    order = np.argsort(pairs.distances)
    queries = pairs.queries[order] - pairs.queries.min()
    order = order[np.argsort(queries.astype(np.min_scalar_type(queries.max())), kind="stable")]
    queries, distances = pairs.queries[order], pairs.distances[order]
    follows_tie = np.append(False, (queries[1:] == queries[:-1]) & (distances[1:] == distances[:-1]))
    tied = np.flatnonzero(follows_tie | np.append(follows_tie[1:], False))
    order[tied] = order[tied][
        np.lexsort((order[tied], pairs.indices[order[tied]], np.cumsum(~follows_tie[tied])))
    ]
    return order
