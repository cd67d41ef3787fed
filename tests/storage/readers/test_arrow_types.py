"""Arrow's rarer types give the numbers that the plain ones do."""

import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import tileknn
from tests.commands import summary
from tests.storage.readers.array_helpers import read, refusal

pytestmark = pytest.mark.usefixtures("here")

FLOAT = pa.float32()
GRIDS = [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]
ROWS = [[1, 2, 3, 4], [5, 6, 7, 8]]
DECIMALS = [list(map(Decimal, row)) for row in ROWS]


def forms(table, *, in_parquet=True):
    pyarrow.feather.write_feather(table, "a.arrow")
    if in_parquet:
        pq.write_table(table, "a.parquet")
    return [table, "a.arrow", *["a.parquet"] * in_parquet]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (GRIDS, pa.list_(pa.list_(FLOAT))),
        (GRIDS, pa.large_list(pa.list_(FLOAT, 2))),
        (GRIDS, pa.list_(pa.list_(pa.int8()), 2)),
        ([[grid] for grid in GRIDS], pa.list_(pa.list_(pa.list_(FLOAT)))),
        (ROWS, pa.list_view(FLOAT)),
        (GRIDS, pa.large_list_view(pa.list_view(FLOAT))),
        (DECIMALS, pa.list_(pa.decimal32(5, 2))),
    ],
    ids=str,
)
def test_vectors(values, kind):
    for given in forms(pa.table({"v": pa.array(values, kind)}), in_parquet="view" not in str(kind)):
        found = read(given)
        assert found.features.tolist() == read(given, like=found.source.layout).features.tolist() == ROWS


def test_an_array_of_hugging_face():
    class Array2D(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b'[[2, 2], "float32"]'

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, _):
            return cls(storage, "datasets.features.features.Array2DExtensionType")

    grids = pa.array(GRIDS, pa.list_(pa.list_(FLOAT)))
    for given in forms(pa.table({"v": Array2D.__arrow_ext_deserialize__(grids.type, b"").wrap_array(grids)})):
        assert read(given).features.tolist() == ROWS


def test_inner_lists_of_another_shape_are_bad_rows():
    table = pa.table({"v": [*GRIDS, [[1], [2, 3, 4]], [[1, 2], None], None, [[1, 2]], [[1, 2], [None, 4]]]})
    found = read(table, skip_bad_rows=True)
    ragged, missing = "ragged row", "missing value"
    assert found.bad_rows == [(2, ragged), (3, ragged), (4, missing), (5, ragged), (6, missing)]
    assert found.features[:2].tolist() == ROWS
    assert "row 2 (counted from 0), column 'v' (inner lists of another length)" in refusal(table)


def test_short_decimals_and_runs():
    amounts = [Decimal("0.1"), Decimal("2.5")]
    columns = {"a": pa.array(amounts, pa.decimal32(5, 2)), "b": pa.array(amounts, pa.decimal64(12, 2))}
    for given in forms(pa.table(columns)):
        assert read(given).features.tolist() == [[0.1, 0.1], [2.5, 2.5]]
    runs = pa.table({"a": pc.run_end_encode(pa.array([3, 3])), "b": pc.run_end_encode(pa.array(["x", "x"]))})
    for given in forms(runs, in_parquet=False):
        found = read(given, roles={"label": "b"})
        assert (found.features.tolist(), found.columns) == ([[3], [3]], {"label": ["x", "x"]})


@pytest.mark.parametrize("features", [[1.5, 2.5, 9.5], [[1.5], [2.5], [9.5]]])
def test_tags_are_left_out(features):
    table = pa.table({"tags": [["a", "b"], [], ["a"]], "x": features})
    Path("a.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    for given in [*forms(table), "a.jsonl"]:
        assert tileknn.search(given, given, k=2).distances[:, 1].tolist() == [1, 1, 7]
    assert "a list, but not of numbers" in str(summary("info a.parquet")["schema"])


def test_dedup_compares_tags():
    table = pa.table({"tags": [["a", "b"], ["a"], ["a", "b"]], "x": [1.5, 1.5, 1.5]})
    assert tileknn.dedup(table).keep.tolist() == [True, True, False]


def test_a_class_label_of_minus_one_is_missing():
    features = {"label": {"names": ["no", "yes"], "_type": "ClassLabel"}, "words": [{"dtype": "string"}]}
    note = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"x": [0.5, 1.5, 9.5], "label": [0, 1, -1]}, metadata=note)
    for given in forms(table):
        assert "row 2 (counted from 0), column 'label': missing" in refusal(given, roles={"label": "label"})
        result = tileknn.predict(table.slice(0, 2), given, label="label", k=1)
        assert result.prediction.tolist() == [0, 1, 1] and result.summary["scores"]["accuracy"] == 1
    assert "missing" in refusal(np.eye(3), roles={"label": "a.parquet/label"})
    plain = read(table.replace_schema_metadata(), roles={"label": "label"})
    assert plain.columns["label"] == [0, 1, -1]
