"""The engine runs a job's tasks on an executor, and counts what they did."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial as bind
from typing import TypeVar

import numpy as np

from tileknn.pipeline.engine.capacity import Capacity, ChosenSizes
from tileknn.pipeline.engine.executor import Executor
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.engine.window import Task, TaskWindow
from tileknn.storage.location import Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.rows import Array, WritableRows, are_written, ranges
from tileknn.storage.workspace.folder import DiskFolder, Folder

T = TypeVar("T")

# While a result of `map` is awaited, up to this many later ones for each worker may be made and held.
_RESULTS_AHEAD = 8
_REMOVED_AT_ONCE = 256


class Observer:
    """An observer is told of a job's progress. This base class shows nothing."""

    def begin(self, stage: str, rows: float, done: float = 0) -> None:
        pass

    def advance(self, rows: float, tally: Tally | None = None) -> None:
        pass


@dataclass
class Counts:
    """What a job's tasks have done, for its summary."""

    tasks: int = 0
    reused: int = 0  # The tasks that checkpoints spared.
    kernels: set[str] = field(default_factory=set)
    pairs_covered: int = 0  # By this run's scans,
    pairs_scanned: int = 0  # and those of them that were not skipped.
    cells: int = 0  # The most that a search had,
    cell_bytes: int = 0  # and the most that they took on disk.


@dataclass
class Engine:
    """Runs tasks on an executor, within its capacity, and retries what fails."""

    executor: Executor
    observer: Observer = field(default_factory=Observer)
    chosen: ChosenSizes = field(default_factory=ChosenSizes)
    is_shared: bool = False  # Whether the tasks run in other processes.
    held_bytes: int = 0  # What the job holds beside its tasks.
    counts: Counts = field(default_factory=Counts)

    def holding(self, size: int) -> "Engine":
        """The same engine, with so many bytes less for its tasks."""
        return replace(self, held_bytes=self.held_bytes + size)

    def capacity(self) -> Capacity:
        return replace(self.executor.capacity(), held_bytes=self.held_bytes)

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

    def run(
        self, tasks: Iterable[Callable[[], object]], task_bytes: int, progress: Iterable[float] = ()
    ) -> None:
        """Run independent tasks that only write, as `map` does."""
        for _ in self.map(tasks, task_bytes, progress):
            pass

    def fill(self, column: WritableRows, compute: Callable[[int, int], Array], task_bytes: int) -> list[int]:
        """Write the chunks of a column that an earlier run has not, from a function of their start and stop.
        Returns how many values of each chunk are not zero."""
        chunks = ranges(0, column.shape[0], column.chunk_rows)
        return list(self.map((bind(_fill_chunk, column, compute, *chunk) for chunk in chunks), task_bytes))

    def map(
        self, tasks: Iterable[Callable[[], T]], task_bytes: int, progress: Iterable[float] = ()
    ) -> Iterator[T]:
        """The results of independent tasks, in order, with few of them in memory at once.

        A task may run twice, even at the same time, and must then write the same bytes. Of several
        errors, the first task's is raised. A cluster is sent just once any large argument that tasks made
        with `functools.partial` have in common, so such an argument must not change meanwhile.
        `progress` has the rows by which each task advances the observer.
        """
        waiting, steps, is_drawing = iter(tasks), iter(progress), True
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
                    if rows := next(steps, 0):
                        self.observer.advance(rows)


def _remove(files: Sequence[Location]) -> None:
    list(map_ahead(Location.remove_file, files, threads=8))


def _fill_chunk(column: WritableRows, compute: Callable[[int, int], Array], start: int, stop: int) -> int:
    if are_written([column], start, stop):
        return int(np.count_nonzero(column.read(start, stop)))
    column.write(start, values := compute(start, stop))
    return int(np.count_nonzero(values))
