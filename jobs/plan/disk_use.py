"""The room that a job's files will take, from their shapes. Text is taken to be as long as the longest."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tileknn.jobs.inputs.input import Input
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.search.sink import ArrayTypes
from tileknn.storage.layout import Layout, is_kept, widened
from tileknn.storage.limits import MAX_CLASSES
from tileknn.storage.location import Location
from tileknn.storage.sparse_rows import arrays_of, nonzeros_of, sparse_row_bytes
from tileknn.storage.store.chunks import TEXT, chunk_rows_for, row_bytes
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import Store
from tileknn.storage.store.result_columns import COLUMNS
from tileknn.storage.writers.sizes import TableShape

if TYPE_CHECKING:  # It loads Numba, which an import has no use for.
    from tileknn.pipeline.predict.result_rows import ResultBuilder

_TEXT_LENGTH_BYTES = 4
_CLASS_SCORES_BYTES = 150  # In a summary.


def stored_bytes(columns: ArrayTypes, rows: int, chunk_rows: int, longest_text: int) -> int:
    """The bytes of arrays with these columns. A last chunk takes as much room as the others."""
    padded = math.ceil(rows / chunk_rows) * chunk_rows
    text = padded * _TEXT_LENGTH_BYTES + rows * longest_text
    return sum(
        math.prod(shape) * (text if dtype == TEXT else padded * dtype.itemsize)
        for shape, dtype in columns.values()
    )


def expected_classes(source: Input) -> int:
    """The number of classes to allow for. Where most of the first labels differ, so will the rest."""
    dataset, first = source.sketch(), source.sample
    if first is None or 2 * first.class_count <= len(first):
        return dataset.class_count
    return min(MAX_CLASSES, max(first.class_count, first.class_count * len(dataset) // len(first)))


def dataset_bytes(source: Input, *, with_features: bool = True) -> int:
    """The bytes of an input's copy in our format."""
    dataset, total = source.sketch(), 0
    for name, array in dataset.arrays().items():
        rows, row_shape = expected_classes(source) if name == "classes" else array.shape[0], array.shape[1:]
        if with_features or name not in arrays_of(dataset.features):
            chunk_rows = max(1, min(rows, chunk_rows_for(row_shape, array.dtype)))
            total += stored_bytes({name: (row_shape, array.dtype)}, rows, chunk_rows, dataset.longest_text)
    return total


def imported_bytes(source: Input, held: Store | None) -> int:
    """The bytes of the chunks that an import writes, after the rows of any dataset `held`."""
    added, dataset = dataset_bytes(source), source.sketch()
    if held is None:
        return added
    earlier = Dataset.from_store(held, "")
    layout = widened(earlier.layout, dataset.layout)
    added += _feature_bytes_as(dataset, layout) - dataset.feature_bytes
    if (layout.dtype, layout.is_sparse) != (earlier.features.dtype, earlier.layout.is_sparse):
        added += _feature_bytes_as(earlier, layout)  # They are all written again.
    # Each array's last chunk is written again too.
    return added + sum(
        row_bytes((rows.chunk_rows, *rows.shape[1:]), rows.dtype) for rows in held.arrays.values()
    )


def _feature_bytes_as(dataset: Dataset, layout: Layout) -> int:
    """The most bytes that the features take in that layout's type and form."""
    if not layout.is_sparse:
        return row_bytes(dataset.features.shape, layout.dtype)
    return len(dataset) * sparse_row_bytes(math.ceil(nonzeros_of(dataset.features).mean), layout.dtype)


def staged_bytes(settings: Settings, source: Input) -> int:
    if settings.is_shared and not source.reads_files_in_place:
        return dataset_bytes(source)
    if source.stored or (source.in_memory and settings.output is None and not settings.is_shared):
        return 0
    return dataset_bytes(source, with_features=source.source.in_place is None)


def existing_bytes(path: str | None) -> int:
    """The bytes of the output that is at this path now."""
    if path is None or not (location := Location.of(path)).exists():
        return 0
    return sum(entry.size for entry in location.files()) if location.is_folder() else location.size()


def commit_bytes(path: str | None, built: int, *, replaces: bool = True) -> int:
    """The disk that a store's commit takes beside it and the old output. An object store cannot rename, so a
    store is copied there: twice, to replace one."""
    if path is None or Location.of(path).is_local or not path.lower().rstrip("/").endswith(".zarr"):
        return 0
    existing = existing_bytes(path) if replaces else 0
    return max(built, 2 * built - existing) if existing else built


class PlannedResult(NamedTuple):
    """A result that is yet to be written."""

    builder: "ResultBuilder"
    rows: int
    classes: int = 0
    pairs: int | None = None  # Within a radius.

    @property
    def table(self) -> TableShape:
        builder = replace(self.builder, defers_ids=False)
        columns = {
            name: ((self.classes,) if COLUMNS[name].per == "class" else shape, dtype)
            for name, (shape, dtype) in builder.columns.items()
        }
        kept = dict.fromkeys(filter(is_kept, builder.queries.layout.roles), ((), TEXT))
        asking = "search" if builder.predictor is None else "predict"
        command = asking if builder.purpose == "result" else builder.purpose
        table = TableShape(command, self.rows, columns | kept, builder.longest_text, len(kept))
        return table if self.pairs is None else table.with_pairs(self.pairs)

    @property
    def neighbors(self) -> TableShape:
        """The table of `--neighbors`."""
        columns = replace(self.builder, predictor=None, fold_of=None).columns
        columns = columns | self.builder.votes_sink(self.rows).columns
        return TableShape("search", self.rows, columns, self.builder.longest_text)

    @property
    def summary_bytes(self) -> int:
        """The bytes of the scores by class."""
        scored = min(self.classes, 2 * self.rows) if "correct" in self.builder.columns else 0
        return scored * (_CLASS_SCORES_BYTES + self.builder.training.longest_text)

    @property
    def stored_bytes(self) -> int:
        builder, columns = self.builder, self.table.arrays
        chunk_rows, total = builder.chunk_rows(self.rows), self.summary_bytes
        for name, types in columns.items():
            if name == "neighbor_id" and builder.defers_ids:
                continue
            own_text = COLUMNS[name].longest_text if name in COLUMNS else None
            total += stored_bytes({name: types}, self.rows, chunk_rows, own_text or builder.longest_text)
        return total + (
            0 if builder.predictor is None else self.classes * (8 + builder.training.longest_text)
        )
