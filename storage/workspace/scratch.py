"""The working folder of a job that has no output."""

import os
import re
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tileknn.errors import InputError, OutputLockedError, TileknnError
from tileknn.storage.location import Location
from tileknn.storage.workspace.folder import DiskFolder
from tileknn.storage.workspace.lock import is_lock_file, locked

_NAME = re.compile(r"tileknn-job-[0-9a-f]{32}")


@contextmanager
def scratch_folder(parent: str | None) -> Iterator[DiskFolder]:
    """A private folder, removed afterwards. Those that killed jobs left beside it are removed first."""
    root = Location.of(parent or tempfile.gettempdir())
    root.check_writable()
    with suppress(OSError):  # A folder can be open to writing and closed to listing.
        for name in filter(_NAME.fullmatch, root.names()):
            with suppress(OSError, TileknnError):  # It is in use.
                if _is_this_users(root / name):
                    with locked(root / name, name):
                        _empty(root / name)
    with ExitStack() as stack:
        while True:
            folder = root / f"tileknn-job-{uuid.uuid4().hex}"
            try:
                stack.enter_context(locked(folder, folder, private=True))
                break
            except OutputLockedError:  # Another job met it before it was locked, and took it for dead.
                continue
            except (NotADirectoryError, PermissionError) as error:
                raise InputError(
                    f"Cannot write in {root}: {error.strerror}. Choose another `--scratch`."
                ) from None
        stack.callback(_empty, folder)
        yield DiskFolder(folder) / "work"


def _is_this_users(folder: Location) -> bool:
    """Whether this user made the folder. Anyone can put a link or a folder of its name in a shared /tmp."""
    if not folder.is_local:
        return True
    status = os.lstat(folder.url)
    return stat.S_ISDIR(status.st_mode) and (sys.platform == "win32" or status.st_uid == os.getuid())


def _empty(folder: Location) -> None:
    for name in folder.names():
        if not is_lock_file(name):
            (folder / name).remove()
