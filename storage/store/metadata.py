"""The Zarr metadata of our stores, spelled out so that its bytes are the same under every release of Zarr."""

import json
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.location import PARTIAL_SUFFIX, Location
from tileknn.storage.sparse_rows import COLUMNS_NAME, STARTS_NAME, VALUES_NAME
from tileknn.storage.store.chunks import CHUNK_NAME, TEXT, ChunkedRows, DigestSoFar
from tileknn.storage.store.manifest import (
    NEIGHBOR_PREFIX,
    DatasetManifest,
    Manifest,
    check_version,
    manifest_from_json,
)
from tileknn.storage.store.map_chunks import MapChunks
from tileknn.storage.store.result_columns import stored_columns

METADATA = "zarr.json"

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_SPARE_ENCODING = "v2"
_DIMENSIONS = {
    "features": ("row", "feature"),
    STARTS_NAME: ("row_edge",),
    COLUMNS_NAME: ("nonzero",),
    VALUES_NAME: ("nonzero",),
    "offsets": ("row_edge",),
    "classes": ("class",),
    "class_rows": ("sorted_class",),
    "typical_distance": ("sample",),
    "typical_distance_by_k": ("k", "sample"),
    "calibration_score": ("calibration_row",),
    "calibration_tie": ("calibration_row",),
    "calibration_counts": ("calibration_count",),
    "calibration_floor": ("one",),
    "usable_rows": ("one",),
    "basis": ("feature", "component"),
    "encoded_basis": ("encoded", "component"),
    "cell_rows": ("grouped_row", "coordinate"),
    "cell_origins": ("grouped_row", "origin_field"),
    "cell_starts": ("cell_edge",),
    "cell_bounds": ("cell", "bound"),
    "cell_centers": ("cell", "coordinate"),
    "cell_nodes": ("node", "node_field"),
    "cell_cuts": ("node",),
    "cell_forecast": ("forecast_field",),
    "code_rows": ("row", "code_byte"),
    "code_projected": ("row", "projected_byte"),
    "code_center": ("coordinate",),
    "code_gain": ("one",),
    "code_basis": ("coordinate", "code_component"),
    "bundle_rows": ("bundled_row", "coordinate"),
    "bundle_origins": ("bundled_row", "bundle_field"),
    "bundle_starts": ("bundle_edge",),
    "bundle_share": ("one",),
    "bundle_digest": ("one",),
}


class StoreVersion(NamedTuple):
    """What a store held when its root `zarr.json` had this stamp."""

    manifest: Manifest
    arrays: dict[str, ChunkedRows]
    stamp: object


def root_stamp(location: Location) -> object:
    """A value that changes with every commit to the store. None if there is no store."""
    try:
        entry = (location / METADATA).entry()
        return entry if location.is_local else (location / METADATA).content_tag(entry)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_manifest(location: Location) -> Manifest | None:
    """The manifest, if tileknn wrote and finished what is there."""
    return _read_root(location)[0]


def _read_root(location: Location) -> tuple[Manifest | None, Mapping[str, Any]]:
    """The manifest, and the arrays' consolidated metadata."""
    try:
        root = json.loads((location / METADATA).read())
        stored = dict(root["attributes"]["tileknn"])
    except InputError:  # It is a `ValueError` too.
        raise
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError):
        return None, {}
    check_version(stored, str(location))
    if stored.pop("checksum", None) != _checksum(stored):
        raise InputError(
            f"The manifest in {location / METADATA} is damaged or was edited. Restore it from a copy, or "
            "delete that store and make it again."
        )
    return manifest_from_json(stored), (root.get("consolidated_metadata") or {}).get("metadata", {})


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def read_version(location: Location) -> StoreVersion:
    """Read the metadata of one whole version, even while another run commits the next."""
    while True:
        stamp = root_stamp(location)
        try:
            version = StoreVersion(*_read_arrays(location), stamp)
        except InputError:
            if root_stamp(location) == stamp:
                raise
        else:
            if root_stamp(location) == stamp:
                return version


def _read_arrays(location: Location) -> tuple[Manifest, dict[str, ChunkedRows]]:
    manifest, consolidated = _read_root(location)
    if manifest is None:
        fault = "is no finished tileknn dataset, model or result" if location.exists() else "does not exist"
        raise InputError(f"{location} {fault}. Check the path.")
    # The root is what a commit replaces. On a disk, an array's own file shows if another program changed it.
    members = consolidated if manifest.unsettled or not location.is_local else {}
    axes = () if manifest.map is None else manifest.map["dimensions"]
    arrays = {name: _open_array(location / name, members.get(name), axes) for name in manifest.arrays}
    rows = manifest.row_places if "rows" in manifest.summary else None
    for name, array in arrays.items():
        is_by_row = dimension_names(name, len(array.shape))[0] == "row" and not isinstance(array, MapChunks)
        if is_by_row and rows not in (None, array.shape[0]):
            raise InputError(
                f"{location / name} has {array.shape[0]:,} rows, but was written with {rows:,}. Restore it "
                "from a copy; to add rows, use import `--append`."
            )
    for name, digest in manifest.chunk_digests.items() if isinstance(manifest, DatasetManifest) else ():
        arrays[name] = replace(arrays[name], known=DigestSoFar(arrays[name].whole_chunks, digest))
    return manifest, arrays


def _open_array(location: Location, metadata: Any, map_axes: Sequence[str]) -> ChunkedRows:
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        metadata = metadata or json.loads((location / METADATA).read())
        dtype = TEXT if metadata["data_type"] == "string" else np.dtype(metadata["data_type"])
        shape, chunk = tuple(metadata["shape"]), tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
        spare_names = metadata["chunk_key_encoding"]["name"] == _SPARE_ENCODING
        dimensions = tuple(metadata.get("dimension_names") or ())
        if (count := len({*dimensions} & {*map_axes})) or (map_axes and not shape):
            more = {
                "spare_names": spare_names,
                "dimensions": dimensions,
                "attributes": metadata["attributes"],
            }
            array: ChunkedRows = MapChunks.of(
                location, shape[:count], chunk[:count], shape[count:], dtype, **more
            )
        else:
            array = ChunkedRows(location, shape, dtype, chunk[0], spare_names)
        ours = _array_metadata(location.name, array)
        codecs = [[codec["name"] for codec in one["codecs"]] for one in (metadata, ours)]
        if codecs[0] == codecs[1] and all(
            metadata[key] == ours[key] for key in ("chunk_grid", "chunk_key_encoding")
        ):
            return array
    raise InputError(
        f"{location / METADATA} is missing or not as tileknn wrote it. Restore it from a copy, or "
        "make that store again."
    )


def is_our_file(name: str, arrays: Collection[str]) -> bool:
    """Whether we write a file of this name, relative to a store of these arrays."""
    folder, _, file = name.rpartition("/")
    file = PARTIAL_SUFFIX.sub("", file)
    if not folder:
        return file == METADATA
    return folder in arrays and (file == METADATA or re.fullmatch(CHUNK_NAME, file) is not None)


def write_metadata(location: Location, manifest: Manifest, arrays: Mapping[str, ChunkedRows]) -> None:
    """Turn a folder of finished chunks into a Zarr group. Until now no Zarr reader could open it."""
    for name, rows in arrays.items():
        (location / name / METADATA).write(array_document(name, rows))
    (location / METADATA).write(root_document(manifest, arrays))


def root_document(manifest: Manifest, arrays: Mapping[str, ChunkedRows]) -> bytes:
    stored = manifest.to_json()
    members = {name: _array_metadata(name, arrays[name]) for name in sorted(arrays)}
    attributes: dict[str, Any] = {"tileknn": stored | {"checksum": _checksum(stored)}}
    if coordinates := coordinate_arrays(arrays):
        attributes["coordinates"] = " ".join(coordinates)
    group = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": attributes,
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": members},
    }
    return json.dumps(group).encode()


def array_document(name: str, array: ChunkedRows) -> bytes:
    return json.dumps(_array_metadata(name, array)).encode()


def is_one_value_a_row(name: str) -> bool:
    """Whether an array of this name has one value for each row of its store."""
    return dimension_names(name, 1) == ("row",)


def coordinate_arrays(arrays: Collection[str]) -> list[str]:
    """Those of a store's arrays that xarray takes for coordinates."""
    return [name for name in ("id", "classes") if name in arrays]


def dimension_names(name: str, count: int) -> tuple[str, ...]:
    """The names of the axes of a store's array, which has so many."""
    by_neighbor = ("pair",) if count == 1 else ("row", "rank")
    if name.startswith(NEIGHBOR_PREFIX):
        return by_neighbor
    if (column := stored_columns().get(name)) is not None:
        return {"query": ("row",), "neighbor": by_neighbor, "class": ("row", "class")}[column.per]
    prefix = name.partition("_")[0]
    return _DIMENSIONS.get(name, (prefix if prefix in ("feature", "number", "encoded", "value") else "row",))


def _array_metadata(name: str, array: ChunkedRows) -> dict[str, Any]:
    text = array.dtype == TEXT
    serializer = {"name": "vlen-utf8", "configuration": {}} if text else _LITTLE_ENDIAN
    encoding = _SPARE_ENCODING if array.spare_names else "default"
    shape, chunk, attributes = array.shape, array.chunk_shape, dict[str, Any]()
    dimensions = dimension_names(name, len(shape))
    if isinstance(array, MapChunks):
        shape, chunk = (*array.axes, *shape[1:]), (*array.strip, *shape[1:])
        dimensions, attributes = array.dimensions, dict(array.attributes)
    gap = {"O": "", "f": "NaN", "i": -1, "b": False}.get(array.dtype.kind, 0)
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": "string" if text else array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
        "chunk_key_encoding": {"name": encoding, "configuration": {"separator": "."}},
        # A plain Zarr reader shows a lost chunk as this, so it should not look like an answer.
        "fill_value": attributes.get("_FillValue", gap),
        "codecs": [serializer, {"name": "crc32c"}],
        "dimension_names": dimensions,
        "attributes": attributes,
    }
