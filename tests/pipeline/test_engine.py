"""How tasks flow: on real threads, and on the benchmarks' simulated cluster where time must pass."""

import errno
import itertools
import pickle
import threading
import time
from collections import Counter
from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import tileknn
from benchmarks.simulation import DaskCosts, Imagined, ImaginedSearch, SimulatedCluster
from tests import oracle
from tests.commands import blobs
from tileknn.errors import InputError, RunError
from tileknn.pipeline.engine import window
from tileknn.pipeline.engine.capacity import Capacity
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.search import schedule, tasks
from tileknn.pipeline.search.sink import Finished
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import DiskFolder

COSTS = DaskCosts(0.003, 0.002)


def on_threads(threads):
    return Engine(Threads(Capacity(1, threads, 10**9)))


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(window, "_FIRST_PAUSE_SECONDS", 0.001)


def test_a_slow_task_holds_up_only_its_own_thread():
    passed = threading.Event()
    calls = [partial(passed.wait, 30), *[int] * 10, passed.set]
    assert list(on_threads(2).map(calls, 1)) == [True, *[0] * 10, None]


@pytest.mark.parametrize(("task_bytes", "most_drawn"), [(1, 18), (250 * 10**6, 2)])
def test_tasks_are_drawn_only_as_their_results_have_room(task_bytes, most_drawn):
    numbers = itertools.count()
    calls = (int if number else partial(time.sleep, 0.2) for number in numbers)
    assert next(on_threads(2).map(calls, task_bytes)) is None
    assert 2 <= next(numbers) <= most_drawn


def test_a_lone_task_starts_no_thread():
    assert list(on_threads(2).map([threading.get_ident], 1)) == [threading.get_ident()]


def test_a_pass_within_a_pass_shares_its_threads():
    engine, running, most = on_threads(2), set(), []

    def task(name):
        running.add(name)
        time.sleep(0.005)
        most.append(len(running))
        running.remove(name)
        return name

    outer = engine.map((partial(task, number) for number in range(5)), 1)
    found = [list(engine.map((partial(task, (one, number)) for number in range(3)), 1)) for one in outer]
    assert found == [[(one, number) for number in range(3)] for one in range(5)] and max(most) <= 2


@pytest.mark.parametrize("threads", [1, 3])
def test_only_the_task_that_failed_is_run_again(no_pauses, threads):
    runs = Counter()

    def task(number):
        runs[number] += 1
        if number == 4 and runs[number] < 4:
            raise OSError("hiccup")
        return number

    assert list(on_threads(threads).map((partial(task, number) for number in range(9)), 1)) == [*range(9)]
    assert runs == dict.fromkeys(range(9), 1) | {4: 4}


@pytest.mark.parametrize(
    ("error", "tries"), [(RunError("down"), 4), (OSError(errno.ENOSPC, "full"), 1), (InputError("bad"), 1)]
)
def test_a_lasting_failure_ends_the_run(no_pauses, error, tries):
    runs = []

    def task():
        runs.append(1)
        raise error

    with pytest.raises(type(error)):
        list(on_threads(2).map([task], 1))
    assert len(runs) == tries


def test_the_first_tasks_error_is_raised_once_nothing_runs():
    ended = []

    def task(name, seconds):
        time.sleep(seconds)
        ended.append(name)
        raise InputError(name)

    with pytest.raises(InputError, match="first"):
        list(
            on_threads(3).map(
                itertools.starmap(
                    partial, [(task, "first", 0.05), (task, "second", 0.02), (task, "third", 0.1)]
                ),
                1,
            )
        )
    assert len(ended) == 3


def test_a_search_rescans_what_it_lost_and_never_lists_its_checkpoints(here, no_pauses, monkeypatch):
    values, _ = blobs(1000)
    scan, names, scans, listings = tasks.scan_span, DiskFolder.names, [], []

    def unlucky(search, slab_rows, partial, seed, spent):
        scans.append(partial.span.stop)
        if len(scans) == 3:
            raise OSError("hiccup")
        if len(scans) == 6:
            search.partials.write(seed.name, b"damaged")
        return scan(search, slab_rows, partial, seed, spent)

    monkeypatch.setattr(schedule, "scan_span", unlucky)
    monkeypatch.setattr(DiskFolder, "names", lambda self: listings.append(self.location.name) or names(self))
    found = tileknn.search(values, values[:50], k=5, span_rows=100, workers=1, output="out.zarr")
    assert np.array_equal(found.indices, oracle.nearest(values, values[:50], 5)[1])
    assert scans == [100, 200, 300, 300, 400, 500, *range(100, 1001, 100)]
    assert listings.count("partials") == 1


def test_a_finished_block_travels_without_its_zeros():
    counts = np.zeros((3, 200_000), np.int64)
    counts[2, 7] = 1
    content = pickle.dumps(Finished(Range(0, 9), {"classes": counts}))
    block, tally, _ = pickle.loads(content)
    assert len(content) < 500 and block == (0, 9) and np.array_equal(tally["classes"], counts)


@pytest.mark.parametrize(("queries", "rows"), [(5 * 10**6, 5 * 10**6), (10**4, 3 * 10**9)])
def test_a_simulated_cluster_with_faults_is_kept_busy(queries, rows):
    job = ImaginedSearch(queries, rows)
    job.run_on(cluster := SimulatedCluster(job.imagine, 100, 1, COSTS, faults=0.01))
    assert cluster.usage.busy / cluster.now() / cluster.speed > 0.8


def test_a_stuck_task_of_a_pass_gets_a_copy_and_so_does_its_stuck_copy():
    stuck = iter([10**6, 10**6])
    cluster = SimulatedCluster(
        lambda call: Imagined(next(stuck, 1) if call() == 7 else 1, 0, call()), 4, 1, COSTS
    )
    found = Engine(cluster).map((partial(int, number) for number in range(100)), 1)
    assert list(found) == [*range(100)] and cluster.now() < 70


def test_a_stall_says_what_it_is_waiting_for(caplog):
    cluster = SimulatedCluster(lambda call: Imagined(call(), 0, None), 1, 1, COSTS)
    list(Engine(cluster).map([partial(int, 1), partial(int, 100), partial(int, 50)], 1))
    assert caplog.messages == [
        "No task has ended for 60 s. Waiting for task 2 of a pass, which runs on worker 0."
    ]


def test_a_long_search_asks_for_more_workers_once_and_a_short_one_never():
    for rows, demands in ((2_000_000, 1), (3000, 0)):
        job = ImaginedSearch(rows, rows)
        job.run_on(cluster := SimulatedCluster(job.imagine, 20, 1, COSTS))
        assert cluster.demands == demands


@pytest.mark.parametrize(("tasks", "is_wanted"), [(1, False), (2, False), (12, True)])
def test_a_pass_asks_for_more_workers_only_while_it_has_tasks_for_them(tasks, is_wanted, monkeypatch):
    monkeypatch.setattr(window, "_GROW_AFTER_SECONDS", 0)
    monkeypatch.setattr(window, "_REVIEW_SECONDS", 0)
    monkeypatch.setattr(window, "_FIRST_GUESS_SECONDS", 0)
    engine, asked = on_threads(2), []
    engine.executor.want_more = asked.append
    engine.run([partial(time.sleep, 0.01)] * tasks, 1)
    assert [wanted for wanted, _ in itertools.groupby(asked)].count(True) == is_wanted


def test_blas_is_serial_in_every_task_and_as_before_afterwards():
    """A lone task runs on the caller's thread, and later ones on threads that end in any order."""

    def blas_threads(seconds=0):
        time.sleep(seconds)
        return next(one["num_threads"] for one in threadpool_info() if "numpy" in one["filepath"])

    if (before := blas_threads()) == 1:
        pytest.skip("BLAS has one thread here")
    engine = Engine(Threads(Capacity(1, 2, 10**9)))
    for waits in ([0], [0.01, 0.05], [0.05, 0.01], [0]):
        assert set(engine.map([partial(blas_threads, wait) for wait in waits], 1)) == {1}
        assert blas_threads() == before
