"""NumPy's .npz: a ZIP archive of .npy files, each streamed, compressed or not; or SciPy's sparse matrix."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.binary import MOST_DEFLATE_RATIO, BinaryArray, read_array
from tileknn.storage.readers.arrays.raw_array import Container, RawArray, describe_shape
from tileknn.storage.readers.arrays.sparse_array import (
    COMPRESSED_ARRAYS,
    CompressedArray,
    CoordinateArray,
    malformed,
    not_a_matrix,
)
from tileknn.storage.readers.content.compression import damaged, naming_damage
from tileknn.storage.readers.content.unread import SPARSE_BLOCKS
from tileknn.storage.readers.formats.npy import read_header, refuse_objects
from tileknn.storage.readers.source import Request
from tileknn.storage.rows import Array

_SPARSE_MEMBERS = {"data", "format", "shape"}  # What `scipy.sparse.save_npz` always writes.


class NpzArchive(Container):
    """The arrays of an .npz file."""

    def __init__(self, location: Location, request: Request) -> None:
        self.name, self._location = str(location), location
        with self._open() as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        self._matrix: RawArray | None = None  # It stands at the empty path, and labels may lie beside it.
        if self._members.keys() >= _SPARSE_MEMBERS:
            self._matrix, self.main = _sparse_matrix(self, location), ""

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        with self._location.open() as file, naming_damage(self.name):
            try:
                with zipfile.ZipFile(file) as archive:
                    yield archive
            # How zipfile meets an altered name or offset.
            except (UnicodeDecodeError, OverflowError) as error:
                raise damaged(self.name, str(error)) from None

    @contextmanager
    def _open_member(self, path: str) -> Iterator[IO[bytes]]:
        with self._open() as archive, archive.open(self._members[path]) as stream:
            yield stream

    def _header(self, path: str) -> BinaryArray:
        member, size = self._members[path], self._location.size()
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise damaged(self.name, f"'{path}' is compressed by a method that NumPy does not use")
        ratio = MOST_DEFLATE_RATIO if member.compress_type == zipfile.ZIP_DEFLATED else 1
        if not 0 <= member.header_offset < size or member.file_size > size * ratio:
            raise damaged(self.name, f"its directory claims more for '{path}' than the file holds")
        return read_header(f"{self.name}/{path}", partial(self._open_member, path))

    def small(self, path: str) -> Array:
        """The first few values of an array."""
        array = self._header(path)
        refuse_objects(array)
        with array.open() as stream:
            stream.seek(array.offset)
            return read_array(stream, (min(math.prod(array.shape), 8),), array.dtype, array.name)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: self._header(path).shape for path in self._members}

    def array(self, path: str) -> RawArray | None:
        if path not in self._members:
            return None if path else self._matrix
        array = self._header(path)
        refuse_objects(array)
        array.check_size(self._members[path].file_size)
        return array


def _sparse_matrix(archive: NpzArchive, location: Location) -> RawArray:
    name, stored = archive.name, next(iter(archive.small("format").tolist()), "")
    layout, shape = (
        stored.decode(errors="replace") if isinstance(stored, bytes) else stored,
        archive.small("shape"),
    )
    if layout in ("csr", "csc"):
        data, indices, indptr = map(archive.named, COMPRESSED_ARRAYS)
        return CompressedArray(name, shape, data, indices, indptr, by_column=layout == "csc")
    if layout == "coo" and archive.array("row") is not None:
        return CoordinateArray(name, shape, *map(archive.named, ("data", "row", "col")))
    if layout in ("bsr", "dia"):
        raise SPARSE_BLOCKS.refusal(location)
    if shape.size != 2:
        raise not_a_matrix(name, shape.size)
    raise malformed(name, f"it is {describe_shape(tuple(shape.ravel().tolist()))} in the format {layout!r}")
