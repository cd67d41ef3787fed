"""Rows that are stored again as they are searched, in parts that each have a folder of their own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tileknn.pipeline.view import View
from tileknn.storage.layout import Layout
from tileknn.storage.rows import Array, MemoryRows, Rows, Stacked, WritableRows, are_written
from tileknn.storage.sparse_matrix import COLUMN, START, Matrix
from tileknn.storage.sparse_rows import (
    COLUMNS_NAME,
    DENSE_NAME,
    STARTS_NAME,
    VALUES_NAME,
    FeatureRows,
    SparseRows,
    arrays_of,
    held_in_memory,
    stacked_features,
)
from tileknn.storage.store.chunks import chunk_rows_for
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.folder import Folder

_INTEGER = np.dtype(np.int64)


class Part(NamedTuple):
    """Some rows, with their own numbers and with their groups, if those matter."""

    rows: FeatureRows
    numbers: Rows
    groups: Rows | None

    @property
    def size(self) -> int:
        return self.numbers.shape[0]

    def read(self) -> tuple[Matrix, Array, Array | None]:
        groups = None if self.groups is None else self.groups.read(0, self.size)
        return self.rows.read(0, self.size), self.numbers.read(0, self.size), groups


def _array(folder: Folder, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> WritableRows:
    return folder.array(name, shape, dtype, max(1, min(shape[0], chunk_rows_for(shape[1:], dtype))))


def save_part(folder: Folder, rows: Matrix, numbers: Array, groups: Array | None) -> Part:
    held, arrays = held_in_memory(rows), dict[str, Rows]()
    beside = {"numbers": MemoryRows(numbers)} | ({} if groups is None else {"groups": MemoryRows(groups)})
    for name, array in (arrays_of(held) | beside).items():
        arrays[name] = written = _array(folder, name, array.shape, array.dtype)
        written.write(0, array.read(0, array.shape[0]))
    if isinstance(held, SparseRows):
        held = SparseRows.from_arrays(arrays, held.width, held.longest)
    return Part(arrays.get(DENSE_NAME, held), arrays["numbers"], arrays.get("groups"))


def earlier_part(folder: Folder, view: View, count: int) -> Part | None:
    """The part of so many rows of this view that an earlier run saved, if it is still whole."""

    def whole(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Rows | None:
        array = _array(folder, name, shape, dtype)
        return array if are_written([array], 0, shape[0]) else None

    groups = None if view.groups is None else whole("groups", (count,), view.groups.dtype)
    if (numbers := whole("numbers", (count,), _INTEGER)) is None or (groups is None) != (view.groups is None):
        return None
    if not view.sparse:
        rows = whole(DENSE_NAME, (count, view.width), view.dtype)
        return None if rows is None else Part(rows, numbers, groups)
    if (starts := whole(STARTS_NAME, (count + 1,), START)) is None:
        return None
    lengths = np.diff(starts.read(0, count + 1))
    shape = (int(lengths.sum()),)
    columns, values = whole(COLUMNS_NAME, shape, COLUMN), whole(VALUES_NAME, shape, view.dtype)
    if columns is None or values is None:
        return None
    return Part(SparseRows(starts, columns, values, view.width, int(lengths.max(initial=0))), numbers, groups)


def view_of(parts: Sequence[Part], like: View) -> View | None:
    """Parts of the rows of `like`, one below the other, with their numbers as ids. None if all are empty."""
    if not (parts := [part for part in parts if part.size]):
        return None
    rows, numbers = stacked_features([part.rows for part in parts]), Stacked([part.numbers for part in parts])
    groups = [part.groups for part in parts if part.groups is not None]
    dataset = Dataset(like.dataset.name, Layout(like.width, like.dtype), rows, {"id": numbers})
    return View(dataset, like.metric, False, groups=Stacked(groups) if groups else None, sparse=like.sparse)
