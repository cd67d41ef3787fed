"""Sparse features that are read by row range, and what is done alike to those and to dense ones.

They are three flat arrays, so whatever keeps, commits or appends to an array serves them too.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tileknn.storage.rows import Array, MemoryRows, Rows, Stacked, take
from tileknn.storage.sparse_matrix import COLUMN, START, Matrix, SparseMatrix, stack

if TYPE_CHECKING:
    from tileknn.storage.workspace.folder import Appender

DENSE_NAME = "features"
STARTS_NAME, COLUMNS_NAME, VALUES_NAME = "features_starts", "features_columns", "features_values"
SPARSE_NAMES = (STARTS_NAME, COLUMNS_NAME, VALUES_NAME)

_LEVELS = 17
_LONGEST_RUN = 2 ** (_LEVELS - 1)
_CHUNK_NONZEROS = 2**17


class Nonzeros(NamedTuple):
    """How many the rows have. Any n consecutive rows have at most n × `allowance` + `excess`."""

    mean: float
    longest: int
    allowance: int
    excess: int


@dataclass(frozen=True)
class SparseRows:
    """The arrays of a `SparseMatrix`, wherever they live."""

    starts: Rows
    columns: Rows
    values: Rows
    width: int
    # The most nonzeros in a run of 1, 2, 4… rows that starts at a multiple of its length. Rows may differ a
    # thousandfold, so a plan that went by their mean would break the ceiling.
    fullest: tuple[int, ...]

    @staticmethod
    def of(rows: SparseMatrix) -> "SparseRows":
        starts, columns, values = map(MemoryRows, (rows.starts, rows.columns, rows.values))
        return SparseRows(starts, columns, values, rows.width, fullest_runs(rows.lengths))

    @staticmethod
    def from_arrays(arrays: Mapping[str, Rows], width: int, fullest: Sequence[int]) -> "SparseRows":
        starts, columns, values = (arrays[name] for name in SPARSE_NAMES)
        return SparseRows(starts, columns, values, width, tuple(fullest))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.starts.shape[0] - 1, self.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @functools.cached_property
    def _chunk_level(self) -> int:
        most = max(_CHUNK_NONZEROS, 2 * self.fullest[0])
        return max(level for level, count in enumerate(self.fullest) if count <= most)

    @property
    def chunk_rows(self) -> int:
        """Enough to pay for the chunks of the flat arrays that a read takes only in part."""
        return max(1, min(1 << self._chunk_level, self.shape[0]))

    @functools.cached_property
    def nonzeros(self) -> Nonzeros:
        in_chunk, mean = self.fullest[self._chunk_level], self.values.shape[0] / max(1, self.shape[0])
        return Nonzeros(mean, self.fullest[0], max(1, math.ceil(in_chunk / self.chunk_rows)), 2 * in_chunk)

    @property
    def read_overhead(self) -> int:
        return max(array.read_overhead for array in arrays_of(self).values())

    def read(self, start: int, stop: int) -> SparseMatrix:
        starts = self.starts.read(start, stop + 1)
        inside = int(starts[0]), int(starts[-1])
        columns, values = self.columns.read(*inside), self.values.read(*inside)
        return SparseMatrix(starts - starts[0], columns, values, self.width)


FeatureRows = Rows | SparseRows


def fullest_runs(lengths: Array) -> tuple[int, ...]:
    """`SparseRows.fullest`, given each row's nonzeros."""
    fullest = []
    for _ in range(_LEVELS):
        fullest.append(int(lengths.max(initial=0)))
        lengths = np.pad(lengths, (0, len(lengths) % 2)) if len(lengths) > 1 else lengths
        lengths = lengths[::2] + lengths[1::2] if len(lengths) > 1 else lengths
    return tuple(fullest)


def even_runs(rows: int, row_nonzeros: int) -> tuple[int, ...]:
    """The same for rows that are all alike."""
    return tuple(min(rows, 2**level) * row_nonzeros for level in range(_LEVELS))


def arrays_of(features: FeatureRows) -> dict[str, Rows]:
    """By their names in a store."""
    if not isinstance(features, SparseRows):
        return {DENSE_NAME: features}
    return dict(zip(SPARSE_NAMES, (features.starts, features.columns, features.values), strict=True))


def nonzeros_of(features: FeatureRows) -> Nonzeros:
    """In dense rows, any value may be one."""
    width = features.shape[1]
    return features.nonzeros if isinstance(features, SparseRows) else Nonzeros(width, width, width, 0)


def sparse_row_bytes(nonzeros: int, dtype: np.dtype[Any]) -> int:
    return START.itemsize + nonzeros * (COLUMN.itemsize + dtype.itemsize)


def feature_row_bytes(features: FeatureRows) -> int:
    """What to allow for each row that is read."""
    if isinstance(features, SparseRows):
        return sparse_row_bytes(features.nonzeros.allowance, features.dtype)
    return features.shape[1] * features.dtype.itemsize


def held_in_memory(rows: Matrix) -> FeatureRows:
    return SparseRows.of(rows) if isinstance(rows, SparseMatrix) else MemoryRows(rows)


def take_features(features: FeatureRows, positions: Array) -> Matrix:
    """The rows at these positions, with one chunk in memory at a time."""
    if not isinstance(features, SparseRows):
        return take(features, positions)
    distinct, places = np.unique(positions, return_inverse=True)
    chunks = np.split(distinct, np.flatnonzero(np.diff(distinct // features.chunk_rows)) + 1)
    parts = [features.read(own[0], own[-1] + 1)[own - own[0]] for own in chunks if len(own)]
    return stack(parts)[places] if parts else features.read(0, 0)


@dataclass(frozen=True)
class _RowEnds:
    """Where a part's rows end, once the nonzeros of earlier parts come before them."""

    starts: Rows
    before: int
    dtype: np.dtype[Any] = START

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.starts.shape[0] - 1,)

    @property
    def chunk_rows(self) -> int:
        return self.starts.chunk_rows

    @property
    def read_overhead(self) -> int:
        return self.starts.read_overhead

    def read(self, start: int, stop: int) -> Array:
        return self.starts.read(start + 1, stop + 1) + self.before


def stacked_features(parts: Sequence[FeatureRows]) -> FeatureRows:
    """One below the other. They are all of one kind, and none is empty."""
    if not (sparse := [part for part in parts if isinstance(part, SparseRows)]):
        return Stacked([part for part in parts if not isinstance(part, SparseRows)])
    columns, values = Stacked([part.columns for part in sparse]), Stacked([part.values for part in sparse])
    ends = map(_RowEnds, (part.starts for part in sparse), values.starts.tolist())
    # A run may cover many short parts, or straddle two of a long part's runs.
    fullest = (
        max(part.fullest[level] * (-(-(2**level) // part.shape[0]) + bool(level)) for part in sparse)
        for level in range(_LEVELS)
    )
    capped = tuple(min(count, values.shape[0]) for count in fullest)
    starts = Stacked([MemoryRows(np.zeros(1, START)), *ends])
    return SparseRows(starts, columns, values, sparse[0].width, capped)


class SparseAppender:
    """Writes the three arrays as rows come, after those of `earlier`."""

    def __init__(
        self,
        appender: Callable[[str, tuple[int, ...], np.dtype[Any]], "Appender"],
        width: int,
        dtype: np.dtype[Any],
        earlier: SparseRows | None,
    ) -> None:
        kinds: list[np.dtype[Any]] = [START, COLUMN, dtype]
        dtypes = zip(SPARSE_NAMES, kinds, strict=True)
        self._arrays, self._width = {name: appender(name, (), own) for name, own in dtypes}, width
        self._nonzeros, self._fullest, self._last_run = 0, (0,) * _LEVELS, np.empty(0, START)
        if earlier is None:
            self._arrays[STARTS_NAME].add(np.zeros(1, START))
            return
        for name, array in arrays_of(earlier).items():
            self._arrays[name].start_with(array)
        rows, self._nonzeros, self._fullest = earlier.shape[0], earlier.values.shape[0], earlier.fullest
        self._last_run = np.diff(earlier.starts.read(rows - rows % _LONGEST_RUN, rows + 1))

    def add(self, rows: SparseMatrix) -> None:
        for name, values in zip(
            SPARSE_NAMES, (rows.starts[1:] + self._nonzeros, rows.columns, rows.values), strict=True
        ):
            self._arrays[name].add(values)
        self._nonzeros += len(rows.values)
        lengths = np.concatenate([self._last_run, rows.lengths])
        self._fullest = tuple(map(max, self._fullest, fullest_runs(lengths)))
        self._last_run = lengths[len(lengths) - len(lengths) % _LONGEST_RUN :]

    def finish(self) -> SparseRows:
        arrays = {name: array.finish() for name, array in self._arrays.items()}
        return SparseRows.from_arrays(arrays, self._width, self._fullest)
