"""JSON Lines: an object a line, whose keys are the columns, or else an array a line.

Its values are read as the cells of CSV are, so a column need not keep to one of JSON's types.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.json

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.content.unread import JSON_DOCUMENT
from tileknn.storage.readers.source import Batch, Request, Source
from tileknn.storage.readers.tables.records import Passage, Record
from tileknn.storage.readers.tables.text_file import TextFile, read_head
from tileknn.storage.readers.tables.text_table import TextTable
from tileknn.storage.wording import list_some

Key = tuple[str, ...]  # From a line's object down to a value.

_DOCUMENT_START = re.compile(rb"\s*(?:[\[{]\s*$|\[\s*[\[{])")
_MOST_LATE_KEYS = 20


class _Whole(str):
    """An integer as it was typed."""


class _Fraction(str):
    """Any other number as it was typed."""


_DECODER = json.JSONDecoder(parse_int=_Whole, parse_float=_Fraction, parse_constant=_Fraction, strict=False)
_ARROW_TYPES = {_Whole: pa.int64(), _Fraction: pa.float64(), bool: pa.bool_(), str: pa.string()}
_ARROW_TYPES[list] = pa.list_(pa.float64())


def _decoded(line: bytes) -> dict[str, Any] | list[Any] | None:
    with suppress(ValueError, RecursionError):
        value = _DECODER.decode(line.decode())
        return value if isinstance(value, dict | list) else None
    return None


def _leaves(value: dict[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, inner in value.items():
        if isinstance(inner, dict):
            yield from _leaves(inner, (*above, name))
        else:
            yield (*above, name), inner


def _cell(value: Any) -> str:
    """A value as the text of a cell. The slice makes a plain `str` of a `_Whole` or a `_Fraction`."""
    return value[:] if isinstance(value, str) else "" if value is None else _spelled(value)


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(one if isinstance(one, _Whole | _Fraction) else _spelled(one) for one in value)}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{_spelled(name)}:{_spelled(one)}' for name, one in value.items())}}}"
    return value if isinstance(value, _Whole | _Fraction) else json.dumps(value, ensure_ascii=False)


def looks_like_json(head: Sequence[bytes]) -> bool:
    """Whether the first lines of a file that is not named so are JSON."""
    first = next(filter(bytes.strip, head), b"")
    return bool(_DOCUMENT_START.match(first)) or _decoded(first) is not None


class JsonLines:
    """A file's lines as the cells of the columns that its first lines show."""

    def __init__(self, text: TextFile, head: Sequence[bytes]) -> None:
        self.text, self.start, self.late_keys = text, 0, set[Key]()
        lines = list(filter(bytes.strip, head))
        if not lines:
            raise InputError(f"{text.location} is empty. Check the step that wrote it.")
        values = list(map(_decoded, lines))
        if _is_document(lines, values):
            raise JSON_DOCUMENT.refusal(text.location)
        self.types: dict[Key, set[type]] = {}  # Of the values in the first lines, besides null.
        for row in values:
            for key, value in _leaves(row) if isinstance(row, dict) else ():
                self.types.setdefault(key, set()).update(() if value is None else [type(value)])
        # A null in place of an object makes no column.
        self._groups = {key[:depth] for key in self.types for depth in range(1, len(key))}
        self.keys = [key for key, found in self.types.items() if found or key not in self._groups]
        self.names = list(map(".".join, self.keys)) or None
        self.width = len(self.keys) or next((len(row) for row in values if isinstance(row, list)), 0)
        self.cells = self.width
        if not self.width:
            raise InputError(f"{text.location}: none of its first lines is a JSON object. Check the path.")

    def passages(self, size: int) -> Iterator[Passage]:
        return self.text.passages(size, " ", False, 0, 1)  # As between spaces, no quote spans lines.

    def records(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[Record]:
        """Yield the cells of each line. A line that is not of the file's kind has none."""
        for number, line in lines:
            if not line.strip():
                continue
            row, cells = _decoded(line), []
            if isinstance(row, dict) and self.keys:
                found = dict(_leaves(row))
                self.note_keys(found)
                cells = [_cell(found.get(key)) for key in self.keys]
            elif isinstance(row, list) and not self.keys:
                cells = list(map(_cell, row))
            yield Record(number, cells, number)

    def note_keys(self, keys: Iterable[Key]) -> None:
        if len(self.late_keys) <= _MOST_LATE_KEYS:
            self.late_keys.update(key for key in keys if key not in self.types and key not in self._groups)

    def fault(self, record: Record) -> str | None:
        if len(record.cells) == self.width:
            return None
        wanted = "one whole JSON object" if self.keys else f"a JSON array of {self.width} values"
        return f"{self.text.location}, line {record.line} (not {wanted})"


def _is_document(lines: Sequence[bytes], values: Sequence[Any]) -> bool:
    """Whether one value spans the lines, or the only line holds all rows, as pandas writes by default."""
    first = values[0]
    if first is None:  # Or else the first row is damaged, and the others show that.
        return lines[0].lstrip().startswith((b"[", b"{")) and 2 * sum(map(bool, values)) <= len(values) - 1
    if len(values) > 1 or not first:
        return False
    if isinstance(first, list):
        return all(isinstance(one, dict | list) for one in first)
    return all(isinstance(one, dict) for one in first.values())


class JsonTable(TextTable):
    """The rows of a file of JSON Lines."""

    lines: JsonLines

    def __init__(self, text: TextFile, request: Request, head: Sequence[bytes], size: float) -> None:
        lines = JsonLines(text, head)
        lists = [at for at, key in enumerate(lines.keys) if lines.types[key] == {list}]
        super().__init__(lines, request, head, list(lines.records(enumerate(head, 1))), size, lists)

    def count_rows(self) -> int:
        passages = self.lines.passages(2**20)
        return sum(len(list(filter(bytes.strip, one.content.splitlines()))) for one in passages)

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        request = self.request
        compares_all = request.schema is not None and request.schema.purpose == "equal"
        takes_every_key = not request.features and (compares_all or not (request.like or self.lengths))
        for batch in super().batches():
            if takes_every_key and self.lines.late_keys:
                raise InputError(
                    f"{self._late_keys_note()} To leave them out, name the others in `--features`."
                )
            yield batch
        if self.lines.late_keys:
            self.warn(self._late_keys_note())

    def _late_keys_note(self) -> str:
        late = sorted(repr(".".join(key)) for key in self.lines.late_keys.copy())  # Other threads add to it.
        return (
            f"{self.name}: keys that its first lines lack are not read, such as {list_some(late[:3])}. "
            "To read one, put it in the first line, as null if need be."
        )

    def _stored_type(self, at: int, wanted: pa.DataType) -> pa.DataType | None:
        """The type as which Arrow reads the column, if that gives what its cells would."""
        found = self.lines.types[self.lines.keys[at]] or {_Fraction if wanted == pa.float64() else str}
        if found <= {_Whole, _Fraction} and wanted == pa.float64():
            return wanted
        if len(found) > 1 or _Fraction in found or (list in found and at not in self.lengths):
            return None
        return _ARROW_TYPES[next(iter(found))] if at not in self.lengths or found <= {list, str} else None

    def _read_passage(self, passage: Passage, types: dict[str, pa.DataType]) -> pa.Table | None:
        if not self.lines.keys:
            return None
        keys = {name: self.lines.keys[int(name)] for name in types}
        stored = {keys[name]: self._stored_type(int(name), wanted) for name, wanted in types.items()}
        # Arrow would also take an object on several lines, or several on one.
        lines = list(filter(None, map(bytes.strip, passage.content.splitlines())))
        if any(kind is None for kind in stored.values()) or not all(
            line[:1] + line[-1:] == b"{}" for line in lines
        ):
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(passage.content),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(passage.content) + 1),
                pyarrow.json.ParseOptions(explicit_schema=pa.schema(_fields(stored))),
            )
            found = dict(_columns(table.column_names, table.columns))
            self.lines.note_keys(found)
            columns = [_as_cells(found[keys[name]], wanted) for name, wanted in types.items()]
        except pa.ArrowException:
            return None
        return pa.table(columns, list(types)) if table.num_rows == len(lines) else None


def _fields(types: dict[Key, pa.DataType]) -> list[pa.Field]:
    groups: dict[str, dict[Key, pa.DataType]] = {}
    for key, kind in types.items():
        groups.setdefault(key[0], {})[key[1:]] = kind
    if any(() in inner and len(inner) > 1 for inner in groups.values()):
        raise pa.ArrowInvalid("a key holds both values and objects")
    return [
        pa.field(name, inner[()] if () in inner else pa.struct(_fields(inner)))
        for name, inner in groups.items()
    ]


def _columns(names: Iterable[str], columns: Iterable[Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, column in zip(names, columns, strict=True):
        if pa.types.is_struct(column.type):
            yield from _columns([field.name for field in column.type], column.flatten(), (*above, name))
        else:
            yield (*above, name), column


def _as_cells(column: Any, wanted: pa.DataType) -> Any:
    """Cast a column to the type that its cells are read as. Categories and vectors can stay as they are."""
    if pa.types.is_dictionary(wanted) or pa.types.is_list(column.type):
        return column
    return column.cast(wanted).fill_null("") if wanted == pa.string() else column.cast(wanted)


def open_json_lines(location: Location, request: Request) -> Source:
    text = TextFile(location, request)
    return JsonTable(text, request, *read_head(text, request.memory))
