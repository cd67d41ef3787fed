import os

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tileknn.errors import DamagedChunkError, InputChangedError, RunError
from tileknn.pipeline.kernels.file_reads import read_stretches
from tileknn.storage.location import Location, redact
from tileknn.storage.rows import MemoryRows, slices, take
from tileknn.storage.store.group import open_store
from tileknn.storage.store.manifest import Manifest
from tileknn.storage.workspace.checkpoints import Partial, Range, load_partial, save_partial
from tileknn.storage.workspace.folder import DiskFolder

shapes = st.tuples(st.integers(0, 30)) | st.tuples(st.integers(0, 30), st.integers(1, 4))
numbers = arrays.arrays(st.sampled_from(["?", "u1", "i2", "i8", "u8", "f2", "f4", "f8"]), shapes)
texts = arrays.arrays(object, shapes, elements=st.text(st.characters(codec="utf-8", min_codepoint=1)))


@given(numbers | texts, st.integers(1, 9), st.data())
def test_what_we_write_reads_back_here_and_in_zarr(tmp_path_factory, values, chunk_rows, data):
    folder = DiskFolder(Location.of(tmp_path_factory.mktemp("store")))
    name = "features" if values.ndim == 2 else "id"
    array = folder.array(name, values.shape, values.dtype, chunk_rows)
    assert array.write(0, values) == array.stored_digest(0, len(values))
    folder.make_store(Manifest(kind="report"), {name: array})
    stored = open_store(folder.location).arrays[name]
    start = data.draw(st.integers(0, len(values)))
    positions = np.arange(len(values))[::-2]
    np.testing.assert_array_equal(stored.read(start, len(values)), values[start:], strict=True)
    np.testing.assert_array_equal(take(stored, positions), values[positions])
    np.testing.assert_array_equal(
        zarr.open_group(folder.location.url, mode="r")[name][...].astype(values.dtype), values
    )


def test_any_flipped_bit_of_a_checkpoint_is_found(tmp_path):
    folder, partial = DiskFolder(Location.of(tmp_path)), Partial(Range(4, 6), Range(0, 9))
    save_partial(folder, partial, np.array([[0.0], [2.5]]), np.array([[0], [7]]), np.zeros(2, np.uint8))
    assert [one.tolist() for one in load_partial(folder, partial, Range(5, 6), 1)] == [[[2.5]], [[7]], [0]]
    stored = int.from_bytes(folder.read(partial.name), "little")
    for bit in range(512):
        folder.write(partial.name, (stored ^ 1 << bit).to_bytes(64, "little"))
        with pytest.raises(RunError):
            load_partial(folder, partial, partial.block, 1)


def test_redaction():
    assert redact("at https://me:p@ss@host/a.npy?X-Amz-Signature=s&b=c now") == "at https://host/a.npy now"
    assert redact("s3://bucket/me@home/part-?.csv") == "s3://bucket/me@home/part-?.csv"


def test_a_store_that_is_removed_gives_no_more_rows(tmp_path):
    folder = DiskFolder(Location.of(tmp_path))
    folder.make_store(Manifest(kind="report"), {"id": MemoryRows(np.arange(3))})
    store = open_store(folder.location)
    folder.clear()
    with pytest.raises(InputChangedError):
        store.whole("id")


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 9), st.integers(1, 9))
def test_slices_of_a_range_begin_with_it(start, rows, step, chunk_rows):
    values = np.arange(60)
    found = [one.tolist() for one in slices(MemoryRows(values, chunk_rows), step, (start, start + rows))]
    wanted = values[start:][:rows].tolist()
    assert found == [wanted[first:][:step] for first in range(0, rows, step)]


@given(
    st.lists(st.text("a\0é", max_size=3) | st.sampled_from(["b" * 255, "c" * 256]), min_size=1, max_size=6),
    st.integers(0, 2**32),
)
def test_a_few_texts_are_picked_from_their_chunks(tmp_path_factory, words, seed):
    random = np.random.default_rng(seed)
    values = random.choice(np.array(words, object), 100)
    array = DiskFolder(Location.of(tmp_path_factory.mktemp("store"))).array("id", (100,), values.dtype, 64)
    array.write(0, values)
    for positions in random.integers(0, 100, (5, 3, 1)):
        assert take(array, positions).tolist() == values[positions].tolist()


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50)).map(sorted), max_size=6), st.integers(1, 9))
def test_runs_of_rows_are_read_in_any_order(tmp_path_factory, runs, chunk_rows):
    values = np.arange(100).reshape(50, 2)
    folder = DiskFolder(Location.of(tmp_path_factory.mktemp("store")))
    (array := folder.array("features", values.shape, values.dtype, chunk_rows)).write(0, values)
    expected = [row for start, stop in runs for row in values[start:stop].tolist()]
    for reader in (None, read_stretches):
        assert array.read_runs(np.array(runs, int).reshape(-1, 2), reader).tolist() == expected


@pytest.mark.parametrize("reader", [None, read_stretches])
def test_runs_in_a_short_or_missing_chunk_are_an_error(tmp_path, reader):
    values = np.arange(100).reshape(50, 2)
    array = DiskFolder(Location.of(tmp_path)).array("features", values.shape, values.dtype, 25)
    array.write(0, values)
    os.truncate(array.chunk_location(0).url, 100)
    os.remove(array.chunk_location(25).url)
    for runs, fault in (([[0, 1], [6, 7]], "wrong length"), ([[30, 31]], "is missing")):
        with pytest.raises(DamagedChunkError, match=fault):
            array.read_runs(np.array(runs), reader)
