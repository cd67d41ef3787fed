"""Runs searches to their end, from wherever their checkpoints stand."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial as bind
from typing import Any

from tileknn.pipeline.engine.capacity import Capacity
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.window import TaskWindow
from tileknn.pipeline.search.ledger import Ledger
from tileknn.pipeline.search.schedule import Progress, Schedule
from tileknn.pipeline.search.sizes import TaskSizes, task_sizes
from tileknn.pipeline.search.tasks import SearchTasks
from tileknn.storage.workspace.checkpoints import Partial, Range


def run_searches(engine: Engine, searches: Sequence[SearchTasks[Any]], title: str) -> list[Ledger]:
    """Run them side by side, with every worker given a new task as it ends the last."""
    ledgers = [Ledger.of_search(engine, search) for search in searches]
    for ledger, sizes in zip(ledgers, _sizes(engine, searches)[0], strict=True):
        # Earlier work may have been cut otherwise, so it is counted in this plan's tasks, rounded up.
        done = Fraction(ledger.pairs_done, max(1, ledger.queries * ledger.training_rows))
        engine.counts.reused += (reused := math.ceil(sizes.tasks * done))
        engine.counts.tasks += reused + math.ceil(sizes.tasks * (1 - done))
    while True:
        rows = sum(ledger.pairs_done / ledger.training_rows for ledger in ledgers)
        engine.observer.begin(title, sum(ledger.queries for ledger in ledgers), rows)
        if _follow(engine, Schedule(searches, ledgers, bind(_note, engine)), searches):
            return ledgers
        ledgers = [Ledger.of_search(engine, search) for search in searches]


def seed_search(
    engine: Engine, search: SearchTasks[Any], seed: Callable[[Partial], None], queries: int, rows: int
) -> None:
    """Make an update resume like any other search: `seed` writes the checkpoints of the first queries among
    the first rows, which an earlier search has covered."""
    work = search.work
    if queries < work.queries:  # A block is made of whole chunks.
        queries -= queries % work.chunk_rows
    block_rows = task_sizes(work, engine.capacity(), engine.chosen).block_rows
    tasks = (
        bind(seed, Partial(Range(block.start, min(block.stop, queries)), Range(0, rows)))
        for block, partials in Ledger.of_search(engine, search).pending(block_rows)
        if block.start < queries and not partials
    )
    engine.run(tasks, work.task_bytes(block_rows, work.least_slab_rows))


def _follow(engine: Engine, schedule: Schedule, searches: Sequence[SearchTasks[Any]]) -> bool:
    """Run the schedule's tasks. Returns False if it had to stop, since a worker has joined for which the open
    blocks are too large."""
    capacity, fits, uses_all = None, True, False
    with TaskWindow(engine.executor) as window:
        while True:
            if capacity != (capacity := engine.executor.capacity()) and fits:
                sizes, narrowed = _sizes(engine, searches)
                window.width = min(one.workers for one in sizes)
                fits = schedule.resize(sizes, narrowed)
                uses_all = window.width >= narrowed.processes * narrowed.threads
            while fits and window.has_room and (task := schedule.next_task()) is not None:
                window.add(task)
            window.could_widen = uses_all and schedule.has_more
            if window.is_empty:
                return fits
            for task in window.wait():
                schedule.note(task)


def _sizes(engine: Engine, searches: Sequence[SearchTasks[Any]]) -> tuple[list[TaskSizes], Capacity]:
    """The sizes of each search's tasks, on as many workers as the hungriest search leaves room for."""
    capacity = engine.capacity().narrowed(max(search.work.least_task_bytes for search in searches))
    return [task_sizes(search.work, capacity, engine.chosen, len(searches)) for search in searches], capacity


def _note(engine: Engine, progress: Progress) -> None:
    engine.counts.kernels |= progress.kernels
    engine.counts.pairs_covered += progress.pairs_covered
    engine.counts.pairs_scanned += progress.pairs_scanned
    engine.observer.advance(progress.rows, progress.tally)
