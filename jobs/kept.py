"""What a fitted estimator keeps for its searches: one of the `INDEXES`, which answers without a job."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial as bind
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.cluster.resources import local_capacity
from tileknn.jobs.result import Result
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.indexes import INDEXES, Index
from tileknn.pipeline.kernels.costs import costs, working_dtype
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.search.sizes import SHORTEST_SECONDS
from tileknn.pipeline.shuffle.costs import grouping_bytes
from tileknn.pipeline.view import View
from tileknn.storage.layout import Layout
from tileknn.storage.rows import Array, MemoryRows, ranges
from tileknn.storage.store.dataset import Dataset

_BLOCK_BYTES = 2**25


@dataclass(frozen=True)
class _Held:
    """An index, and the searches that it serves."""

    index: Index
    dtype: np.dtype[Any]
    k: int  # The largest.
    size: int
    query_nanoseconds: float

    def serves(self, dtype: np.dtype[Any], k: int) -> bool:
        return k <= self.k and bool(np.can_cast(dtype, self.dtype))


class KeptIndex:
    """The index of one estimator's training rows. Threads may share it, and a copy or a pickle starts empty.

    The first search under any settings is an ordinary job. That refuses whatever is wrong with them or with
    the rows, and spares an estimator that is asked only once the index. The second search builds it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._accepted: object = None  # The settings of the last job.
        self._held: _Held | None = None

    def __reduce__(self) -> tuple[type["KeptIndex"], tuple[()]]:
        return KeptIndex, ()

    def nearest(
        self, training: Any, queries: Any, settings: Settings, job: Callable[[], Result]
    ) -> tuple[Array, Array]:
        """The distances and indices of the queries' neighbors, from the index or else from `job`."""
        (metric,), key = settings.metrics, (settings.metrics, settings.memory, settings.cluster)
        if isinstance(training, np.ndarray) and isinstance(queries, np.ndarray) and not settings.is_shared:
            with suppress(InputError):  # The job says what is wrong, in the words that it always has.
                rows, asked = _view(training, metric), _view(queries, metric)
                with self._lock:
                    held = self._index(rows, asked, settings) if key == self._accepted else None
                if held is not None:
                    return _search(held, asked, settings)
        found = job()
        with self._lock:
            if key != self._accepted:
                self._accepted, self._held = key, None
        return found.distances, found.indices

    def _index(self, rows: View, queries: View, settings: Settings) -> _Held | None:
        dtype, (k,) = working_dtype(queries.dtype, rows.dtype), settings.k
        if k > len(rows.dataset):
            return None
        if (held := self._held) is not None:
            if held.serves(dtype, k):
                return held
            dtype, k = working_dtype(dtype, held.dtype), max(k, held.k)
        engine = Engine(Threads(local_capacity(settings)))
        for kind in INDEXES:
            if (nanoseconds := kind.query_nanoseconds(rows, dtype, k)) is None:
                continue
            holding = engine.holding(size := kind.held_bytes(rows, dtype, k))
            if holding.capacity().has_room(grouping_bytes(rows)):
                held = self._held = None  # The old one goes first.
                self._held = _Held(kind.build(holding, rows, dtype, k), dtype, k, size, nanoseconds)
                return self._held
        return None


def _view(values: Array, metric: Metric) -> View:
    rows = MemoryRows(values)
    return View(Dataset("X", Layout(values.shape[1], rows.dtype), rows), metric, skip_bad_rows=False)


def _search(held: _Held, queries: View, settings: Settings) -> tuple[Array, Array]:
    """Search the index a block at a time, on as many threads as the work is worth."""
    count, (k,) = len(queries.dataset), settings.k
    distances, indices = np.empty((count, k)), np.empty((count, k), np.int64)

    def search(start: int, stop: int) -> None:
        block = queries.gather(np.arange(start, stop), stop - start).array
        distances[start:stop], indices[start:stop] = held.index.nearest(block, k)

    row_bytes = costs(queries.width, queries.dtype, held.dtype, queries.metric, k).query_row_bytes
    fits = max(1, _BLOCK_BYTES // (row_bytes + queries.row_bytes))
    shares = math.ceil(1e-9 * count * held.query_nanoseconds / SHORTEST_SECONDS)
    if shares == 1 and count <= fits:
        search(0, count)
    else:
        engine = Engine(Threads(capacity := local_capacity(settings)), held_bytes=held.size)
        blocks = ranges(0, count, min(fits, math.ceil(count / min(shares, capacity.threads))))
        engine.run((bind(search, *block) for block in blocks), _BLOCK_BYTES)
    return distances, indices
