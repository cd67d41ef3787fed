"""`dedup`: in row order, keep a row unless an earlier kept row is within the radius."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from tests import oracle
from tests.cells import force_cells
from tests.commands import cli, contents, refusal, summary
from tests.jobs.questions import fail_once, features, tied, write_tables
from tileknn.jobs.report import duplicates
from tileknn.pipeline.kernels.finds import Finds
from tileknn.pipeline.stages import leaves as decide

pytestmark = pytest.mark.usefixtures("here")
LINE = "dedup train.parquet --id name --features a,b,c --radius 1"


@pytest.fixture
def small_leaves(monkeypatch):
    monkeypatch.setattr(decide, "_MOST_LEAF_ROWS", 32)


@pytest.mark.usefixtures("small_leaves")
@settings(max_examples=20)
@given(st.integers(1, 300), st.sampled_from([None, 0.5, 1, 2, 99]), st.booleans())
def test_the_decisions_are_the_oracles(count, radius, is_sorted):
    """In sorted rows, each decision hangs on the last."""
    rows = np.sort(tied(count, 2, count), axis=0) if is_sorted else tied(count, 2, count)
    found, (distances, indices) = tileknn.dedup(rows, radius=radius), oracle.duplicates(rows, radius or 0)
    assert np.array_equal(found.duplicate_of, indices) and np.array_equal(found.keep, indices < 0)
    assert np.array_equal(found.distance, distances, equal_nan=True)
    assert found.summary["duplicates"] == (indices >= 0).sum()


def test_tables_name_the_kept_row_and_a_bad_row_is_kept():
    table, _ = write_tables()
    table.loc[5, "b"] = np.nan
    table.to_parquet("train.parquet")
    good = table.drop(5).reset_index()
    distances, indices = oracle.duplicates(features(good), 1)
    assert "row" in refusal(f"{LINE} -o out.csv")
    for name, read in (("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)):
        assert "of them duplicates" in cli(f"{LINE} --bad-rows skip --keep y -o {name}").stdout
        written = read(name)
        assert list(written) == ["id", "keep", "duplicate_of", "distance", "status", "y"]
        assert written.keep[5] and written.status[5] != "ok" and written.id.tolist() == table.name.tolist()
        written = written.drop(5)
        assert written.keep.tolist() == (indices < 0).tolist()
        assert written.duplicate_of.dropna().tolist() == good.name[indices[indices >= 0]].tolist()
        assert np.allclose(written.distance, distances, equal_nan=True)
    found = tileknn.dedup(good, id="name", features="a,b,c", radius=1, output="again.csv")
    assert found.keep.tolist() == (indices < 0).tolist() and found.duplicate_id[indices >= 0][0] in set(
        good.name
    )
    Path("job.toml").write_text(
        'command = "dedup"\ndata = "train.parquet"\nfeatures = "a,c"\noutput = "job.zarr"\n'
    )
    cli("run job.toml")
    assert xarray.open_zarr("job.zarr").keep.values.tolist() == (~table.duplicated(["a", "c"])).tolist()
    assert "no lists of neighbors" in refusal("export job.zarr -o graph.npz")


def test_no_plan_and_no_interruption_changes_a_byte(here, monkeypatch):
    write_tables()
    cli(f"{LINE} -o whole.zarr")
    monkeypatch.setattr(decide, "_MOST_LEAF_ROWS", 64)
    force_cells(monkeypatch.setattr, cells=4, piece_bytes=2**15)
    fail_once(monkeypatch, decide._Leaves, "decide", 7)
    cli(f"{LINE} -o out.zarr", 130)
    next(here.glob(".out*/*/dedup-*/kept/128/features/c.*")).write_bytes(b"damaged")
    assert summary(f"{LINE} -o out.zarr")["blocks"]["reused"] >= 5
    assert contents("out.zarr") == contents("whole.zarr")


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_very_many_copies_meet_few_rows_each(noise, monkeypatch):
    monkeypatch.setattr(decide, "_MOST_LEAF_ROWS", 4096)
    rows, pairs, scan = noise * np.random.default_rng(0).random((40_000, 3)), [], Finds.scan

    def counted(finds, *given):
        before = finds.pairs
        scan(finds, *given)
        pairs.append((finds.pairs - before) * (finds.k == 1))  # Not the sample for the report.

    monkeypatch.setattr(Finds, "scan", counted)
    assert tileknn.dedup(rows, radius=0.01).duplicate_of.tolist() == [-1] + [0] * 39_999
    assert 0 < sum(pairs) < len(rows)


def test_the_report_has_the_largest_groups_and_the_distances(monkeypatch):
    monkeypatch.setattr(duplicates, "_COUNTED_AT_ONCE", 64)
    images = np.random.default_rng(0).random((300, 4, 4))
    images[200:240], images[250:257] = images[150], images[7] + 1e-4
    names = [f"<b>{row}" for row in range(300)]
    tileknn.dedup(images, id=names, radius=0.01, output="out.zarr", report="page.html")
    page = Path("page.html").read_text()
    assert (
        page.index("&lt;b&gt;150")
        < page.index("&lt;b&gt;200")
        < page.index("&lt;b&gt;7")
        < page.index("&lt;b&gt;250")
    )
    assert "<td>40</td>" in page and "<td>7</td>" in page and page.count("data:image/png") == 12
    assert "Choosing a radius" in page and "16.0% have an exact copy" in page and "image/svg" in page
    cli("report out.zarr -o later.html")
    assert "<td>40</td>" in Path("later.html").read_text()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 2, 4, 8]),
        ({"among": "same-group"}, [3, 3, 6, 6]),
        ({"where": "x > 0"}, [2, 2, 4, 8]),
        ({"where": "x > 0", "among": "same-group"}, [6, 6]),
        ({"where": "x > 7"}, []),
    ],
)
def test_the_reports_distances_are_to_rows_that_may_be_duplicates(options, expected):
    table = pd.DataFrame({"x": [0.0, 1, 3, 7, 15], "shop": list("ababc")})
    group = {"group": "shop"} if "among" in options else {}
    tileknn.dedup(table, features="x", output="out.zarr", report="page.html", **group, **options)
    assert xarray.open_zarr("out.zarr", consolidated=False)["typical_distance"].values.tolist() == expected


def test_a_table_needs_no_search_until_its_report_is_asked_for():
    rows = np.random.default_rng(0).random((50, 3))
    assert tileknn.dedup(rows, output="out.csv").summary["kernels"] == ["hashes"]
    tileknn.dedup(rows, output="out.csv", report="page.html")
    assert "Choosing a radius" in Path("page.html").read_text()


def test_hashes_are_decided_in_larger_leaves_with_the_same_answer(monkeypatch):
    monkeypatch.setattr(decide, "_LEAF_SECONDS", 0.002)
    hashes, sources = (
        np.random.default_rng(0).integers(0, 256, (40_000, 8), np.uint8),
        np.arange(0, 30_000, 7),
    )
    hashes[sources + 9_999] = hashes[sources] ^ np.array([1, 0, 0, 16, 0, 0, 0, 128], np.uint8)
    options = {"metric": "hamming", "packed_bits": True, "radius": 3 / 64}
    indexed = tileknn.dedup(hashes, **options)
    monkeypatch.setattr(decide, "_suits_index", lambda *given: False)
    plain = tileknn.dedup(hashes, **options)
    assert indexed.summary["blocks"]["total"] < plain.summary["blocks"]["total"]
    assert np.array_equal(indexed.duplicate_of, plain.duplicate_of)
    assert np.array_equal(indexed.duplicate_of[sources + 9_999], sources)
