"""Arrow's files and streams give what Parquet gives, and so do Hugging Face's folders of them."""

import json
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.storage.readers.array_helpers import assert_rows, counting, read, refusal, refusal_on_opening
from tileknn.storage.readers.formats import arrow_file

pytestmark = pytest.mark.usefixtures("here")

TABLE = pa.table(
    {
        "key": [10, 11, 12, None, 14, 15],
        "text": pa.array([None, None, "c", "d", "e", "f"], pa.string_view()),
        "kind": pa.array(list("abaabb")).dictionary_encode(),
        "v": pa.array([None, None, [1, 2], [3, 4], [5], [6, 7]], pa.list_(pa.float32())),
    }
)
ROLES = {"id": "key", "label": "kind"}


def write(path, table=TABLE, kind="stream", rows=2, compression=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    new = pa.ipc.new_stream if kind == "stream" else pa.ipc.new_file
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, rows)
    return path


@pytest.mark.parametrize("kind", ["stream", "file"])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("counted_bytes", [0, 2**20])
def test_as_parquet(kind, compression, counted_bytes, monkeypatch):
    monkeypatch.setattr(arrow_file, "_COUNTED_BYTES", counted_bytes)
    pq.write_table(TABLE.drop_columns("text"), "a.parquet")
    options = {"roles": ROLES, "features": ("v",), "skip_bad_rows": True}
    found, expected = (
        read(one, **options) for one in (write("unnamed", TABLE, kind, 2, compression), "a.parquet")
    )
    assert_rows(found.features, expected.features)
    assert (found.columns, found.bad_rows) == (expected.columns, expected.bad_rows) and len(
        found.bad_rows
    ) == 3
    assert found.source.count_rows() == 6 and not found.source.warnings
    assert (found.source.rows is None) == (kind == "stream" and not counted_bytes)


def test_pandas_index_and_no_rows():
    frame = pandas.DataFrame({"a": [1.5, 2.5]}, pandas.Index(["p", "q"], name="key"))
    found = read(write("a.ARROW", pa.table(frame)), roles={"id": "key"})
    assert (found.features.tolist(), found.columns) == ([[1.5], [2.5]], {"id": ["p", "q"]})
    assert read(write("b.arrow", TABLE.slice(0, 0)), features=("key",)).features.shape == (0, 1)


def test_a_column_as_a_role():
    write("meta.arrow")
    found = read(counting(6, 2), roles={"label": "meta.arrow/kind", "id": "meta.arrow/text"})
    assert found.columns == {"label": list("abaabb"), "id": ["", "", *"cdef"]}


def test_a_role_may_be_the_second_of_two_namesakes_and_hold_bytes():
    table = pa.table([pa.array([1, 2]), pa.array([b"\xff\x01", b"cat"])], ["a", "a"])
    pq.write_table(table, "meta.parquet")
    for file in ("meta.parquet", write("meta.arrow", table)):
        assert read(counting(2, 2), roles={"id": f"{file}/1"}).columns == {"id": ["ff01", "cat"]}


@pytest.mark.parametrize("kind", ["stream", "file"])
def test_no_cut_passes_in_silence(kind):
    whole = Path(write("a.arrow", pa.table({"a": np.arange(6.0)}), kind)).read_bytes()
    for length in range(0, len(whole), 4):
        Path("a.arrow").write_bytes(whole[:length])
        assert "is cut off" in refusal("a.arrow")


def test_a_stream_without_its_end_is_told_how_to_go_on():
    whole = Path(write("a.arrow", pa.table({"a": np.arange(6.0)}), "stream")).read_bytes()
    Path("a.arrow").write_bytes(whole[:-8])
    exec(refusal("a.arrow").split("`")[1], {"pyarrow": pa, "path": "a.arrow", "new_path": "b.arrow"})
    assert read("b.arrow").features.ravel().tolist() == list(range(6))


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_batch_too_large_is_refused(compression):
    table = pa.table({"a": np.zeros(2**17)})
    message = refusal(write("a.arrow", table, "file", None, compression), memory=2**20)
    assert "smaller batches" in message and "damaged" not in message
    assert len(read(write("a.arrow", table, "file", 1000, compression), memory=2**20).features) == 2**17


def save_to_disk(folder, *shards):
    names = [f"data-{at:05}-of-{len(shards):05}.arrow" for at in range(len(shards))]
    for name, shard in zip([*names, "cache-5f3a.arrow"], [*shards, [99]], strict=True):
        write(f"{folder}/{name}", pa.table({"a": shard}))
    Path(folder, "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    Path(folder, "dataset_info.json").write_text("{}")


def test_hugging_faces_folders():
    save_to_disk("saved/train", [1, 2], [3])
    Path("saved/dataset_dict.json").write_text('{"splits": ["train"]}')
    assert read("saved").features.ravel().tolist() == [1, 2, 3]
    save_to_disk("saved/test", [4])
    Path("saved/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert "has the splits train, test" in refusal_on_opening("saved")
    assert read("saved/t*").features.ravel().tolist() == [4, 1, 2, 3]
    Path("saved/train/data-00001-of-00002.arrow").unlink()
    assert "lacks data-00001-of-00002.arrow" in refusal_on_opening("saved/train")


def test_a_stream_that_stops_before_its_file_does():
    whole = Path(write("a.arrow", pa.table({"x": np.arange(1.0, 7)}))).read_bytes()
    for changed in (*(whole[:-lost] + bytes(lost) for lost in range(8, 400, 8)), whole + whole):
        Path("a.arrow").write_bytes(changed)
        assert "cut off" in refusal("a.arrow")
