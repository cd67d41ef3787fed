"""Writes a result as Parquet."""

from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tileknn.storage.store.group import ResultStore
from tileknn.storage.writers.table import typed_table


def write_parquet(result: ResultStore, stream: BinaryIO, rows: tuple[int, int] | None = None) -> None:
    """Writes all queries, or a range of `rows`. Its memory has no bound, but `writer_bytes` foresees it."""
    table = typed_table(result, rows)
    repeating = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(stream, table.schema, use_dictionary=repeating, write_page_checksum=True) as writer:
        for batch in table:
            writer.write_batch(batch)
