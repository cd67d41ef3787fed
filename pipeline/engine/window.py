"""The tasks in flight: a bounded set, in which the one that fails is retried and a late one is copied."""

import heapq
import logging
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial as bind
from itertools import count
from typing import Any, Self

from tileknn.errors import RunError, is_disk_full
from tileknn.pipeline.engine.executor import Attempt, Executor
from tileknn.storage.workspace.checkpoints import LostPartialError

# A run gives up when one task has failed this often, or twice as often if others succeed meanwhile.
_ATTEMPTS = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 3.0
_OTHER_WORKER_SECONDS = 5.0  # How long a retry waits for a worker on which it has not failed.
# A task is late after this many times its expected time, and these seconds.
_LATE_FACTOR, _LATE_SECONDS = 1.5, 2.0
_FIRST_GUESS_SECONDS = 2.0
_REVIEW_SECONDS = 0.25
_GROW_AFTER_SECONDS = 2.0
STALL_SECONDS = 60.0


@dataclass(eq=False)
class Task:
    """A task, through all its attempts."""

    call: Callable[[], Any]
    title: str
    weight: float = 1.0  # In proportion to its expected time; 0 for a short chore.
    tag: Any = None  # For whoever added it.
    result: Any = None
    result_bytes: int | None = None
    error: BaseException | None = None
    is_decided: bool = False
    running: dict[Attempt, float] = field(default_factory=dict)  # With the times at which they began.
    failed_on: list[str] = field(default_factory=list)
    successes_before: int = 0  # Of all tasks, when this one last failed.

    def take_result(self) -> Any:
        """Hand over the task's result, or raise its error."""
        if self.error is not None:
            raise self.error
        result, self.result = self.result, None
        return result


class TaskWindow:
    """Keeps up to `width` tasks running on an executor."""

    def __init__(self, executor: Executor) -> None:
        self.width = 1
        self.could_widen = False  # Whether tasks are waiting for want of workers.
        self._executor = executor
        self._open: dict[Task, None] = {}  # The oldest first.
        self._unstarted: deque[Task] = deque()
        self._retries: list[tuple[float, int, Task]] = []  # A heap, by when they are due.
        self._late: deque[Task] = deque()
        self._ended: list[Task] = []
        self._paces: deque[float] = deque(maxlen=31)  # Seconds for each unit of weight, of late.
        self._order, self._successes = count(), 0
        self._began = self._quiet_since = executor.now()
        self._review_at, self._stall_seconds = self._began + _REVIEW_SECONDS, STALL_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.want_more(False)
        self._executor.leave([attempt for task in self._open for attempt in task.running])

    @property
    def has_room(self) -> bool:
        return len(self._open) < self.width

    @property
    def is_empty(self) -> bool:
        return not self._open and not self._ended

    def add(self, task: Task) -> None:
        self._open[task] = None
        self._unstarted.append(task)

    def wait(self, *, block: bool = True) -> list[Task]:
        """Start what can be started, and give the tasks that have ended: perhaps none, after a moment."""
        self._start_all(now := self._executor.now())
        if self._open:
            until = self._review_at
            if self._retries and self._retries[0][0] > now:
                until = min(until, self._retries[0][0])
            self._executor.wait(min(max(0, until - now), 1.0) if block and not self._ended else 0)
        if (now := self._executor.now()) >= self._review_at:
            self._review(now)
        ended, self._ended = self._ended, []
        return ended

    def _start_all(self, now: float) -> None:
        while self._retries and self._retries[0][0] <= now:
            due, _, task = self._retries[0]
            avoid = set(task.failed_on)
            if now > due + _OTHER_WORKER_SECONDS or len(avoid) >= self._executor.capacity().processes:
                avoid.clear()
            if not self._start(task, avoid):
                break
            heapq.heappop(self._retries)
        while self._unstarted and self._start(self._unstarted[0], set()):
            self._unstarted.popleft()
        # Copies get only the threads that nothing else wants, so a needless one costs nothing.
        while self._late and not self._unstarted:
            task = self._late[0]
            is_wanted = task.running and not task.is_decided
            if is_wanted and not self._start(task, {attempt.worker for attempt in task.running}):
                break
            self._late.popleft()

    def _start(self, task: Task, avoid: set[str]) -> bool:
        attempt, now = Attempt(task.call, bind(self._end, task)), self._executor.now()
        if has_started := self._executor.start(attempt, self.width, avoid):
            task.running[attempt] = now
        return has_started

    def _end(self, task: Task, attempt: Attempt) -> None:
        now = self._executor.now()
        seconds, error = now - task.running.pop(attempt), attempt.error
        self._quiet_since, self._stall_seconds = now, STALL_SECONDS
        if not task.is_decided:
            if error is None:
                self._successes += 1
                if task.weight:
                    self._paces.append(seconds / task.weight)
            elif self._may_retry(task, attempt):
                if not task.running:
                    pause = min(_FIRST_PAUSE_SECONDS * 2 ** (len(task.failed_on) - 1), _LONGEST_PAUSE_SECONDS)
                    heapq.heappush(self._retries, (now + pause, next(self._order), task))
                return
            task.is_decided, task.error = True, error
            task.result, task.result_bytes, attempt.result = attempt.result, attempt.result_bytes, None
            for rival in list(task.running):
                self._executor.drop(rival)
        # What follows may remove this task's inputs or use its files, so no copy must be able to write.
        if not task.running:
            del self._open[task]
            task.call = lambda: None  # Its arguments may be large.
            self._ended.append(task)

    def _may_retry(self, task: Task, attempt: Attempt) -> bool:
        error = attempt.error
        if not isinstance(error, RunError | OSError) or isinstance(error, LostPartialError):
            return False
        task.failed_on.append(attempt.worker)
        others_succeed, task.successes_before = self._successes > task.successes_before, self._successes
        return not is_disk_full(error) and len(task.failed_on) < _ATTEMPTS * (1 + others_succeed)

    def _review(self, now: float) -> None:
        """Find the late tasks, and warn of a stall. This runs only a few times in the life of each task."""
        pace = statistics.median(self._paces) if self._paces else None
        self._late.clear()
        longest = 0.0
        for task in self._open:
            expected = _FIRST_GUESS_SECONDS if pace is None else pace * task.weight
            longest = max(longest, expected)
            # Each further copy waits twice as long as the last.
            patience = (_LATE_FACTOR * expected + _LATE_SECONDS) * 2 ** (len(task.running) - 1)
            if task.running and now - max(task.running.values()) > patience:
                self._late.append(task)
        self._review_at = now + max(_REVIEW_SECONDS, longest / 8)
        self._executor.want_more(self.could_widen and now - self._began > _GROW_AFTER_SECONDS)
        if self._open and now - self._quiet_since > max(self._stall_seconds, 4 * longest):
            self._stall_seconds = 2 * (now - self._quiet_since)
            oldest = next(iter(self._open))
            workers = " and ".join(attempt.worker for attempt in oldest.running)
            logging.getLogger("tileknn").warning(
                "No task has ended for %.0f s. Waiting for %s, which %s.",
                now - self._quiet_since,
                oldest.title,
                f"runs on {workers}" if workers else "needs a free worker",
            )
