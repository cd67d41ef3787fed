"""Finds the training rows that meet `--where`. They become a column of the dataset, and then a mask."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial as bind

import numpy as np

from tileknn.pipeline.condition import Condition
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.view import SELECTED
from tileknn.storage.rows import Array, ComputedRows, Rows, ranges
from tileknn.storage.store.chunks import TEXT_BYTES
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.folder import Folder

_CHUNK_ROWS, _TESTED_ROWS = 2**18, 2**12
_BOOL = np.dtype(bool)


def with_selection(dataset: Dataset, condition: Condition, roles: Mapping[str, str]) -> Dataset:
    """The dataset with the column that tells which rows pass, worked out whenever it is read. `roles` are
    those of the condition's columns."""
    columns = {name: dataset.columns[role] for name, role in roles.items()}
    read = bind(_tested, dataset, condition, columns)
    step = max(_TESTED_ROWS, *(one.chunk_rows for one in columns.values()))
    held = sum(one.read_overhead + 3 * step * (TEXT_BYTES + dataset.longest_text) for one in columns.values())
    selected = ComputedRows((len(dataset),), _BOOL, read, max(1, min(len(dataset), _CHUNK_ROWS)), held)
    return replace(dataset, columns={**dataset.columns, SELECTED: selected})


def _tested(
    dataset: Dataset, condition: Condition, columns: Mapping[str, Rows], start: int, stop: int
) -> Array:
    passes: Array = dataset.status_codes(start, stop) == 0  # A bad row may hold anything.
    for first, last in ranges(start, stop, max(_TESTED_ROWS, *(one.chunk_rows for one in columns.values()))):
        own = passes[first - start : last - start]
        good = slice(None) if own.all() else own.copy()
        own[good] = condition.holds({name: one.read(first, last)[good] for name, one in columns.items()})
    return passes


def select(engine: Engine, dataset: Dataset, folder: Folder) -> tuple[Dataset, int]:
    """Work that column out once, into `folder`. Also returns how many rows pass."""
    tested = dataset.columns[SELECTED]
    stored = folder.array(SELECTED, tested.shape, _BOOL, tested.chunk_rows)
    count = sum(engine.fill(stored, tested.read, selecting_bytes(dataset)))
    return replace(dataset, columns={**dataset.columns, SELECTED: stored}), count


def selecting_bytes(dataset: Dataset) -> int:
    return 4 * _CHUNK_ROWS + dataset.columns[SELECTED].read_overhead
