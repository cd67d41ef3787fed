"""Arrays that are read by row range, wherever they live."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Rows(Protocol):
    """An array read a range of rows at a time. Text has dtype `object` and holds `str`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def chunk_rows(self) -> int:
        """The rows of a chunk. Reads that start and stop at multiples of this waste nothing."""

    @property
    def read_overhead(self) -> int:
        """An upper bound on the bytes that one read needs besides its result."""

    def read(self, start: int, stop: int) -> Array:
        """Rows `start` to `stop`: C-contiguous, in native byte order, and not to be written to."""


# Given an open file's descriptor, offsets, a target and edges, it fills the target's bytes between each two
# edges from that offset on, without the GIL. It returns whether all were filled.
StretchReader = Callable[[int, Array, Array, Array], bool]


@runtime_checkable
class RunRows(Rows, Protocol):
    """An array of numbers of which a few rows can be had without their whole chunks."""

    def read_runs(self, runs: Array, reader: StretchReader | None = None) -> Array:
        """The rows of each (start, stop), one after another. No checksum vouches for them. A `reader`
        speeds up many runs of local files."""


class WritableRows(Rows, Protocol):
    """An array that is filled a range of rows at a time."""

    def write(self, start: int, values: Array) -> str:
        """Write whole chunks from row `start` on. Returns a digest of what was stored."""

    def stored_digest(self, start: int, stop: int) -> str:
        """What `write` returned for these rows, if they are still whole."""


@dataclass(frozen=True)
class MemoryRows:
    """A NumPy array as `Rows`."""

    values: Array
    chunk_rows: int = 1
    read_overhead: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype.newbyteorder("=")

    def read(self, start: int, stop: int) -> Array:
        return np.ascontiguousarray(self.values[start:stop], self.dtype)

    def read_runs(self, runs: Array, reader: StretchReader | None = None) -> Array:
        pieces = [self.read(*run) for run in runs.tolist()]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def write(self, start: int, values: Array) -> str:
        self.values[start : start + len(values)] = values
        return ""

    def stored_digest(self, start: int, stop: int) -> str:
        return ""


class WrappedRows:
    """A base for arrays that are read by way of another. They begin with its shape, type and chunks."""

    def __init__(self, inner: Rows) -> None:
        self.shape, self.dtype = inner.shape, inner.dtype
        self.chunk_rows, self.read_overhead = inner.chunk_rows, inner.read_overhead


@dataclass(frozen=True)
class ComputedRows:
    """An array whose rows a function works out as they are read."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    compute: Callable[[int, int], Array]
    chunk_rows: int = 1
    read_overhead: int = 0

    def read(self, start: int, stop: int) -> Array:
        return self.compute(start, stop)


class Stacked:
    """Arrays of one kind, one below the other. There is at least one."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *(part.shape[0] for part in parts)])  # Of each part, and the end.
        self.shape, self.dtype = (int(self.starts[-1]), *parts[0].shape[1:]), parts[0].dtype
        self.chunk_rows = max(part.chunk_rows for part in parts)
        self.read_overhead = max(part.read_overhead for part in parts)

    def read(self, start: int, stop: int) -> Array:
        values = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for number in range(self.starts.searchsorted(start, "right") - 1, self.starts.searchsorted(stop)):
            before = int(self.starts[number])
            first, last = max(start, before), min(stop, int(self.starts[number + 1]))
            values[first - start : last - start] = self.parts[number].read(first - before, last - before)
        return values


class SomeColumns(WrappedRows):
    """One column of an array, or a range of them."""

    def __init__(self, whole: Rows, which: int | range) -> None:
        super().__init__(whole)
        self.whole, self.which = whole, which
        self.shape = whole.shape[:1] if isinstance(which, int) else (whole.shape[0], len(which))
        self.read_overhead *= 2

    def read(self, start: int, stop: int) -> Array:
        parts = (
            self.whole.read(*part).take(self.which, 1)
            for part in ranges(start, stop, max(self.chunk_rows, 2**10))
        )
        return np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *parts])


def are_written(arrays: Iterable[WritableRows], start: int, stop: int) -> bool:
    """Whether an earlier run has left these rows of each, whole."""
    return all(one.stored_digest(*chunk) for one in arrays for chunk in ranges(start, stop, one.chunk_rows))


def take(rows: Rows, positions: Array) -> Array:
    """The rows at `positions` (of any shape), with one chunk in memory at a time."""
    if isinstance(rows, MemoryRows):
        return rows.values[positions].astype(rows.dtype, copy=False)
    if rows.shape[0] <= max(rows.chunk_rows, positions.size // 2):  # Then the result is the larger.
        return rows.read(0, rows.shape[0]).take(positions, axis=0)
    if (own := getattr(rows, "take", None)) is not None:  # It has less to check for all than for each chunk.
        return np.asarray(own(positions))
    flat = positions.ravel()
    found = np.empty((len(flat), *rows.shape[1:]), rows.dtype)
    chunks = flat // rows.chunk_rows
    narrow = np.min_scalar_type(rows.shape[0] // rows.chunk_rows)  # NumPy sorts up to 16 bits by counting.
    order = np.argsort(chunks.astype(narrow), kind="stable" if narrow.itemsize <= 2 else None)
    for members in np.split(order, np.flatnonzero(np.diff(chunks[order])) + 1):
        if len(members):
            start = int(chunks[members[0]]) * rows.chunk_rows
            found[members] = _of_chunk(rows, start, flat[members] - start)
    return found.reshape(*positions.shape, *rows.shape[1:])


def _of_chunk(rows: Rows, start: int, places: Array) -> Array:
    if rows.dtype == object and places.size and (pick := getattr(rows, "pick_texts", None)) is not None:
        return np.asarray(pick(start, places))
    return np.asarray(rows.read(start, min(start + rows.chunk_rows, rows.shape[0]))[places])


def slices(array: Rows, step: int, rows: tuple[int, int] | None = None) -> Iterator[Array]:
    """An array, or a range of its `rows`, in slices of any size, with each of its chunks read once."""
    first, end = rows or (0, array.shape[0])
    held, held_stop = np.empty((0, *array.shape[1:]), array.dtype), first
    for start in range(first, end, step):
        if (stop := min(start + step, end)) > held_stop:
            chunk_stop = min(end, stop + -stop % array.chunk_rows)
            fresh = array.read(held_stop, chunk_stop)
            held, held_stop = np.concatenate([held, fresh]) if len(held) else fresh, chunk_stop
        yield held[: stop - start]
        held = held[stop - start :]


def ranges(start: int, stop: int, step: int) -> list[tuple[int, int]]:
    """Cut a range of rows at the multiples of `step`."""
    cuts = [start, *range(start // step * step + step, stop, step), stop]
    return [(first, last) for first, last in pairwise(cuts) if first < last]


def runs_of(positions: Array) -> Array:
    """The (start, stop) of each run of consecutive positions. There must be at least one position."""
    gaps = np.diff(positions) != 1
    return np.column_stack([positions[np.append(True, gaps)], positions[np.append(gaps, True)] + 1])


def power_of_two_below(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)
