"""Lets each query meet only the rows of its own group."""

from typing import TYPE_CHECKING

import numpy as np

from tileknn.pipeline.kernels.cells.visits import Visits, end_to_end, spelled_out, visit
from tileknn.pipeline.kernels.finds import Finds
from tileknn.pipeline.kernels.rows import Integers

if TYPE_CHECKING:
    from tileknn.storage.sparse_matrix import Matrix


class OwnGroupScan:
    """Searches each slab within groups, at the cost of their own pairs and of a sort."""

    def __init__(self, finds: Finds, query_groups: Integers) -> None:
        self._finds, self._order = finds, np.argsort(query_groups, kind="stable")
        self._groups, sizes = np.unique(query_groups, return_counts=True)
        self._asking = end_to_end(sizes)

    def add(self, rows: "Matrix", numbers: Integers, groups: Integers) -> None:
        order = np.argsort(groups, kind="stable")
        ascending = groups[order]
        runs = np.column_stack(
            [ascending.searchsorted(self._groups), ascending.searchsorted(self._groups, "right")]
        )
        sizes, wanted = runs[:, 1] - runs[:, 0], order[spelled_out(runs)]
        visits = Visits(end_to_end(sizes[sizes > 0]), self._asking[sizes > 0], self._order)
        visit(self._finds, visits, rows.take(wanted, axis=0), numbers[wanted], 0)
