"""Which distance is meant. Light to import: no Numba."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """`name` is euclidean, manhattan, chebyshev, cosine or minkowski; only minkowski reads `p`."""

    name: str
    p: float = 2.0

    def largest_magnitude(self, features: int) -> float:
        """The largest absolute value with which no distance overflows."""
        if self.name == "cosine":
            return sys.float_info.max
        if self.name == "euclidean":
            return float((sys.float_info.max / (8 * features)) ** 0.5)
        return sys.float_info.max / (4 * features)
