"""A query is read from the array, or the column of vectors, that its training rows were read from."""

import json
import warnings
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import zarr

import tileknn
from tileknn.errors import InputError

with warnings.catch_warnings(action="ignore"):
    import anndata

pytestmark = [
    pytest.mark.usefixtures("here"),
    pytest.mark.filterwarnings("ignore:::anndata", "ignore:::zarr"),
]

MEANT = np.arange(1.0, 13).reshape(4, 3)
OTHER = MEANT + 100


def save(path, **arrays):
    suffix = Path(path).suffix
    if suffix == ".npz":
        np.savez(path, **arrays)
    elif suffix == ".safetensors":
        safetensors.numpy.save_file(arrays, path)
    elif suffix == ".parquet":
        pq.write_table(pa.table({name: rows.tolist() for name, rows in arrays.items()}), path)
    elif suffix == ".csv":
        cells = ([f'"{row}"' for row in rows.tolist()] for rows in arrays.values())
        Path(path).write_text("\n".join(map(",".join, [arrays, *zip(*cells, strict=True)])) + "\n")
    else:
        root = h5py.File(path, "w") if suffix == ".h5" else zarr.create_group(path)
        for name, rows in arrays.items():
            root[name] = rows
    return path


def trained(through, source, **options):
    """The arguments of a search of this source: as it is, imported, or as a model of that import."""
    if through == "file":
        return source, options
    tileknn.import_data(source, output="data.zarr", **options)
    if through == "model":
        tileknn.fit("data.zarr", output="model.zarr", k=1)
    return f"{through}.zarr", {}


def farthest(train, query):
    return tileknn.search(train[0], query, k=1, **train[1]).distances.max()


@pytest.mark.parametrize("through", ["file", "data", "model"])
@pytest.mark.parametrize("array", ["layers/counts", "raw/X", "obsm/X_pca"])
def test_anndata_s_x_is_no_stand_in(array, through):
    cells = anndata.AnnData(OTHER, layers={"counts": MEANT}, obsm={"X_pca": MEANT})
    cells.raw = anndata.AnnData(MEANT)
    cells.var_names = list("pqr")
    cells.write_h5ad("ref.h5ad")
    cells.write_zarr("q.zarr")
    anndata.AnnData(MEANT, var=cells.var).write_h5ad("bare.h5ad")
    train = trained(through, f"ref.h5ad/{array}")
    assert farthest(train, "q.zarr") == farthest(train, [cells, cells]) == 0
    with pytest.raises(InputError, match=f"no array '{array}'.* as in .*bare.h5ad/X"):
        farthest(train, "bare.h5ad")
    assert farthest(train, "bare.h5ad/X") == farthest(train, MEANT) == 0


@pytest.mark.parametrize("through", ["file", "model"])
@pytest.mark.parametrize("suffix", ["npz", "h5", "zarr", "safetensors", "parquet", "csv"])
def test_a_named_vector_has_no_stand_in(suffix, through):
    train = trained(through, save(f"a.{suffix}", body=MEANT, title=OTHER), features="body")
    assert farthest(train, save(f"both.{suffix}", title=OTHER, body=MEANT)) == 0
    with pytest.raises(InputError, match="'body'"):
        farthest(train, save(f"other.{suffix}", title=OTHER))


@pytest.mark.parametrize("through", ["file", "model"])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_table_s_only_vector_has_no_stand_in(suffix, through):
    train = trained(through, save(f"a.{suffix}", body=MEANT))
    tileknn.import_data(save(f"q.{suffix}", title=MEANT), output="q.zarr")
    for query in (f"q.{suffix}", "q.zarr"):
        with pytest.raises(InputError, match=r"has 'title', but .*'body'.* rename the column"):
            farthest(train, query)
    assert farthest(train, save(f"renamed.{suffix}", other=OTHER, body=MEANT)) == farthest(train, MEANT) == 0


@pytest.mark.parametrize("through", ["file", "model"])
@pytest.mark.parametrize(("first", "second"), [("npz", "npz"), ("npz", "parquet"), ("parquet", "h5")])
def test_the_only_vector_is_found_by_its_name_and_another_is_read_with_a_warning(first, second, through):
    train = trained(through, save(f"a.{first}", body=MEANT))
    assert farthest(train, save(f"both.{second}", title=OTHER, body=MEANT)) == 0
    found = tileknn.search(train[0], save(f"other.{second}", renamed=MEANT), k=1)
    assert found.distances.max() == 0
    assert any("has 'renamed', but" in one and "'body'" in one for one in found.summary["warnings"])


def test_a_vector_that_was_chosen_by_position_is_matched_by_name():
    train = save("a.parquet", body=MEANT, title=OTHER), {"features": [0]}
    assert farthest(train, save("q.parquet", title=OTHER, body=MEANT)) == 0


def test_a_group_s_array_is_found_in_the_query_s_group():
    save("a.h5", **{"train/x": MEANT, "train/z": OTHER, "test/x": MEANT, "test/z": OTHER})
    assert farthest(("a.h5/train/x", {}), "a.h5/test") == 0


def test_an_imported_query_of_another_column_is_refused():
    tileknn.import_data(save("q.parquet", title=OTHER), output="q.zarr")
    with pytest.raises(InputError, match="has 'title', but"):
        farthest((save("a.parquet", body=MEANT, title=OTHER), {"features": "body"}), "q.zarr")


def test_later_files_and_appends_are_read_from_the_same_array():
    a, b, c = (save(f"{name}.npz", body=MEANT + at, title=OTHER) for at, name in enumerate("abc"))
    tileknn.import_data([f"{a}/body", b], output="data.zarr")
    tileknn.import_data([a, b, c], output="data.zarr", append=True)
    expected = np.vstack([MEANT, MEANT + 1, MEANT + 2])
    assert zarr.open_array("data.zarr/features", mode="r")[...].tolist() == expected.tolist()
    with pytest.raises(InputError, match="no array 'body'"):
        tileknn.import_data(save("d.npz", title=OTHER), output="data.zarr", append=True)


@pytest.mark.parametrize(("source", "version"), [("a.npz", 2), ("a.npz/body", 3), ("a.parquet", 3)])
def test_a_store_has_version_3_only_if_it_records_more_than_version_2_does(source, version):
    save(source.partition("/")[0], body=MEANT)
    tileknn.import_data(source, output="data.zarr")
    manifest = json.loads(Path("data.zarr/zarr.json").read_text())["attributes"]["tileknn"]
    assert manifest["format_version"] == version and ("vector_columns" in manifest) == (version == 3)
