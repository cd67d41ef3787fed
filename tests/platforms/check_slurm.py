"""The manual's SLURM examples, word for word, on a real SLURM of one node that uses no control groups."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tileknn
from tests.commands import chunks, wait_for
from tests.end_to_end.servers import running
from tests.platforms.network import ADDRESS, SWITCH, switch

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "guide/cluster.md").read_text() + (DOCS / "reference/platforms.md").read_text()
(SBATCH,) = re.findall(r"^sbatch .*", MANUAL, re.MULTILINE)
JOBQUEUE = re.findall(r"^from dask_jobqueue.*?(?=^```)", MANUAL, re.MULTILINE | re.DOTALL)

# The node claims room for one job of the manual's, whatever the machine has. A requeued job waits for its
# credential to expire.
CONFIG = """
ClusterName=tests
SlurmctldHost=localhost({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
DefMemPerCPU=1100
NodeName=localhost NodeAddr={address} CPUs=16 RealMemory=32768
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def shell(line):
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, address=ADDRESS))
    (folder / "munge.key").write_bytes(os.urandom(128))
    munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket"]
    munge += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    variables = {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
        "DASK_JOBQUEUE__SLURM__INTERFACE": SWITCH,
        "DASK_TEMPORARY_DIRECTORY": str(folder),
    }
    with switch(), mock.patch.dict(os.environ, variables), running(munge):
        wait_for((folder / "munge.socket").exists, 20)
        with running(["slurmctld", "-D"]), running(["slurmd", "-D"]):
            try:
                wait_for(lambda: subprocess.getoutput("sinfo --noheader --format %T") == "idle", 60)
                yield
            finally:
                print(*(log.read_text() for log in folder.glob("*.log")))


def submit(line):
    return shell(line).split()[-1]


def finish(number):
    """The job's facts, once it has ended well."""
    wait_for(lambda: not shell(f"squeue --noheader --jobs {number}"), 240)
    facts = dict(re.findall(r"(\w+)=(\S*)", shell(f"scontrol show job {number}")))
    assert facts["JobState"] == "COMPLETED", Path(facts["StdOut"]).read_text()
    return facts


def test_a_requeued_job_resumes(job):
    Path("job.toml").write_text(
        'train = "train.zarr"\nquery = "query.zarr"\noutput = "out.zarr"\nblock_rows = 32\nspan_rows = 400\n'
    )
    number = submit(SBATCH)
    wait_for(job.receipts)
    shell(f"scontrol requeue {number}")
    assert finish(number)["Restarts"] == "1"
    last = json.loads(Path("job.log.jsonl").read_text().splitlines()[-1])
    assert 0 < last["blocks"]["reused"] < last["blocks"]["total"]
    assert chunks("out.zarr") == job.expected and not list(Path().glob(".out.*"))


@pytest.mark.parametrize(
    ("asked", "launcher", "tasks", "cores", "mebibytes"),
    [
        ("", "", 1, 1, 1100),
        ("--cpus-per-task 2 --mem 3G", "", 1, 2, 3072),
        ("--ntasks 2 --mem-per-cpu 1500", "", 1, 2, 3000),
        ("--ntasks 2 --mem 3G", "srun", 2, 1, 1536),
        ("--cpus-per-task 2 --mem-per-cpu 2G", "srun --cpus-per-task 1 --ntasks 1", 1, 1, 2048),
    ],
)
def test_the_defaults_follow_the_grant(job, asked, launcher, tasks, cores, mebibytes):
    number = submit(f"sbatch {asked} --wrap '{launcher} tileknn {job.line} --dry-run --json'")
    lines = Path(finish(number)["StdOut"]).read_text().splitlines()
    plans = [json.loads(line)["plan"] for line in lines if line.startswith("{")]
    assert [(plan["workers"], plan["memory_ceiling"]) for plan in plans] == [
        (cores, mebibytes * 2**19)
    ] * tasks


@pytest.mark.parametrize("example", JOBQUEUE, ids=lambda example: re.search(r"cluster\.(\w+)", example)[1])
def test_dask_jobqueue(example, here):
    tileknn.import_data(np.random.default_rng(0).normal(size=(20_000, 16)), output="rows.zarr")
    tileknn.search("rows.zarr", output="expected.zarr")
    Path("example.py").write_text(example.replace("/shared", str(here)))
    subprocess.run([sys.executable, "example.py"], check=True, timeout=240)
    assert chunks("near.zarr") == chunks("expected.zarr")
    wait_for(lambda: not shell("squeue --noheader"))
