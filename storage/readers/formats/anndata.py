"""AnnData objects, which are read as their files are. anndata itself is never imported."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tileknn.storage.readers.arrays.chunked import Box, ChunkedArray
from tileknn.storage.readers.arrays.hierarchy import ArrayOrGroup, Hierarchy, names_below
from tileknn.storage.readers.arrays.raw_array import RawArray
from tileknn.storage.readers.arrays.sparse_array import COMPRESSED_ARRAYS, CompressedArray
from tileknn.storage.readers.formats.in_memory import from_array_object, is_instance


class AnnotatedData(Hierarchy):
    """The arrays of an AnnData object. Each is fetched only when it is wanted, since a view copies it."""

    def __init__(self, name: str, given: Any) -> None:
        self._getters: dict[str, Callable[[], Any]] = {}
        self._getters |= {key: partial(getattr, given, key) for key in ("X", "obs", "var")}
        for group in ("layers", "obsm"):
            held = getattr(given, group)
            self._getters |= {
                f"{group}/{key}": partial(held.__getitem__, key) for key in held if key is not None
            }
        if given.raw is not None:
            self._getters |= {"raw/X": lambda: given.raw.X, "raw/var": lambda: given.raw.var}
        super().__init__(name)

    def look_up(self, path: str) -> ArrayOrGroup | None:
        if path not in self._getters or (values := self._getters[path]()) is None:
            return ArrayOrGroup({} if path else {"encoding-type": "anndata"}) if self.children(path) else None
        if not hasattr(values, "columns"):
            return ArrayOrGroup({}, values.shape, partial(self._open, path, values))
        # A data frame is a group, whose members are looked up after it.
        index, columns = str(values.index.name or "_index"), list(values.columns)
        self._getters[f"{path}/{index}"] = lambda: values.index
        self._getters |= {f"{path}/{key}": partial(values.__getitem__, key) for key in columns}
        return ArrayOrGroup({"encoding-type": "dataframe", "_index": index, "column-order": columns})

    def children(self, path: str) -> list[str]:
        return names_below(path, self._getters)

    def _open(self, path: str, values: Any) -> RawArray:
        name = f"{self.name}/{path}"
        if is_instance(values, "anndata.abc", "CSRDataset", "CSCDataset"):
            data, indices, indptr = (_Backed(f"{name}/{one}", values.group[one]) for one in COMPRESSED_ARRAYS)
            return CompressedArray(
                name, values.shape, data, indices, indptr, by_column=values.format == "csc"
            )
        if is_instance(values, "h5py", "Dataset") or is_instance(values, "zarr", "Array"):
            return _Backed(name, values)
        return from_array_object(values, name)


class _Backed(ChunkedArray):
    """A matrix that is still in the file that the object has open."""

    def __init__(self, name: str, values: Any) -> None:
        self.name, self.shape, self.dtype, self._values = name, values.shape, values.dtype, values
        self.chunks = values.chunks or (1, *(max(1, length) for length in values.shape[1:]))
        self.overhead = 2**20 + 3 * math.prod(self.chunks) * self.item_bytes

    def read(self, box: Box) -> Any:
        return self._values[box]
