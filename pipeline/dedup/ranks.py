"""The order in which `--prefer` has rows decided: by descending value, then by row, and missing ones last.

A row's rank is a complex number, since NumPy orders those by the real part and then by the imaginary one.
The real part is the value, negated and rounded to float64. The other holds what a long whole number lost to
that rounding, and below that the row's number. So no two ranks are equal, and their order is exact.
"""

import math
from contextlib import suppress
from functools import partial as bind

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tileknn.errors import InputError
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.search.sizes import column_bytes
from tileknn.pipeline.view import View
from tileknn.storage.limits import MAX_EXACT_INTEGER
from tileknn.storage.readers.values.numerals import MISSING_WORDS, PLAIN
from tileknn.storage.readers.values.times import parse_time
from tileknn.storage.rows import Array, Rows, WritableRows, are_written, ranges
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.wording import quoted
from tileknn.storage.workspace.folder import Folder

_CHUNK_ROWS, _READ_ROWS = 2**16, 2**12
_MOST_ROWS = 2.0**40
_MOST_LOST = 2**10  # By a whole number of 64 bits.

Kinds = dict[str, int]  # The first row with a "number", and the first with a "date".


def preference_ranks(engine: Engine, view: View, folder: Folder) -> Rows:
    """The rank of each row, by its dataset's column `prefer`."""
    rows, kinds = len(view.dataset), Kinds()
    ranks = folder.array("ranks", (rows,), np.dtype(np.complex128), max(1, min(rows, _CHUNK_ROWS)))
    tasks = (bind(_rank_chunk, view, ranks, folder, *chunk) for chunk in ranges(0, rows, _CHUNK_ROWS))
    for own in engine.map(tasks, column_bytes(view.dataset)):
        if len(kinds := own | kinds) > 1:
            raise InputError(
                f"{view.dataset.name}: `--prefer` has a number in row {kinds['number']} and a date in row "
                f"{kinds['date']} (counting from 0). Write all its values in one way."
            )
    return ranks


def _rank_chunk(view: View, ranks: WritableRows, folder: Folder, start: int, stop: int) -> Kinds:
    if (noted := folder.load_json(f"{start}.kinds")) is not None and are_written([ranks], start, stop):
        return Kinds(noted)
    column = view.dataset.columns["prefer"]
    values, lost, kinds = np.full(stop - start, np.nan), np.zeros(stop - start), Kinds()
    rows = view.positions(start, stop)
    rows = rows[view.dataset.status_codes(start, stop)[rows - start] == 0]  # A bad row may hold anything.
    for first, last in ranges(start, stop, max(column.chunk_rows, _READ_ROWS)):
        own = rows[slice(*rows.searchsorted([first, last]))]
        cells = column.read(first, last)[own - first]
        values[own - start], lost[own - start], found = _values(cells, own, view.dataset.name)
        kinds = found | kinds
    chunk, is_missing = np.empty(stop - start, np.complex128), np.isnan(values)
    chunk.real = np.where(is_missing, np.inf, -values)
    chunk.imag = np.where(is_missing, _MOST_LOST + 1, -lost) * _MOST_ROWS + np.arange(start, stop)
    ranks.write(start, chunk)
    folder.save_json(f"{start}.kinds", kinds)
    return kinds


def _values(cells: Array, rows: Array, source: str) -> tuple[Array, Array, Kinds]:
    """The cells of these rows as float64, or NaN if they are missing; what that lost; and their kinds."""
    with suppress(pa.ArrowInvalid):  # Most columns are plain numbers, and this is many times as fast.
        given = pa.array(cells, pa.string() if cells.dtype == TEXT else None)
        given = pc.if_else(pc.equal(given, ""), None, given) if cells.dtype == TEXT else given
        values = given.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if not (np.abs(values) >= MAX_EXACT_INTEGER).any():
            present = rows[~np.isnan(values)]
            return values, np.zeros(len(values)), {"number": int(present[0])} if len(present) else {}
    values, lost, kinds = np.empty(len(cells)), np.zeros(len(cells)), Kinds()
    for place, (row, text) in enumerate(zip(rows.tolist(), map(str, cells.tolist()), strict=True)):
        kind, value = "number", math.nan if text.strip().lower() in MISSING_WORDS else PLAIN.parse(text)
        if value is None:
            kind, value = "date", parse_time(text)
        if value is None:
            raise InputError(
                f"{source}, row {row} (counting from 0): `--prefer` takes numbers or ISO dates, but has "
                f"{quoted(text)}. Mend that, or leave it empty."
            )
        values[place] = value
        if isinstance(value, int):
            lost[place] = max(-_MOST_LOST, min(value - int(float(value)), _MOST_LOST))
        if not math.isnan(value):
            kinds.setdefault(kind, row)
    return values, lost, kinds
