"""Brings the duplicates that were found in another order back into that of the rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial as bind

import numpy as np

from tileknn.pipeline.answer import BlockReader
from tileknn.pipeline.dedup.sizes import shuffling_bytes
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.radius.tiles import PAIR_COLUMNS
from tileknn.pipeline.search.question import Neighbors
from tileknn.pipeline.shuffle.buckets import Bucket, Shuffle
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import Batch, RecordType, keys_of

# A duplicate's own number is its key. It names the kept row, and how far that is.
DUPLICATE = RecordType(PAIR_COLUMNS)


def in_row_order(
    engine: Engine,
    view: View,
    finders: Sequence[Callable[[], Iterable[Batch]]],
    block_rows: int,
    folder: Folder,
) -> BlockReader:
    """Run a task for each function that gives duplicates. Returns the reader of blocks of so many rows."""
    shuffle = Shuffle.into(engine, folder, DUPLICATE, len(view.dataset), block_rows)
    tasks = (shuffle.task(str(number), finder) for number, finder in enumerate(finders))
    engine.observer.begin("collecting", len(view.dataset))
    buckets = shuffle.run(tasks, shuffling_bytes(view), (len(view.dataset) / len(finders) for _ in finders))
    return bind(_read_block, view, buckets, block_rows)


def duplicates_in_copy(numbers: Rows, decided: Mapping[str, Rows], start: int, stop: int) -> Iterator[Batch]:
    """The duplicates in a range of a copy of the rows, which has these numbers and these decisions."""
    indices, distances = (decided[name].read(start, stop)[:, 0] for name in ("indices", "distances"))
    own, dropped = numbers.read(start, stop), indices >= 0
    yield DUPLICATE.batch(own[dropped], index=indices[dropped], distance=distances[dropped])


def _read_block(view: View, buckets: Sequence[Bucket], block_rows: int, block: Range) -> Neighbors:
    distances, indices = np.full((block.rows, 1), np.nan), np.full((block.rows, 1), -1)
    for batch in buckets[block.start // block_rows].batches():
        places = keys_of(batch) - block.start
        distances[places, 0] = DUPLICATE.column(batch, "distance")
        indices[places, 0] = DUPLICATE.column(batch, "index")
    status = _statuses(view, block)
    return Neighbors(np.arange(*block), status, distances[status == 0], indices[status == 0])


def _statuses(view: View, block: Range) -> Array:
    """The status codes of a block. This decides how a row outside the view's mask shows: it has taken no
    part, and is kept, with the status that it is stored with."""
    status, inside = view.dataset.status_codes(*block).copy(), view.positions(*block)
    status[inside - block.start] = view.statuses(inside)
    return status
