"""Histograms, predictions against the truth, and scores against k. Each returns its picture's address."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tileknn.jobs.report.canvas import (
    BLUE,
    GRAY,
    INK,
    MUTED,
    ORANGE,
    PALETTE,
    drawing,
    plottable,
    svg_address,
)
from tileknn.jobs.report.sample import NamedArrays
from tileknn.jobs.report.wording import SCORE_NAMES, SHARE_SCORES, scaling, spread
from tileknn.storage.rows import Array
from tileknn.storage.store.findings import Findings, SettingScore

_HALF, _WHOLE = (4.9, 2.9), (10.4, 2.9)  # Inches, for half the page's width and for all of it.
_POINTS = 3000
_TAIL = 0.002
_TICKS_ACROSS_PAGE = 30


def distance_plot(sample: NamedArrays, typical: Sequence[float] | None, *, wide: bool) -> str:
    """Plots the rows' mean distances, beside the training rows' own percentiles from 0 to 100 if given."""
    distances = plottable(sample["distance"])
    with drawing(*(_WHOLE if wide else _HALF)) as figure:
        axes = figure.subplots()
        edges = _edges(distances, () if typical is None else (typical[0], typical[99]))
        _histogram(axes, distances, edges, "Mean distance to the neighbors", sample.get("correct"))
        if typical is not None:
            below = np.interp(edges, typical, np.linspace(0, 1, len(typical)))
            below[[0, -1]] = 0, 1
            axes.stairs(np.diff(below), edges, color=INK, linewidth=1.2, label="Training rows")
            axes.axvline(typical[99], color=MUTED, linestyle=":", label="Their 99th percentile")
        _legend(axes)
        return svg_address(figure)


def nearest_plot(distances: Array, radius: float) -> str:
    """Plots distances above 0 on a logarithmic axis, since near duplicates may be nearer by many orders."""
    logs, limit = np.log10(plottable(distances)), [np.log10(radius)] if radius else []
    with drawing(*_WHOLE) as figure:
        axes = figure.subplots()
        edges = _edges(logs, [logs.min(), *limit])
        _histogram(axes, logs, edges, "Distance to the nearest other row, without exact copies")
        axes.xaxis.set_major_formatter(lambda power, _: f"{10.0 ** min(power, 300):.2g}")
        for power in limit:
            axes.axvline(power, color=MUTED, linestyle=":", label="The radius")
        _legend(axes)
        return svg_address(figure)


def outlier_plot(scores: Array, limit: float) -> str:
    """Plots the scores with both axes logarithmic, since those that matter are few and far out."""
    logs, at = np.log10(np.clip(scores, 1e-300, 1e300)), np.log10(limit)
    with drawing(*_WHOLE) as figure:
        axes = figure.subplots()
        axes.set_yscale("log")
        _histogram(axes, logs, _edges(logs, [logs.max(), 0, at]), "Local outlier factor")
        axes.xaxis.set_major_formatter(lambda power, _: f"{10.0 ** min(power, 300):.3g}")
        axes.axvline(at, color=MUTED, linestyle=":", label=f"A score of {limit}")
        axes.minorticks_off()
        _legend(axes)
        return svg_address(figure)


def confidence_plot(sample: NamedArrays) -> str:
    with drawing(*_HALF) as figure:
        axes = figure.subplots()
        # Centered on the multiples of 5%, since shares of a few votes would otherwise fall on the edges.
        edges = np.linspace(-0.025, 1.025, 22)
        _histogram(axes, sample["confidence"], edges, "The winner's share of the vote", sample.get("correct"))
        axes.xaxis.set_major_formatter("{x:.0%}")
        _legend(axes)
        return svg_address(figure)


def f1_plot(scores: Sequence[float]) -> str:
    with drawing(_WHOLE[0], 2.2) as figure:
        axes = figure.subplots()
        _histogram(axes, np.array(scores), np.linspace(0, 1, 51), "F1")
        axes.set_ylabel("Share of classes")
        return svg_address(figure)


def prediction_plot(predictions: Array) -> str:
    predictions = plottable(predictions)
    with drawing(*_WHOLE) as figure:
        _histogram(figure.subplots(), predictions, _edges(predictions), "Predicted value")
        return svg_address(figure)


def regression_plot(truth: Array, predictions: Array) -> str:
    truth, predictions = plottable(truth), plottable(predictions)
    with drawing(_WHOLE[0], 4.2) as figure:
        against, beside = figure.subplots(1, 2)
        true, predicted = truth[:_POINTS], predictions[:_POINTS]
        ends = min(true.min(), predicted.min()), max(true.max(), predicted.max())
        against.plot(ends, ends, color=MUTED, linewidth=1, linestyle="--")
        size, opacity = (24, 0.7) if len(true) < 500 else (10, 0.4)
        against.scatter(true, predicted, s=size, color=BLUE, alpha=opacity, linewidths=0, rasterized=True)
        against.set(xlabel="True", ylabel="Predicted")
        against.grid(axis="x")
        errors = predictions - truth
        _histogram(beside, errors, _edges(errors, (0,)), "Predicted − true")
        beside.axvline(0, color=MUTED, linewidth=1, linestyle="--")
        return svg_address(figure)


def grid_plot(summary: Findings) -> str:
    """Plots score against k, with a panel for each metric and scaling and a line for each weighting."""
    panels: dict[tuple[str, str], dict[str, list[SettingScore]]] = {}
    for setting in summary["results"]:
        lines = panels.setdefault((setting["metric"], setting["scale"]), {})
        lines.setdefault(setting["weights"], []).append(setting)
    across = 2 if len(panels) == 4 else min(len(panels), 3)
    down, best = math.ceil(len(panels) / across), summary["best"]
    with drawing(10.4, 1.1 + 2.5 * down) as figure:
        places = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
        for axes, ((metric, scale), lines) in zip(places, panels.items(), strict=False):
            _draw_lines(axes, lines, _TICKS_ACROSS_PAGE // across)
            axes.set_title(f"{metric}, {scaling(scale)}")
            if (metric, scale) == (best["metric"], best["scale"]):
                ring: dict[str, Any] = {"markersize": 13, "fillstyle": "none", "markeredgewidth": 1.6}
                axes.plot(best["k"], best["mean"], "o", color=INK, label=f"best: k = {best['k']}", **ring)
                entries = axes.get_legend_handles_labels()
        for axes in places[len(panels) :]:
            axes.remove()
        for axes in places[::across]:
            axes.set_ylabel(SCORE_NAMES[summary["scoring"]])
        if summary["scoring"] in SHARE_SCORES:
            places[0].yaxis.set_major_formatter(lambda share, _: f"{100 * share:.5g}%")
            low, high = places[0].get_ylim()
            places[0].set_ylim(low, min(high, 1 + (high - low) / 20))
        figure.legend(*entries, loc="outside upper right", ncols=4)
        return svg_address(figure)


def _draw_lines(axes: Axes, lines: Mapping[str, Sequence[SettingScore]], most_ticks: int) -> None:
    # Weightings often score the same, and then a dashed line lets the one beneath show.
    for (weights, settings), color, dashes in zip(lines.items(), PALETTE, ("-", "--", ":"), strict=False):
        ks, means = np.array([one["k"] for one in settings]), np.array([one["mean"] for one in settings])
        spreads = np.array(list(map(spread, settings)))
        axes.plot(ks, means, f"o{dashes}", color=color, markersize=3.5, label=f"{weights} weights")
        if len(ks) > 1:
            axes.fill_between(ks, means - spreads, means + spreads, color=color, alpha=0.13, linewidth=0)
        else:
            axes.errorbar(ks, means, spreads, color=color, capsize=4)
    axes.set(xscale="log", xlabel="k")
    axes.minorticks_off()
    ticks, gap = [ks[0]], (ks[-1] / ks[0]) ** (1 / (1.4 * most_ticks))
    for k in ks[1:]:
        if k >= gap * ticks[-1]:
            ticks.append(k)
    axes.set_xticks(ticks, list(map(str, ticks)))


def _edges(values: Array, also: Sequence[float] = ()) -> Array:
    """The edges of bins that leave out the far tails, lest one wild row squeeze the rest into one bar."""
    low = min((np.quantile(values, _TAIL, method="lower"), *also))
    high = max((np.quantile(values, 1 - _TAIL, method="higher"), *also))
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        margin = abs(high) / 10 or 1
        return np.linspace(low - margin, high + margin, 22)
    return np.linspace(low, high, int(np.clip(1.5 * len(values) ** 0.5, 10, 50)) + 1)


def _histogram(axes: Axes, values: Array, edges: Array, name: str, correct: Array | None = None) -> None:
    """Draws a histogram, split by `correct` if given. The outermost bars take in what lies beyond them."""
    bins = np.clip(np.searchsorted(edges, values, "right") - 1, 0, len(edges) - 2)
    layers: list[tuple[str | None, str, Array]] = [(None, BLUE, bins)]
    if correct is not None and (correct >= 0).any():
        kinds = ("Wrong", ORANGE, 0), ("Right", BLUE, 1), ("Not judged", GRAY, -1)
        layers = [(label, color, bins[correct == code]) for label, color, code in kinds]
    below, width = np.zeros(len(edges) - 1), edges[1] - edges[0]
    for label, color, members in layers:
        if len(members):
            shares = np.bincount(members, minlength=len(below)) / len(values)
            filled = shares > 0
            centers = edges[:-1][filled] + width / 2
            axes.bar(centers, shares[filled], 0.9 * width, below[filled], color=color, label=label)
            below += shares
    axes.set(xlabel=name, ylabel="Share of rows", xlim=(edges[0] - width / 2, edges[-1] + width / 2))
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    axes.locator_params("both" if axes.get_yscale() == "linear" else "x", nbins=7, steps=[1, 2, 5, 10])


def _legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, handlelength=1.2)
