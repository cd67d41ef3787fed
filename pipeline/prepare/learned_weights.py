"""`--column-weights auto`: draw a sample, learn weights from it, and keep them if they win on other rows."""

import math
from dataclasses import replace
from functools import partial as bind

import numpy as np

from tileknn.pipeline.encoding import Encoding
from tileknn.pipeline.kernels.hashing import row_hashes
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.ordered_math import exp_negative, ordered_sum
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.prepare.column_weights import rounded, stored_columns
from tileknn.pipeline.prepare.groups import group_hashes
from tileknn.pipeline.prepare.reduce import Passes, Sums, pass_bytes
from tileknn.pipeline.prepare.weight_descent import LabeledRows, descent_bytes, errors, learned_logs, total
from tileknn.pipeline.scrambling import scramble
from tileknn.pipeline.screening import lacks_direction
from tileknn.pipeline.search.sizes import column_bytes
from tileknn.pipeline.slab import Slab
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, take
from tileknn.storage.sparse_matrix import dense

MOST_COLUMNS = 2**12
_MOST_ROWS, _MOST_VALUES = 2**14, 2**21
_LEAST_ROWS, _LEAST_GROUPS = 30, 12  # With fewer, nothing is learned, or the groups are not heeded.
_SEED = 2**40  # Another than that of any folds, which would otherwise go with the sample.
_FOLDS, _STANDARD_ERRORS = 3, 1.5


def _as_planned(view: View) -> View:
    """The view before anything is fitted to it. Sizes go by that, so a run needs what was planned."""
    return replace(view, transform=None, encoding=view.encoding and Encoding.of(view.dataset.layout))


def _sample_rows(view: View) -> int:
    return min(_MOST_ROWS, _MOST_VALUES // _as_planned(view).encoded_width)


def sample_bytes(view: View) -> int:
    """The size of the sample as it is drawn."""
    return min(len(view.dataset), _sample_rows(view)) * 8 * (view.dataset.layout.width + 3)


def task_bytes(view: View, metric: Metric) -> int:
    view, rows = _as_planned(view), min(len(view.dataset), _sample_rows(view))
    drawing = pass_bytes(view, sample_bytes(view)) + column_bytes(view.dataset)
    return max(drawing, descent_bytes(rows, view.encoded_width, metric))


def learn(passes: Passes, view: View, usable_rows: int, outcome: str, metric: Metric) -> Array:
    """A weight for each column that the view's transform takes, to follow what that does so far."""
    assert view.transform is not None
    selected, features = view.transform.selected, stored_columns(view)
    _, firsts, owners = np.unique(features[selected], return_index=True, return_inverse=True)
    owners = firsts.argsort().argsort()[owners]  # In the order of the columns, where categories come last.
    sample = _sample(passes, view, usable_rows, outcome, metric, owners)
    if (
        sample is None
        or (learned := _weights_if_better(passes, sample, metric, task_bytes(view, metric))) is None
    ):
        return np.ones(len(selected))
    weights = np.zeros(view.dataset.layout.width)
    weights[features[selected]] = learned[owners]
    return weights[features]


def _sample(
    passes: Passes, view: View, usable_rows: int, outcome: str, metric: Metric, owners: Array
) -> LabeledRows | None:
    """The rows whose positions have the lowest hashes, from one pass. None if they can teach nothing."""
    assert view.transform is not None
    size, stored = _sample_rows(view), replace(view, encoding=None, transform=None)
    draw = bind(_draw, Outcomes.of(view.dataset, outcome), view, min(2**64 - 1, 2**64 * size // usable_rows))
    drawn = passes.reduce("sample", stored, draw, _joined, sample_bytes(view))
    order = np.argsort(drawn["hashes"])[:size]
    rows = drawn["rows"][order]
    rows = dense(view.transform.apply(rows if view.encoding is None else view.encoding.apply(rows)))
    if metric.definition.unit_rows:
        is_usable = ~lacks_direction(rows, metric)
        order, rows = order[is_usable], rows[is_usable]
    outcomes = drawn["outcomes"][order]
    if len(rows) < _LEAST_ROWS or not owners.any() or (outcomes == outcomes[0]).all():
        return None
    if outcome == "target":
        outcomes = outcomes.astype(np.float64) / np.abs(outcomes.astype(np.float64)).max()
    groups = _numbered(drawn["groups"][order]) if "group" in view.dataset.columns else None
    if groups is None:  # A row that is predicted from its own copy makes any weights look good.
        groups = _numbered(rows)
    return LabeledRows(rows, owners, outcomes, np.arange(len(rows)) if groups is None else groups)


def _numbered(values: Array) -> Array | None:
    """A number for each distinct value or row, or None if those are too few for folds. They are numbered as
    they first appear, so that the folds do not depend on how groups are spelled."""
    keys = values if values.ndim == 1 else row_hashes(np.ascontiguousarray(values))
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[numbers] if len(firsts) >= _LEAST_GROUPS else None


def _draw(outcomes: Outcomes, view: View, highest: int, slab: Slab) -> Sums:
    """The slab's rows whose positions hash to at most `highest`, with their outcomes and groups."""
    hashes = scramble(slab.usable_rows, _SEED)
    is_drawn = hashes <= np.uint64(highest)
    rows, groups = slab.usable_rows[is_drawn], view.dataset.columns.get("group")
    return {
        "hashes": hashes[is_drawn],
        "rows": slab.array[is_drawn].astype(np.float64),
        "outcomes": outcomes.at(rows),
        "groups": hashes[is_drawn] if groups is None else group_hashes(take(groups, rows)),
    }


def _joined(first: Sums, second: Sums) -> Sums:
    return {name: np.concatenate([first[name], second[name]]) for name in first}


def _weights_if_better(passes: Passes, sample: LabeledRows, metric: Metric, task_bytes: int) -> Array | None:
    """The geometric mean of the folds' weights, if those clearly beat equal weights on the rows held out."""
    passes.engine.observer.begin("learning weights", _FOLDS)
    tasks = (bind(_try_fold, sample, metric, fold) for fold in range(_FOLDS))
    fold_logs, fold_gains = zip(*passes.engine.map(tasks, task_bytes, [1] * _FOLDS), strict=True)
    logs, gains = np.column_stack(fold_logs), np.concatenate(fold_gains)
    mean = total(gains) / len(gains)
    standard_error = math.sqrt(total((gains - mean) * (gains - mean)) / (len(gains) - 1) / len(gains))
    if not mean > _STANDARD_ERRORS * standard_error:
        return None
    logs, variances = ordered_sum(logs) / _FOLDS, sample.variances()
    logs = np.where(variances > 0, logs, logs.min())  # Nothing speaks for a column that never varies.
    weights = exp_negative(logs.max() - logs)
    # The rows keep their total variance, so distances stay about as large.
    return rounded(weights * math.sqrt(total(variances) / (total(variances * weights * weights) or 1)))


def _try_fold(sample: LabeledRows, metric: Metric, fold: int) -> tuple[Array, Array]:
    """The logarithms of the weights that are learned without a fold, and for each group of that fold, how
    much less they err than equal weights."""
    is_held_out = sample.groups % _FOLDS == fold
    known, held_out = sample.take(~is_held_out), sample.take(is_held_out)
    logs = learned_logs(known, metric)
    equal, weights = np.ones(len(logs)), exp_negative(logs.max() - logs)
    gains = errors(known, held_out, equal, metric) - errors(known, held_out, weights, metric)
    return logs, np.bincount(held_out.groups // _FOLDS, gains)
