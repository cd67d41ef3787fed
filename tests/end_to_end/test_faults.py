"""Kills, full disks and rival runs."""

import os
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import zarr

import tileknn
from tests.commands import chunks, cli, contents, names, process, refusal, start, summary, wait_for
from tests.end_to_end.servers import listening

CLEAN = ["out.zarr", "query.zarr", "train.zarr"]


def interrupt(line, when, how=signal.SIGKILL):
    # A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
    with start(line, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as running:
        wait_for(lambda: when() or running.poll() is not None)
        running.send_signal(how)
        errors = running.communicate()[1]
    assert running.returncode in (-how, 128 + how), errors
    return errors


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_resumes_under_another_plan(job, how):
    assert "Traceback" not in interrupt(job.line, job.receipts, how)
    assert not Path("out.zarr").exists() and not list(Path().glob(".out*/**/zarr.json"))
    assert "unfinished" in refusal("info out.zarr")
    done = summary(f"{job.plain} --workers 3 --memory 600MB --block-rows 64")
    assert 0 < done["blocks"]["reused"] < done["blocks"]["total"]
    assert chunks("out.zarr") == job.expected and done["scores"] == job.scores and names() == CLEAN


def test_kills_at_random_moments(job):
    moments = random.Random(0)
    for workers in (1, 3, 2):
        seen = set(job.partials())
        interrupt(
            f"{job.line} --workers {workers}",
            lambda seen=seen: set(job.partials()) - seen and not time.sleep(moments.random() / 20),
        )
    cli(job.line)
    assert chunks("out.zarr") == job.expected and names() == CLEAN


def test_few_queries_lose_only_the_spans_in_flight(job):
    line = f"{job.plain} --rows 0:3 --span-rows 20 --workers 1"
    interrupt(line, lambda: any(int(file.stem.split("-")[3]) > 4000 for file in job.partials()))
    assert not job.receipts()
    scanned = max(int(file.stem.split("-")[3]) for file in job.partials())
    assert summary(line)["blocks"] == {"total": 2000, "reused": scanned // 20}
    assert np.array_equal(
        zarr.open_array("out.zarr/indices", mode="r")[...],
        tileknn.search("train.zarr", "query.zarr", rows="0:3").indices,
    )


def test_damaged_checkpoints_and_chunks_are_made_again(job):
    interrupt(
        job.line,
        lambda: job.receipts() and any(not file.name.startswith(("0-", "128-")) for file in job.partials()),
    )
    victims = [*job.partials(), *Path().glob(".out*/*/*/result/indices/c.0.0"), *job.receipts()[1:]]
    for number, file in enumerate(victims):
        stored = file.read_bytes()
        file.write_bytes([stored[:-1] + bytes([stored[-1] ^ 1]), b"", bytes(len(stored))][number % 3])
    assert summary(job.plain)["scores"] == job.scores and chunks("out.zarr") == job.expected


@pytest.mark.parametrize("change", ["settings", "input"])
def test_old_blocks_are_never_reused_after_a_change(job, change):
    queries = zarr.open_array("query.zarr/features", mode="r")[...]
    np.save("query.npy", queries)
    line, stamp = job.line.replace("query.zarr", "query.npy"), os.stat("query.npy")
    interrupt(line, job.receipts)
    if change == "input":
        np.save("query.npy", queries[::-1])
        os.utime("query.npy", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    done = summary(line + (" --metric l1" if change == "settings" else ""))
    assert done["blocks"]["reused"] == 0 and ".out.zarr.tileknn" not in names()


def test_an_input_that_changes_during_the_run_is_an_error(job):
    np.save("query.npy", zarr.open_array("query.zarr/features", mode="r")[...])
    with start(job.line.replace("query.zarr", "query.npy")) as running:
        wait_for(job.partials)
        np.save("query.npy", np.ones((3, 32)))
        errors = running.communicate()[1]
    assert running.returncode == 2 and "changed while" in errors and not Path("out.zarr").exists()


@pytest.mark.parametrize("output", ["out.zarr", "out.csv"])
def test_repeating_overwriting_and_locking(job, output):
    plain, slow = (line.replace("out.zarr", output) for line in (job.plain, f"{job.line} -k 2"))

    def state():
        return contents(output) or Path(output).read_bytes(), Path(output).stat().st_mtime_ns

    cli(plain)
    before, again = state(), summary(f"{plain} -k 5 --metric l2 --workers 1")
    assert again["blocks"]["reused"] == again["blocks"]["total"] and again["scores"] == job.scores
    assert "--overwrite" in refusal(slow)
    with start(f"{slow} --overwrite") as running:
        wait_for(job.partials)
        running.send_signal(signal.SIGSTOP)
        assert listening(running.pid) == set()
        assert "Another run" in cli(f"{slow} --overwrite", 75).stderr
        running.kill()
    assert state() == before
    assert summary(f"{slow} --overwrite")["blocks"]["reused"]
    assert state()[0] != before[0] and f".{output}.tileknn" not in names()


def test_a_full_disk_fails_cleanly_and_resumes(job):
    """A limit on file size fails writes as a full disk does: here the table's, after the search."""
    line = "search train.zarr query.zarr -o out.csv --block-rows 64"
    _, errors = process(
        line, 1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    )
    assert "Free some space" in errors and "Traceback" not in errors and not Path("out.csv").exists()
    done = summary(line)
    assert done["blocks"]["reused"] == done["blocks"]["total"]
    assert len(Path("out.csv").read_text().splitlines()) == 1 + 5 * 1024


def test_an_interrupted_import_is_no_dataset(here):
    np.lib.format.open_memmap("rows.npy", "w+", np.uint8, (400_000, 1000)).flush()
    interrupt("import rows.npy -o out.zarr", lambda: list(here.glob(".out*/*/*/source/features/c.*")))
    assert "does not exist" in refusal("search out.zarr -o near.zarr")
    assert summary("import rows.npy -o out.zarr")["rows"] == 400_000 and names() == ["out.zarr", "rows.npy"]


def test_cross_validation_resumes(job):
    line = "cv train.zarr --sample 3000 -k 1,3 --scale standard"
    interrupt(f"{line} -o out.zarr --span-rows 100", lambda: list(Path().glob(".out*/*/*/*/receipts/*.done")))
    resumed, fresh = summary(f"{line} -o out.zarr"), summary(f"{line} -o fresh.zarr")
    assert resumed["blocks"]["reused"] and resumed["results"] == fresh["results"]
    assert contents("out.zarr") == contents("fresh.zarr")
