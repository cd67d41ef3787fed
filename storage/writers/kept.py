"""The columns that a result copies from its queries and their neighbors: their names, types and arrays.

They are staged as text, which loses nothing of any type. A pass over that text finds the type that fits it.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tileknn.storage.rows import Array, Rows, WrappedRows, ranges
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.manifest import NEIGHBOR_PREFIX, KeptColumn
from tileknn.storage.store.metadata import is_one_value_a_row
from tileknn.storage.store.result_columns import Column, stored_columns

# Besides a result's columns: its dimensions, and the attributes of a `Result`.
_RESERVED_ARRAYS = ("row", "pair", "class", "summary", "store")
_SAFE_NAME = re.compile(r"[A-Za-z]([\w -]{0,60}\w)?", re.ASCII)
_KEPT_AS_TEXT = re.compile("string|binary|duration|time32|time64")  # In the name of an Arrow type.
_GAPS = ["", "NA", "N/A", "NaN", "nan", "null", "NULL"]
# Neither `007` nor a long code is an amount.
_AMOUNT = r"^-?((0|[1-9]\d{0,14})|(0|[1-9]\d*)?\.\d+([eE][-+]?\d+)?|[1-9][eE][-+]\d+|inf)$"


def kept_cells(values: Array, type_name: str | None) -> pa.Array:
    """A kept array's values as a table's column, and with a type's name, as Parquet gives that type back."""
    cells = _cast(values, type_name)
    if pa.types.is_timestamp(cells.type) and cells.type.unit == "s":
        return cells.cast(pa.timestamp("ms", cells.type.tz))
    return cells.cast(pa.date32()) if pa.types.is_date64(cells.type) else cells


def _cast(values: Array, type_name: str | None) -> pa.Array:
    if values.dtype != TEXT:
        return pa.array(values, from_pandas=True)
    text = pa.array(values, pa.string())
    gaps = pa.array([""] if type_name in (None, "string") else _GAPS)
    cells = pc.if_else(pc.is_in(text, gaps), None, text)
    return cells if type_name is None else cells.cast(_arrow_type(type_name))


def _arrow_type(name: str) -> pa.DataType:
    if zoned := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", name):
        return pa.timestamp(*zoned.groups())
    if decimal := re.fullmatch(r"(decimal\d+)\((\d+), (-?\d+)\)", name):
        return getattr(pa, decimal[1])(int(decimal[2]), int(decimal[3]))
    return pa.type_for_alias(name)


class _Copied(WrappedRows):
    """A range of a staged column, as text or as numbers."""

    def __init__(self, texts: Rows, first: int, rows: int, type_name: str | None = None) -> None:
        super().__init__(texts)
        self._texts, self._first, self._type_name = texts, first, type_name
        self.shape, self.read_overhead = (rows, *texts.shape[1:]), 2 * texts.read_overhead
        self.dtype = TEXT if type_name is None else np.asarray(pa.array([], _arrow_type(type_name))).dtype

    def read(self, start: int, stop: int) -> Array:
        pieces = ranges(self._first + start, self._first + stop, _step(self._texts))
        return np.concatenate(
            [np.empty((0, *self.shape[1:]), self.dtype), *(self._piece(*piece) for piece in pieces)]
        )

    def _piece(self, start: int, stop: int) -> Array:
        texts = self._texts.read(start, stop)
        if self._type_name is None:
            return texts
        return np.asarray(_cast(texts.ravel(), self._type_name)).reshape(texts.shape)


def _step(texts: Rows) -> int:
    return max(texts.chunk_rows, 2**12 // math.prod(texts.shape[1:]))


def _fit(column: Rows, type_name: str, *, is_declared: bool) -> tuple[bool, bool] | None:
    """Whether NumPy can hold the cells as this type, and whether it would spell them as they are. None if
    they are not all of the type."""
    has_gaps = has_values = False
    is_exact = True
    for chunk in ranges(0, column.shape[0], _step(column)):
        values = column.read(*chunk).ravel()
        try:
            cells, text = _cast(values, type_name), _cast(values, None)
        except (pa.ArrowException, ValueError):
            return None
        is_bool = type_name == "bool"
        spelled = pc.if_else(cells, "True", "False") if is_bool else cells.cast(pa.string())
        same = pc.equal(spelled, text)
        fits = pc.equal(pc.utf8_lower(spelled), pc.utf8_lower(text)) if is_bool else same
        if type_name == "double" and not is_declared:
            fits = pc.match_substring_regex(text.filter(cells.is_valid()), _AMOUNT)
        if fits.false_count:
            return None
        is_exact &= not same.false_count and cells.null_count == text.null_count
        has_gaps, has_values = has_gaps or cells.null_count > 0, has_values or cells.null_count < len(cells)
    if not (has_values or is_declared):
        return None
    kind = _arrow_type(type_name)
    is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return pa.types.is_floating(kind) or (is_whole and not has_gaps), is_exact


def _find_type(column: Rows, declared: str | None) -> tuple[str, bool, bool]:
    """A kept column's type, with what `_fit` says of it: the source's own, or else the first that fits."""
    if declared is not None:
        if _KEPT_AS_TEXT.search(declared):
            return "string", False, True
        with suppress(ValueError):  # Lists and the like have no type that `_arrow_type` knows.
            if fit := _fit(column, declared, is_declared=True):
                return declared, *fit
    for name in ("int64", "double", "bool"):
        if fit := _fit(column, name, is_declared=False):
            return name, *fit
    return "string", False, True


def _free_name(name: str, taken: Iterable[str], is_allowed: Callable[[str], bool]) -> str:
    folded = set(map(str.casefold, taken))
    names = chain([name, f"kept_{name}"], (f"kept_{name}_{number}" for number in count(2)))
    return next(one for one in names if one.casefold() not in folded and is_allowed(one.casefold()))


def _is_free_heading(ours: Mapping[str, Column], name: str) -> bool:
    """Whether none of our columns has this name in a table."""
    return name != "rank" and not any(
        name == column.heading or (column.per == "class" and name.startswith(f"{column.heading}_"))
        for column in ours.values()
    )


def kept_arrays(
    columns: Mapping[str, tuple[str, Rows, str | None]], first: int, rows: int, own: Collection[str]
) -> tuple[tuple[KeptColumn, ...], dict[str, Rows]]:
    """Names and types the kept columns of a result of `rows` queries from the `first` on, and gives their
    arrays. `columns` has each staged column's name, its text and its type in the source. A name that is
    taken, in any letter case, gets `kept_` before it. `own` are the result's other arrays."""
    ours = {name: one for name, one in stored_columns().items() if one.reserves_name or name in own}
    kept, arrays = list[KeptColumn](), dict[str, Rows]()
    for role, (wanted, texts, declared) in columns.items():
        name = _free_name(wanted, (column["name"] for column in kept), partial(_is_free_heading, ours))
        taken = [*ours, *_RESERVED_ARRAYS, *arrays]
        array = _free_name(name if _SAFE_NAME.fullmatch(name) else role, taken, is_one_value_a_row)
        kept.append(_add_typed(arrays, name, array, _Copied(texts, first, rows), _find_type(texts, declared)))
    return tuple(kept), arrays


def neighbor_arrays(
    columns: Mapping[str, tuple[Rows, str | None]],
) -> tuple[tuple[KeptColumn, ...], dict[str, Rows]]:
    """The same for the neighbors' columns. `columns` has each one's text and its type, by its name."""
    kept, arrays = list[KeptColumn](), dict[str, Rows]()
    for number, (name, (texts, declared)) in enumerate(columns.items()):
        is_safe = _SAFE_NAME.fullmatch(name.removeprefix(NEIGHBOR_PREFIX))
        is_free = name.casefold() not in map(str.casefold, arrays)
        array = name if is_safe and is_free else f"{NEIGHBOR_PREFIX}{number}"
        kept.append(_add_typed(arrays, name, array, texts, _find_type(texts, declared)))
    return tuple(kept), arrays


def _add_typed(
    arrays: dict[str, Rows], name: str, array: str, texts: Rows, found: tuple[str, bool, bool]
) -> KeptColumn:
    type_name, is_numeric, is_exact = found
    arrays[array] = _Copied(texts, 0, texts.shape[0], type_name) if is_numeric else texts
    if is_numeric and not is_exact:  # Such as 1.50, which a CSV file must give back as it was.
        arrays[array := f"{array}.text"] = texts
    return KeptColumn(name=name, array=array, type=type_name)
