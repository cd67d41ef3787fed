"""Finds the duplicates at radius 0, in a time that is linear in the rows.

Where a metric has a `resolution`, two rows are at distance 0 just if they are equal as its formula sees them.
Of each set of equal rows the first is then kept, and the others are its duplicates. Equal rows have equal
hashes, so a shuffle by hash brings each set into one bucket, and there the values themselves are compared. A
bucket has few different rows, but may have any number of copies, so it is read in slices.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial as bind

import numpy as np

from tileknn.pipeline.answer import BlockReader
from tileknn.pipeline.dedup.decisions import DUPLICATE, in_row_order
from tileknn.pipeline.dedup.records import RowRecords, shuffle_rows
from tileknn.pipeline.dedup.sizes import bucket_count, bucket_rows, slab_rows
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.kernels.costs import working_dtype
from tileknn.pipeline.kernels.hashing import first_with_key, row_hashes
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import kernel_rows
from tileknn.pipeline.kernels.sparse.distance import sparse_kernel_rows
from tileknn.pipeline.scrambling import scramble
from tileknn.pipeline.shuffle.buckets import Bucket
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows, ranges
from tileknn.storage.sparse_matrix import Matrix, SparseMatrix, held_values, marked_rows
from tileknn.storage.store.repeats import row_keys
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import Batch, joined, keys_of

_BUCKET_KEYS = 2**36


class TooFineError(Exception):
    """A value is below the metric's resolution, so rows that differ may be at distance 0."""


def find_copies(
    engine: Engine, view: View, ranks: Rows | None, block_rows: int, folder: Folder
) -> BlockReader:
    """Decide all rows at radius 0, and return the reader of blocks of so many."""
    records, keys = RowRecords.of(view, ranks), bind(_keys, view.metric, bucket_count(view) * _BUCKET_KEYS)
    buckets = shuffle_rows(engine, records, keys, _BUCKET_KEYS, folder / "by-hash")
    engine.counts.kernels.add("hashes")
    finders = [bind(_duplicates, records, bucket) for bucket in buckets]
    return in_row_order(engine, view, finders, block_rows, folder / "copies")


def _as_compared(rows: Matrix, metric: Metric) -> Matrix:
    """The rows as the metric's formula sees them, such as unit vectors or bits."""
    definition = metric.definition
    if not isinstance(rows, SparseMatrix):
        values, scales = kernel_rows(rows, working_dtype(rows.dtype, rows.dtype), metric)
        with np.errstate(under="ignore"):
            return values * scales[:, None] if definition.unit_rows else values
    if definition.unit_rows:
        units = sparse_kernel_rows(rows, metric).values[:-1]
        return replace(rows, values=units).only(units != 0)
    # The only conversion of rows that stay sparse is to bits.
    return rows if definition.conversion is None else replace(rows, values=np.ones(len(rows.values), bool))


def _keys(metric: Metric, key_count: int, rows: Matrix, columns: Mapping[str, Array]) -> Array:
    compared = _as_compared(rows, metric)
    if resolution := metric.definition.resolution:
        sizes = np.abs(held_values(compared))
        if ((sizes < resolution) & (sizes > 0)).any():
            raise TooFineError
    hashes = row_keys(compared) if isinstance(compared, SparseMatrix) else row_hashes(compared)
    if "group" in columns:
        hashes += scramble(columns["group"], 1)
    return (scramble(hashes, 0) % np.uint64(key_count)).astype(np.int64)


def _duplicates(records: RowRecords, bucket: Bucket) -> Iterator[Batch]:
    """The duplicates among a bucket's rows. If those take several slices, one reading finds the rows that are
    kept, and a second the copies of those."""
    held, firsts, count = joined([], records), np.empty(0, np.int64), 0
    for batch in _slices(records, bucket):
        held = joined([_distinct(held, firsts), batch], records) if count else batch
        firsts, count = _firsts(records, held), count + 1
    if count <= 1:
        yield _named(records, held, firsts, 0)
        return
    held = _distinct(held, firsts)
    for batch in _slices(records, bucket):
        both = joined([held, batch], records)
        yield _named(records, both, _firsts(records, both), len(held))


def _slices(records: RowRecords, bucket: Bucket) -> Iterator[Batch]:
    most = 3 * bucket_rows(records.view) // 2
    return (batch.slice(start, most) for batch in bucket.batches() for start in range(0, len(batch), most))


def _distinct(batch: Batch, firsts: Array) -> Batch:
    return batch.take(np.flatnonzero(firsts == np.arange(len(batch))))


def _named(records: RowRecords, batch: Batch, firsts: Array, start: int) -> Batch:
    """The duplicates among the records from `start` on."""
    numbers = records.column(batch, "number")
    own, kept = numbers[start:], numbers[firsts[start:]]
    places = np.flatnonzero(own != kept)
    return DUPLICATE.batch(own[places], index=kept[places], distance=np.zeros(len(places)))


def _firsts(records: RowRecords, batch: Batch) -> Array:
    """For each record, the place of the equal one that is decided first."""
    firsts = first_with_key(keys := keys_of(batch))
    is_shared = firsts != np.arange(len(batch))
    is_shared[firsts[is_shared]] = True
    left = np.flatnonzero(is_shared)
    left = left[np.argsort(records.order(batch)[left], kind="stable")]
    while len(left):  # The rows that only share a key with their first go into another round.
        firsts[left] = left[first_with_key(keys[left])]
        left = left[firsts[left] != left]
        left = left[~_are_equal(records, batch, left, firsts[left])]
    return firsts


def _are_equal(records: RowRecords, batch: Batch, these: Array, those: Array) -> Array:
    """Whether the records at these places are of the same groups as those, and at distance 0 from them."""
    values, groups, view = records.values(batch), records.groups(batch), records.view
    same = np.ones(len(these), bool) if groups is None else groups[these] == groups[those]
    for start, stop in ranges(0, len(these), slab_rows(view)):
        a, b = (_as_compared(values.take(own[start:stop], axis=0), view.metric) for own in (these, those))
        same[start:stop] &= _equal_rows(a, b)
    return same


def _equal_rows(a: Matrix, b: Matrix) -> Array:
    if not isinstance(a, SparseMatrix) or not isinstance(b, SparseMatrix):
        return np.asarray(np.all(a == b, axis=1))
    same: Array = a.lengths == b.lengths
    a, b = a[same], b[same]
    same[same] = ~marked_rows(a, (a.columns != b.columns) | (a.values != b.values))
    return same
