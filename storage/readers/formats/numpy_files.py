"""NumPy's .npy, and .npz: a ZIP archive of those, or SciPy's sparse matrix. Nothing is ever unpickled."""

import io
import math
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO

from numpy.lib import format as npy_format

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.binary import MOST_DEFLATE_RATIO, BinaryArray, Opener, read_array
from tileknn.storage.readers.arrays.raw_array import Container, RawArray, SingleArray
from tileknn.storage.readers.arrays.sparse_array import (
    COMPRESSED_ARRAYS,
    CompressedArray,
    CoordinateArray,
    malformed,
)
from tileknn.storage.readers.content.compression import DAMAGE, damaged, naming_damage, open_decompressed
from tileknn.storage.readers.content.unread import SPARSE_BLOCKS
from tileknn.storage.readers.source import Request
from tileknn.storage.rows import Array

_VERSIONS = ((1, 0), (2, 0), (3, 0))
_HEADER_BYTES = 2**14  # NumPy itself refuses a header of over 10,000.
_ZIP_DAMAGE = (*DAMAGE, UnicodeDecodeError, OverflowError)  # These two come of an altered name or offset.
_SPARSE_MEMBERS = {"data", "format", "shape"}  # What `scipy.sparse.save_npz` always writes.


def open_npy(location: Location, request: Request) -> Container:
    array = _without_objects(_read_header(str(location), partial(open_decompressed, location)))
    array.check_file(location)
    return SingleArray(array)


def _read_header(name: str, opener: Opener) -> BinaryArray:
    with opener() as stream:
        head = io.BytesIO(stream.read(_HEADER_BYTES))
    magic, version = head.getvalue()[:6], tuple(head.getvalue()[6:8])
    if magic == npy_format.MAGIC_PREFIX and len(version) == 2 and version not in _VERSIONS:
        raise InputError(
            f"{name} has version {version[0]}.{version[1]} of the .npy format, and tileknn reads 1.0 to "
            "3.0. Unless it is damaged, save it with `numpy.lib.format.write_array(file, array, (2, 0))`."
        )
    with suppress(Exception):  # The header is Python source, and its parser has many exceptions.
        # NumPy warns of the headers that Python 2 wrote, and reads them well.
        with warnings.catch_warnings(action="ignore"):
            major, _ = npy_format.read_magic(head)
            read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
            shape, fortran_order, dtype = read(head)
        if min(shape, default=0) >= 0 and dtype.itemsize and not dtype.subdtype:
            return BinaryArray(name, shape, dtype, opener, head.tell(), fortran_order)
    raise damaged(name, "it has no valid .npy header")


def _without_objects(array: BinaryArray) -> BinaryArray:
    if array.dtype.hasobject:
        raise InputError(
            f"{array.name} holds pickled Python objects, and loading those could run code. Save it again "
            "as numbers or as text, such as with `array.astype(str)`."
        )
    return array


class NpzArchive(Container):
    """The arrays of an .npz file."""

    def __init__(self, location: Location, request: Request) -> None:
        super().__init__(str(location))
        self._location = location
        with self._open() as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        if self._members.keys() >= _SPARSE_MEMBERS:  # Labels may lie beside the matrix.
            self.arrays, self.main = {"": self._sparse_matrix()}, ""

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        with (
            self._location.open() as file,
            naming_damage(self.name, _ZIP_DAMAGE),
            zipfile.ZipFile(file) as archive,
        ):
            yield archive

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
        return _read_header(f"{self.name}/{path}", partial(self._open_member, path))

    def _first_values(self, path: str) -> Array:
        array = _without_objects(self._header(path))
        with array.open() as stream:
            stream.seek(array.offset)
            return read_array(stream, (min(math.prod(array.shape), 8),), array.dtype, array.name)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: self._header(path).shape for path in self._members}

    def array(self, path: str) -> RawArray | None:
        if path not in self._members:
            return super().array(path)
        array = _without_objects(self._header(path))
        array.check_size(self._members[path].file_size)
        return array

    def _sparse_matrix(self) -> RawArray:
        name, shape = self.name, self._first_values("shape")
        stored = next(iter(self._first_values("format").tolist()), "")
        layout = stored.decode(errors="replace") if isinstance(stored, bytes) else stored
        if layout in ("csr", "csc"):
            data, indices, indptr = map(self.named, COMPRESSED_ARRAYS)
            return CompressedArray(name, shape, data, indices, indptr, by_column=layout == "csc")
        if layout == "coo" and "row" in self._members:
            return CoordinateArray(name, shape, *map(self.named, ("data", "row", "col")))
        if layout in ("bsr", "dia"):
            raise SPARSE_BLOCKS.refusal(self._location)
        raise malformed(name, f"it has {shape.size} dimensions, in the format {layout!r}")
