"""A source's parts, listed once: what is fingerprinted is then what is read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from typing import Any

from tileknn.storage.location import Location
from tileknn.storage.readers.columns.source_columns import folder_cells
from tileknn.storage.readers.files.paths import FilePart, expand, role_parts
from tileknn.storage.readers.formats import CIFAR, STORED, ZARR
from tileknn.storage.readers.formats.in_memory import is_frame, is_instance
from tileknn.storage.readers.source import Request
from tileknn.storage.store.group import Store, open_store

_PATH = (str, os.PathLike, Location)


@dataclass(frozen=True)
class Listing:
    """What a source is made of. Each part is a `FilePart`, an opened store of ours, or a Python object."""

    parts: list[Any]
    # The roles that may come from outside those parts: from files, or as the values themselves.
    role_parts: Mapping[str, list[Any]]

    @staticmethod
    def of(given: Any, request: Request) -> "Listing":
        parts, roles = _parts(given), {}
        for role, value in request.roles.items():
            # An optional role is a name handed on from the training set, whose files hold no query's truth.
            if not is_name(value):
                roles[role] = role_parts(value) if isinstance(value, _PATH) else [value]
            elif not (is_table(parts[0]) or role in request.optional):
                roles[role] = role_parts(value)
        return Listing(parts, roles)

    def all_parts(self) -> list[Any]:
        """The parts of the features, then those of the roles."""
        return [*self.parts, *(part for parts in self.role_parts.values() for part in parts)]

    def locations(self) -> list[Location]:
        """Every file or store that is read. What is in memory is left out."""
        each = (
            [part.location] if isinstance(part, Store) else self.files_of(part) for part in self.all_parts()
        )
        return list(dict.fromkeys(filter(None, chain.from_iterable(each))))

    def files(self) -> dict[Location, bool]:
        """The files and others' Zarr stores that are read, and whether each is a folder."""
        return dict(file for part in self.all_parts() for file in self.files_of(part).items())

    def inner_paths(self) -> list[str]:
        """The path to the array that is meant within each part, in order."""
        return [
            part.inner if isinstance(part, FilePart) else getattr(part, "path", "") if is_zarr(part) else ""
            for part in self.all_parts()
        ]

    @staticmethod
    def folder_cells_of(part: Any) -> dict[str, str]:
        """The columns that a table gets from the names of its folders, with their values."""
        return folder_cells(part.location) if isinstance(part, FilePart) and is_table(part) else {}

    @staticmethod
    def files_of(part: Any) -> dict[Location, bool]:
        """The files and Zarr stores that one part is read from, and whether each is a folder."""
        if is_zarr(part):
            from tileknn.storage.readers.formats.zarr_array import location_of

            location = location_of(part.store, part.path)
            if location is not None and location.is_local:
                return {one.location: True for one in expand(location)}
            return {location: True} if location else {}
        if not isinstance(part, FilePart):
            return {}
        if part.format == CIFAR:
            from tileknn.storage.readers.formats.cifar import class_names_file

            return dict.fromkeys(filter(None, [part.location, class_names_file(part.location)]), False)
        return {part.location: part.format in (ZARR, STORED)}


def _parts(given: Any) -> list[Any]:
    if isinstance(given, _PATH):
        return [
            open_store(part.location) if part.format == STORED else part
            for part in expand(Location.of(given))
        ]
    if isinstance(given, list | tuple) and given and all(map(_is_whole_source, given)):
        return [part for one in given for part in _parts(one)]
    if is_frame(given):
        from tileknn.storage.readers.formats.arrow_stream import arrow_frame

        return [arrow_frame(given)]
    return [given]


def _is_whole_source(item: Any) -> bool:
    """Whether an item of a list is a source of its own, and not one row of a nested list."""
    is_container = (
        is_zarr(item)
        or is_instance(item, "xarray", "Dataset")
        or is_instance(item, "anndata", "AnnData")
        or is_instance(item, "h5py", "Group")
    )
    return isinstance(item, (*_PATH, Store)) or is_container or is_frame(item) or getattr(item, "ndim", 0) > 1


def is_arrow_frame(part: Any) -> bool:
    return is_instance(part, "tileknn.storage.readers.formats.arrow_stream", "ArrowFrame")


def is_zarr(value: Any) -> bool:
    return is_instance(value, "zarr", "Array", "Group")


def is_table(part: Any) -> bool:
    if isinstance(part, FilePart):
        return not part.format.holds_arrays
    return isinstance(part, Store) or is_instance(part, "pandas", "DataFrame") or is_arrow_frame(part)


def is_name(value: Any) -> bool:
    return isinstance(value, str | Integral)
