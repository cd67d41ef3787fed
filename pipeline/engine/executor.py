"""What runs tasks, and the default: Dask on this process's threads, with no port open."""

import queue
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import dask.local
from dask.task_spec import Task

from tileknn.pipeline.engine.blas_threads import serial_blas
from tileknn.pipeline.engine.capacity import Capacity


@dataclass(eq=False)
class Attempt:
    """One run of a task on one worker. The executor fills in where it ran and how it ended."""

    call: Callable[[], Any]
    on_end: Callable[["Attempt"], None]
    worker: str = ""
    result: Any = None
    result_bytes: int | None = None  # If known.
    # One that another try may get past is a `RunError` or an `OSError`.
    error: BaseException | None = None


class Executor(Protocol):
    """What runs tasks: threads, or a cluster. It queues none, so a task's age is its running time."""

    def capacity(self) -> Capacity:
        """The capacity at this moment, since workers come and go. It is cheap enough to ask once a task."""

    def now(self) -> float:
        """The time on the executor's clock, in seconds."""

    def start(self, attempt: Attempt, width: int, avoid: Collection[str]) -> bool:
        """Start the attempt on a free thread of a worker not in `avoid`, and say whether there was one. At
        most `width` attempts run at once."""

    def wait(self, seconds: float) -> None:
        """Call `on_end` of the attempts that have ended, after up to that long a wait for the first."""

    def drop(self, attempt: Attempt) -> None:
        """Cancel an attempt. It ends without a result, as soon as it can write no more."""

    def leave(self, attempts: Collection[Attempt]) -> None:
        """Drop these attempts, and return when they can write no more. No others are about to start."""

    def want_more(self, is_wanted: bool) -> None:
        """Say whether there is work for more workers."""


class Threads:
    """Runs each task through Dask's local scheduler, on a pool of this process's threads."""

    def __init__(self, size: Capacity) -> None:
        self._size = size
        self._pools: dict[int, ThreadPoolExecutor] = {}  # By width, since each thread keeps its buffers.
        self._running: set[Attempt] = set()
        self._ended: queue.SimpleQueue[Attempt] = queue.SimpleQueue()

    def capacity(self) -> Capacity:
        return self._size

    def now(self) -> float:
        return time.monotonic()

    def start(self, attempt: Attempt, width: int, avoid: Collection[str]) -> bool:
        if avoid or len(self._running) >= width:
            return False
        attempt.worker = "this process"
        if width == 1:
            self._run(attempt, Exception)
        else:
            if width not in self._pools:
                self._pools[width] = ThreadPoolExecutor(width, "tileknn")
            self._pools[width].submit(self._run, attempt, BaseException)
        self._running.add(attempt)
        return True

    def _run(self, attempt: Attempt, caught: type[BaseException]) -> None:
        try:
            with serial_blas():
                graph = {"task": Task("task", attempt.call)}
                attempt.result = dask.local.get_sync(graph, "task", callbacks=())
        except caught as error:
            attempt.error = error
        self._ended.put(attempt)

    def wait(self, seconds: float) -> None:
        with suppress(queue.Empty):
            if (attempt := self._ended.get(timeout=seconds)) in self._running:
                self._running.remove(attempt)
                attempt.on_end(attempt)

    def drop(self, attempt: Attempt) -> None:
        """A thread cannot be stopped, and its task ends by itself."""

    def leave(self, attempts: Collection[Attempt]) -> None:
        # The tasks in flight still write their checkpoints.
        while self._pools:
            self._pools.popitem()[1].shutdown()
        self._running.difference_update(attempts)

    def want_more(self, is_wanted: bool) -> None:
        pass
