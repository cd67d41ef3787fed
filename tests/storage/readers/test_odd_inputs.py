"""Inputs that are rare or faulty: each is read rightly, or refused with its cause."""

import json
import os
import pickle
import zipfile
from pathlib import Path

import anndata
import dask.array
import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
import zarr

from tests.storage.readers.array_helpers import assert_rows, counting, read, refusal

pytestmark = pytest.mark.usefixtures("here")

X = counting(3, 2)


@pytest.mark.parametrize(
    ("values", "attributes", "cause"),
    [
        ([1, 2, 3], {"_Unsigned": "true"}, "another sign"),
        ([1, 2, 3], {"scale_factor": "half"}, "not a number"),
        ([1, 2, 10**6], {"units": "days since 2020-01-01"}, "from 1678 to 2261"),
        ([1, 2, 3], {"units": "months since 2020-01-01"}, "holds times"),
        ([1, 2, 3], {"units": "days since 2020-02-30"}, "holds times"),
        ([b"a", b"b", b"\xff"], {}, "not UTF-8"),
    ],
)
def test_a_role_whose_values_have_no_meaning(values, attributes, cause):
    with h5py.File("a.h5", "w") as file:
        file.update(x=X, y=np.array(values), nothing=h5py.Empty("f4"))
        file["y"].attrs.update(attributes)
    assert cause in refusal("a.h5", roles={"id": "y"})


@pytest.mark.parametrize(
    ("encoding", "arrays", "cause"),
    [
        ("categorical", {"codes": [0, 1, 2], "categories": [7, 8]}, "codes beyond its categories"),
        ("nullable-integer", {"values": [0, 1, 2], "mask": [True]}, "a mask of another length"),
    ],
)
def test_an_annotation_whose_arrays_disagree(encoding, arrays, cause):
    with h5py.File("a.h5", "w") as file:
        file.create_group("y").update(arrays)
        file["y"].attrs["encoding-type"] = encoding
    assert cause in refusal(X, roles={"label": "a.h5/y"})


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ({"a.jsonl": b"\n"}, "a.jsonl", "is empty"),
        ({"a.jsonl": b"1\n2\n"}, "a.jsonl", "none of its first lines is a JSON object"),
        ({"a.xlsx": b"\xd0\xcf\x11\xe0"}, "a.xlsx", "has a password"),
        ({"a.csv": b"PAR1\x15\x00"}, "a.csv", "is a Parquet file"),
        ({"a.csv": b"1\n", "b.jsonl": b"[1]\n"}, ".", "holds both"),
        ({"dataset_dict.json": b"{}"}, ".", "does not list the dataset's files"),
        ({"dataset_dict.json": b'{"splits": []}'}, ".", "holds no data files"),
        ({"test_batch.bin": bytes(3073), "batches.meta.txt": b"cat"}, "test_batch.bin", "10 class names"),
    ],
)
def test_files_that_are_not_what_their_names_say(files, given, cause):
    for name, content in files.items():
        Path(name).write_bytes(content)
    assert cause in refusal(given)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused():
    os.mkfifo("pipe")
    assert "cannot be read twice" in refusal("pipe")


def test_an_npz_packed_by_another_program():
    np.save("x.npy", X)
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.write("x.npy")
    assert "a method that NumPy does not use" in refusal("a.npz")


def test_nested_shards_are_refused():
    zarr.create_array("a.zarr", data=X, chunks=(1, 2), shards=(2, 2))
    metadata = json.loads(Path("a.zarr/zarr.json").read_text())
    metadata["codecs"][0]["configuration"]["codecs"] = [{"name": "sharding_indexed"}]
    Path("a.zarr/zarr.json").write_text(json.dumps(metadata))
    assert "its shards are nested" in refusal("a.zarr")


def test_a_stream_that_fails_is_refused():
    def batches():
        yield pa.record_batch({"a": [1.0]})
        raise ValueError("the cursor is closed")

    stream = pa.RecordBatchReader.from_batches(pa.schema({"a": pa.float64()}), batches())
    assert "the cursor is closed" in refusal(stream)


def test_dask_chunks_that_are_not_numpys_are_refused():
    assert "only NumPy chunks" in refusal(dask.array.from_array(X).map_blocks(scipy.sparse.csr_matrix))


def test_a_section_of_a_dask_array_pickles():
    source = read(dask.array.from_array(X, 2)).source
    opener = pickle.loads(pickle.dumps(source.opener(source.sections()[0], 2**24, serial=True)))
    assert_rows(np.concatenate([batch.features for batch in opener().batches()]), X)


def test_a_sparse_column_as_a_role():
    labels = scipy.sparse.csr_array([[2], [0], [1]])
    assert read(X, roles={"label": labels}).columns == {"label": [2, 0, 1]}


def test_the_raw_counts_of_an_anndata_object():
    cells = anndata.AnnData(X)
    cells.raw = anndata.AnnData(2 * X)
    assert_rows(read(cells, features=("raw/X",)).features, 2 * X)


def test_a_coordinate_of_objects_gives_names_unless_they_are_dates():
    def names(coordinate):
        array = xr.DataArray(X, {"f": pd.Index(coordinate, dtype=object)}, ("n", "f"))
        return read(array).source.layout.feature_names

    assert names(["a", 1]) == ("a", "1")
    assert names(pd.date_range("2020-01-01", periods=2).date) is None


def test_a_sheet_longer_than_its_first_lines():
    book = openpyxl.Workbook()
    for row in [["a", "b"], *counting(300, 2).tolist()]:
        book.active.append(row)
    book.save("a.xlsx")
    assert read("a.xlsx").features.tolist() == counting(300, 2).tolist()


def test_a_header_behind_a_hash_and_spaces():
    np.savetxt("a.txt", X, header="a b")
    assert read("a.txt").source.layout.feature_names == ("a", "b")


def test_an_object_within_a_list_is_spelled_as_it_was():
    Path("a.jsonl").write_text('{"x": 1, "key": [{"a": 1.50}]}\n{"x": 2, "key": "b"}\n')
    assert read("a.jsonl", roles={"id": "key"}).columns == {"id": ['[{"a":1.50}]', "b"]}
