"""A result as a map: its arrays have the axes of the queries' pixels, and coordinates stand beside them.

A map follows the CF conventions, so that xarray plots it and GIS tools place it.
"""

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from tileknn.storage.rows import Array, Rows, take
from tileknn.storage.store.labels import label_text, placeholder
from tileknn.storage.store.manifest import MapRecord
from tileknn.storage.store.map_chunks import CLASS_CODES
from tileknn.storage.store.metadata import dimension_names

TIME_ATTRIBUTES = {"units": "nanoseconds since 1970-01-01", "calendar": "proleptic_gregorian"}
_MOST_LISTED_CLASSES = 1000  # In the attributes. The array `classes` has them all.


def axes_of(record: MapRecord | None, name: str, rank: int = 1) -> dict[str, int] | None:
    """The axes that stand for the rows of a result's array, which has this rank as rows. None unless those
    are pixels or a coordinate."""
    if record is None:
        return None
    axes = dict(zip(record["dimensions"], record["shape"], strict=True))
    if (coordinate := record["coordinates"].get(name)) is not None:
        return {axis: axes[axis] for axis in coordinate["dimensions"]}
    return axes if dimension_names(name, rank)[0] == "row" else None


def map_shape(record: MapRecord | None, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a result's array, with the axes of its map, if it has one, in place of its rows."""
    axes = axes_of(record, name, len(shape))
    return shape if axes is None else (*axes.values(), *shape[1:])


def in_map_shape(record: MapRecord | None, name: str, values: Array) -> Array:
    return values.reshape(map_shape(record, name, values.shape))


def described(record: MapRecord, name: str, rank: int) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The dimensions and the attributes of an array that has axes of the map."""
    axes, coordinates = axes_of(record, name, rank) or {}, record["coordinates"]
    if name in coordinates:
        return tuple(axes), dict(coordinates[name]["attributes"])
    listed = " ".join(sorted(coordinates.keys() - axes.keys()))
    attributes = {**record["attributes"], **({"coordinates": listed} if listed else {})}
    return (*axes, *dimension_names(name, rank)[1:]), attributes


def prediction_attributes(classes: Array) -> dict[str, Any]:
    """What the numbers in a map of these classes mean. Labels that are numbers stand for themselves. Others
    could not be plotted, so the map holds their `class_codes`."""
    if classes.dtype.kind in "if":
        return {"_FillValue": placeholder(classes)} if classes.dtype.kind == "i" else {}
    listed = classes[:_MOST_LISTED_CLASSES].tolist()
    meanings = " ".join("_".join(label_text(one).split()) for one in listed)
    return {"_FillValue": -1, CLASS_CODES: list(range(len(listed))), "flag_meanings": meanings}


def class_codes(labels: Array, statuses: Array | None, classes: Array) -> Array:
    """Each label's place among the classes, or -1 where there is no answer. Only truth values need the
    statuses to show that."""
    code_of = {label: code for code, label in enumerate(classes.tolist())}
    found = map(code_of.get, labels.ravel().tolist(), repeat(-1))
    codes = np.fromiter(found, np.int16 if len(classes) < 2**15 else np.int32).reshape(labels.shape)
    if labels.dtype == bool:
        codes[statuses != "ok"] = -1
    return codes


def table_coordinates(record: MapRecord | None) -> list[str]:
    """The columns that a table gets from its map: the axes, and the other coordinates that vary."""
    if record is None:
        return []
    varying = (name for name, one in sorted(record["coordinates"].items()) if one["dimensions"])
    return list(dict.fromkeys([*record["dimensions"], *varying]))


def holds_times(record: MapRecord, name: str) -> bool:
    coordinate = record["coordinates"].get(name)
    return coordinate is not None and TIME_ATTRIBUTES.items() <= coordinate["attributes"].items()


def pixel_coordinates(
    record: MapRecord, arrays: Mapping[str, Rows], start: int, stop: int
) -> Iterator[tuple[str, Array]]:
    """Those columns for a range of pixels. Along an axis without a coordinate, they get their places."""
    unravelled = np.unravel_index(np.arange(start, stop), record["shape"])
    places = dict(zip(record["dimensions"], unravelled, strict=True))
    for name in table_coordinates(record):
        if name not in record["coordinates"]:
            yield name, places[name]
            continue
        axes = axes_of(record, name) or {}
        values = take(arrays[name], np.ravel_multi_index([places[axis] for axis in axes], [*axes.values()]))
        yield name, values.view("M8[ns]") if holds_times(record, name) else values
