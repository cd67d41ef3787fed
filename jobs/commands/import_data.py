"""`import`: stream sources into a dataset, or onto the end of one."""

import os
import time
from dataclasses import replace
from functools import partial as bind
from typing import Any, NamedTuple

from tileknn.errors import InputChangedError, InputError, OutputLockedError
from tileknn.jobs.cluster import machine
from tileknn.jobs.cluster.resources import stream_memory
from tileknn.jobs.commands.intake import Intake, SourceFile, source_files
from tileknn.jobs.commands.versions import (
    after_deletion,
    dataset_to_change,
    describe_dataset,
    following,
    refuse_shared_ids,
    row_marks,
)
from tileknn.jobs.exit_codes import explaining_os_errors
from tileknn.jobs.findings.label_checks import check_labels
from tileknn.jobs.findings.ranges import range_mismatch
from tileknn.jobs.inputs.defaults import kept_in
from tileknn.jobs.inputs.input import Input, opened
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.requests import request_like, training_request, with_column_names, with_kept
from tileknn.jobs.inputs.rules import Usage, check_given, check_resolved
from tileknn.jobs.plan.disk_use import imported_bytes
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.result import Result
from tileknn.jobs.runner import run_job
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.stages.outputs import output_stages, summarize_stage
from tileknn.jobs.summary import PlanSummary, Summary, summary_of
from tileknn.jobs.text import some_of
from tileknn.storage.column_advice import FixedStore
from tileknn.storage.layout import ROLES, is_kept, kept_name
from tileknn.storage.limits import MAX_CATEGORY_VALUES
from tileknn.storage.location import Location, redact
from tileknn.storage.readers.files.paths import is_glob, separate_files
from tileknn.storage.readers.source import Request, Source
from tileknn.storage.rows import Rows
from tileknn.storage.schema import name_key
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.findings import Findings
from tileknn.storage.store.group import Store, open_held_store, open_store
from tileknn.storage.store.ids import Matches, ids_to_hold, later_ids, match_ids, respelled_number
from tileknn.storage.store.manifest import DatasetManifest
from tileknn.storage.wording import quoted
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.output import Output


class _Imported(NamedTuple):
    """The dataset as it is built, and a mark for each row that an upsert has replaced, if any was."""

    store: Store
    gone: Rows | None


def import_rows(settings: Settings, sources: Any) -> Result:
    """Import all of the sources, or append those of their files that are new to the dataset."""
    check_given(Usage("import", settings))
    settings = with_column_names(settings, sources, ROLES)
    if not settings.extends:
        settings = settings.over(kept_in(sources := opened(sources)))
    request = with_kept(training_request(settings, stream_memory(settings), "import"), settings.keep)
    if not settings.extends:
        job = Job("import", settings, Input(sources, request, "source"))
        check_resolved(Usage("import", settings, inputs=job.inputs))
        return run_job(job, bind(_import_stages, request, None))
    started, earlier = time.perf_counter(), _dataset_to_extend(settings)
    request = _request_to_extend(earlier, settings, request)
    with explaining_os_errors():
        if (sources := _without_empty_globs(sources)) is None:
            return _nothing_new(earlier, settings, [], started)
        source = Input(sources, request, "source")
        source.snapshot.identify(remember=not settings.dry_run)
        intake = Intake(earlier, files := source_files(source, request), request, upserts=settings.upsert)
        if files and not intake.new:
            return _nothing_new(earlier, settings, intake.warnings, started)
        if len(intake.new) < len(files):
            source = Input([path for file in intake.new for path in file.paths], request, "source")
    job = Job("import", settings, source, appends_to=earlier)
    return run_job(job, bind(_import_stages, request, intake), _reopened)


def _import_stages(request: Request, intake: Intake | None, planning: Planning) -> list[Stage[Any]]:
    """The stages of an import, or with an `intake` of an append."""
    source, held = planning.job.train, planning.earlier

    def needs() -> Needs:
        sketch, stores = source.sketch(), (one for one in source.listing.parts if isinstance(one, Store))
        read = source.snapshot.stored_bytes + sum(Dataset.from_store(one, "").feature_bytes for one in stores)
        figures = PlanSummary(rows=len(sketch), features=sketch.layout.width, tasks=source.task_count)
        passing = source.checkpoint_bytes(None if held is None else Dataset.from_store(held, "").features)
        return Needs(source.task_count, imported_bytes(source, held), passing, read, figures=figures)

    after = "" if held is None else f", after the rows of {held.location}"
    does = f"Copy {source.source.name} into chunks{after}"
    version = held and held.manifest.version_id  # After other rows, the same new ones fall into other chunks.
    stored = Stage("import", does, bind(_import, source, request, intake, held), needs, reads=version)
    summarized = summarize_stage(planning, lambda run, _: run[stored].store)
    return [stored, *output_stages(planning, summarized, bind(imported_bytes, source, held))]


def _import(
    given: Input, request: Request, intake: Intake | None, held: Store | None, run: Run, folder: Folder
) -> _Imported:
    source, files = given.source, source_files(given, request)
    earlier = None if held is None else Dataset.from_store(held, source.name)
    before = None if held is None else held.manifest
    if intake is not None and any(intake.has_taken(before, file) for file in files):
        raise OutputLockedError("Another run has just appended some of these files. Try again for the rest.")
    run.engine.observer.begin("importing", source.estimate_rows())
    dataset = given.stage(run.engine, folder, earlier=earlier)
    if given.ingest is not None:
        run.engine.counts.tasks, run.engine.counts.reused = given.task_count, given.ingest.reused
    _check_staged(source, dataset, earlier)
    first_row, gone, repeats = 0 if earlier is None else len(earlier), None, Matches()
    has_new_bad_rows = dataset.skipped > (0 if earlier is None else earlier.skipped)
    if intake is not None and earlier is not None and "id" in dataset.columns:
        repeats, gone = _repeated_ids(intake, files, earlier, dataset, request.memory, folder)
    dataset = dataset if gone is None else after_deletion(dataset, gone)
    summary = describe_dataset(dataset)
    taken = {file.fingerprint: file.record(first_row, len(dataset)) for file in files}
    summary["warnings"] = check_labels(dataset)
    if repeats.found and gone is None:
        taken = {fingerprint: record | {"repeats_ids": True} for fingerprint, record in taken.items()}
        summary["warnings"].append(_repeats_warning(repeats, source.name))
    if has_new_bad_rows:
        summary["warnings"].append(_bad_rows_warning(dataset))
    if intake is not None:
        summary["warnings"] += intake.warnings
        summary["appended"], taken = len(dataset) - first_row, intake.known | taken
        summary |= Findings(replaced=repeats.found) if intake.upserts else Findings()
        summary |= Findings(new_files=len(files)) if files else Findings()
    manifest = replace(dataset.manifest(run.origin, summary), taken_in=taken)
    if isinstance(before, DatasetManifest):
        manifest = following(manifest, before)
    return _Imported((folder / "source").make_store(manifest, dataset.arrays()), gone)


def _check_staged(source: Source, dataset: Dataset, earlier: Dataset | None) -> None:
    """Refuse what shows only once all rows are read."""
    if not len(dataset):
        raise InputError(f"{source.name} has no rows. Check the path.")
    for at, values in dataset.layout.categories.items():
        if len(values) > MAX_CATEGORY_VALUES and dataset.layout.name(at) not in dataset.layout.left_out:
            raise InputError(
                f"With {source.name}, column {dataset.layout.title(at)} would have over "
                f"{MAX_CATEGORY_VALUES:,} values, the limit for a category. Import them all without it."
            )
    if earlier is not None:
        new = source.layout, dataset.features, len(earlier)
        if fault := range_mismatch(earlier.layout, earlier.features, *new):
            raise InputError(f"{source.name} {fault}. Nothing was appended.")


def _repeated_ids(
    intake: Intake, files: list[SourceFile], earlier: Dataset, grown: Dataset, memory: int, folder: Folder
) -> tuple[Matches, Rows | None]:
    """Find the new ids among the earlier ones. Also returns a mark on any rows that they are to replace."""
    new_ids = bind(later_ids, grown, len(earlier), ids_to_hold(grown, memory))
    if not intake.upserts:
        return match_ids(grown, new_ids(), len(earlier)), None
    # The ids have turned into text, in which 7.0 would not replace 7.
    if grown.columns["id"].dtype != earlier.columns["id"].dtype and (text := respelled_number(new_ids())):
        raise InputError(
            f"{grown.name} has the id {quoted(text)}, but those of {intake.dataset.location} are plain whole "
            "numbers. Nothing was changed. Write the ids without decimals or spaces."
        )
    marks = row_marks(grown, folder)
    repeats = match_ids(grown, new_ids(), len(earlier), marks, intake.taken_again(files))
    refuse_shared_ids(repeats.repeated, grown.name, "Keep one row for each id.")
    refuse_shared_ids(repeats.shared, str(intake.dataset.location))
    return repeats, marks if repeats.found else None


def _repeats_warning(repeats: Matches, source: str) -> str:
    return (
        f"{repeats.found:,} ids of {source} are already in the dataset, such as "
        f"{some_of(list(map(str, repeats.examples)))}, so those rows may now be there twice. To replace "
        "the earlier ones, run this again with `--upsert` in place of `--append`."
    )


def _bad_rows_warning(dataset: Dataset) -> str:
    places = f": {'; '.join(dataset.skipped_places[:10])}" if dataset.skipped_places else ""
    return (
        f"{dataset.skipped} bad rows keep their places, marked in status_code, and will be left out of every "
        f"search{places}."
    )


def _dataset_to_extend(settings: Settings) -> Store:
    option, what = ("`--upsert`", "replaced") if settings.upsert else ("`--append`", "appended")
    if settings.output is None:
        raise InputError(f"{option} needs the dataset to add to: give it with `-o`.")
    return dataset_to_change(Location.of(settings.output), what, needs_ids=settings.upsert)


def _request_to_extend(earlier: Store, settings: Settings, request: Request) -> Request:
    layout = Dataset.from_store(earlier, "").layout
    if settings.categorical not in ((), earlier.manifest.reading.categorical):
        raise InputError(
            f"An append cannot change which columns of {earlier.location} are categories. Leave out "
            "`--categorical` here, and give it to the jobs that read the dataset."
        )
    names = [name_key(kept_name(one)) for one in settings.keep]
    if names and names != [name_key(kept_name(one)) for one in layout.kept_names]:
        raise InputError(
            f"An append cannot change which columns {earlier.location} keeps. Leave out `--keep`, and it "
            "keeps the same."
        )
    if added := request.roles.keys() - layout.roles.keys():
        raise InputError(
            f"{earlier.location} was imported without `--{added.pop()}`, so appended rows cannot have it."
        )
    like = request_like(earlier, settings, request.memory)
    roles = {**layout.roles, **request.roles}
    like = replace(like, only_samples=True, compared=like.compared.union(filter(is_kept, roles)))
    like = replace(like, takes_obs_names=False)  # If the dataset has them, they are among its roles.
    return replace(like, roles=roles, like=layout, like_store=FixedStore(earlier.kind, earlier.location))


def _without_empty_globs(sources: Any) -> Any:
    """The sources without globs that match nothing in a folder that is there, or None if none is left."""
    given = sources if isinstance(sources, list | tuple) else [sources]
    if not given or not all(isinstance(one, str | os.PathLike) for one in given):
        return sources
    return [one for one in given if not is_glob(Location.of(one)) or separate_files(Location.of(one))] or None


def _nothing_new(earlier: Store, settings: Settings, warnings: list[str], started: float) -> Result:
    assert earlier.location is not None
    output = Output.at(earlier.location, is_store=True)
    if not settings.dry_run and (earlier.manifest.unsettled or output.workspace.exists()):
        with output.claim() as claim:  # Finishes the commit of a run that was killed in it.
            claim.clear()
        earlier = open_store(earlier.location)
    summary = Summary(status="ok", command="import") | summary_of(earlier.manifest.summary)
    summary.pop("replaced", None)
    summary |= {
        "appended": 0,
        "new_files": 0,
        "warnings": warnings,
        "already_done": True,
        "output": settings.output and redact(settings.output),
        "report": None,
        "blocks": {"total": 1, "reused": 1},
        "seconds": time.perf_counter() - started,
        "peak_memory": machine.peak_memory(),
    }
    return Result(summary, earlier)


def _reopened(job: Job) -> Store:
    """Open the dataset again once it is claimed, since another run may have added rows until then."""
    seen = job.appends_to
    assert seen is not None and seen.location is not None
    if job.settings.dry_run:
        return seen
    store = open_held_store(seen.location)
    if not store.manifest.descends_from(seen.manifest.version_id):
        raise InputChangedError(seen.location)
    return store
