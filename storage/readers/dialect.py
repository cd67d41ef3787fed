"""What the first lines of a delimited file show: its separator, its header, where its rows start."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from tileknn.errors import InputError
from tileknn.storage.limits import MAX_LINE_BYTES
from tileknn.storage.readers.selection import fold, is_position
from tileknn.storage.readers.faults import shown
from tileknn.storage.readers.numerals import is_number, is_text
from tileknn.storage.readers.source import Request

_SEPARATORS = "\t;|,"
_SEPARATOR_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_JUDGED_CELLS = 200  # Of each row: enough to tell names from numbers, however wide the table.


class Record(NamedTuple):
    line: int
    cells: list[str]
    last_line: int


@dataclass(frozen=True)
class Dialect:
    separator: str
    padded: bool  # Spaces follow each separator, and are no part of the cells.
    names: list[str] | None
    width: int
    cells: int  # More than `width` where rows end in separators with nothing after them.
    skipped_lines: int  # Titles and the header.
    sample: list[Record]  # The first rows.


def split_records(lines: Iterable[tuple[int, bytes]], separator: str, padded: bool) -> Iterator[Record]:
    """The records in numbered lines, without those that hold nothing but separators and spaces."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line.decode().replace("\t", " ").strip() if separator == " " else line.decode()

    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
    for cells in csv.reader(texts(), delimiter=separator, skipinitialspace=padded):
        if any(map(str.strip, cells)):
            yield Record(numbers[0], cells, numbers[-1])
        numbers.clear()


def find_dialect(table: str, head: Sequence[bytes], request: Request) -> Dialect | None:
    """`head` is the file's first lines. None if it holds nothing."""
    lines = list(enumerate(head, 1))
    separator = _SEPARATOR_WORDS.get(request.separator or "", request.separator)
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n\0'):
        raise InputError(f"--separator takes one ASCII character, tab or space, not {separator!r}.")
    if head and (hint := re.fullmatch(rb'"?sep=([\t -~])"?[,;\s]*', head[0], re.IGNORECASE)):  # Excel's.
        separator, lines = separator or hint[1].decode(), lines[1:]
    separator = separator or _find_separator(lines)
    records = list(split_records(lines, separator, separator == " "))
    padded = separator == " " or _is_padded(records)
    if padded:
        records = list(split_records(lines, separator, padded))
    if not records:
        return None
    cells = _usual_length(records)
    at = _find_header(table, records, cells, request)
    if at is None:
        names, sample = None, records[_comments(records) :]
        skipped = sample[0].line - 1 if sample else records[-1].last_line
    else:
        names, sample, skipped = list(records[at].cells), records[at + 1 :], records[at].last_line
        names[0] = names[0].removeprefix("# ")  # NumPy's savetxt.
        if separator == " " and names[0] == "#" and len(names) == cells + 1:
            del names[0]
    usual = [record.cells for record in sample if len(record.cells) == cells]
    filled = max(map(_filled_length, usual), default=0)
    width = filled if names is None else _filled_length(names)
    if names is not None and len(names) >= filled:
        width = max(width, filled)
    cells = max(cells, width) if filled <= width else width
    return Dialect(separator, padded, names and names[:width], width, cells, skipped, sample)


def _filled_length(cells: Sequence[str]) -> int:
    return next((length for length in range(len(cells), 0, -1) if cells[length - 1].strip()), 0)


def _usual_length(records: Sequence[Record]) -> int:
    """The number of cells in a row of the table. Titles are short, so longer records count for more."""
    lengths = Counter(len(record.cells) for record in records[_comments(records) :] or records)
    return max(lengths, key=lambda length: (lengths[length] * min(length, 3), length))


def _comments(records: Sequence[Record]) -> int:
    """How many of the first records are remarks: '# ' and then words, or '#' and no number."""
    for index, (_, cells, _) in enumerate(records):
        remark = cells[0].startswith("#") and not any(map(is_number, cells[1:_JUDGED_CELLS]))
        if not remark and not (cells[0] + " ").startswith("# "):
            return index
    return len(records)


def _is_padded(records: Sequence[Record]) -> bool:
    later = [cell for record in records[len(records) // 2 :] for cell in record.cells[1:] if cell]
    return (
        bool(later)
        and all(record.cells[1][:1] in " " for record in records[-3:] if record.cells[1:])
        and (sum(cell[0] == " " for cell in later) > 0.7 * len(later))
    )


def _find_separator(lines: Sequence[tuple[int, bytes]]) -> str:
    """The one that makes numbers of the most text: 1,5;2,5 has two numbers, not three cells."""
    scores = {}
    for separator in _SEPARATORS + " ":
        if any(separator.encode() in line for _, line in lines):
            records = list(split_records(lines, separator, padded=True))
            length = _usual_length(records) if records else 0
            rows = [record.cells for record in records if len(record.cells) == length][-20:]
            if length > 1:
                digits = sum(len(cell) for row in rows for cell in row[:_JUDGED_CELLS] if is_number(cell))
                scores[separator] = (digits, length)
    # Spaces are in titles and labels too, so they count only where nothing else separates numbers.
    spaces = scores.pop(" ", (0, 0))[0]
    if spaces and not any(digits for digits, _ in scores.values()):
        return " "
    return max(scores, key=scores.__getitem__, default=",")


def _find_header(table: str, records: Sequence[Record], length: int, request: Request) -> int | None:
    if request.header is False:
        return None
    rows = [record.cells for record in records if len(record.cells) == length]
    below = rows[len(rows) // 2 :][:20]
    judged = sorted({*range(length)[: _JUDGED_CELLS // 2], *range(length)[-_JUDGED_CELLS // 2 :]})
    numeric = [at for at in judged if any(is_number(row[at]) for row in below)]

    def is_data(cells: list[str]) -> bool:
        present = [cells[at] for at in numeric if at < len(cells)]
        numbers = sum(map(is_number, present))
        return len(cells) >= length - 1 and 2 * numbers > len(numeric) and not is_metadata(cells)

    def is_metadata(cells: list[str]) -> bool:
        return 0 in numeric and is_text(cells[0]) and _filled_length(cells) == 2 < length

    first = next((index for index, record in enumerate(records) if is_data(record.cells)), len(records))
    named = _named_header(records[: first + 1], length, request)
    if named is not None:
        return named

    def merit(index: int) -> tuple[bool, int, int]:
        # A row of group titles above the header repeats itself, and a row of units comes after it.
        cells = records[index].cells
        return _filled_length(cells) <= length <= len(cells) + 1, len(set(map(fold, cells)) - {""}), -index

    comments = _comments(records)
    candidates = [
        index
        for index, (_, cells, _) in enumerate(records[:first])
        if (index >= comments or len(cells) - (cells[0] == "#") == length)
        and (
            not numeric
            or any(is_text(cells[at]) for at in numeric if at < len(cells))
            or len(cells) != length
        )
        and (len(cells) == length or not any(map(is_number, cells[:_JUDGED_CELLS])))
    ]
    at = max(candidates, key=merit, default=comments)
    if at == len(records):
        return None
    return at if request.header or _is_header(table, records[at], records[at + 1 :], numeric) else None


def _named_header(records: Sequence[Record], length: int, request: Request) -> int | None:
    """The record that holds the names that the user, or the training table, gave."""
    trained = {fold(name) for name in (request.like and request.like.feature_names) or ()}
    given = [*request.roles.values(), *(request.features or ()), *request.drop]
    wanted = {fold(str(name)) for name in given if not is_position(name)} | set(filter(is_text, trained))

    def hits(index: int) -> tuple[int, bool, int]:
        names = set(map(fold, records[index].cells))
        count = len(wanted & names) + (len(trained) > 1 and trained <= names)
        return count, len(records[index].cells) == length, len(names)

    best = max(range(len(records)), key=hits)
    return best if hits(best)[0] else None


def _is_header(table: str, record: Record, rows: Sequence[Record], numeric: Sequence[int]) -> bool:
    cells = [cell.strip() for cell in record.cells]
    numbers = [cell for cell in cells if is_number(cell)]
    words = sum(is_text(cells[at]) for at in numeric if at < len(cells))
    if not numbers:
        return bool(words) or not numeric or (bool(rows) and len(cells) != len(rows[0].cells))
    if words > len(numbers):
        return True
    # pandas numbers the columns of a frame that has no names, and leaves its index's name empty.
    counting = numbers == [str(number) for number in range(len(numbers))]
    if counting and (words or (not cells[0] and len(numbers) == len(cells) - 1)):
        return True
    recurs = any(
        is_text(cell) and any(row.cells[at : at + 1] == [cell] for row in rows)
        for at, cell in islice(enumerate(cells), 10 * _JUDGED_CELLS)
    )
    alone = len(cells) == 1 and bool(rows) and all("." in row.cells[0] for row in rows)
    if not recurs and (words or (counting and (len(numbers) > 1 or alone))):
        raise InputError(
            f"{table}, line {record.line}: {shown(','.join(cells[:20]))} may be a header or a row of data. "
            "Say which with --header or --no-header."
        )
    return False
