"""A dataset's times: numbers as float64, or dates as int64 microseconds since 1970."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.readers.values.times import parse_time
from tileknn.storage.rows import Array, Rows, ranges
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.workspace.folder import Appender

_NUMBERS, _DATES = np.dtype(np.float64), np.dtype(np.int64)


class TimeColumn:
    """Appends times, as numbers or dates, whichever the first one is. A row without one gets 0."""

    dtype: np.dtype[Any] = TEXT  # `add` takes numbers too.

    def __init__(self, open_column: Callable[[np.dtype[Any]], Appender], source: str) -> None:
        self._open_column, self._source = open_column, source
        self._column: Appender | None = None
        self._rows = 0  # Of this source.

    def _opened(self, dtype: np.dtype[Any]) -> Appender:
        if self._column is None:
            self._column = self._open_column(dtype)
            for start, stop in ranges(0, self._rows, 2**20):
                self._column.add(np.zeros(stop - start, dtype))
        return self._column

    def start_with(self, earlier: Rows) -> None:
        if earlier.shape[0]:
            self._opened(earlier.dtype).start_with(earlier)

    def add(self, values: Array) -> None:
        if values.dtype != TEXT:
            self._add(values, {0: _NUMBERS})
        else:
            parsed = {text: parse_time(text) for text in dict.fromkeys(values.tolist())}
            times = [parsed[text] for text in values.tolist()]
            types = list(map(type, times))
            kinds = {types.index(one): np.dtype(one) for one in (int, float) if one in types}
            self._add([time or 0 for time in times], kinds)
        self._rows += len(values)

    def _add(self, times: Any, kinds: dict[int, np.dtype[Any]]) -> None:
        """Append times of the column's kind. `kinds` gives the first row of each kind among them."""
        for row, kind in sorted(kinds.items()):
            if self._opened(kind).dtype != kind:
                this, others = ("date", "numbers") if kind == _DATES else ("number", "dates")
                raise InputError(
                    f"{self._source}, row {self._rows + row} (counting from 0): `--time` has a {this}, but "
                    f"earlier rows have {others}. Write all times in one way."
                )
        if self._column is not None:
            self._column.add(np.asarray(times, self._column.dtype))

    def finish(self) -> Rows:
        return self._opened(_NUMBERS).finish()
