"""Rows that are stored again as they are searched, in parts that each have a folder of their own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tileknn.pipeline.view import View
from tileknn.storage.layout import Layout
from tileknn.storage.rows import Array, MemoryRows, Rows, Stacked, WritableRows, are_written
from tileknn.storage.sparse_matrix import Matrix
from tileknn.storage.sparse_rows import (
    DENSE_NAME,
    FeatureRows,
    SparseRows,
    arrays_of,
    held_in_memory,
    nonzeros_of,
    stacked_features,
)
from tileknn.storage.store.chunks import chunk_rows_for
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.folder import Folder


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


def _array(folder: Folder, name: str, shape: Sequence[int], kind: DTypeLike) -> WritableRows:
    shape, dtype = tuple(shape), np.dtype(kind)
    return folder.array(name, shape, dtype, max(1, min(shape[0], chunk_rows_for(shape[1:], dtype))))


def save_part(folder: Folder, rows: Matrix, numbers: Array, groups: Array | None) -> Part:
    """Store the rows, and then a note of their arrays, by which a later run finds them."""
    held, arrays = held_in_memory(rows), dict[str, Rows]()
    beside = {"numbers": MemoryRows(numbers)} | ({} if groups is None else {"groups": MemoryRows(groups)})
    for name, array in (arrays_of(held) | beside).items():
        arrays[name] = written = _array(folder, name, array.shape, array.dtype)
        written.write(0, array.read(0, array.shape[0]))
    width, longest = rows.shape[1], nonzeros_of(held).longest
    folder.save_json(
        "part", [{name: (one.shape, one.dtype.str) for name, one in arrays.items()}, width, longest]
    )
    return _part_of(arrays, width, longest)


def earlier_part(folder: Folder) -> Part | None:
    """The part that an earlier run saved here, if it is still whole."""
    if (note := folder.load_json("part")) is None:
        return None
    kinds, width, longest = note
    arrays = {name: _array(folder, name, *kind) for name, kind in kinds.items()}
    is_whole = all(are_written([one], 0, one.shape[0]) for one in arrays.values())
    return _part_of(arrays, width, longest) if is_whole else None


def _part_of(arrays: Mapping[str, Rows], width: int, longest: int) -> Part:
    rows = arrays[DENSE_NAME] if DENSE_NAME in arrays else SparseRows.from_arrays(arrays, width, longest)
    return Part(rows, arrays["numbers"], arrays.get("groups"))


def view_of(parts: Sequence[Part], like: View) -> View | None:
    """Parts of the rows of `like`, one below the other, with their numbers as ids. None if all are empty."""
    if not (parts := [part for part in parts if part.size]):
        return None
    rows, numbers = stacked_features([part.rows for part in parts]), Stacked([part.numbers for part in parts])
    groups = [part.groups for part in parts if part.groups is not None]
    dataset = Dataset(like.dataset.name, Layout(like.width, like.dtype), rows, {"id": numbers})
    return View(dataset, like.metric, False, groups=Stacked(groups) if groups else None, sparse=like.sparse)
