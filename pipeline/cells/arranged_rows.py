"""Rows that are stored cell after cell, as a search sees them: usable, encoded and transformed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tileknn.errors import DamagedChunkError
from tileknn.pipeline.kernels.cells.checks import check_words
from tileknn.pipeline.kernels.cells.visits import spelled_out
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.sampling import NumberedRows
from tileknn.pipeline.view import View
from tileknn.storage.layout import Layout
from tileknn.storage.prefetch import map_ahead_if_waiting
from tileknn.storage.rows import Array, Rows, RunRows, SomeColumns, runs_of, take
from tileknn.storage.store.dataset import Dataset

_NUMBER, _CHECK, _GROUP = range(3)
_MASK_ROWS = 2**18


@dataclass(frozen=True)
class ArrangedRows:
    """The rows, and where each came from. Within a cell they keep their order."""

    name: str
    rows: Rows
    origins: Rows  # Each row's number before it was arranged, its check word, and perhaps its group.
    masked: View | None = None  # Their view, if it has a mask that they were not put through.

    @staticmethod
    def of_model(arrays: Mapping[str, Rows], view: View) -> "ArrangedRows":
        """The rows that a model has arranged, to be searched through this view of it."""
        masked = None if view.mask is None else view
        return ArrangedRows(view.dataset.name, arrays["rows"], arrays["origins"], masked)

    def __len__(self) -> int:
        return self.rows.shape[0]

    def view(self, metric: Metric) -> View:
        layout = Layout(self.rows.shape[1], self.rows.dtype)
        groups = SomeColumns(self.origins, _GROUP) if self.origins.shape[1] > _GROUP else None
        return View(Dataset(self.name, layout, self.rows), metric, skip_bad_rows=False, groups=groups)

    def numbers(self, start: int, stop: int) -> Array:
        return self.origins.read(start, stop)[:, _NUMBER]

    def passes(self, numbers: Array) -> Array:
        """Whether each of these rows, given by its number, is one that the mask passes."""
        if self.masked is None:
            return np.ones(len(numbers), bool)
        passes, parts = np.empty(len(numbers), bool), numbers // _MASK_ROWS
        for part in np.unique(parts).tolist():
            own, start = parts == part, part * _MASK_ROWS
            positions = self.masked.positions(start, min(start + _MASK_ROWS, len(self.masked.dataset)))
            passes[own] = np.isin(numbers[own], positions, kind="table")
        return passes

    def narrowed(self, batches: Iterable[Array]) -> Iterator[Array]:
        """The batches of runs without the rows that the mask does not pass."""
        for runs in batches:
            if self.masked is None:
                yield runs
            elif (passes := self.passes(take(self.origins, places := spelled_out(runs))[:, _NUMBER])).any():
                yield runs_of(places[passes])

    def read(self, batches: Iterable[Array]) -> Iterator[NumberedRows]:
        """Read each batch, an array of (start, stop), as those rows one after another."""
        return map_ahead_if_waiting(self._read, batches)

    def _read(self, runs: Array) -> NumberedRows:
        assert isinstance(self.rows, RunRows) and isinstance(self.origins, RunRows)
        gaps = runs[1:, 0] != runs[:-1, 1]
        runs = np.stack([runs[np.append(True, gaps), 0], runs[np.append(gaps, True), 1]], axis=1)
        rows, origins = self.rows.read_runs(runs), self.origins.read_runs(runs)
        numbers, groups = (
            origins[:, _NUMBER].copy(),
            origins[:, _GROUP] if origins.shape[1] > _GROUP else None,
        )
        found = NumberedRows(rows, numbers, groups)
        if not np.array_equal(_check_words(found, runs), origins[:, _CHECK]):
            raise DamagedChunkError(
                f"The cells of {self.name} fail their check. If that is a model, restore it from a copy or "
                "fit it again. If not, run the same command again."
            )
        return found


def origins_of(rows: NumberedRows, start: int) -> Array:
    """The `origins` of rows that are stored from `start` on."""
    checks = _check_words(rows, np.array([[start, start + len(rows.numbers)]]))
    return np.column_stack([rows.numbers, checks, *([] if rows.groups is None else [rows.groups])])


def _check_words(rows: NumberedRows, runs: Array) -> Array:
    return check_words(rows.array, rows.numbers if rows.groups is None else rows.numbers + rows.groups, runs)
