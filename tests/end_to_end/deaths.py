"""Run a job in a forked child that is killed, or frozen, just before its n-th change to storage.

The child is warm, so that costs milliseconds. It gets a real SIGKILL or SIGSTOP, so no `finally` runs.
"""

import asyncio
import errno
import fcntl
import functools
import gc
import itertools
import logging
import mmap
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from tileknn.errors import TileknnError
from tileknn.storage.store import chunks
from tileknn.storage.workspace import commit, folder, lock

KILLED = -signal.SIGKILL
_CHANGES = {"open", "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "os.chmod", "os.truncate"}
_READS = ("get_", "head_", "list_")
_CRASHED = 99


def exit_code(job):
    try:
        job()
    except TileknnError as error:
        return error.exit_code
    return 0


class Child:
    """`job` in a process of its own, which sends itself `how` before change number `at`, counted from 0."""

    def __init__(self, job, at=None, how=signal.SIGKILL):
        self._count = memoryview(mmap.mmap(-1, 8)).cast("q")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Our threads are idle.
            self._pid = os.fork()
        if not self._pid:
            code = _CRASHED
            try:
                gc.freeze()  # The parent's dead clients would each wait for a loop that does not run here.
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(600)
                logging.getLogger("asyncio").disabled = True  # It would miss the parent's connections.
                _watch(at, how, self._count)
                code = exit_code(job)
            except BaseException:
                os.write(2, traceback.format_exc().encode())
            finally:
                os._exit(code)
        self._wait()

    def _wait(self):
        status = os.waitpid(self._pid, os.WUNTRACED)[1]
        self.code = None if os.WIFSTOPPED(status) else os.waitstatus_to_exitcode(status)

    @property
    def changes(self):
        return self._count[0]

    @property
    def is_frozen(self):
        return self.code is None

    def wake(self, how=signal.SIGCONT):
        """Returns its exit code."""
        if self.is_frozen:
            os.kill(self._pid, how)
            self._wait()
        return self.code

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wake(signal.SIGKILL)


def dying(job, owner, method, how=signal.SIGKILL):
    """`job` in a child that gets the signal as it calls the method."""
    original = getattr(owner, method)

    def once(*arguments):
        setattr(owner, method, original)
        signal.raise_signal(how)
        return original(*arguments)

    with mock.patch.object(owner, method, once):
        child = Child(job)
    assert child.code == (KILLED if how == signal.SIGKILL else None)
    return child


def _watch(at, how, count):
    numbers = itertools.count()

    def step():
        count[0] = (number := next(numbers)) + 1
        if number == at:
            signal.raise_signal(how)

    def audit(event, arguments):
        if event in _CHANGES and _is_change(event, *arguments):
            step()

    sys.dont_write_bytecode = True
    sys.addaudithook(audit)
    exchange = commit._exchange
    commit._exchange = lambda *paths: step() or exchange(*paths)
    if s3fs := sys.modules.get("s3fs"):
        call, turn = s3fs.S3FileSystem._call_s3, asyncio.Lock()

        async def counted(self, method, *arguments, **keywords):
            if method.startswith(_READS):
                return await call(self, method, *arguments, **keywords)
            async with turn:  # So that none is under way at the signal.
                step()
                return await call(self, method, *arguments, **keywords)

        s3fs.S3FileSystem._call_s3 = counted
        s3fs.S3FileSystem.call_s3 = s3fs.core.sync_wrapper(counted)


def _is_change(event, path, *more):
    if event == "open":
        mode, flags = more
        return not isinstance(path, int) and (flags & os.O_CREAT or "+" in (mode or ""))
    if event == "os.mkdir":
        return not os.path.isdir(path)
    return event != "os.remove" or not os.path.isabs(path) or os.path.lexists(path)


@functools.cache
def _one_loader(search_path=None):
    from botocore.loaders import create_loader

    return create_loader(search_path)


@contextmanager
def warm_s3_clients():
    """Each child makes its own client, and would first read S3's description again."""
    with mock.patch("botocore.session.create_loader", _one_loader):
        yield


@contextmanager
def small_chunks(rows=8):
    with ExitStack() as stack:
        for module in (chunks, folder):
            stack.enter_context(mock.patch.object(module, "chunk_rows_for", lambda *_: rows))
        yield


def failing(number):
    """A call that fails with this errno."""

    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@contextmanager
def without_flock(instead):
    with (
        # Other processes' scratch folders, held by `flock`, would look dead from here.
        tempfile.TemporaryDirectory() as own,
        mock.patch.object(tempfile, "tempdir", own),
        mock.patch.object(fcntl, "flock", instead),
    ):
        yield


@contextmanager
def plain_file_system():
    """One without `flock`, hard links or an atomic exchange, as many network mounts are."""
    with (
        without_flock(failing(errno.EOPNOTSUPP)),
        mock.patch.object(os, "link", failing(errno.EOPNOTSUPP)),
        mock.patch.object(commit, "_exchange", lambda *_: False),
    ):
        yield


def after_a_lease():
    """For this process, the leases that were written so far have run out."""
    later = SimpleNamespace(time=lambda: time.time() + lock.LEASE_SECONDS + 1, sleep=time.sleep)
    return mock.patch.object(lock, "time", later)
