"""Every kind of compression gives the file's content, under any name, and damage is named."""

import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from tests.storage.readers import array_helpers
from tests.storage.readers.array_helpers import assert_rows, counting, idx_bytes
from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.content.compression import open_decompressed

CONTENT = b"".join(b"%d,%d\n" % (row, row * row) for row in range(3000))


def zipped(content, names=("folder/", "folder/a.csv", "__MACOSX/._a.csv")):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content if name.endswith("/a.csv") else b"")
    return packed.getvalue()


PACKERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
    "zip": zipped,
}


def read(path, content):
    path.write_bytes(content)
    with open_decompressed(Location.of(path)) as stream:
        return stream.read()


@pytest.mark.parametrize("name", ["a", "a.csv", "a.gz"])
@pytest.mark.parametrize("pack", [bytes, *PACKERS.values()], ids=["plain", *PACKERS])
def test_the_content_decides(tmp_path, pack, name):
    assert read(tmp_path / name, pack(CONTENT)) == CONTENT


@pytest.mark.parametrize("method", sorted(PACKERS.keys() - {"zip"}))
def test_joined_streams_are_one_file(tmp_path, method):
    assert read(tmp_path / "a", PACKERS[method](CONTENT[:99]) + PACKERS[method](CONTENT[99:])) == CONTENT


@pytest.mark.parametrize("method", PACKERS)
def test_damage_is_named(tmp_path, method):
    packed = PACKERS[method](CONTENT)
    for content in (packed[: len(packed) // 2], packed[:6] + b"\xff" * 200):
        with pytest.raises(InputError, match="a is cut off or damaged"):
            read(tmp_path / "a", content)


def test_a_zip_of_several_files_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds 2 files"):
        read(tmp_path / "a.zip", zipped(CONTENT, ["1/a.csv", "2/a.csv"]))


@pytest.mark.parametrize("method", PACKERS)
def test_arrays_are_read_through_every_kind(tmp_path, method):
    values, saved = counting(50, 3), io.BytesIO()
    np.save(saved, np.asfortranarray(values))
    for name, content in (("a.npy.z", saved.getvalue()), ("a-idx2-ubyte", idx_bytes(values))):
        (tmp_path / name).write_bytes(PACKERS[method](content))
        assert_rows(array_helpers.read(tmp_path / name, memory=500).features, values)
        (tmp_path / name).write_bytes(PACKERS[method](content[:-4]))
        assert "its header promises 50 × 3" in array_helpers.refusal_on_opening(tmp_path / name)


def test_text_that_starts_as_bzip2_does_is_text(tmp_path):
    assert read(tmp_path / "a.csv", b"BZh1,BZh2\n1,2\n") == b"BZh1,BZh2\n1,2\n"
    assert read(tmp_path / "empty.bz2", bz2.compress(b"")) == b""
