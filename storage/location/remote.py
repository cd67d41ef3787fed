"""Files and folders in an object store, or in any other that fsspec has a driver for."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar, cast

from tileknn.errors import InputError
from tileknn.storage.location.drivers import Driver, driver_for
from tileknn.storage.location.entry import FileEntry, Kind
from tileknn.storage.location.failures import failure_of
from tileknn.storage.location.ranged_file import open_by_ranges
from tileknn.storage.location.retries import redact, with_retries
from tileknn.storage.prefetch import map_ahead

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

_PAST_THE_END = 416


@dataclass(frozen=True, repr=False)
class RemotePath:
    """A URL that is reached by way of fsspec. The methods of `Location` say what these promise."""

    url: str
    options: Mapping[str, Any]

    def __str__(self) -> str:
        return redact(self.url)

    @property
    def _scheme(self) -> str:
        return self.url.partition("://")[0].lower()

    @property
    def _driver(self) -> Driver:
        return driver_for(self._scheme)

    def check_writable(self) -> None:
        if not self._driver.can_write:
            raise InputError(
                f"Cannot write {self}: tileknn writes nothing to {self._scheme}://. Use a path or an "
                "s3:// URL, and copy the output from there."
            )

    def filesystem(self) -> tuple[AbstractFileSystem, str]:
        """The driver's file system, and the path in it. Some drivers connect as they are made."""
        from fsspec.core import url_to_fs

        if not self._driver.can_read:
            raise InputError(
                f"{self}: tileknn does not read {self._scheme}://. Download the files, or mount the server "
                "as a folder."
            )
        try:
            filesystem, path = url_to_fs(self.url, **{**self.options, "use_listings_cache": False})
        except (ImportError, ValueError, TypeError) as error:
            advice = f"Check the URL and its driver's settings, and that {self._driver.install} is installed."
            raise InputError(
                f"{self}: cannot open this kind of URL ({redact(str(error))}). {advice}"
            ) from None
        return filesystem, path

    def remotely(self, action: Callable[[AbstractFileSystem, str], T]) -> T:
        """Run `action(filesystem, path)`, again after a passing failure."""
        return with_retries(lambda: action(*self.filesystem()), self)

    def _conditionally(self, action: Callable[[AbstractFileSystem, str], bool]) -> bool | None:
        """Run one of the driver's conditional requests. None if this store has no such request."""

        def attempt(filesystem: AbstractFileSystem, path: str) -> bool | None:
            with suppress(NotImplementedError):
                return action(filesystem, path)
            return None

        return self.remotely(attempt)

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self.remotely(
            lambda filesystem, path: getattr(filesystem, method)(path, *arguments, **options)
        )

    def kind(self) -> Kind | None:
        # fsspec's own exists() and isdir() answer False to any error.
        try:
            details = self._call("info")
        except FileNotFoundError:
            return None
        return "folder" if details["type"] == "directory" else "file"

    def entry(self) -> FileEntry:
        return _entry(self._call("info"), "")

    def files(self) -> Iterator[FileEntry]:
        if self.kind() != "folder":
            yield self.entry()
            return
        root = self.filesystem()[1]
        listing = self._call("find", detail=True)
        for path, details in sorted(listing.items()):
            if details["type"] == "file" and not path.endswith("/"):
                yield _entry(details, path.removeprefix(root).lstrip("/"))

    def names(self) -> list[str]:
        paths = self._call("ls", detail=False)
        own = self.filesystem()[1].strip("/")  # A file lists itself, and so may a folder's marker.
        return [posixpath.basename(path.rstrip("/")) for path in paths if path.strip("/") != own]

    def open(self) -> BinaryIO:
        return open_by_ranges(self.read, self.entry().size, str(self))

    def read(self, start: int, stop: int | None) -> bytes:
        def get(filesystem: AbstractFileSystem, path: str) -> bytes:
            try:
                return bytes(filesystem.cat_file(path, start=start or None, end=stop))
            except Exception as error:
                if failure_of(error).status != _PAST_THE_END:
                    raise
                return b""

        return self.remotely(get)

    def create(self) -> BinaryIO:
        return cast(BinaryIO, self._call("open", "wb", block_size=2**24))

    def write(self, *buffers: bytes | memoryview) -> None:
        self._call("pipe_file", b"".join(buffers))

    def write_if(self, content: bytes, stamp: str | None) -> bool:
        def put(filesystem: AbstractFileSystem, path: str) -> bool:
            if stamp is None:
                return self._driver.create(filesystem, path, content)
            return self._driver.replace(filesystem, path, content, stamp)

        if (is_written := self._conditionally(put)) is None:
            raise NotImplementedError("conditional writes")
        with suppress(FileNotFoundError):  # A first try may have got through, and only its answer been lost.
            return is_written or self.read(0, None) == content
        return False

    def copy_to(self, target: str, *, is_unseen: bool = False) -> None:
        copy = self._driver.copy_unseen if is_unseen else self._driver.copy
        target_path = replace(self, url=target).remotely(lambda _, path: path)
        self.remotely(lambda filesystem, path: copy(filesystem, path, target_path))

    def cut_off_copies(self) -> None:
        self.remotely(self._driver.cut_off_copies)

    def remove_file(self) -> None:
        # fsspec's `rm` would take `[`, `*` and `?` for wildcards.
        with suppress(FileNotFoundError):
            self._call("rm_file")

    def remove_if(self, stamp: str) -> None:
        if self._conditionally(lambda filesystem, path: self._driver.remove(filesystem, path, stamp)) is None:
            self.remove_file()

    def remove(self) -> None:
        files = [replace(self, url=f"{self.url}/{one.name}") if one.name else self for one in self.files()]
        list(map_ahead(RemotePath.remove_file, files, threads=8))


def _entry(details: Mapping[str, Any], name: str) -> FileEntry:
    tag = details.get("ETag") or details.get("etag")
    if tag:
        written = details.get("LastModified") or details.get("last_modified") or details.get("mtime")
        # A listing may give fractions of a second, which a look at one file does not.
        seconds = int(written.timestamp()) if isinstance(written, datetime) else 0
        return FileEntry(name, details["size"] or 0, str(tag), is_tagged=True, changed_ns=seconds * 10**9)
    times = ("mtime", "LastModified", "last_modified", "modify", "modificationTime", "created")
    return FileEntry(name, details["size"] or 0, str(next(filter(None, map(details.get, times)), "")))
