"""JSON Lines gives what the same table gives as CSV, whether Arrow parses a passage or Python does."""

import gzip
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tileknn
from tests.storage.readers.array_helpers import read, refusal, seeded
from tests.storage.readers.test_unread_formats import convert
from tileknn.errors import InputError
from tileknn.storage.readers.arrays.raw_array import TooLittleMemoryError
from tileknn.storage.readers.formats import json_lines
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.source import Request
from tileknn.storage.schema import DECLARED_CATEGORY, Schema

pytestmark = pytest.mark.usefixtures("here")

LINES = (
    '{"id": "007", "v": [0, 0.5], "meta": {"kind": "a"}}\n{"meta": {"kind": "é"}, "v": [1e2, 3], "id": "8"}\n'
)
ROLES = {"id": "id", "label": "meta.kind"}


def saved(rows, name="a.jsonl"):
    Path(name).write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSONL", LINES.encode()),
        ("a.json.gz", gzip.compress(LINES.encode(), mtime=0)),
        (
            "quoted.jsonl",
            LINES.replace("[0, 0.5]", '["0", "0.5"]').replace("[1e2, 3]", '["1e2", "3"]').encode(),
        ),
        ("a.txt", LINES.encode("utf-16")),
        ("unnamed", ("\ufeff\r\n" + LINES.replace("\n", " \r\n\r\n").strip()).encode()),
    ],
)
def test_however_it_is_saved(name, content):
    Path(name).write_bytes(content)
    found = read(name, roles=ROLES)
    assert found.features.tolist() == [[0, 0.5], [100, 3]] and found.source.count_rows() == 2
    assert found.columns == {"id": ["007", "8"], "label": ["a", "é"]}


NUMBERS = st.integers(-9, 9) | st.floats(-1e9, 1e9)
ANYTHING = st.sampled_from(
    [None, True, 3, 2.5, "x", "NA", "7", "", " 1", float("nan"), [1], [1, None], {"z": 1}]
)


def mostly(usual):
    return st.one_of(usual, usual, usual, usual, usual, ANYTHING)


@seeded(80)
@given(
    st.lists(
        st.fixed_dictionaries(
            {"a": mostly(NUMBERS), "v": mostly(st.lists(NUMBERS, min_size=2, max_size=2))},
            optional={
                "c": mostly(st.sampled_from("pq")),
                "key": mostly(st.integers()),
                "y": mostly(st.booleans()),
            },
        ),
        max_size=3,
    ),
    st.sampled_from(
        [{"features": ("a", "v")}, {"features": ("a", "c"), "schema": Schema({"c": DECLARED_CATEGORY})}]
    ),
    st.booleans(),
)
def test_arrow_and_python_agree(rows, options, keep_missing):
    path = saved([{"a": 1, "v": [1, 2], "c": "p", "key": 1, "y": True}] * 4 + rows)

    def outcome():
        try:
            found = read(
                path,
                roles={"id": "key", "label": "y"},
                skip_bad_rows=True,
                keep_missing=keep_missing,
                **options,
            )
        except InputError as error:
            return str(error)
        return (found.features + 0).tobytes(), found.columns, found.bad_rows

    quick = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_lines.JsonTable, "_read_passage", lambda *_: None)
        assert outcome() == quick


def test_arrow_takes_clean_lines(monkeypatch):
    monkeypatch.setattr(json_lines.JsonTable, "_parse_rows", None)
    Path("a.jsonl").write_text(LINES, "utf-8")
    assert len(read("a.jsonl", roles=ROLES).features) == 2


@pytest.mark.slow
def test_a_table_with_categories_predicts_as_its_csv():
    rng = np.random.default_rng(0)
    table = pandas.DataFrame({"a": rng.integers(0, 99, 60) / 4, "town": rng.choice(list("pqr"), 60)})
    table = table.assign(flag=table.a > 9, kind=rng.integers(0, 3, 60), key=np.arange(60) * 7)
    table.to_csv("a.csv", index=False)
    table.to_json("a.jsonl", orient="records", lines=True)
    found, expected = (
        tileknn.predict(name, "a.jsonl", label="kind", id="key", k=3) for name in ("a.jsonl", "a.csv")
    )
    for array in ("prediction", "distances", "id"):
        np.testing.assert_array_equal(getattr(found, array), getattr(expected, array), strict=True)
    assert found.summary["features"] == expected.summary["features"]


def test_faults_have_their_line():
    good = {"a": 1, "b": 2}
    path = saved(
        [good, "", '{"a": 1, "b":', {"a": "x", "b": 1}, {"a": 1}, '{"a":1,"b":2} {"a":1,"b":2}', "null", good]
    )
    assert "line 3 (not one whole JSON object): ragged row" in refusal(path)
    statuses = ["ragged row", "not a number", "empty cell", "ragged row", "ragged row"]
    assert read(path, skip_bad_rows=True).bad_rows == list(enumerate(statuses, 1))
    assert "beyond 2^53" in refusal(saved([{"a": 2**53 + 1}]))


def test_a_late_key_is_refused_if_it_would_be_a_feature():
    path = saved([{"a": 1}] * 300 + [{"a": 2, "more": {"b": 1}}])
    assert "such as 'more.b'" in refusal(path)
    found = read(path, features=("a",))
    assert found.features.shape == (301, 1) and "'more.b'" in found.source.warnings[0]


def test_arrays_have_positions():
    found = read(saved([[1, 2, "cat"], [3, 4.5, "dog"]], "unnamed"), roles={"label": "-1"})
    assert (found.features.tolist(), found.columns) == ([[1, 2], [3, 4.5]], {"label": ["cat", "dog"]})


def test_a_column_as_a_role():
    Path("a.jsonl").write_text(LINES, "utf-8")
    assert read(np.eye(2), roles={"label": "a.jsonl/meta.kind"}).columns == {"label": ["a", "é"]}


@pytest.mark.parametrize(
    "options",
    [{}, {"indent": 1}, {"orient": "records"}, {"orient": "records", "indent": 1}, {"orient": "values"}],
)
def test_a_document_is_refused_with_a_command_that_works(options):
    pandas.DataFrame({"a": [1.5, 2], "b": [3, 4]}).to_json("a.json", **options)
    convert("a.json", "one JSON document")
    assert read("a-converted.parquet").features.tolist() == [[1.5, 3], [2, 4]]


def test_an_array_with_an_object_on_each_line_is_a_document():
    assert "one JSON document" in refusal(saved(["[", '{"a": 1},', '{"a": 2}', "]"], "a.json"))


@pytest.mark.parametrize("lines_above", [0, 300])
def test_a_line_too_wide_for_the_memory_is_never_parsed(tmp_path, lines_above):
    (tmp_path / "a.jsonl").write_text('{"v":[1,2]}\n' * lines_above + '{"v":[' + "1," * 900_000 + "1]}\n")
    tracemalloc.start()
    try:
        with pytest.raises(TooLittleMemoryError, match=r"takes at least 5\d\d MB"):
            list(open_source(tmp_path / "a.jsonl", Request(memory=2**25, skip_bad_rows=True)).batches())
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
