"""The way from a call with `compute=False` to its xarray dataset."""

from dataclasses import replace
from typing import Any

import xarray

from tileknn.jobs.commands.choose_scale import with_chosen_scale
from tileknn.jobs.commands.lazy.graph import lazy_arrays
from tileknn.jobs.commands.lazy.queries import LazyQueries, stand_ins
from tileknn.jobs.commands.lazy.tasks import QueryReader, example_of
from tileknn.jobs.commands.lazy.training import prepare_now
from tileknn.jobs.exit_codes import log_choices, log_warnings
from tileknn.jobs.findings.answers import BALANCED_SHARES
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.inputs.job import open_job
from tileknn.jobs.outputs.side_files import with_reading_warnings
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import JobName, Summary, summary_of
from tileknn.storage.writers.xarray_dataset import as_xarray


def lazy_dataset(command: JobName, settings: Settings, train: Any, query: Any) -> xarray.Dataset:
    """Prepare the training rows now, and leave the queries to a graph."""
    standing_in, stand_in = stand_ins(settings, query)
    job = with_chosen_scale(open_job(command, standing_in, train, stand_in))
    assert job.query is not None
    queries = LazyQueries(query, settings, job.query)
    example = example_of(queries.opener.example(list(queries.axes)))
    training = prepare_now(job, replace(example, features=job.query.sketch().features))
    arrays = lazy_arrays(training, queries, QueryReader(queries.opener, example, training.query_numbering))
    prepared, _, builder, findings, _ = training.ready
    if builder.predictor is not None and (classes := builder.predictor.outcomes.classes) is not None:
        arrays["classes"] = classes
    summary = summary_of(findings) | (job.scale_trial or Summary())
    summary["warnings"] = with_reading_warnings(job, findings) + column_warnings(job.settings, prepared)
    summary["warnings"] += [BALANCED_SHARES] * (
        job.settings.class_weight == "balanced" and "classes" in arrays
    )
    log_choices(summary)
    log_warnings(summary)
    return as_xarray(arrays)
