import csv
import json
import tracemalloc

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from scipy import sparse
from sklearn import metrics

import tileknn
from tests.commands import blobs, cli, contents, names, refusal, summary, write_blobs, write_table


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_class_scores_equal_scikit_learns():
    (train, labels), (queries, truth) = blobs(200), blobs(300, classes=4, seed=1)
    result = tileknn.predict(train, queries, label=labels, truth=truth, block_rows=64)
    scores, predicted = result.summary["scores"], result.prediction
    assert scores["accuracy"] == metrics.accuracy_score(truth, predicted)
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, predicted))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    assert scores["confusion"] == metrics.confusion_matrix(truth, predicted).tolist()
    expected = metrics.precision_recall_fscore_support(truth, predicted, average=None, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [one[name] for one in scores["per_class"].values()] == pytest.approx(values)
    assert "lacks: '3'" in result.summary["warnings"][0]


def test_regression_scores_equal_scikit_learns_and_ignore_the_plan():
    train, queries = blobs(200)[0], blobs(700, seed=1)[0]
    options = {"target": 1e9 + train.sum(axis=1), "truth": 1e9 + queries.sum(axis=1), "weights": "distance"}
    result = tileknn.predict(train, queries, **options)
    scores, pair = result.summary["scores"], (options["truth"], result.prediction)
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(*pair))
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(*pair))
    assert scores["r2"] == pytest.approx(metrics.r2_score(*pair))
    assert tileknn.predict(train, queries, block_rows=1, workers=3, **options).summary["scores"] == scores


def test_a_result_opens_in_zarr_and_xarray_unaided(here):
    train, labels = blobs(50)
    result = tileknn.predict(
        train,
        train[:70],
        label=np.array(["é", "b", "c"])[labels],
        query_id=np.arange(50) + 7,
        proba=True,
        output="out.zarr",
    )
    group = zarr.open_group("out.zarr", mode="r", use_consolidated=False)
    assert group.attrs["tileknn"]["format_version"] == 2
    for name, array in group.arrays():
        assert array[...].tolist() == getattr(result, name).tolist()
        assert array.metadata.codecs[-1].to_dict()["name"] == "crc32c"
    opened = xarray.open_zarr("out.zarr")
    assert opened["indices"].dims == ("row", "rank") and opened["indices"].dtype == np.int64
    assert opened["prediction"].values.tolist() == result.prediction.tolist()
    assert names() == ["out.zarr"]


def test_tables_in_and_out_by_id(here):
    write_table(
        "train.csv",
        sample=["000007", "=b", "c", "d"],
        x=[0, 10, 20, 30],
        y=[0, 0, 0, 1],
        species=["NA", "null", "007", "7"],
    )
    write_table("new.csv", Y=[0, 1, 0], extra=["u", "v", "w"], x=[1, 29, 11], sample=["q1", "q2", "+cmd"])
    done = summary("predict train.csv new.csv --label species --na-is-text --id sample -k 1 -o out.csv")
    assert read_csv("out.csv") == [
        ["id", "prediction", "confidence", "status"],
        ["q1", "NA", "1", "ok"],
        ["q2", "7", "1", "ok"],
        ["'+cmd", "null", "1", "ok"],
    ]
    assert done["escaped_cells"] == 1 and "scores" not in done
    cli("search train.csv new.csv --label species --na-is-text --id sample -k 1 -o near.csv --raw-text")
    assert [row[:3] for row in read_csv("near.csv")[1:]] == [
        ["q1", "1", "000007"],
        ["q2", "1", "d"],
        ["+cmd", "1", "=b"],
    ]
    again = tileknn.predict(
        "train.csv", "new.csv", label="species", na_is_text=True, id="sample", k=1, output="out.csv"
    )
    assert again.summary["already_done"] and again.prediction.tolist() == ["NA", "7", "null"]


def test_ids_that_look_guarded_read_back_as_typed(here):
    ids = ["=x", "'=x", "''=x", "'-5", "'x"]
    found = tileknn.search(np.eye(5), id=np.array(ids), k=1, output="near.csv")
    assert found.id.tolist() == ids


def test_whole_numbers_in_a_text_file_are_integer_labels(here):
    write_table("train.csv", x=[1, -1], y=[10, 9])
    result = tileknn.predict("train.csv", [[0]], label="y", k=2, ties="lowest")
    assert result.prediction.tolist() == [9]


def test_an_empty_night_gives_an_empty_output_and_never_yesterdays(here):
    write_blobs("train.csv", 30)
    write_blobs("today.csv", 5)
    line = "predict train.csv today.csv --label kind -o out.csv"
    cli(line)
    write_blobs("today.csv", 0)
    assert "--overwrite" in refusal(line)
    assert summary(f"{line} --overwrite")["rows"] == 0
    assert read_csv("out.csv") == [["id", "prediction", "confidence", "status"]]
    cli("predict train.csv today.csv --label kind -o out.zarr")
    assert zarr.open_array("out.zarr/indices", mode="r").shape == (0, 5)


def test_rows_option_keeps_the_queries_positions(here):
    np.save("x.npy", np.arange(20.0))
    cli("search x.npy -k 1 --rows 17: -o out.csv")
    assert [row[:3] for row in read_csv("out.csv")[1:]] == [
        ["17", "1", "16"],
        ["18", "1", "17"],
        ["19", "1", "18"],
    ]
    assert "only 20 rows" in refusal("search x.npy --rows 30:40 -o other.csv")


def test_bad_queries_keep_their_place_and_bad_training_rows_are_counted():
    train, labels = [[1, 0], [np.inf, 1], [0, 0], [0, 1]], [-1, 5, 6, 7]
    result = tileknn.predict(
        train, [[0, 2], [np.nan, 1], [0, 0]], label=labels, k=1, metric="cosine", bad_rows="skip"
    )
    assert result.status.tolist() == ["ok", "NaN or infinity", "zero vector"]
    assert result.indices.tolist() == [[3], [-1], [-1]]
    assert result.prediction.tolist() == [7, -2, -2] and np.isnan(result.confidence[1:]).all()
    assert result.summary["skipped_training_rows"]["rows"] == [1, 2]


def test_skipped_table_rows_are_listed_by_line(here):
    write_table("train.csv", x=[1, "", 3], y=["a", "b", "c"])
    write_table("query.csv", x=[2.9, "oops", 0])
    done = summary("predict train.csv query.csv --label y -k 1 --bad-rows skip -o out.csv")
    assert [row[1] for row in read_csv("out.csv")[1:]] == ["c", "", "a"]
    assert "line 3" in done["skipped_training_rows"]["places"][0]
    assert "has 2 usable rows" in refusal(
        "predict train.csv query.csv --label y -k 3 --bad-rows skip -o other.csv"
    )


def test_many_classes_cost_no_rows_by_classes_memory():
    train, queries = np.arange(5000.0), np.arange(20_000.0) / 4
    options = {"label": np.arange(5000), "k": 3, "workers": 1}
    tileknn.predict(train, queries, **options)
    tracemalloc.start()
    result = tileknn.predict(train, queries, truth=np.rint(queries).astype(int), **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 5000 / 2 and result.summary["scores"]["accuracy"] > 0.8


def test_every_kind_of_array_gives_the_same_answer_and_leaves_nothing(here, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(here))
    train, labels = blobs(90)
    expected = tileknn.predict(train, train, label=labels).confidence
    frame = pd.DataFrame(train, columns=list("abcd")).assign(y=labels)
    for source, label in [
        (frame, "y"),
        (dask.array.from_array(train, chunks=(7, 2)), dask.array.from_array(labels, chunks=11)),
        (zarr.array(train, chunks=(13, 3)), labels),
    ]:
        assert np.array_equal(tileknn.predict(source, source, label=label).confidence, expected)
    assert np.array_equal(tileknn.predict(tileknn.import_data(frame, label="y"), frame).confidence, expected)
    assert names() == []


def test_export_formats(here):
    found = tileknn.search(blobs(40)[0], k=3, output="out.zarr")
    for name in ("graph.npz", "truth.ivecs", "table.parquet"):
        cli(f"export out.zarr -o {name}")
    assert np.array_equal(
        sparse.load_npz("graph.npz").toarray()[np.arange(40)[:, None], found.indices], found.distances
    )
    assert np.array_equal(np.fromfile("truth.ivecs", np.int32).reshape(40, 4)[:, 1:], found.indices)
    assert np.array_equal(pd.read_parquet("table.parquet")["neighbor"], found.indices.ravel())
    assert summary("export out.zarr -o graph.npz")["already_done"]
    (here / "mine.csv").write_text("mine")
    assert "--overwrite" in refusal("export out.zarr -o mine.csv")
    assert "needs a result in a .zarr store" in refusal("export mine.csv -o other.parquet")


def test_progress_is_plain_lines_on_stderr_and_json_is_alone_on_stdout(here):
    write_blobs("rows.csv", 50)
    shown = cli("predict rows.csv rows.csv --label kind -o out.zarr --json")
    assert {"status", "rows", "seconds", "warnings", "blocks", "scores"} <= json.loads(shown.stdout).keys()
    assert "rows/s" in shown.stderr and "left, accuracy" in shown.stderr and "\x1b" not in shown.stderr
    shown = cli("predict rows.csv rows.csv --label kind -o out.csv --quiet")
    assert not shown.stderr and "precision" in shown.stdout and "Accuracy" in shown.stdout


def test_labels_are_never_markup_or_terminal_commands(here):
    write_table("rows.csv", x=[0, 1], y=["[/bold]", "\x1b[2Jwipe"])
    shown = cli("predict rows.csv rows.csv --label y -k 1 -o out.zarr").stdout
    assert "[/bold]" in shown and "\x1b" not in shown


def test_dry_run_plans_a_billion_rows_and_writes_nothing(here):
    zarr.create_array("train.zarr", shape=(10**9, 128), chunks=(8192, 128), dtype="float32")
    zarr.create_array("query.zarr", shape=(10**6, 128), chunks=(8192, 128), dtype="float32")
    before = contents(here)
    plan = summary("search train.zarr query.zarr -o out.zarr --memory 1GB --dry-run")["plan"]
    assert plan["projected_memory"] <= 10**9 and plan["bytes_to_read"] > 512 * 10**9 and plan["tasks"] > 1000
    assert "projected memory" in cli("search train.zarr query.zarr -o out.zarr --dry-run").stdout
    assert contents(here) == before and names() == ["query.zarr", "train.zarr"]
