"""The scores of predictions, and the tallies from which they come.

The baseline is how well one does without the features, by answering the commonest class or the mean.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.outcomes import Outcomes
from tileknn.storage.rows import Array, ranges
from tileknn.storage.store.findings import Scores

CLASS_SCORES = ("accuracy", "balanced_accuracy", "macro_f1", "roc_auc")
TARGET_SCORES = ("rmse", "mae", "r2")
LOWER_IS_BETTER = ("rmse", "mae")
# Beyond this a confusion matrix is too large for a summary; `truth` and `prediction` still give it.
MAX_CONFUSION_CLASSES = 200
_SCALE = 2**20  # More than a chunk has rows, so that their sum cannot overflow.


def count_classes(truth: Array, prediction: Array, classes: int) -> Array:
    """Counts for each class its rows, the rows predicted as it, and those of them that are right."""
    counts = np.zeros((3, classes), np.int64)
    add_classes(counts, truth, prediction)
    return counts


def add_classes(counts: Array, truth: Array, prediction: Array) -> None:
    """Add more rows to what `count_classes` gave."""
    for total, ranks in zip(counts, (truth, prediction, truth[truth == prediction]), strict=True):
        np.add.at(total, ranks, 1)


def count_pairs(truth: Array, prediction: Array, classes: int) -> Array:
    return np.bincount(truth * classes + prediction, minlength=classes**2).reshape(classes, classes)


def sum_errors(truth: Array, prediction: Array, judged: Array, chunk_rows: int) -> Array:
    """Sums the judged rows into their number, Σ|error|, Σerror², Σtruth and Σtruth². Rounding happens only
    within a chunk, and chunks are the same under every plan."""
    sums = np.array([Fraction(0)] * 5)
    for start, stop in ranges(0, len(truth), chunk_rows):
        true, predicted = (values[start:stop][judged[start:stop]] for values in (truth, prediction))
        if len(true):
            with np.errstate(all="ignore"):
                errors, mean = np.abs(predicted - true), true.mean()
                if not np.isfinite(mean):  # Only their sum may have overflowed.
                    mean = true[0] + (true - true[0]).mean()
                parts = errors.sum(), (errors * errors).sum(), mean, ((true - mean) ** 2).sum()
            if not np.isfinite(parts).all():
                raise InputError("The targets are so large that their errors overflow. Rescale them.")
            absolute, squared, center, scatter = map(Fraction, parts)
            sums += [len(true), absolute, squared, len(true) * center, scatter + len(true) * center**2]
    return sums


def sum_exactly(values: Array, chunk_rows: int) -> Array:
    """Sums the values into one fraction, rounding only within each chunk."""
    sums = ((values[start:stop] / _SCALE).sum() for start, stop in ranges(0, len(values), chunk_rows))
    return np.array([sum(map(Fraction, sums), Fraction(0)) * _SCALE])


def constant_answer(outcomes: Outcomes, chunks: Iterable[Array]) -> float:
    """The baseline's answer for these rows: their commonest class's rank (the first of equals) or mean."""
    if outcomes.classes is not None:
        return int(outcomes.class_counts(chunks).argmax())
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


def target_scores(sums: Array) -> dict[str, float]:
    rows, absolute, squared, total, squares = sums
    scatter = squares - total**2 / rows
    r2 = float(1 - squared / scatter) if scatter else float(squared == 0)
    return {"rmse": math.sqrt(squared / rows), "mae": float(absolute / rows), "r2": r2}


def _precision_recall_f1(counts: Array) -> tuple[Array, Array, Array]:
    support, predicted, right = counts
    return (
        right / np.maximum(predicted, 1),
        right / np.maximum(support, 1),
        2 * right / np.maximum(support + predicted, 1),
    )


def class_scores(counts: Array) -> dict[str, float]:
    support, predicted, right = counts
    _, recall, f1 = _precision_recall_f1(counts)
    return {
        "accuracy": int(right.sum()) / int(support.sum()),
        "balanced_accuracy": float(recall[support > 0].mean()),
        "macro_f1": float(f1[support + predicted > 0].mean()),
    }


def summarize(tally: Tally, names: list[str]) -> Scores | None:
    """The `scores` of a summary; None if no row could be judged."""
    if "errors" in tally and tally["errors"][0]:
        errors = target_scores(tally["errors"])
        return Scores(rmse=errors["rmse"], mae=errors["mae"], r2=errors["r2"], rows=int(tally["errors"][0]))
    if "classes" not in tally or not tally["classes"].any():
        return None
    counts = tally["classes"]
    present = np.flatnonzero(counts[0] + counts[1])
    precision, recall, f1 = (values.tolist() for values in _precision_recall_f1(counts))
    overall = class_scores(counts)
    scores = Scores(
        accuracy=overall["accuracy"],
        balanced_accuracy=overall["balanced_accuracy"],
        macro_f1=overall["macro_f1"],
        correct=int(counts[2].sum()),
        rows=int(counts[0].sum()),
    )
    scores["per_class"] = {
        names[rank]: {
            "precision": precision[rank],
            "recall": recall[rank],
            "f1": f1[rank],
            "support": int(counts[0, rank]),
        }
        for rank in present
    }
    if "pairs" in tally:
        scores["confusion"] = tally["pairs"][np.ix_(present, present)].tolist()
    return scores
