"""Reads a table that we wrote: as a result's arrays, or with the types that it has in Parquet."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from tileknn.storage.location import Location
from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.manifest import ExportManifest
from tileknn.storage.store.maps import holds_times, table_coordinates
from tileknn.storage.store.result_columns import COLUMNS, FLOAT, INTEGER, gap_of
from tileknn.storage.writers.delimited import is_formula
from tileknn.storage.writers.export import SEPARATORS
from tileknn.storage.writers.kept import kept_cells
from tileknn.storage.writers.sizes import shown_columns
from tileknn.storage.writers.table import as_cells

_BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class WrittenTable:
    """A result's table in a CSV, TSV or Parquet file, or in the parts of a folder."""

    files: Sequence[Location]
    suffix: str
    manifest: ExportManifest

    def batches(self) -> Iterator[pa.RecordBatch]:
        """All the lines, as a Parquet file would hold them."""
        for file in self.files:
            if self.suffix in SEPARATORS:
                yield from map(self._typed, self._read(file, self._headings()).to_batches())
            else:
                with file.open() as stream:
                    yield from _parquet(stream).iter_batches()

    def first_lines(self, count: int) -> pa.Table:
        """The first of those lines, for which little of the file is read."""
        with self.files[0].open() as stream:
            if self.suffix in SEPARATORS:
                text = self._read_text(io.BytesIO(_first_records(stream, 1 + count)), self._headings())
                return pa.table(self._typed(text))
            file = _parquet(stream)
            first = next(file.iter_batches(count), None) if count else None
            return file.schema_arrow.empty_table() if first is None else pa.table(first)

    def count_lines(self) -> int:
        return sum(len(self._read(file, ["rank"])) for file in self.files)

    def array(self, name: str) -> Array:
        """One of the result's arrays, with what a store would have for the empty cells."""
        dtype, k = np.dtype(self.manifest.dtypes[name]), self.manifest.k
        column, is_search = COLUMNS["proba" if name == "classes" else name], self.manifest.kind == "search"
        wanted = [str(column.heading)]
        if column.per == "class":
            wanted = [one for one in self._headings() if one.startswith(f"{column.heading}_")]
        if name == "classes":
            return self._values(pa.array([one.partition("_")[2] for one in wanted]), dtype, is_cell=False)
        table = pa.concat_tables(self._read(file, ["rank"] * is_search + wanted) for file in self.files)
        columns = [self._values(table[one], dtype) for one in wanted]
        if name == "prediction" and dtype.kind == "i":
            return np.where(table[wanted[0]].is_null(), self.manifest.no_label, columns[0])
        values = np.column_stack(columns) if column.per == "class" else columns[0]
        if not is_search:
            return values
        ranks = self._values(table["rank"], INTEGER)
        firsts = ranks <= 1
        if column.per != "neighbor":
            return values[firsts]
        if not k:  # The lists are flat.
            return values[ranks > 0]
        neighbors = np.full((np.count_nonzero(firsts), k), gap_of(dtype), dtype)
        neighbors[np.cumsum(firsts) - 1, np.maximum(ranks, 1) - 1] = values
        return neighbors

    def coordinates(self) -> dict[str, Array]:
        """The coordinates of its map that the table shows, each with its own axes, and the grid mapping."""
        record, is_search = self.manifest.map, self.manifest.kind == "search"
        assert record is not None
        names = [name for name in table_coordinates(record) if name in record["coordinates"]]
        table = pa.concat_tables(self._read(file, ["rank"] * is_search + names) for file in self.files)
        firsts = self._values(table["rank"], INTEGER) <= 1 if is_search else slice(None)
        found = {}
        for name in names:
            values, own = (
                self._coordinate(table[name], name)[firsts],
                record["coordinates"][name]["dimensions"],
            )
            line = tuple(slice(None) if axis in own else 0 for axis in record["dimensions"])
            found[name] = values.reshape(record["shape"])[line].astype(self.manifest.dtypes[name])
        # Only its attributes mean anything, and the manifest has those.
        mapping = record["attributes"].get("grid_mapping", "").partition(":")[0]
        return found | ({mapping: np.array(0)} if mapping else {})

    def _coordinate(self, column: Any, name: str) -> Array:
        assert self.manifest.map is not None
        if holds_times(self.manifest.map, name):
            return np.asarray(column.cast(pa.timestamp("ns")).to_numpy(zero_copy_only=False))
        return self._values(column, np.dtype(self.manifest.dtypes.get(name, INTEGER)))

    def _headings(self) -> list[str]:
        with self.files[0].open() as stream:
            if self.suffix not in SEPARATORS:
                return list(pq.read_schema(stream).names)
            return list(self._read_text(io.BytesIO(_first_records(stream, 1)), []).column_names)

    def _read(self, file: Location, headings: list[str]) -> pa.Table:
        with file.open() as stream:
            if self.suffix in SEPARATORS:
                return self._read_text(stream, headings)
            return _parquet(stream).read(headings).select(headings)

    def _read_text(self, stream: BinaryIO, headings: list[str]) -> pa.Table:
        return pyarrow.csv.read_csv(
            stream,
            pyarrow.csv.ReadOptions(block_size=_BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=SEPARATORS[self.suffix], newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                include_columns=headings,
                column_types=dict.fromkeys(headings, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )

    def _typed(self, text: pa.RecordBatch | pa.Table) -> pa.RecordBatch:
        """Give the columns of a text file their types, and tell empty text from an empty cell."""
        dtypes, columns = self.manifest.dtypes, shown_columns(self.manifest, self.manifest.dtypes)
        columns = {name: column for name, column in columns.items() if column.per != "class"}
        arrays = {
            name: self._values(text[one.heading], np.dtype(dtypes[name])) for name, one in columns.items()
        }
        own, kept = {}, {one["name"]: one["type"] for one in self.manifest.kept}
        for name, column in columns.items():
            is_empty = None if column.is_empty is None else column.is_empty(arrays)
            is_empty = np.asarray(text["rank"].is_null()) if column.per == "neighbor" else is_empty
            own[column.heading] = as_cells(arrays[name], is_empty)
        cells, names = {}, self._values(pa.array(text.column_names), TEXT)
        for name, column in zip(names, text.columns, strict=True):
            if name in kept:
                cells[name] = kept_cells(self._values(column, TEXT), kept[name])
            elif name in table_coordinates(self.manifest.map):
                cells[name] = as_cells(self._coordinate(column, name), None)
            elif name in own:
                cells[name] = own[name]
            else:  # The rows' numbers, the ranks, or a class's shares.
                numbers = self._values(column, INTEGER if name in ("id", "rank") else FLOAT)
                cells[name] = as_cells(numbers, np.asarray(column.is_null()))
        return pa.RecordBatch.from_pydict(cells)

    def _values(self, column: Any, dtype: np.dtype[Any], *, is_cell: bool = True) -> Array:
        """A column as NumPy holds it. Whole cells lose the apostrophes that guard them from spreadsheets."""
        column = column.cast(pa.string() if dtype == TEXT else pa.from_numpy_dtype(dtype))
        if dtype == TEXT and is_cell and self.suffix in SEPARATORS and not self.manifest.raw_text:
            rest = pc.utf8_slice_codeunits(column, 1)
            column = pc.if_else(pc.and_(pc.starts_with(column, "'"), is_formula(rest)), rest, column)
        if column.null_count:  # Arrow refuses -1 for an unsigned coordinate, even with nothing to fill.
            column = column.fill_null(gap_of(dtype))
        return np.asarray(column.to_numpy(zero_copy_only=False), dtype)


def _parquet(stream: BinaryIO) -> pq.ParquetFile:
    return pq.ParquetFile(stream, page_checksum_verification=True, pre_buffer=False)


def _first_records(stream: BinaryIO, count: int) -> bytes:
    """The first records of a text table. One goes on over the end of a line while a quote is open."""
    lines, quotes = [], 0
    while count and (line := stream.readline()):
        lines.append(line)
        quotes += line.count(b'"')
        count -= quotes % 2 == 0
    return b"".join(lines)
