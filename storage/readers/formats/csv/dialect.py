"""What the first lines of a delimited file show: its separator, its header, where its rows start."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.readers.columns.source_columns import as_position
from tileknn.storage.readers.source import Request
from tileknn.storage.readers.tables.records import Record, split_records
from tileknn.storage.readers.tables.vector_cells import is_vector
from tileknn.storage.readers.values.numerals import is_number, is_text
from tileknn.storage.schema import name_key
from tileknn.storage.wording import quoted

_SEPARATORS = "\t;|,"
_SEPARATOR_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_SAMPLED_CELLS = 200  # Of each row: enough to tell names from numbers, however wide the table.
_LEAST_ROWS, _MOST_ROWS = 5, 50  # That a first line of numbers is compared with.
_LEAST_ORDERED = 8  # So many numbers are in order by chance in one line of 20,000.


def _is_numeric(cell: str) -> bool:
    return is_number(cell) or is_vector(cell)


def _is_word(cell: str) -> bool:
    return is_text(cell) and not is_vector(cell)


@dataclass(frozen=True)
class Dialect:
    """How a delimited file is laid out."""

    separator: str
    padded: bool  # Spaces follow each separator, and are no part of the cells.
    names: list[str] | None
    width: int
    cells: int  # More than `width` where rows end in separators with nothing after them.
    skipped_lines: int  # Titles and the header.
    sample: list[Record]  # The first rows.
    warnings: tuple[str, ...]


def _filled_records(lines: Iterable[tuple[int, bytes]], separator: str, padded: bool) -> list[Record]:
    return [record for record in split_records(lines, separator, padded) if any(map(str.strip, record.cells))]


def find_dialect(table: str, head: Sequence[bytes], request: Request) -> Dialect | None:
    """The dialect that `head`, the file's first lines, shows. None if they hold nothing."""
    lines = list(enumerate(head, 1))
    separator = _SEPARATOR_WORDS.get(request.separator or "", request.separator)
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n\0'):
        raise InputError(f"`--separator` takes one ASCII character, tab or space, not {separator!r}.")
    if head and (hint := re.fullmatch(rb'"?sep=([\t -~])"?[,;\s]*', head[0], re.IGNORECASE)):  # Excel's.
        separator, lines = separator or hint[1].decode(), lines[1:]
    separator = separator or _find_separator(lines)
    records = _filled_records(lines, separator, separator == " ")
    padded = separator == " " or _is_padded(records)
    if padded:
        records = _filled_records(lines, separator, padded)
    if not records:
        return None
    _refuse_cut_vectors(table, records, separator)
    has_counts = separator == " " and _starts_with_counts(records)
    cells = _usual_length(records[has_counts:])
    at, start = (None, 1) if has_counts else _find_header(table, records, cells, request, separator)
    sample, warnings = records[start:], []
    is_short = start == 1 and cells == 2 and head[0].startswith(b'"') and request.header is not False
    if at is None and is_short and _has_row_names(sample, head):
        at = 0  # R's header above one column looks like a title.
    skipped = records[start - 1].last_line if start else len(head) - len(lines)
    names = None if at is None else list(records[at].cells)
    if names is None and start > _comments(records) and not has_counts:
        warnings.append(
            f"{table} has no header, and what stands above line {skipped + 1} was taken for a title."
        )
    if names is not None:
        names[0] = names[0].removeprefix("# ")  # NumPy's savetxt.
        if separator == " " and names[0] == "#" and len(names) == cells + 1:
            del names[0]
    usual = [record.cells for record in sample if len(record.cells) == cells]
    filled = max(map(_filled_length, usual), default=0)
    if (
        names is not None
        and len(names) == filled - 1
        and (_has_row_names(sample, head) or _begins_with_words(usual))
    ):
        names.insert(0, "")
    width = filled if names is None else _filled_length(names)
    if names is not None and len(names) >= filled:
        width = max(width, filled)
    cells = max(cells, width) if filled <= width else width
    if names is None and cells > width and any(str(one).startswith("-") for one in request.roles.values()):
        warnings.append(f"{table}: rows end in an empty cell, so the last column is taken to be {width - 1}.")
    return Dialect(separator, padded, names and names[:width], width, cells, skipped, sample, tuple(warnings))


def _refuse_cut_vectors(table: str, records: Sequence[Record], separator: str) -> None:
    """Refuse vectors that the separator cuts up, since `[1` and `3]` would pass for categories."""
    line, cells, _ = records[max(len(records) - 2, min(1, len(records) - 1))]
    opens = [at for at, cell in enumerate(cells) if cell.lstrip().startswith("[") and "]" not in cell]
    closes = [at for at, cell in enumerate(cells) if cell.rstrip().endswith("]") and "[" not in cell]
    if opens and closes and is_vector(",".join(cells[opens[0] : closes[0] + 1])):
        raise InputError(
            f"{table}, line {line}: the separator {separator!r} also stands within a vector. Put each vector "
            'in quotes, as in "[1,2,3]", or set the columns apart with tabs and pass `--separator tab`.'
        )


def _starts_with_counts(records: Sequence[Record]) -> bool:
    """Whether the first line has the number of words and their dimension, as in a file of word vectors."""
    first, rows = records[0].cells, [record.cells for record in records[1:]]
    if len(first) != 2 or not all(re.fullmatch("[0-9]{1,12}", cell) for cell in first) or not rows:
        return False
    is_headed = len(rows[0]) == int(first[1]) + 1 and len(rows) <= int(first[0])
    return is_headed and (len(rows[0]) > 2 or _is_word(rows[0][0]))


def _has_row_names(rows: Sequence[Record], head: Sequence[bytes]) -> bool:
    """Whether each row begins with a name, quoted or counting, as R's `write.table` puts there."""
    names = [row.cells[0] for row in rows]
    are_quoted = all(head[row.line - 1].startswith(b'"') for row in rows)
    are_counting = len(rows) > 2 and names == [str(number + 1) for number in range(len(rows))]
    return len(set(names)) == len(names) and (are_quoted or are_counting)


def _begins_with_words(rows: Sequence[Sequence[str]]) -> bool:
    """Whether only the first column has words, so that it is the one which a short header leaves out."""
    return all(_is_word(row[0]) and not any(map(_is_word, row[1:_SAMPLED_CELLS])) for row in rows)


def _filled_length(cells: Sequence[str]) -> int:
    return next((length for length in range(len(cells), 0, -1) if cells[length - 1].strip()), 0)


def _usual_length(records: Sequence[Record]) -> int:
    """The number of cells in a row of the table. Titles are short, so longer records count for more."""
    lengths = Counter(len(record.cells) for record in records[_comments(records) :] or records)
    return max(lengths, key=lambda length: (lengths[length] * min(length, 3), length))


def _comments(records: Sequence[Record]) -> int:
    """How many of the first records are remarks. An id may start with '#' too, but numbers follow it."""
    for index, (_, cells, _) in enumerate(records):
        others = cells[1:_SAMPLED_CELLS]
        allowed = len(others) // 2 if cells[0].startswith("# ") else 0
        if cells[0] != "#" and (not cells[0].startswith("#") or sum(map(_is_numeric, others)) > allowed):
            return index
    return len(records)


def _is_padded(records: Sequence[Record]) -> bool:
    # Not all of them: a quoted cell after padding is split at each separator inside it.
    later = [
        cell for record in records[len(records) // 2 :] for cell in record.cells[1:_SAMPLED_CELLS] if cell
    ]
    return sum(cell[0] == " " for cell in later) > 0.7 * len(later)


def _find_separator(lines: Sequence[tuple[int, bytes]]) -> str:
    """Guess the separator: one that gives a header as wide as the rows, and of those the one that makes
    numbers of the most text. So 1,5;2,5 has two numbers, and not three cells."""
    scores, numeric, fitting = {}, {}, {}
    for separator in _SEPARATORS + " ":
        if any(separator.encode() in line for _, line in lines):
            records = _filled_records(lines, separator, padded=True)
            length = _usual_length(records) if records else 0
            rows = [record.cells[:_SAMPLED_CELLS] for record in records if len(record.cells) == length]
            if length > 1:
                digits = sum(len(cell) for row in rows[-20:] for cell in row if _is_numeric(cell))
                headed = digits > 0 and not any(map(_is_numeric, rows[0]))
                scores[separator] = headed, digits, length
                numeric[separator], fitting[separator] = digits > 0, len(rows)
    # Spaces are in titles and in values such as `36 months` too, so they count only where nothing else
    # separates numbers, or splits more of the lines alike.
    splits_numbers = scores.pop(" ", None) and numeric[" "]
    if splits_numbers and not any(numeric[one] or fitting[one] > fitting[" "] for one in scores):
        in_vectors = any(is_vector(record.cells[0]) for record in _filled_records(lines, ",", padded=True))
        if not in_vectors:
            return " "
    return max(scores, key=scores.__getitem__, default=",")


def _find_header(
    table: str, records: Sequence[Record], length: int, request: Request, separator: str
) -> tuple[int | None, int]:
    """The places among `records` of the header, if there is one, and of the first row."""
    rows = [record.cells for record in records if len(record.cells) == length]
    below = rows[len(rows) // 2 :][:20]
    sampled = sorted({*range(length)[: _SAMPLED_CELLS // 2], *range(length)[-_SAMPLED_CELLS // 2 :]})
    numeric = [at for at in sampled if any(_is_numeric(row[at]) for row in below)]

    def count(test: Callable[[str], bool], cells: list[str]) -> int:
        return sum(test(cells[at]) for at in numeric if at < len(cells))

    def is_title(cells: list[str]) -> bool:
        """Whether it is a mostly empty row that starts with words, such as `Exported,2024,,,`."""
        if len(cells) == 1 and all(_is_numeric(separator.join(row)) for row in below):
            return False  # Or else the header of a single column, of numbers such as 1,5.
        filled = _filled_length(cells)
        if len(cells) < length:
            return _is_word(cells[0]) and filled <= max(1, length // 2)
        return _is_word(cells[0]) and 2 * filled <= min(length, max(map(_filled_length, below)))

    def is_data(cells: list[str]) -> bool:
        return (
            len(cells) >= length - 1 and 2 * count(_is_numeric, cells) > len(numeric) and not is_title(cells)
        )

    def may_be_header(index: int) -> bool:
        cells = records[index].cells
        if index < comments:
            return len(cells) - (cells[0] == "#" and separator == " ") == length and index == comments - 1
        if len(cells) == length:
            return not is_title(cells) and (not numeric or count(_is_word, cells) > 0)
        return not is_title(cells) and not any(map(_is_numeric, cells[:_SAMPLED_CELLS]))

    def merit(index: int) -> tuple[bool, bool, int, int]:
        # A row of group titles above the header repeats itself, and a row of units comes after it.
        cells = records[index].cells
        fits = _filled_length(cells) <= length <= len(cells) + 1
        return fits, index >= comments, len(set(map(name_key, cells)) - {""}), -index

    comments = _comments(records)
    first = next((at for at, record in enumerate(records) if is_data(record.cells)), len(records))
    start = next(
        (at for at in range(comments, first) if not is_title(records[at].cells)), max(first, comments)
    )
    if request.header is False:
        return None, start
    header = _named_header(records[: first + 1], length, request)
    if header is None:
        header = max(filter(may_be_header, range(first)), key=merit, default=start)
        rest = records[header + 1 :]
        if header == len(records):
            return None, start
        if not request.header and (
            _holds_values(table, records[header], records[start:], request)
            or not _is_header(table, records[header], rest, numeric)
        ):
            return None, start
    return header, header + 1


def _named_header(records: Sequence[Record], length: int, request: Request) -> int | None:
    """The record that holds the names that the user, or the training table, gave."""
    trained = {name_key(name) for name in (request.like and request.like.feature_names) or ()}
    given = [*request.roles.values(), *(request.features or ()), *request.drop]
    wanted = {name_key(name) for name in given if as_position(name) is None} | set(filter(_is_word, trained))

    def hits(index: int) -> tuple[int, bool, int]:
        names = set(map(name_key, records[index].cells))
        count = len(wanted & names) + (len(trained) > 1 and trained <= names)
        return count, len(records[index].cells) == length, len(names)

    best = max(range(len(records)), key=hits)
    return best if hits(best)[0] else None


def _is_header(table: str, record: Record, rows: Sequence[Record], numeric: Sequence[int]) -> bool:
    """Whether a line names the columns, judged by its cells above the `numeric` ones. Raises if unclear."""
    cells = [cell.strip() for cell in record.cells]
    numbers = [cell for cell in cells if _is_numeric(cell)]
    words = sum(_is_word(cells[at]) for at in numeric if at < len(cells))
    if not numbers:
        if list(numeric) == [0] and not cells[0]:  # Above an index, which is the only column of numbers.
            return True
        return bool(words) or not numeric or (bool(rows) and len(cells) != len(rows[0].cells))
    if words > len(numbers):
        return True
    # pandas numbers the columns of a frame that has no names, and leaves its index's name empty.
    counting = numbers == [str(number) for number in range(len(numbers))]
    if counting and (words or (not cells[0] and len(numbers) == len(cells) - 1)):
        return True
    recurs = any(
        _is_word(cell) and any(row.cells[at : at + 1] == [cell] for row in rows)
        for at, cell in islice(enumerate(cells), 10 * _SAMPLED_CELLS)
    )
    alone = len(cells) == 1 and bool(rows) and all("." in row.cells[0] for row in rows)
    scale = bool(rows) and _is_scale(cells) and not _is_scale(rows[0].cells)
    if not recurs and (
        words or scale or _stands_apart(cells, rows, numeric) or (counting and (len(numbers) > 1 or alone))
    ):
        raise _header_or_row(table, record)
    return False


def _holds_values(table: str, record: Record, rows: Sequence[Record], request: Request) -> bool:
    """Whether a line of words is a row and no header: most of its words recur in their columns, or are
    categories of the training rows."""
    cells = [cell.strip() for cell in record.cells[:_SAMPLED_CELLS]]
    if any(map(_is_numeric, cells)):
        return False
    trained = (
        {value for values in request.like.categories.values() for value in values} if request.like else ()
    )
    # A header comes again where files were joined.
    others = [row.cells for row in rows if row.cells != record.cells and len(row.cells) == len(record.cells)]
    known = [
        cell in trained or any(row[at].strip() == cell for row in others)
        for at, cell in enumerate(cells)
        if _is_word(cell)
    ]
    if any(known) and 2 * sum(known) == len(known):
        raise _header_or_row(table, record)
    return 2 * sum(known) > len(known)


def _header_or_row(table: str, record: Record) -> InputError:
    line = quoted(",".join(cell.strip() for cell in record.cells[:20]))
    return InputError(
        f"{table}, line {record.line}: {line} may be a header or a row of data. Say which with `--header` or "
        "`--no-header`."
    )


def _stands_apart(cells: Sequence[str], rows: Sequence[Record], numeric: Sequence[int]) -> bool:
    """Whether a line of distinct numbers is unlike the rows, as a header of wavelengths or of genes' numbers
    is. Either many of them are in order, or they are whole or in order, and each far outside its column."""
    places = [at for at in numeric if at < len(cells) and math.isfinite(_as_float(cells[at]))]
    first = [_as_float(cells[at]) for at in places]
    others = [row.cells for row in rows if len(row.cells) == len(cells)][:_MOST_ROWS]
    if len(others) < _LEAST_ROWS or not 3 <= len(set(first)) == len(first):
        return False
    if not (_is_ordered(first) or all(map(float.is_integer, first))):
        return False
    below = np.array([[_as_float(row[at]) for at in places] for row in others])
    if len(first) >= _LEAST_ORDERED and _is_ordered(first) and not any(map(_is_ordered, below.tolist())):
        return True
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduce(below), np.fmax.reduce(below)
        return bool((high > low).any() and ((first < 2 * low - high) | (first > 2 * high - low)).all())


def _is_ordered(numbers: Sequence[float]) -> bool:
    return all(a < b for a, b in pairwise(numbers)) or all(a > b for a, b in pairwise(numbers))


def _as_float(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def _is_scale(cells: Sequence[str]) -> bool:
    """Whether the numbers among the cells climb evenly, as years and wavelengths in a header do."""
    numbers = [cell.strip() for cell in cells if _is_numeric(cell)]
    if len(numbers) < 2 or not all(re.fullmatch(r"[1-9]\d{2,4}", number) for number in numbers):
        return False
    steps = {int(later) - int(earlier) for earlier, later in pairwise(numbers)}
    return steps == {1} or (len(steps) == 1 and min(steps) > 0 and len(numbers) > 2)
