"""xarray's arrays and datasets in memory, which are read as their stores are."""

from functools import partial
from typing import Any

from tileknn.storage.readers.arrays.conventions import as_decoded
from tileknn.storage.readers.arrays.hierarchy import ArrayOrGroup, Hierarchy
from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.readers.formats.in_memory import from_array_object, from_python, is_instance


class XarrayVariables(Hierarchy):
    """A dataset's variables; or an array, at the empty path, and its coordinates."""

    def __init__(self, name: str, given: Any) -> None:
        if is_instance(given, "xarray", "Dataset"):
            variables = given.variables
        elif is_instance(given, "xarray", "DataArray"):
            variables = {**given.coords.variables, "": given.variable}
        else:
            variables = {"": given}
        self._variables = {str(key): variable for key, variable in variables.items()}
        super().__init__(name)

    def look_up(self, path: str) -> ArrayOrGroup | None:
        if (variable := self._variables.get(path)) is None:
            return None if path else ArrayOrGroup({})
        attributes, dimensions = as_decoded(variable.attrs, variable.encoding), tuple(map(str, variable.dims))
        return ArrayOrGroup(attributes, variable.shape, partial(self._open, path), dimensions)

    def children(self, path: str) -> list[str]:
        return list(self._variables)

    def coordinate(self, path: str, dimension: str) -> RawArray | None:
        variable = self._variables.get(dimension)
        if variable is None or variable.dims != (dimension,):
            return None
        if variable.dtype != object:
            return super().coordinate(path, dimension)
        values = variable.values.tolist()
        if any(hasattr(value, "year") for value in values[:1]):
            return None
        return from_python(list(map(str, values)), dimension)  # Stacked axes hold tuples.

    def transposed(self, path: str, stored: RawArray, order: tuple[int, ...]) -> RawArray:
        return from_array_object(self._variables[path].data.transpose(order), stored.name)

    def _open(self, path: str) -> RawArray:
        return from_array_object(self._variables[path].data, f"{self.name}/{path}".rstrip("/"))
