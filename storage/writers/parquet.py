"""A result as Parquet."""

from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tileknn.storage.store import Store
from tileknn.storage.writers.table import ResultTable

# Row groups are part of the bytes, so their size is fixed, and small enough for the least memory.
_GROUP_LINES, _GROUP_CELLS = 2**16, 2**21


def write_parquet(result: Store, stream: BinaryIO) -> None:
    table = ResultTable(result)
    repeating = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(stream, table.schema, use_dictionary=repeating, write_page_checksum=True) as writer:
        for batch in table.batches(min(_GROUP_LINES, _GROUP_CELLS // len(table.schema))):
            writer.write_batch(batch)
