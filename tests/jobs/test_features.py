"""The distances that a table's categories and missing values give, in every job."""

import re
from pathlib import Path
from unittest.mock import Mock

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.feature_selection import VarianceThreshold
from sklearn.preprocessing import MinMaxScaler

import tileknn
from tests.commands import cli, refusal, summary, write_table
from tests.jobs.customers import CATEGORIES, NUMBERS, close, customers, found_by, reference
from tileknn.pipeline.prepare import medians

pytestmark = pytest.mark.usefixtures("here")

LEFT_OUT = {
    "line": "a row counter",
    "Customer ID": "named like an id",
    "remark": "free text",
    "joined": "a date",
    "outcome": "the label under another name",
}


@pytest.fixture
def tables():
    train, queries = customers(300), customers(40, 1, ("Oslo", "Lima", None))
    train.to_csv("train.csv", index=False)
    queries.to_csv("new.csv", index=False)
    return train, queries


def saved(frame, form, name):
    if form == "frame":
        return frame
    if form == "files":
        frame[:25].to_csv(f"{name}-0.csv", index=False, sep=";", decimal=",")
        frame[25:].iloc[:, ::-1].to_parquet(f"{name}-1.parquet", index=False)
        return [f"{name}-0.csv", f"{name}-1.parquet"]
    if form == "dictionary":
        frame = frame.astype(dict.fromkeys(CATEGORIES, "category"))
    if form == "text":
        frame = frame.astype("string")
    frame.to_parquet(f"{name}.parquet", index=False, row_group_size=64)
    if form != "dataset":
        return f"{name}.parquet"
    return tileknn.import_data(f"{name}.parquet", output=f"{name}.zarr", label="churn", impute="median")


@pytest.mark.parametrize("form", ["frame", "files", "parquet", "dictionary", "text", "dataset"])
def test_every_form_gives_the_distances_of_a_column_transformer(tables, form):
    train, queries = tables
    options = {"label": "churn", "impute": "median"}
    from_csv = tileknn.predict("train.csv", "new.csv", **options)
    close(from_csv.distances, reference(train, queries))
    found = tileknn.predict(saved(train, form, "t"), saved(queries, form, "q"), **options)
    assert np.array_equal(found.distances, from_csv.distances)
    for result in (found, from_csv):
        features = {"count": 4, "numbers": NUMBERS, "categories": CATEGORIES, "left_out": LEFT_OUT}
        assert result.summary["features"] == features
        unseen = {"city": (queries.city == "Lima").sum()}
        assert result.summary["unseen"] == result.summary["drift"]["unseen"] == unseen
        assert any("'Lima'" in warning for warning in result.summary["warnings"])


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"scale": "none"}, {"scaler": None}),
        ({"scale": "minmax"}, {"scaler": MinMaxScaler}),
        ({"pca": 3}, {"after": [PCA(3)]}),
        ({"scale": "none", "min_variance": 0.21}, {"scaler": None, "after": [VarianceThreshold(0.21)]}),
    ],
)
def test_a_model_keeps_its_medians_values_and_transform(tables, options, steps):
    tileknn.fit("train.csv", output="model.zarr", label="churn", impute="median", **options)
    close(tileknn.predict("model.zarr", "new.csv").distances, reference(*tables, **steps))
    assert xarray.open_zarr("model.zarr").sizes["number"] == len(NUMBERS)


def test_each_fold_is_fitted_to_its_own_rows(tables):
    train = tables[0]
    train.loc[7, "city"] = "Only once"
    found = tileknn.cross_validate(train, label="churn", impute="median", k=5, folds=3, output="cv.zarr")
    assert {row["scale"] for row in found.summary["results"]} == {"standard"}
    folds = xarray.open_zarr("cv.zarr").fold.values
    for fold in range(3):
        close(found.distances[folds == fold], reference(train[folds != fold], train[folds == fold]))


def test_an_append_brings_new_values_and_one_import_serves_every_job(tables):
    train, queries = tables
    more = customers(60, 2, ("Lima",))
    more.to_csv("more.csv", index=False)
    cli("import train.csv --label churn --impute median -o all.zarr")
    cli("import more.csv --append -o all.zarr")
    cli("cv all.zarr -k 5 --folds 2 --save-model model.zarr")
    expected = reference(pd.concat([train, more]), queries)
    for source in ("all.zarr", "model.zarr"):
        close(tileknn.search(source, "new.csv").distances, expected)


def test_a_label_is_chosen_after_the_import(tables):
    cli("import train.csv --impute median --drop remark -o all.zarr")
    found = found_by("predict all.zarr new.csv --label churn")
    assert found["features"]["left_out"]["outcome"] == LEFT_OUT["outcome"]
    assert found["scores"] == found_by("predict train.csv new.csv --label churn --impute median")["scores"]


def test_a_cluster_gives_the_same_bits(tables):
    from distributed import Client

    options = {"label": "churn", "impute": "median"}
    with Client(
        processes=False, n_workers=1, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as client:
        found = tileknn.search("train.csv", "new.csv", client=client, span_rows=64, **options)
    assert np.array_equal(found.distances, tileknn.search("train.csv", "new.csv", **options).distances)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e150, 1e150) | st.sampled_from([0.0, 1.0, 1 + 2**-52, np.nan]), min_size=1))
def test_the_median_is_exact(values):
    rows = np.array([*values, 3.0])[:, None]
    found = tileknn.search(rows, np.array([[np.nan]]), k=len(rows), impute="median", metric="manhattan")
    median = np.nanmedian(rows)
    assert np.array_equal(found.distances[0], np.sort(np.nan_to_num(np.abs(rows[:, 0] - median))))


def test_the_medians_of_many_blocks_and_of_an_empty_column():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=70_001), rng.integers(0, 3, 70_001), np.full(70_001, np.nan)])
    rows[::9, 0] = np.nan
    tileknn.fit(rows, output="model.zarr", impute="median")
    expected = [*np.nanmedian(rows[:, :2], axis=0), np.nan]
    np.testing.assert_array_equal(xarray.open_zarr("model.zarr").feature_median, expected)


def test_what_is_named_is_used_and_what_is_left_out_is_not_needed(tables):
    common = "--label churn --impute median"
    features = found_by(f"search train.csv {common} --features 'line,Customer ID,outcome'")["features"]
    assert (features["numbers"], features["categories"]) == (["line", "Customer ID"], ["outcome"])
    features = found_by(f"search train.csv {common} --categorical 'Customer ID,joined'")["features"]
    assert features["categories"] == ["Customer ID", "city", "joined", "plan"]
    tables[1][NUMBERS + CATEGORIES].to_csv("bare.csv", index=False)
    printed = cli(f"predict train.csv bare.csv {common} -o out.csv").stdout
    assert "2 numbers (age, income) and 2 categories (city, plan)" in printed
    assert "Left out: line (a row counter), Customer ID (named like an id)" in printed
    assert "is no feature" in refusal(f"search train.csv {common} --categorical age --drop age -o out.csv")


def test_a_table_without_a_header_is_matched_by_position(tables):
    for frame, name in zip(tables, ("t.csv", "q.csv"), strict=True):
        frame.drop(columns="Customer ID").to_csv(name, index=False, header=False)
    found = tileknn.predict("t.csv", "q.csv", label=-1, impute="median", header=False)
    close(found.distances, reference(*tables))
    assert found.summary["features"]["categories"] == ["2", "6"]
    assert list(found.summary["features"]["left_out"]) == ["0", "3", "5", "7"]


@pytest.mark.parametrize("job", ["cv train.csv -k 5", "import train.csv", "search train.csv"])
def test_both_ways_out_of_a_missing_value_work(tables, job):
    remedies = re.findall(r"with (--[a-z-]+ [a-z]+)", refusal(f"{job} --label churn -o out.zarr"))
    assert remedies == ["--impute median", "--bad-rows skip"]
    filled, skipped = (found_by(f"{job} --label churn {remedy}") for remedy in remedies)
    assert not any("bad" in warning for warning in filled["warnings"])
    assert any(f"{tables[0][NUMBERS].isna().any(axis=1).sum()} bad" in one for one in skipped["warnings"])


def test_a_model_of_whole_rows_fills_a_query_when_asked(tables):
    train = tables[0].dropna(subset=NUMBERS)
    tileknn.fit(train, output="model.zarr", label="churn")
    assert "--impute median" in refusal("predict model.zarr new.csv -o out.csv")
    close(tileknn.predict("model.zarr", "new.csv", impute="median").distances, reference(train, tables[1]))


@pytest.mark.parametrize("job", ["cv t.csv", "fit t.csv", "predict t.csv t.csv", "search t.npy"])
def test_every_job_names_a_dominant_column_as_drop_does(job):
    rows = np.random.default_rng(0).normal(size=(60, 4)) * [0, 1, 500, 1]
    rows[:, 0] = np.arange(60) % 2
    np.savetxt("t.csv", rows, delimiter=",")
    np.save("t.npy", rows)

    def dominant(more=""):
        warnings = found_by(f"{job} --label 0 {more}")["warnings"]
        return re.findall(r"column (\d+) dominates", " ".join(warnings))

    assert dominant() == ["2"]
    assert dominant("--drop 2") == dominant("--scale standard") == []


def test_drift_and_the_report_speak_of_the_users_columns(tables):
    customers(200, 3).to_csv("same.csv", index=False)
    customers(200, 3, ("<b>Oslo",)).assign(plan="basic").to_csv("moved.csv", index=False)
    cli("fit train.csv --label churn --impute median -o model.zarr")
    assert found_by("predict model.zarr same.csv --max-drift 0.5")["drift"]["moved"] == []
    drift = found_by("predict model.zarr moved.csv --max-drift 1 --report a.html", 3)["drift"]
    assert (drift["moved"], drift["unseen"]) == (["city", "plan"], {"city": 200})
    cli("report out.zarr -o b.html")
    for page in (Path("a.html").read_text(), Path("b.html").read_text()):
        assert "&lt;b&gt;Oslo" in page and "<b>Oslo" not in page and "line (a row counter)" in page


def test_a_datasets_numbers_become_categories_in_a_model_and_in_an_imported_query():
    tileknn.import_data(pd.DataFrame({"x": [0, 2, 0, 2], "zip": [10, 10, 90, 20]}), output="d.zarr")
    cli("fit d.zarr --categorical zip -k 3 -o model.zarr")
    close(tileknn.search("model.zarr", "d.zarr").distances[0] ** 2, [0, 2, 4])
    message = refusal("search model.zarr --categorical x -o out.zarr")
    assert "fitted with other columns. Leave out --categorical here" in message
    assert "cannot change" in refusal("import d.zarr --append --categorical zip -o d.zarr")


def test_rows_without_a_label_are_blamed_for_that(tables):
    tables[0].assign(churn="").to_csv("t.csv", index=False)
    assert "column 'churn': empty cell" in refusal("cv t.csv --label churn --impute median")


def test_a_stopped_job_resumes_to_the_same_bits(tables, monkeypatch):
    options = {"label": "churn", "impute": "median", "output": "out.zarr", "pca": 4, "scale": "standard"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tileknn.pipeline.stages.nearest.run_searches", Mock(side_effect=KeyboardInterrupt))
        tileknn.predict("train.csv", "new.csv", **options)
    with monkeypatch.context() as patch:
        patch.setattr(medians, "_count", None)  # They must come from the checkpoints.
        resumed = tileknn.predict("train.csv", "new.csv", **options)
    fresh = tileknn.predict("train.csv", "new.csv", **options | {"output": None})
    assert np.array_equal(resumed.distances, fresh.distances)


def test_a_table_of_categories_alone():
    write_table("t.csv", a=list("xxyyz"), b=["p", " p", "q", "NA", ""], y=[0, 0, 1, 1, 1])
    found = tileknn.predict("t.csv", "t.csv", label="y", k=2, report="r.html")
    close(found.distances[:, 1] ** 2, [0, 0, 2, 2, 2])


def test_the_estimators_use_every_column():
    frame = pd.DataFrame({"id": np.arange(50.0), "x": np.zeros(50)})
    for rows in (frame, dask.dataframe.from_pandas(frame, 2)):
        assert (tileknn.NearestNeighbors(n_neighbors=1).fit(rows).kneighbors()[0] == 1).all()


@pytest.mark.parametrize("train", ["train.csv --label churn --impute median", "model.zarr"])
def test_imputing_does_not_hide_a_column_that_goes_missing(train):
    def write(name, seed, missing):
        frame = customers(400, seed)[["age", "plan", "churn"]]
        frame.assign(age=frame.age.fillna(40).mask(np.arange(400) % 10 < missing)).to_csv(name, index=False)

    write("train.csv", 0, missing=1)
    write("usual.csv", 1, missing=1)
    write("broken.csv", 1, missing=8)
    cli("fit train.csv --label churn --impute median -o model.zarr")
    assert summary(f"predict {train} usual.csv -o a.csv --max-drift 1")["drift"]["moved"] == []
    (gate,) = summary(f"predict {train} broken.csv -o b.csv --max-drift 1", 3)["gates"]
    assert "'age'" in gate and "is missing in 80% of the rows, against 10% before" in gate


def test_the_passes_over_each_fold_do_not_flood_the_log():
    customers(60).to_csv("train.csv", index=False)
    assert 0 < cli("cv train.csv --label churn --impute median -k 3").stderr.count("measuring") < 10
