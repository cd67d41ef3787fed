"""Categories among the features: each value is held as one float64, its code.

A number is its own code, a missing value is NaN, and any other text is known by 52 bits of its hash. A code
thus depends on the cell alone, so files, appends, queries and workers agree without sharing a dictionary.
"""

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np
import xxhash

from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.readers.values.numerals import MISSING_WORDS, Notation, is_number
from tileknn.storage.rows import Array
from tileknn.storage.store.labels import clean_label

FIRST_HASHED_CODE = 2**52  # From here to 2^53, a float64 holds just the whole numbers.
# Where no number belongs, these are answers in their own right.
_MISSING = MISSING_WORDS - {"none", "-", "."} | {"nan"}
_POINT, _COMMA = Notation(".", grouped=True), Notation(",", grouped=True)


def encode_category(cell: str) -> tuple[float, str | None]:
    """A cell's code; and its text, trimmed and normalized, if the code is a hash."""
    return _encode_short(cell) if len(cell) < 64 else _encode(cell)


def _encode(cell: str) -> tuple[float, str | None]:
    text = clean_label(cell)
    if text.lower() in _MISSING:
        return math.nan, None
    if is_number(text):
        number = _COMMA.parse(text) if (pointed := _POINT.parse(text)) is None else pointed
        if number is not None and abs(number) < (MAX_EXACT_INTEGER if isinstance(number, int) else math.inf):
            return float(number), None
    return float(FIRST_HASHED_CODE + (xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 12)), text


_encode_short = functools.lru_cache(2**12)(_encode)


def category_text(code: float, texts: Mapping[float, str]) -> str:
    """The value that a code stands for. Empty for a missing one."""
    if math.isnan(code):
        return ""
    if abs(code) >= MAX_EXACT_INTEGER:
        return f"{code:.17e}"
    return texts.get(code) or (str(int(code)) if code.is_integer() else repr(code))


def hashed_texts(values: Iterable[str]) -> dict[float, str]:
    """Those of a category's values that are known by a hash, by their codes."""
    return {code: text for code, text in map(encode_category, values) if text is not None}


def distinct_values(codes: Array, texts: Mapping[float, str]) -> list[str]:
    return [category_text(code, texts) for code in np.unique(codes).tolist()]


def category_codes(values: Iterable[str]) -> Array:
    """The codes of a category's values, ascending, with NaN last."""
    return np.unique(np.array([encode_category(value)[0] for value in values], np.float64))
