"""The room that a job's files will take, from their shapes. Text is taken to be as long as the longest."""

import math
from dataclasses import replace
from typing import NamedTuple

from tileknn.jobs.inputs.input import Input
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.predict.result_rows import ArrayTypes, ResultBuilder
from tileknn.pipeline.prepare.medians import stored_medians_bytes
from tileknn.pipeline.prepare.profile import sums_bytes
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.search.plan import Plan, Work
from tileknn.storage.layout import is_kept
from tileknn.storage.limits import MAX_CLASSES
from tileknn.storage.location import Location
from tileknn.storage.sparse_rows import arrays_of
from tileknn.storage.store.chunks import TEXT, chunk_rows_for
from tileknn.storage.store.result_columns import COLUMNS
from tileknn.storage.writers.sizes import TableShape

_TEXT_LENGTH_BYTES = 4
_CLASS_SCORES_BYTES = 150  # In a summary.


def stored_bytes(columns: ArrayTypes, rows: int, chunk_rows: int, longest_text: int) -> int:
    """Of arrays with these columns. A last chunk takes as much room as the others."""
    padded = math.ceil(rows / chunk_rows) * chunk_rows
    text = padded * _TEXT_LENGTH_BYTES + rows * longest_text
    return sum(
        math.prod(shape) * (text if dtype == TEXT else padded * dtype.itemsize)
        for shape, dtype in columns.values()
    )


def expected_classes(source: Input) -> int:
    """Where most of the first labels differ, so will the rest."""
    dataset, first = source.sketch(), source.sample
    if first is None or 2 * first.class_count <= len(first):
        return dataset.class_count
    return min(MAX_CLASSES, max(first.class_count, first.class_count * len(dataset) // len(first)))


def dataset_bytes(source: Input, *, with_features: bool = True) -> int:
    """Of an input's copy in our format."""
    dataset, total = source.sketch(), 0
    for name, array in dataset.arrays().items():
        rows, row_shape = expected_classes(source) if name == "classes" else array.shape[0], array.shape[1:]
        if with_features or name not in arrays_of(dataset.features):
            chunk_rows = max(1, min(rows, chunk_rows_for(row_shape, array.dtype)))
            total += stored_bytes({name: (row_shape, array.dtype)}, rows, chunk_rows, dataset.longest_text)
    return total


def staged_bytes(settings: Settings, source: Input) -> int:
    if settings.is_shared and not source.reads_files_in_place:
        return dataset_bytes(source)
    if source.stored or (source.in_memory and settings.output is None and not settings.is_shared):
        return 0
    return dataset_bytes(source, with_features=source.source.in_place is None)


def fitting_bytes(training: TrainingSet) -> int:
    """Of the checkpoints of the passes before a search."""
    width, transform = training.sketch.encoded_width, training.sketch.transform
    axes = 0 if transform is None or transform.basis is None else 8 * width * (width + transform.width)
    encoding = 8 * width * training.is_encoded + stored_medians_bytes(training.raw) * training.imputes
    return 0 if training.model is not None else sums_bytes(training.raw, training.watched) + axes + encoding


def model_bytes(source: Input, training: TrainingSet) -> int:
    transform = training.sketch.transform
    fitted = 0 if transform is None else sum(array.nbytes for array in transform.arrays().values())
    return dataset_bytes(source) + sums_bytes(training.raw, census=True) + fitted


def checkpoint_bytes(work: Work, plan: Plan, searches: int) -> int:
    """Each task in flight has its seed and its own top-k. Until its block is done, the room of the block's
    result serves for one of them."""
    tracks = plan.workers if searches * plan.blocks >= plan.workers else 2 * plan.workers
    return tracks * min(plan.block_rows, work.queries) * work.checkpoint_row_bytes


def existing_bytes(path: str | None) -> int:
    """Of an output that stays until its successor is whole."""
    if path is None or not (location := Location.of(path)).exists():
        return 0
    return sum(entry.size for entry in location.files()) if location.is_folder() else location.size()


def output_bytes(path: str | None, built: int) -> int:
    """At its commit. An object store cannot rename, so a store is copied there: twice, to replace one."""
    existing, copies = existing_bytes(path), 1
    if path is not None and not Location.of(path).is_local and path.lower().rstrip("/").endswith(".zarr"):
        copies = 3 if existing else 2
    return max(existing + min(copies, 2) * built, copies * built)


class PlannedResult(NamedTuple):
    """A result that is yet to be written."""

    builder: ResultBuilder
    rows: int
    classes: int
    pairs: int | None = None  # Within a radius.

    @staticmethod
    def of(builder: ResultBuilder, rows: int) -> "PlannedResult":
        return PlannedResult(builder, rows, builder.training.class_count)

    @property
    def table(self) -> TableShape:
        builder = self.builder
        columns = {
            name: ((self.classes,) if COLUMNS[name].per == "class" else shape, dtype)
            for name, (shape, dtype) in builder.columns().items()
        }
        kept = dict.fromkeys(filter(is_kept, builder.queries.layout.roles), ((), TEXT))
        command = (
            "dedup" if builder.purpose == "dedup" else "search" if builder.predictor is None else "predict"
        )
        table = TableShape(command, self.rows, columns | kept, builder.longest_text, len(kept))
        return table if self.pairs is None else table.with_pairs(self.pairs)

    @property
    def neighbors(self) -> TableShape:
        """The table of `--neighbors`."""
        columns = replace(self.builder, predictor=None, fold_of=None).columns()
        if self.builder.predictor is not None:
            columns |= self.builder.for_votes().columns()
        return TableShape("search", self.rows, columns, self.builder.longest_text)

    @property
    def summary_bytes(self) -> int:
        """Of the scores by class."""
        scored = min(self.classes, 2 * self.rows) if "correct" in self.builder.columns() else 0
        return scored * (_CLASS_SCORES_BYTES + self.builder.training.longest_text)

    @property
    def stored_bytes(self) -> int:
        builder, columns = self.builder, self.table.arrays
        chunk_rows, total = builder.chunk_rows(self.rows), self.summary_bytes
        for name, types in columns.items():
            own_text = COLUMNS[name].longest_text if name in COLUMNS else None
            total += stored_bytes({name: types}, self.rows, chunk_rows, own_text or builder.longest_text)
        return total + (
            0 if builder.predictor is None else self.classes * (8 + builder.training.longest_text)
        )
