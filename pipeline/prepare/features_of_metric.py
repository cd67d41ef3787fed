"""Whether a training set's columns are the features that its metric measures."""

import re

import numpy as np

from tileknn.errors import InputError
from tileknn.marks import as_typed
from tileknn.pipeline.kernels.metric import PACKED_BITS, Metric
from tileknn.storage.layout import Layout

# As a whole word of a name, such as `pickup_latitude`, `decimalLatitude` or `Lat (deg)`.
_LATITUDE, _LONGITUDE = {"lat", "latitude"}, {"lon", "lng", "long", "longitude"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def check_features(metric: Metric, layout: Layout, name: str, *, imputes: bool) -> None:
    """Refuse features that the metric cannot measure."""
    if metric.form == PACKED_BITS:
        _check_bytes(layout, name, imputes)
    if metric.definition.pole is not None:
        _check_places(metric, layout, name, imputes)


def _check_bytes(layout: Layout, name: str, imputes: bool) -> None:
    if layout.categories:
        raise InputError(
            f"Column {layout.title(min(layout.categories))} of {name} is a category, but `--packed-bits` "
            "takes only bytes. Leave it out with `--drop`."
        )
    if imputes:
        raise _no_median("`--packed-bits`", "the median of some bytes says nothing of their bits")


def _check_places(metric: Metric, layout: Layout, name: str, imputes: bool) -> None:
    named = _coordinates(layout) or _coordinates(layout, {"y"}, {"x"})
    choice = f"`--features {as_typed(*map(layout.name, named)) if named else 'LATITUDE,LONGITUDE'}`"
    if layout.width != 2:
        raise InputError(
            f"{metric.name} takes two features, latitude and then longitude, but {name} has {layout.width}. "
            f"Give only those two, or choose them with {choice}."
        )
    if named == (1, 0):
        raise InputError(
            f"{metric.name} takes the latitude first, but the features of {name} are {layout.title(0)} and "
            f"then {layout.title(1)}. Use {choice}."
        )
    if layout.categories:
        raise InputError(
            f"Column {layout.title(min(layout.categories))} of {name} is a category, but {metric.name} takes "
            "degrees as plain numbers, such as -33.87. Write them so, and leave it out of `--categorical`."
        )
    if imputes:
        raise _no_median(f"`--metric {metric.name}`", "a median is no row's place")


def _no_median(option: str, reason: str) -> InputError:
    return InputError(
        f"`--impute` does not apply to {option}: {reason}. Use `--impute none`, and leave the rows with gaps "
        "out with `--bad-rows skip`."
    )


def coordinates_hint(metrics: list[Metric], layout: Layout) -> list[str]:
    """Warn if latitudes and longitudes are searched as if they lay in a plane."""
    # Beside other columns there is no remedy, since haversine would have to drop those.
    if layout.width != 2 or any(metric.definition.pole for metric in metrics):
        return []
    if (named := _coordinates(layout)) is None:
        return []
    choice = "" if named == (0, 1) else f" `--features {as_typed(*map(layout.name, named))}`"
    return [
        f"Columns {layout.title(named[0])} and {layout.title(named[1])} look like latitude and longitude, "
        f"which {metrics[0].name} distances treat as flat. For kilometres on the globe, use "
        f"`--metric haversine`{choice}."
    ]


def may_be_packed(metric: Metric, layout: Layout) -> bool:
    """Whether the features are bytes that the metric could also take as packed bits."""
    return PACKED_BITS in metric.definition.forms and layout.dtype == np.uint8


def packing_hint(metric: Metric, highest: float) -> list[str]:
    """Warn that bytes may be packed bits if they use their highest bit, as flags and small codes do not."""
    if highest < 128:
        return []
    return [
        f"The features are bytes of up to {highest:.0f}, and {metric.name} takes each as one feature. If "
        "each holds eight, use `--packed-bits`."
    ]


def _coordinates(
    layout: Layout, north: set[str] = _LATITUDE, east: set[str] = _LONGITUDE
) -> tuple[int, int] | None:
    """Find the first features that are named like a latitude and like a longitude."""
    found: dict[bool, int] = {}
    for at, name in enumerate(layout.feature_names or ()):
        words = set(map(str.lower, _WORD.findall(name)))
        if (is_latitude := bool(words & north)) != bool(words & east):
            found.setdefault(is_latitude, at)
    return (found[True], found[False]) if len(found) == 2 else None
