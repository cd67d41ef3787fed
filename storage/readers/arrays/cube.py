"""Cubes: named arrays whose features run along the axis of `--feature-dim`, and whose pixels are the rows."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.marks import as_typed
from tileknn.storage.layout import Layout
from tileknn.storage.map import Coordinate, Map
from tileknn.storage.readers.arrays.axes import coordinate_names
from tileknn.storage.readers.arrays.conventions import as_times, counts_time, unpacked, with_nodata
from tileknn.storage.readers.arrays.coordinates import describe_map, read_coordinate
from tileknn.storage.readers.arrays.hierarchy import ArrayOrGroup, Hierarchy, side_by_side
from tileknn.storage.readers.arrays.pixels import Pixels
from tileknn.storage.readers.arrays.raw_array import Container, RawArray, describe_shape
from tileknn.storage.readers.source import Request
from tileknn.storage.rows import Array
from tileknn.storage.schema import name_key
from tileknn.storage.wording import list_some

# Nobody means the places along such an axis to be the rows of an array that has two more.
_BANDS = ("band", "bands", "channel", "wavelength", "variable")
_PLACES = ("x", "y", "lat", "lon", "latitude", "longitude")


class Cube(NamedTuple):
    """The pixels of a cube as rows, and the map that they make."""

    pixels: RawArray
    map: Map
    path: str  # Of its array, or of the first of them if each band is one.
    is_one_array: bool
    request: Request  # Without `--features`, if that named the array.


def find_cube(container: Container, inner: str, request: Request) -> Cube | None:
    """The cube at `inner`, or among the arrays there. None if these are rows × features of the usual kind."""
    if (axis := request.feature_dim) is None:
        return None
    is_array = container.array(inner) is not None
    if not isinstance(container, Hierarchy) or not (arrays := _data_arrays(container, inner)):
        if is_array and len(shape := container.named(inner).shape) > 2:
            raise InputError(
                f"{container.named(inner).name} is {describe_shape(shape)}, and its axes have no names for "
                "`--feature-dim` to go by. Give it as an xarray array, or as xarray's Zarr or netCDF."
            )
        return None
    if not is_array:
        roles = {posixpath.join(inner, one) for one in request.roles.values() if isinstance(one, str)}
        arrays = {path: entry for path, entry in arrays.items() if path not in roles}
    if cubes := [path for path, entry in arrays.items() if axis in _axes(entry)]:
        return _of_one_array(container, *_chosen(container, inner, cubes, request))
    if not is_array and (bands := _bands(container, arrays, request)):
        unread = {name_key(posixpath.basename(path)) for path in arrays.keys() - bands}
        drop = tuple(name for name in request.drop if name_key(name) not in unread)
        return _of_bands(container, bands, replace(request, drop=drop))
    if (widest := max(arrays.values(), key=lambda entry: len(_axes(entry)), default=None)) is None:
        return None
    if len(axes := _axes(widest)) > 2:
        raise InputError(
            f"{container.name} has no axis {axis!r} for `--feature-dim`. Its axes are {list_some(axes)}."
        )
    return None


def _axes(entry: ArrayOrGroup) -> dict[str, int]:
    """An array's axes with their lengths. Empty unless each has a name of its own."""
    names, shape = entry.dimensions or (), entry.shape or ()
    return dict(zip(names, shape, strict=True)) if len(set(names) - {""}) == len(shape) else {}


def _data_arrays(hierarchy: Hierarchy, inner: str) -> dict[str, ArrayOrGroup]:
    """The array at `inner` or those in that group, if they have named axes and are no coordinates."""
    if (group := hierarchy.entry(inner)) is None or group.shape is not None:
        return {inner: group} if group is not None and _axes(group) else {}
    members = {name: hierarchy.entry(posixpath.join(inner, name)) for name in hierarchy.children(inner)}
    arrays = {name: entry for name, entry in members.items() if entry is not None and _axes(entry)}
    described = [group, *arrays.values()]
    listed = [str(one.attributes.get(key, "")) for one in described for key in ("coordinates", "bounds")]
    others = {*" ".join(listed).split(), *hierarchy.coordinate_names}
    others |= {axis for entry in arrays.values() for axis in _axes(entry)}
    return {posixpath.join(inner, name): entry for name, entry in arrays.items() if name not in others}


def _chosen(hierarchy: Hierarchy, inner: str, cubes: list[str], request: Request) -> tuple[str, Request]:
    """Which of several cubes is meant, and the request without `--features` if that said so."""
    if len(named := request.features or ()) == 1 and (path := posixpath.join(inner, named[0])) in cubes:
        return path, replace(request, features=None)
    trained = posixpath.basename(request.like.array_path) if request.like else None
    if len(found := [path for path in cubes if posixpath.basename(path) == trained] or cubes) > 1:
        raise InputError(
            f"{list_some(found)} in {hierarchy.name} all have the axis {request.feature_dim!r}. Say which "
            f"you mean, as in {hierarchy.name}/{found[0]}."
        )
    return found[0], request


def _of_one_array(hierarchy: Hierarchy, path: str, request: Request) -> Cube:
    axes, axis = _axes(_entry(hierarchy, path)), str(request.feature_dim)
    width = axes.pop(axis)
    pixels = _pixels(hierarchy, path, axes, axis)
    pixels.column_names = _band_names(hierarchy, path, axis, width, request.like)
    return Cube(pixels, describe_map(hierarchy, [path], axes), path, True, request)


def _band_names(
    hierarchy: Hierarchy, path: str, axis: str, width: int, like: Layout | None
) -> list[str] | None:
    """The coordinate's values. But rioxarray only numbers a GeoTIFF's bands, and lists their names apart."""
    names = coordinate_names(hierarchy.coordinate(path, axis), width, like)
    listed = np.ravel(hierarchy.attributes(path).get("long_name", ())).tolist()
    # After `sel`, the bands' numbers still tell which of those names are theirs.
    by_number = {str(number): str(name) for number, name in enumerate(listed, 1)}
    is_numbered = names is not None and by_number.keys() >= set(names) and len(set(listed)) == len(listed) > 1
    if names is None or not is_numbered or (like and set(names) & set(like.feature_names or ())):
        return names
    return [by_number[name] for name in names]


def _bands(hierarchy: Hierarchy, arrays: Mapping[str, ArrayOrGroup], request: Request) -> list[str]:
    """The arrays that are one band each: those that are asked for, or else all."""
    trained = request.like.feature_names if request.like else None
    by_name = {name_key(posixpath.basename(path)): path for path in arrays}
    wanted = [by_name.get(name_key(name)) for name in trained or request.features or ()]
    if wanted and all(wanted):
        return list(filter(None, wanted))
    dropped = set(map(name_key, request.drop))
    ranks = {path: len(_axes(arrays[path])) for name, path in by_name.items() if name not in dropped}
    bands = [path for path, rank in ranks.items() if rank == max(ranks.values()) or path in wanted]
    if len(bands) < 2 and not any(wanted):  # More likely the axis is misspelled.
        return []
    if wanted:  # Matching the columns tells which are missing.
        return bands
    if others := [path for path in ranks if path not in bands]:
        raise InputError(
            f"{hierarchy.name} has no axis {request.feature_dim!r}, so each array would be a feature. "
            f"But {others[0]} has other axes than {bands[0]}. Name an axis, or the arrays with `--features`."
        )
    if request.like and not hierarchy.is_ordered:
        raise InputError(
            f"The arrays of {hierarchy.name} have no order, and the columns that they must match have no "
            "names. Give the training rows as a table whose columns are named as the arrays are."
        )
    return bands


def _of_bands(hierarchy: Hierarchy, paths: list[str], request: Request) -> Cube:
    widest = max(paths, key=lambda path: len(_axes(_entry(hierarchy, path))))
    axes, bands = _axes(_entry(hierarchy, widest)), {}
    for path in paths:
        if not _axes(_entry(hierarchy, path)).items() <= axes.items():
            raise InputError(
                f"{path} in {hierarchy.name} has other axes than {widest}. Bring all bands to one grid."
            )
        bands[posixpath.basename(path)] = _pixels(hierarchy, path, axes, is_band=True)
    pixels = side_by_side(hierarchy.name, bands)
    return Cube(pixels, describe_map(hierarchy, [widest, *paths], axes), widest, False, request)


def _entry(hierarchy: Hierarchy, path: str) -> ArrayOrGroup:
    entry = hierarchy.entry(path)
    assert entry is not None
    return entry


def _pixels(
    hierarchy: Hierarchy,
    path: str,
    axes: Mapping[str, int],
    features: str | None = None,
    *,
    is_band: bool = False,
) -> RawArray:
    entry = _entry(hierarchy, path)
    # xarray's `to_dataset` leaves a cube's marks with the dataset, and none with its bands.
    attributes = with_nodata(
        entry.attributes, _entry(hierarchy, posixpath.dirname(path)).attributes if is_band else {}
    )
    # Zarr leaves out a chunk that is all fill value, as under a cloud. A lost one then gives no wrong answer.
    stored = hierarchy.chunked(path, fill_missing=_is_mark(entry.fill_value, attributes))
    return unpacked(Pixels(stored, entry.dimensions or (), axes, features), attributes)


def _is_mark(value: Any, attributes: Mapping[str, Any]) -> bool:
    """Whether the value stands for a missing one."""
    with suppress(TypeError, ValueError):
        marks = (
            mark for key in ("_FillValue", "missing_value") for mark in np.ravel(attributes.get(key, ()))
        )
        return bool(np.isnan(float(value))) or float(value) in map(float, marks)
    return False


def role_on_map(container: Container, path: str, onto: Map) -> RawArray | None:
    """The array at `path` with one value for each pixel, if it has some of the map's axes, or its shape."""
    entry = container.entry(path) if isinstance(container, Hierarchy) else None
    if isinstance(container, Hierarchy) and entry is not None and (own := _axes(entry)):
        if own.items() <= onto.axes.items():
            _check_same_places(container, path, own, onto)
            pixels = _pixels(container, path, onto.axes)
            is_time = pixels.dtype.kind in "iuf" and counts_time(attributes := container.attributes(path))
            return as_times(pixels, attributes) if is_time else pixels
        if len(own) > 1:
            raise InputError(
                f"{container.named(path).name} has the axes {_describe(own)}, but the pixels have "
                f"{_describe(onto.axes)}. Bring it to their grid, as with xarray's `reindex_like`."
            )
    array = container.role(path)
    is_raster = array is not None and len(onto.axes) > 1 and array.shape == tuple(onto.axes.values())
    return _Flattened(array) if array is not None and is_raster else array


def only_raster(container: Container, inner: str) -> str | None:
    """The path of the one array in this group that is no coordinate, if there is just one."""
    arrays = _data_arrays(container, inner) if isinstance(container, Hierarchy) else {}
    return next(iter(arrays)) if len(arrays) == 1 else None


def _describe(axes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({length:,})" for name, length in axes.items())


def _check_same_places(hierarchy: Hierarchy, path: str, own: Mapping[str, int], onto: Map) -> None:
    """Refuse a raster that is shifted or upside down."""
    for axis, length in own.items():
        its = read_coordinate(hierarchy, posixpath.join(posixpath.dirname(path), axis), {axis: length})
        if its is not None and axis in onto.coordinates and not _are_alike(its, onto.coordinates[axis]):
            raise InputError(
                f"{hierarchy.named(path).name} has other coordinates along {axis!r} than the pixels. Bring "
                "it to their grid, as with xarray's `reindex_like`."
            )


def _are_alike(first: Coordinate, second: Coordinate) -> bool:
    one, other = first.values.whole(), second.values.whole()
    if one.dtype.kind != "f" or other.dtype.kind != "f" or one.shape != other.shape:
        return np.array_equal(one, other)
    step = np.abs(np.diff(other)).min() if len(other) > 1 else 0
    is_close = np.abs(one - other) <= step / 100
    return bool((is_close | (one.astype(np.float32) == other.astype(np.float32))).all())


class _Flattened(RawArray):
    """A raster without names for its axes, as one value a row."""

    def __init__(self, array: RawArray) -> None:
        self._array, self.name, self.dtype, self.masked = array, array.name, array.dtype, array.masked
        self.shape = (array.shape[0] * array.width,)

    @property
    def least_memory(self) -> int:
        return 2 * self._array.least_memory

    def batches(self, memory: int) -> Iterator[Array]:
        return (batch.reshape(-1) for batch in self._array.batches(memory // 2))


def refuse_cube_as_rows(container: Container, path: str, like: Layout | None) -> None:
    """Refuse an array that is plainly a cube, whose first axis would be taken for the rows."""
    entry = container.entry(path) if isinstance(container, Hierarchy) else None
    if entry is None or len(axes := _axes(entry)) < 3:
        return
    names, fitting = list(axes), []
    if like and not like.image_shape and like.width != container.features(path, like).width:
        fitting = [name for name, length in axes.items() if length == like.width or like.feature_names]
    # Rows to match that have named axes settle which axis holds the rows.
    if fitting or (names[0].lower() in _BANDS + _PLACES and not (like and like.dimensions)):
        likely = min(fitting or names, key=lambda name: (name.lower() not in _BANDS, axes[name]))
        raise InputError(
            f"{container.named(path).name} has the axes {_describe(axes)}. Say which holds the features, as "
            f"in `--feature-dim {as_typed(likely)}`. The others then hold the rows."
        )


def advice_on_bands(container: Container, inner: str) -> str:
    """A sentence for a user who has not said which array is meant, if all of them may be bands."""
    arrays = _data_arrays(container, inner) if isinstance(container, Hierarchy) else {}
    shapes = [tuple(axes.items()) for axes in map(_axes, arrays.values()) if len(axes) > 1]
    are_bands = len(set(shapes)) < len(shapes)
    return " If each array is one feature of the same pixels, pass `--feature-dim band`." * are_bands
