"""The bounds for a distance that is the negated inner product, which no triangle inequality holds for.

Each query is scaled to a vector u = s q of length 1 at most. The true distance misses -q.x by less than
2^-35 |q| |x|, and by less than 2^-1051 for underflow. So with e = 2^-34, a pair within the limit L has

    -u.x - e |x|   <=   R,        where R = s (L + 2^-1050).

A row is thus in nobody's reach if it is shorter than -R for every query. For the other rows, queries and rows
each have a centering of their own, z_q = h (u - d) and z_x = g (x - c), and multiplied by g h this becomes

    -h d.z_x - e h |z_x|  -  z_q.z_x   <=   g h (R + u.c + e |c|).

The filters know vectors v within r of each z, and so z_q.z_x <= v_q.v_x + |z_q| r_x + r_q |v_x|. For any
share t > 0 the last two terms are at most A (r_x + t |v_x|), where A is the larger of |z_q| and r_q / t.
Doubled, that is the form which `products` tests. A row that the centering may have clipped always passes.

The same test can be made when only the first features have been multiplied. The others add at most T_q T_x,
the lengths of what is left of z_q and z_x, which joins those two terms by a share of its own.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.filters.centering import (
    CLIP,
    FLOAT32_ROUNDING,
    SUM_SLACK,
    UNDERFLOW,
    Batch,
    Centering,
    Vectors,
)
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import SMALLEST_SAFE, Floats, KernelRows, squared_norms

_ERROR = 2.0**-34
# With it no query is clipped, and no term of the test leaves float32.
_LARGEST_QUERY_GAIN = 2.0**20


class Directions:
    """The queries with their scales s, and how long a row must be to lie within their limits."""

    def __init__(self, queries: KernelRows) -> None:
        squares = squared_norms(queries.values)
        self.rows = KernelRows(queries.values, 1 / np.sqrt(np.where(squares < SMALLEST_SAFE, 1, squares)))
        self._is_zero = squares == 0
        self._is_zero[self._is_zero] = ~queries.values[self._is_zero].any(axis=1)

    def reaches(self, limits: Floats, ties_lose: NDArray[np.bool_]) -> Floats:
        """Each query's R, rounded up. A query of zeros ties with all rows, and so may want none."""
        with np.errstate(over="ignore", under="ignore"):
            reaches = self.rows.scales * (limits + 2.0**-48 * np.abs(limits) + 2.0**-1049) + 2.0**-1060
        return np.where(self._is_zero & (limits <= 0) & ties_lose, -np.inf, reaches)

    def shortest(self, limits: Floats, ties_lose: NDArray[np.bool_]) -> Floats:
        """For each query, the `lengths_above` below which no row is within its limit."""
        return -self.reaches(limits, ties_lose)


def lengths_above(rows: KernelRows) -> Floats:
    """An upper bound of (|u| + e) |x| for each row."""
    return np.sqrt(squared_norms(rows.values) + 2.0**-1000) * (1 + 2.0**-30)


class ProductSides:
    """Computes both sides of the test above. Widenings and residuals have a row for each check."""

    def __init__(self, queries: KernelRows, centering: Centering, checked_features: Sequence[int]) -> None:
        self.directions, self._centering, self._checked = Directions(queries), centering, checked_features
        self.queries = values, scales = self.directions.rows
        self._tail_squares: Floats = np.empty(0)
        own = Centering.around(self.queries, Metric("cosine"))
        with np.errstate(under="ignore"):
            center = np.where(np.abs(own.center) < UNDERFLOW, 0, own.center).astype(np.float32)
            # u.c + e |c|. A second e covers the sum's own rounding, as R does its underflow.
            self._offsets: Floats = np.einsum("ij,j->i", values, centering.center) * scales
            self._offsets += 4 * _ERROR * np.abs(centering.center).sum()
        self._gain = min(own.gain, _LARGEST_QUERY_GAIN)
        self.query_centering = Centering(own.metric, center.astype(np.float64), self._gain)
        self._center = center * np.float32(self._gain)  # Exactly h d.

    def meet_queries(self, squares: Floats, residuals: Floats, slack: float) -> None:
        """Compute the queries' widenings. The rounding of v_q.v_x counts towards r_q."""
        lengths, tails = SUM_SLACK * np.sqrt(squares) + UNDERFLOW + residuals, self._tails(residuals)
        residuals = residuals + slack * lengths
        self._slack, self._share = slack, float(np.median(residuals / lengths))
        widths = np.maximum(lengths, residuals / self._share)
        self._tail_shares = np.median(tails / widths, axis=1, keepdims=True)
        widths = np.vstack([np.maximum(widths, tails / self._tail_shares), widths])
        self._widenings = (-2 * (1 + slack) * widths).astype(np.float32)

    def _tails(self, residuals: Floats) -> Floats:
        """The lengths T at each check but the last, for the vectors that were last watched."""
        squares: Floats = self._tail_squares[::-1].cumsum(axis=0)[::-1]
        self._tail_squares = np.empty(0)
        return np.sqrt(SUM_SLACK * squares) + UNDERFLOW + residuals

    def watch(self, count: int, batches: Iterator[Batch]) -> Iterator[Batch]:
        self._along, self._tail_squares = np.zeros(count), np.zeros((len(self._checked) - 1, count))
        for which, vectors in batches:
            with np.errstate(under="ignore"):
                self._along[which] = np.einsum("ij,j->i", vectors, self._center)
                for squares, columns in zip(self._tail_squares, pairwise(self._checked), strict=True):
                    stretch = vectors[:, slice(*columns)]
                    squares[which] = np.einsum("ij,ij->i", stretch, stretch)
            yield which, vectors

    def of_rows(self, squares: Floats, residuals: Floats) -> tuple[Vectors, Vectors]:
        """The rows' bases and residuals. h d.z_x was summed in float32, from within 2 roundings of z_x."""
        lengths = SUM_SLACK * np.sqrt(squares) + UNDERFLOW
        roundings = SUM_SLACK * (len(self._center) + 4) * FLOAT32_ROUNDING + self._slack
        center = float(np.linalg.norm(self._center.astype(np.float64)))
        longest = SUM_SLACK * (lengths + residuals)
        doubts = (roundings * longest + 2 * UNDERFLOW) * center + 2 * _ERROR * self._gain * longest
        bases = np.where(longest < CLIP / 2, -2 * (self._along + doubts), -np.inf)
        tails, residuals = self._tails(residuals), residuals + self._share * lengths
        with np.errstate(under="ignore"):
            residuals = np.vstack([residuals + self._tail_shares * tails, residuals])
            return bases.astype(np.float32), residuals.astype(np.float32)

    def of_queries(self, limits: Floats, ties_lose: NDArray[np.bool_]) -> tuple[Vectors, Vectors]:
        """The limits and widenings. One that overflows is beyond any other side, and keeps its sign."""
        with np.errstate(over="ignore", under="ignore"):
            sides = (self.directions.reaches(limits, ties_lose) + self._offsets) * self._centering.gain
            sides *= 2 * self._gain * (1 + np.copysign(self._slack, sides))
            return (sides + UNDERFLOW).astype(np.float32), self._widenings
