"""Columns of text among the features: each cell is held as one float64, its code.

A value that is just how a number is written has that number for its code, a missing one has NaN, and any
other is known by 52 bits of its hash. A code thus depends on the cell alone, so files, appends, queries and
workers agree without sharing a dictionary.

A category has few values, but a key may have one for each row, and among 10^8 texts two are likely to share
52 bits. So a key has a second feature, its check, which holds 52 bits of another hash.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
import xxhash

from tileknn.storage.layout import Coding
from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.readers.values.numerals import MISSING_LABELS, MISSING_WORDS, Notation, is_number
from tileknn.storage.readers.values.times import days_since_1970
from tileknn.storage.rows import Array
from tileknn.storage.store.labels import TRUTH_VALUES, clean_label, loose_key

KEY_FACTOR, KEY_CODINGS = 2.0**-52, ("key", "check")
EMPTY_TEXT = "\uffff"  # A noncharacter. It stands for empty text where that is no missing value.
_FIRST_HASHED_CODE = 2**52  # From here to 2^53, a float64 holds just the whole numbers.
_MISSING = MISSING_WORDS - {"none", "-", "."} | {"nan"}
_POINT, _COMMA = Notation(".", grouped=True), Notation(",", grouped=True)


def encode_cell(cell: str, coding: Coding) -> tuple[float, str | None]:
    """Return a cell's code, and the text that it stands for if the code is a category's hash."""
    return _encode_short(cell, coding) if len(cell) < 64 else _encode(cell, coding)


def _encode(cell: str, coding: Coding) -> tuple[float, str | None]:
    seed = int(coding in ("check", "exact check"))
    if coding in ("exact", "exact check"):
        return _code(cell, seed)
    text = clean_label(cell)
    if coding == "date":
        return math.nan if text.lower() in MISSING_WORDS | _MISSING else days_since_1970(text), None
    if coding == "value":
        text = by_value(text)
    elif coding != "text" and text in MISSING_LABELS:
        text = ""
    elif text.lower() in TRUTH_VALUES:  # As typed booleans are.
        text = str(int(TRUTH_VALUES[text.lower()]))
    code, hashed = _code(text, seed)
    return (code * KEY_FACTOR, None) if coding in KEY_CODINGS else (code, hashed)


_encode_short = functools.lru_cache(2**12)(_encode)


def _code(value: str, seed: int = 0) -> tuple[float, str | None]:
    if not value:
        return math.nan, None
    if value[-1].isdigit():
        with suppress(ValueError):
            if math.isfinite(number := float(value)) and category_text(number, {}) == value:
                return number, None
    digest = xxhash.xxh3_64_intdigest(value.encode(errors="replace"), seed)
    return float(_FIRST_HASHED_CODE + (digest >> 12)), value


def by_value(text: str) -> str:
    """The same text, but with a number spelled plainly and with nothing for a missing value."""
    if text.lower() in _MISSING:
        return ""
    if is_number(text):
        number = _COMMA.parse(text) if (pointed := _POINT.parse(text)) is None else pointed
        if number is not None and abs(number) < (MAX_EXACT_INTEGER if isinstance(number, int) else math.inf):
            return category_text(float(number), {})
    return text


def category_text(code: float, texts: Mapping[float, str]) -> str:
    """The value that a code stands for. Empty for a missing one."""
    if math.isnan(code):
        return ""
    if abs(code) >= MAX_EXACT_INTEGER:
        return f"{code:.17e}"
    return texts.get(code) or (str(int(code)) if code.is_integer() else repr(code))


def hashed_texts(values: Iterable[str]) -> dict[float, str]:
    """Those of a category's values that are known by a hash, by their codes."""
    return {code: text for code, text in map(_code, values) if text is not None}


def distinct_values(codes: Array, texts: Mapping[float, str]) -> list[str]:
    return [category_text(code, texts) for code in np.unique(codes).tolist()]


def category_codes(values: Iterable[str]) -> Array:
    """The code of each of a category's values."""
    return np.array([_code(value)[0] for value in values], np.float64)


def respellings(known: Iterable[str], others: Iterable[str]) -> dict[str, str]:
    """Map each of the `others` that is not known to the one known value that it can mean, if there is one.

    That is how a query's labels and categories meet the training rows': `PLUS` is `plus`, and `1.0` is `1`.
    """
    known, found = set(known), dict[str, str]()
    unknown = set(others) - known
    for key_of in (clean_label, by_value, lambda text: loose_key(by_value(text))) if unknown else ():
        by_key = defaultdict(list)
        for value in known:
            by_key[key_of(value)].append(value)
        meant = {value: by_key[key_of(value)] for value in unknown - found.keys()}
        found |= {value: own[0] for value, own in meant.items() if len(own) == 1}
    return dict(sorted(found.items()))
