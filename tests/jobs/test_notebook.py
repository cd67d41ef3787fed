"""What a notebook or a prompt shows of a result, and of a job that is running."""

import re
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import tileknn
from tests.commands import blobs, wait_for
from tileknn.jobs import progress
from tileknn.storage.store.chunks import ChunkedRows
from tileknn.storage.workspace import output

pytestmark = pytest.mark.usefixtures("here")

X, Y = blobs(60, 2)
TABLE = pd.DataFrame({"length": X[:, 0], "width": X[:, 1], "kind": np.array(list("xyz"))[Y]})


def cells(page):
    return [re.findall("<t[hd][^>]*>(.*?)</t[hd]>", row) for row in re.findall("<tr>(.*?)</tr>", page)]


@pytest.mark.parametrize("name", [None, "a.zarr", "a.csv", "a.parquet", "a.parquet/"])
def test_a_prediction_shows_its_scores_features_warnings_and_first_lines(name):
    query = TABLE.assign(length=TABLE.length.mask(TABLE.index == 1))
    result = tileknn.predict(TABLE, query, label="kind", k=1, bad_rows="skip", output=name)
    page, (warning, *_) = result._repr_html_(), result.summary["warnings"]
    for shown in (page, repr(result)):
        assert "Accuracy 100.00% (59 of 59)" in shown and "Features: 2 numbers (length, width)" in shown
        assert warning[:20] in shown and "Arrays: " in shown and "--" not in shown
    header, first, second, *rest = cells(page)[4:]
    assert header == ["id", "prediction", "confidence", "status"] and len(rest) == 3
    assert first == ["0", TABLE.kind[0], "1", "ok"] and second[:3] == ["1", "", ""]


def test_a_validation_shows_its_grid():
    result = tileknn.cross_validate(X, label=Y, k=[1, 3, 5], weights="uniform")
    best, grid = result.summary["best"], cells(result._repr_html_())[1:4]
    assert [row[4] for row in grid] == ["1", "3", "5"]
    assert [row[5] for row in grid if row[0] == "*"] == [f"{best['mean']:.4f}"]
    assert f'Best: k={best["k"]}, metric="euclidean", weights="uniform", scale="none"' in repr(result)


def test_every_kind_of_result_can_be_shown():
    rows = tileknn.import_data(X, id=np.arange(60), output="rows.zarr")
    for result, said in [
        (rows, "rows.zarr: 60 rows"),
        (tileknn.delete(rows, [1]), "Deleted 1 row"),
        (tileknn.fit(X, target=Y), "tileknn fit result"),
        (tileknn.search(X, dry_run=True), "Find the 5 nearest"),
        (tileknn.search(X, radius=0), "0 pairs"),
        (tileknn.search(X, output="a.npz"), "Wrote a.npz"),
        (tileknn.dedup(X), "0 of them duplicates"),
        (tileknn.outliers(X), "of them outliers"),
        (tileknn.predict(X, X, label=np.arange(60), proba=True), "Arrays: "),
    ]:
        assert said in repr(result) and said in result._repr_html_()
    assert cells(result._repr_html_())[0][-2:] == ["proba_15", "…"]


def test_users_text_stays_text():
    table = TABLE.assign(kind="<i>\x1b" + TABLE.kind, name=[f"<i>{row}" for row in range(60)])
    table = table.rename(columns={"width": "<i>width"})
    result = tileknn.predict(table, table, label="kind", id="name", keep="<i>width", proba=True)
    result.summary["warnings"].append("<i>")
    page = result._repr_html_()
    assert "<i>" not in page and "&lt;i&gt;\\x1bx" in page and "\x1b" not in page + repr(result)


def test_showing_a_large_result_reads_only_its_start(monkeypatch):
    query = np.random.default_rng(0).random((70_000, 2))
    stored, table = (tileknn.search(X, query, k=1, output=name) for name in ("a.zarr", "a.parquet"))
    stops, read = [], ChunkedRows.read
    monkeypatch.setattr(ChunkedRows, "read", lambda *given: stops.append(given[2]) or read(*given))
    monkeypatch.delattr(output, "file_digest")
    assert "70,000 rows" in repr(stored) and not stops
    assert cells(stored._repr_html_()) == cells(table._repr_html_()) and 0 < max(stops) <= 1024


@pytest.mark.parametrize("name", ["a.zarr", "a.csv"])
def test_a_replaced_output_s_lines_are_not_shown(name):
    result = tileknn.search(X, output=name)
    tileknn.search(X + 1, output=name, overwrite=True)
    assert "has been replaced" in result._repr_html_() and not cells(result._repr_html_())


def test_an_edited_table_leaves_the_summary_to_be_shown(here):
    result = tileknn.search(X, output="a.csv")
    (here / "a.csv").write_text("id;rank\n0;1\n")
    assert "has been replaced" in result._repr_html_() and "Wrote a.csv" in result._repr_html_()


@pytest.fixture
def published(monkeypatch):
    """What a notebook's kernel is asked to show, with whether it replaces what came before."""
    shown = []
    publisher = SimpleNamespace(
        publish=lambda data, transient, update: shown.append((data["text/plain"], update))
    )
    shell = SimpleNamespace(kernel=object(), display_pub=publisher)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    return shown


def test_only_a_long_job_shows_progress_and_only_in_a_notebook(published, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LONG_SECONDS", 300)
    tileknn.search(X)
    monkeypatch.setattr(progress, "_LONG_SECONDS", 0)
    tileknn.search(X, quiet=True)
    tileknn.NearestNeighbors().fit(X).kneighbors()
    assert not published
    tileknn.search(X)
    assert not published[0][1] and published[-1] == ("", True)
    published.clear()
    del sys.modules["IPython"].get_ipython().kernel  # As in a terminal's IPython.
    tileknn.search(X)
    assert not published and capsys.readouterr() == ("", "")


def test_the_bar_follows_the_job_and_goes_when_that_fails(published, monkeypatch):
    monkeypatch.setattr(progress, "_LONG_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.001)
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), progress.show_progress(quiet=None) as observer:
        observer.begin("searching", 200)
        observer.advance(50)
        wait_for(lambda: published and published[-1][0].startswith("searching: 25% of 200 rows"), 10)
        raise KeyboardInterrupt
    assert published[-1] == ("", True) and set(threading.enumerate()) <= threads
