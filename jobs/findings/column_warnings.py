"""Warnings of columns that do not suit the metric: a dominant one, coordinates, or packed bits."""

from dataclasses import replace
from functools import reduce

import numpy as np

from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.prepare.features_of_metric import coordinates_hint, may_be_packed, packing_hint
from tileknn.pipeline.prepare.training_set import Prepared
from tileknn.pipeline.sampling import rows_at
from tileknn.pipeline.statistics import Statistics
from tileknn.storage.rows import RunRows

_DOMINANT_SHARE = 0.8
_STRETCHES, _STRETCH_VALUES = 4, 2**14


def column_warnings(settings: Settings, prepared: Prepared, best_scale: str = "none") -> list[str]:
    """Warn if the features are named like coordinates or look packed, or if one dominates the distance."""
    layout = prepared.training.dataset.layout
    if prepared.training.is_searched_sparse:  # The remedies would fill the rows.
        return []
    if may_be_packed(metric := settings.metrics[0], layout) and not settings.every_column:
        return packing_hint(metric, _statistics(prepared).high.max())
    hint = coordinates_hint(settings.metrics, layout)
    # For two coordinates alone, scaling is no remedy.
    return hint if hint and layout.width == 2 else hint + _most_variance(settings, prepared, best_scale)


def _most_variance(settings: Settings, prepared: Prepared, best_scale: str) -> list[str]:
    """Warn if a column has most of the variance where nothing is scaled."""
    layout = prepared.training.dataset.layout
    if "none" not in settings.scale or layout.width < 2 or settings.every_column or not settings.may_scale:
        return []
    deviations, numbers = _statistics(prepared).std, prepared.numbers
    if not deviations[: len(numbers)].any():
        return []
    column = int(deviations[: len(numbers)].argmax())
    with np.errstate(over="ignore", under="ignore"):
        share = 1 / ((deviations / deviations[column]) ** 2).sum()
    if share < _DOMINANT_SHARE:
        return []
    remedy = "Unless that is meant, use `--scale standard`"
    if best_scale != "none":
        remedy = f"Keep `--scale {best_scale}`"
    elif prepared.training.model is not None:
        remedy = "Unless that is meant, fit the model again with `--scale standard`"
    return [
        f"Without scaling, column {layout.title(int(numbers[column]))} dominates the distance: it has "
        f"{share:.0%} of the variance. {remedy}."
    ]


def _statistics(prepared: Prepared) -> Statistics:
    """Get the columns' statistics, or estimate them from a sample: a full pass can cost a small search."""
    if prepared.has_statistics:
        return prepared.encoded_statistics
    view = replace(prepared.training.raw, skip_bad_rows=True, sparse=False)
    rows, length = len(view.dataset), max(16, _STRETCH_VALUES // view.width)
    starts = np.arange(_STRETCHES) * rows // _STRETCHES
    sample = np.unique(np.minimum(starts[:, None] + np.arange(length), rows - 1))
    if isinstance(view.dataset.features, RunRows) and length * view.width <= _STRETCH_VALUES:
        view, sample = rows_at(view, sample), np.arange(len(sample))
    slabs = view.slabs(0, len(view.dataset), max(1, _STRETCH_VALUES // view.width), sample)
    return reduce(Statistics.joined, (Statistics.of(slab.values) for slab in slabs))
