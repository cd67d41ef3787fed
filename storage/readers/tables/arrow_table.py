"""Tables whose columns have types (Parquet, pandas): from Arrow's record batches to ours."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tileknn.storage.layout import Coding, Hint, is_kept
from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.location import Location
from tileknn.storage.readers.bad_rows import (
    MISSING,
    RAGGED,
    Locate,
    Screen,
    inexact_integer,
    match_gaps,
    parse_numbers,
)
from tileknn.storage.readers.columns.categories import KEY_CODINGS, KEY_FACTOR
from tileknn.storage.readers.columns.selection import resolve_columns
from tileknn.storage.readers.columns.source_columns import TAGS, SourceColumns, folder_cells
from tileknn.storage.readers.source import Batch, Request, Source
from tileknn.storage.readers.tables.arrow_values import (
    as_text,
    class_labels,
    encode_column,
    is_list,
    is_string,
    item_type,
    known_classes,
    plain_type,
    plain_values,
)
from tileknn.storage.readers.tables.vector_cells import (
    add_vector_columns,
    inner_shape,
    is_spark_vector,
    parse_vector,
    quick_vectors,
    spark_vectors,
    uneven_rows,
    usual_length,
    vector_lengths,
    wrong_length,
)
from tileknn.storage.readers.values.numerals import PLAIN, named_notation
from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT, row_bytes
from tileknn.storage.wording import quoted

_FLOAT = np.dtype(np.float64)
_BAD_ROW_BYTES = 384
_SPELLED_BYTES = 128  # A number as text, in each of the forms that it passes through.


def _number_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    """The narrowest dtype that the search takes and that holds this type's values, or those in its lists."""
    if is_spark_vector(kind):
        return _FLOAT
    kind = item_type(kind) if is_list(kind) else kind
    if pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return np.dtype(np.uint8)
    if pa.types.is_decimal(kind):
        return _FLOAT
    if pa.types.is_floating(kind):
        return np.dtype(f"f{max(4, kind.byte_width)}")
    if pa.types.is_integer(kind):
        return np.dtype(f"{'i' if pa.types.is_signed_integer(kind) else 'u'}{kind.byte_width}")
    return None


def _pandas_metadata(schema: pa.Schema, key: str) -> list[Any]:
    try:
        return list(json.loads((schema.metadata or {})[b"pandas"])[key])
    except (KeyError, TypeError, ValueError):
        return []


def index_last(schema: pa.Schema) -> tuple[list[int], int]:
    """The fields' positions, with those that hold a pandas index last; and how many those are."""
    index = {name for name in _pandas_metadata(schema, "index_columns") if isinstance(name, str)}
    is_index = [name in index for name in schema.names]
    return sorted(range(len(schema)), key=is_index.__getitem__), sum(is_index)


def _declared_categories(schema: pa.Schema, fields: Sequence[pa.Field]) -> set[int]:
    """Which of these fields are declared to be categories. Parquet keeps those of numbers only by a note."""
    noted = (one for one in _pandas_metadata(schema, "columns") if isinstance(one, dict))
    names = {one.get("field_name") for one in noted if one.get("pandas_type") == "categorical"}
    return {
        at for at, field in enumerate(fields) if pa.types.is_dictionary(field.type) or field.name in names
    }


class TypedSource(Source):
    """A table whose columns have Arrow types. A subclass reads the columns in `used`, for `convert`."""

    def __init__(
        self,
        name: str,
        schema: pa.Schema,
        request: Request,
        first_values: Callable[[int], pa.Array],
        has_nulls: Callable[[int], bool],
        location: Location | None = None,
        is_named: bool = True,
    ) -> None:
        """Choose the columns, to which the folders above `location` may add others."""
        self.order, index_columns = index_last(schema)
        self.name, self.request, self.fields = name, request, list(map(schema.field, self.order))
        names = [field.name for field in self.fields] if is_named else None
        self.types = [plain_type(field.type) for field in self.fields]
        labels = class_labels(schema)
        self._class_labels = {at for at, field in enumerate(self.fields) if field.name in labels}
        self._dtypes = {at: one for at, one in enumerate(map(_number_dtype, self.types)) if one is not None}
        self.columns = self._described(schema, names, len(schema) - index_columns, location)
        texts = set(self.columns.non_numeric)  # Before those that spell vectors are taken out.
        self.spelled = add_vector_columns(
            self.columns,
            request,
            (at for at, kind in enumerate(self.types) if is_string(kind)),
            lambda at: plain_values(first_values(at)).drop_null()[:32].to_pylist(),
        )
        self.chosen = chosen = resolve_columns(self.columns, request)
        folders = self.columns.folder_cells
        self.types += [pa.string()] * len(folders)
        # One column at least, which tells the number of rows.
        self.used = [
            at for at in dict.fromkeys([*chosen.features, *chosen.roles.values()]) if at not in folders
        ] or [0]
        self._from_folders = [at for at in folders if at in chosen.features or at in chosen.roles.values()]
        vectors = [at for at in chosen.features if at in self.columns.lists]
        self._inner_shapes = {
            at: inner_shape(self.columns, at, plain_values(first_values(at)))
            for at in vectors
            if is_list(self.types[at]) and is_list(plain_type(self.types[at].value_type))
        }
        self.lengths = {at: self._list_length(at, first_values) for at in vectors}
        self._orders = {at: _logical_order(self.fields[at].type) for at in self.lengths}
        width = sum(self.lengths.get(at, 1) for at in chosen.features)
        dtype = np.result_type(*{self._dtypes.get(at, _FLOAT) for at in chosen.features})
        if chosen.codings or (request.keep_missing and dtype.kind != "f"):
            dtype = _FLOAT
        self.warnings = chosen.warnings
        self.gapped_roles, self.text_roles = self._roles_as_text(has_nulls)
        own_roles = {role: at for role, at in chosen.roles.items() if at not in folders}
        kept_types = {role: str(self.types[at]) for role, at in own_roles.items() if is_kept(role)}
        self.layout = replace(
            chosen.layout(dtype, request.like, width if self.lengths else None),
            kept_types=kept_types,
            untyped=chosen.roles.get("label") in folders,
            untyped_ids=chosen.roles.get("id") in folders,
        )
        self.text_roles |= kept_types.keys()
        self.row_bytes = width * dtype.itemsize + row_bytes((len(chosen.roles),), TEXT)
        self.row_bytes += row_bytes((sum(at in texts for at in chosen.features),), TEXT)
        self.row_bytes += _SPELLED_BYTES * sum(self.lengths.get(at, 0) for at in self.spelled)
        self.row_bytes += _BAD_ROW_BYTES * request.skip_bad_rows  # Every row may be one.

    def _described(
        self, schema: pa.Schema, names: list[str] | None, count: int, location: Location | None
    ) -> SourceColumns:
        """Describe the columns by their types: which hold lists, no numbers, or declared categories."""
        categories = _declared_categories(schema, self.fields) | self._class_labels
        lists = {at for at, kind in enumerate(self.types) if is_list(kind) or is_spark_vector(kind)}
        non_numeric = {
            at: "text" if is_string(kind) else f"values of type {kind}"
            for at, kind in enumerate(self.types)
            if at not in self._dtypes
        }
        empty = [at for at, kind in enumerate(self.types) if pa.types.is_null(kind)]
        hints: dict[int, Hint] = dict.fromkeys((*non_numeric, *empty), "text")
        hints.update(dict.fromkeys(categories, "category"))
        numbers, folders = lists - non_numeric.keys(), folder_cells(location, names)
        columns = SourceColumns(self.name, count, names, numbers, non_numeric, hints, folders)
        columns.unfit |= dict.fromkeys(lists - numbers, TAGS)
        return columns

    def _roles_as_text(self, has_nulls: Callable[[int], bool]) -> tuple[frozenset[str], set[str]]:
        """The roles that are read as text because they have gaps, and all that are read as text. Whole
        numbers and truth values have no way to be empty."""
        roles = self.chosen.roles
        kinds = {role: self.types[at] for role, at in roles.items() if role != "target"}
        whole = {role for role, one in kinds.items() if pa.types.is_integer(one) or pa.types.is_boolean(one)}
        gapped = {role for role in whole if not self.request.requires(role) and has_nulls(roles[role])}
        others = {role for role, kind in kinds.items() if not pa.types.is_floating(kind)} - whole
        return frozenset(gapped), others | gapped

    def _list_length(self, at: int, first_values: Callable[[int], pa.Array]) -> int:
        inner = math.prod(self._inner_shapes.get(at, ()))
        if pa.types.is_fixed_size_list(self.types[at]) and self.types[at].list_size:
            return int(self.types[at].list_size * inner)
        if (like := self.request.like) and len(self.chosen.features) == 1:
            return like.width
        return usual_length(self.columns, at, plain_values(first_values(at)).drop_null()) * inner

    def with_gaps(self, at: int, column: pa.Array) -> pa.Array:
        """A role's column with a null wherever it has no value."""
        return known_classes(column) if at in self._class_labels else column

    def convert(self, arrays: Sequence[pa.Array], first_row: int) -> Batch:
        """Make a batch of `arrays`, which are the columns in `used`."""
        chosen, screen = self.chosen, Screen(self.request)
        stored = dict(zip(self.used, arrays, strict=True))
        stored |= {at: pa.repeat(self.columns.folder_cells[at], len(arrays[0])) for at in self._from_folders}
        texts: dict[float, str] = {}

        def locate(at: int, row: int) -> str:
            return f"{self.name}, row {first_row + row} (counted from 0), column {self.columns.title(at)}"

        parts = [
            pa.array(self._codes(at, stored[at], chosen.codings[index], texts))
            if index in chosen.codings
            else self._feature(at, plain_values(stored[at]), partial(locate, at), screen)
            for index, at in enumerate(chosen.features)
        ]
        if self.lengths:
            features = parts[0] if len(parts) == 1 else np.column_stack(parts)
        else:
            table = pa.RecordBatch.from_arrays(parts, [""] * len(parts))
            features = table.to_tensor(row_major=True).to_numpy()
        owners = np.repeat(chosen.features, [self.lengths.get(at, 1) for at in chosen.features])
        dates = [index for index, coding in chosen.codings.items() if coding == "date"]
        screen.check_features(
            features, lambda row, index: locate(owners[index], row), None, chosen.categories, dates
        )
        features = match_gaps(features, self.request, chosen.categories)
        roles = {
            role: self._role(role, plain_values(stored[at]), partial(locate, at), screen)
            for role, at in chosen.roles.items()
        }
        return screen.finish(Batch(features, roles, texts=texts))

    def _codes(self, at: int, column: pa.Array, coding: Coding, texts: dict[float, str]) -> Array:
        """A typed column has nulls for its gaps, so there `NA` is a value, as it is a label."""
        if at in self._from_folders or coding in ("date", "value"):
            return encode_column(column, coding, texts)
        if coding in KEY_CODINGS:
            return encode_column(column, "exact" if coding == "key" else "exact check", {}) * KEY_FACTOR
        is_exact = self.request.schema is not None and self.request.schema.purpose == "equal"
        return encode_column(column, "exact" if is_exact else "text", texts)

    def _feature(self, at: int, column: pa.Array, locate: Locate, screen: Screen) -> Any:
        """A column of numbers as an Arrow array, or one of lists as a matrix. Gaps become zeros or NaN."""
        keeps, holds_lists = self.request.keep_missing, at in self.lengths
        gap = np.nan if keeps else 0
        if column.null_count and (holds_lists or not keeps):
            screen.flag(np.asarray(column.is_null()), MISSING, locate, imputable=not holds_lists)
        if at in self.columns.non_numeric or at in self._from_folders:
            return self._parsed(as_text(column).fill_null(""), locate, screen)
        if not holds_lists:
            return _as_numbers(column, self.layout.dtype, locate, gap)
        length = self.lengths[at]
        if at in self.spelled:
            return self._parsed_vectors(column, length, locate, screen)
        shape = self._inner_shapes.get(at, ())
        lengths, uneven = vector_lengths(column) * math.prod(shape), uneven_rows(column, shape)
        right = (lengths == length) & ~uneven
        screen.flag(uneven, RAGGED, lambda row: f"{locate(row)} (inner lists of another length)")
        screen.flag(~right, RAGGED, lambda row: wrong_length(locate(row), lengths[row], length))
        if is_spark_vector(column.type):
            matrix, broken = spark_vectors(column, length)
            screen.flag(broken, RAGGED, lambda row: f"{locate(row)} (indices that do not fit its size)")
            return matrix
        rows = np.flatnonzero(right)
        values = column if right.all() else column.filter(right)
        while is_list(values.type):
            values = plain_values(values.flatten())
        if values.null_count and not keeps:
            holed = rows[np.flatnonzero(np.asarray(values.is_null())) // length]
            screen.flag(np.isin(np.arange(len(column)), holed), MISSING, locate, imputable=True)
        numbers = _as_numbers(values, self.layout.dtype, lambda index: locate(rows[index // length]), gap)
        stored = numbers.to_numpy().reshape(-1, length)
        stored = stored if (order := self._orders[at]) is None else stored.take(order, axis=1)
        if right.all():
            return stored
        matrix = np.zeros((len(column), length), self.layout.dtype)
        matrix[rows] = stored
        return matrix

    def _parsed_vectors(self, column: pa.Array, length: int, locate: Locate, screen: Screen) -> Array:
        matrix = quick_vectors(column, length)
        for row in np.flatnonzero(~(np.abs(matrix) < MAX_EXACT_INTEGER).all(axis=1)).tolist():
            cell, keeps = column[row].as_py() or "", self.request.keep_missing
            matrix[row], faults = parse_vector(cell, length, locate(row), keeps)
            if bad := next(faults, None):
                screen.add(bad._replace(position=row))
        return matrix

    def _parsed(self, column: pa.Array, locate: Locate, screen: Screen) -> pa.Array:
        """Parse numbers that are stored as text."""
        cells, notation = column.to_pylist(), named_notation(self.request) or PLAIN
        numbers, faults = parse_numbers(
            cells, notation, lambda row: f"{locate(row)} ({quoted(cells[row])})", self.request.keep_missing
        )
        for bad in faults:
            screen.add(bad)
        return pa.array(numbers, pa.float64())

    def _role(self, role: str, column: pa.Array, locate: Locate, screen: Screen) -> Array:
        column = column if is_kept(role) else self.with_gaps(self.chosen.roles[role], column)
        missing = np.asarray(column.is_null()) if column.null_count else None
        if self.chosen.roles[role] in self._from_folders:  # Its text is read as a cell of CSV is.
            cells = column.to_numpy(zero_copy_only=False)
            cells = screen.without_markers(cells, locate) if role == "label" else cells
            return screen.check_role(role, cells, None, locate)
        if role in self.text_roles:
            column = as_text(column).fill_null("")
            column.validate(full=True)  # Arrow takes a file's word that its text is UTF-8.
        elif role == "target":
            column = _as_numbers(column, _FLOAT, locate)
        elif column.null_count and not pa.types.is_floating(column.type):
            column = column.fill_null(pa.scalar(0).cast(column.type))
        return screen.check_role(role, column.to_numpy(zero_copy_only=False), missing, locate)


def _logical_order(kind: pa.DataType) -> Array | None:
    """Where each value of a tensor lies, if it is stored with its axes in another order."""
    if not isinstance(kind, pa.FixedShapeTensorType) or not kind.permutation:
        return None
    return np.arange(kind.storage_type.list_size).reshape(kind.shape).transpose(kind.permutation).ravel()


def _as_numbers(values: pa.Array, dtype: np.dtype[Any], locate: Locate, gap: float = 0) -> pa.Array:
    """Cast `values` to `dtype`, with `gap` for nulls. Integers that float64 would round are refused."""
    kind, wanted = values.type, pa.from_numpy_dtype(dtype)
    decimal = pa.types.is_decimal(kind)
    if decimal or (pa.types.is_integer(kind) and kind.byte_width == 8):
        for extreme in pc.min_max(values).values():
            if abs(number := extreme.as_py() or 0) > MAX_EXACT_INTEGER:
                raise inexact_integer(f"{locate(pc.index(values, extreme).as_py())}: {number}")
    if kind != wanted:
        # Arrow's direct cast of a decimal does not always give the nearest float.
        values = (values.cast(pa.string()) if decimal else values).cast(wanted, safe=False)
    return values.fill_null(gap) if values.null_count else values
