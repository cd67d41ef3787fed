"""The time and the disk that a search takes with cells and without, and so whether they are made.

The times are rough nanoseconds of one core. They depend on no CPU, and never change an answer.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tileknn.pipeline.cells.forecast import FEWEST_CELLS, Forecast, Kind, cell_counts, trial_rows
from tileknn.pipeline.kernels.cells import LEAST_PAIRS, PAIRS_A_QUERY
from tileknn.pipeline.kernels.costs import PROJECTED_WIDTHS, costs, filter_bound, fits_projection
from tileknn.pipeline.search.plan import Capacity, ChosenSizes, Work, column_bytes, make_plan, work_of
from tileknn.pipeline.shuffle.costs import (
    SIZES,
    direct_nanoseconds,
    join_bytes,
    joining_bytes,
    value_bytes,
    worth_joining,
)
from tileknn.pipeline.view import View

# Fewer queries are searched in their own order, since they make few blocks anyway.
MOST_UNGROUPED_QUERIES = 2**15
# A model with fewer rows is read in a moment.
FEWEST_MODEL_ROWS = 2**17
_MOST_MODEL_SHARE = 0.25
_MARGIN = 1.25  # By which cells must win, since they also take disk.
_TRIAL_SHARE = 0.04  # Of a search, that a trial may cost.
_SETUP_NANOSECONDS = 2e8
_LARGEST_BLOCK, _SMALLEST_BLOCK, _BLOCK_SECONDS = 2**17, 2**12, 1.0
_TREE_SLAB_ROWS, _TREE_ROW_NANOSECONDS = 2**20, 60
_FILTERED_GROUP = 200  # A filter's start costs each query about as much as so many true distances.
SEARCH_CHUNK_ROWS = 2**10  # Of grouped queries.

Trial = Callable[[Mapping[Kind, int]], list[Forecast]]


def grouped_row_bytes(view: View) -> int:
    """With its origin."""
    return view.searched_row_bytes + 16 + 8 * (view.groups is not None)


def grouping_bytes(view: View) -> int:
    """What a task needs."""
    return SIZES.task_bytes + view.fixed_bytes + 2**23


def _center_nanoseconds(width: int) -> float:
    return 0.5 + 0.04 * width


def query_nanoseconds(forecast: Forecast, training: View, k: int) -> float:
    """Of one query's search in the cells."""
    rows, width = len(training.dataset), training.width
    if forecast.for_trees:
        return 1.5 * _tree_nanoseconds(forecast, training, k)
    pair = 1e9 * costs(max(width, 16), training.dtype, training.dtype, training.metric, k).pair_seconds
    finding = 2 * forecast.cells * _center_nanoseconds(width) if forecast.kind == "centers" else 100 * width
    return finding + 300 * k + forecast.share * (1.3 * rows * pair + forecast.cells * (100 + 10 * k))


def _tree_nanoseconds(forecast: Forecast, training: View, k: int) -> float:
    return float(
        (10 + k) * (4 * 1.75**forecast.dimension + training.width) * training.metric.cost.tree_factor
    )


def _projected(pair_seconds: float, view: View, k: int) -> float:
    """A pair's seconds in a scan of all rows. Wide rows that fall into cells are correlated, so that scan
    gets a projection. The scan of a cell is too short to fit one."""
    bound = filter_bound(view.width, view.metric)
    if bound is None or not fits_projection(view.width, bound):
        return pair_seconds
    return min(pair_seconds, costs(PROJECTED_WIDTHS[-1], view.dtype, view.dtype, view.metric, k).pair_seconds)


def _block_rows(query_seconds: float) -> int:
    return min(max(int(_BLOCK_SECONDS / query_seconds), _SMALLEST_BLOCK), _LARGEST_BLOCK)


def skipping_work(work: Work, forecast: Forecast, training: View, k: int) -> Work:
    """Given that of meeting every one of the grouped rows."""
    seconds, width = 1e-9 * query_nanoseconds(forecast, training, k), training.width
    is_grouped = work.queries > MOST_UNGROUPED_QUERIES
    read_share = min(1, forecast.share * (1 if is_grouped else work.queries))
    bounds_bytes = (
        8 * forecast.cells * (forecast.cells + width if forecast.kind == "centers" else 4 * width + 10)
    )
    return replace(
        work,
        query_bytes=work.query_bytes + 24 * width + 32 * (k + PAIRS_A_QUERY) + 64,
        training_bytes=work.training_bytes + 96,
        fixed_bytes=work.fixed_bytes + 32 * LEAST_PAIRS + 4 * bounds_bytes,
        stored_row_bytes=math.ceil(read_share * grouped_row_bytes(training)),
        costs=replace(work.costs, pair_seconds=seconds / work.training_rows, split_training=False),
        skipping_block_rows=_block_rows(seconds),
    )


def tree_work(work: Work, forecast: Forecast, training: View, k: int) -> Work:
    """Without cells, for rows that a sample has shown to suit a tree. Each block builds its own, so blocks
    and slabs are large."""
    slab_rows, query = min(work.training_rows, _TREE_SLAB_ROWS), _tree_nanoseconds(forecast, training, k)
    is_long = work.training_rows * _TREE_ROW_NANOSECONDS > work.queries * query
    sizes = {"block_rows": _TREE_SLAB_ROWS // 2, "slab_rows": _TREE_SLAB_ROWS}
    pair_seconds = min(work.costs.pair_seconds, 1e-9 * query / slab_rows)
    return replace(
        work, costs=replace(work.costs, **sizes, pair_seconds=pair_seconds, split_training=is_long)
    )


def own_group_work(work: Work, forecast: Forecast, *, is_grouped: bool) -> Work:
    """Given that of meeting every row. Unless they are grouped, each block reads them all."""
    seconds = 1e-9 * _own_group_nanoseconds(work, forecast, is_grouped=is_grouped)
    is_sorted = is_grouped and work.queries > MOST_UNGROUPED_QUERIES
    read_share = min(1, (forecast.share + 1 / forecast.cells) * (1 if is_sorted else work.queries))
    return replace(
        work,
        query_bytes=work.query_bytes + work.stored_row_bytes + 64,
        training_bytes=work.training_bytes + 2 * work.stored_row_bytes + 64,
        stored_row_bytes=math.ceil(read_share * work.stored_row_bytes)
        if is_grouped
        else work.stored_row_bytes,
        costs=replace(work.costs, pair_seconds=seconds / work.training_rows, split_training=False),
        skipping_block_rows=_block_rows(seconds),
    )


def _own_group_nanoseconds(work: Work, forecast: Forecast, *, is_grouped: bool) -> float:
    """Of one query. A group that is scattered over the slabs is met in bits too small for a filter."""
    met, plain = forecast.share * work.training_rows, 2 + 0.1 * forecast.dimension
    bit = min(met, forecast.share * work.costs.slab_rows) if not is_grouped else met
    return 500 + met * min(plain, 1e9 * work.costs.pair_seconds + plain * _FILTERED_GROUP / max(bit, 1))


@dataclass(frozen=True)
class Prospect:
    """A search before it has begun. Its views may be sketches."""

    queries: View
    training: View
    k: int  # With a query itself, where that is among the rows.
    work: Work  # Without cells.
    result_row_bytes: int  # What its sink needs for a row.
    is_self_search: bool  # The queries are all the training rows, and so need no grouping of their own.
    roles: Sequence[str] = ()  # The training set's columns that are looked up for each neighbor.

    @property
    def groups_queries(self) -> bool:
        return self.work.queries > MOST_UNGROUPED_QUERIES

    @functools.cached_property
    def bucket_rows(self) -> int:
        """The queries whose answers one task puts back in order."""
        values = sum(value_bytes(self.training.dataset, role) for role in self.roles)
        fits = SIZES.piece_bytes // (8 + self.k * (16 + values))
        return self.work.chunk_rows * max(1, min(fits, self.work.queries // 8) // self.work.chunk_rows)

    def writing_bytes(self, rows: int) -> int:
        """What that task needs, to write so many rows at a time."""
        held = 3 * SIZES.piece_bytes + self.queries.fixed_bytes
        return held + column_bytes(self.queries.dataset, self.training.dataset) + rows * self.result_row_bytes

    def writing_rows(self, capacity: Capacity) -> int:
        chunk_rows = self.work.chunk_rows
        spare = capacity.share(self.writing_bytes(chunk_rows))[1] - self.writing_bytes(0)
        return min(self.bucket_rows, spare // self.result_row_bytes // chunk_rows * chunk_rows)

    def joined_roles(self, capacity: Capacity) -> list[str]:
        """Those that are looked up for all blocks at once."""
        blocks = math.ceil(self.work.queries / self.writing_rows(capacity))
        return worth_joining(self.training.dataset, self.roles, blocks, self.work.queries * self.k)

    def disk_bytes(self, capacity: Capacity, *, from_model: bool) -> int:
        """The most that is kept at once, beside the result."""
        rows = 0 if from_model else len(self.training.dataset) * grouped_row_bytes(self.training)
        if not self.groups_queries:
            return rows + SIZES.disk_bytes(rows)
        count = self.work.queries
        queries = 0 if self.is_self_search else count * grouped_row_bytes(self.queries)
        joins = (
            join_bytes(self.training.dataset, role, count * self.k) for role in self.joined_roles(capacity)
        )
        answers = SIZES.disk_bytes(count * (8 + 16 * self.k)) + sum(joins)
        return rows + max(SIZES.disk_bytes(rows), queries + max(SIZES.disk_bytes(queries), answers))

    def skipping_work(self, forecast: Forecast) -> Work:
        work = self.work
        if self.groups_queries:
            work = work_of(self.queries, work.queries, self.training, self.k, SEARCH_CHUNK_ROWS, 64 * self.k)
        if forecast.kind == "bundles":
            return own_group_work(work, forecast, is_grouped=True)
        return skipping_work(work, forecast, self.training, self.k)

    def fits(self, forecast: Forecast, capacity: Capacity, *, from_model: bool, in_memory: bool) -> bool:
        """Whether the ceiling has room for it. If not, the search does without cells."""
        needs = [
            self.skipping_work(forecast).least_task_bytes,
            (not from_model) * grouping_bytes(self.training),
        ]
        if self.groups_queries:
            needs += [grouping_bytes(self.queries), self.writing_bytes(self.work.chunk_rows)]
            needs.append(joining_bytes(self.training.dataset, self.roles))
        if not capacity.has_room(max(needs)):
            return False
        held = self.disk_bytes(capacity, from_model=from_model) * in_memory
        return replace(capacity, held_bytes=capacity.held_bytes + 3 * held // 2).has_room(max(needs))

    def choose(self, capacity: Capacity, trial: Trial, *, in_memory: bool) -> Forecast | None:
        """The cells that are worth making, if any. `trial` is called only where it can pay."""
        rows, width = len(self.training.dataset), self.training.width
        counts = cell_counts(self.training, self.k)
        if not counts:
            return None
        blocks = make_plan(self.work, capacity, ChosenSizes()).blocks
        plain = self._without_cells(blocks, None)
        if "centers" in counts:  # Finding each row's center must stay a small part of the search.
            affordable = int(plain / (20 * (rows + self.work.queries) * _center_nanoseconds(width)))
            counts["centers"] = min(counts["centers"], affordable)
        hopeful = {
            kind: cells
            for kind, cells in counts.items()
            if cells >= FEWEST_CELLS and _MARGIN * self._with_cells(Forecast(kind, cells, 0, 1)) < plain
        }
        trying = 3e7 + trial_rows(hopeful, width) * (
            128 + 6 * hopeful.get("centers", 0)
        ) * _center_nanoseconds(width)
        if not hopeful or trying > _TRIAL_SHARE * plain or not (forecasts := trial(hopeful)):
            return None
        best = min(forecasts, key=self._with_cells)
        pays = _MARGIN * self._with_cells(best) < min(self._without_cells(blocks, one) for one in forecasts)
        return best if pays and self.fits(best, capacity, from_model=False, in_memory=in_memory) else None

    def bundles_pay(self, capacity: Capacity, forecast: Forecast, *, in_memory: bool) -> bool:
        """For a search within groups."""
        if self.training.sparse:  # Grouped rows are all of one size.
            return False
        count = self.work.queries
        blocks = make_plan(
            own_group_work(self.work, forecast, is_grouped=False), capacity, ChosenSizes()
        ).blocks
        scattered = count * _own_group_nanoseconds(self.work, forecast, is_grouped=False)
        grouped = count * _own_group_nanoseconds(self.work, forecast, is_grouped=True)
        pays = _MARGIN * (grouped + self._grouping(0)) < scattered + self._reading(blocks)
        return pays and self.fits(forecast, capacity, from_model=False, in_memory=in_memory)

    def _without_cells(self, blocks: int, forecast: Forecast | None) -> float:
        rows, count = len(self.training.dataset), self.work.queries
        searching = 1e9 * _projected(self.work.costs.pair_seconds, self.training, self.k) * rows * count
        if forecast is not None and forecast.for_trees:
            slabs = math.ceil(rows / _TREE_SLAB_ROWS)
            searching = min(searching, count * slabs * _tree_nanoseconds(forecast, self.training, self.k))
        return searching + self._reading(blocks)

    def _reading(self, blocks: int) -> float:
        """If each block reads every row, and looks up its own neighbors."""
        columns = (self.training.dataset.columns[role] for role in self.roles)
        looking_up = sum(direct_nanoseconds(column, blocks, self.work.queries * self.k) for column in columns)
        row = 50 + 0.3 * (self.training.width + self.work.stored_row_bytes)
        return looking_up + blocks * len(self.training.dataset) * row

    def _with_cells(self, forecast: Forecast) -> float:
        finding = 2 * forecast.cells * _center_nanoseconds(self.training.width) * (forecast.kind == "centers")
        return self._grouping(finding) + self.work.queries * query_nanoseconds(
            forecast, self.training, self.k
        )

    def _grouping(self, finding: float) -> float:
        """With so much for finding each row's cell."""
        each = 100 + 3 * grouped_row_bytes(self.training) + finding
        back = each * (not self.is_self_search) + self.k * (30 + 50 * len(self.roles))
        return (
            _SETUP_NANOSECONDS
            + len(self.training.dataset) * each
            + self.groups_queries * self.work.queries * back
        )


def may_keep_cells(training: View, k: int) -> bool:
    """Whether a model of so many rows could have any."""
    rows = len(training.dataset)
    return rows >= FEWEST_MODEL_ROWS and bool(cell_counts(training, k))


def choose_for_model(training: View, k: int, trial: Trial) -> Forecast | None:
    """A model serves any number of batches, so it keeps whatever cells spare most of a scan."""
    if not may_keep_cells(training, k):
        return None
    pair = costs(training.width, training.dtype, training.dtype, training.metric, k).pair_seconds
    most = _MOST_MODEL_SHARE * _projected(pair, training, k) / pair
    useful = [one for one in trial(cell_counts(training, k)) if one.share <= most]
    return min(useful, key=lambda one: query_nanoseconds(one, training, k), default=None)


def model_cell_bytes(training: View) -> tuple[int, int]:
    """What the cells add to a model, and what making them takes besides."""
    size = len(training.dataset) * grouped_row_bytes(training)
    return size, SIZES.disk_bytes(size)
