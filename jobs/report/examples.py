"""The notable rows, each beside its nearest neighbors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from tileknn.jobs.report.pictures import pixel_columns, thumbnails
from tileknn.jobs.report.reading import fetch, telling_columns
from tileknn.pipeline.outcomes import Outcomes
from tileknn.storage.layout import Layout
from tileknn.storage.readers.columns.categories import category_text, hashed_texts
from tileknn.storage.rows import Array, take
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.lists import BY_NEIGHBOR, filled

NEIGHBORS_SHOWN = 5
_COLUMNS_SHOWN = 6
_CASES_AS_TABLES = 4
_ANSWER = ("status", "prediction", "confidence")


@dataclass
class ShownRow:
    """A query row with its answer and its neighbors, or one of those neighbors."""

    name: str
    outcome: Any  # Its label, target or outlier score; None if unknown.
    distance: float | None = None
    picture: str | None = None
    values: list[float | str] = field(default_factory=list)
    answer: dict[str, Any] = field(default_factory=dict)  # Its status, and any prediction and confidence.
    neighbors: list["ShownRow"] = field(default_factory=list)


def outcome_role(result: ResultStore, dataset: Dataset | None) -> str:
    """Whether the page speaks of the dataset's rows by their `label` or by their `target`."""
    has_labels = result.kind == "search" and dataset is not None and "label" in dataset.columns
    return "label" if has_labels or "classes" in result.arrays else "target"


def known_outcomes(result: ResultStore, dataset: Dataset | None, rows: Array) -> list[Any]:
    """The rows' labels or targets, whichever the result is about; None where there is none."""
    if dataset is None or (role := outcome_role(result, dataset)) not in dataset.columns:
        return [None] * len(rows)
    outcomes = Outcomes.of(dataset, role)
    found = outcomes.at(rows)
    return where_known(outcomes.labels(found), found >= 0 if role == "label" else ~np.isnan(found))


def stored_truth(result: ResultStore, positions: Array) -> list[Any]:
    """The rows' truth in the result; None where there is none, or where a class was not judged."""
    truth = take(result.arrays["truth"], positions)
    known = take(result.arrays["correct"], positions) >= 0 if "correct" in result.arrays else ~np.isnan(truth)
    return where_known(truth, known)


def where_known(values: Array, known: Array) -> list[Any]:
    return [value if is_known else None for value, is_known in zip(values.tolist(), known, strict=True)]


def examples(
    result: ResultStore, train: Dataset | None, query: Dataset | None, positions: Array
) -> tuple[list[ShownRow], list[str]]:
    """The result's rows at these positions, and the names of the columns whose `values` they show."""
    if query is None or _pixels(result, query) is None:
        positions = positions[:_CASES_AS_TABLES]
    stored = {
        name: take(result.arrays[name], positions)
        for name in ("indices", "distances", "neighbor_id", "id", *_ANSWER)
        if name in result.arrays
    }
    stored |= {name: stored[name][:, :NEIGHBORS_SHOWN] for name in BY_NEIGHBOR if name in stored}
    rows, indices = result.manifest.first_row + positions, filled(stored["indices"]).ravel()
    truth = (
        stored_truth(result, positions) if "truth" in result.arrays else known_outcomes(result, query, rows)
    )
    queries = list(map(ShownRow, row_names(stored.get("id"), rows), truth))
    outcomes, distances = known_outcomes(result, train, indices), stored["distances"].ravel().tolist()
    neighbors = list(map(ShownRow, row_names(stored.get("neighbor_id"), indices), outcomes, distances))
    for at, (row, found) in enumerate(zip(queries, stored["indices"] >= 0, strict=True)):
        row.answer = {name: stored[name].item(at) for name in _ANSWER if name in stored}
        row.neighbors = neighbors[at * len(found) :][: found.sum()]
    if train is None or query is None:
        return queries, []
    return queries, show_features(result, queries + neighbors, train, query, rows, indices)


def _pixels(result: ResultStore, query: Dataset) -> Array | None:
    return pixel_columns(result.manifest.image_shape or query.layout.image_shape)


def show_features(
    result: ResultStore, shown: list[ShownRow], train: Dataset, query: Dataset, rows: Array, indices: Array
) -> list[str]:
    """Give a picture or some values to each of `shown`, which are the queries at `rows` and then the training
    rows at `indices`. Returns the names of the values' columns."""
    layout, first = train.layout, np.arange(min(train.layout.width, _COLUMNS_SHOWN))
    pixels = _pixels(result, query)
    columns = telling_columns(query.features, rows, first) if pixels is None else pixels.ravel()
    values = np.vstack([fetch(query.features, rows, columns), fetch(train.features, indices, columns)])
    if pixels is not None:
        pictures = thumbnails(values.reshape(-1, *pixels.shape))
        for row, picture in zip(shown, pictures, strict=True):
            row.picture = picture
        return []
    texts = hashed_texts(chain(*layout.categories.values(), *query.layout.categories.values()))
    for row, numbers in zip(shown, values.tolist(), strict=True):
        row.values = [_shown(layout, *cell, texts) for cell in zip(columns.tolist(), numbers, strict=True)]
    names = list(map(layout.name, columns.tolist()))
    return names if layout.feature_names else [f"column {name}" for name in names]


def row_names(ids: Array | None, rows: Array) -> list[str]:
    return list(map("row {}".format, rows.flat) if ids is None else map(str, ids.flat))


def _shown(layout: Layout, column: int, value: float, texts: Mapping[float, str]) -> float | str:
    """A stored value as the page shows it. Of a key's text, only a hash is known."""
    if column in layout.categories or np.isnan(value):
        return category_text(value, texts)
    if layout.coded.get(column) == "date":
        return str(np.datetime64(round(value * 86400), "s")).removesuffix("T00:00:00")
    return "…" if column in layout.coded else value
