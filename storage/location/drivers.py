"""What each kind of remote store can do, and how its fsspec driver is made to do it.

A method raises `NotImplementedError` where the driver, or the server behind it, cannot keep its promise.
"""

from __future__ import annotations

import functools
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tileknn.errors import RunError
from tileknn.storage.location.failures import failure_of

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_CONDITION_FAILED = 412
_COPY_SECONDS = 600.0
_BLOCK_BYTES, _MOST_BLOCKS = 2**24, 50_000


@dataclass(frozen=True)
class Driver:
    """A store of which nothing is known. fsspec's own way to create a file looks first and then writes."""

    can_read: bool = True
    can_write: bool = True
    install = "its fsspec driver"

    def create(self, filesystem: AbstractFileSystem, path: str, content: bytes) -> bool:
        """Write a file unless it exists, in one step. Returns whether it was written."""
        raise NotImplementedError

    def replace(self, filesystem: AbstractFileSystem, path: str, content: bytes, tag: str) -> bool:
        """Write a file if it still has this ETag, in one step. Returns whether it was written."""
        raise NotImplementedError

    def remove(self, filesystem: AbstractFileSystem, path: str, tag: str) -> bool:
        """Remove a file if it still has this ETag, in one step. Returns whether it was removed."""
        raise NotImplementedError

    def copy(self, filesystem: AbstractFileSystem, path: str, target: str) -> None:
        """Copy a file within the store, whole or not at all."""
        filesystem.cp_file(path, target)

    def copy_unseen(self, filesystem: AbstractFileSystem, path: str, target: str) -> None:
        """Copy a file to where no reader looks yet, and return only when the copy is whole."""
        self.copy(filesystem, path, target)

    def cut_off_copies(self, filesystem: AbstractFileSystem, path: str) -> None:
        """Make each unfinished `copy` to this file fail if its source is gone. A server that copies by itself
        needs no help with that."""


class _ObjectStore(Driver):
    """A store whose driver has the server itself refuse to create a file twice."""

    def create(self, filesystem: AbstractFileSystem, path: str, content: bytes) -> bool:
        return _is_met(lambda: filesystem.pipe_file(path, content, mode="create"))


class _S3(_ObjectStore):
    """Amazon's S3, and the servers that imitate it."""

    install = "tileknn's `s3` extra"

    def replace(self, filesystem: AbstractFileSystem, path: str, content: bytes, tag: str) -> bool:
        return self._if_match(filesystem, path, tag, "put_object", Body=content)

    def remove(self, filesystem: AbstractFileSystem, path: str, tag: str) -> bool:
        return self._if_match(filesystem, path, tag, "delete_object")

    def _if_match(self, filesystem: AbstractFileSystem, path: str, tag: str, call: str, **more: Any) -> bool:
        bucket, key, _ = filesystem.split_path(path)
        request = functools.partial(filesystem.call_s3, call, filesystem.kwargs, Bucket=bucket, Key=key)
        for spelling in (tag, tag.strip('"')):  # Ceph matches no ETag in quotes.
            if _is_met(functools.partial(request, IfMatch=spelling, **more)):
                return True
            if filesystem.info(path).get("ETag") != tag:
                return False
        raise NotImplementedError  # The condition is true, and the server says that it is not.


class _Azure(_ObjectStore):
    """Azure's Blob Storage, through adlfs."""

    install = "tileknn's `azure` extra"

    def replace(self, filesystem: AbstractFileSystem, path: str, content: bytes, tag: str) -> bool:
        return _is_met(lambda: filesystem.pipe_file(path, content, **self._unchanged(tag)))

    def remove(self, filesystem: AbstractFileSystem, path: str, tag: str) -> bool:
        delete = functools.partial(self._blob(filesystem, path).delete_blob, **self._unchanged(tag))
        return _is_met(lambda: self._run(filesystem, delete))

    def copy(self, filesystem: AbstractFileSystem, path: str, target: str) -> None:
        """Download the file and upload it again. Azure's own copy empties the target until it has ended, and
        for good if it fails."""
        source, blob = self._blob(filesystem, path), self._blob(filesystem, target)
        # Taken before the source is read, so that a run that freezes here cannot undo what came later.
        found = self._properties(filesystem, blob)
        condition = self._unchanged(None if found is None else found.etag)
        if (given := self._properties(filesystem, source)) is None:
            raise FileNotFoundError(path)
        if not _is_met(lambda: self._run(filesystem, lambda: _relay(source, given.size, blob, condition))):
            raise ConnectionError("the target was written meanwhile")

    def cut_off_copies(self, filesystem: AbstractFileSystem, path: str) -> None:
        """Give the file a new ETag, by setting the metadata that it has."""
        blob = self._blob(filesystem, path)
        if (found := self._properties(filesystem, blob)) is not None:
            self._run(filesystem, lambda: blob.set_blob_metadata(found.metadata))

    def copy_unseen(self, filesystem: AbstractFileSystem, path: str, target: str) -> None:
        """Start the server's copy as adlfs does, and then wait for it, which adlfs does not."""
        source, blob = self._blob(filesystem, path), self._blob(filesystem, target)
        status = self._run(filesystem, lambda: blob.start_copy_from_url(source.url))["copy_status"]
        began = time.monotonic()
        while status == "pending":
            if (waited := time.monotonic() - began) > _COPY_SECONDS:
                raise RunError(
                    f"Azure has not copied {path} to {target} in {_COPY_SECONDS:g} s. The same command "
                    "resumes the job."
                )
            time.sleep(min(5.0, 0.02 + waited / 4))
            status = self._run(filesystem, blob.get_blob_properties).copy.status
        if status != "success":
            raise ConnectionError(f"the copy ended as {status}")

    def _blob(self, filesystem: AbstractFileSystem, path: str) -> Any:
        return filesystem.service_client.get_blob_client(*filesystem.split_path(path)[:2])

    def _properties(self, filesystem: AbstractFileSystem, blob: Any) -> Any:
        """What Azure says of a blob, or None if there is none."""
        from azure.core.exceptions import ResourceNotFoundError

        with suppress(ResourceNotFoundError):
            return self._run(filesystem, blob.get_blob_properties)
        return None

    def _run(self, filesystem: AbstractFileSystem, request: Callable[[], Any]) -> Any:
        import asyncio  # A job on local files is spared the import.

        return asyncio.run_coroutine_threadsafe(request(), filesystem.loop).result()

    def _unchanged(self, tag: str | None) -> dict[str, Any]:
        """The condition that a blob still has this ETag, or with None that it is still absent."""
        from azure.core import MatchConditions

        if tag is None:
            return {"match_condition": MatchConditions.IfMissing}
        return {"etag": tag, "match_condition": MatchConditions.IfNotModified}


async def _relay(source: Any, size: int, target: Any, condition: dict[str, Any]) -> None:
    """Pass one of Azure's blobs on to another, which only the last request changes."""
    if size <= _BLOCK_BYTES:
        await target.upload_blob(await (await source.download_blob()).readall(), overwrite=True, **condition)
        return
    step, blocks = max(_BLOCK_BYTES, -(-size // _MOST_BLOCKS)), []
    for start in range(0, size, step):
        blocks.append(uuid.uuid4().hex)
        await target.stage_block(blocks[-1], await (await source.download_blob(start, step)).readall())
    await target.commit_block_list(blocks, **condition)


def _is_met(request: Callable[[], object]) -> bool:
    """Make a conditional request, and return whether its condition was met. Any other failure is raised."""
    try:
        request()
    except FileExistsError:
        return False
    except Exception as error:
        if (failure := failure_of(error)).is_unsupported:
            raise NotImplementedError from None
        if failure.status != _CONDITION_FAILED:
            raise
        return False
    return True


_DRIVERS: dict[tuple[str, ...], Driver] = {
    ("s3", "s3a"): _S3(),
    ("abfs", "abfss", "az"): _Azure(),
    ("gs", "gcs"): _ObjectStore(),
    # These have real folders, which nothing here makes, and show a file while it is half written.
    ("ftp", "smb"): Driver(can_write=False),
    # The drivers of these also reject the option that turns their cache of listings off.
    ("sftp", "ssh", "webdav", "dav"): Driver(can_read=False, can_write=False),
}


def driver_for(scheme: str) -> Driver:
    return next((driver for schemes, driver in _DRIVERS.items() if scheme in schemes), Driver())
