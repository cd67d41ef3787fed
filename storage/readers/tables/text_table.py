"""Tables that are lines of text, in which every cell is text until it is read.

Arrow parses whole passages on several threads. The few lines that it cannot take, or that may be bad
rows, are read again one at a time, which gives each fault its line and column.
"""

import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tileknn.errors import InputError
from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.readers.bad_rows import MISSING, NOT_A_DATE, RAGGED, Screen, match_gaps, parse_numbers
from tileknn.storage.readers.columns.categories import encode_cell
from tileknn.storage.readers.columns.selection import resolve_columns
from tileknn.storage.readers.columns.source_columns import TAGS, SourceColumns, folder_cells
from tileknn.storage.readers.source import BadRow, Batch, Request, Source
from tileknn.storage.readers.tables.arrow_values import encode_column
from tileknn.storage.readers.tables.records import Passage, Record
from tileknn.storage.readers.tables.text_file import BLANKS, WIDE_COLUMNS, TextFile
from tileknn.storage.readers.tables.totals import LastRows, ends_in_sums, names_a_total
from tileknn.storage.readers.tables.vector_cells import (
    add_vector_columns,
    is_vector,
    parse_vector,
    quick_vectors,
    usual_length,
)
from tileknn.storage.readers.values.numerals import (
    MISSING_LABELS,
    PLAIN,
    ZERO_PADDED,
    Notation,
    is_number,
    is_text,
    plain_numbers,
)
from tileknn.storage.readers.values.times import is_date, plain_times
from tileknn.storage.rows import Array
from tileknn.storage.wording import quoted

_ROW_BYTES = 1024  # A row's texts, and its place if it is bad.
_ARROW_COLUMN_BYTES = 2**14  # What it holds for each column of a passage, however short.
_ONE_NUMBER_EACH = re.compile(r"[^][{}() ]*")
_DIGITS = re.compile(r"[-+.,0-9eE ]+")


class TextLines(Protocol):
    """How one format's lines become cells, one line at a time."""

    text: TextFile
    names: list[str] | None
    width: int
    cells: int  # Of a line. Any past `width` are empty.
    start: int  # The bytes above the first row.

    def passages(self, size: int) -> Iterator[Passage]: ...

    def records(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[Record]: ...

    def fault(self, record: Record) -> str | None:
        """The place of a record whose cells do not fit the table's columns; None if they do."""


class TextTable(Source):
    """A table of text lines. A subclass says how Arrow reads a whole passage of them."""

    notation: Notation | None = PLAIN  # None until a number with a decimal mark is met.

    def __init__(
        self,
        lines: TextLines,
        request: Request,
        head: Sequence[bytes],
        rows: Sequence[Record],
        size: float,
        lists: Iterable[int] = (),
    ) -> None:
        """Choose the columns by the first `rows`, which are those in `head`. The text has `size` bytes.
        `lists` are the columns that the format itself shows to hold lists."""
        text, names, width = lines.text, lines.names, lines.width
        self.name, self.lines, self.request = text.name, lines, request
        self.row_bytes = max(1, sum(map(len, head)) - lines.start) / max(1, len(rows))
        self._estimate = round((size - lines.start) / self.row_bytes)
        sample = [row for row in rows if len(row.cells) == lines.cells]
        worded, doubtful = self._text_columns(sample)
        self.columns = SourceColumns(
            self.name,
            width,
            names,
            non_numeric=worded,
            hints=dict.fromkeys(doubtful, "text"),
            folder_cells=folder_cells(text.location, names),
        )

        def first_cells(at: int) -> list[str]:
            return [row.cells[at] for row in sample]

        # Most rows need no closer look.
        spaced = [row.cells for row in sample[:32] if not _ONE_NUMBER_EACH.fullmatch("".join(row.cells))]
        vectors = {at for cells in spaced for at in range(width) if is_vector(cells[at], may_be_bare=True)}
        candidates = vectors if sample else range(width)
        add_vector_columns(self.columns, request, candidates, first_cells)
        self.columns.unfit |= {at: TAGS for at in lists if at not in self.columns.lists}
        self.chosen = chosen = resolve_columns(self.columns, request)
        self.lengths = {
            at: request.like.width
            if request.like and len(chosen.features) == 1
            else usual_length(self.columns, at, pa.array(first_cells(at), pa.string()))
            for at in self.columns.lists
            if at in chosen.features
        }
        # Where each feature begins in a row, and at last the row's width.
        self._starts = np.cumsum([0, *(self.lengths.get(at, 1) for at in chosen.features)])
        joined = int(self._starts[-1]) if self.lengths else None
        self.layout = replace(
            chosen.layout(np.dtype(np.float64), request.like, joined), untyped=True, untyped_ids=True
        )
        self.warnings = chosen.warnings
        self.text_roles = {role: at for role, at in chosen.roles.items() if role != "target"}
        numbers = [index for index in range(len(chosen.features)) if index not in chosen.codings]
        scalars = [index for index in numbers if chosen.features[index] not in self.lengths]
        self._scalars = [chosen.features[index] for index in scalars]
        self._scalar_places = self._starts[scalars]
        self.numeric = self._scalars + [at for role, at in chosen.roles.items() if role == "target"]
        if request.like and request.surveyed is None and sample and width <= WIDE_COLUMNS:
            self._refuse_dates([at for index in numbers if (at := chosen.features[index]) < width], sample)
        self.batch_rows = max(1, request.memory // 16 // (8 * self.layout.width + _ROW_BYTES))  # Row by row.
        self.arrow_fits = lines.cells <= min(WIDE_COLUMNS, request.memory // (3 * _ARROW_COLUMN_BYTES))

    @abstractmethod
    def _read_passage(self, passage: Passage, types: dict[str, pa.DataType]) -> pa.Table | None:
        """The columns in `types`, which are named by their positions. None if Arrow cannot take the lines."""

    def _refuse_dates(self, numbers: Sequence[int], rows: Sequence[Record]) -> None:
        """Refuse dates where the rows to match have numbers, as a spreadsheet may have made of theirs."""
        if dated := [at for at in numbers if all(is_date(row.cells[at].strip()) for row in rows)]:
            raise InputError(
                f"Column {self.columns.title(dated[0])} has dates in {self.name}, but numbers in the rows "
                "that it must match. Write it alike in both, or leave it out of the training rows with "
                f"{self.request.dropping(map(self.columns.name, dated))}."
            )

    def estimate_rows(self) -> int:
        return self._estimate

    def _text_columns(self, rows: Sequence[Record]) -> tuple[dict[int, str], set[int]]:
        """Find in the first rows the columns with words and no number, and those with a word, with a
        leading zero or with no number. In a query, words may only be bad rows."""
        examples, doubtful = {}, set()
        for at in range(self.lines.width) if self.request.like is None else ():
            cells = [row.cells[at] for row in rows]
            if any(map(ZERO_PADDED.fullmatch, cells)):
                doubtful.add(at)
            if _DIGITS.fullmatch("".join(cells)) and all(map(is_number, cells[:1] + cells[-1:])):
                continue  # Most columns need no closer look.
            example = next((row for row in rows if is_text(row.cells[at])), None)
            has_number = any(is_number(row.cells[at]) for row in rows)
            if example or not has_number:
                doubtful.add(at)
            if example and not has_number:
                examples[at] = f"text such as {quoted(example.cells[at])} on line {example.line}"
        return examples, doubtful

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        end, last = LastRows(self._scalar_places), b""
        for passage, parsed in self._parsed_passages():
            for batch in self._finish(passage, parsed):
                assert isinstance(batch.features, np.ndarray)
                end.add(batch.features)
                batch.features = match_gaps(batch.features, self.request, self.chosen.categories)
                yield batch
            last = passage.content if passage.content.lstrip(BLANKS) else last
        is_named = names_a_total(last.rstrip(BLANKS).rpartition(b"\n")[2])
        # Only a last line that looks like totals costs a second pass. A survey's few columns prove less.
        if is_named or (self.request.surveyed is None and end.stands_out()):
            again = (batch for parsed in self._parsed_passages() for batch in self._finish(*parsed))
            if ends_in_sums(again, self._scalar_places, is_named=is_named):
                raise InputError(
                    f"{self.name}: its last line holds the totals of the rows above it. Remove that line, or "
                    "move it up if it is a row like the others."
                )

    def _parsed_passages(self) -> Iterator[tuple[Passage, tuple[Batch, Array] | None]]:
        """Yield each passage with what Arrow made of it, on as many threads as the memory allows."""
        memory = self.request.memory
        threads = max(
            1, min(pa.cpu_count(), 8, memory // (2**25 + 4 * self.lines.cells * _ARROW_COLUMN_BYTES))
        )
        threads = 1 if self.request.serial else threads
        # A byte of text becomes up to four as float64, in Arrow and again in NumPy. Cells' offsets, what the
        # allocator keeps, and a Python string for each id and label come on top.
        growth = 32 + int(256 * len(self.text_roles) / self.row_bytes) + 16 * bool(self.chosen.codings)
        size = min(max(2**21, self.lines.cells * 2**13), memory // (growth * (threads + 2)))

        def parse(passage: Passage) -> tuple[Passage, tuple[Batch, Array] | None]:
            return passage, self._parse_passage(passage)

        passages = self.lines.passages(size)
        yield from map(parse, passages) if self.request.serial else map_ahead(parse, passages, threads)

    def _parse_passage(self, passage: Passage) -> tuple[Batch, Array] | None:
        """The rows, and the positions of those that need a closer look; None if Arrow cannot take them."""
        if not self.arrow_fits or passage.content.startswith(b"\xef\xbb\xbf"):
            return None
        types = dict.fromkeys(map(str, self.chosen.features), pa.dictionary(pa.int32(), pa.string()))
        types |= {str(at): pa.float64() for at in self.numeric} | {
            str(at): pa.string() for at in self.lengths
        }
        roles = {str(at): pa.string() for at in self.text_roles.values()}
        table = self._read_columns(passage, roles | types)
        # A feature that is also an id, or that `--keep` copies, is read once more as it was typed.
        typed = self._read_columns(passage, roles) if table and roles.keys() & types.keys() else table
        return None if table is None or typed is None else self._convert(table, typed)

    def _read_columns(self, passage: Passage, types: dict[str, pa.DataType]) -> pa.Table | None:
        folders = {str(at): cell for at, cell in self.columns.folder_cells.items() if str(at) in types}
        own = {name: kind for name, kind in types.items() if name not in folders}
        # One column at least, which tells the number of rows.
        table = self._read_passage(passage, own or {"0": pa.dictionary(pa.int32(), pa.string())})
        if table is None or not table.num_rows:
            return None
        for name, cell in folders.items():
            value = (self.notation or PLAIN).parse(cell) if types[name] == pa.float64() else cell
            if value is None or isinstance(value, int):
                return None
            table = table.append_column(name, pa.repeat(value, table.num_rows))
        return table

    def _finish(self, passage: Passage, parsed: tuple[Batch, Array] | None) -> Iterator[Batch]:
        notation = self.notation or PLAIN
        if parsed is not None:
            batch, doubtful = parsed
            if not len(doubtful) or self._look_again(passage, batch, doubtful, notation):
                yield batch
                return
        yield from self._parse_rows(self.lines.records(passage.numbered_lines()), notation)

    def _look_again(self, passage: Passage, batch: Batch, doubtful: Array, notation: Notation) -> bool:
        """Mend `batch` by reading its doubtful rows again; False if their lines are not known."""
        assert batch.features is not None
        if len(batch.features) != passage.lines or len(doubtful) > self.batch_rows:
            return False
        chosen = set((passage.line + doubtful).tolist())
        lines = (line for line in passage.numbered_lines() if line[0] in chosen)
        again = next(self._parse_rows(self.lines.records(lines), notation), None)
        if again is None or again.features is None or len(again.features) != len(doubtful):
            return False  # Some were only separators, which make no row.
        batch.features = np.require(batch.features, requirements="W")
        batch.features[doubtful] = again.features
        batch.texts |= again.texts
        for role, values in again.columns.items():
            batch.columns[role] = np.require(batch.columns[role], requirements="W")
            batch.columns[role][doubtful] = values
        batch.bad_rows = [row._replace(position=int(doubtful[row.position])) for row in again.bad_rows]
        return True

    def _parse_rows(self, records: Iterator[Record], notation: Notation) -> Iterator[Batch]:
        """Parse one row at a time, which is slow but knows each fault's line and column."""
        chosen, folders = self.chosen, list(self.columns.folder_cells.values())
        while True:
            screen, features = Screen(self.request), np.zeros((self.batch_rows, self._starts[-1]))
            hashed: dict[float, str] = {}
            lines, texts = [], {role: list[str]() for role in chosen.roles}
            for row, record in enumerate(islice(records, self.batch_rows)):
                lines.append(record.line)
                place = self.lines.fault(record)
                if folders and not place:
                    record = record._replace(cells=record.cells[: self.lines.width] + folders)
                if place:
                    screen.add(BadRow(row, RAGGED, place))
                elif bad := self._parse_features(record, notation, features[row], hashed):
                    screen.add(bad._replace(position=row))
                for role, at in chosen.roles.items():
                    # A ragged row's cells stand under other columns, where a target may be anything.
                    is_there = at < len(record.cells) and not (place and role == "target")
                    texts[role].append(
                        self.columns.folder_cells.get(at, record.cells[at] if is_there else "")
                    )
            if not lines:
                return
            batch = Batch(
                features if len(lines) == self.batch_rows else features[: len(lines)].copy(), texts=hashed
            )
            for role, at in chosen.roles.items():
                locate = partial(self._locate_role, lines, at, texts[role])
                values = np.array(texts[role], object)
                values = screen.without_markers(values, locate) if role == "label" else values
                batch.columns[role] = screen.check_role(role, values, None, locate, notation)
            yield screen.finish(batch)

    def _parse_features(
        self, record: Record, notation: Notation, row: Array, texts: dict[float, str]
    ) -> BadRow | None:
        """Fill `row`, and add to `texts`. Gives the record's first fault."""
        chosen, keeps = self.chosen, self.request.keep_missing
        locate = partial(self._locate_cell, record, self._scalars)
        numbers, faults = parse_numbers([record.cells[at] for at in self._scalars], notation, locate, keeps)
        row[self._scalar_places if chosen.codings or self.lengths else slice(None)] = numbers
        fault = next(faults, None)
        for at, length in self.lengths.items():
            start, place = self._starts[chosen.features.index(at)], self._place(record.line, at, "")
            row[start : start + length], faults = parse_vector(record.cells[at], length, place, keeps)
            fault = fault or next(faults, None)
        for index, coding in chosen.codings.items():
            code, text = encode_cell(record.cells[chosen.features[index]], coding)
            row[self._starts[index]] = code
            if text is not None:
                texts[code] = text
            if coding == "date" and (math.isinf(code) or (math.isnan(code) and not keeps)):
                status = NOT_A_DATE if math.isinf(code) else MISSING
                place = self._locate_cell(record, chosen.features, index)
                fault = fault or BadRow(0, status, place, imputable=status == MISSING)
        return fault

    def _locate_cell(self, record: Record, columns: Sequence[int], index: int) -> str:
        return self._place(record.line, columns[index], record.cells[columns[index]])

    def _locate_role(self, lines: list[int], at: int, cells: list[str], row: int) -> str:
        return self._place(lines[row], at, cells[row])

    def _place(self, line: int, at: int, cell: str) -> str:
        value = f" ({quoted(cell)})" if cell.strip() else ""
        return f"{self.name}, line {line}, column {self.columns.title(at)}{value}"

    def _doubtful_rows(self, values: Array) -> Array:
        doubtful = (np.abs(values) >= MAX_EXACT_INTEGER).any(axis=1)
        if self.chosen.narrowed_from is None or len(self.chosen.features) == self.layout.width:
            missing = np.isnan(values)
            own = [at not in self.columns.folder_cells for at in self.chosen.features]
            # It may be a line with only separators.
            doubtful |= (missing if self.lengths else missing[:, own]).all(axis=1)
            if not self.request.keep_missing:
                doubtful |= np.delete(missing, list(self.chosen.categories), axis=1).any(axis=1)
        return np.asarray(doubtful)

    def _convert(self, table: pa.Table, typed: pa.Table) -> tuple[Batch, Array]:
        """Make a batch of Arrow's columns, and find the rows that must be read again one at a time. `typed`
        has the roles' cells as text."""
        codings, rows = self.chosen.codings, table.num_rows
        (features,) = table.select(list(map(str, self.chosen.features))).combine_chunks().to_batches()
        texts: dict[float, str] = {}
        if codings:
            columns = [
                pa.array(encode_column(column, codings[index], texts)) if index in codings else column
                for index, column in enumerate(features.columns)
            ]
            features = pa.RecordBatch.from_arrays(columns, features.schema.names)
        if self.lengths:
            parts = [
                quick_vectors(column, self.lengths[at]) if at in self.lengths else np.asarray(column)
                for at, column in zip(self.chosen.features, features.columns, strict=True)
            ]
            values = parts[0] if len(parts) == 1 else np.column_stack(parts)
        else:
            values = features.to_tensor(null_to_nan=True, row_major=True).to_numpy()
        doubtful = np.zeros(rows, bool)
        if not -MAX_EXACT_INTEGER < values.min() <= values.max() < MAX_EXACT_INTEGER:
            doubtful = self._doubtful_rows(values)
        batch = Batch(values, texts=texts)
        for role, at in self.chosen.roles.items():
            column = (table if role == "target" else typed)[str(at)]
            if role == "target":
                batch.columns[role] = column.to_numpy()
                lacking = ~(np.abs(batch.columns[role]) < MAX_EXACT_INTEGER)
                doubtful |= lacking if self.request.requires(role) else lacking & column.is_valid().to_numpy()
                continue
            if role == "time":
                is_used, notation = self.request.requires(role), self.notation or PLAIN
                batch.columns[role] = plain_times(column.to_numpy(), notation) if is_used else np.zeros(rows)
                doubtful |= is_used and batch.columns[role] == ""
                continue
            if role == "label" and self.request.text_rule == "clean":
                is_marker = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(list(MISSING_LABELS)))
                column = pc.if_else(is_marker, "", column)
            batch.columns[role] = column.to_numpy()
            if role in self.request.compared:
                batch.columns[role] = plain_numbers(batch.columns[role], self.notation or PLAIN)
            if self.request.requires(role):
                doubtful |= pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() == 0
        return batch, np.flatnonzero(doubtful)
