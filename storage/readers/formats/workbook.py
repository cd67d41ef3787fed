"""Excel's workbooks. A sheet is written out as CSV, line for row, and is then read as any CSV file is."""

import csv
import datetime
import io
import re
import shlex
import tempfile
import threading
import warnings
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import IO, Any, NamedTuple

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.raw_array import TooLittleMemoryError
from tileknn.storage.readers.columns.source_columns import as_position
from tileknn.storage.readers.content.compression import naming_damage
from tileknn.storage.readers.formats.csv.reader import delimited_table
from tileknn.storage.readers.source import Request, Source
from tileknn.storage.readers.tables.text_file import PIECE_BYTES, TextFile
from tileknn.storage.readers.values.numerals import PLAIN, Notation, find_notation, named_notation
from tileknn.storage.schema import name_key
from tileknn.storage.wording import list_some

# What openpyxl holds: every text of the workbook, and something of each row that it has passed.
_MOST_ROWS = 2**20
_TEXT_GROWTH, _ROW_BYTES, _SIZED_ROW_BYTES = 8, 128, 768
_MOST_CACHED = 4
_FIRST_ROWS = 200
_MERGE_BYTES = 256
_FORMULA = re.compile(rb"<(?:\w+:)?f[\s/>]")
_MERGE = re.compile(rb"<(?:\w+:)?mergeCell\s[^>]*?ref=.([A-Z]+\d+:[A-Z]+\d+)")
_NOT_CALCULATED = re.compile(rb"fullCalcOnLoad=.(1|true)")
_ESCAPED_CONTROL = re.compile(r"(?<!_x005F)_x00[01][0-9A-Fa-f]_")  # Such as a carriage return.


class _Markup(NamedTuple):
    """What a sheet's XML shows, and openpyxl would tell only by holding all its cells."""

    has_formulas: bool
    # By the row where cells that are merged downward begin: the column and the last row of each.
    merged: dict[int, list[tuple[int, int]]]


class _WrittenSheet:
    """A sheet as CSV in a temporary file."""

    def __init__(self, title: str, rest: str, notation: Notation, rows: Iterator[list[str]]) -> None:
        self.notation = notation
        self.title, self.rest = title, rest  # With what was left of the path after the sheet's name.
        self.file, self.lock = tempfile.TemporaryFile(prefix="tileknn-"), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="", prefix="tileknn-") as uneven:
            writer, starts, stop = csv.writer(uneven), {False: set[int](), True: set[int]()}, 0
            for cells in rows:
                filled = [at for at, cell in enumerate(cells) if cell.strip()]
                writer.writerow(cells[: filled[-1] + 1] if filled else [])
                starts[len(filled) > 1].update(filled[:1])
                stop = max([stop, *(at + 1 for at in filled[-1:])])
            start = min(starts[True] or starts[False], default=0)  # A title may stand to the table's left.
            uneven.seek(0)
            text = io.TextIOWrapper(self.file, "utf-8", newline="")
            writer = csv.writer(text, lineterminator="\n")
            for cells in csv.reader(uneven):
                cells = cells[start:] or cells[-1:]
                is_blank = not cells and stop - start == 1  # Any other empty row gets its separators.
                writer.writerow([] if is_blank else cells + [""] * (stop - start - len(cells)))
            self.size = text.detach().tell()


# A job opens its input several times, and openpyxl is slow. The key holds the checksums of the content.
_CACHED: dict[tuple[Any, ...], _WrittenSheet] = {}
_WRITING = threading.Lock()  # Warning filters, too, are shared by all threads.


class SheetText(TextFile):
    """The sheet that `path` begins with, or else the only one. `rest` is what follows its name."""

    separator = ","

    def __init__(self, location: Location, path: str, request: Request) -> None:
        super().__init__(location, request)
        named = [one for role, one in request.roles.items() if role not in request.optional]
        named += request.features or (request.like and request.like.feature_names) or ()
        self._wanted = {name_key(one) for one in named if isinstance(one, str) and as_position(one) is None}
        with location.open() as file, _WRITING, warnings.catch_warnings(action="ignore"):
            if file.read(4) == b"\xd0\xcf\x11\xe0":
                raise InputError(
                    f"{location} has a password, or Excel's old format. Save it as a plain .xlsx."
                )
            # openpyxl passes on whatever its parsers raise.
            with (
                naming_damage(str(location), (Exception,), ".xlsx workbook"),
                zipfile.ZipFile(file) as archive,
            ):
                content = [(one.filename, one.CRC, one.file_size) for one in archive.infolist()]
                key = (*content, path, request.decimal, *sorted(self._wanted))
                sheet = _CACHED.pop(key, None) or self._write(file, archive, path, request)
            self._sheet = _CACHED[key] = sheet
            if len(_CACHED) > _MOST_CACHED:
                del _CACHED[next(iter(_CACHED))]
        self.name, self.rest = f"{location}/{self._sheet.title}", self._sheet.rest
        self.notation = self._sheet.notation

    def size(self) -> float:
        return self._sheet.size

    def _pieces(self) -> Iterator[bytes]:
        for start in range(0, self._sheet.size, PIECE_BYTES):
            with self._sheet.lock:
                self._sheet.file.seek(start)
                piece = self._sheet.file.read(PIECE_BYTES)
            yield piece

    def _write(self, file: IO[bytes], archive: zipfile.ZipFile, path: str, request: Request) -> _WrittenSheet:
        """Write the chosen sheet out as CSV, and refuse it if openpyxl would need too much memory."""
        held, row_bytes = 0, _ROW_BYTES
        for member in archive.infolist():
            held += _TEXT_GROWTH * member.file_size * member.filename.lower().endswith("sharedstrings.xml")
            if "worksheets/" in member.filename:
                with archive.open(member) as stream:
                    row_bytes = _SIZED_ROW_BYTES if stream.read(2**16).count(b' ht="') > 5 else row_bytes

        def check_memory(rows: int, copies: int = 1) -> None:
            """The refusal asks for what the longest sheet would need, since this one's end is not known."""
            if copies * (held + rows * row_bytes) > request.memory:
                most = 2 * (held + max(rows, _MOST_ROWS) * row_bytes)
                raise TooLittleMemoryError(self.name, most, request.memory, "save the sheet as CSV")

        check_memory(0)
        with closing(_load(file, with_formulas=False)) as book:
            sheet, rest = self._choose(book, path)
            # Only numbers that were typed as text have a decimal mark. The others are written with the same.
            notation = named_notation(request) or PLAIN
            with suppress(InputError):
                notation = find_notation("", enumerate(_first_texts(sheet)), "", request) or PLAIN

            markup = _read_markup(sheet)
            held += _MERGE_BYTES * sum(map(len, markup.merged.values()))
            # A program that cannot calculate saves no value or a 0, and asks Excel to calculate.
            indexes = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
            lacks_value = _is_blank_or_zero if any(map(_NOT_CALCULATED.search, indexes)) else _is_blank

            def rows() -> Iterator[list[str]]:
                is_suspect = False
                for number, row in enumerate(_rows(sheet)):
                    check_memory(number)
                    is_suspect = is_suspect or (markup.has_formulas and any(map(lacks_value, row)))
                    yield [_spelled(cell.value, notation) for cell in row]
                if is_suspect:
                    check_memory(number, copies=2)
                    self._refuse_uncomputed(file, sheet, lacks_value)

            return _WrittenSheet(sheet.title, rest, notation, _unmerged(rows(), markup))

    def _choose(self, book: Any, path: str) -> tuple[Any, str]:
        """Return the sheet that `path` begins with, or else the only one that fits, and the rest of the
        path."""
        name, _, rest = path.partition("/")
        named = [one for one in book.worksheets if name and name_key(one.title) == name_key(name)]
        if named:
            return next((one for one in named if one.title == name), named[0]), rest
        shown = [one for one in book.worksheets if one.sheet_state == "visible"]
        filled = [one for one in shown if any(cell.value is not None for row in _rows(one) for cell in row)]
        if len(filled) > 1 and self._wanted:
            filled = [
                one for one in filled if self._wanted <= set(map(name_key, _first_texts(one)))
            ] or filled
        if len(filled) > 1:
            largest = max(filled, key=lambda one: sum(1 for _ in islice(_rows(one), _FIRST_ROWS)))
            raise InputError(
                f"{self.location} has the sheets {list_some(repr(one.title) for one in filled)}. Name one, "
                f"as in {shlex.quote(f'{self.location}/{largest.title}')}."
            )
        return (filled or book.worksheets)[0], path

    def _refuse_uncomputed(self, file: IO[bytes], sheet: Any, lacks_value: Callable[[Any], bool]) -> None:
        """Refuse formulas that Excel has never computed, whose cells would look empty or zero."""
        with closing(_load(file, with_formulas=True)) as book:
            for values, formulas in zip(_rows(sheet), _rows(book[sheet.title]), strict=True):
                for cell, formula in zip(values, formulas, strict=True):
                    if lacks_value(cell) and formula.data_type == "f":
                        raise InputError(
                            f"{self.location}/{sheet.title}: the formula in {cell.coordinate} has never been "
                            "computed. Open the workbook in Excel or LibreOffice, recalculate it all "
                            "(Ctrl+Alt+F9, or in LibreOffice Ctrl+Shift+F9), and save it again."
                        )


def _load(file: IO[bytes], *, with_formulas: bool) -> Any:
    return openpyxl.load_workbook(file, read_only=True, data_only=not with_formulas, keep_links=False)


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some programs state too few rows, and the others would be lost.
    yield from sheet.iter_rows()


def _read_markup(sheet: Any) -> _Markup:
    has_formulas, merged, rest = False, dict[int, list[tuple[int, int]]](), b""
    with sheet._get_source() as stream:
        while piece := stream.read(PIECE_BYTES):
            tags, end, rest = (rest + piece).rpartition(b">")
            has_formulas = has_formulas or _FORMULA.search(tags + end) is not None
            for cells in _MERGE.findall(tags) if b"mergeCell" in tags else ():
                left, top, _, bottom = range_boundaries(cells.decode())
                merged.setdefault(top, []).append((left - 1, bottom))
    return _Markup(has_formulas, merged)


def _unmerged(rows: Iterator[list[str]], markup: _Markup) -> Iterator[list[str]]:
    """Repeat a merged cell in each of its rows, unless that has nothing else, as below a tall header."""
    above: dict[int, tuple[str, int]] = {}  # By column, a merged cell's text and its last row.
    for number, cells in enumerate(rows, 1):
        above = {at: one for at, one in above.items() if number <= one[1]}
        for at, (text, _) in above.items() if above and any(map(str.strip, cells)) else ():
            cells += [""] * (at + 1 - len(cells))
            cells[at] = text
        above |= {at: (cells[at], last) for at, last in markup.merged.get(number, ()) if at < len(cells)}
        yield cells


def _first_texts(sheet: Any) -> list[str]:
    values = (cell.value for row in islice(_rows(sheet), _FIRST_ROWS) for cell in row)
    return [_spelled(value, PLAIN) for value in values if isinstance(value, str)]


def _spelled(value: Any, notation: Notation) -> str:
    if isinstance(value, float):
        return repr(value).replace(".", notation.decimal)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    text = "" if value is None else str(value)
    if "_x00" in text:
        text = _ESCAPED_CONTROL.sub(lambda found: unescape(found[0]), text)
    return " ".join(text.splitlines())  # A line break would make the lines' numbers differ from the rows'.


def _is_blank(cell: Any) -> bool:
    """Whether a cell is in the file, but has no value."""
    return isinstance(cell, ReadOnlyCell) and cell.value is None and cell.data_type == "n"


def _is_blank_or_zero(cell: Any) -> bool:
    return _is_blank(cell) or (cell.data_type == "n" and cell.value == 0)


def open_workbook(location: Location, request: Request, sheet: str = "") -> Source:
    text = SheetText(location, sheet, request)
    if text.rest:
        raise InputError(f'{location} has no sheet {sheet!r}. Its rows are in "{text.name}".')
    return delimited_table(text, request)
