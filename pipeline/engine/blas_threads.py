"""Holds BLAS to one thread while tasks run, since Dask owns the parallelism.

Some libraries have a limit for each thread, and others one for the process. threadpoolctl lets only the
thread that first set the latter change it again, until that thread ends or leaves its `with`. So the
process's limit is set and restored by a thread that ends at once, and each task then sets its own.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limits: list[Any] = []  # The process's limit, once for each user.


@functools.cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


def _limit() -> Any:
    return _controller().limit(limits=1, user_api="blas")


def _on_own_thread(call: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread within this context. Any number of threads may be in it at once."""
    with _lock:
        _limits.append(_limits[0] if _limits else _on_own_thread(_limit))
    try:
        with _limit():
            yield
    finally:
        with _lock:
            limit = _limits.pop()
            if not _limits:
                _on_own_thread(limit.restore_original_limits)
