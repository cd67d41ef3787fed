"""Zarr stores that other programs wrote."""

import json
import os
import pickle
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ShardingCodec, TransposeCodec

from tests.storage.readers.array_helpers import (
    assert_rows,
    counting,
    read,
    refusal,
    refusal_on_opening,
    seeded,
)
from tileknn.errors import DamagedChunkError, InputError, RunError
from tileknn.storage.location import Location
from tileknn.storage.readers.files.listing import Listing
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.source import Request

X = counting(8, 4) + 1
LAYOUTS = {
    "v2": {"zarr_format": 2},
    "v2 raw": {"zarr_format": 2, "compressors": None, "order": "F"},
    "v2 blosc": {"zarr_format": 2, "compressors": {"id": "blosc"}},
    "v3": {},
    "v3 raw": {"compressors": None},
    "v3 blosc": {"compressors": BloscCodec()},
    "sharded": {"shards": (4, 4)},
    "index first": {
        "chunks": (4, 4),
        "serializer": ShardingCodec(chunk_shape=(2, 4), index_location="start"),
        "compressors": None,
    },
}


def write(path, values=X, **options):
    return zarr.create_array(path, data=values, **{"chunks": (2, *values.shape[1:]), **options})


def first_chunk(path):
    return path / ("0.0" if (path / ".zarray").exists() else "c/0/0")


def in_place(given, **request):
    return open_source(given, Request(**request)).in_place


@seeded(25)
@given(data=st.data())
def test_any_chunking_reads_the_same(tmp_path, data):
    shape = (data.draw(st.integers(1, 12)), *data.draw(st.lists(st.integers(1, 4), max_size=2)))
    values = counting(*shape, dtype=data.draw(st.sampled_from(["?", "u1", ">i4", "<i8", "<f2", ">f8"])))
    chunks = tuple(data.draw(st.integers(1 + length // 4, length + 2)) for length in shape)
    layout = st.sampled_from(
        [
            {"zarr_format": 2, "order": "F"},
            {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
            {"filters": [TransposeCodec(order=range(len(shape))[::-1])], "compressors": Crc32cCodec()},
            {"serializer": BytesCodec(endian="big")},
            {"shards": tuple(2 * size for size in chunks)},
        ]
    )
    path = tmp_path / uuid.uuid4().hex
    options = {"chunks": chunks, "config": {"write_empty_chunks": True}, **data.draw(layout)}
    zarr.create_array(path, shape=shape, dtype=values.dtype, **options)[...] = values
    found = read(path)
    assert_rows(found.features, values)
    start = data.draw(st.integers(0, shape[0]))
    stop = data.draw(st.integers(start, shape[0]))
    assert_rows(found.source.in_place.read(start, stop), values[start:stop])
    assert found.source.in_place.chunk_rows == min(chunks[0], shape[0])


def test_a_lost_chunk_is_named(tmp_path):
    write(tmp_path / "a.zarr", np.array([5, 6, 1, 2]))
    (tmp_path / "a.zarr/c/0").unlink()
    with pytest.raises(DamagedChunkError, match=r"a\.zarr/c/0 is missing.*--missing-chunks fill"):
        in_place(tmp_path / "a.zarr").read(0, 4)
    assert read(tmp_path / "a.zarr", fill_missing_chunks=True).features.ravel().tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_absent_chunk_is_filled_only_on_request(tmp_path, layout):
    values = X.copy()
    values[2:4] = 9
    # Zarr does not write this chunk; in a shard it leaves a hole.
    write(tmp_path / "a.zarr", values, fill_value=9, **LAYOUTS[layout])
    assert "--missing-chunks fill" in refusal(tmp_path / "a.zarr")
    assert_rows(in_place(tmp_path / "a.zarr").read(4, 8), values[4:])
    assert_rows(read(tmp_path / "a.zarr", fill_missing_chunks=True).features, values)
    first_chunk(tmp_path / "a.zarr").unlink()
    assert f"{first_chunk(tmp_path / 'a.zarr')} is missing" in refusal(tmp_path / "a.zarr")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_empty_or_cut_chunk_is_always_an_error(tmp_path, layout):
    write(tmp_path / "a.zarr", **LAYOUTS[layout])
    chunk = first_chunk(tmp_path / "a.zarr")
    content = chunk.read_bytes()
    for length in (0, 1, len(content) // 2, len(content) - 4, len(content) - 1):
        chunk.write_bytes(content[:length])
        with pytest.raises(DamagedChunkError, match=str(chunk)):
            in_place(tmp_path / "a.zarr", fill_missing_chunks=True).read(0, 8)


def test_any_altered_byte_of_a_checksummed_shard_is_an_error(tmp_path):
    write(tmp_path / "a.zarr", shards=(4, 4), compressors=Crc32cCodec())
    shard, rows = first_chunk(tmp_path / "a.zarr"), in_place(tmp_path / "a.zarr")
    content = shard.read_bytes()
    for position in range(len(content)):
        shard.write_bytes(content[:position] + bytes([content[position] ^ 16]) + content[position + 1 :])
        with pytest.raises(DamagedChunkError, match=str(shard)):
            rows.read(0, 4)


def test_opening_reads_only_metadata(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(10**9, 10**6), chunks=(4, 10**6), dtype="f4")
    rows = in_place(tmp_path / "a.zarr")
    assert (rows.shape, rows.chunk_rows) == ((10**9, 10**6), 4)


def test_reading_roles_touches_no_features(tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr")
    group.create_array("x", shape=(3, 2), dtype="f4")
    group.create_array("y", shape=(3,), chunks=(2,), dtype=str)[:] = np.array(["007", "NA", "a long label"])
    source = open_source(tmp_path / "a.zarr", Request(roles={"label": "y"}))
    (batch,) = source.batches(with_features=False)
    assert batch.features is None and batch.columns["label"].tolist() == ["007", "NA", "a long label"]


def test_rows_travel_to_a_worker_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    array = write("a.zarr", counting(8, 2, 2) + 1)
    sent = [pickle.dumps(in_place(one, fill_missing_chunks=True)) for one in ("a.zarr", array)]
    monkeypatch.chdir(tmp_path.parent)
    for rows in map(pickle.loads, sent):
        with ThreadPoolExecutor(4) as pool:
            starts = [0, 1, 2, 3, 4, 5] * 4
            for start, found in zip(starts, pool.map(rows.read, starts, np.add(starts, 3)), strict=True):
                assert_rows(found, X[start : start + 3])
    shutil.rmtree(tmp_path / "a.zarr")
    with pytest.raises(RunError, match="cannot see it"):
        pickle.loads(sent[0]).read(0, 2)


def test_a_typo_creates_nothing_and_a_store_is_never_written(tmp_path):
    zarr.create_group(tmp_path / "data.zarr").create_array("x", data=X)
    before = list(Location.of(tmp_path).files())
    assert "Did you mean 'data.zarr'?" in refusal_on_opening(tmp_path / "dta.zarr")
    assert "Did you mean 'data.zarr'?" in refusal_on_opening(tmp_path / "dta.zarr/x")
    assert "holds no array 'y'" in refusal_on_opening(tmp_path / "data.zarr/y")
    assert_rows(read(tmp_path / "data.zarr").features, X)
    assert list(Location.of(tmp_path).files()) == before and os.listdir(tmp_path) == ["data.zarr"]


@pytest.mark.parametrize("store", ["path", "url", "memory"])
def test_zarr_objects_are_sources_and_roles(tmp_path, store):
    where = {"path": str(tmp_path / "a.zarr"), "url": f"memory://{tmp_path.name}/a.zarr", "memory": {}}[store]
    group = zarr.create_group(where)
    features = group.create_array("x", data=X, chunks=(2, 2), shards=(4, 4))
    labels = group.create_array("y", data=np.arange(8) + 1)
    for source, label in ((group, "y"), (features, "y"), (features, labels), (X, labels)):
        found = read(source, roles={"label": label})
        assert_rows(found.source.in_place.read(0, 8), X)
        assert found.columns["label"] == list(range(1, 9))
    locations = Listing.of(features, Request()).locations()
    assert [location.name for location in locations] == {"path": ["a.zarr"], "url": ["x"], "memory": []}[
        store
    ]


def test_integers_too_large_to_be_exact_are_refused_in_place_too(tmp_path):
    write(tmp_path / "a.zarr", np.array([[1, 2**53], [3, 4], [5, -(2**53) - 1]]))
    rows = in_place(tmp_path / "a.zarr")
    assert rows.read(0, 2)[0, 1] == 2**53
    with pytest.raises(InputError, match="row 2, column 1"):
        rows.read(1, 3)


def test_picked_columns_and_tiny_chunks_are_not_read_in_place(tmp_path):
    write(tmp_path / "a.zarr")
    found = read(tmp_path / "a.zarr", roles={"target": "-1"})
    assert found.source.in_place is None and found.columns["target"] == X[:, -1].tolist()
    zarr.create_array(tmp_path / "b.zarr", shape=(10**6, 4), chunks=(1, 4), dtype="f4")
    assert in_place(tmp_path / "b.zarr") is None


@pytest.mark.parametrize("metadata", ["{", "[1]", '{"zarr_format": 3, "node_type": "array"}'])
def test_broken_metadata_is_refused(tmp_path, metadata):
    write(tmp_path / "a.zarr")
    (tmp_path / "a.zarr/zarr.json").write_text(metadata)
    assert "a.zarr" in refusal_on_opening(tmp_path / "a.zarr")


@pytest.mark.parametrize("key", ["filters", "compressor"])
def test_a_store_that_asks_to_be_unpickled_is_refused(tmp_path, key):
    write(tmp_path / "a.zarr", zarr_format=2)
    metadata = json.loads((tmp_path / "a.zarr/.zarray").read_text())
    metadata[key] = [{"id": "pickle"}] if key == "filters" else {"id": "pickle"}
    (tmp_path / "a.zarr/.zarray").write_text(json.dumps(metadata))
    assert "holds pickles" in refusal_on_opening(tmp_path / "a.zarr")


def test_a_hole_is_named_by_its_place_in_the_array(tmp_path):
    values = counting(9, 6) + 1
    values[6:8, 4:6] = 0
    write(tmp_path / "a.zarr", values, chunks=(2, 2), shards=(4, 4))
    rows = in_place(tmp_path / "a.zarr")
    assert_rows(rows.read(1, 6), values[1:6])
    assert_rows(rows.read(8, 9), values[8:])  # Past the array's edge, every shard has holes.
    with pytest.raises(DamagedChunkError, match=r"\[3, 2\] in the shard .*c/1/1 is missing"):
        rows.read(7, 9)


def test_shards_that_do_not_fit_their_chunks_are_refused(tmp_path):
    write(tmp_path / "a.zarr", shards=(4, 4))
    metadata = json.loads((tmp_path / "a.zarr/zarr.json").read_text())
    metadata["chunk_grid"]["configuration"]["chunk_shape"] = [5, 4]
    (tmp_path / "a.zarr/zarr.json").write_text(json.dumps(metadata))
    assert "divisible by" in refusal_on_opening(tmp_path / "a.zarr")


@pytest.mark.parametrize("as_object", [False, True])
def test_a_passing_failure_is_retried_and_a_lasting_one_is_never_filled(tmp_path, monkeypatch, as_object):
    url = f"memory://{tmp_path.name}/a.zarr"
    array = write(url)
    cat_file, failures = MemoryFileSystem.cat_file, [2]

    def flaky(filesystem, path, *arguments, **options):
        if path.endswith("c/1/0") and failures[0]:
            failures[0] -= 1
            raise ConnectionResetError("lost https://key:secret@host/a?token=secret")
        return cat_file(filesystem, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", flaky)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    source = zarr.open_array(url, mode="r") if as_object else url
    rows = in_place(source, fill_missing_chunks=True)
    assert_rows(rows.read(0, array.shape[0]), X)
    assert failures == [0]
    failures[0] = 100
    with pytest.raises(RunError, match="c/1/0") as caught:
        rows.read(0, 8)
    assert "secret" not in str(caught.value)
