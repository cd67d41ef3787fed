"""The bounds for sparse rows: a pair's total is what each row has alone, less what the two share.

A formula sums a term for each feature. Where only one row is not 0, that is a term of this row alone. So

    total = own(a) + own(b) - overlap,

where `own` sums a row's terms against zeros, and the overlap has a term for each feature that both rows have.

Rounding. Let the rows have n nonzeros together, u = 2^-53, and S = own(a) + own(b). The overlap's terms add
up to at most S in magnitude, and the total to at most 2S. So `own` and the overlap are each within
(n + 1) u S of their real values, the true distance's own sum is within 2 (n + 6) u S of its, and the few
steps that compare them add 8 u S. Lowering each `own` by a slack of 8 (n + 8) u of itself covers all that.
Products that underflow lose 2^-1075 each, which 2^-900 covers. If all values are small whole numbers,
nothing rounds, there is no slack, and the bound is the distance: so a tie can lose without being measured.

An inner product has no own terms. Its products round as the true distance's do, and each of the two sums is
within n u of the sum of their magnitudes. So each product is raised by the slack, of its own magnitude.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tileknn.pipeline.kernels.codegen.compiler import inlined
from tileknn.pipeline.kernels.distance import COSINE, EUCLIDEAN, MANHATTAN, NEGATED_PRODUCT, SQEUCLIDEAN
from tileknn.pipeline.kernels.formula import Formula
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import SMALLEST_SAFE

_MARGIN = 1 + 2.0**-30


class Overlap(NamedTuple):
    """The terms of a metric's bound for sparse rows. Kernels call them."""

    own: Callable[[float], float]  # The term of a value against 0.
    shared: Callable[[float, float, float], float]  # Of two values and the slack.
    # Of a total, own(a) + own(b) and the width. It never falls as the total grows.
    distance: Callable[[float, float, int], float]
    # Of a limit, the query's own and the width: a larger total is beyond the limit.
    ceiling: Callable[[float, float, int], float]
    underflow: float = 0.0  # What it may take from a total.
    counts: bool = False  # The terms are counts, so that this gives the true distance.


def overlap_of(metric: Metric) -> Overlap | None:
    return None if metric.definition.overlap is None else OVERLAPS[metric.definition.overlap]


def slack(nonzeros: int) -> float:
    return (nonzeros + 8) * 2.0**-50


def _ceiling_of(formula: Formula) -> Callable[[float, float, int], float]:
    ceiling = formula.ceiling

    @inlined
    def of_formula(limit: float, own: float, width: int) -> float:
        return ceiling(limit, 2.0)

    return of_formula


@inlined
def _square(value: float) -> float:
    return value * value


@inlined
def _twice_the_product(a: float, b: float, slack: float) -> float:
    return a * (2 * b)


@inlined
def _root(total: float, both: float, width: int) -> float:
    return math.sqrt(max(total, 0.0))


@inlined
def _half(total: float, both: float, width: int) -> float:
    return min(0.5 * total, 2.0)


@inlined
def _magnitude(value: float) -> float:
    return abs(value)


@inlined
def _twice_the_smaller(a: float, b: float, slack: float) -> float:
    """Gives |a| + |b| - |a - b|, without rounding."""
    return 2 * max(min(a, b), -max(a, b), 0.0)


@inlined
def _total(total: float, both: float, width: int) -> float:
    return total


@inlined
def _zero(value: float) -> float:
    return 0.0


@inlined
def _raised_product(a: float, b: float, slack: float) -> float:
    return a * b + slack * abs(a * b)


@inlined
def _one(value: float) -> float:
    return 1.0


@inlined
def _two_if_equal(a: float, b: float, slack: float) -> float:
    return 2.0 if a == b else 1.0


@inlined
def _share_of_all(total: float, both: float, width: int) -> float:
    return total / width


@inlined
def _ceiling_of_all(limit: float, own: float, width: int) -> float:
    return limit * width * _MARGIN


@inlined
def _two(a: float, b: float, slack: float) -> float:
    return 2.0


@inlined
def _share_of_union(total: float, both: float, width: int) -> float:
    return total / max((both + total) / 2, 1.0)


@inlined
def _ceiling_of_union(limit: float, own: float, width: int) -> float:
    """Jaccard's ceiling. The union is the total plus the shared features, at most the query's own."""
    share = limit * _MARGIN
    return own * share / (1 - share) * _MARGIN if share < 1 else math.inf


OVERLAPS = {
    "euclidean": Overlap(_square, _twice_the_product, _root, _ceiling_of(EUCLIDEAN), SMALLEST_SAFE),
    "sqeuclidean": Overlap(_square, _twice_the_product, _total, _ceiling_of(SQEUCLIDEAN), SMALLEST_SAFE),
    "cosine": Overlap(_square, _twice_the_product, _half, _ceiling_of(COSINE), SMALLEST_SAFE),
    "manhattan": Overlap(_magnitude, _twice_the_smaller, _total, _ceiling_of(MANHATTAN)),
    "negated_product": Overlap(_zero, _raised_product, _total, _ceiling_of(NEGATED_PRODUCT)),
    "hamming": Overlap(_one, _two_if_equal, _share_of_all, _ceiling_of_all, counts=True),
    "jaccard": Overlap(_one, _two, _share_of_union, _ceiling_of_union, counts=True),
}
