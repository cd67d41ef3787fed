"""A summary in words, as lines and tables. Whatever shows them makes users' text safe."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich.filesize import decimal

from tileknn.jobs.settings.options import GRID, spelled
from tileknn.jobs.settings.spelling import for_caller
from tileknn.jobs.summary import CellSummary, ColumnUse, Info, PlanSummary, Summary
from tileknn.storage.store.findings import ClassScores, CoverageFindings, Features, Findings, Scores
from tileknn.storage.wording import counted

_MOST_CLASSES = 30
_MOST_FOLDS = 10
_MOST_NAMES = 8
_MOST_NUMBERS = 30


class ShownTable(NamedTuple):
    """A table whose first `left` columns are names, and whose others are numbers."""

    header: Sequence[str]
    rows: Iterable[Sequence[object]]
    left: int = 1


Paragraphs = Iterator[str | ShownTable]  # An empty line parts one topic from the next.


def describe(summary: Summary | Info) -> Paragraphs:
    """Put a summary into words. Options are spelled for the caller."""
    if summary["command"] == "info":
        yield from _describe_info(summary)
    elif summary["command"] == "run":
        yield from _describe_run(summary)
    elif summary["command"] == "delete":
        verb = "Would delete" if summary["status"] == "planned" else "Deleted"
        rows = counted(summary["deleted"], "row")
        yield f"{verb} {rows} from {summary['output']}, which has {summary['rows']:,}."
    elif "plan" in summary:
        yield from _describe_schema(summary["schema"])
        yield from _describe_scale(summary)
        yield from _describe_plan(summary["plan"])
    else:
        if "results" in summary:
            yield from _describe_grid(summary)
        if "scores" in summary:
            yield from _describe_scores(summary["scores"], summary.get("baseline_scores"))
        if "coverage" in summary:
            yield from _describe_coverage(summary["coverage"])
        yield from _describe_outcome(summary)


def _describe_schema(schema: list[ColumnUse]) -> Paragraphs:
    # Of a wide table, the plain numbers would bury the rest.
    numbers = [one for one in schema if one["use"] == "number"]
    if shown := [one for one in schema if one["use"] != "number" or one in numbers[:_MOST_NUMBERS]]:
        yield ShownTable(("column", "is", "because"), (list(one.values()) for one in shown), left=3)
        if len(shown) < len(schema):
            yield "… and further numbers"
        yield ""


def _describe_scale(summary: Summary) -> Paragraphs:
    if "scale" in summary:
        yield for_caller(f"Chose `--scale {summary['scale']}`: ") + f"{summary['scale_reason']}."


def _describe_weights(findings: Findings) -> Paragraphs:
    if weights := [f"{name}={weight:g}" for name, weight in findings.get("column_weights", {}).items()]:
        yield f"Column weights, heaviest first: {_some(weights, len(weights))}"


def _describe_plan(plan: PlanSummary) -> Paragraphs:
    stages = (
        (one["name"], one["does"], f"{one['tasks']:,}", decimal(one["memory"]), decimal(one["disk"]))
        for one in plan["stages"]
    )
    yield ShownTable(("stage", "what it does", "tasks", "memory", "disk"), stages, left=2)
    yield ""
    totals = (
        (name.replace("_", " "), decimal(value) if "bytes" in name or "memory" in name else f"{value:,}")
        for name, value in plan.items()
        if isinstance(value, int)
    )
    yield ShownTable(("", ""), [*([("route", plan["route"])] if "route" in plan else []), *totals])
    if "cells" in plan:
        yield from _describe_cells(plan["cells"], "are expected to skip")


def _describe_outcome(summary: Summary) -> Paragraphs:
    what = counted(summary["rows"], "row")
    if isinstance(features := summary.get("features"), int):
        what += f" × {counted(features, 'feature')}"
    elif features is not None:
        yield from _describe_features(features)
    yield from _describe_weights(summary)
    if "hint" in summary:
        yield summary["hint"]
    yield from _describe_scale(summary)
    if "cells" in summary:
        yield from _describe_cells(summary["cells"], "skipped")
    if "pairs" in summary:
        what += f", {counted(summary['pairs'], 'pair')}"
    if "replaced" in summary:
        what += f", {summary['replaced']:,} of them replaced"
    if "masked" in summary:
        what += f", {summary['masked']:,} of them masked"
    if "duplicates" in summary:
        what += f", {summary['duplicates']:,} of them duplicates"
    if "outliers" in summary:
        what += f", {summary['outliers']:,} of them outliers"
    if summary.get("new_files") == 0:
        yield f"Nothing is new to {summary['output']} ({what})."
    elif summary.get("already_done"):
        yield f"{summary['output']} is already done, from the same inputs and settings ({what})."
    else:
        details = [f"{summary['seconds']:.1f} s", *summary.get("kernels", ())]
        if reused := "blocks" in summary and summary["blocks"]["reused"]:
            details.append(f"{reused} of {summary['blocks']['total']} blocks reused")
        wrote = f"Wrote {summary['output']}: " if summary["output"] else ""
        yield f"{wrote}{what} ({'; '.join(details)})"
    for kind, verb in (("model", "is"), ("report", "is"), ("neighbors", "are")):
        if place := summary.get(kind):
            yield f"The {kind} {verb} in {place}"


def _describe_cells(cells: CellSummary, verb: str) -> Paragraphs:
    line = f"{cells['count']:,} cells"
    if "skipped" in cells:  # Rounded down, since no search skips everything.
        line += f" {verb} {math.floor(1000 * cells['skipped']) / 10}% of the pairs"
    yield f"{line} ({decimal(cells['bytes'])} on disk)" if cells["bytes"] else line


def _describe_features(features: Features) -> Paragraphs:
    def listed(count: int, noun: str, names: list[str]) -> str:
        has_names = not all(map(str.isdigit, names)) or (noun == "category" or bool(features["left_out"]))
        return counted(count, noun) + (f" ({_some(names, count)})" if has_names else "")

    categories, keys = len(features["categories"]), features.get("keys", [])
    kinds = [
        (features["count"] - categories - len(keys), "number", features["numbers"]),
        (categories, "category", features["categories"]),
        (len(keys), "key", keys),
    ]
    yield f"Features: {' and '.join(listed(*kind) for kind in kinds if kind[0])}"
    if left_out := [f"{name} ({reason})" for name, reason in features["left_out"].items()]:
        advice = for_caller("To choose the columns yourself, use `--features`.")
        yield f"Left out: {_some(left_out, len(left_out))}. {advice}"


def _some(names: list[str], count: int) -> str:
    rest = f", and {count - _MOST_NAMES:,} more" if count > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + rest


def _describe_scores(scores: Scores, baseline: Mapping[str, float] | None) -> Paragraphs:
    if "accuracy" not in scores:
        errors = "MAE {mae:.6g}, RMSE {rmse:.6g}, R² {r2:.4f}"
        yield f"{errors.format_map(scores)} on {counted(scores['rows'], 'row')}"
        if baseline:
            yield f"Baseline (always the mean): {errors.format_map(baseline)}"
        return
    if "per_class" in scores:
        yield from _describe_classes(scores["per_class"])
    yield f"Accuracy {scores['accuracy']:.2%} ({scores['correct']:,} of {scores['rows']:,})"
    if baseline:
        yield f"Baseline (always the commonest class): {baseline['accuracy']:.2%}"
    if "roc_auc" in scores:
        yield f"ROC AUC {scores['roc_auc']:.4f}"


def _describe_coverage(found: CoverageFindings) -> Paragraphs:
    rows = counted(found["calibration_rows"], "row")
    line = f"Coverage: {100 * found['asked']:g}% asked, calibrated on {rows}"
    if "reached" in found:
        line += f"; {found['reached']:.1%} reached on {counted(found['rows'], 'row')}"
    if "mean_width" in found:
        line += f"; mean width {found['mean_width']:.6g}"
    if "mean_size" in found:
        line += f"; {found['mean_size']:.2f} classes in a set, and {found['empty_sets']:,} sets empty"
    yield line


def _describe_classes(per_class: Mapping[str, ClassScores]) -> Paragraphs:
    classes = list(per_class.items())
    if len(classes) > _MOST_CLASSES:
        yield f"The {_MOST_CLASSES} classes with the lowest F1, of {len(classes):,} (the summary has all):"
        classes = sorted(classes, key=lambda item: item[1]["f1"])[:_MOST_CLASSES]
    rows = (
        (name, *(f"{one[key]:.4f}" for key in ("precision", "recall", "f1")), f"{one['support']:,}")
        for name, one in classes
    )
    yield ShownTable(("class", "precision", "recall", "F1", "rows"), rows)


def _describe_grid(summary: Summary) -> Paragraphs:
    best, plateau, scoring = summary["best"], summary["within_one_standard_error"], summary["scoring"]
    style, fold_style = (".6g", ".4g") if scoring in ("rmse", "mae") else (".4f", ".3f")
    rows = []
    for row in summary["results"]:
        setting = "*" if row == best else "", row["metric"], row["scale"], row["weights"], row["k"]
        folds = " ".join(format(score, fold_style) for score in row["folds"][:_MOST_FOLDS])
        more = " …" if len(row["folds"]) > _MOST_FOLDS else ""
        rows.append((*setting, format(row["mean"], style), format(row["std"], style), folds + more))
    yield ShownTable(("", "metric", "scale", "weights", "k", scoring, "std", "folds"), rows, left=4)
    yield ""
    options = for_caller(" ".join(f"`{spelled(name)} {dict(best)[name]}`" for name in GRID))
    yield f"Best: {options} ({scoring} {best['mean']:{style}} ± {best['std']:{style}})"
    if "baseline" in summary:
        yield f"Baseline: {summary['baseline']:{style}}. {summary.get('shortfall', '')}".rstrip(". ")
    if len({row["k"] for row in summary["results"]}) > 1:
        yield f"Largest k within one standard error of it: {plateau['k']} ({plateau['mean']:{style}})"
    yield ""
    yield "The best setting's out-of-fold predictions:"


def _describe_info(summary: Info) -> Paragraphs:
    def brief(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{name} = {brief(one)}" for name, one in value.items() if one is not None)
        if isinstance(value, list | tuple):
            return ", ".join(map(str, value[:12])) + (f", … ({len(value):,})" if len(value) > 12 else "")
        return str(value)

    hidden = ("status", "command", "arrays", "summary", "warnings", "inputs", "schema")
    yield from _describe_schema(summary.get("schema", []))
    facts = {name: value for name, value in summary.items() if value and name not in hidden}
    yield ShownTable(
        ("", ""), ((name.replace("_", " "), brief(value)) for name, value in facts.items()), left=2
    )
    yield from _describe_weights(summary.get("summary", {}))
    if inputs := summary.get("inputs"):
        yield ""
        made_from = (
            (part, brief(one["paths"] or "(in memory)"), one["fingerprint"]) for part, one in inputs.items()
        )
        yield ShownTable(("made from", "path", "fingerprint"), made_from, left=3)
    if "arrays" in summary:
        rows = (
            (name, " × ".join(map(str, one["shape"])), one["dtype"], one["chunk_rows"])
            for name, one in summary["arrays"].items()
        )
        yield ""
        yield ShownTable(("array", "shape", "type", "rows a chunk"), rows, left=3)
    if "scores" in summary.get("summary", {}):
        yield ""
        yield from _describe_scores(summary["summary"]["scores"], summary["summary"].get("baseline_scores"))


def _describe_run(summary: Summary) -> Paragraphs:
    for entry in summary["files"]:
        if "error" in entry:
            yield f"{entry['input']} failed: {entry['error']}"
        elif "rows" in entry:
            yield f"{entry['input']}:"
            yield from describe(entry)
        elif entry.get("accepted"):
            verb = "Would release" if entry["status"] == "planned" else "Released"
            yield f"{verb} the output of {entry['input']} as {entry['output']}"
        if entry.get("held"):
            yield f"{entry['input']} is held: {' '.join(entry['gates'])}"
    held = f", {summary['held']} held" if summary["held"] else ""
    done = "to do" if any(entry["status"] == "planned" for entry in summary["files"]) else "done"
    yield f"{summary['done']} {done}, {summary['skipped']} already done, {summary['failed']} failed{held}"
