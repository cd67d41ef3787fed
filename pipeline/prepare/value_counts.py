"""How many rows have each value of each category, and how many lack each number."""

from collections.abc import Sequence
from functools import partial as bind

import numpy as np

from tileknn.pipeline.encoding import Category
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import add_tallies
from tileknn.pipeline.prepare.reduce import Sums, reduce_rows
from tileknn.pipeline.view import Slab, View
from tileknn.storage.rows import Array
from tileknn.storage.workspace.folder import Folder


def count_values(
    engine: Engine,
    view: View,
    categories: Sequence[Category],
    checkpoints: Folder,
    name: str,
    rows: tuple[int, int] | None = None,
) -> list[Array]:
    """Count, for each category, the usable rows with each of its codes, and last those with any other."""
    if not categories:
        return []
    size = sum(len(category.codes) + 1 for category in categories)
    measure = bind(_measure, categories)
    sums = reduce_rows(
        engine, view, measure, add_tallies, sums_bytes=8 * size, checkpoints=checkpoints, name=name, rows=rows
    )
    return by_category(sums.get("counts", np.zeros(size, np.int64)), categories)


def count_gaps(
    engine: Engine,
    view: View,
    columns: Array,
    checkpoints: Folder,
    name: str,
    rows: tuple[int, int] | None = None,
) -> Array:
    """Count, for each of these columns, the usable rows in which it is missing."""
    measure, size = bind(_measure_gaps, columns), len(columns)
    sums = reduce_rows(
        engine, view, measure, add_tallies, sums_bytes=8 * size, checkpoints=checkpoints, name=name, rows=rows
    )
    return sums.get("counts", np.zeros(size, np.int64))


def by_category(counts: Array, categories: Sequence[Category]) -> list[Array]:
    """Split counts that were joined end to end into an array for each category."""
    return np.split(counts, np.cumsum([len(category.codes) + 1 for category in categories])[:-1])


def _measure(categories: Sequence[Category], slab: Slab) -> Sums:
    values = slab.array.astype(np.float64, copy=False)
    counts = [np.bincount(one.places(values), minlength=len(one.codes) + 1) for one in categories]
    return {"counts": np.concatenate(counts)}


def _measure_gaps(columns: Array, slab: Slab) -> Sums:
    return {"counts": np.isnan(slab.array).sum(axis=0)[columns]}
