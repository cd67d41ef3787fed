"""Radii, groups, duplicates and stored searches under kills, on a cluster and under a small ceiling."""

import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import zarr

from benchmarks.process import tileknn
from tests.commands import chunks, cli, contents
from tests.end_to_end.deaths import KILLED, Child
from tests.end_to_end.servers import scheduler, worker
from tests.end_to_end.store_model import files_under
from tests.jobs.questions import write_tables
from tests.jobs.test_sparse import texts
from tests.oracle import flat, lists
from tileknn.pipeline.stages import leaves as decide
from tileknn.storage.location import Location

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("here")]
JOBS = [
    "search {}/rows.zarr --radius 1 --among other-groups",
    "search {}/rows.zarr --radius 1 -k 3 --among same-group",
    "dedup {}/rows.zarr --radius 1",
    "dedup {}/rows.zarr --among same-group --prefer c",
    "dedup {}/rows.zarr --radius 1 --among same-group --prefer c",
    "outliers {}/rows.zarr -k 4",
    "outliers {0}/rows.zarr {0}/rows.zarr -k 4 --span-rows 70",
    "predict {0}/rows.zarr {0}/rows.zarr --coverage 0.8 --proba",
    "predict {0}/rows.zarr --from {0}/near.zarr -k 2",
    "dedup {}/sparse.zarr --radius 0.4 --metric cosine",
    "search {}/sparse.zarr -k 3 --metric cosine --span-rows 70",
    "search {}/rows.zarr -k 3 --metric ip --span-rows 70",
]
UPDATE = "search {}/rows.zarr --update"


def make_stores(place, monkeypatch):
    """A dataset that has grown since `old.zarr` was searched."""
    monkeypatch.setattr(decide, "_MOST_LEAF_ROWS", 64)
    write_tables([("train", 200), ("more", 10)])
    cli(f"import train.parquet --id name --features a,b,c --group g --label y -o {place}/rows.zarr")
    cli(f"search {place}/rows.zarr -o {place}/old.zarr")
    cli(f"import more.parquet --append -o {place}/rows.zarr")
    cli(f"search {place}/rows.zarr -o {place}/near.zarr")
    scipy.sparse.save_npz("sparse.npz", texts(200))
    cli(f"import sparse.npz -o {place}/sparse.zarr")


@pytest.mark.parametrize("job", [*JOBS, UPDATE])
def test_the_same_command_after_a_kill_gives_the_undisturbed_files(job, monkeypatch):
    make_stores(".", monkeypatch)

    def command(name):
        if job == UPDATE:
            shutil.copytree("old.zarr", f"{name}.zarr")
        return partial(cli, f"{job.format('.')} -o {name}.zarr")

    command("whole")()
    changes = Child(command("counted")).changes
    for at in random.Random(0).sample(range(changes * 9 // 10), 6):
        run = command(at)
        assert Child(run, at).code == KILLED
        run()
        assert contents(f"{at}.zarr") == contents("whole.zarr"), at
    assert not list(Path().glob(".*.tileknn"))


def test_a_cluster_on_an_object_store_gives_the_bytes_of_threads(prefix, tmp_path, monkeypatch):
    for place in (".", prefix):
        make_stores(place, monkeypatch)
    with scheduler(tmp_path) as address, worker(address, tmp_path, "--nthreads", "2"):
        for name, line in [*enumerate(JOBS), ("old", UPDATE)]:
            cli(f"{line.format('.')} -o {name}.zarr")
            cli(f"{line.format(prefix)} -o {prefix}/{name}.zarr --cluster {address}")
            stored = Location.of(f"{prefix}/{name}.zarr")
            theirs = {file: (stored / file).read() for file in files_under(stored.url) if file != "zarr.json"}
            assert theirs == chunks(f"{name}.zarr"), line


def test_long_lists_and_very_many_copies_keep_to_the_ceiling():
    """The first query alone has a million."""
    rows = np.random.default_rng(0).random((1_000_000, 1))
    np.save("rows.npy", rows)
    np.save("queries.npy", queries := np.array([[0.5], [0.9], [-0.2], [9]]))
    run = tileknn(
        *["search", "rows.npy", "queries.npy", "--radius", "0.5", "--memory", "550MB", "-o", "near.zarr"]
    )
    assert run.peak <= 5.5e8
    near = zarr.open_group("near.zarr", mode="r")
    for name, right in zip(
        ("distances", "indices", "offsets"), flat(lists(rows, queries, radius=0.5)), strict=True
    ):
        assert np.array_equal(near[name][:], right)
    np.save("rows.npy", np.rint(3 * rows))
    run = tileknn(*["dedup", "rows.npy", "--memory", "550MB", "-o", "dedup.parquet"])
    assert run.peak <= 5.5e8 and run.summary["duplicates"] == len(rows) - 4


@pytest.mark.parametrize(
    "job", ["search rows.npz queries.npz --metric cosine", "fit rows.npz --metric cosine"]
)
def test_sparse_rows_of_very_uneven_length_keep_to_the_ceiling(job):
    """A few hundred neighboring rows hold most of the 360 MB."""
    lengths = np.r_[np.full(300_000, 3), np.full(300, 100_000)]
    starts, random = np.r_[0, lengths.cumsum()], np.random.default_rng(0)
    columns = (np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)) * 160 + random.integers(
        0, 160, starts[-1]
    )
    rows = scipy.sparse.csr_array(
        (random.random(starts[-1]), columns.astype(np.int32), starts), (len(lengths), 2**24)
    )
    scipy.sparse.save_npz("rows.npz", rows, compressed=False)
    scipy.sparse.save_npz("queries.npz", rows[[5, 77, 300_001]], compressed=False)
    run = tileknn(*job.split(), "--memory", "600MB", "-o", "out.zarr")
    assert run.peak <= 6e8
    if job.startswith("search"):
        assert zarr.open_group("out.zarr", mode="r")["indices"][:, 0].tolist() == [5, 77, 300_001]
