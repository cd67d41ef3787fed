"""Finds a dataset's rows by their ids, in one pass over those for as many as memory holds."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import repeat
from typing import Any
from unicodedata import normalize

import numpy as np

from tileknn.storage.rows import Array, WritableRows, ranges
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import DELETED, Dataset
from tileknn.storage.store.labels import label_text, whole_numbers

MARKED_ROWS = 2**18  # In a chunk of the array that marks the rows.
_BYTES_AN_ID = 256  # As a Python object in a list and a dict.
_EXAMPLES = 5
# An ISO date or time, with the digits past the microsecond apart, since `datetime` drops those.
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6}(\d*))?)?(?:Z|[-+][\d:]+)?)?")


def ids_to_hold(dataset: Dataset, memory: int) -> int:
    """How many ids can be looked for at once."""
    return max(1, memory // (_BYTES_AN_ID + 4 * dataset.longest_text))


@dataclass
class Matches:
    """What a search for some ids has found. The lists hold only the first few examples."""

    found: int = 0
    unknown: int = 0
    examples: list[Any] = field(default_factory=list)  # Of those that were found.
    shared: list[Any] = field(default_factory=list)  # Those that several earlier rows have,
    repeated: list[Any] = field(default_factory=list)  # and several later ones.


def match_ids(
    dataset: Dataset,
    batches: Iterable[Array],
    earlier_rows: int,
    marks: WritableRows | None = None,
    uncounted: Sequence[tuple[int, int]] = (),
) -> Matches:
    """Look for the ids of each batch among the first `earlier_rows`, and mark those rows in `marks`.

    An id is not `shared` for being a bad row's too, or that of a row in one of the ranges `uncounted`.
    """
    matches = Matches()
    for number, batch in enumerate(batches):
        wanted, impossible = _as_stored(batch, dataset.columns["id"].dtype)
        is_found, earlier, later = np.zeros(len(wanted), bool), *np.zeros((2, len(wanted)), np.int64)
        for (start, stop), which in _places(dataset, wanted):
            codes = dataset.status_codes(start, stop)
            hits = np.flatnonzero((which >= 0) & (codes != DELETED))
            old, counted = hits[start + hits < earlier_rows], hits[codes[hits] == 0]
            for first, last in uncounted:
                counted = counted[(start + counted < first) | (start + counted >= last)]
            is_found[which[old]] = True
            np.add.at(earlier, which[counted[start + counted < earlier_rows]], 1)
            np.add.at(later, which[counted[start + counted >= earlier_rows]], 1)
            if marks is not None and (len(old) or not number):
                marked = marks.read(start, stop).copy() if number else np.zeros(stop - start, bool)
                marked[old] = True
                marks.write(start, marked)
        matches.found += int(is_found.sum())
        matches.unknown += int((~is_found).sum()) + impossible
        for listed, are_such in (
            (matches.examples, is_found),
            (matches.shared, earlier > 1),
            (matches.repeated, later > 1),
        ):
            listed += wanted[are_such][: _EXAMPLES - len(listed)].tolist()
    return matches


def later_ids(dataset: Dataset, first_row: int, most: int) -> Iterator[Array]:
    """The ids of the good rows from `first_row` on, so many at a time."""
    for start in range(first_row, len(dataset), most):
        rows = start, min(start + most, len(dataset))
        yield dataset.columns["id"].read(*rows)[dataset.status_codes(*rows) == 0]


def respelled_number(batches: Iterable[Array]) -> str | None:
    """The first of these texts that is a whole number but not written as one, such as `7.0`."""
    texts = (text for batch in batches for text in batch.tolist() if "." in text or text != text.strip())
    return next((text for text in texts if len(whole_numbers([text]))), None)


def _as_stored(ids: Array, dtype: np.dtype[Any]) -> tuple[Array, int]:
    """The distinct ids in the type of the dataset's, and the number of those that cannot be of it."""
    if ids.dtype == dtype != TEXT:
        return np.unique(ids), 0
    texts = [text for text in dict.fromkeys(map(label_text, ids.tolist())) if text]
    if dtype == TEXT:
        return np.array(list({_moment(text): text for text in texts}.values()), TEXT), 0
    numbers = whole_numbers(texts)
    return np.unique(numbers), len(texts) - len(numbers)


def _moment(text: str) -> str | tuple[datetime, str]:
    """What all spellings of a timestamp share: pandas, NumPy and Arrow each write it in their own way.
    Other text is returned as it is."""
    if text[4:5] == "-" and (match := _TIMESTAMP.fullmatch(text)):
        with suppress(ValueError):
            return datetime.fromisoformat(text), (match[1] or "").rstrip("0")
    return text


def _places(dataset: Dataset, wanted: Array) -> Iterator[tuple[tuple[int, int], Array]]:
    """Yield ranges of rows, with the place of each row's id among the `wanted`, or -1."""
    ids = dataset.columns["id"]
    place_of = dict[object, int]()
    # Systems differ in how they store an accent. An id that is given in both forms keeps each.
    for spell in (partial(normalize, "NFC"), partial(normalize, "NFD"), str) if ids.dtype == TEXT else ():
        place_of.update(zip(map(spell, wanted.tolist()), range(len(wanted)), strict=True))
    moments = {moment: at for text, at in place_of.items() if (moment := _moment(str(text))) != text}
    place_of.update(moments.items())
    for start, stop in ranges(0, len(dataset), MARKED_ROWS):
        which = np.full(stop - start, -1)
        for first, last in ranges(start, stop, ids.chunk_rows):
            own, places = ids.read(first, last), which[first - start : last - start]
            if ids.dtype != TEXT:
                is_wanted = np.isin(own, wanted)
                places[is_wanted] = wanted.searchsorted(own[is_wanted])
            elif not place_of.keys().isdisjoint(
                texts := list(map(_moment, own)) if moments else own.tolist()
            ):
                places[:] = np.fromiter(map(place_of.get, texts, repeat(-1)), np.int64, len(own))
        yield (start, stop), which
