"""The way from a call with `compute=False` to its xarray dataset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from tileknn.jobs.commands.choose_scale import with_chosen_scale
from tileknn.jobs.commands.lazy.graph import lazy_arrays
from tileknn.jobs.commands.lazy.queries import LazyQueries, is_at_hand, stand_ins
from tileknn.jobs.commands.lazy.tasks import QueryReader, example_of
from tileknn.jobs.commands.lazy.training import prepare_now
from tileknn.jobs.exit_codes import log_choices, log_warnings
from tileknn.jobs.findings.answers import BALANCED_SHARES
from tileknn.jobs.findings.column_warnings import column_warnings
from tileknn.jobs.inputs.job import open_job
from tileknn.jobs.outputs.side_files import with_reading_warnings
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.stages.maps import check_axes, store_coordinates
from tileknn.jobs.summary import JobName, Summary, summary_of
from tileknn.storage.map import Map
from tileknn.storage.readers.formats.in_memory import MemoryArray
from tileknn.storage.store.maps import in_map_shape
from tileknn.storage.workspace.folder import MemoryFolder
from tileknn.storage.writers.xarray_dataset import as_xarray


def lazy_dataset(command: JobName, settings: Settings, train: Any, query: Any) -> xarray.Dataset:
    """Prepare the training rows now, and leave the queries to a graph."""
    standing_in, stand_in = stand_ins(settings, query)
    job = with_chosen_scale(open_job(command, standing_in, train, stand_in))
    assert job.query is not None
    queries = LazyQueries(query, settings, job.query)
    example = example_of(queries.opener.example(list(queries.axes)))
    training = prepare_now(job, replace(example, features=job.query.sketch().features))
    if job.map is not None:
        check_axes(job.map, training.ready.builder.columns)
    arrays = lazy_arrays(training, queries, QueryReader(queries.opener, example, training.query_numbering))
    prepared, _, builder, findings, _ = training.ready
    if builder.predictor is not None and (classes := builder.predictor.outcomes.classes) is not None:
        arrays["classes"] = classes
    summary = summary_of(findings) | (job.scale_trial or Summary())
    summary["warnings"] = with_reading_warnings(job, findings) + column_warnings(
        job.settings, prepared, job.better_scale
    )
    summary["warnings"] += [BALANCED_SHARES] * (
        job.settings.class_weight == "balanced" and "classes" in arrays
    )
    log_choices(summary)
    log_warnings(summary)
    return as_xarray(arrays) if job.map is None else _as_map(arrays, job.map, query, job.query.request.memory)


def _as_map(arrays: Mapping[str, Any], pixels_of: Map, query: Any, memory: int) -> xarray.Dataset:
    """Give the arrays the map's coordinates. Those that the stand-in lacks are QUERY's own, and stay lazy."""
    described, own = pixels_of.coordinates, getattr(query, "coords", {})
    lazy = {name for name in described if name in own and not is_at_hand(own[name].variable)}
    unread = {name: described[name]._replace(values=MemoryArray(name, np.empty(0))) for name in lazy}
    record, read = store_coordinates(
        pixels_of._replace(coordinates=described | unread), MemoryFolder(), arrays.keys(), memory
    )
    arrays, later = dict(arrays), {}
    for name, (new_name, rows) in zip(described, read.items(), strict=True):
        if name in lazy:
            later[new_name] = own[name].variable.transpose(*described[name].dimensions).drop_encoding()
        else:
            arrays[new_name] = in_map_shape(record, new_name, rows.read(0, rows.shape[0]))
    unchanged = {name for name, new_name in zip(described, read, strict=True) if name == new_name}
    return _with_indexes_of(query, as_xarray(arrays, record).assign_coords(later), unchanged)


def _with_indexes_of(query: Any, dataset: xarray.Dataset, names: set[str]) -> xarray.Dataset:
    """Put back the indexes of these coordinates that a store has no type for, such as a stacked axis or
    periods. Without them, the map would not align with QUERY."""
    for index, variables in query.xindexes.group_by_index() if names else ():
        own = dataset.xindexes.get(next(iter(variables)))
        if variables.keys() <= names and (own is None or not index.equals(own)):
            indexed = xarray.Coordinates(variables, dict.fromkeys(variables, index))
            dataset = dataset.drop_vars(list(variables)).assign_coords(indexed)
    return dataset
