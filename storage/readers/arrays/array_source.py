"""An array of any format as a source: its columns picked, its rows flattened and screened."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.layout import Layout
from tileknn.storage.limits import MAX_FEATURES, MAX_SPARSE_FEATURES
from tileknn.storage.map import Map
from tileknn.storage.readers.arrays.axes import CELLS_BY_GENES, counting
from tileknn.storage.readers.arrays.raw_array import (
    BATCH_BYTES,
    RawArray,
    check_memory,
    describe_shape,
)
from tileknn.storage.readers.arrays.role_arrays import read_role, role_batch_rows
from tileknn.storage.readers.arrays.sparse_array import SparseArray
from tileknn.storage.readers.bad_rows import Screen, check_exact, masked_pixels
from tileknn.storage.readers.columns.selection import resolve_columns
from tileknn.storage.readers.columns.source_columns import SourceColumns
from tileknn.storage.readers.source import Batch, Request, Section, Source, section_row_bytes, section_rows
from tileknn.storage.rows import ranges
from tileknn.storage.sparse_matrix import Matrix, SparseMatrix, dense

_BATCH_COPIES = 5  # The one in the caller's hands; this one flattened, picked, cleaned; the masks.
_MOST_DIMENSIONS = 32


class ArraySource(Source):
    """The rows of an array. `request.roles` holds only its own columns here."""

    def __init__(self, array: RawArray, request: Request, pixels_of: Map | None = None) -> None:
        _check_features(array)
        self.map = pixels_of
        self._array, self._request, self._first_row = array, request, 0
        self.name, self.rows = array.name, array.shape[0]
        columns = SourceColumns(array.name, array.width, array.column_names)
        columns.unfit = {}  # A matrix has no index among its columns.
        columns.are_sparse = isinstance(array, SparseArray)
        columns.are_genes = array.dimensions == CELLS_BY_GENES
        like = _with_counted_names(request.like, array)
        chosen = resolve_columns(columns, replace(request, like=like, expects_ids=False))
        is_matched = bool(array.column_names and request.like and request.like.feature_names)
        self._picked, self._roles = None if chosen.is_whole else chosen.features, chosen.roles
        if ((self._picked and not is_matched) or self._roles) and len(array.shape) != 2:
            raise InputError(
                f"{array.name} is {describe_shape(array.shape)}, and only a 2-D array has column positions. "
                "Give labels and the like as a file or an array of their own, and leave out `--features` and "
                "`--drop`."
            )
        self._categories = chosen.categories
        self._keeps_gaps = array.masked and (request.keep_missing or bool(chosen.categories))
        dtype = np.dtype(np.float64) if self._keeps_gaps else array.dtype.newbyteorder("=")
        self.layout = replace(chosen.layout(dtype, request.like), dimensions=array.dimensions)
        if is_matched and request.like:
            self.layout = replace(self.layout, image_shape=request.like.image_shape)
        elif len(array.shape) > 2:
            self.layout = replace(self.layout, image_shape=array.shape[1:])
            _check_image_shape(array, request.like)
        if isinstance(array, SparseArray):
            each = min(-(-array.nonzeros // max(1, self.rows)), self.layout.width)
            self.layout = replace(self.layout, row_nonzeros=each)
        check_memory(array, request.memory, 0 if columns.are_sparse else _BATCH_COPIES * array.row_bytes)
        self.in_place = None if self._picked or self._roles else array.in_place(request.memory)

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        if not with_features:  # All columns are features, so there is nothing else to give.
            return
        start = self._first_row
        for rows in self._flattened():
            yield self._batch(rows, start)
            start += len(rows)

    def _flattened(self) -> Iterator[Matrix]:
        array, memory = self._array, self._request.memory
        step = role_batch_rows(memory)
        if isinstance(array, SparseArray):
            for rows in array.sparse_batches(memory):
                yield from (rows[first:last] for first, last in ranges(0, len(rows), step))
            return
        batch_bytes = min((memory - array.least_memory) // (2 * _BATCH_COPIES), BATCH_BYTES)
        step = max(1, min(batch_bytes // array.row_bytes, step))
        for stored in array.batches(memory - _BATCH_COPIES * step * array.row_bytes):
            for first, last in ranges(0, len(stored), step):
                yield stored[first:last].reshape(last - first, array.width)

    def sections(self) -> list[Section]:
        array, row_bytes = self._array, section_row_bytes(self.layout)
        memory = array.least_memory + 2 * _BATCH_COPIES * max(array.row_bytes, BATCH_BYTES // 2)
        return [
            Section(start, stop - start, (stop - start) * row_bytes, memory)
            for start, stop in pairwise([*array.cuts(section_rows(self.layout)), array.shape[0]])
        ]

    def opener(self, section: Section, memory: int, *, serial: bool) -> Callable[[], Source]:
        assert section.rows is not None
        check_memory(self._array, memory, _BATCH_COPIES * self._array.row_bytes)
        narrowed = copy.copy(self)
        narrowed._array = self._array.between(section.start, section.start + section.rows)
        narrowed._request = replace(self._request, memory=min(memory, self._request.memory))
        narrowed._first_row, narrowed.rows = section.start, section.rows
        return partial(copy.copy, narrowed)

    def _batch(self, rows: Matrix, start: int) -> Batch:
        features = exact = rows if self._picked is None else rows.take(self._picked, axis=1)
        missing = masked = None
        if not isinstance(picked := features, SparseMatrix):
            features, exact = np.ascontiguousarray(picked, self.layout.dtype), np.ma.filled(picked, 0)
            missing = np.ma.getmaskarray(picked) if self._array.masked else None
            if missing is not None and self._keeps_gaps:
                features = np.where(missing, np.nan, features)
            if self.map is not None:
                gaps = np.isnan(features) if missing is None else missing | np.isnan(features)
                masked = masked_pixels(gaps, imputes=self._request.keep_missing)
                features, missing = np.where(masked[:, None], features.dtype.type(0), features), None

        def locate(row: int, at: int) -> str:
            return f"{self._array.place(start + row)}, column {columns[at]}"

        screen, columns = Screen(self._request, masked=masked), self._picked or range(self._array.width)
        screen.check_features(features, locate, missing, self._categories)
        check_exact(exact, self.name, start, columns)
        batch = Batch(features)
        for role, at in self._roles.items():
            values = dense(rows.take([at], axis=1))
            batch.columns[role] = read_role(role, values, self._array, screen, start, f", column {at}")
        return screen.finish(batch)


def _with_counted_names(like: Layout | None, array: RawArray) -> Layout | None:
    """Name the columns of `like` 0, 1, 2… if the array has those names, which `like` did not store."""
    if like is None or like.feature_names or array.column_names is None:
        return like
    names = counting(like.width)
    return replace(like, feature_names=tuple(names)) if set(names) == set(array.column_names) else like


def _check_features(array: RawArray) -> None:
    if not 0 < len(array.shape) <= _MOST_DIMENSIONS:
        raise InputError(f"{array.name} has {len(array.shape)} dimensions. Give an array of rows × features.")
    if array.dtype == "V2":
        raise InputError(
            f"{array.name} holds pairs of bytes, as NumPy saves bfloat16 without naming it. Save "
            '`array.astype("float32")`, or use safetensors.'
        )
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        held = "text or objects" if array.dtype.kind in "OSUT" else array.dtype
        raise InputError(
            f"{array.name} holds {held}, but features must be bool, integers, float16, float32 or float64. "
            "Convert it, or name another array with `--features`."
        )
    is_sparse = isinstance(array, SparseArray)
    if not 0 < array.width <= (most := MAX_SPARSE_FEATURES if is_sparse else MAX_FEATURES):
        other_remedy = ", or give them as a sparse matrix" * (array.width > 0 and not is_sparse)
        raise InputError(
            f"{array.name} is {describe_shape(array.shape)}: {array.width:,} features a row, where tileknn "
            f"takes 1 to {most:,}. Check that the rows run along the first axis{other_remedy}."
        )


def _check_image_shape(array: RawArray, like: Layout | None) -> None:
    """Refuse images whose axes are in another order than in `like`, as with channels first and last."""
    if like and like.image_shape:
        mine, theirs = ([n for n in shape if n > 1] for shape in (array.shape[1:], like.image_shape))
        if mine != theirs and min(len(mine), len(theirs)) > 1:
            raise InputError(
                f"{array.name} has rows of {describe_shape(array.shape[1:])}, but the rows that it must "
                f"match are {describe_shape(like.image_shape)}. Transpose it to that order."
            )
