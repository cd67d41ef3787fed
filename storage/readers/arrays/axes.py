"""Named axes: putting them in the training array's order, and naming columns by their coordinates."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from tileknn.storage.layout import Layout
from tileknn.storage.limits import MAX_FEATURES
from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.readers.columns.matching import is_named_by
from tileknn.storage.schema import name_key
from tileknn.storage.store.labels import label_text

CELLS_BY_GENES = ("obs", "var")  # The axes of anndata's `X`.
_MADE_UP = re.compile(r"(phony_)?dim_\d+|")  # What xarray and netCDF call an axis that has no name.


def axis_order(
    dimensions: Sequence[str], like: Layout | None, names_along: Callable[[int], list[str] | None]
) -> tuple[int, ...]:
    """The order that gives an array's axes the order of `like`'s, in which the rows come first."""
    axes = tuple(range(len(dimensions)))
    if like is None or len(set(dimensions)) < len(axes):
        return axes
    theirs = like.dimensions or ()
    if len(theirs) == len(axes):
        placed = {
            at: dimensions.index(name)
            for at, name in enumerate(theirs)
            if name in dimensions and not _MADE_UP.fullmatch(name)
        }
        if placed:
            others = (axis for axis in axes if axis not in placed.values())
            return tuple(placed[at] if at in placed else next(others) for at in axes)
    if like.feature_names and len(axes) == 2:
        wanted = set(map(name_key, like.feature_names))
        for axis in (1, 0):
            if wanted <= set(map(name_key, names_along(axis) or ())):
                return 1 - axis, axis
    return axes


def coordinate_names(
    coordinate: RawArray | None, length: int, like: Layout | None = None
) -> list[str] | None:
    """A coordinate's values as distinct names. None for times, which differ from one file to the next, and
    for 0, 1, 2…, which only count, unless the columns of `like` are named by those numbers."""
    if coordinate is None or coordinate.shape[:1] != (length,) or not 0 < length <= MAX_FEATURES:
        return None
    is_spelled = len(coordinate.shape) == 2 and coordinate.dtype == "S1"  # netCDF's rows of characters.
    kinds = "OSUT" if length == 1 else "OSUTiuf"  # Zarr stores no chunk for a lone 0.
    if coordinate.dtype.kind not in kinds or (len(coordinate.shape) > 1 and not is_spelled):
        return None
    values = np.asarray(coordinate.whole())
    if values.dtype.kind == "f":  # By their shortest spelling, so that float32's 0.1 is float64's.
        values = values.astype(str).astype(np.float64)
    listed = list(map(b"".join, values.tolist())) if is_spelled else values.tolist()
    names = [one.decode(errors="replace") if isinstance(one, bytes) else label_text(one) for one in listed]
    return None if names == counting(length) and not is_named_by(like, names) else _distinct(names)


def counting(length: int) -> list[str]:
    return list(map(str, range(length)))


def _distinct(names: list[str]) -> list[str]:
    """Number the namesakes, which are common among genes, as anndata's `var_names_make_unique` does."""
    taken, repeats, distinct = set(names), Counter[str](), []
    for name in names:
        own = name
        while name in repeats and own in taken:
            repeats[name] += 1
            own = f"{name}-{repeats[name]}"
        repeats.setdefault(name, 0)
        taken.add(own)
        distinct.append(own)
    return distinct


def column_names(
    dimensions: Sequence[str], shape: Sequence[int], names: Sequence[list[str] | None]
) -> list[str] | None:
    """The names of a flattened row's values, from those along each of its axes."""
    if len(names) == 1 or not any(names):
        return next(iter(names), None)
    axes = (
        [f"{dimension}={name}" for name in along or counting(length)]
        for dimension, length, along in zip(dimensions, shape, names, strict=True)
    )
    # Sorted, so that a value has one name whatever the order of the axes.
    return [" ".join(sorted(place)) for place in itertools.product(*axes)]
