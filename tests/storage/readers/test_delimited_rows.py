"""Columns, roles, bad rows and limits in delimited text."""

import math

import pytest

from tests.storage.readers.table_helpers import TINY_MEMORY, as_query, open_text, read_text
from tileknn.errors import InputError
from tileknn.storage.limits import MAX_FEATURES, MAX_LINE_BYTES

ROLES = {"id": "id", "label": "kind"}


@pytest.fixture
def named(tmp_path):
    return open_text(tmp_path, "id,body mass,length,kind\nr,1,2,x\n", roles={"id": 0, "label": "-1"}).layout


@pytest.fixture
def nameless(tmp_path):
    return open_text(tmp_path, "5,6,1\n", roles={"label": "-1"}).layout


def test_ids_and_labels_stay_as_typed(tmp_path):
    table = read_text(
        tmp_path, "id,a,kind\n000007,1,NA\n1e3,2,null\n,3,007\n 8 ,4,7\n", roles=ROLES, na_is_text=True
    )
    assert table.columns == {"id": ["000007", "1e3", "", " 8 "], "label": ["NA", "null", "007", "7"]}


def test_features_and_drop_choose_columns(tmp_path):
    content = "a,note,b,c\n1,x,2,True\n"
    assert read_text(tmp_path, content, features=("B ", "0")).features == [[2, 1]]
    assert read_text(tmp_path, content, drop=("note",)).features == [[1, 2, 1]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,note\n1,x\n", {}, r"'note' \(text such as 'x' on line 2\).*`--drop note`.*`--features`"),
        ("a,day\n1,2020_01\n", {}, "'day'"),
        ("a,b\n1,x\n", {"roles": {"target": "b"}}, "For classes, use `--label`"),
        ("a,b\n1,2\n", {"roles": {"label": "c"}}, "no column 'c' for `--label`. Its columns are 'a', 'b'"),
        ("5,6\n", {"roles": {"label": "2"}}, "no names: give a position from 0 to 1"),
        ("a,b\n1,2\n", {"drop": ("c",)}, "no column 'c' for `--drop`"),
        ("a,b\n1,2\n", {"roles": {"label": "b"}, "features": ("a", "b")}, "both the `--label` and a feature"),
        ("a,b\n1,2\n", {"drop": ("a", "b")}, "no column left"),
        ("a,a\n1,2\n", {}, "columns 0, 1 .* are all named 'a'"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "3 cells where the header has 2"),
        ("a,b\n1,9007199254740993\n", {"skip_bad_rows": True}, r"line 2, column 'b'.*would be rounded"),
        ('a,b\n1,x\n2,"y\n3,z\n', {"drop": ("b",)}, "line 3: a quoted cell is never closed"),
        ('a,b\n1,"x\n2,y\n3,"z"\n', {"drop": ("b",)}, "line 2: a quoted cell is never closed"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, content, **options)


def test_no_value_is_rounded(tmp_path):
    table = read_text(tmp_path, "a\n9007199254740992\n16777217\n0.1\n1700000000.000001\n1e300\n")
    assert table.array.ravel().tolist() == [2**53, 16777217, 0.1, 1700000000.000001, 1e300]


@pytest.mark.parametrize("header", [",a,b", "Unnamed: 0,a,b", '"","a","b"', ",0,1"])
def test_the_index_of_pandas_is_no_feature(tmp_path, header):
    content = f"{header}\n0,5,6\n1,7,8\n"
    table = read_text(tmp_path, content)
    assert table.features == [[5, 6], [7, 8]]
    (warning,) = table.warnings
    table = read_text(tmp_path, content, roles={"id": warning.split('"')[-2]})
    assert (table.features, table.columns, table.warnings) == ([[5, 6], [7, 8]], {"id": ["0", "1"]}, ())


@pytest.mark.parametrize("gap", ["", "\n", ",,,\n", 'q,1,2,"two\nlines"\n'])
@pytest.mark.parametrize(
    ("row", "status", "place"),
    [
        ("r,1,,x", "empty cell", ", column 'b'"),
        ("r,1,NA,x", "missing value", ", column 'b' ('NA')"),
        ("r,NaN,2,x", "NaN or infinity", ", column 'a' ('NaN')"),
        ("r,1,-inf,x", "NaN or infinity", ", column 'b' ('-inf')"),
        ("r,1,1e999,x", "NaN or infinity", ", column 'b' ('1e999')"),
        ("r,1,#DIV/0!,x", "not a number", ", column 'b' ('#DIV/0!')"),
        ("r,1,1_0,x", "not a number", ", column 'b' ('1_0')"),
        ("r,1,2, ", "empty cell", ", column 'kind'"),
        ("r,1,2", "ragged row", " (3 cells where the header has 4"),
        ("r,1,2,x,", "ragged row", " (5 cells where the header has 4"),
    ],
)
def test_a_bad_row_is_named_or_keeps_its_place(tmp_path, gap, row, status, place):
    before = "A title\nid,a,b,kind\np,3,4,y\np,3,4,y\n" + gap
    content, line = f"{before}{row}\ns,5,6,z\n", before.count("\n") + 1
    with pytest.raises(InputError, match=f"{status}.*`--bad-rows skip`") as error:
        read_text(tmp_path, content, roles=ROLES)
    assert f"table.csv, line {line}{place}" in str(error.value)
    table = read_text(tmp_path, content, roles=ROLES, skip_bad_rows=True)
    assert table.faults == [(2 + gap.startswith("q"), status)]
    assert (table.features[-2:], table.columns["id"][-2:]) == ([[0, 0], [5, 6]], ["r", "s"])


def test_bad_rows_in_many_blocks(tmp_path):
    bad = {*range(7, 150_000, 9973), *range(90_000, 92_000)}
    content = "a,y\n" + "".join(f"{'' if row in bad else row},{row}\n" for row in range(150_000))
    table = read_text(tmp_path, content, roles={"target": "y"}, skip_bad_rows=True, memory=TINY_MEMORY)
    assert [row.position for row in table.bad_rows] == sorted(bad)
    assert all(f"line {row.position + 2}," in row.place for row in table.bad_rows)
    expected = [0 if row in bad else row for row in range(150_000)]
    assert table.array.ravel().tolist() == expected and table.columns["target"] == list(range(150_000))


def test_a_missing_value_in_a_single_column_is_a_bad_row(tmp_path):
    assert read_text(tmp_path, 'a\n1\n""\n\n2\n', skip_bad_rows=True).faults == [(1, "empty cell")]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("KIND,note,Length ,BodyMass,id\nx,hi,2,1,q\n", {"id": ["q"], "label": ["x"]}),
        ("id,body mass,length\nq,1,2\n", {"id": ["q"]}),
        ("body mass,length,extra\n1,2,9\n", {}),
        ("id,body mass,length,kind\nq,1,2,\n", {"id": ["q"], "label": [""]}),
        ("q,1,2,x\n", {"id": ["q"], "label": ["x"]}),
        ("q,1,2\n", {"id": ["q"]}),
        ("1,2\n", {}),
    ],
)
def test_a_query_is_matched_to_the_training_columns(tmp_path, named, content, columns):
    table = read_text(tmp_path, content, **as_query(named, id=0, label="-1"))
    assert (table.features, table.columns) == ([[1, 2]], columns)


@pytest.mark.parametrize(
    ("content", "columns"), [("3,4\n", {}), ("3,4,1\n", {"label": ["1"]}), ("a,b\n3,4\n", {})]
)
def test_a_query_for_nameless_columns_goes_by_position(tmp_path, nameless, content, columns):
    table = read_text(tmp_path, content, **as_query(nameless, label="-1"))
    assert (table.features, table.columns) == ([[3, 4]], columns)


def test_a_query_that_does_not_fit_is_refused(tmp_path, named, nameless):
    with pytest.raises(InputError, match="lacks the training column 'length'"):
        read_text(tmp_path, "body mass,height\n1,2\n", **as_query(named))
    with pytest.raises(InputError, match="has 3 features, but the rows that it must match have 2"):
        read_text(tmp_path, "3,4,5,6\n", **as_query(nameless, label="-1"))
    with pytest.raises(InputError, match="no column 'kind' for `--label`"):
        read_text(tmp_path, "body mass,length,other\n1,2,x\n", like=named, roles={"label": "-1"})
    with pytest.raises(InputError, match="has 1 features, but"):
        read_text(tmp_path, "3,4\n", like=nameless, roles={"label": "-1"})


@pytest.mark.parametrize("content", ["", "\n"])
def test_a_file_without_even_a_header_is_no_quiet_night(tmp_path, named, content):
    with pytest.raises(InputError, match="is empty"):
        read_text(tmp_path, content, **as_query(named, id="id"))


@pytest.mark.parametrize("content", ["id,body mass,length\n", "length;id;body mass"])
def test_an_empty_night_has_no_rows(tmp_path, named, content):
    table = read_text(tmp_path, content, **as_query(named, id="id"))
    assert (table.array.shape, table.layout.roles) == ((0, 2), {"id": "id"})


@pytest.mark.parametrize("last", ["", "1,2,7\n,,\n"])
def test_a_query_may_lack_some_of_the_truth(tmp_path, named, last):
    content = "body mass,length,y\n1,2,\n1,2,NA\n1,2,nan\n1,2,0.5\n" + last
    table = read_text(tmp_path, content, **as_query(named, target="y"))
    assert all(map(math.isnan, table.columns["target"][:3])) and table.columns["target"][3] == 0.5
    assert ["line 7" in warning for warning in table.warnings] == [True] * bool(last)


def test_a_wide_table_is_read(tmp_path):
    rows = [[row + column / 4 for column in range(12_000)] for row in (5, 6, 7)]
    assert read_text(tmp_path, "\n".join(",".join(map(str, row)) for row in rows)).features == rows


@pytest.mark.parametrize(
    ("before", "repeated", "count", "message"),
    [
        ("", "1,", 2 * MAX_FEATURES, "the limit is 1,000,000 features"),
        ("", "1,", MAX_FEATURES - 1, "Raise `--memory`"),
        ("", "1", MAX_LINE_BYTES + 1, "line 1 is longer than the limit"),
        ("a\n" + "1\n" * 300, "1", MAX_LINE_BYTES + 1, "line 302 is longer than the limit"),
    ],
    ids=["features", "memory", "first line", "later line"],
)
def test_limits(tmp_path, before, repeated, count, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, before + repeated * count)
