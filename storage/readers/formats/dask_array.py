"""Dask arrays, computed a few chunks at a time."""

import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.readers.arrays.chunked import Box, ChunkedArray
from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.rows import Array


class DaskArray(ChunkedArray):
    """A caller's Dask array, whose chunks may differ in size."""

    copies = 3  # Dask also holds a batch's chunks while it joins them.

    def __init__(self, name: str, array: Any) -> None:
        if any(map(math.isnan, array.shape)):  # After a filter, or from a Dask frame.
            array = array.copy().compute_chunk_sizes()
        self._array, self.name, self.shape, self.dtype = array, name, array.shape, array.dtype
        self.chunks = tuple(max(1, *sizes) for sizes in array.chunks)
        self.overhead = math.prod(self.chunks) * self.item_bytes
        self._first_row = 0  # For messages.
        self._scheduler: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle it for a worker, which computes it on the task's thread unless others hold the chunks."""
        return vars(self) | {"_scheduler": None if self._is_persisted else "synchronous"}

    @functools.cached_property
    def _is_persisted(self) -> bool:
        layers = (layer for layer in self._array.dask.layers.values() if layer.is_materialized())
        future = getattr(sys.modules.get("distributed"), "Future", ())
        return any(isinstance(task, future) for layer in layers for task in layer.values())

    def cuts(self, rows: int) -> list[int]:
        return [start for start, _ in self.chunk_ranges(0, rows)]

    def between(self, start: int, stop: int) -> RawArray:
        (culled,) = sys.modules["dask"].optimize(self._array[start:stop])
        narrowed = DaskArray(self.name, culled)
        narrowed._first_row, narrowed._is_persisted = start, self._is_persisted
        return narrowed

    def chunk_ranges(self, axis: int, most: int = 1) -> Iterator[tuple[int, int]]:
        start = stop = 0
        for size in self._array.chunks[axis]:
            if stop > start and stop + size - start > most:
                yield start, stop
                start = stop
            stop += size
        if stop > start:
            yield start, stop

    def read(self, box: Box) -> Array:
        values = self._array[box].compute(scheduler=self._scheduler)
        shape = tuple(side.stop - side.start for side in box)
        return checked_chunk(
            values, self.name, self.dtype, shape, f" at row {self._first_row + box[0].start}"
        )


def checked_chunk(
    values: Any, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], place: str = ""
) -> Array:
    """Refuse what a Dask array has computed, unless it is as declared. Dask itself does not check that."""
    if isinstance(values, np.ma.MaskedArray):
        raise InputError(
            f"The chunks of {name} are masked arrays. Fill their gaps with NaN, by `dask.array.ma.filled`."
        )
    if type(values) not in (np.ndarray, np.memmap):
        raise InputError(
            f"The chunks of {name} are of type {type(values).__name__}, and tileknn takes only "
            "NumPy chunks. Pass sparse rows as their file, or as an AnnData read with `backed='r'`. "
            "Convert others with `map_blocks`."
        )
    if values.shape != shape or not np.can_cast(values.dtype, dtype):
        raise InputError(
            f"{name} promised {dtype} of shape {shape}{place}, but computed {values.dtype} of shape "
            f"{values.shape}. Declare its true dtype and chunks."
        )
    return np.asarray(values, dtype)
