"""Writes a result as Parquet."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tileknn.storage.store.group import ResultStore
from tileknn.storage.writers.sizes import row_group_lines
from tileknn.storage.writers.table import ResultTable, is_by_class


def write_parquet(result: ResultStore, stream: BinaryIO, rows: tuple[int, int] | None = None) -> None:
    """Writes all queries, or a range of `rows`. Its memory has no bound, but `writer_bytes` foresees it."""
    table = ResultTable(result, typed=True)
    schema = pa.schema(
        (name, field.type.value_type if is_by_class(field) else field.type)
        for field in table.schema
        for names in table.names(field)
        for name in names
    )
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(stream, schema, use_dictionary=repeating, write_page_checksum=True) as writer:
        for batch in table.batches(row_group_lines(table.width), rows):
            writer.write_batch(pa.RecordBatch.from_arrays(list(_columns(batch)), schema=schema))


def _columns(batch: pa.RecordBatch) -> Iterator[pa.Array]:
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if is_by_class(field):
            shares, lines = column.flatten(), len(column)
            by_class = shares.take(np.arange(len(shares)).reshape(lines, -1).T.ravel())
            yield from (by_class.slice(start, lines) for start in range(0, len(shares), lines))
        else:
            yield column
