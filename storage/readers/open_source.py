"""The way in for every source: whatever the user gave becomes a `Source`."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.marks import as_typed
from tileknn.storage.layout import is_kept, kept_name
from tileknn.storage.location import Location, redact
from tileknn.storage.readers.arrays.raw_array import (
    Container,
    RawArray,
    SingleArray,
    TooLittleMemoryError,
    describe_shape,
)
from tileknn.storage.readers.arrays.role_arrays import WithColumns, memory_for, read_role
from tileknn.storage.readers.bad_rows import Screen
from tileknn.storage.readers.chain import Chain, ChainedArray, Link
from tileknn.storage.readers.files.listing import Listing, is_arrow_frame, is_name, is_table, is_zarr
from tileknn.storage.readers.files.paths import FilePart, role_parts
from tileknn.storage.readers.formats import DELIMITED, JSON_LINES, WORKBOOK
from tileknn.storage.readers.formats.anndata import AnnotatedData
from tileknn.storage.readers.formats.in_memory import from_array_object, is_instance
from tileknn.storage.readers.formats.stored import StoredSource
from tileknn.storage.readers.formats.xarray import XarrayVariables
from tileknn.storage.readers.roles.role_lookup import (
    find_beside,
    open_in_container,
    open_role_file,
    role_array,
)
from tileknn.storage.readers.source import Request, Source
from tileknn.storage.rows import Array
from tileknn.storage.schema import name_key
from tileknn.storage.store.group import Store
from tileknn.storage.wording import list_some


class _Held(NamedTuple):
    """An opened container, and the path to the array meant."""

    container: Container
    inner: str = ""


def open_source(given: Any, request: Request) -> Source:
    """Open a path, URL, glob, folder, array or frame, or a list or `Listing` of them. Reads only headers."""
    listing = given if isinstance(given, Listing) else Listing.of(given, request)
    # The arrays share the memory, so only trying shows how much is enough for all of them.
    least, too_large = request.memory, None
    while True:
        try:
            source = _open_source(listing, replace(request, memory=least))
        except TooLittleMemoryError as short:
            if short.remedy:  # To try with more would read it whole, and so break the ceiling.
                raise
            least, too_large = least + short.least - short.allowed + least // 64, too_large or short.name
        else:
            if too_large:
                raise TooLittleMemoryError(too_large, least, request.memory)
            return source


def _open_source(listing: Listing, request: Request) -> Source:
    parts, empty = without_empty_text(listing.parts)
    first = parts[0] if is_table(parts[0]) else _open_container(parts[0], request, "the array")
    outside = dict(_outside_roles(first, listing, request))
    inside = replace(request, roles={role: one for role, one in request.roles.items() if role not in outside})
    if request.takes_obs_names and ("id" in outside or (parts[1:] and not _have_obs_names(parts, request))):
        inside = replace(inside, takes_obs_names=False)

    def open_parts(memory: int, inside: Request = inside) -> Source:
        request = replace(inside, memory=memory)
        links = [
            Link(
                partial(_open_part, part, f"array {position}"),
                _text_bytes(part),
                isinstance(part, FilePart),
                is_streamed=not (isinstance(part, FilePart) and part.format == WORKBOOK),
            )
            for position, part in enumerate(parts)
        ]
        source = _open_part(first, "", request) if len(parts) == 1 else Chain(links, request)
        if empty:
            source.warnings += (f"Files of zero bytes were passed over: {list_some(empty)}.",)
        return source

    if not outside:
        return open_parts(request.memory)
    # A text file's header line shows only against the row count, so the rows come first.
    memory = request.memory - len(outside) * (request.memory // 12)
    source = open_parts(memory)

    @cache
    def count_rows() -> int:
        return sum(batch.rows for batch in open_parts(memory, replace(inside, skip_bad_rows=True)).batches())

    columns = {
        role: _role_column(role, files, request, source, count_rows) for role, files in outside.items()
    }
    if (left := request.memory - memory_for(columns, request.memory)) < memory:
        source = open_parts(left)
    # Not named by their files: a query's truth is looked up by this name.
    names = {role: kept_name(request.roles[role]) if is_kept(role) else role for role in columns}
    return WithColumns(source, columns, names, request)


def _have_obs_names(parts: list[Any], request: Request) -> bool:
    """Whether all these parts are anndata's. Ids for only some of the rows would be of no use."""
    opened = (_open_container(part, request, "the array") for part in parts)
    return not any(map(is_table, parts)) and all(one.container.obs_names(one.inner or "X") for one in opened)


def without_empty_text(parts: list[Any]) -> tuple[list[Any], list[str]]:
    """The parts without the text files of zero bytes that Spark has vouched for; and the names of those."""
    empty = [len(parts) > 1 and (size := _text_bytes(part)) is not None and not size() for part in parts]
    if all(empty):
        return parts, []
    files = [part.location for part in compress(parts, empty)]
    finished = {one for one in {file.parent for file in files} if (one / "_SUCCESS").is_visible()}
    if lost := [str(file) for file in files if file.parent not in finished]:
        raise InputError(
            f"Some files have zero bytes, as after a failed copy: {list_some(lost)}. Get them again, or "
            "remove them if they have no rows."
        )
    names = list(map(str, files))
    return [part for part, is_empty in zip(parts, empty, strict=True) if not is_empty], names


def _text_bytes(part: Any) -> Callable[[], int] | None:
    is_text = isinstance(part, FilePart) and part.format in (DELIMITED, JSON_LINES, WORKBOOK)
    return part.location.size if is_text else None


def _open_container(part: Any, request: Request, name: str) -> _Held:
    if isinstance(part, FilePart):
        try:
            return _Held(part.format.open(part.location, request), part.inner)
        except (PermissionError, FileNotFoundError) as error:
            raise InputError(f"{part.location} cannot be read: {error.strerror}. Check the path.") from None
    if is_zarr(part):
        from tileknn.storage.readers.formats.zarr import from_zarr_object

        return _Held(*from_zarr_object(part, request))
    if is_instance(part, "h5py", "Dataset", "Group") and not (part and part.name is None):
        from tileknn.storage.readers.formats.hdf5 import Hdf5File, OpenFile

        return _Held(Hdf5File(OpenFile(part, name), request), part.name.strip("/"))
    if is_instance(part, "xarray", "DataArray", "Dataset", "Variable"):
        return _Held(XarrayVariables(name, part))
    if is_instance(part, "anndata", "AnnData"):
        return _Held(AnnotatedData(name, part))
    array = from_array_object(part, name)
    if not array.shape and not isinstance(part, np.ndarray) and not is_instance(part, "dask.array", "Array"):
        raise InputError(
            f"Cannot read {name} from a {type(part).__name__}. Pass a path, a NumPy, Zarr or Dask array, "
            "a SciPy matrix, an AnnData, or a data frame."
        )
    return _Held(SingleArray(array))


def load_array(given: Any, name: str) -> Array:
    """Load a caller's array as its mask or its attributes mean it, and refuse a missing value."""
    container, inner = _open_container(given, Request(fill_missing_chunks=True), name)
    values = container.named(inner).whole()
    if len(gaps := np.argwhere(np.ma.getmask(values))):
        raise InputError(f"{name}, row {gaps[0, 0]}: missing value. Fill it in, or leave the row out.")
    return np.asarray(values)


def _open_part(part: Any, name: str, request: Request) -> Source:
    if isinstance(part, Store):
        return StoredSource(part, request)
    if not is_table(part):
        held = part if isinstance(part, _Held) else _open_container(part, request, name)
        source = open_in_container(held.container, held.inner, request)
    elif isinstance(part, FilePart):
        source = part.format.open(part.location, request, *filter(None, [part.inner]))
    elif is_arrow_frame(part):
        from tileknn.storage.readers.formats.arrow_stream import BatchSource

        source = BatchSource("the data frame", part, part.rows, request)
    else:
        from tileknn.storage.readers.formats.data_frame import FrameSource

        source = FrameSource(part, request)
    source.layout = replace(source.layout, text_rule=request.text_rule)
    return source


def _outside_roles(first: Any, listing: Listing, request: Request) -> Iterator[tuple[str, list[FilePart]]]:
    """The roles that come from files, or (with no files) as values. They span all of a source's parts."""
    for role, parts in listing.role_parts.items():
        value, files = request.roles[role], [part for part in parts if isinstance(part, FilePart)]
        if not is_name(value) or (files and find_beside(first.container, first.inner, str(value)) is None):
            yield role, files


def _role_column(
    role: str, files: list[FilePart], request: Request, source: Source, count_rows: Callable[[], int]
) -> RawArray:
    given, option = request.roles[role], request.option(role)
    if not files:
        return role_array(*_open_container(given, request, f"the {option[2:]} array"), option, source.map)
    if len(files) == 1:
        return open_role_file(files[0], role, request, source.rows, count_rows, source.map)
    # No count shows which of them have a header line.
    if files[0].format in (DELIMITED, WORKBOOK) and not files[0].inner:
        raise InputError(
            f"`{option} {as_typed(redact(str(given)))}` names several text files. Join them into one."
        )
    arrays = [open_role_file(file, role, request, None, count_rows) for file in files]
    return ChainedArray(str(Location.of(given)), arrays)


def listed_ids(given: Any, column: str, request: Request) -> Iterator[Array]:
    """The ids in a file, in a column of one, or in memory, in batches. `column` is what they were called at
    their import: a table with several columns may have that one, and a line with that word is a header."""
    request = replace(request, options={"id": "IDS"})
    if isinstance(given, str | os.PathLike):
        files = role_parts(Location.of(given))
        arrays: Iterable[RawArray] = (_id_file(file, column, request) for file in files)
    else:
        arrays = [role_array(*_open_container(_id_values(given, column), request, "the ids"), "IDS")]
    for array in arrays:
        if not array.shape or array.width != 1:
            raise InputError(f"{array.name} is {describe_shape(array.shape)}. Give a single column of ids.")
        for number, stored in enumerate(array.batches(request.memory)):
            ids = read_role("id", stored, array, Screen(request), 0)
            yield ids[int(array.untyped and not number and name_key(ids[0]) == name_key(column)) :]


def _id_values(given: Any, column: str) -> Any:
    """Ids in memory as some kind of array."""
    if given is None:
        raise InputError("The ids are None. Give a file, FILE/COLUMN, or the values themselves.")
    names = getattr(given, "column_names", None) or getattr(given, "columns", ())
    if same := [name for name in names if name_key(name) == name_key(column)]:
        given = given[same[0]]
    if getattr(getattr(given, "dtype", None), "tz", None) is None and (
        hasattr(given, "shape") or hasattr(given, "__array__")
    ):
        return given
    values = given if isinstance(given, Iterable) else [given]
    return np.array([str(one) if isinstance(one, date) else one for one in values], object)


def _id_file(file: FilePart, column: str, request: Request) -> RawArray:
    try:
        return open_role_file(file, "id", request, None, None)
    except InputError:
        if not file.inner:
            with suppress(InputError):
                return open_role_file(file._replace(inner=column), "id", request, None, None)
        raise
