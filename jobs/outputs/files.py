"""Which outputs a command may write, and how a result becomes a file."""

from collections.abc import Iterable
from dataclasses import replace
from typing import BinaryIO

from tileknn.errors import InputError
from tileknn.jobs.cluster.resources import local_capacity, stream_memory
from tileknn.jobs.outputs.table_parts import write_parts
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.settings.parsers import names_parts
from tileknn.pipeline.engine.engine import Engine
from tileknn.storage.location import Location
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.lists import is_flat
from tileknn.storage.store.manifest import ExportManifest
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.output import Claim, Output
from tileknn.storage.writers.export import SEPARATORS, SUFFIXES, TABLE_SUFFIXES, write_export

_SUFFIXES = {
    "import": (".zarr",),
    "fit": (".zarr",),
    "search": (".zarr", *SUFFIXES),
    "predict": (".zarr", *TABLE_SUFFIXES),
    "cv": (".zarr", *TABLE_SUFFIXES),
    "dedup": (".zarr", *TABLE_SUFFIXES),
    "outliers": (".zarr", *TABLE_SUFFIXES),
    "export": SUFFIXES,
    "report": (".html",),
    "neighbors": TABLE_SUFFIXES,
}
_TABLE_COMMANDS = ("search", "predict", "cv", "dedup", "outliers", "export")


def output_at(path: str, command: str) -> Output:
    named = Location.of(path)
    asks_for_store = ".zarr" in _SUFFIXES[command] and named.url.lower().endswith(".zarr")
    is_store = command in ("import", "fit") or asks_for_store
    named.check_writable()
    return Output.at(named, is_store=is_store, is_parts=command in _TABLE_COMMANDS and names_parts(path))


def checked_output(path: str | None, command: str, inputs: Iterable[Location]) -> Output | None:
    if path is None:
        return None
    output = output_at(path, command)
    if output.location.is_web:
        raise InputError(
            f"Cannot write {output.location}: a web URL can only be read. Use a path or an s3:// URL."
        )
    output.keep_apart_from(inputs)
    # A model or a dataset can only be Zarr, so any name will do that promises no other format.
    if output.suffix not in _SUFFIXES[command] and not (
        output.is_store and output.suffix not in _SUFFIXES["export"]
    ):
        raise InputError(
            f"Cannot write {output.location}: the name must end in {' or '.join(_SUFFIXES[command])}."
        )
    return output


def export_run(run: str, output: Output, *, raw_text: bool) -> str:
    """The digest by which a file is known. Only in text tables does `raw_text` make another output."""
    return f"{run}-raw" if raw_text and output.suffix in SEPARATORS else run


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

    def described(escaped: int) -> ExportManifest:
        summary = store.manifest.summary | {"escaped_cells": escaped}
        if escaped:
            summary["warnings"] = [*summary["warnings"], escaped_warning(escaped)]
        return ExportManifest(
            **vars(replace(store.manifest, run=run, summary=summary)),
            dtypes={name: rows.dtype.str for name, rows in sorted(store.arrays.items())},
            raw_text=raw_text,
            k=0 if is_flat(store) or "indices" not in store.arrays else store.arrays["indices"].shape[1],
        )

    def write(stream: BinaryIO) -> ExportManifest:
        suffix, threads = claim.output.suffix, local_capacity(settings).threads
        return described(
            write_export(store, stream, suffix, raw_text=raw_text, memory=memory, threads=threads)
        )

    if not claim.output.is_parts:
        return claim.write_file(write)
    write_parts(store, manifest := described(0), claim, engine, folder)
    return manifest
