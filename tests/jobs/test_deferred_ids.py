"""A table has the same bytes whether its neighbors' ids were stored, or looked up by its writer."""

from pathlib import Path

import pytest

from tests.commands import cli
from tests.jobs.questions import write_tables
from tileknn.storage.store.lists import NeighborIds

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize("options", ["--include-self", "--radius 0.5", "--radius 0.5 -k 3 --keep neighbor.y"])
def test_a_table_is_that_of_the_stored_result(options, monkeypatch):
    table, _ = write_tables()
    table.loc[5, "b"], table.loc[6, "name"], table.loc[7, "name"] = None, ' =1,"2"', ""
    table.to_parquet("train.parquet")
    line, made = f"search train.parquet --id name --features a,b,c --bad-rows skip {options}", []
    start = NeighborIds.__init__
    monkeypatch.setattr(NeighborIds, "__init__", lambda *given: made.append(start(*given)))
    cli(f"{line} -o near.zarr")
    for name, more, code in (
        ("a.csv", "--report a.html", 0),
        ("b.parquet", "", 0),
        ("c.tsv", "--max-unanswered 0", 3),
    ):
        cli(f"export near.zarr -o exported-{name}")
        cli(f"{line} -o {name} {more}", code)
        assert Path(name).read_bytes() == Path(f"exported-{name}").read_bytes()
    assert len(made) == 3
