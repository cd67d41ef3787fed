"""A vector in one cell: as text, as Spark's struct, or as a tensor with its axes in another order."""

import csv
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tileknn
from tests.storage.readers.array_helpers import assert_rows, counting, read, refusal, seeded
from tileknn.storage.schema import DECLARED_CATEGORY, Schema

pytestmark = pytest.mark.usefixtures("here")

ROWS = [[0.0, 0.0, 1.0], [5.0, 5.0, 5.0], [0.0, 0.0, 2.0]]
SPELLINGS = {
    "pgvector": lambda row: f"[{','.join(map(repr, row))}]",
    "postgres": lambda row: f"{{{','.join(map(repr, row))}}}",
    "python": repr,
    "quoted": lambda row: repr(list(map(repr, row))),
    "nested": lambda row: repr([row]),
    "scalars": lambda row: repr(list(np.array(row))),
    "numpy": lambda row: np.array2string(np.array(row), max_line_width=30, floatmode="unique"),
}
SPARK = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def saved(form, **columns):
    if form == "frame":
        return pandas.DataFrame(columns)
    if form == "parquet":
        pq.write_table(pa.table(columns), "a.parquet")
    else:
        with open(f"a.{form}", "w", newline="") as file:
            writer = csv.writer(file, delimiter={"csv": ",", "tsv": "\t", "txt": ";"}[form])
            writer.writerows([columns, *zip(*columns.values(), strict=True)])
    return f"a.{form}"


@seeded(60)
@given(
    st.sampled_from(["csv", "tsv", "txt", "parquet", "frame"]),
    st.sampled_from(sorted(SPELLINGS)),
    st.integers(1, 9).flatmap(
        lambda width: st.lists(st.lists(st.floats(-1e15, 1e15), min_size=width, max_size=width), min_size=1)
    ),
)
def test_every_spelling_in_every_table(form, spelling, rows):
    ids = [f"r{row}" for row in range(len(rows))]
    found = read(saved(form, key=ids, embedding=list(map(SPELLINGS[spelling], rows))), roles={"id": "key"})
    assert (found.features.tolist(), found.columns) == (rows, {"id": ids})


@pytest.mark.parametrize(
    "content",
    [
        'id,embedding\n1,"[0,0,1]"\n2,"[5,5,5]"\n3,"[0,0,2]"\n',
        'Exported today\n\nID,Embedding\n1,"[0,0,1]"\n\n2,"[5,5,5]"\n3,"[0,0,2]"\n',
        "1\t[0,0,1]\n2\t[5,5,5]\n3\t[0,0,2]\n",
        "id|embedding\n1|[0, 0, 1]\n2|[5, 5, 5]\n3|[0, 0, 2]\n",
    ],
)
def test_an_export_of_pgvector(content):
    Path("a.csv").write_text(content)
    found = tileknn.search("a.csv", id="0", k=1)
    assert (found.neighbor_id[0, 0], found.distances[0, 0]) == (3, 1)
    assert tileknn.search(np.array(ROWS), "a.csv", k=1).indices.ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_bad_vectors_are_bad_rows(form):
    cells = ["[1,2]", "[1,2,3]", None, "[1,nan]", "[1,x]", "[3,4", "[5,6]", "[7,8]", "[null,9]"]
    table = saved(form, key=list("abcdefghi"), v=cells)
    found = read(table, roles={"id": "key"}, skip_bad_rows=True)
    statuses = ["ragged row", "missing value", "NaN or infinity", "not a number", "not a number"]
    assert found.bad_rows == [*enumerate(statuses, 1), (8, "missing value")]
    assert found.features[[0, 6, 7]].tolist() == [[1, 2], [5, 6], [7, 8]]
    assert "column 'v' (a list of 3 where 2 are needed)" in refusal(table, roles={"id": "key"})
    kept = read(table, roles={"id": "key"}, skip_bad_rows=True, keep_missing=True).features
    np.testing.assert_array_equal(kept[[3, 8]], [[1, np.nan], [np.nan, 9]])


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_vector_is_joined_or_a_category_only_on_request(form):
    table = saved(form, size=[1.5, 2.5], band=["[0, 10]", "[10, 20]"])
    assert '--features "band"' in refusal(table)
    assert read(table, features=("band", "size")).features.tolist() == [[0, 10, 1.5], [10, 20, 2.5]]
    assert read(table, schema=Schema({"band": DECLARED_CATEGORY})).source.layout.categories.keys() == {1}
    assert read(table, features=("band",), roles={"kept_0": "band"}, schema=Schema()).features.shape == (
        2,
        2,
    )
    assert read(table, roles={"label": "band"}).columns == {"label": ["[0, 10]", "[10, 20]"]}


def test_vectors_that_were_spoiled_in_saving_are_named():
    assert "cut short" in refusal(saved("csv", v=[str(np.arange(2000.0))]))
    assert_rows(read(saved("csv", v=[str(np.arange(50.0))] * 2)).features, np.tile(np.arange(50.0), (2, 1)))
    Path("a.csv").write_text("1,[0,0,1]\n2,[5,5,5]\n")
    assert "Put each vector in quotes" in refusal("a.csv")


@pytest.mark.parametrize("form", ["parquet", "frame"])
def test_sparks_dense_and_sparse_rows(form):
    vectors = [
        {"type": 0, "size": 3, "indices": [2], "values": [1.0]},
        {"type": 1, "size": None, "indices": None, "values": [5.0, 5.0, 5.0]},
        {"type": 0, "size": 3, "indices": [2], "values": [2.0]},
        {"type": 0, "size": 3, "indices": [], "values": []},
        {"type": 0, "size": 2**30, "indices": [1], "values": [1.0]},
        {"type": 0, "size": 3, "indices": [3], "values": [1.0]},
        {"type": 0, "size": 3, "indices": [0, 1], "values": [1.0]},
        None,
    ]
    table = saved(form, id=range(1, 9), features=pa.array(vectors, SPARK) if form == "parquet" else vectors)
    found = read(table, roles={"id": "id"}, skip_bad_rows=True)
    assert found.features[:4].tolist() == [*ROWS, [0, 0, 0]]
    assert found.bad_rows == [(4, "ragged row"), (5, "ragged row"), (6, "ragged row"), (7, "missing value")]


@pytest.mark.parametrize("permutation", [[0, 1, 2], [2, 0, 1], [1, 0, 2]])
def test_a_tensor_is_read_in_its_logical_order(permutation):
    stored = counting(5, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=permutation)
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))
    for table in (saved("parquet", image=column), pa.table({"image": column})):
        assert_rows(read(table).features, stored.transpose(0, *(axis + 1 for axis in permutation)))


def test_a_query_of_only_a_header_has_no_rows():
    like = read(ROWS).source.layout
    assert read(saved("csv", key=[], v=[]), like=like, roles={"id": "key"}).features.shape == (0, 3)
