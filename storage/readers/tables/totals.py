"""A line of totals below a table, which would pass for one more row and outweigh the others."""

import re
from collections.abc import Iterable

import numpy as np

from tileknn.storage.readers.source import Batch
from tileknn.storage.rows import Array

_WORD = re.compile(r"\b(totals?|totale|totaal|sum|summe|suma|somme|gesamt|итого|合計|合计)\b", re.IGNORECASE)
_ROUNDING = 0.005  # A sheet shows its sums with few digits.
# Without a word, a sum must be of so many values, and none may be more of it: in 1, 2, 4, 8… one is half.
_LEAST_ADDENDS, _LARGEST_SHARE = 5, 0.45
_COMPARED_ROWS = 16


def names_a_total(line: bytes) -> bool:
    return _WORD.search(line.decode(errors="replace")) is not None


class LastRows:
    """Keeps a table's last row in some columns, and the largest values seen above it."""

    def __init__(self, numbers: Array) -> None:
        self._numbers, self.last, self.largest = numbers, np.zeros(len(numbers)), np.zeros(len(numbers))

    def add(self, rows: Array, compared: int = _COMPARED_ROWS) -> None:
        if len(values := np.nan_to_num(rows[-compared:, self._numbers])):
            above = np.maximum(np.abs(self.last), np.abs(values[:-1]).max(axis=0, initial=0))
            self.last, self.largest = values[-1].copy(), np.maximum(self.largest, above)

    def outlying_columns(self) -> Array:
        """In which columns the last value is far beyond all others."""
        return np.asarray(self.largest < _LARGEST_SHARE * np.abs(self.last))

    def stands_out(self) -> bool:
        is_largest = np.abs(self.last) > self.largest
        return bool(self.outlying_columns().any() and 2 * is_largest.sum() >= np.count_nonzero(self.last))


def ends_in_sums(batches: Iterable[Batch], numbers: Array, *, is_named: bool) -> bool:
    """Whether the last row is good, and in most of these columns holds the sum of several others. Unless it
    `is_named` a total, one of those sums must be unlikely to be chance."""
    sums, counts, end = np.zeros(len(numbers)), np.zeros(len(numbers)), LastRows(np.arange(len(numbers)))
    for batch in batches:
        assert isinstance(batch.features, np.ndarray)
        values = np.nan_to_num(batch.features[:, numbers])
        values[[row.position for row in batch.bad_rows]] = 0
        sums, counts = sums + values.sum(axis=0), counts + np.count_nonzero(values, axis=0)
        end.add(values, len(values))
    given = end.last != 0
    is_sum = given & (counts > 2) & np.isclose(sums - end.last, end.last, rtol=_ROUNDING, atol=0)
    is_proof = is_sum if is_named else is_sum & end.outlying_columns() & (counts > _LEAST_ADDENDS)
    return bool(is_proof.any() and 2 * is_sum.sum() >= given.sum())
