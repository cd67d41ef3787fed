"""Run a job file once: gather its files' summaries, total them, and append a line to its log."""

import contextlib
import json
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from tileknn.errors import InputError, TileknnError
from tileknn.jobs.cluster import machine
from tileknn.jobs.commands.perform import perform
from tileknn.jobs.commands.run.inbox import run_inbox
from tileknn.jobs.exit_codes import TRIPPED, exit_code, failure, log_warnings
from tileknn.jobs.settings.job_file import JobFile, log_path, parse_job, read_table
from tileknn.jobs.settings.options import options_of
from tileknn.jobs.settings.spelling import in_job_file, respelled, spelling
from tileknn.jobs.summary import Summary
from tileknn.jobs.text import warn
from tileknn.storage.location import redact
from tileknn.storage.store.findings import Scores

_WORST_FIRST = (2, 1, 75, 3, 0)
_BULKY = ("results", "per_class", "confusion", "columns")


def run_job_file(
    name: str, *, quiet: bool, dry_run: bool, accept: Sequence[str] = (), rescore: bool = False
) -> Summary:
    path, typed_in, started = Path(name).absolute(), Path.cwd(), time.perf_counter()
    table = read_table(path)
    log = log_path(table, path)
    dry_run = dry_run or table.get("dry_run") is True
    record: Summary = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": "run",
        "job": str(path),
        "settings": {key: _loggable(value) for key, value in table.items()},
    }
    files: list[Summary] = []
    min_files, is_inbox, stopped = 0, False, Summary()
    with contextlib.chdir(path.parent), spelling(in_job_file):
        try:
            job = parse_job(table)
            flags = {flag: True for flag, given in (("quiet", quiet), ("dry_run", dry_run)) if given}
            options = {"quiet": False} | job.options | flags
            job = replace(
                job, options={name: options[name] for name in options_of(job.command) if name in options}
            )
            if is_inbox := job.per_file:
                marks = log.with_name(f".{path.name}.checked")
                _gather(files, run_inbox(job, marks, accept=accept, typed_in=typed_in, rescore=rescore))
            elif accept or rescore:
                raise InputError(
                    "`--accept` and `--rescore` apply to an inbox, whose output has {stem} or {parent}. Any "
                    "other output is replaced with `--overwrite`."
                )
            else:
                files.append(_run_whole(job))
            min_files = 0 if dry_run or accept else job.min_files
        except (TileknnError, OSError, KeyboardInterrupt) as error:
            stopped = failure(error)
            stopped["error"] = f"{name}: {stopped['error']}"
        record |= respelled(_totals(files, min_files) | stopped, in_job_file)
        record |= {"seconds": time.perf_counter() - started, "peak_memory": machine.peak_memory()}
        if not dry_run:
            # Files done by earlier runs would make each line longer than the last.
            news = [one for one in record["files"] if not (is_inbox and one.get("already_done"))]
            _append(log, record | {"files": news, "inputs": [one["input"] for one in news]})
    return record


def _loggable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_loggable, value))
    # JSON has no infinity, which `p` may be.
    is_plain = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else redact(str(value))


def _run_whole(job: JobFile) -> Summary:
    summary = Summary(input=redact(str(job.query or job.train)))
    summary |= perform(job.command, job.train, job.query, job.options).summary
    if summary.get("already_done") and not job.changes_dataset:  # An earlier run told the rest.
        summary["warnings"] = summary.get("gates", [])
    log_warnings(summary)
    return summary


def _gather(files: list[Summary], summaries: Iterable[Summary]) -> None:
    """Add each summary to `files` as it comes. Scores by class stay only while a single file has any, or
    they would pile up in memory. Each output has its own."""
    scored: list[Scores] = []
    for summary in summaries:
        files.append(summary)
        if "scores" in summary:
            scored.append(summary["scores"])
            for scores in scored[-2:] if len(scored) > 1 else ():
                scores.pop("per_class", None)
                scores.pop("confusion", None)


def _totals(files: list[Summary], min_files: int) -> Summary:
    worked = [one for one in files if "rows" in one and not one.get("already_done")]
    codes = [exit_code(one) for one in files]
    gates = [f"{one['input']}: {gate}" for one in files for gate in one.get("gates", ())]
    warnings = [f"{one['input']}: {warning}" for one in files for warning in one.get("warnings", ())]
    if (new := sum(one.get("new_files", 1) for one in worked if not one.get("rescored"))) < min_files:
        missing = f"New files: {new}, which is fewer than min_files = {min_files}. Check the delivery."
        warn(missing)
        codes, gates, warnings = [*codes, 3], [*gates, missing], [*warnings, missing]
    code = min(codes, key=_WORST_FIRST.index, default=0)
    totals: Summary = {
        "status": {0: "ok", 3: TRIPPED}.get(code, "failed"),
        "exit_code": code,
        "inputs": [one["input"] for one in files],
        "done": len(worked) + sum("accepted" in one and "rows" not in one for one in files),
        "skipped": sum("already_done" in one for one in files),
        "failed": sum("error" in one for one in files),
        "held": sum("held" in one for one in files),
        "rows": sum(one.get("rows", 0) for one in files),
        "blocks": {
            "total": sum(one["blocks"]["total"] for one in files if "blocks" in one),
            "reused": sum(one["blocks"]["reused"] for one in files if "blocks" in one),
        },
        "gates": gates,
        "warnings": warnings,
        "files": files,
    }
    if scored := [one["scores"] for one in files if "scores" in one]:
        totals["scores"] = scored[0] if len(scored) == 1 else _pooled(scored)
    return totals


def _pooled(scores: list[Scores]) -> Scores:
    rows = sum(one["rows"] for one in scores)

    def mean(name: Literal["accuracy", "mae", "rmse"], power: int = 1) -> float:
        return float((sum(one[name] ** power * one["rows"] for one in scores) / rows) ** (1 / power))

    if "accuracy" in scores[0]:
        return Scores(accuracy=mean("accuracy"), rows=rows)
    return Scores(mae=mean("mae"), rmse=mean("rmse", 2), rows=rows)


def _append(log: Path, record: Summary) -> None:
    def lean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: lean(one) for key, one in value.items() if key not in _BULKY}
        return list(map(lean, value)) if isinstance(value, list) else value

    line = json.dumps(lean(record))
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab", buffering=0) as file:  # One write, so that overlapping runs cannot mix their lines.
        file.write(f"{line}\n".encode())
