"""The steps of a transform. Each is fitted to the rows of one view, and to no others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.prepare import learned_weights
from tileknn.pipeline.prepare.column_weights import stored_columns, weighted_columns
from tileknn.pipeline.prepare.principal_axes import axes_bytes, principal_axes
from tileknn.pipeline.prepare.reduce import Passes
from tileknn.pipeline.statistics import Statistics
from tileknn.pipeline.transform import Transform
from tileknn.pipeline.view import View


@dataclass(frozen=True)
class Fitting:
    """The rows to which a step is fitted, and the means to pass over them again."""

    view: View
    statistics: Statistics
    passes: Passes


class Step(Protocol):
    """Extends the transform that the steps before it have made."""

    option: ClassVar[str]  # The option that asks for this step.
    # What it fits to the rows, in the words of a plan. If None, `sketch` already gives the final transform.
    fits: ClassVar[str | None] = None
    learns: ClassVar[bool] = False  # Whether it needs the rows' labels or targets.
    keeps_zeros: ClassVar[bool] = False  # If so, sparse rows can stay sparse.

    def fit(self, transform: Transform, rows: Fitting) -> Transform:
        return self.sketch(transform, rows.view)

    def sketch(self, transform: Transform, view: View) -> Transform:
        """A transform at least as large as the fitted one, for planning. It reads no row of the view."""
        return transform

    def checkpoint_bytes(self, view: View) -> int:
        """The disk that a sample takes, if the step draws one."""
        return 0

    def task_bytes(self, view: View) -> int:
        """The memory of a task, if the step passes over the rows itself."""
        return 0


def steps_for(
    scale: str, min_variance: float | None, pca: int | None, weighing: Step | None = None
) -> tuple[Step, ...]:
    """The steps that these options ask for, in the order in which they apply."""
    steps = (
        None if min_variance is None else KeepVarying(min_variance),
        None if scale == "none" else Scale(scale),
        weighing,
        None if pca is None else PrincipalComponents(pca),
    )
    return tuple(step for step in steps if step is not None)


@dataclass(frozen=True)
class KeepVarying(Step):
    """Keeps the columns whose variance is above a limit."""

    option = "`--min-variance`"
    fits = "variances"
    min_variance: float

    def fit(self, transform: Transform, rows: Fitting) -> Transform:
        deviations = np.where(rows.statistics.varies, rows.statistics.std, 0)
        # The margin is for the rounding of the sums: a variance at the limit is not above it.
        if not (selected := deviations > np.sqrt(self.min_variance) * (1 + 2.0**-40)).any():
            raise InputError(
                f"`--min-variance {self.min_variance:g}` would drop every column of "
                f"{rows.view.dataset.name}: the largest variance is {deviations.max() ** 2:g}. Lower it."
            )
        return replace(transform, selected=selected)


@dataclass(frozen=True)
class Scale(Step):
    """Brings each column to mean 0 and deviation 1 (standard), or to the range 0 to 1 (minmax).
    A column that is constant but for rounding noise becomes 0. Categories stay 0 and 1."""

    option = "`--scale`"
    fits = "scale"
    method: str

    def fit(self, transform: Transform, rows: Fitting) -> Transform:
        statistics, standard = rows.statistics, self.method == "standard"
        divisor = statistics.std if standard else statistics.high - statistics.low
        offset = statistics.mean if standard else statistics.low
        divisor = np.where(statistics.varies & (divisor > 0), divisor, np.inf)
        if (encoding := rows.view.encoding) is not None:
            is_number = np.arange(encoding.width) < len(encoding.numbers)
            offset, divisor = np.where(is_number, offset, 0), np.where(is_number, divisor, 1)
        return replace(transform, offset=offset, divisor=divisor)


@dataclass(frozen=True)
class Weigh(Step):
    """Multiplies the named columns by given numbers. A category's columns share one."""

    option = "`--column-weights`"
    keeps_zeros = True
    given: Mapping[str, float]

    def sketch(self, transform: Transform, view: View) -> Transform:
        dataset = view.dataset
        named, weights = (
            weighted_columns(self.given, dataset.layout, dataset.name),
            np.ones(dataset.layout.width),
        )
        weights[list(named)] = list(named.values())
        weights = weights[stored_columns(view)]
        if not weights[transform.selected].any():
            raise InputError(
                f"`--column-weights` leaves no column of {dataset.name} a weight above 0, so all rows would "
                "be alike. Raise one."
            )
        return replace(transform, weights=weights)


@dataclass(frozen=True)
class LearnWeights(Step):
    """Multiplies each column by a weight that is learned from a sample of the rows."""

    option = "`--column-weights auto`"
    fits = "column weights"
    learns = True
    outcome: str  # "label" or "target".
    metric: Metric

    def sketch(self, transform: Transform, view: View) -> Transform:
        if (width := view.encoded_width) > learned_weights.MOST_COLUMNS:
            raise InputError(
                f"`--column-weights auto` learns from at most {learned_weights.MOST_COLUMNS:,} columns, one "
                f"for each value of a category included, and {view.dataset.name} has {width:,}. Choose "
                "fewer with `--features`."
            )
        return replace(transform, weights=np.ones(width))

    def task_bytes(self, view: View) -> int:
        return learned_weights.task_bytes(view, self.metric)

    def checkpoint_bytes(self, view: View) -> int:
        return learned_weights.sample_bytes(view)

    def fit(self, transform: Transform, rows: Fitting) -> Transform:
        view, count = replace(rows.view, transform=transform), int(rows.statistics.rows)
        weights = rows.passes.saved(
            "weights", lambda: learned_weights.learn(rows.passes, view, count, self.outcome, self.metric)
        )
        return replace(transform, weights=weights)


@dataclass(frozen=True)
class PrincipalComponents(Step):
    """Centers the rows, and projects them onto the axes of the most variance."""

    option = "`--pca`"
    fits = "principal components"
    count: int

    def sketch(self, transform: Transform, view: View) -> Transform:
        if self.count > (width := transform.width):
            raise InputError(
                f"`--pca` is {self.count}, but there are only {width} features. Use `--pca {width}` or less."
            )
        return replace(transform, basis=np.broadcast_to(0.0, (width, self.count)))

    def task_bytes(self, view: View) -> int:
        return axes_bytes(replace(view, transform=Transform.identity(view.width)))

    def fit(self, transform: Transform, rows: Fitting) -> Transform:
        if self.count > (most := min(transform.width, int(rows.statistics.rows))):
            raise InputError(
                f"`--pca` is {self.count}, but there are only {transform.width} features and "
                f"{rows.statistics.rows} training rows. Use `--pca {most}` or less."
            )
        centered = replace(transform, offset=rows.statistics.mean)
        view = replace(rows.view, transform=_of_unit_size(centered, rows.statistics))
        basis = np.zeros((rows.view.width, self.count))
        # Wide rows' axes differ between machines, so a run that resumes on another keeps the first.
        basis[centered.selected] = rows.passes.saved(
            "basis", lambda: principal_axes(rows.passes, view, int(rows.statistics.rows), self.count)
        )
        return replace(centered, basis=basis)


def _of_unit_size(centered: Transform, statistics: Statistics) -> Transform:
    """The same transform with every column divided by one power of two, which turns no axis."""
    spans = (statistics.high - statistics.low) / centered.divisor
    with np.errstate(over="ignore"):
        widest = (spans if centered.weights is None else spans * centered.weights)[centered.selected].max()
        return replace(centered, divisor=np.ldexp(centered.divisor, np.frexp(widest)[1] - 1))
