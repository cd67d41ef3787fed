"""The last stages of every job: make its store, judge it, write the side files, and commit."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial as bind
from typing import TYPE_CHECKING, Any, NamedTuple

from tileknn.jobs.inputs.job import Job
from tileknn.jobs.outputs.claims import Claims
from tileknn.jobs.outputs.gates import judged
from tileknn.jobs.outputs.side_files import write_job_report, write_neighbors
from tileknn.jobs.outputs.tables import export_store
from tileknn.jobs.plan.disk_use import (
    PlannedResult,
    commit_bytes,
    existing_bytes,
    expected_classes,
    stored_bytes,
)
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.settings.parsers import names_parts
from tileknn.jobs.stages.kept import KeptArrays, own_columns
from tileknn.jobs.stages.maps import check_axes, map_stage, store_coordinates
from tileknn.pipeline.answer import Answering, answered_neighbors
from tileknn.pipeline.search.question import Question
from tileknn.storage.location import Location
from tileknn.storage.location.retries import redact
from tileknn.storage.rows import MemoryRows, Rows
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import ResultStore, Store
from tileknn.storage.store.manifest import (
    FORMAT_VERSION,
    USUAL_VERSION,
    ExportManifest,
    ResultManifest,
)
from tileknn.storage.workspace.folder import DiskFolder, Folder
from tileknn.storage.writers.sizes import file_bytes, writer_bytes

if TYPE_CHECKING:  # It loads Numba, which an import has no use for.
    from tileknn.pipeline.predict.result_rows import ResultBuilder

# A summary is held as objects, as JSON on its way to the manifest and to stdout, and as read back.
_SUMMARY_COPIES = 7
_NOTHING_KEPT = KeptArrays()


class Judged(NamedTuple):
    """A finished store, its findings as the gates have judged them, and where it goes."""

    store: Store
    found: Findings
    claims: Claims


def expected(result: PlannedResult, planning: Planning) -> PlannedResult:
    """The result with as many classes as the first rows promise. That guess only sizes the disk."""
    return result._replace(classes=expected_classes(planning.job.train))


def summarize_stage(
    planning: Planning, make_store: Callable[[Run, Folder], Store], result: PlannedResult | None = None
) -> Stage[Judged]:
    """The stage that gives the arrays their manifest, and lets the gates judge what it says."""
    job = planning.job

    def summarize(run: Run, folder: Folder) -> Judged:
        store = make_store(run, folder)
        # All reads were of one version, but a file that has changed since may have been incomplete then.
        for one in job.inputs if run.claims.output is not None else ():
            one.snapshot.confirm(just_read=False)
        found = judged(job.command, store.manifest.summary, job.settings)
        if "gates" in found:
            store = replace(store, manifest=replace(store.manifest, summary=found))
            if store.location is not None:
                store = DiskFolder(store.location).make_store(store.manifest, store.arrays)
        return Judged(store, found, run.claims.decided(trips="gates" in found))

    task_bytes = 1 if result is None else max(1, _SUMMARY_COPIES * result.summary_bytes)
    return Stage(
        "summarize", "Sum up the findings, and judge them by any gates", summarize, task_bytes=task_bytes
    )


def output_stages(
    planning: Planning,
    summarized: Stage[Judged],
    result: PlannedResult | Callable[[], int],
    neighbors: Stage[list[str]] | None = None,
) -> list[Stage[Any]]:
    """`summarized` and the stages after it. For a dataset or a model, `result` gives its bytes."""
    settings, stages = planning.job.settings, list[Stage[Any]]([summarized])

    def report(run: Run, _: Folder) -> None:
        store, found, claims = run[summarized]
        write_job_report(planning.job, store, found, claims.beside["report"], run.datasets)

    if settings.report is not None:
        stages.append(Stage("report", f"Write {redact(settings.report)}", report))
    stages += [neighbors] if neighbors else []
    if (pixels_of := planning.job.map) is not None and isinstance(result, PlannedResult):
        check_axes(pixels_of, result.builder.columns)
        if _suffix(settings.output or "") == ".zarr":
            stages.append(map_stage(pixels_of, result, lambda run: run[summarized].store))
    return stages if settings.output is None else [*stages, _commit_stage(planning, summarized, result)]


def _commit_stage(
    planning: Planning, summarized: Stage[Judged], result: PlannedResult | Callable[[], int]
) -> Stage[ExportManifest | None]:
    settings = planning.job.settings
    path, is_parts = str(settings.output), names_parts(settings.output)

    def commit(run: Run, folder: Folder) -> ExportManifest | None:
        store, claim = run[summarized].store, run[summarized].claims.output
        assert claim is not None and store.location is not None
        if not claim.output.is_store:
            return export_store(ResultStore.of(store), claim, run.origin.run, settings, run.engine, folder)
        if settings.extends:
            claim.commit.extend_with(store.location, run.outcomes["import"].gone)
        else:
            claim.commit.replace_with(run.outcomes.get("map", store.location))
        return None

    def needs() -> Needs:
        if not isinstance(result, PlannedResult):
            return Needs(passing_disk=commit_bytes(path, result(), replaces=not settings.extends))
        sized = expected(result, planning)
        table = file_bytes(_suffix(path), sized.table)
        if is_parts and not Location.of(path).is_local:
            table *= 2  # An object store cannot link the parts into their place.
        table += sized.summary_bytes if table else 0  # It is stored beside a table too.
        tasks = max(1, -(-sized.table.rows // sized.table.part_rows)) if is_parts else 1
        return Needs(tasks, table, commit_bytes(path, sized.stored_bytes))

    writer = 0
    if isinstance(result, PlannedResult):
        writer = writer_bytes(_suffix(path), result.table.one_part() if is_parts else result.table)
    return Stage("commit", f"Write {redact(path)}, whole or not at all", commit, needs, writer_bytes=writer)


def neighbors_stage(
    planning: Planning,
    question: Question,
    result: PlannedResult,
    summarized: Stage[Judged],
    prepared: Callable[[Run], tuple[Question, "ResultBuilder"]],
    kept: Stage[KeptArrays] | None,
) -> Stage[list[str]]:
    """The stage that writes the table of `--neighbors`. Its outcome is its warnings."""
    settings, count = planning.job.settings, len(question)
    path, planned = str(settings.neighbors), Answering(question, result.builder.votes_sink(count))

    def write(run: Run, folder: Folder) -> list[str]:
        (store, _, claims), (question, builder) = run[summarized], prepared(run)
        found = bind(answered_neighbors, question, store.arrays["indices"], store.arrays["distances"])
        votes = Answering(question, builder.votes_sink(count)).run(run.engine, found, folder, folder)
        arrays = {name: store.arrays[name] for name in replace(builder, predictor=None).columns}
        columns, copies, _ = _NOTHING_KEPT if kept is None else run[kept]
        manifest = replace(ResultStore.of(store).manifest, kind="search", kept=columns)
        arrays |= {name: store.arrays[name] for name in (manifest.map["coordinates"] if manifest.map else ())}
        table = ResultStore(manifest, {**arrays, **votes.arrays, **copies})
        warnings = write_neighbors(table, claims.beside["neighbors"], settings)
        run.engine.clear(folder)
        return warnings

    def needs() -> Needs:
        table = file_bytes(_suffix(path), expected(result, planning).neighbors) + existing_bytes(path)
        votes = stored_bytes(
            planned.sink.columns, count, planned.sink.chunk_rows, result.builder.longest_text
        )
        return Needs(len(planned.blocks), table, votes + planned.disk_bytes(planning.planner.capacity))

    does = f"Weigh each neighbor's vote, and write {redact(path)}"
    writer = writer_bytes(_suffix(path), result.neighbors)
    return Stage("neighbors", does, write, needs, task_bytes=planned.least_task_bytes, writer_bytes=writer)


def _suffix(path: str) -> str:
    return os.path.splitext(Location.of(path).name)[1].lower()


def store_result(
    job: Job,
    run: Run,
    writer: Stage[Any],
    builder: "ResultBuilder",
    arrays: Mapping[str, Rows],
    summary: Findings,
    of_neighbors: KeptArrays = _NOTHING_KEPT,
    **more: Any,
) -> Store:
    """Make a store of the arrays that the stage `writer` has written, with `more` in its manifest."""
    training, predictor, first_row = builder.training, builder.predictor, job.settings.rows[0]
    if predictor is not None and predictor.outcomes.classes is not None:
        arrays = {**arrays, "classes": MemoryRows(predictor.outcomes.classes)}
    rows = arrays["status"].shape[0]
    own = own_columns(job, builder.queries, rows, arrays)
    summary["warnings"] += own.warnings
    folder, arrays = run.folders[writer.name] / "result", {**arrays, **own.arrays, **of_neighbors.arrays}
    if job.map is not None:
        taken = [*arrays, *(column["name"] for column in own.columns)]
        more["map"], coordinates = store_coordinates(job.map, folder, taken, job.inputs[-1].request.memory)
        arrays |= coordinates
    is_later = (
        summary.keys() & {"deleted_rows", "column_weights", "coverage"}
        or of_neighbors.columns
        or job.map is not None
        or job.command == "outliers"
        or job.settings.format_version > USUAL_VERSION
    )
    manifest = ResultManifest(
        **vars(run.origin),
        kind=job.command,
        summary=summary,
        first_row=first_row,
        training_rows=len(training),
        chunks=-(-rows // builder.chunk_rows(rows)),
        format_version=FORMAT_VERSION if is_later else USUAL_VERSION,
        class_names=training.layout.class_names,
        image_shape=training.layout.image_shape,
        longest_text=max(builder.longest_text, builder.longest_set),
        kept=own.columns + of_neighbors.columns,
        **more,
    )
    return folder.make_store(manifest, arrays)
