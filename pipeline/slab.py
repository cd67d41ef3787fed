"""Rows as a task holds them, and the codes that say why a row has no answer."""

from typing import NamedTuple

import numpy as np

from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import (
    Matrix,
)
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import DELETED, DELETED_TEXT, MASKED, MASKED_TEXT, Dataset

# Status codes count down from the top, to above `MASKED`; a dataset's own count up from 0, which is "ok".
NOT_FINITE, ZERO_VECTOR, SPLIT_VOTE, TOO_FAR = range(254, 250, -1)
NOT_VALIDATED, OFF_THE_GLOBE, NO_NEIGHBOR, CONSTANT_ROW = range(250, 246, -1)
STATUS_TEXTS = {
    DELETED: DELETED_TEXT,
    MASKED: MASKED_TEXT,
    NOT_FINITE: "NaN or infinity",
    ZERO_VECTOR: "zero vector",
    CONSTANT_ROW: "constant row",
    SPLIT_VOTE: "unknown: split vote",
    TOO_FAR: "unknown: too far",
    NOT_VALIDATED: "not validated",
    NO_NEIGHBOR: "no neighbor",
    OFF_THE_GLOBE: "coordinate out of range",
}


def status_texts(dataset: Dataset, codes: Array) -> Array:
    texts = np.empty(256, TEXT)
    texts[: len(dataset.statuses)] = dataset.statuses
    texts[list(STATUS_TEXTS)] = list(STATUS_TEXTS.values())
    return texts[codes]


class Slab(NamedTuple):
    """Rows that are read and searched together."""

    rows: Array  # The positions asked for,
    status: Array  # their status codes,
    values: Matrix  # and the features of those whose status is ok.

    @property
    def usable_rows(self) -> Array:
        return self.rows if len(self.values) == len(self.rows) else self.rows[self.status == 0]

    @property
    def array(self) -> Array:
        """The features as an array, where they are not sparse."""
        assert isinstance(self.values, np.ndarray)
        return self.values
