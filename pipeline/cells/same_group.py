"""A search within each query's own group. Its cells are bundles of whole groups, and need no bounds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tileknn.pipeline.sampling import NumberedRows
from tileknn.pipeline.scrambling import scramble
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows
from tileknn.storage.workspace.checkpoints import Range

if TYPE_CHECKING:
    from tileknn.pipeline.cells.arranged_rows import ArrangedRows
    from tileknn.pipeline.kernels.finds import Finds


@dataclass(frozen=True)
class Bundles:
    """Gives each group one of so many cells."""

    count: int

    def homes(self, groups: Array | None) -> Array:
        assert groups is not None
        return (scramble(groups, 0) % np.uint64(self.count)).astype(np.int64)


@dataclass(frozen=True)
class SameGroup:
    """The scanner with which a query meets only its group. Of arranged rows it reads only its bundles."""

    partition: Bundles
    arranged: "ArrangedRows | None" = None
    starts: Array | None = None  # Each bundle's first row, and the number of rows.

    @staticmethod
    def of_model(arrays: Mapping[str, Rows], view: View) -> "SameGroup":
        from tileknn.pipeline.cells.arranged_rows import ArrangedRows

        starts = arrays["starts"].read(0, arrays["starts"].shape[0])
        return SameGroup(Bundles(len(starts) - 1), ArrangedRows.of_model(arrays, view), starts)

    def scan(self, training: View, finds: "Finds", groups: Array | None, span: Range, slab_rows: int) -> None:
        from tileknn.pipeline.kernels.cells.visits import in_batches, visit_own_groups

        assert groups is not None
        slabs: Iterator[NumberedRows]
        if self.arranged is None or self.starts is None:
            stored = training.slabs(*span, slab_rows)
            slabs = (NumberedRows(one.values, one.usable_rows, training.groups_of(one)) for one in stored)
        else:
            runs = self.starts[np.unique(self.partition.homes(groups))[:, None] + np.arange(2)]
            slabs = self.arranged.read(self.arranged.narrowed(in_batches(runs.clip(*span), slab_rows)))
        visit_own_groups(finds, groups, slabs)
