"""`search --radius`: lists of any length, in every form and on any plan."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from benchmarks.ceiling import DISK_FACTOR, folder_bytes
from tests import oracle
from tests.cells import force_cells
from tests.commands import cli, contents, names, refusal, summary
from tests.jobs.questions import assert_flat, fail_once, features, tied, write_tables
from tileknn.pipeline.cells import arranging
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.radius import lists, tiles
from tileknn.pipeline.search.sink import Sink
from tileknn.pipeline.shuffle import costs
from tileknn.storage.writers import sizes

pytestmark = pytest.mark.usefixtures("here")
TABLES = "--id name --features a,b,c"


@pytest.fixture(autouse=True)
def several_buckets(monkeypatch):
    monkeypatch.setattr("tileknn.pipeline.stages.within._PAIRS_WORTH_A_TASK", 1)


@settings(max_examples=25)
@given(
    st.integers(1, 300),
    st.none() | st.integers(1, 200),
    st.sampled_from([0, 0.5, 1.5, 99]),
    st.none() | st.integers(1, 400),
    st.integers(20, 200),
)
def test_the_lists_are_the_oracles(rows, queries, radius, k, size):
    train, query = tied(rows), queries and tied(queries, seed=1)
    found = tileknn.search(train, query, radius=radius, k=k, block_rows=size, span_rows=size)
    assert_flat(found, oracle.lists(train, query, radius=radius, k=k))
    assert found.summary["pairs"] == len(found.indices) and found.summary["unanswered"] == 0


@pytest.mark.parametrize(
    "job",
    [
        "train.parquet --radius 1.5 --include-self",
        "train.parquet query.parquet --radius 2 --among other-groups --group g",
        "train.parquet --rows 70:400 --radius 3 --among same-group --group g",
        "train.parquet --radius 1 -k 3",
    ],
)
def test_no_plan_changes_a_byte(job, monkeypatch):
    """With small pieces, the pairs of a bucket are sorted on disk."""
    write_tables()
    line = f"search {job} {TABLES}"
    cli(f"{line} -o plain.zarr")
    cli(f"{line} -o small.zarr --block-rows 64 --span-rows 150")
    assert contents("small.zarr") == contents("plain.zarr")
    force_cells(monkeypatch.setattr, piece_bytes=2**14, arranged_queries="query" not in job)
    assert summary(f"{line} -o cells.zarr")["cells"]["count"] > 1
    assert contents("cells.zarr") == contents("plain.zarr")


def test_one_list_may_be_longer_than_a_task_can_hold(monkeypatch):
    monkeypatch.setattr(costs.SIZES, "piece_bytes", 2**12)
    monkeypatch.setattr(costs.SIZES, "most_slices", 4)
    train = tied(4000, 1)
    assert_flat(tileknn.search(train, train[:2], radius=2.5), oracle.lists(train, train[:2], radius=2.5))


def test_every_form_holds_the_same_pairs(monkeypatch):
    train, query = write_tables()
    query.loc[[0, 77], "a"] = np.nan
    query.to_parquet("query.parquet")
    expected = oracle.lists(features(train), features(query), radius=0.75)
    distances, indices, offsets = oracle.flat(expected)
    monkeypatch.setattr(sizes, "_GROUP_LINES", 50)
    line = f"search train.parquet query.parquet {TABLES} --radius 0.75 --bad-rows skip"
    for output in ("near.zarr --report near.html --keep y", "near.npz", "near.ibin"):
        assert summary(f"{line} -o {output}")["unanswered"] == 2
    stored = xarray.open_zarr("near.zarr")
    assert_flat(stored, expected)
    assert stored.neighbor_id.values.tolist() == train.name[indices].tolist()
    assert "neighbors within 0.75" in Path("near.html").read_text()
    graph = scipy.sparse.load_npz("near.npz")
    assert_flat({"distances": graph.data, "indices": graph.indices, "offsets": graph.indptr}, expected)
    words = np.fromfile("near.ibin", "<i4")
    assert words[: -len(indices)].tolist() == [len(query), len(indices), *np.diff(offsets), *indices]
    assert np.array_equal(words[-len(indices) :].view("<f4"), distances.astype("f4"))
    for name, read in (
        ("near.csv", pd.read_csv),
        ("near.parquet", pd.read_parquet),
        ("parts.parquet/", pd.read_parquet),
    ):
        cli(f"export near.zarr -o {name}")
        table = read(name)
        assert table.id[table.status != "ok"].tolist() == query.name[[0, 77]].tolist()
        pairs = table[table.status == "ok"]
        assert pairs.id.tolist() == query.name.repeat(np.diff(offsets)).tolist()
        assert pairs.y.tolist() == query.y.repeat(np.diff(offsets)).tolist()
        assert pairs.neighbor.tolist() == train.name[indices].tolist()
        assert pairs["rank"].tolist() == [rank + 1 for _, own in expected for rank in range(len(own))]
    options = {"id": "name", "features": "a,b,c", "bad_rows": "skip", "output": "direct.csv"}
    assert np.array_equal(
        tileknn.search("train.parquet", "query.parquet", radius=0.75, **options).distances, distances
    )
    assert "lists of one length" in refusal("export near.zarr -o near.ivecs")


def test_nothing_within_the_radius_is_an_answer():
    np.save("rows.npy", np.arange(64.0)[:, None])
    found = summary("search rows.npy --radius 0.5 -o near.zarr --report near.html")
    assert (found["pairs"], found["unanswered"]) == (0, 0)
    assert xarray.open_zarr("near.zarr").offsets.values.tolist() == [0] * 65
    cli("export near.zarr -o near.csv")
    assert Path("near.csv").read_text() == "id,rank,neighbor,distance\n"
    assert summary("search rows.npy rows.npy --rows 0:0 --radius 1 -o none.zarr")["rows"] == 0


def test_an_absurd_radius_is_refused_from_a_sample_with_one_that_works():
    np.save("rows.npy", np.random.default_rng(0).random((30_000, 2)))
    line = "search rows.npy -o near.zarr --radius"
    for message in (refusal(f"{line} 0.5"), refusal(f"{line} 0.5 --dry-run")):
        pairs = int(re.search(r"about ([\d,]+) pairs", message)[1].replace(",", ""))
        assert pairs == pytest.approx(0.483 * 30_000**2, rel=0.1) and "-k" in message
    assert names() == ["rows.npy"]
    smaller = re.search(r"below ([\d.]+)", message)[1]
    assert 60 < summary(f"{line} {smaller} --dry-run")["plan"]["pairs"] / 30_000 < 140
    assert summary(f"{line} 0.5 -k 2")["pairs"] == 60_000
    assert "below 0" in refusal("search rows.npy -o other.zarr --radius -1")


def test_a_radius_is_judged_by_the_pairs_that_the_groups_allow():
    np.save("rows.npy", np.random.default_rng(0).random((30_000, 2)))
    np.save("groups.npy", np.arange(30_000) // 3)
    line = "search rows.npy --group groups.npy -o near.zarr --radius 2 --among"
    assert "would give about" in refusal(f"{line} other-groups")
    assert summary(f"{line} same-group")["pairs"] == 60_000


@pytest.mark.parametrize("lost", ["checkpoint", "pieces"])
def test_pairs_whose_files_are_lost_are_found_again(lost, here, monkeypatch):
    np.save("rows.npy", rows := tied(600))
    line = "search rows.npy rows.npy --radius 1 --workers 1 --span-rows 100 -o near.zarr"
    with monkeypatch.context() as patched:
        fail_once(patched, tiles.RadiusTasks, "scan", 4)
        cli(line, 130)
    (checkpoint,) = sorted(here.glob(".near.zarr.tileknn/**/partials/*"), key=os.path.getmtime)[-1:]
    files = [checkpoint] if lost == "checkpoint" else list(checkpoint.parent.parent.glob("pairs/**/*"))
    assert any(map(Path.is_file, files))
    for file in filter(Path.is_file, files):
        file.write_bytes(b"") if lost == "checkpoint" else file.unlink()
    cli(line)
    assert_flat(xarray.open_zarr("near.zarr"), oracle.lists(rows, rows, radius=1))


def test_a_radius_that_only_an_outlier_makes_absurd_is_refused():
    rows = np.random.default_rng(0).random((200_000, 2))
    rows[[7, 150_001]] = [[1e6, 0], [0, 1e6]]
    np.save("rows.npy", rows)
    assert "would give about" in refusal("search rows.npy -o near.zarr --scale minmax --radius 0.001")


def test_the_disk_is_as_planned(monkeypatch):
    np.save("rows.npy", np.sort(np.random.default_rng(0).random((20_000, 1)), axis=0))
    line, seen, leave = "search rows.npy --radius 0.001 -o near.zarr", [], Threads.leave
    planned = summary(f"{line} --dry-run")["plan"]
    monkeypatch.setattr(Threads, "leave", lambda *given: seen.append(folder_bytes(".")) or leave(*given))
    assert summary(line)["pairs"] == pytest.approx(planned["pairs"], rel=0.15)
    assert planned["bytes_to_write"] / 2 <= max(seen) <= DISK_FACTOR * planned["bytes_to_write"]


@pytest.mark.parametrize(
    ("owner", "step"), [(tiles.RadiusTasks, "scan"), (lists._Sorter, "sort"), (Sink, "write_block")]
)
def test_it_resumes_under_another_plan(owner, step, monkeypatch):
    write_tables()
    line = f"search train.parquet {TABLES} --radius 1"
    cli(f"{line} -o whole.zarr")
    fail_once(monkeypatch, owner, step, 2 if owner is Sink else 3)
    cli(f"{line} -o near.zarr --block-rows 64 --workers 1", 130)
    blocks = summary(f"{line} -o near.zarr")["blocks"]
    assert 0 < blocks["reused"] == blocks["total"] - (step == "scan")
    assert contents("near.zarr") == contents("whole.zarr")


def test_cells_are_not_made_again_once_the_pairs_are_found(monkeypatch):
    write_tables()
    force_cells(monkeypatch.setattr, piece_bytes=2**16)
    fail_once(monkeypatch, lists._Sorter, "sort", 2)
    cli(line := f"search train.parquet {TABLES} --radius 1 -o near.zarr", 130)
    monkeypatch.setattr(arranging.RowSource, "read", None)
    blocks = summary(line)["blocks"]
    assert blocks["reused"] == blocks["total"] > 0


@pytest.mark.parametrize("is_noticed_at_once", [False, True])
def test_a_lost_piece_loses_no_pair(is_noticed_at_once, here, monkeypatch):
    write_tables()
    line, sorted_pairs = f"search train.parquet {TABLES} --radius 1 --block-rows 64", lists.sorted_pairs
    cli(f"{line} -o whole.zarr")

    def losing(*given, **options):
        next(here.glob(".near*/**/*.piece")).unlink()
        if not is_noticed_at_once:
            raise KeyboardInterrupt
        return sorted_pairs(*given, **options)

    with monkeypatch.context() as patch:
        patch.setattr(lists, "sorted_pairs", losing)
        cli(f"{line} -o near.zarr", 1 if is_noticed_at_once else 130)
    cli(f"{line} -o near.zarr")
    assert contents("near.zarr") == contents("whole.zarr")
