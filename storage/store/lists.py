"""A result's lists of neighbors. They are rows × k, or those of a radius search are flat: one after another,
with query i's from `offsets[i]` to `offsets[i + 1]`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tileknn.storage.rows import Array, Rows, WrappedRows, ranges, slices, take
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.result_columns import gap_of, stored_columns

BY_NEIGHBOR = tuple(name for name, column in stored_columns().items() if column.per == "neighbor")


def is_flat(result: ResultStore) -> bool:
    return "offsets" in result.arrays


def filled(indices: Array) -> Array:
    """Fill each list's empty places with its first row, or else row 0, so that all can be looked up."""
    if not (indices[:, -1] < 0).any():
        return indices
    return np.where(indices < 0, indices[:, :1].clip(min=0), indices)


def list_lengths(result: ResultStore, values: int) -> Iterator[Array]:
    """The length of each query's list, read about so many values at a time."""
    if is_flat(result):
        offsets = result.arrays["offsets"]
        for start, stop in ranges(0, offsets.shape[0] - 1, max(values, offsets.chunk_rows)):
            yield np.diff(offsets.read(start, stop + 1))
        return
    indices = result.arrays["indices"]
    for some in slices(indices, max(1, values // indices.shape[1])):
        yield np.count_nonzero(some >= 0, axis=1)


def list_entries(result: ResultStore, name: str, values: int) -> Iterator[Array]:
    """The values of an array in `BY_NEIGHBOR`, without the empty places, about so many at a time."""
    if is_flat(result):
        return slices(result.arrays[name], values)
    step = max(1, values // result.arrays["indices"].shape[1])
    both = zip(slices(result.arrays["indices"], step), slices(result.arrays[name], step), strict=True)
    return (entries[indices >= 0] for indices, entries in both)


class NeighborIds(WrappedRows):
    """The neighbors' ids of a result that has not stored them. They are looked up as they are read."""

    def __init__(self, indices: Rows, ids: Rows) -> None:
        super().__init__(indices)
        self._indices, self.ids, self.dtype = indices, ids, ids.dtype
        self.read_overhead += ids.read_overhead

    def read(self, start: int, stop: int) -> Array:
        indices = self._indices.read(start, stop)
        return np.where(indices < 0, gap_of(self.dtype), take(self.ids, indices.clip(min=0)))


class _FirstOfEach:
    """The first k entries of each flat list, as an array of rows × k."""

    def __init__(self, entries: Rows, offsets: Rows, k: int) -> None:
        self._entries, self._offsets = entries, offsets
        self.shape, self.dtype = (offsets.shape[0] - 1, k), entries.dtype
        self.chunk_rows, self.read_overhead = offsets.chunk_rows, 2 * entries.read_overhead

    def read(self, start: int, stop: int) -> Array:
        offsets = self._offsets.read(start, stop + 1)
        places = offsets[:-1, None] + np.arange(self.shape[1])
        values = np.full(places.shape, gap_of(self.dtype), self.dtype)
        values[places < offsets[1:, None]] = take(self._entries, places[places < offsets[1:, None]])
        return values


def first_of_each(result: ResultStore, k: int) -> ResultStore:
    """A flat result with its lists cut or padded to rows × k. Any other is returned as it is."""
    if not is_flat(result):
        return result
    arrays = dict(result.arrays)
    offsets = arrays.pop("offsets")
    arrays |= {name: _FirstOfEach(arrays[name], offsets, k) for name in BY_NEIGHBOR if name in arrays}
    return replace(result, arrays=arrays)
