"""Sparse features that are read by row range, and functions that take either those or dense ones.

They are three flat arrays, so whatever keeps, commits or appends to an array serves them too.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tileknn.storage.rows import (
    Array,
    MemoryRows,
    Rows,
    Stacked,
    WrappedRows,
    power_of_two_below,
    ranges,
    take,
)
from tileknn.storage.sparse_matrix import COLUMN, START, Matrix, SparseMatrix, stack

DENSE_NAME = "features"
STARTS_NAME, COLUMNS_NAME, VALUES_NAME = "features_starts", "features_columns", "features_values"
SPARSE_NAMES = (STARTS_NAME, COLUMNS_NAME, VALUES_NAME)

_CHUNK_NONZEROS, _MOST_CHUNK_ROWS = 2**17, 2**16
_HEADROOM = 1.5  # Above the mean, so that rows which vary as text does are seldom cut into pieces.


class Nonzeros(NamedTuple):
    """How many nonzeros the rows have. A plan for n rows has room for n × `allowance` + `excess`.

    Rows may differ a thousandfold. Where n of them have more, they are taken in pieces.
    """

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
    longest: int  # The most nonzeros in a row.

    @staticmethod
    def of(rows: SparseMatrix) -> "SparseRows":
        starts, columns, values = map(MemoryRows, (rows.starts, rows.columns, rows.values))
        return SparseRows(starts, columns, values, rows.width, int(rows.lengths.max(initial=0)))

    @staticmethod
    def from_arrays(arrays: Mapping[str, Rows], width: int, longest: int) -> "SparseRows":
        starts, columns, values = (arrays[name] for name in SPARSE_NAMES)
        return SparseRows(starts, columns, values, width, longest)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.starts.shape[0] - 1, self.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def chunk_rows(self) -> int:
        """The rows to read at once: enough to pay for the flat arrays' chunks that a read half wastes."""
        rows = power_of_two_below(min(_CHUNK_NONZEROS // self.nonzeros.allowance, _MOST_CHUNK_ROWS))
        return max(1, min(rows, self.shape[0]))

    @functools.cached_property
    def nonzeros(self) -> Nonzeros:
        total = self.values.shape[0]
        mean = total / max(1, self.shape[0])
        allowance = max(1, min(self.longest, math.ceil(_HEADROOM * mean)))
        return Nonzeros(mean, self.longest, allowance, min(total, _CHUNK_NONZEROS + self.longest))

    @property
    def read_overhead(self) -> int:
        return max(array.read_overhead for array in arrays_of(self).values())

    def read(self, start: int, stop: int) -> SparseMatrix:
        starts = self.starts.read(start, stop + 1)
        inside = int(starts[0]), int(starts[-1])
        columns, values = self.columns.read(*inside), self.values.read(*inside)
        return SparseMatrix(starts - starts[0], columns, values, self.width)


FeatureRows = Rows | SparseRows


def _pieces(features: SparseRows, before: Array, total: int, planned_rows: int) -> list[slice]:
    """Cut rows into a few even pieces that fit a plan, given the nonzeros `before` each and in `total`."""
    pieces = math.ceil((total - features.longest) / _room(features, planned_rows))
    if pieces <= 1:
        return [slice(0, len(before))]
    # A row goes to the piece in which it starts. The last takes the rest, which is one row more at most.
    edges = before.searchsorted(np.arange(pieces) * math.ceil((total - features.longest) / pieces))
    return [slice(*piece) for piece in pairwise([*edges.tolist(), len(before)]) if piece[0] < piece[1]]


def _room(features: SparseRows, rows: int) -> int:
    """The nonzeros that a plan for so many rows has room for, beside the longest row."""
    return rows * features.nonzeros.allowance + _CHUNK_NONZEROS


def pieces_to_hold(features: FeatureRows, positions: Array) -> list[slice]:
    """Cut the rows at these positions into pieces, each of which fits a plan for them all."""
    count = len(positions)
    if not isinstance(features, SparseRows) or count * features.longest <= _room(features, count):
        return [slice(0, count)]
    lengths = take(features.starts, positions + 1) - take(features.starts, positions)
    return _pieces(features, lengths.cumsum() - lengths, int(lengths.sum()), count)


def pieces_to_read(features: FeatureRows, positions: Array, planned_rows: int, unit: int = 1) -> list[Array]:
    """Cut ascending positions into pieces, each of which fits a plan with all the rows that lie between.

    They are cut only at multiples of `unit`, and so may have that many rows beyond the plan.
    """
    first, stop = int(positions[0]), int(positions[-1]) + 1
    if not isinstance(features, SparseRows) or (stop - first) * features.longest <= _room(
        features, planned_rows
    ):
        return [positions]
    starts = features.starts.read(first, stop + 1)
    before = starts[np.maximum(positions - positions % unit - first, 0)] - starts[0]
    return [
        positions[piece] for piece in _pieces(features, before, int(starts[-1] - starts[0]), planned_rows)
    ]


def ranges_to_read(features: FeatureRows, start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Cut a range of rows at the multiples of `step`, and further where sparse rows are too full."""
    for chunk in ranges(start, stop, step):
        for piece in pieces_to_read(features, np.arange(*chunk), step):
            yield int(piece[0]), int(piece[-1]) + 1


def arrays_of(features: FeatureRows) -> dict[str, Rows]:
    """The arrays that hold the features, by their names in a store."""
    if not isinstance(features, SparseRows):
        return {DENSE_NAME: features}
    return dict(zip(SPARSE_NAMES, (features.starts, features.columns, features.values), strict=True))


def nonzeros_of(features: FeatureRows) -> Nonzeros:
    """How many nonzeros the rows have. In dense rows, every value counts as one."""
    width = features.shape[1]
    return features.nonzeros if isinstance(features, SparseRows) else Nonzeros(width, width, width, 0)


def sparse_row_bytes(nonzeros: int, dtype: np.dtype[Any]) -> int:
    return START.itemsize + nonzeros * (COLUMN.itemsize + dtype.itemsize)


def feature_row_bytes(features: FeatureRows) -> int:
    """The bytes to allow for each row that is read."""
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
    reads = (
        piece for own in chunks if len(own) for piece in pieces_to_read(features, own, features.chunk_rows)
    )
    pieces = [features.read(own[0], own[-1] + 1)[own - own[0]] for own in reads]
    return stack(pieces)[places] if pieces else features.read(0, 0)


class _RowEnds(WrappedRows):
    """Where an array's rows end, once the nonzeros of earlier arrays come before them."""

    def __init__(self, starts: Rows, before: int) -> None:
        super().__init__(starts)
        self._starts, self._before, self.shape = starts, before, (starts.shape[0] - 1,)

    def read(self, start: int, stop: int) -> Array:
        return self._starts.read(start + 1, stop + 1) + self._before


def stacked_features(parts: Sequence[FeatureRows]) -> FeatureRows:
    """Join features, one below the other. They are all dense or all sparse, and none is empty."""
    if not (sparse := [part for part in parts if isinstance(part, SparseRows)]):
        return Stacked([part for part in parts if not isinstance(part, SparseRows)])
    columns, values = Stacked([part.columns for part in sparse]), Stacked([part.values for part in sparse])
    ends = map(_RowEnds, (part.starts for part in sparse), values.starts.tolist())
    starts = Stacked([MemoryRows(np.zeros(1, START)), *ends])
    return SparseRows(starts, columns, values, sparse[0].width, max(part.longest for part in sparse))
