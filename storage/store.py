"""Our Zarr groups (datasets, models and results): their manifest, their metadata, their arrays."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.chunks import TEXT, ChunkedRows
from tileknn.storage.location import Location
from tileknn.storage.rows import Rows, ranges

FORMAT_VERSION = 1
METADATA = "zarr.json"

_CHUNK_KEYS: Any = {"name": "default", "configuration": {"separator": "."}}
_DIMENSIONS = {
    "features": ("row", "feature"),
    "indices": ("row", "rank"),
    "distances": ("row", "rank"),
    "neighbor_id": ("row", "rank"),
    "proba": ("row", "class"),
    "classes": ("class",),
    "confusion": ("pair", "truth_prediction_count"),
    "basis": ("feature", "component"),
}


@dataclass(frozen=True)
class Store:
    """A manifest and named arrays, on disk or (with no location) in memory."""

    manifest: Mapping[str, Any]
    arrays: Mapping[str, Rows]
    location: Location | None = None

    @property
    def kind(self) -> str:
        """dataset, model, search, predict or cv."""
        return str(self.manifest["kind"])

    def whole(self, name: str) -> Any:
        return self.arrays[name].read(0, self.arrays[name].shape[0])

    def verify(self) -> int:
        """Read every chunk, which checks it. Returns their number."""
        chunks = 0
        for array in self.arrays.values():
            for start, stop in ranges(0, array.shape[0], array.chunk_rows):
                array.read(start, stop)
                chunks += 1
        return chunks


def read_manifest(location: Location) -> dict[str, Any] | None:
    """The manifest, if tileknn wrote and finished what is there."""
    try:
        manifest = json.loads((location / METADATA).read())["attributes"]["tileknn"]
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError):
        return None
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{location} has format version {manifest['format_version']}, and this tileknn reads up to "
            f"{FORMAT_VERSION}. Upgrade tileknn."
        )
    return dict(manifest)


def open_store(location: Location) -> Store:
    manifest = read_manifest(location)
    if manifest is None:
        fault = "is no finished tileknn dataset, model or result" if location.exists() else "does not exist"
        raise InputError(f"{location} {fault}. Check the path.")
    return Store(manifest, {name: _open_array(location / name) for name in manifest["arrays"]}, location)


def _open_array(location: Location) -> ChunkedRows:
    try:
        metadata = json.loads((location / METADATA).read())
        shape, chunks = metadata["shape"], metadata["chunk_grid"]["configuration"]["chunk_shape"]
        as_written = (
            [codec["name"] for codec in metadata["codecs"]] in (["bytes", "crc32c"], ["vlen-utf8", "crc32c"])
            and metadata["chunk_key_encoding"] == _CHUNK_KEYS
            and chunks[1:] == shape[1:]
        )
        dtype = TEXT if metadata["data_type"] == "string" else np.dtype(metadata["data_type"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        as_written = False
    if not as_written:
        raise InputError(
            f"{location / METADATA} is missing or not as tileknn wrote it. Restore it from a copy, or "
            "make that store again."
        )
    return ChunkedRows(location, tuple(shape), dtype, chunks[0])


def seal(location: Location, manifest: Mapping[str, Any], arrays: Mapping[str, Rows]) -> Store:
    """Turn a folder of finished chunks into a Zarr group. Until now no Zarr reader could open it."""
    import zarr
    from zarr.codecs import BytesCodec, Crc32cCodec, VLenUTF8Codec

    manifest = {"format_version": FORMAT_VERSION, **manifest, "arrays": sorted(arrays)}
    documents: dict[str, Any] = {}
    group = zarr.create_group(zarr.storage.MemoryStore(documents), attributes={"tileknn": manifest})
    for name, array in arrays.items():
        text = array.dtype == TEXT
        group.create_array(
            name,
            shape=array.shape,
            chunks=(array.chunk_rows, *array.shape[1:]),
            dtype=str if text else array.dtype,
            serializer=VLenUTF8Codec() if text else BytesCodec(),
            compressors=[Crc32cCodec()],
            chunk_key_encoding=_CHUNK_KEYS,
            dimension_names=_DIMENSIONS.get(name, ("feature",) if name.startswith("feature_") else ("row",)),
        )
    # xarray looks for this, and warns where it is absent.
    zarr.consolidate_metadata(group.store)
    for key in sorted(documents, key=lambda key: key == METADATA):
        (location / key).write(documents[key].to_bytes())
    return Store(manifest, arrays, location)
