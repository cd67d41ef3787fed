"""An Arrow column of any type as plain values, as text, or as the codes of a category."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.readers.columns.categories import encode_category
from tileknn.storage.rows import Array

_FEW_TEXTS = 256  # Python encodes so many faster than Arrow sets out.
# With either decimal mark, but not where a comma may set off thousands.
_PLAIN_NUMBER = r"^ *-?[0-9]{1,15}((\.[0-9]+|,([0-9]{1,2}|[0-9]{4,}))(e-[0-9]+)?)? *$"


def plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType) and is_list(kind.storage_type):  # A tensor.
        return plain_type(kind.storage_type)
    return plain_type(kind.value_type) if pa.types.is_dictionary(kind) else kind


def plain_values(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray) and is_list(column.storage.type):
        return plain_values(column.storage)
    return plain_values(column.dictionary_decode()) if isinstance(column, pa.DictionaryArray) else column


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_string(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def encode_categories(column: pa.Array, texts: dict[float, str]) -> Array:
    """The code of each cell. `texts` gains what the hashed ones stand for."""
    if isinstance(column, pa.DictionaryArray) and len(column.dictionary) <= len(column):
        codes = np.append(_encode_distinct(plain_values(column.dictionary), texts), np.nan)
        places = column.indices
        places = places.cast(pa.int64()).fill_null(-1) if places.null_count else places
        return np.asarray(codes.take(places.to_numpy()))
    column = plain_values(column)
    if not pa.types.is_decimal(column.type):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Only numbers, of whichever type.
            numbers: Array = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
            if not (np.abs(numbers) >= MAX_EXACT_INTEGER).any():
                return numbers
    encoded = as_text(column).fill_null("").dictionary_encode()
    return np.asarray(_encode_texts(encoded.dictionary, texts).take(encoded.indices.to_numpy()))


def _encode_distinct(values: pa.Array, texts: dict[float, str]) -> Array:
    is_few_texts = pa.types.is_string(values.type) and len(values) <= _FEW_TEXTS
    return _encode_each(values.to_pylist(), texts) if is_few_texts else encode_categories(values, texts)


def _encode_each(cells: list[str | None], texts: dict[float, str]) -> Array:
    found = [encode_category(cell or "") for cell in cells]
    texts.update((code, text) for code, text in found if text is not None)
    return np.array([code for code, _ in found], np.float64)


def _encode_texts(values: pa.Array, texts: dict[float, str]) -> Array:
    if len(values) <= _FEW_TEXTS:
        return _encode_each(values.to_pylist(), texts)
    # Arrow reads plain numbers many times faster, and a column that is being surveyed may be full of them.
    plain = pc.match_substring_regex(values, _PLAIN_NUMBER)
    pointed = pc.replace_substring(pc.utf8_trim(values.filter(plain), " "), ",", ".")
    codes, is_plain = np.empty(len(values)), np.asarray(plain)
    codes[is_plain] = pointed.cast(pa.float64()).to_numpy()
    codes[~is_plain] = _encode_each(values.filter(pc.invert(plain)).to_pylist(), texts)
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
