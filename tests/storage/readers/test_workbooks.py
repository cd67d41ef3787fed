"""A sheet as people lay it out gives what the clean table gives."""

import datetime
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import tileknn
from tests.storage.readers.array_helpers import read, refusal

pytestmark = pytest.mark.usefixtures("here")

HEADER = ["Sample", "Body\nmass", "depth", "Kind"]
ROWS = [["007", 1.234, 2, "a, b"], ["8", 1e-7, 3.5, 'é"'], ["9", 3, 4, "a, b"]]
ROLES = {"id": "sample", "label": "KIND"}


def saved(name="a.xlsx", hidden=(), **sheets):
    book = openpyxl.Workbook()  # Its first sheet stays empty.
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
        sheet["H20"].number_format = "0.00"  # A cell with a style and nothing else.
    book.save(name)
    return name


def assert_is_table(path, **options):
    found = read(path, roles=ROLES, **options)
    assert found.features.tolist() == [row[1:3] for row in ROWS] and not found.source.warnings
    assert found.columns == {"id": ["007", "8", "9"], "label": [row[3] for row in ROWS]}
    assert found.source.layout.feature_names == ("Body mass", "depth")


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        [["Survey", 2024], [], HEADER, [], ROWS[0], [" "], *ROWS[1:]],
        [["A title"], [], *([None, None, *row] for row in (HEADER, *ROWS))],
        [HEADER, ["007", "1.234", " 2", "a, b"], *ROWS[1:]],
    ],
)
def test_layouts(rows):
    assert_is_table(saved("a.XLSX", data=rows))


def test_the_options_of_text_alter_no_number():
    path = saved(data=[HEADER, ROWS[0], ["8", 1e-7, "3,5", 'é"'], ROWS[2]])
    assert_is_table(path)
    assert "a.xlsx/data, line 3, column 'depth'" in refusal(path, roles=ROLES, decimal="point")
    assert_is_table(path, decimal="comma", separator=";", encoding="cp1252")


def test_sheets():
    saved(Train=[HEADER, *ROWS], old=[[1]], hidden=["old"])
    assert_is_table("a.xlsx")
    assert "no sheet 'Trian'" in refusal("a.xlsx/Trian")
    saved(notes=[["Read me"]], Train=[HEADER, *ROWS])
    assert "has the sheets 'notes', 'Train'" in refusal("a.xlsx")
    for path in ("a.xlsx/train", "*.xlsx/Train"):
        assert_is_table(path)


def test_roles():
    saved(only=[HEADER, *ROWS])
    saved("b.xlsx", words=[["cat"], ["dog"], ["cat"]], numbers=[["y"], [1.234], [2], [3]])
    roles = {
        "id": "a.xlsx/sample",
        "group": "a.xlsx/only/0",
        "label": "b.xlsx/words",
        "target": "b.xlsx/numbers",
    }
    ids = ["007", "8", "9"]
    expected = {"id": ids, "group": ids, "label": ["cat", "dog", "cat"], "target": [1.234, 2, 3]}
    assert read(np.eye(3), roles=roles).columns == expected


def test_dates_truth_values_and_errors():
    rows = [[datetime.date(2024, 2, 1), True], [datetime.datetime(2024, 2, 1, 9, 30), False], ["", "#DIV/0!"]]
    found = read(saved(data=[["day", "flag"], *rows]), roles={"id": "day"}, skip_bad_rows=True)
    assert found.columns["id"] == ["2024-02-01", "2024-02-01 09:30:00", ""]
    assert (found.features.ravel().tolist(), found.bad_rows) == ([1, 0, 0], [(2, "not a number")])


def rewrite(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


def test_formulas_and_a_wrong_stated_size():
    saved(data=[["a", "b"], [1, 2], [3, "=A3+1"]])
    assert "the formula in B3 has never been computed" in refusal("a.xlsx")
    rewrite("a.xlsx", b"</f>", b"</f><v>4</v>")
    rewrite("a.xlsx", b'ref="A1:H20"', b'ref="A1:A2"')
    assert read("a.xlsx").features.tolist() == [[1, 2], [3, 4]]


def test_the_zero_of_a_program_that_cannot_calculate():
    saved(data=[["a", "b"], [0, 2], [3, "=A3-3"]])
    assert read(saved("b.xlsx", data=[["a"], [0], [3]])).features.tolist() == [[0], [3]]
    rewrite("a.xlsx", b"</f>", b"</f><v>0</v>")
    assert "the formula in B3 has never been computed" in refusal("a.xlsx")
    rewrite("a.xlsx", b'fullCalcOnLoad="1"', b"")  # As Excel saves it.
    assert read("a.xlsx").features.tolist() == [[0, 2], [3, 0]]


def test_a_merged_cell_belongs_to_each_of_its_rows():
    book = openpyxl.Workbook()
    for row in [["Survey"], ["a", "site", "kind"], [], [1, "x", "p"], [2], [3, None, "q"], [4, "y"]]:
        book.active.append(row)
    for cells in ("A1:C1", "A2:A3", "B2:B3", "C2:C3", "B4:B6", "C4:C5", "C6:C7"):
        book.active.merge_cells(cells)
    book.save("a.xlsx")
    found = read("a.xlsx", roles={"group": "site", "label": "kind"})
    assert found.columns == {"group": list("xxxy"), "label": list("ppqq")}


def test_escaped_line_breaks_are_line_breaks():
    labels = ["a_x000D_\nb", "a_x000D_b", "a_x0020_b"]
    found = read(saved(data=[["x", "kind"], *([1, one] for one in labels)]), roles={"label": "kind"})
    assert found.columns["label"] == ["a b", "a b", "a_x0020_b"]


def test_what_cannot_be_read_is_named():
    assert "is empty" in refusal(saved())
    content = Path(saved(data=[[str(row), row] for row in range(500)])).read_bytes()
    assert "Raise `--memory`" in refusal("a.xlsx", memory=2**15)
    for changed, cause in {
        content[:-50]: "cut off",
        b"a,b\n1,2\n": "no .xlsx",
        b"\xd0\xcf\x11\xe0": "password",
    }.items():
        Path("a.xlsx").write_bytes(changed)
        assert cause in refusal("a.xlsx")


def test_an_append_tells_the_sheets_of_a_workbook_apart():
    saved(one=[["a", "b"], [1, 2.5]], two=[["b", "a"], [4.5, 3]])
    tileknn.import_data("a.xlsx/one", output="all.zarr")
    for _ in range(2):
        tileknn.import_data("a.xlsx/two", output="all.zarr", append=True)
    assert read("all.zarr").features.tolist() == [[1, 2.5], [3, 4.5]]
