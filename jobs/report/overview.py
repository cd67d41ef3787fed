"""The top and the foot of the page: what was run, on what, and its headline figures."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from tileknn.jobs.report.grid import spread
from tileknn.jobs.report.sample import Selected
from tileknn.jobs.report.wording import SCORE_NAMES, number, percent, scaling, score
from tileknn.jobs.settings.options import MODEL, OPTIONS, VALIDATION
from tileknn.pipeline.kernels.metric import METRICS
from tileknn.storage.store.findings import Findings, Scores
from tileknn.storage.store.group import ResultStore
from tileknn.storage.wording import counted

_SCORE_NOTES = {
    "balanced_accuracy": "every class counts the same",
    "macro_f1": "precision and recall together",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "variance explained",
}


class Headline(NamedTuple):
    """One of the figures at the top of the page."""

    name: str
    value: str
    note: str
    baseline: str = ""


def title(result: ResultStore) -> str:
    if result.kind == "predict":
        return "Classification" if "classes" in result.arrays else "Regression"
    return {"cv": "Cross-validation", "dedup": "Duplicates"}.get(result.kind, "Neighbor search")


def input_names(result: ResultStore) -> dict[str, str]:
    """The inputs' file names. A page gets sent on, so folders, hosts and signed parameters are left out."""
    names = {}
    for part, described in result.manifest.inputs.items():
        if paths := described.paths:
            first = urlsplit(paths[0]).path if "://" in paths[0] else paths[0]
            more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            names[part] = PurePosixPath(first).name + more
    return names


def headlines(result: ResultStore, selected: Selected) -> list[Headline]:
    summary = result.manifest.summary
    if result.kind == "cv":
        return _validation_headlines(summary)
    rows, unanswered = summary["rows"], summary["unanswered"]
    found = _score_headlines(summary.get("scores", {}), summary.get("baseline_scores", {}))
    note = f"{unanswered:,} without an answer" if unanswered else "all answered" if rows else "none to answer"
    found.append(Headline("Rows", f"{rows:,}", note))
    if "pairs" in summary:
        note = f"{counted(selected.searched, 'row')} with a neighbor"
        found.append(Headline("Pairs", f"{summary['pairs']:,}", note))
    if "scores" not in summary and selected.searched:
        if "confidence" in selected.sample:
            share = percent(selected.sample["confidence"].mean())
            found.append(Headline("Mean confidence", share, "the winner's share of the vote"))
        median = number(np.quantile(selected.sample["distance"], 0.5))
        found.append(Headline("Median distance", median, "from a row to its neighbors"))
        if drift := summary.get("drift"):
            moved = len(drift["moved"])
            note = f"largest shift {number(drift['largest'])}"
            found.append(Headline("Drift", counted(moved, "column") if moved else "None", note))
    return found


def _baseline(value: float | None, scoring: str) -> str:
    """A baseline's score as text; empty for results of format version 1, which have none."""
    return "" if value is None else score(value, scoring)


def _score_headlines(scores: Scores, baseline: Mapping[str, float]) -> list[Headline]:
    notes = dict(_SCORE_NOTES)
    if "accuracy" in scores:
        notes["accuracy"] = f"{scores['correct']:,} of {scores['rows']:,} right"
    return [
        Headline(shown, score(value, name), notes[name], _baseline(baseline.get(name), name))
        for name, shown in SCORE_NAMES.items()
        if isinstance(value := scores.get(name), float)
    ]


def _validation_headlines(summary: Findings) -> list[Headline]:
    best, plateau, scoring = summary["best"], summary["within_one_standard_error"], summary["scoring"]
    folds, validated = len(best["folds"]), summary["rows"] - summary["unanswered"]
    setting = f"{best['metric']}, {best['weights']} weights, {scaling(best['scale'])}"
    over = f"over {folds} folds" if folds > 1 else "(standard error)"
    return [
        Headline(
            SCORE_NAMES[scoring],
            score(best["mean"], scoring),
            f"± {score(spread(best), scoring)} {over}",
            _baseline(summary.get("baseline"), scoring),
        ),
        Headline("Best k", f"{best['k']:,}", setting),
        Headline("Largest k as good", f"{plateau['k']:,}", "within one standard error"),
        Headline("Settings tried", f"{len(summary['results']):,}", f"on {counted(validated, 'row')}"),
    ]


def listed_settings(result: ResultStore) -> dict[str, str]:
    """The settings that shaped the answer, without those that had no part in it."""
    settings = result.manifest.settings
    idle = {
        "p": not any(
            metric.takes_p and name in np.ravel(settings["metric"]) for name, metric in METRICS.items()
        ),
        "temperature": "softmax" not in settings.get("weights", ()),
        "ties": "classes" not in result.arrays,
        "class_weight": "classes" not in result.arrays,
        "folds": settings.get("holdout") is not None,
        "proba": True,
        "include_self": not settings.get("include_self"),
        "packed_bits": not settings.get("packed_bits"),
    }
    return {
        name.replace("_", "-"): ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for name, value in settings.items()
        if name in OPTIONS and OPTIONS[name].group in (MODEL, VALIDATION)
        if value is not None and not idle.get(name)
    }


def listed_features(result: ResultStore) -> dict[str, str]:
    """Says which columns were categories or left out, and how gaps were filled."""
    if not isinstance(features := result.manifest.summary.get("features"), dict):
        return {}
    listed = {"categories": ", ".join(features["categories"])}
    listed["left out"] = ", ".join(f"{name} ({reason})" for name, reason in features["left_out"].items())
    if (impute := result.manifest.settings["impute"]) != "none":
        listed["impute"] = impute
    return {name: value for name, value in listed.items() if value}
