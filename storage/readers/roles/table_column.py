"""One column of a table's file, as a role beside other rows."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa

from tileknn.errors import InputError
from tileknn.marks import in_quotes
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.readers.columns.source_columns import SourceColumns, as_position
from tileknn.storage.readers.files.paths import FilePart
from tileknn.storage.readers.formats import ARROW, JSON_LINES
from tileknn.storage.readers.formats.arrow_file import ArrowFile
from tileknn.storage.readers.formats.csv.dialect import find_dialect
from tileknn.storage.readers.formats.csv.reader import DelimitedLines
from tileknn.storage.readers.formats.json_lines import JsonLines
from tileknn.storage.readers.formats.parquet import open_file
from tileknn.storage.readers.source import Request
from tileknn.storage.readers.tables.arrow_table import index_last
from tileknn.storage.readers.tables.arrow_values import (
    as_text,
    class_labels,
    known_classes,
    plain_type,
    plain_values,
)
from tileknn.storage.readers.tables.records import Record
from tileknn.storage.readers.tables.text_file import HEAD_LINES, TextFile, read_head
from tileknn.storage.readers.tables.text_table import TextLines
from tileknn.storage.readers.values.numerals import PLAIN
from tileknn.storage.rows import Array

_PAGES_BYTES = 2**22  # What Arrow holds of a column: a page and a dictionary, stored and unpacked.


def _choose(columns: SourceColumns, reference: str, option: str) -> int:
    """The column that is named, or else the only one that is no index."""
    if reference:
        return columns.require(reference, option)
    named = [at for at in range(columns.count) if at not in columns.unfit]
    if len(named) != 1:
        example = f"{columns.source}/{columns.name(columns.count - 1)}"
        raise InputError(
            f"{columns.source} has {columns.count} columns, where one is needed. {columns.describe()} Say "
            f"which, as in `{option} {in_quotes(example)}`."
        )
    return named[0]


class _CellColumn(RawArray):
    """A column of a text table, whose rows are those that the table would have as a source."""

    dtype = np.dtype(object)
    untyped = True

    def __init__(self, lines: TextLines, reference: str, option: str) -> None:
        columns = SourceColumns(lines.text.name, lines.width, lines.names)
        self._lines, self.at = lines, _choose(columns, reference, option)
        self.name = f"{columns.source}/{columns.name(self.at)}"
        self.shape = (sum(1 for _ in self.records()),)

    def records(self) -> Iterator[Record]:
        for passage in self._lines.passages(2**18):
            for record in self._lines.records(passage.numbered_lines()):
                if fault := self._lines.fault(record):
                    raise InputError(f"{fault}. Mend the line.")
                yield record

    def place(self, row: int) -> str:
        return f"{self.name}, row {row} (counted from 0)"

    def batches(self, memory: int) -> Iterator[Array]:
        values = (record.cells[self.at] for record in self.records())
        while batch := list(islice(values, self.batch_rows(memory))):
            yield np.array(batch, object)


def open_delimited_column(text: TextFile, reference: str, role: str, request: Request) -> RawArray:
    """Open the column that `reference` names in a CSV file or a sheet, or else its only one."""
    head = text.first_lines()
    is_name = bool(reference) and as_position(reference) is None
    own = Request({role: reference} if is_name else {}, separator=text.separator or request.separator)
    dialect = find_dialect(text.name, head, replace(own, header=is_name or request.header))
    column = _CellColumn(lines := DelimitedLines(text, dialect, head), reference, request.option(role))
    if role == "target":
        column.notation = lines.notation(islice(column.records(), HEAD_LINES), [column.at], request) or PLAIN
    return column


class _TypedColumn(RawArray):
    """A column that has an Arrow type. Numbers and booleans keep it, and all else becomes text."""

    def __init__(self, table: str, schema: pa.Schema, reference: str, option: str) -> None:
        order, index_columns = index_last(schema)
        names = [schema.field(at).name for at in order]
        columns = SourceColumns(table, len(names) - index_columns, names)
        self._at = order[_choose(columns, reference, option)]
        self._field = schema.field(self._at)
        self.name, kind = f"{table}/{self._field.name}", plain_type(self._field.type)
        if pa.types.is_nested(kind):
            raise InputError(f"`{option}` takes one value a row, but {self.name} holds {kind}.")
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
        self._type = kind if is_number else pa.large_string()
        self.dtype = np.asarray(pa.array([], self._type)).dtype
        self._holds_classes = self._field.name in class_labels(schema) and option != "--keep"
        counts = [(len(values), values.null_count) for values in self._values(2**14)]
        self.shape, self.masked = (sum(rows for rows, _ in counts),), any(nulls for _, nulls in counts)

    @abstractmethod
    def _scan(self, rows: int) -> Iterator[pa.Array]: ...

    def _values(self, rows: int) -> Iterator[pa.Array]:
        return map(known_classes, self._scan(rows)) if self._holds_classes else self._scan(rows)

    def batches(self, memory: int) -> Iterator[Array]:
        gap = pa.scalar("" if self.dtype.hasobject else 0).cast(self._type)
        for values in self._values(self.batch_rows(memory - self.least_memory)):
            if self.dtype.hasobject:
                values = as_text(plain_values(values))
            filled = np.asarray(values.cast(self._type).fill_null(gap))
            yield np.ma.MaskedArray(filled, np.asarray(values.is_null())) if self.masked else filled


class _ParquetColumn(_TypedColumn):
    def __init__(self, location: Location, reference: str, option: str) -> None:
        self._location = location
        with open_file(self._location) as file:
            schema = file.schema_arrow
        super().__init__(str(location), schema, reference, option)
        self.held_bytes = min(_PAGES_BYTES, 4 * self.shape[0] * self.row_bytes)

    def _scan(self, rows: int) -> Iterator[pa.Array]:
        with open_file(self._location) as file:
            # Arrow reads all columns of a name, or none.
            name = self._field.name
            repeat = file.schema_arrow.get_all_field_indices(name).index(self._at)
            for batch in file.iter_batches(rows, columns=[name], use_threads=False):
                yield batch.column(batch.schema.get_all_field_indices(name)[repeat])


class _ArrowColumn(_TypedColumn):
    def __init__(self, file: ArrowFile, reference: str, option: str) -> None:
        self._file = file
        super().__init__(str(file.location), file.schema, reference, option)

    def _scan(self, rows: int) -> Iterator[pa.Array]:
        for (values,) in self._file.read([self._at]):
            self.held_bytes = max(self.held_bytes, 2 * values.get_total_buffer_size())
            yield from (values.slice(start, rows) for start in range(0, len(values), rows))


def open_column(part: FilePart, role: str, request: Request) -> RawArray:
    """Open the column that `part.inner` names, in a file of Parquet, Arrow or JSON Lines."""
    location, option = part.location, request.option(role)
    if part.format == JSON_LINES:
        text = TextFile(location, request)
        return _CellColumn(JsonLines(text, read_head(text, request.memory)[0]), part.inner, option)
    if part.format == ARROW:
        return _ArrowColumn(ArrowFile(location, request.memory), part.inner, option)
    return _ParquetColumn(location, part.inner, option)
