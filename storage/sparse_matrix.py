"""Sparse rows in memory, and functions that take either those or dense ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tileknn.storage.rows import Array

START, COLUMN = np.dtype(np.int64), np.dtype(np.int32)


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Rows in CSR form. A row's columns ascend, and no value is 0. Its rows are picked as an array's are.

    It is not SciPy's class, which has no length and no float16, may be out of order, and is slow to import.
    """

    starts: Array  # Of each row among the others, and their number.
    columns: Array
    values: Array
    width: int

    @staticmethod
    def of(rows: "Matrix") -> "SparseMatrix":
        if isinstance(rows, SparseMatrix):
            return rows
        places = np.flatnonzero(rows)
        starts = places.searchsorted(np.arange(len(rows) + 1) * rows.shape[1])
        return SparseMatrix(starts, (places % rows.shape[1]).astype(COLUMN), rows.take(places), rows.shape[1])

    @staticmethod
    def tidied(starts: Array, columns: Array, values: Array, width: int) -> "SparseMatrix":
        """Make a matrix of rows that may be out of order, hold zeros, or repeat columns, which add up."""
        from scipy.sparse import csr_array

        dtype = values.dtype.newbyteorder("=")
        values = values.astype(np.float32 if dtype == np.float16 else dtype)
        rows = csr_array((values, columns.astype(COLUMN), starts.astype(START)), (len(starts) - 1, width))
        rows.sum_duplicates()
        rows.eliminate_zeros()
        starts, columns = rows.indptr.astype(START, copy=False), rows.indices.astype(COLUMN, copy=False)
        return SparseMatrix(starts, columns, rows.data.astype(dtype, copy=False), width)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def itemsize(self) -> int:
        return self.values.itemsize

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.columns.nbytes + self.values.nbytes

    @property
    def lengths(self) -> Array:
        """The number of nonzeros in each row."""
        return np.diff(self.starts)

    def __getitem__(self, which: slice | Array) -> "SparseMatrix":
        """Consecutive rows, those at some positions, or those that are true in a mask."""
        if not isinstance(which, slice):
            return self.take(np.flatnonzero(which) if which.dtype == bool else which, axis=0)
        start, stop, _ = which.indices(len(self))
        starts = self.starts[start : max(start, stop) + 1]
        inside = slice(starts[0], starts[-1])
        return SparseMatrix(starts - starts[0], self.columns[inside], self.values[inside], self.width)

    def take(self, which: Array | Sequence[int], axis: int) -> "SparseMatrix":
        """Pick some rows, or some distinct columns."""
        which = np.asarray(which, np.int64)
        if axis:
            return self._take_columns(which)
        firsts = self.starts[which]
        starts = starts_of(lengths := self.starts[which + 1] - firsts)
        places = np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1])
        return SparseMatrix(starts, self.columns[places], self.values[places], self.width)

    def _take_columns(self, which: Array) -> "SparseMatrix":
        order = np.argsort(which).astype(COLUMN)
        ascending = np.append(which[order], self.width)
        places = ascending.searchsorted(self.columns)
        found = replace(self, columns=places).only(ascending[places] == self.columns)
        found = replace(found, columns=order[found.columns], width=len(which))
        return found if (np.diff(which) > 0).all() else SparseMatrix.tidied(**vars(found))

    def only(self, wanted: Array) -> "SparseMatrix":
        """A copy with zeros in place of the values that are false in `wanted`."""
        places = np.flatnonzero(wanted)
        return SparseMatrix(
            places.searchsorted(self.starts), self.columns[places], self.values[places], self.width
        )

    def astype(self, dtype: DTypeLike) -> "SparseMatrix":
        """Convert the values to a type that holds every one of them."""
        return replace(self, values=self.values.astype(dtype))


Matrix = Array | SparseMatrix


def starts_of(lengths: Array) -> Array:
    return np.concatenate([np.zeros(1, START), lengths.cumsum(dtype=START)])


def dense(rows: Matrix) -> Array:
    if not isinstance(rows, SparseMatrix):
        return rows
    filled = np.zeros(rows.shape, rows.dtype)
    filled.ravel()[np.repeat(np.arange(len(rows)) * rows.width, rows.lengths) + rows.columns] = rows.values
    return filled


def no_rows(width: int, dtype: DTypeLike, *, sparse: bool) -> Matrix:
    rows = np.empty((0, width), dtype)
    return SparseMatrix.of(rows) if sparse else rows


def stack(parts: Sequence[Matrix]) -> Matrix:
    """Join at least one matrix, one below the other. The result is sparse if any is."""
    if len(arrays := [part for part in parts if isinstance(part, np.ndarray)]) == len(parts):
        return np.concatenate(arrays)
    sparse = list(map(SparseMatrix.of, parts))
    return SparseMatrix(
        starts_of(np.concatenate([part.lengths for part in sparse])),
        np.concatenate([part.columns for part in sparse]),
        np.concatenate([part.values for part in sparse]),
        sparse[0].width,
    )


def zeroed(rows: Matrix, positions: Sequence[int]) -> Matrix:
    """A copy, with only zeros in these rows."""
    stays = np.ones(len(rows), bool)
    stays[list(positions)] = False
    if isinstance(rows, SparseMatrix):
        return rows.only(np.repeat(stays, rows.lengths))
    rows = rows.copy()
    rows[~stays] = 0
    return rows


def held_values(rows: Matrix) -> Array:
    """The values that a matrix holds, such as a sparse one's nonzeros. Masks below have this shape."""
    return rows.values if isinstance(rows, SparseMatrix) else rows


def held_columns(rows: Matrix) -> Array:
    """The column of each held value, as an array that broadcasts to their shape."""
    return rows.columns if isinstance(rows, SparseMatrix) else np.arange(rows.shape[1])


def marked_rows(rows: Matrix, marked: Array) -> Array:
    """Whether each row has a marked value."""
    if isinstance(rows, SparseMatrix):
        return np.diff(np.flatnonzero(marked).searchsorted(rows.starts)) > 0
    return np.asarray(marked.any(axis=1))


def place_of(rows: Matrix, flat: int) -> tuple[int, int]:
    """The row and the column of the held value at that flat position."""
    if isinstance(rows, SparseMatrix):
        return int(rows.starts.searchsorted(flat, "right")) - 1, int(rows.columns[flat])
    return divmod(flat, int(rows.shape[1]))


def first_marked_column(rows: Matrix, marked: Array, row: int) -> int:
    if isinstance(rows, SparseMatrix):
        start = rows.starts[row]
        return int(rows.columns[start + marked[start : rows.starts[row + 1]].argmax()])
    return int(marked[row].argmax())
