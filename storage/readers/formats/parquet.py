"""Parquet: columns of numbers and categories, or a list column of embeddings."""

import copy
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, pairwise, starmap

import pyarrow as pa
import pyarrow.parquet as pq

from tileknn.storage.location import Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.readers.arrays.raw_array import check_room
from tileknn.storage.readers.content.compression import damaged, naming_damage
from tileknn.storage.readers.formats.arrow_stream import ARROW_DAMAGE
from tileknn.storage.readers.source import Batch, Request, Section, Source, section_row_bytes, section_rows
from tileknn.storage.readers.tables.arrow_table import TypedSource, index_last
from tileknn.storage.readers.tables.arrow_values import is_string
from tileknn.storage.readers.tables.vector_cells import is_spark_vector

_BUFFER_BYTES = 2**16
_PAGE_BYTES = 2**20  # The size at which most writers end a page.
_TEXT_BYTES = 64
_SURVEY_ROWS = 2**15
_FOOTERS_A_SECTION = 128  # Each task reads the whole footer, which must be the least of its work.
_MEASUREMENTS = 8
_LEVEL_BYTES = 4  # Each value in a list is decoded with two levels that give its place.


@contextmanager
def open_file(location: Location) -> Iterator[pq.ParquetFile]:
    """Open the file to be read page by page. Damage that a read meets is raised as an InputError."""
    # Arrow's own files are read without the interpreter's lock.
    stream = pa.OSFile(location.url) if location.is_local else location.open()
    with stream, naming_damage(str(location), ARROW_DAMAGE, "Parquet file"):
        # Without these options Arrow holds a whole row group, however large.
        yield pq.ParquetFile(
            stream, pre_buffer=False, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
        )


class ParquetSource(TypedSource):
    """The rows of a Parquet file. Each row group is read in the fastest way that fits the memory."""

    def __init__(self, location: Location, request: Request) -> None:
        self.location = location
        with open_file(self.location) as file:
            schema, self.rows = file.schema_arrow, file.metadata.num_rows
            order, _ = index_last(schema)
            # Which of the columns of its name each one is. Arrow reads all of those or none.
            self.repeats = [schema.get_all_field_indices(schema.field(at).name).index(at) for at in order]
            first_values, has_nulls = partial(self._first_values, file), partial(self._has_nulls, file)
            super().__init__(str(location), schema, request, first_values, has_nulls, location)
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
            self._starts = [0, *accumulate(group.num_rows for group in groups)]
            self._groups, self._first_row = range(len(groups)), 0  # Those that `batches` reads.
            self._footer_bytes = file.metadata.serialized_size
            largest = max(groups, key=lambda group: group.num_rows, default=None)
            self._group_bytes = 0 if largest is None else self._decoded_bytes(largest)[0]

    def _scan(
        self, file: pq.ParquetFile, groups: Sequence[int], columns: Sequence[int], rows: int
    ) -> Iterator[list[pa.Array]]:
        """These columns, `rows` at a time, as Arrow reads them page by page."""
        batches = file.iter_batches(rows, groups, self._names(columns), use_threads=False)
        return (self._pick(batch, columns) for batch in batches)

    def _names(self, columns: Sequence[int]) -> list[str]:
        return list(dict.fromkeys(self.fields[at].name for at in columns))

    def _pick(self, batch: pa.RecordBatch, columns: Sequence[int]) -> list[pa.Array]:
        find = batch.schema.get_all_field_indices
        return [batch.column(find(self.fields[at].name)[self.repeats[at]]) for at in columns]

    def _first_values(self, file: pq.ParquetFile, at: int) -> pa.Array:
        found, filled = [pa.array([], self.fields[at].type)], 0
        scan = self._scan(file, range(file.num_row_groups), [at], 8)
        # Text is only asked whether it spells vectors, which is not worth a search of an empty column.
        for (values,) in islice(scan, 128 if is_string(self.types[at]) else None):
            if values.null_count < len(values):
                found.append(values)
                filled += len(values) - values.null_count
            if filled >= 32 or values.nbytes > 2**22:
                break
        return pa.concat_arrays(found)

    def _has_nulls(self, file: pq.ParquetFile, at: int) -> bool:
        scan = self._scan(file, range(file.num_row_groups), [at], 2**18)
        gaps = (self.with_gaps(at, values).null_count for (values,) in scan)
        return bool(self.fields[at].nullable) and any(gaps)

    def sections(self) -> list[Section]:
        """Cut the file into sections of whole row groups."""
        if self._starts[-1] != self.rows or self.location.is_web:  # A server may not give ranges.
            return []
        row_bytes, cuts = section_row_bytes(self.layout), [0]
        least_rows = max(
            section_rows(self.layout) * 3 // 4, _FOOTERS_A_SECTION * self._footer_bytes // row_bytes
        )
        for start in self._starts:
            if start > cuts[-1] and (start - cuts[-1] >= least_rows or start == self.rows):
                cuts.append(start)
        memory = 2 * self._group_bytes + 8 * self._footer_bytes + 2**25
        return [
            Section(start, stop - start, (stop - start) * row_bytes, memory) for start, stop in pairwise(cuts)
        ]

    def opener(self, section: Section, memory: int, *, serial: bool) -> Callable[[], Source]:
        assert section.rows is not None
        narrowed, edges = copy.copy(self), (section.start, section.start + section.rows)
        narrowed.request = replace(self.request, memory=min(memory, self.request.memory), serial=serial)
        narrowed._groups = range(*(bisect_left(self._starts, row) for row in edges))
        narrowed._first_row, narrowed.rows, narrowed._starts = section.start, section.rows, []
        return partial(copy.copy, narrowed)

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        read = 0
        with open_file(self.location) as file:
            numbered = self._numbered(file)
            ahead = map_ahead(lambda item: self.convert(*item), numbered, threads=1)
            for batch in starmap(self.convert, numbered) if self.request.serial else ahead:
                read += batch.rows
                yield batch
        if read != self.rows:
            raise damaged(self.name, f"it claims {self.rows:,} rows and holds {read:,}")

    def _numbered(self, file: pq.ParquetFile) -> Iterator[tuple[list[pa.Array], int]]:
        first_row = self._first_row
        for group in self._groups:
            for arrays in self._read_group(file, group):
                if len({len(array) for array in arrays}) > 1:
                    raise damaged(self.name, "its columns differ in length")
                if len(arrays[0]):
                    yield arrays, first_row
                first_row += len(arrays[0])

    def _decoded_bytes(self, metadata: pq.RowGroupMetaData) -> tuple[int, list[int]]:
        """The bytes that a row group takes in memory, and those of each of its columns."""
        # From the schema: asking for a column's own metadata makes Arrow abort if the footer is damaged.
        widths = [_value_bytes(self.fields[at].type) for at in self.used]
        lengths = [self.lengths.get(at) for at in self.used]
        sizes = [
            metadata.num_rows * (length or 1) * ((width or _TEXT_BYTES) + _LEVEL_BYTES * bool(length))
            for width, length in zip(widths, lengths, strict=True)
        ]
        # Text and lists may be longer than that.
        is_exact = all(widths) and not any(lengths)
        return sum(sizes) if is_exact else max(sum(sizes), metadata.total_byte_size), sizes

    def _read_group(self, file: pq.ParquetFile, group: int) -> Iterator[list[pa.Array]]:
        """Read a row group whole if that fits the memory, or else page by page, or else through a file."""
        used, memory, serial = self.used, self.request.memory, self.request.serial
        decoded, sizes = self._decoded_bytes(metadata := file.metadata.row_group(group))
        row_bytes = max(self.row_bytes, decoded // max(1, metadata.num_rows))
        # Several batches are under way at once, each in Arrow's form and in ours.
        rows = max(1, min(max(2**23, len(used) * 2**15), memory // 24) // row_bytes)
        # The fastest way, a column to a thread. One group's last rows are converted while the next is read.
        # A survey may want only the first rows.
        threads, groups = (1, min(2, len(self._groups))) if serial else (min(len(used), pa.cpu_count()), 2)
        fits = groups * decoded + 4 * max(sizes) * threads <= memory * 2 // 3
        if self.request.surveyed is not None:
            rows = min(rows, _SURVEY_ROWS)
        elif fits:
            whole = self._read_whole(file, group, max(sizes))
            return (self._pick(batch, used) for batch in whole.to_batches(rows))
        # Each column being read holds a dictionary and a page, stored and unpacked.
        costs = [4 * size + _BUFFER_BYTES for size in sizes]
        if sum(costs) > memory // 2:
            most = self._measure(file, group, used[sizes.index(max(sizes))])
            costs = [min(cost, most) for cost in costs]
        if sum(costs) <= memory // 2:
            return self._scan(file, [group], used, rows)
        at_once = max(1, memory // 3 // max(costs))
        return self._spill(
            file, group, [used[at : at + at_once] for at in range(0, len(used), at_once)], rows
        )

    def _read_whole(self, file: pq.ParquetFile, group: int, column_bytes: int) -> pa.Table:
        names = self._names(self.used)
        if self.location.is_local and not self.request.serial:
            return file.read_row_group(group, names, use_threads=True)
        # Without threads, Arrow holds each column's pages until it has read the last column.
        step = max(1, _PAGE_BYTES // max(1, column_bytes))
        tables = [
            file.read_row_group(group, names[at : at + step], use_threads=False)
            for at in range(0, len(names), step)
        ]
        return pa.Table.from_arrays(
            [column for table in tables for column in table.columns],
            [name for table in tables for name in table.column_names],
        )

    def _measure(self, file: pq.ParquetFile, group: int, at: int) -> int:
        """Measure the bytes that Arrow holds to read a column, since no metadata gives a page's size."""

        def allocated() -> int:
            before = pa.total_allocated_bytes()
            scan = self._scan(file, [group], [at], 1)
            next(scan, None)
            return int(pa.total_allocated_bytes() - before)

        # Arrow counts for the whole process, so beside other tasks only a figure that repeats is our own.
        figures = [allocated()]
        while self.request.serial and len(set(figures)) == len(figures) < _MEASUREMENTS:
            figures.append(allocated())
        held = max(figures, key=lambda figure: (figures.count(figure), figure))
        page = f"{self.name}: a page of column {self.columns.title(at)}"
        check_room(page, held, self.request.memory, "write the file with smaller row groups")
        return max(held, 0) + _PAGE_BYTES

    def _spill(
        self, file: pq.ParquetFile, group: int, shares: list[list[int]], rows: int
    ) -> Iterator[list[pa.Array]]:
        """Read a row group whose columns do not fit side by side: a few at a time, by way of a file.

        Arrow holds a page and a dictionary of every column that it reads, however small the batches: 460 MB
        for 60,000 × 784 floats as it writes them by default. Without this, such a file would be refused.
        """
        with tempfile.TemporaryFile(prefix="tileknn-") as spill:
            offsets = [0]
            for share in shares:
                schema = pa.schema(self.fields[at] for at in share)
                with pa.ipc.new_stream(spill, schema) as writer:
                    for arrays in self._scan(file, [group], share, rows):
                        writer.write(pa.RecordBatch.from_arrays(arrays, schema=schema))
                offsets.append(spill.tell())
            stored = pa.PythonFile(spill, "r")
            streams = (stored.get_stream(start, stop - start) for start, stop in pairwise(offsets))
            for batches in zip(*map(pa.ipc.open_stream, streams), strict=False):
                yield [array for batch in batches for array in batch.columns]


def _value_bytes(kind: pa.DataType) -> int | None:
    """The size of one value while it is decoded, a list's too; None where that varies."""
    kind = pa.float64() if is_spark_vector(kind) else getattr(kind, "storage_type", kind)
    if hasattr(kind, "value_type"):
        return _value_bytes(kind.value_type)
    # Parquet has no integers narrower than 32 bits.
    return max(4, kind.bit_width // 8) if pa.types.is_primitive(kind) and kind != pa.null() else None
