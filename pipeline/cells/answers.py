"""From the order of the cells back to that of the queries: the search spills its answers, keyed by their
queries' positions, and a last pass votes and writes them as any search would have."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial as bind
from itertools import groupby

import numpy as np

from tileknn.pipeline.cells.grouped_rows import GroupedRows
from tileknn.pipeline.cells.prospect import SEARCH_CHUNK_ROWS, Prospect
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.search.ledger import Ledger
from tileknn.pipeline.search.tasks import Finished, Neighbors, Search, without_self, write_block
from tileknn.pipeline.shuffle import lookups
from tileknn.pipeline.shuffle.buckets import Bucket, lost_records
from tileknn.storage.rows import Array, WritableRows, ranges
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder
from tileknn.storage.workspace.spill import RecordType, Spill, keys_of

_INTEGER = np.dtype(np.int64)


def answer_records(k: int) -> RecordType:
    return RecordType({"distances": ((k,), np.dtype(np.float64)), "indices": ((k,), _INTEGER)})


@dataclass(frozen=True)
class AnswerSink:
    """Spills each block's neighbors. Its one array stands for them, so that receipts can vouch for them."""

    queries: GroupedRows
    spill: Spill
    k: int
    chunk_rows: int = SEARCH_CHUNK_ROWS

    @property
    def arrays(self) -> Mapping[str, WritableRows]:
        return {"spilled": _Spilled(self.spill)}

    @property
    def row_bytes(self) -> int:
        return 64 * self.k

    def consume(self, found: Neighbors) -> tuple[dict[str, Array], Tally]:
        start, count = int(found.rows[0]), len(found.rows)
        positions = self.queries.numbers(start, start + count)
        batch = self.spill.records.batch(positions, distances=found.distances, indices=found.indices)
        step = max(1, self.spill.piece_bytes * count // batch.nbytes)
        self.spill.write(f"{start}-{start + count}", (batch.slice(at, step) for at in range(0, count, step)))
        return {"spilled": np.empty((count, 0))}, {}


@dataclass(frozen=True)
class _Spilled:
    spill: Spill
    shape: tuple[int, ...] = (0, 0)
    dtype: np.dtype[np.int64] = _INTEGER
    chunk_rows: int = SEARCH_CHUNK_ROWS
    read_overhead: int = 0

    def read(self, start: int, stop: int) -> Array:
        return np.empty((stop - start, 0), self.dtype)

    def write(self, start: int, values: Array) -> str:
        return "whole"

    def stored_digest(self, start: int, stop: int) -> str:
        return "whole" if self.spill.has(f"{start}-{stop}") else ""


def write_answers(
    engine: Engine,
    search: Search,
    prospect: Prospect,
    ledger: Ledger,
    buckets: Sequence[Bucket],
    folder: Folder,
) -> Tally:
    """Write the blocks of `search` that its ledger lacks."""
    capacity, count = engine.capacity(), len(search.query_rows)
    step, roles = prospect.writing_rows(capacity), prospect.joined_roles(capacity)
    engine.observer.begin("writing", count, sum(block.rows for block in ledger.done))
    joined = lookups.join(
        engine,
        folder,
        search.training.dataset,
        roles,
        [bind(_asked, search, bucket) for bucket in buckets],
        queries=count,
        k=search.k,
        block_rows=prospect.bucket_rows,
        task_bytes=prospect.writing_bytes(step),
    )
    left = [
        Range(*part)
        for pending in ledger.pending(count)
        for part in ranges(*pending.block, prospect.bucket_rows)
    ]
    tasks = (
        bind(_write_bucket, search, buckets[number], joined[number], list(parts), step)
        for number, parts in groupby(left, lambda part: part.start // prospect.bucket_rows)
    )
    for written in engine.map(tasks, prospect.writing_bytes(step)):
        for finished in written:
            ledger.finish(finished)
            engine.observer.advance(finished.block.rows, ledger.tally)
    return ledger.tally


def _neighbors(search: Search, bucket: Bucket) -> tuple[Array, Array, Array]:
    """The positions of the bucket's usable queries, with their distances and indices."""
    batch, records = bucket.in_order(), bucket.spill.records
    positions, found = keys_of(batch), (records.column(batch, "distances"), records.column(batch, "indices"))
    if search.exclude_self:
        found = without_self(*found, search.query_rows.rows(bucket.keys)[positions - bucket.keys.start])
    return positions, *found


def _asked(search: Search, bucket: Bucket) -> Iterator[tuple[Array, Array]]:
    positions, _, indices = _neighbors(search, bucket)
    yield positions, indices


def _write_bucket(
    search: Search, bucket: Bucket, joined: lookups.Joined, parts: Sequence[Range], step: int
) -> list[Finished]:
    (positions, distances, indices), looked_up = _neighbors(search, bucket), joined.load()

    def write(block: Range) -> Finished:
        usable, rows = slice(*np.searchsorted(positions, block)), search.query_rows.rows(block)
        status = _statuses(search, rows, positions[usable] - block.start)
        found = Neighbors(rows, status, distances[usable], indices[usable], looked_up(positions[usable]))
        return write_block(search, block, found)

    return [write(block) for part in parts for block in _cut(part, step)]


def _cut(part: Range, step: int) -> Iterator[Range]:
    return (Range(start, min(start + step, part.stop)) for start in range(part.start, part.stop, step))


def _statuses(search: Search, rows: Array, answered: Array) -> Array:
    """Bad rows were in no cell, so they are read again for what is wrong with them."""
    status, is_bad = np.zeros(len(rows), np.uint8), np.ones(len(rows), bool)
    is_bad[answered] = False
    status[is_bad] = search.queries.statuses(rows[is_bad])
    if not status[is_bad].all():
        raise lost_records()
    return status
