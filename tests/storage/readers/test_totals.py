"""A line of totals is never taken for a row, and no row for one."""

from pathlib import Path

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
