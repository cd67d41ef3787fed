"""Options, sources and outputs that meet in ways that could go wrong without a word."""

from pathlib import Path

import numpy as np
import pytest
import zarr

import tileknn
from tests.commands import blobs, cli, contents, refusal, summary, write_blobs, write_table

pytestmark = pytest.mark.usefixtures("here")
(X, Y), (QUERIES, TRUTH) = blobs(30, 3), blobs(30, 3, seed=1)
EXPECTED = {"label": Y, "truth": TRUTH}


def scores(*arguments, **options):
    return tileknn.predict(*arguments, **options).summary.get("scores")


def test_one_files_training_labels_are_not_its_queries_truth():
    np.savez("d.npz", x_train=X, y_train=Y, x_test=QUERIES, y_test=TRUTH)
    cli("import d.npz/x_train --label y_train -o train.zarr")
    for train in ("d.npz/x_train", "train.zarr"):
        assert scores(train, "d.npz/x_test", label="y_train") is None
        assert scores(train, "d.npz/x_test", label="y_train", truth="y_test") == scores(
            X, QUERIES, **EXPECTED
        )
        assert scores(train, "d.npz/x_train", label="y_train", k=1)["accuracy"] == 1


def test_two_arrays_of_one_file_are_different_inputs():
    np.savez("d.npz", a=X, b=QUERIES, c=X + 1)
    cli("import d.npz/a d.npz/b -o out.zarr")
    assert "--overwrite" in refusal("import d.npz/a d.npz/c -o out.zarr")


def test_features_reorder_a_stored_query_too_and_positions_on_a_narrowed_dataset_are_refused():
    train, query = tileknn.import_data(X, label=Y), tileknn.import_data(QUERIES)
    assert scores(train, query, features=[2, 1, 0], truth=TRUTH) == scores(X, QUERIES, **EXPECTED)
    np.save("wide.npy", np.column_stack([X, Y]))
    cli("import wide.npy --label -1 -o wide.zarr")
    for option in ("--target 1", "--label 1", "--drop 0"):
        assert "ambiguous" in refusal(f"predict wide.zarr wide.npy {option} -o out.csv")


def test_a_table_query_may_have_a_truth_file_and_columns_to_drop():
    write_table("query.csv", note=["n/a"] * 30, a=QUERIES[:, 0], b=QUERIES[:, 1], c=QUERIES[:, 2])
    np.save("truth.npy", TRUTH)
    assert scores(X, "query.csv", label=Y, truth="truth.npy", drop="note") == scores(X, QUERIES, **EXPECTED)
    assert summary("info query.csv --drop note --verify")["rows"] == 30


def test_later_files_are_read_as_the_first_was():
    for name in ("first", "second"):
        Path(f"{name}.csv").write_bytes(f"x,kind\n{len(name)},кот\n9,пёс\n".encode("cp1251"))
    cli("import first.csv --label kind --encoding cp1251 -o data.zarr")
    cli("import second.csv --append -o data.zarr")
    assert summary("import second.csv --append --label kind -o data.zarr")["already_done"]
    assert summary("import first.csv --append -o data.zarr")["appended"] == 0
    cli("fit data.zarr -k 1 -o model.zarr")
    assert list(scores("model.zarr", "second.csv")["per_class"]) == ["кот", "пёс"]


def test_fit_and_cv_start_from_a_models_settings():
    model = tileknn.fit(X, label=Y, metric="l1", scale="standard", pca=2, k=3)
    again = tileknn.fit(model, k=7).store.manifest.settings
    assert [again[name] for name in ("k", "metric", "scale", "pca")] == [7, "manhattan", "standard", 2]
    expected = tileknn.cross_validate(X, label=Y, metric="l1", scale="standard", pca=2).summary["results"]
    assert tileknn.cross_validate(model).summary["results"] == expected


def test_results_do_not_change_under_the_callers_hands():
    rows = X.copy()
    model = tileknn.fit(rows, label=Y)
    rows[:] = 0
    assert scores(model, QUERIES, truth=TRUTH) == scores(X, QUERIES, **EXPECTED)
    first = tileknn.search(X, output="out.zarr")
    tileknn.search(X * 10, output="out.zarr", overwrite=True)
    with pytest.raises(tileknn.InputError, match="replaced"):
        _ = first.distances


def test_a_truth_written_with_a_decimal_point_is_the_same_class():
    write_table("query.csv", x=[0, 9, 5], y=["1.0", "2.0", ""])
    assert scores([0, 9], "query.csv", label=[1, 2], truth="y", k=1, bad_rows="skip")["accuracy"] == 1


def test_only_the_rows_asked_for_must_be_good():
    write_table("query.csv", x=["oops", 1, 2, "oops"])
    assert tileknn.search([0, 2], "query.csv", k=1, rows="1:3").indices.tolist() == [[0], [1]]
    with pytest.raises(tileknn.InputError, match="line 5"):
        tileknn.search([0, 2], "query.csv", k=1, rows="1:")


def test_zero_vectors_are_listed_after_a_transform_and_left_out_of_every_cv_setting():
    rows, options = np.vstack([X[1:], [0, 0, 0]]), {"label": Y, "bad_rows": "skip"}
    for done in (
        tileknn.predict(rows, X, metric="cosine", min_variance=0, **options),
        tileknn.cross_validate(rows, metric=["l2", "cosine"], **options),
    ):
        assert done.summary["skipped_training_rows"]["rows"] == [29]


@pytest.mark.parametrize(
    ("name", "expected"), [("x" * 5000, "limit is 4,096"), ("\udcff", "not valid Unicode")]
)
def test_ids_that_cannot_be_kept(name, expected):
    with pytest.raises(tileknn.InputError, match=expected):
        tileknn.import_data([1, 2], id=["a", name])


def test_nothing_of_the_users_is_replaced_along_with_an_output():
    write_blobs("inbox/data.csv", 20)
    cli("import inbox/data.csv --label kind -o data.zarr")
    cli("fit data.zarr -o model.zarr")
    Path("job.toml").write_text('train = "model.zarr"\nquery = "inbox/*.csv"\noutput = "{stem}.zarr"')
    before = contents("data.zarr")
    assert summary("run job.toml", 2)["failed"] == 1 and contents("data.zarr") == before
    assert "alter the store" in refusal("search model.zarr -o data.zarr/near.csv")
    Path("data.zarr/notes.txt").write_text("mine")
    write_blobs("more.csv", 20, seed=1)
    assert "notes.txt" in refusal("import more.csv --append -o data.zarr")
    Path("job.toml").write_text(
        'train = "model.zarr"\nquery = "inbox"\noutput = "o.csv"\nlog = "inbox/data.csv"'
    )
    assert ".jsonl" in refusal("run job.toml")


@pytest.mark.parametrize("query", ["inbox", "'inbox/*.csv'", "'**/*.csv'"])
def test_an_output_that_the_next_run_would_read_is_refused(query):
    write_blobs("inbox/data.csv", 20)
    assert "among the input" in refusal(f"predict inbox/data.csv {query} --label kind -o inbox/out.csv")


def test_remembered_text_options_settle_doubts_but_override_no_sign():
    Path("train.csv").write_bytes("name;x;kind\nя;1,234;small\nю;1500,000;large\n".encode("cp1251"))
    cli("fit train.csv --label kind --id name -k 1 --decimal comma --encoding cp1251 -o model.zarr")
    for content in ("name;x\nя;1,500\n".encode("cp1251"), "name,x\nя,1.500\n".encode("utf-8-sig")):
        Path("query.csv").write_bytes(content)
        result = tileknn.predict("model.zarr", "query.csv")
        assert (result.id.tolist(), result.prediction.tolist()) == (["я"], ["small"])


def test_a_skipped_rows_label_is_no_class():
    Path("joined.csv").write_text("x,kind\n0,10\nx,kind\n2,2\n")
    assert tileknn.predict("joined.csv", [1], label="kind", k=2, bad_rows="skip").classes.tolist() == [2, 10]


def test_more_classes_than_the_limit():
    with pytest.raises(tileknn.InputError, match="target="):
        tileknn.import_data(np.zeros(250_001), label=np.arange(250_001))


def test_a_dataset_that_another_program_lengthened_is_refused():
    tileknn.import_data(X, label=Y, output="data.zarr")
    zarr.open_array("data.zarr/features").append(X)
    assert "import --append" in refusal("info data.zarr")
