"""A job is a list of stages: planned twice, and extended as the architecture page says."""

import numpy as np
import pytest

import tileknn
from tests.commands import summary, write_blobs
from tileknn.jobs.commands import choose_scale, query  # noqa: F401  # Or else it may import a patch.
from tileknn.jobs.plan.stage import Stage, folder_names
from tileknn.storage.rows import slices

pytestmark = pytest.mark.usefixtures("here")


def copies_stage(search):
    def count(run, folder):
        chunks = slices(run[search].arrays["distances"], 2**16)
        return sum(int((chunk == 0).sum()) for chunk in chunks)

    return Stage("copies", "Count the neighbors at distance 0", count)


def test_a_new_stage_is_planned_and_run(monkeypatch):
    usual, counted = query.query_stages, []

    def extended(planning):
        stages = usual(planning)
        at = [stage.name for stage in stages].index("nearest") + 1
        copies = copies_stage(stages[at - 1])
        stages[at:at] = [copies, Stage("note", "Note the count", lambda run, _: counted.append(run[copies]))]
        return stages

    monkeypatch.setattr(query, "query_stages", extended)
    rows = np.array([[0.0], [0], [1], [5]])
    planned = tileknn.search(rows, k=1, output="near.zarr", dry_run=True).summary["plan"]["stages"]
    assert [stage["name"] for stage in planned] == tileknn.search(rows, k=1, output="near.zarr").summary[
        "stages"
    ]
    assert "copies" in [stage["name"] for stage in planned] and counted == [2]


def test_a_prediction_from_csv_is_planned_once_before_staging_and_once_after(monkeypatch):
    write_blobs("train.csv", 60)
    write_blobs("query.csv", 9, seed=1)
    usual, staged = query.query_stages, []
    monkeypatch.setattr(
        query, "query_stages", lambda planning: staged.append([*planning.staged]) or usual(planning)
    )
    summary("predict train.csv query.csv --label kind -o out.csv")
    assert staged == [[], ["train", "query"]]


def test_what_a_stage_reads_names_its_folder_and_those_of_all_later_stages():
    def names(run, reads):
        return folder_names(run, [Stage("a", "", int), Stage("b", "", int, reads=reads), Stage("c", "", int)])

    usual = names("run", None)
    assert [one == other for one, other in zip(usual, names("run", "old"), strict=True)] == [
        True,
        False,
        False,
    ]
    assert not set(usual) & set(names("other", None))
