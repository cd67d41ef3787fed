"""The route on which a process holds one tree of all rows."""

from pathlib import Path

import numpy as np
import pytest

import tileknn
from tests import oracle
from tests.commands import chunks
from tests.jobs.questions import assert_flat
from tileknn.pipeline import planner
from tileknn.pipeline.kernels import running_pairs
from tileknn.pipeline.radius import estimate
from tileknn.pipeline.search.sink import Sink
from tileknn.pipeline.shuffle import costs

pytestmark = pytest.mark.usefixtures("here")
ROWS = np.random.default_rng(0).integers(1, 20, (1500, 3)) / 4


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(planner, "_FEWEST_PAIRS", 0)
    monkeypatch.setattr(planner, "FEWEST_ONE_TREE_ROWS", 0)
    monkeypatch.setattr(planner.Planner, "_weighed", lambda _, search: search.route.name != "one tree")
    monkeypatch.setattr(costs, "_JOIN_NANOSECONDS", -1)
    monkeypatch.setattr(costs, "_SETUP_NANOSECONDS", 0)


def test_it_is_chosen_where_it_has_room_and_the_tasks_are_this_process_own():
    np.save("rows.npy", np.random.default_rng(0).random((1_000_000, 3)))

    def plan(*queries, **options):
        options = {"workers": 2, "memory": "2GB"} | options
        return tileknn.search("rows.npy", *queries, dry_run=True, **options).summary["plan"]

    assert plan()["route"] == plan(radius=0.001)["route"] == "one tree"
    assert 500e6 < plan()["projected_memory"] <= 2e9
    for options in ({"memory": "600MB"}, {"cluster": "local"}, {"block_rows": 4096}, {"radius": 0.1, "k": 3}):
        assert plan(**options)["route"] != "one tree"
    assert plan(ROWS)["route"] != "one tree"


@pytest.mark.parametrize(("size", "spread"), [(100, 0.5), (100, 0.001), (30, 0.001)])
def test_small_clusters_of_wide_rows_do_not_pass_for_few_dimensions_but_a_walk_does(size, spread):
    random = np.random.default_rng(0)
    steps = random.standard_normal((100_000, 64), np.float32)
    clusters = steps[random.permutation(len(steps)) // size] + spread * steps[::-1]
    routes = [
        tileknn.search(rows, dry_run=True).summary["plan"]["route"] for rows in (clusters, steps.cumsum(0))
    ]
    assert routes[0] in ("every row", "cells") and routes[1] == "one tree"


@pytest.mark.usefixtures("forced")
def test_it_finds_what_the_oracle_does_in_the_tasks_that_were_planned():
    found, plan = tileknn.search(ROWS, k=6), tileknn.search(ROWS, k=6, dry_run=True).summary["plan"]
    distances, indices = oracle.padded(oracle.lists(ROWS, k=6), 6)
    assert np.array_equal(found.distances, distances) and np.array_equal(found.indices, indices)
    assert (found.summary["route"], found.summary["kernels"]) == ("one tree", ["KD-tree"])
    assert found.summary["blocks"]["total"] == plan["tasks"]


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    ("job", "queries", "options"),
    [
        (tileknn.search, None, {"id": np.arange(1500).astype(str), "include_self": True}),
        (tileknn.search, None, {"rows": "100:900", "scale": "standard"}),
        (tileknn.search, None, {"radius": 0.5, "include_self": True, "id": np.arange(1500).astype(str)}),
        (tileknn.search, None, {"radius": 0.5, "rows": "100:900"}),
        (tileknn.search, None, {"id": np.arange(1500), "where": "id >= 700"}),
        (tileknn.search, None, {"id": np.arange(1500), "where": "id >= 700", "radius": 0.5}),
        (tileknn.search, ROWS[:300] + 0.1, {"radius": 1e-3, "metric": "cosine"}),
        (tileknn.predict, ROWS[:700].astype(np.float32) + 0.1, {"label": np.arange(1500) % 3}),
    ],
)
def test_it_writes_the_bytes_of_any_other_route_with_bad_rows_skipped(job, queries, options):
    rows = ROWS.copy()
    rows[::11, 1] = rows[:450, 0] = np.nan
    held = job(rows, queries, output="held.zarr", bad_rows="skip", **options)
    plain = job(rows, queries, output="plain.zarr", bad_rows="skip", span_rows=500, **options)
    assert (held.summary["route"], plain.summary["route"]) == ("one tree", "every row")
    assert chunks("held.zarr") == chunks("plain.zarr")


@pytest.mark.usefixtures("forced")
def test_too_few_usable_rows_are_refused():
    with pytest.raises(tileknn.InputError, match="3 usable rows"):
        tileknn.search(np.vstack([ROWS[:3], np.zeros((99, 3))]), ROWS, k=5, metric="cosine", bad_rows="skip")


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("then", [{"workers": 1}, {"workers": 3}, {"span_rows": 500}])
def test_any_plan_resumes_from_its_finished_blocks(monkeypatch, then):
    np.save("rows.npy", ROWS)
    write = Sink.write_block

    def stop_halfway(sink, receipts, block, found):
        if block.start > 700:
            raise KeyboardInterrupt
        return write(sink, receipts, block, found)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sink, "write_block", stop_halfway)
        tileknn.search("rows.npy", output="near.zarr", workers=2)
    assert not Path("near.zarr").exists()
    assert tileknn.search("rows.npy", output="near.zarr", **then).summary["blocks"]["reused"]
    tileknn.search("rows.npy", output="whole.zarr")
    assert chunks("near.zarr") == chunks("whole.zarr")


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("places", [7, 2**18])
@pytest.mark.parametrize("radius", [0, 0.5])
def test_a_radius_has_every_copy_however_little_room_its_pairs_have(monkeypatch, places, radius):
    monkeypatch.setattr(running_pairs, "pair_places", lambda _: places)
    monkeypatch.setattr(costs.SIZES, "piece_bytes", 2**15)
    rows = np.vstack([ROWS[:500], np.tile(ROWS[0], (100, 1))])
    found = tileknn.search(rows, radius=radius)
    assert_flat(found, oracle.lists(rows, radius=radius))
    assert found.summary["route"] == "one tree"


@pytest.mark.usefixtures("forced")
def test_a_radius_resumes_from_its_sorted_buckets(monkeypatch):
    np.save("rows.npy", ROWS)
    monkeypatch.setattr(estimate, "MOST_PAIRS", 0)  # So that a run estimates its pairs, as a large one does.
    planned = tileknn.search("rows.npy", radius=0.5, dry_run=True).summary["plan"]["tasks"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Sink, "write_block", lambda *_: 1 / 0)
        tileknn.search("rows.npy", radius=0.5, output="near.zarr")
    found = tileknn.search("rows.npy", radius=0.5, output="near.zarr")
    assert found.summary["blocks"] == {"total": planned, "reused": planned}
    assert_flat(found, oracle.lists(ROWS, radius=0.5))
