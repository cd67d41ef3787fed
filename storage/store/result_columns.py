"""The columns of results: one record each, in the table `COLUMNS`.

A record says which results have the column, how its values follow from the neighbors, and how a table shows
it. The answers, the stores' metadata, the writers, the dry run and the estimators all go by these records.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT

# The result of search, predict or cv; of dedup; of outliers; or what `--neighbors` adds to a result.
Purpose = Literal["result", "dedup", "outliers", "votes"]
FLOAT, INTEGER = np.dtype(np.float64), np.dtype(np.int64)


class Contents(NamedTuple):
    """What a job has and was asked for, which decides the columns of its result. None means absent."""

    query_id: np.dtype[Any] | None
    training_id: np.dtype[Any] | None
    outcome: np.dtype[Any] | None  # Of the labels or targets that are predicted.
    truth: np.dtype[Any] | None
    has_classes: bool
    has_proba: bool
    has_folds: bool
    has_coverage: bool


class Block(Protocol):
    """A block of queries with their neighbors, from which the columns are computed."""

    # Of the queries that have neighbors. A short list ends in -1 and NaN.
    indices: Array
    distances: Array

    @property
    def neighbor_ids(self) -> Array: ...
    @property
    def neighbor_outcomes(self) -> Array: ...  # Their labels or targets.
    @property
    def neighbor_shares(self) -> Array: ...  # Each one's share of the vote.
    @property
    def mean_distance(self) -> Array: ...
    @property
    def outlier_factor(self) -> Array: ...
    @property
    def confidence(self) -> Array: ...
    @property
    def class_shares(self) -> Array: ...
    @property
    def interval(self) -> tuple[Array, Array]: ...
    @property
    def sets(self) -> tuple[Array, Array]: ...  # Of classes: their text, and their sizes.

    # Of all the queries.
    @property
    def ids(self) -> Array: ...
    @property
    def statuses(self) -> Array: ...
    @property
    def prediction(self) -> Array: ...
    @property
    def truth(self) -> Array: ...
    @property
    def correct(self) -> Array: ...
    @property
    def folds(self) -> Array: ...


def gap_of(dtype: np.dtype[Any]) -> Any:
    """What an array of this dtype holds where it has no value."""
    return {"O": "", "f": np.nan, "b": False}.get(dtype.kind, -1)


@dataclass(frozen=True)
class Column:
    """All that the program knows about one column of a result."""

    # For each query of the block, or only for those that have neighbors. The others then get the `gap`.
    values: Callable[[Block], Array]
    dtype: np.dtype[Any] | Callable[[Contents], np.dtype[Any] | None] = FLOAT  # None: the result lacks it.
    _: KW_ONLY
    per: Literal["query", "neighbor", "class"] = "query"
    when: Callable[[Contents], bool] = lambda contents: True
    purposes: tuple[Purpose, ...] = ("result",)
    gap: Any = None  # If not that of its dtype.
    longest_text: int | None = None  # To estimate sizes, if it holds no text of the user's.

    # Its name in a table, if tables show it. With a value for each class, it becomes `HEADING_CLASS`.
    heading: str | None = None
    # Which cells are empty besides the NaNs, given the arrays that the table shows, and `status`.
    is_empty: Callable[[Mapping[str, Array]], Array] | None = None
    # The commands whose tables show it only if a query may be without an answer.
    optional_in: tuple[str, ...] = ()
    # Whether a kept column of this name is renamed even in a result that lacks this column.
    reserves_name: bool = True

    def dtype_in(self, purpose: Purpose, contents: Contents) -> np.dtype[Any] | None:
        """The column's dtype in such a result, or None if that has no such column."""
        if purpose not in self.purposes or not self.when(contents):
            return None
        return self.dtype if isinstance(self.dtype, np.dtype) else self.dtype(contents)


def _is_unanswered(arrays: Mapping[str, Array]) -> Array:
    return np.asarray(arrays["status"] != "ok")


def _has_interval(contents: Contents) -> bool:
    return contents.has_coverage and not contents.has_classes


# By the name of the array, in the order of a table. Of two with one heading, a table shows the later.
COLUMNS = {
    "id": Column(
        lambda block: block.ids,
        lambda contents: contents.query_id,
        purposes=("result", "dedup", "outliers"),
        heading="id",
    ),
    "indices": Column(lambda block: block.indices, INTEGER, per="neighbor", heading="neighbor"),
    "neighbor_id": Column(
        lambda block: block.neighbor_ids,
        lambda contents: contents.training_id,
        per="neighbor",
        heading="neighbor",
    ),
    "distances": Column(lambda block: block.distances, per="neighbor", heading="distance"),
    "weight": Column(
        lambda block: block.neighbor_shares, per="neighbor", purposes=("votes",), heading="weight"
    ),
    "label": Column(
        lambda block: block.neighbor_outcomes,
        lambda contents: contents.outcome,
        per="neighbor",
        when=lambda contents: contents.has_classes,
        purposes=("votes",),
        heading="label",
    ),
    "target": Column(
        lambda block: block.neighbor_outcomes,
        per="neighbor",
        when=lambda contents: not contents.has_classes,
        purposes=("votes",),
        heading="target",
    ),
    # To dedup, a row's one neighbor is the kept row that it duplicates.
    "keep": Column(
        lambda block: block.indices[:, 0] < 0, np.dtype(bool), purposes=("dedup",), gap=True, heading="keep"
    ),
    "duplicate_of": Column(
        lambda block: block.indices[:, 0],
        INTEGER,
        purposes=("dedup",),
        heading="duplicate_of",
        is_empty=lambda arrays: arrays["keep"],
    ),
    "duplicate_id": Column(
        lambda block: block.neighbor_ids[:, 0],
        lambda contents: contents.training_id,
        purposes=("dedup",),
        heading="duplicate_of",
        is_empty=lambda arrays: arrays["keep"],
    ),
    "score": Column(
        lambda block: block.outlier_factor, purposes=("outliers",), heading="score", reserves_name=False
    ),
    "distance": Column(lambda block: block.mean_distance, purposes=("dedup", "outliers"), heading="distance"),
    "prediction": Column(
        lambda block: block.prediction,
        lambda contents: contents.outcome,
        heading="prediction",
        is_empty=_is_unanswered,
    ),
    "confidence": Column(
        lambda block: block.confidence,
        when=lambda contents: contents.outcome is not None,
        heading="confidence",
        is_empty=_is_unanswered,
    ),
    "lower": Column(
        lambda block: block.interval[0], when=_has_interval, heading="lower", reserves_name=False
    ),
    "upper": Column(
        lambda block: block.interval[1], when=_has_interval, heading="upper", reserves_name=False
    ),
    "prediction_set": Column(
        lambda block: block.sets[0],
        TEXT,
        when=lambda contents: contents.has_coverage and contents.has_classes,
        heading="prediction_set",
        is_empty=lambda arrays: _is_unanswered(arrays) & (arrays["prediction_set"] == ""),
        reserves_name=False,
    ),
    "status": Column(
        lambda block: block.statuses,
        TEXT,
        purposes=("result", "dedup", "outliers"),
        longest_text=len("ok"),
        heading="status",
        optional_in=("search", "dedup", "outliers"),
    ),
    "proba": Column(
        lambda block: block.class_shares,
        per="class",
        when=lambda contents: contents.has_proba and contents.has_classes,
        heading="proba",
        is_empty=_is_unanswered,
    ),
    "fold": Column(
        lambda block: block.folds,
        np.dtype(np.int32),
        when=lambda contents: contents.has_folds,
        heading="fold",
    ),
    "truth": Column(lambda block: block.truth, lambda contents: contents.truth),
    "correct": Column(
        lambda block: block.correct,
        np.dtype(np.int8),
        when=lambda contents: contents.has_classes and contents.truth is not None,
    ),
}


def stored_columns() -> dict[str, Column]:
    """The columns that a store can hold. The names of the others mean nothing there."""
    return {name: column for name, column in COLUMNS.items() if column.purposes != ("votes",)}


def table_columns(command: str, arrays: Collection[str], *, may_lack_answers: bool) -> dict[str, Column]:
    """Which of a result's arrays its table shows, in order. Only a search's has a line for each neighbor."""
    by_heading = {
        column.heading: name
        for name, column in COLUMNS.items()
        if name in arrays and column.heading is not None
        if command == "search" or column.per != "neighbor"
        if may_lack_answers or command not in column.optional_in
    }
    return {name: COLUMNS[name] for name in by_heading.values()}
