"""Where shared volumes, Windows and macOS differ from a disk of Linux, and what evens that out."""

import errno
import os
import re
import shutil
import sys
import time
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import BinaryIO, TypeVar

from tileknn.storage.prefetch import map_ahead

T = TypeVar("T")

WINDOWS, MACOS = sys.platform == "win32", sys.platform == "darwin"

# How file systems say that they lack a call. 524 is the kernel's own ENOTSUPP, which Cray's DVS lets out.
UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, 524)

_DRIVE = re.compile(r"/?([A-Za-z]:[/\\].*)")  # A file URL has a slash before it.
_WAITS = tuple(0.01 * 2**attempt for attempt in range(9))  # Five seconds in all.
_F_FULLFSYNC = 51
_SYNCS_AT_ONCE = 8  # Those that wait together share one commit of the journal.
_OWN_DISKS = (
    "apfs bcachefs btrfs exfat ext2 ext3 ext4 f2fs hfs jfs ntfs3 overlay ramfs tmpfs ufs vfat xfs zfs"
)
# The file systems whose `flock` holds on every machine, each with the mount options that spoil this.
_LOCKING: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_OWN_DISKS.split(), ()),
    **dict.fromkeys(("nfs", "nfs4"), ("nolock", "local_lock=all", "local_lock=flock")),
    "lustre": ("localflock", "noflock"),
    "ceph": (),
}


def is_path(text: str) -> bool:
    """Whether the text is a path, and not a URL."""
    return "://" not in text or (WINDOWS and _DRIVE.fullmatch(text) is not None)


def absolute(path: str) -> str:
    """The absolute path, with forward slashes. Windows takes those too, so a path has one spelling."""
    if WINDOWS and (on_drive := _DRIVE.fullmatch(path)):
        path = on_drive[1]
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def folded(path: str) -> str:
    """The path without the differences of case and accents that this system's disks usually ignore."""
    return _caseless(path) if WINDOWS or MACOS else path


def are_spellings(first: str, second: str) -> bool:
    """Whether this disk takes both for one name. On any system, some disks ignore case."""
    with suppress(OSError):
        return _caseless(first) == _caseless(second) and os.path.samefile(first, second)
    return False


def _caseless(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def change_time(status: os.stat_result) -> int:
    """A file's change time in nanoseconds. It is 0 on Windows, which gives the time of creation instead."""
    return 0 if WINDOWS else status.st_ctime_ns


def locks_everywhere(path: str) -> bool:
    """Whether `flock` at this path is known to keep out other machines too. Several shared file systems
    grant it on every node at once, and no call tells."""
    import psutil

    real = f"{os.path.realpath(path)}/"
    try:
        mounts = psutil.disk_partitions(all=True)
    except OSError:
        return False
    above = [mount for mount in mounts if real.startswith(f"{mount.mountpoint.rstrip('/')}/")]
    # Of two mounts at one place, the later hides the earlier.
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
    if mount is None or mount.fstype not in _LOCKING:
        return False
    return set(mount.opts.split(",")).isdisjoint(_LOCKING[mount.fstype])


def copy_mode(source: str, target: str) -> None:
    """Give `target` the permissions of `source`, unless the volume sets them itself, as an SMB share does."""
    try:
        shutil.copymode(source, target)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, *UNSUPPORTED):
            raise


def open_to_read(path: str) -> BinaryIO:
    if WINDOWS and os.path.isdir(path):  # It would say that access is denied.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    return patiently(lambda path: open(path, "rb"), path)


def patiently(act: Callable[..., T], *paths: str) -> T:
    """Call `act(*paths)`, and on Windows retry it for a few seconds if it is denied. Windows denies access to
    a file that is being replaced, and refuses to replace or remove one that is open: in another task, a
    reader or a virus scanner. Both pass in moments."""
    for wait in _WAITS if WINDOWS else ():
        try:
            return act(*paths)
        except OSError as error:
            if error.errno == errno.EINVAL:  # A name that no file can have, such as a glob.
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), paths[-1]) from None
            if error.errno not in (errno.EACCES, errno.ENOTEMPTY):
                raise
        time.sleep(wait)
    return act(*paths)


def write_out(path: str) -> None:
    """Start writing a file to the disk, so that `sync` has less to wait for. What is there already leaves the
    cache. This is only advice, and the file need not exist."""
    if sys.platform == "linux":
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync(paths: Sequence[str]) -> None:
    """Have these files and folders, of one disk, outlast a power cut."""
    list(map_ahead(_sync, paths[:-1], _SYNCS_AT_ONCE))
    if paths:
        _sync(paths[-1], flushes_drive=MACOS)


def _sync(path: str, *, flushes_drive: bool = False) -> None:
    with suppress(PermissionError):  # Windows opens no folder, and syncs nothing that is only read.
        descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR)
        try:
            os.fsync(descriptor)
            if flushes_drive:
                _flush_drive(descriptor)
        except OSError as error:
            if error.errno not in UNSUPPORTED:  # Some shares cannot.
                raise
        finally:
            os.close(descriptor)


def _flush_drive(descriptor: int) -> None:
    """Empty the drive's whole cache, which is slow. On macOS, `fsync` goes no further than that cache."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # Not every file system can.
            fcntl.fcntl(descriptor, _F_FULLFSYNC)
