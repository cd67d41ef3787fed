"""Which outputs a command may write, and under which names."""

from collections.abc import Iterable

from tileknn.errors import InputError
from tileknn.jobs.settings.parsers import names_parts
from tileknn.storage.location import Location
from tileknn.storage.workspace.output import Output
from tileknn.storage.writers.export import SUFFIXES, TABLE_SUFFIXES

_SUFFIXES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("import", "fit"), (".zarr",)),
    **dict.fromkeys(("predict", "cv", "dedup", "outliers"), (".zarr", *TABLE_SUFFIXES)),
    "search": (".zarr", *SUFFIXES),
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
    is_free = output.is_store and output.suffix not in SUFFIXES
    if output.suffix not in _SUFFIXES[command] and not is_free:
        raise InputError(
            f"Cannot write {output.location}: the name must end in {' or '.join(_SUFFIXES[command])}."
        )
    return output
