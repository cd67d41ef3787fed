"""The parts of a distance's formula. `distance` and `sphere` put them together for each metric."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tileknn.pipeline.kernels.codegen import sums


class Formula(NamedTuple):
    """How a distance is computed: `terms` of the differences, combined into a total, and a step to `finish`.

    A total above `ceiling(limit, p)` would finish as a distance above the limit.
    """

    terms: sums.Terms
    finish: Callable[..., float]
    ceiling: Callable[[float, float], float]
    combine: Callable[..., Any] = sums.plus
    unit: bool = False  # Set by `formula_of`, from the metric's record.
    summation: Callable[..., Any] = sums.summation

    def totals(self, side: int) -> Any:
        return self.summation(self.terms, self.combine, side=side, unit=self.unit)
