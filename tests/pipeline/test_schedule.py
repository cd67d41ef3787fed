"""The order of a search's tasks, with the tasks themselves replaced by bookkeeping."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.pipeline.test_plan import view, work
from tileknn.pipeline.engine.capacity import Capacity, ChosenSizes
from tileknn.pipeline.query_rows import Consecutive
from tileknn.pipeline.search.ledger import Ledger
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.schedule import MERGED_AT_ONCE, Schedule
from tileknn.pipeline.search.sink import Finished
from tileknn.pipeline.search.sizes import task_sizes
from tileknn.pipeline.search.tasks import Scanned
from tileknn.pipeline.search.top_k import NearestTasks
from tileknn.storage.workspace.checkpoints import LostPartialError, Range


class Books:
    """A search whose tasks only keep account of the checkpoints and of the pairs that they cover."""

    def __init__(self, queries, rows):
        self.ledger, self.work = Ledger(queries, rows), work(queries, rows, 128)
        self.stored, self.kinds, self.scans, self.merged = set(), Counter(), [], []

    def begin(self):
        self.ledger.partials = set(self.stored)
        rows = view(self.ledger.training_rows, 128)
        question = Question(rows, Consecutive(0, self.ledger.queries), rows, 10)
        self.schedule = Schedule(
            [NearestTasks(question, None, self.work, None, None, None)], [self.ledger], lambda _: None
        )
        return self

    def plan(self, workers, *sizes, ceiling=10**9):
        capacity = Capacity(workers, 1, ceiling)
        plan = task_sizes(self.work, capacity, ChosenSizes(*sizes))
        self.width = plan.workers
        return self.schedule.resize([plan], capacity)

    def top_up(self, running):
        while len(running) < self.width and (task := self.schedule.next_task()) is not None:
            running.append(task)
        return running

    def end(self, task):
        self.kinds[name := task.call.func.__name__] += 1
        try:
            task.result = getattr(self, name)(*task.call.args[1:])
        except LostPartialError as error:
            task.error = error
        self.schedule.note(task)

    def run(self):
        running = []
        while self.top_up(running):
            self.end(running.pop(0))

    def load(self, block, span, partials):
        for partial in partials:
            if partial not in self.stored:
                raise LostPartialError(partial)
            assert partial.block.start <= block.start and block.stop <= partial.block.stop
        edges = [span.start, *(edge for partial in partials for edge in partial.span), span.stop]
        assert edges[::2] == edges[1::2]

    def scan_span(self, _, partial, seed, spent):
        self.remove_partials(spent)
        start = seed.span.stop if seed else partial.span.start
        self.load(partial.block, Range(partial.span.start, start), [seed] if seed else [])
        self.scans.append((slice(*partial.block), slice(start, partial.span.stop)))
        if partial.span.rows == self.ledger.training_rows:
            return Scanned(finished=Finished(partial.block, {}))
        self.stored.add(partial)
        return Scanned()

    def merge_partials(self, merged, partials):
        self.load(*merged, partials)
        self.merged.append(len(partials))
        self.stored.add(merged)

    def finish_block(self, block, partials):
        self.load(block, Range(0, self.ledger.training_rows), partials)
        self.merged.append(len(partials))
        return Finished(block, {})

    def remove_partials(self, spent):
        self.stored -= set(spent)

    @property
    def is_done(self):
        return self.ledger.done == [(0, self.ledger.queries)] and not self.stored

    def times_scanned(self):
        times = np.zeros((self.ledger.queries, self.ledger.training_rows), int)
        for scan in self.scans:
            times[scan] += 1
        return times


@pytest.fixture
def never_too_short(monkeypatch):
    monkeypatch.setattr("tileknn.pipeline.search.sizes.SHORTEST_SECONDS", 1e-12)


@given(st.integers(1, 400), st.integers(1, 300), st.randoms(use_true_random=True))
def test_whatever_the_stops_and_plans_each_pair_is_scanned_once(never_too_short, queries, rows, rng):
    books, running = Books(queries, rows).begin(), None
    while running != []:
        if running is None or rng.random() < 0.1:
            if running is None or rng.random() < 0.5:
                running = []
                books.begin()
            books.plan(rng.choice([1, 2, 5, 40]), rng.randint(1, 400), rng.randint(5, 300))
            books.top_up(running)
        if running:
            books.end(running.pop(rng.randrange(len(running))))
            books.top_up(running)
    assert books.is_done and (books.times_scanned() == 1).all()


@pytest.mark.parametrize("workers", [1, 40])
@pytest.mark.parametrize("after", [1, 20, 40])
def test_only_the_rows_of_a_lost_checkpoint_are_scanned_again(never_too_short, workers, after):
    books, running = Books(64, 300).begin(), []
    books.plan(workers, 64, 5)
    for _ in range(after):
        books.end(books.top_up(running).pop(0))
    books.stored.remove(lost := max(books.stored, key=lambda partial: partial.span.stop))
    while books.top_up(running):
        books.end(running.pop(0))
    expected = np.ones((64, 300))
    expected[:, slice(*lost.span)] = 2
    assert books.is_done and (books.times_scanned() == expected).all()


def test_a_disk_that_keeps_no_checkpoint_is_an_error():
    books = Books(64, 300).begin()
    books.plan(1, 64, 5)
    with pytest.raises(LostPartialError, match="damaged"):
        for _ in range(100):
            books.end(books.schedule.next_task())
            books.stored.clear()


def test_a_block_that_one_scan_covers_is_one_task():
    books = Books(4096, 10_000).begin()
    books.plan(2, 256)
    books.run()
    assert books.is_done and books.kinds == {"scan_span": 16}


@pytest.mark.parametrize("queries", [100, 10**6])
def test_few_queries_still_use_every_worker_and_those_that_join(queries):
    books = Books(queries, 10**10).begin()
    books.plan(8)
    assert len(running := books.top_up([])) == 8
    books.plan(100)
    assert len(books.top_up(running)) == 100


def test_a_thousand_partials_are_merged_as_a_tree():
    books = Books(64, 10**9).begin()
    books.plan(1000, 64, 10**7)
    books.run()
    assert books.is_done and books.kinds["scan_span"] == 1000
    assert max(books.merged) <= MERGED_AT_ONCE and len(books.merged) == 63 + 4 + 1


def test_a_worker_too_small_for_an_open_block_is_noticed():
    books = Books(10**7, 10**8).begin()
    assert books.plan(2, 2**19, ceiling=10**10) and books.top_up([])
    assert books.plan(50, ceiling=10**10) and not books.plan(3, ceiling=6 * 10**8)
