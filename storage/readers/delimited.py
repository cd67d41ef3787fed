"""CSV, TSV and their kin.

Arrow parses whole blocks on several threads. The few lines that it cannot take, or that may be bad
rows, are read again one at a time, which gives each fault its line and column.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tileknn.errors import InputError
from tileknn.storage.limits import MAX_EXACT_INTEGER, MAX_FEATURES, MAX_LINE_BYTES
from tileknn.storage.location import Location
from tileknn.storage.readers import faults
from tileknn.storage.readers.ahead import map_ahead
from tileknn.storage.readers.selection import Columns, select_columns
from tileknn.storage.readers.dialect import Dialect, Record, find_dialect, split_records
from tileknn.storage.readers.numerals import MISSING_WORDS, Notation, find_notation, is_number, is_text
from tileknn.storage.readers.source import BadRow, Batch, Layout, Request, Source
from tileknn.storage.readers.text import Block, Text, line_too_long
from tileknn.storage.rows import Array

_FLOAT = np.dtype(np.float64)
_DECIMALS = {".": ".", "point": ".", ",": ",", "comma": ","}
_HEAD_LINES, _HEAD_BYTES = 200, 2**17
_ARROW_COLUMNS = 10_000  # Past this, what Arrow spends on each column outweighs its speed.
_COLUMN_BYTES = 400  # A column's name and its cells in the first lines, as Python objects.
_ARROW_NULLS = sorted({spelling for word in MISSING_WORDS for spelling in (word, word.upper(), word.title())})


def open_delimited(location: Location, request: Request) -> Source:
    text = Text(location, request.encoding)
    head, whole_bytes = _read_head(text, request.memory)
    dialect = find_dialect(str(location), head, request)
    if dialect and dialect.width:
        return _Delimited(text, dialect, request, head, whole_bytes)
    if request.like is None:
        raise InputError(f"{location} is empty. Check the step that wrote it.")
    return _Empty(str(location), request.like, request)


def _read_head(text: Text, memory: int) -> tuple[list[bytes], float]:
    """The first lines, and an estimate of the whole text's size in bytes."""
    lines: list[bytes] = []
    seen, rest, filled, size = 0, b"", 0, 0
    with closing(text.pieces()) as pieces:
        for piece in pieces:
            seen += len(piece)
            *complete, rest = (rest + piece).splitlines(keepends=True) or [b""]
            for line in complete:
                _check_width(text.location, line, len(lines) + 1, memory)
                lines.append(line)
                filled, size = filled + bool(line.strip(b"\r\n\t ,;")), size + len(line)
                if filled >= _HEAD_LINES or size > _HEAD_BYTES * (
                    1 if filled > 8 else 8 if filled > 2 else 256
                ):
                    return lines, seen * text.location.size() / max(1, text.stored_bytes_read)
            if len(rest) > MAX_LINE_BYTES:
                raise line_too_long(text.location, len(lines) + 1)
    _check_width(text.location, rest, len(lines) + 1, memory)
    return [*lines, rest], seen


def _check_width(location: Location, line: bytes, number: int, memory: int) -> None:
    if len(line) > MAX_LINE_BYTES:
        raise line_too_long(location, number)
    cells = 1 + max(map(line.count, b",;\t| ")) if len(line) > _ARROW_COLUMNS else 0
    if cells > MAX_FEATURES + _ARROW_COLUMNS:
        raise InputError(
            f"{location}, line {number} has {cells:,} columns, and the limit is {MAX_FEATURES:,} features."
        )
    if cells > _ARROW_COLUMNS and cells * _COLUMN_BYTES > memory:
        raise InputError(
            f"{location}, line {number} has {cells:,} columns, too many to read as text in this much memory. "
            "Raise --memory, or save the rows as .npy or Zarr."
        )


class _Empty(Source):
    def __init__(self, name: str, like: Layout, request: Request) -> None:
        roles = {role: column for role, column in like.roles.items() if role in request.roles}
        self.name, self.layout, self.rows = name, replace(like, roles=roles), 0

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        return iter(())


class _Delimited(Source):
    def __init__(
        self, text: Text, dialect: Dialect, request: Request, head: list[bytes], whole_bytes: float
    ) -> None:
        self.name, self.text, self.dialect, self.request = str(text.location), text, dialect, request
        self.selection = select_columns(Columns(self.name, dialect.names, dialect.width), request)
        self.text_roles = {role: at for role, at in self.selection.roles.items() if role != "target"}
        target = self.selection.roles.get("target")
        self.numeric = self.selection.features + ([] if target is None else [target])
        self.selection.refuse_text(self._text_columns())
        self.layout = self.selection.layout(_FLOAT, request.like)
        self.warnings = self.selection.warnings
        self.notation = self._first_notation()
        self.start = sum(map(len, head[: dialect.skipped_lines]))
        self.row_bytes = max(1, sum(map(len, head)) - self.start) / max(1, len(dialect.sample))
        self.estimate = round((whole_bytes - self.start) / self.row_bytes)

    def estimate_rows(self) -> int:
        return self.estimate

    def _text_columns(self) -> dict[int, str]:
        """Columns with words and no number. In a query those may only be bad rows."""
        rows = [record for record in self.dialect.sample if len(record.cells) == self.dialect.cells]
        examples = {}
        for at in self.numeric if self.request.like is None else ():
            if not any(is_number(row.cells[at]) for row in rows):
                example = next((row for row in rows if is_text(row.cells[at])), None)
                if example:
                    examples[at] = f"text such as {faults.shown(example.cells[at])} on line {example.line}"
        return examples

    def _first_notation(self) -> Notation | None:
        decimal = self.request.decimal
        if decimal is not None:
            if decimal not in _DECIMALS:
                raise InputError(f"--decimal takes point or comma, not {decimal!r}.")
            return Notation(_DECIMALS[decimal], grouped=True)
        found = self._find_notation(self.dialect.sample)
        return found or (Notation(".", grouped=False) if self.dialect.separator in ", " else None)

    def _find_notation(self, records: Iterable[Record]) -> Notation | None:
        whole = (record for record in records if len(record.cells) >= self.dialect.width)
        cells = ((record.line, record.cells[at]) for record in whole for at in self.numeric)
        return find_notation(self.name, cells, self.dialect.separator)

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        dialect = self.dialect
        threads = max(1, min(pa.cpu_count(), 8, self.request.memory // 2**25))
        # A byte of text becomes up to four as float64, in Arrow and again in NumPy. Cells' offsets, Python
        # strings and what the allocator keeps come on top.
        size = min(max(2**21, dialect.cells * 2**13), self.request.memory // (32 * (threads + 2)))
        blocks = self.text.blocks(
            size, dialect.separator, dialect.padded, self.start, dialect.skipped_lines + 1
        )
        for block, batch in map_ahead(
            lambda block: (block, self._read(block, self.notation)), blocks, threads
        ):
            if batch is None:
                # Only whole numbers so far. The first block with a decimal mark decides, in file order.
                self.notation = self.notation or self._find_notation(self._records(self._lines(block)))
                batch = self._read(block, self.notation or Notation(".", grouped=False))
            assert batch and batch.features is not None
            if len(batch.features):
                yield faults.settle(batch, self.request)

    def _lines(self, block: Block) -> Iterator[tuple[int, bytes]]:
        lines = re.finditer(rb"[^\r\n]*+(?:\r\n?|\n)", block.content)
        return enumerate((line[0] for line in lines), block.line)

    def _records(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[Record]:
        return split_records(lines, self.dialect.separator, self.dialect.padded)

    def _read(self, block: Block, notation: Notation | None) -> Batch | None:
        """None if the block cannot be read without knowing the decimal mark."""
        table = self._parse(block, notation)
        if table is not None:
            batch, doubtful = self._convert(table)
            if not len(doubtful):
                return batch
            if table.num_rows == block.lines:
                lines = block.content.splitlines(keepends=True)
                records = self._records((block.line + at, lines[at]) for at in doubtful.tolist())
                again = self._read_slowly(records, len(doubtful), notation or Notation(".", grouped=False))
                if _patch(batch, doubtful, again):
                    return batch
        return notation and self._read_slowly(self._records(self._lines(block)), block.lines, notation)

    def _parse(self, block: Block, notation: Notation | None) -> pa.Table | None:
        dialect, content = self.dialect, block.content
        if dialect.cells > _ARROW_COLUMNS or content.startswith(b"\xef\xbb\xbf"):
            return None
        # Arrow would take each space of a run as a separator, and a quote after padding as text.
        if dialect.separator == " ":
            if content.startswith(b" ") or any(gap in content for gap in (b"  ", b"\t", b"\n ", b"\r ")):
                return None
        elif dialect.padded and b'"' in content:
            return None
        types = {str(at): pa.float64() for at in self.numeric}
        if any(str(at) in types for at in self.text_roles.values()):
            return None
        types |= {str(at): pa.string() for at in self.text_roles.values()}
        types |= {str(at): pa.null() for at in range(dialect.width, dialect.cells)}
        try:
            return pyarrow.csv.read_csv(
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
                    decimal_point=notation.decimal if notation else "\x01",
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None

    def _convert(self, table: pa.Table) -> tuple[Batch, Array]:
        """The batch, and the positions of the rows that need a closer look."""
        width, rows = self.layout.width, table.num_rows
        if not rows:
            return self._blank(0), np.empty(0, np.intp)
        (features,) = table.select(range(width)).combine_chunks().to_batches()
        values = features.to_tensor(null_to_nan=True, row_major=True).to_numpy()
        doubtful = np.zeros(rows, bool)
        if not -MAX_EXACT_INTEGER < values.min() <= values.max() < MAX_EXACT_INTEGER:
            doubtful = ~(np.abs(values) < MAX_EXACT_INTEGER).all(axis=1)
        batch = Batch(values)
        for role, at in self.selection.roles.items():
            column = table[str(at)]
            if role == "target":
                batch.columns[role] = np.array(column)
                lacking = ~(np.abs(batch.columns[role]) < MAX_EXACT_INTEGER)
                doubtful |= (
                    lacking if role in self.selection.required else lacking & column.is_valid().to_numpy()
                )
                continue
            column = pc.utf8_ltrim(column, " ") if self.dialect.padded else column
            batch.columns[role] = column.to_numpy()
            if role in self.selection.required:
                doubtful |= pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() == 0
        return batch, np.flatnonzero(doubtful)

    def _blank(self, rows: int) -> Batch:
        columns = {role: np.full(rows, "", object) for role in self.text_roles}
        if "target" in self.selection.roles:
            columns["target"] = np.zeros(rows)
        return Batch(np.zeros((rows, self.layout.width)), columns)

    def _read_slowly(self, records: Iterable[Record], most_rows: int, notation: Notation) -> Batch:
        # Short lines are ragged rows, and a block of them must not claim more memory than it has bytes for.
        batch = self._blank(most_rows)
        assert batch.features is not None
        rows = 0
        for position, record in enumerate(records):
            rows += 1
            for role, at in self.text_roles.items():
                batch.columns[role][position] = record.cells[at] if at < len(record.cells) else ""
            numbers = self._judge(record, notation)
            if isinstance(numbers, tuple):
                batch.bad_rows.append(BadRow(position, *numbers))
                if not self.request.skip_bad_rows:
                    break
                continue
            if "target" in batch.columns:
                batch.columns["target"][position] = numbers.pop()
            batch.features[position] = numbers
        columns = {role: values[:rows] for role, values in batch.columns.items()}
        return Batch(batch.features[:rows], columns, batch.bad_rows)

    def _judge(self, record: Record, notation: Notation) -> list[float] | tuple[str, str]:
        """A row's features and then its target; or its status and place, if it is bad."""
        line, cells, _ = record
        dialect, selection = self.dialect, self.selection
        if not dialect.width <= len(cells) <= dialect.cells or "".join(cells[dialect.width :]).strip():
            whose = "the other rows have" if dialect.names is None else "the header has"
            return (
                faults.RAGGED,
                f"{self.name}, line {line} ({len(cells)} cells where {whose} {dialect.width})",
            )

        def place(at: int) -> str:
            value = f" ({faults.shown(cells[at])})" if cells[at].strip() else ""
            return f"{self.name}, line {line}, column {selection.columns.title(at)}{value}"

        numbers = _plain_numbers([cells[at] for at in self.numeric], notation.decimal)
        for index in range(len(numbers), len(self.numeric)):
            at = self.numeric[index]
            number, word = notation.parse(cells[at]), cells[at].strip().lower()
            if isinstance(number, int) and abs(number) > MAX_EXACT_INTEGER:
                raise faults.inexact_integer(place(at), number)
            unknown_truth = index == self.layout.width and "target" not in selection.required
            if unknown_truth and (word in MISSING_WORDS or word == "nan"):
                number = math.nan
            elif word in MISSING_WORDS:
                return faults.MISSING if word else faults.EMPTY, place(at)
            elif number is None:
                hint = f", read with --decimal {notation.decimal!r}" if is_number(word) else ""
                return faults.NOT_A_NUMBER, place(at) + hint
            elif not math.isfinite(number):
                return faults.NOT_FINITE, place(at)
            numbers.append(number)
        for role, at in self.text_roles.items():
            if role in selection.required and not cells[at].strip():
                return faults.EMPTY, place(at)
        return numbers


def _plain_numbers(cells: list[str], decimal: str) -> list[float]:
    """All the cells as numbers, if none needs thought; else none."""
    joined = "".join(cells)
    if "_" in joined or (decimal == "," and "." in joined):
        return []
    try:
        numbers = list(map(float, cells if decimal == "." else [cell.replace(",", ".") for cell in cells]))
    except ValueError:
        return []
    return numbers if sum(map(abs, numbers)) < MAX_EXACT_INTEGER else []


def _patch(batch: Batch, positions: Array, again: Batch) -> bool:
    """Put rows that were read again in their places; False if some turned out to be no rows."""
    assert batch.features is not None and again.features is not None
    if len(again.features) != len(positions):
        return False
    batch.features = np.require(batch.features, requirements="W")
    batch.features[positions] = again.features
    for role, values in again.columns.items():
        batch.columns[role][positions] = values
    batch.bad_rows = [row._replace(position=int(positions[row.position])) for row in again.bad_rows]
    return True
