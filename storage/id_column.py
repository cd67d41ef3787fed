"""Ids from text files, which are whole numbers only if every one of them is plainly written as such."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from tileknn.storage.rows import Array, Rows, slices
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.labels import plain_integers
from tileknn.storage.workspace.folder import Appender

_STEP = 2**14
_WHOLE = np.dtype(np.int64)


class UntypedIds:
    """Appends ids. Numbers wait in a temporary file until the first text, or the last id, has come."""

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
