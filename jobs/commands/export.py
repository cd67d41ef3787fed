"""`export`: a stored result as a single file, or as a folder of Parquet parts."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from tileknn.errors import InputError
from tileknn.jobs.cluster.resources import check_writer, local_capacity
from tileknn.jobs.exit_codes import explaining_os_errors, log_warnings
from tileknn.jobs.inputs.rules import Usage, check_given
from tileknn.jobs.outputs.files import checked_output
from tileknn.jobs.outputs.origin import export_run
from tileknn.jobs.outputs.tables import export_store
from tileknn.jobs.progress import show_progress
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import Summary
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.executor import Threads
from tileknn.storage.location import Location
from tileknn.storage.store.group import ResultStore, open_store
from tileknn.storage.workspace.folder import DiskFolder
from tileknn.storage.writers.sizes import TableShape, writer_bytes


def open_result(path: str) -> ResultStore:
    location = Location.of(path)
    if location.exists() and not location.is_folder():
        raise InputError(
            f"{location} is a single file, but this command needs a result in a .zarr store. Run the job "
            "with `-o result.zarr`, and give that."
        )
    return ResultStore.of(open_store(location))


def export(path: str, options: Mapping[str, Any]) -> Summary:
    started, settings, store = time.perf_counter(), Settings.parse("export", options), open_result(path)
    output = checked_output(settings.output, "export", [Location.of(path)])
    assert output is not None
    check_given(Usage("export", settings))
    table = TableShape.of(store)
    check_writer(settings, writer_bytes(output.suffix, table.one_part() if output.is_parts else table))
    run = export_run(store.manifest.run, output, raw_text=settings.raw_text)
    with explaining_os_errors(), output.claim() as claim:
        manifest = done = output.finished((store.kind, run), overwrite=settings.overwrite)
        if manifest is None:
            with (
                nullcontext(claim.begin(run)) if output.is_parts else claim.temporary() as folder,
                _engine(settings, folder, quiet=settings.quiet or not output.is_parts) as engine,
            ):
                manifest = export_store(store, claim, run, settings, engine, folder)
        claim.clear()
    summary = Summary(
        status="ok",
        command="export",
        rows=manifest.summary["rows"],
        escaped_cells=manifest.summary["escaped_cells"],
        warnings=manifest.summary["warnings"],
        already_done=done is not None,
        output=str(output.location),
        seconds=time.perf_counter() - started,
    )
    log_warnings(summary)
    return summary


@contextmanager
def _engine(settings: Settings, folder: DiskFolder, *, quiet: bool) -> Iterator[Engine]:
    capacity, cluster = local_capacity(settings), None
    with ExitStack() as stack:
        if settings.cluster is not None:
            from tileknn.jobs.cluster.connection import connect

            cluster = stack.enter_context(connect(settings, capacity))
            cluster.admit(folder, [])
        observer = stack.enter_context(show_progress(quiet=quiet))
        yield Engine(cluster or Threads(capacity), observer, is_shared=cluster is not None)
