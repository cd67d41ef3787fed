"""What each neighbor of a finished result voted for, and its share of the vote."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.predict.result_rows import Predictor, ResultBuilder, with_gaps
from tileknn.pipeline.shuffle.costs import join_bytes, worth_joining
from tileknn.storage.rows import Array, Rows, ranges
from tileknn.storage.store.chunks import row_bytes
from tileknn.storage.store.lists import filled
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:
    from tileknn.pipeline.shuffle.lookups import Joined

_NEIGHBOR_BYTES = 256  # With the temporaries of the lookup and the vote.
_MOST_NEIGHBORS = 2**20


@dataclass(frozen=True)
class Ballots:
    """Rows × k labels or targets, or weights. They are worked out as they are read, so no result has to
    store them."""

    predictor: Predictor
    indices: Rows
    distances: Rows
    chunk_rows: int
    joined: Sequence["Joined"]  # For each chunk.
    as_weights: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        classes = self.predictor.outcomes.classes
        return np.dtype(np.float64) if self.as_weights or classes is None else classes.dtype

    @property
    def read_overhead(self) -> int:
        return self.chunk_rows * (self.shape[1] * _NEIGHBOR_BYTES + row_bytes(self.shape[1:], self.dtype))

    def read(self, start: int, stop: int) -> Array:
        return np.concatenate([self._of_one_chunk(*part) for part in ranges(start, stop, self.chunk_rows)])

    def _of_one_chunk(self, start: int, stop: int) -> Array:
        outcomes, indices = self.predictor.outcomes, self.indices.read(start, stop)
        usable = indices[:, 0] >= 0
        looked_up = self.joined[start // self.chunk_rows].load()(start + np.flatnonzero(usable))
        neighbors = outcomes.at(filled(indices[usable]), looked_up)
        if not self.as_weights:
            return outcomes.labels(with_gaps(neighbors, usable, outcomes.nothing))
        weights = self.predictor.voting.neighbor_shares(self.distances.read(start, stop)[usable], neighbors)
        return with_gaps(weights, usable, np.nan)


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

    assert builder.predictor is not None
    role, step = builder.predictor.outcomes.role, _chunk_rows(builder, indices.shape[0], memory)
    joined = join_stored(engine, folder, builder.training, [role], indices, step)
    labels = Ballots(builder.predictor, indices, distances, step, joined)
    return {"weight": replace(labels, as_weights=True), role: labels}
