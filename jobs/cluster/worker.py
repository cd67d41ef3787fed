"""What a worker does around each task: check itself, fetch shared state, and ask before it writes."""

import asyncio
import functools
import math
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import xxhash
from distributed import Worker, get_worker

from tileknn import jobs, pipeline, storage
from tileknn.errors import InputChangedError, RunError, SetupError, TileknnError
from tileknn.jobs.cluster.shared_state import unpack
from tileknn.pipeline.engine.blas_threads import serial_blas
from tileknn.storage.location import Location
from tileknn.storage.location.fence import fenced_by
from tileknn.storage.sparse_rows import FeatureRows
from tileknn.version import __version__

# A task may begin a write for this long after it has asked the scheduler whether it is still wanted.
PERMIT_SECONDS = 0.25
_ANSWER_SECONDS = 120


@functools.cache
def version() -> str:
    """The version number, with a digest of the source, since two checkouts may share a number."""
    digest = xxhash.xxh3_64()
    for package in (jobs, pipeline, storage):
        for file in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(file.read_bytes())
    return f"{__version__} (source {digest.hexdigest()[:8]})"


@dataclass(frozen=True)
class WorkerCheck:
    """What a worker must see as the client does before it may work for this run."""

    token: Location  # A file in the workspace, new for each start.
    # The inputs that are read in place. Reading a row shows whether a worker sees the same files.
    in_place: dict[Location, FeatureRows] = field(compare=False)


@functools.lru_cache(maxsize=16)
def _check_worker(check: WorkerCheck) -> None:
    worker = f"Worker {get_worker().address}"
    remedy = "Use a path or URL that every worker shares"
    if not check.token.exists():
        raise SetupError(
            f"{worker} cannot see {check.token.parent}. {remedy} for the output (without one, for "
            "`--scratch`)."
        )
    for location, rows in check.in_place.items():
        try:
            rows.read(0, min(1, rows.shape[0]))
        except (InputChangedError, RunError) as error:
            if isinstance(error, RunError) and location.exists():
                raise
            raise SetupError(f"{worker} cannot see {location}, or sees other data there. {remedy}.") from None


def run_task(client_version: str, owner: str, key: str, packed: bytes) -> bytes | Exception:
    """Run a task on a worker, and return its pickled result. Expected failures are returned and not raised,
    so that no worker logs a traceback for a user's typo."""
    worker = get_worker()

    def fetch(name: str) -> bytes:
        if (content := _ask(worker, "get_metadata", keys=[owner, name], default=None)) is None:
            raise RunError("The scheduler no longer has what this task needs.")
        return bytes(content)

    try:
        if version() != client_version:
            raise SetupError(
                f"Worker {worker.address} runs tileknn version {version()}, but the client runs "
                f"{client_version}. Install the same version on both."
            )
        check, call = unpack(packed, fetch, worker.state.nthreads)
        _check_worker(check)
        with serial_blas(), fenced_by(_Permit(worker, key, check.token).changing):
            return bytes(cloudpickle.dumps(call()))
    except (TileknnError, OSError) as error:
        return error.with_traceback(None)
    except RecursionError as error:
        # Dask cannot send so long a traceback, and its client would wait for ever.
        error.add_note(traceback.format_exc())
        return error.with_traceback(None)


def _ask(worker: Worker, request: str, **arguments: Any) -> Any:
    loop = worker.loop.asyncio_loop  # type: ignore[attr-defined]
    try:
        asked = asyncio.run_coroutine_threadsafe(getattr(worker.scheduler, request)(**arguments), loop)
        return asked.result(_ANSWER_SECONDS)
    except (RuntimeError, CancelledError) as error:
        raise ConnectionError(f"Worker {worker.address} is closing.") from error


@dataclass
class _Permit:
    """A task's right to write. It lapses when another copy has ended first, the task has been given to
    another worker, or the client is gone."""

    worker: Worker
    key: str
    token: Location
    until: float = -math.inf

    def _holds(self) -> bool:
        if (now := time.monotonic()) >= self.until:
            try:
                (keys,) = _ask(self.worker, "processing", workers=[self.worker.address]).values()
            except (KeyError, OSError):  # The scheduler has given this worker up, or is out of reach.
                return False
            if self.key not in keys:
                return False
            self.until = now + PERMIT_SECONDS
        return True

    @contextmanager
    def changing(self, url: str) -> Iterator[None]:
        asked = time.monotonic()
        # An answer that took long, as when this process was frozen meanwhile, is asked for again.
        if not self._holds() or (time.monotonic() - asked > PERMIT_SECONDS and not self._holds()):
            raise RunError(f"Worker {self.worker.address} was cut off from its task, and wrote no more.")
        yield
        if not self.token.is_local and not self._holds():
            self._take_back(Location(url, self.token.options))

    def _take_back(self, written: Location) -> None:
        """Remove an upload that a freeze held up until its workspace was gone, where it would stay."""
        run = self.token.parent
        if run.contains(written) and not self.token.exists() and run.parent.names() == [run.name]:
            with fenced_by(nullcontext):
                written.remove_file()
