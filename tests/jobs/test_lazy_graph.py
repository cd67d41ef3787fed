"""What the graph of `compute=False` holds, computes and refuses."""

import logging
import pickle
import shutil
import tempfile
import tracemalloc
from collections import Counter
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from dask.callbacks import Callback
from dask.utils import key_split
from distributed import Client, LocalCluster

import tileknn
from tests import oracle
from tests.jobs.lazy import LABELS, QUERIES, TRAIN, kinds_of_tasks, never
from tileknn import InputError
from tileknn.jobs.settings.options import OPTIONS, OUTPUT, RESOURCES, options_of


def test_only_the_chunks_that_are_asked_for_are_computed():
    computed = []

    def noted(chunk, block_id=None):
        computed.append(block_id[0])
        return chunk

    queries = da.from_array(QUERIES, 10).map_blocks(noted, meta=np.empty((0, 0)))
    with dask.config.set(scheduler=never):
        lazy = tileknn.predict(TRAIN, queries, label=LABELS, span_rows=20, compute=False)
    assert not computed
    assert {"read": 5, "tile": 50, "merge": 15, "vote": 5}.items() <= kinds_of_tasks(lazy).items()
    ran = Counter()
    with Callback(pretask=lambda key, *_: ran.update([key_split(key)])):
        found = lazy.isel(row=slice(15, 25)).compute()
    assert sorted(computed) == [1, 2] and ran["tile"] == 20
    expected = tileknn.predict(TRAIN, QUERIES[15:25], label=LABELS)
    assert found.prediction.values.tolist() == expected.prediction.tolist()


def test_it_composes_with_a_graph_before_and_after_it(here):
    first = tileknn.search(TRAIN, 2 * da.from_array(QUERIES, 15) - 1, k=4, compute=False)
    second = tileknn.search(TRAIN, first.distances, k=1, compute=False)
    expected = oracle.nearest(TRAIN, oracle.nearest(TRAIN, 2 * QUERIES - 1, 4)[0], 1)[1]
    assert second.indices.sum().compute() == expected.sum()
    lazy = tileknn.predict(TRAIN, da.from_array(QUERIES, 15), label=LABELS, block_rows=8, compute=False)
    with dask.config.set(scheduler=never):  # Not even to find the type of the text.
        saving = lazy.to_zarr("scored.zarr", consolidated=False, compute=False)
    saving.compute()
    saved = xr.open_zarr("scored.zarr", consolidated=False)
    assert (
        saved.prediction.values.tolist() == tileknn.predict(TRAIN, QUERIES, label=LABELS).prediction.tolist()
    )


@pytest.mark.parametrize(
    "scheduler", ["synchronous", "distributed", pytest.param("processes", marks=pytest.mark.slow)]
)
def test_any_scheduler_runs_it(here, scheduler):
    table = pd.DataFrame(TRAIN, columns=list("abcd")).assign(y=LABELS, g=LABELS[::-1], n=np.arange(200))
    tileknn.fit(table, label="y", group="g", keep="n", drop="n", scale="minmax", output="model.zarr")
    options = {"among": "other-groups", "query_group": LABELS[:50], "where": "n > 20", "span_rows": 70}
    expected = tileknn.predict("model.zarr", QUERIES, **options).to_xarray()
    lazy = tileknn.predict("model.zarr", da.from_array(QUERIES, (25, 3)), **options, compute=False)
    lazy = pickle.loads(pickle.dumps(lazy))
    if scheduler != "distributed":
        xr.testing.assert_identical(lazy.compute(scheduler=scheduler, num_workers=2), expected)
        return
    local = {"host": "127.0.0.1", "protocol": "tcp", "processes": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster):
        xr.testing.assert_identical(lazy.persist().compute(), expected)
        with pytest.raises(InputError, match="not a finite number"):
            tileknn.search(TRAIN, da.full((3, 4), np.nan), compute=False).compute()


def test_keys_are_tokens_of_what_they_depend_on():
    def keys(train=TRAIN, queries=QUERIES, labels=LABELS, ids=range(50), **options):
        query = da.from_array(queries.copy(), 20)
        lazy = tileknn.predict(
            train.copy(), query, label=labels, query_id=list(ids), compute=False, **options
        )
        return {key for key in lazy.__dask_graph__() if key_split(key) in ("tile", "vote", "prediction")}

    assert keys() == keys()
    changes = {"train": TRAIN[::-1], "queries": QUERIES + 1, "labels": LABELS[::-1], "ids": range(1, 51)}
    changes |= {"k": 3, "metric": "manhattan", "weights": "distance", "span_rows": 50, "block_rows": 5}
    for name, value in changes.items():
        assert not keys() & keys(**{name: value}), name


def test_a_stored_training_set_is_not_in_the_graph_and_one_in_memory_is_there_once(here):
    rows = np.random.default_rng(0).standard_normal((40_000, 16))
    table = pd.DataFrame(rows).add_prefix("x").assign(g=np.arange(40_000).astype(str), n=np.arange(40_000))
    tileknn.import_data(table, group="g", keep="n", drop="n", output="rows.zarr")
    zarr.save_array("plain.zarr", rows)

    def size(train, chunks, **options):
        queries = da.ones((chunks * 10, 16), chunks=(10, 16))
        return len(pickle.dumps(tileknn.search(train, queries, compute=False, **options)))

    assert size("plain.zarr", 2) < 30_000
    assert size("rows.zarr", 2, among="other-groups", query_group=da.ones(20), where="n > 9") < 30_000
    assert size("rows.zarr", 200) - size("rows.zarr", 100) < 100 * 1000
    assert rows.nbytes < size(rows, 100) < 1.05 * rows.nbytes


@pytest.mark.parametrize("change", ["replace", "append", "delete", "remove"])
def test_a_store_that_has_changed_gives_an_error(here, change):
    tileknn.import_data(TRAIN, id=np.arange(200), output="rows.zarr")
    lazy = tileknn.search("rows.zarr", da.from_array(QUERIES, 20), compute=False)
    if change == "replace":
        tileknn.import_data(TRAIN + 1, id=np.arange(200), output="rows.zarr", overwrite=True)
    elif change == "append":
        tileknn.import_data(QUERIES, id=np.arange(200, 250), output="rows.zarr", append=True)
    elif change == "delete":
        tileknn.delete("rows.zarr", [3])
    else:
        shutil.rmtree("rows.zarr")
    with pytest.raises(InputError, match=r"rows\.zarr has changed since compute=False built this graph"):
        lazy.compute()


def test_a_change_between_two_tiles_or_in_another_programs_store_gives_an_error(here):
    tileknn.import_data(TRAIN, output="rows.zarr")
    lazy = tileknn.search("rows.zarr", da.from_array(QUERIES, 20), span_rows=100, compute=False)

    def replace_rows(key, *_):
        if key_split(key) == "tile":
            tileknn.import_data(TRAIN + 1, output="rows.zarr", overwrite=True)

    with Callback(posttask=replace_rows), pytest.raises(InputError, match="has changed"):
        lazy.compute(scheduler="synchronous")
    zarr.save_array("plain.zarr", TRAIN)
    lazy = tileknn.search("plain.zarr", da.from_array(QUERIES, 20), compute=False)
    zarr.open_array("plain.zarr", mode="r+")[0] = 9
    with pytest.raises(InputError, match="has changed"):
        lazy.compute()


@pytest.mark.parametrize("kind", ["array", "csv", "dask"])
def test_rows_that_are_copied_outlive_their_source_and_leave_no_file(here, monkeypatch, kind):
    monkeypatch.setattr(tempfile, "tempdir", str(here))
    pd.DataFrame(rows := TRAIN.copy()).to_csv("rows.csv", index=False, header=False)
    train = {"array": rows, "csv": "rows.csv", "dask": da.from_array(rows, 30)}[kind]
    lazy = tileknn.search(train, da.from_array(QUERIES, 20), compute=False)
    rows[:] = 0
    Path("rows.csv").unlink()
    assert not list(here.iterdir())
    np.testing.assert_array_equal(lazy.indices, oracle.nearest(TRAIN, QUERIES, 5)[1])


def test_rows_too_large_to_copy_are_refused_before_they_are_read():
    train = da.zeros((10**7, 16), chunks=(10**4, 16)).map_blocks(never, meta=np.empty((0, 0)))
    with pytest.raises(InputError, match=r'1,280 MB in the graph.*`import_data`.*memory="\d+MB"'):
        tileknn.search(train, da.ones((5, 16)), memory="1GB", compute=False)


def test_the_ceiling_bounds_the_tasks_of_a_huge_chunk():
    queries = np.random.default_rng(0).standard_normal((40_000, 1000), np.float32)  # 160 MB.
    chunk = da.Array({("queries", 0, 0): queries}, "queries", tuple(zip(queries.shape)), queries.dtype)
    lazy = tileknn.search(queries[:20], chunk, k=1, memory="470MB", workers=1, compute=False)
    assert lazy.indices.chunks == ((40_000,), (1,)) and kinds_of_tasks(lazy)["vote"] > 4
    tileknn.search(queries[:20], queries[:5000], k=1)  # Loading the kernels takes memory too.
    tracemalloc.start()
    try:
        found = lazy.indices.compute(scheduler="synchronous")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert found[:20, 0].values.tolist() == list(range(20))
    with pytest.raises(InputError, match=r"too small.*with workers=64"):
        tileknn.search(queries[:20], chunk, memory="470MB", workers=64, compute=False)


REFUSED = {
    **dict.fromkeys(["output", "from_"], "out.zarr"),
    **dict.fromkeys(["overwrite", "update", "raw_text", "dry_run"], True),
    **dict.fromkeys(["min_accuracy", "max_rmse", "max_unanswered", "max_drift", "worker_wait", "radius"], 1),
    "report": "a.html",
    "neighbors": "a.csv",
    "scratch": "work",
    "cluster": "local",
    "client": object(),
    "rows": ":5",
    "keep": "0",
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_option_that_cannot_apply_is_refused(here, name):
    function = tileknn.predict if name in options_of("predict") else tileknn.search
    with pytest.raises(InputError, match=f"^{name}=(True)? does not apply with compute=False"):
        function(TRAIN, da.from_array(QUERIES), label=LABELS, compute=False, **{name: REFUSED[name]})
    assert not list(here.iterdir())


def test_every_option_that_does_not_shape_the_answer_is_used_or_refused():
    taken = options_of("search").keys() | options_of("predict").keys()
    others = {name for name in taken if OPTIONS[name].group in (OUTPUT, RESOURCES)} - REFUSED.keys()
    assert others == {"memory", "workers", "block_rows", "span_rows", "quiet"}


def test_what_can_be_known_at_once_is_refused_at_once(here):
    queries = da.from_array(QUERIES, 20)
    np.save("ids.npy", np.arange(50))
    for query, options, message in [
        (None, {}, "there is none"),
        (QUERIES, {}, "from_array"),
        (queries[queries[:, 0] > 0], {}, "compute_chunk_sizes"),
        (queries[:, :3], {}, "has 3 features"),
        (queries, {"k": 201}, "k is 201"),
        (queries, {"query_id": "ids.npy"}, "takes no file"),
        (queries, {"query_id": da.arange(49)}, "49 values"),
        (queries, {"among": "same-group", "group": LABELS}, "query_group="),
    ]:
        with pytest.raises(InputError, match=message):
            tileknn.search(TRAIN, query, compute=False, **options)


def test_a_dask_frame_is_refused_with_a_remedy_that_works():
    table = pd.DataFrame(TRAIN, columns=list("abcd")).assign(y=LABELS)
    model, frame = tileknn.fit(table, label="y"), dask.dataframe.from_pandas(table[:50], 3)
    with pytest.raises(InputError, match="map_partitions"):
        tileknn.predict(model, frame, compute=False)
    expected = tileknn.predict(model, table[:50]).to_pandas()
    found = frame.map_partitions(lambda part: tileknn.predict(model, part).to_pandas(), meta=expected)
    assert found.prediction.compute().tolist() == expected.prediction.tolist()


def test_a_bad_chunk_is_named_when_it_is_computed():
    values = QUERIES.copy()
    values[23, 1] = np.nan
    for options in ({}, {"query_id": np.arange(50)}):
        lazy = tileknn.search(TRAIN, da.from_array(values, 20), compute=False, **options)
        lazy.isel(row=slice(20)).compute()
        with pytest.raises(InputError, match=r'QUERY\[20:40\].* row 3\b.*column 1.*bad_rows="skip"'):
            lazy.compute()
    wider = da.from_array(QUERIES, 20).map_blocks(np.copy, dtype="f4")
    with pytest.raises(InputError, match="promised float32"):
        tileknn.search(TRAIN, wider, compute=False).compute()


def test_the_warnings_of_the_training_rows_are_logged(caplog):
    with caplog.at_level(logging.WARNING):
        rows = np.vstack([TRAIN, [[np.nan] * 4]])
        tileknn.search(rows, da.from_array(QUERIES), bad_rows="skip", compute=False)
    assert "Left out 1 bad training rows" in caplog.text
