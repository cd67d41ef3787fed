"""A dataset as a search sees it: screened, narrowed to a fold, encoded and transformed, slab by slab."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tileknn.pipeline.encoding import Encoding
from tileknn.pipeline.kernels.metric import PACKED_BITS, Metric
from tileknn.pipeline.screening import Screening, largest_magnitude
from tileknn.pipeline.slab import Slab
from tileknn.pipeline.transform import Transform
from tileknn.storage.prefetch import map_ahead_if_waiting
from tileknn.storage.rows import Array, ComputedRows, Rows, power_of_two_below, ranges, take
from tileknn.storage.sparse_matrix import (
    Matrix,
    SparseMatrix,
    dense,
    no_rows,
    stack,
)
from tileknn.storage.sparse_rows import (
    SparseRows,
    feature_row_bytes,
    nonzeros_of,
    pieces_to_hold,
    pieces_to_read,
    sparse_row_bytes,
)
from tileknn.storage.store.dataset import Dataset

# For passes that measure no distance. It leaves an encoding as it is, and its views screen no rows.
NO_METRIC = Metric("chebyshev")
SELECTED = "selected"  # A training set's column that tells which rows meet the condition of `--where`.
_LEAST_GATHERED_BYTES = 2**20
_READS_HELD = 3  # The last one, this one, and the next if it is read ahead.
_PLACE_BYTES = 40  # For each nonzero that is picked or moved.


@dataclass(frozen=True)
class Mask:
    """The rows inside one fold, or those in all the others. Rows of fold -1 are in neither."""

    folds: Rows
    fold: int
    inside: bool
    later: int = 0  # That many of the folds after it count as part of it.

    def rows(self, start: int, stop: int) -> Array:
        return start + np.flatnonzero(self.holds(self.folds.read(start, stop)))

    def holds(self, folds: Array) -> Array:
        """Whether each row, given by its fold, is one of these."""
        within = (folds >= self.fold) & (folds <= self.fold + self.later)
        return within if self.inside else ~within & (folds >= 0)


@dataclass(frozen=True)
class View:
    """A dataset, and what is done to its rows as they are read."""

    dataset: Dataset
    metric: Metric
    skip_bad_rows: bool
    transform: Transform | None = None
    mask: Mask | None = None
    encoding: Encoding | None = None  # It comes before the transform.
    gaps: Array | None = None  # By stored column: whether NaN is a missing value there, and no fault.
    groups: Rows | None = None  # A number for each row's group, where that decides who may be a neighbor.
    # Whether its slabs are sparse, however the rows are stored. If so, at most weights transform them.
    sparse: bool = False
    # The metrics that must be able to take each row, if not just `metric`.
    screens: tuple[Metric, ...] | None = None

    @property
    def width(self) -> int:
        return self.encoded_width if self.transform is None else self.transform.width

    @property
    def encoded_width(self) -> int:
        if self.encoding is None:
            return self.dataset.layout.width
        if self.metric.definition.compares_values:
            return len(self.encoding.numbers) + len(self.encoding.categories)
        return self.encoding.width

    @property
    def dtype(self) -> np.dtype[Any]:
        is_as_stored = self.transform is None and self.encoding is None
        return self.dataset.features.dtype if is_as_stored else np.dtype(np.float64)

    @property
    def row_values(self) -> int:
        """The values to allow for in each row of a slab."""
        return nonzeros_of(self.dataset.features).allowance if self.sparse else self.width

    @property
    def stored_row_values(self) -> int:
        """The values to allow for in each row before the encoding and the transform."""
        return self.row_values if self.sparse else self.dataset.layout.width

    @property
    def searched_row_bytes(self) -> int:
        """The bytes of one row as it is searched."""
        return (
            sparse_row_bytes(self.row_values, self.dtype) if self.sparse else self.width * self.dtype.itemsize
        )

    @property
    def row_bytes(self) -> int:
        """What a slab costs for each row: as read, as narrowed, as screened, as transformed."""
        features = self.dataset.features
        copies = (
            _READS_HELD + (self.mask is not None) + (self.skip_bad_rows or "status" in self.dataset.columns)
        )
        transformed = 0 if self.transform is None else 8 * (self.encoded_width + 2 * self.width)
        if self.sparse and self.transform is not None:
            transformed = _PLACE_BYTES * self.row_values
        if self.encoding is not None:
            transformed += 8 * (features.shape[1] + (1 + (self.transform is None)) * self.encoded_width + 8)
        if self.metric.form == PACKED_BITS and features.dtype.itemsize > 1:
            transformed += 4 * features.shape[1]  # As checked.
        beside = 48 if self.groups is None else 112
        stored = feature_row_bytes(features)
        if self.sparse:
            beside += _PLACE_BYTES * self.row_values
        elif isinstance(features, SparseRows):
            # Slabs that are filled are never cut short, so every row of one may be the longest.
            stored = sparse_row_bytes(features.longest, features.dtype)
            beside += (
                _PLACE_BYTES * features.longest + _READS_HELD * features.shape[1] * features.dtype.itemsize
            )
        return copies * stored + transformed + beside

    @property
    def fixed_bytes(self) -> int:
        features = self.dataset.features
        chunk_bytes = features.chunk_rows * feature_row_bytes(features)
        return (
            features.read_overhead
            + _READS_HELD * chunk_bytes
            + 2 * _PLACE_BYTES * nonzeros_of(features).excess
            + (0 if self.transform is None else self.transform.nbytes)
            + (0 if self.encoding is None else self.encoding.nbytes)
        )

    def selected(self) -> "View":
        """The view of only those of its rows that may be neighbors, if its dataset says which those are."""
        if (passes := self.dataset.columns.get(SELECTED)) is None:
            return self
        folds = None if self.mask is None else self.mask.folds
        read = partial(_folds_of_selected, passes, folds)
        narrowed = ComputedRows(passes.shape, np.dtype(np.int32), read, passes.chunk_rows)
        return replace(self, mask=replace(self.mask or Mask(narrowed, 0, inside=True), folds=narrowed))

    def slabs(self, start: int, stop: int, slab_rows: int, only: Array | None = None) -> Iterator[Slab]:
        """The rows of this view from `start` to `stop` (or those at the ascending positions `only`),
        cut at the multiples of `slab_rows`. A chunk larger than a slab is still read only once.

        Sparse slabs are also cut where their rows are too full. Filled ones are not, since sums over them
        must round as the dense twin's do.
        """
        features = self.dataset.features
        reads = ranges(start, stop, -(-features.chunk_rows // slab_rows) * slab_rows)
        if only is None:
            asked = (self.positions(*read) for read in reads)
        else:
            asked = (only[slice(*np.searchsorted(only, read))] for read in reads)
        planned, unit = min(slab_rows, stop - start), 1 if self.sparse else slab_rows
        parts = (
            part for rows in filter(len, asked) for part in pieces_to_read(features, rows, planned, unit)
        )
        for rows, status, values in map_ahead_if_waiting(self._read, parts):
            first = int(rows[0])
            for low, high in ranges(first, first + len(values), slab_rows):
                wanted = rows[slice(*np.searchsorted(rows, (low, high)))]
                if len(wanted):
                    places = slice(low - first, high - first) if len(wanted) == high - low else wanted - first
                    yield self._prepare(wanted, status[places], values[places])

    def usable_rows(self, start: int, stop: int, bad_count: int) -> Array:
        """The good rows of a view without a mask. Given how many are bad in all, it reads what it must."""
        if bad_count == self.dataset.skipped:
            return start + np.flatnonzero(self.dataset.status_codes(start, stop) == 0)
        slabs = self.slabs(start, stop, max(1, 2**22 // self.row_bytes))
        return np.concatenate([slab.usable_rows for slab in slabs])

    def statuses(self, rows: Array) -> Array:
        """The status codes of the rows at ascending positions, which are read only if any may be bad."""
        if not len(rows) or not self.skip_bad_rows:
            stored = self.dataset.columns.get("status")
            return np.zeros(len(rows), np.uint8) if stored is None else take(stored, rows)
        slabs = self.slabs(int(rows[0]), int(rows[-1]) + 1, power_of_two_below(2**22 // self.row_bytes), rows)
        return np.concatenate([slab.status for slab in slabs])

    def groups_of(self, slab: Slab) -> Array | None:
        """The groups of a slab's usable rows, if this view has groups."""
        return None if self.groups is None else take(self.groups, slab.usable_rows)

    def positions(self, start: int, stop: int) -> Array:
        """The positions in a range that belong to this view, those of bad rows included."""
        return np.arange(start, stop) if self.mask is None else self.mask.rows(start, stop)

    def _read(self, rows: Array) -> tuple[Array, Array, Matrix]:
        """These rows, and the status codes and features of everything from the first of them to the last."""
        start, stop = int(rows[0]), int(rows[-1]) + 1
        return rows, self.dataset.status_codes(start, stop).copy(), self.dataset.features.read(start, stop)

    def slices(self, rows: Array) -> list[slice]:
        """Slices of these positions to gather at a time. There are several only for very full sparse rows."""
        return pieces_to_hold(self.dataset.features, rows) if self.sparse else [slice(0, len(rows))]

    def gather(self, rows: Array, slab_rows: int) -> Slab:
        """One slab of the rows at ascending positions."""
        # The slabs that suit a search of few training rows would take many queries a few at a time.
        slab_rows = max(slab_rows, power_of_two_below(_LEAST_GATHERED_BYTES // self.row_bytes))
        slabs = self.slabs(int(rows[0]), int(rows[-1]) + 1, slab_rows, rows) if len(rows) else ()
        if self.sparse:
            _, statuses, parts = zip(self.no_slab, *slabs, strict=True)
            return Slab(rows, np.concatenate(statuses), stack(parts))
        status, values = np.empty(len(rows), np.uint8), np.empty((len(rows), self.width), self.dtype)
        seen = usable = 0
        for slab in slabs:
            status[seen : seen + len(slab.rows)] = slab.status
            values[usable : usable + len(slab.values)] = slab.array
            seen, usable = seen + len(slab.rows), usable + len(slab.values)
        return Slab(rows, status, values[:usable])

    @property
    def no_slab(self) -> Slab:
        """A slab without rows."""
        values = no_rows(self.width, self.dtype, sparse=self.sparse)
        return Slab(np.empty(0, np.int64), np.empty(0, np.uint8), values)

    def _prepare(self, rows: Array, status: Array, values: Matrix) -> Slab:
        values = values[status == 0] if status.any() else values
        slab = Slab(rows, status, SparseMatrix.of(values) if self.sparse else dense(values))
        screening = Screening(self.dataset, self.metric, self.skip_bad_rows, self.encoding, self.transform)
        slab, largest = screening.finite(slab, self.gaps)
        if self.encoding is None and self.gaps is not None:
            return slab  # For the passes that the encoding is fitted with.
        if self.encoding is not None:
            encode = self.encoding.places if self.metric.definition.compares_values else self.encoding.apply
            slab = slab._replace(values=encode(slab.array))
        if self.transform is not None:
            slab = slab._replace(values=self.transform.apply(slab.values))
        if self.encoding is not None or self.transform is not None:
            largest = largest_magnitude(slab.values)
        for metric in (self.metric,) if self.screens is None else self.screens:
            slab = screening.for_metric(slab, metric, largest)
        return slab


def _folds_of_selected(passes: Rows, folds: Rows | None, start: int, stop: int) -> Array:
    return np.where(passes.read(start, stop), np.int32(0) if folds is None else folds.read(start, stop), -1)
