"""What this machine, or the container or batch job that we run in, allows."""

import functools
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from dask.system import CPU_COUNT

from tileknn.jobs.cluster import slurm


def cores() -> int:
    """How many threads this process may keep busy."""
    return min(CPU_COUNT, slurm.cores() or CPU_COUNT)


def memory_limit() -> int:
    """The bytes that this process and its children may use."""
    return min(enforced := _enforced_memory(), slurm.memory() or enforced)


@functools.cache
def _enforced_memory() -> int:
    limits = [int(psutil.virtual_memory().total)]
    with suppress(OSError):
        # SLURM and systemd put the limit on a control group somewhere above ours.
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = (
                ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
            )
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{root}/{folder}/{name}").read_text()))
    return min(limits)


def peak_memory() -> int:
    """This process's peak resident memory, in bytes."""
    with suppress(OSError, IndexError):  # On Linux, getrusage also counts the process that started this one.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    else:  # noqa: RET505
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
