"""Rough nanoseconds that each path takes on one core. Only their ratios matter, and only for speed."""

import math
from typing import NamedTuple

from tileknn.pipeline.kernels.codegen.cpus import current_cpu
from tileknn.pipeline.kernels.metric import L0, L2, Metric, Norm

_PANEL_ROWS = 64


class Timing(NamedTuple):
    """The nanoseconds that a path takes for each pair and for each training row."""

    pair: float
    row: float = 0.0  # To prepare one training row.

    def per_pair(self, queries: int) -> float:
        return self.pair + self.row / queries


def _per_float(features: float) -> float:
    """One instruction's worth for each vector of float32."""
    return 0.6 * features / current_cpu().vector_bytes


def plain(features: int, metric: Metric) -> Timing:
    return Timing(metric.cost.pair_nanoseconds + metric.cost.vector_instructions * _per_float(features))


def survivor(features: int, metric: Metric, itemsize: int) -> float:
    """The nanoseconds of the true distance of one pair that a filter has let through."""
    whole = itemsize == 1 and metric.exact_on_bytes
    return 14 + features * (0.025 if whole else 0.1 + 0.015 * itemsize)


def warm_up(features: int, metric: Metric, k: int, rows: int) -> float:
    """What a query's first rows cost a filter beyond their tiles. All of the first panel survive, and then
    about 2k each time that the rows grow by a factor of e."""
    return (_PANEL_ROWS + 2 * k * math.log(max(1, rows / _PANEL_ROWS))) * survivor(features, metric, 4)


def second_look(features: int) -> Timing:
    """The time of a second look at a pair, and of making a row's codes for it."""
    return Timing(16 + _per_float(features * current_cpu().products.code_bytes), 10 + 0.3 * features)


def blas(features: int) -> Timing:
    return Timing(0.25 + _per_float(features), 20 + 0.3 * features)


def tiles(features: int, norm: Norm, exact: bool = False) -> Timing:
    share = norm.tile_instructions * (current_cpu().products.code_bytes if norm == L2 else 1)
    return Timing(_per_float(share * features + 5), 5 + 0.1 * features if exact else 30 + 0.3 * features)


def counts(codes: int, features: int) -> Timing:
    return Timing(_per_float(L0.tile_instructions * codes + 3), 10 + 0.5 * codes + 0.1 * features)


def substrings(sets: int, features: int, columns: int) -> Timing:
    """The time of a pair that shares a slot, and of a row's or a query's way through the tables."""
    words = -(-features // 64)
    return Timing(2 + words, 0.1 * columns + sets * (10 + 3 * words))


def projected(features: int, width: int, norm: Norm) -> Timing:
    narrow = tiles(width, norm)
    return Timing(narrow.pair, narrow.row + 0.15 * features + width * _per_float(features))


def sample(features: int) -> float:
    """The nanoseconds that it takes to estimate the intrinsic dimension of a slab."""
    return 1.5e5 + 2500 * features
