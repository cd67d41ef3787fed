"""Finds the pairs within a radius. The limit is known from the start, so no task needs another's result.

A tile is a block of queries and a span of training rows. It spills its pairs, keyed by their queries. Among
the training rows themselves, a block meets only itself and later rows, and a pair counts both ways.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial as bind
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tileknn.pipeline.cells.route import Arranged, Question, Router
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.kernels.costs import LEAST_PAIR_PLACES, PAIR_PLACES_A_QUERY
from tileknn.pipeline.search.plan import ChosenSizes, Work, make_plan
from tileknn.pipeline.search.tasks import EveryRow, Scanned
from tileknn.pipeline.shuffle.costs import SIZES
from tileknn.storage.rows import Array, ranges
from tileknn.storage.store.manifest import digest_of
from tileknn.storage.workspace.checkpoints import Range
from tileknn.storage.workspace.folder import Folder

if TYPE_CHECKING:  # They load Numba and Arrow.
    from tileknn.pipeline.kernels.running_pairs import Pairs
    from tileknn.pipeline.shuffle.buckets import Bucket
    from tileknn.storage.workspace.spill import Batch, Spill

PAIR_COLUMNS = {"index": ((), np.dtype(np.int64)), "distance": ((), np.dtype(np.float64))}
SPILLED_PAIR_BYTES = 24
_HELD_PAIR_BYTES = 3 * SPILLED_PAIR_BYTES  # As collected, as handed on, and as narrowed or mirrored.
_FEWEST_MIRRORED_BLOCKS, _SMALLEST_MIRRORED_BLOCK = 4, 4096


class Searched(NamedTuple):
    """The first queries and training rows, whose pairs with each other are known already."""

    queries: int = 0
    rows: int = 0


def tile_work(work: Work) -> Work:
    """Given that of a top k."""
    return replace(
        work,
        query_bytes=work.query_bytes + PAIR_PLACES_A_QUERY * _HELD_PAIR_BYTES,
        fixed_bytes=work.fixed_bytes + LEAST_PAIR_PLACES * _HELD_PAIR_BYTES + 3 * SIZES.piece_bytes,
    )


@dataclass(frozen=True)
class _Tiles:
    """What all tiles of a search have in common."""

    arranged: Arranged
    spill: "Spill"
    own_row: int | None  # In a search of the training rows: the row of the first query.
    mirrors: bool
    block_rows: int  # The most queries at once.
    slab_rows: int

    def scan(self, block: Range, span: Range) -> tuple[int, Scanned | None]:
        """The number of its pairs, and what finding them took unless an earlier run has."""
        from tileknn.pipeline.kernels.finds import FindsWithin

        search, name = self.arranged.search, "-".join(map(str, (*block, *span)))
        if (count := self.spill.count(name)) is not None:
            return count, None
        paths, pairs, counts = set[str](), 0, list[int]()
        with self.spill.writing(name) as add:
            for part, rows in self._parts(block):
                queries = search.queries.gather(rows, self.slab_rows)
                if not len(queries.values):
                    continue
                grouped = self.arranged.queries
                positions = (
                    part.start + np.flatnonzero(queries.status == 0)
                    if grouped is None
                    else grouped.numbers(*part)
                )
                groups, hand_on = (
                    search.queries.groups_of(queries),
                    bind(self._spill, add, counts, block, positions),
                )
                finds = FindsWithin(
                    queries.values, search.training.metric, search.tagger(groups), search.rule.radius, hand_on
                )
                search.scanner.scan(search.training, finds, groups, span, self.slab_rows)
                paths, pairs = paths | finds.paths, pairs + finds.pairs
        return sum(counts), Scanned(frozenset(paths), pairs)

    def _parts(self, block: Range) -> Iterator[tuple[Range, Array]]:
        """The queries that are held at a time, and their rows."""
        search = self.arranged.search
        for start in range(block.start, block.stop, self.block_rows):
            rows = search.query_rows.rows(Range(start, min(start + self.block_rows, block.stop)))
            for part in search.queries.parts(rows):
                yield Range(start + part.start, start + part.stop), rows[part]

    def _spill(
        self,
        add: Callable[["Batch"], None],
        counts: list[int],
        block: Range,
        positions: Array,
        found: "Pairs",
    ) -> None:
        found = found._replace(queries=positions[found.queries])
        if self.own_row is not None:
            found = found.take(found.indices != self.own_row + found.queries)
        ways = [found]
        if self.mirrors:
            later = found.take(found.indices >= block.stop)
            ways.append(later._replace(queries=later.indices, indices=later.queries))
        for queries, indices, distances in ways:
            counts.append(len(queries))
            for some in (slice(*part) for part in ranges(0, len(queries), self.spill.piece_bytes // 64)):
                add(self.spill.records.batch(queries[some], index=indices[some], distance=distances[some]))


def find_pairs(
    router: Router, question: Question, bucket_rows: int, searched: Searched, folder: Folder
) -> tuple[list["Bucket"], int]:
    """The pairs in buckets of so many queries, where some may be twice, and the number of different ones."""
    from tileknn.pipeline.shuffle.buckets import Shuffle
    from tileknn.storage.workspace.spill import RecordType

    engine, count = router.engine, len(question.search.query_rows)
    shuffle = Shuffle.into(engine, folder / "pairs", RecordType(PAIR_COLUMNS), count, bucket_rows)
    total, tiles, pieces = folder.load_json("found") or (0, 0, None)
    if pieces == digest_of(shuffle.inlet.pieces()):  # The cells are gone by now, and are not made again.
        engine.tasks, engine.reused = engine.tasks + tiles, engine.reused + tiles
        return shuffle.buckets(), total
    before = engine.tasks
    with router.arranged(question) as arranged:
        total = _scan_tiles(engine, question, arranged, shuffle.inlet, searched, folder)
        folder.save_json("found", [total, engine.tasks - before, digest_of(shuffle.inlet.pieces())])
    return shuffle.buckets(), total


def _scan_tiles(
    engine: Engine, question: Question, arranged: Arranged, spill: "Spill", searched: Searched, folder: Folder
) -> int:
    plain, search = question.search, arranged.search
    count, rows, work = len(search.query_rows), len(search.training.dataset), tile_work(search.work)
    mirrors = plain.exclude_self and question.prospect.is_self_search and isinstance(search.scanner, EveryRow)
    plan = make_plan(work, engine.capacity(), engine.chosen)
    # Tiles keep the sizes that the first run gave them, unless the rows were then in another order.
    order = [arranged.queries is not None, search.training is plain.training, list(searched)]
    if (noted := folder.load_json("tiles")) is None or noted[0] != order:
        engine.clear(spill.folder)
        block_rows = _block_rows(plan.block_rows, count, plan.workers, mirrors, engine.chosen)
        folder.save_json(
            "tiles", noted := [order, block_rows, math.ceil(rows * plan.blocks / max(1, plan.tasks)) or 1]
        )
    own_row = int(plain.query_rows.rows(Range(0, 1))[0]) if plain.exclude_self else None
    common = _Tiles(arranged, spill, own_row, mirrors, plan.block_rows, plan.slab_rows)
    tiles = bind(_tiles, count, rows, noted[1], noted[2], searched, mirrors=mirrors)
    total, area = 0, sum(block.rows * span.rows for block, span in tiles())
    engine.observer.begin("searching", count)
    scans = engine.map(
        (bind(_Tiles.scan, common, *tile) for tile in tiles()),
        work.task_bytes(plan.block_rows, plan.slab_rows),
    )
    for (block, span), (pairs, scanned) in zip(tiles(), scans, strict=True):
        total += pairs
        engine.note_scan(block.rows * span.rows, scanned)
        engine.observer.advance(count * block.rows * span.rows / area)
    return total


def _block_rows(planned: int, count: int, workers: int, mirrors: bool, chosen: ChosenSizes) -> int:
    """A block meets itself whole, so mirroring saves little with few blocks."""
    if not mirrors or chosen.block_rows:
        return planned
    return min(planned, max(_SMALLEST_MIRRORED_BLOCK, -(-count // max(_FEWEST_MIRRORED_BLOCKS, 2 * workers))))


def _tiles(
    queries: int, rows: int, block_rows: int, span_rows: int, searched: Searched, *, mirrors: bool
) -> Iterator[tuple[Range, Range]]:
    for start, stop in [
        *ranges(0, searched.queries, block_rows),
        *ranges(searched.queries, queries, block_rows),
    ]:
        first = searched.rows if start < searched.queries else start * mirrors
        spans = math.ceil((rows - first) / span_rows)
        for span in range(spans):
            edges = (first + (rows - first) * edge // spans for edge in (span, span + 1))
            yield Range(start, stop), Range(*edges)
