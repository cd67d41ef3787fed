"""What each neighbor of a finished result voted for, and its share of the vote."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.search.tasks import Neighbors
from tileknn.pipeline.shuffle.costs import join_bytes, worth_joining
from tileknn.pipeline.view import NO_NEIGHBOR
from tileknn.storage.rows import Array, Rows, ranges
from tileknn.storage.store.chunks import row_bytes
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:
    from tileknn.pipeline.shuffle.lookups import Joined

_NEIGHBOR_BYTES = 256  # With the temporaries of the lookup and the vote.
_MOST_NEIGHBORS = 2**20


@dataclass(frozen=True)
class Ballots:
    """Rows × k labels or targets, or weights. They are worked out as they are read, so no result has to
    store them."""

    builder: ResultBuilder
    name: str
    indices: Rows
    distances: Rows
    chunk_rows: int
    joined: Sequence["Joined"]  # For each chunk.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.builder.columns()[self.name][1]

    @property
    def read_overhead(self) -> int:
        return self.chunk_rows * (self.shape[1] * _NEIGHBOR_BYTES + row_bytes(self.shape[1:], self.dtype))

    def read(self, start: int, stop: int) -> Array:
        return np.concatenate([self._of_one_chunk(*part) for part in ranges(start, stop, self.chunk_rows)])

    def _of_one_chunk(self, start: int, stop: int) -> Array:
        indices, distances = self.indices.read(start, stop), self.distances.read(start, stop)
        usable, rows = indices[:, 0] >= 0, np.arange(start, stop)
        looked_up = self.joined[start // self.chunk_rows].load()(rows[usable])
        status = np.where(usable, 0, NO_NEIGHBOR)
        found = Neighbors(rows, status, distances[usable], indices[usable], looked_up)
        return self.builder.answer(found, self.chunk_rows)[0][self.name]


def _chunk_rows(builder: ResultBuilder, rows: int, memory: int) -> int:
    """Many at once, since each read may pass over all the training labels."""
    neighbors, stored = min(_MOST_NEIGHBORS, memory // (4 * _NEIGHBOR_BYTES)), builder.chunk_rows(rows)
    return stored * max(1, neighbors // (builder.k * stored))


def ballots_disk_bytes(builder: ResultBuilder, rows: int, memory: int) -> int:
    assert builder.predictor is not None
    blocks, neighbors = -(-rows // _chunk_rows(builder, rows, memory)), rows * builder.k
    roles = worth_joining(builder.training, [builder.predictor.outcomes.role], blocks, neighbors)
    return sum(join_bytes(builder.training, role, neighbors) for role in roles)


def ballots(
    engine: Engine, folder: Folder, builder: ResultBuilder, indices: Rows, distances: Rows, memory: int
) -> dict[str, Rows]:
    """The columns `weight`, and `label` or `target`. They are read from `folder`."""
    from tileknn.pipeline.shuffle.lookups import join_stored

    votes, step = builder.for_votes(), _chunk_rows(builder, indices.shape[0], memory)
    joined = join_stored(engine, folder, builder.training, votes.neighbor_roles, indices, step)
    return {name: Ballots(votes, name, indices, distances, step, joined) for name in votes.columns()}
