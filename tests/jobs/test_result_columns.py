"""A column is added to results by one record."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray

import tileknn
from tests.commands import blobs, cli
from tileknn.storage.store.result_columns import COLUMNS, Column

FARTHEST = Column(lambda block: np.nanmax(block.distances, axis=1), heading="farthest")
MARGINS = Column(lambda block: block.distances - block.distances[:, :1], per="neighbor", heading="margin")
VOTED = Column(
    lambda block: block.class_shares > 0,
    np.dtype(bool),
    per="class",
    when=lambda contents: contents.has_classes,
    heading="voted",
)
ROWS, LABELS = blobs(60)
QUERIES = np.vstack([np.full((1, ROWS.shape[1]), np.nan), ROWS[:19] + 0.25])  # The first has no answer.
TABLES = {".csv": lambda path: pd.read_csv(path, float_precision="round_trip"), ".parquet": pd.read_parquet}

pytestmark = pytest.mark.usefixtures("here")


def predict(**options):
    return tileknn.predict(ROWS, QUERIES, label=LABELS, k=3, bad_rows="skip", **options)


def search(**options):
    return tileknn.search(ROWS, QUERIES, k=3, bad_rows="skip", **options)


def test_a_result_and_its_store_have_the_new_columns(monkeypatch):
    plain = predict(proba=True)
    for name, column in {"farthest": FARTHEST, "margins": MARGINS, "voted": VOTED}.items():
        monkeypatch.setitem(COLUMNS, name, column)
    expected = {
        "farthest": (("row",), plain.distances[:, -1]),
        "margins": (("row", "rank"), plain.distances - plain.distances[:, :1]),
        "voted": (("row", "class"), plain.proba > 0),
    }
    results, store = [predict(), predict(output="out.zarr")], xarray.open_zarr("out.zarr", chunks=None)
    for name, (dimensions, values) in expected.items():
        assert store[name].dims == dimensions
        for found in (store[name].values, *(getattr(result, name) for result in results)):
            np.testing.assert_array_equal(found, values, strict=True)
    assert "farthest" in dir(search()) and "voted" not in dir(search())


@pytest.mark.parametrize("suffix", TABLES)
def test_a_table_of_predictions_shows_them_and_gives_them_back(monkeypatch, suffix):
    for name, column in {"farthest": FARTHEST, "margins": MARGINS, "voted": VOTED}.items():
        monkeypatch.setitem(COLUMNS, name, column)
    whole, result, table = predict(), predict(output=f"out{suffix}"), TABLES[suffix](f"out{suffix}")
    by_class = ["voted_0", "voted_1", "voted_2"]
    assert list(table) == ["id", "prediction", "confidence", "status", "farthest", *by_class]
    for shown, name in (("farthest", "farthest"), (by_class, "voted")):
        np.testing.assert_array_equal(table[shown], getattr(whole, name))
        np.testing.assert_array_equal(getattr(result, name), getattr(whole, name), strict=True)


@pytest.mark.parametrize("suffix", TABLES)
def test_a_table_of_neighbors_shows_them_and_gives_them_back(monkeypatch, suffix):
    monkeypatch.setitem(COLUMNS, "margins", MARGINS)
    monkeypatch.setitem(COLUMNS, "farthest", FARTHEST)
    whole, result, table = search(), search(output=f"out{suffix}"), TABLES[suffix](f"out{suffix}")
    assert list(table) == ["id", "rank", "neighbor", "distance", "status", "margin", "farthest"]
    np.testing.assert_array_equal(table["margin"], [np.nan, *whole.margins[1:].ravel()])
    np.testing.assert_array_equal(table["farthest"], [np.nan, *whole.farthest[1:].repeat(3)])
    np.testing.assert_array_equal(result.margins, whole.margins, strict=True)
    np.testing.assert_array_equal(result.farthest, whole.farthest, strict=True)


@pytest.mark.parametrize(("suffix", "table_bytes"), [(".zarr", 0), (".csv", 19), (".parquet", 8)])
def test_the_dry_run_counts_a_new_column(monkeypatch, suffix, table_bytes):
    queries = np.tile(ROWS, (2**14 // len(ROWS) + 1, 1))[: 2**14]

    def planned():
        options = {"k": 1, "block_rows": 1024, "workers": 1, "dry_run": True}  # With small checkpoints.
        result = tileknn.predict(ROWS, queries, label=LABELS, output=f"out{suffix}", **options)
        return result.summary["plan"]["bytes_to_write"] / len(queries)

    without = planned()
    monkeypatch.setitem(COLUMNS, "farthest", FARTHEST)
    assert planned() - without == pytest.approx(8 + table_bytes, abs=0.5)


def test_a_stored_kept_column_is_not_taken_for_a_newer_column_of_its_name(monkeypatch):
    frame = pd.DataFrame({"x": [0.0, 1.0, 3.0], "margins": ["1.50", "2", "3"]})
    tileknn.search(frame, k=1, features="x", keep="margins", output="old.zarr")
    cli("export old.zarr -o before.csv")
    monkeypatch.setitem(COLUMNS, "margins", MARGINS)
    cli("export old.zarr -o after.csv")
    assert Path("after.csv").read_text() == Path("before.csv").read_text()


def test_the_estimators_go_by_the_same_records(monkeypatch):
    classifier = tileknn.KNeighborsClassifier(3).fit(ROWS, LABELS)
    regressor = tileknn.KNeighborsRegressor(3).fit(ROWS, LABELS)
    shares, farthest = classifier.predict_proba(ROWS), regressor.kneighbors(ROWS)[0][:, -1]
    monkeypatch.setitem(COLUMNS, "proba", VOTED)
    monkeypatch.setitem(COLUMNS, "prediction", FARTHEST)
    np.testing.assert_array_equal(classifier.predict_proba(ROWS), shares > 0, strict=True)
    np.testing.assert_array_equal(regressor.predict(ROWS), farthest)
