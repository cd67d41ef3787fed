"""Votes with the neighbors of a stored search, and searches nothing."""

from collections.abc import Sequence
from functools import partial as bind

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.predict.result_rows import with_gaps
from tileknn.pipeline.search.plan import column_bytes
from tileknn.pipeline.search.tasks import ANY_ROW, Finished, Neighbors, Search, write_block
from tileknn.pipeline.shuffle.costs import SIZES
from tileknn.pipeline.shuffle.lookups import Joined, join_stored
from tileknn.storage.rows import Rows, ranges
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder

_FEWEST_BLOCKS = 8


def vote_with(
    engine: Engine, search: Search, roles: Sequence[str], indices: Rows, distances: Rows, folder: Folder
) -> Tally:
    """Write the result of `search`, whose k nearest these are. `roles` are looked up for each."""
    count, sink, ledger = len(search.query_rows), search.sink, engine.ledger(search)
    fits = min(2 * SIZES.piece_bytes // sink.row_bytes, count // _FEWEST_BLOCKS)
    step = sink.chunk_rows * max(1, fits // sink.chunk_rows)
    joined = join_stored(engine, folder, search.training.dataset, roles, indices, step)
    held = 2 * step * sink.row_bytes + indices.read_overhead + search.queries.fixed_bytes
    blocks = [Range(*block) for left in ledger.pending(count) for block in ranges(*left.block, step)]
    tasks = (bind(_vote, search, indices, distances, joined[block.start // step], block) for block in blocks)
    engine.observer.begin("voting", count, sum(block.rows for block in ledger.done))
    for finished in engine.map(tasks, held + column_bytes(search.queries.dataset, search.training.dataset)):
        ledger.finish(finished)
        engine.observer.advance(finished.block.rows, ledger.tally)
    engine.tasks += len(joined)
    engine.reused += len(joined) - len(blocks)
    return ledger.tally


def _vote(search: Search, indices: Rows, distances: Rows, joined: Joined, block: Range) -> Finished:
    rows = search.query_rows.rows(block)
    usable = (status := search.queries.statuses(rows)) == 0
    found, looked_up = indices.read(*block)[usable], {}
    if search.rule == ANY_ROW and (found[:, 0] < 0).any():
        raise InputError(
            f"The search left out row {rows[usable][found[:, 0] < 0][0]} (counting from 0) of "
            f"{search.queries.dataset.name}, which is no bad row now. Predict without `--from`."
        )
    has_any = found[:, 0] >= 0
    for role, values in joined.load()((block.start + np.flatnonzero(usable))[has_any]).items():
        looked_up[role] = with_gaps(values, has_any, 0)
    return write_block(
        search, block, Neighbors(rows, status, distances.read(*block)[usable], found, looked_up)
    )
