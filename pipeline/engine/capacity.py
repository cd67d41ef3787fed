"""The processes, threads and memory that a job has, and how its tasks share them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tileknn.errors import SetupError

# The interpreter with every library loaded and the kernels compiled.
BASELINE_BYTES = 340 * 10**6
# The allocator does not give every freed page back at once.
_SLACK = 1.2


@dataclass(frozen=True)
class Capacity:
    """The processes, threads and memory that tasks can use."""

    processes: int
    threads: int  # In each process.
    ceiling: int  # Of each process.
    elastic: bool = True  # Whether we may leave threads idle to save memory.
    setting: str = "`--memory {}`"  # What sets the ceiling,
    usable_share: float = 1.0  # and how much of that may be used.
    least_bytes: int = 0  # What the job's other steps need.
    held_bytes: int = 0  # What the job holds beside its tasks.
    dispatch_seconds: float = 0.0  # What a task costs a scheduler, which takes them one at a time.

    @property
    def spare_bytes(self) -> int:
        return int((self.ceiling * self.usable_share - BASELINE_BYTES) / _SLACK)

    def share(self, least_task_bytes: int) -> tuple[int, int]:
        """How many tasks run at once, and the bytes that each may use."""
        spare = self.spare_bytes - self.held_bytes
        threads = min(self.threads, max(1, spare // least_task_bytes)) if self.elastic else self.threads
        if self.spare_bytes < (needed := max(self.held_bytes + threads * least_task_bytes, self.least_bytes)):
            raise SetupError(
                f"A memory ceiling of {self.ceiling / 1e6:.0f}MB is too small for this job. "
                f"The least that works is {self.setting_for(needed)}."
            )
        return self.processes * threads, spare // threads

    def has_room(self, task_bytes: int) -> bool:
        try:
            self.share(task_bytes)
        except SetupError:
            return False
        return True

    def useful_tasks(self, seconds: float) -> float:
        """The most tasks that so much work is worth. More would mostly wait for the scheduler."""
        return 2 * math.sqrt(seconds / self.dispatch_seconds) if self.dispatch_seconds else math.inf

    def setting_for(self, spare_bytes: int) -> str:
        least = (BASELINE_BYTES + _SLACK * (spare_bytes + 1)) / self.usable_share
        return self.setting.format(f"{math.ceil(least / 1e6)}MB")

    def narrowed(self, least_task_bytes: int) -> "Capacity":
        return replace(self, threads=self.share(least_task_bytes)[0] // self.processes)

    def peak_bytes(self, workers: int, task_bytes: int) -> int:
        tasks_bytes = math.ceil(workers / self.processes) * task_bytes
        return int(BASELINE_BYTES + _SLACK * (self.held_bytes + tasks_bytes))


class ChosenSizes(NamedTuple):
    """The sizes of a search's tasks that the user chose."""

    block_rows: int | None = None
    span_rows: int | None = None
