"""A sample of the rows, flattened to two dimensions and colored by what they are."""

from collections import Counter
from typing import Any

import numpy as np

from tileknn.jobs.report.canvas import GRAY, INK, PALETTE, drawing, plottable, svg_address
from tileknn.jobs.report.examples import known_outcomes, outcome_role, stored_truth, where_known
from tileknn.jobs.report.projection import MOST_COLUMNS, projected
from tileknn.jobs.report.reading import fetch, telling_columns
from tileknn.jobs.report.sample import NamedArrays
from tileknn.pipeline.scrambling import spread_sample
from tileknn.storage.rows import Array, take
from tileknn.storage.sparse_rows import FeatureRows, feature_row_bytes
from tileknn.storage.store.dataset import OK, Dataset
from tileknn.storage.store.group import ResultStore

_POINTS = 2000
# Two thousand scattered rows would touch two thousand chunks, which may be a whole large dataset.
_READ_BYTES = 2**30
_LEAST_CHUNKS = 16
_HIGHEST_SCORE = 3  # One far higher would leave all the other rows with one color.
_MOST_RINGS = 100  # More would hide the colors.


def scatter(result: ResultStore, query: Dataset, sample: NamedArrays) -> dict[str, Any]:
    """The plot's address, and what its caption and legend say."""
    first_row, width = result.manifest.first_row, query.layout.width
    chosen = _affordable(query.features, first_row + sample["position"])
    positions = sample["position"][chosen]
    columns = telling_columns(query.features, first_row + positions, spread_sample(width, MOST_COLUMNS))
    values = fetch(query.features, first_row + positions, columns)
    points, axis_names, width = projected(result, query.layout, values, columns, positions)
    by_class = outcome_role(result, query) == "label"
    colored_by, outcomes = _outcomes(result, query, positions)
    wrong = sample["correct"][chosen] == 0 if "correct" in sample else np.zeros(len(chosen), bool)
    has_rings = bool(0 < wrong.sum() <= _MOST_RINGS)
    known = np.array([outcome is not None for outcome in outcomes])
    colors = _class_colors(outcomes) if by_class else {}
    colored = np.array([outcome in colors for outcome in outcomes]) if by_class else known
    shown = [outcome for outcome, has_color in zip(outcomes, colored, strict=True) if has_color]
    # As one bitmap, the points take a fraction of the bytes that as many SVG shapes would.
    dots: dict[str, Any] = {"s": 30 if len(points) < 1000 else 16, "linewidths": 0, "rasterized": True}
    with drawing(10.4, 4.8) as figure:
        axes = figure.subplots()
        axes.scatter(*points[~colored].T, color=GRAY if shown else PALETTE[0], alpha=0.6, **dots)
        if by_class:
            axes.scatter(*points[colored].T, color=[colors[label] for label in shown], alpha=0.85, **dots)
        elif shown:
            x, y = points[colored].T
            marks = axes.scatter(x, y, c=plottable(np.array(shown)), cmap="viridis", **dots)
            figure.colorbar(marks, aspect=35, pad=0.015).outline.set_visible(False)
        if has_rings:
            rings: dict[str, Any] = dots | {"s": 3 * dots["s"], "linewidths": 0.7}
            axes.scatter(*points[wrong].T, facecolors="none", edgecolors=INK, **rings)
        axes.set(xlabel=axis_names[0], ylabel=axis_names[1])
        axes.grid(visible=False)
        if width == 1:
            axes.set_yticks([])
        elif width > 2:
            axes.set(xticks=[], yticks=[])  # A component has no unit that a reader could use.
        return {
            "address": svg_address(figure),
            "points": len(points),
            "columns": len(columns),  # How many the projection saw.
            "colored_by": colored_by if shown else None,
            "legend": colors,
            "has_gray": bool(shown) and not colored.all(),
            "has_rings": has_rings,
        }


def _affordable(features: FeatureRows, rows: Array) -> Array:
    """Choose the places in `rows` to plot, from no more chunks than may be read, spread evenly."""
    chunks = rows // features.chunk_rows
    distinct = np.unique(chunks)
    most = max(_LEAST_CHUNKS, _READ_BYTES // (features.chunk_rows * feature_row_bytes(features)))
    return np.flatnonzero(np.isin(chunks, distinct[spread_sample(len(distinct), most)]))[:_POINTS]


def _outcomes(result: ResultStore, query: Dataset, positions: Array) -> tuple[str, list[Any]]:
    if result.kind == "search":
        rows = result.manifest.first_row + positions
        return "class" if "label" in query.columns else "target", known_outcomes(result, query, rows)
    if result.kind == "outliers":
        scores = take(result.arrays["score"], positions).clip(1, _HIGHEST_SCORE)
        return f"score, up to {_HIGHEST_SCORE}", scores.tolist()
    noun = "class" if "classes" in result.arrays else "value"
    if "scores" in result.manifest.summary:
        return f"true {noun}", stored_truth(result, positions)
    answered = take(result.arrays["status"], positions) == OK
    return f"predicted {noun}", where_known(take(result.arrays["prediction"], positions), answered)


def _class_colors(labels: list[Any]) -> dict[Any, str]:
    frequent = Counter(label for label in labels if label is not None).most_common(len(PALETTE))
    return dict(zip(sorted(label for label, _ in frequent), PALETTE, strict=False))
