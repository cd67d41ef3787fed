"""Writes a result as CSV or TSV.

Arrow spells the cells, but they are quoted here: its writer quotes all text or none, and we promise quotes
only where they are needed. Python's writer cannot be told to quote a formula after a `;`.
"""

from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tileknn.storage.prefetch import map_ahead
from tileknn.storage.rows import Array
from tileknn.storage.store.group import ResultStore
from tileknn.storage.writers.table import ResultTable

_FORMULA = r"^'*([\t\r]| *[-+=@])"
_HARMLESS = r"^'* *[-+]((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?)? *$"  # A number, or a lone sign.
_CELL_BYTES = 512  # A cell as a Python string and in each of its forms on the way out.
_BATCH_LINES, _FEWEST_SHARED_LINES = 2**16, 2**10
_MOST_THREADS = 4  # One thread reads the lines and writes their text, and keeps no more busy.


def is_formula(text: pa.Array) -> pa.Array:
    """Which cells a spreadsheet would run, or look like such a cell with its guard."""
    return pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))


def write_delimited(
    result: ResultStore, stream: BinaryIO, separator: str, *, raw_text: bool, memory: int, threads: int
) -> int:
    """Write the table, and return the number of cells that were guarded. Up to so many threads spell it."""
    table, guarded, threads = ResultTable(result, typed=False), 0, min(threads, _MOST_THREADS)
    header = (names for field in table.schema for names in table.names(field))
    for number, names in enumerate(header):
        cells, count = _spelled(pa.array(names), separator, raw_text)
        stream.write((separator * bool(number) + separator.join(cells.to_pylist())).encode())
        guarded += count
    stream.write(b"\n")
    lines, spell = memory // (_CELL_BYTES * table.width), partial(_lines, separator, raw_text)
    if threads == 1 or lines < (threads + 2) * _FEWEST_SHARED_LINES:
        texts: Iterator[tuple[memoryview, int]] = map(spell, table.batches(min(_BATCH_LINES, lines)))
    else:
        texts = map_ahead(spell, table.batches(min(_BATCH_LINES, lines // (threads + 2))), threads)
    for text, count in texts:
        stream.write(text)
        guarded += count
    return guarded


def _spelled(column: pa.Array, separator: str, raw_text: bool) -> tuple[pa.Array, int]:
    """A column's cells as the file has them, and the number that were guarded."""
    guarded = 0
    if pa.types.is_fixed_size_list(column.type):
        ends = np.arange(len(column) + 1, dtype=np.int32) * column.type.list_size
        cells, guarded = _spelled(column.flatten(), separator, raw_text)
        return pc.binary_join(pa.ListArray.from_arrays(ends, cells.fill_null("")), separator), guarded
    if pa.types.is_boolean(column.type):
        return pc.if_else(column, "True", "False"), 0
    if not pa.types.is_string(column.type):
        return column.cast(pa.string()), 0  # For floats, the shortest text that reads back the same.
    if not raw_text and _begins_with_any(column, "-+=@\t\r' "):
        formulas = is_formula(column)
        guarded = formulas.true_count
        column = pc.if_else(formulas, pc.binary_join_element_wise("'", column, ""), column)
    if _holds_any(column, f'"\r\n{separator};\t'):
        # A spreadsheet set to another separator would otherwise find a new cell, maybe a formula.
        needed = pc.match_substring_regex(column, rf'["\r\n{separator}]|[;\t] *[-+=@]')
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(column, '"', '""'), '"', "")
        column = pc.if_else(needed, quoted, column)
    return column, guarded


def _lines(separator: str, raw_text: bool, batch: pa.RecordBatch) -> tuple[memoryview, int]:
    """The text of a batch's lines, and the number of cells that were guarded."""
    columns, counts = zip(*(_spelled(column, separator, raw_text) for column in batch.columns), strict=True)
    try:  # Arrow's writer is three times as fast as a join, but refuses a cell with a quote or a separator.
        options = csv.WriteOptions(include_header=False, delimiter=separator, quoting_style="none")
        csv.write_csv(
            pa.record_batch(list(columns), batch.schema.names), text := pa.BufferOutputStream(), options
        )
        return memoryview(text.getvalue()), sum(counts)
    except pa.ArrowInvalid:
        last = pc.binary_join_element_wise(columns[-1], "\n", "", null_handling="replace")
        lines = pc.binary_join_element_wise(*columns[:-1], last, separator, null_handling="replace")
        return _content(lines)[0], sum(counts)


def _content(text: pa.Array) -> tuple[memoryview, Array]:
    """The bytes of all the cells, end to end, and where each starts in them."""
    _, offsets, content = text.buffers()
    starts = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return memoryview(content or b"")[starts[0] : starts[-1]], starts[:-1] - starts[0]


def _holds_any(text: pa.Array, characters: str) -> bool:
    """Whether any cell holds one of the characters. That is far faster to find than a pattern in each."""
    content = bytes(_content(text)[0])
    return any(character in content for character in characters.encode())


def _begins_with_any(text: pa.Array, characters: str) -> bool:
    content, starts = _content(text)
    firsts = np.frombuffer(content, np.uint8)[starts[starts < len(content)]].tobytes()
    return any(character in firsts for character in characters.encode())
