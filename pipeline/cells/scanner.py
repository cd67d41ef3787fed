"""A training set in its cells: the scanner with which a block meets only the rows that it can use."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tileknn.pipeline.cells.arranged_rows import ArrangedRows
from tileknn.pipeline.cells.arranging import arrange, fitted_partition
from tileknn.pipeline.cells.forecast import Forecast, model_forecast, partition_of
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.kernels.cells.cell_scan import Cells, CellScan
from tileknn.pipeline.kernels.cells.partition import Partition
from tileknn.pipeline.kernels.finds import Finds
from tileknn.pipeline.sampling import RowSource
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, MemoryRows, Rows
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder

_BY_ROW = ("rows", "origins")


@dataclass(frozen=True)
class CellScanner:
    """The scanner of rows in boxes or around centers. Its spans are ranges of the arranged rows."""

    arranged: ArrangedRows
    cells: Cells
    forecast: Forecast

    @property
    def partition(self) -> Partition:
        return self.cells.partition

    def scan(self, training: View, finds: Finds, groups: Array | None, span: Range, slab_rows: int) -> None:
        def read(batches: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
            for one in self.arranged.read(batches):
                numbers = finds.tagger.tagged(one.numbers, one.groups)
                if self.arranged.masked is not None:
                    numbers = np.where(self.arranged.passes(one.numbers), numbers, -1)
                yield one.array, numbers

        CellScan(finds, self.cells, read, slab_rows).search(*span)

    def model_arrays(self) -> dict[str, Rows]:
        small = self.cells.partition.arrays() | {"starts": self.cells.starts, "bounds": self.cells.bounds}
        small["forecast"] = np.array([self.forecast.share, self.forecast.dimension])
        arrays: dict[str, Rows] = {name: MemoryRows(values) for name, values in small.items()}
        return arrays | {"rows": self.arranged.rows, "origins": self.arranged.origins}

    @staticmethod
    def of_model(arrays: Mapping[str, Rows], view: View) -> "CellScanner":
        small = {key: rows.read(0, rows.shape[0]) for key, rows in arrays.items() if key not in _BY_ROW}
        forecast = model_forecast(arrays)
        cells = Cells(partition_of(small), small["starts"], small["bounds"], forecast.for_trees)
        return CellScanner(ArrangedRows.of_model(arrays, view), cells, forecast)

    @staticmethod
    def arranged_anew(
        engine: Engine, view: View, forecast: Forecast, folder: Folder, target: Folder
    ) -> "CellScanner | None":
        """Arrange the rows in `target`, and give their scanner. None if a sample has no usable row."""
        if (partition := fitted_partition(engine, view, forecast, folder)) is None:
            return None
        rows, starts, bounds = arrange(engine, RowSource(view), partition, folder, target)
        return CellScanner(rows, Cells(partition, starts, bounds, forecast.for_trees), forecast)
