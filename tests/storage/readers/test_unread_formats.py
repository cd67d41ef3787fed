"""What is recognized and not read is refused by its name, with a command that works."""

import gzip
import importlib.util
import json
import os
import pickle
import shlex
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr

from tests.storage.readers.array_helpers import counting, read, refusal_on_opening

X = counting(3, 2, dtype="float64")
ARFF = "% a remark\n@RELATION t\n@attribute x numeric\n@attribute y numeric\n@attribute class {a,b}\n@data\n"

pytestmark = pytest.mark.usefixtures("here")


def convert(path, title, *, apart=False):
    """Run the code that the refusal gives, in this process or apart from it."""
    message = refusal_on_opening(path)
    assert title in message
    python, option, code = shlex.split(message.partition(" with: ")[2])
    assert (python, option) == ("python", "-c")
    if apart:
        subprocess.run([sys.executable, option, code], check=True)
        return
    with warnings.catch_warnings(action="ignore"):
        exec(code, {})


@pytest.mark.parametrize("name", ["a.mat", "a.csv", "a.it's $5"])
def test_matlab(name):
    scipy.io.savemat(name, {"x": X, "y": [[1], [2], [1]]}, appendmat=False)
    convert(name, "a MATLAB file")
    found = read("a-converted.npz/x", roles={"label": "y"})
    assert found.features.tolist() == X.tolist() and found.columns == {"label": [1, 2, 1]}


def test_matlab_in_hdf5_is_turned_to_rows():
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["x"] = X.T
    with open("a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    convert("a.mat/x", "a MATLAB 7.3 file")
    assert read("a-converted.npz").features.tolist() == X.tolist()


@pytest.mark.parametrize("name", ["a.arff", "a.txt"])
def test_arff(name):
    Path(name).write_text(ARFF + "0,1,a\n2,3,a\n4,5,b\n")
    convert(name, "an ARFF file")
    found = read("a-converted.csv", roles={"label": "class"})
    assert found.features.tolist() == X.tolist() and found.columns == {"label": list("aab")}


def test_libsvm():
    Path("a.txt").write_text("+1 2:1\n+1 1:2 2:3 # a remark\n-1 1:4 2:5\n")
    convert("a.txt", "a LIBSVM file")
    found = read("a-converted.npz", roles={"label": "y"})
    assert found.features.tolist() == X.tolist() and found.columns == {"label": [1, 1, -1]}


def test_times_of_day_are_no_libsvm():
    Path("a.txt").write_text("1 10:30\n2 11:45\n")
    assert read("a.txt", roles={"id": "1"}).features.tolist() == [[1], [2]]


def test_classic_netcdf():
    import xarray

    xarray.Dataset({"x": (("row", "column"), X)}).to_netcdf("a.nc", engine="scipy")
    convert("a.nc", "a netCDF-3 file")
    assert read("a-converted.zarr").features.tolist() == X.tolist()


@pytest.mark.parametrize("name", ["a.mtx", "a.txt", "a.mtx.gz"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
def test_matrix_market(name, form):
    with (gzip.open if name.endswith("gz") else open)(name, "wb") as file:
        scipy.io.mmwrite(file, form(X))
    convert(name, "a Matrix Market file")
    assert read("a-converted.npz").features.tolist() == X.tolist()


@pytest.mark.parametrize(("group", "genes"), [("matrix", "features/name"), ("GRCh38", "gene_names")])
def test_cell_ranger_is_turned_to_cells_by_genes(group, genes):
    matrix = scipy.sparse.csc_array(X.T)
    arrays = {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
    with h5py.File("a.h5", "w") as file:
        file.create_group(group).update(
            arrays | {"barcodes": np.array(list("abc"), "S"), genes: np.array(["g", "h"], "S")}
        )
    assert "Cell Ranger" in refusal_on_opening(f"a.h5/{group}/data")
    convert("a.h5", "a Cell Ranger matrix")
    found = read("a-converted.h5ad", roles={"id": "obs_names"})
    assert found.features.tolist() == X.tolist() and found.columns == {"id": list("abc")}
    assert found.source.layout.feature_names == ("g", "h")


def test_loom_is_not_read_with_its_genes_as_rows():
    with h5py.File("a.loom", "w") as file:
        file.update({"matrix": X.T, "row_attrs/Gene": ["g", "h"], "col_attrs/CellID": list("abc")})
    assert all("read_loom" in refusal_on_opening(path) for path in ("a.loom", "a.loom/matrix"))


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_anndata_from_before_07(name):
    root = h5py.File(name, "w") if name == "a.h5ad" else zarr.create_group(name, zarr_format=2)
    root["X"] = X
    root["obs"] = np.array([("a", 1), ("b", 0), ("c", 1)], [("index", "S1"), ("kind", "i1")])
    root["var"] = np.array([("g",), ("h",)], [("index", "S1")])
    root["uns/kind_categories"] = np.array(["B", "T"], "S" if name == "a.h5ad" else "U")
    del root
    assert "before 0.7" in refusal_on_opening(f"{name}/X")
    convert(name, "anndata's layout from before 0.7")
    found = read("a-converted.h5ad", roles={"label": "kind"})
    assert found.features.tolist() == X.tolist() and found.columns == {"label": list("TBT")}
    assert found.source.layout.feature_names == ("g", "h")


def test_a_filter_that_is_not_installed_is_not_called_damage():
    with h5py.File("a.h5", "w") as file:
        filtered = file.create_dataset(
            "x", X.shape, "f8", chunks=X.shape, compression=32015, allow_unknown_filter=True
        )
        filtered.id.write_direct_chunk((0, 0), b"packed")
        file["plain"] = X
    message = refusal_on_opening("a.h5/x")
    assert "filter that is not installed (number 32015)" in message and "damaged" not in message
    assert read("a.h5/plain").features.tolist() == X.tolist()


@pytest.mark.skipif(
    not importlib.util.find_spec("hdf5plugin"), reason=".ci/check-anndata installs hdf5plugin"
)
@pytest.mark.parametrize(
    ("suffix", "code"),
    [
        (
            "h5",
            "import anndata; a = anndata.AnnData(X); a.var_names = names; "
            "a.write_h5ad('a.h5', compression=32015)",
        ),
        (
            "nc",
            "import xarray; xarray.Dataset({'x': (('row', 'gene'), X)}, {'gene': names}).to_netcdf('a.nc', "
            "engine='h5netcdf', encoding={'x': dict(hdf5plugin.Zstd())})",
        ),
    ],
    ids=["anndata", "netCDF"],
)
def test_a_filtered_file_is_converted_with_its_names(suffix, code):
    # Not in this process, where importing hdf5plugin would install the filter.
    start = "import hdf5plugin, numpy; X = numpy.ones((500, 2)); names = ['g', 'h']; "
    subprocess.run([sys.executable, "-c", start + code], check=True)
    convert(f"a.{suffix}", "filter that is not installed", apart=True)
    found = read(f"a-converted.{suffix}")
    assert found.features.tolist() == [[1, 1]] * 500 and found.source.layout.feature_names == ("g", "h")


def test_a_later_version_of_npy_is_not_read_as_an_earlier_one():
    with open("a.npy", "wb") as file:
        np.lib.format.write_array(file, X, (2, 0))
        file.seek(6)
        file.write(b"\4")
    assert "version 4.0 of the .npy format" in refusal_on_opening("a.npy")


@pytest.mark.parametrize(
    ("version", "file", "stated"),
    [
        (3, "zarr.json", {"zarr_format": 4}),
        (3, "x/zarr.json", {"zarr_format": 4}),
        (3, "x/zarr.json", {"node_type": "link"}),
        (2, "x/.zarray", {"zarr_format": 1}),
    ],
)
def test_another_version_or_kind_of_zarr_is_not_read_as_a_known_one(version, file, stated):
    zarr.create_group("a.zarr", zarr_format=version)["x"] = X
    path = Path("a.zarr", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | stated))
    assert repr(*stated.values()) in refusal_on_opening("a.zarr/x")


class LeavesAMark:
    def __reduce__(self):
        return os.mkdir, ("mark",)


def test_pytorch_files_are_never_unpickled():
    with zipfile.ZipFile("new.pt", "w") as archive:
        archive.writestr("new/data.pkl", pickle.dumps(LeavesAMark(), 2))
        archive.writestr("new/data/0", X.tobytes())
    Path("old.bin").write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(LeavesAMark(), 2))
    for name in ("new.pt", "old.bin"):
        message = refusal_on_opening(name)
        assert "a PyTorch file" in message and "weights_only=True" in message
    assert not Path("mark").exists()


def test_no_array_of_pandas_hdf5_passes_for_the_table():
    with h5py.File("a.h5", "w") as file:
        file["frame/block0_values"], file["frame/axis1"], file["plain"] = X, np.arange(3), X
        file["frame"].attrs["pandas_type"] = np.bytes_("frame")
    for path in ("a.h5", "a.h5/frame", "a.h5/frame/block0_values"):
        message = refusal_on_opening(path)
        assert "pandas' own HDF5" in message and "a.h5', '/frame')" in message
    assert read("a.h5/plain").features.tolist() == X.tolist()


@pytest.mark.parametrize("content", [X.tobytes(), np.arange(500, dtype="i2").tobytes(), bytes(range(1, 256))])
def test_an_unknown_binary_file_is_called_that(content):
    Path("a.dat").write_bytes(content)
    message = refusal_on_opening("a.dat")
    assert "is binary" in message and "encoding" not in message


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_only_utf16_gets_the_advice_for_it(encoding):
    Path("a.csv").write_text("é,b\n1,2\n", encoding)
    assert f"--encoding {encoding}" in refusal_on_opening("a.csv")
    assert read("a.csv", encoding=encoding).features.tolist() == [[1, 2]]
