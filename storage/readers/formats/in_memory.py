"""What Python callers pass: NumPy and Dask arrays, SciPy matrices, tensors, lists and pandas series."""

import sys
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.readers.arrays.bfloat16 import from_bfloat16
from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.readers.arrays.sparse_array import CompressedArray
from tileknn.storage.readers.bad_rows import check_exact
from tileknn.storage.readers.formats.dask_array import DaskArray
from tileknn.storage.rows import Array, MemoryRows, Rows, ranges
from tileknn.storage.sparse_matrix import COLUMN, START, SparseMatrix
from tileknn.storage.sparse_rows import SparseRows


class MemoryArray(RawArray):
    """A NumPy array, with a mask of its missing values."""

    def __init__(self, name: str, values: Array, missing: Array | None = None) -> None:
        self.name, self.shape, self.dtype = name, values.shape, values.dtype
        self.masked = missing is not None and bool(missing.any())
        self._values = values if missing is None or not self.masked else np.ma.MaskedArray(values, missing)

    def batches(self, memory: int) -> Iterator[Array]:
        return (self._values[start:stop] for start, stop in ranges(0, self.shape[0], self.batch_rows(memory)))

    def in_place(self, memory: int) -> Rows | None:
        if self.masked:
            return None
        try:
            rows = self._values.reshape((self.shape[0], self.width), copy=False)
        except ValueError:  # Flattening these strides would copy the whole array.
            return None
        check_exact(rows, self.name, 0)
        return MemoryRows(rows)


class ScipyMatrix(CompressedArray):
    """A SciPy matrix of any format. It is never written to, and all but CSR are copied."""

    def __init__(self, name: str, given: Any) -> None:
        if given.ndim != 2:
            raise InputError(f"{name} is a sparse array of {given.ndim} dimensions. Give rows × features.")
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


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Test a type without importing it: nobody holds an instance of a class that was never imported."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name, ()) for name in classes))


def is_frame(value: object) -> bool:
    """Whether it is a table of another library than pandas. A single column may offer a stream too."""
    if is_instance(value, "pandas", "DataFrame") or is_instance(value, "pyarrow", "ChunkedArray"):
        return False
    return (
        is_instance(value, "dask.dataframe", "DataFrame")
        or is_instance(value, "polars", "LazyFrame")
        or is_instance(value, "pyarrow.dataset", "Dataset", "Scanner")
        or (hasattr(type(value), "__arrow_c_stream__") and not hasattr(type(value), "dtype"))
    )


def from_array_object(given: Any, name: str) -> RawArray:
    """Wrap a SciPy matrix, a tensor, a Dask array (which stays lazy), or anything that NumPy converts."""
    if is_instance(given, "scipy.sparse", "sparray", "spmatrix"):
        return ScipyMatrix(name, given)
    if is_instance(given, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if given.layout != torch.strided:
            raise InputError(f"{name} is a sparse tensor. Pass it as a SciPy matrix, or pass `to_dense()`.")
        tensor = given.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return from_bfloat16(MemoryArray(name, tensor.view(torch.int16).numpy()))
        return MemoryArray(name, tensor.numpy())
    array = DaskArray(name, given) if is_instance(given, "dask.array", "Array") else from_python(given, name)
    return from_bfloat16(array) if array.dtype.name == "bfloat16" else array  # JAX's and TensorFlow's.


def from_python(given: Any, name: str) -> MemoryArray:
    """Wrap anything that NumPy can convert to an array, with no value changed on the way."""
    try:
        if is_instance(getattr(given, "dtype", None), "pandas.api.extensions", "ExtensionDtype"):
            # Left to itself, pandas rounds integers to floats where one is missing.
            given = given.astype(object)
        converted = np.ma.array(given) if has_mask(given) else np.asanyarray(given)
        missing = np.ma.getmaskarray(converted) if has_mask(converted) else None
        values = np.asarray(converted)
        if isinstance(given, list | tuple) and (values.dtype.kind == "U" or _may_be_rounded(values)):
            # NumPy turns a NaN among text into "nan", and large integers into floats.
            values = np.array(given, dtype=object)
    except ValueError:
        raise InputError(
            f"The rows of {name} differ in length. Give each the same number of values."
        ) from None
    if values.dtype == object and values.ndim:
        return _from_objects(values, missing, name)
    return MemoryArray(name, values, missing)


def has_mask(given: Any) -> bool:
    """Whether it is a masked array, or a list of such rows, whose masks `numpy.asarray` would drop."""
    kinds = set(map(type, given)) if isinstance(given, list | tuple) else {type(given)}
    return any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)


def _may_be_rounded(values: Array) -> bool:
    return values.ndim == 1 and values.dtype == np.float64 and bool((np.abs(values) >= 2**53).any())


def _from_objects(values: Array, missing: Array | None, name: str) -> MemoryArray:
    absent = np.fromiter(map(_is_missing, values.flat), bool, values.size).reshape(values.shape)
    missing = absent if missing is None else absent | missing
    present = values[~missing].tolist()
    kinds = set(map(type, present))
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return MemoryArray(name, values, missing)
    if not all(issubclass(kind, Real | np.bool_) for kind in kinds):
        found = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise InputError(f"{name} holds values of type {found}. Pass only numbers, or only text.")
    numbers = np.array(present)
    if numbers.dtype == object or numbers.tolist() != present:
        raise InputError(f"{name} holds numbers that no one NumPy type holds exactly. Convert them first.")
    filled = np.zeros(values.shape, numbers.dtype)
    filled[~missing] = numbers
    return MemoryArray(name, filled, missing)


def _is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")
