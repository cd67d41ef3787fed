"""One column of a table's file, as a role beside other rows."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing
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
from tileknn.storage.readers.formats import ARROW, JSON_LINES, PARQUET, InputFormat
from tileknn.storage.readers.formats.arrow_file import ArrowFile
from tileknn.storage.readers.formats.csv.dialect import find_dialect
from tileknn.storage.readers.formats.json_lines import JsonLines
from tileknn.storage.readers.formats.parquet import open_file
from tileknn.storage.readers.source import Request
from tileknn.storage.readers.tables.arrow_table import index_last
from tileknn.storage.readers.tables.arrow_values import as_text, plain_values
from tileknn.storage.readers.tables.first_lines import read_head
from tileknn.storage.readers.tables.text_file import Record, TextFile, split_records
from tileknn.storage.readers.values.numerals import PLAIN, find_notation
from tileknn.storage.rows import Array

_HEAD_LINES = 200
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
    _at: int

    @abstractmethod
    def _records(self) -> Iterator[Record]: ...

    def place(self, row: int) -> str:
        return f"{self.name}, row {row} (counted from 0)"

    def batches(self, memory: int) -> Iterator[Array]:
        values = (record.cells[self._at] for record in self._records())
        while batch := list(islice(values, self.batch_rows(memory))):
            yield np.array(batch, object)


class DelimitedColumn(_CellColumn):
    """A column of a CSV file or a sheet."""

    def __init__(self, text: TextFile, reference: str, role: str, request: Request) -> None:
        self._text, table = text, text.name
        with closing(self._text.lines()) as lines:
            head = list(islice(lines, _HEAD_LINES))
        is_name = bool(reference) and as_position(reference) is None
        own = Request({role: reference} if is_name else {}, separator=text.separator or request.separator)
        if (dialect := find_dialect(table, head, replace(own, header=is_name or request.header))) is None:
            raise InputError(f"{table} is empty. Check the step that wrote it.")
        columns = SourceColumns(table, dialect.width, dialect.names)
        self._dialect, self._at = dialect, _choose(columns, reference, request.option(role))
        self.name = f"{table}/{columns.name(self._at)}"
        if role == "target":
            cells = ((row.line, row.cells[self._at]) for row in islice(self._records(), _HEAD_LINES))
            self.notation = text.notation or find_notation(table, cells, dialect.separator, request) or PLAIN
        self.shape = (sum(1 for _ in self._records()),)

    def _records(self) -> Iterator[Record]:
        dialect, skipped = self._dialect, self._dialect.skipped_lines
        with closing(self._text.lines()) as lines:
            start = sum(map(len, islice(lines, skipped)))
        for passage in self._text.passages(2**18, dialect.separator, dialect.padded, start, skipped + 1):
            for record in split_records(passage.numbered_lines(), dialect.separator, dialect.padded):
                if dialect.cells > 1 and not any(map(str.strip, record.cells)):
                    continue
                if not dialect.width <= len(record.cells) <= dialect.cells:
                    raise InputError(
                        f"{self._text.location}, line {record.line} has {len(record.cells)} cells where the "
                        f"other rows have {dialect.width}. Mend the row."
                    )
                yield record


class _JsonColumn(_CellColumn):
    def __init__(self, location: Location, reference: str, role: str, request: Request) -> None:
        text = TextFile(location, request)
        self._json = JsonLines(text, read_head(text, request.memory)[0])
        columns = SourceColumns(str(location), self._json.width, self._json.names)
        self._at = _choose(columns, reference, request.option(role))
        self.name, self.shape = f"{location}/{columns.name(self._at)}", (sum(1 for _ in self._records()),)

    def _records(self) -> Iterator[Record]:
        for passage in self._json.passages(2**18):
            for record in self._json.records(passage.numbered_lines()):
                if fault := self._json.fault(record):
                    raise InputError(f"{fault}. Mend the line.")
                yield record


class _TypedColumn(RawArray):
    """A column that has an Arrow type. Numbers and booleans keep it, and all else becomes text."""

    def __init__(self, table: str, schema: pa.Schema, reference: str, option: str) -> None:
        order, index_columns = index_last(schema)
        names = [schema.field(at).name for at in order]
        columns = SourceColumns(table, len(names) - index_columns, names)
        self._at = order[_choose(columns, reference, option)]
        self._field = schema.field(self._at)
        self.name, kind = f"{table}/{self._field.name}", self._field.type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        if pa.types.is_nested(kind):
            raise InputError(f"`{option}` takes one value a row, but {self.name} holds {kind}.")
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
        self._type = kind if is_number else pa.large_string()
        self.dtype = np.asarray(pa.array([], self._type)).dtype
        counts = [(len(values), values.null_count) for values in self._scan(2**14)]
        self.shape, self.masked = (sum(rows for rows, _ in counts),), any(nulls for _, nulls in counts)

    @abstractmethod
    def _scan(self, rows: int) -> Iterator[pa.Array]: ...

    def batches(self, memory: int) -> Iterator[Array]:
        gap = pa.scalar("" if self.dtype.hasobject else 0).cast(self._type)
        for values in self._scan(self.batch_rows(memory - self.least_memory)):
            if self.dtype.hasobject:
                values = as_text(plain_values(values))
            filled = np.asarray(values.cast(self._type).fill_null(gap))
            yield np.ma.MaskedArray(filled, np.asarray(values.is_null())) if self.masked else filled


class _ParquetColumn(_TypedColumn):
    def __init__(self, location: Location, reference: str, role: str, request: Request) -> None:
        self._location = location
        with open_file(self._location) as file:
            schema = file.schema_arrow
        super().__init__(str(location), schema, reference, request.option(role))

    def _scan(self, rows: int) -> Iterator[pa.Array]:
        with open_file(self._location) as file:
            # Arrow reads all columns of a name, or none.
            name = self._field.name
            repeat = file.schema_arrow.get_all_field_indices(name).index(self._at)
            for batch in file.iter_batches(rows, columns=[name], use_threads=False):
                yield batch.column(batch.schema.get_all_field_indices(name)[repeat])

    @property
    def least_memory(self) -> int:
        return super().least_memory + min(_PAGES_BYTES, 4 * self.shape[0] * self.row_bytes)


class _ArrowColumn(_TypedColumn):
    def __init__(self, location: Location, reference: str, role: str, request: Request) -> None:
        self._file, self._held_bytes = ArrowFile(location, request.memory), 0
        super().__init__(str(location), self._file.schema, reference, request.option(role))

    def _scan(self, rows: int) -> Iterator[pa.Array]:
        for (values,) in self._file.read([self._at]):
            self._held_bytes = max(self._held_bytes, 2 * values.get_total_buffer_size())
            yield from (values.slice(start, rows) for start in range(0, len(values), rows))

    @property
    def least_memory(self) -> int:
        return super().least_memory + self._held_bytes


def open_column(part: FilePart, role: str, request: Request) -> RawArray:
    """The column that `part.inner` names, in a table that has no separator."""
    column: dict[InputFormat, Callable[..., RawArray]] = {
        PARQUET: _ParquetColumn,
        ARROW: _ArrowColumn,
        JSON_LINES: _JsonColumn,
    }
    return column[part.format](part.location, part.inner, role, request)
