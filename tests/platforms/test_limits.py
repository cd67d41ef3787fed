"""The default ceiling and workers follow SLURM's grant, and the limit of a control group."""

import os
from pathlib import Path

import numpy as np
import pytest

import tileknn
from tileknn.jobs.cluster import machine

GIB = 2**30


@pytest.fixture
def node(monkeypatch):
    """Of 64 cores and 256 GiB."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(machine, "CPU_COUNT", 64)
    monkeypatch.setattr(machine, "_enforced_memory", lambda: 256 * GIB)

    def grant(variables):
        for name, value in (word.split("=") for word in variables.split()):
            monkeypatch.setenv(f"SLURM_{name}", value)

    return grant


@pytest.mark.parametrize(
    ("variables", "cores", "gibibytes"),
    [
        ("", 64, 256),
        ("CPUS_ON_NODE=8 MEM_PER_NODE=16384 GTIDS=0", 8, 16),
        ("CPUS_ON_NODE=8 MEM_PER_CPU=1024", 8, 8),
        ("CPUS_ON_NODE=8 MEM_PER_GPU=4096 GPUS_ON_NODE=3", 8, 12),
        ("CPUS_ON_NODE=8 MEM_PER_NODE=16384 GTIDS=4,5,6,7", 2, 4),
        ("CPUS_ON_NODE=1 MEM_PER_NODE=4096 GTIDS=0,1", 1, 2),  # --overcommit
        ("CPUS_ON_NODE=8 MEM_PER_NODE=0", 8, 256),  # --mem 0 asks for all.
        ("CPUS_ON_NODE=2 MEM_PER_NODE=16384 MEM_PER_CPU=1024", 2, 2),
        ("CPUS_ON_NODE=128 MEM_PER_NODE=1048576", 64, 256),
        ("MEM_PER_NODE=4096 JOB_CPUS_PER_NODE=4", 64, 256),  # salloc's shell, which is not on the node.
        ("CPUS_ON_NODE=4(x2) MEM_PER_NODE=-1", 64, 256),
    ],
)
def test_a_grant(node, variables, cores, gibibytes):
    node(variables)
    assert (machine.cores(), machine.memory_limit()) == (cores, gibibytes * GIB)


@pytest.mark.parametrize(
    ("options", "workers", "ceiling"),
    [({}, 4, 4 * GIB), ({"cluster": "local"}, 4, GIB), ({"workers": 6, "memory": "7GiB"}, 6, 7 * GIB)],
)
def test_the_plan_follows_the_grant_unless_told_otherwise(node, here, options, workers, ceiling):
    node("CPUS_ON_NODE=4 MEM_PER_NODE=8192")
    np.save("rows.npy", np.zeros((100_000, 8), np.uint8))
    plan = tileknn.search("rows.npy", output="near.zarr", dry_run=True, **options).summary["plan"]
    assert (plan["workers"], plan["memory_ceiling"]) == (workers, ceiling)


@pytest.mark.parametrize(
    ("membership", "limit", "unlimited"),
    [
        ("0::/slurm/job_7/step_batch", "slurm/job_7/memory.max", "max"),
        ("4:memory:/slurm/job_7/step_batch\n0::/", "memory/slurm/job_7/memory.limit_in_bytes", str(2**63)),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limit_of_a_control_group_above_ours(monkeypatch, membership, limit, unlimited):
    texts = {Path("/proc/self/cgroup"): membership, Path("/sys/fs/cgroup", limit): f"{GIB}\n"}
    monkeypatch.setattr(Path, "read_text", lambda path: texts.get(path, unlimited))
    assert machine._enforced_memory.__wrapped__() == GIB
