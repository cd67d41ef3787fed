"""A number for each row's group, such that rows of one group get the same in any dataset."""

from collections.abc import Sequence
from functools import partial as bind

import numpy as np
import xxhash

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.query_rows import rows_digest, scramble
from tileknn.pipeline.search.sizes import column_bytes
from tileknn.storage.rows import Array, Rows, WritableRows, are_written, ranges
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.folder import Folder

_CHUNK_ROWS = 2**16


def group_hashes(groups: Array) -> Array:
    """The hashes of the groups' text, so that 7 and "7" fall alike."""
    texts = groups.tolist() if groups.dtype == TEXT else map(str, groups.tolist())
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) for text in texts), np.uint64, len(groups))


def group_numbers(engine: Engine, datasets: Sequence[Dataset], folder: Folder) -> list[Rows]:
    """Each dataset's groups as numbers. Texts are hashed once, since every block would decode them."""
    # Whole numbers stand for themselves, unless they must match text.
    if not any(dataset.columns["group"].dtype == TEXT for dataset in datasets):
        return [dataset.columns["group"] for dataset in datasets]
    numbers = [
        folder.array(f"groups-{place}", (len(one),), np.dtype(np.int64), max(1, min(len(one), _CHUNK_ROWS)))
        for place, one in enumerate(datasets)
    ]
    tasks = (
        bind(_hash, dataset.columns["group"], own, *chunk)
        for dataset, own in zip(datasets, numbers, strict=True)
        for chunk in ranges(0, len(dataset), _CHUNK_ROWS)
    )
    engine.run(tasks, column_bytes(*datasets))
    return list(numbers)


def _hash(groups: Rows, numbers: WritableRows, start: int, stop: int) -> None:
    if not are_written([numbers], start, stop):
        parts = [
            group_hashes(groups.read(*part)) for part in ranges(start, stop, max(groups.chunk_rows, 2**12))
        ]
        numbers.write(start, np.concatenate(parts).view(np.int64))


def groups_digest(engine: Engine, groups: Rows, rows: int) -> int:
    """A digest of which group each of the first rows is in, given their numbers."""
    tasks = (bind(_digest, groups, *some) for some in ranges(0, rows, 16 * _CHUNK_ROWS))
    return sum(engine.map(tasks, 2**25 + groups.read_overhead)) % 2**64


def _digest(groups: Rows, start: int, stop: int) -> int:
    return rows_digest(groups.read(start, stop).astype(np.uint64) + scramble(np.arange(start, stop), 1))
