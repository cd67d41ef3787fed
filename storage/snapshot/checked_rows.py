"""Rows that are read from another program's store where it lies, and checked after each read."""

import functools
import threading
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import numpy as np
import xxhash

from tileknn.errors import InputChangedError
from tileknn.storage.location import FileEntry, Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.rows import Array, Rows, WrappedRows
from tileknn.storage.snapshot.files import Files, identify

_RELISTING = threading.Lock()


@runtime_checkable
class RowsInFiles(Rows, Protocol):
    """Rows that can name their files."""

    def files(self, start: int, stop: int) -> Iterator[Location]: ...


class _Marks:
    """A store's listing, small enough to travel with each task: sorted hashes of its entries."""

    def __init__(self, files: Files) -> None:
        # Where the bytes can settle a doubt, a new inode or change time is enough to raise one.
        self._fields = len(FileEntry._fields) if files.is_hashed else 3  # Name, size and stamp.
        known = (one for entry in files.entries for one in (entry[: self._fields], entry.name))
        self.hashes = np.sort(np.fromiter(map(_mark, known), np.uint64))

    def has_file(self, root: Location, file: Location) -> bool:
        """Whether a file is as it was listed, or still absent."""
        name = file.relative_to(root)
        try:
            return self._has(file.entry()._replace(name=name)[: self._fields])
        except (FileNotFoundError, NotADirectoryError):
            return not self._has(name)

    def _has(self, what: object) -> bool:
        mark = np.uint64(_mark(what))
        return bool(self.hashes[min(int(np.searchsorted(self.hashes, mark)), len(self.hashes) - 1)] == mark)


def _mark(what: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(what).encode())


@functools.lru_cache(maxsize=4)
def _later_marks(root: Location, digest: str) -> list[_Marks]:
    """The last listing that this process has found to have this content, if it has had to look."""
    return []


class CheckedRows(WrappedRows):
    """Rows whose every read raises, unless the files that it read are still those of the snapshot."""

    def __init__(self, rows: RowsInFiles, files: Files) -> None:
        super().__init__(rows)
        self._rows, self._files, self._marks = rows, files, _Marks(files)
        self.read_overhead += 2 * self._marks.hashes.nbytes

    def read(self, start: int, stop: int) -> Array:
        later = _later_marks(self._files.location, self._files.digest or "")
        while True:
            marks = later[0] if later else self._marks
            try:
                values = self._rows.read(start, stop)
            except Exception:  # A chunk that is being written looks damaged. A change explains that better.
                if self._are_unchanged(marks, start, stop):
                    raise
            else:
                if self._are_unchanged(marks, start, stop):
                    return values
            with _RELISTING:
                if not later or later[0] is marks:
                    later[:] = [self._list_again(marks)]

    def _are_unchanged(self, marks: _Marks, start: int, stop: int) -> bool:
        root = self._files.location
        has_file, files = functools.partial(marks.has_file, root), self._rows.files(start, stop)
        return all(map(has_file, files) if root.is_local else map_ahead(has_file, files, 8))

    def _list_again(self, stale: _Marks) -> _Marks:
        """List the store again, and raise unless its bytes are the same, as after a `chmod` or a copy."""
        if self._files.is_hashed:
            identify([now := Files(self._files.location, is_folder=True)], remember=False)
            if now.digest == self._files.digest and not np.array_equal(
                (marks := _Marks(now)).hashes, stale.hashes
            ):
                return marks
        raise InputChangedError(self._files.location)
