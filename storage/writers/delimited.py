"""Writes a result as CSV or TSV.

Arrow spells the cells, but the lines are joined here: its writer quotes all text or none, and we promise
quotes only where they are needed. Python's writer cannot be told to quote a formula after a `;`.
"""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tileknn.storage.store.group import ResultStore
from tileknn.storage.writers.table import ResultTable

_FORMULA = r"^'*([\t\r]| *[-+=@])"
_HARMLESS = r"^'* *[-+]((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?)? *$"  # A number, or a lone sign.
_CELL_BYTES = 512  # A cell as a Python string and in each of its forms on the way out.


def is_formula(text: pa.Array) -> pa.Array:
    """Which cells a spreadsheet would run, or look like such a cell with its guard."""
    return pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))


def write_delimited(
    result: ResultStore, stream: BinaryIO, separator: str, *, raw_text: bool, memory: int
) -> int:
    table = ResultTable(result, typed=False)
    guarded = 0

    def spell(column: pa.Array) -> pa.Array:
        nonlocal guarded
        if pa.types.is_fixed_size_list(column.type):
            ends = np.arange(len(column) + 1, dtype=np.int32) * column.type.list_size
            cells = spell(column.flatten()).fill_null("")
            return pc.binary_join(pa.ListArray.from_arrays(ends, cells), separator)
        if pa.types.is_boolean(column.type):
            return pc.if_else(column, "True", "False")
        if not pa.types.is_string(column.type):
            return column.cast(pa.string())  # For floats, the shortest text that reads back the same.
        if not raw_text and _holds_any(column, "-+=@\t\r"):
            formulas = is_formula(column)
            guarded += formulas.true_count
            column = pc.if_else(formulas, pc.binary_join_element_wise("'", column, ""), column)
        if _holds_any(column, f'"\r\n{separator};\t'):
            # A spreadsheet set to another separator would otherwise find a new cell, maybe a formula.
            needed = pc.match_substring_regex(column, rf'["\r\n{separator}]|[;\t] *[-+=@]')
            quoted = pc.binary_join_element_wise('"', pc.replace_substring(column, '"', '""'), '"', "")
            column = pc.if_else(needed, quoted, column)
        return column

    header = (names for field in table.schema for names in table.names(field))
    for number, names in enumerate(header):
        stream.write((separator * bool(number) + separator.join(spell(pa.array(names)).to_pylist())).encode())
    stream.write(b"\n")
    for batch in table.batches(min(2**16, memory // (_CELL_BYTES * table.width))):
        stream.write(_join([spell(column) for column in batch.columns], separator))
    return guarded


def _content(text: pa.Array) -> bytes:
    """The bytes of all the cells, end to end."""
    _, offsets, content = text.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[text.offset, text.offset + len(text)]]
    return bytes(content[start:stop]) if stop > start else b""


def _holds_any(text: pa.Array, characters: str) -> bool:
    """Whether any cell holds one of the characters. That is far faster to find than a pattern in each."""
    content = _content(text)
    return any(character in content for character in characters.encode())


def _join(columns: Sequence[pa.Array], separator: str) -> bytes:
    last = pc.binary_join_element_wise(columns[-1], "\n", "", null_handling="replace")
    return _content(pc.binary_join_element_wise(*columns[:-1], last, separator, null_handling="replace"))
