"""Zarr v2 and v3 arrays and groups that other programs wrote. Only their metadata is read here."""

import base64
import json
import re
import struct
from contextlib import suppress
from functools import partial
from typing import Any

from tileknn.errors import InputError, RefusedError, TileknnError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.hierarchy import ArrayOrGroup, Hierarchy, names_below
from tileknn.storage.readers.arrays.raw_array import Container
from tileknn.storage.readers.formats.zarr_array import NOT_THERE, StoreKey, ZarrArray, location_of
from tileknn.storage.readers.source import Request


def from_zarr_object(given: Any, request: Request) -> tuple[Container, str]:
    """The store of a `zarr.Array` or `zarr.Group`, and the path to it there."""
    root = location_of(given.store)
    if root is not None and root.is_local:
        return ZarrHierarchy(root, request), given.path
    return ZarrHierarchy(StoreKey(given.store, str(root or "the Zarr store")), request), given.path


class ZarrHierarchy(Hierarchy):
    """The arrays of a store. Metadata is read as plain JSON, so that one of an odd type spoils no listing."""

    def __init__(self, root: Location | StoreKey, request: Request) -> None:
        self._root, self._fill_missing = root, request.fill_missing_chunks
        super().__init__(str(root))

    def look_up(self, path: str) -> ArrayOrGroup | None:
        folder = self._root / path if path else self._root
        if (metadata := _read_json(folder / "zarr.json")) is not None:
            _check_kind(folder, metadata, 3)
            attributes = dict(metadata.get("attributes") or {})
            if metadata.get("node_type") != "array":
                return ArrayOrGroup(attributes)
        elif (metadata := _read_json(folder / ".zarray")) is not None:
            _check_kind(folder, metadata, 2)
            attributes = _read_json(folder / ".zattrs") or {}
            if isinstance(metadata.get("dtype"), list):
                attributes.setdefault("encoding-type", "rec-array")
        elif (metadata := _read_json(folder / ".zgroup")) is not None:
            _check_kind(folder, metadata, 2)
            return ArrayOrGroup(_read_json(folder / ".zattrs") or {})
        else:
            return None
        if "_ARRAY_DIMENSIONS" in attributes and metadata.get("fill_value") is not None:
            # In Zarr v2, xarray keeps its mark for a missing value as the fill value.
            attributes.setdefault("_FillValue", metadata["fill_value"])
        mark = attributes.get("_FillValue")
        if isinstance(mark, str) and len(mark) == 12 and mark.endswith("="):
            # In Zarr v3 it writes a float's mark in base 64.
            attributes["_FillValue"] = struct.unpack("<d", base64.b64decode(mark))[0]
        open_array = partial(self._open_array, path, folder, metadata)
        named = metadata.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS")
        dimensions = tuple(str(name or "") for name in named) if isinstance(named, list) else None
        shape = tuple(metadata.get("shape", ()))
        return ArrayOrGroup(attributes, shape, open_array, dimensions, metadata.get("fill_value"))

    def _open_array(
        self, path: str, folder: Location | StoreKey, metadata: dict[str, Any], fill_missing: bool = False
    ) -> ZarrArray:
        array = ZarrArray(folder, metadata, self._fill_missing or fill_missing)
        return ZarrArray(folder, metadata, True) if self._omits_chunks(path, array) else array

    def _omits_chunks(self, path: str, array: ZarrArray) -> bool:
        """Whether it is one of anndata's annotations in which a chunk of zeros is usual, since anndata lets
        Zarr leave those out: a mask, the codes of a single category, or a whole column of zeros. Among other
        chunks of values, a lost one would pass for labels."""
        found = re.fullmatch(r"((?:.*/)?(?:obs|var))/(?:__categories/)?([^/]+)(/\w+)?", path)
        table = self.entry(found[1]) if found and array.dtype.kind in "biu" else None
        if found is None or table is None or table.encoding != "dataframe":
            return False
        if found[3] == "/codes":  # anndata drops the categories that are not used.
            categories = self.entry(f"{found[1]}/{found[2]}/categories")
            return categories is not None and categories.shape == (1,)
        return found[3] == "/mask" or array.shape <= array.chunks

    def children(self, path: str) -> list[str]:
        folder, names = self._root / path if path else self._root, []
        with suppress(RefusedError):
            names = folder.names()
        if not names and not folder.is_local:  # The server lists nothing, but consolidated metadata does.
            v3 = (_read_json(self._root / "zarr.json") or {}).get("consolidated_metadata")
            if not (consolidated := v3 or _read_json(self._root / ".zmetadata")):
                raise InputError(
                    f"The server does not list the arrays in {self.name}, or the one named is not there. "
                    f"Name one that is, as in {self.name}/NAME, or consolidate the store's metadata."
                )
            names = names_below(path, consolidated.get("metadata", ()))
        return [name for name in names if name and name != "zarr.json" and not name.startswith(".")]


def _check_kind(folder: Location | StoreKey, metadata: dict[str, Any], version: int) -> None:
    stated, kind = metadata.get("zarr_format", version), metadata.get("node_type", "group")
    if stated != version or kind not in ("array", "group"):
        raise InputError(
            f"{folder} has the zarr_format {stated!r} and the node_type {kind!r}, which tileknn does not "
            "read. Upgrade tileknn, or save it as a Zarr array of format 2 or 3."
        )


def _read_json(file: Location | StoreKey) -> dict[str, Any] | None:
    try:
        return dict(json.loads(file.read()))
    except (*NOT_THERE, RefusedError):  # Its name is a guess, which some servers deny.
        return None
    except TileknnError:
        raise
    except (ValueError, TypeError):
        raise InputError(f"{file} is not valid Zarr metadata. Restore it from a copy.") from None
