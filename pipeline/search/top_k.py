"""The tasks of a search for the k nearest rows. A job keeps their top ks in checkpoints, a graph in Dask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tileknn.pipeline.search.question import Neighbors, Question, too_few_rows
from tileknn.pipeline.search.sink import Finished, Receipts
from tileknn.pipeline.search.tasks import Scanned, Scanner, SearchTasks
from tileknn.storage.rows import Array, Rows, ranges
from tileknn.storage.workspace.checkpoints import Partial, Range, load_partial, save_partial

if TYPE_CHECKING:  # It loads Numba.
    from tileknn.pipeline.kernels.topk import TopK


class Nearest(NamedTuple):
    """What a block of queries has found among some training rows."""

    top: "TopK"  # With a row for every query of the block,
    status: Array  # whatever its status code.


def scan_tile(
    question: Question,
    scanner: Scanner,
    block: Range,
    span: Range,
    slab_rows: int,
    so_far: Nearest | None = None,
) -> tuple[Nearest, Scanned]:
    """Find each query's nearest rows among those of a span, and those that it has found so far."""
    from tileknn.pipeline.kernels.finds import NearestFinds
    from tileknn.pipeline.kernels.scan import rows_seen
    from tileknn.pipeline.kernels.topk import TopK

    view = question.queries
    top = TopK.empty(block.rows, question.list_length, question.radius) if so_far is None else so_far.top
    rows, status, scanned = question.query_rows.rows(block), np.empty(block.rows, np.uint8), Scanned()
    for some in view.slices(rows):
        queries, own = view.gather(rows[some], slab_rows), top.take(some)
        status[some] = queries.status
        if not len(queries.values):
            continue
        usable = slice(None) if len(queries.values) == len(queries.rows) else queries.status == 0
        groups, seed = view.groups_of(queries), TopK(own.distances[usable], own.indices[usable])
        seen = 0 if so_far is None else rows_seen(seed)
        finds = NearestFinds(queries.values, question.training.metric, question.tagger(groups), seed, seen)
        scanner.scan(question.training, finds, groups, span, slab_rows)
        own.distances[usable], own.indices[usable] = finds.result()
        scanned = scanned.after(finds)
        del queries, finds, seed  # Or they would be held while the next ones are read.
    return Nearest(top, status), scanned


def merge_tiles(first: Nearest, second: Nearest) -> Nearest:
    """Join what one block has found in two spans."""
    from tileknn.pipeline.kernels.topk import merge

    return Nearest(merge(first.top, second.top), first.status)


def neighbors_of(question: Question, block: Range, found: Nearest) -> Neighbors:
    """The neighbors of a block that has met every training row."""
    (distances, indices), status = found
    rows = question.query_rows.rows(block)
    if status.any():
        distances, indices = distances[status == 0], indices[status == 0]
    if question.may_be_short:
        absent = (indices < 0) | (distances > question.radius)
        distances, indices = np.where(absent, np.nan, distances), np.where(absent, -1, indices)
    elif (indices[:, -1] < 0).any():
        usable, name = int((indices[0] >= 0).sum()), question.training.dataset.name
        raise too_few_rows(question.k or 0, usable, name, question.exclude_self)
    if question.exclude_self:
        distances, indices = without_self(distances, indices, rows[status == 0])
    return Neighbors(rows, status, distances, indices)


@dataclass(frozen=True)
class NearestTasks(SearchTasks[Nearest]):
    """The tasks that find the k nearest rows, and hand each finished block's to `write_block`."""

    write_block: Callable[[Receipts, Range, Neighbors], Finished]

    def scan(
        self, block: Range, span: Range, slab_rows: int, so_far: Nearest | None
    ) -> tuple[Nearest, Scanned]:
        return scan_tile(self.question, self.scanner, block, span, slab_rows, so_far)

    def merged(self, first: Nearest, second: Nearest) -> Nearest:
        return merge_tiles(first, second)

    def save(self, partial: Partial, found: Nearest) -> None:
        save_partial(self.partials, partial, *found.top, found.status)

    def load(self, partial: Partial, block: Range) -> Nearest:
        from tileknn.pipeline.kernels.topk import TopK

        distances, indices, status = load_partial(self.partials, partial, block, self.question.list_length)
        return Nearest(TopK(distances, indices), status)

    def check(self, partial: Partial) -> None:
        for rows in ranges(*partial.block, max(1, 2**18 // self.question.list_length)):
            self.load(partial, Range(*rows))

    def finish(self, block: Range, found: Nearest) -> Finished:
        return self.write_block(self.receipts, block, neighbors_of(self.question, block, found))

    def seed(self, stored_indices: Rows, stored_distances: Rows, partial: Partial) -> None:
        """Make a checkpoint of the lists that an earlier search found in the partial's span."""
        from tileknn.pipeline.kernels.topk import TopK

        question = self.question
        rows, indices = question.query_rows.rows(partial.block), stored_indices.read(*partial.block)
        unfilled = TopK.empty(1, 1, question.radius).distances
        distances = np.where(indices < 0, unfilled, stored_distances.read(*partial.block))
        if question.exclude_self:
            # The row itself is dropped at the end, so any place before the last will do.
            indices = np.column_stack([rows, indices])
            distances = np.column_stack([distances[:, 0], distances])
        save_partial(self.partials, partial, distances, indices, question.queries.statuses(rows))


def without_self(distances: Array, indices: Array, rows: Array) -> tuple[Array, Array]:
    """From the k + 1 nearest of all rows, the k nearest of the others."""
    own = indices == rows[:, None]
    own[~own.any(axis=1), -1] = True  # Crowded out by duplicates of itself.
    shape = len(rows), indices.shape[1] - 1
    return distances[~own].reshape(shape), indices[~own].reshape(shape)
