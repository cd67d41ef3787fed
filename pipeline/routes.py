"""The routes that a search can take, and the one model of what each costs in time, memory and disk.

The times are rough nanoseconds of one core. They depend on no CPU, and never change an answer.
"""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tileknn.pipeline.answer import Answering
from tileknn.pipeline.cells.forecast import Forecast
from tileknn.pipeline.codes.sizes import code_bytes, code_work, coding_bytes
from tileknn.pipeline.engine.capacity import Capacity, ChosenSizes
from tileknn.pipeline.indexes import tree_bytes
from tileknn.pipeline.kernels.cells import LEAST_PAIRS, PAIRS_A_QUERY
from tileknn.pipeline.kernels.costs import (
    LEAST_PAIR_PLACES,
    PAIR_PLACES_A_QUERY,
    PROJECTED_WIDTHS,
    costs,
    filter_bound,
    fits_projection,
    tree_nanoseconds,
    tree_row_nanoseconds,
    working_dtype,
)
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.search.sink import Sink
from tileknn.pipeline.search.sizes import Work, task_sizes, work_of
from tileknn.pipeline.shuffle.costs import (
    PAIR_BYTES,
    SIZES,
    arranged_row_bytes,
    arranging_bytes,
    direct_nanoseconds,
    joining_bytes,
    sorting_bytes,
)
from tileknn.pipeline.view import View

EVERY_ROW_ROUTE, TREES, OWN_GROUP = "every row", "trees", "own group"
ONE_TREE = "one tree"
CELLS, BUNDLES, CODES = "cells", "bundles", "codes"
MODEL_CELLS, MODEL_BUNDLES, MODEL_CODES = "model cells", "model bundles", "model codes"
# Fewer queries are searched in their own order, since they make few blocks anyway.
MOST_UNARRANGED_QUERIES = 2**15
_GROUPED_CHUNK_ROWS = 2**10
_SETUP_NANOSECONDS = 2e8
_LARGEST_BLOCK, _SMALLEST_BLOCK, _BLOCK_SECONDS = 2**17, 2**12, 1.0
_TREE_SLAB_ROWS = 2**20
# In one tree of all rows, a larger block has its queries closer together, and so finds more in cache.
_ONE_TREE_BLOCK_BYTES, _ONE_TREE_BLOCK_SECONDS, _ONE_TREE_BLOCKS_A_THREAD = 2**27, 3.0, 2
_FILTERED_GROUP = 200  # A filter's start costs each query about as much as so many true distances.
_HELD_PAIR_BYTES = 3 * PAIR_BYTES  # As collected, as handed on, and as narrowed or mirrored.
_FEWEST_MIRRORED_BLOCKS = 4
_CODE_READING = 0.2  # The time of reading a row's codes, as a share of that of making them from its floats.
_SPILLED_PAIR_NANOSECONDS = 60


class Route(NamedTuple):
    """How a search gets to its neighbors. Every route gives the same ones."""

    name: str = EVERY_ROW_ROUTE
    forecast: Forecast | None = None  # What a sample has shown of the rows, on any other route.

    @property
    def has_cells(self) -> bool:
        return self.name in (CELLS, MODEL_CELLS, BUNDLES, MODEL_BUNDLES)


@dataclass(frozen=True)
class Search:
    """A question, what becomes of its answers, and its route. Its views may be sketches."""

    question: Question
    sink: Sink
    route: Route = field(default_factory=Route)

    @property
    def arranges_queries(self) -> bool:
        """Whether the queries are searched in the order of their cells, and put back in theirs afterwards."""
        return self.route.has_cells and len(self.question) > MOST_UNARRANGED_QUERIES

    @property
    def mirrors(self) -> bool:
        """Whether each pair within a radius is found from one side only, and counts for both."""
        question = self.question
        is_plain = self.route.name in (EVERY_ROW_ROUTE, TREES)
        is_mutual = question.k is None and question.radii is None
        return is_mutual and question.exclude_self and question.is_self_search and is_plain

    @functools.cached_property
    def _plain_work(self) -> Work:
        """The work of meeting every row, in the blocks that this route has."""
        if self.arranges_queries:
            return work_of(self.question, _GROUPED_CHUNK_ROWS, 64 * self.question.list_length)
        return work_of(self.question, self.sink.chunk_rows, self.sink.row_bytes)

    @functools.cached_property
    def work(self) -> Work:
        work, (name, forecast) = self._plain_work, self.route
        if name in (CODES, MODEL_CODES):
            work = code_work(self.question, work)
        elif forecast is not None and name != ONE_TREE:
            sized = _own_group_work if forecast.kind == "bundles" else _cell_work
            work = (_tree_work if name == TREES else sized)(self, work, forecast)
        if self.question.k is not None:
            return work
        # A block meets itself whole, so mirroring saves little with few blocks.
        most = max(_SMALLEST_BLOCK, -(-work.queries // _FEWEST_MIRRORED_BLOCKS)) if self.mirrors else math.inf
        return replace(
            work,
            query_bytes=work.query_bytes + PAIR_PLACES_A_QUERY * _HELD_PAIR_BYTES,
            fixed_bytes=work.fixed_bytes + LEAST_PAIR_PLACES * _HELD_PAIR_BYTES + 3 * SIZES.piece_bytes,
            costs=replace(work.costs, block_rows=int(min(work.costs.block_rows, most))),
        )

    @property
    def least_task_bytes(self) -> int:
        """The memory that its hungriest task needs at least."""
        question, needs = self.question, [self.work.least_task_bytes]
        if self.route.name in (CELLS, BUNDLES):
            needs.append(arranging_bytes(question.training))
        if self.route.name == CODES:
            needs.append(coding_bytes(question.training))
        if self.arranges_queries:
            needs += [arranging_bytes(question.queries), Answering(question, self.sink).least_task_bytes]
            needs.append(joining_bytes(question.training.dataset, self.sink.roles))
        return max(needs)

    def cell_bytes(self, capacity: Capacity) -> int:
        """The most that its cells or codes take at once, with the answers on their way back."""
        question, count = self.question, len(self.question)
        if self.route.name == CODES:
            return code_bytes(question.training)
        arranges_rows = self.route.name in (CELLS, BUNDLES)
        rows = arranges_rows * len(question.training.dataset) * arranged_row_bytes(question.training)
        if not self.arranges_queries:
            return rows + SIZES.disk_bytes(rows)
        queries = 0 if question.is_self_search else count * arranged_row_bytes(question.queries)
        answers = SIZES.disk_bytes(count * (8 + 16 * question.list_length)) * (question.k is not None)
        answers += Answering(question, self.sink).disk_bytes(capacity)
        return rows + max(SIZES.disk_bytes(rows), queries + max(SIZES.disk_bytes(queries), answers))

    def nanoseconds(self, capacity: Capacity) -> float:
        """The time of the whole search."""
        question, count, (name, forecast) = self.question, len(self.question), self.route
        training, k, rows = question.training, question.list_length, len(question.training.dataset)
        if name == ONE_TREE:
            return OneTree(self, capacity).nanoseconds
        if forecast is None or name == TREES:
            each = 1e9 * projected_seconds(self._plain_work.costs.pair_seconds, training, k) * rows
            if forecast is not None:
                each = min(each, math.ceil(rows / _TREE_SLAB_ROWS) * _tree_query(forecast, training, k))
            reading = self._reading(self._plain_work, capacity)
            return count * each + reading * (_CODE_READING if name == MODEL_CODES else 1)
        if name == OWN_GROUP:
            return count * _own_group_query(self, forecast) + self._reading(self.work, capacity)
        if name == BUNDLES:
            return count * _own_group_query(self, forecast) + self._arranging(0)
        finding = 2 * forecast.cells * center_nanoseconds(training.width) * (forecast.kind == "centers")
        return count * cell_query_nanoseconds(forecast, training, k) + self._arranging(finding)

    def _reading(self, work: Work, capacity: Capacity) -> float:
        """The time in which each block reads every row, and looks up its own neighbors."""
        training, blocks = self.question.training, task_sizes(work, capacity, ChosenSizes()).blocks
        columns = (training.dataset.columns[role] for role in self.sink.roles)
        neighbors = work.queries * self.question.list_length
        looking_up = sum(direct_nanoseconds(column, blocks, neighbors) for column in columns)
        return looking_up + blocks * len(training.dataset) * (
            50 + 0.3 * (training.width + work.stored_row_bytes)
        )

    def _arranging(self, finding: float) -> float:
        """The time of arranging the rows and putting the answers back, given that of finding a cell."""
        question = self.question
        each = 100 + 3 * arranged_row_bytes(question.training) + finding
        back = each * (not question.is_self_search) + question.list_length * (30 + 50 * len(self.sink.roles))
        arranged_queries = self.arranges_queries * len(question)
        return _SETUP_NANOSECONDS + len(question.training.dataset) * each + arranged_queries * back


@dataclass(frozen=True)
class OneTree:
    """What a search takes if this process holds one tree of all rows, for its writing or sorting tasks."""

    search: Search
    capacity: Capacity  # Before the tree is held.

    @property
    def dtype(self) -> np.dtype[Any]:
        return working_dtype(self.search.question.queries.dtype, self.search.question.training.dtype)

    @property
    def held_bytes(self) -> int:
        return tree_bytes(self.search.question.training, self.dtype, self.search.question.list_length)

    @property
    def holding(self) -> Capacity:
        return replace(self.capacity, held_bytes=self.capacity.held_bytes + self.held_bytes)

    @property
    def _query_nanoseconds(self) -> float:
        question, forecast = self.search.question, self.search.route.forecast
        assert forecast is not None
        return _tree_query(forecast, question.training, question.list_length)

    @functools.cached_property
    def answering(self) -> Answering:
        """The answer stage, with the largest blocks that have room."""
        question, threads = self.search.question, self.capacity.threads
        answering = Answering(question, self.search.sink)
        most = min(
            _ONE_TREE_BLOCK_BYTES // answering.neighbor_bytes,
            1e9 * _ONE_TREE_BLOCK_SECONDS / self._query_nanoseconds,
        )
        blocks = threads * max(_ONE_TREE_BLOCKS_A_THREAD, math.ceil(len(question) / max(1, most) / threads))
        # Its queries are gathered, converted and sorted as a tree's rows are.
        row_bytes = tree_bytes(question.queries, self.dtype, 1) // len(question.queries.dataset)
        answering = replace(answering, searching_row_bytes=row_bytes)
        sized = [
            replace(answering, searched_rows=math.ceil(len(question) / (cut * blocks))) for cut in (1, 2, 4)
        ]
        return next(filter(self._fits, sized), sized[-1])

    @property
    def has_room(self) -> bool:
        return self._fits(self.answering)

    def _fits(self, answering: Answering) -> bool:
        """Whether every thread can work beside the tree."""
        question = self.search.question
        searching = answering.least_task_bytes if question.k else sorting_bytes(question)
        needed = max(searching, arranging_bytes(question.training))
        return replace(self.holding, elastic=False).has_room(needed)

    @property
    def nanoseconds(self) -> float:
        question, sorting = self.search.question, tree_row_nanoseconds(self.search.question.training.width)
        searching = len(question) * self._query_nanoseconds * self.answering.passes(self.holding)
        # On every other route, the pairs of a radius go through a spill, which their times leave out.
        spared = len(question) * question.list_length * _SPILLED_PAIR_NANOSECONDS * (question.k is None)
        return len(question.training.dataset) * sorting + searching - spared


def center_nanoseconds(width: int) -> float:
    """The time of comparing one row with one cell's center."""
    return 0.5 + 0.04 * width


def cell_query_nanoseconds(forecast: Forecast, training: View, k: int) -> float:
    """The time of one query's search in boxes or around centers."""
    rows, width = len(training.dataset), training.width
    if forecast.for_trees:
        return 1.5 * _tree_query(forecast, training, k)
    pair = 1e9 * costs(max(width, 16), training.dtype, training.dtype, training.metric, k).pair_seconds
    finding = 2 * forecast.cells * center_nanoseconds(width) if forecast.kind == "centers" else 100 * width
    return finding + 300 * k + forecast.share * (1.3 * rows * pair + forecast.cells * (100 + 10 * k))


def projected_seconds(pair_seconds: float, view: View, k: int) -> float:
    """A pair's seconds in a scan of all rows. Wide rows that fall into cells are correlated, so that scan
    gets a projection. The scan of a cell is too short to fit one."""
    bound = filter_bound(view.width, view.metric)
    if bound is None or not fits_projection(view.width, bound):
        return pair_seconds
    return min(pair_seconds, costs(PROJECTED_WIDTHS[-1], view.dtype, view.dtype, view.metric, k).pair_seconds)


def _tree_query(forecast: Forecast, training: View, k: int) -> float:
    return tree_nanoseconds(forecast.dimension, training.width, training.metric, k)


def _own_group_query(search: Search, forecast: Forecast) -> float:
    """The time of one query's search in its group. If that is scattered over the slabs, it is met in bits
    too small for a filter."""
    work = search._plain_work
    met, plain = forecast.share * work.training_rows, 2 + 0.1 * forecast.dimension
    bit = met if search.route.has_cells else min(met, forecast.share * work.costs.slab_rows)
    return 500 + met * min(plain, 1e9 * work.costs.pair_seconds + plain * _FILTERED_GROUP / max(bit, 1))


def _skipping(work: Work, query_nanoseconds: float) -> Work:
    """The same work where a query takes that long, since it skips most rows."""
    seconds = 1e-9 * query_nanoseconds
    return replace(
        work,
        costs=replace(work.costs, pair_seconds=seconds / work.training_rows, split_training=False),
        skipping_block_rows=min(max(int(_BLOCK_SECONDS / seconds), _SMALLEST_BLOCK), _LARGEST_BLOCK),
    )


def _cell_work(search: Search, work: Work, forecast: Forecast) -> Work:
    training, k, cells = search.question.training, search.question.list_length, forecast.cells
    read_share = min(1, forecast.share * (1 if search.arranges_queries else work.queries))
    bounds_bytes = (
        8 * cells * (cells + training.width if forecast.kind == "centers" else 4 * training.width + 10)
    )
    return replace(
        _skipping(work, cell_query_nanoseconds(forecast, training, k)),
        query_bytes=work.query_bytes + 24 * training.width + 32 * (k + PAIRS_A_QUERY) + 64,
        training_bytes=work.training_bytes + 96,
        fixed_bytes=work.fixed_bytes + 32 * LEAST_PAIRS + 4 * bounds_bytes,
        stored_row_bytes=math.ceil(read_share * arranged_row_bytes(training)),
    )


def _tree_work(search: Search, work: Work, forecast: Forecast) -> Work:
    """The work on rows that suit a tree. Each block builds its own, so blocks and slabs are large."""
    query = _tree_query(forecast, search.question.training, search.question.list_length)
    is_long = work.training_rows * tree_row_nanoseconds(search.question.training.width) > work.queries * query
    sizes = {"block_rows": _TREE_SLAB_ROWS // 2, "slab_rows": _TREE_SLAB_ROWS}
    pair_seconds = min(work.costs.pair_seconds, 1e-9 * query / min(work.training_rows, _TREE_SLAB_ROWS))
    return replace(
        work, costs=replace(work.costs, **sizes, pair_seconds=pair_seconds, split_training=is_long)
    )


def _own_group_work(search: Search, work: Work, forecast: Forecast) -> Work:
    """The work of a search within groups. Unless the rows are in bundles, each block reads them all."""
    read_share = (forecast.share + 1 / forecast.cells) * (1 if search.arranges_queries else work.queries)
    return replace(
        _skipping(work, _own_group_query(search, forecast)),
        query_bytes=work.query_bytes + work.stored_row_bytes + 64,
        training_bytes=work.training_bytes + 2 * work.stored_row_bytes + 64,
        stored_row_bytes=math.ceil(
            work.stored_row_bytes * (min(1, read_share) if search.route.has_cells else 1)
        ),
    )
