"""Puts the pairs of all queries into one array, in order, and works out where each query's list starts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial as bind

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.kernels.costs import LEAST_PAIR_PLACES, PAIR_PLACES_A_QUERY
from tileknn.pipeline.kernels.kdtree_index import TreeIndex
from tileknn.pipeline.kernels.running_pairs import Pairs
from tileknn.pipeline.radius.ordering import PairReader, in_order
from tileknn.pipeline.radius.tiles import PAIR_COLUMNS
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.shuffle.buckets import Bucket
from tileknn.pipeline.shuffle.costs import SIZES, sorting_bytes
from tileknn.storage.rows import Array, Rows, Stacked, WritableRows, are_written, power_of_two_below, ranges
from tileknn.storage.store.chunks import chunk_rows_for
from tileknn.storage.store.dataset import DELETED
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import RecordType, keys_of

_INTEGER = np.dtype(np.int64)


@dataclass(frozen=True)
class _Sorter:
    question: Question
    includes_self: bool
    stored: Mapping[str, Rows]
    lengths: WritableRows
    folder: Folder

    def sort(self, block: Range, found: PairReader | None) -> tuple[Rows, bool]:
        """Sort a block's pairs into rows of an index and its distance's bits. Also tells whether an earlier
        run had already done so."""
        name = f"{block.start}-{block.stop}"
        if are_written([self.lengths], *block):
            count = int(self.lengths.read(*block).sum())
            chunk_rows = max(1, min(count, chunk_rows_for((2,), _INTEGER)))
            if are_written([earlier := self.folder.array(name, (count, 2), _INTEGER, chunk_rows)], 0, count):
                return earlier, True
        rows, lengths = self.question.query_rows.rows(block), np.zeros(block.rows, np.int64)
        own = np.flatnonzero(self.question.queries.statuses(rows) == 0) if self.includes_self else None
        appender = self.folder.appender(name, (2,), _INTEGER)
        for queries, indices, distances in in_order(bind(self._pairs, block, rows, own, found), self.folder):
            lengths += np.diff(queries.searchsorted(np.arange(block.start, block.stop + 1)))
            listed = distances if own is None else np.where(np.isneginf(distances), 0.0, distances)
            appender.add(np.column_stack([indices, listed.view(np.int64)]))
        pairs = appender.finish()
        self.lengths.write(block.start, lengths)
        return pairs, False

    def _pairs(
        self, block: Range, rows: Array, own: Array | None, found: PairReader | None
    ) -> Iterator[Pairs]:
        """The block's pairs in no order. The queries at `own` get themselves, at a distance of -inf."""
        if own is not None:
            yield Pairs(block.start + own, rows[own], np.full(len(own), -np.inf))
        is_live = self.question.queries.dataset.status_codes(rows[0], rows[-1] + 1) != DELETED
        for pairs in _read_stored(self.stored, block) if self.stored else ():
            is_own = (pairs.indices == rows[pairs.queries - block.start]) & self.includes_self
            yield pairs.take(~is_own & (pairs.indices >= 0) & is_live[pairs.queries - block.start])
        yield from () if found is None else found()


def spilled_pairs(bucket: Bucket) -> Iterator[Pairs]:
    for batch in bucket.batches():
        yield Pairs(keys_of(batch), *(RecordType(PAIR_COLUMNS).column(batch, name) for name in PAIR_COLUMNS))


def pairs_in_tree(question: Question, tree: TreeIndex, block: Range) -> Iterator[Pairs]:
    """A block's pairs, searched for as they are read."""
    view = question.queries
    step = min(LEAST_PAIR_PLACES // PAIR_PLACES_A_QUERY, power_of_two_below(2**22 // view.row_bytes))
    for some in ranges(*block, step):
        queries = view.gather(question.query_rows.rows(Range(*some)), step)
        positions, rows = some[0] + np.flatnonzero(queries.status == 0), queries.usable_rows
        for pairs in tree.within(queries.array, question.radius_at(positions)):
            others = pairs.take(pairs.indices != rows[pairs.queries]) if question.exclude_self else pairs
            yield others._replace(queries=positions[others.queries])


def _read_stored(arrays: Mapping[str, Rows], block: Range) -> Iterator[Pairs]:
    """The block's pairs in a result's arrays, which may be flat and may have fewer queries."""
    indices, distances, most = arrays["indices"], arrays["distances"], SIZES.piece_bytes // 64
    if "offsets" not in arrays:
        k = indices.shape[1]
        for some in ranges(*block, max(1, most // k)):
            yield Pairs(
                np.arange(*some).repeat(k), indices.read(*some).ravel(), distances.read(*some).ravel()
            )
    elif block.start < (stop := min(block.stop, arrays["offsets"].shape[0] - 1)):
        offsets = arrays["offsets"].read(block.start, stop + 1)
        for some in ranges(int(offsets[0]), int(offsets[-1]), most):
            queries = block.start + offsets.searchsorted(np.arange(*some), "right") - 1
            yield Pairs(queries, indices.read(*some), distances.read(*some))


def sorted_pairs(
    engine: Engine,
    question: Question,
    found: Sequence[PairReader] | None,
    stored: Mapping[str, Rows],
    offsets: WritableRows,
    folder: Folder,
    *,
    includes_self: bool,
    bucket_rows: int,
    counts_tasks: bool,
) -> Rows:
    """The pairs that are `found` for each bucket and those of a `stored` result, as rows of an index and the
    bits of its distance. The `offsets` are known only once all are sorted, so a second pass writes them."""
    count, task_bytes = len(question), sorting_bytes(question)
    lengths = folder.array("lengths", (count,), _INTEGER, offsets.chunk_rows)
    sorter = _Sorter(question, includes_self, stored, lengths, folder / "sorted")
    blocks, lists = [Range(*block) for block in ranges(0, count, bucket_rows)], list[Rows]()
    tasks = (
        bind(_Sorter.sort, sorter, block, found[at] if found else None) for at, block in enumerate(blocks)
    )
    engine.observer.begin("searching" if counts_tasks else "sorting", count)
    for block, (own, is_reused) in zip(blocks, engine.map(tasks, task_bytes), strict=True):
        if counts_tasks:  # They are the search's own.
            engine.counts.tasks += 1
            engine.counts.reused += is_reused
        engine.observer.advance(block.rows)
        lists.append(own)
    pairs = Stacked(lists or [folder.array("none", (0, 2), _INTEGER, 1)])
    # The last offset may have a chunk of its own.
    edges = zip(ranges(0, count + 1, bucket_rows), pairs.starts.tolist(), strict=False)
    engine.run(
        (bind(_write_offsets, offsets, lengths, Range(*one), first) for one, first in edges), task_bytes
    )
    return pairs


def _write_offsets(offsets: WritableRows, lengths: Rows, block: Range, first: int) -> None:
    offsets.write(block.start, first + np.append(0, lengths.read(block.start, block.stop - 1).cumsum()))
