"""How many rows have each value of each category, and how many lack each number."""

from collections.abc import Sequence
from functools import partial as bind

import numpy as np

from tileknn.pipeline.encoding import Category
from tileknn.pipeline.engine.tally import add_tallies
from tileknn.pipeline.prepare.reduce import Passes, Sums
from tileknn.pipeline.slab import Slab
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array


def count_values(passes: Passes, view: View, categories: Sequence[Category]) -> list[Array]:
    """Count, for each category, the usable rows with each of its codes, and last those with any other."""
    if not categories:
        return []
    size = sum(len(category.codes) + 1 for category in categories)
    sums = passes.reduce("values", view, bind(_measure, categories), add_tallies, 8 * size)
    return by_category(sums["counts"], categories)


def count_gaps(passes: Passes, view: View, columns: Array) -> Array:
    """Count, for each of these columns, the usable rows in which it is missing."""
    return passes.reduce("gaps", view, bind(_measure_gaps, columns), add_tallies, 8 * len(columns))["counts"]


def by_category(counts: Array, categories: Sequence[Category]) -> list[Array]:
    """Split counts that were joined end to end into an array for each category."""
    return np.split(counts, np.cumsum([len(category.codes) + 1 for category in categories])[:-1])


def _measure(categories: Sequence[Category], slab: Slab) -> Sums:
    values = slab.array.astype(np.float64, copy=False)
    counts = [np.bincount(one.places(values), minlength=len(one.codes) + 1) for one in categories]
    return {"counts": np.concatenate(counts)}


def _measure_gaps(columns: Array, slab: Slab) -> Sums:
    return {"counts": np.isnan(slab.array).sum(axis=0)[columns]}
