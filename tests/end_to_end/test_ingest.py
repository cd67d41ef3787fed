"""Imports and folders of parts that are written by tasks: killed, frozen, on S3, and on real workers."""

import json
import os
import signal
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from distributed import Client

import tileknn
from tests.commands import (
    chunks,
    cli,
    contents,
    names,
    process,
    refusal,
    start,
    summary,
    wait_for,
    write_blobs,
)
from tests.end_to_end.deaths import KILLED, Child, after_a_lease
from tests.end_to_end.servers import scheduler, worker
from tests.end_to_end.store_model import files_under
from tests.end_to_end.test_commits import moments, published, restore, saved
from tests.jobs.sections import short_parts, table, tiny, write_parquet
from tests.jobs.test_ingest import SOURCES, one_parquet, text_files
from tileknn.jobs.commands.export import export

IMPORT = "import old.parquet --label kind --id id -o {}/a.zarr"
SEARCH = "search rows.csv --label kind -o {}/a.zarr -k 1"
EXPORT = "export {0}/a.zarr -o {0}/a.parquet/"
# By name: what is there before, and the job.
JOBS = {
    "import": ([], IMPORT),
    "append": ([IMPORT], "import new.parquet --append -o {}/a.zarr"),
    "export": ([SEARCH], EXPORT),
    "overwrite": ([SEARCH, "search rows.csv --label kind -k 2 -o {}/a.parquet/"], f"{EXPORT} --overwrite"),
}
# Where, what, and at every how many changes to storage.
KILLS = [("disk", "import", 13), ("disk", "append", 13), ("s3", "append", 47)]
KILLS += [("disk", "export", 3), ("disk", "overwrite", 3), ("plain", "overwrite", 2), ("s3", "overwrite", 8)]
slow = pytest.mark.slow
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def small(here):
    write_parquet("old.parquet", table(37))
    write_parquet("new.parquet", table(30, 1, 100))
    write_blobs("rows.csv", 20)
    with tiny(1000), short_parts():
        yield


def table_in(place):
    """What Arrow makes of the folder: nothing, its rows, or an error."""
    if not any(name.startswith("a.parquet/") for name in files_under(place)):
        return None
    try:
        if "://" not in place:
            return pq.read_table(f"{place}/a.parquet").to_pydict()
        import s3fs

        s3 = s3fs.S3FileSystem(use_listings_cache=False)
        return pq.read_table(f"{place[5:]}/a.parquet", filesystem=s3).to_pydict()
    except pa.ArrowInvalid:
        return "refused"


@pytest.mark.parametrize(
    ("kind", "job", "step"),
    [("plain", "overwrite", None), *(pytest.param(*one, marks=slow) for one in KILLS)],
)
def test_a_kill_loses_no_finished_task_and_shows_no_half_output(kind, job, step, place, small):
    earlier, line = JOBS[job]
    for one in earlier:
        cli(one.format(place))
    line = f"{line.format(place)} --workers 1"
    start, old = saved(place), (published(place), table_in(place))
    cli(line)
    undisturbed, new = saved(place), (published(place), table_in(place))
    restore(place, start)
    changes = Child(lambda: cli(line)).changes
    for at in moments(changes, every=False) if step is None else range(step // 2, changes, step):
        restore(place, start)
        assert Child(lambda: cli(line), at).code == KILLED, at
        is_old, found = published(place) == old[0], table_in(place)
        assert is_old or published(place) == new[0], at
        assert found in (old[1], new[1]) or (kind != "disk" and found == "refused"), at
        if found == "refused" and "a.parquet/UNFINISHED.parquet" in files_under(place):
            assert "unfinished" in refusal(f"info {place}/a.parquet")
        left = saved(place)
        receipts = [name for name in left if name.endswith(".done") and "seam" not in name]
        again = summary(line)
        assert saved(place) == undisturbed, at
        if job in ("import", "append") and is_old and any("source/features/c" in name for name in left):
            assert again["blocks"]["reused"] == len(receipts), at


def test_an_export_that_is_killed_keeps_its_parts(small):
    cli(SEARCH.format("."))
    line = f"{EXPORT.format('.')} --workers 1"
    for at in range(100):
        assert Child(lambda: cli(line), at).code == KILLED
        if receipts := list(Path().glob(".a.parquet.tileknn/*/*.done")):
            break
    (first,) = [receipt.parent / json.loads(receipt.read_bytes()[:-4])[0] for receipt in receipts]
    os.link(first, "first")
    cli(line)
    assert os.path.samefile("first", "a.parquet/part-00000.parquet")


@slow
@pytest.mark.parametrize("kind", ["plain", "s3"])
def test_a_frozen_export_that_wakes_after_a_takeover_harms_nothing(kind, place, small):
    first, second = (f"search rows.csv --label kind -k {k} -o {place}/a.parquet/ --overwrite" for k in (1, 2))
    cli(SEARCH.format(place))
    cli(second)
    start, expected = saved(place), table_in(place)
    job = partial(
        export, f"{place}/a.zarr", {"output": f"{place}/a.parquet/", "overwrite": True, "workers": 1}
    )
    cli(first)
    own, takeovers = table_in(place), 0
    restore(place, start)
    for at in range(Child(job).changes)[:: 9 if kind == "s3" else 3]:
        restore(place, start)
        with Child(job, at, signal.SIGSTOP) as child:
            with after_a_lease():
                cli(second)
            code = child.wake()
        assert (code, table_in(place)) in [(75, expected), (0, expected), (0, own)], at
        takeovers += code == 75
    assert takeovers


@pytest.fixture(scope="module")
def client(tmp_path_factory, server):
    """Two worker processes in another working directory."""
    folder = tmp_path_factory.mktemp("cluster")
    with (
        scheduler(folder) as address,
        worker(address, folder),
        worker(address, folder, "--nthreads", "2"),
        Client(address, set_as_default=False) as client,
    ):
        client.wait_for_workers(2)
        yield client


@slow
@pytest.mark.parametrize("make", SOURCES)
def test_workers_store_what_one_pass_stores(here, client, caplog, make):
    source, options = make()
    with tiny(None):
        tileknn.import_data(source, output="one.zarr", **options)
    with tiny():
        assert (
            tileknn.import_data(source, output="out.zarr", client=client, **options).summary["blocks"][
                "total"
            ]
            > 2
        )
    assert contents("out.zarr") == contents("one.zarr") and "could not read" not in caplog.text


@slow
@pytest.mark.parametrize("make", [one_parquet, text_files])
def test_workers_that_share_only_a_bucket_leave_a_local_source_to_the_client(
    here, client, prefix, caplog, make
):
    source, options = make()
    private = f"/proc/self/cwd/{source}"  # It leads each process to its own folder, as a node's disk would.
    with tiny(None, 64):
        tileknn.import_data(private, output="one.zarr", **options)
    with tiny(5000, 64):
        tileknn.import_data(private, output=f"{prefix}/out.zarr", client=client, **options)
    assert saved(f"{prefix}/out.zarr") == contents("one.zarr") and "could not read" in caplog.text


@slow
def test_a_job_on_a_cluster_reads_and_writes_a_bucket(small, client, server, prefix, caplog):
    server.put("old.parquet", f"{prefix}/old.parquet")
    options = {"label": "kind", "id": "id", "k": 2}
    tileknn.search("old.parquet", output="one.parquet", **options)
    tileknn.search(f"{prefix}/old.parquet", output=f"{prefix}/a.parquet/", client=client, **options)
    assert (
        table_in(prefix) == pq.read_table("one.parquet").to_pydict() and "could not read" not in caplog.text
    )


@slow
@pytest.mark.parametrize("result", ["a.zarr", "/proc/self/cwd/a.zarr"])
def test_an_export_on_a_cluster(small, client, result):
    cli(SEARCH.format("."))
    cli("export a.zarr -o one.parquet")
    cli(f"export {result} -o a.parquet/ --cluster {client.scheduler.address}")
    assert len(names("a.parquet")) > 2 and pq.read_table("a.parquet").equals(pq.read_table("one.parquet"))


@slow
@pytest.mark.parametrize("persisted", [False, True])
def test_a_dask_array_is_computed_by_the_workers(here, client, caplog, persisted):
    values, log = np.random.default_rng(0).normal(size=(1000, 4)), here / "computed"

    def noted(block):
        with open(log, "a") as file:
            file.write(f"{os.getpid()}\n")
        return block

    lazy = da.from_array(values, (50, 4)).map_blocks(noted, meta=values[:0])
    with tiny(), Client(client.scheduler.address) if persisted else nullcontext():
        tileknn.import_data(values, output="one.zarr")
        tileknn.import_data(lazy.persist() if persisted else lazy, output="out.zarr", client=client)
    assert chunks("out.zarr") == chunks("one.zarr") and "could not read" not in caplog.text
    assert log.read_text().split().count(str(os.getpid())) <= 3  # The rows by which workers are checked.


@slow
@pytest.mark.parametrize("obstacle", ["unseen store", "no pickle"])
def test_a_dask_array_that_workers_cannot_compute(here, client, caplog, obstacle):
    """To a worker, Zarr would give fill values for the store."""
    values, lock = np.random.default_rng(0).normal(size=(300, 4)), threading.Lock()
    zarr.create_array("private.zarr", data=values, chunks=(50, 4))
    lazy = da.from_zarr("/proc/self/cwd/private.zarr")
    if obstacle == "no pickle":
        lazy = da.from_array(values, (50, 4)).map_blocks(
            lambda block: lock and block, meta=values[:0], name="locked"
        )
    with tiny():
        tileknn.import_data(values, output="one.zarr")
        tileknn.import_data(lazy, output="out.zarr", client=client)
    assert chunks("out.zarr") == chunks("one.zarr") and "could not read" in caplog.text


@slow
def test_a_large_import_outlives_a_worker_and_its_client(here, tmp_path_factory):
    """With sections and chunks of their real sizes."""
    rng, elsewhere = np.random.default_rng(0), tmp_path_factory.mktemp("cluster")
    columns = {f"f{at}": np.tile(rng.normal(size=1000), 150) for at in range(32)}
    for number in range(5):
        write_parquet(
            f"parts/{number}.parquet", columns | {"y": rng.integers(0, 3 + number, 150_000)}, 50_000
        )
    line = "import parts --label y -o out.zarr"
    planned = summary(f"{line} --dry-run")["plan"]

    def receipts():
        return len(list(here.glob(".out.zarr.tileknn/*/*/sections/*.done")))

    with scheduler(elsewhere) as address, start(f"{line} --cluster {address}") as running:
        with worker(address, elsewhere):
            wait_for(receipts)
        before = receipts()
        with worker(address, elsewhere):
            wait_for(lambda: receipts() > before)
            running.kill()
    done = receipts()
    resumed = json.loads(process(f"{line} --memory 700MB --workers 8 --json")[0])
    assert resumed["blocks"] == {"total": planned["tasks"], "reused": done} and resumed["peak_memory"] < 7e8
    with tiny(None, chunk_rows=None):
        cli(line.replace("out.", "one."))
    assert contents("out.zarr") == contents("one.zarr")
