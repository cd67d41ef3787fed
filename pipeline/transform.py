"""A fitted transform: drop columns, shift, divide, weigh, project. A row's image depends on it alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tileknn.storage.rows import Array
from tileknn.storage.sparse_matrix import Matrix, SparseMatrix


@dataclass(frozen=True)
class Transform:
    """Computes `(row - offset) / divisor * weights`, and then selects columns or multiplies by `basis`."""

    selected: Array  # Per input column: whether it stays.
    offset: Array
    divisor: Array  # Infinite for a constant column, which thus scales to 0.
    basis: Array | None = None  # Input columns × components.
    weights: Array | None = None  # Per input column.

    @staticmethod
    def identity(width: int) -> "Transform":
        return Transform(np.ones(width, bool), np.zeros(width), np.ones(width))

    @property
    def width(self) -> int:
        return int(self.selected.sum()) if self.basis is None else self.basis.shape[1]

    @property
    def nbytes(self) -> int:
        return 2 * sum(array.nbytes for array in self.arrays().values())

    def apply(self, values: Matrix) -> Matrix:
        """Transform rows. They may be sparse if the transform does nothing but weigh them."""
        if isinstance(values, SparseMatrix):
            assert self.weights is not None
            with np.errstate(all="ignore"):
                weighted = values.values * self.weights[values.columns]
            return replace(values, values=weighted).only(weighted != 0)
        columns = slice(None) if self.basis is not None or self.selected.all() else self.selected
        with np.errstate(all="ignore"):  # The caller refuses what overflowed.
            scaled: Array = np.subtract(values[:, columns], self.offset[columns], dtype=np.float64, order="C")
            scaled /= self.divisor[columns]
            if self.weights is not None:
                scaled *= self.weights[columns]
        if self.basis is None:
            return scaled
        from tileknn.pipeline.ordered_math import project

        return project(scaled, self.basis)

    def arrays(self) -> dict[str, Array]:
        arrays = {
            "feature_kept": self.selected,
            "feature_offset": self.offset,
            "feature_divisor": self.divisor,
            "basis": self.basis,
            "feature_weight": self.weights,
        }
        return {name: array for name, array in arrays.items() if array is not None}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Transform":
        scaling = arrays["feature_kept"], arrays["feature_offset"], arrays["feature_divisor"]
        return Transform(*scaling, arrays.get("basis"), arrays.get("feature_weight"))
