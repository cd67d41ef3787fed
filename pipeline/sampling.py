"""The usable rows of a view a stretch at a time, and a sample that is spread over all of them."""

from dataclasses import dataclass, replace
from functools import partial as bind
from typing import NamedTuple

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.query_rows import QueryRows
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.shuffle.costs import SIZES
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, MemoryRows, RunRows, power_of_two_below, ranges, runs_of, take
from tileknn.storage.sparse_matrix import Matrix, stack
from tileknn.storage.sparse_rows import feature_row_bytes, held_in_memory, take_features
from tileknn.storage.workspace.checkpoints import Range

_FEWEST_STRETCHES = 8
# Of others' arrays a quick sample reads only so many runs, so that a job which it does not help loses little.
_WINDOWS, _WINDOW_BYTES = 16, 2**21


class NumberedRows(NamedTuple):
    """Usable rows, with their numbers and, if their view has any, their groups."""

    values: Matrix
    numbers: Array
    groups: Array | None

    @property
    def array(self) -> Array:
        """The rows as an array, where they are not sparse."""
        assert isinstance(self.values, np.ndarray)
        return self.values


@dataclass(frozen=True)
class RowSource:
    """The rows of a view, numbered as in their dataset, or some queries, numbered by their positions."""

    view: View
    query_rows: QueryRows | None = None

    def __len__(self) -> int:
        return len(self.view.dataset if self.query_rows is None else self.query_rows)

    def stretches(self) -> list[Range]:
        fits = SIZES.piece_bytes // (self.view.searched_row_bytes + 32)
        step = power_of_two_below(min(fits, max(len(self) // _FEWEST_STRETCHES, 2**12)))
        return [Range(*stretch) for stretch in ranges(0, len(self), step)]

    def read(self, stretch: Range, only: Array | None = None) -> NumberedRows:
        """The usable rows of a stretch, or `only` those of these ascending numbers."""
        view = self.view
        if self.query_rows is None:
            rows = numbers = view.positions(*stretch)
        else:
            rows, numbers = self.query_rows.rows(stretch), np.arange(*stretch)
        if only is not None:
            wanted = np.isin(numbers, only, kind="table")
            rows, numbers = rows[wanted], numbers[wanted]
        slab = view.gather(rows, power_of_two_below(2**23 // view.row_bytes))
        return NumberedRows(slab.values, numbers[slab.status == 0], view.groups_of(slab))

    def sample(self, engine: Engine, size: int) -> NumberedRows:
        """Up to so many usable rows from all over, read in one pass. There must be a row, usable or not."""
        wanted, stretches = spread_sample(len(self), size), self.stretches()
        engine.observer.begin("sampling", len(self))
        tasks = (bind(self.read, one, wanted[slice(*np.searchsorted(wanted, one))]) for one in stretches)
        task_bytes = SIZES.piece_bytes + self.view.fixed_bytes + 2**23
        parts = engine.map(tasks, task_bytes, (one.rows for one in stretches))
        values, numbers, groups = zip(*parts, strict=True)
        return NumberedRows(
            stack(values), np.concatenate(numbers), None if groups[0] is None else np.concatenate(groups)
        )


def rows_at(view: View, positions: Array) -> View:
    """The rows at these positions, in memory, with bad ones skipped. Rows that can be read alone are read
    without their chunks' checksums, so they serve only for advice and for plans."""
    dataset, features = view.dataset, view.dataset.features
    rows: Matrix
    if not isinstance(features, MemoryRows) and isinstance(features, RunRows) and len(positions):
        rows = features.read_runs(runs_of(positions)).astype(features.dtype, copy=False)
    else:
        rows = take_features(features, positions)
    status = {
        name: MemoryRows(take(one, positions)) for name, one in dataset.columns.items() if name == "status"
    }
    few = replace(dataset, features=held_in_memory(rows), columns=status)
    groups = view.groups and MemoryRows(take(view.groups, positions))
    return replace(view, dataset=few, mask=None, skip_bad_rows=True, groups=groups)


def quick_sample(view: View, query_rows: QueryRows | None, size: int) -> View:
    """About so many rows of the view, or of these queries, in memory, without a pass over all of them."""
    pick = _spread_positions if isinstance(view.dataset.features, RunRows) else _window_positions
    return rows_at(view, pick(view, query_rows, size))


def _spread_positions(view: View, query_rows: QueryRows | None, size: int) -> Array:
    if query_rows is not None:
        places = spread_sample(len(query_rows), size).tolist()
        return np.concatenate([query_rows.rows(Range(place, place + 1)) for place in places])
    positions = spread_sample(len(view.dataset), size)
    return positions if view.mask is None else positions[view.mask.holds(take(view.mask.folds, positions))]


def _window_positions(view: View, query_rows: QueryRows | None, size: int) -> Array:
    count = len(view.dataset if query_rows is None else query_rows)
    windows, features = min(_WINDOWS, count), view.dataset.features
    length = min(count // windows, max(size // windows * 2, _WINDOW_BYTES // feature_row_bytes(features)))
    found = []
    for start in (np.arange(windows) * count // windows).tolist():
        window = Range(start, start + length)
        rows = view.positions(*window) if query_rows is None else query_rows.rows(window)
        found.append(rows[spread_sample(len(rows), -(-size // windows))])
    return np.concatenate(found)
