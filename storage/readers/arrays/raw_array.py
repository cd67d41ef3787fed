"""What an array format provides: arrays as stored, and containers of named ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.layout import Layout
from tileknn.storage.readers.values.numerals import PLAIN, Notation
from tileknn.storage.rows import Array, ranges
from tileknn.storage.sparse_rows import FeatureRows
from tileknn.storage.store.chunks import TEXT_BYTES
from tileknn.storage.wording import list_some, suggestion

BATCH_BYTES = 2**24  # Larger batches are no faster.


class RawArray(ABC):
    """An array of any rank and dtype, read from its first row to its last."""

    name: str  # For messages; free of credentials.
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    masked: bool = False  # Whether batches are masked arrays, with the missing values masked.
    class_names: tuple[str, ...] | None = None
    untyped: bool = False  # As in `Layout`.
    notation: Notation = PLAIN  # How its texts spell numbers.
    dimensions: tuple[str, ...] | None = None  # The names of its axes.
    column_names: Sequence[str] | None = None  # Those of a flattened row's values.
    held_bytes: int = 0  # What it keeps between batches.

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def item_bytes(self) -> int:
        return self.dtype.itemsize + (TEXT_BYTES if self.dtype.kind in "OT" else 0)

    @property
    def row_bytes(self) -> int:
        return max(1, self.width * self.item_bytes)

    @property
    def least_memory(self) -> int:
        return 4 * self.row_bytes + self.held_bytes

    @abstractmethod
    def batches(self, memory: int) -> Iterator[Array]:
        """Yield consecutive rows, within `memory` even while the caller still holds the batch before."""

    def whole(self) -> Array:
        """All the rows at once, for an array that is known to be small."""
        batches = list(self.batches(self.least_memory + BATCH_BYTES)) or [np.empty(self.shape, self.dtype)]
        join: Callable[..., Array] = np.ma.concatenate if self.masked else np.concatenate
        return join(batches)

    def in_place(self, memory: int) -> FeatureRows | None:
        """The flattened rows, if they can be read by range as they are."""
        return None

    def cuts(self, rows: int) -> list[int]:
        """The rows at which reading can begin, about `rows` apart. Empty if it can begin only at row 0."""
        return []

    def between(self, start: int, stop: int) -> "RawArray":
        """A copy that pickles, whose batches hold only these rows. Only an array with `cuts` is asked."""
        raise NotImplementedError

    def place(self, row: int) -> str:
        return f"{self.name}, row {row}"

    def batch_rows(self, memory: int) -> int:
        return max(1, min(memory // 4, BATCH_BYTES) // self.row_bytes)


class Container:
    """A file or store of arrays, which are found by path. A file of one array holds it at the empty path.
    One that opens its arrays only when they are wanted gives its own `shapes` and `array`."""

    def __init__(self, name: str, arrays: Mapping[str, RawArray] = {}, main: str | None = None) -> None:
        self.name, self.arrays = name, arrays
        self.main = main  # The features, where the format says which they are.

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: array.shape for path, array in self.arrays.items()}

    def array(self, path: str) -> RawArray | None:
        return self.arrays.get(path)

    def role(self, path: str) -> RawArray | None:
        """The array at `path` as labels, ids or the like, for which a count of days stands for a date."""
        return self.array(path)

    def obs_names(self, path: str) -> RawArray | None:
        """The names of the rows of the array at `path`, if anndata has given them any."""
        return None

    def features(self, path: str, like: Layout | None) -> RawArray:
        """The array at `path`, with the names of its columns, and its axes in the order of `like`'s."""
        return self.named(path)

    def listing(self) -> str:
        listed = {path: f"{path} ({describe_shape(shape)})" for path, shape in self.shapes().items()}
        return "one array, without a name" if list(listed) == [""] else list_some(listed.values())

    def named(self, path: str) -> RawArray:
        array = self.array(path)
        if array is None:
            raise InputError(
                f"{self.name} holds no array '{path}'.{suggestion(path, self.shapes())} "
                f"It holds: {self.listing()}."
            )
        return array


class SingleArray(Container):
    """A file, or a Python object, that is one array."""

    def __init__(self, array: RawArray) -> None:
        super().__init__(array.name, {"": array}, main="")


class RowCursor:
    """A position in an array, from which its rows are taken in runs of any length, whatever its batches."""

    def __init__(self, array: RawArray, memory: int) -> None:
        self.batches = array.batches(memory)
        self._join = np.ma.concatenate if array.masked else np.concatenate
        self._rest: Array = np.empty((0, *array.shape[1:]), array.dtype)

    def take(self, count: int) -> Array:
        earlier = []
        while count > len(self._rest):
            if len(self._rest):
                # A view would keep a third batch alive.
                earlier.append(self._rest.copy())
                count -= len(self._rest)
            self._rest = next(self.batches)
        last, self._rest = self._rest[:count], self._rest[count:]
        return self._join([*earlier, last]) if earlier else last


@contextmanager
def row_cursors(arrays: Iterable[RawArray], spare: int) -> Iterator[list[RowCursor]]:
    """Give a cursor for each array, with `spare` bytes beyond its least. All rows must be taken."""
    yield (cursors := [RowCursor(array, array.least_memory + spare) for array in arrays])
    if any(True for cursor in cursors for _ in cursor.batches):  # This closes their files.
        raise AssertionError("rows were left unread")


@dataclass
class DerivedArray(RawArray):
    """An array whose rows are computed from the same rows of stored ones."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stored: Sequence[RawArray]
    derive: Callable[..., Array]  # Takes a batch's first row number, and that batch of each stored array.
    masked: bool = False
    held_bytes: int = 0

    @property
    def least_memory(self) -> int:
        return sum(array.least_memory for array in self.stored) + super().least_memory

    def batches(self, memory: int) -> Iterator[Array]:
        spare = (memory - self.least_memory) // (len(self.stored) + 2)
        step = min(array.batch_rows(spare) for array in (self, *self.stored))
        with row_cursors(self.stored, spare) as cursors:
            for start, stop in ranges(0, self.shape[0], step):
                yield self.derive(start, *(cursor.take(stop - start) for cursor in cursors))

    def cuts(self, rows: int) -> list[int]:
        return self.stored[0].cuts(rows) if len(self.stored) == 1 else []

    def between(self, start: int, stop: int) -> RawArray:
        stored = [array.between(start, stop) for array in self.stored]
        return replace(self, shape=(stop - start, *self.shape[1:]), stored=stored)


class TooLittleMemoryError(InputError):
    """A source cannot be read within the memory. `least` and `allowed` are values of `Request.memory`."""

    def __init__(self, name: str, least: int, allowed: int, remedy: str | None = None) -> None:
        """`remedy` says how to save it instead, if it is something that is only read whole."""
        cause = "can only be read whole, and is" if remedy else "is stored in chunks or rows"
        self.fault = f"{name} {cause} too large for the memory ceiling"
        self.advice = remedy or "save it in smaller chunks if it has any"
        super().__init__(
            f"{self.fault}: reading it takes at least {_describe_bytes(least)}, and `--memory` leaves "
            f"{_describe_bytes(allowed)} for reading. Raise `--memory`, or {self.advice}."
        )
        self.name, self.least, self.allowed, self.remedy = name, least, allowed, remedy

    def __reduce__(self) -> tuple[type, tuple[str, int, int, str | None]]:
        return type(self), (self.name, self.least, self.allowed, self.remedy)


def check_memory(array: RawArray, memory: int, besides: int) -> None:
    """Refuse an array that cannot be read while `besides` bytes of the memory are taken."""
    if array.least_memory + besides > memory:
        raise TooLittleMemoryError(array.name, array.least_memory + besides, memory)


def check_room(subject: str, needed: int, memory: int, remedy: str) -> None:
    """Refuse what a library reads only whole, if that takes more than the memory."""
    if needed > memory:
        raise TooLittleMemoryError(subject, needed, memory, remedy)


def describe_shape(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{length:,}" for length in shape) or "one value"


def _describe_bytes(count: int) -> str:
    return f"{math.ceil(count / 10**6):,} MB" if count >= 10**6 else f"{count:,} bytes"
