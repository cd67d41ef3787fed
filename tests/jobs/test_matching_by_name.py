"""Whatever has names is matched by them, in queries, later files and appends."""

import warnings

import anndata
import dask.dataframe
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import xarray as xr

import tileknn
from tests.commands import blobs, cli, write_table
from tests.storage.readers.array_helpers import read
from tileknn.errors import InputError

pytestmark = pytest.mark.usefixtures("here")
NAMES, MIXED = ["ID1", "body mass", "c", "d"], [2, 0, 3, 1]
X, Y = blobs(12)
TABLE = pd.DataFrame(X, columns=NAMES)


def as_anndata(table, path):
    cells = anndata.AnnData(table.to_numpy(), layers={"counts": table.to_numpy()})
    cells.var_names = list(table.columns)
    with warnings.catch_warnings(action="ignore"):
        (cells.write_h5ad if ".h5ad" in path else cells.write_zarr)(path.partition("/")[0])
    return path


def as_xarray(table):
    return xr.DataArray(table.to_numpy(), {"feature": list(table.columns)}, ("sample", "feature"), "x")


def saved(array, path, **options):
    with warnings.catch_warnings(action="ignore"):
        (array.to_netcdf if path.endswith(".nc") else array.to_zarr)(path, **options)
    return path


def as_reader(table):
    return pa.Table.from_pandas(table).to_reader(5)


FORMS = {
    "h5ad": lambda table, name: as_anndata(table, f"{name}.h5ad"),
    "layer": lambda table, name: as_anndata(table, f"{name}.h5ad/layers/counts"),
    "anndata store": lambda table, name: as_anndata(table, f"{name}.zarr"),
    "xarray": lambda table, name: as_xarray(table),
    "xarray dataset": lambda table, name: as_xarray(table).to_dataset(),
    "xarray store": lambda table, name: saved(as_xarray(table), f"{name}.zarr"),
    "netCDF": lambda table, name: saved(as_xarray(table), f"{name}.nc"),
    "polars": lambda table, name: pl.from_pandas(table),
    "lazy polars": lambda table, name: pl.from_pandas(table).lazy(),
    "Arrow": lambda table, name: pa.Table.from_pandas(table),
    "Arrow reader": lambda table, name: as_reader(table),
    "Arrow dataset": lambda table, name: pyarrow.dataset.dataset(pa.Table.from_pandas(table)),
    "Dask": lambda table, name: dask.dataframe.from_pandas(table, 3),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_reordered_columns_are_matched_by_name(form):
    first, mixed = form(TABLE, "first"), form(TABLE.iloc[:, MIXED], "mixed")
    found = tileknn.search(first, mixed, k=1)
    assert found.indices[:, 0].tolist() == list(range(12)) and not found.distances.any()
    tileknn.import_data(first, mixed, output="all.zarr")
    tileknn.import_data(form(TABLE.iloc[:, ::-1], "later"), output="all.zarr", append=True)
    assert np.array_equal(read("all.zarr").features, np.vstack([X] * 3))
    with pytest.raises(InputError, match=r"lacks (the training column|1 of the 4 training genes:) 'd'"):
        tileknn.search(first, form(TABLE.rename(columns={"d": "e"}), "other"))


@pytest.mark.parametrize(
    "form",
    [
        lambda array: array,
        lambda array: array.chunk(2),
        lambda array: saved(array, "q.zarr", zarr_format=2),
        lambda array: saved(array, "q.nc"),
    ],
)
@pytest.mark.parametrize("with_coordinates", [False, True])
def test_axes_are_matched_by_name(form, with_coordinates):
    values = np.arange(27.0).reshape(3, 3, 3)
    cube = xr.DataArray(values, {"y": [0.1, 0.2, 0.3]} if with_coordinates else {}, ("n", "y", "x"), "v")
    tileknn.import_data(cube, output="cube.zarr")
    query = (cube.isel(y=[2, 0, 1]) if with_coordinates else cube).transpose("x", "n", "y")
    found = read(form(query), like=read("cube.zarr").source.layout)
    assert np.array_equal(found.features, values.reshape(3, 9))


def test_a_tables_names_show_which_axis_has_the_features():
    query = as_xarray(TABLE.iloc[:4, MIXED]).T
    assert np.array_equal(read(query, like=read(TABLE).source.layout).features, X[:4])


def test_zarr_in_the_same_order_stays_in_place():
    like = read(TABLE).source.layout
    for path in (saved(as_xarray(TABLE), "x.zarr"), as_anndata(TABLE, "cells.zarr")):
        assert read(path, like=like).source.in_place is not None


def test_namesakes_and_counted_names():
    with warnings.catch_warnings(action="ignore"):
        twins = as_anndata(TABLE.set_axis(["g", "g", "g-1", "h"], axis=1), "twins.h5ad")
    assert read(twins).source.layout.feature_names == ("g", "g-2", "g-1", "h")
    counted = TABLE.set_axis(list("0123"), axis=1)
    like = read(as_anndata(counted, "counted.h5ad")).source.layout
    assert np.array_equal(read(TABLE, like=like).features, X)
    assert np.array_equal(read(as_anndata(counted.iloc[:, MIXED], "mixed.h5ad"), like=like).features, X)


def test_frames_keep_their_roles_and_a_stream_serves_a_whole_job():
    kinds = np.array(list("xyz"))[Y]
    table = TABLE.assign(kind=kinds, key=np.arange(12) * 7)
    frame = pl.from_pandas(table).with_columns(pl.col("kind").cast(pl.Categorical))
    for given in (frame, frame.lazy(), dask.dataframe.from_pandas(table.set_index("key"), 3)):
        found = read(given, roles={"label": "kind", "id": "key"})
        assert found.columns == {"label": kinds.tolist(), "id": table["key"].tolist()}
    options = {"label": "kind", "id": "key", "k": 1, "folds": 2}
    tileknn.cross_validate(as_reader(table), save_model="model.zarr", **options)
    assert tileknn.predict("model.zarr", as_reader(table)).prediction.tolist() == kinds.tolist()


def test_a_stream_has_categories_and_gaps_as_a_table_has():
    table = pd.DataFrame({"size": [0, 1, None, 1] * 3, "color": ["red", "red", "blue", "blue"] * 3, "y": Y})
    options = {"label": "y", "impute": "median", "k": 3}
    expected = tileknn.predict(table, table, **options)
    found = tileknn.predict(as_reader(table), pl.from_pandas(table[["color", "size"]]).lazy(), **options)
    assert np.array_equal(found.distances, expected.distances)
    assert found.summary["features"]["categories"] == ["color"]


def test_an_imported_query_matches_as_its_file_does():
    write_table("train.csv", **{"body mass": [0, 9], "wing": [9, 0]})
    write_table("query.csv", wing=[0], BodyMass=[9])
    cli("import query.csv -o query.zarr")
    assert tileknn.search("train.csv", "query.zarr", k=1).indices.tolist() == [[1]]
