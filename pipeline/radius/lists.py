"""Makes the flat arrays of a result from each bucket's pairs.

One pass sorts the buckets. Only then is it known where each list starts, so a second copies them into place.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial as bind
from typing import NamedTuple

import numpy as np

from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.kernels.running_pairs import Pairs
from tileknn.pipeline.predict.result_rows import ResultBuilder, make_arrays
from tileknn.pipeline.radius.ordering import in_order
from tileknn.pipeline.search.tasks import Search
from tileknn.pipeline.shuffle.buckets import Bucket, lost_records
from tileknn.pipeline.shuffle.costs import SIZES, value_bytes
from tileknn.pipeline.shuffle.lookups import Joined, join_stored
from tileknn.pipeline.view import status_texts
from tileknn.storage.rows import (
    Array,
    Rows,
    Stacked,
    WritableRows,
    are_written,
    power_of_two_below,
    ranges,
    take,
)
from tileknn.storage.store.chunks import chunk_rows_for
from tileknn.storage.store.lists import BY_NEIGHBOR
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import keys_of

_INTEGER = np.dtype(np.int64)
_TEXT_BYTES = 64  # What Python adds to a string.


class _Sorted(NamedTuple):
    pairs: Rows  # Each is a row and the bits of its distance.
    searched: int  # Those that this search found.
    statuses: Array


@dataclass(frozen=True)
class _Sorter:
    search: Search
    builder: ResultBuilder
    stored: Mapping[str, Rows]
    by_query: Mapping[str, WritableRows]
    lengths: WritableRows
    folder: Folder

    def sort(self, block: Range, bucket: Bucket | None) -> _Sorted:
        name, own = f"{block.start}-{block.stop}", [self.lengths, *self.by_query.values()]
        if (note := self.folder.load_json(f"{name}.done")) is not None:
            count, chunk_rows, searched, statuses = note
            earlier = self.folder.array(name, (count, 2), _INTEGER, chunk_rows)
            if are_written([earlier], 0, count) and are_written(own, *block):
                return _Sorted(earlier, searched, np.array(statuses))
        rows = self.search.query_rows.rows(block)
        status, lengths = self.search.queries.statuses(rows), np.zeros(block.rows, np.int64)
        appender, stored = self.folder.appender(name, (2,), _INTEGER), bind(self._stored, block, rows, status)
        read = (
            stored if bucket is None else lambda: (one for part in (stored(), _found(bucket)) for one in part)
        )
        for queries, indices, distances in in_order(read, self.folder):
            lengths += np.bincount(queries - block.start, minlength=block.rows)
            bits = np.where(np.isneginf(distances), 0.0, distances).view(np.int64)
            appender.add(np.column_stack([indices, bits]))
        pairs, columns = appender.finish(), {"status": status_texts(self.builder.queries, status)}
        if "id" in self.by_query:
            columns["id"] = take(self.builder.queries.columns["id"], rows)
        for array, values in zip(own, [lengths, *map(columns.get, self.by_query)], strict=True):
            array.write(block.start, values)  # type: ignore[arg-type]
        searched = pairs.shape[0] - sum(len(one.queries) for one in stored())
        statuses = np.bincount(status, minlength=256)
        self.folder.save_json(f"{name}.done", [pairs.shape[0], pairs.chunk_rows, searched, statuses.tolist()])
        return _Sorted(pairs, searched, statuses)

    def _stored(self, block: Range, rows: Array, status: Array) -> Iterator[Pairs]:
        """Those that needed no tile. A row's own pair is put first by a distance of -inf."""
        if self.builder.includes_self:
            usable = np.flatnonzero(status == 0)
            yield Pairs(block.start + usable, rows[usable], np.full(len(usable), -np.inf))
        for pairs in _read_stored(self.stored, block) if self.stored else ():
            is_own = (pairs.indices == rows[pairs.queries - block.start]) & self.builder.includes_self
            yield pairs.take(~is_own & (pairs.indices >= 0))


def _read_stored(arrays: Mapping[str, Rows], block: Range) -> Iterator[Pairs]:
    """Of a result that may have fewer queries."""
    indices, distances, most = arrays["indices"], arrays["distances"], SIZES.piece_bytes // 64
    if "offsets" not in arrays:
        k = indices.shape[1]
        for part in ranges(*block, max(1, most // k)):
            yield Pairs(
                np.arange(*part).repeat(k), indices.read(*part).ravel(), distances.read(*part).ravel()
            )
    elif block.start < (stop := min(block.stop, arrays["offsets"].shape[0] - 1)):
        offsets = arrays["offsets"].read(block.start, stop + 1)
        for part in ranges(int(offsets[0]), int(offsets[-1]), most):
            queries = block.start + offsets.searchsorted(np.arange(*part), "right") - 1
            yield Pairs(queries, indices.read(*part), distances.read(*part))


def _found(bucket: Bucket) -> Iterator[Pairs]:
    for batch in bucket.batches():
        yield Pairs(
            keys_of(batch), *(bucket.spill.records.column(batch, name) for name in ("index", "distance"))
        )


def write_lists(
    engine: Engine,
    search: Search,
    builder: ResultBuilder,
    found: tuple[Sequence[Bucket], int] | None,
    stored: Mapping[str, Rows],
    *,
    bucket_rows: int,
    task_bytes: int,
    result: Folder,
    folder: Folder,
) -> tuple[dict[str, WritableRows], Tally]:
    """From what tiles have `found`, and from the arrays of a `stored` result, flat or not."""
    count, types, chunk_rows = len(search.query_rows), builder.columns(), search.sink.chunk_rows
    by_query = make_arrays(
        result, {name: types[name] for name in types.keys() - BY_NEIGHBOR}, count, chunk_rows
    )
    lengths = folder.array("lengths", (count,), _INTEGER, chunk_rows)
    sorter = _Sorter(search, builder, stored, by_query, lengths, folder / "sorted")
    blocks = [Range(*block) for block in ranges(0, count, bucket_rows)]
    buckets: Sequence[Bucket | None] = [None] * len(blocks) if found is None else found[0]
    engine.observer.begin("sorting", count)
    parts = list[_Sorted]()
    for part in engine.map(
        (bind(_Sorter.sort, sorter, *one) for one in zip(blocks, buckets, strict=True)), task_bytes
    ):
        engine.observer.advance(blocks[len(parts)].rows)
        parts.append(part)
    if sum(part.searched for part in parts) != (0 if found is None else found[1]):
        folder.clear()
        raise lost_records()
    pairs = Stacked([part.pairs for part in parts] or [folder.array("none", (0, 2), _INTEGER, 1)])
    offsets = result.array("offsets", (count + 1,), _INTEGER, chunk_rows)
    # The last offset may have a chunk of its own.
    edges = zip(ranges(0, count + 1, bucket_rows), pairs.starts.tolist(), strict=False)
    engine.run(
        (bind(_write_offsets, offsets, lengths, Range(*one), first) for one, first in edges), task_bytes
    )
    flat = _write_pairs(engine, builder, pairs, result, folder, task_bytes)
    tally = {"statuses": sum((part.statuses for part in parts), np.zeros(256, np.int64))}
    return {**flat, "offsets": offsets, **dict(sorted(by_query.items()))}, tally


def _write_offsets(offsets: WritableRows, lengths: Rows, block: Range, first: int) -> None:
    offsets.write(block.start, first + np.append(0, lengths.read(block.start, block.stop - 1).cumsum()))


def _write_pairs(
    engine: Engine, builder: ResultBuilder, pairs: Rows, result: Folder, folder: Folder, task_bytes: int
) -> dict[str, WritableRows]:
    count, types, training = pairs.shape[0], builder.columns(), builder.training
    flat = {
        name: result.array(
            name, (count,), types[name][1], max(1, min(count, chunk_rows_for((), types[name][1])))
        )
        for name in BY_NEIGHBOR
        if name in types
    }
    numbers = {name: flat[name] for name in ("indices", "distances")}
    blocks = ranges(0, count, flat["indices"].chunk_rows)
    engine.run((bind(_write_numbers, numbers, pairs, *block) for block in blocks), task_bytes)
    if roles := builder.neighbor_roles:
        fits = power_of_two_below(SIZES.piece_bytes // (_TEXT_BYTES + value_bytes(training, "id")))
        step = max(flat["neighbor_id"].chunk_rows, fits) if count > fits else max(1, count)
        joined = join_stored(engine, folder / "ids", training, roles, flat["indices"], step)
        both = zip(ranges(0, count, step), joined, strict=True)
        engine.run(
            (bind(_write_ids, flat, training.columns["id"], Range(*block), one) for block, one in both),
            task_bytes,
        )
    return flat


def _write_numbers(flat: Mapping[str, WritableRows], pairs: Rows, start: int, stop: int) -> None:
    if not are_written(flat.values(), start, stop):
        indices, bits = pairs.read(start, stop).T
        flat["indices"].write(start, indices)
        flat["distances"].write(start, bits.view(np.float64))


def _write_ids(flat: Mapping[str, WritableRows], ids: Rows, block: Range, joined: Joined) -> None:
    if not are_written([flat["neighbor_id"]], *block):
        looked_up = joined.load()(np.arange(*block))
        named = looked_up["id"].ravel() if looked_up else take(ids, flat["indices"].read(*block))
        flat["neighbor_id"].write(block.start, named)
