"""A training set in its cells: the scanner with which a block meets only the rows that it can use."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tileknn.pipeline.cells.forecast import Forecast, partition_of
from tileknn.pipeline.cells.grouped_rows import GroupedRows
from tileknn.pipeline.cells.prospect import skipping_work
from tileknn.pipeline.kernels.cells.cell_scan import Cells, CellScan
from tileknn.pipeline.kernels.cells.partition import Partition
from tileknn.pipeline.kernels.finds import Finds
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.search.plan import Work
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, MemoryRows, Rows
from tileknn.storage.workspace.checkpoints import Range

_BY_ROW = ("rows", "origins")


@dataclass(frozen=True)
class CellScanner:
    """A span is a range of the grouped rows."""

    grouped: GroupedRows
    cells: Cells
    forecast: Forecast
    metric: Metric
    k: int

    def sized(self, work: Work) -> Work:
        return skipping_work(work, self.forecast, self.grouped.view(self.metric), self.k)

    @property
    def partition(self) -> Partition:
        return self.cells.partition

    def scan(self, training: View, finds: Finds, groups: Array | None, span: Range, slab_rows: int) -> None:
        def read(batches: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
            return (
                (one.array, finds.tagger.tagged(one.numbers, one.groups))
                for one in self.grouped.read(batches)
            )

        CellScan(finds, self.cells, read, slab_rows).search(*span)

    def model_arrays(self) -> dict[str, Rows]:
        small = self.cells.partition.arrays() | {"starts": self.cells.starts, "bounds": self.cells.bounds}
        small["forecast"] = np.array([self.forecast.share, self.forecast.dimension])
        arrays: dict[str, Rows] = {name: MemoryRows(values) for name, values in small.items()}
        return arrays | {"rows": self.grouped.rows, "origins": self.grouped.origins}

    @staticmethod
    def of_model(
        arrays: Mapping[str, Rows], forecast: Forecast, name: str, metric: Metric, k: int
    ) -> "CellScanner":
        small = {key: rows.read(0, rows.shape[0]) for key, rows in arrays.items() if key not in _BY_ROW}
        cells = Cells(partition_of(small), small["starts"], small["bounds"], forecast.for_trees)
        return CellScanner(GroupedRows(name, arrays["rows"], arrays["origins"]), cells, forecast, metric, k)
