"""IDX, .npy, .npz and the benchmarks' vector files."""

import gzip
import io
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from tests.storage.readers.array_helpers import (
    IDX_CODES,
    assert_rows,
    counting,
    idx_bytes,
    read,
    refusal,
    refusal_on_opening,
    seeded,
)
from tileknn.errors import InputError

NUMERIC = [
    "?",
    "u1",
    "i1",
    "<u2",
    ">i2",
    "<i4",
    ">u4",
    "<i8",
    ">u8",
    "<f2",
    ">f2",
    "<f4",
    ">f4",
    "<f8",
    ">f8",
]


def saved(save, values):
    file = io.BytesIO()
    save(file, values)
    return file.getvalue()


def vecs_bytes(values):
    return b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in values)


def bin_bytes(values):
    return struct.pack("<II", *values.shape) + values.tobytes()


# A file's name → how it is written, the dtypes that it takes, and whether it takes any rank.
FORMATS = {
    "a-idx3-ubyte": (idx_bytes, list(IDX_CODES), True),
    "a.idx3-ubyte.gz": (lambda values: gzip.compress(idx_bytes(values), mtime=0), list(IDX_CODES), True),
    "a.npy": (lambda values: saved(np.save, values), NUMERIC, True),
    "fortran.NPY": (lambda values: saved(np.save, np.asfortranarray(values)), NUMERIC, True),
    "a.npz": (lambda values: saved(np.savez, values), NUMERIC, True),
    "packed.npz": (lambda values: saved(np.savez_compressed, np.asfortranarray(values)), NUMERIC, True),
    "a.fvecs": (vecs_bytes, ["<f4"], False),
    "a.ivecs": (vecs_bytes, ["<i4"], False),
    "a.bvecs": (vecs_bytes, ["u1"], False),
    "a.fbin": (bin_bytes, ["<f4"], False),
    "a.u8bin": (bin_bytes, ["u1"], False),
    "a.i8bin": (bin_bytes, ["i1"], False),
}


@st.composite
def arrays_for(draw, name):
    _, dtypes, any_rank = FORMATS[name]
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    row_shape = draw(st.lists(st.integers(1, 4), min_size=1 - any_rank, max_size=3 if any_rank else 1))
    elements = {"allow_nan": False, "allow_infinity": False}
    if dtype.kind in "iu":
        elements = {
            "min_value": max(np.iinfo(dtype).min, -(2**53)),
            "max_value": min(np.iinfo(dtype).max, 2**53),
        }
    return draw(numpy_st.arrays(dtype, (draw(st.integers(1, 30)), *row_shape), elements=elements))


@pytest.mark.parametrize("name", FORMATS)
@seeded(20)
@given(data=st.data())
def test_round_trip(tmp_path, name, data):
    values = data.draw(arrays_for(name))
    (tmp_path / name).write_bytes(FORMATS[name][0](values))
    rows_of_memory = data.draw(st.sampled_from([16, 50, 10**6]))
    found = read(tmp_path / name, memory=rows_of_memory * (values[:1].nbytes + 4))
    assert_rows(found.features, values)
    assert found.source.layout.image_shape == (values.shape[1:] if values.ndim > 2 else None)


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_file_is_refused_on_opening(tmp_path, name):
    write, dtypes, _ = FORMATS[name]
    values = counting(3, 2, dtype=dtypes[0])
    content = write(values)
    for length in range(0, len(content), 1 + len(content) // 60):
        (tmp_path / name).write_bytes(content[:length])
        whole_rows, rest = divmod(length, len(content) // 3)
        if name.endswith("vecs") and whole_rows and not rest:  # The format has no row count.
            assert_rows(read(tmp_path / name).features, values[:whole_rows])
        else:
            assert name in refusal_on_opening(tmp_path / name)


@pytest.mark.parametrize("name", FORMATS)
@seeded(40)
@given(data=st.data())
def test_an_altered_byte_ends_in_our_error_or_changes_one_value(tmp_path, name, data):
    write, dtypes, _ = FORMATS[name]
    values = counting(5, 3, dtype=dtypes[0])
    content = bytearray(write(values))
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (tmp_path / name).write_bytes(content)
    try:
        found = read(tmp_path / name).features
    except InputError as error:
        assert name in str(error)
        return
    if name.endswith((".gz", ".npz")):  # These have checksums.
        assert_rows(found, values)
    elif found.shape == values.shape and found.dtype == values.dtype:
        assert (found != values).sum() <= 1


def npy_header(shape):
    return saved(
        np.lib.format.write_array_header_1_0, {"descr": "<f8", "fortran_order": False, "shape": shape}
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a-idx3-ubyte", struct.pack(">HBB3I", 0, 8, 3, 2**31, 28, 28) + bytes(784)),
        ("a-idx3-ubyte.gz", gzip.compress(struct.pack(">HBB2I", 0, 8, 2, 2**31, 2**10), mtime=0)),
        ("a.npy", npy_header((10**12, 100)) + bytes(800)),
        ("a.fbin", struct.pack("<II", 2**31, 128) + bytes(512)),
        ("a.fvecs", struct.pack("<i", 2**30) + bytes(512)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_claims_too_much_allocates_nothing(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    tracemalloc.start()
    try:
        assert "cut off or damaged" in refusal_on_opening(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_a_width_past_the_limit_is_refused(tmp_path):
    (tmp_path / "wide.npy").write_bytes(npy_header((0, 1_000_001)))
    assert "1,000,001 features a row" in refusal_on_opening(tmp_path / "wide.npy")


def test_joined_gzip_streams_are_one_file(tmp_path):
    values = counting(9, 2, dtype="uint8")
    content = idx_bytes(values)
    (tmp_path / "a.idx2-ubyte.gz").write_bytes(gzip.compress(content[:15]) + gzip.compress(content[15:]))
    assert_rows(read(tmp_path / "a.idx2-ubyte.gz").features, values)


def test_a_vecs_row_of_another_length_is_named(tmp_path):
    rows = [np.ones(length, "<f4") for length in (3, 3, 2, 4)]
    (tmp_path / "a.fvecs").write_bytes(vecs_bytes(rows))
    assert "row 2 has 2 values" in refusal(tmp_path / "a.fvecs", skip_bad_rows=True)


@pytest.mark.parametrize("name", ["a-idx3-ubyte", "a.idx3-ubyte.gz", "a.npy", "a.npz"])
def test_a_file_without_a_telling_name_is_known_by_its_content(tmp_path, name):
    values = counting(4, 3, dtype="uint8")
    (tmp_path / "download").write_bytes(FORMATS[name][0](values))
    assert_rows(read(tmp_path / "download").features, values)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return (self.path.touch, ())


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pkl", "data_batch_1"])
def test_a_pickle_never_runs(tmp_path, name):
    payload = np.array([[MakesAFile(tmp_path / "ran")]])
    content = FORMATS[name][0](payload) if name in FORMATS else pickle.dumps({"data": payload})
    (tmp_path / name).write_bytes(content)
    assert "could run code" in refusal_on_opening(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", ["c8", "U3", "M8[s]", "f4,i4"])
def test_other_dtypes_are_refused(tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.zeros((2, 2), dtype))
    assert "features must be bool, integers" in refusal_on_opening(tmp_path / "a.npy")
