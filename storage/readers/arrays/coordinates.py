"""Reads the coordinates and the grid mapping that stand beside a cube, by the CF conventions."""

import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.map import Coordinate, Map
from tileknn.storage.readers.arrays.conventions import PACKING, as_times, counts_time, unpacked
from tileknn.storage.readers.arrays.hierarchy import Hierarchy
from tileknn.storage.readers.arrays.pixels import Pixels
from tileknn.storage.readers.arrays.raw_array import DerivedArray, RawArray
from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.maps import TIME_ATTRIBUTES

_PLACING = ("crs", "transform")  # The attributes by which some programs place an array on Earth.
_GRID_MAPPING_SIGNS = {"crs_wkt", "grid_mapping_name", "spatial_ref"}
# These name arrays that a map lacks, or are a format's own.
_NOT_COPIED = re.compile(
    r"bounds|coordinates|_ARRAY_DIMENSIONS|DIMENSION_LIST|REFERENCE_LIST|CLASS|NAME|_N.*"
)


def describe_map(hierarchy: Hierarchy, paths: Sequence[str], axes: dict[str, int]) -> Map:
    """The map of the arrays at `paths`, with those of their coordinates that run along `axes` alone."""
    group = posixpath.dirname(paths[0])
    if not axes:
        raise InputError(
            f"{hierarchy.named(paths[0]).name} has no axis but that of its features. To pick one pixel, keep "
            "its axes, as with xarray's `isel(y=[0], x=[0])`."
        )
    if empty := [axis for axis, length in axes.items() if not length]:
        raise InputError(
            f"{hierarchy.named(paths[0]).name} has no pixels, since its axis {empty[0]!r} is empty. If it "
            "is a slice, check that the slice runs the way that the coordinate does."
        )
    own, *others = map(hierarchy.attributes, [*paths, group])
    mapping = str(own.get("grid_mapping", ""))  # A name, or as in "crs: x y".
    listed = " ".join(
        [*(str(one.get("coordinates", "")) for one in (own, *others)), mapping.replace(":", "")]
    )
    names = dict.fromkeys([*axes, *sorted(listed.split()), *hierarchy.coordinate_names])
    found = {name: read_coordinate(hierarchy, posixpath.join(group, name), axes) for name in names}
    coordinates = {name: one for name, one in found.items() if one is not None}
    attributes = _as_json({key: own[key] for key in _PLACING if key in own})
    if re.split("[: ]", mapping)[0] not in coordinates:
        placed = (name for name, one in coordinates.items() if one.attributes.keys() & _GRID_MAPPING_SIGNS)
        mapping = next(placed, "")
    return Map(axes, coordinates, attributes | ({"grid_mapping": mapping} if mapping else {}))


def read_coordinate(hierarchy: Hierarchy, path: str, axes: Mapping[str, int]) -> Coordinate | None:
    """The coordinate at `path`. None if there is none, or if it has other axes than these."""
    is_name = re.fullmatch(r"[^./\\][^/\\]*", path.rpartition("/")[2]) and ".." not in path
    if (entry := hierarchy.entry(path) if is_name else None) is None or entry.shape is None:
        return None
    own = entry.dimensions or ()
    if len(set(own)) != len(entry.shape) or not set(zip(own, entry.shape, strict=True)) <= axes.items():
        return None
    along = {name: length for name, length in axes.items() if name in own}
    # Zarr stores no chunk for a lone 0, which is what a grid mapping usually holds.
    stored = hierarchy.chunked(path, fill_missing=math.prod(entry.shape) == 1)
    attributes = {
        key: one for key, one in hierarchy.attributes(path).items() if not _NOT_COPIED.fullmatch(key)
    }
    values = unpacked(Pixels(stored, own, along), entry.attributes)
    if values.dtype.kind in "iuf" and counts_time(attributes):
        with suppress(InputError):  # The counts of another calendar stay as they are.
            times = as_times(values, attributes)
            all(map(len, times.batches(times.least_memory)))
            values, attributes = _converted(times, np.dtype(np.int64)), attributes | TIME_ATTRIBUTES
    if values.dtype.kind not in "biuf" or values.masked:
        values = _converted(values, np.dtype(np.float64) if values.dtype.kind in "iuf" else TEXT)
    elif not values.dtype.isnative:
        values = _converted(values, values.dtype.newbyteorder("="))
    kept = {key: one for key, one in attributes.items() if key not in PACKING or str(one)[:9] == "timedelta"}
    return Coordinate(tuple(along), values, _as_json(kept))


def _converted(array: RawArray, dtype: np.dtype[Any]) -> RawArray:
    def convert(start: int, values: Array) -> Array:
        if dtype != TEXT:
            return np.ma.filled(values.astype(dtype), np.nan) if array.masked else values.astype(dtype)
        texts = (
            one.decode(errors="replace") if isinstance(one, bytes) else str(one) for one in values.tolist()
        )
        return np.fromiter(texts, TEXT, len(values))

    return DerivedArray(array.name, array.shape, dtype, [array], convert)


def _as_json(value: Any) -> Any:
    """An attribute in the types that strict JSON has. Anything else becomes its text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_json(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
