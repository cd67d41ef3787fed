"""A real Dask scheduler and workers, whose tasks sleep for as long as the simulation says they last."""

import asyncio
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client, Worker

from benchmarks.simulation import THREAD_BYTES, DaskCosts, Imagined, Usage
from benchmarks.timing import ROOT
from tests.end_to_end.servers import running, scheduler
from tileknn.jobs.cluster.executor import Cluster
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.executor import Attempt
from tileknn.storage.location import Location
from tileknn.storage.location.fence import changing
from tileknn.storage.workspace.folder import DiskFolder


def sleep(seconds: float, result: Any, *_cargo: object) -> Any:
    time.sleep(seconds)
    with changing(""):  # A real task asks the scheduler before it writes.
        return result


class Sleepers(Cluster):
    """The real executor. Each task still carries its real arguments."""

    def __init__(self, client: Client, folder: Path, imagine: Callable[[Any], Imagined]) -> None:
        super().__init__(client, Settings(memory=THREAD_BYTES), None)
        self.admit(DiskFolder(Location.of(folder)), [])
        self._imagine, self.usage = imagine, Usage()

    def start(self, attempt: Attempt, width: int, avoid: Collection[str]) -> bool:
        task, on_end = self._imagine(attempt.call), attempt.on_end

        def count(ended: Attempt) -> None:
            if ended.result_bytes is not None:
                self.usage.add(task)
            on_end(ended)

        attempt.call, attempt.on_end = partial(sleep, task.seconds, task.result, attempt.call), count
        return super().start(attempt, width, avoid)


@contextmanager
def sleeping_cluster(folder: Path, workers: int) -> Iterator[Client]:
    """The scheduler has a process of its own, and the workers share one."""
    with (
        scheduler(folder) as address,
        running([sys.executable, "-m", "benchmarks.sleepers", address, workers, folder], cwd=ROOT),
        Client(address, set_as_default=False) as client,
    ):
        client.wait_for_workers(workers, timeout=120)
        yield client


def measure_costs(client: Client, folder: Path, cargo: object, tasks: int) -> DaskCosts:
    """Of tasks that do nothing. The client's includes the engine's, and the scheduler's the heartbeats."""
    cluster = Sleepers(client, folder, lambda _: Imagined(0, 0, None))
    engine = Engine(cluster)

    def used(count: int) -> tuple[float, float]:
        list(engine.map((partial(id, cargo) for _ in range(count)), 1))
        return client.run_on_scheduler(time.process_time), time.process_time()

    before, after = used(tasks // 10), used(tasks)
    cluster.close()
    return DaskCosts(*((later - earlier) / tasks for earlier, later in zip(before, after, strict=True)))


async def _serve(address: str, count: int, folder: str) -> None:
    # Each worker's own watchers would be run that many times over in this one process.
    quiet = {"worker.profile.enabled": False, "admin.tick.interval": "1s"}
    quiet |= {"admin.system-monitor.interval": "60s", "admin.system-monitor.gil.enabled": False}
    dask.config.set({f"distributed.{name}": value for name, value in quiet.items()})
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": folder}
    workers = [await Worker(address, nthreads=1, memory_limit=0, **options) for _ in range(count)]
    await workers[0].finished()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
