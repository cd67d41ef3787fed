"""What tasks have in common is pickled once, kept on the scheduler, and fetched once by each worker."""

import pickle
import threading
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import cloudpickle

# Anything smaller travels with each task.
_SHARED_BYTES = 2**14
_PLAIN = (int, float, type(None), FunctionType)


class _Named(NamedTuple):
    """Stands for an object on the scheduler."""

    name: str


class _Call(NamedTuple):
    """Stands for a `partial`, some of whose arguments may be shared."""

    function: Any
    arguments: list[Any]
    keywords: dict[str, Any]


@dataclass(eq=False)
class _Seen:
    value: Any  # Held, so that no other object can get its id.
    users: int = 0
    name: str | None = None
    is_measured: bool = False


class Packed(NamedTuple):
    """A pickled task, and the arguments that must be remembered until it ends."""

    content: bytes
    uses: list[_Seen]


class SharedState:
    """Packs tasks on the client. An argument is shared from the second task that has that very object, and is
    forgotten with the last."""

    def __init__(self, store: Callable[[str, bytes | None], None]) -> None:
        self._store = store
        self._seen: dict[int, _Seen] = {}
        self._unused: set[_Seen] = set()

    def pack(self, *values: Any) -> Packed:
        uses: list[_Seen] = []
        return Packed(cloudpickle.dumps([self._stand_in(value, uses) for value in values]), uses)

    def _stand_in(self, value: Any, uses: list[_Seen]) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if type(value) is partial:
            return _Call(
                self._stand_in(value.func, uses),
                [self._stand_in(one, uses) for one in value.args],
                {name: self._stand_in(one, uses) for name, one in value.keywords.items()},
            )
        if isinstance(value, MethodType):
            return _Call(value.__func__, [self._stand_in(value.__self__, uses)], {})
        if (seen := self._seen.get(id(value))) is None:
            seen = self._seen[id(value)] = _Seen(value)
        elif not seen.is_measured:
            seen.is_measured = True
            if len(content := cloudpickle.dumps(value)) >= _SHARED_BYTES:
                self._store(name := uuid.uuid4().hex, content)
                seen.name = name
        seen.users += 1
        self._unused.discard(seen)
        uses.append(seen)
        return value if seen.name is None else _Named(seen.name)

    def release(self, packed: Packed) -> None:
        for seen in packed.uses:
            seen.users -= 1
            if not seen.users:
                self._unused.add(seen)

    def forget_unused(self) -> None:
        """Drop the arguments that no task uses. Call it after packing the next tasks, which may need them."""
        while self._unused:
            seen = self._unused.pop()
            del self._seen[id(seen.value)]
            if seen.name is not None:
                self._store(seen.name, None)


_lock = threading.Lock()
_recent: deque[dict[str, Any]] = deque()  # What a worker's latest tasks used, by name.


def unpack(content: bytes, fetch: Callable[[str], bytes], threads: int) -> list[Any]:
    """Unpack a task on a worker, which remembers only the arguments of its last `threads` tasks."""
    values, used = pickle.loads(content), dict[str, Any]()
    with _lock:
        values = [_restored(value, used, fetch) for value in values]
        _recent.append(used)
        while len(_recent) > threads:
            _recent.popleft()
    return values


def _restored(value: Any, used: dict[str, Any], fetch: Callable[[str], bytes]) -> Any:
    if isinstance(value, _Call):
        restore = partial(_restored, used=used, fetch=fetch)
        keywords = {name: restore(one) for name, one in value.keywords.items()}
        return partial(restore(value.function), *map(restore, value.arguments), **keywords)
    if not isinstance(value, _Named):
        return value
    holder = next((one for one in (used, *_recent) if value.name in one), None)
    used[value.name] = pickle.loads(fetch(value.name)) if holder is None else holder[value.name]
    return used[value.name]
