"""Columns whose type shows only as their rows come: ids from text files, and times."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.readers.values.times import parse_time
from tileknn.storage.rows import Array, Rows, ranges, slices
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.labels import plain_integers
from tileknn.storage.workspace.folder import Appender

_STEP = 2**14
_WHOLE = np.dtype(np.int64)
_NUMBERS, _DATES = np.dtype(np.float64), np.dtype(np.int64)  # Dates are microseconds since 1970.


class UntypedIds:
    """Appends ids, which are whole numbers only if every one of them is plainly written as such. Numbers wait
    in a temporary file until the first text, or the last id, has come."""

    dtype: np.dtype[Any] = TEXT  # Of what `add` takes.

    def __init__(self, open_column: Callable[[np.dtype[Any]], Appender]) -> None:
        self._open_column = open_column
        self._earlier: Rows | None = None
        self._texts: Appender | None = None
        self._waiting = tempfile.SpooledTemporaryFile(2**20, prefix="tileknn-")  # noqa: SIM115
        weakref.finalize(self, self._waiting.close)

    def start_with(self, earlier: Rows) -> None:
        if earlier.dtype == TEXT:
            self._texts = self._open_column(TEXT)
            self._texts.start_with(earlier)
        else:
            self._earlier = earlier

    def add(self, values: Array) -> None:
        if self._texts is None and (numbers := plain_integers(values.tolist())) is not None:
            self._waiting.write(numbers.tobytes())
            return
        if self._texts is None:
            self._texts = self._open_column(TEXT)
            earlier = () if self._earlier is None else slices(self._earlier, _STEP)
            for numbers in chain(earlier, self._numbers()):
                self._texts.add(numbers.astype(str).astype(TEXT))
        self._texts.add(values)

    def _numbers(self) -> Iterator[Array]:
        self._waiting.seek(0)
        while content := self._waiting.read(_STEP * _WHOLE.itemsize):
            yield np.frombuffer(content, _WHOLE)

    def finish(self) -> Rows:
        if self._texts is not None:
            return self._texts.finish()
        column = self._open_column(_WHOLE if self._earlier is not None or self._waiting.tell() else TEXT)
        if self._earlier is not None:
            column.start_with(self._earlier)
        for numbers in self._numbers():
            column.add(numbers)
        return column.finish()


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
        times: Any = values
        kinds: dict[int, np.dtype[Any]] = {0: _NUMBERS}  # By the first row that has each.
        if values.dtype == TEXT:
            parsed = {text: parse_time(text) for text in dict.fromkeys(values.tolist())}
            types = [type(parsed[text]) for text in values.tolist()]
            kinds = {types.index(one): np.dtype(one) for one in (int, float) if one in types}
            times = [parsed[text] or 0 for text in values.tolist()]
        for row, kind in sorted(kinds.items()):
            if self._opened(kind).dtype != kind:
                this, others = ("date", "numbers") if kind == _DATES else ("number", "dates")
                raise InputError(
                    f"{self._source}, row {self._rows + row} (counting from 0): `--time` has a {this}, but "
                    f"earlier rows have {others}. Write all times in one way."
                )
        if self._column is not None:
            self._column.add(np.asarray(times, self._column.dtype))
        self._rows += len(values)

    def finish(self) -> Rows:
        return self._opened(_NUMBERS).finish()
