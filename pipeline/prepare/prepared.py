"""The one way in which a training set is made ready to search: by `search`, `predict`, `fit` and each fold
of `cv`."""

import functools
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from tileknn.errors import InputError
from tileknn.pipeline.cells.forecast import SAMPLE_VALUES
from tileknn.pipeline.census import Census
from tileknn.pipeline.encoding import Encoding
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.predict.drift import Columns
from tileknn.pipeline.prepare.medians import medians
from tileknn.pipeline.prepare.profile import Profile, profile
from tileknn.pipeline.prepare.reduce import Passes
from tileknn.pipeline.prepare.steps import Fitting
from tileknn.pipeline.prepare.training_set import MEDIANS, TrainingSet, metric_of
from tileknn.pipeline.prepare.typical_distances import KEPT_K, typical_distances
from tileknn.pipeline.prepare.value_counts import by_category, count_gaps, count_values
from tileknn.pipeline.sampling import quick_sample
from tileknn.pipeline.scrambling import rows_digest
from tileknn.pipeline.search.question import require_rows
from tileknn.pipeline.slab import status_texts
from tileknn.pipeline.statistics import Statistics
from tileknn.pipeline.transform import Transform
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.findings import SkippedRows
from tileknn.storage.store.model import Model, ModelIndexes, named_by_dimension
from tileknn.storage.workspace.folder import Folder, MemoryFolder

_GAPS = "feature_gaps"
_TYPICAL_BY_K = "typical_distance_by_k"
_ROUGH_ROWS = 4096


def prepare(training: TrainingSet, engine: Engine, checkpoints: Folder, name: str = "training") -> "Prepared":
    """Make a training set ready to search. `name` tells its checkpoints from those of other folds."""
    passes = Passes(engine, checkpoints, name)
    return (
        Prepared(training, passes) if training.model is None else _FromModel(training, passes, training.model)
    )


def roughly_prepared(
    training: TrainingSet, engine: Engine, rows: Dataset, queries: Dataset
) -> tuple[View, View]:
    """Views of these rows and queries for the planner's trials. Any steps are fitted to a sample."""
    rough = replace(training, dataset=rows, k=1, skip_bad_rows=True, outcome=None, mask=None, watched=False)
    if training.model is None:  # The planner's rows come without their labels.
        rough = replace(rough, steps=tuple(step for step in training.steps if not step.learns))
    if training.is_fitted:
        size = max(2, min(_ROUGH_ROWS, SAMPLE_VALUES // rows.layout.width))
        rough = replace(rough, dataset=quick_sample(rough.raw, None, size).dataset)
    prepared = prepare(rough, engine, MemoryFolder())
    applied = functools.partial(prepared.applied, prepared.view, skip_bad_rows=True)
    return applied(rows), applied(queries)


@dataclass
class Prepared:
    """A training set that is ready to search. A pass over its rows is made only when its result is needed."""

    training: TrainingSet
    _passes: Passes
    _known_typical: Array | None = field(default=None, init=False)

    @functools.cached_property
    def medians(self) -> Array | None:
        return medians(self._passes, self.training.raw, self.numbers) if self.training.imputes else None

    @functools.cached_property
    def value_counts(self) -> list[Array]:
        """For each category, the rows with each value that the layout lists, and with any other."""
        return count_values(self._passes, self.training.raw, self.training.encoding.categories)

    @functools.cached_property
    def gap_counts(self) -> Array:
        """For each number, the rows in which it is missing."""
        return count_gaps(self._passes, self.training.raw, self.numbers)

    @property
    def numbers(self) -> Array:
        """The stored columns that `statistics` and `columns` speak of."""
        return self.training.encoding.numbers

    @functools.cached_property
    def encoding(self) -> Encoding | None:
        """The fitted encoding, with only the values that these rows have."""
        if not self.training.is_encoded:
            return None
        listed = zip(self.training.encoding.categories, self.value_counts, strict=True)
        seen = tuple(replace(one, codes=one.codes[counts[:-1] > 0]) for one, counts in listed)
        return Encoding(self.numbers, self.medians, seen)

    @property
    def number_view(self) -> View:
        """The numbers alone, with their gaps filled."""
        encoding = Encoding(self.numbers, self.medians, ()) if self.training.is_encoded else None
        return replace(self.training.raw, encoding=encoding)

    def applied(self, view: View, queries: Dataset, *, skip_bad_rows: bool) -> View:
        """A view that treats other rows as `view` treats the training rows."""
        gaps = self.training.gaps(imputes=self.training.imputes)
        encoding = view.encoding and view.encoding.for_queries(self.training.dataset.layout, queries.layout)
        view = replace(view, dataset=queries, encoding=encoding, gaps=gaps)
        return replace(view, skip_bad_rows=skip_bad_rows, screens=view.screens and None)

    @functools.cached_property
    def profile(self) -> Profile:
        training = self.training
        found = profile(self._passes, "profile", self.number_view, training.outcomes, training.watched)
        require_rows(training.k, found.rows, training.dataset.name, exclude_self=False)
        return found

    @property
    def statistics(self) -> Statistics:
        return self.profile.statistics

    @property
    def has_statistics(self) -> bool:
        """Whether the statistics are taken in any case, so that asking for them costs no pass."""
        training = self.training
        is_needed = training.watched or training.is_fitted or training.model is not None
        return is_needed or "profile" in vars(self)

    @property
    def encoded_statistics(self) -> Statistics:
        """The statistics of the numbers, and of each value of each category."""
        if not self.value_counts:
            return self.statistics
        counts = np.concatenate([counts[:-1] for counts in self.value_counts])
        return self.statistics.with_flags(counts[counts > 0])

    @property
    def columns(self) -> Columns:
        """What a batch is compared with, if these rows are `watched`."""
        return self.profile.columns(self.training.raw)

    @property
    def class_counts(self) -> Array:
        return self.profile.class_counts

    @functools.cached_property
    def view(self) -> View:
        """The rows as the search sees them."""
        transform = self._transform() if self.training.steps else None
        return self.training.searched(replace(self.training.raw, encoding=self.encoding, transform=transform))

    def _transform(self) -> Transform:
        if not self.training.is_fitted:
            given = self.training.sketch.transform
            assert given is not None
            return given
        raw, steps = replace(self.training.raw, encoding=self.encoding), self.training.steps
        prefix = f"{self._passes.prefix}-{xxhash.xxh32_hexdigest(repr(steps).encode())}"
        fitted = [step for step in steps if step.fits]
        if fitted and (overflows := self.statistics.overflows).any():
            dataset, column = self.training.dataset, int(self.numbers[overflows.argmax()])
            raise InputError(
                f"Column {dataset.layout.title(column)} of {dataset.name} is so "
                f"large that {fitted[-1].option} would overflow. Shift or rescale that column."
            )
        rows = Fitting(raw, self.encoded_statistics, replace(self._passes, prefix=prefix))
        return functools.reduce(
            lambda so_far, step: step.fit(so_far, rows), steps, Transform.identity(raw.width)
        )

    @functools.cached_property
    def typical_distances(self) -> Array:
        """For a sample of distinct rows, the mean distance to their neighbors, ascending."""
        return self._typical_distances(self.training.indexes)

    def keep_typical_distances(self, distances: Array | None) -> None:
        """Take them from another search that has come upon them, which spares theirs."""
        self._known_typical = distances

    def _typical_distances(self, indexes: ModelIndexes) -> Array:
        if self._known_typical is not None:
            return self._known_typical
        # With no more than k rows, each has fewer than k others.
        if not (k := min(self.training.k, int(self.statistics.rows) - 1)):
            return np.empty(0)
        folder = self._passes.checkpoints / "typical"
        return np.asarray(typical_distances(self._passes.engine, self.view, [k], folder, indexes)[0])

    def _typical_arrays(self, indexes: ModelIndexes) -> dict[str, Array]:
        if not indexes.codes or self.statistics.rows <= KEPT_K[-1]:
            return {"typical_distance": self._typical_distances(indexes)}
        folder, k = self._passes.checkpoints / "typical-by-k", self.training.k
        by_k = typical_distances(self._passes.engine, self.view, KEPT_K, folder, indexes)
        own = by_k[k - 1] if k in KEPT_K else self._typical_distances(indexes)
        return {"typical_distance": own, _TYPICAL_BY_K: by_k}

    @functools.cached_property
    def _screened(self) -> Profile | None:
        """The profile that shows the bad rows, if there may be any."""
        training = self.training
        if (training.steps or training.is_encoded or training.model is not None) and self._metric_skips_rows:
            return profile(self._passes, "zero-rows", self.view)
        return self.profile if training.raw.skip_bad_rows or training.dataset.skipped else None

    @property
    def skipped(self) -> SkippedRows | None:
        """The bad rows that are left out."""
        return None if self._screened is None else _listed(self.training.dataset, self._screened)

    def bad_rows_digest(self, rows: int) -> int:
        """A digest of which of the first rows are bad."""
        digest, count = self._screened.bad_digest if self._screened else 0, len(self.training.dataset)
        if digest and rows < count:
            later_rows = replace(self._passes, rows=(rows, count))
            digest -= profile(later_rows, f"after-{rows}", self.view).bad_digest
        return digest % 2**64

    @property
    def _metric_skips_rows(self) -> bool:
        return self.training.raw.skip_bad_rows and self.training.metric.definition.screens_rows

    def model_arrays(self, indexes: ModelIndexes) -> dict[str, Array]:
        """What a model keeps, so that no later job has to pass over the rows."""
        arrays = self.statistics.arrays() | self.columns.census.arrays()
        arrays |= self._typical_arrays(indexes)
        if self.class_counts.size:
            arrays["class_rows"] = self.class_counts
        if self.medians is not None:
            arrays |= {MEDIANS: self.medians, _GAPS: self.gap_counts}
        transform = {} if self.view.transform is None else self.view.transform.arrays()
        if not self.value_counts:
            return arrays | transform
        arrays["value_rows"] = np.concatenate(self.value_counts)
        return named_by_dimension(arrays, "number") | named_by_dimension(transform, "encoded")


@dataclass
class _FromModel(Prepared):
    """A model's training set. It takes what `model_arrays` stored, wherever that still holds."""

    _model: Model

    @functools.cached_property
    def medians(self) -> Array | None:
        return self._model.arrays[MEDIANS] if MEDIANS in self._model.arrays else super().medians

    @functools.cached_property
    def value_counts(self) -> list[Array]:
        categories = self.training.encoding.categories
        return by_category(self._model.arrays["value_rows"], categories) if categories else []

    @functools.cached_property
    def gap_counts(self) -> Array:
        # A model that was fitted without imputing has no usable row with a gap.
        return self._model.arrays.get(_GAPS, np.zeros(len(self.numbers), np.int64))

    @property
    def statistics(self) -> Statistics:
        return Statistics.from_arrays(self._model.arrays)

    @property
    def columns(self) -> Columns:
        if (census := Census.from_arrays(self._model.arrays)) is None:
            return super().columns  # A model of version 1 has no census, but it has its rows.
        return Columns(self.statistics, census, self.training.raw.dtype)

    @property
    def class_counts(self) -> Array:
        return self._model.arrays["class_rows"]

    def _transform(self) -> Transform:
        return Transform.from_arrays(self._model.arrays)

    @functools.cached_property
    def typical_distances(self) -> Array:
        if metric_of(self._model) == self.training.metric:
            if self._model.settings.k == self.training.k:
                return self._model.arrays["typical_distance"]
            if self.training.k <= len(by_k := self._model.arrays.get(_TYPICAL_BY_K, ())):
                return np.asarray(by_k[self.training.k - 1])
        return super().typical_distances

    @property
    def skipped(self) -> SkippedRows | None:
        # The model may have been fitted under another metric.
        return super().skipped if self._metric_skips_rows else self._model.skipped

    def bad_rows_digest(self, rows: int) -> int:
        """A digest of the bad rows that are listed. The model's own content settles any others."""
        return rows_digest(np.array(self.skipped["rows"] if self.skipped else []))


def _listed(dataset: Dataset, found: Profile) -> SkippedRows | None:
    if not found.bad_count:
        return None
    rows, reasons = found.bad_rows[:, 0].tolist(), status_texts(dataset, found.bad_rows[:, 1]).tolist()
    places = list(dataset.skipped_places) or [
        f"row {row}: {reason}" for row, reason in zip(rows[:20], reasons, strict=False)
    ]
    return {"count": found.bad_count, "rows": rows, "reasons": reasons, "places": places}
