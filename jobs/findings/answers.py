"""What a finished search has to tell: its bad rows, statuses and scores."""

import sys

import numpy as np

from tileknn.jobs.findings.column_weights import describe_weights
from tileknn.jobs.findings.features import alike_values, describe_features
from tileknn.jobs.findings.label_checks import respelled
from tileknn.jobs.findings.ranges import range_mismatch
from tileknn.jobs.text import some_of
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.predict.answers import Predictor
from tileknn.pipeline.predict.coverage import Coverage
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.predict.scores import class_scores, constant_counts, summarize, target_scores
from tileknn.pipeline.prepare.column_weights import weights_by_feature
from tileknn.pipeline.prepare.prepared import Prepared
from tileknn.pipeline.slab import NOT_VALIDATED, status_texts
from tileknn.storage.readers.columns.categories import respellings
from tileknn.storage.store.dataset import DELETED, MASKED, Dataset
from tileknn.storage.store.findings import CoverageFindings, Findings

BALANCED_SHARES = (
    "Under `--class-weight balanced`, the confidence and the shares of the vote are no probabilities: they "
    "make a rare class look far likelier than it is. They still rank the rows."
)


def feature_findings(rows: int, prepared: Prepared) -> Findings:
    """Begin a job's findings with the number of rows in its output, and with its features."""
    layout = prepared.training.dataset.layout
    warnings = alike_values(layout) if prepared.training.model is None else []
    summary = Findings(rows=rows, features=describe_features(layout), warnings=warnings)
    learned = [weights_by_feature(prepared.view)] if prepared.training.learns else []
    describe_weights(summary, prepared.training, learned)
    return summary


def first_findings(rows: int, prepared: Prepared) -> Findings:
    """Begin the findings as `feature_findings` does, and add the bad training rows that were left out."""
    summary = feature_findings(rows, prepared)
    if (skipped := prepared.skipped) is None:
        return summary
    shown = skipped["places"][:10]
    more = f"; and {skipped['count'] - len(shown)} more" if skipped["count"] > len(shown) else ""
    warning = f"Left out {skipped['count']} bad training rows: {'; '.join(shown)}{more}."
    return summary | {"skipped_training_rows": skipped, "warnings": [warning, *summary["warnings"]]}


def query_warnings(dataset: Dataset, queries: Dataset, *, are_pixels: bool) -> list[str]:
    """Warn if queries that could have ids lack the training rows' ones, or only one side is quantized."""
    warnings = []
    is_bare = are_pixels or not (queries.layout.feature_names or queries.layout.vector_names)
    if "id" in dataset.columns and "id" not in queries.columns and not is_bare:
        warnings.append(
            f"{queries.name} has no ids as the training rows have, so positions stand for them. "
            "If it has some elsewhere, name them with `--query-id`."
        )
    if fault := range_mismatch(dataset.layout, dataset.features, queries.layout, queries.features):
        warnings.append(f"{queries.name} {fault}.")
    return warnings


def describe_answers(summary: Findings, builder: ResultBuilder, tally: Tally) -> None:
    """Add what the tasks have counted to the summary: statuses, coverage and scores, with their warnings."""
    counts = tally.get("statuses", np.zeros(256, np.int64)).copy()
    if deleted := int(counts[DELETED]):
        summary |= {"rows": summary["rows"] - deleted, "deleted_rows": deleted}
        counts[DELETED] = 0
    codes, statuses = np.flatnonzero(counts), dict[str, int]()
    for text, code in zip(status_texts(builder.queries, codes).tolist(), codes, strict=True):
        statuses[text] = statuses.get(text, 0) + int(counts[code])
    summary |= {"statuses": statuses, "unanswered": int(counts[1:].sum() - counts[MASKED])}
    if counts[MASKED]:
        summary["masked"] = int(counts[MASKED])
    if unexpected := summary["unanswered"] - int(counts[NOT_VALIDATED]):
        expected = ("ok", "not validated", "masked")
        reasons = ", ".join(f"{count} {text}" for text, count in statuses.items() if text not in expected)
        summary["warnings"].append(
            f"{unexpected} of {summary['rows']} rows have no answer ({reasons}); see their status."
        )
    if builder.predictor is not None and (coverage := builder.predictor.coverage) is not None:
        summary["coverage"] = coverage_findings(coverage, tally, by_class="prediction_set" in builder.columns)
    if builder.predictor is None or (truth := builder.predictor.truth) is None:
        return
    if (scores := summarize(tally, truth.names)) is not None:
        summary["scores"] = scores
        if summary["unanswered"] and "unscored" in tally:
            summary["unscored"] = int(tally["unscored"][0])
        if (withheld := tally.get("withheld_errors")) is not None and withheld[0]:
            summary["rmse_with_withheld"] = target_scores(tally["errors"] + withheld)["rmse"]
        known = set(builder.predictor.outcomes.names)
        if unseen := [name for name in scores.get("per_class", ()) if name not in known]:
            summary["warnings"].append(
                f"The truth has classes that the training set lacks: {some_of(unseen)}."
            )
        summary["warnings"] += respelled("The truth", respellings(known, truth.outcomes.names))


def coverage_findings(coverage: Coverage, tally: Tally, *, by_class: bool) -> CoverageFindings:
    """Report the coverage that was asked for and the one reached, and the size of the intervals or sets."""
    found = CoverageFindings(asked=coverage.share, calibration_rows=coverage.calibration_rows)
    count, empty = tally.get("answers", np.zeros(2, int)).tolist()
    if count and by_class:
        found |= {"mean_size": float(tally["answer_sizes"][0] / count), "empty_sets": empty}
    elif count:
        found["mean_width"] = min(2 * float(tally["answer_sizes"][0] / count), sys.float_info.max)
    known, held = tally.get("covered", np.zeros(2, int)).tolist()
    return found | {"reached": held / known, "rows": known} if known else found


def compare_with_training(
    summary: Findings, predictor: Predictor | None, tally: Tally, metric: Metric
) -> None:
    """Add what the scores must be read beside: the baseline, and the queries that are training rows."""
    if predictor is None or predictor.baseline is None or "scores" not in summary:
        return
    rows = summary["scores"]["rows"]
    if "classes" in tally:
        scores = class_scores(constant_counts(tally["classes"][0], predictor.baseline))
        summary |= {"baseline": scores["accuracy"], "baseline_scores": scores}
    elif tally["baseline_errors"][0] == rows:
        scores = target_scores(tally["baseline_errors"])
        summary |= {"baseline": scores["rmse"], "baseline_scores": scores}
    if (copies := int(tally["copies"][0])) and not metric.definition.signed:
        summary["warnings"].append(
            f"{copies:,} of the {rows:,} scored rows are identical to a training row (a duplicate), "
            "which flatters the scores. Score rows that training never saw, or use cv."
        )
