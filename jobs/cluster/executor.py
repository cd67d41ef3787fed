"""Run tasks on the workers of a dask.distributed cluster, which may join, freeze and die."""

import asyncio
import operator
import pickle
import queue
import time
import uuid
import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial as bind
from typing import TYPE_CHECKING, Any

from dask.task_spec import Task
from distributed import Client, Future, KilledWorker, SchedulerPlugin
from distributed.scheduler import NoWorkerError

from tileknn.errors import RunError, SetupError, TileknnError
from tileknn.jobs.cluster.shared_state import Packed, SharedState
from tileknn.jobs.cluster.worker import PERMIT_SECONDS, WorkerCheck, run_task, version
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.text import warn
from tileknn.pipeline.engine.capacity import Capacity
from tileknn.pipeline.engine.executor import Attempt
from tileknn.storage.workspace.folder import DiskFolder
from tileknn.version import __version__

if TYPE_CHECKING:
    from tileknn.jobs.inputs.input import Input

# What a task costs Dask's scheduler, with its result's way back. `benchmarks/cluster.py` measures it.
DISPATCH_SECONDS = 0.003
_SILENT_SECONDS = 15.0  # Without a heartbeat.
_REMINDER_SECONDS = 60.0
_LEAVING_SECONDS = 5.0
# Dask takes a task that it has never run for 0.5 s of work, and adds a thread for every 5 s that waits.
_DEMAND_FOR_A_THREAD, _MOST_DEMAND = 20, 4000
# Dask pauses a worker that passes this share of its limit.
_USABLE_SHARE = 0.8


class FreeThreads:
    """Tracks which workers have a free thread. The latest to fall free goes first, as it has the state."""

    def __init__(self) -> None:
        self._threads: Mapping[str, int] = {}
        self._busy = Counter[str]()
        self._free: dict[str, None] = {}

    def set_workers(self, threads: Mapping[str, int]) -> None:
        if threads != self._threads:
            self._threads = threads
            self._free = {worker: None for worker in threads if self._busy[worker] < threads[worker]}

    def take(self, avoid: Collection[str]) -> str | None:
        worker = next((worker for worker in reversed(self._free) if worker not in avoid), None)
        if worker is not None:
            self._busy[worker] += 1
            if self._busy[worker] >= self._threads[worker]:
                del self._free[worker]
        return worker

    def give_back(self, worker: str) -> None:
        self._busy[worker] -= 1
        if self._busy[worker] < self._threads.get(worker, 0):
            self._free.pop(worker, None)
            self._free[worker] = None


@dataclass
class _Sent:
    future: Future[Any]
    packed: Packed
    is_dropped: bool = False


class Cluster:
    """An executor on a Dask client. It names each task's worker, so that none queues behind a frozen one."""

    def __init__(self, client: Client, settings: Settings, local_ceiling: int | None) -> None:
        self._client, self._settings, self._local_ceiling = client, settings, local_ceiling
        self._check: WorkerCheck | None = None
        self._owner = f"tileknn-{client.id}-{uuid.uuid4().hex}"  # Of our entry in the scheduler's metadata.
        self._shared = SharedState(self._store)
        self._has_stored = False
        self._free = FreeThreads()
        self._sent: dict[Attempt, _Sent] = {}
        self._probes: set[Future[Any]] = set()
        self._demand: deque[Future[Any]] = deque()
        # Dask's event loop leaves here what is to be done on the job's own thread.
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._heard: dict[str, tuple[float, float]] = {}  # The last heartbeat, and when we learnt of it.
        self._silent: set[str] = set()
        self._capacity: Capacity | None = None
        self._look_at = 0.0

    def now(self) -> float:
        return time.monotonic()

    def capacity(self) -> Capacity:
        """The cluster's present workers and memory. It waits until there is at least one worker."""
        if self._capacity is None or self.now() >= self._look_at:
            workers = self._answering(self._workers())
            self._free.set_workers({address: worker["nthreads"] for address, worker in workers.items()})
            self._capacity = replace(self._size(workers.values()), dispatch_seconds=DISPATCH_SECONDS)
            self._look_at = self.now() + 0.5 + 0.01 * len(workers)  # A longer list is fetched less often.
        return self._capacity

    def _check_connected(self) -> None:
        if self._client.status != "running":
            raise RunError("The connection to the Dask scheduler was lost.")

    def _workers(self) -> dict[str, dict[str, Any]]:
        began, told, was_wanted = self.now(), 0, bool(self._demand)
        while True:
            self._check_connected()
            listed = self._client.scheduler_info(n_workers=-1).get("workers", {})
            if workers := {address: one for address, one in listed.items() if one["status"] == "running"}:
                if told:
                    self.want_more(was_wanted)
                return workers
            waited, most = self.now() - began, self._settings.worker_wait
            state = " that are not paused or closing" if listed else ""
            if waited > most:
                raise _NoWorkers(f"The cluster has had no workers{state} for {most:g} s (`--worker-wait`).")
            self.want_more(True)
            if waited >= told * _REMINDER_SECONDS:
                told += 1
                if self._local_ceiling is None:
                    warn(f"Waiting for the cluster's workers{state}, for up to {most - waited:.0f} s more.")
            time.sleep(0.2)

    def _answering(self, workers: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """The workers that answer, or all if none does. Dask takes minutes to remove a silent one."""
        now, before = self.now(), self._heard
        self._heard = {address: (worker["last_seen"], now) for address, worker in workers.items()}
        self._heard |= {one: old for one, old in before.items() if old[0] == self._heard.get(one, (None,))[0]}
        # In a larger cluster, Dask spaces the heartbeats further apart.
        limit = _SILENT_SECONDS + len(workers) / 100
        silent = {address for address, (_, heard) in self._heard.items() if now - heard > limit}
        answering = {address: worker for address, worker in workers.items() if address not in silent}
        if news := sorted(silent - self._silent):
            who = f"Worker {news[0]}" + (f" (and {len(news) - 1} more)" if news[1:] else "")
            then = "The others take its tasks." if answering else "Waiting for it, or for another to join."
            warn(f"{who} has not answered for {limit:.0f} s. {then}")
        self._silent = silent
        return answering or workers

    def _size(self, workers: Collection[dict[str, Any]]) -> Capacity:
        if self._local_ceiling is not None:
            return Capacity(len(workers), 1, self._local_ceiling)
        threads = max(worker["nthreads"] for worker in workers)
        processes = max(1, round(sum(worker["nthreads"] for worker in workers) / threads))
        limit = min((worker["memory_limit"] for worker in workers if worker["memory_limit"]), default=None)
        asked = self._settings.memory
        if limit is None or (asked is not None and asked < limit * _USABLE_SHARE):
            return Capacity(processes, threads, asked or threads * 2**31, elastic=False)
        return Capacity(
            processes,
            threads,
            limit,
            elastic=False,
            setting="dask worker --memory-limit {}",
            usable_share=_USABLE_SHARE,
        )

    def admit(self, workspace: DiskFolder, inputs: Iterable["Input"]) -> None:
        """Make sure that the workers can do this run's work."""
        token = workspace.location / f"started-{uuid.uuid4().hex}"
        token.write(b"")
        in_place = {
            one.locations[0]: rows
            for one in inputs
            if (rows := one.source.in_place) is not None and one.reads_files_in_place
        }
        self._check = WorkerCheck(token, in_place)

    def start(self, attempt: Attempt, width: int, avoid: Collection[str]) -> bool:
        assert self._check is not None
        if (worker := self._free.take(avoid)) is None:
            return False
        key, packed = f"tileknn-{uuid.uuid4().hex}", self._shared.pack(self._check, attempt.call)
        # Unpickled only as it runs, so the scheduler needs no tileknn, and a worker without it survives.
        call = Task(
            None, pickle.loads, pickle.dumps(bind(run_task, version(), self._owner, key, packed.content))
        )
        attempt.worker = worker
        # Dask warns of a large task, which it takes for one of many with the same data.
        with warnings.catch_warnings(action="ignore") if len(packed.content) > 2**20 else nullcontext():
            future = self._submit(worker, key, operator.call, call)
        self._sent[attempt] = _Sent(future, packed)
        self._in_background(self._client.gather(future, asynchronous=True), bind(self._arrived, attempt))
        return True

    def _submit(self, worker: str, key: str, *call: Any) -> Future[Any]:
        """Send a task to a worker. If that worker dies, Dask gives the task to another."""
        self._check_connected()
        return self._client.submit(*call, key=key, workers=[worker], allow_other_workers=True)

    def _in_background(self, awaitable: Any, then: Callable[[Any], None]) -> None:
        """Have `then` called with the result or the error, without waiting: any worker may be frozen."""

        async def outcome() -> None:
            try:
                value = await awaitable
            except (Exception, asyncio.CancelledError) as error:
                value = error
            self._events.put(bind(then, value))

        assert self._client.loop is not None
        self._client.loop.add_callback(outcome)

    def _arrived(self, attempt: Attempt, value: Any) -> None:
        if (sent := self._sent.get(attempt)) is None or sent.is_dropped:
            return
        sent.future.release()  # A result that is still held is computed again if its worker dies.
        self._free.give_back(attempt.worker)
        if isinstance(value, bytes):
            attempt.result, attempt.result_bytes = pickle.loads(value), len(value)
        elif isinstance(value, KilledWorker | NoWorkerError | CancelledError | asyncio.CancelledError):
            attempt.error = RunError(f"The cluster lost a task: {value}")
        elif isinstance(value, ImportError) and "tileknn" in str(value):
            attempt.error = SetupError(
                f"Worker {attempt.worker} cannot import tileknn, or has another version. Install version "
                f"{__version__} there."
            )
        else:
            attempt.error = value
        self._end(attempt)

    def _end(self, attempt: Attempt, _: object = None) -> None:
        if (sent := self._sent.pop(attempt, None)) is not None:
            self._shared.release(sent.packed)
            attempt.on_end(attempt)

    def wait(self, seconds: float) -> None:
        self._shared.forget_unused()
        with suppress(queue.Empty):
            self._events.get(timeout=seconds)()
        for _ in range(self._events.qsize()):
            self._events.get()()

    def drop(self, attempt: Attempt) -> None:
        if (sent := self._sent[attempt]).is_dropped:
            return
        sent.is_dropped = True
        sent.future.release()
        self._in_background(self._permit_lapses(sent.future.key), bind(self._end, attempt))
        # Its thread is free again only when the worker gets round to a task that does nothing.
        self._probes.add(probe := self._submit(attempt.worker, f"probe-{uuid.uuid4().hex}", int))
        answer = self._client.gather(probe, asynchronous=True)
        self._in_background(answer, bind(self._probed, probe, attempt.worker))

    async def _permit_lapses(self, key: Any) -> None:
        assert self._client.scheduler is not None
        while (await self._client.scheduler.get_task_status(keys=[key]))[key] == "processing":
            await asyncio.sleep(0.02)
        await asyncio.sleep(PERMIT_SECONDS)

    def _probed(self, probe: Future[Any], worker: str, _: object) -> None:
        self._probes.discard(probe)
        probe.release()
        self._free.give_back(worker)

    def leave(self, attempts: Collection[Attempt]) -> None:
        with suppress(RunError):  # Without a scheduler, no task gets leave to write.
            for attempt in attempts:
                attempt.on_end = lambda _: None
                self.drop(attempt)
            deadline = self.now() + _LEAVING_SECONDS
            while any(attempt in self._sent for attempt in attempts) and self.now() < deadline:
                self.wait(0.1)
        self._shared.forget_unused()

    def want_more(self, is_wanted: bool) -> None:
        """Ask an adaptive cluster to grow, or stop asking. It grows by the tasks that wait in its scheduler,
        and ours wait in the client. So tasks that no worker can run stand in for them."""
        threads = 0 if self._capacity is None else self._capacity.processes * self._capacity.threads
        # Where Dask has a `no-workers-timeout`, it fails them after that time, the oldest first.
        while self._demand and (not is_wanted or self._demand[0].done()):
            self._demand.popleft().release()
        if (
            is_wanted
            and self._local_ceiling is None
            and (more := demand_tasks(threads) - len(self._demand)) > 0
        ):
            keys = [f"demand-{uuid.uuid4().hex}" for _ in range(more)]
            self._demand += self._client.map(int, range(more), key=keys, resources={"tileknn-demand": 1})

    def _store(self, name: str, content: bytes | None) -> None:
        if not self._has_stored:
            self._client.register_plugin(_forgetting_clients())
            self._has_stored = True
        if content is not None or self._client.status == "running":
            self._client.set_metadata([self._owner, name], content)

    def close(self) -> None:
        """Leave nothing on a scheduler whose client lives on."""
        self.want_more(False)
        for future in [*self._probes, *(sent.future for sent in self._sent.values())]:
            future.release()
        if self._has_stored and self._client.status == "running":
            with suppress(OSError):
                self._client.set_metadata([self._owner], None)


def demand_tasks(threads: int) -> int:
    """The number of waiting tasks that asks a cluster of this size to grow."""
    return max(1, min(_DEMAND_FOR_A_THREAD * threads, _MOST_DEMAND))


def _forgetting_clients() -> SchedulerPlugin:
    class ForgetClients(SchedulerPlugin):
        """Frees the shared state of a client that is gone. As a local class it is pickled whole."""

        name, idempotent = "tileknn-shared-state", True

        def remove_client(self, scheduler: Any, client: str) -> None:
            for key in [key for key in scheduler.task_metadata if str(key).startswith(f"tileknn-{client}-")]:
                del scheduler.task_metadata[key]

    return ForgetClients()


class _NoWorkers(TileknnError):
    """The wait for workers has run out. Unlike a `RunError`, it is not worth another try."""
