"""Cells of the points nearest to each of some centers, for metrics that are bounded in the euclidean norm.

Take a row x of the cell around c, a query q whose home is around h, and let G(y) = |y - h|^2 - |y - c|^2.

    The plane:  G(x) - G(q) = 2 (x - q).(c - h) <= 2 |x - q| |c - h|.
    The ball:   |q - c| <= |x - q| + |x - c|.

A cell keeps its rows' least G for every h, and their greatest |x - c|. It is ruled out if either inequality
fails with the query's reach in place of |x - q|. Each computed square misses the real one by a share far
below `_SLACK`, and by less than `_UNDERFLOW`. Each is moved that much in the pair's favor, which also covers
the few roundings that follow. Squares are summed in a fixed order, so every CPU makes the same cells.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.cells.partition import QUERY_BITS, Askers, PairFinder, Points
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.sums import squares, summation
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Floats, Integers, frozen, spaced

_SLACK = 2.0**-29
_UNDERFLOW = 2.0**-990
_ROUNDS = 4
_BATCH_PAIRS = 2**16

_square = summation(squares)


@dataclass(frozen=True)
class Centers:
    """A partition by the nearest center. A cell's bounds are its least G for each center, and then its
    squared radius, negated."""

    centers: Points

    @staticmethod
    def fitted(sample: Points, cells: int) -> "Centers":
        """Fit at most that many centers to a sample, by a few rounds of k-means."""
        centers = sample[spaced(len(sample), cells)]
        for _ in range(_ROUNDS):
            homes = Centers(centers).homes(sample)
            sums, counts = np.zeros(centers.shape), np.bincount(homes, minlength=len(centers))
            _add_up(sample, homes, sums)
            with np.errstate(under="ignore"):
                centers = sums[counts > 0] / counts[counts > 0, None]
        return Centers(centers[_tour(Centers(centers)._apart())])

    @property
    def count(self) -> int:
        return len(self.centers)

    def _squares(
        self, points: Points, first: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, Floats]]:
        """Yield each batch of points' first position, and its squared distances to some centers."""
        columns = np.ascontiguousarray(self.centers[first:stop].T)
        step = max(2, _BATCH_PAIRS // columns.shape[1])
        for start in range(0, len(points), step):
            out = np.zeros((len(points[start : start + step]), columns.shape[1]))
            _add_squares(frozen(points[start : start + step]), frozen(columns), out)
            yield start, out

    def _apart(self) -> Floats:
        return np.concatenate([squared for _, squared in self._squares(self.centers)])

    def homes(self, points: Points) -> Integers:
        return np.concatenate(
            [np.empty(0, np.int64), *(squared.argmin(axis=1) for _, squared in self._squares(points))]
        )

    def bounds(self, points: Points, cell: int) -> Floats:
        bounds = np.full(self.count + 1, np.inf)
        for _, squared in self._squares(points):
            _lower_bounds(squared, cell, bounds)
        return bounds

    def pair_finder(self, bounds: Floats, askers: Askers, metric: Metric) -> PairFinder:
        bound, centers = metric.definition.filter_bound, frozen(self.centers)
        assert bound is not None
        to_home = np.empty(len(askers.points))
        _home_squares(askers, centers, to_home)
        apart = _above_root(self._apart())
        radii = _above_root(np.maximum(-bounds[:, -1], 0))
        find = functools.partial(_find_pairs, bounds.T.copy(), apart, radii, askers, to_home)

        def find_pairs(limits: Floats, first_cell: int, stop_cell: int, pairs: Integers) -> int:
            with np.errstate(over="ignore", under="ignore"):
                reaches, found = bound.length(limits) * (1 + _SLACK), 0
            for start, to_cells in self._squares(askers.points, first_cell, stop_cell):
                if (found := find(reaches, to_cells, start, first_cell, pairs, found)) > len(pairs):
                    break
            return found

        return find_pairs

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"centers": self.centers}


def _above_root(squared: Floats) -> Floats:
    return np.sqrt(squared + _UNDERFLOW) * (1 + _SLACK)


def _tour(apart: Floats) -> list[int]:
    """An order in which each center is followed by the nearest of those that are left."""
    order = [0]
    while len(order) < len(apart):
        apart[:, order[-1]] = np.inf
        order.append(int(apart[order[-1]].argmin()))
    return order


@bare_kernel
def _add_squares(points: Points, columns: Floats, out: Floats) -> None:
    """Add the squared distances to `out`. Each center is a lane, and four features go at a time."""
    whole = len(columns) // 4 * 4
    for row in range(len(points)):
        totals = out[row]
        for at in range(0, whole, 4):
            a, b, c, d = points[row, at], points[row, at + 1], points[row, at + 2], points[row, at + 3]
            for center in range(len(totals)):
                first, second = a - columns[at, center], b - columns[at + 1, center]
                third, fourth = c - columns[at + 2, center], d - columns[at + 3, center]
                totals[center] += (first * first + second * second) + (third * third + fourth * fourth)
        for at in range(whole, len(columns)):
            a = points[row, at]
            for center in range(len(totals)):
                totals[center] += (a - columns[at, center]) * (a - columns[at, center])


@bare_kernel
def _home_squares(askers: Askers, centers: Points, out: Floats) -> None:
    for query in range(len(out)):
        out[query] = _square(askers.points, out, query, centers, out, askers.homes[query], 2.0, 1.0)[0]


@bare_kernel
def _add_up(points: Points, homes: Integers, sums: Floats) -> None:
    for row in range(len(points)):
        for feature in range(points.shape[1]):
            sums[homes[row], feature] += points[row, feature]


@bare_kernel
def _lower_bounds(to_centers: Floats, cell: int, bounds: Floats) -> None:
    for row in range(len(to_centers)):
        own = to_centers[row, cell] * (1 + _SLACK)
        for center in range(to_centers.shape[1]):
            least = to_centers[row, center] * (1 - _SLACK) - own
            bounds[center] = least if least < bounds[center] else bounds[center]
        bounds[-1] = min(bounds[-1], -own)


@bare_kernel
def _find_pairs(
    bounds: Floats,
    apart: Floats,
    radii: Floats,
    askers: Askers,
    to_home: Floats,
    reaches: Floats,
    to_cells: Floats,
    first_query: int,
    first_cell: int,
    pairs: Integers,
    found: int,
) -> int:
    """List the pairs that neither bound rules out. `bounds` and `apart` are by home, and then by cell."""
    for query in range(first_query, first_query + len(to_cells)):
        home, reach, at_home = askers.homes[query], reaches[query], to_home[query] * (1 + _SLACK)
        for place in range(to_cells.shape[1]):
            cell, at_cell = np.uint64(first_cell + place), to_cells[query - first_query, place] * (1 - _SLACK)
            if bounds[home, cell] - (at_home - at_cell) > 2 * reach * apart[home, cell] + _UNDERFLOW:
                continue
            if at_cell > (reach + radii[cell]) * (reach + radii[cell]) + _UNDERFLOW:
                continue
            if not askers.first[query] <= first_cell + place < askers.stop[query]:
                if found == len(pairs):
                    return found + 1
                pairs[found] = (first_cell + place) << QUERY_BITS | query
                found += 1
    return found
