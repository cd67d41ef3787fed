"""An Arrow column of any type as plain values, as text, or as the codes of a category."""

import json
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tileknn.storage.layout import Coding
from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.readers.columns.categories import EMPTY_TEXT, KEY_CODINGS, KEY_FACTOR, encode_cell
from tileknn.storage.rows import Array

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_WITHOUT_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_FEW_TEXTS = 256  # Python encodes so many faster than Arrow sets out.
# With either decimal mark, but not where a comma may set off thousands.
_ANY_NUMBER = r"^ *-?[0-9]{1,15}((\.[0-9]+|,([0-9]{1,2}|[0-9]{4,}))(e-[0-9]+)?)? *$"
_OWN_CODE = r"^(0|-?[1-9][0-9]{0,14}|-?[1-9][0-9]{0,6}\.[0-9]{0,7}[1-9])$"  # Just as the number is written.


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type that holds the same values, and that all of Arrow's functions take."""
    if isinstance(kind, pa.BaseExtensionType) and is_list(kind.storage_type):  # A tensor.
        return kind.storage_type
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if pa.types.is_decimal32(kind) or pa.types.is_decimal64(kind):
        return pa.decimal128(kind.precision, kind.scale)
    return _WITHOUT_VIEWS.get(kind.id, kind)


def plain_values(column: pa.Array) -> pa.Array:
    """The column in its `plain_type`."""
    kind = plain_type(column.type)
    if pa.types.is_run_end_encoded(column.type):
        return plain_values(pc.run_end_decode(column))
    if pa.types.is_dictionary(column.type):  # Arrow cannot decode one of string views.
        column = column.cast(pa.dictionary(column.type.index_type, kind))
    return column if column.type == kind else column.cast(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def item_type(kind: pa.DataType) -> pa.DataType:
    """The plain type of what a list holds, or its innermost lists."""
    kind = plain_type(kind)
    return item_type(kind.value_type) if is_list(kind) else kind


def is_string(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def class_labels(schema: pa.Schema) -> set[str]:
    """The names of the columns that Hugging Face declares to hold the numbers of classes."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"].items()
        return {name for name, one in features if isinstance(one, dict) and one.get("_type") == "ClassLabel"}
    except (AttributeError, KeyError, TypeError, ValueError):
        return set()


def known_classes(labels: pa.Array) -> pa.Array:
    """One of those columns, with a null for each -1, by which it marks a row without a label."""
    is_signed = pa.types.is_signed_integer(labels.type)
    return pc.if_else(pc.equal(labels, -1), None, labels) if is_signed else labels


def encode_column(column: pa.Array, coding: Coding, texts: dict[float, str]) -> Array:
    """The code of each cell. `texts` gains what the hashed ones stand for."""
    if isinstance(column, pa.DictionaryArray) and len(column.dictionary) <= len(column):
        codes = np.append(_encode_distinct(plain_values(column.dictionary), coding, texts), np.nan)
        places = column.indices
        places = places.cast(pa.int64()).fill_null(-1) if places.null_count else places
        return np.asarray(codes.take(places.to_numpy()))
    column, kind = plain_values(column), plain_type(column.type)
    if coding != "date" and (
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    ):
        numbers: Array = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if not (np.abs(numbers) >= MAX_EXACT_INTEGER).any():
            return numbers * KEY_FACTOR if coding in KEY_CODINGS else numbers
    encoded = as_text(column).dictionary_encode(null_encoding="encode")
    return np.asarray(_encode_distinct(encoded.dictionary, coding, texts).take(encoded.indices.to_numpy()))


def _encode_distinct(values: pa.Array, coding: Coding, texts: dict[float, str]) -> Array:
    if not is_string(values.type):
        return encode_column(values, coding, texts)
    codes, is_plain = np.empty(len(values)), np.zeros(len(values), bool)
    # Arrow reads plain numbers many times faster, and a column that is being surveyed may be full of them.
    if len(values) > _FEW_TEXTS and coding != "date":
        plain = pc.match_substring_regex(values, _ANY_NUMBER if coding == "value" else _OWN_CODE).fill_null(
            False
        )
        pointed = pc.replace_substring(pc.utf8_trim(values.filter(plain), " "), ",", ".")
        is_plain, values = np.asarray(plain), values.filter(pc.invert(plain))
        codes[is_plain] = pointed.cast(pa.float64()).to_numpy() * (KEY_FACTOR if coding in KEY_CODINGS else 1)
    empty = EMPTY_TEXT if coding in ("exact", "exact check") else ""
    found = [encode_cell("" if cell is None else cell or empty, coding) for cell in values.to_pylist()]
    texts.update((code, text) for code, text in found if text is not None)
    codes[~is_plain] = [code for code, _ in found]
    return codes


def as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_boolean(column.type):
        return pc.if_else(column, "True", "False")
    if not isinstance(column, pa.ExtensionArray):  # The cast would spell a UUID's bytes.
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return column.cast(pa.large_string())
    return pa.array([_spell(value) for value in column.to_pylist()], pa.large_string())


def _spell(value: object) -> str | None:
    if not isinstance(value, bytes):
        return None if value is None else str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()
