"""How a job's memory ceiling and workers are shared out on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tileknn.errors import SetupError
from tileknn.jobs.cluster import machine
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.engine.capacity import BASELINE_BYTES, Capacity
from tileknn.storage.readers.arrays.raw_array import TooLittleMemoryError

_LEAST_STREAM_BYTES = 2**26
# One batch is written while the next is read, so a reader cannot have all that is spare.
_STREAM_SHARE = 2 / 3


def _whole_machine(settings: Settings) -> Capacity:
    ceiling = machine.memory_limit() // 2 if settings.memory is None else settings.memory
    least_bytes = int(_LEAST_STREAM_BYTES / _STREAM_SHARE)
    return Capacity(1, settings.workers or machine.cores(), ceiling, least_bytes=least_bytes)


def local_capacity(settings: Settings) -> Capacity:
    """The workers and memory of a job on this machine: on threads, or under `--cluster local`."""
    whole = _whole_machine(settings)
    if settings.cluster != "local":
        return whole
    if settings.memory is not None:  # Each process has that much.
        return Capacity(whole.threads, 1, whole.ceiling, least_bytes=whole.least_bytes)
    processes = settings.workers or max(1, min(machine.cores(), whole.ceiling // (2 * BASELINE_BYTES)))
    return Capacity(processes, 1, whole.ceiling // processes, least_bytes=whole.least_bytes)


def stream_memory(settings: Settings) -> int:
    """The bytes that a reader or a writer may hold."""
    return max(_LEAST_STREAM_BYTES, int(_whole_machine(settings).spare_bytes * _STREAM_SHARE))


def spare_for_stream(stream_bytes: int) -> int:
    """The spare memory that a job needs for a reader or a writer to get `stream_bytes`."""
    return int(stream_bytes / _STREAM_SHARE) + 2


def check_writer(settings: Settings, writer_bytes: int) -> None:
    """Refuse a ceiling under which this process could not write its table."""
    whole = _whole_machine(settings)
    replace(whole, least_bytes=max(whole.least_bytes, spare_for_stream(writer_bytes))).share(1)


@contextmanager
def naming_the_ceiling(settings: Settings) -> Iterator[None]:
    """Turn a reader's lack of memory into an error that names the `--memory` that would do."""
    try:
        yield
    except TooLittleMemoryError as error:
        # The reader may have had only a share of the memory.
        needed = -(-error.least * stream_memory(settings) // error.allowed)
        least = _whole_machine(settings).setting_for(spare_for_stream(needed))
        raise SetupError(f"{error.fault}. Use at least {least}, or {error.advice}.") from None
