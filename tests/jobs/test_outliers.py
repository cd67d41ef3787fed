"""`outliers` gives the oracle's bits, which are scikit-learn's scores wherever those mean anything."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import LocalOutlierFactor

import tileknn
from tests import oracle
from tests.commands import blobs, chunks, cli, refusal, summary, write_blobs
from tests.jobs.questions import fail_once, features, tied, write_tables
from tests.jobs.report_pages import Page, page_of
from tileknn.pipeline import answer
from tileknn.pipeline.stages import outliers

pytestmark = pytest.mark.usefixtures("here")


def assert_scores(result, expected, rows=slice(None)):
    np.testing.assert_array_equal(result.score[rows], expected[0])
    np.testing.assert_array_equal(result.distance[rows], expected[1])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_it_equals_scikit_learn_in_both_modes(metric):
    rows, queries = blobs(400)[0], 2 * blobs(90, seed=1)[0]
    theirs = LocalOutlierFactor(metric=metric)
    flagged, own = theirs.fit_predict(rows) < 0, tileknn.outliers(rows, metric=metric)
    np.testing.assert_allclose(own.score, -theirs.negative_outlier_factor_, rtol=1e-9)
    assert own.summary["outliers"] == flagged.sum() > 0
    novel = -LocalOutlierFactor(metric=metric, novelty=True).fit(rows).score_samples(queries)
    np.testing.assert_allclose(tileknn.outliers(rows, queries, metric=metric).score, novel, rtol=1e-9)


@settings(max_examples=25)
@given(st.integers(8, 200), st.integers(1, 3), st.integers(1, 7), st.booleans(), st.integers(0, 99))
def test_ties_and_copies_give_the_oracles_bits(count, width, k, has_query, seed):
    rows, queries = tied(count, width, seed), tied(30, width, seed + 1) if has_query else None
    found = tileknn.outliers(rows, queries, k=k, span_rows=40 + seed)
    assert_scores(found, oracle.outlier_factors(rows, queries, k))


def test_many_copies_make_no_outliers_of_the_rows_beside_them_and_hide_none():
    rows = np.vstack([np.zeros((500, 2)), np.random.default_rng(0).normal(size=(500, 2)), [[30, 30]]])
    found = tileknn.outliers(rows)
    assert (found.score[:500] == 1).all() and found.score[:-1].max() < 4 and found.score[-1] > 20
    assert "500 rows" in found.summary["warnings"][0]
    lone = tileknn.outliers(np.vstack([np.zeros((50, 2)), [[1, 1]]])).score
    assert np.isfinite(lone).all()
    assert (tileknn.outliers(np.ones((50, 2))).score == 1).all()


@pytest.mark.parametrize("query", ["", "query.parquet"])
def test_no_plan_and_no_interruption_shows(query, monkeypatch):
    write_tables()
    line = f"outliers train.parquet {query} --features a,b,c --id name -k 5"
    cli(f"{line} -o plain.zarr")
    monkeypatch.setattr(outliers, "_COLUMN_CHUNK_ROWS", 32)
    monkeypatch.setattr(answer, "worth_joining", lambda dataset, roles, *_: list(roles))
    fail_once(monkeypatch, outliers, "_reach", 3)
    cli(f"{line} -o joined.zarr --workers 1 --span-rows 70", 130)
    assert summary(f"{line} -o joined.zarr --workers 2")["blocks"]["reused"]
    assert chunks("joined.zarr") == chunks("plain.zarr")
    planned = summary(f"{line} -o other.zarr --dry-run")["plan"]["stages"]
    assert [one["name"] for one in planned] == summary(f"{line} -o other.zarr")["stages"]


@pytest.mark.parametrize("query", [None, "query.parquet"])
def test_only_the_rows_that_meet_a_condition_are_neighbors(query):
    train, queries = write_tables()
    found = tileknn.outliers("train.parquet", query, features="a,b,c", k=1, where="y == 'p'")
    where = (train.y == "p").to_numpy()
    assert_scores(found, oracle.outlier_factors(features(train), query and features(queries), 1, where=where))
    line = f"outliers train.parquet {query or ''} --features a,b,c -k {where.sum()} -o out.csv"
    assert f"at least {where.sum() + 1}" in refusal(f"{line} --where \"y == 'p'\"")


def test_bad_and_deleted_rows_are_nobodys_neighbors():
    rows = blobs(90)[0]
    rows[7, 1] = np.nan
    tileknn.import_data(rows, id=np.arange(90), bad_rows="skip", output="rows.zarr")
    tileknn.delete("rows.zarr", [3])
    found, good = tileknn.outliers("rows.zarr", output="out.zarr"), np.delete(np.arange(90), [3, 7])
    assert_scores(found, oracle.outlier_factors(rows[good]), good)
    cli("export out.zarr -o out.csv")
    table = pd.read_csv("out.csv", index_col="id")
    assert list(table) == ["score", "distance", "status"] and len(table) == 89 and np.isnan(table.score[7])
    queries = tileknn.outliers(rows[good], rows[5:9], bad_rows="skip")
    assert_scores(queries, oracle.outlier_factors(rows[good], rows[[5, 6, 8]]), [0, 1, 3])
    assert tileknn.outliers(rows[good], rows[:0]).summary["outliers"] == 0


def test_sparse_rows_and_models_score_as_their_rows_do():
    rows = scipy.sparse.random_array((150, 4000), density=0.004, rng=0, format="csr")
    assert_scores(tileknn.outliers(rows), oracle.outlier_factors(rows.toarray()))
    rows, queries = blobs(100)[0], blobs(9, seed=1)[0]
    model = tileknn.fit(rows, k=3, scale="minmax", metric="manhattan")
    direct = tileknn.outliers(rows, queries, k=20, scale="minmax", metric="manhattan")
    assert_scores(tileknn.outliers(model, queries), (direct.score, direct.distance))


def test_a_kept_score_is_renamed_only_beside_ours():
    pd.DataFrame(blobs(40)[0], columns=["a", "b", "c", "score"]).to_csv("rows.csv", index=False)
    cli("outliers rows.csv --keep score -o out.csv")
    assert list(pd.read_csv("out.csv")) == ["id", "score", "distance", "kept_score"]
    cli("dedup rows.csv --keep score -o kept.zarr")
    cli("export kept.zarr -o kept.csv")
    assert list(pd.read_csv("kept.csv")) == ["id", "keep", "duplicate_of", "distance", "score"]


def test_what_cannot_be_scored_is_refused():
    write_blobs("rows.csv", 20)
    assert "-k 19" in refusal("outliers rows.csv --drop kind -o out.csv")
    assert "outliers does not apply" in refusal("outliers rows.csv --drop kind --metric ip -o out.csv")


def test_a_job_file_scores_an_inbox():
    write_blobs("rows.csv", 60)
    write_blobs("in/monday.csv", 9, seed=1)
    job = 'command = "outliers"\ndata = "rows.csv"\nquery = "in/*.csv"\noutput = "out/{stem}.parquet"\n'
    Path("job.toml").write_text(job + 'report = "out/{stem}.html"')
    assert summary("run job.toml")["done"] == 1
    expected = tileknn.outliers("rows.csv", "in/monday.csv").score
    np.testing.assert_array_equal(pd.read_parquet("out/monday.parquet").score, expected)
    assert summary("run job.toml")["skipped"] == 1


def test_the_report_lists_the_highest_scores():
    write_blobs("rows.csv", 200, a=lambda a: np.where(np.arange(200) == 17, 90, a))
    result, page = page_of(tileknn.outliers, "rows.csv", label="kind", output="out.zarr")
    assert page.headlines["Outliers"] == str(result.summary["outliers"])
    assert page.table("highest")[0][0] == "row 17" and "90" in page.table("highest")[0]
    assert {"scores", "scatter"} <= page.sections.keys()
    cli("report out.zarr -o again.html")
    assert Page(Path("again.html").read_text("utf-8")).source == page.source
