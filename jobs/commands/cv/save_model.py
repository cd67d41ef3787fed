"""The way into `cv`: cross-validate, and then with `--save-model` fit the best setting."""

from typing import Any

from tileknn.errors import InputChangedError
from tileknn.jobs.commands.cv.grid import settings_to_fit
from tileknn.jobs.commands.cv.job import ValidationJob
from tileknn.jobs.commands.fit import FitJob
from tileknn.jobs.inputs.job import open_job
from tileknn.jobs.outputs.files import checked_output
from tileknn.jobs.outputs.runner import run_job
from tileknn.jobs.result import Result
from tileknn.jobs.settings.options import Settings
from tileknn.storage.location import Location


def validate_and_keep(settings: Settings, train: Any, *, keep_arrays: bool) -> Result:
    job = ValidationJob(open_job("cv", settings, train))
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
    fit = FitJob(open_job("fit", settings_to_fit(settings, result.summary["best"], source.layout), train))
    if fit.inputs[0].fingerprint != fingerprint:
        raise InputChangedError(source.source.name)
    fitted = run_job(fit).summary
    result.summary["model"] = fitted["output"]
    result.summary["warnings"] = list(dict.fromkeys(result.summary["warnings"] + fitted["warnings"]))
    return result
