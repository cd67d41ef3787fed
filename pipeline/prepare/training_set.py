"""A training set: rows, and what is to be done to them. It reads none, so plans use it too."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.encoding import Encoding
from tileknn.pipeline.kernels.costs import is_faster_sparse
from tileknn.pipeline.kernels.metric import PACKED_BITS, Metric
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.prepare.features_of_metric import check_features
from tileknn.pipeline.prepare.medians import medians_bytes, stored_medians_bytes
from tileknn.pipeline.prepare.principal_axes import summed_bytes
from tileknn.pipeline.prepare.profile import sums_bytes
from tileknn.pipeline.prepare.reduce import pass_bytes
from tileknn.pipeline.prepare.steps import Step
from tileknn.pipeline.transform import Transform
from tileknn.pipeline.view import NO_METRIC, Mask, View
from tileknn.storage.limits import MAX_FILLED_FEATURES
from tileknn.storage.rows import Array
from tileknn.storage.sparse_rows import nonzeros_of
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.model import Model, ModelIndexes

MEDIANS = "feature_median"  # Among a model's arrays.


@dataclass(frozen=True)
class TrainingSet:
    """Rows, and what is to be done to them. Nothing here reads any, so `dataset` may be a sketch."""

    dataset: Dataset
    metric: Metric
    k: int
    skip_bad_rows: bool
    steps: tuple[Step, ...] = ()
    outcome: str | None = None  # "label" or "target".
    mask: Mask | None = None  # For a fold.
    model: Model | None = None  # If the steps have been fitted to these rows before.
    watched: bool = False  # Whether batches will be compared with these rows, for drift.
    imputes: bool = False  # Whether a missing number becomes its column's median.

    def __post_init__(self) -> None:
        check_features(self.metric, self.dataset.layout, self.dataset.name, imputes=self._has_medians)
        if self._is_too_wide_to_fill and (option := self._filling_option) is not None:
            raise InputError(
                f"{option} needs the rows of {self.dataset.name} dense, and they have "
                f"{self.dataset.layout.width:,} features, where the limit is {MAX_FILLED_FEATURES:,}. "
                "Leave it out, or reduce them first, such as with scikit-learn's TruncatedSVD."
            )

    @property
    def _is_too_wide_to_fill(self) -> bool:
        return self.dataset.layout.is_sparse and self.dataset.layout.width > MAX_FILLED_FEATURES

    @property
    def _filling_option(self) -> str | None:
        """An option of the job that works only on dense rows, if it has one."""
        if self.is_encoded:  # First, since it may bring a scaling that nobody asked for.
            return "`--impute`" if self._has_medians else "`--categorical`"
        if filling := [step for step in self.steps if not step.keeps_zeros]:
            return filling[-1].option
        if not self.metric.definition.skips_zeros:
            return "`--packed-bits`" if self.metric.form == PACKED_BITS else f"`--metric {self.metric.name}`"
        return None

    @property
    def is_searched_sparse(self) -> bool:
        """Whether the rows stay sparse in a search. If not, they are filled, and the answer is the same."""
        width, nonzeros = self.dataset.layout.width, nonzeros_of(self.dataset.features).mean
        return self.raw.sparse and (
            self._is_too_wide_to_fill or is_faster_sparse(width, nonzeros, self.metric)
        )

    @property
    def _has_medians(self) -> bool:
        return self.imputes or (self.model is not None and MEDIANS in self.model.arrays)

    @property
    def is_encoded(self) -> bool:
        return self._has_medians or bool(self.dataset.layout.categories)

    @property
    def is_fitted(self) -> bool:
        """Whether what is done to a row depends on the others."""
        return self.is_encoded or any(step.fits for step in self.steps)

    @property
    def learns(self) -> bool:
        """Whether that depends on their labels or targets too."""
        return any(step.learns for step in self.steps)

    @property
    def indexes(self) -> ModelIndexes:
        """The indexes of its model, which hold only for the metric that it was fitted with."""
        if self.model is None or metric_of(self.model) != self.metric:
            return ModelIndexes()
        return self.model.indexes

    @property
    def searches_as_its_model(self) -> bool:
        """Whether it has a model, and that model's k and metric."""
        model = self.model
        return model is not None and (model.settings.k, metric_of(model)) == (self.k, self.metric)

    @functools.cached_property
    def encoding(self) -> Encoding:
        """The encoding before it is fitted: at its widest, and without medians."""
        return Encoding.of(self.dataset.layout)

    def gaps(self, *, imputes: bool) -> Array | None:
        """The columns in which a value may be missing."""
        if not self.is_encoded:
            return None
        return imputes | np.isin(np.arange(self.dataset.layout.width), list(self.dataset.layout.categories))

    @functools.cached_property
    def outcomes(self) -> Outcomes | None:
        return None if self.outcome is None else Outcomes.of(self.dataset, self.outcome)

    @property
    def raw(self) -> View:
        """The rows before the steps, without those that are already known to be bad."""
        # Whether a row is all zeros shows only after the steps.
        screens = self.metric.definition.screens_rows and not self.steps and not self.is_encoded
        skip = self.skip_bad_rows or (self.model is not None and self.model.skips_bad_rows)
        # The rows that a model left out stay out, whatever is done to its queries.
        gaps = self.gaps(imputes=self.imputes if self.model is None else MEDIANS in self.model.arrays)
        sparse = self.dataset.layout.is_sparse and self._filling_option is None
        view = View(self.dataset, NO_METRIC, skip, mask=self.mask, gaps=gaps, sparse=sparse, screens=())
        return replace(view, metric=self.metric, screens=None) if screens else view

    @property
    def _encoded_sketch(self) -> View:
        return replace(self.raw, encoding=self.encoding) if self.is_encoded else self.raw

    @property
    def sketch(self) -> View:
        """A view that has the sizes of the prepared one, for planning. Its transform is not fitted."""
        view = self._encoded_sketch
        transform = Transform.identity(view.width) if self.steps else None
        for step in self.steps:
            assert transform is not None
            transform = step.sketch(transform, view)
        return self.searched(replace(view, transform=transform))

    def searched(self, view: View) -> View:
        """A view of these rows, as their metric searches them."""
        screens = None if self.left_out_by is None else (self.left_out_by, self.metric)
        return replace(view, metric=self.metric, sparse=self.is_searched_sparse, screens=screens)

    @property
    def left_out_by(self) -> Metric | None:
        """The metric of its model, if that may have left out rows which this one would take."""
        if self.model is None or self.model.skipped is None or (own := metric_of(self.model)) == self.metric:
            return None
        # A row with a category is never a zero vector, though the places of its values may all be 0.
        return own if own.definition.screens_rows and not self.dataset.layout.categories else None

    @property
    def fitted_bytes(self) -> int:
        """The bytes of all that is fitted to the rows, as a model keeps it."""
        transform = self.sketch.transform
        return sums_bytes(self.raw, self.watched) + (0 if transform is None else transform.nbytes)

    @property
    def checkpoint_bytes(self) -> int:
        """The disk that the passes before a search take."""
        width, transform = self.sketch.encoded_width, self.sketch.transform
        summed = summed_bytes(width, len(self.dataset))
        axes = 0 if transform is None or transform.basis is None else summed + 8 * width * transform.width
        encoding = 8 * width * self.is_encoded + stored_medians_bytes(self.raw) * self.imputes
        samples = sum(step.checkpoint_bytes(self._encoded_sketch) for step in self.steps)
        return 0 if self.model is not None else sums_bytes(self.raw, self.watched) + axes + encoding + samples

    @property
    def task_bytes(self) -> int:
        """The most memory that a task of the passes before the search needs."""
        view = self._encoded_sketch
        profiling = max(
            pass_bytes(view, sums_bytes(view, self.watched)), self.imputes * medians_bytes(self.raw)
        )
        if self.model is not None:
            return profiling if self.watched else 0
        return max([profiling, *(step.task_bytes(view) for step in self.steps)])


def metric_of(model: Model) -> Metric:
    return Metric.stored(model.settings.metric, model.settings.p, model.settings.packed_bits)
