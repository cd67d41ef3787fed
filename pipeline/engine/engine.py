"""Drive searches and passes to their end, with every worker given a new task as it ends the last."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial as bind
from typing import Protocol, TypeVar

from tileknn.pipeline.engine.executor import Executor
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.engine.window import Task, TaskWindow
from tileknn.pipeline.search.ledger import Ledger
from tileknn.pipeline.search.plan import Capacity, ChosenSizes, Plan, Work, make_plan
from tileknn.pipeline.search.schedule import Progress, Schedule
from tileknn.pipeline.search.tasks import Scanned, Search
from tileknn.storage.location import Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.rows import ranges
from tileknn.storage.workspace.folder import DiskFolder, Folder

T = TypeVar("T")

# While a result of `map` is awaited, up to this many later ones for each worker may be made and held.
_RESULTS_AHEAD = 8
_REMOVED_AT_ONCE = 256


class Observer(Protocol):
    """Whoever is told of a job's progress."""

    def begin(self, stage: str, rows: float, done: float = 0) -> None: ...

    def advance(self, rows: float, tally: Tally | None = None) -> None: ...


class Silent:
    """An observer that shows nothing."""

    def begin(self, stage: str, rows: float, done: float = 0) -> None:
        pass

    def advance(self, rows: float, tally: Tally | None = None) -> None:
        pass


@dataclass
class Engine:
    """Runs searches and passes on an executor, and retries what fails."""

    executor: Executor
    observer: Observer
    chosen: ChosenSizes = field(default_factory=ChosenSizes)
    held_bytes: int = 0  # What the job holds beside its tasks.
    # For the summary: scans planned, those found done, and the kernels that did the others.
    tasks: int = 0
    reused: int = 0
    kernels: set[str] = field(default_factory=set)
    pairs_covered: int = 0  # By this run's scans,
    pairs_scanned: int = 0  # and those of them that were not skipped.

    def capacity(self) -> Capacity:
        return replace(self.executor.capacity(), held_bytes=self.held_bytes)

    def search(self, searches: Sequence[Search], stage: str = "searching") -> list[Tally]:
        """Run `searches` side by side, from wherever their checkpoints stand."""
        works = [search.work for search in searches]
        ledgers = list(map(self.ledger, searches))
        for ledger, plan in zip(ledgers, self._plan(works), strict=True):
            # Earlier work may have been cut otherwise, so it is counted in this plan's tasks, rounded up.
            done = Fraction(ledger.pairs_done, max(1, ledger.queries * ledger.training_rows))
            self.reused += (reused := math.ceil(plan.tasks * done))
            self.tasks += reused + math.ceil(plan.tasks * (1 - done))
        while True:
            rows = sum(ledger.pairs_done / ledger.training_rows for ledger in ledgers)
            self.observer.begin(stage, sum(ledger.queries for ledger in ledgers), rows)
            if self._follow(Schedule(searches, works, ledgers, self._note), works):
                return [ledger.tally for ledger in ledgers]
            ledgers = list(map(self.ledger, searches))

    def ledger(self, search: Search) -> Ledger:
        """The workers check what an earlier run left, which may be most of a large result."""
        return Ledger.read(search, lambda tasks: self.map(tasks, search.work.least_task_bytes))

    def _follow(self, schedule: Schedule, works: Sequence[Work]) -> bool:
        """False if it was broken off, since a worker has joined for which the open blocks are too large."""
        capacity, fits, uses_all = None, True, False
        with TaskWindow(self.executor) as window:
            while True:
                if capacity != (capacity := self.executor.capacity()) and fits:
                    plans = self._plan(works)
                    window.width = min(plan.workers for plan in plans)
                    fits = schedule.replan(plans, narrowed := self._narrowed(works))
                    uses_all = window.width >= narrowed.processes * narrowed.threads
                while fits and window.has_room and (task := schedule.next_task()) is not None:
                    window.add(task)
                window.could_widen = uses_all and schedule.has_more
                if window.is_empty:
                    return fits
                for task in window.wait():
                    schedule.note(task)

    def _narrowed(self, works: Sequence[Work]) -> Capacity:
        """The hungriest search decides how many tasks run at once, for all of them."""
        return self.capacity().narrowed(max(work.least_task_bytes for work in works))

    def _plan(self, works: Sequence[Work]) -> list[Plan]:
        capacity = self._narrowed(works)
        return [make_plan(work, capacity, self.chosen, len(works)) for work in works]

    def _note(self, progress: Progress) -> None:
        self.kernels |= progress.kernels
        self.pairs_covered += progress.pairs_covered
        self.pairs_scanned += progress.pairs_scanned
        self.observer.advance(progress.rows, progress.tally)

    def note_scan(self, pairs: int, scanned: Scanned | None) -> None:
        """Count a scan of so many pairs that `map` has run, or that an earlier run had done."""
        self.tasks, self.reused = self.tasks + 1, self.reused + (scanned is None)
        if scanned is not None:
            self.kernels |= scanned.kernels
            self.pairs_covered, self.pairs_scanned = (
                self.pairs_covered + pairs,
                self.pairs_scanned + scanned.pairs,
            )

    def clear(self, folder: Folder) -> None:
        """Empty a folder. On an object store each file takes a request, so there tasks share them."""
        if isinstance(folder, DiskFolder) and not folder.location.is_local:
            try:
                files = [folder.location / one.name for one in folder.location.files()]
            except FileNotFoundError:  # There, a folder without files does not exist.
                return
            batches = ranges(0, len(files), _REMOVED_AT_ONCE)
            self.run((bind(_remove, files[start:stop]) for start, stop in batches), 1)
        folder.clear()

    def run(self, tasks: Iterable[Callable[[], object]], task_bytes: int) -> None:
        """`map`, for tasks that only write."""
        for _ in self.map(tasks, task_bytes):
            pass

    def map(self, tasks: Iterable[Callable[[], T]], task_bytes: int) -> Iterator[T]:
        """The results of independent tasks, in order, with few of them in memory at once.

        A task may run twice, even at the same time, and must then write the same bytes. Of several
        errors, the first task's is raised. A cluster is sent just once any large argument that tasks made
        with `functools.partial` have in common, so such an argument must not change meanwhile.
        """
        waiting, is_drawing = iter(tasks), True
        ended: dict[int, Task] = {}
        drawn = given = ended_bytes = 0

        def size(task: Task) -> int:
            return task_bytes if task.result_bytes is None else task.result_bytes

        with TaskWindow(self.executor) as window:
            while is_drawing or given < drawn:
                capacity = self.capacity()
                window.width, share = capacity.share(max(1, task_bytes))
                room = (share - task_bytes) * (window.width // capacity.processes) // 2
                while is_drawing and window.has_room:
                    is_ahead = drawn - given >= window.width
                    if is_ahead and (ended_bytes > room or len(ended) >= _RESULTS_AHEAD * window.width):
                        break
                    if is_drawing := (call := next(waiting, None)) is not None:
                        assert call is not None
                        window.add(Task(call, f"task {drawn + 1} of a pass", tag=drawn))
                        drawn += 1
                    del call
                if not is_drawing and drawn == 1:
                    window.width = 1  # A lone task is not worth a thread.
                window.could_widen = is_drawing and drawn > window.width
                for task in window.wait(block=given not in ended):
                    ended[task.tag] = task
                    ended_bytes += size(task)
                    is_drawing &= task.error is None
                if given in ended:
                    ended_bytes -= size(ended[given])
                    yield ended.pop(given).take_result()
                    given += 1


def _remove(files: Sequence[Location]) -> None:
    list(map_ahead(Location.remove_file, files, threads=8))
