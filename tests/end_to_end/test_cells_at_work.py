"""Cells under kills, on a cluster and an object store, and under the least ceiling."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

from benchmarks.process import tileknn
from tests.cells import force_cells
from tests.commands import chunks, cli, contents, summary
from tests.end_to_end.deaths import KILLED, Child
from tests.end_to_end.servers import scheduler, worker
from tests.end_to_end.store_model import files_under
from tests.oracle import nearest
from tileknn.storage.location import Location

pytestmark = pytest.mark.usefixtures("here")
JOBS = [
    "search {0} --id name --drop kind",
    "predict {0} {0} --id name --label kind",
    "fit {0} --id name --label kind",
]


def write_rows(count):
    rows = np.random.default_rng(0).random((count, 2))
    names = [f"row {row}" for row in range(count)]
    pd.DataFrame(rows, columns=["x", "y"]).assign(name=names, kind=np.arange(count) % 3).to_parquet(
        "rows.parquet"
    )
    return rows


@pytest.mark.parametrize("kills", [2, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("job", JOBS)
def test_the_same_command_after_a_kill_gives_the_undisturbed_files(job, kills, monkeypatch):
    force_cells(monkeypatch.setattr, piece_bytes=2**13, most_slices=3)
    write_rows(200)
    line = f"{job.format('rows.parquet')} -k 2 -o"
    cli(f"{line} whole.zarr")
    changes = Child(lambda: cli(f"{line} counted.zarr")).changes
    for at in random.Random(0).sample(range(changes * 9 // 10), kills):
        assert Child(lambda at=at: cli(f"{line} {at}.zarr"), at).code == KILLED
        cli(f"{line} {at}.zarr --workers {1 + at % 2}")
        assert contents(f"{at}.zarr") == contents("whole.zarr"), at
    assert not list(Path().glob(".*.tileknn"))


@pytest.mark.slow
def test_a_cluster_on_an_object_store_gives_the_bytes_of_threads(prefix, tmp_path, monkeypatch):
    write_rows(1000)
    lines = [job.format("rows.parquet") for job in JOBS] + ["predict {}/2.zarr rows.parquet"]
    force_cells(monkeypatch.setattr, piece_bytes=2**16, most_slices=16)
    with scheduler(tmp_path) as address, worker(address, tmp_path), worker(address, tmp_path):
        for number, line in enumerate(lines):
            cli(f"{line.format('.')} -o {number}.zarr")
            assert "cells" in summary(f"{line.format(prefix)} -o {prefix}/{number}.zarr --cluster {address}")
            stored = Location.of(f"{prefix}/{number}.zarr")
            theirs = {name: (stored / name).read() for name in files_under(stored.url) if name != "zarr.json"}
            assert theirs == chunks(f"{number}.zarr")


@pytest.mark.slow
def test_a_search_that_chooses_cells_keeps_to_a_small_ceiling():
    rows = write_rows(1_000_000)
    for line, megabytes in (
        ("search rows.parquet --drop kind -o near.zarr", 500),
        ("cv rows.parquet --label kind -k 5 --scale none -o cv.zarr", 530),  # Under less, it scans every row.
        ("fit rows.parquet --label kind -o model.zarr", 500),
    ):
        run = tileknn(*line.split(), "--id", "name", "--memory", f"{megabytes}MB")
        assert run.peak <= megabytes * 1e6 and run.summary["cells"]["count"] > 100
    near = zarr.open_group("near.zarr", mode="r")
    distances, indices = nearest(rows, rows[-3:], 6, "euclidean")
    assert np.array_equal(near["distances"][-3:], distances[:, 1:])
    assert near["neighbor_id"][-3:].tolist() == [[f"row {row}" for row in found] for found in indices[:, 1:]]
