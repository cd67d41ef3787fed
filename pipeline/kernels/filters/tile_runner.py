"""Runs a tile over all queries and some panels, and records the pairs that pass."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.tiles import QUERY_TERMS, ROW_TERMS, Tile, tile_operation
from tileknn.pipeline.kernels.filters.centering import Batch
from tileknn.pipeline.kernels.filters.refine import Survivors
from tileknn.pipeline.kernels.rows import Floats
from tileknn.pipeline.kernels.scratch import Scratch

# A group of queries sits in the second-level cache while all panels pass; a group of panels sits in the first
# while those queries pass. Groups are counted in tiles.
_QUERY_GROUP_BYTES = 256 * 1024
_PANEL_GROUP_BYTES = 24 * 1024
_FEWEST_QUERY_TILES, _MOST_QUERY_TILES, _MOST_PANELS = 8, 256, 16
# Over twice what one group of queries can find in one group of panels.
_RECORDS = 2**16


class TileRunner:
    """Runs one tile over the codes of all queries and of a piece. The filter fills in the codes."""

    def __init__(self, tile: Tile, queries: int, features: int, scratch: Scratch) -> None:
        self.tile = tile
        self._count, self._features, self._scratch = queries, features, scratch
        self._words = -(-features * tile.code_bytes // tile.word_bytes)
        self._word, self._code = np.dtype(f"u{tile.word_bytes}"), np.dtype(f"u{tile.code_bytes}")
        padded = -(-queries // tile.height) * tile.height
        self._query_words = np.zeros((padded, self._words), self._word)
        self._query_terms = np.zeros((padded, tile.checks * QUERY_TERMS), np.int32)
        # As a float this limit is NaN, so a query that only pads a tile keeps no check going.
        self._query_terms[queries:, 1::QUERY_TERMS] = -1
        # For the filter to fill. Codes beyond the features must stay 0.
        self.query_codes = self._query_words.view(self._code)[:queries]
        self.query_terms = self._query_terms[:queries].T
        self._shortest = self._longest = np.empty(0)

    @property
    def checked_features(self) -> list[int]:
        """The number of features that the tile has added up at each of its checks."""
        checks, each = self.tile.checks, self.tile.word_bytes // self.tile.code_bytes
        return [min(self._words * (check + 1) // checks * each, self._features) for check in range(checks)]

    def put_lengths(self, lengths: Floats) -> None:
        """Give a tile with checks the lengths of the training rows."""
        self._longest = np.maximum.reduceat(lengths, np.arange(0, len(lengths), self.tile.width))

    def require_lengths(self, lengths: Floats) -> None:
        """Give a tile with checks the least length of a row that each query can use."""
        self._shortest = np.minimum.reduceat(lengths, np.arange(0, len(lengths), self.tile.height))

    # These two are looked up each time, so that a resting runner keeps no outgrown buffer alive.
    @property
    def _panels(self) -> NDArray[Any]:
        return self._scratch.array("panels", (self._panel_count, self._words, self.tile.width), self._word)

    @property
    def _row_terms(self) -> NDArray[np.int32]:
        shape = self._panel_count, self.tile.checks * ROW_TERMS, self.tile.width
        return self._scratch.array("row terms", shape, np.int32)

    def filling(
        self, rows: int, batches: Iterable[Batch]
    ) -> Iterator[tuple[slice, NDArray[Any], NDArray[Any]]]:
        """Take a piece of so many rows. Each batch, which must start a panel, is yielded with a buffer for
        its codes. Once the filter has filled that, the codes go into the panels."""
        self._panel_count = -(-rows // self.tile.width)
        for which, values in batches:
            words = self._scratch.array("codes", (len(values), self._words), self._word)
            (codes := words.view(self._code))[:, self._features :] = 0
            yield which, values, codes
            _interleaver(self.tile.width)(words, self._panels[which.start // self.tile.width :])

    def put_row_terms(self, *terms: NDArray[Any]) -> None:
        padded = np.zeros(self._panel_count * self.tile.width, np.int32)
        for place, term in enumerate(terms):
            padded[: len(term)] = term.view(np.int32)
            self._row_terms[:, place] = padded.reshape(-1, self.tile.width)

    def survivors(self, panels: NDArray[np.intp]) -> Iterator[Survivors]:
        """Yield the pairs in these panels that pass, in batches. Each batch is overwritten by the next."""
        records = self._scratch.array("survivors", (_RECORDS, 2), np.int64)
        codes = self._query_words, self._query_terms, self._count, self._panels, self._row_terms
        row_bytes = self._query_words[0].nbytes
        query_group = min(
            max(_QUERY_GROUP_BYTES // (self.tile.height * row_bytes), _FEWEST_QUERY_TILES), _MOST_QUERY_TILES
        )
        panel_group = min(max(_PANEL_GROUP_BYTES // (self.tile.width * row_bytes), 1), _MOST_PANELS)
        position = 0
        while position >= 0:
            position, found = _tile_loop(self.tile)(
                *codes, self._shortest, self._longest, panels, query_group, panel_group, position, records
            )
            yield records[:found]


@functools.cache
def _interleaver(width: int) -> Callable[[NDArray[Any], NDArray[Any]], None]:
    @bare_kernel
    def interleave(words: NDArray[Any], panels: NDArray[Any]) -> None:
        # The last row stands in for the missing ones of the last panel.
        last = np.uint64(len(words) - 1)
        for first in range(np.uint64(0), np.uint64(len(words)), np.uint64(8)):
            panel, lane = first // np.uint64(width), first % np.uint64(width)
            for word in range(np.uint64(words.shape[1])):
                for row in range(np.uint64(8)):
                    panels[panel, word, lane + row] = words[np.minimum(first + row, last), word]

    return interleave


@functools.cache
def _tile_loop(tile: Tile) -> Callable[..., tuple[int, int]]:
    masks_of, height, width = tile_operation(tile), tile.height, tile.width
    checks, is_checked = tile.checks, tile.checks > 1

    @bare_kernel
    def run_tiles(
        query_words: NDArray[Any],
        query_terms: NDArray[np.int32],
        queries: int,
        panels: NDArray[Any],
        row_terms: NDArray[np.int32],
        shortest: Floats,
        longest: Floats,
        chosen: NDArray[np.intp],
        query_group: int,
        panel_group: int,
        resume: int,
        records: Survivors,
    ) -> tuple[int, int]:
        """Fill `records`. Returns where to resume, or -1 at the end, and how many records it holds."""
        found = 0
        query_tiles, panel_groups = len(query_words) // height, (len(chosen) + panel_group - 1) // panel_group
        for position in range(resume, (query_tiles + query_group - 1) // query_group * panel_groups):
            if found + query_group * height * panel_group > len(records):
                return position, found
            top, start = position // panel_groups * query_group, position % panel_groups * panel_group
            for first in range(top * height, min(top + query_group, query_tiles) * height, height):
                for slot in range(start, min(start + panel_group, len(chosen))):
                    panel, check = chosen[slot], 0
                    if is_checked:
                        needed, length = shortest[np.uint64(first // height)], longest[np.uint64(panel)]
                        if length < needed:
                            continue
                        # While the features that are left could give the product alone, a check is in vain.
                        check = int(min((1 - needed / length) * checks + 0.5, checks - 1.0))
                    masks = masks_of(query_words, query_terms, first, panels, row_terms, panel, check)
                    for query in range(height):
                        # Always written and only sometimes kept, which leaves no branch to mispredict.
                        records[np.uint64(found), 0] = (first + query) << 32 | panel * width
                        records[np.uint64(found), 1] = masks[query]
                        found += (masks[query] != 0) & (first + query < queries)
        return -1, found

    return run_tiles
