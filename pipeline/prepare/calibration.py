"""The calibration of `--coverage`: a sample of the training rows, each predicted from the others.

A row that has a copy, which is any other at distance 0, stands only for the queries that have one too. The
other queries need rows that are predicted without their copies, and those take a deeper search.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial as bind

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.predict.answers import Predictor
from tileknn.pipeline.predict.coverage import Calibration
from tileknn.pipeline.predict.result_rows import without_empty_lists
from tileknn.pipeline.prepare.groups import group_numbers
from tileknn.pipeline.prepare.typical_distances import search_sample, typical_rows
from tileknn.pipeline.query_rows import Listed
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import ArrayTypes, Sink, with_gaps
from tileknn.pipeline.search.sizes import result_chunk_rows
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, ranges
from tileknn.storage.store.model import ModelIndexes
from tileknn.storage.store.result_columns import FLOAT
from tileknn.storage.workspace.folder import Folder

_Scored = tuple[dict[str, Array], Tally]

# With so many, a coverage of 0.9 has a standard error of a third of a point.
_SAMPLED_ROWS = 8000
_READ_AT_ONCE = 2**18
_DEPTHS = 32, 4096  # The copies that each further search looks past. A row with more is not scored alone.
_LEAST_DISTINCT = 400


def calibration_search(
    training: View, k: int, among: str | None, predictor: Predictor, indexes: ModelIndexes
) -> tuple[Question, Sink]:
    """The search of a sample as large as it may be. Rows of one group do not predict each other, unless the
    job is to predict `among` those."""
    groups = training.dataset.columns.get("group")
    training, among = replace(training, groups=groups), among or (None if groups is None else "other_groups")
    sample = Listed(np.union1d(spread_sample(len(training.dataset), _SAMPLED_ROWS), typical_rows(training)))
    question = Question(
        training, sample, training.selected(), k, among=among, exclude_self=True, indexes=indexes
    )
    return question, _sink(question, predictor, bind(_misfits, predictor))


def _sink(question: Question, predictor: Predictor, misfits: Callable[[Neighbors], _Scored]) -> Sink:
    k = question.k
    assert k is not None
    chunk_rows = result_chunk_rows(len(question), question.training.stored_row_values, 16 * k)
    columns: ArrayTypes = {"mean": ((), FLOAT), "misfit": ((2,), FLOAT), "copy": ((), np.dtype(np.int64))}
    return Sink(columns, chunk_rows, 192 * k, misfits, [predictor.outcomes.role])


def _misfits(predictor: Predictor, found: Neighbors) -> _Scored:
    """Each row's mean distance and misfit, or NaN; and the first of its copies, or -1."""
    found = without_empty_lists(found)
    usable, columns = found.status == 0, zip(("mean", "misfit"), predictor.misfits(found), strict=True)
    copies = with_gaps(np.where(found.distances[:, 0] == 0, found.indices[:, 0], -1), usable, -1)
    return {name: with_gaps(values, usable, np.nan) for name, values in columns} | {"copy": copies}, {}


def _misfits_past_copies(predictor: Predictor, k: int, found: Neighbors) -> _Scored:
    """The same from the k neighbors that follow a row's copies, unless its list was cut off before those."""
    places = (found.distances == 0).sum(axis=1)[:, None] + np.arange(k)
    last = found.indices.shape[1] - 1
    is_there = (places <= last) & ((places[:, -1] <= last) | (found.indices[:, last] < 0))[:, None]

    def taken(values: Array) -> Array:
        return np.take_along_axis(values, places.clip(max=last), axis=1)

    distances = np.where(is_there, taken(found.distances), np.nan)
    indices = np.where(is_there, taken(found.indices), -1)
    return _misfits(predictor, Neighbors(found.rows, found.status, distances, indices))


def calibrate(
    engine: Engine, question: Question, predictor: Predictor, folder: Folder
) -> tuple[Calibration, Array | None]:
    """Run the question of a `calibration_search`. Where every other row may be a neighbor, it gives the
    typical distances too."""
    view, has_typical = question.queries, question.among is None and question.training.mask is None
    rows = _sample(question.training)
    rows = np.union1d(rows, typical_rows(view)) if has_typical else rows
    if view.groups is not None:
        view = replace(view, groups=group_numbers(engine, [view.dataset], folder)[0])
    question = replace(question, queries=view, query_rows=Listed(rows), training=view.selected())
    sink = _sink(question, predictor, bind(_misfits, predictor))
    found = search_sample(engine, question, sink, folder, "calibrating")
    has_neighbors, has_copy = ~np.isnan(found["mean"]), found["copy"] >= 0
    has_copy &= view.metric.name != "ip"  # There, 0 is the distance of rows at right angles.
    is_single = has_neighbors & ~has_copy
    firsts = _firsts(rows[has_copy], found["copy"][has_copy], int(is_single.sum()))
    alone = [found["misfit"][is_single], *_scored_alone(engine, question, predictor, firsts, folder)]
    calibration = Calibration.of(
        np.concatenate(alone),
        found["misfit"][has_copy],
        int(has_neighbors.sum()),
        by_class=predictor.outcomes.classes is not None,
    )
    typical = found["mean"][has_neighbors & np.isin(rows, typical_rows(view))]
    return calibration, np.sort(typical) if has_typical else None


def _firsts(rows: Array, copies: Array, singles: int) -> Array:
    """The sampled rows that come before all their copies, so that a row counts once however often it is
    repeated. If those and the `singles` are few, the first copies of other sampled rows are added."""
    firsts = rows[rows < copies]
    others = np.setdiff1d(copies[copies < rows], rows)
    if (lacking := _LEAST_DISTINCT - singles - len(firsts)) <= 0:
        return np.asarray(firsts)
    return np.union1d(firsts, others[spread_sample(len(others), lacking)])


def _scored_alone(
    engine: Engine, question: Question, predictor: Predictor, rows: Array, folder: Folder
) -> Iterator[Array]:
    """The misfits of these rows when their copies are no neighbors, in parts."""
    assert question.k is not None
    misfits, most = bind(_misfits_past_copies, predictor, question.k), len(question.training.dataset)
    for depth in _DEPTHS:
        if len(rows):
            # Within a radius, a list may be shorter than k, as it is where the rows run out.
            k = min(question.k + depth, most)
            deeper = replace(question, query_rows=Listed(rows), k=k, radius=sys.float_info.max)
            sink = _sink(deeper, predictor, misfits)
            found = search_sample(engine, deeper, sink, folder / f"past-{depth}", "calibrating")
            is_scored = ~np.isnan(found["mean"])
            yield found["misfit"][is_scored]
            rows = rows[~is_scored]


def _sample(view: View) -> Array:
    """An even sample of the view's rows that are not known to be bad or deleted, however few those are."""

    def good(start: int, stop: int) -> Array:
        rows = view.positions(start, stop)
        return np.asarray(rows[view.dataset.status_codes(start, stop)[rows - start] == 0])

    parts = ranges(0, len(view.dataset), _READ_AT_ONCE)
    before = np.cumsum([0, *(len(good(*part)) for part in parts)])
    ranks = spread_sample(int(before[-1]), _SAMPLED_ROWS)
    by_part = zip(parts, np.split(ranks, np.searchsorted(ranks, before[1:-1])), before, strict=False)
    return np.concatenate([good(*part)[own - first] for part, own, first in by_part])
