"""A block of queries against rows whose codes are stored. Of their floats it fetches only what it needs.

The sieve tests the projected codes, if there are any, and the full ones while those would let too many pairs
through. If these do too, as with near ties or queries far from all rows, the rest is an ordinary scan.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial as bind
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels import timing
from tileknn.pipeline.kernels.codegen.cpus import current_cpu
from tileknn.pipeline.kernels.collector import Collector
from tileknn.pipeline.kernels.costs import FEWEST_PROJECTED_QUERIES, SIFTED_ROWS, working_dtype
from tileknn.pipeline.kernels.filters.blas_check import blas_keeps_float32
from tileknn.pipeline.kernels.filters.centering import Centering
from tileknn.pipeline.kernels.filters.code_records import Records, read_records
from tileknn.pipeline.kernels.filters.refine import refine
from tileknn.pipeline.kernels.filters.row_order import scattered
from tileknn.pipeline.kernels.filters.sieve import Piece, Sieve
from tileknn.pipeline.kernels.finds import Filler, Finds
from tileknn.pipeline.kernels.metric import L2
from tileknn.pipeline.kernels.rows import Integers, KernelRows, contiguous, kernel_rows
from tileknn.pipeline.kernels.scratch import Scratch

# The true distances for each neighbor that any scan may take while its limits are loose.
_FIRST_SURVIVORS = 50
_LOOSE_ROWS = 400  # For each neighbor. Until then, a projection lets through too many pairs.
_PATIENCE = 2  # The next piece has tighter limits, and many second looks at once are cheaper than few.
Numbered = tuple[NDArray[Any], Integers]


class StoredPiece(NamedTuple):
    """The records of those rows of a piece that are to be searched."""

    places: Integers
    full: Records
    projected: Records | None


class CodedRows(Protocol):
    """Stored rows and their codes. A row's place is below 2^32, and its number is tagged."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def pieces(self) -> int:
        """The number of pieces in which the codes are read."""

    def places(self, piece: int) -> Integers:
        """The ascending places of the rows of a piece that are to be searched."""

    def numbers(self, places: Integers) -> Integers: ...

    def records(self, pieces: Iterable[int], is_projected: Callable[[], bool]) -> Iterator[StoredPiece]:
        """Read the records of these pieces' rows, and the projected ones for as long as they are wanted."""

    def fetch(self, places: Integers) -> Iterator[Numbered]:
        """The floats and the numbers of usable rows at ascending places, some at a time."""

    def slabs(self, places: Integers) -> Iterator[Numbered]:
        """The floats and the numbers of the usable rows among many places of one piece, in slabs."""


def scan_codes(finds: Finds, rows: CodedRows, centering: Centering) -> None:
    """Carry `finds` on through these rows, whose codes were made under that centering."""
    assert isinstance(finds.queries, np.ndarray)
    queries = kernel_rows(finds.queries, working_dtype(finds.queries.dtype, rows.dtype), finds.metric)
    if len(queries.values) < FEWEST_PROJECTED_QUERIES or not blas_keeps_float32():
        centering = replace(centering, basis=None)
    # Scattered, so that even rows which are sorted soon give tight limits.
    order = scattered(rows.pieces).tolist()
    with finds.collecting(slice(None)) as (best, fill):
        scan = _CodeScan(finds, queries, rows, centering, best, fill)
        (begun, left), seen = scan.run(order), scan.seen
        del scan
    if begun < len(order) or len(left):
        pieces = filter(len, chain([left], map(rows.places, sorted(order[begun:]))))
        expected = len(left) + (seen + len(left)) * (len(order) - begun) // begun
        finds.scan(slice(None), chain.from_iterable(map(rows.slabs, pieces)), expected, seen)


class _CodeScan:
    """Runs the sieve for as long as it pays."""

    def __init__(
        self,
        finds: Finds,
        queries: KernelRows,
        rows: CodedRows,
        centering: Centering,
        best: Collector,
        fill: Filler,
    ) -> None:
        self._finds, self._queries, self._rows, self._best, self._fill = finds, queries, rows, best, fill
        self._centering, self._scratch = centering, Scratch()
        self._count, self._features = len(queries.values), len(centering.center)
        full, narrow = (timing.tiles(width, L2).pair for width in (self._features, centering.width))
        self._saving = full - narrow  # The nanoseconds that the projection spares each pair.
        self._looking = 0.0  # Those of all second looks behind the full codes.
        self.seen, self._rests_until = 0, _LOOSE_ROWS * best.k

    def run(self, pieces: list[int]) -> tuple[int, Integers]:
        """Search the pieces. Returns how many it has begun, and the places that are left of the last."""
        sieve = Sieve(self._queries, self._centering, self._best, self._settle)
        begun, left = 0, np.empty(0, np.int64)
        for stored in self._rows.records(pieces, self._wants_projection):
            begun += 1
            if not len(stored.places):
                continue
            looked = sieve.looked
            left = sieve.sift(self._piece(stored), bind(self._is_hopeless, sieve))
            self.seen += len(stored.places) - len(left)
            looking = (sieve.looked - looked) * timing.second_look(self._features).pair
            if stored.projected is None:
                self._looking += looking
            elif looking > _PATIENCE * self._count * len(stored.places) * self._saving:
                self._rests_until = 2 * self.seen
            if len(left) or self._is_hopeless(sieve):
                break
            del stored  # Its memory serves the next piece.
        sieve.settle()
        self._finds.pairs += self._count * self.seen
        return begun, left

    def _wants_projection(self) -> bool:
        return self._centering.basis is not None and self.seen >= self._rests_until

    def _piece(self, stored: StoredPiece) -> Piece:
        places, full, projected = stored
        kind = "8-bit codes" if projected is None else "projection + 8-bit codes"
        self._finds.paths.add(f"stored {kind} ({current_cpu().name})")
        tested = codes = read_records(full, self._scratch, "full")
        if projected is not None:
            tested = read_records(projected, self._scratch, "projected")
        return Piece(tested, codes, places, self._rows.numbers(places))

    def _is_hopeless(self, sieve: Sieve) -> bool:
        """Whether the pairs that the codes let through have cost more than a scan of the floats would."""
        survivor = timing.survivor(self._features, self._finds.metric, self._queries.values.itemsize)
        # Without limits, all of a query's first rows get a second look.
        first_looks = 2 * SIFTED_ROWS * self._count * timing.second_look(self._features).pair
        spent = sieve.settled * survivor + max(0, self._looking - first_looks)
        floats = timing.blas(self._features).per_pair(self._count)
        return spent > self._count * (self.seen * floats + _FIRST_SURVIVORS * self._best.k * survivor)

    def _settle(self, heads: Integers) -> None:
        """Give pairs their true distances, with each row fetched once."""
        by_row = np.sort((heads << 32 | heads >> 32).view(np.uint64))
        places, asking = (by_row >> 32).astype(np.int64), (by_row << 32).view(np.int64)
        is_first = np.diff(places, prepend=-1) != 0
        ranks, fetched = is_first.cumsum() - 1, 0
        for values, numbers in self._rows.fetch(places[is_first]):
            own = slice(*ranks.searchsorted([fetched, fetched + len(values)]))
            pairs = np.ones((own.stop - own.start, 2), np.int64)
            pairs[:, 0], fetched = asking[own] | ranks[own] - fetched, fetched + len(values)
            train = kernel_rows(values, self._queries.values.dtype, self._finds.metric)
            self._fill(len(pairs), bind(self._refine, pairs, train, contiguous(numbers, numbers.dtype)))

    def _refine(self, pairs: Integers, train: KernelRows, numbers: Integers, start: int, stop: int) -> None:
        best = self._best
        refine(pairs[start:stop], self._queries, train, numbers, self._finds.metric, best.limits(), best)
