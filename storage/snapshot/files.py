"""The files behind an input: what identifies their content, and whether they are still as they were."""

import functools
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import xxhash

from tileknn.errors import InputChangedError, RefusedError
from tileknn.storage.location import FileEntry, Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.snapshot.index import DigestIndex
from tileknn.storage.snapshot.remote import LARGEST_READ, remote_digest
from tileknn.storage.store.manifest import digest_of

# Beyond this another program's Zarr store is too large to read twice, and is known by its stamps.
_LARGEST_HASHED_STORE = 2**30
_SMALL_BYTES = 2**25  # Quicker to read than to remember.
_OPENING_BYTES = 2**14  # What opening a file costs, in bytes read.
_SEGMENT_BYTES, _BUFFER_BYTES = 2**26, 2**18  # Segments are hashed side by side.
_THREADS = min(4, os.cpu_count() or 1)


class Files:
    """A file, or the files of another program's Zarr store, as they were when this was made."""

    def __init__(self, location: Location, *, is_folder: bool, hold: bool = False) -> None:
        """List them. With `hold`, a file on the web is not fetched anew each time that it is opened."""
        self.location, self._is_folder = location, is_folder
        try:
            self.entries = self._list(hold=hold)
        except RefusedError:  # A store that may be read but not listed is known by its rows.
            if not is_folder:
                raise
            self.entries = []
        self.digest: str | None = None  # Until `identify` finds it.

    def _list(self, *, hold: bool = False) -> list[FileEntry]:
        try:
            if not self._is_folder:
                return [self.location.hold() if hold else self.location.entry()]
            return [] if self.location.is_web else list(self.location.files())
        except (FileNotFoundError, NotADirectoryError):
            raise InputChangedError(self.location) from None

    @property
    def has_stamps(self) -> bool:
        """Whether a change would show without reading. A server's time, in whole seconds, will only do
        for a store, which may be too large for anything better."""
        if self.location.is_local or not self.entries:
            return bool(self.entries)
        if self.location.is_web and self.cost > LARGEST_READ and not self.entries[0].changed_ns:
            return False  # Its ETag would be all that it is known by.
        return all(entry.is_tagged or (entry.stamp and self._is_folder) for entry in self.entries)

    @property
    def cost(self) -> int:
        return _cost(self.entries)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle it without the listing, which may be long."""
        return vars(self) | {"is_hashed": self.is_hashed, "entries": []}

    @functools.cached_property
    def is_hashed(self) -> bool:
        """Whether the digest is of the bytes rather than the stamps, so that a `touch` can be told from a
        change."""
        if not self.location.is_local:
            return all(entry.is_tagged for entry in self.entries)
        return not (self._is_folder and self.cost > _LARGEST_HASHED_STORE)

    @property
    def may_be_remembered(self) -> bool:
        """Whether its stamps can stand for its content in a later job. Without a change time they cannot:
        a copy keeps the time of writing."""
        return not self.is_hashed or all(entry.changed_ns for entry in self.entries)

    def etag_digest(self) -> str | None:
        """What release 0.2.0 knew these files by, where that was their ETags."""
        if not self.entries or not all(entry.is_tagged for entry in self.entries):
            return self.digest
        url = str(self.location) if self.location.is_web else None
        return digest_of([url, [entry[:3] for entry in self.entries]])

    def confirm(self, *, just_read: bool) -> None:
        """Raise unless the content is still the same. If it was `just_read`, it must not have been written
        at all, since it may have been something else in between."""
        if (now := self._list()) == self.entries:
            return
        if _write_stamps(now) != _write_stamps(self.entries) and (just_read or not self.is_hashed):
            raise InputChangedError(self.location)
        if self.is_hashed and self.digest is not None and _hash([(self.location, now)]) != [self.digest]:
            raise InputChangedError(self.location)
        self.entries = now


def _cost(entries: Iterable[FileEntry]) -> int:
    return sum(entry.size + _OPENING_BYTES for entry in entries)


def _write_stamps(entries: Iterable[FileEntry]) -> list[tuple[object, ...]]:
    """The fields of the entries that a write changes, and `chmod` and `cp -p` do not. Beside an ETag that
    need not follow the bytes, the time counts too."""
    return [
        (
            entry.name,
            entry.size,
            entry.stamp,
            entry.is_tagged and not entry.has_digest_tag and entry.changed_ns,
        )
        for entry in entries
    ]


def is_large(inputs: Iterable[Files]) -> bool:
    """Whether these files are so large that remembering something of them beats reading them again."""
    return sum(files.cost for files in inputs) > _SMALL_BYTES


def recall(inputs: Sequence[Files]) -> DigestIndex | None:
    """Set the `digest` of the inputs that need no reading for it. Returns the index, if one is of use."""
    index = DigestIndex() if is_large(files for files in inputs if files.is_hashed) else None
    for files in inputs:
        if files.digest is None and not files.is_hashed:
            files.digest = digest_of([str(files.location), [entry[:3] for entry in files.entries]])
        elif files.digest is None and index is not None and files.may_be_remembered:
            files.digest = index.get(files.location, digest_of(files.entries))
    return index


def identify(inputs: Sequence[Files], *, remember: bool) -> None:
    """Set the `digest` of each input. With `remember`, the index spares later jobs the reading."""
    index = recall(inputs)
    unknown = [files for files in inputs if files.digest is None]
    if index is not None:
        _wait_for_the_clock(entry for files in unknown for entry in files.entries)
    for files, digest in zip(unknown, _hash([(one.location, one.entries) for one in unknown]), strict=True):
        files.digest, before = digest, files.entries
        files.confirm(just_read=True)
        if index is not None and files.entries == before and files.may_be_remembered:
            index.put(files.location, digest_of(before), digest)
    if index is not None and remember:
        index.save()


def _wait_for_the_clock(entries: Iterable[FileEntry]) -> None:
    """Wait for the file system's clock to tick, since a second write within a tick leaves the same stamps."""
    newest = max((entry.changed_ns for entry in entries), default=0)
    tick = 0.02 if newest % 10**9 else 2.0
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))


def _hash(inputs: Sequence[tuple[Location, list[FileEntry]]]) -> list[str]:
    def hash_remote(one: tuple[Location, list[FileEntry]]) -> str:
        try:
            return remote_digest(*one, is_small=_cost(one[1]) <= LARGEST_READ)
        except FileNotFoundError:
            raise InputChangedError(one[0]) from None

    local = iter(_hash_local([one for one in inputs if one[0].is_local]))
    others = [one for one in inputs if not one[0].is_local]
    remote = iter(list(map_ahead(hash_remote, others, _THREADS) if others[1:] else map(hash_remote, others)))
    return [next(local if location.is_local else remote) for location, _ in inputs]


def _hash_local(inputs: Sequence[tuple[Location, list[FileEntry]]]) -> list[str]:
    """The digest of each input's names, sizes and bytes. Large inputs are hashed in segments, on threads."""

    def segments() -> Iterator[tuple[int, Location, int, int]]:
        for number, (location, entries) in enumerate(inputs):
            for entry in entries:
                for start in range(0, entry.size, _SEGMENT_BYTES):
                    file = location / entry.name if entry.name else location
                    yield number, file, start, min(_SEGMENT_BYTES, entry.size - start)

    def hash_segment(segment: tuple[int, Location, int, int]) -> tuple[int, bytes]:
        number, location, start, left = segment
        digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(min(left, _BUFFER_BYTES)))
        try:
            with open(location.url, "rb", buffering=0) as file:
                file.seek(start)
                while count := file.readinto(buffer[:left]):
                    digest.update(buffer[:count])
                    left -= count
        except FileNotFoundError:
            raise InputChangedError(inputs[number][0]) from None
        return number, digest.digest()

    digests = [xxhash.xxh3_128(repr([one[:2] for one in entries]).encode()) for _, entries in inputs]
    is_long = sum(entry.size for _, entries in inputs for entry in entries) > _SMALL_BYTES
    hashed = map_ahead(hash_segment, segments(), _THREADS) if is_long else map(hash_segment, segments())
    for number, digest in hashed:
        digests[number].update(digest)
    return [digest.hexdigest() for digest in digests]


def format_1_fingerprint(locations: Iterable[Location]) -> tuple[str, bool]:
    """What outputs of format version 1 knew these inputs by, and whether that was their content alone.
    Otherwise it was times, which tell two files apart only together with their paths."""
    by_content = True
    digest = xxhash.xxh3_128()
    for location in locations:
        entries = list(location.files())
        is_small = _cost(entries) <= _SMALL_BYTES
        if is_small and (location.is_local or not all(entry.stamp for entry in entries)):
            for entry in entries:
                digest.update(repr((entry.name, entry.size)).encode())
                digest.update((location / entry.name if entry.name else location).read())
            continue
        stamps, by_content = xxhash.xxh3_128(), False
        for entry in entries:
            stamp = f"{entry.stamp}-{entry.changed_ns}" if location.is_local else entry.stamp
            stamps.update(repr((entry.name, entry.size, stamp)).encode())
        digest.update(stamps.digest())
    return digest.hexdigest(), by_content
