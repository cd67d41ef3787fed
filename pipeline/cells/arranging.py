"""The passes that put rows into cells, out of core and as tasks. Each takes up what an earlier run has left.

    sample → fit the partition → each row's home, counted → rows sent to their places → written and measured

The outcome depends on the rows alone, so that a model has the same bytes under any plan.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial as bind
from typing import Any, NamedTuple

import numpy as np

from tileknn.pipeline.cells.arranged_rows import ArrangedRows, origins_of
from tileknn.pipeline.cells.forecast import Forecast, fit_partition, partition_of, sample_rows
from tileknn.pipeline.cells.same_group import Bundles
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.kernels.cells.partition import Partition, points_of
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.sampling import NumberedRows, RowSource
from tileknn.pipeline.shuffle.buckets import Bucket, Shuffle
from tileknn.pipeline.shuffle.costs import SIZES, arranged_row_bytes, arranging_bytes
from tileknn.pipeline.view import View
from tileknn.storage.prefetch import map_ahead_if_waiting
from tileknn.storage.rows import Array, WritableRows, are_written, ranges
from tileknn.storage.store.model import BUNDLE_PREFIX, CELL_PREFIX
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder, saved_arrays
from tileknn.storage.workspace.spill import Batch, RecordType

_INTEGER = np.dtype(np.int64)
_POINT_VALUES = 2**18  # Rows become points, in float64, this many values at a time.
_BUCKET_CHUNKS = 4
_FEWEST_STRETCHES = 8


def _as_points(rows: Array, metric: Metric) -> Iterator[Array]:
    step = max(1, _POINT_VALUES // rows.shape[1])
    return (points_of(rows[start : start + step], metric) for start in range(0, len(rows), step))


def fitted_partition(engine: Engine, view: View, forecast: Forecast, folder: Folder) -> Partition | None:
    """The partition that is fitted to a sample of the rows, or None if that has no usable one."""

    def fit() -> dict[str, Array]:
        if not len(sample := RowSource(view).sample(engine, sample_rows(forecast, view.width)).array):
            return {}
        return fit_partition(forecast.kind, points_of(sample, view.metric), forecast.cells).arrays()

    return partition_of(arrays) if (arrays := saved_arrays(folder, "partition", fit)) else None


class Arranged(NamedTuple):
    """The outcome of arranging: the rows cell after cell, and each cell's range and bounds."""

    rows: ArrangedRows
    starts: Array  # Each cell's first row, and the number of rows.
    bounds: Array  # Empty for queries and for bundles, which need none.


@dataclass(frozen=True)
class _Homes:
    """Each row's cell, and how many rows each stretch has in each cell."""

    source: RowSource
    partition: Partition | Bundles
    homes: WritableRows
    counts: WritableRows

    def counted(self, number: int) -> Array:
        return self.counts.read(number, number + 1).ravel()

    def count(self, number: int, stretch: Range) -> Array:
        if self.homes.stored_digest(*stretch) and self.counts.stored_digest(number, number + 1):
            return self.counted(number)
        rows, homes = self.source.read(stretch), np.zeros(stretch.rows, self.homes.dtype)
        if found := len(rows.numbers):
            homes[:found] = self._homes_of(rows)
        counts = np.bincount(homes[:found], minlength=self.partition.count).astype(self.counts.dtype)
        self.homes.write(stretch.start, homes)
        self.counts.write(number, counts[None])
        return counts

    def _homes_of(self, rows: NumberedRows) -> Array:
        if isinstance(self.partition, Bundles):
            return self.partition.homes(rows.groups)
        batches = _as_points(rows.array, self.source.view.metric)
        return np.concatenate([self.partition.homes(points) for points in batches])

    def placed(self, records: RecordType, stretch: Range, next_places: Array) -> Iterator[Batch]:
        """The stretch's rows, keyed by their places. `next_places` has each cell's first that is free."""
        rows, numbers, groups = self.source.read(stretch)
        homes = self.homes.read(*stretch)[: len(rows)]
        counts, places = np.bincount(homes, minlength=len(next_places)), np.empty(len(rows), np.int64)
        shifts = np.repeat(next_places - (counts.cumsum() - counts), counts)
        places[np.argsort(homes, kind="stable")] = shifts + np.arange(len(rows))
        yield records.batch(places, row=rows, number=numbers, **({} if groups is None else {"group": groups}))


@dataclass(frozen=True)
class _Writer:
    """Writes the buckets, and takes each cell's bounds from the very rows that are stored in it."""

    rows: WritableRows
    origins: WritableRows
    starts: Array
    metric: Metric
    bounded_by: Partition | None

    @staticmethod
    def into(
        folder: Folder, view: View, starts: Array, bounded_by: Partition | None, prefix: str
    ) -> "_Writer":
        count, fits = int(starts[-1]), SIZES.piece_bytes // _BUCKET_CHUNKS // arranged_row_bytes(view)
        chunk_rows = max(1, min(count, fits))
        rows = folder.array(f"{prefix}rows", (count, view.width), view.dtype, chunk_rows)
        origins = folder.array(
            f"{prefix}origins", (count, 2 + (view.groups is not None)), _INTEGER, chunk_rows
        )
        return _Writer(rows, origins, starts, view.metric, bounded_by)

    @property
    def bucket_rows(self) -> int:
        chunks = math.ceil(self.rows.shape[0] / self.rows.chunk_rows)
        return self.rows.chunk_rows * max(1, min(_BUCKET_CHUNKS, chunks // _FEWEST_STRETCHES))

    def has(self, start: int, stop: int) -> bool:
        return are_written([self.rows, self.origins], start, stop)

    def write(self, bucket: Bucket) -> dict[int, Array]:
        """Write the bucket's rows, and return their bounds by cell."""
        start, stop = bucket.keys
        if self.has(start, stop):
            rows = self.rows.read(start, stop)
        else:
            batch, records = bucket.whole(), bucket.spill.records
            rows = records.column(batch, "row")
            self.rows.write(start, rows)
            groups = records.column(batch, "group") if "group" in records.columns else None
            self.origins.write(
                start, origins_of(NumberedRows(rows, records.column(batch, "number"), groups), start)
            )
        if (partition := self.bounded_by) is None:
            return {}
        edges, bounds = self.starts.clip(start, stop) - start, {}
        for cell in np.flatnonzero(np.diff(edges)).tolist():
            batches = _as_points(rows[edges[cell] : edges[cell + 1]], self.metric)
            bounds[cell] = np.minimum.reduce([partition.bounds(points, cell) for points in batches])
        return bounds


def arrange(
    engine: Engine, source: RowSource, partition: Partition | Bundles, folder: Folder, target: Folder
) -> Arranged:
    """Put the rows into their cells. The arrays go to `target`, and the working files to `folder`."""
    view, name = source.view, source.view.dataset.name
    bounded_by = None if source.query_rows is not None or isinstance(partition, Bundles) else partition
    prefix = BUNDLE_PREFIX if isinstance(partition, Bundles) else CELL_PREFIX
    if (saved := folder.load_arrays("arranged")) is not None:
        writer = _Writer.into(target, view, saved["starts"], bounded_by, prefix)
        written = ranges(0, writer.rows.shape[0], writer.bucket_rows)
        if all(list(engine.map((bind(writer.has, *one) for one in written), arranging_bytes(view)))):
            return Arranged(ArrangedRows(name, writer.rows, writer.origins), saved["starts"], saved["bounds"])
    stage, passes = "arranging" if source.query_rows is None else "arranging queries", folder / "passes"
    engine.observer.begin(stage, len(source))
    homes, starts = _count(engine, source, partition, passes)
    writer = _Writer.into(target, view, starts, bounded_by, prefix)
    bounds: dict[int, Array] = {}
    buckets = _place(engine, homes, starts, writer.bucket_rows, passes / "rows") if starts[-1] else []
    for measured in engine.map((bind(writer.write, bucket) for bucket in buckets), arranging_bytes(view)):
        bounds |= {cell: np.minimum(one, bounds.get(cell, one)) for cell, one in measured.items()}
        engine.observer.advance(len(source) / 3 / len(buckets))
    table = _table(bounds, partition.count)
    folder.save_arrays("arranged", {"starts": starts, "bounds": table})
    engine.clear(passes)
    return Arranged(ArrangedRows(name, writer.rows, writer.origins), starts, table)


def _table(bounds: Mapping[int, Array], cells: int) -> Array:
    """All cells' bounds as one array. Those of an empty cell are infinite."""
    table = np.full((cells, len(next(iter(bounds.values()), ()))), np.inf)
    for cell, one in bounds.items():
        table[cell] = one
    return table


def _count(
    engine: Engine, source: RowSource, partition: Partition | Bundles, folder: Folder
) -> tuple[_Homes, Array]:
    stretches = source.stretches()
    homes = _Homes(
        source,
        partition,
        folder.array("homes", (len(source),), np.dtype(np.uint16), stretches[0].rows),
        folder.array("counts", (len(stretches), partition.count), np.dtype(np.int32), 1),
    )
    tasks = (bind(homes.count, *one) for one in enumerate(stretches))
    counts = engine.map(tasks, arranging_bytes(source.view), (one.rows / 3 for one in stretches))
    return homes, np.append(0, np.cumsum(sum(counts, np.zeros(partition.count, np.int64))))


def _place(engine: Engine, homes: _Homes, starts: Array, bucket_rows: int, folder: Folder) -> list[Bucket]:
    view, stretches = homes.source.view, homes.source.stretches()
    beside = dict.fromkeys(["number", "group"][: 1 + (view.groups is not None)], ((), _INTEGER))
    records = RecordType({"row": ((view.width,), view.dtype), **beside})
    rows = Shuffle.into(engine, folder, records, int(starts[-1]), bucket_rows)

    def tasks() -> Iterator[Any]:
        # The counts are read again, since all of them together grow with the rows.
        next_places, counted = starts[:-1], map_ahead_if_waiting(homes.counted, range(len(stretches)), 8)
        for stretch, counts in zip(stretches, counted, strict=True):
            yield rows.task(str(stretch.start), bind(homes.placed, records, stretch, next_places))
            next_places = next_places + counts

    return rows.run(tasks(), arranging_bytes(view), (one.rows / 3 for one in stretches))
