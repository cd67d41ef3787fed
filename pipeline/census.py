"""Measures what means and deviations miss about a column: its magnitudes, and a dominant value."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import Matrix, SparseMatrix

_Sums = tuple[Array, ...]  # The fields of a `Census`, as kernels take them.


@dataclass(frozen=True)
class Census:
    """Five numbers for each column, which can be taken from some rows at a time and joined.

    `leader` and `lead` are Boyer and Moore's majority vote, in which rows of different values cancel in
    pairs. In whatever order n rows come, the leader is in at least `lead` and at most (n + lead) / 2 of
    them, and any other value in at most (n - lead) / 2.
    """

    nonzero: Array
    log_sum: Array  # Of log2 |value|, over the values that are not zero.
    log_squares: Array
    leader: Array
    lead: Array

    @staticmethod
    def of(values: Matrix) -> "Census":
        sums = tuple(np.zeros(values.shape[1]) for _ in fields(Census))
        if isinstance(values, SparseMatrix):
            _count_sparse(values.columns.copy(), values.values.astype(np.float64), sums)
            none = np.zeros(values.width)
            return Census(*sums).joined(Census(none, none, none, none, len(values) - sums[0]))
        # Always a copy, so that one compiled kernel serves every dtype and read-only rows too.
        _count(np.array(values, np.float64, order="C"), sums)
        return Census(*sums)

    def joined(self, other: "Census") -> "Census":
        return Census(
            self.nonzero + other.nonzero,
            self.log_sum + other.log_sum,
            self.log_squares + other.log_squares,
            np.where(self.lead >= other.lead, self.leader, other.leader),
            np.where(self.leader == other.leader, self.lead + other.lead, np.abs(self.lead - other.lead)),
        )

    def arrays(self) -> dict[str, Array]:
        """The census as the named arrays of a model or a checkpoint."""
        return {f"feature_{name}": values for name, values in vars(self).items()}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Census | None":
        """Read a census from named arrays. None if they have none, as in a model of version 1."""
        names = [f"feature_{field.name}" for field in fields(Census)]
        return Census(*(arrays[name] for name in names)) if names[0] in arrays else None


@inlined
def _rough_log(value: float) -> float:
    """Estimate log2 |value| within 0.01, the same on any CPU, from the exponent and a parabola."""
    bits = np.float64(value).view(np.int64)
    mantissa = np.int64(bits & (2**52 - 1) | 1023 << 52).view(np.float64)
    exponent = np.int64(bits >> 52 & 2047 | 1075 << 52).view(np.float64) - (2.0**52 + 1023)
    return exponent + (mantissa - 1) * (1 + 0.3466 * (2 - mantissa)) if value != 0 else 0.0


@inlined
def _add_magnitude(value: float, column: int, sums: _Sums) -> None:
    (nonzero, log_sum, log_squares, _, _), log = sums, _rough_log(value)
    nonzero[column] += 1.0 if value != 0 else 0.0
    log_sum[column] += log
    log_squares[column] += log * log


@inlined
def _add_vote(value: float, column: int, sums: _Sums) -> None:
    _, _, _, leader, lead = sums
    ahead = lead[column]
    held = value if ahead == 0 else leader[column]
    leader[column], lead[column] = held, ahead + (1.0 if value == held else -1.0)


@bare_kernel
def _count_sparse(columns: Array, values: Array, sums: _Sums) -> None:
    for at in range(len(values)):
        _add_magnitude(values[at], columns[at], sums)
        _add_vote(values[at], columns[at], sums)


@bare_kernel
def _count(values: Array, sums: _Sums) -> None:
    for row in range(len(values)):
        for column in range(values.shape[1]):
            _add_magnitude(values[row, column], column, sums)
        for column in range(values.shape[1]):
            _add_vote(values[row, column], column, sums)
