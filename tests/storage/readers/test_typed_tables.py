"""Parquet files and pandas frames."""

import datetime
import decimal
import math
import tempfile
import uuid

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.storage.readers.table_helpers import TINY_MEMORY, as_query, gather
from tileknn.errors import InputError
from tileknn.storage.layout import Layout
from tileknn.storage.location import Location
from tileknn.storage.readers.formats.data_frame import FrameSource
from tileknn.storage.readers.formats.parquet import ParquetSource
from tileknn.storage.readers.source import Request

SEEDED = settings(derandomize=True, deadline=None, database=None)
AB = Layout(2, np.dtype(float), ("a", "b"), roles={"label": "kind"})


def read_file(path, **request):
    return gather(ParquetSource(Location.of(path), Request(**request)))


@pytest.fixture
def parquet(tmp_path):
    def read(columns, **request):
        kinds = columns.get("kind") if isinstance(columns, dict) else None
        if isinstance(kinds, list) and isinstance(kinds[0], uuid.UUID):  # Older Arrow cannot infer these.
            columns = {**columns, "kind": pa.array([kind.bytes for kind in kinds], pa.uuid())}
        pq.write_table(pa.table(columns), tmp_path / "table.parquet", row_group_size=3)
        return read_file(tmp_path / "table.parquet", **request)

    return read


def frame(columns, **request):
    return gather(FrameSource(pd.DataFrame(columns), Request(**request)))


@pytest.fixture(params=["parquet", "frame"])
def read(request, parquet):
    return parquet if request.param == "parquet" else frame


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        ("u1", "u1", "u1"),
        ("u1", "i1", "i2"),
        ("?", "?", "u1"),
        ("f2", "f2", "f4"),
        ("f4", "i2", "f4"),
        ("f4", "i4", "f8"),
        ("i8", "u8", "f8"),
    ],
)
def test_features_keep_the_narrowest_type_that_holds_them(read, first, second, common):
    table = read({"a": np.array([1, 0], first), "b": np.array([0, 1], second)})
    assert (table.features, table.layout.dtype) == ([[1, 0], [0, 1]], common)


def test_decimals_become_the_nearest_floats(read):
    assert read({"a": [decimal.Decimal("0.1"), decimal.Decimal("1234.567")]}).features == [[0.1], [1234.567]]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["NA", "007"], ["NA", "007"]),
        ([7, 2**60], [7, 2**60]),
        ([0.5, 2.0], [0.5, 2.0]),
        ([True, False], [True, False]),
        (pd.Categorical(["b", "a"]), ["b", "a"]),
        ([datetime.date(2024, 5, 1)] * 2, ["2024-05-01"] * 2),
        ([b"cat", b"dog"], ["cat", "dog"]),
        ([b"\xff\x01", b"\xfe"], ["ff01", "fe"]),
        ([uuid.UUID(int=1)] * 2, [str(uuid.UUID(int=1))] * 2),
    ],
)
def test_labels_keep_their_type(read, labels, expected):
    found = read({"kind": labels, "a": [1, 2]}, roles={"label": 0}).columns["label"]
    assert (found, type(found[0])) == (expected, type(expected[0]))


def test_bad_rows_are_named_or_keep_their_place(read):
    columns = {
        "a": [1, 2, 3, 4, None, 6, 7],
        "b": [1, 2, 3, math.inf, 5, 6, 7],
        "kind": ["x", "x", "x", "x", "x", " ", None],
    }
    with pytest.raises(InputError, match=r"row 3 \(counted from 0\), column 'b': NaN or infinity"):
        read(columns, roles={"label": "kind"})
    table = read(columns, roles={"label": "kind"}, skip_bad_rows=True)
    assert table.faults == [
        (3, "NaN or infinity"),
        (4, "missing value"),
        (5, "empty cell"),
        (6, "missing value"),
    ]
    assert table.features[2:5] == [[3, 3], [0, 0], [0, 0]]


def test_a_null_or_short_list_moves_no_later_row(read):
    columns = {"vector": [[1.0], [1, 2], [3, 4], None, [5, None], [], [6, 7], [1, 2, 3]], "id": range(8)}
    with pytest.raises(InputError, match=r"row 0 .*'vector' \(a list of 1 where 2 are needed\)"):
        read(columns, roles={"id": "id"})
    table = read(columns, roles={"id": "id"}, skip_bad_rows=True)
    assert table.features == [[0, 0], [1, 2], [3, 4], [0, 0], [0, 0], [0, 0], [6, 7], [0, 0]]
    assert [position for position, _ in table.faults] == [0, 3, 4, 5, 7]
    assert (table.columns["id"], table.layout.feature_names) == (list(range(8)), None)


def test_a_list_joins_other_columns_only_when_asked(read):
    columns = {"year": [2024], "vector": [[1.5, 2]]}
    with pytest.raises(InputError, match='--features "vector"'):
        read(columns)
    assert read(columns, features=("vector", "year")).features == [[1.5, 2, 2024]]
    assert read(columns, **as_query(AB)).features == [[1.5, 2]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1], "note": ["x"]}, r"'note' \(text\).*--drop"),
        ({"a": [1], "day": [datetime.date(2024, 5, 1)]}, "'day'"),
        ({"a": [{"b": 1}]}, "'a' .values of type struct"),
        ({"a": [1, -(2**53) - 1]}, "row 1 .*would be rounded"),
        ({"a": [[1, 2], [3, 2**53 + 1]]}, "row 1 .*would be rounded"),
        ({"a": [[], None]}, "no list with a number"),
    ],
)
def test_refusals_name_the_cause(read, columns, message):
    with pytest.raises(InputError, match=message):
        read(columns)


def test_a_query_is_matched_by_name_and_may_lack_some_truth(read):
    kinds = pd.array([7, 7, 7, None], "Int64")
    columns = {"Kind": kinds, "note": ["x"] * 4, "B ": [2] * 4, "a": [1] * 4}
    table = read(columns, **as_query(AB, label="-1"))
    assert (table.features, table.columns) == ([[1, 2]] * 4, {"label": ["7", "7", "7", ""]})
    assert math.isnan(read(columns, **as_query(AB, target="kind")).columns["target"][3])
    with pytest.raises(InputError, match="lacks the training column 'b'"):
        read({"a": [1]}, **as_query(AB))


def test_a_table_without_rows(read):
    assert read({"a": np.zeros(0), "b": np.zeros(0)}, **as_query(AB)).array.shape == (0, 2)


@pytest.mark.parametrize("name", [None, "sample"])
def test_a_stored_index_is_no_feature(tmp_path, name):
    pd.DataFrame({"a": [1, 2, 3], "kind": 7}, pd.Index([5, 9, 6], name=name)).to_parquet(tmp_path / "t")
    table = read_file(tmp_path / "t", roles={"label": "-1"})
    assert (table.features, table.columns) == ([[1], [2], [3]], {"label": [7] * 3})
    (warning,) = table.warnings
    assert read_file(tmp_path / "t", roles={"id": warning.split('"')[-2]}).columns["id"] == [5, 9, 6]


def test_nested_columns_and_dots_in_names_confuse_nothing(parquet):
    columns = {"s": [{"x": 1, "y": 2}], "m": [[{"x": 3, "y": 4}]], "s.x": [5], "b": [6]}
    assert parquet(columns, features=("b", "s.x")).features == [[6, 5]]


def test_tensors_are_lists(parquet):
    images = np.arange(8, dtype=np.uint8).reshape(2, 2, 2)
    table = parquet({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    assert table.features == images.reshape(2, 4).tolist()


def test_a_row_group_too_wide_for_memory_goes_through_a_file(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((30_000, 12))
    columns = {f"f{at}": values[:, at] for at in range(12)}
    pq.write_table(pa.table({"id": np.arange(30_000).astype(str), **columns}), tmp_path / "t")
    opened, temporary_file = [], tempfile.TemporaryFile
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda **named: opened.append(1) or temporary_file(**named)
    )
    table = read_file(tmp_path / "t", roles={"id": "id"}, memory=4 * TINY_MEMORY)
    assert opened and np.array_equal(table.array, values)
    assert table.columns["id"] == list(map(str, range(30_000)))


@pytest.mark.parametrize("memory", [2**28, 4 * TINY_MEMORY])
def test_repeated_empty_and_dotted_names_keep_their_own_values(tmp_path, memory):
    values = np.random.default_rng(0).random((30_000, 12))
    names = ["a", "s.x", "a", "", "a", *"bcdefgh", "s"]
    struct = pa.StructArray.from_arrays([np.zeros(len(values))], ["x"])
    pq.write_table(pa.table([*values.T, struct], names), tmp_path / "t")
    wanted = [4, 1, 3, *range(5, 12)]
    table = read_file(tmp_path / "t", features=tuple(map(str, wanted)), memory=memory)
    assert np.array_equal(table.array, values[:, wanted])


def test_a_frames_text_that_is_not_unicode_is_named():
    with pytest.raises(InputError, match="Column 'b' of the data frame cannot be read"):
        frame({"a": [1.5], "b": pd.Series(["\udcff"], dtype=object)})


def test_a_url_is_read(tmp_path):
    url = f"memory://{tmp_path.name}/table.parquet"
    with fsspec.open(url, "wb") as file:
        pq.write_table(pa.table({"a": [1.5]}), file)
    assert read_file(url).features == [[1.5]]


@SEEDED
@given(
    values=arrays.arrays(
        st.sampled_from(["u1", "i2", "i4", "f4", "f8"]),
        arrays.array_shapes(min_dims=2, max_dims=2, max_side=7),
        elements={"allow_nan": False, "allow_infinity": False},
    ),
    as_lists=st.booleans(),
    group_rows=st.integers(1, 7),
)
def test_values_come_back_bit_for_bit(tmp_path_factory, values, as_lists, group_rows):
    path = tmp_path_factory.getbasetemp() / "round.parquet"
    columns = {"v": list(values)} if as_lists else {f"f{at}": one.copy() for at, one in enumerate(values.T)}
    pq.write_table(pa.table(columns), path, row_group_size=group_rows)
    for table in (read_file(path), frame(columns)):
        assert (table.array.dtype, table.array.tobytes()) == (values.dtype, values.tobytes())


def test_cut_or_altered_bytes_end_in_right_data_or_our_error(tmp_path):
    path, values = tmp_path / "t", [[1.5, 2], [3, 4], [5, 6]]
    pq.write_table(pa.table({"v": values, "kind": ["x", "y", "z"]}), path, write_page_checksum=True)
    content = path.read_bytes()
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    for at in range(0, len(content), 3):
        path.write_bytes(content[:at])
        with pytest.raises(InputError, match="cut off or damaged"):
            read_file(path)
        path.write_bytes(content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :])
        try:
            table = read_file(path, roles={"label": "kind"})
        except InputError:
            continue
        # No checksum covers the footer, where one bit can name another type.
        assert table.features == values or (at >= footer and len(table.features) == 3)


def test_numbered_columns_of_a_frame_are_positions():
    table = frame(np.array([[1, 2, 7]]), roles={"label": -1})
    assert (table.features, table.columns, table.layout.feature_names) == ([[1, 2]], {"label": [7]}, None)
    assert frame(np.array([[1, 2]]), **as_query(AB, label="kind")).features == [[1, 2]]


def test_the_index_of_a_frame_can_give_ids():
    table = frame(pd.DataFrame({"a": [1, 2]}, pd.Index(["p", "q"], name="sample")), roles={"id": "sample"})
    assert (table.features, table.columns) == ([[1], [2]], {"id": ["p", "q"]})


def test_python_objects_in_a_frame_are_typed_by_all_of_them():
    numbers, labels = pd.Series([1] * 9000 + [2.5], dtype=object), [7] * 9000 + ["x"]
    sparse = pd.arrays.SparseArray([0.0] * 9000 + [3.0])
    table = frame({"a": numbers, "b": sparse, "kind": labels}, roles={"label": "kind"}, memory=TINY_MEMORY)
    assert (table.features[-2:], table.columns["label"][-2:]) == ([[1, 0], [2.5, 3]], ["7", "x"])
