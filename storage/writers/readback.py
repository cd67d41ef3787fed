"""Reads a result's arrays back from a table that we wrote."""

import codecs
import csv
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.result_columns import COLUMNS, INTEGER, gap_of
from tileknn.storage.writers.delimited import is_formula
from tileknn.storage.writers.export import SEPARATORS

_BLOCK_BYTES = 2**24


def read_back(
    files: Sequence[Location], suffix: str, kind: str, name: str, *, dtype: DTypeLike, k: int, raw_text: bool
) -> Array:
    """Reads the array `name` from a table's file or parts, with "", NaN, -1 or False for empty cells.
    With a `k` of 0, the neighbors are flat."""
    location, column = files[0], COLUMNS[name]
    dtype, search = np.dtype(dtype), kind == "search"
    separator = SEPARATORS.get(suffix)
    try:
        wanted = [str(column.heading)]
        if column.per == "class":
            with location.open() as stream:
                headings = _headings(stream, separator)
            wanted = [one for one in headings if one.startswith(f"{column.heading}_")] or wanted
        table = pa.concat_tables(_read(file, separator, ["rank"] * search + wanted) for file in files)
        columns = [_values(table[one], dtype, separator is not None and not raw_text) for one in wanted]
        values = np.column_stack(columns) if column.per == "class" else columns[0]
        if not search:
            return values
        ranks = _values(table["rank"], INTEGER, unguard=False)
        firsts = ranks <= 1
        if column.per != "neighbor":
            return values[firsts]
        if not k:
            return values[ranks > 0]
        neighbors = np.full((np.count_nonzero(firsts), k), gap_of(dtype), dtype)
        neighbors[np.cumsum(firsts) - 1, np.maximum(ranks, 1) - 1] = values
        return neighbors
    except (pa.ArrowException, KeyError, IndexError) as error:
        raise InputError(
            f"{location} does not hold {name} as tileknn writes it ({error}). Use a .zarr output, which "
            "keeps every array."
        ) from None


def _headings(stream: BinaryIO, separator: str | None) -> list[str]:
    if separator is None:
        return list(pq.read_schema(stream).names)
    return next(csv.reader(codecs.iterdecode(stream, "utf-8", "replace"), delimiter=separator), [])


def _read(file: Location, separator: str | None, columns: list[str]) -> pa.Table:
    with file.open() as stream:
        if separator is None:
            return pq.ParquetFile(stream, page_checksum_verification=True).read(columns).select(columns)
        return pyarrow.csv.read_csv(
            stream,
            pyarrow.csv.ReadOptions(block_size=_BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                include_columns=columns,
                column_types=dict.fromkeys(columns, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )


def _values(column: pa.ChunkedArray, dtype: np.dtype[Any], unguard: bool) -> Array:
    column = column.cast(pa.string() if dtype == TEXT else pa.from_numpy_dtype(dtype))
    if dtype == TEXT and unguard:
        rest = pc.utf8_slice_codeunits(column, 1)
        column = pc.if_else(pc.and_(pc.starts_with(column, "'"), is_formula(rest)), rest, column)
    return np.asarray(column.fill_null(gap_of(dtype)).to_numpy(), dtype)
