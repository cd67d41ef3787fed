"""A dataset as a search sees it: screened, narrowed to a fold, encoded and transformed, slab by slab."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.encoding import Encoding
from tileknn.pipeline.kernels.metric import PACKED_BITS, RADIANS, Metric
from tileknn.pipeline.transform import Transform
from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.prefetch import map_ahead_if_waiting
from tileknn.storage.readers.bad_rows import inexact_integer, ways_out
from tileknn.storage.rows import Array, ComputedRows, Rows, power_of_two_below, ranges, take
from tileknn.storage.sparse_matrix import (
    Matrix,
    SparseMatrix,
    dense,
    held_values,
    marked_rows,
    no_rows,
    place_of,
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
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import DELETED, DELETED_TEXT, MASKED, MASKED_TEXT, Dataset

# Status codes count down from the top, to above `MASKED`; a dataset's own count up from 0, which is "ok".
NOT_FINITE, ZERO_VECTOR, SPLIT_VOTE, TOO_FAR, NOT_VALIDATED, OFF_THE_GLOBE, NO_NEIGHBOR = range(254, 247, -1)
CONSTANT_ROW = 247
_STATUSES = {
    DELETED: DELETED_TEXT,
    MASKED: MASKED_TEXT,
    NOT_FINITE: "NaN or infinity",
    ZERO_VECTOR: "zero vector",
    CONSTANT_ROW: "constant row",
    SPLIT_VOTE: "unknown: split vote",
    TOO_FAR: "unknown: too far",
    NOT_VALIDATED: "not validated",
    NO_NEIGHBOR: "no neighbor",
    OFF_THE_GLOBE: "coordinate out of range",
}
# For passes that measure no distance. It leaves an encoding as it is, and its views screen no rows.
NO_METRIC = Metric("chebyshev")
SELECTED = "selected"  # A training set's column that tells which rows meet the condition of `--where`.
_LEAST_GATHERED_BYTES = 2**20
_READS_HELD = 3  # The last one, this one, and the next if it is read ahead.
_PLACE_BYTES = 40  # For each nonzero that is picked or moved.


def status_texts(dataset: Dataset, codes: Array) -> Array:
    texts = np.empty(256, TEXT)
    texts[: len(dataset.statuses)] = dataset.statuses
    texts[list(_STATUSES)] = list(_STATUSES.values())
    return texts[codes]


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


class Slab(NamedTuple):
    """Rows that are read and searched together."""

    rows: Array  # The positions asked for,
    status: Array  # their status codes,
    values: Matrix  # and the features of those whose status is ok.

    @property
    def usable_rows(self) -> Array:
        return self.rows if len(self.values) == len(self.rows) else self.rows[self.status == 0]

    @property
    def array(self) -> Array:
        """The features as an array, where they are not sparse."""
        assert isinstance(self.values, np.ndarray)
        return self.values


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
        largest = _largest(slab.values)
        if not largest < np.inf:
            faults = ~np.isfinite(held_values(slab.values))
            if self.gaps is not None:
                faults &= ~(self.gaps & np.isnan(slab.array))
            if faults.any():
                slab = self._set_aside(slab, faults, NOT_FINITE)
            largest = _largest(slab.values)
        if slab.values.dtype.kind != "f" and largest > MAX_EXACT_INTEGER:
            raise inexact_integer(self._place(slab, _beyond(slab.values, MAX_EXACT_INTEGER)))
        if self.encoding is None and self.gaps is not None:
            return slab  # For the passes that the encoding is fitted with.
        if self.encoding is not None:
            encode = self.encoding.places if self.metric.definition.compares_values else self.encoding.apply
            slab = slab._replace(values=encode(slab.array))
        if self.transform is not None:
            slab = slab._replace(values=self.transform.apply(slab.values))
        if self.encoding is not None or self.transform is not None:
            largest = _largest(slab.values)
        for metric in (self.metric,) if self.screens is None else self.screens:
            slab = self._screened(slab, metric, largest)
        return slab

    def _screened(self, slab: Slab, metric: Metric, largest: float) -> Slab:
        """The slab without the rows that the metric cannot take. `largest` bounds its absolute values."""
        if metric.form == PACKED_BITS and slab.values.itemsize > 1:
            self._require_bytes(slab)
        if not largest <= (limit := metric.definition.largest_magnitude(max(1, self.width))):
            self._refuse_overflow(slab, limit)
        if metric.definition.unit_rows and (marked := lacks_direction(slab.values, metric)).any():
            slab = self._set_aside(
                slab, marked, CONSTANT_ROW if metric.definition.centered_rows else ZERO_VECTOR
            )
        if (pole := metric.definition.pole) is not None:
            may_be_outside = largest > 4 * pole or _largest(slab.array[:, 0]) > pole
            if may_be_outside and (outside := _beyond(slab.values, np.array([1.0, 4.0]) * pole)).any():
                slab = self._set_aside(slab, outside, OFF_THE_GLOBE)
        return slab

    def _require_bytes(self, slab: Slab) -> None:
        others = (slab.array < -128) | (slab.array > 255)
        if not others.any():
            others = slab.array != slab.array.astype(np.int16)
        if others.any():
            raise InputError(
                f"{self._place(slab, others)} is no byte, as `--packed-bits` needs. Remove that option if "
                "each value is one feature, or cut wider integers into bytes with NumPy's view(numpy.uint8)."
            )

    def _set_aside(self, slab: Slab, marked: Array, code: int) -> Slab:
        """Refuse the rows with a marked value, or leave them out. A lack of direction marks a whole row."""
        bad = marked if code in (ZERO_VECTOR, CONSTANT_ROW) else marked_rows(slab.values, marked)
        if not self.skip_bad_rows:
            raise InputError(self._complaint(slab, marked, code))
        slab.status[np.flatnonzero(slab.status == 0)[bad]] = code
        return slab._replace(values=slab.values[~bad])

    def _complaint(self, slab: Slab, marked: Array, code: int) -> str:
        if code == NOT_FINITE:
            imputable = bool(np.isnan(held_values(slab.values).flat[marked.argmax()]))
            return f"{self._place(slab, marked)} is not a finite number. {ways_out(imputable=imputable)}"
        if code in (ZERO_VECTOR, CONSTANT_ROW):
            return (
                f"{self.dataset.name}, row {slab.usable_rows[marked.argmax()]} (counting from 0) is a "
                f"{_STATUSES[code]}{' once transformed' if self.transform else ''}, which has no "
                f"{self.metric.name} distance. {ways_out(imputable=False)}"
            )
        is_latitude = int(marked.argmax()) % 2 == 0
        fault = f"{self._place(slab, marked)} is no {'latitude' if is_latitude else 'longitude'}"
        if self.metric.form == RADIANS:
            return (
                f"{fault}, which is within ±{'π/2' if is_latitude else '2π'}. Give latitude and then "
                "longitude, in radians: numpy.radians converts degrees."
            )
        order = " If the longitude comes first, name the two in the other order with `--features`."
        return (
            f"{fault}, which is within ±{90 if is_latitude else 360} degrees.{order * is_latitude} "
            f"{ways_out(imputable=False)}"
        )

    def _refuse_overflow(self, slab: Slab, limit: float) -> None:
        columns = None if self.encoding is None else self.encoding.numbers
        if self.transform is not None and self.transform.basis is None:
            selected = np.flatnonzero(self.transform.selected)
            columns = selected if columns is None else columns[selected[selected < len(columns)]]
        place = f"{self.dataset.name}: a principal component"
        if self.transform is None or self.transform.basis is None:
            place = self._place(slab, _beyond(slab.values, limit), columns)
        raise InputError(
            f"{place} is so large that {self.metric.name} distances would overflow. Shift or rescale that "
            "column."
        )

    def _place(self, slab: Slab, marked: Array, columns: Array | None = None) -> str:
        """Where the first marked value stands, in words. `columns` are the stored ones behind the slab's."""
        row, column = place_of(slab.values, at := int(marked.argmax()))
        name = self.dataset.layout.title(column if columns is None else int(columns[column]))
        return (
            f"{self.dataset.name}, row {slab.usable_rows[row]} (counting from 0), column {name}: "
            f"{held_values(slab.values).flat[at]}"
        )


def _folds_of_selected(passes: Rows, folds: Rows | None, start: int, stop: int) -> Array:
    return np.where(passes.read(start, stop), np.int32(0) if folds is None else folds.read(start, stop), -1)


def lacks_direction(rows: Matrix, metric: Metric) -> Array:
    """Whether each row cannot be scaled to length 1: it is zeros, or constant where it is centered first."""
    is_centered, marked = metric.definition.centered_rows, np.zeros(len(rows), bool)
    if isinstance(rows, SparseMatrix):
        if is_centered and (is_full := rows.lengths == rows.width).any():
            marked[is_full] = lacks_direction(dense(rows[is_full]), metric)
        return np.asarray(marked | (rows.lengths == 0))
    level = rows[:, 0] if is_centered else np.zeros(len(rows), rows.dtype)
    suspects = rows[:, -1] == level
    marked[suspects] = (rows[suspects] == level[suspects, None]).all(axis=1)
    return marked


def _beyond(rows: Matrix, limit: float | Array) -> Array:
    return ~((held_values(rows) <= limit) & (held_values(rows) >= -limit))


def _largest(rows: Matrix) -> float:
    """A bound on the absolute values; NaN if there is one."""
    if not (values := held_values(rows)).size or (values.dtype.kind != "f" and values.dtype.itemsize < 8):
        return 2.0**32
    if values.dtype == np.float16:  # NumPy compares these one by one. Their bits order them by magnitude too.
        bits = max(values.view(np.int16).max(), values.view(np.uint16).max() & 0x7FFF)
        return float(np.uint16(bits).view(np.float16))
    return max(values.max().item(), -values.min().item())  # type: ignore[no-any-return]
