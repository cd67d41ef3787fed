"""The files that a job writes beside its output: the report, and the neighbors behind its predictions."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO

from tileknn.jobs.cluster.resources import stream_memory
from tileknn.jobs.outputs.files import checked_output, escaped_warning, export_run
from tileknn.jobs.settings.options import Settings
from tileknn.storage.location import Location
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.manifest import Manifest
from tileknn.storage.workspace.output import Claim, Output
from tileknn.storage.writers.export import write_export

if TYPE_CHECKING:
    from tileknn.jobs.plan.job import Run


def side_files(settings: Settings, taken: Iterable[Location]) -> dict[str, Output]:
    """Those that the settings ask for, by kind. None may lie on another, or on what is `taken`."""
    files, taken = dict[str, Output](), list(taken)
    for kind, path in settings.side_files.items():
        if (file := checked_output(path, kind, taken)) is not None:
            files[kind] = file
            taken.append(file.location)
    return files


def neighbors_run(run: str, file: Output, settings: Settings) -> str:
    """What the file of neighbors is known by, whichever format the output of `run` has."""
    return export_run(run.removesuffix("-raw"), file, raw_text=settings.raw_text)


def neighbors_memory(settings: Settings) -> int:
    """For the labels and weights, and as much for the writer."""
    return stream_memory(settings) // 2


def write_neighbors(result: ResultStore, run: "Run", claim: Claim, settings: Settings) -> list[str]:
    """As the table of a search, with each neighbor's weight and its label or target. Returns warnings."""
    from tileknn.pipeline.predict.ballots import ballots  # It loads Numba, which an import has no use for.

    assert run.builder is not None
    manifest, memory, file = result.manifest, neighbors_memory(settings), claim.output
    search = replace(run.builder, predictor=None, fold_of=None)
    arrays = {name: result.arrays[name] for name in search.columns()}
    folder = run.folder / "ballots"
    arrays |= ballots(run.engine, folder, run.builder, arrays["indices"], arrays["distances"], memory)
    table = ResultStore(replace(manifest, kind="search", kept=()), arrays)

    def write(stream: BinaryIO) -> Manifest:
        escaped = write_export(table, stream, file.suffix, raw_text=settings.raw_text, memory=memory)
        summary = Findings(rows=manifest.summary["rows"], escaped_cells=escaped)
        known_by = neighbors_run(manifest.run, file, settings)
        return Manifest(
            kind="neighbors",
            run=known_by,
            inputs=manifest.inputs,
            settings=manifest.settings,
            summary=summary,
        )

    claim.clear()
    escaped = claim.write_file(write).summary["escaped_cells"]
    folder.clear()
    return [f"In {file.location}, {escaped_warning(escaped)}"] if escaped else []
