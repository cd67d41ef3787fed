"""The baseline: how well one does without the features, by answering the commonest class or the mean."""

from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.scores import sum_errors
from tileknn.storage.rows import Array

_SCALE = 2**20  # More than a chunk has rows, so that their sum cannot overflow.


def constant_answer(outcomes: Outcomes, chunks: Iterable[Array]) -> float:
    """The baseline's answer for these rows: their commonest class's rank (the first of equals) or mean."""
    if outcomes.classes is not None:
        counts = np.zeros(len(outcomes.classes), np.int64)
        for rows in chunks:
            np.add.at(counts, outcomes.at(rows), 1)
        return int(counts.argmax())
    total, count = Fraction(0), 0
    for rows in chunks:
        total, count = total + Fraction((outcomes.at(rows) / _SCALE).sum()), count + len(rows)
    return float(total * _SCALE / count)


def constant_counts(support: Array, answer: float) -> Array:
    """What `count_classes` gives where every row gets one answer. `support` is each true class's rows."""
    counts, rank = np.zeros((3, len(support)), np.int64), int(answer)
    counts[0], counts[1, rank], counts[2, rank] = support, support.sum(), support[rank]
    return counts


def constant_errors(truth: Array, answer: float, judged: Array, chunk_rows: int) -> Array:
    """What `sum_errors` gives where every row gets one answer. If that overflows, no row is counted."""
    with suppress(InputError):
        return sum_errors(truth, np.full(len(truth), answer), judged, chunk_rows)
    return np.array([Fraction(0)] * 5)
