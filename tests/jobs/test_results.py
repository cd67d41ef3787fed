"""A `Result` as a table, an xarray dataset and a graph, and as a pickle."""

import datetime
import decimal
import pickle
import subprocess
import sys
import typing
from pathlib import Path

import dask.array
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr

import tileknn
from tests.commands import blobs
from tileknn import InputError
from tileknn.storage.store.result_columns import stored_columns

pytestmark = pytest.mark.usefixtures("here")

X, Y = blobs(60, 3)
X[7] = X[3]
HOLED = np.where(np.arange(20)[:, None] == 4, np.nan, X[:20] + 0.1)
CUBE = xr.DataArray(HOLED.reshape(4, 5, 3), {"y": np.arange(4) / 2}, ("y", "x", "band"))
NAMES = np.array(["", "=1+1", 'a "b"\nc', "'=x", "NA", *(f"row {row}" for row in range(55))], object)
LABELS = np.array(["x", "=y", "z,z"])[Y]
DAYS = [datetime.datetime(2024, 1, 1 + row % 28) for row in range(60)]
TABLE = pa.table(
    {
        **dict(zip("abc", X.T, strict=True)),
        "name": NAMES,
        "=note": ["-a", None, "1.50"] * 20,
        "count": pa.array([1, None, 3] * 20, pa.int16()),
        "flag": [True, False] * 30,
        "share": pa.array([0.1, None, 2] * 20, pa.float32()),
        "time": pa.array(DAYS, pa.timestamp("s", "UTC")),
        "day": pa.array(DAYS, pa.date64()),
        "price": [decimal.Decimal("1.50")] * 60,
    }
)
KEPT = {"features": list("abc"), "id": "name", "keep": TABLE.column_names[4:]}
SKIP = {"bad_rows": "skip"}
FEW = {"among": "same-group", "group": np.arange(60) // 3}  # The lists are short.

JOBS = {
    "search": lambda **more: tileknn.search(X, HOLED, k=3, rows="2:", **SKIP, **more),
    "search by ids": lambda **more: tileknn.search(
        TABLE, k=3, **KEPT | {"keep": ["flag", "neighbor.count", "neighbor.flag"]}, **FEW, **more
    ),
    "radius": lambda **more: tileknn.search(X, HOLED, radius=0.17, id=NAMES, **SKIP, **more),
    "empty radius": lambda **more: tileknn.search(X, X + 99, radius=0.1, **more),
    "classes": lambda **more: tileknn.predict(
        X, HOLED, label=LABELS, proba=True, coverage=0.6, min_confidence=0.7, **SKIP, **more
    ),
    "booleans": lambda **more: tileknn.predict(X, HOLED, label=Y > 0, proba=True, **SKIP, **more),
    "regression": lambda **more: tileknn.predict(X, HOLED, target=Y, coverage=0.8, **SKIP, **more),
    "kept": lambda **more: tileknn.predict(TABLE, TABLE, label=Y, scale="none", **KEPT, **more),
    "map": lambda **more: tileknn.predict(X, CUBE, label=Y, feature_dim="band", **more),
    "map of lists": lambda **more: tileknn.search(X, CUBE, radius=0.17, feature_dim="band", **more),
    "dedup": lambda **more: tileknn.dedup(X[::-1], radius=0.8, id=NAMES, **more),
    "outliers": lambda **more: tileknn.outliers(X, HOLED, **SKIP, **more),
    "cv": lambda **more: tileknn.cross_validate(X, label=Y, k=[1, 3], holdout=0.5, proba=True, **more),
}


@pytest.mark.parametrize("job", JOBS)
def test_the_table_is_that_of_parquet_whatever_the_output(job):
    run = JOBS[job]
    results = [run(), *(run(output=name) for name in ("a.parquet", "a.zarr", "a.csv", "parts.parquet/"))]
    results += [run(output=name) for name in ("a.zarr", "a.csv")]
    assert results[-1].summary["already_done"] and results[-2].summary["already_done"]
    table, frame = pq.read_table("a.parquet"), pd.read_parquet("a.parquet")
    for result in [*results, *pickle.loads(pickle.dumps(results))]:
        assert pa.table(result).schema == table.schema and pa.table(result).equals(table)
        assert result and len(result) == len(table)
        pd.testing.assert_frame_equal(result.to_pandas(), frame)


def test_polars_takes_a_result():
    polars = pytest.importorskip("polars")
    JOBS["classes"](output="a.parquet")
    assert polars.DataFrame(JOBS["classes"]()).equals(polars.read_parquet("a.parquet"))


def test_deleted_rows_have_no_lines():
    rows = tileknn.import_data(X, id=np.arange(60), label=Y, output="rows.zarr")
    rows = tileknn.delete(rows, [0, 5])
    assert len(rows) == 58
    for output in (None, "a.csv"):
        for options in ({"k": 2}, {"radius": 0.5}):
            found = tileknn.search(rows, **options, output=output, overwrite=output and True)
            assert len(found) == len(frame := found.to_pandas()) and not {0, 5} & {*frame.id, *frame.neighbor}
    assert len(found := tileknn.predict(rows, rows, proba=True)) == len(found.to_pandas()) == 58
    assert pa.table(tileknn.predict(rows, rows, proba=True, rows="0:1")).shape == (0, 7)


def test_pandas_rounds_no_id():
    ids = 2**62 + np.arange(60)
    assert tileknn.dedup(X, id=ids).to_pandas().duplicate_of.dropna().tolist() == [2**62 + 3]


@pytest.mark.parametrize("job", ["search by ids", "radius", "empty radius", "classes", "kept", "dedup", "cv"])
def test_the_dataset_is_what_xarray_opens(job):
    stored, in_memory = JOBS[job](output="a.zarr").to_xarray(), JOBS[job]().to_xarray()
    assert all(isinstance(one.data, dask.array.Array) for one in stored.variables.values())
    assert not in_memory.chunks
    opened = xr.open_zarr("a.zarr")
    assert set(opened.coords) == {"id", "classes"} & set(opened.variables) and stored.sizes == opened.sizes
    for dataset in (stored, in_memory):
        xr.testing.assert_equal(dataset, opened)


def test_a_table_s_dataset_has_its_columns():
    whole, dataset = JOBS["booleans"]().to_xarray(), JOBS["booleans"](output="a.csv").to_xarray()
    xr.testing.assert_identical(dataset, whole[["prediction", "confidence", "status", "proba"]])


@pytest.mark.parametrize("output", ["a.csv", "a.parquet", "parts.parquet/"])
def test_a_row_of_a_table_that_has_no_answer_gets_no_real_label(output):
    found = tileknn.predict(X, HOLED, label=Y - 1, **SKIP, output=output)
    assert found.prediction[4] == -2
    np.testing.assert_array_equal(found.prediction, tileknn.predict(X, HOLED, label=Y - 1, **SKIP).prediction)


@pytest.mark.parametrize("output", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("proba", [False, True])
@pytest.mark.parametrize("labels", [Y - 1, Y > 0, LABELS], ids=["integers", "booleans", "text"])
def test_a_table_s_map_masks_the_pixels_without_an_answer(labels, proba, output):
    job = {"label": labels, "feature_dim": "band", "proba": proba}
    cube = CUBE.assign_coords(x=np.arange(5, dtype=np.uint16))
    whole, result = tileknn.predict(X, cube, **job), tileknn.predict(X, cube, **job, output=output)
    found, expected = result.to_xarray().prediction, whole.to_xarray().prediction
    if labels is LABELS and not proba:  # Such a table does not list the classes, so they have no codes.
        expected = expected.copy(data=whole.prediction).where(expected.notnull())
    assert found.isnull().sum() == 1 and found.x.dtype == np.uint16
    xr.testing.assert_equal(found, expected)
    pd.testing.assert_frame_equal(result.to_pandas(), whole.to_pandas())


@pytest.mark.parametrize("options", [{"k": 3}, {"radius": 0.6}, {"radius": 0}, {"k": 3, **FEW}])
def test_the_graph_is_that_of_npz(options):
    outputs = ["a.npz", "a.zarr", None] + ["a.csv"] * ("k" in options)
    graphs = [tileknn.search(X, **options, output=output).to_sparse() for output in outputs]
    saved = scipy.sparse.load_npz("a.npz")
    assert (0 in saved.data) == ("among" not in options)
    for graph in graphs:
        assert (graph.format, graph.shape) == ("csr", (60, 60))
        for part in ("data", "indices", "indptr"):
            np.testing.assert_array_equal(getattr(graph, part), getattr(saved, part), strict=True)


def test_what_a_result_cannot_become_is_refused():
    model, planned = tileknn.fit(X, label=Y), tileknn.search(X, dry_run=True)
    assert len(model) == 60 and model.to_xarray().features.shape == (60, 3) and planned
    for convert, complaint in [
        (model.to_pandas, "A model holds no answers"),
        (planned.to_pandas, "A dry run has only its summary"),
        (tileknn.dedup(X).to_sparse, "has no lists of neighbors"),
        (tileknn.search(X, id=NAMES, output="a.csv").to_sparse, "does not hold the positions"),
        (tileknn.search(X, output="a.ivecs").to_pandas, "is no table"),
    ]:
        with pytest.raises(InputError, match=complaint):
            convert()
    with pytest.raises(TypeError, match="A dry run has no lines"):
        len(planned)


@pytest.mark.parametrize("output", ["a.zarr", "a.parquet", "a.parquet/"])
def test_a_replaced_output_is_never_taken_for_the_result(output):
    result = tileknn.search(X, k=2, output=output)
    lazy = result.to_xarray()
    tileknn.search(X + 1, k=2, output=output, overwrite=True)
    for convert in (result.to_pandas, result.to_xarray, result.to_sparse, lambda: pa.table(result)):
        with pytest.raises(InputError, match="has been replaced"):
            convert()
    if output == "a.zarr":
        with pytest.raises(tileknn.TileknnError, match="changed"):
            lazy.distances.compute()


def test_a_stored_result_is_pickled_without_its_arrays():
    result = tileknn.search(X, k=50, output="a.zarr")
    assert result.distances.nbytes > 4 * len(pickle.dumps(result))


def test_another_process_takes_pickled_models_and_results():
    rows = [
        tileknn.fit(X, label=Y),
        tileknn.fit(X, label=Y, output="m.zarr"),
        tileknn.import_data(X, label=Y),
    ]
    Path("pickle").write_bytes(
        pickle.dumps((rows, X[:9], tileknn.predict(X, X[:9], label=Y, output="a.zarr")))
    )
    script = (
        "import os, pickle, tileknn; rows, query, result = pickle.load(open('pickle', 'rb')); os.chdir('..');"
        "print([(tileknn.predict(one, query).prediction == result.prediction).all().item() for one in rows])"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert shown.stdout == "[True, True, True]\n"


def test_an_editor_knows_every_column_and_its_type():
    hints = typing.get_type_hints(tileknn.Result)
    assert hints.keys() == {"summary", "offsets", "classes", *stored_columns()}
    for name, column in stored_columns().items():
        (scalar,) = typing.get_args(typing.get_args(hints[name])[1])
        assert scalar is (column.dtype.type if isinstance(column.dtype, np.dtype) else typing.Any), name
