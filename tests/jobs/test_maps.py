"""`--feature-dim`: cubes go in, and maps come out."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tileknn
from tests.commands import summary
from tests.scenes import BANDS, CLASSES, placed, samples, saved, scene, stacked
from tileknn.errors import InputError
from tileknn.jobs.stages import maps

TRAIN = samples()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(maps, "_STRIP_BYTES", 2**13)  # So that a map has several strips.


def predict(query, train=TRAIN, **options):
    return tileknn.predict(train, query, **{"label": "cover", "feature_dim": "band"} | options)


def by_hand(cube, train=TRAIN, **options):
    return tileknn.predict(train, stacked(cube), **{"label": "cover", "bad_rows": "skip"} | options)


def assert_same(result, expected, names=("prediction", "confidence", "indices", "distances")):
    for name in names:
        theirs = getattr(expected, name)
        np.testing.assert_array_equal(getattr(result, name).reshape(theirs.shape), theirs)


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_axis_order_and_chunking_gives_the_bits_of_the_stacked_table(data):
    names = data.draw(st.sampled_from([["x"], ["y", "x"], ["time", "y", "x"]]))
    cube = scene(**{name: data.draw(st.integers(2, 8)) for name in names})
    cube = cube.transpose(*data.draw(st.permutations(cube.dims))).sel(band=data.draw(st.permutations(BANDS)))
    chunks = {name: data.draw(st.integers(1, length)) for name, length in cube.sizes.items()}
    query = cube.chunk(chunks)
    query = query.to_dataset("band") if data.draw(st.booleans()) else query.to_dataset()
    form = data.draw(st.sampled_from(["Dask", "NumPy", "v2", "v3", "shards", "netCDF", "chunked netCDF"]))
    sizes = {name: tuple(map(chunks.get, one.dims)) for name, one in query.data_vars.items()}
    if form == "shards":
        encoding = {name: {"chunks": one, "shards": tuple(2 * n for n in one)} for name, one in sizes.items()}
        query = saved(query.compute(), "scene.zarr", encoding=encoding)
    elif form in ("v2", "v3"):
        query = saved(query, "scene.zarr", zarr_format=int(form[1]))
    elif "netCDF" in form:
        encoding = {name: {"chunksizes": one} for name, one in sizes.items() if form != "netCDF"}
        query = saved(query.compute(), "scene.nc", encoding=encoding)
    elif form == "NumPy":
        query = query.compute()
    result, expected = predict(query, output="map.zarr", overwrite=True), by_hand(cube)
    assert_same(result, expected)
    found, pixels = xr.open_zarr("map.zarr"), cube.isel(band=0, drop=True)
    assert found.prediction.dims == pixels.dims
    xr.testing.assert_identical(found.prediction.coords.to_dataset(), pixels.coords.to_dataset())
    np.testing.assert_array_equal(found.distances.values.reshape(-1, 5), expected.distances)
    np.testing.assert_array_equal(found.prediction.isnull(), cube.isnull().any("band"))


@pytest.mark.parametrize(
    "form", ["memory", "scene.nc", "scene.zarr", "scene.zarr/reflectance", "opened", "Dask"]
)
def test_a_map_has_the_coordinates_and_the_grid_mapping(form):
    cube = placed(scene(time=3, y=7, x=9))
    query = cube if not form.startswith("scene") else saved(cube, form.partition("/")[0]) and form
    if form == "Dask":
        query = xr.open_zarr(saved(cube, "scene.zarr"), consolidated=False)
    if form == "opened":
        query = xr.open_dataset(saved(cube, "scene.nc"), decode_coords="all")
    predict(query, output="map.zarr", proba=True)
    found = xr.open_zarr("map.zarr")
    expected = cube.isel(band=0, drop=True).transpose("time", "y", "x").rename(id="kept_id")
    xr.testing.assert_identical(found.confidence.coords.to_dataset(), expected.coords.to_dataset())
    assert found.prediction.grid_mapping == "spatial_ref"
    assert found.proba.dims == ("time", "y", "x", "class") and "classes" in found.proba.coords


@pytest.mark.parametrize("output", [None, "map.zarr", "map.parquet", "map.csv"])
def test_a_result_has_the_shape_of_its_map(output):
    cube = placed(scene(time=3, y=7, x=9)).drop_vars("sensor")
    stored = predict(cube, output="stored.zarr", proba=True)
    result = predict(cube, output=output, proba=True)
    assert result.prediction.shape == (3, 7, 9) and result.proba.shape == (3, 7, 9, 3)
    assert np.array_equal(result.prediction, stored.prediction)
    found = result.to_xarray()
    xr.testing.assert_identical(found.prediction, xr.open_zarr("stored.zarr").prediction)
    xr.testing.assert_identical(found.proba, xr.open_zarr("stored.zarr").proba)
    pd.testing.assert_frame_equal(result.to_pandas(), stored.to_pandas())


def test_text_labels_can_be_plotted():
    from matplotlib.figure import Figure

    result = predict(scene(), output="map.zarr")
    found = xr.open_zarr("map.zarr")
    found.prediction.plot(ax=Figure().subplots())
    codes, is_clear = found.prediction.values, found.status.values == "ok"
    labels = found.classes.values[codes[is_clear].astype(int)]
    assert labels.tolist() == result.prediction.reshape(7, 9)[is_clear].tolist()
    assert found.prediction.flag_meanings == "bare_soil forest water"
    assert found.prediction.flag_values == [0, 1, 2]


@pytest.mark.parametrize("labels", [[-1, 0, 40], [0.5, 1.0, 2.0], [True, False, True]])
def test_other_labels_are_themselves_in_a_map(labels):
    train, cube = TRAIN.assign(cover=TRAIN.cover.map(dict(zip(CLASSES, labels, strict=True)))), scene()
    expected = by_hand(cube, train)
    assert_same(predict(cube, train, output="map.zarr"), expected)
    numbers = np.where(expected.status == "ok", expected.prediction, np.nan).astype(float)
    np.testing.assert_array_equal(xr.open_zarr("map.zarr").prediction.values.ravel(), numbers)


MARKS = {
    "fill value": ({}, {"dtype": "uint16", "_FillValue": 9999}),
    "packed": ({}, {"dtype": "int16", "_FillValue": -1, "scale_factor": 0.5, "add_offset": -3.0}),
    "nodata": ({"nodata": 0}, {}),
    "valid range": ({"valid_range": [1, 200]}, {}),
}


@pytest.mark.parametrize("path", ["scene.zarr", "scene.nc"])
@pytest.mark.parametrize("mark", MARKS)
def test_masked_pixels_have_no_answer_and_trip_nothing(mark, path):
    cube, (attributes, encoding) = scene(cloudy=0.7), MARKS[mark]
    stored = cube.fillna(0).astype(np.uint8).assign_attrs(attributes) if attributes else cube
    saved(stored, path, encoding={"reflectance": encoding})
    masked = int(cube.isnull().any("band").sum())
    for query in (path, xr.open_dataset(path, **{"consolidated": False} if "zarr" in path else {})):
        result = predict(query, max_unanswered=0)
        assert_same(result, by_hand(cube))
        assert result.summary["statuses"] == {"ok": 63 - masked, "masked": masked}
        assert (result.summary["status"], result.summary["warnings"]) == ("ok", [])


def test_a_scene_that_is_all_cloud_has_no_chunks_and_is_no_failure():
    result = predict(saved(scene(cloudy=1).chunk(y=3), "scene.zarr"), output="map.zarr", report="map.html")
    assert (result.summary["status"], result.summary["masked"], result.summary["warnings"]) == ("ok", 63, [])


def test_an_absent_chunk_of_real_values_is_still_an_error():
    cube = scene(cloudy=0).astype(np.uint8)
    cube[:, :3] = 0
    with pytest.raises(InputError, match="is missing"):
        predict(saved(cube.chunk(y=3), "scene.zarr"))


def test_imputing_fills_some_bands_but_never_a_cloud():
    cube, model = scene(), tileknn.fit(TRAIN, label="cover", impute="median", output="model.zarr")
    result = tileknn.predict(model, cube, feature_dim="band")
    is_cloud = cube.isnull().all("band").values.ravel()
    assert np.array_equal(result.status.ravel() == "masked", is_cloud)
    expected = tileknn.predict(model, stacked(cube))
    assert np.array_equal(result.distances.reshape(-1, 5)[~is_cloud], expected.distances[~is_cloud])


def test_infinity_is_a_bad_row():
    cube = scene(cloudy=0)
    cube[1, 2, 3] = np.inf
    with pytest.raises(InputError, match="row 21, column 1: NaN or infinity"):
        predict(cube)
    assert predict(cube, bad_rows="skip").summary["unanswered"] == 1


@pytest.mark.parametrize("as_variables", [False, True])
def test_bands_are_matched_by_name(as_variables):
    cube = scene()
    extra = xr.full_like(cube.isel(band=[0]), np.nan).assign_coords(band=["swir"])
    more = xr.concat([extra, cube.isel(band=[2, 0, 1])], "band")
    form = (lambda one: one.to_dataset("band")) if as_variables else (lambda one: one)
    assert_same(predict(form(more)), by_hand(cube))
    with pytest.raises(InputError, match="lacks the training column 'nir'"):
        predict(form(more.drop_sel(band="nir")))


@pytest.mark.parametrize("picked", [[2, 0, 1], [2, 1]])
@pytest.mark.parametrize("axis", ["band", None])
def test_bands_numbered_from_zero_are_matched_by_number(picked, axis):
    rows = scene(cloudy=0, x=20).assign_coords(band=[0, 1, 2]).T
    assert not tileknn.search(rows.sel(band=picked), rows, k=1, feature_dim=axis).distances.any()


@pytest.mark.parametrize("picked", [[2, 0, 1], [2, 1]])
def test_a_frames_columns_numbered_from_zero_are_matched_by_number(picked):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)))
    assert not tileknn.search(frame[picked], frame, k=1).distances.any()


def test_a_frames_numbers_out_of_order_are_refused_where_training_has_no_names():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)))
    with pytest.raises(tileknn.InputError, match="numbered 2, 0, 1"):
        tileknn.search(frame, frame[[2, 0, 1]], k=1)


def test_the_bands_of_a_geotiff_are_named_as_rioxarray_lists_them():
    cube = scene()
    numbered = cube.assign_coords(band=[1, 2, 3]).assign_attrs(long_name=tuple(BANDS))
    assert_same(predict(numbered.sel(band=[3, 1, 2])), by_hand(cube))


def test_a_mark_that_to_dataset_has_moved_still_masks():
    cube = scene()
    bands = cube.fillna(0).astype(np.uint8).assign_attrs(_FillValue=0).to_dataset("band")
    assert_same(predict(bands), by_hand(cube))


def test_regression_with_intervals():
    train, cube = TRAIN.assign(cover=TRAIN.red / 7), scene()
    options = {"label": None, "target": "cover", "coverage": 0.8}
    predict(cube, train, **options, output="map.zarr")
    found, expected = xr.open_zarr("map.zarr"), by_hand(cube, train, **options)
    for name in ("prediction", "lower", "upper"):
        np.testing.assert_array_equal(found[name].values.ravel(), getattr(expected, name))


def test_a_dataset_as_train_must_say_what_becomes_of_its_other_arrays():
    known = scene(2).to_dataset("band").assign(cover=labelled(scene(2)), sun=("y", np.arange(7.0)))
    with pytest.raises(InputError, match="sun has other axes than red"):
        predict(scene(), known)
    assert_same(predict(scene(), known, drop="sun"), predict(scene(), scene(2), label=known.cover))


def test_pixels_need_no_ids():
    assert predict(scene(), TRAIN.assign(plot=TRAIN.index), id="plot").summary["warnings"] == []


def test_a_static_layer_serves_for_all_times():
    bands = scene(time=2, y=4, x=5).to_dataset("band")
    bands["nir"] = bands.nir.isel(time=0, drop=True).T
    assert_same(predict(bands), by_hand(bands.to_dataarray("band").transpose("band", "time", "y", "x")))


def test_a_table_has_each_pixels_coordinates():
    cube = placed(scene(time=2, y=4, x=5)).drop_vars("id")
    predict(cube, output="map.parquet", neighbors="near.csv")
    predict(cube, output="map.zarr")
    summary("export map.zarr -o exported.parquet")
    table = pd.read_parquet("map.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("exported.parquet"), table)
    assert list(table) == ["id", "time", "y", "x", "lat", "prediction", "confidence", "status"]
    expected = cube.isel(band=0).to_dataframe().reset_index()
    for name in ("time", "y", "x", "lat"):
        np.testing.assert_array_equal(table[name], expected[name])
    assert table.prediction.fillna("").tolist() == by_hand(cube).prediction.tolist()
    near = pd.read_csv("near.csv", parse_dates=["time"]).drop_duplicates("id")
    assert np.array_equal(near.x, table.x) and np.array_equal(near.time, table.time)


@pytest.mark.parametrize("output", [None, "map.zarr", "map.parquet"])
def test_times_of_a_zone_become_utc(output):
    times = pd.date_range("2024-03-01", periods=2, tz="Europe/Berlin")
    result = predict(scene(time=2, x=3).assign_coords(time=times), output=output)
    assert result.to_xarray().indexes["time"].tolist() == times.tz_convert(None).tolist()
    assert result.to_pandas().time[0] == pd.Timestamp("2024-02-29 23:00")


def test_a_map_is_a_store_of_ours():
    cube = scene()
    assert not predict(cube, output="map.zarr").summary.get("already_done")
    assert predict(cube, output="map.zarr").summary["already_done"]
    facts = summary("info map.zarr --verify")
    assert (facts["format_version"], facts["axes"]) == (3, {"y": 7, "x": 9})
    with pytest.raises(InputError, match="overwrite"):  # The same values, in another place.
        predict(cube.assign_coords(x=cube.x + 1), output="map.zarr")


def labelled(cube):
    """A raster of class numbers, with 255 for most pixels."""
    raster = cube.fillna(0).argmax("band").astype(np.uint8)
    is_known = np.random.default_rng(0).random(raster.shape) < 0.4
    return raster.where(is_known, 255).astype(np.uint8).assign_attrs(nodata=255).rename("cover")


@pytest.mark.parametrize("form", ["beside", "own store", "turned", "masked array"])
def test_a_cube_with_a_label_raster_gives_samples(form):
    known, cube = scene(2, y=12, x=11), scene()
    raster = labelled(known)
    table = stacked(known).assign(cover=raster.values.ravel()).dropna().query("cover != 255")
    label = {"own store": saved(raster, "cover.zarr"), "turned": raster.T, "beside": "cover"}.get(
        form, np.ma.masked_equal(raster.values, 255)
    )
    train = saved(xr.merge([known, raster]), "known.zarr") if form == "beside" else known
    assert_same(predict(cube, train, label=label), by_hand(cube, table.reset_index(drop=True)))


def test_a_label_raster_must_lie_on_the_same_grid():
    raster = labelled(known := scene(2))
    with pytest.raises(InputError, match="other coordinates along 'y'"):
        predict(scene(), known, label=raster.isel(y=slice(None, None, -1)))
    with pytest.raises(InputError, match=r"has the axes y \(6\), x \(9\)"):
        predict(scene(), known, label=raster[1:])


def test_import_fit_and_cv_take_the_labelled_pixels():
    known = scene(2, y=12, x=11)
    path = saved(xr.merge([known, labelled(known)]), "known.zarr")
    table = stacked(known).assign(cover=labelled(known).values.ravel()).dropna().query("cover != 255")
    table, options = table.reset_index(drop=True), {"label": "cover", "feature_dim": "band"}
    for make in (tileknn.import_data, tileknn.fit):
        store = make(path, **options, output="train.zarr", overwrite=True)
        assert store.summary["rows"] == len(table)
        assert_same(predict(scene(), store), by_hand(scene(), table))
    validated = tileknn.cross_validate(path, **options, k=[1, 3], keep="y,x")
    assert_same(validated, tileknn.cross_validate(table, label="cover", k=[1, 3]), ["prediction"])
    assert (table[BANDS] == known.sel(y=xr.DataArray(validated.y), x=xr.DataArray(validated.x)).values.T).all(
        None
    )


def test_a_truth_raster_scores_the_pixels_that_it_knows():
    train, cube = TRAIN.assign(cover=TRAIN[BANDS].to_numpy().argmax(axis=1)), scene()
    truth = labelled(cube)
    result = predict(cube, train, truth=truth, min_accuracy=0.5, output="map.zarr", report="map.html")
    is_scored = ((truth != 255) & cube.notnull().all("band")).values.ravel()
    correct = (result.prediction.ravel() == truth.values.ravel())[is_scored]
    assert (result.summary["scores"]["rows"], result.summary["scores"]["correct"]) == (
        len(correct),
        correct.sum(),
    )
    assert not result.summary.get("unscored") and result.summary["status"] == "ok"


@pytest.mark.parametrize(
    ("command", "options", "names"),
    [
        (tileknn.search, {"k": 3}, ["indices", "distances"]),
        (tileknn.search, {"radius": 60}, ["offsets", "indices"]),
        (tileknn.outliers, {"k": 5}, ["score"]),
        (tileknn.dedup, {"radius": 50}, ["duplicate_of"]),
    ],
)
def test_a_cube_alone_gives_a_map(command, options, names):
    result = command(scene(), feature_dim="band", output="map.zarr", report="map.html", **options)
    assert_same(result, command(stacked(scene()), bad_rows="skip", **options), names)
    assert xr.open_zarr("map.zarr").status.dims == ("y", "x")
    assert result.to_xarray().sizes == xr.open_zarr("map.zarr").sizes
    assert len(result) == len(result.to_pandas())
    assert not [one for one in result.summary["warnings"] if "row" in one]


def test_a_stored_search_of_a_cube_can_be_voted_with():
    path = saved(scene(), "scene.zarr")
    tileknn.search(TRAIN, path, label="cover", feature_dim="band", output="near.zarr")
    assert_same(predict(path, from_="near.zarr", output="map.zarr"), by_hand(scene(), scale="none"))


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda: predict(scene(), feature_dim=None), "feature_dim=.band."),
        (lambda: predict(scene().transpose("y", "x", "band"), feature_dim=None), "feature_dim=.band."),
        (
            lambda: predict(scene(time=2, y=3, x=3).transpose("time", ...), feature_dim=None),
            "feature_dim=.band.",
        ),
        (lambda: predict(scene().to_dataset("band"), feature_dim=None), "feature_dim=.band."),
        (lambda: tileknn.search(scene(cloudy=0), k=1), "feature_dim=.band."),
        (lambda: predict(scene(), feature_dim="bands"), "Its axes are band, y, x"),
        (lambda: predict(scene().to_dataset(), feature_dim="bands"), "Its axes are band, y, x"),
        (lambda: predict(scene().isel(y=0, x=0)), "keep its axes"),
        (lambda: predict(scene().sel(y=slice(90, 0))), "its axis 'y' is empty"),
        (lambda: predict(scene().values), "its axes have no names"),
        (lambda: predict(stacked(scene())), "this job reads neither"),
        (lambda: predict(scene(), rows="0:5"), "would leave no map"),
        (lambda: predict([scene(), scene()]), "several cubes"),
        (lambda: predict(scene().rename(x="rank")), "Rename the axis"),
        (lambda: predict(scene(), keep="x"), "names a coordinate"),
        (lambda: predict(xr.Dataset({"a": scene(), "b": scene()})), "Say which"),
        (
            lambda: predict(
                saved(scene().to_dataset("band"), "b.zarr"), TRAIN[BANDS].values, label=TRAIN.cover
            ),
            "have no order",
        ),
    ],
)
def test_refusals(job, message):
    with pytest.raises(InputError, match=message):
        job()
