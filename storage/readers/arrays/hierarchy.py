"""Groups of arrays with attributes, in Zarr or HDF5, and what xarray and anndata mean by them."""

import posixpath
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.layout import Layout
from tileknn.storage.limits import MAX_FEATURES
from tileknn.storage.readers.arrays.axes import CELLS_BY_GENES, axis_order, column_names, coordinate_names
from tileknn.storage.readers.arrays.chunked import ChunkedArray, Transposed
from tileknn.storage.readers.arrays.conventions import CF_ATTRIBUTES, as_times, counts_time, unpacked
from tileknn.storage.readers.arrays.raw_array import Container, DerivedArray, RawArray
from tileknn.storage.readers.arrays.sparse_array import COMPRESSED_ARRAYS, CompressedArray
from tileknn.storage.rows import Array

# The attributes that change what the values mean.
_ANNDATA_ATTRIBUTES = ("encoding-type", "shape", "_index", "categories", "h5sparse_format", "h5sparse_shape")
ATTRIBUTES = (*_ANNDATA_ATTRIBUTES, *CF_ATTRIBUTES)
_SPARSE = ("csr_matrix", "csc_matrix")
_MOST_DEPTH = 8  # HDF5 links may form a cycle.


class ArrayOrGroup(NamedTuple):
    """One entry of a hierarchy: an array if it has a shape, and otherwise a group."""

    attributes: Mapping[str, Any]
    shape: tuple[int, ...] | None = None
    open: Callable[[], RawArray] | None = None
    dimensions: tuple[str, ...] | None = None

    @property
    def encoding(self) -> str:
        if "h5sparse_format" in self.attributes:  # Before anndata 0.7.
            return f"{self.attributes['h5sparse_format']}_matrix"
        return str(self.attributes.get("encoding-type", ""))

    @property
    def sparse_shape(self) -> Any:
        return self.attributes.get("shape", self.attributes.get("h5sparse_shape", ()))


class Hierarchy(Container):
    """A container whose arrays lie in nested groups. A format gives `look_up` and `children`."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._entries: dict[str, ArrayOrGroup | None] = {}
        if self._is_anndata() and self._entry("X") is not None:
            self.main = "X"

    def _is_anndata(self) -> bool:
        """Whether anndata wrote this hierarchy. Before version 0.8, it marked only its tables."""
        if (root := self._entry("")) is None or root.shape is not None:
            return False
        if root.encoding:
            return root.encoding == "anndata"
        return (table := self._entry("obs")) is not None and table.encoding == "dataframe"

    @abstractmethod
    def look_up(self, path: str) -> ArrayOrGroup | None: ...

    @abstractmethod
    def children(self, path: str) -> list[str]: ...

    def _entry(self, path: str) -> ArrayOrGroup | None:
        if path not in self._entries:
            self._entries[path] = self.look_up(path)
        return self._entries[path]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self._walk(""))

    def _walk(self, path: str) -> Iterator[tuple[str, tuple[int, ...]]]:
        entry = self._entry(path)
        if entry is None:
            return
        if entry.shape is not None:
            yield path, entry.shape
        elif entry.encoding in _SPARSE:
            yield path, tuple(map(int, entry.sparse_shape))
        elif entry.encoding == "categorical" or entry.encoding.startswith("nullable-"):
            inner = "codes" if entry.encoding == "categorical" else "values"
            yield from ((path, shape) for _, shape in self._walk(f"{path}/{inner}"))
        elif path.count("/") < _MOST_DEPTH:
            for child in self.children(path):
                yield from self._walk(f"{path}/{child}".lstrip("/"))

    def array(self, path: str) -> RawArray | None:
        entry = self._entry(path)
        if entry is None:
            return None
        name = f"{self.name}/{path}"
        if entry.open is not None:
            group, column = posixpath.split(path)
            earlier = posixpath.join(group, "__categories", column)  # Where anndata 0.7 kept them.
            if "categories" in entry.attributes and self._entry(earlier) is not None:
                return _categorical(name, entry.open(), self.named(earlier))
            return unpacked(entry.open(), entry.attributes)
        if entry.encoding in _SPARSE:
            data, indices, indptr = (self.named(f"{path}/{one}") for one in COMPRESSED_ARRAYS)
            by_column = entry.encoding == "csc_matrix"
            return CompressedArray(name, entry.sparse_shape, data, indices, indptr, by_column=by_column)
        if entry.encoding == "categorical":
            return _categorical(name, self.named(f"{path}/codes"), self.named(f"{path}/categories"))
        if entry.encoding.startswith("nullable-"):
            values, mask = self.named(f"{path}/values"), self.named(f"{path}/mask")
            if values.shape != mask.shape:
                raise InputError(f"{name} has a mask of another length than its values. Write it again.")
            return DerivedArray(name, values.shape, values.dtype, [values, mask], _masked, masked=True)
        return None

    def role(self, path: str) -> RawArray | None:
        array, entry = self.array(path), self._entry(path)
        if array and entry and array.dtype.kind in "iuf" and counts_time(entry.attributes):
            return as_times(array, entry.attributes)
        return array

    def features(self, path: str, like: Layout | None) -> RawArray:
        array, entry = self.named(path), self._entry(path)
        if entry is None or len(shape := array.shape) < 2:
            return array
        if len(shape) == 2 and (index := self._var_index(path)) is not None:
            array.dimensions, array.column_names = CELLS_BY_GENES, coordinate_names(index, shape[1])
            return array
        if entry.open is None or (dimensions := entry.dimensions) is None or len(dimensions) != len(shape):
            return array

        def names_along(axis: int) -> list[str] | None:
            return coordinate_names(self.coordinate(path, dimensions[axis]), shape[axis])

        order = axis_order(dimensions, like, names_along)
        if list(order) != sorted(order):
            array = unpacked(self.transposed(path, entry.open(), order), entry.attributes)
        array.dimensions = tuple(dimensions[axis] for axis in order)
        if array.width <= MAX_FEATURES:
            names = list(map(names_along, order[1:]))
            array.column_names = column_names(array.dimensions[1:], array.shape[1:], names)
        return array

    def transposed(self, path: str, stored: RawArray, order: tuple[int, ...]) -> RawArray:
        """The array `stored`, which is the one at `path`, with its axes in this order."""
        assert isinstance(stored, ChunkedArray)
        return Transposed(stored, order)

    def _var_index(self, path: str) -> RawArray | None:
        """The array of anndata's `var_names`, if `path` is its `X` or a layer."""
        found = re.fullmatch(r"(.*?/)??(layers/[^/]+|X)", path)
        group = f"{found[1] or ''}var" if found else ""
        entry = self._entry(group) if found else None
        if entry is None or "_index" not in entry.attributes:
            return None
        return self.array(f"{group}/{entry.attributes['_index']}")

    def coordinate(self, path: str, dimension: str) -> RawArray | None:
        """The values along a dimension of the array at `path`, unless they are times."""
        beside = posixpath.join(posixpath.dirname(path), dimension)
        entry = self._entry(beside) if dimension.strip(".") and "/" not in dimension else None
        if entry is None or entry.shape is None or counts_time(entry.attributes):
            return None
        return self.array(beside)


def names_below(path: str, paths: Iterable[str]) -> list[str]:
    """The names directly in the group at `path`, given the paths of all that a hierarchy holds."""
    prefix = f"{path}/".lstrip("/")
    return sorted({one.removeprefix(prefix).partition("/")[0] for one in paths if one.startswith(prefix)})


def _categorical(name: str, codes: RawArray, categories: RawArray) -> RawArray:
    """Decode anndata's codes into a list of categories, in which -1 is a missing value."""
    held = categories.least_memory + 2 * categories.shape[0] * categories.row_bytes

    @cache
    def known() -> Array:  # The last entry is what -1 picks.
        return np.concatenate([*categories.batches(held), np.zeros(1, categories.dtype)])

    def look_up(start: int, batch: Array) -> Array:
        if batch.min() < -1 or batch.max() >= categories.shape[0]:
            raise InputError(f"{name} has codes beyond its categories. Write that store again.")
        return np.ma.MaskedArray(known()[batch], batch < 0)

    return DerivedArray(name, codes.shape, categories.dtype, [codes], look_up, masked=True, held_bytes=held)


def _masked(start: int, values: Array, missing: Array) -> Array:
    return np.ma.MaskedArray(values, missing)
