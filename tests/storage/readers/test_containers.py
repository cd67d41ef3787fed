"""Arrays by name in .npz, HDF5 and Zarr groups, and what xarray and anndata write."""

import warnings

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from tests.storage.readers.array_helpers import (
    assert_rows,
    counting,
    read,
    refusal,
    refusal_on_opening,
    seeded,
)
from tileknn.storage.layout import Layout

X = counting(4, 3)


@pytest.fixture(params=["npz", "h5", "zarr"])
def container(request, tmp_path):
    def save(**arrays):
        path = tmp_path / f"data.{request.param}"
        if request.param == "npz":
            np.savez(path, **arrays)
        elif request.param == "h5":
            with h5py.File(path, "w") as file:
                file.update(arrays)
        else:
            group = zarr.create_group(path)
            for name, values in arrays.items():
                group.create_array(name, data=values)
        return path

    return save


def test_the_only_matrix_needs_no_name(container):
    found = read(container(x=X, y=np.array([[3], [1], [4], [1]])), roles={"label": "y"})
    assert_rows(found.features, X)
    assert found.columns == {"label": [3, 1, 4, 1]}


def test_an_array_is_named_by_path_or_by_option(container):
    path = container(train=X, test=X[:2] + 1)
    assert_rows(read(path / "test").features, X[:2] + 1)
    assert_rows(read(path, features=("train",)).features, X)
    assert_rows(read(path / "train", features=("2", "0")).features, X[:, [2, 0]])
    message = refusal_on_opening(path)
    assert "train (4 × 3)" in message and "test (2 × 3)" in message and "--features" in message
    assert "Did you mean 'train'?" in refusal_on_opening(path / "trian")
    assert "Did you mean 'train'?" in refusal_on_opening(path, features=("Train",))


def test_a_role_is_looked_for_in_its_own_group_first(container):
    path = container(**{"a/x": X, "a/y": np.arange(4), "y": np.arange(4) + 10, "key": np.arange(4) + 20})
    found = read(path / "a" / "x", roles={"label": "y", "id": "key"})
    assert found.columns == {"label": [0, 1, 2, 3], "id": [20, 21, 22, 23]}


def test_an_array_in_the_container_comes_before_a_file(container, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "y").write_text("a\nb\nc\nd\n")
    assert read(container(x=X, y=np.arange(4)), roles={"label": "y"}).columns["label"] == [0, 1, 2, 3]


def test_a_role_may_come_from_another_container(container):
    path = container(x=X, y=np.arange(4))
    for role in (str(path), str(path / "y")):
        assert read(X + 1, roles={"label": role}).columns["label"] == [0, 1, 2, 3]


def test_the_training_labels_are_not_the_truth_of_a_query_beside_them(container):
    path = container(train=X, test=X[:2], y=np.arange(4))
    like = Layout(3, X.dtype)
    query = read(path / "test", roles={"label": "y", "id": "key"}, optional={"label", "id"}, like=like)
    assert query.columns == {} and "differs in length" in query.source.warnings[0]
    assert "has 2 rows, but" in refusal_on_opening(path / "test", roles={"label": "y"})


def test_a_mistyped_role_lists_the_arrays(container):
    message = refusal_on_opening(container(x=X, labels=np.arange(4)), roles={"label": "lables"})
    assert "Did you mean 'labels'?" in message and "x (4 × 3)" in message


@seeded(25)
@given(
    chunks=st.none() | st.tuples(st.integers(1, 23), st.integers(1, 4), st.integers(1, 3)),
    dtype=st.sampled_from(["?", "u1", ">i4", "<f2", ">f8"]),
)
def test_hdf5_round_trip(tmp_path, chunks, dtype):
    values = counting(23, 4, 3, dtype=dtype)
    with h5py.File(tmp_path / "a.HDF5", "w") as file:
        file.create_dataset("x", data=values, chunks=chunks, compression=chunks and "gzip")
        file["names"] = [f"é{row}" for row in range(23)]
    found = read(tmp_path / "a.HDF5", roles={"id": "names"})
    assert_rows(found.features, values)
    assert found.columns["id"] == [f"é{row}" for row in range(23)]


def test_a_cut_hdf5_file_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = counting(100, 10)
    (tmp_path / "a.h5").write_bytes((tmp_path / "a.h5").read_bytes()[:-100])
    assert "cannot be read as HDF5" in refusal_on_opening(tmp_path / "a.h5")


def test_hdf5_values_that_are_not_in_the_file_are_never_filled_silently(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("half", (4, 3), "f4", chunks=(2, 3))[:2] = 1
        layout = h5py.VirtualLayout((4, 3), "f4")
        layout[:] = h5py.VirtualSource("gone.h5", "x", shape=(4, 3))
        file.create_virtual_dataset("virtual", layout)
    assert "--missing-chunks fill" in refusal_on_opening(tmp_path / "a.h5/half")
    assert read(tmp_path / "a.h5/half", fill_missing_chunks=True).features[:, 0].tolist() == [1, 1, 0, 0]
    assert "in other files" in refusal_on_opening(tmp_path / "a.h5/virtual")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_values_are_unpacked_and_its_fill_values_are_bad_rows(tmp_path, zarr_format):
    import xarray

    whole = X * 0.5 + 100
    holed = np.where(X == 7, np.nan, whole)
    dimensions = ("sample", "band")
    variables = dict.fromkeys(("packed", "marked", "plain"), (dimensions, holed))
    dataset = xarray.Dataset(variables | {"kind": ("sample", [0, 1, 0, 1])}, {"sample": list("abcd")})
    encoding = {
        "packed": {"dtype": "int16", "scale_factor": 0.5, "add_offset": 100, "_FillValue": -999},
        "marked": {"_FillValue": -9999.9},
    }
    with warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(tmp_path / "a.zarr", zarr_format=zarr_format, encoding=encoding)
    for name, status in {
        "packed": "missing value",
        "marked": "missing value",
        "plain": "NaN or infinity",
    }.items():
        path = tmp_path / "a.zarr" / name
        assert f"{name}, row 2, column 1: {status}" in refusal(path)
        found = read(path, roles={"label": "kind", "id": "sample"}, skip_bad_rows=True)
        np.testing.assert_array_equal(found.features, np.nan_to_num(holed) * [[1], [1], [0], [1]])
        assert found.bad_rows == [(2, status)]
        assert found.columns == {"label": [0, 1, 0, 1], "id": list("abcd")}
        assert (found.source.in_place is not None) == (name == "plain")


@pytest.fixture(params=["h5ad", "zarr"])
def annotated(request, tmp_path):
    def save(matrix):
        path = tmp_path / f"cells.{request.param}"
        with warnings.catch_warnings(action="ignore"):
            import anndata
            import pandas

            columns = {
                "kind": pandas.Categorical(["T", "B", None, "T"]),
                "count": pandas.array([5, None, 7, 8], "Int64"),
            }
            cells = anndata.AnnData(matrix, pandas.DataFrame(columns, list("abcd")), obsm={"X_pca": X[:, :2]})
            cells.obs = cells.obs.assign(
                only=pandas.Categorical(["one"] * 4),
                batch=0,
                whole=pandas.array([1, 2, 3, 4], "Int64"),
                pair=pandas.Categorical(list("pqpq")),
            )
            getattr(cells, f"write_{request.param}")(path)
        return path

    return save


def test_anndata_gives_x_and_columns_of_obs(annotated):
    path = annotated(X)
    found = read(path, roles={"label": "kind", "target": "count", "id": "_index"}, skip_bad_rows=True)
    assert_rows(found.features, X)
    assert found.columns == {"label": ["T", "B", "", "T"], "target": [5, 0, 7, 8], "id": list("abcd")}
    assert found.bad_rows == [(1, "missing value"), (2, "missing value")]
    like = found.source.layout
    assert "no array 'layers/counts'" in refusal_on_opening(path, features=("layers/counts",), like=like)
    assert "obs/kind, row 2: missing value" in refusal(path, roles={"label": "obs/kind"})


def test_an_embedding_beside_a_sparse_x(annotated):
    import scipy.sparse

    path = annotated(scipy.sparse.csr_matrix(X))
    found = read(path / "obsm" / "X_pca", roles={"label": "kind"}, optional={"label"})
    assert_rows(found.features, X[:, :2])
    assert (found.columns["label"], found.bad_rows) == (["T", "B", "", "T"], [])


def test_annotations_of_only_zeros_are_read_but_lost_codes_are_not(annotated):
    path = annotated(X)
    found = read(path, roles={"label": "only", "target": "whole", "group": "batch"})
    assert found.columns == {"label": ["one"] * 4, "target": [1, 2, 3, 4], "group": [0] * 4}
    if path.suffix == ".zarr":
        next((path / "obs/pair/codes").rglob("0")).unlink()
        assert "is missing" in refusal(path, roles={"label": "pair"})


@pytest.mark.parametrize("column", ["kind/codes", "count"])
def test_a_lost_chunk_among_others_does_not_pass_for_labels(tmp_path, column):
    root = zarr.create_group(tmp_path / "a.zarr", attributes={"encoding-type": "anndata"})
    root.create_group("obs", attributes={"encoding-type": "dataframe"})
    root.create_group("obs/kind", attributes={"encoding-type": "categorical"})
    root["X"], root["obs/kind/categories"] = X, np.array(["B", "T"], np.dtypes.StringDType())
    root.create_array(f"obs/{column}", data=np.int8([1, 1, 1, 0]), chunks=(2,))
    (tmp_path / f"a.zarr/obs/{column}/c/0").unlink()
    assert "--missing-chunks fill" in refusal(tmp_path / "a.zarr", roles={"label": column.split("/")[0]})


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_the_categories_of_anndata_07(tmp_path, suffix):
    path, is_zarr = tmp_path / f"old.{suffix}", suffix == "zarr"
    root = zarr.create_group(path) if is_zarr else h5py.File(path, "w")
    root["X"], root["obsm/X_pca"], root["obs/kind"] = X, X[:, :2], np.int8([1, 0, -1, 1])
    root["obs/__categories/kind"] = np.array(["B", "T"], np.dtypes.StringDType() if is_zarr else "S")
    root["obs"].attrs["encoding-type"] = "dataframe"
    root["obs/kind"].attrs["categories"] = (
        "__categories/kind" if is_zarr else root["obs/__categories/kind"].ref
    )
    if not is_zarr:
        root.close()
    found = read(path, roles={"label": "kind"}, skip_bad_rows=True)
    assert_rows(found.features, X)
    assert (found.columns["label"], found.bad_rows) == (["T", "B", "", "T"], [(2, "missing value")])


@pytest.mark.parametrize(("dtype", "fill"), [("f4", 9.9692099683868690e36), ("i2", -32767), ("u2", 65535)])
def test_what_netcdf_never_wrote_is_missing(tmp_path, dtype, fill):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("row", data=np.arange(4), dtype=dtype, fillvalue=fill).make_scale()
        file["row"].attrs["_Netcdf4Dimid"] = 0
        for name, shape in (("x", (4, 3)), ("y", (4,))):
            file.create_dataset(name, shape, dtype, fillvalue=fill)[:3] = 1
            file[name].dims[0].attach_scale(file["row"])
    assert "x, row 3, column 0: missing value" in refusal(tmp_path / "a.nc/x")
    assert "y, row 3: missing value" in refusal(X, roles={"target": str(tmp_path / "a.nc/y")})
    assert read(tmp_path / "a.nc/x", roles={"id": "row"}, skip_bad_rows=True).columns == {"id": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    ("attributes", "bad"),
    [
        ({"valid_range": np.int16([1, 9])}, [0, 3]),
        ({"valid_min": np.int16(4)}, [0, 1]),
        ({"valid_max": np.int16(8), "scale_factor": 10.0}, [3]),
        ({"valid_max": 55.0, "scale_factor": 10.0}, [2, 3]),
    ],
)
def test_values_outside_the_valid_range_are_missing(tmp_path, attributes, bad):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("x", data=X, dtype="i2").attrs.update(attributes)
    assert read(tmp_path / "a.nc", skip_bad_rows=True).bad_rows == [(row, "missing value") for row in bad]


@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"units": "days since 1800-1-1", "dtype": "float64"},
        {"units": "minutes since 2020-03-01 02:00:00+02:00", "dtype": "int32"},
    ],
)
def test_stored_times_are_the_ids_that_they_are_in_memory(tmp_path, encoding):
    import xarray

    times = np.array(["2020-03-01", "2020-03-01T06", "1969-12-31T18", "2024-02-29T12"], "M8[ns]")
    dataset = xarray.Dataset({"x": (("time", "band"), X + 1)}, {"time": times})
    with warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(tmp_path / "a.zarr", encoding={"time": encoding})
    expected = {"id": times.astype(str).tolist()}
    for source, role in ((dataset, "time"), (tmp_path / "a.zarr", "time"), (X, tmp_path / "a.zarr/time")):
        assert read(source, roles={"id": role}).columns == expected
    zarr.open_array(tmp_path / "a.zarr/time").attrs["calendar"] = "360_day"
    assert "360_day calendar" in refusal_on_opening(tmp_path / "a.zarr", roles={"id": "time"})
