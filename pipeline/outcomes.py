"""What rows are known to be: their class or their target. Classes are ranked by their sorted labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileknn.storage.readers.columns.categories import respellings
from tileknn.storage.rows import Array, Rows, take
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.labels import label_text, placeholder


@dataclass(frozen=True)
class Outcomes:
    """A dataset's labels or targets."""

    stored: Rows
    classes: Array | None = None  # The dataset's labels, sorted; None for targets.
    class_of_code: Array | None = None

    @staticmethod
    def of(dataset: Dataset, role: str) -> "Outcomes":
        if role == "target":
            return Outcomes(dataset.columns[role])
        assert dataset.classes is not None
        order = np.argsort(dataset.classes, kind="stable")
        # The code -1, for no label, finds the -1 at the end.
        return Outcomes(dataset.columns[role], dataset.classes[order], np.append(np.argsort(order), -1))

    @property
    def names(self) -> list[str]:
        return [] if self.classes is None else list(map(label_text, self.classes.tolist()))

    @property
    def role(self) -> str:
        return "target" if self.classes is None else "label"

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64) if self.classes is None else self.classes.dtype

    def at(self, rows: Array, looked_up: Mapping[str, Array] | None = None) -> Array:
        """The rows' class ranks (-1 for none) or targets (NaN). `looked_up` may have their stored values."""
        values = looked_up[self.role] if looked_up and self.role in looked_up else take(self.stored, rows)
        return values if self.class_of_code is None else self.class_of_code[values]

    def class_counts(self, chunks: Iterable[Array]) -> Array:
        """How many of these rows each class has."""
        assert self.classes is not None
        counts = np.zeros(len(self.classes), np.int64)
        for rows in chunks:
            np.add.at(counts, self.at(rows), 1)
        return counts

    def labels(self, values: Array) -> Array:
        """The labels that ranks stand for; targets as they are."""
        if self.classes is None:
            return values
        return np.append(self.classes, np.array([placeholder(self.classes)], self.classes.dtype))[values]

    @property
    def nothing(self) -> float:
        return np.nan if self.classes is None else -1


@dataclass(frozen=True)
class Truth:
    """The queries' outcomes, in terms of the training set's classes and then of any others."""

    outcomes: Outcomes
    names: list[str]
    shared_rank: Array

    @staticmethod
    def beside(training: Outcomes, outcomes: Outcomes) -> "Truth":
        ours, theirs = training.names, outcomes.names
        meant = respellings(ours, theirs)
        theirs = [meant.get(name, name) for name in theirs]
        ranks = {name: rank for rank, name in enumerate(dict.fromkeys(ours + theirs))}
        return Truth(outcomes, list(ranks), np.array([*(ranks[name] for name in theirs), -1]))
