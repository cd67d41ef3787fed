"""A search within each query's own group. Its cells are bundles of whole groups, and need no bounds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tileknn.pipeline.query_rows import scramble
from tileknn.pipeline.sampling import NumberedRows
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array
from tileknn.storage.workspace.checkpoints import Range

if TYPE_CHECKING:
    from tileknn.pipeline.cells.grouped_rows import GroupedRows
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
    """The scanner with which a query meets only its group. Of grouped rows it reads only its bundles."""

    partition: Bundles
    grouped: "GroupedRows | None" = None
    starts: Array | None = None  # Each bundle's first row, and the number of rows.

    def scan(self, training: View, finds: "Finds", groups: Array | None, span: Range, slab_rows: int) -> None:
        from tileknn.pipeline.kernels.cells.own_group import OwnGroupScan

        assert groups is not None
        scan = OwnGroupScan(finds, groups)
        for rows in self._read(training, groups, span, slab_rows):
            assert rows.groups is not None
            scan.add(rows.values, rows.numbers, rows.groups)

    def _read(self, training: View, groups: Array, span: Range, slab_rows: int) -> Iterator[NumberedRows]:
        from tileknn.pipeline.kernels.cells.visits import in_batches

        if self.grouped is None or self.starts is None:
            slabs = training.slabs(*span, slab_rows)
            return (NumberedRows(one.values, one.usable_rows, training.groups_of(one)) for one in slabs)
        runs = self.starts[np.unique(self.partition.homes(groups))[:, None] + np.arange(2)]
        return self.grouped.read(in_batches(runs.clip(*span), slab_rows))
