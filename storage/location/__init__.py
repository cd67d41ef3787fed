"""A file or folder, local or behind a URL, and the few things that we do with one.

`Location` is all that other packages see. It hands the work to a `LocalPath`, `RemotePath` or `WebPath`.
"""

from __future__ import annotations

import functools
import hashlib
import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import quote, unquote

from tileknn.errors import RefusedError
from tileknn.storage.location import systems
from tileknn.storage.location.entry import FileEntry
from tileknn.storage.location.fence import changing
from tileknn.storage.location.local import PARTIAL_SUFFIX, LocalPath
from tileknn.storage.location.remote import RemotePath
from tileknn.storage.location.retries import redact, with_retries

if TYPE_CHECKING:
    from tileknn.storage.location.web import Held, WebPath

__all__ = ["PARTIAL_SUFFIX", "FileEntry", "Location", "redact", "with_retries"]

_READ_AT_ONCE = 2**22


@functools.lru_cache(maxsize=256)
def _proven_tags(url: str) -> list[tuple[int, str]]:
    """A cache of one entry for each URL: the size and the ETag that were last found to be its MD5."""
    return []


@dataclass(frozen=True, repr=False)
class Location:
    """An absolute path, with forward slashes on every system, or a URL. It prints without credentials, and
    pickles for workers."""

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)  # For fsspec's driver.
    _held: list[Held] = field(default_factory=list, init=False, compare=False)  # At most one: see `hold`.

    def __reduce__(self) -> tuple[Any, ...]:
        return Location, (self.url, self.options)

    @staticmethod
    def of(path: str | os.PathLike[str] | Location) -> Location:
        if isinstance(path, Location):
            return path
        text = os.fspath(path).removeprefix("file://")
        if systems.is_path(text):
            return Location(systems.absolute(text))
        typed = Location(text)
        # A space would end the query string for `redact`.
        return Location(typed._path.rstrip("/") + typed._query.replace(" ", "%20"))

    def __str__(self) -> str:
        return redact(self.url)

    __repr__ = __str__

    def __truediv__(self, name: str) -> Location:
        folder = self.url.removesuffix("/") if self.is_local else self._path  # Only a root ends in one.
        return self._at(f"{folder}/{quote(name) if self.is_web else name}")

    @property
    def _path(self) -> str:
        """The URL without its query string."""
        return self.url.partition("?")[0] if self.is_web else self.url

    @property
    def _query(self) -> str:
        return self.url[len(self._path) :]

    def _at(self, path: str) -> Location:
        """The location at another path, with this one's query string, which may be a whole folder's token."""
        return Location(path + self._query if "://" in path else path, self.options)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_web(self) -> bool:
        """Whether it is on a web server, which has files but no listing of a folder that could be trusted."""
        return self.url.lower().startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        name = os.path.basename(str(self))
        return unquote(name) if self.is_web else name

    @property
    def parent(self) -> Location:
        return self._at(os.path.dirname(self.url) if self.is_local else posixpath.dirname(self._path))

    def ancestors(self) -> Iterator[Location]:
        """The folders above this, nearest first, up to the disk's root or the URL's host."""
        location = self
        while location.parent != location and location.parent.is_local == self.is_local:
            yield (location := location.parent)

    def relative_to(self, ancestor: Location) -> str:
        """The names that lead here from there, with forward slashes."""
        names = self._path[len(ancestor._path) :].lstrip("/")
        return unquote(names) if self.is_web else names

    def contains(self, other: Location) -> bool:
        """Whether `other` is this location or lies below it, links followed."""
        mine, theirs = (one.resolved().url.removesuffix("/").split("/") for one in (self, other))
        start = theirs[: len(mine)]
        return start == mine or (self.is_local and systems.are_spellings("/".join(start), "/".join(mine)))

    def resolved(self) -> Location:
        """This location with its symbolic links followed."""
        return Location.of(os.path.realpath(self.url)) if self.is_local else self

    @property
    def folded(self) -> str:
        """The URL, in a form that is equal for all names that may mean one file, even before it exists."""
        return systems.folded(self.url) if self.is_local else self.url

    @property
    def _backend(self) -> LocalPath | RemotePath | WebPath:
        if self.is_web:
            from tileknn.storage.location.web import WebPath  # Other jobs are spared an HTTP client.

            return WebPath(self.url, *self._held)
        return LocalPath(self.url) if self.is_local else RemotePath(self.url, self.options)

    def exists(self) -> bool:
        return self._backend.kind() is not None

    def is_visible(self) -> bool:
        """Whether it exists, for a name that is only a guess. A server's refusal counts as absence."""
        with suppress(RefusedError):
            return self.exists()
        return False

    def is_folder(self) -> bool:
        return self._backend.kind() == "folder"

    def size(self) -> int:
        if not self.is_web:
            return self.entry().size
        with self.open() as file:  # A server need not say.
            return file.seek(0, os.SEEK_END)

    def entry(self) -> FileEntry:
        return self._backend.entry()

    def hold(self) -> FileEntry:
        """Return the entry of a file that is about to be read many times. If it is on the web, this object
        caches a few megabytes of it from now on, so after reading the caller must check that `entry()` is the
        same."""
        if isinstance(backend := self._backend, LocalPath | RemotePath):
            return backend.entry()
        self._held[:] = [backend.hold()]
        return backend.entry_of(self._held[0].first)

    def content_tag(self, entry: FileEntry) -> str:
        """The MD5 of this file's bytes, spelled as S3's ETag. `entry` is what the store has just said of it.
        The file is read, unless that ETag has been seen to be its MD5."""
        proven = _proven_tags(self.url)
        if (entry.size, entry.stamp) in proven:
            return entry.stamp
        digest = hashlib.md5(usedforsecurity=False)
        if entry.size <= _READ_AT_ONCE:
            digest.update(self.read())
        else:
            with self.open() as file:
                while content := file.read(_READ_AT_ONCE):
                    digest.update(content)
        if (tag := f'"{digest.hexdigest()}"') == entry.stamp:
            proven[:] = [(entry.size, tag)]
        return tag

    def files(self) -> Iterator[FileEntry]:
        """This file, or every file below this folder, in a fixed order."""
        yield from self._backend.files()

    def holds_files(self) -> bool:
        """Whether there is a file at or below it. An object store may go on listing an empty folder."""
        try:
            return next(self.files(), None) is not None
        except FileNotFoundError:
            return self.is_local and self.exists()  # A link that leads nowhere.

    def names(self) -> list[str]:
        """The names directly in this folder, sorted; none if it is absent."""
        try:
            return sorted(self._backend.names())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def open(self) -> BinaryIO:
        """Open a seekable binary stream. For a URL, each of its requests is retried by itself."""
        return self._backend.open()

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        return self._backend.read(start, stop)

    def check_writable(self) -> None:
        """Refuse a kind of URL that is only read."""
        self._backend.check_writable()

    def create(self) -> BinaryIO:
        """Open a stream to write to. Unlike `write`, it may leave half a file."""
        with changing(self.url):
            return self._backend.create()

    def write(self, *buffers: bytes | memoryview) -> None:
        """Write the whole file or nothing. Local folders are never made here, so that a writer that
        outlives its run cannot bring a removed workspace back."""
        with changing(self.url):
            self._backend.write(*buffers)

    def write_if(self, content: bytes, stamp: str | None) -> bool:
        """Write the file only if it is absent (None), or in an object store only if it still has this stamp.
        Raises `NotImplementedError` where the store cannot look and write in one step."""
        return self._backend.write_if(content, stamp)

    def copy_to(self, target: Location, *, is_unseen: bool = False) -> None:
        """Copy this file within its store, whole or not at all. A disk shares the content if it can.
        If the target `is_unseen` by any reader, a copy that is cut short may leave it empty."""
        with changing(target.url):
            if isinstance(backend := self._backend, RemotePath):
                backend.copy_to(target.url, is_unseen=is_unseen)
            else:
                backend.copy_to(target.url)

    def cut_off_copies(self) -> None:
        """Make any copy to this file fail that a frozen run has begun. Its source must have been removed."""
        if isinstance(backend := self._backend, RemotePath):
            backend.cut_off_copies()

    def move_to(self, target: Location) -> None:
        """Rename this file or folder of a disk, in one step. A file replaces one that is there."""
        systems.patiently(os.replace, self.url, target.url)

    def make_folder(self, *, private: bool = False) -> None:
        if self.is_local:
            with changing(self.url):
                os.makedirs(self.url, 0o700 if private else 0o777, exist_ok=True)

    def remove_file(self) -> None:
        with changing(self.url), suppress(FileNotFoundError):
            self._backend.remove_file()

    def remove_if(self, stamp: str) -> None:
        """Remove this file of an object store. On S3 and Azure, only if it still has this stamp."""
        with suppress(FileNotFoundError):
            RemotePath(self.url, self.options).remove_if(stamp)

    def remove(self) -> None:
        """Remove this file or folder, if it is there. The caller must know that it is ours."""
        with changing(self.url), suppress(FileNotFoundError):
            self._backend.remove()
