"""The memory that a writer will need, and the size of its file, from a result's shapes alone."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.lists import BY_NEIGHBOR, is_flat, list_lengths
from tileknn.storage.store.manifest import ResultManifest
from tileknn.storage.store.maps import table_coordinates
from tileknn.storage.store.result_columns import INTEGER, Column, table_columns

_USUAL_TEXT_BYTES = 64
HELD_ID_BYTES = 2**24  # Of the training rows' ids, a writer may hold so much: a quarter of its least memory.
# Row groups are part of the bytes, so their size is fixed, and small enough for the least memory.
_GROUP_LINES, _GROUP_CELLS = 2**16, 2**21
_PART_GROUPS = 32  # In each file of a folder of parts.
_LEAST_WIDTH = 5  # Parts are cut as if a table had at least so many plain columns.
# Arrow holds about this much for each column, and for each column of each row group until the file is closed.
_COLUMN_BYTES, _FOOTER_BYTES = 2500, 1200
_STORED_FOOTER_BYTES = 150
# A cell's usual bytes by the kind of its dtype: in Parquet, and as text with a separator.
_BINARY_BYTES, _TEXT_BYTES = {"f": 8, "i": 4, "u": 4, "b": 1}, {"f": 19, "i": 8, "u": 8, "b": 5}
_RANK_CHARACTERS = 3


def shown_columns(manifest: ResultManifest, arrays: Iterable[str]) -> dict[str, Column]:
    """Which of a finished result's arrays its table shows, besides the kept columns."""
    # A kept column may have the name of one of ours that this result lacks.
    own = set(arrays) - {column["array"].removesuffix(".text") for column in manifest.kept}
    may_lack = manifest.reading.bad_rows == "skip" or manifest.summary["unanswered"] > 0
    may_lack |= manifest.map is not None
    return table_columns(manifest.kind, own, may_lack_answers=may_lack)


def count_lines(search: ResultStore) -> int:
    """The lines of a search's table: one for each neighbor, and one for each query without an answer."""
    found = search.manifest.summary
    if is_flat(search):
        return found["pairs"] + found["unanswered"] + found.get("masked", 0)
    lines = sum(int(lengths.clip(min=1).sum()) for lengths in list_lengths(search, _GROUP_CELLS))
    return lines - found.get("deleted_rows", 0)


class TableShape(NamedTuple):
    """The shapes of a result, from which the sizes of its table follow."""

    command: str
    rows: int
    arrays: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]  # Name → a row's shape and its dtype.
    longest_text: int
    kept: int = 0  # The columns that are copied from the queries, or are their coordinates.

    @staticmethod
    def of(result: ResultStore) -> "TableShape":
        manifest, rows = result.manifest, result.arrays["status"].shape[0]
        shown = {name: result.arrays[name] for name in shown_columns(manifest, result.arrays)}
        arrays = {name: (array.shape[1:], array.dtype) for name, array in shown.items()}
        copied = len(manifest.kept) + len(table_coordinates(manifest.map))
        table = TableShape(result.kind, rows, arrays, manifest.longest_text, copied)
        return table.with_pairs(result.arrays["indices"].shape[0]) if is_flat(result) else table

    def with_pairs(self, pairs: int) -> "TableShape":
        """The shape of a result with that many pairs in all, as if each list had the mean length."""
        each = (max(1, round(pairs / max(1, self.rows))),)
        lists = {name: (each, dtype) for name, (_, dtype) in self.arrays.items() if name in BY_NEIGHBOR}
        return self._replace(arrays={**self.arrays, **lists})

    @property
    def columns(self) -> dict[str, Column]:
        """The columns that the table may have, besides the rank and the kept ones."""
        return table_columns(self.command, {"id", "status", *self.arrays}, may_lack_answers=True)

    @property
    def k(self) -> int:
        return self.arrays["distances"][0][0] if "distances" in self.arrays else 0

    @property
    def query_lines(self) -> int:
        return self.k if self.command == "search" else 1

    @property
    def class_columns(self) -> int:
        return sum(self.arrays[name][0][0] for name, column in self.columns.items() if column.per == "class")

    @property
    def width(self) -> int:
        """The most columns that its table has."""
        plain = (self.command == "search") + sum(column.per != "class" for column in self.columns.values())
        return max(_LEAST_WIDTH, plain) + self.class_columns + self.kept

    def rows_in(self, lines: int) -> int:
        """The queries in a batch of about that many lines: fewer where text is long, but at least one."""
        lines //= 1 + self.longest_text * (1 + self.kept // 4) // _USUAL_TEXT_BYTES
        return max(1, lines // self.query_lines)

    @property
    def row_groups(self) -> int:
        return math.ceil(self.rows / self.rows_in(row_group_lines(self.width)))

    @property
    def part_rows(self) -> int:
        return _PART_GROUPS * self.rows_in(row_group_lines(self.width))

    def one_part(self) -> "TableShape":
        """The shape of the largest file in a folder of parts."""
        return self._replace(rows=min(self.rows, self.part_rows))


def row_group_lines(width: int) -> int:
    return min(_GROUP_LINES, _GROUP_CELLS // width)


def writer_bytes(suffix: str, table: TableShape) -> int:
    """The least memory in which the file can be written; 0 where any will do."""
    if suffix != ".parquet":
        return 0
    names = table.class_columns * table.longest_text * (8 + 3 * table.row_groups)
    return table.width * (_COLUMN_BYTES + table.row_groups * _FOOTER_BYTES) + names


def file_bytes(suffix: str, table: TableShape) -> int:
    """About the size of the file, were nothing to compress; 0 for a store."""
    k, is_text = table.k, suffix in (".csv", ".tsv")
    if not is_text and suffix != ".parquet":
        return table.rows * {".ivecs": 4 * k + 4, ".ibin": 8 * k + 4, ".npz": 12 * k + 4}.get(suffix, 0)
    # Parquet keeps what a query's lines repeat only once, and the ranks in a few bits.
    repeats = table.query_lines if is_text else 1
    row = repeats * table.kept * (table.longest_text + 1)
    if is_text and table.command == "search":
        row += k * _RANK_CHARACTERS
    for name, column in table.columns.items():
        shape, dtype = table.arrays.get(name, ((), INTEGER))  # Without ids, the rows are numbered.
        text = (column.longest_text or table.longest_text) + 1
        cell = (_TEXT_BYTES if is_text else _BINARY_BYTES).get(dtype.kind, text)
        if column.per == "class":  # At most k are not 0.
            row += shape[0] * (2 if is_text else 1) + min(k, shape[0]) * cell
        else:
            row += cell * (k if column.per == "neighbor" else repeats)
    header = table.class_columns * (table.longest_text + 12)
    if not is_text:
        header = (table.row_groups + 2) * (header + table.width * _STORED_FOOTER_BYTES)
    return header + table.rows * row
