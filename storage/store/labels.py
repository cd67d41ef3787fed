"""Labels are stored as codes into a list of classes, so that votes work on small integers."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from tileknn.storage.limits import MAX_CLASSES
from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT

NO_LABEL = -1
_LONG_LABEL = 64
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u2060\ufeff"
# Spaces, accents, invisible characters, and a hyphen or underscore between letters.
_SLIGHT = re.compile(r"[\s\u0300-\u036f\u00ad\u200b-\u200f]|(?<=[^\W\d])[-_](?=[^\W\d])")
TRUTH_VALUES = {"true": True, "false": False}


def label_text(label: Any) -> str:
    """The text by which labels are matched: 7, 7.0 and "7" are one class, and "007" is another."""
    if isinstance(label, float):
        return "" if label != label else str(int(label)) if label.is_integer() else repr(label)
    return "" if label is None else str(label)


def clean_label(text: str) -> str:
    """Trim a label, and give its accents one Unicode form, so that what looks the same is the same."""
    return unicodedata.normalize("NFC", text.strip(_BLANKS))


def loose_key(text: str) -> str:
    """A key that two spellings of one word share. Signs stay, since `A+` is not `A-`, nor `C++` `C`."""
    bare = unicodedata.normalize("NFKD", text).casefold().strip("'\" ").rstrip(".,;:")
    return _number_text(_SLIGHT.sub("", bare) or text)


def _number_text(text: str) -> str:
    """Respell `1.0` as `1`, and leave other text as it is."""
    try:
        return label_text(float(text)) if "." in text else text
    except ValueError:
        return text


def plain_integers(texts: list[str]) -> Array | None:
    """The texts as integers, if each is exactly how its integer is written. Otherwise None."""
    try:
        numbers = np.array(list(map(int, texts)), np.int64)
    except (ValueError, OverflowError):
        return None
    return numbers if list(map(str, numbers.tolist())) == texts else None


def whole_numbers(texts: Iterable[str]) -> Array:
    """The numbers of those texts that spell a whole one, as `7`, ` 7` and `7.0` do, but not `007`."""
    found = (re.fullmatch(r"\s*(0|-?[1-9]\d{0,18})(\.0+)?\s*", text, re.ASCII) for text in texts)
    numbers = (int(one[1]) for one in found if one)
    return np.array([number for number in numbers if -(2**63) <= number < 2**63], np.int64)


class Vocabulary:
    """Gives each class a code, in the order of first appearance."""

    def __init__(self, known: Iterable[Any] = (), *, as_typed: bool = True) -> None:
        self._as_typed, self._has_booleans = as_typed, False
        self._codes: dict[str | bytes, int] = {}
        self._classes: list[Any] = []  # But for those that were drained.
        self.has_long_labels = False
        for label in known:
            self._code(label)

    @property
    def is_overfull(self) -> bool:
        return len(self._codes) > MAX_CLASSES

    def _code(self, label: Any) -> int:
        if isinstance(label, str) and not self._as_typed:
            label = clean_label(label)
            label = TRUTH_VALUES.get(label.lower(), label) if self._has_booleans else label
        self._has_booleans |= isinstance(label, bool)
        key: str | bytes = (text := label_text(label))
        if isinstance(label, str) and len(text) > _LONG_LABEL:
            key = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
            self.has_long_labels = True
        if key and key not in self._codes:
            self._codes[key] = len(self._codes)
            self._classes.append(label)
        return self._codes.get(key, NO_LABEL)

    def drain(self) -> Array:
        """Hand over the new classes as text. Long ones are then held only as digests, to save memory."""
        texts, self._classes = list(map(label_text, self._classes)), []
        return np.array(texts, TEXT)

    def encode(self, labels: Array) -> Array:
        if labels.dtype.kind in "biuf":
            distinct, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
            order = np.argsort(first)
            codes = np.empty(len(distinct), np.int32)
            codes[order] = [self._code(label) for label in distinct[order].tolist()]
            return codes[inverse]
        listed = labels.tolist()
        code_of = {label: self._code(label) for label in dict.fromkeys(listed)}
        return np.fromiter(map(code_of.__getitem__, listed), np.int32, len(listed))

    def classes(self, *, untyped: bool) -> Array:
        """The label of each code: numbers or booleans where all are such, and otherwise text."""
        kinds = set(map(type, self._classes))
        if kinds == {bool} or (float in kinds and kinds <= {int, float}):
            return np.array(self._classes)
        texts = list(map(label_text, self._classes))
        if (kinds <= {int} or untyped) and all(map(_CANONICAL_INTEGER.fullmatch, texts)):
            return np.array(list(map(int, texts)), np.int64)
        return np.array(texts, TEXT)


def placeholder(classes: Array) -> Any:
    """The value that stands in an array of labels where a row has none."""
    if classes.dtype.kind == "i":
        return int(classes.min(initial=0)) - 1
    return {"f": np.nan, "b": False}.get(classes.dtype.kind, "")
