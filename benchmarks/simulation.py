"""A simulated cluster under the real engine, planner and ledger. No distance is computed here.

The model has one client, one scheduler that takes its messages in turn, and workers' threads. The engine's
own CPU time is measured as it runs, and counts on the client's clock. A task lasts what the planner expects
of its scan, and a fixed time for each call to storage.
"""

import heapq
import math
import random
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from tileknn.jobs.cluster.executor import DISPATCH_SECONDS, FreeThreads, demand_tasks
from tileknn.jobs.cluster.worker import PERMIT_SECONDS
from tileknn.pipeline.engine.capacity import Capacity
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.executor import Attempt, Executor
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.predict.result_rows import ResultBuilder
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.routes import Search
from tileknn.pipeline.search import tasks
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.run import run_searches
from tileknn.pipeline.search.sink import Finished, Receipts
from tileknn.pipeline.search.top_k import NearestTasks
from tileknn.pipeline.view import View
from tileknn.storage.layout import Layout
from tileknn.storage.location import Location
from tileknn.storage.store.chunks import ChunkedRows, chunk_rows_for
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.folder import MemoryFolder

WIDTH, K = 128, 10
STORAGE_SECONDS = 0.02
THREAD_BYTES = 2**31
# Dask gathers each connection's messages for some milliseconds before it sends them.
_ONE_WAY_SECONDS = 0.01
_SHARED_STATE_SECONDS = 0.01  # For the scheduler to send a worker a few megabytes.


class DaskCosts(NamedTuple):
    """CPU seconds for each task."""

    scheduler: float
    client: float


class Imagined(NamedTuple):
    """What a task would have taken, and handed back."""

    seconds: float
    scan_seconds: float
    result: Any


class ImaginedSearch:
    """A real `Search` of float32 rows that do not exist."""

    def __init__(self, queries: int, rows: int) -> None:
        views = [self._view(count) for count in (queries, rows)]
        builder = ResultBuilder(views[0].dataset, views[1].dataset, K)
        question, sink = Question(views[0], Consecutive(0, queries), views[1], K), builder.sink(queries)
        self.work, self._arrays, receipts = (
            Search(question, sink).work,
            len(sink.columns),
            Receipts(MemoryFolder()),
        )
        self.search = NearestTasks(
            question, tasks.EveryRow(), self.work, MemoryFolder(), receipts, sink.write_block
        )

    @staticmethod
    def _view(rows: int) -> View:
        dtype = np.dtype(np.float32)
        features = ChunkedRows(Location("nowhere"), (rows, WIDTH), dtype, chunk_rows_for((WIDTH,), dtype))
        return View(Dataset("rows", Layout(WIDTH, dtype), features), Metric("euclidean"), False)

    def run_on(self, executor: Executor) -> None:
        engine = Engine(executor)
        (ledger,) = run_searches(engine, [self.search], "searching")
        assert engine.counts.pairs_covered == self.work.queries * self.work.training_rows
        assert ledger.tally["answered"] == self.work.queries

    def imagine(self, call: Any) -> Imagined:
        scan, result = 0.0, None
        match call.func, call.args[1:]:
            case tasks.scan_span, (_, (block, span), seed, spent):
                rows = span.rows - (seed.span.rows if seed else 0)
                chunks = [math.ceil(one / self.work.training_chunk_rows) for one in (block.rows, rows)]
                scan = self.work.seconds(block.rows, rows)
                # Training rows are read ahead, so all but the first wait only if the scan is faster.
                calls = len(spent) + bool(seed) + chunks[0] + max(1, chunks[1] - scan / STORAGE_SECONDS)
                writes, finished = self._answers(block) if span.rows == self.work.training_rows else (1, None)
                calls, result = calls + writes, tasks.Scanned(finished=finished)
            case tasks.finish_block, (block, partials):
                writes, result = self._answers(block)
                calls = len(partials) + writes
            case tasks.merge_partials, (_, partials):
                calls = len(partials) + 1
            case tasks.remove_partials, (spent,):
                calls = len(spent)
        return Imagined(scan + calls * STORAGE_SECONDS, scan, result)

    def _answers(self, block: Any) -> tuple[int, Finished]:
        writes = self._arrays * math.ceil(block.rows / self.work.chunk_rows) + 1
        return writes, Finished(block, {"answered": np.array(block.rows)})


@dataclass
class Usage:
    """Seconds at a sound worker's speed. Only the one attempt that counted is busy time."""

    busy: float = 0.0
    scanning: float = 0.0
    tasks: int = 0

    def add(self, task: Imagined) -> None:
        self.busy, self.scanning = self.busy + task.seconds, self.scanning + task.scan_seconds
        self.tasks += 1


class SimulatedCluster:
    """An executor on a clock of its own. A `faults` share of tasks fail as they end, and that share of
    workers, rounded up, is five times slower."""

    def __init__(
        self,
        imagine: Callable[[Any], Imagined],
        workers: int,
        threads: int,
        costs: DaskCosts,
        faults: float = 0.0,
    ) -> None:
        self._imagine, self._costs, self._faults, self._random = imagine, costs, faults, random.Random(0)
        self._capacity = Capacity(
            workers, threads, threads * THREAD_BYTES, False, dispatch_seconds=DISPATCH_SECONDS
        )
        slow = set(self._random.sample(range(workers), math.ceil(faults * workers)))
        self._slowness = {f"worker {number}": 5 if number in slow else 1 for number in range(workers)}
        self.speed = threads * sum(1 / slowness for slowness in self._slowness.values())  # In sound threads.
        self._free = FreeThreads()
        self._free.set_workers(dict.fromkeys(self._slowness, threads))
        self._events: list[tuple[float, int, Callable[[float], object]]] = []
        self._order, self._has_state, self._dropped = count(), set[str](), set[Attempt]()
        self._clock = self._scheduler_free_at = self.engine_seconds = 0.0
        self._is_wanting, self.demands = False, 0
        self.usage, self._mark = Usage(), time.thread_time()

    def _charge_engine(self) -> None:
        spent = time.thread_time() - self._mark
        self._clock, self.engine_seconds = self._clock + spent, self.engine_seconds + spent

    def _at(self, when: float, event: Callable[[float], object]) -> None:
        heapq.heappush(self._events, (when, next(self._order), event))

    def _through_scheduler(self, sent: float, seconds: float, then: Callable[[float], object]) -> None:
        def arrive(now: float) -> None:
            self._scheduler_free_at = max(self._scheduler_free_at, now) + seconds
            self._at(self._scheduler_free_at + _ONE_WAY_SECONDS / 2, then)

        self._at(sent + _ONE_WAY_SECONDS / 2, arrive)

    def capacity(self) -> Capacity:
        return self._capacity

    def now(self) -> float:
        return self._clock

    def start(self, attempt: Attempt, width: int, avoid: Collection[str]) -> bool:
        if (worker := self._free.take(avoid)) is None:
            return False
        self._charge_engine()
        attempt.worker, task = worker, self._imagine(attempt.call)
        self._clock += self._costs.client / 2
        sending = self._costs.scheduler / 2 + (worker not in self._has_state) * _SHARED_STATE_SECONDS
        self._has_state.add(worker)

        def run(now: float) -> None:
            ends = now + task.seconds * self._slowness[worker]
            self._through_scheduler(ends, self._costs.scheduler / 2, partial(self._arrive, attempt, task))

        self._through_scheduler(self._clock, sending, run)
        self._mark = time.thread_time()
        return True

    def _arrive(self, attempt: Attempt, task: Imagined, now: float) -> bool:
        self._clock = max(self._clock, now) + self._costs.client / 2
        self._free.give_back(attempt.worker)
        if attempt in self._dropped:
            self._dropped.remove(attempt)
            return True
        if self._random.random() < self._faults:
            attempt.error = OSError("A simulated failure.")
        else:
            attempt.result = task.result
            self.usage.add(task)
        return self._end(attempt, now)

    def _end(self, attempt: Attempt, now: float) -> bool:
        self._clock, self._mark = max(self._clock, now), time.thread_time()
        attempt.on_end(attempt)
        self._charge_engine()
        return True

    def wait(self, seconds: float) -> None:
        self._charge_engine()
        until = self._clock + seconds
        while self._events and self._events[0][0] <= until:
            when, _, event = heapq.heappop(self._events)
            if event(when):  # It reached the client, which now takes only what else has come.
                until = min(until, max(self._clock, when))
        self._clock, self._mark = max(self._clock, until), time.thread_time()

    def drop(self, attempt: Attempt) -> None:
        self._dropped.add(attempt)  # Its thread stays taken until it ends.
        self._at(self._clock + PERMIT_SECONDS + 2 * _ONE_WAY_SECONDS, partial(self._end, attempt))

    def leave(self, attempts: Collection[Attempt]) -> None:
        assert not attempts

    def want_more(self, is_wanted: bool) -> None:
        """Sending the tasks that stand for demand costs half of what tasks do, as does releasing them."""
        if is_wanted != self._is_wanting:
            self._is_wanting, self.demands = is_wanted, self.demands + is_wanted
            tasks = demand_tasks(self._capacity.processes * self._capacity.threads)
            self._clock += tasks * self._costs.client / 2
            self._through_scheduler(self._clock, tasks * self._costs.scheduler / 2, lambda _: None)
