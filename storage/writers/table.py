"""A result's rows as the lines of a table, whatever format they are then written in."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tileknn.storage.rows import Array, ranges, slices
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import DELETED_TEXT
from tileknn.storage.store.group import ResultStore
from tileknn.storage.store.lists import NeighborIds, is_flat
from tileknn.storage.store.manifest import NEIGHBOR_PREFIX
from tileknn.storage.store.maps import pixel_coordinates
from tileknn.storage.store.result_columns import gap_of
from tileknn.storage.writers.kept import kept_cells
from tileknn.storage.writers.sizes import TableShape, row_group_lines, shown_columns

_FIRST_ROWS = 2**10  # Among which the first lines are sought. With a radius, many rows may have none.


class ResultTable:
    """The columns of a result's table, and its lines in batches. In a batch, the values for all classes are
    one column of lists, since Arrow takes kilobytes for each column."""

    def __init__(self, result: ResultStore, *, typed: bool) -> None:
        """With `typed`, kept columns get their own types, rather than the spelling that they came in."""
        self._result, self._typed = result, typed
        self._columns = shown_columns(result.manifest, result.arrays)
        # What has a value for each neighbor. The indices tell which places of a list are empty.
        self._lists = {name for name, column in self._columns.items() if column.per == "neighbor"}
        self._lists |= {
            one["array"] for one in result.manifest.kept if one["array"].startswith(NEIGHBOR_PREFIX)
        }
        self._lists |= {"indices"} if self._lists else set()
        self._ids = None  # The training rows', if the neighbors' are yet to be looked up.
        if (
            isinstance(named := result.arrays.get("neighbor_id"), NeighborIds)
            and "neighbor_id" in self._lists
        ):
            self._ids = pa.concat_arrays([as_cells(some, None) for some in slices(named.ids, 2**12)])
        looked_up = set() if self._ids is None else {"neighbor_id"}
        self._lists -= looked_up
        self._flat = {name: result.arrays[name] for name in self._lists if is_flat(result)}
        wanted = {"status", *self._columns, *self._lists, *(one["array"] for one in result.manifest.kept)}
        self._arrays = {name: result.arrays[name] for name in wanted - looked_up - self._flat.keys()}
        nothing = {name: np.empty((0, *array.shape[1:]), array.dtype) for name, array in self._arrays.items()}
        nothing |= {name: np.empty((0, 1), array.dtype) for name, array in self._flat.items()}
        self.schema = self._lines(nothing, self._query_cells(nothing, 0)).schema
        self.width = sum(field.type.list_size if _is_by_class(field) else 1 for field in self.schema)

    def names(self, field: pa.Field) -> Iterator[list[str]]:
        """What the file calls a column of the batches, a few names at a time."""
        if not _is_by_class(field):
            yield [field.name]
            return
        for classes in slices(self._result.arrays["classes"], 2**10):
            yield [f"{field.name}_{name}" for name in classes.tolist()]

    def batches(self, lines: int, rows: tuple[int, int] | None = None) -> Iterator[pa.RecordBatch]:
        """Batches of about that many lines (fewer where text is long), and at least one query. `rows` are
        the queries, if not all."""
        shape = TableShape.of(self._result)
        step, first = shape.rows_in(lines), 0 if rows is None else rows[0]
        for values in zip(*(slices(array, step, rows) for array in self._arrays.values()), strict=True):
            block = dict(zip(self._arrays, values, strict=True))
            cells = self._query_cells(block, self._result.manifest.first_row + first)
            if self._flat:
                offsets = self._result.arrays["offsets"].read(first, first + len(block["status"]) + 1)
                yield from self._flat_lines(block, cells, offsets, shape.with_pairs(0).rows_in(lines))
            else:
                yield self._lines(block, cells)
            first += step

    def _query_cells(self, block: Mapping[str, Array], first_row: int) -> dict[str, pa.Array]:
        """The columns that have a cell for each query, by heading."""
        cells = {"id": pa.array(first_row + np.arange(len(block["status"])))}  # Unless they have ids.
        if (record := self._result.manifest.map) is not None:
            places = pixel_coordinates(record, self._result.arrays, first_row, first_row + len(cells["id"]))
            cells |= {name: as_cells(values, None) for name, values in places}
        for name, column in self._columns.items():
            if column.per != "neighbor":
                is_empty = None if column.is_empty is None else column.is_empty(block)
                cells[str(column.heading)] = as_cells(block[name], is_empty)
        return cells | self._kept_cells(block, of_neighbors=False)

    def _kept_cells(self, arrays: Mapping[str, Array], *, of_neighbors: bool) -> dict[str, pa.Array]:
        return {
            one["name"]: kept_cells(arrays[one["array"]], one["type"] if self._typed else None)
            for one in self._result.manifest.kept
            if (one["array"] in self._lists) == of_neighbors
        }

    def _lines(self, block: Mapping[str, Array], cells: Mapping[str, pa.Array]) -> pa.RecordBatch:
        is_live = block["status"] != DELETED_TEXT
        if not self._lists:
            return pa.RecordBatch.from_pydict(cells).filter(is_live)
        written = block["indices"] >= 0
        written[:, 0] = is_live  # A query without an answer keeps its place.
        queries, ranks = np.nonzero(written)
        return self._pairs(cells, queries, ranks, {name: block[name][written] for name in self._lists})

    def _flat_lines(
        self, block: Mapping[str, Array], cells: Mapping[str, pa.Array], offsets: Array, most: int
    ) -> Iterator[pa.RecordBatch]:
        """A line for each pair, and for each query without an answer. One list may take many batches."""
        is_unanswered = (block["status"] != "ok") & (block["status"] != DELETED_TEXT)
        starts = np.append(0, np.cumsum(np.diff(offsets) + is_unanswered))
        for start, stop in ranges(0, int(starts[-1]), most):
            queries = starts.searchsorted(np.arange(start, stop), "right") - 1
            ranks, absent = np.arange(start, stop) - starts[queries], is_unanswered[queries]
            first, entries = int(offsets[queries[0]] + ranks[0]), {}
            for name, array in self._flat.items():
                entries[name] = np.full(stop - start, gap_of(array.dtype), array.dtype)
                entries[name][~absent] = array.read(first, first + int((~absent).sum()))
            yield self._pairs(cells, queries, ranks, entries)

    def _pairs(
        self, cells: Mapping[str, pa.Array], queries: Array, ranks: Array, entries: Mapping[str, Array]
    ) -> pa.RecordBatch:
        """A line for each of the lists' `entries`, beside the `cells` of its query."""
        absent = entries["indices"] < 0
        by_query = {heading: column.take(queries) for heading, column in cells.items()}
        lines = {"id": by_query["id"], "rank": as_cells(ranks + 1, absent)}
        for name, column in self._columns.items():
            heading = str(column.heading)
            if name == "neighbor_id" and self._ids is not None:
                lines[heading] = self._ids.take(as_cells(entries["indices"], absent))
            else:
                lines[heading] = as_cells(entries[name], absent) if name in entries else by_query[heading]
        kept = self._kept_cells(entries, of_neighbors=True)
        if absent.any():
            kept = {name: pc.if_else(absent, pa.scalar(None, one.type), one) for name, one in kept.items()}
        return pa.RecordBatch.from_pydict(lines | by_query | kept)


def typed_table(result: ResultStore, rows: tuple[int, int] | None = None) -> pa.RecordBatchReader:
    """The table as Parquet holds it, a batch for each row group. `rows` are the queries, if not all."""
    table = ResultTable(result, typed=True)
    schema = pa.schema(
        (name, field.type.value_type if _is_by_class(field) else field.type)
        for field in table.schema
        for names in table.names(field)
        for name in names
    )
    batches = table.batches(row_group_lines(table.width), rows)
    spread = (pa.RecordBatch.from_arrays(list(_spread_columns(batch)), schema=schema) for batch in batches)
    return pa.RecordBatchReader.from_batches(schema, spread)


def first_lines(result: ResultStore, count: int) -> pa.Table:
    """At most so many lines from the start of that table, for which only the first chunks are read."""
    table = typed_table(result, (0, min(_FIRST_ROWS, result.arrays["status"].shape[0])))
    return pa.Table.from_batches(islice(table, 1), table.schema).slice(0, count)


def _spread_columns(batch: pa.RecordBatch) -> Iterator[pa.Array]:
    """A batch's columns, with one for each class in place of their lists."""
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if _is_by_class(field):
            lines, classes = len(column), field.type.list_size
            by_class = column.flatten().take(np.arange(lines * classes).reshape(lines, classes).T.ravel())
            yield from (by_class.slice(number * lines, lines) for number in range(classes))
        else:
            yield column


def _is_by_class(field: pa.Field) -> bool:
    """Whether this column of the batches stands for one column for each class."""
    return bool(pa.types.is_fixed_size_list(field.type))


def as_cells(values: Array, is_empty: Array | None) -> pa.Array:
    """An array as a table's column, whose cells are null where `is_empty` says so, and for NaN."""
    if values.ndim == 2:
        each = None if is_empty is None else np.repeat(is_empty, values.shape[1])
        return pa.FixedSizeListArray.from_arrays(as_cells(values.ravel(), each), values.shape[1])
    if values.dtype.kind == "f":
        is_empty = np.isnan(values) if is_empty is None else is_empty | np.isnan(values)
    return pa.array(values, pa.string() if values.dtype == TEXT else None, mask=is_empty)
