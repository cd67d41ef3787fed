import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.storage.readers.array_helpers import assert_rows, read, refusal, refusal_on_opening, seeded
from tileknn.errors import InputError
from tileknn.storage.readers.files.listing import Listing
from tileknn.storage.readers.source import Request

NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
LABELED = {"roles": {"label": "labels"}}


def batch(seed, rows=3):
    random = np.random.default_rng(seed)
    return random.integers(0, 256, (rows, 3072), dtype=np.uint8), random.integers(0, 10, rows).tolist()


def python2_pickle(pixels, labels):
    """As Python 2 wrote the published batches: protocol 2, with `str` for both text and bytes."""

    def text(content):
        return pickle.BINSTRING + struct.pack("<i", len(content)) + content

    def number(value):
        return pickle.BININT + struct.pack("<i", value)

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + number(0) + number(1) + pickle.TUPLE3 + pickle.REDUCE
    dtype += b"(" + number(3) + text(b"|") + b"NNN" + number(-1) + number(-1) + number(0) + b"tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n" + number(0) + pickle.TUPLE1
    array += text(b"b") + pickle.TUPLE3 + pickle.REDUCE + b"(" + number(1)
    array += b"".join(map(number, pixels.shape)) + pickle.TUPLE2 + dtype + pickle.NEWFALSE
    array += text(pixels.tobytes()) + b"tb"
    listed = b"](" + b"".join(map(number, labels)) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(b"labels") + listed + b"u."


def records(pixels, labels):
    return np.column_stack([np.uint8(labels), pixels]).tobytes()


@pytest.mark.parametrize("binary", [False, True])
def test_a_folder_is_its_training_batches_with_class_names(tmp_path, binary):
    write, suffix = (records, ".bin") if binary else (python2_pickle, "")
    batches = {"data_batch_1": batch(1), "data_batch_2": batch(2), "test_batch": batch(3)}
    for name, content in batches.items():
        (tmp_path / f"{name}{suffix}").write_bytes(write(*content))
    meta = tmp_path / ("batches.meta.txt" if binary else "batches.meta")
    meta.write_bytes(
        "\n".join(NAMES).encode() + b"\n\n" if binary else pickle.dumps({"label_names": NAMES}, 2)
    )
    (tmp_path / "readme.html").write_text("<p>")

    training = read(tmp_path, **LABELED)
    assert_rows(training.features, np.concatenate([batch(1)[0], batch(2)[0]]))
    assert training.columns["label"] == batch(1)[1] + batch(2)[1]
    assert (training.source.layout.class_names, training.source.layout.image_shape) == (NAMES, (3, 32, 32))
    assert meta.name in [location.name for location in Listing.of(tmp_path, Request(**LABELED)).locations()]

    query = read(tmp_path / f"test_batch{suffix}", like=training.source.layout, **LABELED)
    assert_rows(query.features, batch(3)[0])
    assert query.columns["label"] == batch(3)[1]
    assert "only CIFAR-10's class names" in refusal_on_opening(meta)


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_batches_saved_again_by_python_3(tmp_path, protocol):
    pixels, labels = batch(protocol)
    content = {b"data": pixels, b"labels": labels}
    (tmp_path / "saved.pkl").write_bytes(pickle.dumps(content, protocol))
    found = read(tmp_path / "saved.pkl", **LABELED)
    assert_rows(found.features, pixels)
    assert found.columns["label"] == labels


@pytest.mark.parametrize(
    "content",
    [
        [1, 2],
        {"data": np.zeros((2, 5), np.uint8), "labels": [1, 2]},
        {"data": np.zeros((2, 3072), np.uint8, order="F"), "labels": [1, 2]},
        {"data": np.zeros((2, 3072), np.int8), "labels": [1, 2]},
        {"data": np.zeros((2, 3072), np.uint8), "labels": np.array([1, 2])},
    ],
)
def test_other_pickles_are_refused(tmp_path, content):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, 4))
    assert "is no CIFAR-10 batch" in refusal_on_opening(tmp_path / "a.pkl")


def test_a_pickle_too_large_for_the_ceiling_is_not_read(tmp_path):
    (tmp_path / "test_batch").write_bytes(python2_pickle(*batch(0, rows=100)))
    assert "can only be read whole" in refusal_on_opening(tmp_path / "test_batch", memory=500_000)


def test_binary_records_that_are_cut_or_shifted_are_refused(tmp_path):
    pixels, _ = batch(0)
    (tmp_path / "test_batch.bin").write_bytes(records(pixels, [1, 2, 3])[:-1])
    assert "no whole number of CIFAR-10 records" in refusal_on_opening(tmp_path / "test_batch.bin")
    (tmp_path / "test_batch.bin").write_bytes(records(pixels, [1, 200, 3]))
    assert "row 1 has the label 200" in refusal(tmp_path / "test_batch.bin")


@seeded(150)
@given(position=st.integers(-40, 220), change=st.integers(0, 255))
def test_a_cut_or_altered_pickle_ends_in_our_error_or_changes_one_value(tmp_path, position, change):
    pixels, labels = batch(0, rows=2)
    content = bytearray(python2_pickle(pixels, labels))
    content[position] ^= change
    (tmp_path / "test_batch").write_bytes(content if change else content[:position])
    try:
        found = read(tmp_path / "test_batch", **LABELED)
    except InputError as error:
        assert "test_batch" in str(error)
        return
    assert change
    assert (found.features != pixels).sum() + np.not_equal(found.columns["label"], labels).sum() <= 1
