"""The way into `cv`: cross-validate, and then with `--save-model` fit the best setting."""

from typing import Any, cast

from tileknn.errors import InputChangedError
from tileknn.jobs.commands.cv.grid import settings_to_fit
from tileknn.jobs.commands.cv.stages import validation_stages
from tileknn.jobs.commands.fit import fit_stages
from tileknn.jobs.inputs.job import Job, open_job
from tileknn.jobs.outputs.files import checked_output
from tileknn.jobs.plan.needs import totals
from tileknn.jobs.result import Result
from tileknn.jobs.runner import run_job
from tileknn.jobs.settings.options import GRID, Settings
from tileknn.storage.location import Location
from tileknn.storage.store.findings import SettingScore


def validate_and_keep(settings: Settings, train: Any) -> Result:
    job = open_job("cv", settings, train)
    source = job.train
    taken = source.locations if settings.output is None else [*source.locations, Location.of(settings.output)]
    if (model := checked_output(settings.save_model, "fit", taken)) is None:
        return run_job(job, validation_stages)
    if settings.dry_run:
        return _plan_both(job, settings, train)
    # Refused now rather than after the search, unless it may be this very run's own model.
    if (earlier := model.manifest()) is None or not source.is_as_recorded(earlier):
        model.finished(None, overwrite=settings.overwrite)
    source.remember()
    fingerprint = source.fingerprint
    result = run_job(job, validation_stages)
    fit = open_job("fit", settings_to_fit(settings, result.summary["best"]), train)
    if fit.train.fingerprint != fingerprint:
        raise InputChangedError(source.source.name)
    summary, fitted = result.summary, run_job(fit, fit_stages).summary
    summary["model"] = fitted["output"]
    summary["stages"] = summary.get("stages", []) + fitted.get("stages", [])
    summary["warnings"] = list(dict.fromkeys(summary["warnings"] + fitted["warnings"]))
    return result


def _plan_both(job: Job, given: Settings, train: Any) -> Result:
    """The plan of the validation, and then that of fitting the grid's last setting, as if it won."""
    result, last = run_job(job, validation_stages), {name: getattr(job.settings, name)[-1] for name in GRID}
    if "k" not in given.given:  # The default grid shrinks to fit the rows.
        last["k"] = min(last["k"], max(1, result.summary["rows"] // 2))
    fit = open_job("fit", settings_to_fit(given, cast(SettingScore, last)), train)
    plan, fitting = result.summary["plan"], run_job(fit, fit_stages).summary["plan"]
    # The validation's staged rows are gone by then, but not its output.
    disk = {stage["name"]: stage["disk"] for stage in plan["stages"]}
    written = disk["commit"] - disk["prepare"] if given.output else 0
    plan |= totals(plan["stages"] + [one | {"disk": one["disk"] + written} for one in fitting["stages"]])
    return result
