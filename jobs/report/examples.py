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
from tileknn.storage.store.dataset import OK, Dataset
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.lists import BY_NEIGHBOR, filled

NEIGHBORS_SHOWN = 5
_COLUMNS_SHOWN = 6
_CASES_AS_TABLES = 4


@dataclass
class Member:
    """A query row or one of its neighbors."""

    name: str
    outcome: Any  # Its label or target; None if unknown.
    distance: float | None = None
    picture: str | None = None
    values: list[float | str] = field(default_factory=list)


@dataclass(frozen=True)
class Case:
    """A query row, its neighbors and its answer."""

    row: Member
    neighbors: list[Member]
    status: str
    prediction: Any
    confidence: float | None


@dataclass(frozen=True)
class Examples:
    """The cases that a page shows."""

    cases: list[Case]
    columns: list[str]  # The names of each member's `values`.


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
    return _where_known(outcomes.labels(found), found >= 0 if role == "label" else ~np.isnan(found))


def stored_truth(result: ResultStore, positions: Array) -> list[Any]:
    """The rows' truth in the result; None where there is none, or where a class was not judged."""
    truth = take(result.arrays["truth"], positions)
    known = take(result.arrays["correct"], positions) >= 0 if "correct" in result.arrays else ~np.isnan(truth)
    return _where_known(truth, known)


def _where_known(values: Array, known: Array) -> list[Any]:
    return [value if is_known else None for value, is_known in zip(values.tolist(), known, strict=True)]


def examples(result: ResultStore, train: Dataset | None, query: Dataset | None, positions: Array) -> Examples:
    pixels = None if query is None else pixel_columns(result.manifest.image_shape or query.layout.image_shape)
    if pixels is None:
        positions = positions[:_CASES_AS_TABLES]
    stored = {
        name: take(result.arrays[name], positions)
        for name in ("indices", "distances", "neighbor_id", "id", "status", "prediction", "confidence")
        if name in result.arrays
    }
    stored |= {name: stored[name][:, :NEIGHBORS_SHOWN] for name in BY_NEIGHBOR if name in stored}
    rows, indices = result.manifest.first_row + positions, filled(stored["indices"])
    truth = (
        stored_truth(result, positions) if "truth" in result.arrays else known_outcomes(result, query, rows)
    )
    queries = list(map(Member, row_names(stored.get("id"), rows), truth))
    outcomes, distances = known_outcomes(result, train, indices.ravel()), stored["distances"].ravel().tolist()
    neighbors = list(map(Member, row_names(stored.get("neighbor_id"), indices), outcomes, distances))
    names: list[str] = []
    if train is not None and query is not None:
        first = np.arange(min(train.layout.width, _COLUMNS_SHOWN))
        columns = telling_columns(query.features, rows, first) if pixels is None else pixels.ravel()
        values = np.vstack(
            [fetch(query.features, rows, columns), fetch(train.features, indices.ravel(), columns)]
        )
        if pixels is None:
            layout = train.layout
            names = [
                layout.name(at) if layout.feature_names else f"column {layout.name(at)}"
                for at in columns.tolist()
            ]
            texts = hashed_texts(chain(*layout.categories.values(), *query.layout.categories.values()))
            for member, row in zip(queries + neighbors, values.tolist(), strict=True):
                member.values = [
                    _shown(layout, at, value, texts) for at, value in zip(columns.tolist(), row, strict=True)
                ]
        else:
            pictures = thumbnails(values.reshape(-1, *pixels.shape))
            for member, picture in zip(queries + neighbors, pictures, strict=True):
                member.picture = picture
    each, lengths = indices.shape[1], np.count_nonzero(stored["indices"] >= 0, axis=1)
    cases = [_case(stored, at, row, neighbors[at * each :][: lengths[at]]) for at, row in enumerate(queries)]
    return Examples(cases, names)


def _shown(layout: Layout, column: int, value: float, texts: Mapping[float, str]) -> float | str:
    """A value as the page shows it: a number, or the text of a category or a gap."""
    return category_text(value, texts) if column in layout.categories or np.isnan(value) else value


def row_names(ids: Array | None, rows: Array) -> list[str]:
    return list(map("row {}".format, rows.flat) if ids is None else map(str, ids.flat))


def _case(stored: Mapping[str, Array], place: int, row: Member, neighbors: list[Member]) -> Case:
    status = stored["status"][place]
    prediction, confidence = (
        stored[name].item(place) if name in stored else None for name in ("prediction", "confidence")
    )
    return Case(row, neighbors, status, prediction if status == OK else None, confidence)
