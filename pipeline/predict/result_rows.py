"""From a block's neighbors to its rows of the result."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.ordered_math import ordered_sum
from tileknn.pipeline.outcomes import Outcomes, Truth
from tileknn.pipeline.predict.baseline import constant_errors
from tileknn.pipeline.predict.scores import MAX_CONFUSION_CLASSES, count_classes, count_pairs, sum_errors
from tileknn.pipeline.predict.vote import Voting
from tileknn.pipeline.search.plan import result_chunk_rows
from tileknn.pipeline.search.tasks import Neighbors
from tileknn.pipeline.view import NO_NEIGHBOR, SPLIT_VOTE, TOO_FAR, status_texts
from tileknn.storage.rows import Array, WritableRows, take
from tileknn.storage.sparse_rows import nonzeros_of
from tileknn.storage.store.chunks import TEXT, row_bytes
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.lists import filled, no_neighbor
from tileknn.storage.workspace.folder import Folder

ArrayTypes = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # Name → a row's shape and its dtype.
_FLOAT, _INTEGER = np.dtype(np.float64), np.dtype(np.int64)


def neighbor_columns(k: int) -> ArrayTypes:
    return {"indices": ((k,), _INTEGER), "distances": ((k,), _FLOAT)}


def make_arrays(folder: Folder, columns: ArrayTypes, rows: int, chunk_rows: int) -> dict[str, WritableRows]:
    return {
        name: folder.array(name, (rows, *shape), dtype, chunk_rows)
        for name, (shape, dtype) in columns.items()
    }


def with_gaps(values: Array, present: Array, gap: Any) -> Array:
    """`values` at the places marked `present`, and `gap` elsewhere."""
    if len(values) == len(present):
        return values
    spread = np.full((len(present), *values.shape[1:]), gap, values.dtype)
    spread[present] = values
    return spread


def mean_distance(distances: Array) -> Array:
    """Over the neighbors that a list has; NaN for none."""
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

    def columns(self) -> ArrayTypes:
        k = self.k + self.includes_self
        columns = neighbor_columns(k) | {"status": ((), TEXT)}
        if "id" in self.queries.columns:
            columns["id"] = ((), self.queries.columns["id"].dtype)
        if "id" in self.training.columns:
            columns["neighbor_id"] = ((k,), self.training.columns["id"].dtype)
        if (predictor := self.predictor) is not None:
            classes = predictor.outcomes.classes
            columns |= {
                "prediction": ((), _FLOAT if classes is None else classes.dtype),
                "confidence": ((), _FLOAT),
            }
            if predictor.proba and classes is not None:
                columns["proba"] = ((len(classes),), _FLOAT)
            if predictor.truth is not None:
                true_classes = predictor.truth.outcomes.classes
                columns["truth"] = ((), _FLOAT if true_classes is None else true_classes.dtype)
                if classes is not None:
                    columns["correct"] = ((), np.dtype(np.int8))
        return columns

    @property
    def neighbor_roles(self) -> list[str]:
        """The training set's columns that are looked up for each neighbor."""
        roles = ["id"] if "id" in self.training.columns else []
        return roles if self.predictor is None else [*roles, self.predictor.outcomes.role]

    @property
    def longest_text(self) -> int:
        return max(self.queries.longest_text, self.training.longest_text)

    @property
    def stored_row_bytes(self) -> int:
        columns = self.columns().values()
        texts = sum(math.prod(shape) for shape, dtype in columns if dtype == TEXT)
        return sum(row_bytes(shape, dtype) for shape, dtype in columns) + texts * 2 * self.longest_text

    @property
    def row_bytes(self) -> int:
        """The result, a copy, and the temporaries of the merge, the lookups and the vote."""
        return 2 * self.stored_row_bytes + 96 * self.k

    def chunk_rows(self, rows: int) -> int:
        features = self.queries.features
        values = features.shape[1] if self.fills_queries else nonzeros_of(features).allowance
        return result_chunk_rows(rows, values, self.stored_row_bytes)

    def answer(self, found: Neighbors, chunk_rows: int) -> tuple[dict[str, Array], Tally]:
        found = found if self.includes_self else _without_empty_lists(found)
        usable, status = found.status == 0, found.status.copy()
        columns = {
            "indices": with_gaps(found.indices, usable, -1),
            "distances": with_gaps(found.distances, usable, np.nan),
        }
        tally: Tally = {}
        if "id" in self.queries.columns:
            columns["id"] = take(self.queries.columns["id"], found.rows)
        if (ids := self.training.columns.get("id")) is not None:
            named = found.looked_up["id"] if "id" in found.looked_up else take(ids, filled(found.indices))
            if (found.indices[:, -1] < 0).any():
                named = np.where(found.indices < 0, no_neighbor(ids.dtype), named)
            columns["neighbor_id"] = with_gaps(named, usable, no_neighbor(ids.dtype))
        if self.includes_self:
            own: dict[str, Any] = {"indices": found.rows, "distances": 0.0, "neighbor_id": columns.get("id")}
            for name in own.keys() & columns.keys():
                first = np.where(usable, own[name], no_neighbor(columns[name].dtype))
                columns[name] = np.column_stack([first, columns[name]])
        if self.unusual_distance is not None:
            tally["unusual"] = np.array(
                [(mean_distance(found.distances) > self.unusual_distance).sum(), usable.sum()]
            )
        if self.predictor is not None:
            prediction = _predict(self.predictor, found, status, columns)
            if self.predictor.truth is not None:
                tally |= _compare_with_truth(
                    self.predictor, found, prediction, status == 0, columns, chunk_rows
                )
        columns["status"] = status_texts(self.queries, status)
        return columns, tally | {"statuses": np.bincount(status, minlength=256)}


def _without_empty_lists(found: Neighbors) -> Neighbors:
    """A query that no row may be a neighbor of has no answer."""
    if (has_any := found.indices[:, 0] >= 0).all():
        return found
    status = found.status.copy()
    status[np.flatnonzero(status == 0)[~has_any]] = NO_NEIGHBOR
    looked_up = {role: values[has_any] for role, values in found.looked_up.items()}
    return Neighbors(found.rows, status, found.distances[has_any], found.indices[has_any], looked_up)


def _predict(predictor: Predictor, found: Neighbors, status: Array, columns: dict[str, Array]) -> Array:
    """Adds to `columns`, marks the unknown in `status`, and returns ranks or numbers, withheld or not."""
    outcomes, usable = predictor.outcomes, found.status == 0
    neighbors = outcomes.at(filled(found.indices), found.looked_up)
    votes = predictor.voting.vote(found.distances, neighbors)
    places = np.flatnonzero(usable)
    if predictor.min_confidence is not None:
        status[places[votes.confidence < predictor.min_confidence]] = SPLIT_VOTE
    if predictor.max_distance is not None:
        status[places[mean_distance(found.distances) > predictor.max_distance]] = TOO_FAR
    prediction = with_gaps(votes.prediction, usable, outcomes.nothing)
    columns["prediction"] = outcomes.labels(np.where(status == 0, prediction, outcomes.nothing))
    columns["confidence"] = with_gaps(votes.confidence, usable, np.nan)
    if predictor.proba and outcomes.classes is not None:
        columns["proba"] = with_gaps(votes.by_class(neighbors, len(outcomes.classes)), usable, np.nan)
    return prediction


def _compare_with_truth(
    predictor: Predictor,
    found: Neighbors,
    prediction: Array,
    answered: Array,
    columns: dict[str, Array],
    chunk_rows: int,
) -> Tally:
    truth = predictor.truth
    assert truth is not None
    true, usable = truth.outcomes.at(found.rows), found.status == 0
    columns["truth"] = truth.outcomes.labels(true)
    known = ~np.isnan(true) if truth.outcomes.classes is None else true >= 0
    is_bad = ~usable & (found.status != NO_NEIGHBOR)
    tally = {"unscored": np.array([(is_bad | (known & ~answered)).sum()])}
    tally["copies"] = np.array([((found.distances[:, 0] == 0) & (known & answered)[usable]).sum()])
    if truth.outcomes.classes is None:
        if predictor.baseline is not None:
            tally["baseline_errors"] = constant_errors(true, predictor.baseline, answered & known, chunk_rows)
        return tally | {
            "errors": sum_errors(true, prediction, answered & known, chunk_rows),
            "withheld_errors": sum_errors(true, prediction, usable & known & ~answered, chunk_rows),
        }
    true = truth.shared_rank[true]
    judged = answered & (true >= 0)
    columns["correct"] = np.where(judged, true == prediction, -1).astype(np.int8)
    pairs = true[judged], prediction[judged], len(truth.names)
    tally["classes"] = count_classes(*pairs)
    return tally if len(truth.names) > MAX_CONFUSION_CLASSES else tally | {"pairs": count_pairs(*pairs)}


@dataclass(frozen=True)
class ResultSink:
    """Writes each block's rows into a result."""

    builder: ResultBuilder
    arrays: Mapping[str, WritableRows]
    chunk_rows: int

    @staticmethod
    def into(folder: Folder, builder: ResultBuilder, rows: int) -> "ResultSink":
        chunk_rows = builder.chunk_rows(rows)
        return ResultSink(builder, make_arrays(folder, builder.columns(), rows, chunk_rows), chunk_rows)

    @property
    def row_bytes(self) -> int:
        return self.builder.row_bytes

    def consume(self, found: Neighbors) -> tuple[dict[str, Array], Tally]:
        return self.builder.answer(found, self.chunk_rows)
