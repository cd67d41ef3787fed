"""Bad rows: the statuses that they can have, and the one step that stops at them or marks them."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.layout import is_staged_as_text
from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.readers.source import BadRow, Batch, Request
from tileknn.storage.readers.values.numerals import (
    MISSING_LABELS,
    MISSING_WORDS,
    PLAIN,
    Notation,
    is_number,
    plain_numbers,
)
from tileknn.storage.readers.values.times import plain_times
from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import (
    Matrix,
    first_marked_column,
    held_columns,
    held_values,
    marked_rows,
    place_of,
    zeroed,
)
from tileknn.storage.store.dataset import DELETED_TEXT

EMPTY = "empty cell"
MISSING = "missing value"
NOT_FINITE = "NaN or infinity"
NOT_A_NUMBER = "not a number"
NOT_A_TIME = "not a number or an ISO date"
NOT_A_DATE = "not a date such as 2024-01-31"
RAGGED = "ragged row"

# Stands for a missing number where those equal each other. No data has it, and it widens no range.
_GAP = 0.618034 * 2.0**-100

Locate = Callable[[int], str]  # From a position in a batch to its place in the source, for messages.


def masked_pixels(gaps: Array, *, imputes: bool) -> Array:
    """Which pixels get no answer, given the bands that each lacks. Imputing fills only some of a pixel's."""
    return np.asarray(gaps.all(axis=-1) if imputes else gaps.any(axis=-1))


class Screen:
    """The faults found in one batch. `finish` stops at the first bad row, or marks them all."""

    def __init__(self, request: Request, deleted_rows: int = 0, masked: Array | None = None) -> None:
        """`masked` is given for a cube's pixels. Nothing is a fault in those that it marks."""
        self.request, self.masked = request, masked
        # One is enough to stop at, but the faults of deleted rows do not count.
        self._most_flagged = None if request.skip_bad_rows else 1 + deleted_rows
        self._found: dict[int, BadRow] = {}

    def add(self, bad: BadRow) -> None:
        """Note a fault, unless its row has one already."""
        self._found.setdefault(bad.position, bad)

    def flag(self, marked: Array, status: str, locate: Locate, *, imputable: bool = False) -> None:
        """Add the rows that are true in `marked`."""
        marked = marked if self.masked is None else marked & ~self.masked
        for row in np.flatnonzero(marked)[: self._most_flagged].tolist():
            self.add(BadRow(row, status, locate(row), imputable))

    def check_features(
        self,
        rows: Matrix,
        locate: Callable[[int, int], str],
        missing: Array | None = None,
        categories: Collection[int] = (),
        dates: Collection[int] = (),
    ) -> None:
        """Flag missing and infinite values. `locate` takes a row and a column. `categories` may have gaps,
        and `dates` are infinite where they could not be read."""
        values = held_values(rows)

        def flag(marked: Array, status: str, *, imputable: bool) -> None:
            def place(row: int) -> str:
                return locate(row, first_marked_column(rows, marked, row))

            if imputable and categories:
                marked = marked & ~np.isin(held_columns(rows), list(categories))
            if marked.any():
                self.flag(marked_rows(rows, marked), status, place, imputable=imputable)

        if missing is not None and not self.request.keep_missing:
            flag(missing, MISSING, imputable=True)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            if dates:
                flag(np.isinf(values) & np.isin(held_columns(rows), list(dates)), NOT_A_DATE, imputable=False)
            flag(np.isinf(values), NOT_FINITE, imputable=False)
            if not self.request.keep_missing:
                flag(np.isnan(values), NOT_FINITE, imputable=True)

    def check_role(
        self, role: str, values: Array, missing: Array | None, locate: Locate, notation: Notation = PLAIN
    ) -> Array:
        """Flag a role's faults, and return its values as a batch holds them. Texts are in `notation`."""
        required = self.request.requires(role)
        if self.masked is not None and role in ("label", "target"):
            values, missing, required = self._known_pixels(values, missing), None, False
        if required and missing is not None:
            self.flag(missing, MISSING, locate)
        if role == "time" and not required:  # A query's times serve nothing.
            return np.zeros(len(values))
        if role == "time" and values.dtype == object:
            self.flag(np.array([not text.strip() for text in values], bool), EMPTY, locate)
            values = plain_times(values, notation)
            self.flag(values == "", NOT_A_TIME, locate)
        if role in self.request.compared and values.dtype == object:
            values = plain_numbers(values, notation)
        if role == "target" and values.dtype == object:
            numbers, faults = parse_numbers(values.tolist(), notation, locate)
            for bad in faults:
                if required or bad.status == NOT_A_NUMBER:
                    self.add(bad._replace(imputable=False))
            values = np.array(numbers)
        if role == "target":
            values = values.astype(np.float64)
        if values.dtype.kind == "f":
            values = values if missing is None else np.where(missing, np.nan, values)
            if role != "id" and not is_staged_as_text(role):
                faulty = ~np.isfinite(values) if required else np.isinf(values)
                self.flag(faulty, NOT_FINITE, locate)
                values = np.where(faulty, 0, values)
        elif required and values.dtype == object and not all(map(str.strip, values)):
            self.flag(np.array([not text.strip() for text in values]), EMPTY, locate)
        return values

    def _known_pixels(self, values: Array, missing: Array | None) -> Array:
        """A raster's labels or targets, which may well be unknown. Such a pixel is no sample."""
        unknown = values == "" if values.dtype == object else values != values
        unknown |= False if missing is None else missing
        if self.request.only_samples:
            self.masked = self.masked | unknown
        return np.where(unknown, np.nan, values) if values.dtype.kind == "f" else values

    def without_markers(self, labels: Array, locate: Locate) -> Array:
        """Empty those of a text file's labels that are markers for a missing value, such as `NA`."""
        if self.request.text_rule != "clean":
            return labels
        markers = {text for text in set(labels.tolist()) if text.strip() in MISSING_LABELS}
        if not markers:
            return labels
        missing = np.fromiter(map(markers.__contains__, labels), bool, len(labels))
        if self.request.requires("label"):
            self.flag(
                missing, MISSING, lambda row: f"{locate(row)}, which is a class only with `--na-is-text`"
            )
        return np.where(missing, "", labels)

    def finish(self, batch: Batch) -> Batch:
        if (masked := self.masked) is not None:
            batch.masked, batch.bad_rows = masked, [bad for bad in batch.bad_rows if not masked[bad.position]]
            self._found = {row: bad for row, bad in self._found.items() if not masked[row]}
        if not self._found:
            return batch
        batch.bad_rows = sorted((self._found | {bad.position: bad for bad in batch.bad_rows}).values())
        for bad in () if self.request.skip_bad_rows else batch.bad_rows:
            if bad.status != DELETED_TEXT:
                raise refusal(bad)
        if batch.features is not None and self.request.surveyed is None:
            batch.features = zeroed(batch.features, list(self._found))
        return batch


def match_gaps(features: Array, request: Request, categories: Collection[int]) -> Array:
    """The same rows, with one number in each gap if gaps are to match. A category has its own code."""
    if not (request.schema and request.schema.matches_gaps and (gaps := np.isnan(features)).any()):
        return features
    gaps[:, list(categories)] = False
    return np.where(gaps, features.dtype.type(_GAP), features)


def refusal(bad: BadRow) -> InputError:
    return InputError(f"{bad.place}: {bad.status}. {ways_out(imputable=bad.imputable)}")


def ways_out(*, imputable: bool) -> str:
    """A sentence that says what can be done about a bad row."""
    fill = "fill missing numbers with `--impute median`, " if imputable else ""
    return f"Mend the row, {fill}or leave such rows out with `--bad-rows skip`."


def parse_numbers(
    cells: list[str], notation: Notation, locate: Locate, keep_missing: bool = False
) -> tuple[list[float], Iterator[BadRow]]:
    """The numbers that the cells spell, NaN for the others; and the fault of each that is not finite."""
    joined, comma = "".join(cells), notation.decimal == ","
    if "_" not in joined and not (comma and "." in joined):
        with suppress(ValueError):  # Most rows need no thought, and this is many times as fast.
            numbers = list(map(float, [cell.replace(",", ".") for cell in cells] if comma else cells))
            if sum(map(abs, numbers)) < MAX_EXACT_INTEGER:
                return numbers, iter(())
    parsed = list(map(notation.parse, cells))
    for at, number in enumerate(parsed):
        if isinstance(number, int) and abs(number) > MAX_EXACT_INTEGER:
            raise inexact_integer(locate(at))

    def fault(at: int) -> BadRow:
        word = cells[at].strip().lower()
        if word in MISSING_WORDS:
            return BadRow(at, MISSING if word else EMPTY, locate(at), imputable=True)
        if parsed[at] is not None:
            return BadRow(at, NOT_FINITE, locate(at), imputable=math.isnan(numbers[at]))
        hint = f", with {notation.decimal!r} as the `--decimal` mark" if is_number(word) else ""
        return BadRow(at, NOT_A_NUMBER, locate(at) + hint)

    numbers = [math.nan if number is None else float(number) for number in parsed]
    faults = (fault(at) for at, number in enumerate(numbers) if not math.isfinite(number))
    return numbers, (bad for bad in faults if not (bad.imputable and keep_missing))


def check_exact(rows: Matrix, name: str, start: int, columns: Sequence[int] | None = None) -> None:
    """Refuse the integers that float64, in which distances are computed, would round. `rows` are those
    of the array `name` from `start` on, narrowed to `columns`."""
    if rows.dtype.kind not in "iu" or rows.dtype.itemsize < 8 or not (values := held_values(rows)).size:
        return
    for flat in (int(values.argmax()), int(values.argmin())):
        if abs(value := int(values.flat[flat])) > MAX_EXACT_INTEGER:
            row, column = place_of(rows, flat)
            place = f"{name}, row {start + row}, column {columns[column] if columns else column}"
            raise inexact_integer(f"{place}: {value}")


class InexactIntegerError(InputError):
    """A whole number would be rounded by float64."""


def inexact_integer(cell: str) -> InputError:
    """The error for such a number. `cell` gives its place and its value."""
    return InexactIntegerError(
        f"{cell} is beyond 2^53 and would be rounded. If the column holds ids, use `--id` or `--drop`. "
        "If it holds packed bits, cut them into bytes; otherwise subtract an offset from it."
    )
