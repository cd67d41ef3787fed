"""A file's content, whether or not it is compressed, and the error for a file that is damaged."""

import errno
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import filetype

from tileknn.errors import InputError, TileknnError
from tileknn.storage.location import Location

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

# From the name that `filetype` gives each kind to fsspec's.
_METHODS = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zst": "zstd", "lz4": "lz4", "zip": "zip"}
DAMAGE = (EOFError, OSError, RuntimeError, zlib.error, lzma.LZMAError, ZstdError, zipfile.BadZipFile)
_BZIP2 = re.compile(rb"BZh[1-9](1A|\x17r)")  # `filetype` looks only at the letters, as which text may start.
_NOT_DATA = re.compile(r"/$|^__MACOSX/|\.DS_Store$")


@contextmanager
def open_decompressed(location: Location) -> Iterator[IO[bytes]]:
    """Open the file's content as a binary stream. Damage that a read meets is raised as an InputError."""
    with location.open() as file, decompressed(file, str(location)) as stream:
        yield stream


@contextmanager
def decompressed(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """Unpack a file that is already open, so that the caller can follow the position in it."""
    method = compression_of(file)
    if method is None:
        yield file
        return
    from fsspec.compression import compr

    with naming_damage(name):
        options = {"filename": _only_member(file, name)} if method == "zip" else {}
        with compr[method](file, mode="rb", **options) as stream:
            yield stream


def compression_of(file: IO[bytes]) -> str | None:
    """fsspec's name for the method that the file is compressed by, if any."""
    kind = filetype.archive_match(file)
    if kind and kind.extension == "bz2" and not _BZIP2.match(filetype.utils.get_bytes(file)):
        return None
    return _METHODS.get(kind.extension) if kind else None


def _only_member(file: IO[bytes], name: str) -> str:
    """The name of a ZIP archive's one file. fsspec would read the first of several without a word."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.namelist() if not _NOT_DATA.search(member)]
            if "[Content_Types].xml" in members or "content.xml" in members:
                raise InputError(f"{name} is a workbook or a document. Save it as .xlsx or as CSV.")
            if len(members) != 1:
                raise InputError(f"{name} holds {len(members)} files. Unpack it, and name those to read.")
            archive.open(members[0]).close()
    except (RuntimeError, UnicodeError) as error:  # A password, or a method that Python lacks.
        raise InputError(f"{name} cannot be unpacked here ({error}). Unpack it first.") from None
    return members[0]


@contextmanager
def naming_damage(name: str, errors: tuple[type[Exception], ...] = DAMAGE, kind: str = "") -> Iterator[None]:
    """Raise what a decompressor, or the parser of this `kind` of file, says of its input as our own error."""
    try:
        yield
    except errors as error:
        # Arrow's kind of MemoryError does not pass: it comes of a length in a damaged file.
        if isinstance(error, TileknnError) or type(error) is MemoryError or _is_passing(error):
            raise
        cause = str(error).strip() or "it ends early"
        raise damaged(name, f"it is no {kind} that can be read ({cause})" if kind else cause) from None


def _is_passing(error: Exception) -> bool:
    """Whether the disk or the network failed, and not the file. Parsers raise OSError too, but without a
    number, or with the one for a seek to where a damaged file points."""
    number = getattr(error, "errno", None)
    return isinstance(error, ConnectionError | TimeoutError) or number not in (None, errno.EINVAL)


def damaged(name: str, fault: str) -> InputError:
    return InputError(f"{name} is cut off or damaged: {fault}. Copy or make the file again.")
