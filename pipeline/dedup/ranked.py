"""Copies the rows that take part into the order in which they are decided: a sample sort, out of core."""

from collections.abc import Mapping
from functools import partial as bind
from itertools import chain

import numpy as np

from tileknn.pipeline.dedup.parts import Part, earlier_part, save_part, view_of
from tileknn.pipeline.dedup.records import RowRecords, shuffle_rows
from tileknn.pipeline.dedup.sizes import bucket_count, bucket_rows, shuffling_bytes
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.shuffle.buckets import Bucket
from tileknn.pipeline.shuffle.costs import SIZES
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows, take
from tileknn.storage.sparse_matrix import Matrix
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import joined

_SAMPLED_A_BUCKET, _MOST_SAMPLED = 32, 2**20


def ranked_copy(engine: Engine, view: View, ranks: Rows | None, folder: Folder) -> View | None:
    """The usable rows inside the view's mask by ascending rank, or else by row, with their numbers as ids.
    None if there are none."""
    records, count, task_bytes = RowRecords.of(view, ranks), bucket_count(view), shuffling_bytes(view)
    edges: Array = bucket_rows(view) * np.arange(1, count)
    if ranks is not None:
        (edges,) = engine.map([bind(_edges, ranks, count)], task_bytes)
    buckets = shuffle_rows(engine, records, bind(_bucket_numbers, edges), 1, folder / "by-rank")
    tasks = (bind(_sorted_parts, records, bucket, folder) for bucket in buckets)
    return view_of(list(chain.from_iterable(engine.map(tasks, task_bytes))), view)


def _edges(ranks: Rows, count: int) -> Array:
    """The ranks that cut the rows into so many buckets of about one size."""
    sample = np.sort(
        take(ranks, spread_sample(ranks.shape[0], min(_SAMPLED_A_BUCKET * count, _MOST_SAMPLED)))
    )
    return sample[np.arange(1, count) * len(sample) // count]


def _bucket_numbers(edges: Array, rows: Matrix, columns: Mapping[str, Array]) -> Array:
    return edges.searchsorted(columns.get("rank", columns["number"]), "right")


def _sorted_parts(records: RowRecords, bucket: Bucket, folder: Folder) -> list[Part]:
    """Store a bucket's rows in order. One that is too large, as where the longest sparse rows are preferred,
    makes several parts and is read once for each."""
    found = [(records.order(batch).copy(), records.sizes(batch)) for batch in bucket.batches() if len(batch)]
    if not found:
        return []
    order, sizes = map(np.concatenate, zip(*found, strict=True))
    places, parts = np.argsort(order), []
    cuts = np.flatnonzero(np.diff(sizes[places].cumsum() // SIZES.piece_bytes)) + 1
    for number, own in enumerate(np.split(order[places], cuts)):
        place = folder / f"{bucket.keys.start}-{number}"
        parts.append(earlier_part(place) or _save(records, bucket, own, place))
    return parts


def _save(records: RowRecords, bucket: Bucket, order: Array, folder: Folder) -> Part:
    """Save the bucket's rows from the first to the last of `order`."""
    ordered = ((batch, records.order(batch)) for batch in bucket.batches())
    rows = joined([batch.filter((own >= order[0]) & (own <= order[-1])) for batch, own in ordered], records)
    rows = rows.take(np.argsort(records.order(rows)))
    return save_part(folder, records.values(rows), records.column(rows, "number"), records.groups(rows))
