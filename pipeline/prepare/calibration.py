"""The calibration of `--coverage`: a sample of the training rows, each predicted from the others."""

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

# With so many, a coverage of 0.9 has a standard error of a third of a point.
_SAMPLED_ROWS = 8000
_READ_AT_ONCE = 2**18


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
    chunk_rows = result_chunk_rows(len(sample), training.stored_row_values, 16 * k)
    columns: ArrayTypes = {"mean": ((), FLOAT), "misfit": ((2,), FLOAT)}
    return question, Sink(columns, chunk_rows, 192 * k, bind(_misfits, predictor), [predictor.outcomes.role])


def _misfits(predictor: Predictor, found: Neighbors) -> tuple[dict[str, Array], Tally]:
    found = without_empty_lists(found)
    columns = zip(("mean", "misfit"), predictor.misfits(found), strict=True)
    return {name: with_gaps(values, found.status == 0, np.nan) for name, values in columns}, {}


def calibrate(
    engine: Engine, question: Question, sink: Sink, folder: Folder, *, by_class: bool
) -> tuple[Calibration, Array | None]:
    """Run a `calibration_search`. Where every other row may be a neighbor, it gives the typical distances
    too."""
    view, has_typical = question.queries, question.among is None and question.training.mask is None
    rows = _sample(question.training)
    rows = np.union1d(rows, typical_rows(view)) if has_typical else rows
    if view.groups is not None:
        view = replace(view, groups=group_numbers(engine, [view.dataset], folder)[0])
    question = replace(question, queries=view, query_rows=Listed(rows), training=view.selected())
    found = search_sample(engine, question, sink, folder, "calibrating")
    has_neighbors = ~np.isnan(found["mean"])
    first, second = found["misfit"][has_neighbors].T
    calibration = (
        Calibration(np.sort(first + 1j * second)) if by_class else Calibration.of_targets(first, second)
    )
    typical = found["mean"][has_neighbors & np.isin(rows, typical_rows(view))]
    return calibration, np.sort(typical) if has_typical else None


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
