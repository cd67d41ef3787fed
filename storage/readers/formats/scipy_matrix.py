"""SciPy's sparse matrices in memory. They are never written to."""

from typing import Any

import numpy as np

from tileknn.storage.readers.arrays.sparse_array import CompressedArray, not_a_matrix
from tileknn.storage.readers.bad_rows import check_exact
from tileknn.storage.readers.formats.in_memory import MemoryArray
from tileknn.storage.sparse_matrix import COLUMN, START, SparseMatrix
from tileknn.storage.sparse_rows import SparseRows


class ScipyMatrix(CompressedArray):
    """A SciPy matrix of any format. All but CSR are copied."""

    def __init__(self, name: str, given: Any) -> None:
        if given.ndim != 2:
            raise not_a_matrix(name, given.ndim)
        rows = given.tocsr()
        # SciPy lets its arrays have spare room at their ends.
        self._arrays = rows.data[: rows.nnz], rows.indices[: rows.nnz], rows.indptr
        data, indices, indptr = (MemoryArray(name, array) for array in self._arrays)
        super().__init__(name, rows.shape, data, indices, indptr, by_column=False)

    def in_place(self, memory: int) -> SparseRows | None:
        """The matrix's own arrays, if its rows are in order and hold no zeros or repeats."""
        (values, columns, starts), seen = self._arrays, 0
        for batch in self.sparse_batches(memory):
            if not np.array_equal(batch.columns, columns[seen : seen + len(batch.columns)]):
                return None
            seen += len(batch.columns)
        if seen < self.nonzeros:
            return None
        rows = SparseMatrix(
            starts.astype(START, copy=False), columns.astype(COLUMN, copy=False), values, self.width
        )
        check_exact(rows, self.name, 0)
        return SparseRows.of(rows)
