"""Splits delimited text into records and cells, and finds where a record ends despite quotes."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tileknn.storage.limits import MAX_LINE_BYTES

_SPACED_CELL = re.compile(r'"((?:[^"]|"")*+)"(?![^ ])|([^ ]+)')
_PAIRED_QUOTES = re.compile(rb'(?:[^"]*+(?<![^ \r\n])"(?:[^"\r\n]|"")*+"(?![^ \r\n]))*+[^"]*+')


class Record(NamedTuple):
    """The cells of one line, or of several if a quoted cell spans them."""

    line: int
    cells: list[str]
    last_line: int


class Passage(NamedTuple):
    """A stretch of a text file that holds whole records, in UTF-8."""

    content: bytes
    line: int  # The number of its first line in the file, from 1.
    lines: int

    def numbered_lines(self) -> Iterator[tuple[int, bytes]]:
        return enumerate(self.content.splitlines(keepends=True), self.line)


def split_records(lines: Iterable[tuple[int, bytes]], separator: str, padded: bool) -> Iterator[Record]:
    """The records in numbered lines, without blank lines."""
    if separator == " ":
        records = (Record(number, _spaced_cells(line.decode()), number) for number, line in lines)
        yield from (record for record in records if record.cells)
        return
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line.decode()

    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
    for cells in csv.reader(texts(), delimiter=separator, skipinitialspace=padded):
        # A lone pair of quotes is how pandas writes a missing value in a single column.
        if len(cells) > 1 or cells == [""] or "".join(cells).strip():
            yield Record(numbers[0], cells, numbers[-1])
        numbers.clear()


def _spaced_cells(line: str) -> list[str]:
    """Split a line at spaces. A quote is often a letter, so it opens a cell only if that line closes it."""
    line = line.replace("\t", " ").strip()
    if '"' not in line:
        return list(filter(None, line.split(" ")))
    return [plain or inside.replace('""', '"') for inside, plain in _SPACED_CELL.findall(line)]


def has_stray_quotes(content: bytes) -> bool:
    """Whether text with spaces between its cells has a quote that is not one of a pair around a cell."""
    return b'"' in content and not _PAIRED_QUOTES.fullmatch(content)


def is_row_a_line(content: bytes, separator: str) -> bool:
    """A quick test that each line of a passage is one row: none is blank, and no cell goes on in the next
    line. If it is false, they may still be."""
    codes = np.frombuffer(content, np.uint8)
    ends = np.flatnonzero(codes == ord("\n"))
    if not separator.isascii() or not content.endswith(b"\n"):
        return False
    if b"\r" in content and count_lines(content) != len(ends):
        return False
    if b'"' in content:
        quotes = np.flatnonzero(codes == ord('"'))
        opening, closing = quotes[::2], quotes[1::2]
        if not np.array_equal(np.searchsorted(ends, opening), np.searchsorted(ends, closing)):
            return False
        if not np.isin(codes[opening - 1], list(f'{separator}"\n'.encode())).all():
            return False
    starts = np.concatenate([[0], ends[:-1] + 1])
    # The first and last few bytes of each line, among which one must be part of a value.
    outer = np.column_stack([starts, starts + 1, ends - 3, ends - 2, ends - 1])
    seen = codes[np.clip(outer, starts[:, None], ends[:, None])]
    is_value = (seen > ord(" ")) & (seen < 127) & (seen != ord('"')) & (seen != ord(separator))
    return bool(is_value.any(axis=1).all())


def count_byte(content: bytes, character: str) -> int:
    # Several times as fast as bytes.count, and it lets other threads run.
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord(character)))


def count_lines(content: bytes) -> int:
    lines = count_byte(content, "\n")
    if b"\r" in content:
        codes = np.frombuffer(content, np.uint8)
        lines += int(np.count_nonzero((codes[:-1] == 13) & (codes[1:] != 10))) + content.endswith(b"\r")
    return lines


def closed_quotes(separator: str, padded: bool) -> re.Pattern[bytes]:
    """A pattern that matches up to the last quote that leaves no cell open. A quote opens a cell only at its
    start. A cell of several lines must end at its closing quote, or a stray one would swallow rows."""
    if separator == " ":
        return re.compile(rb".*", re.DOTALL)  # No such cell spans lines.
    inside = "[^" + re.escape(separator) + r"\r\n" + " " * padded + "]"
    quoted = rf'"(?:[^"]*+"")*+[^"]*+"(?!{inside})|"(?:[^"\r\n]|"")*+"'
    return re.compile(rf'(?:[^"]*+(?:(?<!{inside})(?:{quoted})|(?<={inside})"))*+'.encode())


def open_quote(content: bytes, stop: int, quotes: re.Pattern[bytes]) -> int:
    """The position of the quote that leaves a cell open at `stop`, or -1."""
    if content.find(b'"', 0, stop) < 0:
        return -1
    closed = quotes.match(content, 0, stop)
    assert closed
    return content.find(b'"', closed.end(), stop)


def line_end(content: bytes, stop: int) -> int:
    """Where the last line that ends before `stop` ends, its whole CRLF included; or 0."""
    end = content.rfind(b"\n", 0, stop) + 1
    end = content.rfind(b"\r", end, stop) + 1 or end
    return end + (end > 0 and content[end - 1 : end + 1] == b"\r\n")


def record_end(content: bytes, stop: int, quotes: re.Pattern[bytes]) -> int:
    """Where the last whole record before `stop` ends, or 0."""
    while stop > 0:
        end = line_end(content, stop)
        stop = open_quote(content, end, quotes)
        if stop < 0:
            return end
    return 0
