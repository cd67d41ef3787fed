"""A summary, for people. Users' text is never read as markup or as terminal commands."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from tileknn.jobs.summary import CellSummary, ColumnUse, Info, PlanSummary, Summary
from tileknn.jobs.text import printable
from tileknn.storage.store.findings import ClassScores, CoverageFindings, Features, Findings, Scores
from tileknn.storage.wording import counted

_MOST_CLASSES = 30
_MOST_FOLDS = 10
_MOST_NAMES = 8
_MOST_NUMBERS = 30


def _say(line: str) -> None:
    print(printable(line))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    from rich.console import Console  # Slow to import, and most summaries have no table.
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=any(header))
    for position, name in enumerate(header):
        table.add_column(name, justify="left" if position < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=10_000)).print(table)


def show(summary: Summary | Info) -> None:
    if summary["command"] == "info":
        _show_info(summary)
    elif summary["command"] == "run":
        _show_run(summary)
    elif summary["command"] == "delete":
        verb = "Would delete" if summary["status"] == "planned" else "Deleted"
        rows = counted(summary["deleted"], "row")
        _say(f"{verb} {rows} from {summary['output']}, which has {summary['rows']:,}.")
    elif "plan" in summary:
        _show_schema(summary["schema"])
        _show_scale(summary)
        _show_plan(summary["plan"])
    else:
        if "results" in summary:
            _show_grid(summary)
        if "scores" in summary:
            _show_scores(summary["scores"], summary.get("baseline_scores"))
        if "coverage" in summary:
            _show_coverage(summary["coverage"])
        _show_outcome(summary)


def _show_schema(schema: list[ColumnUse]) -> None:
    # Of a wide table, the plain numbers would bury the rest.
    numbers = [one for one in schema if one["use"] == "number"]
    if shown := [one for one in schema if one["use"] != "number" or one in numbers[:_MOST_NUMBERS]]:
        _table(("column", "is", "because"), (list(one.values()) for one in shown), left=3)
        if len(shown) < len(schema):
            _say("… and further numbers")
        print()


def _show_scale(summary: Summary) -> None:
    if "scale" in summary:
        _say(f"Chose --scale {summary['scale']}: {summary['scale_reason']}.")


def _show_weights(findings: Findings) -> None:
    if weights := [f"{name}={weight:g}" for name, weight in findings.get("column_weights", {}).items()]:
        _say(f"Column weights, heaviest first: {_some(weights, len(weights))}")


def _show_plan(plan: PlanSummary) -> None:
    stages = (
        (one["name"], one["does"], f"{one['tasks']:,}", decimal(one["memory"]), decimal(one["disk"]))
        for one in plan["stages"]
    )
    _table(("stage", "what it does", "tasks", "memory", "disk"), stages, left=2)
    print()
    totals = (
        (name.replace("_", " "), decimal(value) if "bytes" in name or "memory" in name else f"{value:,}")
        for name, value in plan.items()
        if isinstance(value, int)
    )
    _table(("", ""), [*([("route", plan["route"])] if "route" in plan else []), *totals])
    if "cells" in plan:
        _show_cells(plan["cells"], "are expected to skip")


def _show_outcome(summary: Summary) -> None:
    what = counted(summary["rows"], "row")
    if isinstance(features := summary.get("features"), int):
        what += f" × {counted(features, 'feature')}"
    elif features is not None:
        _show_features(features)
    _show_weights(summary)
    if "hint" in summary:
        _say(summary["hint"])
    _show_scale(summary)
    if "cells" in summary:
        _show_cells(summary["cells"], "skipped")
    if "pairs" in summary:
        what += f", {counted(summary['pairs'], 'pair')}"
    if "replaced" in summary:
        what += f", {summary['replaced']:,} of them replaced"
    if "duplicates" in summary:
        what += f", {summary['duplicates']:,} of them duplicates"
    if "outliers" in summary:
        what += f", {summary['outliers']:,} of them outliers"
    if summary.get("new_files") == 0:
        _say(f"Nothing is new to {summary['output']} ({what}).")
    elif summary.get("already_done"):
        _say(f"{summary['output']} is already done, from the same inputs and settings ({what}).")
    else:
        details = [f"{summary['seconds']:.1f} s", *summary.get("kernels", ())]
        if reused := "blocks" in summary and summary["blocks"]["reused"]:
            details.append(f"{reused} of {summary['blocks']['total']} blocks reused")
        wrote = f"Wrote {summary['output']}: " if summary["output"] else ""
        _say(f"{wrote}{what} ({'; '.join(details)})")
    for kind, verb in (("model", "is"), ("report", "is"), ("neighbors", "are")):
        if place := summary.get(kind):
            _say(f"The {kind} {verb} in {place}")


def _show_cells(cells: CellSummary, verb: str) -> None:
    line = f"{cells['count']:,} cells"
    if "skipped" in cells:  # Rounded down, since no search skips everything.
        line += f" {verb} {math.floor(1000 * cells['skipped']) / 10}% of the pairs"
    _say(f"{line} ({decimal(cells['bytes'])} on disk)" if cells["bytes"] else line)


def _show_features(features: Features) -> None:
    def listed(count: int, noun: str, names: list[str]) -> str:
        has_names = not all(map(str.isdigit, names)) or (noun == "category" or bool(features["left_out"]))
        return counted(count, noun) + (f" ({_some(names, count)})" if has_names else "")

    categories, keys = len(features["categories"]), features.get("keys", [])
    kinds = [
        (features["count"] - categories - len(keys), "number", features["numbers"]),
        (categories, "category", features["categories"]),
        (len(keys), "key", keys),
    ]
    _say(f"Features: {' and '.join(listed(*kind) for kind in kinds if kind[0])}")
    if left_out := [f"{name} ({reason})" for name, reason in features["left_out"].items()]:
        _say(f"Left out: {_some(left_out, len(left_out))}. To choose the columns yourself, use --features.")


def _some(names: list[str], count: int) -> str:
    rest = f", and {count - _MOST_NAMES:,} more" if count > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + rest


def _show_scores(scores: Scores, baseline: Mapping[str, float] | None) -> None:
    if "accuracy" not in scores:
        errors = "MAE {mae:.6g}, RMSE {rmse:.6g}, R² {r2:.4f}"
        _say(f"{errors.format_map(scores)} on {counted(scores['rows'], 'row')}")
        if baseline:
            _say(f"Baseline (always the mean): {errors.format_map(baseline)}")
        return
    if "per_class" in scores:
        _show_classes(scores["per_class"])
    _say(f"Accuracy {scores['accuracy']:.2%} ({scores['correct']:,} of {scores['rows']:,})")
    if baseline:
        _say(f"Baseline (always the commonest class): {baseline['accuracy']:.2%}")
    if "roc_auc" in scores:
        _say(f"ROC AUC {scores['roc_auc']:.4f}")


def _show_coverage(found: CoverageFindings) -> None:
    rows = counted(found["calibration_rows"], "row")
    line = f"Coverage: {100 * found['asked']:g}% asked, calibrated on {rows}"
    if "reached" in found:
        line += f"; {found['reached']:.1%} reached on {counted(found['rows'], 'row')}"
    if "mean_width" in found:
        line += f"; mean width {found['mean_width']:.6g}"
    if "mean_size" in found:
        line += f"; {found['mean_size']:.2f} classes in a set, and {found['empty_sets']:,} sets empty"
    _say(line)


def _show_classes(per_class: Mapping[str, ClassScores]) -> None:
    classes = list(per_class.items())
    if len(classes) > _MOST_CLASSES:
        _say(f"The {_MOST_CLASSES} classes with the lowest F1, of {len(classes):,} (--json has all):")
        classes = sorted(classes, key=lambda item: item[1]["f1"])[:_MOST_CLASSES]
    rows = (
        (name, *(f"{one[key]:.4f}" for key in ("precision", "recall", "f1")), f"{one['support']:,}")
        for name, one in classes
    )
    _table(("class", "precision", "recall", "F1", "rows"), rows)


def _show_grid(summary: Summary) -> None:
    best, plateau, scoring = summary["best"], summary["within_one_standard_error"], summary["scoring"]
    style, fold_style = (".6g", ".4g") if scoring in ("rmse", "mae") else (".4f", ".3f")
    rows = []
    for row in summary["results"]:
        setting = "*" if row == best else "", row["metric"], row["scale"], row["weights"], row["k"]
        folds = " ".join(format(score, fold_style) for score in row["folds"][:_MOST_FOLDS])
        more = " …" if len(row["folds"]) > _MOST_FOLDS else ""
        rows.append((*setting, format(row["mean"], style), format(row["std"], style), folds + more))
    _table(("", "metric", "scale", "weights", "k", scoring, "std", "folds"), rows, left=4)
    print()
    options = f"-k {best['k']} --metric {best['metric']} --weights {best['weights']} --scale {best['scale']}"
    _say(f"Best: {options} ({scoring} {best['mean']:{style}} ± {best['std']:{style}})")
    if "baseline" in summary:
        _say(f"Baseline: {summary['baseline']:{style}}. {summary.get('shortfall', '')}".rstrip(". "))
    _say(f"Largest k within one standard error of it: {plateau['k']} ({plateau['mean']:{style}})")
    print("\nThe best setting's out-of-fold predictions:")


def _show_info(summary: Info) -> None:
    def brief(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{name} = {brief(one)}" for name, one in value.items() if one is not None)
        if isinstance(value, list | tuple):
            return ", ".join(map(str, value[:12])) + (f", … ({len(value):,})" if len(value) > 12 else "")
        return str(value)

    hidden = ("status", "command", "arrays", "summary", "warnings", "inputs", "schema")
    _show_schema(summary.get("schema", []))
    facts = {name: value for name, value in summary.items() if value and name not in hidden}
    _table(("", ""), ((name.replace("_", " "), brief(value)) for name, value in facts.items()), left=2)
    _show_weights(summary.get("summary", {}))
    if inputs := summary.get("inputs"):
        print()
        made_from = (
            (part, brief(one["paths"] or "(in memory)"), one["fingerprint"]) for part, one in inputs.items()
        )
        _table(("made from", "path", "fingerprint"), made_from, left=3)
    if "arrays" in summary:
        rows = (
            (name, " × ".join(map(str, one["shape"])), one["dtype"], one["chunk_rows"])
            for name, one in summary["arrays"].items()
        )
        print()
        _table(("array", "shape", "type", "rows a chunk"), rows, left=3)
    if "scores" in summary.get("summary", {}):
        print()
        _show_scores(summary["summary"]["scores"], summary["summary"].get("baseline_scores"))


def _show_run(summary: Summary) -> None:
    for entry in summary["files"]:
        if "error" in entry:
            _say(f"{entry['input']} failed: {entry['error']}")
        elif "rows" in entry:
            _say(f"{entry['input']}:")
            show(entry)
        elif entry.get("accepted"):
            verb = "Would release" if entry["status"] == "planned" else "Released"
            _say(f"{verb} the output of {entry['input']} as {entry['output']}")
        if entry.get("held"):
            _say(f"{entry['input']} is held: {' '.join(entry['gates'])}")
    held = f", {summary['held']} held" if summary["held"] else ""
    _say(f"{summary['done']} done, {summary['skipped']} already done, {summary['failed']} failed{held}")
