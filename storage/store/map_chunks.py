"""The stored arrays of a map. Each chunk is a strip of consecutive pixels, so they are still read as rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tileknn.storage.location import Location
from tileknn.storage.rows import Array, Rows, WrappedRows, ranges
from tileknn.storage.store.chunks import ChunkedRows
from tileknn.storage.store.labels import placeholder

CLASS_CODES = "flag_values"  # The attribute of an array that holds places in `classes`, and not labels.


def strip_shape(axes: tuple[int, ...], pixels: int) -> tuple[int, ...]:
    """The shape of up to so many consecutive pixels, such that the last strip along an axis wastes little."""
    shape: list[int] = []
    for length in reversed(axes):
        shape.insert(0, -(-length // -(-length // max(1, pixels))))
        pixels //= length
    return tuple(shape)


@dataclass(frozen=True)
class MapChunks(ChunkedRows):
    """An array whose first axes are some of a map's. Its rows include those that pad the last strips."""

    axes: tuple[int, ...] = ()
    strip: tuple[int, ...] = ()
    dimensions: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(
        location: Location,
        axes: tuple[int, ...],
        strip: tuple[int, ...],
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        **more: Any,
    ) -> "MapChunks":
        rows = math.prod(-(-length // side) * side for length, side in zip(axes, strip, strict=True))
        return MapChunks(
            location, (rows, *row_shape), dtype, math.prod(strip), axes=axes, strip=strip, **more
        )

    @property
    def _counts(self) -> list[int]:
        return [-(-length // side) for length, side in zip(self.axes, self.strip, strict=True)]

    def chunk_location(self, start: int) -> Location:
        key = [
            *map(str, np.unravel_index(start // self.chunk_rows, self._counts)),
            *"0" * len(self.shape[1:]),
        ]
        return self.location / ".".join((key or ["0"]) if self.spare_names else ["c", *key])

    @property
    def run(self) -> tuple[int, int]:
        """How many pixels stand between two paddings, and how many rows those take with theirs."""
        cut = max((at for at, count in enumerate(self._counts) if self.axes[at] % self.strip[at]), default=0)
        return math.prod(self.axes[cut:]), math.prod(self._counts[cut:]) * self.chunk_rows

    def pixels(self, start: int) -> tuple[int, int]:
        """The range of pixels in the chunk that begins at this row."""
        (pixels, rows), size = self.run, self.chunk_rows
        before = start // rows * pixels
        return before + start % rows, before + min(start % rows + size, pixels)


class PixelRows(WrappedRows):
    """A stored array of a map as any other result has it: one row a pixel, and labels for the classes."""

    def __init__(self, padded: Rows, form: MapChunks, classes: Rows | None) -> None:
        super().__init__(padded)
        self._padded, self.form = padded, form
        self._classes = classes if CLASS_CODES in form.attributes else None
        self.shape = (math.prod(form.axes), *padded.shape[1:])
        self.dtype = (self._classes or padded).dtype

    def read(self, start: int, stop: int) -> Array:
        (pixels, rows), parts = self.form.run, []
        for first, last in ranges(start, stop, pixels) or [(0, 0)]:
            at = first // pixels * rows + first % pixels
            parts.append(self._padded.read(at, at + last - first))
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if self._classes is None:
            return values
        classes = self._classes.read(0, self._classes.shape[0])
        return np.asarray(np.append(classes, np.array(placeholder(classes), classes.dtype))[values])


def as_rows(arrays: Mapping[str, Rows], stored: Mapping[str, ChunkedRows]) -> dict[str, Rows]:
    """A store's arrays, with those of a map as rows. `arrays` read what is `stored`."""
    return {
        name: PixelRows(arrays[name], one, arrays.get("classes"))
        if isinstance(one, MapChunks)
        else arrays[name]
        for name, one in stored.items()
    }
