"""The map that a cube's pixels make: its axes, their coordinates, and where on Earth it lies."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT, as_bytes
from tileknn.storage.store.manifest import digest_of


class CoordinateValues(Protocol):
    """A coordinate's values, which are read in batches since there may be one for each pixel."""

    dtype: np.dtype[Any]

    @property
    def least_memory(self) -> int: ...

    def batches(self, memory: int) -> Iterator[Array]: ...

    def whole(self) -> Array: ...


class Coordinate(NamedTuple):
    """A coordinate of a map. Its values are flattened, unpacked, and for times in nanoseconds since 1970."""

    dimensions: tuple[str, ...]  # In the map's order.
    values: CoordinateValues
    attributes: dict[str, Any]


class Map(NamedTuple):
    """What makes a map of a source's rows."""

    axes: dict[str, int]  # With their lengths. From row to row, the last one changes fastest.
    coordinates: dict[str, Coordinate]
    attributes: dict[str, Any]  # For each array of a result, such as `grid_mapping`.

    def digest(self) -> str:
        described: list[Any] = [list(self.axes.items()), self.attributes]
        for name, (dimensions, values, attributes) in self.coordinates.items():
            digest = xxhash.xxh3_128()
            for batch in values.batches(values.least_memory):
                is_text = batch.dtype == TEXT
                digest.update("".join(map(repr, batch)).encode() if is_text else as_bytes(batch).data)
            described.append([name, dimensions, attributes, digest.hexdigest()])
        return digest_of(described)
