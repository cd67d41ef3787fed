"""A check around each change to storage, by which a task that is no longer wanted is kept from making it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

# Given the URL that is about to change. It raises to prevent that.
Fence = Callable[[str], AbstractContextManager[object]]

_fence: ContextVar[Fence] = ContextVar("fence", default=nullcontext)


@contextmanager
def fenced_by(fence: Fence) -> Iterator[None]:
    """Put this fence around the changes of this thread, and of those that run in a copy of its context."""
    token = _fence.set(fence)
    try:
        yield
    finally:
        _fence.reset(token)


def changing(url: str) -> AbstractContextManager[object]:
    """The context to enter around a change to this URL. It raises if the task is no longer wanted."""
    return _fence.get()(url)
