"""Frames of any library, taken through Arrow's stream interface.

A job reads its input several times. A stream may allow that only once, and a lazy frame may give its rows in
another order each time, so all but frames in memory are first copied to a temporary file.
"""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any, Protocol

import pyarrow as pa

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.axes import counting
from tileknn.storage.readers.formats.in_memory import is_instance
from tileknn.storage.readers.source import Batch, Request
from tileknn.storage.readers.tables.arrow_table import TypedSource
from tileknn.storage.readers.tables.arrow_values import is_string, plain_values

ARROW_DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError)  # How Arrow meets a damaged file.
_PIECE_BYTES = 2**21
# By the id of each stream that is still alive, for when it is given again and has run dry.
_COPIES: dict[int, "ArrowFrame"] = {}


class ArrowFrame:
    """A frame's record batches, which can be read any number of times."""

    def __init__(self, tables: Iterable[pa.Table], *, on_disk: bool) -> None:
        self.on_disk, self.rows = on_disk, 0
        self._held: list[pa.Table] = []
        self._offsets, self._file = [0], tempfile.TemporaryFile(prefix="tileknn-") if on_disk else None  # noqa: SIM115
        if self._file is not None:
            weakref.finalize(self, self._file.close)
        schemas: list[pa.Schema] = []
        for given in tables:
            columns = list(map(plain_column, given.columns))
            table = pa.table(columns, given.column_names, metadata=given.schema.metadata)
            self.rows += table.num_rows
            if table.schema not in schemas:
                schemas.append(table.schema)
            self._keep(table)
        # A partition's column of Python objects has the type that its own values show.
        self.schema = pa.unify_schemas(schemas, promote_options="permissive") if schemas[1:] else schemas[0]

    def _keep(self, table: pa.Table) -> None:
        if self._file is None:
            self._held.append(table)
            return
        with pa.ipc.new_stream(self._file, table.schema) as writer:
            writer.write_table(table, max(1, _PIECE_BYTES * table.num_rows // max(1, table.nbytes)))
        self._offsets.append(self._file.tell())

    def read(self, fields: Sequence[int]) -> Iterator[list[pa.Array]]:
        for table in self._held:
            yield from (list(map(batch.column, fields)) for batch in table.to_batches())
        for start, stop in pairwise(self._offsets):
            for batch in pa.ipc.open_stream(pa.PythonFile(self._file, "r").get_stream(start, stop - start)):
                batch = batch if batch.schema == self.schema else batch.cast(self.schema)
                yield list(map(batch.column, fields))


def arrow_frame(given: Any) -> ArrowFrame:
    """Take a frame's rows, to be read many times. For a stream that has run dry, give the earlier copy."""
    earlier = _COPIES.get(id(given))
    try:
        frame = ArrowFrame(_tables(given), on_disk=not _is_in_memory(given))
    except (pa.ArrowException, ValueError, TypeError) as error:
        if earlier is None:
            raise InputError(f"The data frame cannot be read ({error}). Save it as Parquet.") from None
        return earlier
    if earlier is not None and not frame.rows:
        return earlier
    may_run_dry = hasattr(given, "__arrow_c_stream__") and not is_instance(given, "polars", "LazyFrame")
    if frame.on_disk and may_run_dry:
        with suppress(TypeError):  # Not every object can be watched for its end.
            weakref.finalize(given, _COPIES.pop, id(given), None)
            _COPIES[id(given)] = frame
    return frame


def _is_in_memory(given: Any) -> bool:
    return isinstance(given, pa.Table | pa.RecordBatch) or is_instance(given, "polars", "DataFrame")


def _tables(given: Any) -> Iterator[pa.Table]:
    """Yield a frame's rows as tables. There is at least one, so that there is a schema."""
    if is_instance(given, "dask.dataframe", "DataFrame"):
        has_index = given.index.name not in (None, *given.columns)
        for partition in given.to_delayed():
            yield pa.Table.from_pandas(partition.compute(), preserve_index=has_index)
    elif is_instance(given, "polars", "LazyFrame"):
        yield pa.table(given.clear().collect())
        yield from map(pa.table, given.collect_batches())
    elif is_instance(given, "pyarrow.dataset", "Dataset"):
        yield from _tables(given.scanner(batch_readahead=1, fragment_readahead=1))
    elif is_instance(given, "pyarrow.dataset", "Scanner"):
        yield from _tables(given.to_reader())
    elif _is_in_memory(given):
        yield pa.table(given)
    else:
        reader = pa.RecordBatchReader.from_stream(given)
        yield reader.schema.empty_table()
        yield from (pa.Table.from_batches([batch]) for batch in reader)


def plain_column(column: Any) -> Any:
    """Decode a column of string views or a dictionary, a slice of which would still hold all its text."""
    is_shared = isinstance(column.type, pa.DictionaryType | pa.RunEndEncodedType)
    is_view = pa.types.is_string_view(column.type) or pa.types.is_binary_view(column.type)
    return plain_values(column) if is_shared or is_view else column


class RecordBatches(Protocol):
    """Arrow's record batches, which can be read again and again."""

    schema: pa.Schema

    def read(self, fields: Sequence[int]) -> Iterator[list[pa.Array]]:
        """Yield these columns of each batch, as `plain_column` gives them."""


class BatchSource(TypedSource):
    """The rows of record batches."""

    def __init__(
        self,
        name: str,
        batches: RecordBatches,
        rows: int | None,
        request: Request,
        location: Location | None = None,
    ) -> None:
        self.rows, self._read, schema = rows, batches.read, batches.schema
        is_named = schema.names != counting(len(schema))
        super().__init__(name, schema, request, self._first_values, self._has_nulls, location, is_named)

    def _has_nulls(self, at: int) -> bool:
        return any(self.with_gaps(at, values).null_count for (values,) in self._read([self.order[at]]))

    def _head(self, field: int) -> Iterator[pa.Array]:
        """Pieces of a column, for a look at its first values."""
        return (values for (values,) in self._read([field]))

    def _first_values(self, at: int) -> pa.Array:
        # Text is only asked whether it spells vectors, which is not worth a search of an empty column.
        pieces = islice(filter(len, self._head(self.order[at])), 1 if is_string(self.types[at]) else None)
        filled = (values.drop_null()[:32] for values in pieces if values.null_count < len(values))
        return next(filled, pa.nulls(0, self.types[at]))

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        step, start = max(1, min(2**25, self.request.memory // 16) // self.row_bytes), 0
        for whole in self._read([self.order[at] for at in self.used]):
            for first in range(0, len(whole[0]), step):
                yield self.convert([array.slice(first, step) for array in whole], start + first)
            start += len(whole[0])
