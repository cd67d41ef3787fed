"""The tasks of a search for the k nearest rows. A checkpoint holds each query's top k so far."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tileknn.pipeline.search.question import Neighbors, too_few_rows
from tileknn.pipeline.search.sink import Finished, Receipts
from tileknn.pipeline.search.tasks import Scanned, SearchTasks
from tileknn.storage.rows import Array, Rows, ranges
from tileknn.storage.workspace.checkpoints import Partial, Range, load_partial, save_partial

if TYPE_CHECKING:  # It loads Numba.
    from tileknn.pipeline.kernels.topk import TopK


class _Nearest(NamedTuple):
    top: "TopK"  # With a row for every query of the block,
    status: Array  # whatever its status code.


@dataclass(frozen=True)
class NearestTasks(SearchTasks[_Nearest]):
    """The tasks that find the k nearest rows, and hand each finished block's to `write_block`."""

    write_block: Callable[[Receipts, Range, Neighbors], Finished]

    def scan(
        self, block: Range, span: Range, slab_rows: int, so_far: _Nearest | None
    ) -> tuple[_Nearest, Scanned]:
        from tileknn.pipeline.kernels.finds import NearestFinds
        from tileknn.pipeline.kernels.scan import rows_seen
        from tileknn.pipeline.kernels.topk import TopK

        question, view = self.question, self.question.queries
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
            finds = NearestFinds(queries.values, question.training.metric, self.tagger(groups), seed, seen)
            self.scanner.scan(question.training, finds, groups, span, slab_rows)
            own.distances[usable], own.indices[usable] = finds.result()
            scanned = scanned.after(finds)
            del queries, finds, seed  # Or they would be held while the next ones are read.
        return _Nearest(top, status), scanned

    def merged(self, first: _Nearest, second: _Nearest) -> _Nearest:
        from tileknn.pipeline.kernels.topk import merge

        return _Nearest(merge(first.top, second.top), first.status)

    def save(self, partial: Partial, found: _Nearest) -> None:
        save_partial(self.partials, partial, *found.top, found.status)

    def load(self, partial: Partial, block: Range) -> _Nearest:
        from tileknn.pipeline.kernels.topk import TopK

        distances, indices, status = load_partial(self.partials, partial, block, self.question.list_length)
        return _Nearest(TopK(distances, indices), status)

    def check(self, partial: Partial) -> None:
        for rows in ranges(*partial.block, max(1, 2**18 // self.question.list_length)):
            self.load(partial, Range(*rows))

    def finish(self, block: Range, found: _Nearest) -> Finished:
        ((distances, indices), status), question = found, self.question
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
        return self.write_block(self.receipts, block, Neighbors(rows, status, distances, indices))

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
