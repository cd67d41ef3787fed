"""What every job goes through: plan, claim the output, build in a workspace, publish, summarize."""

import errno
import functools
import logging
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from dask.system import CPU_COUNT

from tileknn.errors import InputError, RunError
from tileknn.jobs import machine
from tileknn.jobs.ending import apply_gates
from tileknn.jobs.inputs import Input
from tileknn.jobs.outputs import checked_output, export_run, export_store, result_of_store, result_of_table
from tileknn.jobs.progress import show_progress
from tileknn.jobs.result import Result
from tileknn.jobs.settings import Settings
from tileknn.jobs.text import printable
from tileknn.pipeline.engine import Engine
from tileknn.pipeline.executor import Threads
from tileknn.pipeline.plan import Capacity, Sizes
from tileknn.storage.dataset import Dataset
from tileknn.storage.fingerprint import digest_of, fingerprint_files
from tileknn.storage.folder import Folder
from tileknn.storage.location import Location, redact
from tileknn.storage.output import Output
from tileknn.storage.rows import MemoryRows
from tileknn.storage.store import FORMAT_VERSION, Store, open_store

if TYPE_CHECKING:
    from tileknn.jobs.cluster import Cluster

# What a reader or a writer needs at the least.
_STREAM_BYTES = 2**27


@dataclass
class Run:
    """What a job has to build with."""

    engine: Engine
    folder: Folder
    shared: bool  # Whether other processes do the work.
    manifest: dict[str, Any]
    datasets: dict[str, Dataset] = field(default_factory=dict)

    @functools.cached_property
    def result(self) -> Folder:
        return self.folder / "result"

    def dataset(self, source: Input, folder: Folder | None = None) -> Dataset:
        folder = folder or self.folder / source.part
        self.datasets[source.part] = source.dataset(folder, self.engine.observer, shared=self.shared)
        return self.datasets[source.part]


class Job(Protocol):
    command: str
    settings: Settings
    inputs: Sequence[Input]

    def identity(self) -> dict[str, Any]:
        """All but the inputs that shapes the output."""

    def plan(self, capacity: Capacity) -> dict[str, Any]:
        """Refuse what cannot work, and size the rest, without reading any rows."""

    def build(self, run: Run) -> Store:
        """The output, sealed in `run.result`. Its manifest's `summary` must not depend on the plan."""


def ceiling(settings: Settings) -> int:
    return settings.memory or machine.memory_limit() // 2


def stream_memory(settings: Settings) -> int:
    """For a reader or a writer. Not all that is spare, since a batch is written while the next is read."""
    return max(_STREAM_BYTES, Capacity(1, 1, ceiling(settings)).spare_bytes * 2 // 3)


def local_capacity(settings: Settings) -> Capacity:
    workers = settings.workers or CPU_COUNT
    if settings.cluster == "local":
        return Capacity(
            workers, 1, settings.memory or ceiling(settings) // workers, least_bytes=_STREAM_BYTES
        )
    return Capacity(1, workers, ceiling(settings), least_bytes=_STREAM_BYTES)


def carry_out(job: Job, *, keep_arrays: bool = True, replace_own: bool = False) -> Result:
    """`keep_arrays`: without an output, hand the arrays back in memory.
    `replace_own`: an earlier output of ours may be replaced without `overwrite`."""
    started, settings = time.perf_counter(), job.settings
    sources = [location for one in job.inputs for location in one.locations]
    output = checked_output(settings.output, job.command, sources)
    report = checked_output(settings.report, "report", sources)
    if report is not None:
        report.check_replaceable(overwrite=settings.overwrite)
    with _explained(), ExitStack() as stack:
        connection = functools.cache(lambda: _connect(settings, stack))
        remote = settings.client is not None or settings.cluster not in (None, "local")
        if settings.dry_run:
            plan = job.plan(connection().capacity() if remote else local_capacity(settings))
            return Result(
                _summary(
                    job, {"status": "planned", "rows": plan["rows"], "plan": plan}, started, 0, plan["tasks"]
                ),
                {},
            )
        if not remote:
            job.plan(local_capacity(settings))
        manifest = (
            _manifest(job, output)
            if output or report or remote or settings.cluster
            else {"kind": job.command, "settings": job.identity()}
        )
        if output is not None:
            stack.enter_context(output.claim())
            overwrite = settings.overwrite or (replace_own and output.manifest() is not None)
            done = output.finished(manifest["run"], overwrite=overwrite)
            # A table holds too little for a report, so a missing report means doing the work again.
            if done is not None and (output.is_store or report is None or report.is_of(manifest["run"])):
                return _already_done(job, output, report, done, started)
        cluster = connection() if remote or settings.cluster else None
        if cluster is not None and remote:
            job.plan(cluster.capacity())
        folder = stack.enter_context(_workspace(job, output, manifest, shared=cluster is not None))
        if cluster is not None:
            _admit(cluster, job, folder)
        with show_progress(quiet=settings.quiet) as observer:
            executor = cluster or Threads(local_capacity(settings))
            engine = Engine(executor, observer, Sizes(settings.block_rows, settings.span_rows))
            run = Run(engine, folder, cluster is not None, manifest)
            store = job.build(run)
        if "run" in manifest:
            for one in job.inputs:
                one.check_unchanged()
        if report is not None:
            _write_report(store, report, run.datasets)
        stored = store.manifest["summary"] | ({"kernels": sorted(engine.kernels)} if engine.tasks else {})
        summary = functools.partial(_summary, job, started=started, reused=engine.reused, total=engine.tasks)
        if output is None:
            return (
                result_of_store(summary(stored), _in_memory(store))
                if keep_arrays
                else Result(summary(stored), {})
            )
        assert store.location is not None
        if output.is_store:
            output.publish_store(store.location)
            output.clear()
            return result_of_store(summary(stored), open_store(output.location))
        table = export_store(
            store, output, folder, raw_text=settings.raw_text, memory=stream_memory(settings)
        )
        output.clear()
        return result_of_table(summary(stored | table["summary"]), output, table)


def _manifest(job: Job, output: Output | None) -> dict[str, Any]:
    identity = job.identity()
    run = digest_of([FORMAT_VERSION, job.command, identity, [one.fingerprint() for one in job.inputs]])
    run = run if output is None else export_run(run, output, raw_text=job.settings.raw_text)
    return {
        "kind": job.command,
        "run": run,
        "settings": identity,
        "inputs": {one.part: one.description() for one in job.inputs},
    }


def _already_done(
    job: Job, output: Output, report: Output | None, manifest: dict[str, Any], started: float
) -> Result:
    output.clear()
    chunks = manifest.get("chunks", 1)
    summary = _summary(job, manifest["summary"] | {"already_done": True}, started, chunks, chunks)
    if not output.is_store:
        return result_of_table(summary, output, manifest)
    store = open_store(output.location)
    if report is not None and not report.is_of(manifest["run"]):
        _write_report(store, report, None)
    return result_of_store(summary, store)


def _write_report(store: Store, report: Output, datasets: Mapping[str, Dataset] | None) -> None:
    from tileknn.jobs.reporting import write_report

    write_report(store, report, datasets)


def _connect(settings: Settings, stack: ExitStack) -> "Cluster":
    from tileknn.jobs.cluster import connect

    return stack.enter_context(connect(settings, local_capacity(settings)))


def _admit(cluster: "Cluster", job: Job, folder: Folder) -> None:
    assert folder.location is not None
    token = folder.location / f"started-{uuid.uuid4().hex}"
    token.write(b"")
    in_place = [one for one in job.inputs if one.source.in_place is not None and one.locations]
    cluster.admit(
        token, tuple((tuple(one.locations[:1]), fingerprint_files(one.locations[:1])) for one in in_place)
    )


@contextmanager
def _workspace(
    job: Job, output: Output | None, manifest: Mapping[str, Any], *, shared: bool
) -> Iterator[Folder]:
    if output is not None:
        resumed = (output.workspace / manifest["run"]).exists()
        try:
            yield output.folder(manifest["run"])
        except InputError:
            if not resumed:  # Mended input makes another run, so nothing here would be used again.
                output.discard(manifest["run"])
            raise
    elif shared or not all(one.in_memory for one in job.inputs):
        scratch = Location.of(job.settings.scratch or tempfile.gettempdir()) / f"tileknn-{uuid.uuid4().hex}"
        scratch.make_folder(private=True)
        try:
            yield Folder(scratch)
        finally:
            scratch.remove()
    else:
        yield Folder()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = (
            "Free some space, and the" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "The"
        )
        raise RunError(f"{redact(str(error))}. {remedy} same command resumes the job.") from error


def _in_memory(store: Store) -> Store:
    if store.location is None:
        return store
    return Store(store.manifest, {name: MemoryRows(np.array(store.whole(name))) for name in store.arrays})


def log_warnings(summary: Mapping[str, Any]) -> None:
    for warning in summary["warnings"]:
        logging.getLogger("tileknn").warning("%s", printable(warning))


def _summary(job: Job, stored: Mapping[str, Any], started: float, reused: int, total: int) -> dict[str, Any]:
    settings = job.settings
    summary = {"status": "ok", "command": job.command, "warnings": [], **stored}
    summary["warnings"] = [
        *(warning for one in job.inputs for warning in one.source.warnings),
        *summary["warnings"],
    ]
    apply_gates(summary, settings)
    log_warnings(summary)
    return summary | {
        "output": settings.output and redact(settings.output),
        "report": settings.report and redact(settings.report),
        "blocks": {"total": total, "reused": reused},
        "seconds": time.perf_counter() - started,
        "peak_memory": machine.peak_memory(),
    }
