"""Finds the rows that no distance can be measured to, and refuses them or sets them aside."""

from typing import NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.encoding import Encoding
from tileknn.pipeline.kernels.metric import PACKED_BITS, RADIANS, Metric
from tileknn.pipeline.slab import CONSTANT_ROW, NOT_FINITE, OFF_THE_GLOBE, STATUS_TEXTS, ZERO_VECTOR, Slab
from tileknn.pipeline.transform import Transform
from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.readers.bad_rows import inexact_integer, ways_out
from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import (
    Matrix,
    SparseMatrix,
    dense,
    held_values,
    marked_rows,
    place_of,
)
from tileknn.storage.store.dataset import Dataset


class Screening(NamedTuple):
    """The checks of one view's slabs. What is done to their rows tells which stored value is at fault."""

    dataset: Dataset
    metric: Metric
    skip_bad_rows: bool
    encoding: Encoding | None
    transform: Transform | None

    def finite(self, slab: Slab, gaps: Array | None) -> tuple[Slab, float]:
        """The stored rows without those that hold NaN or infinity, and a bound on their absolute values.
        The columns marked in `gaps` may hold NaN."""
        largest = largest_magnitude(slab.values)
        if not largest < np.inf:
            faults = ~np.isfinite(held_values(slab.values))
            if gaps is not None:
                faults &= ~(gaps & np.isnan(slab.array))
            if faults.any():
                slab = self._set_aside(slab, faults, NOT_FINITE)
            largest = largest_magnitude(slab.values)
        if slab.values.dtype.kind != "f" and largest > MAX_EXACT_INTEGER:
            raise inexact_integer(self._place(slab, _beyond(slab.values, MAX_EXACT_INTEGER)))
        return slab, largest

    def for_metric(self, slab: Slab, metric: Metric, largest: float) -> Slab:
        """The slab without the rows that the metric cannot take. `largest` bounds its absolute values."""
        if metric.form == PACKED_BITS and slab.values.itemsize > 1:
            self._require_bytes(slab)
        if not largest <= (limit := metric.definition.largest_magnitude(max(1, slab.values.shape[1]))):
            self._refuse_overflow(slab, limit)
        if metric.definition.unit_rows and (marked := lacks_direction(slab.values, metric)).any():
            slab = self._set_aside(
                slab, marked, CONSTANT_ROW if metric.definition.centered_rows else ZERO_VECTOR
            )
        if (pole := metric.definition.pole) is not None:
            may_be_outside = largest > 4 * pole or largest_magnitude(slab.array[:, 0]) > pole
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
                f"{STATUS_TEXTS[code]}{' once transformed' if self.transform else ''}, which has no "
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


def largest_magnitude(rows: Matrix) -> float:
    """A bound on the absolute values; NaN if there is one."""
    if not (values := held_values(rows)).size or (values.dtype.kind != "f" and values.dtype.itemsize < 8):
        return 2.0**32
    if values.dtype == np.float16:  # NumPy compares these one by one. Their bits order them by magnitude too.
        bits = max(values.view(np.int16).max(), values.view(np.uint16).max() & 0x7FFF)
        return float(np.uint16(bits).view(np.float16))
    return max(values.max().item(), -values.min().item())  # type: ignore[no-any-return]
