"""From what the user typed to the files meant: globs, folders, and paths that lead into a container."""

import glob
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tileknn.errors import InputError, RefusedError, TileknnError
from tileknn.storage.location import Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.readers.columns.source_columns import is_partition
from tileknn.storage.readers.content.compression import damaged
from tileknn.storage.readers.files.lake_tables import LAKE_MARKS, refuse_lake_tables
from tileknn.storage.readers.formats import (
    ARROW,
    CIFAR,
    PARQUET,
    STORED,
    WORKBOOK,
    ZARR,
    InputFormat,
    file_format,
    format_by_name,
)
from tileknn.storage.store.metadata import read_manifest
from tileknn.storage.store.parts import PART_NAME, refuse_incomplete
from tileknn.storage.wording import list_some, suggestion

# Hidden files, the markers and checksums of Spark and Hadoop, and what Windows, Office and fsck leave.
_IGNORED = re.compile(
    r"[._].*|~\$.*|.*(\.crc|\.partial|\$folder\$)|thumbs\.db|desktop\.ini|lost\+found", re.IGNORECASE
)
_TRAINING_BATCH = re.compile(r"data_batch_\d+(\.bin)?", re.IGNORECASE)


class FilePart(NamedTuple):
    """One of the files or Zarr stores that a source is joined from, and the path to what is meant in it."""

    location: Location
    format: InputFormat
    inner: str = ""


class SeparateFile(NamedTuple):
    """A file or Zarr store that is read by itself, and the path to read, which may lead into it."""

    file: Location
    path: Location


def expand(location: Location) -> list[FilePart]:
    """The parts that a path, URL or glob stands for, in order."""
    parts = find(location)
    if parts:
        return parts
    if is_glob(location):
        listed = ", and that the server shows its folders as pages" if location.is_web else ""
        raise InputError(f"No file matches {location}. Check the pattern{listed}.")
    raise InputError(f"{location} does not exist.{near_name(location) or ' Check the path.'}")


def find(location: Location) -> list[FilePart]:
    """The parts that a path, URL or glob stands for. Unlike `expand`, it gives none if nothing is there."""
    is_pattern = is_glob(location)
    parts = _find_matches(location) if is_pattern else _find_exactly(location)
    if is_pattern or not location.is_web:  # A link to one file says nothing of what lies beside it.
        refuse_lake_tables(part.location.parent for part in parts if part.format == PARQUET)
    if [part.location for part in parts] != [location]:  # One part that is named may well be meant alone.
        ours = (part.location for part in parts if PART_NAME.fullmatch(part.location.name))
        for folder in dict.fromkeys(file.parent for file in ours):
            refuse_incomplete(folder)
    return parts


def _find_matches(location: Location) -> list[FilePart]:
    parts = [part for match in _matches(location) for part in _find_exactly(match)]
    if format_by_name(location):  # `*/a.npy` does not mean an array of that name in `b.npy`.
        parts = [part for part in parts if not part.inner]
    # `**` matches a folder as well as the files in it, and a URL may hold brackets as they are.
    return list(dict.fromkeys(parts)) or ([] if "*" in location.url else _find_exactly(location))


def role_parts(given: Any) -> list[FilePart]:
    """The files that a role's value names; none if it is a name or a position."""
    if isinstance(given, os.PathLike | Location):
        location = Location.of(given)
        return find(location) or table_columns(location) or expand(location)
    if not isinstance(given, str) or not given:
        return []
    location = Location.of(given)
    # A folder that happens to be called `labels` is not what `--label labels` means.
    if location.is_local and location.is_folder() and os.path.basename(given) == given and "." not in given:
        return []
    return find(location) or table_columns(location)


def table_columns(location: Location) -> list[FilePart]:
    """The tables that a path such as `meta.parquet/section` leads into. A column's name may hold a slash."""
    for table in location.ancestors():
        if (named := format_by_name(table)) and not named.holds_arrays:
            return [part._replace(inner=location.relative_to(table)) for part in find(table)]
    return []


def is_stored(location: Location) -> bool:
    """Whether it is a store of ours. Where the server will not say, `expand` finds out why."""
    with suppress(RefusedError):
        return _may_be_zarr(location) and read_manifest(location) is not None
    return False


def separate_files(pattern: Location) -> list[SeparateFile]:
    """List the files of a path or glob for a job that reads each alone, so they may differ in format or be
    unreadable. An empty folder among the matches is listed itself, unless the pattern names just that."""
    base = pattern
    while is_glob(base):
        base = base.parent
    if base.is_local and not base.exists() and not _find_exactly(base):
        raise InputError(f"{base} does not exist.{near_name(base) or ' Check the path.'}")
    matches = [pattern] if base == pattern else _matches(pattern) or ([] if "*" in pattern.url else [pattern])
    look = _files_at if base == pattern else _files_or_unreadable
    looked_at = map(look, matches) if base.is_local else map_ahead(look, matches, threads=8)
    files = list(itertools.chain.from_iterable(looked_at))
    return [] if files == [(base, base)] and base.is_folder() and not _is_zarr(base) else files


def _files_or_unreadable(location: Location) -> list[SeparateFile]:
    """The files at a location, or else the location itself, which will fail when it is read."""
    try:
        return _files_at(location)
    except (PermissionError, InputError):
        return [SeparateFile(location, location)]


def _files_at(location: Location) -> list[SeparateFile]:
    if location.is_folder():
        names = []
        if not location.is_web and not _is_zarr(location):
            names = [name for name in location.names() if not _IGNORED.fullmatch(name)]
        if any(map(PART_NAME.fullmatch, names)):
            refuse_incomplete(location)
        inside = [found for name in _natsorted(names) for found in _files_or_unreadable(location / name)]
        return inside or [SeparateFile(location, location)]
    if location.exists():
        return [SeparateFile(location, location)]
    parts = (part for part in _find_exactly(location) if not (part.inner and format_by_name(location)))
    return [SeparateFile(part.location, location) for part in parts]


def near_name(location: Location) -> str:
    """A suggestion for the first name in the path that is not there."""
    with suppress(TileknnError, OSError):  # Listing may be forbidden where reading is not.
        for missing in (location, *location.ancestors()):
            if names := missing.parent.names():
                return "" if missing.name in names else suggestion(missing.name, names)
    return ""


def _find_exactly(location: Location) -> list[FilePart]:
    try:
        return _parts_at(location)
    except RefusedError:  # Also the answer for a store's folder, or a path into a file, that no key names.
        if parts := _parts_without_a_file(location):
            return parts
        raise
    except OSError as error:
        raise InputError(f"{location} cannot be read: {error.strerror or error}. Check the path.") from None


def _parts_at(location: Location) -> list[FilePart]:
    if location.is_folder():
        return [_zarr_part(location)] if _is_zarr(location) else _folder_parts(location)
    if not location.exists():
        return _parts_without_a_file(location)
    if location.is_local and os.path.exists(location.url) and not os.path.isfile(location.url):
        raise InputError(f"{location} is a pipe or a device, and cannot be read twice. Save it as a file.")
    if not location.is_local and ".zarr" in str(location) and _is_zarr(location):  # A folder's marker.
        return [_zarr_part(location)]
    return [FilePart(location, file_format(location))]


def _parts_without_a_file(location: Location) -> list[FilePart]:
    """Find a Zarr store whose folder the server does not show, or an array in a container."""
    if _is_zarr(location):
        return [_zarr_part(location)]
    for ancestor in location.ancestors():
        inner = location.relative_to(ancestor)
        if _is_zarr(ancestor):
            part = _zarr_part(ancestor)
            return [FilePart(part.location, ZARR, f"{part.inner}/{inner}".lstrip("/"))]
        if ancestor.is_visible():
            found = None if ancestor.is_folder() else file_format(ancestor)
            if found and (found.holds_arrays or found == WORKBOOK):
                return [FilePart(ancestor, found, inner)]
            break
    return []


def _may_be_zarr(location: Location) -> bool:
    """Whether to look for Zarr's files below it. A web server may answer anything for a path into a file."""
    return not (location.is_web and format_by_name(location))


def _is_zarr(location: Location) -> bool:
    markers = (location / name for name in ("zarr.json", ".zarray", ".zgroup"))
    return _may_be_zarr(location) and any(marker.is_visible() for marker in markers)


def _zarr_part(location: Location) -> FilePart:
    if is_stored(location):
        return FilePart(location, STORED)
    root = location
    for ancestor in location.ancestors():
        if root.name.lower().endswith(".zarr") or not _is_zarr(ancestor):
            break
        root = ancestor
    return FilePart(root, ZARR, location.relative_to(root))


def _folder_parts(folder: Location) -> list[FilePart]:
    """The data files in a folder, which must be of one format. Only tables are gathered from sub-folders."""
    if folder.is_web:
        raise InputError(
            f"{folder} is a web page, and not data. Give the URL that downloads the file itself, or for the "
            f"files that a page lists a glob, such as '{folder}/*.csv'."
        )
    names = folder.names()
    if batches := [name for name in names if _TRAINING_BATCH.fullmatch(name)]:
        return [FilePart(folder / name, CIFAR) for name in _natsorted(batches)]
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= set(names):
        return _saved_dataset_parts(folder, has_splits="dataset_dict.json" in names)
    parts: list[FilePart] = []
    for part, nested in _walk(folder, nested=False):
        is_partitioned = all(map(is_partition, part.location.parent.relative_to(folder).split("/")))
        is_table = not part.format.holds_arrays and part.format != STORED
        if nested and part.format != PARQUET and not (is_table and is_partitioned):
            raise InputError(
                f"{folder} has {part.location} in a sub-folder, and only Parquet, and tables in folders "
                f"such as day=2, are gathered from those. Say which files you mean with a glob, such "
                f"as '{folder}/*/*.csv'."
            )
        if parts and part.format != parts[0].format:
            raise InputError(
                f"{folder} holds both {parts[0].format.title} ({parts[0].location.name}) and "
                f"{part.format.title} ({part.location.name}) files. Name the files, or pick them with a glob."
            )
        parts.append(part)
    if not parts:
        raise InputError(f"The folder {folder} holds no data files. Check the path.")
    return parts


def _saved_dataset_parts(folder: Location, *, has_splits: bool) -> list[FilePart]:
    """The files that Hugging Face's `save_to_disk` wrote, without the other versions in its cache."""
    index = folder / ("dataset_dict.json" if has_splits else "state.json")
    try:
        listed = json.loads(index.read())
        names = listed["splits"] if has_splits else [file["filename"] for file in listed["_data_files"]]
        inside = [folder / os.path.basename(name) for name in names]
    except (ValueError, KeyError, TypeError):
        raise damaged(str(index), "it does not list the dataset's files") from None
    if not inside:
        raise InputError(f"The dataset {folder} holds no data files. Check the step that wrote it.")
    if not has_splits:
        if lost := [file.name for file in inside if not file.exists()]:
            raise damaged(str(folder), f"it lacks {list_some(lost)}")
        return [FilePart(file, ARROW) for file in inside]
    if len(inside) > 1:
        raise InputError(f"{folder} has the splits {list_some(names)}. Name one, as in {inside[0]}.")
    return _folder_parts(inside[0])


def _walk(folder: Location, *, nested: bool) -> Iterator[tuple[FilePart, bool]]:
    names = folder.names()
    if not LAKE_MARKS.isdisjoint(names):  # Before a log's own files are met, and taken for the fault.
        refuse_lake_tables([folder, folder / "data"])
    for name in _natsorted(name for name in names if not _IGNORED.fullmatch(name)):
        child = folder / name
        if child.is_folder():
            yield from [(_zarr_part(child), nested)] if _is_zarr(child) else _walk(child, nested=True)
        elif child.exists():  # An object store may list a folder's own marker.
            yield FilePart(child, file_format(child)), nested


def is_glob(location: Location) -> bool:
    """Whether it has a wildcard that is not simply part of an existing name."""
    # As printed, a URL has no query string, whose question mark is no wildcard.
    if not glob.has_magic(str(location)) or location.is_visible() or _is_zarr(location):
        return False
    is_host = location.parent.is_local != location.is_local  # The brackets of an IPv6 host are no wildcard.
    return (glob.has_magic(location.name) and not is_host) or is_glob(location.parent)


def _matches(pattern: Location) -> list[Location]:
    """The locations that a glob matches. An inner path may follow its last wildcard, as in `*.h5/train`."""
    base = next(ancestor for ancestor in pattern.ancestors() if not is_glob(ancestor))
    found, steps = [base], pattern.relative_to(base).split("/")
    try:
        for step in steps:
            found = list(dict.fromkeys(match for folder in found for match in _matches_in(folder, step)))
    except OSError as error:
        raise InputError(f"{pattern} cannot be listed: {error}. Narrow the pattern.") from None
    return [base / name for name in _natsorted(match.relative_to(base) for match in found) if name]


def _matches_in(folder: Location, step: str) -> list[Location]:
    if step == "**":
        return [folder, *_descendants(folder)]
    if not glob.has_magic(step) or step in (names := folder.names()):
        return [folder / step]
    # A pattern that spells out a leading dot or underscore means it.
    wanted = (name for name in names if _IGNORED.fullmatch(step) or not _IGNORED.fullmatch(name))
    return [folder / name for name in wanted if fnmatchcase(name, step)]


def _descendants(folder: Location) -> list[Location]:
    if folder.is_local or folder.is_web:
        children = _matches_in(folder, "*") if folder.is_folder() else []
        return [one for child in children for one in (child, *_descendants(child))]
    # An object store lists a whole tree in a few requests.
    paths = (entry.name.split("/") for entry in (folder.files() if folder.is_folder() else ()))
    shown = (itertools.takewhile(lambda name: not _IGNORED.fullmatch(name), path) for path in paths)
    return [
        folder / name
        for name in {one for path in shown for one in itertools.accumulate(path, "{}/{}".format)}
    ]


def _natsorted(names: Iterable[str]) -> list[str]:
    from natsort import natsorted

    # Sorted first, so that `part-01` and `part-1` do not come in the file system's order.
    return natsorted(sorted(names))
