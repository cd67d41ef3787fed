"""Files and folders in an object store, or in any other that fsspec has a driver for."""

from __future__ import annotations

import errno
import functools
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar, cast

from tileknn.errors import InputError
from tileknn.storage.location.entry import FileEntry, Kind
from tileknn.storage.location.ranged_file import open_by_ranges
from tileknn.storage.location.retries import redact, with_retries
from tileknn.storage.prefetch import map_ahead

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class RemotePath:
    """A URL that is reached by way of fsspec. The methods of `Location` say what these promise."""

    url: str
    options: Mapping[str, Any]

    def __str__(self) -> str:
        return redact(self.url)

    def filesystem(self) -> tuple[AbstractFileSystem, str]:
        from fsspec.core import url_to_fs

        try:
            filesystem, path = url_to_fs(self.url, **{**self.options, "use_listings_cache": False})
        except (ImportError, ValueError) as error:
            raise InputError(
                f"{self}: cannot open this kind of URL ({redact(str(error))}). "
                "Install its fsspec driver; for s3:// that is tileknn's `s3` extra."
            ) from None
        return filesystem, path

    def remotely(self, action: Callable[[AbstractFileSystem, str], T]) -> T:
        """Run `action(filesystem, path)`, again after a passing failure."""
        return with_retries(functools.partial(action, *self.filesystem()), self)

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
        return bytes(self._call("cat_file", start=start or None, end=stop))

    def create(self) -> BinaryIO:
        return cast(BinaryIO, self._call("open", "wb", block_size=2**24))

    def write(self, *buffers: bytes | memoryview) -> None:
        self._call("pipe_file", b"".join(buffers))

    def write_if(self, content: bytes, stamp: str | None) -> bool:
        def put(filesystem: AbstractFileSystem, path: str) -> int | None:
            """Write, and return the number of an error that no retry would mend, if there is one."""
            unchanged = {"IfMatch": stamp} if "s3" in filesystem.protocol else {}
            try:
                filesystem.pipe_file(path, content, **({"mode": "create"} if stamp is None else unchanged))
            except OSError as error:
                if isinstance(error, FileExistsError) or (stamp and isinstance(error, FileNotFoundError)):
                    return errno.EINVAL
                if error.errno not in (errno.EINVAL, errno.ENOSYS):  # s3fs's for HTTP's 412 and 501.
                    raise
                return error.errno
            return None

        refusal = self.remotely(put)
        if refusal == errno.ENOSYS:
            raise NotImplementedError("conditional writes")
        with suppress(FileNotFoundError):  # A first try may have got through, and only its answer been lost.
            return refusal is None or self.read(0, None) == content
        return False

    def copy_to(self, target: str) -> None:
        self._call("cp_file", replace(self, url=target).filesystem()[1])

    def remove_file(self) -> None:
        # fsspec's `rm` would take `[`, `*` and `?` for wildcards.
        with suppress(FileNotFoundError):
            self._call("rm_file")

    def remove_if(self, stamp: str) -> None:
        def delete(filesystem: AbstractFileSystem, path: str) -> None:
            if "s3" in filesystem.protocol:
                bucket, key, _ = filesystem.split_path(path)
                try:
                    filesystem.call_s3("delete_object", Bucket=bucket, Key=key, IfMatch=stamp)
                    return
                except OSError as error:
                    if error.errno == errno.EINVAL:
                        return
                    if error.errno != errno.ENOSYS:
                        raise
            filesystem.rm_file(path)

        self.remotely(delete)

    def remove(self) -> None:
        files = [replace(self, url=f"{self.url}/{one.name}") if one.name else self for one in self.files()]
        list(map_ahead(RemotePath.remove_file, files, threads=8))


def _entry(details: Mapping[str, Any], name: str) -> FileEntry:
    tag = details.get("ETag") or details.get("etag")
    if tag:
        return FileEntry(name, details["size"] or 0, str(tag), is_tagged=True)
    times = ("mtime", "LastModified", "last_modified", "modify", "modificationTime", "created")
    return FileEntry(name, details["size"] or 0, str(next(filter(None, map(details.get, times)), "")))
