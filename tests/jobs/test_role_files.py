"""Roles from tables and label files beside the rows, and text with spaces between its cells."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tileknn
from tests.commands import refusal, summary
from tests.storage.readers.array_helpers import read

ROWS = np.array([[0, 0], [1, 1], [9, 9], [8, 9]])
META = pd.DataFrame({"key": [7, 8, 9, 10], "section": list("aabb"), "price/kg": [1.5, 2, 3, 4]})


@pytest.fixture(autouse=True)
def files(here):
    np.save("X.npy", ROWS)
    pd.DataFrame(ROWS, columns=["x", "y"]).to_csv("X.csv", index=False)
    META.astype({"section": "category"}).to_parquet("meta.parquet")
    META.to_csv("meta.csv", sep=";", decimal=",", index=False)


@pytest.mark.parametrize("rows", ["X.npy", "X.csv"])
@pytest.mark.parametrize("meta", ["meta.parquet", "meta.csv"])
def test_any_role_may_be_a_column_of_a_table(rows, meta):
    roles = {"id": f"{meta}/key", "query_id": f"{meta}/0", "k": 1}
    found = tileknn.predict(rows, rows, label=f"{meta}/Section", truth=f"{meta}/section", **roles)
    assert found.prediction.tolist() == list("aabb") and found.summary["scores"]["accuracy"] == 1
    assert list(map(int, found.id)) == list(map(int, found.neighbor_id[:, 0])) == [7, 8, 9, 10]
    groups = {"group": f"{meta}/section", "query_group": f"{meta}/section", "among": "same-group"}
    found = tileknn.predict(rows, rows, target=f"{meta}/price/kg", k=1, **groups)
    assert found.prediction.tolist() == [1.5, 2, 3, 4]


def test_a_table_beside_the_rows_is_checked():
    message = refusal("predict X.npy X.npy --label meta.csv/section --truth meta.parquet/sectoin -o o.csv")
    assert "no column 'sectoin' for --truth" in message and "'section'" in message
    META[:3].to_parquet("short.parquet")
    assert "has 4 rows, but" in refusal("cv X.npy --label short.parquet/section")
    META.assign(section=["a", None, "b", "b"]).to_parquet("gap.parquet")
    assert "section, row 1: missing value" in refusal("import X.npy --label gap.parquet/section -o o.zarr")
    assert "does not exist" in refusal("import meta.csv/section -o o.zarr")


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("torn.csv", "key,y\n1,a\n2,a\n3,b,c\n4,b\n", "line 4 (3 cells where the header has 2"),
        ("torn.jsonl", '{"y": "a"}\n{"y": "a"}\n{"y": \n{"y": "b"}\n', "line 3 (not one whole JSON object"),
    ],
)
def test_a_torn_line_in_a_table_beside_the_rows_is_named(name, content, fault):
    Path(name).write_text(content)
    assert fault in refusal(f"import X.npy --label {name}/y -o o.zarr")


@pytest.mark.parametrize("rows", ["X.npy", "X.csv"])
@pytest.mark.parametrize("values", ["1122", "aabb", "abcd"])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("y.csv", "{}\n{}\n{}\n{}"),
        ("y.csv", "label\n{}\n{}\n{}\n{}\n\n"),
        ("y.csv", '"","x"\n"1",{}\n"2",{}\n"3",{}\n"4",{}\n'),
        ("y.csv", ",0\n0,{}\n1,{}\n2,{}\n3,{}\n"),
        ("y.txt", '"x"\n"1" {}\n"2" {}\n"3" {}\n"4" {}\n'),
        ("y.csv", "Exported, today\n\nlabel\n{}\n{}\n{}\n{}\n"),
        ("y.txt", "# Made by hand\nlabel\n{}\n{}\n{}\n{}\n"),
        ("y.txt", "\nlabel\n{}\n\n{}\n\n{}\n\n{}\n"),
    ],
)
def test_label_files_as_they_are_saved(rows, values, name, form):
    Path(name).write_text(form.format(*values))
    assert read(rows, roles={"label": Path(name)}).columns["label"] == list(values)


def test_too_many_ids_are_not_taken_for_titles():
    Path("ids.txt").write_text("\n".join("abcdefg"))
    assert "7 lines for 4 rows" in refusal("import X.csv --id ids.txt -o o.zarr")


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ('the 0 0\n"we 1 1\ncat 5 5\nsaid." 9 9\n', ["the", '"we', "cat", 'said."']),
        ('the 0 0\n" 1 1\n"a b" 5 5\n" 9 9\n', ["the", '"', "a b", '"']),
        ("4 2\nthe 0 0 \nof 1 1 \n7 5 5 \nend 9 9 \n", ["the", "of", "7", "end"]),
        ('"h" "w"\n"1" 0 0\n"2" 1 1\n"3" 5 5\n"4" 9 9\n', ["1", "2", "3", "4"]),
        ("h\tw\n1\t0\t0\n2\t1\t1\n3\t5\t5\n4\t9\t9\n", ["1", "2", "3", "4"]),
    ],
)
def test_word_vectors_and_tables_from_r(content, ids):
    Path("rows.vec").write_text(content)
    found = read("rows.vec", roles={"id": "0"})
    assert found.columns["id"] == ids and found.features.tolist() == [[0, 0], [1, 1], [5, 5], [9, 9]]


def test_a_late_quote_among_words_swallows_no_rows():
    words = [*(f"w{row}" for row in range(300)), '"we', "cat", 'said."']
    Path("rows.txt").write_text("".join(f"{word} 1 2\n" for word in words))
    assert read("rows.txt", roles={"id": "0"}).columns["id"] == words


def test_stray_quotes_between_tabs_swallow_no_rows():
    content = 'word\tx\nthe\t0\n"we\t1\ncat\t5\nsaid."\t9\n'
    Path("rows.tsv").write_text(content)
    message = refusal("import rows.tsv --id word -o o.zarr")
    assert "lines 3 to 5 look like rows" in message
    Path("rows.tsv").write_text(content.replace('"we', message.rpartition(" ")[2].removesuffix(".")))
    assert read("rows.tsv", roles={"id": "word"}).columns["id"] == ["the", '"we', "cat", 'said."']


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--id x --id y", "--id"),
        ("-k 1 --k=2", "-k"),
        ("--header --no-header", "--header"),
        ("--group x", "--group"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options, named):
    assert summary(f"search X.csv {options} -o o.csv", 2)["error"].startswith(named)
