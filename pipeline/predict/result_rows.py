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
from tileknn.pipeline.predict.coverage import MOST_LISTED_CLASSES, ClassMisfits, Coverage, spreads
from tileknn.pipeline.predict.scores import (
    MAX_CONFUSION_CLASSES,
    constant_errors,
    count_classes,
    count_pairs,
    sum_errors,
    sum_exactly,
)
from tileknn.pipeline.predict.vote import Votes, Voting
from tileknn.pipeline.search.question import Neighbors
from tileknn.pipeline.search.sink import ArrayTypes, Sink, neighbor_columns, with_gaps
from tileknn.pipeline.search.sizes import result_chunk_rows
from tileknn.pipeline.view import NO_NEIGHBOR, SPLIT_VOTE, TOO_FAR, status_texts
from tileknn.storage.rows import Array, take
from tileknn.storage.sparse_rows import nonzeros_of
from tileknn.storage.store.chunks import TEXT, chunk_rows_for, row_bytes
from tileknn.storage.store.dataset import DELETED, Dataset
from tileknn.storage.store.lists import filled
from tileknn.storage.store.result_columns import COLUMNS, Contents, Purpose, gap_of

REACH = "reach"  # For `outliers`, a column of the training rows and of the queries: their inverse density.
OUTLIER_SCORE = 1.5  # Rows that score higher are counted as outliers, as scikit-learn's are.
_NUMBER_CHARACTERS = 20  # Of a label that is a number.
_DEDUP_ROW_BYTES = 512  # With three short texts.


def mean_distance(distances: Array) -> Array:
    """Each query's mean distance to the neighbors that it has; NaN if it has none."""
    if not np.isnan(distances[:, -1]).any():
        return ordered_sum(distances / distances.shape[1])
    counts = np.count_nonzero(~np.isnan(distances), axis=1)
    return np.where(counts > 0, ordered_sum(np.nan_to_num(distances) / counts.clip(min=1)[:, None]), np.nan)


@dataclass(frozen=True)
class Predictor:
    """How neighbors become a prediction, and what that is compared with."""

    outcomes: Outcomes
    voting: Voting
    truth: Truth | None = None
    proba: bool = False
    min_confidence: float | None = None
    max_distance: float | None = None  # Of the mean distance to the neighbors.
    baseline: float | None = None  # The one answer that the predictions are compared with.
    coverage: Coverage | None = None

    def column(self, name: str, distances: Array, indices: Array) -> Array:
        """A column of the vote, such as `prediction`, for queries that all have their neighbors."""
        found = Neighbors(np.arange(len(indices)), np.zeros(len(indices), np.uint8), distances, indices)
        return COLUMNS[name].values(_Answers(found, self))

    def misfits(self, found: Neighbors) -> tuple[Array, Array]:
        """For training rows as queries: their mean distances, and the two parts of their conformal scores."""
        answers = _Answers(found, self)
        return answers.mean_distance, answers.misfits(self.outcomes.at(found.rows[answers.usable]))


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
        answers = _Answers(found, None, self)
        arrays = {name: COLUMNS[name].values(answers).ravel() for name in names}
        return arrays, {"statuses": np.bincount(found.status, minlength=256)}

    def answer(self, found: Neighbors, chunk_rows: int) -> tuple[dict[str, Array], Tally]:
        """The block's rows of each array, and its share of the counts. To dedup, a row that is kept is one
        whose list is empty."""
        if not self.includes_self and self.purpose != "dedup":
            found = without_empty_lists(found)
        answers, arrays = _Answers(found, self.predictor, self), {}
        for name, (_, dtype) in self.columns.items():
            column = COLUMNS[name]
            gap = gap_of(dtype) if column.gap is None else column.gap
            arrays[name] = with_gaps(column.values(answers), answers.usable, gap)
        tally = {"statuses": np.bincount(answers.status_codes, minlength=256)}
        if self.purpose == "dedup":
            arrays["keep"] = arrays["keep"] & (found.status != DELETED)
            tally["duplicates"] = (found.indices >= 0).sum()
        if self.purpose == "outliers":
            tally["outliers"] = np.array([(arrays["score"] > OUTLIER_SCORE).sum()])
        if self.unusual_distance is not None:
            is_unusual = answers.mean_distance > self.unusual_distance
            tally["unusual"] = np.array([is_unusual.sum(), len(is_unusual)])
        if self.predictor is not None and self.predictor.truth is not None:
            tally |= answers.compare_with_truth(chunk_rows)
        if self.predictor is not None and self.predictor.coverage is not None:
            tally |= answers.count_coverage(chunk_rows)
        return arrays, tally


def without_empty_lists(found: Neighbors) -> Neighbors:
    """Marks as unanswered the queries that no row may be a neighbor of."""
    if (has_any := found.indices[:, 0] >= 0).all():
        return found
    status = found.status.copy()
    status[np.flatnonzero(status == 0)[~has_any]] = NO_NEIGHBOR
    looked_up = {role: values[has_any] for role, values in found.looked_up.items()}
    return Neighbors(found.rows, status, found.distances[has_any], found.indices[has_any], looked_up)


class _Answers:
    """The `Block` that the columns take their values from. Each is worked out on first use."""

    def __init__(
        self, found: Neighbors, predictor: Predictor | None, builder: ResultBuilder | None = None
    ) -> None:
        self._found, self._given_predictor, self._given_builder = found, predictor, builder
        self.usable, self.indices, self.distances = found.status == 0, found.indices, found.distances
        if builder is not None and builder.includes_self:
            self.indices = np.column_stack([found.rows[self.usable], found.indices])
            self.distances = np.column_stack([np.zeros(len(found.distances)), found.distances])

    @property
    def _builder(self) -> ResultBuilder:
        assert self._given_builder is not None
        return self._given_builder

    @property
    def _predictor(self) -> Predictor:
        assert self._given_predictor is not None
        return self._given_predictor

    @property
    def _truth(self) -> Truth:
        assert self._predictor.truth is not None
        return self._predictor.truth

    @property
    def _coverage(self) -> Coverage:
        assert self._predictor.coverage is not None
        return self._predictor.coverage

    @cached_property
    def ids(self) -> Array:
        return take(self._builder.queries.columns["id"], self._found.rows)

    @cached_property
    def neighbor_ids(self) -> Array:
        named = self._found.values_in(self._builder.training, "id")
        return np.column_stack([self.ids[self.usable], named]) if self._builder.includes_self else named

    @cached_property
    def mean_distance(self) -> Array:
        return mean_distance(self._found.distances)

    @cached_property
    def outlier_factor(self) -> Array:
        own = take(self._builder.queries.columns[REACH], self._found.rows[self.usable])
        with np.errstate(over="ignore"):
            return (
                ordered_sum(own[:, None] / self._found.values_in(self._builder.training, REACH))
                / self._builder.k
            )

    @cached_property
    def folds(self) -> Array:
        assert self._builder.fold_of is not None
        return self._builder.fold_of(self._found.rows)

    @cached_property
    def _voted_for(self) -> Array:
        """Each neighbor's class rank or target."""
        return self._predictor.outcomes.at(filled(self.indices), self._found.looked_up)

    @cached_property
    def _votes(self) -> Votes:
        return self._predictor.voting.vote(self.distances, self._voted_for)

    @cached_property
    def neighbor_outcomes(self) -> Array:
        return self._predictor.outcomes.labels(self._voted_for)

    @cached_property
    def neighbor_shares(self) -> Array:
        return self._predictor.voting.neighbor_shares(self.distances, self._voted_for)

    @cached_property
    def confidence(self) -> Array:
        return self._votes.confidence

    @cached_property
    def class_shares(self) -> Array:
        assert self._predictor.outcomes.classes is not None
        return self._votes.by_class(self._voted_for, len(self._predictor.outcomes.classes))

    @cached_property
    def _spreads(self) -> Array:
        return spreads(self._voted_for, self.neighbor_shares, self._votes.prediction)

    @cached_property
    def _class_scores(self) -> ClassMisfits:
        assert self._votes.shares is not None
        return ClassMisfits.of(self._voted_for, self._votes.shares, self.distances, self.mean_distance)

    @cached_property
    def interval(self) -> tuple[Array, Array]:
        return self._coverage.interval(self._votes.prediction, self._spreads)

    @cached_property
    def sets(self) -> tuple[Array, Array]:
        assert self._predictor.outcomes.classes is not None
        return self._coverage.sets(self._class_scores, self._predictor.outcomes.classes)

    def misfits(self, true: Array) -> Array:
        """For each row's true class, the two parts of its score. For its target, the error and the spread."""
        if self._predictor.outcomes.classes is not None:
            scores = self._class_scores.at(true)
            return np.column_stack([scores.real, scores.imag])
        with np.errstate(over="ignore"):
            return np.column_stack([np.abs(true - self._votes.prediction), self._spreads])

    def count_coverage(self, chunk_rows: int) -> Tally:
        """The block's intervals or sets: how many, how many are empty, their size, and how many hold the
        truth. Those of withheld predictions count too, as they did in the calibration."""
        classes = self._predictor.outcomes.classes
        # Half a width cannot overflow.
        sizes = self.interval[1] / 2 - self.interval[0] / 2 if classes is None else self.sets[1]
        tally = {"answers": np.array([len(sizes), (sizes == 0).sum()])}
        tally["answer_sizes"] = sum_exactly(with_gaps(sizes, self.usable, 0), chunk_rows)
        if self._predictor.truth is None:
            return tally
        true = self._true[self.usable]
        if classes is None:
            known, held = ~np.isnan(true), (self.interval[0] <= true) & (true <= self.interval[1])
        else:
            ranks = self._truth.shared_rank[true]
            known, held = (
                true >= 0,
                (ranks < len(classes)) & (self._class_scores.at(ranks) <= self._coverage.limit),
            )
        return tally | {"covered": np.array([known.sum(), (known & held).sum()])}

    @cached_property
    def status_codes(self) -> Array:
        """The search's status codes, with those of the predictions that are withheld."""
        codes, places = self._found.status.copy(), np.flatnonzero(self.usable)
        if (predictor := self._given_predictor) is None:
            return codes
        if predictor.min_confidence is not None:
            codes[places[self.confidence < predictor.min_confidence]] = SPLIT_VOTE
        if predictor.max_distance is not None:
            codes[places[self.mean_distance > predictor.max_distance]] = TOO_FAR
        return codes

    @cached_property
    def statuses(self) -> Array:
        return status_texts(self._builder.queries, self.status_codes)

    @cached_property
    def _predicted(self) -> Array:
        """Each query's class rank or number, whether it is withheld or not."""
        return with_gaps(self._votes.prediction, self.usable, self._predictor.outcomes.nothing)

    @cached_property
    def prediction(self) -> Array:
        outcomes = self._predictor.outcomes
        return outcomes.labels(np.where(self.status_codes == 0, self._predicted, outcomes.nothing))

    @cached_property
    def _true(self) -> Array:
        """Each query's own target, or the rank of its class among the queries' classes."""
        return self._truth.outcomes.at(self._found.rows)

    @cached_property
    def truth(self) -> Array:
        return self._truth.outcomes.labels(self._true)

    @cached_property
    def correct(self) -> Array:
        true = self._truth.shared_rank[self._true]
        return np.where((self.status_codes == 0) & (true >= 0), true == self._predicted, -1).astype(np.int8)

    def compare_with_truth(self, chunk_rows: int) -> Tally:
        """The block's share of the counts and sums from which the scores come."""
        truth, true, predicted, usable = self._truth, self._true, self._predicted, self.usable
        known = ~np.isnan(true) if truth.outcomes.classes is None else true >= 0
        judged = known & (self.status_codes == 0)
        is_bad = ~usable & ~np.isin(self._found.status, (NO_NEIGHBOR, DELETED))
        tally = {"unscored": np.array([(is_bad | (known & ~judged)).sum()])}
        tally["copies"] = np.array([((self.distances[:, 0] == 0) & judged[usable]).sum()])
        if truth.outcomes.classes is None:
            if (baseline := self._predictor.baseline) is not None:
                tally["baseline_errors"] = constant_errors(true, baseline, judged, chunk_rows)
            return tally | {
                "errors": sum_errors(true, predicted, judged, chunk_rows),
                "withheld_errors": sum_errors(true, predicted, usable & known & ~judged, chunk_rows),
            }
        pairs = truth.shared_rank[true[judged]], predicted[judged], len(truth.names)
        tally["classes"] = count_classes(*pairs)
        return tally if len(truth.names) > MAX_CONFUSION_CLASSES else tally | {"pairs": count_pairs(*pairs)}
