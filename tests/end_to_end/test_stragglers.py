"""Real worker processes that freeze, fail, wake too late, or are not there until they are asked for."""

import os
import signal
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import dask.config
import numpy as np
import psutil
import pytest
from distributed import Client, get_worker

import tileknn
from benchmarks.timing import ROOT
from tests.commands import chunks, contents, names, start, summary, wait_for
from tests.end_to_end.servers import scheduler, worker
from tileknn.jobs.cluster import connection
from tileknn.jobs.cluster import executor as cluster
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.engine.engine import Engine
from tileknn.storage.location import Location
from tileknn.storage.location.remote import RemotePath
from tileknn.storage.workspace.folder import DiskFolder

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def three(tmp_path_factory, server):
    """A client, and its workers' process ids by their addresses. They can import these tests."""
    folder = tmp_path_factory.mktemp("cluster")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    with ExitStack() as stack:
        address = stack.enter_context(scheduler(folder))
        for _ in range(3):
            stack.enter_context(worker(address, folder, env=env))
        client = stack.enter_context(Client(address, set_as_default=False))
        client.wait_for_workers(3)
        yield client, client.run(own_pid)


def own_pid():
    return os.getpid()


@pytest.fixture
def client(three):
    yield three[0]
    wake(three)


def wake(three):
    """Returns once every worker has ended what it was doing."""
    client, pids = three
    for pid in pids.values():
        os.kill(pid, signal.SIGCONT)
    client.gather([client.submit(int, workers=[address], pure=False) for address in pids])


@pytest.fixture
def engine_on():
    with ExitStack() as stack:

        def make(client, workspace):
            executor = stack.enter_context(closing(cluster.Cluster(client, Settings(), None)))
            executor.admit(DiskFolder(Location.of(workspace)), [])
            return Engine(executor)

        yield make


def is_first(mark):
    with suppress(FileExistsError):
        Path(mark).mkdir()
        return True
    return False


def freeze():
    signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)


def held_by_scheduler(client):
    def look(dask_scheduler):
        entries = dask_scheduler.task_metadata.values()
        return len(dask_scheduler.tasks), sum(
            bool(one) for entry in entries for one in (entry or {}).values()
        )

    return client.run_on_scheduler(look)


@pytest.mark.parametrize("when", ["before", "midway"])
def test_a_job_ends_without_its_frozen_worker_which_then_changes_nothing(job, three, client, when):
    address, pid = next(iter(three[1].items()))
    if when == "before":
        os.kill(pid, signal.SIGSTOP)
    with start(
        f"{job.plain} --block-rows 128 --span-rows 2000 --cluster {client.scheduler.address}"
    ) as running:
        wait_for(lambda: client.processing()[address] and job.partials())
        os.kill(pid, signal.SIGSTOP)
        errors = running.communicate(timeout=200)[1]
    assert running.returncode == 0, errors
    before = contents("out.zarr")
    wake(three)
    assert chunks("out.zarr") == job.expected and contents("out.zarr") == before
    assert names() == ["out.zarr", "query.zarr", "train.zarr"]


def test_workers_check_what_a_killed_run_on_threads_left(job, client):
    with start(job.line) as running:
        wait_for(lambda: len(job.receipts()) > 1)
        running.kill()
    job.receipts()[0].write_bytes(b"damaged")
    done = summary(f"{job.plain} --cluster {client.scheduler.address}")
    assert done["blocks"]["reused"] and done["scores"] == job.scores and chunks("out.zarr") == job.expected


def write_who(folder):
    if is_first(folder / "frozen"):
        freeze()
    (Location.of(folder) / "who").write(str(os.getpid()).encode())
    return os.getpid()


def test_a_copy_that_lost_writes_nothing_and_its_worker_is_used_again(here, three, client, engine_on):
    engine = engine_on(client, here)
    (winner,) = engine.map([partial(write_who, here)], 1)
    assert [psutil.Process(pid).status() for pid in three[1].values()].count("stopped") == 1
    assert len(set(engine.map([own_pid] * 30, 1))) == 2
    wake(three)
    assert (here / "who").read_text() == str(winner)
    wait_for(lambda: len(set(engine.map([own_pid] * 6, 1))) == 3)


def upload_slowly(mark, location):
    write = RemotePath.write
    with mock.patch.object(
        RemotePath, "write", lambda *given: (is_first(mark) and freeze()) or write(*given)
    ):
        location.write(b"chunk")


@pytest.mark.parametrize("is_taken_again", [False, True])
def test_an_upload_that_lands_after_the_job_is_taken_back(
    here, three, client, engine_on, prefix, is_taken_again
):
    workspace = Location.of(prefix) / "workspace"
    engine = engine_on(client, workspace / "run")
    list(engine.map([partial(upload_slowly, here / "frozen", workspace / "run" / "chunk")], 1))
    workspace.remove()
    if is_taken_again:  # By the same command, whose file it may then be.
        (workspace / "lease").write(b"")
    wake(three)
    assert (workspace / "run" / "chunk").exists() == workspace.holds_files() == is_taken_again


def fail_on(address, number):
    if get_worker().address == address:
        raise OSError("This worker's disk is gone.")
    return number


def test_what_fails_on_one_worker_is_retried_on_another(here, three, client, engine_on):
    tasks = (partial(fail_on, next(iter(three[1])), number) for number in range(20))
    assert list(engine_on(client, here).map(tasks, 1)) == [*range(20)]


class Counted:
    """A megabyte that leaves a line in a file whenever it is unpickled."""

    def __init__(self, log):
        self.log, self.values = log, np.arange(2**17)

    def __setstate__(self, state):
        self.__dict__.update(state)
        with self.log.open("a") as file:
            print(os.getpid(), file=file)

    def at(self, place):
        return self.values[place]


def test_shared_state_reaches_each_worker_once_and_is_then_freed(here, client, engine_on):
    shared = Counted(here / "log")
    tasks = (partial(Counted.at, shared, place) for place in range(100))
    assert list(engine_on(client, here).map(tasks, 1)) == [*range(100)]
    assert len((here / "log").read_text().split()) <= 1 + 3  # The first task carries its own.
    wait_for(lambda: held_by_scheduler(client) == (0, 0))


def test_an_argument_of_many_megabytes_is_no_cause_for_a_warning(here, client, engine_on, recwarn):
    assert list(engine_on(client, here).map([partial(len, bytes(2**24))], 1)) == [2**24] and not recwarn


def test_a_killed_client_leaves_nothing_on_the_scheduler(here, client):
    np.save("rows.npy", np.random.default_rng(0).random((5000, 4)))
    np.save("labels.npy", np.arange(5000))
    line = "predict rows.npy rows.npy --label labels.npy -o out.zarr --span-rows 10"
    with start(f"{line} --cluster {client.scheduler.address}") as running:
        wait_for(lambda: held_by_scheduler(client)[1] or running.poll() is not None)
        running.kill()
    assert running.returncode == -signal.SIGKILL
    wait_for(lambda: held_by_scheduler(client) == (0, 0))


def test_a_cluster_that_is_all_frozen_is_named_and_waited_for(
    here, three, client, engine_on, caplog, monkeypatch
):
    monkeypatch.setattr(cluster, "_SILENT_SECONDS", 1)
    engine = engine_on(client, here)
    for pid in three[1].values():
        os.kill(pid, signal.SIGSTOP)
    waker = threading.Thread(target=lambda: wait_for(lambda: "Waiting for it" in caplog.text) and wake(three))
    waker.start()
    assert list(engine.map([int], 1)) == [0]
    waker.join()
    assert any(f"Worker {address}" in caplog.text for address in three[1])


def test_the_demand_outlasts_dasks_timeout_for_tasks_without_workers(here):
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "100ms"}),
        connection.local_cluster(0) as empty,
        Client(empty, set_as_default=False) as client,
    ):
        with pytest.raises(tileknn.TileknnError, match="no workers"):
            tileknn.search(np.eye(8), client=client, scratch=here, worker_wait=1.5)
        events = [event for _, event in client.get_events("scheduler")]
    timeouts = [event for event in events if event.get("action") == "no-workers-timeout-exceeded"]
    assert len(timeouts) > 1  # Each is of a demand that was sent anew.


def test_an_adaptive_cluster_grows_from_nothing_and_shrinks_again(job, here, engine_on, caplog):
    with connection.local_cluster(0) as adaptive, Client(adaptive, set_as_default=False) as client:
        adaptive.adapt(minimum=0, maximum=2)
        tileknn.predict("train.zarr", "query.zarr", output="out.zarr", client=client)
        assert chunks("out.zarr") == job.expected and "Waiting for the cluster's workers" in caplog.text
        seen, deadline = set(), time.monotonic() + 100
        naps = iter(lambda: lambda: time.sleep(0.1) or os.getpid(), None)
        with closing(engine_on(client, here).map(naps, 1)) as pids:
            while len(seen) < 2:
                seen.add(next(pids))
                assert time.monotonic() < deadline
        wait_for(lambda: not client.nthreads())
