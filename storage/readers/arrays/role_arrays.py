"""Labels, targets, ids and groups that come as arrays, and their joining to a source's rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.layout import is_kept
from tileknn.storage.readers.arrays.raw_array import RawArray, check_memory, describe_shape, row_cursors
from tileknn.storage.readers.bad_rows import Screen
from tileknn.storage.readers.source import Batch, Request, Section, Source
from tileknn.storage.rows import Array, ranges
from tileknn.storage.wording import quoted

_ROLE_BATCH_ROWS = 2**18
_ROLE_ROW_BYTES = 512  # Text, in each of the forms that it passes through.


def read_role(role: str, stored: Array, array: RawArray, screen: Screen, start: int, at: str = "") -> Array:
    """Convert a batch of `array` to one role's values, and note their faults in `screen`."""

    def locate(row: int) -> str:
        return array.place(start + row) + at

    stored = stored.reshape(-1)
    values = np.asarray(stored)
    missing = np.ma.getmaskarray(stored) if array.masked else np.zeros(len(values), bool)
    # Whole numbers have no value that means "unknown", and text has.
    is_raster = screen.masked is not None and role in ("label", "target")
    if is_raster and array.masked and values.dtype.kind in "iu" and not screen.request.only_samples:
        values = values.astype(
            np.float64
        )  # For millions of pixels, NaN is a far quicker gap than empty text.
    may_have_gaps = array.masked and not screen.request.requires(role) and not is_raster
    if values.dtype.kind not in "biuf" or (may_have_gaps and role != "target" and values.dtype.kind != "f"):
        missing = missing | np.isnat(values) if values.dtype.kind == "M" else missing
        values = _as_text(values, missing, array.name)
    values = values.astype(values.dtype.newbyteorder("="))
    if values.dtype.kind in "biu":
        values[missing] = 0
    if role == "label" and array.untyped:
        values = screen.without_markers(values, lambda row: f"{locate(row)} ({quoted(stored[row])})")
    return screen.check_role(role, values, missing, locate, array.notation)


def _as_text(values: Array, missing: Array, name: str) -> Array:
    listed = (values.astype(str) if values.dtype.kind == "M" else values).tolist()
    try:
        text = np.array([str(one, "utf-8") if isinstance(one, bytes) else str(one) for one in listed], object)
    except UnicodeDecodeError:
        raise InputError(f"{name} holds bytes that are not UTF-8 text. Save it as text or numbers.") from None
    text[missing] = ""
    return text


def memory_for(columns: Mapping[str, RawArray], memory: int) -> int:
    """The share of a reader's memory that these columns get."""
    total = 0
    for array in columns.values():
        check_memory(array, memory, total + memory // 8)
        total += array.least_memory + memory // 16
    return total


class WithColumns(Source):
    """A source of any kind, with roles taken from arrays of the same length."""

    def __init__(
        self, source: Source, columns: Mapping[str, RawArray], names: Mapping[str, str], request: Request
    ) -> None:
        self._source, self._columns, self._request = source, columns, request
        self.name, self.in_place = source.name, source.in_place
        self.warnings, self.map = source.warnings, source.map
        for role, array in columns.items():
            if not array.shape or array.width != 1:
                raise InputError(
                    f"`{request.option(role)}` takes one value a row, but {array.name} is "
                    f"{describe_shape(array.shape)}. Give a single column."
                )
            if array.dtype.kind not in ("biufOSUT" if role == "target" else "biufOSUTM"):
                raise InputError(
                    f"`{request.option(role)}` takes numbers or text, but {array.name} holds {array.dtype}."
                )
        self.rows = source.rows
        if self.rows is not None:
            self._check_lengths(self.rows)
        texts = [role for role, one in columns.items() if one.dtype.kind in "OSUT" and not one.untyped]
        kept_types = {**source.layout.kept_types, **dict.fromkeys(filter(is_kept, texts), "string")}
        self.layout = replace(source.layout, roles={**source.layout.roles, **names}, kept_types=kept_types)
        if label := columns.get("label"):
            self.layout = replace(self.layout, class_names=label.class_names, untyped=label.untyped)
            self.layout = replace(self.layout, text_rule=request.text_rule)
        if ids := columns.get("id"):
            self.layout = replace(self.layout, untyped_ids=ids.untyped)

    def estimate_rows(self) -> int:
        return next(iter(self._columns.values())).shape[0]

    def sections(self) -> list[Section]:
        """Cut the features alone. The roles may not be readable from the middle, so `joined` adds them."""
        return self._source.sections()

    def opener(self, section: Section, memory: int, *, serial: bool) -> Callable[[], Source]:
        return self._source.opener(section, memory, serial=serial)

    def joined(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return self._with_roles((batch, batch.rows) for batch in self._source.joined(batches))

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        return self._with_roles(self._counted_batches(with_features))

    def _with_roles(self, batches: Iterable[tuple[Batch, int]]) -> Iterator[Batch]:
        start = 0
        with row_cursors(self._columns.values(), self._request.memory // 32) as cursors:
            for batch, count in batches:
                self._check_lengths(start + count, complete=False)
                screen = Screen(self._request, len(batch.bad_rows), batch.masked)
                for (role, array), cursor in zip(self._columns.items(), cursors, strict=True):
                    batch.columns[role] = read_role(role, cursor.take(count), array, screen, start)
                start += count
                # The features stay as they are, as they would if they were read in place.
                yield replace(screen.finish(replace(batch, features=None)), features=batch.features)
            self._check_lengths(start)
        self.warn(*self._source.warnings)

    def _counted_batches(self, with_features: bool) -> Iterator[tuple[Batch, int]]:
        if with_features or self._source.layout.roles:
            for batch in self._source.batches(with_features=with_features):
                yield batch, batch.rows
        else:
            for start, stop in ranges(0, self.estimate_rows(), role_batch_rows(self._request.memory)):
                yield Batch(None), stop - start

    def _check_lengths(self, rows: int, *, complete: bool = True) -> None:
        for role, array in self._columns.items():
            if rows > array.shape[0] or (complete and rows < array.shape[0]):
                raise InputError(
                    f"{self.name} has {'' if complete else 'at least '}{rows:,} rows, but {array.name} has "
                    f"{array.shape[0]:,} values. `{self._request.option(role)}` needs one value a row."
                )


def role_batch_rows(memory: int) -> int:
    """The most rows in a batch, so that its roles and bad rows fit too."""
    return max(1, min(memory // (8 * _ROLE_ROW_BYTES), _ROLE_BATCH_ROWS))
