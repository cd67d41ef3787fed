"""Staging: a source's batches, streamed into the chunked arrays of a dataset."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.storage.layout import Layout, is_kept, is_staged_as_text, widened
from tileknn.storage.limits import MAX_CATEGORY_VALUES, MAX_CLASSES, MAX_TEXT_BYTES
from tileknn.storage.location import Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.readers.columns.categories import distinct_values
from tileknn.storage.readers.columns.stored_text import spelled
from tileknn.storage.readers.source import Batch, Source
from tileknn.storage.rows import Array, MemoryRows, Rows, ranges, slices
from tileknn.storage.sparse_matrix import COLUMN, START, Matrix, SparseMatrix, dense
from tileknn.storage.sparse_rows import (
    COLUMNS_NAME,
    DENSE_NAME,
    SPARSE_NAMES,
    STARTS_NAME,
    VALUES_NAME,
    FeatureRows,
    SparseRows,
    arrays_of,
)
from tileknn.storage.store.chunks import TEXT, ChunkedRows, chunk_rows_for
from tileknn.storage.store.dataset import DELETED, DELETED_TEXT, MASKED, OK, Dataset
from tileknn.storage.store.labels import NO_LABEL, Vocabulary, label_text
from tileknn.storage.untyped_columns import TimeColumn, UntypedIds
from tileknn.storage.workspace.folder import Appender, Folder, MemoryFolder

_MOST_PLACES = 20
_COLUMN_DTYPES: dict[str, np.dtype[Any]] = {
    "label": np.dtype(np.int32),
    "target": np.dtype(np.float64),
    "time": np.dtype(np.float64),
    "status": np.dtype(np.uint8),
}


def staged_layout(source: Source, earlier: Dataset | None) -> Layout:
    """The layout of the dataset that the source's rows will make, or extend."""
    if earlier is None:
        return source.layout
    untyped = earlier.layout.untyped or source.layout.untyped
    return replace(widened(earlier.layout, source.layout), untyped=untyped)


def unlisted_categories(layout: Layout) -> list[int]:
    """The features that are categories whose values no survey has listed, so that staging must."""
    return [at for at, listed in layout.categories.items() if not listed]


class _SparseAppender:
    """Writes the three arrays of sparse features as rows come, whether those are sparse or dense."""

    def __init__(self, folder: Folder, layout: Layout, earlier: FeatureRows | None) -> None:
        dtypes = dict[str, np.dtype[Any]](zip(SPARSE_NAMES, (START, COLUMN, layout.dtype), strict=True))
        self._arrays = {name: folder.appender(name, (), dtype) for name, dtype in dtypes.items()}
        self._width, self._nonzeros, self._longest = layout.width, 0, 0
        if isinstance(earlier, SparseRows):
            for name, array in arrays_of(earlier).items():
                self._arrays[name].start_with(array)
            self._nonzeros, self._longest = earlier.values.shape[0], earlier.longest
            return
        self._arrays[STARTS_NAME].add(np.zeros(1, START))
        for rows in () if earlier is None else slices(earlier, earlier.chunk_rows):
            self.add(rows)

    def add(self, rows: Matrix) -> None:
        if not isinstance(rows, SparseMatrix):  # A little at a time, since full rows take more room this way.
            for start, stop in ranges(0, len(rows), max(1, 2**17 // self._width)):
                self.add(SparseMatrix.of(rows[start:stop]))
            return
        self._arrays[STARTS_NAME].add(rows.starts[1:] + self._nonzeros)
        self._arrays[COLUMNS_NAME].add(rows.columns)
        self._arrays[VALUES_NAME].add(rows.values)
        self._nonzeros += len(rows.values)
        self._longest = int(rows.lengths.max(initial=self._longest))

    def finish(self) -> SparseRows:
        arrays = {name: array.finish() for name, array in self._arrays.items()}
        return SparseRows.from_arrays(arrays, self._width, self._longest)


class DatasetWriter:
    """Writes the columns of a dataset other than its features, after those of `earlier`."""

    def __init__(self, source: Source, folder: Folder, earlier: Dataset | None = None) -> None:
        self._source, self._folder = source, folder
        self._layout = staged_layout(source, earlier)
        self._rows = self._skipped = self._deleted = self._longest_text = 0
        self._statuses, self._places = [OK], list[str]()
        self._long_classes: Appender | None = None
        self._columns: dict[str, Appender] = {}
        is_as_typed = self._layout.text_rule == "as_typed"
        self._vocabulary = Vocabulary(as_typed=is_as_typed)
        if "id" in source.layout.roles and source.layout.untyped_ids and not is_as_typed:
            self._columns["id"] = UntypedIds(partial(folder.appender, Dataset.array_name("id"), ()))
        self._values = {at: set(self._layout.categories[at]) for at in unlisted_categories(source.layout)}
        if "time" in source.layout.roles:
            self._columns["time"] = TimeColumn(partial(folder.appender, "time", ()), source.name)
        if earlier is not None:
            self._start_with(earlier)

    def _start_with(self, earlier: Dataset) -> None:
        for role, rows in earlier.columns.items():
            self._column(role, rows.dtype).start_with(rows)
        self._rows, self._skipped, self._longest_text = len(earlier), earlier.skipped, earlier.longest_text
        self._statuses, self._places = list(earlier.statuses), list(earlier.skipped_places)
        self._deleted = earlier.deleted
        for classes in () if earlier.stored_classes is None else slices(earlier.stored_classes, 2**12):
            self._vocabulary.encode(classes)
            self._write_long_classes()

    def _write_long_classes(self) -> None:
        if self._vocabulary.has_long_labels:
            self._long_classes = self._long_classes or self._folder.appender("classes", (), TEXT)
            self._long_classes.add(self._vocabulary.drain())

    def _classes(self) -> Rows:
        if self._long_classes is None:
            return MemoryRows(self._vocabulary.classes(untyped=self._layout.untyped))
        return self._long_classes.finish()

    def _column(self, role: str, dtype: np.dtype[Any]) -> Appender:
        if role not in self._columns:
            self._columns[role] = self._folder.appender(Dataset.array_name(role), (), dtype)
        return self._columns[role]

    def add(self, batch: Batch) -> None:
        bad_rows = [bad.position for bad in batch.bad_rows]
        for role, values in batch.columns.items():
            if is_staged_as_text(role):
                values = spelled(values)
            if values.dtype == TEXT:
                self._measure_text(role, values)
            if role == "label":
                values = self._encode(values, batch)
            elif role == "time" and values.dtype == TEXT:  # A ragged row may have anything there.
                values = np.where(np.isin(np.arange(len(values)), bad_rows), "", values)
            elif role not in ("target", "time"):
                values = self._as_names(role, values)
            self._column(role, values.dtype).add(values)
        if bad_rows or "status" in self._columns or (batch.masked is not None and batch.masked.any()):
            self._add_statuses(batch)
        self._rows += batch.rows

    def list_values(self, categories: Array, batch: Batch) -> None:
        """Note the values in `categories`, which are the batch's columns of the unlisted categories."""
        for column, values in zip(categories.T, self._values.values(), strict=True):
            if len(values) <= MAX_CATEGORY_VALUES:
                codes = column[batch.good_rows()].astype(np.float64)
                values.update(distinct_values(codes, batch.texts)[: MAX_CATEGORY_VALUES + 1])

    def _encode(self, labels: Array, batch: Batch) -> Array:
        """The code of each label. That of a bad row, which may be a repeated header, makes no class."""
        codes, good = np.full(len(labels), NO_LABEL, np.int32), batch.good_rows()
        codes[good] = self._vocabulary.encode(labels[good])
        if codes.max(initial=0) >= MAX_CLASSES:
            raise InputError(
                f"{self._source.name} has over {MAX_CLASSES:,} different labels, which is the limit. Check "
                "`--label`: for numbers use `--target`, and for names of rows `--id`."
            )
        self._write_long_classes()
        return codes

    def _measure_text(self, role: str, values: Array) -> None:
        name, option = ("kept cell", "keep") if is_kept(role) else (role, role)
        distinct = set(values.tolist()) if role == "label" else values.tolist()
        try:
            longest = max(map(len, map(str.encode, map(str, distinct))), default=0)
        except UnicodeEncodeError as error:
            raise InputError(
                f"{self._source.name}: the {name} {error.object!a} is not valid Unicode. Mend it."
            ) from None
        if longest > MAX_TEXT_BYTES:
            lengths = enumerate((len(str(text).encode()) for text in values), self._rows)
            row, length = next(one for one in lengths if one[1] > MAX_TEXT_BYTES)
            raise InputError(
                f"{self._source.name}, row {row} (counting from 0): the {name} has {length:,} bytes, and "
                f"the limit is {MAX_TEXT_BYTES:,}. Check `--{option}`."
            )
        self._longest_text = max(self._longest_text, longest)

    def _as_names(self, role: str, values: Array) -> Array:
        """Convert ids or groups to whole numbers or to text, whichever the first of them were."""
        whole = values.dtype.kind in "iu" and values.max(initial=0) < 2**63
        dtype = np.dtype(np.int64) if whole and values.dtype != np.uint64 else TEXT
        if self._column(role, dtype).dtype == TEXT:
            return values if values.dtype == TEXT else np.array(list(map(label_text, values.tolist())), TEXT)
        if whole:
            return values
        vocabulary = Vocabulary()
        codes, numbers = vocabulary.encode(values), vocabulary.classes(untyped=True)
        if numbers.dtype != np.int64 or (codes < 0).any():
            raise InputError(
                f"{self._source.name}: the {role} column has text, but earlier rows have whole numbers "
                "there. Save it with one type everywhere."
            )
        return numbers[codes]

    def _add_statuses(self, batch: Batch) -> None:
        if "status" not in self._columns:
            column = self._column("status", _COLUMN_DTYPES["status"])
            for start, stop in ranges(0, self._rows, 2**20):
                column.add(np.zeros(stop - start, np.uint8))
        codes = np.zeros(batch.rows, np.uint8)
        codes[[bad.position for bad in batch.bad_rows]] = DELETED
        for bad in (bad_rows := [bad for bad in batch.bad_rows if bad.status != DELETED_TEXT]):
            if bad.status not in self._statuses:
                self._statuses.append(bad.status)
            codes[bad.position] = self._statuses.index(bad.status)
        self._places += [f"{bad.place}: {bad.status}" for bad in bad_rows[: _MOST_PLACES - len(self._places)]]
        self._skipped += len(bad_rows)
        self._deleted += len(batch.bad_rows) - len(bad_rows)
        if batch.masked is not None:
            codes[batch.masked] = MASKED
            self._deleted += int(batch.masked.sum())
        self._columns["status"].add(codes)

    def finish(self, features: FeatureRows) -> Dataset:
        for role in self._layout.roles:  # Even with no rows.
            self._column(role, _COLUMN_DTYPES.get(role, TEXT))
        listed = {at: tuple(sorted(values)) for at, values in self._values.items()}
        return Dataset(
            self._source.name,
            replace(self._layout, categories={**self._layout.categories, **listed}),
            features,
            {role: column.finish() for role, column in self._columns.items()},
            self._classes() if "label" in self._columns else None,
            tuple(self._statuses),
            tuple(self._places),
            self._skipped,
            self._longest_text,
            self._deleted,
        )


def stage(
    source: Source,
    folder: Folder,
    *,
    with_features: bool,
    earlier: Dataset | None = None,
    on_batch: Callable[[Batch], None] = lambda batch: None,
) -> Dataset:
    """Write `source` into `folder`, after the rows of `earlier`. Without features, they stay in place."""
    writer, unlisted = DatasetWriter(source, folder, earlier), unlisted_categories(source.layout)
    layout, before = staged_layout(source, earlier), None if earlier is None else earlier.features
    appender: Any = None  # For dense or sparse rows, as the layout says.
    if with_features and layout.is_sparse:
        appender = _SparseAppender(folder, layout, before)
    elif with_features:
        appender = folder.appender(DENSE_NAME, (layout.width,), layout.dtype)
        if before is not None:
            appender.start_with(before)

    def write(batch: Batch) -> None:
        if with_features and batch.features is not None:
            appender.add(batch.features)
            if unlisted:
                writer.list_values(dense(batch.features.take(unlisted, axis=1)), batch)
        writer.add(batch)
        on_batch(batch)

    batches = source.batches(with_features=with_features) if with_features or layout.roles else iter(())
    # One batch is written while the next is parsed. The first needs no thread, and is often the only one.
    list(chain(map(write, islice(batches, 1)), map_ahead(write, batches, threads=1)))
    features = appender.finish() if with_features else source.in_place
    assert features is not None
    return writer.finish(features)


def sample(source: Source) -> Dataset | None:
    """Read the labels, ids and groups of the first batch, from which to judge the rest. None without any, and
    where there is a fault, which the run itself will report."""
    if source.layout.roles.keys() <= {"target"}:
        return None
    writer = DatasetWriter(source, MemoryFolder())
    with suppress(InputError):
        for batch in source.batches(with_features=source.in_place is None):
            writer.add(batch)
            return writer.finish(MemoryRows(np.empty((batch.rows, 0))))
    return None


def sketch(source: Source, first_rows: Dataset | None = None, *, with_features: bool) -> Dataset:
    """A dataset without rows, of the shapes that `stage` will give. `first_rows` is what `sample` gave."""
    rows, layout = source.estimate_rows(), source.layout

    def unwritten(row_shape: tuple[int, ...], dtype: np.dtype[Any], rows: int = rows) -> Rows:
        empty = ChunkedRows(Location(os.devnull), (0, *row_shape), dtype, chunk_rows_for(row_shape, dtype))
        return empty.with_length(rows)

    features = unwritten((layout.width,), layout.dtype) if with_features else source.in_place
    if with_features and (each := layout.row_nonzeros) is not None:
        columns, values = (unwritten((), dtype, rows * each) for dtype in (COLUMN, layout.dtype))
        features = SparseRows(unwritten((), START, rows + 1), columns, values, layout.width, each)
    assert features is not None
    if first_rows is not None:
        roles = {role: unwritten((), column.dtype) for role, column in first_rows.columns.items()}
        return replace(first_rows, features=features, columns=roles)
    roles = {role: unwritten((), _COLUMN_DTYPES.get(role, TEXT)) for role in layout.roles}
    classes = MemoryRows(np.zeros(1, np.int64)) if "label" in roles else None
    return Dataset(source.name, layout, features, roles, classes)
