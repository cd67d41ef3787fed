"""xarray's arrays and datasets in memory, which are read as their stores are."""

import math
import sys
from functools import partial
from typing import Any

import numpy as np

from tileknn.storage.readers.arrays.chunked import Box, ChunkedArray
from tileknn.storage.readers.arrays.conventions import CF_ATTRIBUTES, as_decoded
from tileknn.storage.readers.arrays.hierarchy import ArrayOrGroup, Hierarchy
from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.readers.formats.dask_array import DaskArray
from tileknn.storage.readers.formats.in_memory import from_array_object, from_python, is_instance
from tileknn.storage.rows import Array


class XarrayVariables(Hierarchy):
    """A dataset's variables; or an array, at the empty path, and its coordinates."""

    is_ordered = True

    def __init__(self, name: str, given: Any) -> None:
        if is_instance(given, "xarray", "Dataset"):
            variables = given.variables
        elif is_instance(given, "xarray", "DataArray"):
            variables = {**given.coords.variables, "": given.variable}
        else:
            variables = {"": given}
        self._variables = {str(key): variable for key, variable in variables.items()}
        self.coordinate_names = sorted(map(str, getattr(given, "coords", ())))
        self._of_group = {key: value for key, value in given.attrs.items() if key in CF_ATTRIBUTES}
        super().__init__(name)

    def look_up(self, path: str) -> ArrayOrGroup | None:
        if (variable := self._variables.get(path)) is None:
            return None if path else ArrayOrGroup(self._of_group)
        attributes, dimensions = as_decoded(variable.attrs, variable.encoding), tuple(map(str, variable.dims))
        return ArrayOrGroup(attributes, variable.shape, partial(self._open, path), dimensions)

    def children(self, path: str) -> list[str]:
        return list(self._variables)

    def attributes(self, key: str) -> dict[str, Any]:
        if key not in self._variables:
            return {}
        variable = _as_stored(self._variables[key])
        mapping = variable.encoding.get("grid_mapping")
        return ({"grid_mapping": mapping} if mapping else {}) | dict(variable.attrs)

    def chunked(self, key: str, *, fill_missing: bool) -> ChunkedArray:
        variable, name = _as_stored(self._variables[key]), self._name_of(key)
        return _Variable(name, variable) if variable.chunks is None else DaskArray(name, variable.data)

    def coordinate(self, path: str, dimension: str) -> RawArray | None:
        variable = self._variables.get(dimension)
        if variable is None or variable.dims != (dimension,):
            return None
        if variable.dtype != object:
            return super().coordinate(path, dimension)
        if _holds_times(variable):
            return None
        return from_python(list(map(str, variable.values.tolist())), dimension)  # Stacked axes hold tuples.

    def transposed(self, path: str, order: tuple[int, ...]) -> RawArray:
        return from_array_object(self._variables[path].data.transpose(order), self._name_of(path))

    def _open(self, path: str) -> RawArray:
        variable = self._variables[path]
        if variable.chunks is None and variable.ndim > 1 and not variable._in_memory:
            return _Variable(self._name_of(path), variable)  # To ask for its data would load all of its file.
        return from_array_object(variable.data, self._name_of(path))

    def _name_of(self, path: str) -> str:
        return f"{self.name}/{path}".rstrip("/")


class _Variable(ChunkedArray):
    """A variable without Dask: in memory, or in a file that xarray reads as it is asked."""

    def __init__(self, name: str, variable: Any) -> None:
        self._variable, self.name, self.shape = variable, name, variable.shape
        self.dtype = variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object)
        stored = {} if variable._in_memory else variable.encoding.get("preferred_chunks", {})
        self.chunks = tuple(stored.get(axis, 1) for axis in variable.dims)
        self.overhead = 3 * math.prod(self.chunks) * self.item_bytes
        self.copies = 2 if variable._in_memory else 4  # xarray makes copies as it unpacks and masks.

    def read(self, box: Box) -> Array:
        return np.asarray(self._variable[box].values, self.dtype)


def _holds_times(variable: Any) -> bool:
    if variable.dtype != object or variable.chunks is not None or not variable.size:
        return variable.dtype.kind in "Mm"
    return hasattr(variable.values.flat[0], "year")


def _as_stored(variable: Any) -> Any:
    """The variable with its times as counts, as a file would have them."""
    if not _holds_times(variable):
        return variable
    has_zone = getattr(variable.dtype, "tz", None) is not None  # A file has none, and means UTC.
    values = variable.data.tz_convert(None).to_numpy() if has_zone else variable.values
    plain = sys.modules["xarray"].Variable(variable.dims, values, variable.attrs)
    return sys.modules["xarray"].conventions.encode_cf_variable(plain)
