"""Writes a result as a file that other tools read."""

from typing import BinaryIO

from tileknn.storage.store.group import ResultStore
from tileknn.storage.writers.graph import check_has_lists, write_csr, write_ibin, write_ivecs

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
GRAPH_WRITERS = {".ivecs": write_ivecs, ".ibin": write_ibin, ".npz": write_csr}
SUFFIXES = (*TABLE_SUFFIXES, *GRAPH_WRITERS)
SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_export(
    result: ResultStore, stream: BinaryIO, suffix: str, *, raw_text: bool, memory: int, threads: int = 1
) -> int:
    """Write `result` to a stream that need not seek, and leave it open. The bytes depend neither on
    `memory` nor on `threads`. Returns the number of cells that got an apostrophe, so that no spreadsheet runs
    them."""
    # Imported here, since Arrow takes time and memory that a job with a Zarr output need not spend.
    if suffix in SEPARATORS:
        from tileknn.storage.writers.delimited import write_delimited

        return write_delimited(
            result, stream, SEPARATORS[suffix], raw_text=raw_text, memory=memory, threads=threads
        )
    if suffix == ".parquet":
        from tileknn.storage.writers.parquet import write_parquet

        write_parquet(result, stream)
    else:
        check_has_lists(result, "Write .csv or .parquet.")
        GRAPH_WRITERS[suffix](result, stream, memory)
    return 0
