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


class _HashedListing:
    """A store's listing as sorted hashes of its entries, which is small enough to travel with each task."""

    def __init__(self, files: Files) -> None:
        # Where the bytes can settle a doubt, a new inode or change time is enough to raise one.
        self._fields = len(FileEntry._fields) if files.is_hashed else 3  # Name, size and stamp.
        known = (one for entry in files.entries for one in (entry[: self._fields], entry.name))
        self.hashes = np.sort(np.fromiter(map(_hash, known), np.uint64))

    def has_file(self, root: Location, file: Location) -> bool:
        """Whether a file is as it was listed, or still absent."""
        name = file.relative_to(root)
        try:
            return self._has(file.entry()._replace(name=name)[: self._fields])
        except (FileNotFoundError, NotADirectoryError):
            return not self._has(name)

    def _has(self, what: object) -> bool:
        place = int(self.hashes.searchsorted(hashed := np.uint64(_hash(what))))
        return place < len(self.hashes) and bool(self.hashes[place] == hashed)


def _hash(what: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(what).encode())


@functools.lru_cache(maxsize=4)
def _later_listing(root: Location, digest: str) -> list[_HashedListing]:
    """A cache of one entry for each store: a newer listing that this process has found to have the same
    content."""
    return []


class CheckedRows(WrappedRows):
    """Rows whose every read raises, unless the files that it read are still those of the snapshot."""

    def __init__(self, rows: RowsInFiles, files: Files) -> None:
        super().__init__(rows)
        self._rows, self._files, self._listing = rows, files, _HashedListing(files)
        self.read_overhead += 2 * self._listing.hashes.nbytes

    def read(self, start: int, stop: int) -> Array:
        later = _later_listing(self._files.location, self._files.digest or "")
        while True:
            listing = later[0] if later else self._listing
            try:
                values = self._rows.read(start, stop)
            except Exception:  # A chunk that is being written looks damaged. A change explains that better.
                if self._are_unchanged(listing, start, stop):
                    raise
            else:
                if self._are_unchanged(listing, start, stop):
                    return values
            with _RELISTING:
                if not later or later[0] is listing:
                    later[:] = [self._list_again(listing)]

    def _are_unchanged(self, listing: _HashedListing, start: int, stop: int) -> bool:
        root = self._files.location
        has_file, files = functools.partial(listing.has_file, root), self._rows.files(start, stop)
        return all(map(has_file, files) if root.is_local else map_ahead(has_file, files, 8))

    def _list_again(self, stale: _HashedListing) -> _HashedListing:
        """List the store again, and raise unless its bytes are the same, as after a `chmod` or a copy."""
        if self._files.is_hashed:
            identify([now := Files(self._files.location, is_folder=True)], remember=False)
            listing = _HashedListing(now)
            if now.digest == self._files.digest and not np.array_equal(listing.hashes, stale.hashes):
                return listing
        raise InputChangedError(self._files.location)
