"""A line of totals below a table, which would pass for one more row and outweigh the others."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from tileknn.storage.readers.source import Batch

_WORD = re.compile(r"\b(totals?|totale|totaal|sum|summe|suma|somme|gesamt|итого|合計|合计)\b", re.IGNORECASE)
_ROUNDING = 0.005  # A sheet shows its sums with few digits.


def names_a_total(line: bytes) -> bool:
    return _WORD.search(line.decode(errors="replace")) is not None


def ends_in_sums(batches: Iterable[Batch], numbers: Sequence[int]) -> bool:
    """Whether the last row is good, and in most of these columns holds the sum of several others."""
    sums, counts, last = np.zeros(len(numbers)), np.zeros(len(numbers)), np.zeros(len(numbers))
    for batch in batches:
        assert isinstance(batch.features, np.ndarray)
        values = np.nan_to_num(batch.features[:, list(numbers)])
        values[[row.position for row in batch.bad_rows]] = 0
        sums, counts = sums + values.sum(axis=0), counts + np.count_nonzero(values, axis=0)
        last = values[-1] if len(values) else last
    given = last != 0
    is_sum = given & (counts > 2) & np.isclose(sums - last, last, rtol=_ROUNDING, atol=0)
    return bool(is_sum.any() and 2 * is_sum.sum() >= given.sum())
