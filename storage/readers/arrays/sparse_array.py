"""Sparse matrices as they are saved: by rows, by columns, or as entries in any order."""

import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import IO, Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.readers.arrays.binary import read_array
from tileknn.storage.readers.arrays.raw_array import BATCH_BYTES, RawArray, TooLittleMemoryError, row_cursors
from tileknn.storage.rows import Array, ranges
from tileknn.storage.sparse_matrix import SparseMatrix, dense

COMPRESSED_ARRAYS = ("data", "indices", "indptr")
_ENTRY_BYTES = 128  # For each nonzero of a batch, in all the forms that it passes through.
_CURSOR_BYTES = 32  # Of those, for reading one of its arrays.
_LEAST_ENTRIES, _MOST_ENTRIES = 2**12, BATCH_BYTES // 16
_MOST_ROWS = 2**18
_MARKS_A_RUN = 2**10

Entries = tuple[Array, Array, Array]  # The rows, the columns and the values of some of a matrix's nonzeros.


class SparseArray(RawArray):
    """A matrix whose nonzeros lie in flat arrays. As a role it is read like any other array."""

    _places_an_entry = 1  # How many of the arrays of places are as long as the values.

    def __init__(self, name: str, shape: Any, values: RawArray, *places: RawArray) -> None:
        sizes = np.asarray(shape)
        if sizes.shape != (2,) or sizes.dtype.kind not in "iu" or sizes.min() < 0:
            raise malformed(name, f"its shape is {sizes.tolist()}, and not that of rows × features")
        lengths = {one.shape for one in (values, *places[: self._places_an_entry])}
        if any(len(one.shape) != 1 for one in (values, *places)) or len(lengths) > 1:
            raise malformed(name, "its arrays differ in length")
        if any(one.dtype.kind not in "iu" for one in places):
            raise malformed(name, "its positions are not whole numbers")
        self.name, self.shape, self.dtype = name, tuple(sizes.tolist()), values.dtype.newbyteorder("=")
        self.nonzeros, self.stored = values.shape[0], (values, *places)  # Counting stored zeros and repeats.

    @property
    def least_memory(self) -> int:
        return sum(array.least_memory for array in self.stored) + 2 * _LEAST_ENTRIES * _ENTRY_BYTES

    @abstractmethod
    def _entries(self, most: int) -> Iterator[Entries]:
        """Yield the nonzeros in any order, `most` at a time."""

    def batches(self, memory: int) -> Iterator[Array]:
        for batch in self.sparse_batches(memory):
            yield from (dense(batch[slice(*cut)]) for cut in ranges(0, len(batch), self.batch_rows(memory)))

    def _batch_entries(self, memory: int) -> int:
        return min(_LEAST_ENTRIES + max(0, memory - self.least_memory) // (2 * _ENTRY_BYTES), _MOST_ENTRIES)

    def _check_room(self, entries: int, memory: int) -> None:
        """Refuse a batch that one long row has made too large for the memory."""
        if (least := self.least_memory + (entries - _LEAST_ENTRIES) * _ENTRY_BYTES) > memory:
            raise TooLittleMemoryError(self.name, least, memory)

    def _check_within(self, places: Array, axis: int) -> None:
        if len(places) and not 0 <= places.min() <= places.max() < self.shape[axis]:
            raise malformed(self.name, f"it has values outside its {('rows', 'columns')[axis]}")

    def sparse_batches(self, memory: int) -> Iterator[SparseMatrix]:
        """Yield consecutive sparse rows, by sorting runs of entries into a file and merging those."""
        entry = np.dtype([("row", np.int64), ("column", np.int32), ("value", self.dtype)])
        most = self._batch_entries(memory)
        with tempfile.TemporaryFile() as file:
            runs = _Runs(file, entry, max(1, most // _MARKS_A_RUN))
            for rows, columns, values in self._entries(most):
                self._check_within(rows, 0)
                self._check_within(columns, 1)
                runs.add(np.rec.fromarrays([rows, columns, values], dtype=entry))
            for start, stop in pairwise(runs.cuts(self.shape[0], most // 2)):
                entries = runs.between(start, stop, lambda count: self._check_room(count, memory))
                for first, last in ranges(start, stop, min(most, _MOST_ROWS)):
                    starts = entries["row"].searchsorted(np.arange(first, last + 1))
                    own = entries[starts[0] : starts[-1]]
                    yield SparseMatrix.tidied(starts - starts[0], own["column"], own["value"], self.width)


def malformed(name: str, fault: str) -> InputError:
    return InputError(f"{name} is no valid sparse matrix: {fault}. Save it again.")


class _Runs:
    """Entries in a file, in runs that are each sorted by row. A run's marks are every `step`-th row."""

    def __init__(self, file: IO[bytes], entry: np.dtype[Any], step: int) -> None:
        self._file, self._entry, self._step = file, entry, step
        self._starts, self._marks = [0], list[Array]()

    def add(self, entries: Array) -> None:
        entries = _by_row(np.asarray(entries))
        self._file.write(entries.view(np.uint8).data)
        self._starts.append(self._starts[-1] + len(entries))
        self._marks.append(entries["row"][:: self._step].copy())

    def cuts(self, rows: int, entries: int) -> list[int]:
        """The rows at which to cut, from 0 to `rows`, so that about `entries` lie between two cuts."""
        marks = np.sort(np.concatenate([np.zeros(1, np.int64), *self._marks]))
        return sorted({*marks[:: max(1, entries // self._step)].tolist(), rows})

    def between(self, start: int, stop: int, check_count: Callable[[int], None]) -> Array:
        """The entries of these rows, by row and then in the order in which they came."""
        found, count = [np.empty(0, self._entry)], 0
        for (offset, end), marks in zip(pairwise(self._starts), self._marks, strict=True):
            low, high = marks.searchsorted((start, stop)).tolist()
            first, last = offset + max(0, low - 1) * self._step, min(offset + high * self._step, end)
            self._file.seek(first * self._entry.itemsize)
            entries = read_array(self._file, (last - first,), self._entry, "a temporary file")
            found.append(entries[slice(*entries["row"].searchsorted((start, stop)))].copy())
            check_count(count := count + len(found[-1]))
        return _by_row(np.concatenate(found))


def _by_row(entries: Array) -> Array:
    return entries.take(np.argsort(entries["row"], kind="stable"))


class CompressedArray(SparseArray):
    """A matrix in SciPy's CSR form, or with `by_column` in its CSC form."""

    def __init__(
        self, name: str, shape: Any, data: RawArray, indices: RawArray, indptr: RawArray, *, by_column: bool
    ) -> None:
        super().__init__(name, shape, data, indices, indptr)
        self._by_column = by_column
        if indptr.shape[0] != self.shape[by_column] + 1:
            raise malformed(name, "its indptr does not fit its shape")

    def sparse_batches(self, memory: int) -> Iterator[SparseMatrix]:
        if self._by_column:
            yield from super().sparse_batches(memory)
            return
        most = self._batch_entries(memory)
        with row_cursors(self.stored[:2], _CURSOR_BYTES * most) as (values, columns):
            for starts in self._starts(most):
                while len(starts) > 1:
                    rows = max(1, int(starts.searchsorted(starts[0] + most, "right")) - 1)
                    offsets, starts = starts[: rows + 1] - starts[0], starts[rows:]
                    self._check_room(count := int(offsets[-1]), memory)
                    self._check_within(own := columns.take(count), 1)
                    yield SparseMatrix.tidied(offsets, own, values.take(count), self.width)

    def _starts(self, most: int) -> Iterator[Array]:
        """Yield the indptr in pieces, of which each begins with the end of the one before."""
        refusal = malformed(self.name, "its indptr does not rise from 0 to the number of its values")
        with row_cursors(self.stored[2:], _CURSOR_BYTES * most) as (cursor,):
            if (starts := cursor.take(1).astype(np.int64))[0] != 0:
                raise refusal
            for first, last in ranges(0, self.shape[self._by_column], min(most, _MOST_ROWS)):
                starts = np.concatenate([starts[-1:], cursor.take(last - first).astype(np.int64)])
                if (np.diff(starts) < 0).any() or starts[-1] > self.nonzeros:
                    raise refusal
                yield starts
            if starts[-1] != self.nonzeros:
                raise refusal

    def _entries(self, most: int) -> Iterator[Entries]:
        before = 0
        with row_cursors(self.stored[:2], _CURSOR_BYTES * most) as (values, rows):
            for starts in self._starts(most):
                for first, last in ranges(int(starts[0]), int(starts[-1]), most):
                    counts = np.diff(starts.clip(first, last))
                    columns = np.repeat(before + np.arange(len(counts)), counts)
                    yield rows.take(last - first), columns, values.take(last - first)
                before += len(starts) - 1


class CoordinateArray(SparseArray):
    """A matrix in SciPy's COO form."""

    _places_an_entry = 2

    def _entries(self, most: int) -> Iterator[Entries]:
        with row_cursors(self.stored, _CURSOR_BYTES * most) as (values, rows, columns):
            for first, last in ranges(0, self.nonzeros, most):
                yield rows.take(last - first), columns.take(last - first), values.take(last - first)
