"""Brings a search up to date after appends. The old result becomes the checkpoints of the new search, which
then resumes from them like any other."""

from functools import partial as bind

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.search.plan import make_plan
from tileknn.pipeline.search.tasks import Search
from tileknn.storage.rows import Rows, ranges
from tileknn.storage.workspace.checkpoints import Partial, Range, save_partial


def seed_with(engine: Engine, search: Search, indices: Rows, distances: Rows, training_rows: int) -> None:
    """With the k nearest of the first `training_rows`, for the first queries."""
    if search.receipts.load_json("seeded"):
        return
    work, count = search.work, indices.shape[0]
    if count < work.queries:  # A block is made of whole chunks.
        count -= count % work.chunk_rows
    plan = make_plan(work, engine.capacity(), engine.chosen)
    partials = (
        Partial(Range(*block), Range(0, training_rows)) for block in ranges(0, count, plan.block_rows)
    )
    tasks = (bind(_seed, search, indices, distances, partial) for partial in partials)
    engine.run(tasks, work.task_bytes(plan.block_rows, work.least_slab_rows))
    search.receipts.save_json("seeded", True)


def _seed(search: Search, stored_indices: Rows, stored_distances: Rows, partial: Partial) -> None:
    from tileknn.pipeline.kernels.topk import TopK

    rows, indices = search.query_rows.rows(partial.block), stored_indices.read(*partial.block)
    unfilled = TopK.empty(1, 1, search.rule.radius).distances
    distances = np.where(indices < 0, unfilled, stored_distances.read(*partial.block))
    if search.exclude_self:
        # The row itself is dropped at the end, so any place before the last will do.
        indices, distances = np.column_stack([rows, indices]), np.column_stack([distances[:, 0], distances])
    save_partial(search.partials, partial, distances, indices, search.queries.statuses(rows))
