"""What the page of a `dedup` shows: the largest groups, and how near rows are to each other."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tileknn.jobs.report import plots
from tileknn.jobs.report.examples import row_names
from tileknn.jobs.report.pictures import pixel_columns, thumbnails
from tileknn.jobs.report.reading import fetch
from tileknn.storage.rows import Array, Rows, ranges, take
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import ResultStore

_GROUPS_SHOWN = 10
_COUNTED_AT_ONCE, _READ_AT_ONCE = 2**22, 2**18


@dataclass
class Group:
    """A kept row and its duplicates."""

    most_names: ClassVar[int] = 6
    size: int
    rows: list[int]  # The kept one, and the first others.
    farthest: float = 0.0
    names: list[str] = field(default_factory=list)
    pictures: list[str] = field(default_factory=list)


def panels(result: ResultStore, data: Dataset | None) -> dict[str, Any]:
    nearest = result.whole("typical_distance")
    apart, radius = nearest[nearest > 0], result.settings["radius"]
    return {
        "groups": _largest_groups(result, data),
        "sampled": len(nearest),
        "copies": 1 - len(apart) / max(1, len(nearest)),
        "distances": plots.nearest_plot(apart, radius) if len(apart) else None,
    }


def _largest_groups(result: ResultStore, data: Dataset | None) -> list[Group]:
    owners, arrays = result.arrays["duplicate_of"], result.arrays
    groups = {row: Group(size, [row]) for row, size in _commonest(owners)}
    for start, stop in ranges(0, owners.shape[0] if groups else 0, _READ_AT_ONCE):
        of, distances = owners.read(start, stop), arrays["distance"].read(start, stop)
        for row, group in groups.items():
            members = np.flatnonzero(of == row)
            group.rows += (start + members[: Group.most_names - len(group.rows)]).tolist()
            group.farthest = max(group.farthest, distances[members].max(initial=0))
    pixels = None if data is None else pixel_columns(result.manifest.image_shape)
    for group in groups.values():
        rows = np.array(group.rows)
        group.names = row_names(take(arrays["id"], rows) if "id" in arrays else None, rows)
        if data is not None and pixels is not None:
            group.pictures = thumbnails(fetch(data.features, rows, pixels.ravel()).reshape(-1, *pixels.shape))
    return list(groups.values())


def _commonest(owners: Rows) -> list[tuple[int, int]]:
    """The rows that most others are duplicates of, and how many. It counts a range of rows at a time."""
    count, best = owners.shape[0], list[tuple[int, int]]()
    for first, last in ranges(0, count, _COUNTED_AT_ONCE):
        sizes: Array = np.zeros(last - first, np.int64)
        for part in ranges(0, count, _READ_AT_ONCE):
            of = owners.read(*part)
            np.add.at(sizes, of[(of >= first) & (of < last)] - first, 1)
        rows = np.flatnonzero(sizes)
        rows = rows[np.argsort(-sizes[rows], kind="stable")[:_GROUPS_SHOWN]]
        best += zip((first + rows).tolist(), sizes[rows].tolist(), strict=True)
    return sorted(best, key=lambda one: -one[1])[:_GROUPS_SHOWN]
