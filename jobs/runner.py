"""What every job goes through: plan, claim the output, run the stages in a workspace, and summarize."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from tileknn.errors import InputChangedError, InputError, SetupError
from tileknn.jobs.cluster import machine
from tileknn.jobs.cluster.resources import local_capacity
from tileknn.jobs.exit_codes import TRIPPED, explaining_os_errors
from tileknn.jobs.findings.features import describe_schema, has_other_features
from tileknn.jobs.finished import FinishedFile
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.outputs.claims import Claims, places_of
from tileknn.jobs.outputs.gates import judged
from tileknn.jobs.outputs.hold import Hold
from tileknn.jobs.outputs.origin import origin_of
from tileknn.jobs.outputs.side_files import side_run, with_reading_warnings, write_job_report
from tileknn.jobs.plan.needs import check_ceiling, describe_plan
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Run, Stage
from tileknn.jobs.progress import show_progress
from tileknn.jobs.result import Result
from tileknn.jobs.settings.spelling import on_command_line
from tileknn.jobs.summary import Summary, summary_of
from tileknn.pipeline.engine.blas_threads import serial_blas
from tileknn.pipeline.engine.capacity import Capacity, ChosenSizes
from tileknn.pipeline.engine.engine import Counts, Engine, Observer
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.planner import Planner
from tileknn.storage.location.retries import redact
from tileknn.storage.rows import MemoryRows
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import Store, open_store
from tileknn.storage.store.manifest import ExportManifest, Manifest, Origin, ResultManifest
from tileknn.storage.workspace.folder import DiskFolder, Folder, MemoryFolder
from tileknn.storage.workspace.output import Claim, Output
from tileknn.storage.workspace.scratch import scratch_folder

if TYPE_CHECKING:
    from tileknn.jobs.cluster.executor import Cluster

_KINDS = {"import": "dataset", "fit": "model"}
# Makes a command's stages. They end with those of `output_stages`.
Stages = Callable[[Planning], list[Stage[Any]]]


def run_job(
    job: Job,
    stages: Stages,
    earlier: Callable[[Job], Store | None] = lambda job: None,
    *,
    hold: Hold | None = None,
) -> Result:
    """Take a job from its plan to its summary.

    `earlier` gives what the job builds on, and is asked once the output is claimed.
    `hold`: for one file of an inbox, where the output goes if a gate trips.
    """
    with explaining_os_errors(), ExitStack() as stack:
        runner = _Runner(job, stages, stack, hold)
        if job.settings.dry_run:
            return runner.dry_run(earlier(job))
        # What cannot work is refused before anything is read, started or written.
        planned = None if job.settings.is_remote else runner.plan()
        claims = runner.claim()
        return runner.already_done(claims) or runner.compute(planned or runner.plan(), claims, earlier(job))


class _Runner:
    def __init__(self, job: Job, stages: Stages, stack: ExitStack, hold: Hold | None) -> None:
        self._job, self._settings = job, job.settings
        self._stages, self._stack, self._hold = stages, stack, hold
        self._started, self._claim = time.perf_counter(), cast(Claim | None, None)
        self._output, self._beside = places_of(job)
        self._in_memory = (
            not job.settings.is_shared and self._output is None and all(one.in_memory for one in job.inputs)
        )

    @functools.cached_property
    def _cluster(self) -> "Cluster | None":
        if not self._settings.is_shared:
            return None
        from tileknn.jobs.cluster.connection import connect

        return self._stack.enter_context(connect(self._settings, local_capacity(self._settings)))

    @functools.cached_property
    def _origin(self) -> Origin:
        if self._output is None and not self._beside:  # Nothing is stored that could be mistaken later.
            for one in self._job.inputs:
                if one.reads_files_in_place:
                    one.snapshot.identify(remember=False)
            return Origin(settings=self._job.identity())
        for one in self._job.inputs:
            if one.takes_tasks_to_identify():
                with self._scratch() if self._claim is None else self._claim.temporary() as folder:
                    one.identify_rows(self._engine(folder, Observer()), folder)
        return origin_of(self._job, self._output)

    def _engine(self, folder: Folder, observer: Observer) -> Engine:
        """An engine whose tasks can reach `folder`."""
        settings, cluster = self._settings, self._cluster
        if cluster is not None:
            assert isinstance(folder, DiskFolder)
            # An import reads nothing in place: what its workers cannot see, it reads itself.
            cluster.admit(folder, () if self._job.command == "import" else self._job.inputs)
        chosen = ChosenSizes(settings.block_rows, settings.span_rows)
        return Engine(cluster or Threads(local_capacity(settings)), observer, chosen, cluster is not None)

    def _capacity(self) -> Capacity:
        """The capacity to plan with before a run. Only a cluster that is there already is asked."""
        cluster = self._cluster if self._settings.is_remote else None
        return local_capacity(self._settings) if cluster is None else cluster.capacity()

    def plan(self, earlier: Store | None = None, run: Run | None = None) -> list[Stage[Any]]:
        """The job's stages, from the shapes that a `run` has found, or else from those that are expected."""
        if run is None:
            here = Engine(Threads(replace(local_capacity(self._settings), processes=1)))
            planning = Planning(self._job, Planner(self._capacity(), here, self._in_memory), earlier=earlier)
        else:
            planner = Planner(run.engine.capacity(), run.engine, self._in_memory, run.folder / "routes")
            planning = Planning(self._job, planner, run.datasets, earlier)
        check_ceiling(stages := self._stages(planning), planning.planner.capacity, self._settings)
        return stages

    def dry_run(self, earlier: Store | None) -> Result:
        for one in self._job.inputs:
            one.take_sample()
        plan = describe_plan(self.plan(earlier), self._capacity(), self._settings)
        summary = Summary(status="planned", rows=plan["rows"], plan=plan)
        summary["schema"] = describe_schema(self._job.train, self._settings)
        return Result(self._summary(summary, Counts(plan["tasks"])))

    def claim(self) -> Claims:
        """Hold the output and the files beside it for the rest of the run."""
        if self._output is not None:
            self._claim = self._stack.enter_context(self._output.claim())
        return Claims.take(self._stack, self._claim, self._beside, self._hold)

    def _finished(self, kind: str, place: Output, *, may_replace: bool = False) -> Manifest | None:
        """The manifest of an output or a side file, if this very job has made it. One that another made is
        refused, unless it may be replaced. An inbox and an append are there to replace their own."""
        run = (
            side_run(kind, place, self._origin.run, self._settings)
            if kind in self._beside
            else self._origin.run
        )
        is_own = (self._hold is not None or self._settings.extends) and place.is_a(kind)
        overwrite = self._settings.overwrite or may_replace or is_own
        done = place.finished((kind, run), overwrite=overwrite)
        # The same command may have taken other columns in an earlier release.
        if (
            done is not None
            and not self._settings.extends
            and has_other_features(done.summary, self._job.train.layout)
        ):
            return place.finished(None, overwrite=overwrite)
        return done

    def already_done(self, claims: Claims) -> Result | None:
        """The result, if the output and its side files are there, from the same options and inputs."""
        job, output, done = self._job, self._output, None
        if output is not None:  # An update replaces its output too, once it has seen that it may.
            done = self._finished(
                _KINDS.get(job.command, job.command), output, may_replace=job.settings.update
            )
        beside = {
            kind: self._finished(kind, file, may_replace=kind == "report")
            for kind, file in self._beside.items()
        }
        if done is None or output is None:
            return None
        is_accepted = self._hold is not None and done.summary.get("accepted", False)
        found = done.summary if is_accepted else judged(job.command, done.summary, job.settings)
        due = {kind for kind, manifest in beside.items() if manifest is None and not is_accepted}
        if (page := beside.get("report")) and _gates(page.summary) != _gates(found) and not is_accepted:
            due.add("report")
        # A store has all that a report needs. No output holds the neighbors' labels.
        if (self._hold is not None and "gates" in found and not is_accepted) or due - (
            {"report"} if output.is_store else set()
        ):
            return None
        claims.decided(trips=False)
        assert claims.output is not None
        claims.output.clear()
        chunks = done.chunks if isinstance(done, ResultManifest) else 1
        summary = self._summary(summary_of(found) | {"already_done": True}, Counts(chunks, chunks))
        if isinstance(done, ExportManifest):
            return Result(summary, FinishedFile(output, done))
        store = open_store(output.location)
        if due:
            write_job_report(job, store, found, claims.beside["report"], None)
        return Result(summary, store)

    def compute(self, planned: list[Stage[Any]], claims: Claims, earlier: Store | None) -> Result:
        """Run the stages that stage the inputs, plan the rest with their true shapes, and run those."""
        _ = self._cluster
        folder = self._stack.enter_context(
            self._scratch() if claims.output is None else self._workspace(claims.output)
        )
        # Limiting BLAS anew for each task would take longer than a small task does.
        with show_progress(quiet=self._settings.quiet) as observer, serial_blas():
            run = Run(self._engine(folder, observer), folder, self._origin, claims)
            run.execute(planned, only_staging=True)
            run.execute(stages := self.plan(earlier, run), only_staging=False)
        (store, _, places), table = run.outcomes["summarize"], run.outcomes.get("commit")
        summary = summary_of(store.manifest.summary if table is None else table.summary)
        summary["stages"] = list(run.outcomes)
        summary["warnings"] = summary["warnings"] + run.outcomes.get("neighbors", [])
        for route in (stage.route for stage in stages if stage.route):
            summary["route"] = route
        summary = self._summary(summary, run.engine.counts)
        if places.output is None or claims.output is None:
            names = store.arrays if self._settings.returns_arrays else ()
            arrays = {name: MemoryRows(store.whole(name)) for name in names}
            return Result(summary, Store(store.manifest, arrays))
        places.output.clear()
        claims.output.clear()
        output = places.output.output
        return Result(summary, open_store(output.location) if table is None else FinishedFile(output, table))

    @contextmanager
    def _workspace(self, claim: Claim) -> Iterator[Folder]:
        run = self._origin.run
        resumed = claim.has_checkpoints(run)
        folder = claim.begin(run)
        try:
            yield folder
        except (InputError, OSError) as error:
            # Mended data makes another run, which could use nothing here. A mended setup resumes.
            may_resume = isinstance(error, SetupError | InputChangedError | OSError)
            if not resumed and not (may_resume and claim.has_checkpoints(run)):
                claim.clear()
            raise

    @contextmanager
    def _scratch(self) -> Iterator[Folder]:
        if self._in_memory:
            yield MemoryFolder()
            return
        with scratch_folder(self._settings.scratch) as folder:
            yield folder

    def _summary(self, stored: Summary, counts: Counts) -> Summary:
        settings, hold, gates = self._settings, self._hold, stored.get("gates", [])
        summary = Summary(status=TRIPPED if gates else "ok", command=self._job.command) | stored
        summary["warnings"] = with_reading_warnings(self._job, stored) + gates
        if "stages" in summary and counts.tasks and self._job.command != "import":
            summary["kernels"] = sorted(counts.kernels)
        if counts.cells:
            summary["cells"] = {"count": counts.cells, "bytes": counts.cell_bytes}
            if counts.pairs_covered:
                summary["cells"]["skipped"] = max(0, 1 - counts.pairs_scanned / counts.pairs_covered)
        if hold is not None and gates:
            summary["held"] = True
            beside: dict[str, Any] = {kind: str(file.location) for kind, file in hold.beside.items()}
            settings = replace(settings, output=str(hold.output.location), **beside)
        summary |= self._job.scale_trial or Summary()
        if settings.neighbors is not None:
            summary["neighbors"] = redact(settings.neighbors)
        return summary | {
            "output": settings.output and redact(settings.output),
            "report": settings.report and redact(settings.report),
            "blocks": {"total": counts.tasks, "reused": counts.reused},
            "seconds": time.perf_counter() - self._started,
            "peak_memory": machine.peak_memory(),
        }


def _gates(found: Findings) -> list[str]:
    """The gates that have tripped, as a report shows them."""
    return list(map(on_command_line, found.get("gates", ())))
