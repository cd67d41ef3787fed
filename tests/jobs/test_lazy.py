"""`compute=False` gives the job's bits, for any chunks and on any route."""

import pickle
import tempfile
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from dask.callbacks import Callback
from dask.utils import key_split
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from tests import oracle
from tests.cells import force_cells, force_codes
from tests.jobs.lazy import LABELS, QUERIES, TRAIN, assert_as_job, never
from tests.jobs.questions import fail_once
from tests.scenes import BANDS, CLASSES, placed, samples, saved, scene
from tileknn.pipeline.stages import nearest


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


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2024", periods=2, tz="Europe/Berlin"),
        pd.period_range("2024", periods=2, freq="M"),
        pd.interval_range(0, 2),
        pd.CategoricalIndex([3, 4]),
    ],
    ids=["zone", "periods", "intervals", "categories"],
)
def test_a_map_aligns_with_its_cube_whatever_the_index(times):
    cube = scene(time=2, x=3).assign_coords(time=times)
    lazy = tileknn.predict(samples(), cube, label="cover", feature_dim="band", compute=False)
    assert lazy.indexes["time"].equals(times) and (lazy.confidence * cube).shape == (2, 3, len(BANDS))


def test_the_map_of_a_stacked_cube_can_be_unstacked():
    stacked, whole = (
        tileknn.predict(samples(), cube, label="cover", feature_dim="band", compute=False)
        for cube in (scene().stack(pixel=("y", "x")), scene())
    )
    xr.testing.assert_equal(stacked.prediction.unstack(), whole.prediction)


def test_only_false_asks_for_a_graph():
    queries = da.from_array(QUERIES)
    assert isinstance(tileknn.search(TRAIN, queries, compute=None), tileknn.Result)
    with pytest.raises(tileknn.InputError, match="compute is 'no'"):
        tileknn.predict(TRAIN, queries, label=LABELS, compute="no")


def test_masked_chunks_are_refused_with_a_remedy():
    with pytest.raises(tileknn.InputError, match=r"dask\.array\.ma\.filled"):
        tileknn.search(TRAIN, da.ma.masked_greater(da.from_array(QUERIES), 1), compute=False).compute()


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


def route_of(dataset):
    (plan,) = (node() for key, node in dataset.__dask_graph__().items() if key_split(key) == "training")
    return plan.search.route.name


@pytest.mark.parametrize("span_rows", [None, 66])
@pytest.mark.parametrize(
    ("route", "kind", "among"),
    [
        ("codes", None, "other-groups"),
        ("model codes", None, None),
        ("cells", "centers", None),
        ("model cells", "boxes", None),
        ("bundles", "boxes", "same-group"),
        ("model bundles", None, "same-group"),
    ],
)
def test_each_index_gives_the_bits_of_a_plain_job(here, monkeypatch, route, kind, among, span_rows):
    rows, queries = TRAIN.copy(), QUERIES.copy()
    rows[::9] = queries[7] = np.nan
    reading = {"target": np.arange(200) % 3, "group": np.arange(200) % 11, "bad_rows": "skip"}
    options = {"where": "target > 0", "bad_rows": "skip", "span_rows": span_rows}
    options |= {"among": among, "query_group": (np.arange(50) % 12).astype(str)} if among else {}
    expected = tileknn.predict(tileknn.import_data(rows, **reading), queries, **options).to_xarray()
    force_codes(monkeypatch.setattr)
    if kind is not None:
        force_cells(monkeypatch.setattr, kind, arranged_queries=False)
    store = (tileknn.fit if "model" in route else tileknn.import_data)(rows, **reading, output="rows.zarr")
    lazy = tileknn.predict(store, da.from_array(queries, 13), compute=False, **options)
    assert route_of(lazy) == route
    xr.testing.assert_identical(lazy.compute(), expected)


@pytest.mark.parametrize("is_model", [False, True])
def test_chunks_share_one_tree_that_is_not_in_the_graph(here, monkeypatch, is_model):
    random, trees = np.random.default_rng(0), fail_once(monkeypatch, nearest, "build_tree", at=0)
    rows, queries = random.random((2**13, 3)), random.random((2**15 if is_model else 400, 3))
    rows[5] = queries[7] = np.nan
    expected = tileknn.search(rows, queries, bad_rows="skip", span_rows=2**13).to_xarray()
    if is_model:
        force_cells(monkeypatch.setattr, arranged_queries=False)
    store = (tileknn.fit if is_model else tileknn.import_data)(rows, bad_rows="skip", output="rows.zarr")
    lazy = tileknn.search(store, da.from_array(queries, len(queries) // 4), bad_rows="skip", compute=False)
    assert route_of(lazy) == "one tree" and not trees
    xr.testing.assert_identical(lazy.compute(), expected)
    assert len(trees) == 1 and len(pickle.dumps(lazy)) < queries.nbytes + 30_000
