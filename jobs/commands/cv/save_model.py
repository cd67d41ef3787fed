"""The way into `cv`: cross-validate, and then with `--save-model` fit the best setting."""

from dataclasses import replace
from typing import Any

from tileknn.errors import InputChangedError
from tileknn.jobs.commands.cv.job import ValidationJob
from tileknn.jobs.commands.fit import FitJob
from tileknn.jobs.outputs.files import checked_output
from tileknn.jobs.outputs.runner import run_job
from tileknn.jobs.result import Result
from tileknn.jobs.settings.options import GRID, Settings
from tileknn.pipeline.kernels.metric import METRICS
from tileknn.storage.location import Location
from tileknn.storage.readers.columns.column_kinds import KEPT


def validate_and_keep(settings: Settings, train: Any, *, keep_arrays: bool) -> Result:
    job = ValidationJob(settings, train)
    (source,) = job.inputs
    taken = source.locations if settings.output is None else [*source.locations, Location.of(settings.output)]
    model = checked_output(settings.save_model, "fit", taken)
    if model is None or settings.dry_run:
        return run_job(job, keep_arrays=keep_arrays)
    # Refused now rather than after the search, unless it may be this very run's own model.
    if (earlier := model.manifest()) is None or not source.is_as_recorded(earlier):
        model.finished(lambda _: False, overwrite=settings.overwrite)
    source.remember()
    fingerprint = source.fingerprint
    result = run_job(job, keep_arrays=keep_arrays)
    best = result.summary["best"]
    kept = tuple(name for name, reason in source.layout.left_out.items() if reason == KEPT)
    applies = {"p": METRICS[best["metric"]].takes_p, "temperature": best["weights"] == "softmax"}
    meant_for_others = {name for name in applies if not applies[name]}
    fitting = replace(
        settings,
        k=(best["k"],),
        metric=(best["metric"],),
        weights=(best["weights"],),
        scale=(best["scale"],),
        output=settings.save_model,
        report=None,
        proba=False,
        keep=(),
        drop=settings.drop + kept,
        # The best setting goes before a model's own.
        given=(settings.given | set(GRID) | ({"drop"} if kept else set())) - meant_for_others,
    )
    fit = FitJob(fitting, train)
    if fit.inputs[0].fingerprint != fingerprint:
        raise InputChangedError(source.source.name)
    fitted = run_job(fit).summary
    result.summary["model"] = fitted["output"]
    result.summary["warnings"] = list(dict.fromkeys(result.summary["warnings"] + fitted["warnings"]))
    return result
