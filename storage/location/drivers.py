"""What each kind of remote store can do, and how its fsspec driver is made to do it.

A method raises `NotImplementedError` where the driver, or the server behind it, cannot keep its promise.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tileknn.errors import RunError
from tileknn.storage.location.failures import failure_of

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_CONDITION_FAILED = 412
_COPY_SECONDS = 600.0


class Driver:
    """A store of which nothing is known. fsspec's own way to create a file looks first and then writes."""

    can_read = can_write = True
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
        """Copy a file within the store, and return only when the copy is whole."""
        filesystem.cp_file(path, target)


class _ReadOnly(Driver):
    """A store with real folders, which nothing here makes, and where a file shows while half written."""

    can_write = False


class _Unusable(_ReadOnly):
    """A store whose driver rejects the option that turns its cache of listings off."""

    can_read = False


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
        """Start the copy as adlfs does, and then wait for it, which adlfs does not."""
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

    def _run(self, filesystem: AbstractFileSystem, request: Callable[[], Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(request(), filesystem.loop).result()

    def _unchanged(self, tag: str) -> dict[str, Any]:
        from azure.core import MatchConditions

        return {"etag": tag, "match_condition": MatchConditions.IfNotModified}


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
    ("ftp", "smb"): _ReadOnly(),
    ("sftp", "ssh", "webdav", "dav"): _Unusable(),
}


def driver_for(scheme: str) -> Driver:
    return next((driver for schemes, driver in _DRIVERS.items() if scheme in schemes), Driver())
