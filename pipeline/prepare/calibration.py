"""The calibration of `--coverage`: a sample of the training rows, each predicted from the others."""

from dataclasses import replace

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.predict.answers import Predictor
from tileknn.pipeline.predict.coverage import Calibration
from tileknn.pipeline.prepare.groups import group_numbers
from tileknn.pipeline.prepare.sample_search import SampleSearch
from tileknn.pipeline.prepare.typical_distances import typical_rows
from tileknn.pipeline.query_rows import Listed
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, ranges
from tileknn.storage.store.model import ModelIndexes
from tileknn.storage.workspace.folder import Folder

# With so many, a coverage of 0.9 has a standard error of a third of a point.
_SAMPLED_ROWS = 8000
_READ_AT_ONCE = 2**18


def calibration_search(
    training: View, k: int, among: str | None, predictor: Predictor, indexes: ModelIndexes
) -> SampleSearch:
    """The search of a sample as large as it may be. Rows of one group do not predict each other, unless the
    job is to predict `among` those."""
    groups = training.dataset.columns.get("group")
    training, among = replace(training, groups=groups), among or (None if groups is None else "other_groups")
    sample = Listed(np.union1d(spread_sample(len(training.dataset), _SAMPLED_ROWS), typical_rows(training)))
    question = Question(
        training, sample, training.selected(), k, among=among, exclude_self=True, indexes=indexes
    )
    roles = [predictor.outcomes.role]
    return SampleSearch(question, "calibrating", predictor.misfits, 3, neighbor_bytes=192, roles=roles)


def calibrate(
    engine: Engine, search: SampleSearch, folder: Folder, *, by_class: bool
) -> tuple[Calibration, Array | None]:
    """Run a `calibration_search`. Where every other row may be a neighbor, and none that is sampled for the
    typical distances has a copy, it gives those too."""
    question = search.question
    view, meets_all = question.queries, question.among is None and question.training.mask is None
    rows = _sample(question.training)
    rows = np.union1d(rows, typical_rows(view)) if meets_all else rows
    if view.groups is not None:
        view = replace(view, groups=group_numbers(engine, [view.dataset], folder)[0])
    search = replace(search, question=replace(question, queries=view, training=view.selected())).of_rows(rows)
    found = search.run(engine, folder)
    alone, copied = search.without_copies(engine, folder, found), found.values[found.has_copy]
    calibration = Calibration.of(alone[:, 1:], copied[:, 1:], len(found.rows), by_class=by_class)
    is_typical = np.isin(found.rows, typical_rows(view))
    has_typical = meets_all and not found.has_copy[is_typical].any()
    return calibration, np.sort(found.values[is_typical, 0]) if has_typical else None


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
