"""One run at a time in a workspace: by the kernel's lock where that holds, and elsewhere by a lease."""

import errno
import json
import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from tileknn.errors import InputError, OutputLockedError, RunError, TileknnError
from tileknn.storage.location import Location, systems

LEASE_SECONDS = 60.0
_RENEWALS_IN_A_LEASE = 6
_LOCK, _LEASE = "lock", "lease-"
_NO_LOCKS = (errno.ENOLCK, *systems.UNSUPPORTED)


def is_lock_file(name: str) -> bool:
    return name == _LOCK or name.startswith(_LEASE)


@contextmanager
def locked(workspace: Location, subject: object, *, private: bool = False) -> Iterator["Lock"]:
    """Make the workspace and hold it. It is removed afterwards, if nothing has been left in it."""
    lock = None
    workspace.check_writable()
    try:
        yield (lock := _take(workspace, subject, private))
    finally:
        with suppress(OSError, TileknnError):  # What cannot be removed now expires, or is taken over.
            if lock is not None:
                lock.release()
            if workspace.is_local:
                os.rmdir(workspace.url)


def _take(workspace: Location, subject: object, private: bool) -> "Lock":
    while True:
        workspace.make_folder(private=private)
        try:
            return _kernel_lock(workspace, subject) or _Lease(workspace, subject)
        except FileNotFoundError:
            if not workspace.is_local:
                raise InputError(
                    f"Cannot write {subject}: its bucket or folder does not exist. Create that first."
                ) from None
            if workspace.is_folder():  # Or else the last holder has just removed it.
                raise


def _held_by_another(subject: object) -> OutputLockedError:
    return OutputLockedError(f"Another run is writing {subject}. Try again when it has ended.")


class _KernelLock:
    """`flock` on a file. It ends with its process."""

    is_exclusive = True

    def __init__(self, path: str, descriptor: int) -> None:
        self._path, self._descriptor = path, descriptor

    def confirm(self) -> None:
        """No other run can take it over."""

    def release(self) -> None:
        try:
            os.remove(self._path)
        finally:
            os.close(self._descriptor)


def _kernel_lock(workspace: Location, subject: object) -> _KernelLock | None:
    """Take the kernel's lock, if it excludes. (Without one, the filelock package leaves a file for ever.)"""
    if not workspace.is_local or sys.platform == "win32" or not systems.locks_everywhere(workspace.url):
        return None
    import fcntl

    path = (workspace / _LOCK).url
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(FileNotFoundError):  # The last holder removes the file before it lets go.
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    _check_excludes(path)
                    return _KernelLock(path, descriptor)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError | PermissionError):
                raise _held_by_another(subject) from None
            if error.errno not in _NO_LOCKS:
                raise
            (workspace / _LOCK).remove()
            return None
        os.close(descriptor)


def _check_excludes(path: str) -> None:
    """Raise as a file system without locks does, if this one grants a lock that is held."""
    if sys.platform != "win32":
        import fcntl

        with open(path, "r+b") as second, suppress(BlockingIOError, PermissionError):
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


class _Lease:
    """A file that only one run can create, and that counts while its holder keeps renewing it.

    A run that takes over a dead lease creates the next in number, so that it never has to delete one first.
    """

    def __init__(self, workspace: Location, subject: object) -> None:
        self._workspace, self._subject, self._id = workspace, subject, uuid.uuid4().hex
        process = psutil.Process()
        self._run = {
            "id": self._id,
            "machine": _machine(),
            "pid": process.pid,
            "started": process.create_time(),
        }
        self._renewing = threading.Lock()
        numbers = self._numbers()
        self._refuse_if_alive(numbers)
        self._number = max(numbers, default=0) + 1
        self._file = self._lease(self._number)
        # False on a store that lets two writers create one file. There the lock only usually works.
        self.is_exclusive = self._create()
        try:
            # Between the listing and the writing, one run may have ended and another begun at a lower number.
            others = [number for number in self._numbers() if number != self._number]
            self._refuse_if_alive(others)
        except BaseException:
            self._file.remove_file()
            raise
        for number in others:
            self._lease(number).remove_file()
        self._released = threading.Event()
        threading.Thread(target=self._keep_renewing, name="tileknn-lease", daemon=True).start()

    def _lease(self, number: int) -> Location:
        return self._workspace / f"{_LEASE}{number}"

    def _numbers(self) -> list[int]:
        numbers = (name.removeprefix(_LEASE) for name in self._workspace.names() if name.startswith(_LEASE))
        return [int(number) for number in numbers if number.isdigit()]

    def _content(self) -> bytes:
        """The lease as JSON, always of one length, so that it can be written over itself."""
        return json.dumps(self._run | {"expires_ms": int(1000 * (time.time() + LEASE_SECONDS))}).encode()

    def _create(self) -> bool:
        """Write the lease, and return whether the store refuses to create a file twice."""
        try:
            if not self._file.write_if(self._content(), None):
                raise _held_by_another(self._subject)
        except NotImplementedError:
            self._file.write(self._content())
            return False
        # Once may only mean that this run was frozen here, and another has removed the lease.
        return not all(self._file.write_if(self._content() + ending, None) for ending in (b" ", b"\n"))

    def _refuse_if_alive(self, numbers: list[int]) -> None:
        if any(_is_alive(self._lease(number)) for number in numbers):
            raise _held_by_another(self._subject)

    def confirm(self) -> None:
        """Raise if another run has taken over, as it may from one that was frozen or cut off."""
        # A run that takes over removes this lease before it does anything else.
        with self._renewing:
            holder = self._holder()
            if holder is None or (_seconds_left(holder) < LEASE_SECONDS / 2 and not self._renew()):
                raise OutputLockedError(
                    f"Another run has taken over {self._subject}, because this one was silent for over "
                    f"{LEASE_SECONDS:g} s. Try again when it has ended."
                )

    def _holder(self) -> dict[str, Any] | None:
        """What the lease says, if it is still this run's."""
        with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeError):
            if (holder := dict(json.loads(self._file.read())))["id"] == self._id:
                return holder
        return None

    def _renew(self) -> bool:
        """Renew the lease, and return whether it is still this run's. A removed one never comes back."""
        content = self._content()
        with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeError):
            if self._file.is_local:
                with open(self._file.url, "r+b") as file:  # In place, which even a full disk allows.
                    if json.load(file)["id"] == self._id:
                        file.seek(0)
                        file.write(content)
            else:
                stamp = self._file.entry().stamp
                try:
                    if self._holder():
                        self._file.write_if(content, stamp)
                except NotImplementedError:
                    self._file.write(content)
        # Renewed before the look for a successor, who looks for this lease after writing its own.
        if self._numbers() != [self._number] or (holder := self._holder()) is None:
            return False
        if holder != json.loads(content):
            raise RunError(
                f"The store did not take the renewal of {self._file}, so another run could write "
                f"{self._subject} too. Once the store takes writes again, the same command resumes the job."
            )
        return True

    def _keep_renewing(self) -> None:
        has_failed = False
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_IN_A_LEASE):
            try:
                with self._renewing:
                    self._renew()
                has_failed = False
            except (OSError, TileknnError) as error:  # The run itself confirms before it commits anything.
                if not has_failed:
                    logging.getLogger("tileknn").warning("The lease was not renewed: %s", error)
                has_failed = True

    def release(self) -> None:
        self._released.set()
        with self._renewing:
            if self._holder():
                self._file.remove_file()


Lock = _KernelLock | _Lease  # A run's hold on a workspace.


def _seconds_left(holder: Mapping[str, Any]) -> float:
    return float(holder["expires_ms"] / 1000 - time.time())


def _machine() -> str:
    """A name that two processes share only if a process id means the same to both."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [
            Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            os.readlink("/proc/self/ns/pid"),
        ]
    return " ".join(parts)


def _is_alive(lease: Location) -> bool:
    """Whether a lease still counts: it has not expired, and its process is not known to have ended."""
    try:
        if not (content := lease.read()):  # Just created, or its holder died at that.
            time.sleep(1)
            content = lease.read()
        holder = json.loads(content)
        if _seconds_left(holder) < 0:
            return False
        if holder["machine"] != _machine():
            return True
        process = psutil.Process(holder["pid"])
        # A process's start is known only through the clock, which may have been set since.
        is_holder = abs(process.create_time() - holder["started"]) < LEASE_SECONDS
        return bool(is_holder and process.status() != psutil.STATUS_ZOMBIE)
    except (FileNotFoundError, json.JSONDecodeError, UnicodeError, psutil.NoSuchProcess):
        return False
    except psutil.AccessDenied:
        return True
