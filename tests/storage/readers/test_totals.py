"""A line of totals is never taken for a row, and no row for one."""

from pathlib import Path

import numpy as np
import pytest

from tests.storage.readers.array_helpers import read, refusal

pytestmark = pytest.mark.usefixtures("here")

ROWS = "name,a,b\nx,1.5,10\ny,2,20\nz,3,45\n"


@pytest.mark.parametrize("last", ["Total,6.5,75", '"Grand total:",6.5,75\r\n,,\r\n\r\n', "SUMME,6.5,25\n"])
def test_totals_are_refused(last):
    Path("a.csv").write_text(ROWS + last)
    assert "holds the totals" in refusal("a.csv", roles={"id": "name"})


@pytest.mark.parametrize("last", ["total,4,5", "w,6.5,75", "Total,6.5,75\nw,1,1"])
def test_other_rows_are_read(last):
    Path("a.csv").write_text(ROWS + last)
    assert len(read("a.csv", roles={"id": "name"}).features) == 4 + last.count("\n")


def test_totals_that_are_skipped_as_a_bad_row_stop_nothing():
    Path("a.csv").write_text(ROWS + "Total,6.5,")
    assert read("a.csv", roles={"id": "name"}, skip_bad_rows=True).bad_rows == [(3, "empty cell")]


def write_numbers(*columns):
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    Path("a.csv").write_text("\n".join([",".join("abc"[: len(columns)]), *rows]))


@pytest.mark.parametrize("rows", [5, 20_000])
def test_totals_without_a_word(rows):
    columns = np.random.default_rng(0).integers([[50], [10], [-9]], [[90], [20], [9]], (3, rows)).tolist()
    write_numbers(*([*column, sum(column)] for column in columns))
    assert "holds the totals" in refusal("a.csv", memory=2**20)


@pytest.mark.parametrize(
    "columns",
    [
        [[2**power for power in range(20)]],
        [[1, 1, 1, 1, 1, 50]],
        [[1, 1, 1, 1, 1, 5], [1, 2, 3, 4, 5, 6], [3, 1, 4, 1, 5, 9]],
    ],
)
def test_a_large_last_row_is_a_row(columns):
    write_numbers(*columns)
    assert read("a.csv").features.T.tolist() == columns
