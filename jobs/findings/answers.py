"""What a finished search has to tell: bad rows, statuses and scores, kept with its result."""

from typing import Any

import numpy as np

from tileknn.jobs.findings.features import alike_values, describe_features
from tileknn.jobs.findings.label_checks import twins_in_truth
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.plan.job import Run
from tileknn.jobs.text import some_of
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.predict.baseline import constant_counts
from tileknn.pipeline.predict.result_rows import Predictor, ResultBuilder, ResultSink
from tileknn.pipeline.predict.scores import class_scores, summarize, target_scores
from tileknn.pipeline.prepare.training_set import Prepared
from tileknn.pipeline.view import NOT_VALIDATED, status_texts
from tileknn.storage.layout import kept_roles
from tileknn.storage.rows import MemoryRows, Rows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import KeptColumn, ResultManifest
from tileknn.storage.wording import quoted


def feature_findings(rows: int, prepared: Prepared) -> Findings:
    """The rows of the output, and the features."""
    layout = prepared.training.dataset.layout
    warnings = alike_values(layout) if prepared.training.model is None else []
    return {"rows": rows, "features": describe_features(layout), "warnings": warnings}


def first_findings(rows: int, prepared: Prepared) -> Findings:
    """Those, and the training rows that were left out."""
    summary = feature_findings(rows, prepared)
    if (skipped := prepared.skipped) is None:
        return summary
    shown = skipped["places"][:10]
    more = f"; and {skipped['count'] - len(shown)} more" if skipped["count"] > len(shown) else ""
    warning = f"Left out {skipped['count']} bad training rows: {'; '.join(shown)}{more}."
    return summary | {"skipped_training_rows": skipped, "warnings": [warning, *summary["warnings"]]}


def describe_answers(summary: Findings, builder: ResultBuilder, tally: Tally) -> None:
    counts = tally.get("statuses", np.zeros(256, np.int64))
    codes = np.flatnonzero(counts)
    statuses: dict[str, int] = {}
    for text, count in zip(
        status_texts(builder.queries, codes).tolist(), counts[codes].tolist(), strict=True
    ):
        statuses[text] = statuses.get(text, 0) + count
    summary |= {"statuses": statuses, "unanswered": int(counts[1:].sum())}
    if unexpected := summary["unanswered"] - int(counts[NOT_VALIDATED]):
        reasons = ", ".join(
            f"{count} {text}" for text, count in statuses.items() if text not in ("ok", "not validated")
        )
        summary["warnings"].append(
            f"{unexpected} of {summary['rows']} rows have no answer ({reasons}); see their status."
        )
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
                + twins_in_truth(unseen, builder.predictor.outcomes.names)
            )


def compare_with_training(
    summary: Findings, predictor: Predictor | None, tally: Tally, metric: Metric
) -> None:
    """What the scores of queries must be read beside: the baseline, and the copies of training rows."""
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


def _kept_columns(
    source: Input, staged: Dataset, first_row: int, summary: Findings
) -> tuple[tuple[KeptColumn, ...], dict[str, Rows]]:
    if not source.request.keep:
        return (), {}
    from tileknn.storage.writers.kept import kept_arrays  # Only now is Arrow needed.

    layout, columns = source.layout, {}
    for role, reference in kept_roles(source.request.keep).items():
        # A role that comes from a file has no name of its own.
        name = reference.rpartition("/")[2] if layout.roles[role] == role else layout.roles[role]
        columns[role] = name, staged.columns[role], layout.kept_types.get(role)
    kept, arrays = kept_arrays(columns, first_row, summary["rows"])
    summary["warnings"] += [
        f"The kept column {quoted(name)} is called {quoted(column['name'])} in the output, where that name "
        "is taken."
        for (name, _, _), column in zip(columns.values(), kept, strict=True)
        if name != column["name"]
    ]
    return kept, arrays


def store_result(
    run: Run,
    kind: str,
    queries: Input,
    sink: ResultSink,
    summary: Findings,
    first_row: int = 0,
    typical_distances: tuple[float, ...] | None = None,
    **more: Any,
) -> Store:
    """Make a store of the rows that `sink` has written, with these findings and `more` in its manifest."""
    training, predictor = sink.builder.training, sink.builder.predictor
    arrays: dict[str, Rows] = dict(sink.arrays)
    if predictor is not None and predictor.outcomes.classes is not None:
        arrays["classes"] = MemoryRows(predictor.outcomes.classes)
    kept, copies = _kept_columns(queries, sink.builder.queries, first_row, summary)
    run.builder = sink.builder
    manifest = ResultManifest(
        **vars(run.origin),
        kind=kind,
        summary=summary,
        first_row=first_row,
        training_rows=len(training),
        chunks=-(-summary["rows"] // sink.chunk_rows),
        class_names=training.layout.class_names,
        image_shape=training.layout.image_shape,
        longest_text=sink.builder.longest_text,
        typical_distances=typical_distances,
        kept=kept,
        **more,
    )
    return run.result.make_store(manifest, arrays | copies)
