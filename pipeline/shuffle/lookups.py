"""The ids, labels or targets of neighbors, at a cost that follows the result and not blocks × training rows.

A block's neighbors lie all over the training set, so a block that looks them up itself reads nearly the whole
column. Where many blocks would, one join does it for all: each request is sent to the range of the column
that it names, and each value back to the block that asked.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial as bind

import numpy as np
import pyarrow as pa

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.search.question import Neighbors, Question
from tileknn.pipeline.search.sink import with_gaps
from tileknn.pipeline.shuffle.buckets import Bucket, Shuffle, lost_records
from tileknn.pipeline.shuffle.costs import SIZES, joining_bytes, value_bytes
from tileknn.storage.rows import Rows, ranges
from tileknn.storage.store.lists import filled
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import Batch, RecordType, keys_of

_REQUEST = RecordType({"place": ((), np.dtype(np.int64))})
_FEWEST_RANGES = 16


def looked_up(buckets: Mapping[str, Bucket], found: Neighbors) -> Neighbors:
    """The block's neighbors, with the values that `join` has put into its buckets, by role."""
    has_any, k, values = found.indices[:, 0] >= 0, found.indices.shape[1], {}
    for role, bucket in buckets.items():
        if len(batch := bucket.in_order()) != k * has_any.sum():
            raise lost_records()
        values[role] = with_gaps(bucket.spill.records.column(batch, "value").reshape(-1, k), has_any, 0)
    return found._replace(looked_up=values)


def join(
    engine: Engine,
    folder: Folder,
    question: Question,
    role: str,
    found: Callable[[Range], Neighbors],
    blocks: Sequence[Range],
    task_bytes: int,
) -> list[Bucket]:
    """For each of the equal blocks, the values of one column for its neighbors. `task_bytes` is what reading
    a block's neighbors takes."""
    dataset, k = question.training.dataset, question.k
    assert k is not None
    column, size = dataset.columns[role], value_bytes(dataset, role)
    range_rows = min(SIZES.piece_bytes // size, len(dataset) // _FEWEST_RANGES)
    range_rows = column.chunk_rows * max(1, range_rows // column.chunk_rows)
    requests = Shuffle.into(engine, folder / f"{role}-requests", _REQUEST, len(dataset), range_rows)
    asking = (requests.task(str(block.start), bind(_requests, found, block)) for block in blocks)
    records, most = RecordType({"value": ((), column.dtype)}), max(1, SIZES.piece_bytes // (4 * size))
    values = Shuffle.into(engine, folder / f"{role}-values", records, len(question) * k, blocks[0].rows * k)
    replying = (
        values.task(str(asked.keys.start), bind(_replies, column, asked, records, most))
        for asked in requests.run(asking, task_bytes)
    )
    return values.run(replying, joining_bytes(dataset, [role]))


def _requests(found: Callable[[Range], Neighbors], block: Range) -> Iterator[Batch]:
    own = found(block)
    has_any, k = own.indices[:, 0] >= 0, own.indices.shape[1]
    positions = (block.start + np.flatnonzero(own.status == 0))[has_any]
    places = positions[:, None] * k + np.arange(k)
    yield _REQUEST.batch(filled(own.indices[has_any]).ravel(), place=places.ravel())


def _replies(column: Rows, requests: Bucket, records: RecordType, most: int) -> Iterator[Batch]:
    chunks = ranges(*requests.keys, max(column.chunk_rows, 2**12))
    values = pa.concat_arrays([records.to_arrow("value", column.read(*chunk)) for chunk in chunks])
    for batch in requests.batches():
        for start in range(0, len(batch), most):
            some = batch.slice(start, most)
            found = values.take(keys_of(some) - requests.keys.start)
            yield records.batch(_REQUEST.column(some, "place"), value=found)
