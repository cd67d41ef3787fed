"""CSV, TSV and their kin."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tileknn.errors import InputError
from tileknn.marks import in_quotes
from tileknn.storage.location import Location
from tileknn.storage.readers.content.unread import refuse_unread_text
from tileknn.storage.readers.formats.csv.dialect import Dialect, find_dialect
from tileknn.storage.readers.formats.json_lines import JsonTable, looks_like_json
from tileknn.storage.readers.source import Batch, Request, Source
from tileknn.storage.readers.tables.records import (
    Passage,
    Record,
    has_stray_quotes,
    is_row_a_line,
    split_records,
)
from tileknn.storage.readers.tables.text_file import TextFile, read_head
from tileknn.storage.readers.tables.text_table import TextTable
from tileknn.storage.readers.values.numerals import MISSING_WORDS, PLAIN, Notation, find_notation
from tileknn.storage.rows import Array

_ARROW_NULLS = sorted({spelling for word in MISSING_WORDS for spelling in (word, word.upper(), word.title())})
_NO_DECIMAL_MARK = "\x01"  # So that Arrow takes only whole numbers, until the file has shown its mark.


def open_delimited(location: Location, request: Request) -> Source:
    return delimited_table(TextFile(location, request), request)


def delimited_table(text: TextFile, request: Request) -> Source:
    """Open a text table as a source, once its first lines have shown how it is written."""
    request = replace(request, separator=text.separator or request.separator)
    head, whole_bytes = read_head(text, request.memory)
    if request.separator is None and looks_like_json(head):
        return JsonTable(text, request, head, whole_bytes)
    refuse_unread_text(text.location, head)
    try:
        dialect = find_dialect(text.name, head, request)
    except InputError:
        unnamed = {name: value for name, value in request.usual.items() if getattr(request, name) is None}
        dialect = find_dialect(text.name, head, request := replace(request, **unnamed))
    lines = DelimitedLines(text, dialect, head)
    assert dialect is not None
    return _Delimited(lines, request, head, dialect.sample, whole_bytes)


class DelimitedLines:
    """The lines of a delimited file as cells, without its titles, its header and its empty lines."""

    def __init__(self, text: TextFile, dialect: Dialect | None, head: Sequence[bytes]) -> None:
        if dialect is None or not dialect.width:
            raise InputError(f"{text.name} is empty. Check the step that wrote it.")
        self.dialect = replace(dialect, sample=[])  # A wide table's first rows are too large to keep.
        self.text, self.start = text, sum(map(len, head[: dialect.skipped_lines]))
        self.names, self.width, self.cells = dialect.names, dialect.width, dialect.cells
        self.first_empty_line: int | None = None  # The first that holds separators and nothing else.
        self.counts_empty_lines = False  # Whether those above the last row are rows too.

    @cached_property
    def _last_filled_line(self) -> int:
        blanks, line, content = f'{self.dialect.separator}"\r\n\t '.encode(), 0, b""
        for passage in self.passages(2**20):
            if filled := passage.content.rstrip(blanks):
                line, content = passage.line, filled
        return line + len(content.splitlines()) - 1

    def passages(self, size: int) -> Iterator[Passage]:
        dialect, line = self.dialect, self.dialect.skipped_lines + 1
        return self.text.passages(size, dialect.separator, dialect.padded, self.start, line)

    def records(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[Record]:
        for record in split_records(lines, self.dialect.separator, self.dialect.padded):
            if any(map(str.strip, record.cells)) or self.cells == 1:
                yield record
            elif self.counts_empty_lines and record.line < self._last_filled_line:
                yield record._replace(cells=[""] * self.cells)
            else:
                self.first_empty_line = self.first_empty_line or record.line

    def fault(self, record: Record) -> str | None:
        dialect, cells = self.dialect, record.cells
        if dialect.width <= len(cells) <= dialect.cells and not "".join(cells[dialect.width :]).strip():
            return None
        whose = "the other rows have" if dialect.names is None else "the header has"
        counts = f"{len(cells)} cell{'s' * (len(cells) > 1)} where {whose} {dialect.width}"
        separator = f"`--separator {in_quotes(dialect.separator)}`"
        return f"{self.text.name}, line {record.line} ({counts}, with {separator})"

    def notation(self, rows: Iterable[Record], columns: Sequence[int], request: Request) -> Notation | None:
        """How these columns write their numbers. None if no decimal mark shows it."""
        whole = (record for record in rows if len(record.cells) >= self.width)
        cells = ((record.line, record.cells[at]) for record in whole for at in columns if at < self.width)
        return self.text.notation or find_notation(self.text.name, cells, self.dialect.separator, request)


class _Delimited(TextTable):
    """The rows of a delimited file."""

    lines: DelimitedLines

    def __init__(
        self, lines: DelimitedLines, request: Request, head: list[bytes], rows: list[Record], size: float
    ) -> None:
        self.dialect = dialect = lines.dialect
        super().__init__(lines, request, head, rows, size)
        self.warnings = dialect.warnings + self.warnings
        # Spreadsheets leave lines of only separators, but so does pandas for a row of NaN. Where rows are
        # known by their positions, to pass over one would shift the later ones.
        roles = self.layout.roles
        needs_outcome = any(role in roles and request.requires(role) for role in ("label", "target"))
        lines.counts_empty_lines = "id" not in roles and not needs_outcome
        is_plain = dialect.separator in ", " or not self.numeric
        self.notation = lines.notation(rows, self.numeric, request) or (PLAIN if is_plain else None)
        self.began_undecided = self.notation is None

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        yield from super().batches()
        if (line := self.lines.first_empty_line) and self.request.like and "id" not in self.layout.roles:
            self.warn(
                f"{self.name}: lines with only separators, such as line {line}, are not counted as rows."
            )

    def count_rows(self) -> int:
        return sum(
            passage.lines
            if is_row_a_line(passage.content, self.dialect.separator)
            else sum(1 for _ in self.lines.records(passage.numbered_lines()))
            for passage in self.lines.passages(2**20)
        )

    def _finish(self, passage: Passage, parsed: tuple[Batch, Array] | None) -> Iterator[Batch]:
        if parsed is None and self.began_undecided:
            # Only whole numbers at first. The first passage with a decimal mark decides, in file order.
            rows = self.lines.records(passage.numbered_lines())
            self.notation = self.notation or self.lines.notation(rows, self.numeric, self.request)
            parsed = self._parse_passage(passage)
        return super()._finish(passage, parsed)

    def _read_passage(self, passage: Passage, types: dict[str, pa.DataType]) -> pa.Table | None:
        dialect, content = self.dialect, passage.content
        # Arrow would take each space of a run as a separator, and a quote after padding as text.
        if dialect.separator == " ":
            if content.startswith(b" ") or any(gap in content for gap in (b"  ", b"\t", b"\n ", b"\r ")):
                return None
            if has_stray_quotes(content):
                return None
        elif dialect.padded and b'"' in content:
            return None
        types = types | {str(at): pa.null() for at in range(dialect.width, dialect.cells)}
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=len(content) + 1,
                    column_names=[str(at) for at in range(dialect.cells)],
                ),
                pyarrow.csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=b'"' in content),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=_ARROW_NULLS if dialect.width == dialect.cells else [""],
                    decimal_point=self.notation.decimal if self.notation else _NO_DECIMAL_MARK,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if dialect.padded:
            for at, name in enumerate(table.column_names):
                if pa.types.is_string(types[name]):
                    table = table.set_column(at, name, pc.utf8_ltrim(table[name], " "))
        return table.drop_columns(list(map(str, range(dialect.width, dialect.cells)))) if table else None
