"""Small sources and tables that take many tasks, as large ones do."""

from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tileknn.jobs.inputs import ingest
from tileknn.storage import staging_tasks
from tileknn.storage.readers import source
from tileknn.storage.store import chunks
from tileknn.storage.workspace import folder
from tileknn.storage.writers import sizes


@contextmanager
def tiny(section_bytes=1500, chunk_rows=8):
    """With a `section_bytes` of None, every source is read in one pass."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(source, "SECTION_BYTES", section_bytes or 2**50))
        stack.enter_context(mock.patch("tileknn.storage.readers.formats.parquet._FOOTERS_A_SECTION", 0))
        stack.enter_context(mock.patch.object(ingest, "_FEW_THREADS", 2))
        stack.enter_context(mock.patch("tileknn.storage.readers.chain._TEXT_GROWTH", 1))
        for module in (chunks, folder, ingest, staging_tasks) if chunk_rows else ():
            stack.enter_context(mock.patch.object(module, "chunk_rows_for", lambda *_: chunk_rows))
        yield


@contextmanager
def short_parts(lines=8):
    """Each part of a table has two row groups of so many lines."""
    with mock.patch.multiple(sizes, _GROUP_LINES=lines, _PART_GROUPS=2):
        yield


def table(rows, seed=0, first_id=0):
    """New classes keep appearing to the end, in no sorted order."""
    rng = np.random.default_rng(seed)
    return {
        "id": np.arange(first_id, first_id + rows),
        "a": rng.normal(size=rows).astype(np.float32),
        "b": rng.normal(size=rows).astype(np.float32),
        "color": rng.choice(["red", "green", "blue", f"shade {seed}"], rows),
        "kind": np.array([f"k{rng.integers(0, 2 + row // 25) * 7 % 11}é{seed % 2}" for row in range(rows)]),
    }


def write_parquet(path, columns, group_rows=13):
    Path(path).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group_rows)
