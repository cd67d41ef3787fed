"""What SLURM has granted this process. It always says so in the environment, but only some clusters
hold a job to it by control groups."""

import os


def cores() -> int | None:
    """The cores granted, or None outside a job and in the shell that `salloc` opens on a login node."""
    on_node = _number("SLURM_CPUS_ON_NODE")
    return max(1, on_node // _tasks_on_node()) if on_node else None


def memory() -> int | None:
    """The bytes granted, or None outside a job and where the job has all of the node's memory."""
    if not (cpus := _number("SLURM_CPUS_ON_NODE")):
        return None
    # SLURM sets one of these. A job that was submitted from another may have inherited a second.
    mebibytes = (
        _number("SLURM_MEM_PER_NODE"),
        _number("SLURM_MEM_PER_CPU") * cpus,
        _number("SLURM_MEM_PER_GPU") * _number("SLURM_GPUS_ON_NODE"),
    )
    return min(filter(None, mebibytes), default=0) * 2**20 // _tasks_on_node() or None


def _tasks_on_node() -> int:
    """The number of `srun` tasks that share the node's grant. A batch script counts as one."""
    return os.environ.get("SLURM_GTIDS", "").count(",") + 1


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
