"""Chooses the reader for an array that a Python caller passes."""

import sys
from typing import Any

from tileknn.errors import InputError
from tileknn.storage.readers.arrays.conventions import from_bfloat16
from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.readers.formats.in_memory import MemoryArray, ScipyMatrix, from_python, is_instance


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
    array: RawArray
    if is_instance(given, "dask.array", "Array"):
        from tileknn.storage.readers.formats.dask_array import DaskArray

        array = DaskArray(name, given)
    else:
        array = from_python(given, name)
    return from_bfloat16(array) if array.dtype.name == "bfloat16" else array  # JAX's and TensorFlow's.
