"""How an estimator's search gets its answer: from a kept index, by a direct scan, or by a job."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial as bind
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.sparse import issparse

from tileknn.errors import InputError
from tileknn.jobs.cluster.resources import local_capacity
from tileknn.jobs.commands.perform import perform
from tileknn.jobs.result import Result
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.indexes import INDEXES, Index, ScannedRows
from tileknn.pipeline.kernels.costs import costs, scan_pair_nanoseconds, working_dtype
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.pair_sort import sort_pairs
from tileknn.pipeline.kernels.running_pairs import EVERY_COPY, Pairs
from tileknn.pipeline.prepare.features_of_metric import check_features
from tileknn.pipeline.search.question import MOST_PAIRS_HELD
from tileknn.pipeline.search.sizes import SHORTEST_SECONDS
from tileknn.pipeline.shuffle.costs import arranging_bytes
from tileknn.pipeline.view import View
from tileknn.storage.layout import Layout
from tileknn.storage.rows import Array, MemoryRows, ranges
from tileknn.storage.store.dataset import Dataset

T = TypeVar("T")

_MOST_PAIRS_AT_ONCE = 2**23
_PAIR_BYTES = 96  # As it is found, joined and sorted, with room for the search and the vote beside it.
_BLOCK_BYTES = 2**25
# A search of at most so many training values and pairs is over before a job has planned it.
_MOST_SCANNED_VALUES, _MOST_SCANNED_PAIRS = 2**19, 2**22


class Lists(NamedTuple):
    """The neighbors of some queries, one list after another. Query i owns `offsets[i]:offsets[i + 1]`."""

    distances: Array
    indices: Array
    offsets: Array

    @staticmethod
    def of(found: list[Pairs], queries: int) -> "Lists":
        """Sort the pairs of so many queries into their lists."""
        pairs = sort_pairs(found)
        return Lists(pairs.distances, pairs.indices, pairs.queries.searchsorted(np.arange(queries + 1)))

    @staticmethod
    def joined(parts: list["Lists"]) -> "Lists":
        if len(parts) == 1:
            return parts[0]
        distances, indices, offsets = zip(*parts, strict=True)
        ends = np.concatenate([np.diff(one) for one in offsets]).cumsum()
        return Lists(np.concatenate(distances), np.concatenate(indices), np.append(0, ends))


class SomeQueries(NamedTuple):
    """Some of the queries of a search within a radius."""

    rows: slice = slice(None)
    pair_limit: int | None = None  # With many more pairs, the search raises `TooManyPairsError`.


def pairs_at_once(settings: Settings) -> int:
    """The most pairs to sort in memory. Beyond it a job takes over, unless the queries come in batches."""
    if settings.memory is None:
        return _MOST_PAIRS_AT_ONCE
    return max(1, min(_MOST_PAIRS_AT_ONCE, local_capacity(settings).spare_bytes // _PAIR_BYTES))


def is_in_memory(rows: Any) -> bool:
    return isinstance(rows, np.ndarray) or issparse(rows)


@dataclass(frozen=True)
class _Held:
    """An index, and the searches that it serves."""

    index: Index
    dtype: np.dtype[Any]
    k: int  # The largest, or `EVERY_COPY` if it serves a radius too.
    size: int
    query_nanoseconds: float

    def serves(self, dtype: np.dtype[Any], k: int) -> bool:
        return k <= self.k and bool(np.can_cast(dtype, self.dtype))


class Searcher:
    """Searches one set of training rows, and may keep one of the `INDEXES` of them. Threads may share it.

    The first search under any settings builds no index, which spares an estimator that is asked only once.
    Whatever is wrong with the rows or the settings is left to a job, so that it is refused in the same words.
    """

    def __init__(self, training: Any) -> None:
        self._training, self._lock = training, threading.Lock()
        self._accepted: object = None  # The settings of the last search.
        self._held: _Held | None = None

    def nearest(self, queries: Any, options: dict[str, Any]) -> tuple[Array, Array]:
        """Find the distances and the indices of each query's k nearest rows."""

        def by_job() -> tuple[Array, Array]:
            found = self._job(queries, options)
            return found.distances, found.indices

        return self._search(queries, options, options["k"], _nearest, by_job)

    def within(
        self,
        queries: Any,
        options: dict[str, Any],
        radius: Array,
        batch: SomeQueries,
        finish: Callable[[Lists], T],
    ) -> list[T]:
        """Find all rows within the radius, which may be an array, of a batch of the queries. Gives what
        `finish` makes of each block's lists, on the thread that has found them."""

        def by_job() -> list[T]:
            # The option itself takes only one finite number.
            radii = {"radius": float(radius.max(initial=-np.inf)), "radii": radius if radius.ndim else None}
            found = self._job(
                queries, options | {"radius": 0, "rows": batch.rows}, pair_limit=batch.pair_limit, **radii
            )
            return [finish(Lists(found.distances, found.indices, found.offsets))]

        return self._search(queries, options, EVERY_COPY, bind(_within, radius, finish), by_job)

    def _job(self, queries: Any, options: dict[str, Any], **more: Any) -> Result:
        more |= {"returns_arrays": True, "every_column": True, "radians": True}
        return perform("search", self._training, queries, options, **more)

    def _search(
        self,
        queries: Any,
        options: dict[str, Any],
        k: int,
        by_index: Callable[[_Held, View, Settings], T],
        by_job: Callable[[], T],
    ) -> T:
        settings, found = replace(Settings.parse("search", options), radians=True), None
        (metric,), key = settings.metrics, (settings.metrics, settings.memory, settings.cluster)
        if _is_plain(self._training) and _is_plain(queries) and not settings.is_shared:
            with suppress(InputError):
                rows, asked = _view(self._training, metric), _view(queries, metric)
                with self._lock:
                    held = self._index(rows, asked, settings, k) if key == self._accepted else None
                if (held := held or _scanned(rows, asked, settings, k)) is not None:
                    found = by_index(held, asked, settings)
        found = by_job() if found is None else found
        with self._lock:
            if key != self._accepted:
                self._accepted, self._held = key, None
        return found

    def _index(self, rows: View, queries: View, settings: Settings, k: int) -> _Held | None:
        """The index for such a search, which is built now if need be. None if none suits and has room."""
        dtype = working_dtype(queries.dtype, rows.dtype)
        if (held := self._held) is not None:
            if held.serves(dtype, k):
                return held
            dtype, k = working_dtype(dtype, held.dtype), max(k, held.k)
        for kind in INDEXES:
            if (nanoseconds := kind.query_nanoseconds(rows, dtype, _list_length(k))) is None:
                continue
            size = kind.held_bytes(rows, dtype, _list_length(k))
            engine = Engine(Threads(local_capacity(settings)), held_bytes=size)
            if engine.capacity().has_room(arranging_bytes(rows)):
                held = self._held = None  # The old one goes first.
                self._held = _Held(kind.build(engine, rows, dtype, k), dtype, k, size, nanoseconds)
                return self._held
        return None


def _is_plain(rows: Any) -> bool:
    """Whether the rows are an array that the kernels can take without a reader."""
    return isinstance(rows, np.ndarray) and np.can_cast(rows.dtype, np.float64)


def _list_length(k: int) -> int:
    return MOST_PAIRS_HELD if k == EVERY_COPY else k


def _view(values: Array, metric: Metric) -> View:
    rows, layout = MemoryRows(values), Layout(values.shape[1], values.dtype)
    check_features(metric, layout, "X", imputes=False)
    return View(Dataset("X", layout, rows), metric, skip_bad_rows=False)


def _scanned(rows: View, queries: View, settings: Settings, k: int) -> _Held | None:
    """The rows as they are, if the search is small. Only a job can tell whether a ceiling is too low."""
    count = len(rows.dataset)
    is_small = (
        count * rows.width <= _MOST_SCANNED_VALUES and count * len(queries.dataset) <= _MOST_SCANNED_PAIRS
    )
    if not is_small or settings.memory is not None:
        return None
    nanoseconds = count * scan_pair_nanoseconds(rows.width, rows.metric, _list_length(k))
    return _Held(ScannedRows(rows), working_dtype(queries.dtype, rows.dtype), k, 0, nanoseconds)


def _nearest(held: _Held, queries: View, settings: Settings) -> tuple[Array, Array]:
    count, (k,) = len(queries.dataset), settings.k
    distances, indices = np.empty((count, k)), np.empty((count, k), np.int64)

    def search(block: Array, rows: slice) -> None:
        distances[rows], indices[rows] = held.index.nearest(block, k)

    _in_blocks(search, held, queries, settings, k)
    return distances, indices


def _within(
    radius: Array, finish: Callable[[Lists], T], held: _Held, queries: View, settings: Settings
) -> list[T]:
    most = pairs_at_once(settings)

    def search(block: Array, rows: slice) -> T:
        found, room = [], most * len(block) // len(queries.dataset)

        def keep(pairs: Pairs) -> None:
            nonlocal room
            if (room := room - len(pairs.queries)) < 0:
                raise InputError("So many pairs need a job.")
            found.append(pairs)

        held.index.find_within(block, radius[rows] if radius.ndim else float(radius), keep)
        return finish(Lists.of(found, len(block)))

    return _in_blocks(search, held, queries, settings, MOST_PAIRS_HELD)


def _in_blocks(
    search: Callable[[Array, slice], T], held: _Held, queries: View, settings: Settings, k: int
) -> list[T]:
    """Call `search` with each block of queries and its place, on as many threads as the work is worth."""

    def task(start: int, stop: int) -> T:
        return search(queries.gather(np.arange(start, stop), stop - start).array, slice(start, stop))

    count = len(queries.dataset)
    row_bytes = costs(queries.width, queries.dtype, held.dtype, queries.metric, k).query_row_bytes
    fits = max(1, _BLOCK_BYTES // (row_bytes + queries.row_bytes))
    shares = math.ceil(1e-9 * count * held.query_nanoseconds / SHORTEST_SECONDS)
    if shares == 1 and count <= fits:
        return [task(0, count)]
    engine = Engine(Threads(capacity := local_capacity(settings)), held_bytes=held.size)
    blocks = ranges(0, count, min(fits, math.ceil(count / min(shares, capacity.threads))))
    return list(engine.map((bind(task, *block) for block in blocks), _BLOCK_BYTES))
