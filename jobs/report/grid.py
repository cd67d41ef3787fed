"""A cross-validation's grid: score against k for each setting, and the settings in rank order."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tileknn.jobs.report.canvas import INK, PALETTE, drawing, svg_address
from tileknn.jobs.report.wording import SCORE_NAMES, SHARE_SCORES, scaling
from tileknn.pipeline.predict.scores import LOWER_IS_BETTER
from tileknn.storage.store.findings import Findings, SettingScore

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_TICKS_ACROSS_PAGE = 30


def spread(setting: SettingScore) -> float:
    """A score's standard deviation over the folds, or its standard error if there is one fold."""
    return setting["std"] if len(setting["folds"]) > 1 else setting["standard_error"]


def ranked(summary: Findings) -> list[SettingScore]:
    sign = 1 if summary["scoring"] in LOWER_IS_BETTER else -1
    return sorted(summary["results"], key=lambda setting: sign * setting["mean"])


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
