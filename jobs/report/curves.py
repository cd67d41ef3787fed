"""The curves by which one chooses a threshold: ROC, precision against recall, and calibration."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tileknn.jobs.report.canvas import MUTED, PALETTE, drawing, svg_address
from tileknn.jobs.report.reading import pieces
from tileknn.jobs.report.sample import NamedArrays
from tileknn.pipeline.outcomes import Outcomes, Truth
from tileknn.pipeline.scrambling import spread_sample
from tileknn.storage.rows import Array, take
from tileknn.storage.store.group import ResultStore

_CLASSES_DRAWN = 6
_POINTS = 300
_BINS, _FEWEST_IN_BIN = 10, 5


def curves(result: ResultStore, sample: NamedArrays) -> dict[str, Any] | None:
    """The plot's address and its legend: for the rarer of two classes, or else for the commonest few, each
    against the rest. None if the result has no shares, or its truth only one class."""
    if "proba" not in result.arrays or "correct" not in sample:
        return None
    positions, classes = np.sort(sample["position"][sample["correct"] >= 0]), result.whole("classes")
    own, codes = np.unique(take(result.arrays["truth"], positions), return_inverse=True)
    stored = result.arrays["truth"]
    truth = Truth.beside(Outcomes(stored, classes), Outcomes(stored, own)).shared_rank[codes]
    counts = np.bincount(truth, minlength=len(classes))[: len(classes)]
    ranks = np.flatnonzero((counts > 0) & (counts < len(truth)))
    ranks = ranks[np.argsort(-counts[ranks], kind="stable")]
    if not len(ranks := ranks[-1:] if len(classes) == 2 else np.sort(ranks[:_CLASSES_DRAWN])):
        return None
    shares = np.concatenate(
        [
            piece["proba"][:, ranks][np.isin(piece["position"], positions)]
            for piece in pieces(result, ["proba"])
        ]
    )
    with drawing(10.4, 3.5) as figure:
        roc, precision, calibration = places = figure.subplots(1, 3)
        for rank, own_shares, color in zip(ranks, shares.T, PALETTE, strict=False):
            _draw_thresholds(roc, precision, own_shares, truth == rank, color)
            _draw_calibration(calibration, own_shares, truth == rank, color)
        roc.set(title="ROC", xlabel="Other rows flagged", ylabel="Rows of the class found")
        precision.set(title="Precision and recall", xlabel="Recall", ylabel="Precision")
        calibration.set(title="Calibration", xlabel="Share of the vote", ylabel="Rows that have the class")
        for axes in (roc, calibration):
            axes.plot([0, 1], [0, 1], color=MUTED, linewidth=1, linestyle="--", zorder=1)
        for axes in places:
            axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
            axes.grid(axis="x")
            axes.xaxis.set_major_formatter("{x:.0%}")
            axes.yaxis.set_major_formatter("{x:.0%}")
        legend = dict(zip(classes[ranks].tolist(), PALETTE, strict=False))
        return {"address": svg_address(figure), "legend": legend}


def at_thresholds(shares: Array, is_true: Array) -> tuple[Array, Array]:
    """For each distinct share from the highest down: the rows with at least that, of the class and not."""
    order = np.argsort(-shares, kind="stable")
    ends = np.flatnonzero(np.diff(shares[order], append=-1))
    found = np.cumsum(is_true[order])[ends]
    return found, ends + 1 - found


def _draw_thresholds(roc: Axes, precision: Axes, shares: Array, is_true: Array, color: str) -> None:
    found, false = at_thresholds(shares, is_true)
    shown = np.union1d(spread_sample(len(found), _POINTS), [0, len(found) - 1])
    found, false = found[shown], false[shown]
    line: dict[str, Any] = {"color": color, "marker": "o" if len(shown) <= 30 else "", "markersize": 3.5}
    roc.plot(np.append(0, false / false[-1]), np.append(0, found / found[-1]), **line)
    precision.plot(found / found[-1], found / (found + false), **line)


def _draw_calibration(axes: Axes, shares: Array, is_true: Array, color: str) -> None:
    bins = np.rint(shares * _BINS).astype(np.int64)
    rows, said, true = (np.bincount(bins, weights) for weights in (None, shares, is_true))
    shown = rows >= _FEWEST_IN_BIN
    axes.plot(said[shown] / rows[shown], true[shown] / rows[shown], "o-", color=color, markersize=3.5)
