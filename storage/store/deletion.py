"""A deleted row keeps its place, so that no other moves. Its status marks it, and its values are erased."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tileknn.storage.rows import Array, ComputedRows, Rows, ranges, take
from tileknn.storage.sparse_rows import COLUMNS_NAME, DENSE_NAME, STARTS_NAME, VALUES_NAME, SparseRows
from tileknn.storage.store.chunks import ChunkedRows
from tileknn.storage.store.dataset import DELETED, Dataset
from tileknn.storage.store.labels import NO_LABEL
from tileknn.storage.store.result_columns import gap_of

_STEP = 2**18
_STATUS = Dataset.array_name("status")
# The arrays that a deletion may write anew, before its commit. Rows are erased from the others after it.
REWRITTEN = (_STATUS, Dataset.array_name("label"), "classes")
_Marker = Callable[[int, int], Array]  # Whether each entry of a range is a deleted row's.


def without_rows(dataset: Dataset, gone: Rows) -> Dataset:
    """Delete the rows that are true in `gone`, and the classes that only they had."""
    deleted = skipped = 0
    is_used = np.zeros(dataset.class_count + 1, bool)  # The last is for no label.

    def statuses(start: int, stop: int) -> Array:
        return np.where(gone.read(start, stop), np.uint8(DELETED), dataset.status_codes(start, stop))

    for chunk in ranges(0, len(dataset), _STEP):
        codes = statuses(*chunk)
        deleted += int(np.count_nonzero(codes == DELETED))
        skipped += int(np.count_nonzero((codes != 0) & (codes != DELETED)))
        if dataset.stored_classes is not None:
            is_used[dataset.columns["label"].read(*chunk)[codes != DELETED]] = True
    columns = {**dataset.columns, "status": ComputedRows((len(dataset),), np.dtype(np.uint8), statuses)}
    places = dataset.skipped_places if skipped == dataset.skipped else ()
    fewer = replace(dataset, columns=columns, deleted=deleted, skipped=skipped, skipped_places=places)
    return _with_classes(fewer, np.flatnonzero(is_used[:-1]))


def _with_classes(dataset: Dataset, used: Array) -> Dataset:
    """The dataset with only the `used` classes, its labels renumbered, and no label in a deleted row."""
    if (classes := dataset.stored_classes) is None:
        return dataset
    labels, new_codes = dataset.columns["label"], np.full(dataset.class_count + 1, NO_LABEL, np.int32)
    new_codes[used] = np.arange(len(used))

    def codes(start: int, stop: int) -> Array:
        is_deleted = dataset.status_codes(start, stop) == DELETED
        return new_codes[np.where(is_deleted, NO_LABEL, labels.read(start, stop))]

    return replace(
        dataset,
        columns={**dataset.columns, "label": ComputedRows(labels.shape, labels.dtype, codes)},
        stored_classes=ComputedRows(
            used.shape, classes.dtype, lambda *some: take(classes, used[slice(*some)])
        ),
    )


def as_erased(dataset: Dataset) -> Dataset:
    """The dataset with its deleted rows blanked, for a version whose commit has yet to erase them. So nothing
    that is made from it meanwhile, or after a kill, holds them."""
    features, in_rows = dataset.features, partial(_deleted_rows, dataset.columns["status"])
    if isinstance(features, SparseRows):
        in_nonzeros = partial(_deleted_nonzeros, features.starts, in_rows)
        flat = (_blanked(one, in_nonzeros, 0) for one in (features.columns, features.values))
        features = SparseRows(features.starts, next(flat), next(flat), features.width, features.longest)
    else:
        features = _blanked(features, in_rows, 0)
    columns = {
        role: rows if Dataset.array_name(role) in REWRITTEN else _blanked(rows, in_rows, gap_of(rows.dtype))
        for role, rows in dataset.columns.items()
    }
    return replace(dataset, features=features, columns=columns)


def _blanked(rows: Rows, marked: _Marker, blank: object) -> Rows:
    read = partial(_read_blanked, rows, marked, blank)
    return ComputedRows(rows.shape, rows.dtype, read, rows.chunk_rows, rows.read_overhead)


def _read_blanked(rows: Rows, marked: _Marker, blank: object, start: int, stop: int) -> Array:
    values = np.require(rows.read(start, stop), requirements="W")
    values[marked(start, stop)] = blank
    return values


def _deleted_rows(status: Rows, start: int, stop: int) -> Array:
    return np.asarray(status.read(start, stop) == DELETED)


def _deleted_nonzeros(starts: Rows, deleted_rows: _Marker, start: int, stop: int) -> Array:
    def start_of(row: int) -> int:
        return int(starts.read(row, row + 1)[0])

    rows = range(starts.shape[0])
    first = bisect_right(rows, start, key=start_of) - 1
    last = bisect_left(rows, stop, lo=first, key=start_of)
    return deleted_rows(first, last).repeat(np.diff(starts.read(first, last + 1).clip(start, stop)))


class Erasure(NamedTuple):
    """Entries of one chunk that belong to deleted rows."""

    array: ChunkedRows
    start: int
    marked: Array  # For each entry of the chunk.

    def content(self) -> tuple[memoryview, bytes] | None:
        """The chunk's content and checksum with the marked entries blanked. None if they are blank
        already."""
        array = self.array
        values = array.read(self.start, self.start + len(self.marked)).copy()
        before = values[self.marked]
        is_feature = array.location.name in (DENSE_NAME, COLUMNS_NAME, VALUES_NAME)
        values[self.marked] = 0 if is_feature else gap_of(array.dtype)
        is_same = np.array_equal(before, values[self.marked], equal_nan=array.dtype.kind == "f")
        return None if is_same else array.encode(values)


def erasures(arrays: Mapping[str, ChunkedRows], gone: Rows | None) -> Iterator[Erasure]:
    """What has to be erased from a dataset's arrays: the rows that are `gone`, or else all deleted ones."""
    rows = partial(_deleted_rows, arrays[_STATUS]) if gone is None else gone.read
    for name in sorted(arrays.keys() - {*REWRITTEN, STARTS_NAME}):
        array = arrays[name]
        is_flat = name in (COLUMNS_NAME, VALUES_NAME)
        chunks = _marked_nonzeros(array, arrays[STARTS_NAME], rows) if is_flat else _marked_rows(array, rows)
        for start, marked in chunks:
            if marked.any():
                yield Erasure(array, start, marked)


def _marked_rows(array: ChunkedRows, rows: _Marker) -> Iterator[tuple[int, Array]]:
    """Each chunk's start, and which of its entries are to be erased."""
    for first, last in ranges(0, array.shape[0], array.chunk_rows * max(1, _STEP // array.chunk_rows)):
        marked = rows(first, last)
        for start, stop in ranges(first, last, array.chunk_rows):
            yield start, marked[start - first : stop - first]


def _marked_nonzeros(array: ChunkedRows, starts: Rows, rows: _Marker) -> Iterator[tuple[int, Array]]:
    """As `_marked_rows`, for a flat array of sparse rows, in which a row may lie across chunks."""
    size, at, marked = array.chunk_rows, 0, np.zeros(array.chunk_rows, bool)
    for first, last in ranges(0, starts.shape[0] - 1, _STEP):
        edges, own = starts.read(first, last + 1), np.flatnonzero(rows(first, last))
        for row in zip(edges[own].tolist(), edges[own + 1].tolist(), strict=True):
            for start, stop in ranges(*row, size):
                if start >= at + size:
                    yield at, marked
                    at, marked = start - start % size, np.zeros(size, bool)
                marked[start - at : stop - at] = True
    yield at, marked[: array.shape[0] - at]
