"""Flatten a sample of rows to two dimensions, scaled and weighted much as the search saw them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tileknn.jobs.report.canvas import plottable
from tileknn.pipeline.kernels.metric import METRICS
from tileknn.pipeline.scrambling import scramble
from tileknn.storage.layout import Layout
from tileknn.storage.rows import Array
from tileknn.storage.store.group import ResultStore

MOST_COLUMNS = 800


def projected(
    result: ResultStore, layout: Layout, values: Array, columns: Array, positions: Array
) -> tuple[Array, list[str], int]:
    """Project these columns of the rows at `positions`. Returns points × 2, the names of the two axes, and
    the number of dimensions that they came from."""
    is_category = np.isin(columns, list(layout.categories))
    numbers, (flags, sizes) = plottable(_filled(values[:, ~is_category])), _one_hot(values[:, is_category])
    named = result.manifest.summary.get("column_weights", {})
    weights = np.array([named.get(layout.name(column), 1.0) for column in columns.tolist()])
    weights = np.append(weights[~is_category], weights[is_category].repeat(sizes))
    settings = {**result.manifest.settings, **result.manifest.summary.get("best", {})}
    return *_flattened(numbers, flags, weights, positions, settings), len(weights)


def _filled(numbers: Array) -> Array:
    """Fills the gaps in the numbers with the sample's own medians."""
    for column in numbers.T:
        if (gaps := np.isnan(column)).any():
            column[gaps] = 0 if gaps.all() else np.median(column[~gaps])
    return numbers


def _one_hot(codes: Array) -> tuple[Array, list[int]]:
    """One-hot columns for each category's commonest values in the sample, and how many each has."""
    flags = [np.empty((len(codes), 0))]
    for column in codes.T:
        _, places, counts = np.unique(column, return_inverse=True, return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[: max(2, MOST_COLUMNS // codes.shape[1])]
        flags.append(places[:, None] == commonest)
    return np.hstack(flags), [one.shape[1] for one in flags[1:]]


def _flattened(
    numbers: Array, flags: Array, weights: Array, positions: Array, settings: Mapping[str, Any]
) -> tuple[Array, list[str]]:
    """Projects the rows to points × 2, and names the two axes."""
    values = np.hstack([numbers, flags])
    if values.shape[1] == 1:
        return np.column_stack([values, scramble(positions, 1) / 2.0**64]), ["The only feature", ""]
    if values.shape[1] == 2:
        return values, ["First feature", "Second feature"]
    values = _as_searched(numbers, flags, weights, settings["scale"], settings["metric"])
    values -= values.mean(axis=0)
    variances, directions = np.linalg.eigh(values.T @ values)
    leading = directions[:, :-3:-1]
    # An eigenvector's sign is arbitrary, and differs between builds of LAPACK.
    leading = leading * np.sign(leading[np.abs(leading).argmax(axis=0), [0, 1]])
    shares = np.abs(variances[:-3:-1]) / (variances.sum() or 1)
    names = [
        f"{ordinal} principal component ({share:.0%} of the variance)"
        for ordinal, share in zip(("First", "Second"), shares, strict=True)
    ]
    return values @ leading, names


def _as_searched(values: Array, flags: Array, weights: Array, scale: str, metric: str) -> Array:
    """Scales the rows as the search did, but by the sample's own statistics."""
    largest = np.abs(values).max(initial=flags.max(initial=0)) or 1
    values /= largest  # So that no square overflows.
    if scale != "none":
        values -= values.min(axis=0)
        spread = values.std(axis=0) if scale == "standard" else values.max(axis=0)
        values /= np.where(spread > 0, spread, 1)
        if scale == "standard":
            values -= values.mean(axis=0)
    values = np.hstack([values, flags / (largest if scale == "none" else 1)])
    values *= weights / (weights.max() or 1)
    if METRICS[metric].centered_rows:
        values -= values.mean(axis=1, keepdims=True)
    if METRICS[metric].unit_rows:
        lengths = np.linalg.norm(values, axis=1, keepdims=True)
        values /= np.where(lengths > 0, lengths, 1)
    return values
