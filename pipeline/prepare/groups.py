"""A number for each row's group, such that rows of one group get the same in any dataset, and the bundles
in which a model keeps its groups by those numbers."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial as bind
from typing import Any

import numpy as np
import xxhash

from tileknn.pipeline.cells.forecast import model_bundle_count
from tileknn.pipeline.cells.same_group import Bundles
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.sampling import RowSource
from tileknn.pipeline.scrambling import rows_digest, scramble
from tileknn.pipeline.search.sizes import column_bytes
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, MemoryRows, Rows, ranges
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.workspace.folder import Folder

Numbering = Callable[[Array], Array]
_CHUNK_ROWS = 2**16
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def group_hashes(groups: Array) -> Array:
    """The hashes of the groups' text, so that 7 and "7" fall alike."""
    texts = groups.tolist() if groups.dtype == TEXT else map(str, groups.tolist())
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) for text in texts), np.uint64, len(groups))


def _whole_numbers(groups: Array) -> Array:
    """The numbers of groups beside whole numbers that stand for themselves. Only their spelling matches."""
    numbers = group_hashes(groups).view(np.int64)
    for place, text in enumerate(groups.tolist()):
        if _WHOLE_NUMBER.fullmatch(text) and -(2**63) <= int(text) < 2**63:
            numbers[place] = int(text)
    return numbers


def numberings(dtypes: Sequence[np.dtype[Any]], bundles: Mapping[str, Rows]) -> list[Numbering | None]:
    """What makes numbers of each dataset's groups, which have these types. None where they have numbers.

    If the first is a model with `bundles`, its groups keep the numbers by which those were made.
    """
    if "numbers" in bundles:
        return [None, *(group_hashes for _ in dtypes[1:])]
    if TEXT not in dtypes:  # Whole numbers stand for themselves, unless they must match text.
        return [None for _ in dtypes]
    return [None, *(_whole_numbers for _ in dtypes[1:])] if bundles else [group_hashes for _ in dtypes]


def numbers_of(numbering: Numbering, groups: Rows, start: int, stop: int) -> Array:
    parts = ranges(start, stop, max(groups.chunk_rows, 2**12))
    return np.concatenate([numbering(groups.read(*part)) for part in parts]).view(np.int64)


def group_numbers(
    engine: Engine, datasets: Sequence[Dataset], folder: Folder, bundles: Mapping[str, Rows] | None = None
) -> list[Rows]:
    """Each dataset's groups as numbers. Texts are hashed once, since every block would decode them."""
    numbers, bundles = [dataset.columns["group"] for dataset in datasets], bundles or {}
    for place, numbering in enumerate(numberings([groups.dtype for groups in numbers], bundles)):
        if numbering is not None:
            groups, rows = numbers[place], len(datasets[place])
            own = folder.array(f"groups-{place}", (rows,), np.dtype(np.int64), max(1, min(rows, _CHUNK_ROWS)))
            engine.fill(own, bind(numbers_of, numbering, groups), column_bytes(*datasets))
            numbers[place] = own
    return [bundles["numbers"], *numbers[1:]] if "numbers" in bundles else numbers


def groups_digest(engine: Engine, groups: Rows, rows: int) -> int:
    """A digest of which group each of the first rows is in, given their numbers."""
    tasks = (bind(_digest, groups, *some) for some in ranges(0, rows, 16 * _CHUNK_ROWS))
    return sum(engine.map(tasks, 2**25 + groups.read_overhead)) % 2**64


def _digest(groups: Rows, start: int, stop: int) -> int:
    return rows_digest(groups.read(start, stop).astype(np.uint64) + scramble(np.arange(start, stop), 1))


def make_bundles(engine: Engine, view: View, folder: Folder, target: Folder) -> dict[str, Rows]:
    """The arrays with which a model keeps the rows of each group together. The large ones go to `target`."""
    from tileknn.pipeline.cells.arranging import arrange

    (numbers,), rows = group_numbers(engine, [view.dataset], folder), len(view.dataset)
    source, bundles = RowSource(replace(view, groups=numbers)), Bundles(model_bundle_count(rows))
    arranged, starts, _ = arrange(engine, source, bundles, folder, target)
    if not len(arranged):
        return {}
    small = {
        "starts": starts,
        "share": np.array([sum(size * size for size in np.diff(starts).tolist()) / len(arranged) ** 2]),
        "digest": np.array([groups_digest(engine, numbers, rows)], np.uint64),
    }
    arrays: dict[str, Rows] = {name: MemoryRows(values) for name, values in small.items()}
    if numbers is not view.dataset.columns["group"]:
        arrays["numbers"] = numbers
    return arrays | {"rows": arranged.rows, "origins": arranged.origins}
