"""Work done ahead on threads, with a bound on how much of it is held."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_NOTABLE_WAIT_SECONDS = 0.02


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Map on threads, with at most `threads + 1` items in flight. Errors come in the order of the items."""
    pending: deque[Future[Result]] = deque()
    remaining = iter(items)
    with ThreadPoolExecutor(threads, "tileknn-read") as pool:
        while True:
            try:
                pending.append(pool.submit(work, next(remaining)))
            except StopIteration:
                break
            except Exception as error:
                pending.append(Future())
                pending[-1].set_exception(error)
                break
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_ahead_if_waiting(
    read: Callable[[Item], Result], items: Iterable[Item], threads: int = 1
) -> Iterator[Result]:
    """Map, and run some items ahead on threads once that is found to wait for a disk or a network. From the
    page cache, a second thread would only take a core from the other tasks."""
    remaining = iter(items)
    waited = worked = 0.0
    for item in remaining:
        wall, cpu = time.perf_counter(), time.thread_time()
        result = read(item)
        worked += time.thread_time() - cpu
        waited += time.perf_counter() - wall
        yield result
        del result  # The next read can then use its memory, which is still in cache.
        if waited - worked > max(worked / 2, _NOTABLE_WAIT_SECONDS):
            yield from map_ahead(read, remaining, threads)
