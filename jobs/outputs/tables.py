"""Write a result as a single file, or as a folder of Parquet parts by tasks that resume."""

import uuid
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import BinaryIO, NamedTuple

from tileknn.jobs.cluster.resources import local_capacity, stream_memory
from tileknn.jobs.inputs.ingest import or_none
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.engine.engine import Engine
from tileknn.storage.rows import ranges
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.labels import placeholder
from tileknn.storage.store.lists import is_flat
from tileknn.storage.store.manifest import ExportManifest
from tileknn.storage.store.parts import file_digest, part_name
from tileknn.storage.workspace.folder import DiskFolder, Folder
from tileknn.storage.workspace.output import Claim
from tileknn.storage.writers.export import write_export
from tileknn.storage.writers.sizes import TableShape, writer_bytes

_LEAST_TASK_BYTES = 2**26


class _Part(NamedTuple):
    file: str
    digest: str


def escaped_warning(cells: int) -> str:
    return (
        f"{cells} cells begin like a spreadsheet formula and got a leading apostrophe. `--raw-text` keeps "
        "them as they are."
    )


def export_store(
    store: ResultStore, claim: Claim, run: str, settings: Settings, engine: Engine, folder: Folder
) -> ExportManifest:
    """Write the file as the output of `run`, and return what is remembered beside it. The parts of a folder
    are written by tasks, in `folder`."""
    raw_text, memory = settings.raw_text, stream_memory(settings)
    has_integer_labels = "classes" in store.arrays and store.arrays["classes"].dtype.kind == "i"
    no_label = placeholder(store.whole("classes")) if has_integer_labels else -1

    def described(escaped: int) -> ExportManifest:
        summary = store.manifest.summary | {"escaped_cells": escaped}
        if escaped:
            summary["warnings"] = [*summary["warnings"], escaped_warning(escaped)]
        return ExportManifest(
            **vars(replace(store.manifest, run=run, summary=summary)),
            dtypes={name: rows.dtype.str for name, rows in sorted(store.arrays.items())},
            raw_text=raw_text,
            k=0 if is_flat(store) or "indices" not in store.arrays else store.arrays["indices"].shape[1],
            no_label=no_label,
        )

    def write(stream: BinaryIO) -> ExportManifest:
        suffix, threads = claim.output.suffix, local_capacity(settings).threads
        return described(
            write_export(store, stream, suffix, raw_text=raw_text, memory=memory, threads=threads)
        )

    if not claim.output.is_parts:
        return claim.write_file(write)
    _write_parts(store, manifest := described(0), claim, engine, folder)
    return manifest


def _write_parts(
    result: ResultStore, manifest: ExportManifest, claim: Claim, engine: Engine, folder: Folder
) -> None:
    """Write the parts that `folder` lacks, and commit them all."""
    table, observer = TableShape.of(result), engine.observer
    assert isinstance(folder, DiskFolder)
    shares = ranges(0, table.rows, table.part_rows) or [(0, 0)]  # Without rows, a table still has columns.
    write = partial(or_none, _write_part) if engine.is_shared else partial(_write_part)
    tasks = (partial(write, result, folder, rows) for rows in shares)
    task_bytes = max(_LEAST_TASK_BYTES, writer_bytes(".parquet", table.one_part()))
    observer.begin("writing", table.rows)
    parts = {}
    with closing(engine.map(tasks, task_bytes)) as written:  # type: ignore[type-var]
        for number, (rows, part) in enumerate(zip(shares, written, strict=True)):
            # A part that a worker could not write is written here.
            parts[part_name(number, len(shares))] = part or _write_part(result, folder, rows)
            observer.advance(rows[1] - rows[0])
    record = manifest.to_json() | {"parts": {name: part.digest for name, part in parts.items()}}
    claim.commit.replace_parts({name: folder.location / part.file for name, part in parts.items()}, record)


def _write_part(result: ResultStore, folder: DiskFolder, rows: tuple[int, int]) -> _Part:
    """Write one part, unless that is done. Each attempt has its own file, so a late copy harms none."""
    from tileknn.storage.writers.parquet import write_parquet  # A job with a Zarr output is spared Arrow.

    name = "-".join(map(str, rows))
    if (receipt := folder.load_json(f"{name}.done")) is not None:
        with suppress(FileNotFoundError):
            if file_digest(folder.location / (earlier := _Part(*receipt)).file) == earlier.digest:
                return earlier
    file = folder.location / f"{name}-{uuid.uuid4().hex}.parquet"
    with file.create() as stream:
        write_parquet(result, stream, rows)
    folder.save_json(f"{name}.done", part := _Part(file.name, file_digest(file)))
    return part
