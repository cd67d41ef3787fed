"""What tasks have in common is pickled once, kept on the scheduler, and fetched once by each worker."""

import io
import pickle
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import cloudpickle

# Anything smaller travels with each task.
_SHARED_BYTES = 2**14
_PLAIN = (int, float, type(None), FunctionType)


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


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles an object that is on the scheduler as its name."""

    names: dict[int, str | None]  # By the object's id.

    def persistent_id(self, value: Any) -> str | None:
        return self.names.get(id(value))


def _arguments(values: Iterable[Any]) -> Iterator[Any]:
    """The objects that are worth sharing among these values, and within their partials and methods."""
    for value in values:
        if type(value) is partial:
            yield from _arguments([value.func, *value.args, *value.keywords.values()])
        elif not isinstance(value, _PLAIN):
            yield value.__self__ if isinstance(value, MethodType) else value


class SharedState:
    """Packs tasks on the client. An argument is shared from the second task that has that very object, and is
    forgotten with the last."""

    def __init__(self, store: Callable[[str, bytes | None], None]) -> None:
        self._store = store
        self._seen: dict[int, _Seen] = {}
        self._unused: set[_Seen] = set()

    def pack(self, *values: Any) -> Packed:
        uses = list(map(self._use, _arguments(values)))
        packer = _Packer(content := io.BytesIO())
        packer.names = {id(seen.value): seen.name for seen in uses}
        packer.dump(values)
        return Packed(content.getvalue(), uses)

    def _use(self, value: Any) -> _Seen:
        if (seen := self._seen.get(id(value))) is None:
            seen = self._seen[id(value)] = _Seen(value)
        elif not seen.is_measured:
            seen.is_measured = True
            if len(content := cloudpickle.dumps(value)) >= _SHARED_BYTES:
                self._store(name := uuid.uuid4().hex, content)
                seen.name = name
        seen.users += 1
        self._unused.discard(seen)
        return seen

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


class _Unpacker(pickle.Unpickler):
    def __init__(self, content: bytes, fetch: Callable[[str], bytes]) -> None:
        super().__init__(io.BytesIO(content))
        self._fetch, self.used = fetch, dict[str, Any]()

    def persistent_load(self, name: str) -> Any:
        holder = next((one for one in (self.used, *_recent) if name in one), None)
        self.used[name] = pickle.loads(self._fetch(name)) if holder is None else holder[name]
        return self.used[name]


def unpack(content: bytes, fetch: Callable[[str], bytes], threads: int) -> list[Any]:
    """Unpack a task on a worker, which remembers only the arguments of its last `threads` tasks."""
    with _lock:
        values = list((unpacker := _Unpacker(content, fetch)).load())
        _recent.append(unpacker.used)
        while len(_recent) > threads:
            _recent.popleft()
    return values
