"""An object in memory and its saved file mean the same, in every container."""

import warnings

import dask.array
import h5py
import numpy as np
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray
import zarr

import tileknn
from tests.storage.readers.array_helpers import read
from tileknn import KNeighborsRegressor, NearestNeighbors
from tileknn.errors import InputError

with warnings.catch_warnings(action="ignore"):
    import anndata

pytestmark = [
    pytest.mark.usefixtures("here"),
    pytest.mark.filterwarnings("ignore:::anndata", "ignore:::zarr"),
]

WHOLE = np.array([[10.5, 11], [12, 10], [14, 15.5], [20, 11.5]])
GAPPED = np.where([[0, 0], [0, 0], [0, 1], [0, 0]], np.nan, WHOLE)
PACKING = {"scale_factor": 0.5, "add_offset": 10.0, "_FillValue": np.int16(-99)}


def packed(values):
    return np.nan_to_num((values - 10) * 2, nan=-99).astype(np.int16)


def masked(values):
    return np.ma.MaskedArray(np.nan_to_num(values, nan=7), np.isnan(values))


def in_npy(convert):
    def make(values):
        np.save("a.npy", values)
        return convert(values), "a.npy"

    return make


def in_npz(values):
    scipy.sparse.save_npz("a.npz", matrix := scipy.sparse.coo_array(values))
    return matrix, "a.npz"


def in_parquet(convert):
    def make(values):
        table = pa.table(
            {name: pa.array(one, from_pandas=True) for name, one in zip("pq", values.T, strict=True)}
        )
        pq.write_table(table, "a.parquet")
        return convert(table), "a.parquet"

    return make


def in_zarr(values):
    attributes = PACKING | {"_FillValue": -99}
    return zarr.create_array("a.zarr", data=packed(values), attributes=attributes), "a.zarr"


def in_hdf5(key):
    def make(values):
        with h5py.File("a.h5", "w") as file:
            file.create_dataset("in/x", data=packed(values)).attrs.update(PACKING)
        return h5py.File("a.h5")[key], "a.h5"

    return make


def in_h5ad(values):
    (cells := anndata.AnnData(values, var=pandas.DataFrame(index=["p", "q"]))).write_h5ad("a.h5ad")
    return cells, "a.h5ad"


def in_netcdf(convert, **limits):
    def make(values):
        stored = (
            np.where(np.isnan(values), 900, packed(values)).astype(np.int16) if limits else packed(values)
        )
        raw = xarray.DataArray(stored, {"band": ["p", "q"]}, ("row", "band"), "x", PACKING | limits)
        raw.to_netcdf("a.nc", engine="h5netcdf")
        return convert(raw), "a.nc"

    return make


def decoded(raw):
    return xarray.decode_cf(raw.to_dataset()).x


def marked_on_saving(values):
    given = xarray.DataArray(np.nan_to_num(values, nan=-99), name="x")
    given.encoding["_FillValue"] = -99.0
    given.to_netcdf("a.nc", engine="h5netcdf")
    return given, "a.nc"


ARRAYS = {
    "NumPy": in_npy(np.asarray),
    "masked": in_npy(masked),
    "masked rows": in_npy(lambda values: list(masked(values))),
    "Dask": in_npy(lambda values: dask.array.from_array(values, (3, 1))),
    "SciPy": in_npz,
    "pandas": in_parquet(pa.Table.to_pandas),
    "Arrow": in_parquet(pa.table),
    "Polars": in_parquet(polars.from_arrow),
    "Zarr": in_zarr,
    "h5py": in_hdf5("in/x"),
    "AnnData": in_h5ad,
    "xarray": in_netcdf(lambda raw: raw),
    "xarray in Dask": in_netcdf(lambda raw: raw.chunk(row=3)),
    "xarray with limits": in_netcdf(lambda raw: raw, valid_range=np.int16([0, 20])),
    "xarray decoded": in_netcdf(decoded),
    "xarray decoded with limits": in_netcdf(decoded, valid_range=np.int16([0, 20])),
    "xarray marked on saving": marked_on_saving,
}
GROUPS = {"h5py group": in_hdf5("/"), "xarray dataset": in_netcdf(xarray.DataArray.to_dataset)}


@pytest.mark.parametrize("container", [*ARRAYS, *GROUPS])
def test_an_object_has_the_values_the_gaps_and_the_names_of_its_file(container):
    found, expected = (read(one, skip_bad_rows=True) for one in (ARRAYS | GROUPS)[container](GAPPED))
    for one in (found, expected):
        assert one.features[[0, 1, 3]].tolist() == WHOLE[[0, 1, 3]].tolist()
        assert [row for row, _ in one.bad_rows] == [2]
    assert found.source.layout.feature_names == expected.source.layout.feature_names


@pytest.mark.parametrize("container", ARRAYS)
def test_an_estimator_finds_the_distances_of_the_file(container):
    given, file = ARRAYS[container](WHOLE)
    distances, _ = NearestNeighbors(n_neighbors=2).fit(given).kneighbors(given)
    assert distances.tolist() == tileknn.search(file, WHOLE, k=2).distances.tolist()
    assert distances[:, 0].max() == 0


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("container", ARRAYS)
def test_an_estimator_takes_no_gap_for_a_value(container):
    given, _ = ARRAYS[container](GAPPED)
    with pytest.raises((InputError, ValueError), match=r"missing value|NaN|nan"):
        NearestNeighbors(n_neighbors=1).fit(given).kneighbors(given)
    with pytest.raises((InputError, ValueError), match=r"missing value|NaN|nan"):
        NearestNeighbors(n_neighbors=1).fit(WHOLE).kneighbors(given)


@pytest.mark.parametrize(
    "form",
    [
        masked,
        lambda values: xarray.DataArray(packed(values), attrs=PACKING),
        lambda values: xarray.Variable("row", packed(values), PACKING),
    ],
)
def test_targets_are_unpacked_and_masked_too(form):
    assert KNeighborsRegressor(1).fit(WHOLE, form(WHOLE[:, 1])).predict(WHOLE).tolist() == [
        11,
        10,
        15.5,
        11.5,
    ]
    assert read(WHOLE, roles={"target": form(GAPPED[:, 1])}, skip_bad_rows=True).bad_rows == [
        (2, "missing value")
    ]
    with pytest.raises(InputError, match="y, row 2: missing value"):
        KNeighborsRegressor(1).fit(WHOLE, form(GAPPED[:, 1]))


def test_truth_values_and_dates_are_the_same_in_netcdf():
    days = np.arange("2024-01-01", "2024-01-05", dtype="M8[D]").astype("M8[ns]")
    given = xarray.Dataset(
        {"x": (("row", "band"), WHOLE), "y": ("row", WHOLE[:, 0] > 12), "day": ("row", days)}
    )
    given.to_netcdf("a.nc", engine="h5netcdf")
    forms = (given, "a.nc", xarray.load_dataset("a.nc", decode_cf=False))
    found = {repr(read(one, roles={"label": "y", "time": "day"}).columns) for one in forms}
    assert len(found) == 1 and "[False, False, True, True]" in found.pop()


def test_an_estimator_outlives_its_hdf5_file():
    given, _ = ARRAYS["h5py"](WHOLE)
    fitted = NearestNeighbors(n_neighbors=1).fit(given)
    given.file.close()
    assert fitted.kneighbors(WHOLE)[0].max() == 0
    with pytest.raises(InputError, match="is closed"):
        tileknn.search(given)
