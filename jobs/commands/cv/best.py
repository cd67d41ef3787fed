"""Score the settings of a cross-validation, and choose among them."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tileknn.errors import InputError
from tileknn.jobs.text import some_of
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.scores import CLASS_SCORES, LOWER_IS_BETTER, class_scores, target_scores
from tileknn.pipeline.validate.folds import Folds
from tileknn.storage.rows import Array
from tileknn.storage.store.findings import Findings, SettingScore

_ROUNDING = 1e-12  # Scores that are closer than this, relatively, are equal.


class FoldScore(NamedTuple):
    """One setting's score on a fold, and on each of the fold's parts."""

    whole: float
    parts: list[float]


def score_fold(parts: Array, scoring: str, metric: str) -> FoldScore:
    """Score a fold from `parts`, which holds its tallies in one or several parts."""
    score = class_scores if scoring in CLASS_SCORES else target_scores
    if not parts.any():
        raise InputError(f"A fold has no usable row under `--metric {metric}`. Use fewer `--folds`.")
    samples = [score(part)[scoring] for part in parts if part.any()] if len(parts) > 1 else []
    return FoldScore(score(parts.sum(axis=0))[scoring], samples)


def score_areas(whole: float, parts: list[float]) -> FoldScore:
    if math.isnan(whole):
        raise InputError(
            "A fold has rows of only one class, for which `--scoring roc_auc` means nothing. Use fewer "
            "`--folds` or a larger `--holdout`, or `--scoring balanced_accuracy`."
        )
    return FoldScore(whole, [area for area in parts if not math.isnan(area)])


def score_setting(k: int, metric: str, weights: str, scale: str, folds: Sequence[FoldScore]) -> SettingScore:
    scores = [fold.whole for fold in folds]
    samples = scores if len(scores) > 1 else folds[0].parts
    return SettingScore(
        k=k,
        metric=metric,
        weights=weights,
        scale=scale,
        mean=statistics.fmean(scores),
        std=statistics.pstdev(scores),
        standard_error=statistics.stdev(samples) / len(samples) ** 0.5 if len(samples) > 1 else 0.0,
        folds=scores,
    )


def choose(results: list[SettingScore], scoring: str) -> Findings:
    """Find the best setting (the first, of equals), and its largest k within one standard error of it."""
    sign = -1 if scoring in LOWER_IS_BETTER else 1
    best = max(results, key=lambda row: sign * row["mean"])
    plateau = [
        row
        for row in results
        if (row["metric"], row["weights"], row["scale"]) == (best["metric"], best["weights"], best["scale"])
        and sign * (best["mean"] - row["mean"]) <= best["standard_error"]
    ]
    largest = max(plateau, key=lambda row: row["k"])
    return Findings(scoring=scoring, results=results, best=best, within_one_standard_error=largest)


def score_baseline(folds: Folds, outcomes: Outcomes, scoring: str) -> Findings:
    """Score the constant baseline: its mean over the folds, and its scores on all their rows together."""
    score, scores, total = target_scores if outcomes.classes is None else class_scores, [], None
    for fold in range(folds.scheme.validated):
        tally = folds.baseline(fold, outcomes)
        if outcomes.classes is None and tally[0] != len(folds.validation(fold)):
            return Findings()  # Its errors overflow.
        scores.append(0.5 if scoring == "roc_auc" else score(tally)[scoring])
        total = tally if total is None else total + tally
    assert total is not None
    return Findings(baseline=statistics.fmean(scores), baseline_scores=score(total))


def shortfall(summary: Findings) -> str | None:
    """Say so if the best setting does not beat the baseline, or never finds some class."""
    per_class, faults = summary["scores"].get("per_class", {}), []
    if (baseline := summary.get("baseline")) is not None:
        gain = (summary["best"]["mean"] - baseline) * (-1 if summary["scoring"] in LOWER_IS_BETTER else 1)
        if gain <= _ROUNDING * abs(baseline):
            answer = "the commonest class" if per_class else "the mean"
            faults.append(f"is no better than the baseline of always answering {answer}")
    if missed := [name for name, one in per_class.items() if one["support"] and not one["recall"]]:
        faults.append(f"never finds the class{'es' * (len(missed) > 1)} {some_of(missed)}")
    return f"The best setting {', and '.join(faults)}." if faults else None
