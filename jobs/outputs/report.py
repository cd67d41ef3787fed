"""A report is written from a result, and from the rows behind it if those can still be found."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import BinaryIO

from tileknn.errors import InputError
from tileknn.jobs.cluster.resources import local_capacity, stream_memory
from tileknn.jobs.inputs.defaults import settings_as_read
from tileknn.jobs.inputs.input import EVERY_ROW, Input
from tileknn.jobs.inputs.requests import LEARNING, purpose_of, query_request, training_request
from tileknn.jobs.report.page import render_page
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.text import warn
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.executor import Threads
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.manifest import Manifest
from tileknn.storage.workspace.output import Claim
from tileknn.storage.workspace.scratch import scratch_folder


def write_report(store: ResultStore, claim: Claim, datasets: Mapping[str, Dataset] | None) -> None:
    """Write the page. Without `datasets`, the inputs are looked for where the result found them."""
    with _reopened(store) if datasets is None else nullcontext(datasets) as rows:
        page = render_page(store, rows)

    def write(stream: BinaryIO) -> Manifest:
        stream.write(page.encode())
        result, summary = store.manifest, Findings(rows=store.manifest.summary["rows"])
        if "gates" in result.summary:
            summary["gates"] = result.summary["gates"]
        return Manifest(kind="report", run=result.run, inputs=result.inputs, summary=summary)

    claim.clear()
    claim.write_file(write)


@contextmanager
def _reopened(store: ResultStore) -> Iterator[dict[str, Dataset]]:
    """The result's inputs, or none if they have gone or changed. A result does not carry their rows."""
    engine = Engine(Threads(local_capacity(Settings())))
    with scratch_folder(None) as scratch:
        try:
            datasets = {one.name: one.dataset(engine, scratch, has_output=False) for one in _inputs(store)}
        except InputError as error:
            warn(f"The report has no pictures of rows: {error}")
            datasets = {}
        yield datasets


def _inputs(result: ResultStore) -> Iterator[Input]:
    manifest, outcome = result.manifest, "label" if "classes" in result.arrays else "target"
    settings = settings_as_read(manifest)
    purpose = purpose_of(manifest.kind, settings)
    request = training_request(settings, stream_memory(settings), purpose)
    request = replace(request, drop_is_shared=True, only_samples=manifest.kind in LEARNING)
    for part in sorted(manifest.inputs, reverse=True):  # The training set, then the query.
        described = manifest.inputs[part]
        if described.paths is None:
            raise InputError(f"the {part} rows were in memory. Pass report= to the job itself.")
        one = Input(described.paths, request, part, settings.rows if part == "query" else EVERY_ROW)
        if not one.is_as_recorded(manifest):
            raise InputError(f"{one.source.name} has changed since the result was made.")
        yield one
        request = query_request(settings, one, outcome, request.memory)
