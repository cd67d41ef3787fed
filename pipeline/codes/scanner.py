"""A training set with its codes: the scanner with which a block fetches only the floats that it needs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial as bind

import numpy as np

from tileknn.errors import DamagedChunkError, InputError
from tileknn.pipeline.codes.sizes import READS_AHEAD
from tileknn.pipeline.kernels.cells.checks import check_words
from tileknn.pipeline.kernels.file_reads import read_stretches
from tileknn.pipeline.kernels.filters.centering import Centering
from tileknn.pipeline.kernels.filters.code_scan import Numbered, StoredPiece, scan_codes
from tileknn.pipeline.kernels.finds import Finds
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.tags import Tagger
from tileknn.pipeline.view import View
from tileknn.storage.prefetch import map_ahead_if_waiting
from tileknn.storage.rows import Array, MemoryRows, Rows, RunRows, ranges, runs_of, take
from tileknn.storage.sparse_rows import SparseRows, feature_row_bytes
from tileknn.storage.workspace.checkpoints import Range

_BY_ROW = ("rows", "projected", "checks")
_MOST_PLACES = 2**31
_FETCHED_BYTES = 2**22  # They are searched while they are in cache.
# Reading one row alone takes as long as reading so many bytes of a whole chunk.
_LONE_ROW_BYTES = 2**15


def centering_arrays(centering: Centering) -> dict[str, Array]:
    arrays: dict[str, Array] = {"center": centering.center, "gain": np.array([centering.gain])}
    return arrays if centering.basis is None else arrays | {"basis": centering.basis}


def centering_of(arrays: Mapping[str, Array], metric: Metric) -> Centering:
    return Centering(metric, np.array(arrays["center"]), float(arrays["gain"][0]), arrays.get("basis"))


def row_checks(values: Array, rows: Array) -> Array:
    """The check words of these rows, as they are searched."""
    return check_words(values, rows, np.column_stack([rows, rows + 1]))


@dataclass(frozen=True)
class CodeScanner:
    """The scanner of rows whose codes are stored."""

    arrays: Mapping[str, Rows]
    centering: Centering

    @staticmethod
    def of_model(arrays: Mapping[str, Rows], metric: Metric) -> "CodeScanner":
        small = {key: rows.read(0, rows.shape[0]) for key, rows in arrays.items() if key not in _BY_ROW}
        return CodeScanner(arrays, centering_of(small, metric))

    def scan(self, training: View, finds: Finds, groups: Array | None, span: Range, slab_rows: int) -> None:
        for part in ranges(*span, _MOST_PLACES):
            rows = _Span(training, self.arrays, finds.tagger, Range(*part), slab_rows)
            scan_codes(finds, rows, self.centering)


class _Span:
    """A range of a view's rows, as `CodedRows`. A piece is a chunk of codes."""

    def __init__(
        self, view: View, arrays: Mapping[str, Rows], tagger: Tagger, span: Range, slab_rows: int
    ) -> None:
        self._view, self._arrays, self._tagger, self._start = view, arrays, tagger, span.start
        self._pieces, self._scanned_rows = ranges(*span, arrays["rows"].chunk_rows), slab_rows
        assert not isinstance(view.dataset.features, SparseRows)
        self._features: Rows = view.dataset.features
        self.dtype, self.pieces = view.dtype, len(self._pieces)
        self._fetched_rows = min(slab_rows, max(1, _FETCHED_BYTES // view.searched_row_bytes))

    def places(self, piece: int) -> Array:
        return self._view.positions(*self._pieces[piece]) - self._start

    def numbers(self, places: Array) -> Array:
        rows, groups = places + self._start, self._view.groups
        return self._tagger.tagged(rows, None if groups is None else take(groups, rows))

    def records(self, pieces: Iterable[int], is_projected: Callable[[], bool]) -> Iterator[StoredPiece]:
        def read(piece: int) -> StoredPiece:
            rows = (places := self.places(piece)) + self._start
            projected = _rows_of(self._arrays["projected"], rows) if is_projected() else None
            return StoredPiece(places, _rows_of(self._arrays["rows"], rows), projected)

        return map_ahead_if_waiting(read, pieces, READS_AHEAD)

    def fetch(self, places: Array) -> Iterator[Numbered]:
        features, rows, step = self._features, places + self._start, self._fetched_rows
        size = int(rows[-1] - rows[0] + 1) * feature_row_bytes(features) if len(rows) else 0
        if isinstance(features, MemoryRows):
            batches = (self._as_searched(take(features, some)) for some in _cut(rows, step))
        elif isinstance(features, RunRows) and len(rows) * _LONE_ROW_BYTES < size:
            batches = (self._checked(features, some) for some in _cut(rows, step))
        else:
            by_chunk = np.split(rows, np.flatnonzero(np.diff(rows // features.chunk_rows)) + 1)
            chunks = map_ahead_if_waiting(bind(_rows_of, features), by_chunk)
            batches = (self._as_searched(some) for chunk in chunks for some in _cut(chunk, step))
        numbers = self.numbers(places)
        for values in batches:
            yield values, numbers[: len(values)]
            numbers = numbers[len(values) :]

    def _as_searched(self, stored: Array) -> Array:
        """Encode and transform rows that are known to be usable."""
        view = self._view
        if view.encoding is None and view.transform is None:
            return stored
        few = replace(view, dataset=replace(view.dataset, features=MemoryRows(stored), columns={}), mask=None)
        return next(few.slabs(0, len(stored), len(stored))).array

    def _checked(self, features: RunRows, rows: Array) -> Array:
        """Read these rows without their chunks, and hold them against their check words."""
        stored = features.read_runs(runs_of(rows), read_stretches)
        expected = take(self._arrays["checks"], rows)
        with suppress(InputError):  # Every row was usable when its codes were made.
            values = self._as_searched(stored)
            if len(values) == len(rows) and np.array_equal(row_checks(values, rows), expected):
                return values
        raise DamagedChunkError(
            f"The rows of {self._view.dataset.name} fail their check. Restore that model from a copy, or fit "
            "it again."
        )

    def slabs(self, places: Array) -> Iterator[Numbered]:
        rows = places + self._start
        for slab in self._view.slabs(int(rows[0]), int(rows[-1]) + 1, self._scanned_rows, rows):
            yield slab.array, self.numbers(slab.usable_rows - self._start)


def _rows_of(array: Rows, rows: Array) -> Array:
    """The rows at ascending positions of one chunk, which is not read if there are none."""
    if not len(rows):
        return np.empty((0, *array.shape[1:]), array.dtype)
    start = int(rows[0]) - int(rows[0]) % array.chunk_rows
    values = array.read(start, min(start + array.chunk_rows, array.shape[0]))
    if rows[-1] - rows[0] + 1 == len(rows):
        return values[rows[0] - start :][: len(rows)]
    return values.take(rows - start, axis=0)


def _cut(rows: Array, step: int) -> Iterator[Array]:
    return (rows[start : start + step] for start in range(0, len(rows), step))
