"""Sifts rows that are at hand only as codes, down to the few pairs whose true distance is needed.

Every pair gets the test of `products`, on the full codes or on projected ones, and the pairs that pass get a
`second_look`. Both proofs hold under any centering, so a query may lie anywhere. One kernel takes a few
panels at a time through all steps while they are in cache, and tightens a reach as soon as it can.

With u the k-th smallest right side of a second look, the reach can be that of the limit `farthest(u)`. A
metric's `length` undoes its `distance`, but for roundings and for the terms that cover underflow. Those add
no more to u than they do to 0, so that reach is at most u (1 + 2^-20) + 2 reach(farthest(0)).
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel, inlined
from tileknn.pipeline.kernels.codegen.cpus import CpuKind, current_cpu
from tileknn.pipeline.kernels.codegen.tiles import QUERY_TERMS, ROW_TERMS, tile_operation, tiles_for
from tileknn.pipeline.kernels.codegen.transposition import transposition
from tileknn.pipeline.kernels.collector import Collector, offer
from tileknn.pipeline.kernels.costs import SIFTED_QUERIES, SIFTED_ROWS, waiting_places
from tileknn.pipeline.kernels.filters.centering import Centering
from tileknn.pipeline.kernels.filters.code_records import quantize_rows
from tileknn.pipeline.kernels.filters.products import TEST_SLACK
from tileknn.pipeline.kernels.filters.quantizing import CODE_SUM, MISS, SQUARE, STEP
from tileknn.pipeline.kernels.filters.refine import BATCH, Survivors
from tileknn.pipeline.kernels.filters.row_order import scattered
from tileknn.pipeline.kernels.filters.second_look import Codes, keep_within, looker, upper_bounds
from tileknn.pipeline.kernels.rows import Floats, Integers, KernelRows, Positions
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.scratch import Scratch, aligned
from tileknn.pipeline.kernels.tags import OwnTags, clear_own

_PANEL_BYTES = 24 * 1024  # The panels of a run of rows stay in the first-level cache.
# With more pairs for each neighbor, the likeliest are measured first, for limits that spare most others.
_PAIRS_FOR_TWO_ROUNDS = 4


class Piece(NamedTuple):
    """Training rows as codes."""

    tested: Codes  # Those that the tiles take: the projected ones, or else the full ones.
    full: Codes
    places: Integers  # By which the pairs name the rows. They are below 2^32.
    numbers: Integers


class _Tiled(NamedTuple):
    """The queries as the tiles take them, with room for a run of rows."""

    words: NDArray[np.uint32]
    terms: NDArray[np.int32]
    facts: Floats
    panels: NDArray[np.uint32]
    row_terms: NDArray[np.float32]


class _Bounds(NamedTuple):
    reaches: Floats
    uppers: RunningTopK
    floor: float  # What a reach adds to u. It is infinite where limits never move.


class Sieve:
    """The pairs of a block of queries that codes cannot rule out. They wait until `settle` is given them.

    `settle` gives pairs their true distances, each written as `query << 32 | place`.
    """

    def __init__(
        self, queries: KernelRows, centering: Centering, best: Collector, settle: Callable[[Integers], None]
    ) -> None:
        self._queries, self._best, self._settle, self._scratch = queries, best, settle, Scratch()
        self._centering, self._count = replace(centering, basis=None), len(queries.values)
        self._full = self._codes(self._centering, "queries' codes")
        reaches = centering.reach(best.limits())
        if isinstance(best, RunningTopK):
            floor = 2 * float(centering.reach(centering.farthest(np.zeros(1)))[0])
            self._bounds = _Bounds(reaches, upper_bounds(centering, best), floor)
        else:
            self._bounds = _Bounds(reaches, RunningTopK.start(self._count, 1, None), np.inf)
        self._waiting = np.empty((waiting_places(self._count, self._bounds.uppers.k), 2), np.int64)
        self._room = (
            np.empty((SIFTED_QUERIES * SIFTED_ROWS // 8 + 1, 2), np.int64),
            *(np.zeros(BATCH, np.uint64) for _ in range(2)),
            np.empty((2, BATCH)),
        )
        self._held = self.looked = self.settled = 0
        self._projection, self._by_width = centering, dict[int, _Tiled]()

    def _codes(self, centering: Centering, name: str) -> Codes:
        words = Codes.blank(self._count, centering.width, 0, self._scratch, name).words
        words.fill(0)
        codes = words.view(f"u{current_cpu().products.code_bytes}")
        return Codes(words, quantize_rows(centering, self._queries, 0, codes, self._scratch), 0)

    def _tiled(self, centering: Centering) -> _Tiled:
        if centering.width in self._by_width:
            return self._by_width[centering.width]
        own = self._full if centering.basis is None else self._codes(centering, "projected codes")
        tile = tiles_for(current_cpu()).scaled_products
        width = -(-centering.width * tile.code_bytes // tile.word_bytes)
        words = np.zeros((-(-self._count // tile.height) * tile.height, width), np.uint32)
        terms = np.zeros((len(words), QUERY_TERMS), np.int32)
        words[: self._count] = own.words[:, :width]
        terms[: self._count, 0] = -tile.bias * own.facts[:, CODE_SUM]
        terms.view(np.float32)[: self._count, 3] = -2 * own.facts[:, STEP]
        count = min(max(1, _PANEL_BYTES // (words[0].nbytes * 64)) * 64, SIFTED_ROWS) // tile.width
        panels = aligned((count, own.words.shape[1], tile.width), np.uint32)
        row_terms = aligned((count, ROW_TERMS, tile.width), np.float32)
        return self._by_width.setdefault(centering.width, _Tiled(words, terms, own.facts, panels, row_terms))

    def sift(self, piece: Piece, gives_up: Callable[[], bool]) -> Integers:
        """Sift the piece's rows in scattered order. Returns the places of those that are left, if `gives_up`
        said so when pairs had to be settled."""
        sift, rows, step = _sifter(current_cpu()), len(piece.places), 0
        tiled = self._tiled(self._centering if piece.tested is piece.full else self._projection)
        run_rows = tiled.row_terms[:, 0].size
        starts, left = scattered(-(-rows // run_rows)) * run_rows, np.empty(0, np.int64)
        while True:
            step, self._held, looked = sift(
                self._full, tiled, piece, starts, step, self._bounds, self._best.tags,
                self._waiting, self._held, *self._room,
            )  # fmt: skip
            self.looked += looked
            if step < 0:
                if len(left):
                    left = (np.sort(left)[:, None] + np.arange(run_rows)).ravel()
                return piece.places[left[left < rows]]
            if 2 * self._thin() > len(self._waiting) - SIFTED_QUERIES * SIFTED_ROWS:
                self.settle()
                if gives_up():
                    begun = -(-step // -(-self._count // SIFTED_QUERIES))
                    starts, left = starts[:begun], np.append(left, starts[begun:])

    def _thin(self) -> int:
        self._held = keep_within(self._waiting[: self._held], self._bounds.reaches)
        return self._held

    def settle(self) -> None:
        """Hand over all the pairs that wait and may still be within their limits."""
        for heads in self._rounds():
            self._settle(heads)
            self.settled += len(heads)
            reaches = self._bounds.reaches
            np.minimum(reaches, self._centering.reach(self._best.limits()), out=reaches)
        self._held = 0

    def _rounds(self) -> Iterator[Integers]:
        k, waiting = self._best.k, self._waiting[: self._thin()]
        if isinstance(self._best, RunningTopK) and len(waiting) > _PAIRS_FOR_TWO_ROUNDS * k * self._count:
            _rank_lower_bounds(waiting, lowest := RunningTopK.start(self._count, k, None))
            lowers = waiting[:, 1].view(np.float64)
            is_likely = lowers <= lowest.result().distances[:, -1][waiting[:, 0] >> 32]
            yield waiting[is_likely, 0]
            lowers[is_likely] = np.inf
            self._thin()
        yield self._waiting[: self._held, 0]


@bare_kernel
def _rank_lower_bounds(waiting: Survivors, lowest: RunningTopK) -> None:
    for pair in range(len(waiting)):
        offer(lowest, waiting[pair, 0] >> 32, np.int64(waiting[pair, 1]).view(np.float64), pair)


@inlined
def _aim(tiled: _Tiled, query: int, reach: float) -> None:
    """Set a query's side of the test."""
    widened = reach + tiled.facts[query, MISS]
    limit = widened * widened * (1 + TEST_SLACK) - tiled.facts[query, SQUARE] * (1 - TEST_SLACK)
    tiled.terms[query, 1] = np.float32(limit).view(np.int32)
    tiled.terms[query, 2] = np.float32(-2 * widened).view(np.int32)


@functools.cache
def _sifter(cpu: CpuKind) -> Callable[..., tuple[int, int, int]]:
    tile = tiles_for(cpu).scaled_products
    masks_of, transpose, look = tile_operation(tile), transposition(tile), looker(cpu)
    height, width, lanes = tile.height, tile.width, tile.lanes
    assert SIFTED_QUERIES % height == 0

    @inlined
    def load(tiled: _Tiled, rows: Codes, start: int, panels: int) -> None:
        """Fill so many panels and their terms with the rows from `start` on."""
        for panel in range(panels):
            first, last = start + panel * width, len(rows.facts) - 1
            for lane in range(0, width, lanes):
                for word in range(0, tiled.panels.shape[1], lanes):
                    transpose(rows.words, min(first + lane, last), word, tiled.panels, panel, lane)
            for lane in range(width):
                row = np.uint64(min(first + lane, last))
                residual = rows.facts[row, MISS]
                base = rows.facts[row, SQUARE] * (1 - TEST_SLACK) - residual * residual * (1 + TEST_SLACK)
                tiled.row_terms[panel, 0, lane], tiled.row_terms[panel, 1, lane] = base, residual
                tiled.row_terms[panel, 2, lane] = rows.facts[row, STEP]

    @bare_kernel
    def sift(
        queries: Codes,
        tiled: _Tiled,
        piece: Piece,
        starts: NDArray[np.intp],
        resume: int,
        bounds: _Bounds,
        tags: OwnTags,
        waiting: Survivors,
        held: int,
        passed: Survivors,
        query_rows: Positions,
        train_rows: Positions,
        sides: Floats,
    ) -> tuple[int, int, int]:
        """Take some queries through one run of rows at each step. Returns the step for which `waiting` has
        no room, or -1 at the end, and then the pairs that wait and those that got a second look."""
        (reaches, uppers, floor), numbers, looked = bounds, piece.numbers, 0
        count, parts = len(reaches), (len(reaches) + SIFTED_QUERIES - 1) // SIFTED_QUERIES
        for query in range(count):
            _aim(tiled, query, reaches[query])
        for step in range(resume, len(starts) * parts):
            if held + SIFTED_QUERIES * SIFTED_ROWS + BATCH > len(waiting):
                return step, held, looked
            start, top, found = starts[step // parts], step % parts * SIFTED_QUERIES, 0
            panels = min(len(tiled.panels), (len(numbers) - start + width - 1) // width)
            if top == 0:
                load(tiled, piece.tested, start, panels)
            for first in range(top, min(top + SIFTED_QUERIES, count), height):
                for panel in range(panels):
                    masks = masks_of(tiled.words, tiled.terms, first, tiled.panels, tiled.row_terms, panel, 0)
                    for query in range(height):
                        passed[np.uint64(found), 0] = (first + query) << 32 | start + panel * width
                        passed[np.uint64(found), 1] = masks[query]
                        found += (masks[query] != 0) & (first + query < count)
            if tags.mask:
                found = clear_own(passed[:found], numbers, tags)
            if not found:
                continue
            _, added, seen = look(
                passed[:found], 0, queries, piece.full, numbers, reaches, uppers, waiting[held:],
                query_rows, train_rows, sides,
            )  # fmt: skip
            for pair in range(held, held + added):
                query, row = waiting[pair, 0] >> 32, waiting[pair, 0] & 0xFFFFFFFF
                waiting[pair, 0] = query << 32 | piece.places[row]
                upper = uppers.distances[query, uppers.k - 1]
                reaches[query] = min(reaches[query], upper * (1 + 2.0**-20) + floor)
                _aim(tiled, query, reaches[query])
            held, looked = held + added, looked + seen
        return -1, held, looked

    return sift
