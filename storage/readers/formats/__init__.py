"""The input formats, and which of them a file is in. A new one is a row here and a module beside this."""

import importlib
import re
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from tileknn.storage.location import Location
from tileknn.storage.readers.content.compression import decompressed
from tileknn.storage.readers.content.unread import refuse_unread_binary
from tileknn.storage.readers.source import Request


@dataclass(frozen=True)
class InputFormat:
    """A kind of input file: how it is known, and what opens it."""

    title: str
    opener: str  # `module.name` in this package. It gives a Container, or for a table a Source.
    names: str = "(?!)"  # A pattern for the end of the file's name, in lower case.
    magic: bytes = b"(?!)"  # A pattern for the start of its content, decompressed if need be.
    holds_arrays: bool = True

    def open(self, location: Location, request: Request, *sheet: str) -> Any:
        # Imported only now: the libraries behind the readers take a second or more to load.
        module, _, function = self.opener.rpartition(".")
        return getattr(importlib.import_module(f"{__name__}.{module}"), function)(location, request, *sheet)


_table = partial(InputFormat, holds_arrays=False)
ZARR = InputFormat("Zarr", "zarr.ZarrHierarchy")
STORED = _table("tileknn", "")  # Opened as soon as it is listed.
DELIMITED = _table("text", "csv.reader.open_delimited", r"\.(csv|tsv|txt)(\.\w+)?")
JSON_LINES = _table(
    "JSON Lines", "json_lines.open_json_lines", r"\.(jsonl|ndjson|json)(\.(gz|bz2|xz|zst|lz4|zip))?"
)
WORKBOOK = _table("Excel", "workbook.open_workbook", r"\.xls[xm]")
PARQUET = _table("Parquet", "parquet.ParquetSource", r"\.(parquet|parq|pq)", b"PAR1")
ARROW = _table(
    "Arrow", "arrow_file.ArrowSource", r"\.(arrows?|feather|ipc)", rb"ARROW1|\xff{4}.{3}\x00.\x00{3}"
)
HDF5 = InputFormat("HDF5", "hdf5.Hdf5File", r"\.(h5|hdf5|h5ad)", b"\x89HDF\r\n\x1a\n")
CIFAR = InputFormat(
    "CIFAR-10",
    "cifar.open_cifar",
    r"^(data_batch_\d+|test_batch)(\.bin)?|^batches\.meta(\.txt)?",
    b"\x80[\x02-\x05]",
)
_FILE_FORMATS = (
    InputFormat(".npy", "numpy_files.open_npy", r"\.npy(\.gz)?", b"\x93NUMPY"),
    InputFormat(".npz", "numpy_files.NpzArchive", r"\.npz", rb"PK\x03\x04.{26}[^\x00]*\.npy"),
    InputFormat(
        "IDX", "benchmarks.open_idx", r"[-.]idx\d*(-\w+)?(\.gz)?", b"\0\0[\x08\x09\x0b-\x0e][\x01-\x08]"
    ),
    HDF5,
    InputFormat("vector", "benchmarks.open_vectors", r"\.([fib]vecs|(f|u8|i8)bin)"),
    InputFormat("safetensors", "safetensors.SafetensorsFile", r"\.safetensors", rb'.{4}\x00{4}\{"'),
    PARQUET,
    ARROW,
    JSON_LINES,
    WORKBOOK,
    CIFAR,
    DELIMITED,
)
_HEAD_BYTES = 2**10


def format_by_name(location: Location) -> InputFormat | None:
    name = location.name.lower()
    return next((one for one in _FILE_FORMATS if re.search(f"(?:{one.names})$", name)), None)


def file_format(location: Location) -> InputFormat:
    """The format that the file's name says, or else its content. Any other file is taken for text."""
    if named := format_by_name(location):
        return named
    with location.open() as file:
        if stored := _by_content(file, location):
            return stored
        with decompressed(file, str(location)) as stream:
            return _by_content(stream, location) or DELIMITED


def _by_content(stream: IO[bytes], location: Location) -> InputFormat | None:
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    refuse_unread_binary(location, head)
    return next((one for one in _FILE_FORMATS if re.match(one.magic, head, re.DOTALL)), None)
