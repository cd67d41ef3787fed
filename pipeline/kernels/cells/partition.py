"""What every way of cutting space into cells offers.

A cell's bounds are measured on the rows that it really holds. So they are right wherever a row was put, and
a poor partition costs time and nothing else.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Integers, frozen, kernel_rows

Points = NDArray[np.float64]

# A pair is one integer, `cell << QUERY_BITS | query`, so that sorting pairs groups them by cell.
QUERY_BITS = 32


class Askers(NamedTuple):
    """Queries that have searched the cells around their homes, and may need to search others."""

    points: Points
    homes: Integers
    first: Integers  # They have searched the cells from this one
    stop: Integers  # up to this one.


# Given the askers' limits and a range of cells, writes the pairs that no bound rules out into an array.
# Returns their number, or any greater number than the array has places for.
PairFinder = Callable[[NDArray[np.float64], int, int, Integers], int]


class Partition(Protocol):
    """A rule that gives each point its home cell. Cells with close numbers tend to be close in space."""

    @property
    def count(self) -> int:
        """The number of cells."""

    def homes(self, points: Points) -> Integers: ...

    def bounds(self, points: Points, cell: int) -> NDArray[np.float64]:
        """The bounds of a cell that holds these points. Those of two sets of points join by their minimum."""

    def pair_finder(self, bounds: NDArray[np.float64], askers: Askers, metric: Metric) -> PairFinder: ...

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The arrays from which the partition can be made again."""


def points_of(rows: NDArray[Any], metric: Metric) -> Points:
    """Convert rows to the float64 points whose differences the true distance takes."""
    values, scales = kernel_rows(rows, np.dtype(np.float64), metric)
    if not metric.definition.unit_rows:
        return values
    with np.errstate(under="ignore"):
        return frozen(values * scales[:, None])
