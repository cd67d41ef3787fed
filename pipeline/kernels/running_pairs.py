"""The running list of all pairs within a radius. To a search it is a top k whose limits never move."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.costs import pair_places
from tileknn.pipeline.kernels.rows import Floats, Integers
from tileknn.pipeline.kernels.tags import OwnTags

Radius = float | Floats  # One for all queries, or one for each.

EVERY_COPY = 2**60
_NO_ROW = np.iinfo(np.int64).max
# A tree offers up to this many rows of a leaf at once, rather than the nearest first.
_LEAF_ROWS = 64


class Pairs(NamedTuple):
    """Pairs of a query and a training row, with their distances."""

    queries: Integers
    indices: Integers
    distances: Floats

    def take(self, which: NDArray[Any] | slice) -> "Pairs":
        if isinstance(which, slice):
            return Pairs(self.queries[which], self.indices[which], self.distances[which])
        places = np.flatnonzero(which) if which.dtype == np.bool_ else which  # Three masks would mispredict.
        return Pairs(self.queries.take(places), self.indices.take(places), self.distances.take(places))


class RunningPairs(NamedTuple):
    """Collects the pairs within a radius as a scan meets them. Those that find no room are only counted."""

    k: int
    distances: Floats  # All of a query's are its radius,
    indices: Integers  # and all beyond any row, so that every tie counts.
    tags: OwnTags
    found: Integers  # Rows of query, index and the bits of the distance. The last is spare.
    met: Integers  # Their number.

    @classmethod
    def start(cls, queries: int, radius: Radius, tags: OwnTags) -> "RunningPairs":
        radii = np.append(np.broadcast_to(radius, queries), 0.0)[:, None]
        limits = (np.broadcast_to(one, (queries + 1, _LEAF_ROWS)) for one in (radii, _NO_ROW))
        found = np.empty((pair_places(queries) + 1, 3), np.int64)
        return cls(_LEAF_ROWS, next(limits), next(limits), tags, found, np.zeros(1, np.int64))

    @property
    def most_copies(self) -> int:
        """How many identical rows can be neighbors: all of them, if one is."""
        return EVERY_COPY

    @contextlib.contextmanager
    def restoring(self, queries: NDArray[np.uint64]) -> Iterator[None]:
        """Forget, on leaving, the pairs that were met inside this context."""
        before = self.met[0]
        yield
        self.met[0] = before

    def limits(self) -> Floats:
        return self.distances[:-1, 0].copy()

    def ties_lose_from(self, row: int) -> NDArray[np.bool_]:
        return np.zeros(len(self.distances) - 1, bool)

    @property
    def fullness(self) -> float:
        """The share of the room that the pairs need. Above 1, some were not stored."""
        return int(self.met[0]) / (len(self.found) - 1)

    def drain(self) -> Pairs:
        """Hand over the pairs and start again. The next pairs overwrite these arrays."""
        found, self.met[0] = self.found[: self.met[0]], 0
        return Pairs(found[:, 0], found[:, 1], found[:, 2].view(np.float64))


def admit_pair(best: RunningPairs, query: int, distance: float, index: int) -> None:
    place = np.uint64(min(best.met[0], len(best.found) - 1))
    best.found[place, 0], best.found[place, 1] = query, index
    best.found[place, 2] = np.float64(distance).view(np.int64)
    best.met[0] += distance <= best.distances[np.uint64(query), 0]
