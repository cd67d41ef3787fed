"""Results as CSV, TSV, Parquet, .ivecs and SciPy CSR, and back."""

import csv
import io
import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.rows import MemoryRows
from tileknn.storage.store.group import ResultStore, Store
from tileknn.storage.store.manifest import ExportManifest, Manifest, ResultManifest
from tileknn.storage.writers.export import SUFFIXES, write_export
from tileknn.storage.writers.readback import WrittenTable

NAN = np.nan
TABLES = (".csv", ".tsv", ".parquet")
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)


class Pipe(io.RawIOBase):
    """A stream that can only be written to."""

    content = b""

    def writable(self):
        return True

    def write(self, content):
        self.content += bytes(content)
        return len(content)


def text(*cells):
    return np.array(cells, object)


def result(kind, *, first_row=0, bad_rows="fail", **arrays):
    rows = len(next(iter(arrays.values())))
    arrays = {
        "status": text(*["ok"] * rows),
        "indices": np.zeros((rows, 1), int),
        "distances": np.zeros((rows, 1)),
        **({} if kind == "search" else {"prediction": np.zeros(rows, int), "confidence": np.ones(rows)}),
        **{name: np.asarray(values) for name, values in arrays.items()},
    }
    summary = {"unanswered": int((arrays["status"] != "ok").sum())}
    manifest = ResultManifest(
        kind=kind, first_row=first_row, training_rows=9, settings={"bad_rows": bad_rows}, summary=summary
    )
    return Store(manifest, {name: MemoryRows(values) for name, values in arrays.items()})


def export(store, suffix=".csv", *, raw_text=False, memory=2**26):
    pipe = Pipe()
    pipe.guarded = write_export(store, pipe, suffix, raw_text=raw_text, memory=memory)
    assert not pipe.closed
    return pipe


def lines(store, suffix=".csv"):
    return export(store, suffix).content.decode().splitlines()


SEARCH = {
    "status": text("ok", "empty cell", "ok"),
    "indices": [[4, 0], [-1, -1], [8, -1]],
    "distances": [[0, 0.1], [NAN, NAN], [2.5, NAN]],
}
PREDICT = {
    "id": text("007", "b,c"),
    "status": text("ok", "empty cell"),
    "prediction": [7, -1],
    "confidence": [0.75, NAN],
    "proba": [[0.25, 0.75], [NAN, NAN]],
    "classes": [3, 7],
}


def test_search_has_a_line_for_each_neighbor_and_each_query_without_one():
    assert lines(result("search", first_row=10, **SEARCH)) == [
        "id,rank,neighbor,distance,status",
        "10,1,4,0,ok",
        "10,2,0,0.1,ok",
        "11,,,,empty cell",
        "12,1,8,2.5,ok",
    ]


def test_search_has_a_status_only_where_rows_may_be_bad():
    arrays = {"id": [5], "neighbor_id": [text("p")]}
    assert lines(result("search", **arrays), ".tsv") == ["id\trank\tneighbor\tdistance", "5\t1\tp\t0"]
    assert lines(result("search", bad_rows="skip", **arrays))[1] == "5,1,p,0,ok"


def test_a_bad_row_has_no_prediction():
    store = result("cv", **PREDICT, fold=[1, 0])
    assert lines(store) == [
        "id,prediction,confidence,status,proba_3,proba_7,fold",
        "007,7,0.75,ok,0.25,0.75,1",
        '"b,c",,,empty cell,,,0',
    ]
    table = pq.read_table(io.BytesIO(export(store, ".parquet").content))
    assert [list(row.values()) for row in table.to_pylist()] == [
        ["007", 7, 0.75, "ok", 0.25, 0.75, 1],
        ["b,c", None, None, "empty cell", None, None, 0],
    ]


def test_regression_has_no_confidence():
    assert (
        lines(result("predict", prediction=[0.1 + 0.2], confidence=[NAN]))[1] == "0,0.30000000000000004,,ok"
    )


def test_formulas_get_an_apostrophe_and_are_counted():
    formulas = ["=1+1", "+a", "-1+1", "@cell", "\t=a", "\rx", " =a", "--", "'=a"]
    harmless = ["-5", "+1.5e-3", "-", "+", "a=b", "'quoted", "-,5", "x;=1"]
    store = result("predict", id=text(*formulas, *harmless), prediction=[-1] * 17)

    def ids(pipe):
        return [row[0] for row in csv.reader(io.StringIO(pipe.content.decode(), newline=""))][1:]

    guarded, raw, parquet = export(store), export(store, raw_text=True), export(store, ".parquet")
    assert ids(guarded) == ["'" + formula for formula in formulas] + harmless
    assert ids(raw) == pq.read_table(io.BytesIO(parquet.content))["id"].to_pylist() == formulas + harmless
    assert (guarded.guarded, raw.guarded, parquet.guarded) == (9, 0, 0)
    assert b'"x;=1"' in guarded.content


def test_a_class_cannot_start_a_formula_in_the_header():
    store = result("predict", proba=[[1.0]], classes=text("a,=1"))
    assert lines(store)[0].endswith(',"proba_a,=1"')


def test_ivecs():
    content = export(result("search", **SEARCH), ".ivecs").content
    assert np.frombuffer(content, "<i4").tolist() == [2, 4, 0, 2, -1, -1, 2, 8, -1]
    with pytest.raises(InputError, match="2,147,483,648 is beyond"):
        export(result("search", indices=[[2**31]]), ".ivecs")


def test_the_graph_keeps_zero_distances():
    graph = scipy.sparse.load_npz(io.BytesIO(export(result("search", **SEARCH), ".npz").content))
    assert (graph.format, graph.shape, graph.indptr.tolist()) == ("csr", (3, 9), [0, 2, 2, 3])
    assert (graph.indices.tolist(), graph.data.tolist()) == ([4, 0, 8], [0, 0.1, 2.5])


@pytest.mark.parametrize("kind", ["search", "predict"])
def test_no_rows_make_an_empty_file_of_each_format(tmp_path, kind):
    store = result(kind, id=text())
    assert len(lines(store)) == 1 and export(store, ".ivecs").content == b""
    assert scipy.sparse.load_npz(io.BytesIO(export(store, ".npz").content)).shape == (0, 9)
    for suffix in TABLES:
        assert saved(tmp_path, store, suffix)("id").shape == (0,)


@dataclass(frozen=True)
class CountedRows(MemoryRows):
    reads: list = field(default_factory=list)

    def read(self, start, stop):
        self.reads.append((start, stop))
        return super().read(start, stop)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_bytes_depend_on_neither_memory_nor_chunks_nor_the_stream(suffix):
    random, rows = np.random.default_rng(0), 25_000
    indices, distances = random.integers(0, 9, (rows, 3)), random.random((rows, 3))
    ids = text(*(f"={row}," if row % 5000 == 0 else str(row) for row in range(rows)))
    store = result("search", id=ids, indices=indices, distances=distances)
    chunked = {name: CountedRows(array.values, chunk_rows=777) for name, array in store.arrays.items()}
    file = io.BytesIO()
    write_export(store, file, suffix, raw_text=False, memory=2**30)
    assert export(Store(store.manifest, chunked), suffix, memory=2**20).content == file.getvalue()
    assert all(start % 777 == 0 and stop - start < rows for start, stop in chunked["indices"].reads)


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(InputError, match="is a dataset"):
        export(ResultStore.of(Store(Manifest(kind="dataset"), {})))


def test_the_suffixes_are_known_without_arrow():
    script = "import sys, tileknn.storage.writers.export; sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def saved(folder, store, suffix, raw_text=False):
    path = folder / f"result{suffix}"
    path.write_bytes(export(store, suffix, raw_text=raw_text).content)

    dtypes, k = {name: one.dtype.str for name, one in store.arrays.items()}, store.arrays["indices"].shape[1]
    manifest = ExportManifest(**vars(store.manifest), dtypes=dtypes, k=k, raw_text=raw_text)
    return WrittenTable([Location.of(path)], suffix, manifest).array


@pytest.mark.parametrize("suffix", TABLES)
@pytest.mark.parametrize(
    ("kind", "arrays"),
    [
        ("search", {**SEARCH, "id": [5, 5, 6]}),
        ("search", {"neighbor_id": [text("NA")]}),
        ("cv", {**PREDICT, "fold": [1, 0]}),
        ("predict", {"prediction": [True, False]}),
    ],
)
def test_arrays_are_read_back(tmp_path, suffix, kind, arrays):
    store = result(kind, **arrays)
    read = saved(tmp_path, store, suffix)
    for name in arrays:
        np.testing.assert_array_equal(read(name), store.whole(name), strict=True)


@SEEDED
@given(
    rows=st.lists(st.tuples(st.text('ab1 =-,;"\n\r\té'), st.floats(allow_nan=False)), min_size=1, max_size=6),
    suffix=st.sampled_from(TABLES),
    raw_text=st.booleans(),
)
def test_text_and_floats_come_back_exactly(tmp_path_factory, rows, suffix, raw_text):
    ids, numbers = zip(*rows, strict=True)
    store = result("predict", id=text(*ids), prediction=numbers)
    read = saved(tmp_path_factory.getbasetemp(), store, suffix, raw_text)
    assert (tuple(read("id")), read("prediction").tobytes()) == (ids, np.array(numbers).tobytes())
