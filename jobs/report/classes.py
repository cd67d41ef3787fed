"""Tables about classes: their scores, their confusions, and how often each was predicted."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tileknn.jobs.report.reading import pieces
from tileknn.storage.rows import Array
from tileknn.storage.store.dataset import OK
from tileknn.storage.store.findings import ClassScores
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.labels import Vocabulary

CLASSES_SHOWN = 26
_MATRIX_CLASSES_OF_MANY = 16
_LISTED_OF_MANY = 12
# Pairs are counted in a square array, so only among the classes with the most mistakes.
_CLASSES_COUNTED = 1024

PerClass = Mapping[str, ClassScores]


def listed_classes(per_class: PerClass) -> list[str]:
    """The classes that the page lists: all, or of many those with the lowest F1, the largest first."""
    if len(per_class) <= CLASSES_SHOWN:
        return list(per_class)
    ranked = sorted(per_class, key=lambda label: (per_class[label]["f1"], -per_class[label]["support"]))
    return ranked[:_LISTED_OF_MANY]


def confusion(result: ResultStore) -> dict[str, Any]:
    """As much of a confusion matrix as a page can show, and the `pairs` of the most frequent mistakes.
    The `counts` are true × predicted. With only some classes, a last column holds the others."""
    scores = result.manifest.summary["scores"]
    per_class = scores["per_class"]
    if "confusion" in scores:
        labels, counts = list(per_class), np.array(scores["confusion"])
    else:
        labels = _most_mistaken(per_class)
        counts = _count_pairs(result, labels)
    mistakes = counts.copy()
    np.fill_diagonal(mistakes, 0)
    order = np.argsort(-mistakes, axis=None, kind="stable")[: _MATRIX_CLASSES_OF_MANY**2]
    pairs = [divmod(int(place), len(labels)) for place in order if mistakes.flat[place]]
    listed = len(listed_classes(per_class))  # The two tables stand side by side.
    named = [(labels[true], labels[taken], int(counts[true, taken])) for true, taken in pairs[:listed]]
    whole = {"labels": labels, "counts": counts.tolist(), "pairs": named, "classes_counted": len(labels)}
    if len(per_class) <= CLASSES_SHOWN:
        return whole
    # In the order of the pairs, so that classes which are taken for each other stand side by side.
    shown = list(dict.fromkeys(rank for pair in pairs for rank in pair))[:_MATRIX_CLASSES_OF_MANY]
    rows = [counts[rank, shown].tolist() for rank in shown]
    for rank, row in zip(shown, rows, strict=True):
        row.append(per_class[labels[rank]]["support"] - sum(row))
    return whole | {"labels": [labels[rank] for rank in shown], "counts": rows}


def _most_mistaken(per_class: PerClass) -> list[str]:
    def mistakes(label: str) -> float:
        one = per_class[label]
        right = one["recall"] * one["support"]
        predicted = right / one["precision"] if right else 0  # A precision of 0 does not tell.
        return float(one["support"] - right + max(0, predicted - right))

    worst = set(sorted(per_class, key=mistakes, reverse=True)[:_CLASSES_COUNTED])
    return [label for label in per_class if label in worst]


def _count_pairs(result: ResultStore, labels: list[str]) -> Array:
    vocabulary, others = Vocabulary(labels), len(labels)
    counts = np.zeros((others + 1, others + 1), np.int64)
    for piece in pieces(result, ("truth", "prediction", "correct")):
        judged = piece["correct"] >= 0
        codes = (vocabulary.encode(piece[name][judged]) for name in ("truth", "prediction"))
        np.add.at(counts, tuple(np.minimum(one, others) for one in codes), 1)
    return counts[:-1, :-1]


def predicted_classes(result: ResultStore) -> list[tuple[Any, int]]:
    """Each label that was predicted and its number of rows, the most frequent first."""
    counts: Counter[Any] = Counter()
    for piece in pieces(result, ("prediction", "status")):
        counts.update(piece["prediction"][piece["status"] == OK].tolist())
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))
