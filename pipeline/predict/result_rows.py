"""Turns a block's neighbors into its rows of the result, by the records in `COLUMNS`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from functools import partial as bind

import numpy as np

from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.ordered_math import ordered_sum
from tileknn.pipeline.outcomes import Outcomes, Truth
from tileknn.pipeline.predict.answers import Answers, Predictor
from tileknn.pipeline.predict.counts import compare_with_truth, count_coverage
from tileknn.pipeline.predict.coverage import MOST_LISTED_CLASSES
from tileknn.pipeline.search.question import Neighbors
from tileknn.pipeline.search.sink import ArrayTypes, Sink, neighbor_columns, with_gaps
from tileknn.pipeline.search.sizes import result_chunk_rows
from tileknn.pipeline.slab import NO_NEIGHBOR, status_texts
from tileknn.storage.rows import Array, take
from tileknn.storage.sparse_rows import nonzeros_of
from tileknn.storage.store.chunks import TEXT, chunk_rows_for, row_bytes
from tileknn.storage.store.dataset import DELETED, MASKED, Dataset
from tileknn.storage.store.result_columns import COLUMNS, Contents, Purpose, gap_of

REACH = "reach"  # For `outliers`, a column of the training rows and of the queries: their inverse density.
OUTLIER_SCORE = 1.5  # Rows that score higher are counted as outliers, as scikit-learn's are.
_NUMBER_CHARACTERS = 20  # Of a label that is a number.
_DEDUP_ROW_BYTES = 512  # With three short texts.


@dataclass(frozen=True)
class ResultBuilder:
    """Says which arrays a result has, and makes their rows from neighbors."""

    queries: Dataset
    training: Dataset
    k: int
    predictor: Predictor | None = None
    unusual_distance: float | None = None  # Rows beyond it are counted, as a sign of drift.
    includes_self: bool = False  # Whether each row is put before its k neighbors.
    fills_queries: bool = False  # Whether sparse ones are made dense to be searched.
    defers_ids: bool = False  # Whether the neighbors' ids are left for a table's writer to look up.
    purpose: Purpose = "result"
    fold_of: Callable[[Array], Array] | None = None  # For cv: gives the folds of the queries at some rows.

    @cached_property
    def columns(self) -> ArrayTypes:
        predictor, ids = self.predictor, [one.columns.get("id") for one in (self.queries, self.training)]
        classes = None if predictor is None else predictor.outcomes.classes
        contents = Contents(
            query_id=None if ids[0] is None else ids[0].dtype,
            training_id=None if ids[1] is None or self.defers_ids else ids[1].dtype,
            outcome=None if predictor is None else predictor.outcomes.dtype,
            truth=None if predictor is None or predictor.truth is None else predictor.truth.outcomes.dtype,
            has_classes=classes is not None,
            has_proba=predictor is not None and predictor.proba,
            has_folds=self.fold_of is not None,
            has_coverage=predictor is not None and predictor.coverage is not None,
        )
        shapes: dict[str, tuple[int, ...]] = {
            "query": (),
            "neighbor": (self.k + self.includes_self,),
            "class": (0 if classes is None else len(classes),),
        }
        return {
            name: (shapes[column.per], dtype)
            for name, column in COLUMNS.items()
            if (dtype := column.dtype_in(self.purpose, contents)) is not None
        }

    @property
    def neighbor_roles(self) -> list[str]:
        """The training set's columns that are looked up for each neighbor."""
        if self.purpose == "outliers":
            return [REACH]
        has_ids = "id" in self.training.columns and self.purpose != "votes" and not self.defers_ids
        roles = ["id"] if has_ids else []
        return roles if self.predictor is None else [*roles, self.predictor.outcomes.role]

    @property
    def longest_text(self) -> int:
        return max(self.queries.longest_text, self.training.longest_text)

    @property
    def longest_set(self) -> int:
        """The bytes to allow for the text of a set of classes."""
        if "prediction_set" not in self.columns:
            return 0
        classes = self.training.class_count
        most = classes if classes <= MOST_LISTED_CLASSES else min(classes, self.k)
        return most * (1 + max(self.training.longest_text, _NUMBER_CHARACTERS))

    @cached_property
    def stored_row_bytes(self) -> int:
        """Bytes of memory that one row of the result takes."""
        if self.purpose == "dedup":
            return _DEDUP_ROW_BYTES + 4 * self.longest_text
        columns = self.columns.values()
        texts = sum(math.prod(shape) for shape, dtype in columns if dtype == TEXT)
        text_bytes = texts * self.longest_text + self.longest_set
        return sum(row_bytes(shape, dtype) for shape, dtype in columns) + 2 * text_bytes

    @property
    def row_bytes(self) -> int:
        """Bytes that making one row takes: it, a copy, and the temporaries of the merge, lookups and vote."""
        has_coverage = self.predictor is not None and self.predictor.coverage is not None
        return 2 * self.stored_row_bytes + 96 * self.k * (1 + has_coverage)

    def chunk_rows(self, rows: int) -> int:
        """The rows in each chunk of a result of that many rows. They are part of a store's bytes."""
        if self.purpose == "dedup":
            return result_chunk_rows(rows, 0, self.stored_row_bytes)
        if self.purpose == "outliers":  # Its rows are small, but are made from all their neighbors.
            return result_chunk_rows(rows, 0, self.row_bytes)
        features = self.queries.features
        values = features.shape[1] if self.fills_queries else nonzeros_of(features).allowance
        # Without the fold, so that cv's result is cut as a prediction's is.
        plain = self if self.fold_of is None else replace(self, fold_of=None)
        return result_chunk_rows(rows, values, plain.stored_row_bytes)

    def sink(self, rows: int) -> Sink:
        """The sink that makes a result of so many rows."""
        chunk_rows = self.chunk_rows(rows)
        answer = bind(self.answer, chunk_rows=chunk_rows)
        return Sink(self.columns, chunk_rows, self.row_bytes, answer, self.neighbor_roles)

    def votes_sink(self, rows: int) -> Sink:
        """The sink of what `--neighbors` adds to this result: the neighbors' weights and outcomes."""
        assert self.predictor is not None
        predictor = Predictor(self.predictor.outcomes, self.predictor.voting)
        return replace(self, predictor=predictor, unusual_distance=None, purpose="votes").sink(rows)

    def query_sink(self, rows: int) -> Sink:
        """The sink of the columns that have one value for each query, in a result with flat lists."""
        columns = {name: one for name, one in self.columns.items() if COLUMNS[name].per == "query"}
        builder = replace(self, k=0, includes_self=False)
        return Sink(
            columns, self.chunk_rows(rows), builder.row_bytes, bind(builder._flat_rows, list(columns))
        )

    def pair_sinks(self, pairs: int) -> list[Sink]:
        """The sinks of the flat lists themselves. Numbers and texts have chunks of different lengths."""
        builder, sinks = replace(self, k=1, includes_self=False), []
        flat: ArrayTypes = {
            name: ((), dtype) for name, (_, dtype) in self.columns.items() if COLUMNS[name].per == "neighbor"
        }
        for names in (flat.keys() & neighbor_columns(1).keys(), flat.keys() - neighbor_columns(1).keys()):
            if columns := {name: flat[name] for name in flat if name in names}:
                chunk_rows = max(1, min(pairs, max(chunk_rows_for(*one) for one in columns.values())))
                size = sum(
                    3 * row_bytes(*one) + (one[1] == TEXT) * self.longest_text for one in columns.values()
                )
                roles = self.neighbor_roles * ("indices" not in columns)
                sinks.append(Sink(columns, chunk_rows, size, bind(builder._flat_rows, list(columns)), roles))
        return sinks

    def _flat_rows(self, names: Sequence[str], found: Neighbors) -> tuple[dict[str, Array], Tally]:
        answers = _ResultBlock(found, replace(self, predictor=None))
        arrays = {name: COLUMNS[name].values(answers).ravel() for name in names}
        return arrays, {"statuses": np.bincount(found.status, minlength=256)}

    def for_queries(self, queries: Dataset) -> "ResultBuilder":
        """The builder of the same result for these queries. It compares with their truth, if they have it."""
        if (predictor := self.predictor) is not None and (role := predictor.outcomes.role) in queries.columns:
            predictor = replace(predictor, truth=Truth.beside(predictor.outcomes, Outcomes.of(queries, role)))
        return replace(self, queries=queries, predictor=predictor)

    def arrays(self, found: Neighbors) -> dict[str, Array]:
        """The block's rows of each array."""
        return self._rows(found)[0]

    def _rows(self, found: Neighbors) -> tuple[dict[str, Array], Answers]:
        # To dedup, a row whose list is empty has an answer: it is kept.
        if not self.includes_self and self.purpose != "dedup":
            found = without_empty_lists(found)
        answers, arrays = _ResultBlock(found, self), {}
        for name, (_, dtype) in self.columns.items():
            column = COLUMNS[name]
            gap = gap_of(dtype) if column.gap is None else column.gap
            arrays[name] = with_gaps(column.values(answers), answers.usable, gap)
        if self.purpose == "dedup":
            arrays["keep"] = arrays["keep"] & ~np.isin(found.status, (DELETED, MASKED))
        return arrays, answers

    def answer(self, found: Neighbors, chunk_rows: int) -> tuple[dict[str, Array], Tally]:
        """The block's rows of each array, and its share of the counts."""
        arrays, answers = self._rows(found)
        tally = {"statuses": np.bincount(answers.status_codes, minlength=256)}
        if self.purpose == "dedup":
            tally["duplicates"] = (found.indices >= 0).sum()
        if self.purpose == "outliers":
            tally["outliers"] = np.array([(arrays["score"] > OUTLIER_SCORE).sum()])
        if self.unusual_distance is not None:
            is_unusual = answers.mean_distance > self.unusual_distance
            tally["unusual"] = np.array([is_unusual.sum(), len(is_unusual)])
        if self.predictor is not None and self.predictor.truth is not None:
            tally |= compare_with_truth(answers, chunk_rows)
        if self.predictor is not None and self.predictor.coverage is not None:
            tally |= count_coverage(answers, chunk_rows)
        return arrays, tally


def without_empty_lists(found: Neighbors) -> Neighbors:
    """Marks as unanswered the queries that no row may be a neighbor of."""
    if (has_any := found.indices[:, 0] >= 0).all():
        return found
    status = found.status.copy()
    status[np.flatnonzero(status == 0)[~has_any]] = NO_NEIGHBOR
    looked_up = {role: values[has_any] for role, values in found.looked_up.items()}
    return Neighbors(found.rows, status, found.distances[has_any], found.indices[has_any], looked_up)


class _ResultBlock(Answers):
    """The `Block` that the columns take their values from: the answers, and what the datasets add."""

    def __init__(self, found: Neighbors, builder: ResultBuilder) -> None:
        super().__init__(found, builder.predictor)
        self._builder = builder
        if builder.includes_self:
            self.indices = np.column_stack([found.rows[self.usable], found.indices])
            self.distances = np.column_stack([np.zeros(len(found.distances)), found.distances])

    @cached_property
    def ids(self) -> Array:
        return take(self._builder.queries.columns["id"], self.found.rows)

    @cached_property
    def neighbor_ids(self) -> Array:
        named = self.found.values_in(self._builder.training, "id")
        return np.column_stack([self.ids[self.usable], named]) if self._builder.includes_self else named

    @cached_property
    def outlier_factor(self) -> Array:
        own = take(self._builder.queries.columns[REACH], self.found.rows[self.usable])
        with np.errstate(over="ignore"):
            return (
                ordered_sum(own[:, None] / self.found.values_in(self._builder.training, REACH))
                / self._builder.k
            )

    @cached_property
    def folds(self) -> Array:
        assert self._builder.fold_of is not None
        return self._builder.fold_of(self.found.rows)

    @cached_property
    def statuses(self) -> Array:
        return status_texts(self._builder.queries, self.status_codes)
