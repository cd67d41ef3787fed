"""Readers hold no more than `Request.memory`, however the array is stored."""

import gzip
import statistics
import tracemalloc

import h5py
import numpy as np
import pytest
import zarr

from tests.storage.readers.array_helpers import assert_rows, counting, idx_bytes, read
from tileknn.storage.readers.arrays.raw_array import TooLittleMemoryError
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.source import Request

MEMORY = 4 * 2**20
SHAPE = (10_000, 250)  # 10 MB.


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=(10_000, 10))


def write_zarr(**options):
    return lambda path, values: zarr.create_array(path, data=values, **options)


WRITERS = {
    "a.npy": np.save,
    "fortran.npy": lambda path, values: np.save(path, np.asfortranarray(values)),
    "fortran.npz": lambda path, values: np.savez_compressed(path, np.asfortranarray(values)),
    "a-idx2-ubyte.gz": lambda path, values: path.write_bytes(gzip.compress(idx_bytes(values), 1)),
    "columns.h5": write_hdf5,
    "rows.zarr": write_zarr(chunks=(500, 250)),
    "columns.zarr": write_zarr(chunks=(6000, 20)),
    "one-shard.zarr": write_zarr(chunks=(500, 125), shards=SHAPE),
    "packed.zarr": write_zarr(chunks=(500, 250), attributes={"_FillValue": -1, "scale_factor": 1}),
}


@pytest.fixture(scope="module")
def values():
    return counting(*SHAPE) % 1009


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", WRITERS)
def test_batches_stay_within_the_memory(tmp_path, values, name):
    WRITERS[name](tmp_path / name, values)
    labels = np.arange(len(values))
    source = open_source(tmp_path / name, Request({"label": labels}, memory=MEMORY))
    assert (source.in_place is not None) == (name in ("rows.zarr", "one-shard.zarr"))
    found, lengths = np.empty_like(values), []

    def read_all():
        for batch in source.batches():
            found[batch.columns["label"]] = batch.features
            lengths.append(len(batch.features))

    assert peak_of(read_all) <= MEMORY
    assert sum(lengths) == len(values) and np.array_equal(found, values)


@pytest.mark.parametrize("options", [{"chunks": (1000, 125)}, {"chunks": (1000, 125), "shards": SHAPE}])
def test_the_overhead_of_a_read_in_place_is_honest(tmp_path, options):
    noise = np.random.default_rng(0).random(SHAPE, np.float32)
    zarr.create_array(tmp_path / "a.zarr", data=noise, **options)
    rows = open_source(tmp_path / "a.zarr", Request()).in_place
    assert rows.read_overhead < noise.nbytes // 4
    # On a busy machine, a thread of Zarr's may hold its last chunk for the moment that it waits for a core.
    peaks = [peak_of(lambda: rows.read(0, len(noise))) for _ in range(5)]
    assert statistics.median(peaks) <= noise.nbytes + rows.read_overhead
    assert np.array_equal(rows.read(0, len(noise)), noise)


def test_a_chunk_too_large_is_refused_with_the_least_memory_that_does(tmp_path):
    group, values = zarr.create_group(tmp_path / "a.zarr"), counting(50_000, 8)
    group.create_array("x", data=values, chunks=values.shape)
    group.create_array("y", data=np.arange(50_000), chunks=(50_000,))
    with pytest.raises(TooLittleMemoryError, match=r"takes at least \d+ MB.*--memory") as caught:
        open_source(tmp_path / "a.zarr", Request({"label": "y"}, memory=2**20))
    least = caught.value.least
    assert_rows(read(tmp_path / "a.zarr", roles={"label": "y"}, memory=least).features, values)
    with pytest.raises(TooLittleMemoryError):
        open_source(tmp_path / "a.zarr", Request({"label": "y"}, memory=least * 9 // 10))
