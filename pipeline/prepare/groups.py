"""A number for each row's group, such that rows of one group get the same in any dataset."""

from collections.abc import Sequence
from functools import partial as bind

import numpy as np
import xxhash

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.search.plan import column_bytes
from tileknn.storage.rows import Array, Rows, WritableRows, are_written, ranges
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.folder import Folder

_CHUNK_ROWS = 2**16


def group_hashes(groups: Array) -> Array:
    """Of their text, so that 7 and "7" fall alike."""
    texts = groups.tolist() if groups.dtype == TEXT else map(str, groups.tolist())
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) for text in texts), np.uint64, len(groups))


def are_hashed(datasets: Sequence[Dataset]) -> bool:
    """Whole numbers stand for themselves, unless they must match text."""
    return any(dataset.columns["group"].dtype == TEXT for dataset in datasets)


def group_numbers(engine: Engine, datasets: Sequence[Dataset], folder: Folder) -> list[Rows]:
    """Texts are hashed once, since every block would decode them."""
    if not are_hashed(datasets):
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
