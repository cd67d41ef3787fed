"""Groups of arrays with attributes, in Zarr or HDF5, and what xarray and anndata mean by them."""

import posixpath
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.layout import Layout
from tileknn.storage.limits import MAX_FEATURES
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.anndata_layout import (
    ANNDATA_ATTRIBUTES,
    NULLABLE,
    NUMBERED,
    SPARSE,
    as_names,
    is_known,
    kind_and_version,
    unknown_encoding,
)
from tileknn.storage.readers.arrays.axes import CELLS_BY_GENES, axis_order, column_names, coordinate_names
from tileknn.storage.readers.arrays.chunked import ChunkedArray, Transposed
from tileknn.storage.readers.arrays.conventions import CF_ATTRIBUTES, as_times, counts_time, unpacked
from tileknn.storage.readers.arrays.raw_array import Container, DerivedArray, RawArray
from tileknn.storage.readers.arrays.sparse_array import COMPRESSED_ARRAYS, CompressedArray
from tileknn.storage.readers.bad_rows import check_exact
from tileknn.storage.readers.content.unread import OLD_ANNDATA
from tileknn.storage.rows import Array

ATTRIBUTES = (*ANNDATA_ATTRIBUTES, *CF_ATTRIBUTES)  # Those that change what the values mean.
_MOST_DEPTH = 8  # HDF5 links may form a cycle.


class ArrayOrGroup(NamedTuple):
    """One entry of a hierarchy: an array if it has a shape, and otherwise a group."""

    attributes: Mapping[str, Any]
    shape: tuple[int, ...] | None = None
    open: Callable[..., RawArray] | None = None
    dimensions: tuple[str, ...] | None = None
    fill_value: Any = None  # What a chunk that was never written holds.

    @property
    def encoding(self) -> str:
        return kind_and_version(self.attributes)[0]

    @property
    def sparse_shape(self) -> Any:
        return self.attributes.get("shape", self.attributes.get("h5sparse_shape", ()))


class Hierarchy(Container):
    """A container whose arrays lie in nested groups. A format gives `look_up` and `children`.

    anndata may store a member under a number. So a `path` is what users say, and a `key` is where that lies.
    """

    is_ordered = False  # Whether the order of a group's arrays is one that the user gave them.
    coordinate_names: Sequence[str] = ()  # The arrays that are coordinates, though no attribute says so.

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._entries: dict[str, ArrayOrGroup | None] = {}
        self._numbered: dict[str, dict[str, str]] = {}
        if self._is_anndata() and self.entry("X") is not None:
            self.main = "X"

    def _is_anndata(self) -> bool:
        """Whether anndata wrote this hierarchy. Before version 0.8, it marked only its tables."""
        if (root := self._known("")) is None or root.shape is not None:
            return False
        if root.encoding:
            return root.encoding == "anndata"
        if self._encoding("obs") == "rec-array" == self._encoding("var"):
            raise OLD_ANNDATA.refusal(Location.of(self.name))
        return self._encoding("obs") == "dataframe"

    @abstractmethod
    def look_up(self, key: str) -> ArrayOrGroup | None: ...

    @abstractmethod
    def children(self, key: str) -> list[str]: ...

    def entry(self, key: str) -> ArrayOrGroup | None:
        if key not in self._entries:
            self._entries[key] = self.look_up(key)
        return self._entries[key]

    def attributes(self, key: str) -> Mapping[str, Any]:
        """All of an entry's attributes, and not only those that change what its values mean."""
        return {} if (entry := self.entry(key)) is None else entry.attributes

    def chunked(self, key: str, *, fill_missing: bool) -> ChunkedArray:
        """An array as it is stored, of which any box can be read. `fill_missing` allows absent chunks."""
        entry = self.entry(key)
        assert entry is not None and entry.open is not None
        array = entry.open(fill_missing=True) if fill_missing else entry.open()
        assert isinstance(array, ChunkedArray)
        return array

    def _encoding(self, key: str) -> str:
        return "" if (entry := self.entry(key)) is None else entry.encoding

    def _known(self, key: str | None) -> ArrayOrGroup | None:
        """The entry, to be read. One of an unknown kind or version could mean anything, and is refused."""
        entry = None if key is None else self.entry(key)
        if entry is not None and not is_known(entry.attributes):
            raise unknown_encoding(entry.attributes, self.name, key or "")
        return entry

    def _numbered_members(self, group: str) -> dict[str, str] | None:
        """The members' keys by name, if the group stores them by number."""
        entry = self._known(group)
        if entry is None or (numbering := NUMBERED.get(kind_and_version(entry.attributes))) is None:
            return None
        if group not in self._numbered:
            if (names := entry.attributes.get(numbering.attribute)) is None:
                names = self._part(group, numbering.array, f"{self.name}/{group}").whole()
            self._numbered[group] = {
                name or "_index": posixpath.join(group, f"{numbering.prefix}{number}")
                for number, name in enumerate(as_names(names))
            }
        return self._numbered[group]

    def _index(self, table: str) -> str | None:
        """The key of a data frame's index, if it has one."""
        attributes = {} if (entry := self._known(table)) is None else entry.attributes
        if "df:index" in attributes:
            return posixpath.join(table, f"column_{attributes['df:index']}")
        return posixpath.join(table, str(attributes["_index"])) if "_index" in attributes else None

    def _key(self, path: str, group: str = "") -> str | None:
        """The key of what is at `path` below the key `group`. None if nothing can be."""
        if not path:
            return group
        members, (name, _, rest) = self._numbered_members(group), path.partition("/")
        if members is not None and path in members:  # Such a name may hold a slash.
            return members[path]
        key = posixpath.join(group, name) if members is None else members.get(name)
        if path in ("_index", f"{posixpath.basename(group)}_names") and not (key and self.entry(key)):
            return self._index(group)
        return None if key is None else self._key(rest, key)

    def _frame_columns(self, key: str) -> dict[str, str]:
        """The keys of a data frame's columns by name, if it is one matrix, as those in `obsm` are."""
        entry = self.entry(key)
        if entry is None or entry.encoding != "dataframe" or posixpath.basename(key) in ("obs", "var"):
            return {}
        listed = as_names(entry.attributes.get("column-order", ()))
        members = self._numbered_members(key) or {name: posixpath.join(key, name) for name in listed}
        return {name: one for name, one in members.items() if name in listed or one != self._index(key)}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self._walk("", ""))

    def _walk(self, path: str, key: str) -> Iterator[tuple[str, tuple[int, ...]]]:
        entry = self.entry(key)
        if entry is None:
            return
        if entry.shape is not None or entry.encoding in SPARSE or not is_known(entry.attributes):
            yield path, tuple(map(int, entry.sparse_shape)) if entry.shape is None else entry.shape
        elif entry.encoding in ("categorical", *NULLABLE):
            yield from self._walk(path, f"{key}/{'values' if entry.encoding in NULLABLE else 'codes'}")
        elif columns := list(self._frame_columns(key).values()):
            yield from ((path, (*shape, len(columns))) for _, shape in self._walk(path, columns[0]))
        elif key.count("/") < _MOST_DEPTH:
            if (members := self._numbered_members(key)) is None:
                members = {child: posixpath.join(key, child) for child in self.children(key)}
            for name, member in members.items():
                yield from self._walk(posixpath.join(path, name), member)

    def array(self, path: str) -> RawArray | None:
        key = self._key(path)
        return None if key is None else self._decoded(key, f"{self.name}/{path}".rstrip("/"))

    def _part(self, group: str, member: str, name: str) -> RawArray:
        """One of the arrays that anndata makes an element of."""
        if (array := self._decoded(posixpath.join(group, member), f"{name}/{member}")) is None:
            raise InputError(f"{name} lacks its array '{member}'. Write it again.")
        return array

    def _decoded(self, key: str, name: str) -> RawArray | None:
        entry = self._known(key)
        if entry is None:
            return None
        if entry.open is not None:
            stored, (group, column) = entry.open(), posixpath.split(key)
            stored.name, earlier = name, f"__categories/{column}"  # Where anndata 0.7 kept them.
            if "categories" in entry.attributes and self.entry(posixpath.join(group, earlier)) is not None:
                return _categorical(name, stored, self._part(group, earlier, posixpath.dirname(name)))
            return unpacked(stored, entry.attributes)
        if entry.encoding in SPARSE:
            data, indices, indptr = (self._part(key, one, name) for one in COMPRESSED_ARRAYS)
            by_column = entry.encoding == "csc_matrix"
            return CompressedArray(name, entry.sparse_shape, data, indices, indptr, by_column=by_column)
        if entry.encoding == "categorical":
            return _categorical(name, self._part(key, "codes", name), self._part(key, "categories", name))
        if entry.encoding in NULLABLE:
            values, mask = self._part(key, "values", name), self._part(key, "mask", name)
            if values.shape != mask.shape:
                raise InputError(f"{name} has a mask of another length than its values. Write it again.")
            return DerivedArray(name, values.shape, values.dtype, [values, mask], _masked, masked=True)
        if columns := self._frame_columns(key):
            members = {title: one.removeprefix(f"{key}/") for title, one in columns.items()}
            frame = side_by_side(name, {title: self._part(key, one, name) for title, one in members.items()})
            frame.dimensions = ("obs", "column")
            return frame
        return None

    def role(self, path: str) -> RawArray | None:
        array, entry = self.array(path), self._known(self._key(path))
        if array and entry and array.dtype.kind in "iuf" and counts_time(entry.attributes):
            return as_times(array, entry.attributes)
        return array

    def features(self, path: str, like: Layout | None) -> RawArray:
        array, entry = self.named(path), self._known(self._key(path))
        if entry is None or len(shape := array.shape) < 2:
            return array
        if len(shape) == 2 and (index := self._var_index(path)) is not None:
            array.dimensions, array.column_names = CELLS_BY_GENES, coordinate_names(index, shape[1])
            return array
        if entry.open is None or (dimensions := entry.dimensions) is None or len(dimensions) != len(shape):
            return array

        def names_along(axis: int, matching: Layout | None = None) -> list[str] | None:
            return coordinate_names(self.coordinate(path, dimensions[axis]), shape[axis], matching)

        order = axis_order(dimensions, like, names_along)
        if list(order) != sorted(order):
            array = unpacked(self.transposed(path, order), entry.attributes)
        array.dimensions = tuple(dimensions[axis] for axis in order)
        if array.width <= MAX_FEATURES:
            names = [names_along(axis, like) for axis in order[1:]]
            array.column_names = column_names(array.dimensions[1:], array.shape[1:], names)
        return array

    def transposed(self, path: str, order: tuple[int, ...]) -> RawArray:
        """The array at `path` as it is stored, but with its axes in this order."""
        return Transposed(self.chunked(path, fill_missing=False), order)

    def _var_index(self, path: str) -> RawArray | None:
        """The array of anndata's `var_names`, if `path` is its `X` or a layer."""
        found = re.fullmatch(r"(.*?/)??(layers/.+|X)", path)
        return self._index_array(f"{found[1] or ''}var") if found else None

    def obs_names(self, path: str) -> RawArray | None:
        found = re.fullmatch(r"(.*?/)??((?:layers|obsm|obsp)/.+|raw/X|X)", path)
        return self._index_array(f"{found[1] or ''}obs") if found else None

    def _index_array(self, path: str) -> RawArray | None:
        """The index of the data frame at `path`."""
        index = self._index(table) if (table := self._key(path)) else None
        return self._decoded(index, f"{self.name}/{index}") if index else None

    def coordinate(self, path: str, dimension: str) -> RawArray | None:
        """The values along a dimension of the array at `path`, unless they are times."""
        beside = posixpath.join(posixpath.dirname(path), dimension)
        entry = self.entry(beside) if dimension.strip(".") and "/" not in dimension else None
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
        return np.concatenate([categories.whole(), np.zeros(1, categories.dtype)])

    def look_up(start: int, batch: Array) -> Array:
        if batch.min() < -1 or batch.max() >= categories.shape[0]:
            raise InputError(f"{name} has codes beyond its categories. Write that store again.")
        return np.ma.MaskedArray(known()[batch], batch < 0)

    return DerivedArray(name, codes.shape, categories.dtype, [codes], look_up, masked=True, held_bytes=held)


def _masked(start: int, values: Array, missing: Array) -> Array:
    return np.ma.MaskedArray(values, missing)


def side_by_side(name: str, columns: Mapping[str, RawArray]) -> RawArray:
    """Join a data frame's columns, or a scene's bands, into one matrix that has their names."""
    arrays = list(columns.values())
    for title, array in columns.items():
        if array.dtype.kind not in "biuf" or array.shape != arrays[0].shape[:1]:
            raise InputError(f"{name}: its column {title!r} is not one number a row. Save it without that.")
    dtype, masked = np.result_type(*{array.dtype for array in arrays}), any(array.masked for array in arrays)

    def join(start: int, *batches: Array) -> Array:
        for at, batch in enumerate(batches):  # Beside floats, a large integer would be rounded unseen.
            check_exact(np.ma.filled(batch, 0)[:, None], name, start, [at])
        return np.ma.column_stack(batches) if masked else np.column_stack(batches)

    joined = DerivedArray(name, (*arrays[0].shape, len(arrays)), dtype, arrays, join, masked)
    joined.column_names = list(columns)
    return joined
