"""The files that a job writes beside its output: the report, and the neighbors behind its predictions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import BinaryIO

from tileknn.jobs.cluster.resources import stream_memory
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.outputs.origin import export_run, job_digest
from tileknn.jobs.outputs.tables import escaped_warning
from tileknn.jobs.settings.options import Settings
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import ResultStore, Store
from tileknn.storage.store.manifest import Manifest
from tileknn.storage.workspace.output import Claim, Output
from tileknn.storage.writers.export import write_export


def side_run(kind: str, file: Output, run: str, settings: Settings) -> str:
    """The digest that a side file is known by, given that of its output."""
    return run if kind == "report" else export_run(job_digest(run), file, raw_text=settings.raw_text)


def with_reading_warnings(job: Job, found: Findings) -> list[str]:
    """The findings' warnings, after those of the inputs' readers, which no manifest keeps."""
    return [*(warning for one in job.inputs for warning in one.source.warnings), *found.get("warnings", ())]


def write_job_report(
    job: Job, store: Store, found: Findings, claim: Claim, datasets: Mapping[str, Dataset] | None
) -> None:
    from tileknn.jobs.outputs.report import write_report  # It loads Matplotlib.

    manifest = replace(store.manifest, summary=found | {"warnings": with_reading_warnings(job, found)})
    write_report(ResultStore.of(replace(store, manifest=manifest)), claim, datasets)


def write_neighbors(table: ResultStore, claim: Claim, settings: Settings) -> list[str]:
    """Write the file of `--neighbors`, and return its warnings."""
    manifest, file = table.manifest, claim.output

    def write(stream: BinaryIO) -> Manifest:
        memory = stream_memory(settings)
        escaped = write_export(table, stream, file.suffix, raw_text=settings.raw_text, memory=memory)
        return Manifest(
            kind="neighbors",
            run=side_run("neighbors", file, manifest.run, settings),
            inputs=manifest.inputs,
            settings=manifest.settings,
            summary=Findings(rows=manifest.summary["rows"], escaped_cells=escaped),
        )

    escaped = claim.write_file(write).summary["escaped_cells"]
    return [f"In {file.location}, {escaped_warning(escaped)}"] if escaped else []
