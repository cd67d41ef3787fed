"""What every job goes through: plan, claim the output, build in a workspace, commit, summarize."""

import functools
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tileknn.errors import InputChangedError, InputError, SetupError
from tileknn.jobs.cluster import machine
from tileknn.jobs.cluster.resources import local_capacity, stream_memory
from tileknn.jobs.exit_codes import TRIPPED, explaining_os_errors
from tileknn.jobs.inputs.ingest import Crew
from tileknn.jobs.outputs.files import checked_output, export_store, result_of_store, result_of_table
from tileknn.jobs.outputs.gates import judged
from tileknn.jobs.outputs.hold import Hold
from tileknn.jobs.outputs.origin import is_same_run, origin_of
from tileknn.jobs.outputs.side_files import neighbors_run, side_files, write_neighbors
from tileknn.jobs.plan.job import Maker, Run
from tileknn.jobs.progress import show_progress
from tileknn.jobs.result import Result
from tileknn.jobs.settings.spelling import on_command_line
from tileknn.jobs.summary import Summary, summary_of
from tileknn.pipeline.engine.engine import Engine, Observer, Silent
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.search.plan import ChosenSizes
from tileknn.storage.location import redact
from tileknn.storage.rows import MemoryRows
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import ResultStore, Store, open_store
from tileknn.storage.store.manifest import ExportManifest, Origin, ResultManifest, digest_of
from tileknn.storage.workspace.folder import DiskFolder, Folder, MemoryFolder
from tileknn.storage.workspace.output import Claim, Output
from tileknn.storage.workspace.scratch import scratch_folder

if TYPE_CHECKING:
    from tileknn.jobs.cluster.connection import Cluster

_KINDS = {"import": "dataset", "fit": "model"}


def run_job(
    job: Maker, *, keep_arrays: bool = True, replace_own: bool = False, hold: Hold | None = None
) -> Result:
    """Take a job from its plan to its summary.

    `keep_arrays`: without an output, hand the arrays back in memory.
    `replace_own`: an earlier output of the same command may be replaced without `overwrite`.
    `hold`: where the output goes instead if a gate trips.
    """
    with explaining_os_errors(), ExitStack() as stack:
        runner = _Runner(job, stack, hold)
        if job.settings.dry_run:
            return runner.dry_run()
        runner.claim()
        return runner.already_done(replace_own) or runner.compute(keep_arrays)


class _Runner:
    def __init__(self, job: Maker, stack: ExitStack, hold: Hold | None) -> None:
        self._job, self._settings, self._stack, self._hold = job, job.settings, stack, hold
        self._started = time.perf_counter()
        sources = [location for one in job.inputs for location in one.locations]
        self._output = checked_output(job.settings.output, job.command, sources)
        outputs = [] if self._output is None else [self._output]
        self._beside = side_files(job.settings, [*sources, *(one.location for one in outputs)])
        for written in (*outputs, *self._beside.values()):
            written.keep_out_of(path for one in job.inputs for path in one.paths or ())
        if "report" in self._beside:
            self._beside["report"].check_replaceable(overwrite=job.settings.overwrite)
        self._claim: Claim | None = None
        self._side_claims: dict[str, Claim] = {}
        # What cannot work is refused before anything is read, started or written.
        if not job.settings.is_remote and not job.settings.dry_run:
            job.plan(local_capacity(job.settings))

    @functools.cached_property
    def _cluster(self) -> "Cluster | None":
        if not self._settings.is_shared:
            return None
        from tileknn.jobs.cluster.connection import connect

        cluster = self._stack.enter_context(connect(self._settings, local_capacity(self._settings)))
        if self._settings.is_remote:
            self._job.plan(cluster.capacity())
        return cluster

    @functools.cached_property
    def _origin(self) -> Origin:
        if self._output is None and not self._beside:  # Nothing is kept that could be mistaken later.
            for one in self._job.inputs:
                if one.reads_files_in_place:
                    one.snapshot.identify(remember=False)
            return Origin(settings=self._job.job.identity())
        for one in self._job.inputs:
            if one.takes_tasks_to_identify():
                with self._scratch() if self._claim is None else self._claim.temporary() as folder:
                    one.identify_rows(Crew(self._engine(folder, Silent()), folder, self._cluster is not None))
        return origin_of(self._job.job, self._output)

    def _engine(self, folder: Folder, observer: Observer) -> Engine:
        """One whose tasks can reach `folder`."""
        settings, cluster = self._settings, self._cluster
        if cluster is not None:
            assert isinstance(folder, DiskFolder)
            # An import reads nothing in place: what its workers cannot see, it reads itself.
            cluster.admit(folder, () if self._job.command == "import" else self._job.inputs)
        executor = cluster or Threads(local_capacity(settings))
        return Engine(executor, observer, ChosenSizes(settings.block_rows, settings.span_rows))

    def dry_run(self) -> Result:
        for one in self._job.inputs:
            one.take_sample()
        cluster = self._cluster if self._settings.is_remote else None
        plan = self._job.plan(local_capacity(self._settings) if cluster is None else cluster.capacity())
        return Result(
            self._summary({"status": "planned", "rows": plan["rows"], "plan": plan}, 0, plan["tasks"]), {}
        )

    def claim(self) -> None:
        """Hold the output and the files beside it for the rest of the run."""
        if self._output is not None:
            self._claim = self._stack.enter_context(self._output.claim())
        self._side_claims = self._claim_all(self._beside)

    def _claim_all(self, files: Mapping[str, Output]) -> dict[str, Claim]:
        claims = {kind: self._stack.enter_context(file.claim()) for kind, file in files.items()}
        for claim in claims.values():
            claim.clear()
        return claims

    def already_done(self, replace_own: bool) -> Result | None:
        if self._claim is None:
            self._are_neighbors_due(replace_own)  # Only to refuse a file that may not be replaced.
            return None
        output = self._claim.output
        is_own = replace_own and output.is_a(_KINDS.get(self._job.command, self._job.command))
        is_this_run = functools.partial(is_same_run, self._job.job, self._origin, output)
        # An update replaces its output too, once it has seen that it may.
        overwrite = self._settings.overwrite or self._settings.update or is_own
        done = output.finished(is_this_run, overwrite=overwrite)
        neighbors_due = self._are_neighbors_due(replace_own)
        if done is None:
            return None
        is_accepted = self._hold is not None and done.summary.get("accepted", False)
        found = done.summary if is_accepted else judged(self._job.command, done.summary, self._settings)
        if self._hold is not None and "gates" in found and not is_accepted:
            return None
        report_due = not is_accepted and self._is_report_due(done.run, found)
        # A table holds too little for a report, and no output holds the neighbors' labels.
        if (report_due and not output.is_store) or (neighbors_due and not is_accepted):
            return None
        if self._hold is not None:
            self._hold.clear()
        self._claim.clear()
        chunks = done.chunks if isinstance(done, ResultManifest) else 1
        summary = self._summary(summary_of(found) | {"already_done": True}, chunks, chunks)
        if isinstance(done, ExportManifest):
            return result_of_table(summary, output, done)
        store = open_store(output.location)
        if report_due:
            self._write_report(store, found, self._side_claims["report"], None)
        return result_of_store(summary, store)

    def _are_neighbors_due(self, replace_own: bool) -> bool:
        """Those of another run are replaced only where its output would be."""
        if (file := self._beside.get("neighbors")) is None:
            return False
        wanted = "neighbors", neighbors_run(self._origin.run, file, self._settings)
        overwrite = self._settings.overwrite or (replace_own and file.is_a("neighbors"))
        return file.finished(lambda found: (found.kind, found.run) == wanted, overwrite=overwrite) is None

    def _is_report_due(self, run: str, found: Findings) -> bool:
        if "report" not in self._beside:
            return False
        page = self._beside["report"].manifest()
        if page is None or page.run != run:
            return True
        # Compared as the page shows them, since release 0.2.0 recorded them without marks.
        shown, wanted = (list(map(on_command_line, one.get("gates", ()))) for one in (page.summary, found))
        return shown != wanted

    def compute(self, keep_arrays: bool) -> Result:
        settings, claim, cluster = self._settings, self._claim, self._cluster
        folder = self._stack.enter_context(self._scratch() if claim is None else self._workspace(claim))
        with show_progress(quiet=settings.quiet) as observer:
            engine = self._engine(folder, observer)
            run = Run(engine, folder, cluster is not None, self._origin, has_output=claim is not None)
            store = self._job.build(run)
        # The answer is of one version. But a file that changed since may have been still on its way.
        for one in self._job.inputs if claim is not None else ():
            one.snapshot.confirm(just_read=False)
        found = judged(self._job.command, store.manifest.summary, settings)
        if "gates" in found:
            store = run.result.make_store(replace(store.manifest, summary=found), store.arrays)
        target, beside = self._places(trips="gates" in found)
        self._write_report(store, found, beside.get("report"), run.datasets)
        notes = []
        if "neighbors" in beside:
            notes = write_neighbors(ResultStore.of(store), run, beside["neighbors"], settings)

        def summary(found: Findings) -> Summary:
            has_searched = engine.tasks and self._job.command != "import"
            kernels: Summary = {"kernels": sorted(engine.kernels)} if has_searched else {}
            made = self._summary(
                summary_of(found) | kernels | run.cell_summary(), engine.reused, engine.tasks
            )
            return made | {"warnings": made["warnings"] + notes}

        if claim is None or target is None:
            arrays = {name: MemoryRows(store.whole(name)) for name in store.arrays if keep_arrays}
            return result_of_store(summary(store.manifest.summary), Store(store.manifest, arrays))
        assert store.location is not None
        if claim.output.is_store:
            (target.commit.extend_with if settings.append else target.commit.replace_with)(store.location)
            target.clear()
            claim.clear()
            return result_of_store(summary(store.manifest.summary), open_store(target.output.location))
        with show_progress(quiet=settings.quiet or not claim.output.is_parts) as observer:
            table = export_store(
                ResultStore.of(store),
                target,
                self._origin.run,
                raw_text=settings.raw_text,
                memory=stream_memory(settings),
                crew=Crew(replace(engine, observer=observer, held_bytes=0), folder / "parts", run.shared)
                if claim.output.is_parts
                else None,
            )
        target.clear()
        claim.clear()
        return result_of_table(summary(table.summary), target.output, table)

    def _places(self, *, trips: bool) -> tuple[Claim | None, Mapping[str, Claim]]:
        """Where the output and the files beside it go. That is decided before any is committed."""
        if (hold := self._hold) is not None:
            if trips:
                return self._stack.enter_context(hold.claim()), self._claim_all(hold.beside)
            hold.clear()
        return self._claim, self._side_claims

    @contextmanager
    def _workspace(self, claim: Claim) -> Iterator[Folder]:
        run = self._origin.run
        if self._settings.append and (dataset := claim.output.manifest()) is not None:
            run = digest_of([run, dataset.version_id])  # After other rows, the same ones make other chunks.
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
        if self._cluster is None and all(one.in_memory for one in self._job.inputs):
            yield MemoryFolder()
            return
        with scratch_folder(self._settings.scratch) as folder:
            yield folder

    def _write_report(
        self, store: Store, found: Findings, claim: Claim | None, datasets: Mapping[str, Dataset] | None
    ) -> None:
        if claim is not None:
            from tileknn.jobs.commands.report import write_report

            manifest = replace(store.manifest, summary=found | {"warnings": self._warnings(found)})
            write_report(ResultStore.of(replace(store, manifest=manifest)), claim, datasets)

    def _warnings(self, found: Findings) -> list[str]:
        reading = [warning for one in self._job.inputs for warning in one.source.warnings]
        return [*reading, *found.get("warnings", ())]

    def _summary(self, stored: Summary, reused: int, total: int) -> Summary:
        settings, hold, gates = self._settings, self._hold, stored.get("gates", [])
        summary = Summary(status=TRIPPED if gates else "ok", command=self._job.command) | stored
        summary["warnings"] = self._warnings(stored) + gates
        if hold is not None and gates:
            summary["held"] = True
            beside: dict[str, Any] = {kind: str(file.location) for kind, file in hold.beside.items()}
            settings = replace(settings, output=str(hold.output.location), **beside)
        if settings.neighbors is not None:
            summary["neighbors"] = redact(settings.neighbors)
        return summary | {
            "output": settings.output and redact(settings.output),
            "report": settings.report and redact(settings.report),
            "blocks": {"total": total, "reused": reused},
            "seconds": time.perf_counter() - self._started,
            "peak_memory": machine.peak_memory(),
        }
