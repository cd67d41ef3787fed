"""`compute=False`: a Dask graph that gives the job's bits, and computes only what is asked for."""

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
import scipy.sparse
import xarray as xr
import zarr
from dask.callbacks import Callback
from dask.utils import key_split
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from tests import oracle
from tests.jobs.questions import tied
from tests.scenes import BANDS, CLASSES, placed, samples, saved, scene
from tileknn import InputError
from tileknn.jobs.settings.options import OPTIONS, OUTPUT, RESOURCES, options_of

TRAIN, QUERIES = tied(200, 4), tied(50, 4, seed=1)
LABELS = np.random.default_rng(0).choice(["elm", "oak", "é"], 200)


def never(*_, **__):
    raise AssertionError("something was computed")


def assert_as_job(function, train, query, **options):
    """Check the graph against the job, and give it with its computed arrays."""
    lazy = function(train, query, compute=False, **options)
    expected, found = function(train, query, **options).to_xarray(), lazy.compute()
    xr.testing.assert_identical(found, expected)
    for name, array in expected.variables.items():
        assert lazy[name].dtype == found[name].dtype, name
        assert found[name].dtype == array.dtype or name == "kept_id", name  # That is QUERY's own.
    return lazy, found


def kinds_of_tasks(dataset):
    return Counter(map(key_split, dataset.__dask_graph__()))


def chunks_of(length):
    """Any cut of an axis, with empty chunks too."""
    cuts = st.lists(st.integers(0, length), max_size=3)
    return cuts.map(lambda at: tuple(np.diff([0, *sorted(at), length]).tolist()))


@st.composite
def sizes(draw):
    return {
        "block_rows": draw(st.sampled_from([None, 7])),
        "span_rows": draw(st.sampled_from([None, 11, 90])),
        "workers": draw(st.sampled_from([1, 3])),
    }


@settings(max_examples=15)
@given(
    st.sampled_from(["euclidean", "manhattan", "cosine", "ip", "hamming"]),
    st.sampled_from([None, "same-group", "other-groups"]),
    st.sampled_from(["dense", "sparse", "stored"]),
    st.booleans(),
    st.tuples(chunks_of(50), chunks_of(4)),
    sizes(),
    st.integers(1, 12),
)
def test_any_search_gives_the_bits_of_the_job_and_the_oracle(metric, among, kind, where, chunks, sizes, k):
    train, queries = TRAIN + 0.25 * (metric == "cosine"), QUERIES + 0.25
    groups, years = (np.arange(200) % 30, np.arange(50).astype(str)), np.arange(200) % 7
    reading = {"id": [f"row-{n}" for n in range(200)], "target": years}
    options = {"metric": metric, "k": k, "where": "target > 2" if where else None, **sizes}
    if among:
        reading["group"] = groups[0]
        options |= {"among": among, "query_group": da.from_array(groups[1], 9)}
    with tempfile.TemporaryDirectory() as folder:
        rows = scipy.sparse.csr_array(train) if kind == "sparse" else train
        if kind == "stored":
            table = pd.DataFrame(train, columns=list("abcd")).assign(**reading)
            rows = tileknn.import_data(
                table, **{role: role for role in reading}, output=f"{folder}/rows.zarr"
            )
        else:
            options |= reading
        lazy, found = assert_as_job(tileknn.search, rows, da.from_array(queries, chunks), **options)
    assert lazy.indices.chunks == (chunks[0], (k,))
    named = groups[0].astype(str), groups[1]
    lists = oracle.lists(
        train, queries, metric, k=k, among=among, groups=named, where=years > 2 * where - 1 + where
    )
    np.testing.assert_array_equal((found.distances, found.indices), oracle.padded(lists, k))


@settings(max_examples=15)
@given(
    st.sampled_from(
        [{}, {"scale": "standard"}, {"pca": 2}, {"column_weights": {"b": 3}}, {"impute": "median"}]
    ),
    st.sampled_from([LABELS, LABELS == "oak", np.arange(200) % 3 - 1, None]),
    st.sampled_from([{}, {"coverage": 0.8}, {"max_distance_quantile": 0.5, "weights": "distance"}]),
    st.booleans(),
    st.permutations("abcd"),
    st.tuples(chunks_of(50), chunks_of(4)),
    sizes(),
)
def test_any_prediction_gives_the_jobs_bits(steps, labels, votes, as_model, order, chunks, sizes):
    outcomes = TRAIN[:, 0] * 3 if labels is None else labels
    role = "target" if labels is None else "label"
    table = pd.DataFrame(TRAIN, columns=list("abcd")).assign(y=outcomes, name=[f"t{n}" for n in range(200)])
    options = {role: "y", "id": "name", **steps, **votes}
    if as_model:
        table, options = tileknn.fit(table, **options), {}
    values = np.where(np.arange(200).reshape(50, 4) % 37 == 0, np.nan, QUERIES)
    coords = {
        "column": list(order),
        "name": ("sample", [f"q{n}" for n in range(50)]),
        "y": ("sample", da.from_array(outcomes[50:100], 20)),
    }
    query = xr.DataArray(da.from_array(values, chunks), dims=("sample", "column"), coords=coords)
    options |= {"proba": labels is not None, "bad_rows": "skip", **sizes}
    _, found = assert_as_job(tileknn.predict, table, query.T if as_model else query, **options)
    assert {"id", "neighbor_id", "truth"} <= found.variables.keys()
    assert ("NaN or infinity" in found.status.values) == ("impute" not in steps)


@settings(max_examples=15)
@given(st.data(), st.sampled_from([CLASSES, [-1, 0, 40], [True, False, True]]), sizes())
def test_any_chunks_of_any_cube_give_the_jobs_map(data, classes, sizes):
    axes = data.draw(st.sampled_from([{"x": 20}, {"y": 4, "x": 9}, {"time": 2, "y": 3, "x": 5}]))
    cube = scene(**axes).sel(band=data.draw(st.permutations(BANDS)))
    cube = cube.transpose(*data.draw(st.permutations(cube.dims)))
    query = cube.chunk({axis: data.draw(chunks_of(length)) for axis, length in cube.sizes.items()})
    train = samples().assign(cover=lambda table: table.cover.map(dict(zip(CLASSES, classes, strict=True))))
    options = {"label": "cover", "feature_dim": "band", "proba": True, **sizes}
    options["impute"] = data.draw(st.sampled_from([None, "median"]))
    given = query.to_dataset("band") if data.draw(st.booleans()) else query
    lazy, _ = assert_as_job(tileknn.predict, train, given, **options)
    assert dict(lazy.prediction.chunksizes) == {axis: query.chunksizes[axis] for axis in axes}


@pytest.mark.parametrize("form", ["chunked", "memory", "scene.zarr", "scene.nc"])
def test_a_map_has_its_coordinates_and_nothing_is_computed_for_them(here, form):
    query = placed(scene(time=3, y=7, x=9)).fillna(0).assign_attrs(nodata=0)
    if form == "chunked":
        query = query.chunk(y=3, band=1)
    elif form == "scene.zarr":
        query = xr.open_zarr(saved(query.chunk(x=4), form), consolidated=False)
    elif form == "scene.nc":
        query = xr.open_dataset(saved(query, form))
    options = {"label": "cover", "feature_dim": "band"}
    with dask.config.set(scheduler=never):
        lazy = tileknn.predict(samples(), query, **options, compute=False)
        saving = lazy.to_zarr("map.zarr", consolidated=False, zarr_format=2, compute=False)
    assert (lazy.lat.chunks is None) == (query.lat.chunks is None)
    _, found = assert_as_job(tileknn.predict, samples(), query, **options)
    assert "masked" in found.status.values and found.prediction.grid_mapping == "spatial_ref"
    saving.compute()
    np.testing.assert_array_equal(xr.open_zarr("map.zarr", consolidated=False).prediction, found.prediction)


def test_bands_and_roles_may_lack_axes_and_have_chunks_of_their_own():
    cube = scene(time=2, y=4, x=5)
    bands = cube.to_dataset("band").chunk(x=2)
    unused = da.zeros((2, 4, 5)).map_blocks(never, meta=np.empty((0, 0, 0)))
    truth = CLASSES[np.arange(20).reshape(5, 4) % 3]
    bands = bands.assign(nir=bands.nir.isel(time=0, drop=True).T.chunk(y=3), cover=(("x", "y"), truth))
    options = {"label": "cover", "feature_dim": "band", "block_rows": 3}
    _, found = assert_as_job(
        tileknn.predict, samples(), bands.assign(blue=(cube.dims[1:], unused)), **options
    )
    assert "correct" in found
    for ids in (np.arange(40), da.arange(40, chunks=7).reshape(2, 4, 5), bands.x):
        assert_as_job(tileknn.search, samples(), bands, query_id=ids, **options)


def test_a_window_of_a_map_computes_only_its_chunks():
    query = scene(y=8, x=8).chunk(y=2, x=4, band=1)
    lazy = tileknn.predict(samples(), query, label="cover", feature_dim="band", workers=1, compute=False)
    ran = Counter()
    with Callback(pretask=lambda key, *_: ran.update([key_split(key)])):
        lazy.prediction.isel(y=slice(3, 5), x=slice(1)).compute()
    assert ran["tile"] == 2


def test_other_forms_of_queries_and_roles():
    ids = pd.array([None if n == 30 else n for n in range(50)], "Int64")
    truth = [None] * 25 + list(LABELS[:25])
    assert_as_job(
        tileknn.predict,
        TRAIN,
        da.from_array(QUERIES, 10),
        label=LABELS,
        query_id=ids,
        truth=truth,
        bad_rows="skip",
    )
    images = da.from_array(QUERIES.reshape(50, 2, 2).astype("f4"), (20, 1, 2))
    assert_as_job(tileknn.search, TRAIN.reshape(-1, 2, 2), images, query_id=da.arange(50, chunks=7))
    assert_as_job(tileknn.search, TRAIN[:, 0], da.from_array(QUERIES[:, 0], 20))
    with_ids = da.from_array(np.column_stack([QUERIES, np.arange(50)]), 20)
    assert_as_job(tileknn.search, TRAIN, with_ids, query_id=-1)
    packed = xr.DataArray((2 * QUERIES).astype("i2"), attrs={"scale_factor": 0.5, "_FillValue": 1})
    _, found = assert_as_job(tileknn.search, TRAIN, packed, bad_rows="skip")
    assert "missing value" in found.status.values
    unused = da.zeros(50).map_blocks(never, dtype=float, meta=np.empty(0))
    dataset = xr.Dataset({"X": (("n", "f"), QUERIES), "key": ("n", np.arange(50)), "other": ("n", unused)})
    assert_as_job(tileknn.search, TRAIN, dataset.chunk(n=20), query_id="key")


def test_a_bad_row_has_no_class_for_its_truth_whatever_its_chunk_holds():
    queries, labels = da.from_array(np.array([[0.0], [np.nan], [1.0], [1.0]]), 2), [1, 1, -1, 1]
    options = {"label": labels, "truth": labels, "k": 1, "bad_rows": "skip"}
    _, found = assert_as_job(tileknn.predict, TRAIN[:4, :1], queries, **options)
    assert found.truth.values.tolist() == [1, -2, -1, 1]


def test_no_queries_give_empty_arrays():
    lazy = tileknn.predict(TRAIN, da.zeros((0, 4)), label=LABELS, proba=True, compute=False)
    assert dict(lazy.compute().sizes) == {"row": 0, "rank": 5, "class": 3}


def test_categories_and_sparse_rows_that_stay_sparse():
    table = pd.DataFrame(TRAIN, columns=list("abcd"))
    assert_as_job(tileknn.search, table, da.from_array(QUERIES, 20), categorical=["b"])
    wide = scipy.sparse.random_array((130, 3000), density=0.003, format="csr", random_state=0)
    queries = da.from_array(wide[:30].toarray(), (12, 1000))
    assert_as_job(tileknn.search, wide[30:], queries, span_rows=30)


@pytest.mark.parametrize(
    ("route", "width", "fitted", "options"),
    [
        ("codes", 64, False, {"where": "target > 0", "span_rows": 30_000}),
        pytest.param("model codes", 64, True, {"among": "other-groups"}, marks=pytest.mark.slow),
        ("one tree", 3, False, {"where": "target > 0"}),
        ("model cells", 3, True, {"span_rows": 70_000}),
        ("model bundles", 3, True, {"among": "same-group"}),
    ],
)
def test_each_index_gives_the_jobs_bits(here, route, width, fitted, options):
    random, count = np.random.default_rng(0), 2**17 + 1 if width == 3 else 2**16 + 1
    rows = random.standard_normal((count, width), np.float32)
    queries = random.standard_normal((400, width), np.float32)
    rows[-1] = queries[7] = np.nan
    reading = {"target": np.arange(count) % 3, "bad_rows": "skip"}
    if "among" in options:
        reading["group"] = (np.arange(count) % 50).astype(str)
        options = options | {"query_group": np.arange(len(queries)) % 60}
    store = (tileknn.fit if fitted else tileknn.import_data)(rows, **reading, output="rows.zarr")
    query = da.from_array(queries, (len(queries) // 4, -1))
    lazy, _ = assert_as_job(tileknn.predict, store, query, bad_rows="skip", **options)
    (plan,) = (node() for key, node in lazy.__dask_graph__().items() if key_split(key) == "training")
    assert plan.search.route.name == route and len(pickle.dumps(lazy)) < queries.nbytes + 50_000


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
