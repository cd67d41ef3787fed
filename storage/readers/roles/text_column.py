"""A role as a text file: one value a line, under any titles and header."""

import re
from collections.abc import Callable, Iterator
from itertools import islice, repeat

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.readers.source import Request
from tileknn.storage.readers.tables.records import split_records
from tileknn.storage.readers.tables.text_file import HEAD_LINES, TextFile
from tileknn.storage.readers.values.numerals import PLAIN, find_notation, is_number, is_text
from tileknn.storage.rows import Array
from tileknn.storage.wording import quoted

_TOP_LINES = 10  # The most that titles and a header may take.
_R_ROWS = re.compile(rb'"[^"]*"\s+"[^"]*" \S.*', re.DOTALL)  # A header, then a row's name and its value.


class TextColumn(RawArray):
    """The lines of a text file. In a .csv or .tsv file each is a record of one cell, which may be quoted."""

    dtype = np.dtype(object)
    untyped = True

    def __init__(self, text: TextFile, role: str, request: Request) -> None:
        self._text, self.name = text, text.name
        self._role, self._request = role, request
        head = list(filter(bytes.strip, text.first_lines()))
        self._separator = text.separator or self._find_separator(head)
        self._top_lines, self._skips_blanks = 0, False
        # Titles may hold a separator, so the last lines tell.
        rows = [line for line in head if line.strip(b",;\t \r\n")]
        last = split_records(enumerate(rows[-3:]), self._separator, padded=False) if self._separator else ()
        filled = [bool("".join(record.cells[1:]).strip()) for record in last]
        self.has_columns = (bool(filled) and all(filled)) or bool(_R_ROWS.fullmatch(b"".join(head[:2])))

    def _find_separator(self, head: list[bytes]) -> str | None:
        suffixes = self._text.location.name.lower().split(".")[1:][-2:]
        if "csv" not in suffixes:
            return "\t" if "tsv" in suffixes else None
        # Another separator shows only by a second column, which must not pass for part of each value.
        below = head[min(_TOP_LINES, len(head) // 2) :]
        return next((mark for mark in ";\t" if all(mark.encode() in line for line in below)), ",")

    def align(self, rows: int | None, count_rows: Callable[[], int]) -> None:
        """Find the first value, and whether blank lines are values, such that each row has one. `rows` is
        None where counting them takes a pass, which is made only if this file leaves a doubt."""
        top = list(islice(self._values(), _TOP_LINES + 1))
        lines = filled = last_word = 0
        last_seen = dict.fromkeys(top, 0)
        for number, value in enumerate(self._values(), 1):
            if value.strip():  # Blank lines at the end are no values.
                lines, filled = number, filled + 1
                if value in last_seen:
                    last_seen[value] = number
                if last_word <= _TOP_LINES and is_text(value):
                    last_word = number
        is_value = [
            bool(value.strip()) and (is_number(value) or last_seen[value] > number)
            for number, value in enumerate(top, 1)
        ]
        has_words_on_top = (
            last_word > 0 and any(map(is_number, top[last_word:])) and not any(is_value[:last_word])
        )

        def may_start_at(start: int) -> bool:
            """Whether the values may begin there. One taken for a header would move all others by a row."""
            if not 0 <= start < len(top) or any(is_value[:start]):
                return False
            if has_words_on_top:
                return start >= last_word
            above = [at for at in range(start) if top[at].strip() and not top[at].startswith("#")]
            # More than a header needs a sign: a blank line below each title, or classes below them all.
            return is_value[start] or all(not top[at + 1].strip() for at in above[:-1])

        if rows is None:
            is_clear = lines == filled and (has_words_on_top or any(is_value[:1]))
            rows = lines - last_word * has_words_on_top if is_clear else count_rows()
        starts = [at for at, value in enumerate(top) if value.strip()]
        if may_start_at(lines - rows):
            self._top_lines = lines - rows
        elif 0 <= filled - rows < len(starts) and may_start_at(starts[filled - rows]):
            self._top_lines, self._skips_blanks = starts[filled - rows], True
        elif lines == rows + 1 and lines > 1:
            self._refuse(top[0], "a value, and then there is one more than", rows)
        elif lines == rows and lines:
            self._refuse(top[0], "a header, and then there is one value fewer than", rows)
        elif lines > rows + 1:
            raise InputError(
                f"{self.name} has {lines:,} lines for {rows:,} rows. Give one value a row, under at most one "
                "header line."
            )
        self.shape = (min(rows, lines),)
        if self._role == "target":
            head = enumerate(islice(self._values(self._top_lines), HEAD_LINES), self._top_lines + 1)
            found = self._text.notation or find_notation(
                self.name, head, self._separator or "", self._request
            )
            self.notation = found or PLAIN

    def take_every_line(self) -> None:
        """Make a value of each line that is not blank, where no rows have to be matched."""
        values = self._values(are_rows=True)
        self._skips_blanks, self.shape = True, (sum(1 for value in values if value.strip()),)

    def _refuse(self, first: str, looks_like: str, rows: int) -> None:
        raise InputError(
            f"{self.name}: line 1 ({quoted(first)}) looks like {looks_like} the {rows:,} rows. Give one "
            "value a row, under a header that is a word of its own, or save the values as .npy."
        )

    def place(self, row: int) -> str:
        if self._skips_blanks:
            return f"{self.name}, value {row} (counted from 0)"
        return f"{self.name}, line {row + self._top_lines + 1}"

    def batches(self, memory: int) -> Iterator[Array]:
        values = self._values(self._top_lines, are_rows=True)
        values = islice(filter(str.strip, values) if self._skips_blanks else values, self.shape[0])
        while batch := list(islice(values, self.batch_rows(memory))):
            yield np.array(batch, object)

    def _values(self, start: int = 0, *, are_rows: bool = False) -> Iterator[str]:
        values = map(str.rstrip, map(bytes.decode, islice(self._text.lines(), start, None)), repeat("\r\n"))
        return self._first_cells(values, start, self._separator, are_rows) if self._separator else values

    def _first_cells(self, lines: Iterator[str], start: int, separator: str, are_rows: bool) -> Iterator[str]:
        for number, value in enumerate(lines, start + 1):
            if (separator in value or '"' in value) and value.strip():
                (record,) = split_records([(number, value.encode())], separator, padded=False)
                value, *others = record.cells
                if are_rows and "".join(others).strip():
                    raise InputError(
                        f"{self.name}, line {number}: {len(record.cells)} columns, where one value a line "
                        f"is needed. If {separator!r} is part of the values, name the file .txt."
                    )
            yield value
