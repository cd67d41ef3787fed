"""Warnings of columns that do not suit the metric: a dominant one, coordinates, or packed bits."""

from dataclasses import replace
from functools import reduce

import numpy as np

from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.prepare.features_of_metric import coordinates_hint, may_be_packed, packing_hint
from tileknn.pipeline.prepare.prepared import Prepared
from tileknn.pipeline.sampling import rows_at
from tileknn.pipeline.statistics import Statistics
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, RunRows, ranges
from tileknn.storage.wording import list_some

_DOMINANT_SHARE = 0.8
_NO_SAY = 0.1  # A column has no say if its whole range is less than this of another's deviation.
_LIKE_A_SIMILARITY = 0.6
_STRETCHES, _STRETCH_VALUES = 4, 2**14


def column_warnings(settings: Settings, prepared: Prepared, best_scale: str | None = None) -> list[str]:
    """Warn if the features are named like coordinates or look packed, or if one dominates the distance.
    `best_scale` is the scaling that has beaten another, if any has."""
    layout = prepared.training.dataset.layout
    if prepared.training.is_searched_sparse:  # The other remedies would fill the rows.
        return _similarity_hint(settings)
    if may_be_packed(metric := settings.metrics[0], layout) and not settings.every_column:
        return packing_hint(metric, _statistics(prepared).high.max())
    # For two coordinates, scaling is no remedy.
    hints = coordinates_hint(settings.metrics, layout) or _most_variance(settings, prepared, best_scale)
    return hints + _similarity_hint(settings)


def _similarity_hint(settings: Settings) -> list[str]:
    radius = settings.radius or 0
    if settings.metric[0] not in ("cosine", "correlation", "jaccard") or not _LIKE_A_SIMILARITY < radius < 1:
        return []
    return [
        f"`--radius {radius:g}` is a distance, so it takes in every row with a {settings.metric[0]} "
        f"similarity of {1 - radius:.3g} or more. For one of {radius:g}, use `--radius {1 - radius:.3g}`."
    ]


def _most_variance(settings: Settings, prepared: Prepared, best_scale: str | None) -> list[str]:
    """Where nothing is scaled, warn of a column that has most of the variance, and of those without a say."""
    layout = prepared.training.dataset.layout
    if "none" not in settings.scale or layout.width < 2 or settings.every_column or not settings.may_scale:
        return []
    if settings.column_weights is not None:  # Then each column's say is meant, or learned.
        return []
    statistics, numbers = _statistics(prepared), prepared.numbers
    deviations = statistics.std
    if not deviations[: len(numbers)].any():
        return []
    column = int(deviations[: len(numbers)].argmax())
    with np.errstate(over="ignore", under="ignore"):
        share = 1 / ((deviations / deviations[column]) ** 2).sum()
    spans = (statistics.high - statistics.low)[: len(numbers)]
    drowned = numbers[(spans > 0) & (spans < _NO_SAY * deviations[column])].tolist()
    drowned += list(layout.categories) if _NO_SAY * deviations[column] > 1 else []
    faults = []
    if share >= _DOMINANT_SHARE:
        name = layout.title(int(numbers[column]))
        faults.append(f"column {name} dominates the distance: it has {share:.0%} of the variance")
    if drowned and layout.is_table:
        names = list_some(map(layout.title, sorted(drowned)))
        faults.append(f"columns {names} have no say" if drowned[1:] else f"column {names} has no say")
    remedy = "Unless that is meant, use `--scale standard`"
    if best_scale == "none":
        remedy = "Scaling did no better. To learn which columns matter, try `--column-weights auto`"
    elif best_scale is not None:
        remedy = f"Keep `--scale {best_scale}`"
    elif prepared.training.model is not None:
        remedy = "Unless that is meant, fit the model again with `--scale standard`"
    return [f"Without scaling, {', and '.join(faults)}. {remedy}."] if faults else []


def _first_positions(view: View, start: int) -> Array:
    chunks = (view.positions(*chunk) for chunk in ranges(start, len(view.dataset), 2**16))
    return next(filter(len, chunks), np.empty(0, np.int64))


def _statistics(prepared: Prepared) -> Statistics:
    """Get the columns' statistics, or estimate them from a sample: a full pass can cost a small search."""
    if prepared.has_statistics:
        return prepared.encoded_statistics
    view = replace(prepared.training.raw, skip_bad_rows=True, sparse=False).selected()
    rows, length = len(view.dataset), max(16, _STRETCH_VALUES // view.width)
    starts = (np.arange(_STRETCHES) * rows // _STRETCHES).tolist()
    sample = np.unique(np.concatenate([_first_positions(view, start)[:length] for start in starts]))
    if isinstance(view.dataset.features, RunRows) and length * view.width <= _STRETCH_VALUES:
        view, sample = rows_at(view, sample), np.arange(len(sample))
    slabs = view.slabs(0, len(view.dataset), max(1, _STRETCH_VALUES // view.width), sample)
    return reduce(Statistics.joined, (Statistics.of(slab.values) for slab in slabs))
