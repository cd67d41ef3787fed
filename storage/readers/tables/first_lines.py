"""The first lines of a text file, from which its kind and its columns are told."""

from contextlib import closing

from tileknn.errors import InputError
from tileknn.storage.limits import MAX_FEATURES
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.raw_array import TooLittleMemoryError
from tileknn.storage.readers.tables.text_file import TextFile

_HEAD_LINES, _HEAD_BYTES = 200, 2**17
WIDE_COLUMNS = 10_000  # Past this, the time that Arrow spends on each outweighs its speed.
_COLUMN_BYTES = 400  # A column's name and its cells in the first lines, as Python objects.
BLANKS = b"\r\n\t ,;"


def read_head(text: TextFile, memory: int) -> tuple[list[bytes], float]:
    """The first lines, and an estimate of the whole text's size in bytes."""
    head: list[bytes] = []
    filled = size = 0
    with closing(text.lines()) as lines:
        for line in lines:
            _check_width(text.location, line, len(head) + 1, memory)
            head.append(line)
            filled, size = filled + bool(line.strip(BLANKS)), size + len(line)
            if filled >= _HEAD_LINES or size > _HEAD_BYTES * (1 if filled > 8 else 8 if filled > 2 else 256):
                return head, text.size()
    return head, size


def _check_width(location: Location, line: bytes, number: int, memory: int) -> None:
    cells = 1 + max(map(line.count, b",;\t| ")) if len(line) > WIDE_COLUMNS else 0
    if cells > MAX_FEATURES + WIDE_COLUMNS:
        raise InputError(
            f"{location}, line {number} has {cells:,} columns, and the limit is {MAX_FEATURES:,} features."
        )
    if cells > WIDE_COLUMNS and cells * _COLUMN_BYTES > memory:
        raise TooLittleMemoryError(str(location), cells * _COLUMN_BYTES, memory)
