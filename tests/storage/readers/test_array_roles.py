"""Columns, roles and bad rows of arrays, whatever their format."""

import gzip

import numpy as np
import pandas
import pytest

from tests.storage.readers.array_helpers import (
    assert_rows,
    counting,
    idx_bytes,
    read,
    refusal,
    refusal_on_opening,
)
from tileknn.storage.layout import Layout
from tileknn.storage.limits import MAX_LINE_BYTES
from tileknn.storage.readers.files.listing import Listing
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.source import Request

X = counting(3, 5)


def as_query(width, **roles):
    return {"roles": roles, "optional": frozenset(roles), "like": Layout(width, X.dtype)}


def test_positions_pick_roles_and_features():
    found = read(X, roles={"label": "-1", "id": 0}, drop=("2",))
    assert_rows(found.features, X[:, [1, 3]])
    assert found.columns == {"label": [4, 9, 14], "id": [0, 5, 10]} and found.source.in_place is None
    assert_rows(read(X, features=("3", "-5")).features, X[:, [3, 0]])


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (X, {"roles": {"label": "5"}}, "has no column '5' for `--label`. Its columns have no names: give a"),
        (X, {"drop": ("age",)}, "no column 'age' for `--drop`. Its columns have no names"),
        (X, {"roles": {"label": "-1"}, "features": ("4",)}, "column 4 is both the `--label` and a feature"),
        (X[:, :1], {"roles": {"label": "0"}}, "the array has no column left"),
        (counting(3, 2, 2), {"roles": {"label": "-1"}}, "only a 2-D array has column positions"),
        (X, {"roles": {"label": "species"}}, "`--label species`: there is no such file"),
        (X, {"roles": {"label": [1, 2]}}, "has 3 rows, but the label array has 2 values"),
        (X, {"roles": {"label": np.eye(3)}}, "`--label` takes one value a row, but the label array is 3 × 3"),
        (X, {"roles": {"label": [1, "a", 2]}}, "holds values of type int, str"),
        (X, {"roles": {"target": np.zeros(3, complex)}}, "`--target` takes numbers or text"),
        (X, {"like": Layout(784, X.dtype)}, "has 5 features, but the rows that it must match have 784"),
        (np.zeros((1, 4, 4, 3)), {"like": Layout(48, X.dtype, image_shape=(3, 4, 4))}, "4 × 4 × 3, but"),
        (np.array([[0, 2**53 + 1]], np.uint64), {}, "row 0, column 1: 9007199254740993 is beyond 2^53"),
    ],
)
def test_refusals(values, options, message):
    assert message in refusal_on_opening(values, **options)


def test_only_features_must_be_within_2_to_the_53():
    values = np.array([[2**60, 1, 2], [2**60 + 1, 3, 4]])
    assert read(values, roles={"id": "0"}).columns["id"] == [2**60, 2**60 + 1]
    assert "row 1, column 2" in refusal(values[:, ::-1], drop=("0",))


def test_a_query_may_or_may_not_carry_the_truth():
    assert read(X, **as_query(4, label="-1")).columns == {"label": [4, 9, 14]}
    without = read(X, **as_query(5, label="-1", id="sample"))
    assert without.columns == {} and without.source.in_place is not None


@pytest.mark.parametrize("label", [0, 2])
def test_a_query_that_lacks_an_earlier_column_must_name_its_ids(label):
    options = as_query(2, label=str(label), id="1")
    assert "must match have 2" in refusal(np.delete(X, label, axis=1), drop=("-2",), **options)
    options["roles"]["id"], options["optional"] = "0", {"label"}
    found = read(X[:, [1, 2, 4]], drop=("-2",), **options)
    assert_rows(found.features, X[:, [2, 4]])
    assert found.columns == {"id": X[:, 1].tolist()}


@pytest.mark.parametrize("label", [4, -1])
def test_positions_in_a_query_without_its_truth_still_count_the_training_columns(label):
    options = {"drop": ("-2",), **as_query(2, label=str(label), id="1")}
    training = read(X, roles=options["roles"], drop=options["drop"])
    query = read(np.delete(X, label, axis=1), **options)
    assert_rows(query.features, training.features)
    assert query.columns == {"id": training.columns["id"]}


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_bad_value_names_its_place_or_is_skipped(tmp_path, value):
    values, status = counting(50, 4), "NaN or infinity"
    values[41, 2] = values[45, 3] = values[47, 0] = value
    np.save(tmp_path / "a.npy", values)
    options = {"roles": {"target": "3"}, "drop": ("0",), "memory": 30_000}
    message = refusal(tmp_path / "a.npy", **options)
    assert f"a.npy, row 41, column 2: {status}" in message and "`--bad-rows skip`" in message
    found = read(tmp_path / "a.npy", skip_bad_rows=True, **options)
    assert found.bad_rows == [(41, status), (45, status)]
    assert found.features[41].tolist() == [0, 0] and found.columns["target"][45] == 0


def test_skipping_leaves_the_callers_arrays_alone():
    values, targets = np.array([[1.0], [np.nan]]), np.array([np.inf, 1.0])
    assert len(read(values, roles={"target": targets}, skip_bad_rows=True).bad_rows) == 2
    assert np.isnan(values[1, 0]) and np.isinf(targets[0])


@pytest.mark.parametrize("role", ["label", "target"])
def test_an_unknown_truth_is_bad_only_in_training(role):
    values = np.array([1.0, np.nan, 2.0])
    assert f"the {role} array, row 1: NaN" in refusal(X, roles={role: values})
    query = read(X, **as_query(5, **{role: values}))
    assert query.bad_rows == [] and np.isnan(query.columns[role][1])


@pytest.mark.parametrize(
    ("values", "expected", "bad_rows"),
    [
        (["007", "7", "NA"], ["007", "7", "NA"], []),
        (["a", float("nan"), None], ["a", "", ""], [1, 2]),
        (np.array([b"a", "é".encode(), b""]), ["a", "é", ""], [2]),
        (np.array([[True], [False], [True]]), [True, False, True], []),
        (np.array([1, 2, 3], ">i2"), [1, 2, 3], []),
        (np.ma.masked_equal([1, 2, 3], 2), [1, 0, 3], [1]),
        (pandas.Series([2**60 + 1, None, 3], dtype="Int64"), [2**60 + 1, 0, 3], [1]),
        (pandas.Series(["b", "a", "b"], [9, 8, 7], "category"), ["b", "a", "b"], []),
        (pandas.DataFrame({"y": [4, 5, 6]}), [4, 5, 6], []),
        (np.array(["2024-01-31", "NaT", "2024-02-01"], "M8[D]"), ["2024-01-31", "", "2024-02-01"], [1]),
    ],
)
def test_roles_passed_as_values(values, expected, bad_rows):
    found = read(X, roles={"group": values}, skip_bad_rows=True)
    assert repr(found.columns["group"]) == repr(expected)
    assert [row for row, _ in found.bad_rows] == bad_rows


def test_a_row_needs_no_id():
    found = read(X, roles={"id": pandas.Series([2**60 + 1, None, 3], dtype="Int64")})
    assert found.columns["id"] == [str(2**60 + 1), "", "3"]


def test_the_training_labels_file_is_never_a_querys_truth(tmp_path):
    np.save(tmp_path / "y.npy", np.arange(3))
    options = as_query(5, label=str(tmp_path / "y.npy"))
    assert read(X, **options).columns == {} and Listing.of(X, Request(**options)).locations() == []


def test_roles_alone_come_in_batches_with_their_bad_rows():
    targets = np.where(np.arange(100) == 70, np.nan, np.arange(100))
    source = open_source(counting(100, 2), Request({"target": targets}, skip_bad_rows=True, memory=2**17))
    batches = list(source.batches(with_features=False))
    assert len(batches) > 1 and all(batch.features is None for batch in batches)
    assert np.concatenate([batch.columns["target"] for batch in batches]).tolist() == list(
        np.nan_to_num(targets)
    )
    assert [bad.place for batch in batches for bad in batch.bad_rows] == ["the target array, row 70"]


def test_labels_from_an_idx_file(tmp_path):
    (tmp_path / "labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(np.uint8([9, 0, 3]))))
    found = read(X, roles={"label": str(tmp_path / "labels-idx1-ubyte.gz")})
    assert found.columns["label"] == [9, 0, 3] and not found.source.layout.untyped
    assert "Did you mean 'labels-idx1-ubyte.gz'?" in refusal(
        X, roles={"label": str(tmp_path / "labels-idx1.gz")}
    )


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("y.txt", "007\nNA\n7", ["007", "NA", "7"]),
        ("y.txt", "\ufeffkind\r\na, b\r\né\r\nnull\r\n\r\n", ["a, b", "é", "null"]),
        ("y.csv", '"x"\n"a, b"\n"c"\nd\n', ["a, b", "c", "d"]),
    ],
)
def test_labels_from_a_text_file_stay_as_typed(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    found = read(X, roles={"label": str(tmp_path / name)}, na_is_text=True)
    assert found.columns["label"] == expected and found.source.layout.untyped and not found.source.warnings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"price\n1\n2\n3\n4\n5\n", "6 lines for 3 rows"),
        (b"1\n2\n", "has 3 rows, but"),
        (b"price\n1\n\n3\n", "y.csv, line 3: empty cell"),
        (b"price\n1\n2\nsold\n", "y.csv, line 4: not a number"),
        (b"price\n1\n2,5\n3\n", "y.csv, line 3: 2 columns"),
        (b"1\n\xe9\n3\n", "y.csv, line 2: the text is not valid utf-8"),
        (b"1" * (MAX_LINE_BYTES + 1), "line 1 is longer than the limit"),
        (b"1\n2\0\n3\n", "is binary"),
        (b"row;price\n0;1\n1;2\n2;3\n", 'y.csv/price"'),
        (b"price\n1\nNA\n3\n", "y.csv, line 3: missing value"),
        (b"price\n1\n1_0\n3\n", "y.csv, line 3: not a number"),
        (b'"1,234"\n2\n3\n', "`--decimal point` or `--decimal comma`"),
    ],
    ids=range(12),
)
def test_bad_text_files(tmp_path, content, message):
    (tmp_path / "y.csv").write_bytes(content)
    assert message in refusal(X, roles={"target": str(tmp_path / "y.csv")})


@pytest.mark.parametrize("content", ["a\nb\na\nb\n", "label\n1\n2\n"])
def test_a_first_line_that_belies_the_count_is_refused(tmp_path, content):
    (tmp_path / "y.txt").write_text(content)
    assert "y.txt: line 1" in refusal(X, roles={"label": str(tmp_path / "y.txt")})


@pytest.mark.parametrize(
    ("encoding", "named"), [("utf-16", None), ("utf-8-sig", "gbk"), ("gbk", "gbk"), ("utf-32", None)]
)
def test_a_label_file_is_decoded_as_a_table_is(tmp_path, encoding, named):
    (tmp_path / "y.csv.gz").write_bytes(gzip.compress("类\r\n甲\r\n乙\r\n甲\r\n".encode(encoding)))
    found = read(X, roles={"label": str(tmp_path / "y.csv.gz")}, encoding=named)
    assert found.columns["label"] == ["甲", "乙", "甲"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("y.txt", "1.250,5\n2\n-0,25\n"),
        ("y.csv", 'price,\n"1,250.5",\n2,\n-0.25,\n,\n'),
        ("y.csv", "price;\n1250,5;\n2;\n-0,25;\n"),
    ],
)
def test_a_target_file_spells_numbers_as_a_table_does(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read(X, roles={"target": str(tmp_path / name)}).columns["target"] == [1250.5, 2, -0.25]
