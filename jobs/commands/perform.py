"""The way from a command's name and options to its job, for Python, the command line and job files."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tileknn.jobs.cluster.resources import naming_the_ceiling
from tileknn.jobs.inputs.job import open_job
from tileknn.jobs.outputs.hold import Hold
from tileknn.jobs.result import Result
from tileknn.jobs.runner import run_job
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import JobName


def perform(
    command: JobName,
    train: Any,
    query: Any,
    options: Mapping[str, Any],
    hold: Hold | None = None,
    **more: Any,
) -> Result:
    """Parse a command's options and run its job, importing no other command. Warnings are not logged.

    `hold` is where the output of an inbox's file goes if a gate trips. `more` sets the fields of `Settings`
    that are no options, such as `returns_arrays`.
    """
    settings = replace(Settings.parse(command, options), **more)
    with naming_the_ceiling(settings):
        if command == "cv":
            from tileknn.jobs.commands.cv.save_model import validate_and_keep

            return validate_and_keep(settings, train)
        if command == "import":
            from tileknn.jobs.commands.import_data import import_rows

            return import_rows(settings, train)
        if command == "delete":
            from tileknn.jobs.commands.delete import delete_rows

            return delete_rows(settings, train, query)
        job = open_job(command, settings, train, query)
        if job.chooses_scale:
            from tileknn.jobs.commands.choose_scale import with_chosen_scale

            job = with_chosen_scale(job)
        if command == "fit":
            from tileknn.jobs.commands.fit import fit_stages

            return run_job(job, fit_stages)
        if command == "dedup":
            from tileknn.jobs.commands.dedup import dedup_stages

            return run_job(job, dedup_stages)
        if command == "outliers":
            from tileknn.jobs.commands.outliers import outliers_stages

            return run_job(job, outliers_stages)
        from tileknn.jobs.commands.query import query_stages
        from tileknn.jobs.outputs.stored_search import search_to_build_on

        return run_job(job, query_stages, search_to_build_on, hold=hold)
