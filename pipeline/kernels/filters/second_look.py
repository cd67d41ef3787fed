"""A second look at survivors, in 8 bits at full width, which spares most of them the true distance.

With |z - v| <= r for each row (see `centering` and `quantizing`), the triangle inequality gives

    |v_q - v_x| - r_q - r_x   <=   |z_q - z_x|   <=   |v_q - v_x| + r_q + r_x.

A pair whose left side is beyond its query's reach is dropped. The others wait until the end of the piece.
Meanwhile their right sides tighten the limits: if no value is clipped, |z_q - z_x| is gain |q - x|, so the
k-th smallest right side gives a distance within which k rows lie. Most pairs that wait are beyond that by
the end, and are never read.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.byte_sums import code_products
from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.cpus import CpuKind, current_cpu
from tileknn.pipeline.kernels.codegen.scalars import prefetch
from tileknn.pipeline.kernels.collector import admit
from tileknn.pipeline.kernels.costs import WAITING_PER_NEIGHBOR
from tileknn.pipeline.kernels.filters.centering import CLIP, UNDERFLOW, Centering, Vectors
from tileknn.pipeline.kernels.filters.quantizing import CODE_SUM, FACTS, MISS, SQUARE, STEP, quantize
from tileknn.pipeline.kernels.filters.refine import BATCH, PAIRS_AHEAD, Survivors, refine, unpack_pairs
from tileknn.pipeline.kernels.rows import Floats, Integers, KernelRows, Positions
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.scratch import Scratch
from tileknn.pipeline.kernels.topk import TopK

# As a share of a vector's length. Centering misses z by 2^-23 of it, and |v_q - v_x| is the root of a sum
# that is off by 2^-51 of the squared lengths.
_ROUNDING = 2.0**-21
_PREFETCHED_BYTES = 384


class Codes(NamedTuple):
    """Quantized rows, padded to whole vectors. A row's `MISS` is its r."""

    words: NDArray[np.uint32]
    facts: Floats
    bias: int

    @classmethod
    def blank(cls, rows: int, features: int, bias: int, scratch: Scratch, name: str) -> "Codes":
        cpu = current_cpu()
        vectors = -(-features * cpu.products.code_bytes // cpu.vector_bytes)
        words = scratch.array(name, (rows, vectors * cpu.vector_bytes // 4), np.uint32)
        return cls(words, scratch.array(f"{name}, facts", (rows, FACTS), np.float64), bias)

    def put(self, which: slice, vectors: Vectors) -> None:
        codes, facts = self.words[which].view(f"u{current_cpu().products.code_bytes}"), self.facts[which]
        codes[:, vectors.shape[1] :] = 0
        quantize(vectors, self.bias, codes, facts)
        widen_misses(facts)


def widen_misses(facts: Floats) -> None:
    """Turn the misses of vectors without a basis into their r. That of a clipped row is infinite."""
    longest = np.sqrt(facts[:, SQUARE]) + facts[:, MISS]
    residuals = facts[:, MISS] + _ROUNDING * longest + 2 * UNDERFLOW
    facts[:, MISS] = np.where(longest < CLIP / 2, residuals, np.inf)


def upper_bounds(centering: Centering, best: RunningTopK) -> RunningTopK:
    """The k smallest right sides of each query, which begin as the reaches of the rows that it has."""
    reaches = np.maximum(centering.reach(best.distances[:-1, : best.k]), UNDERFLOW)
    return RunningTopK.start(len(reaches), best.k, TopK(reaches, best.indices[:-1, : best.k]))


class SecondLook:
    """Bounds the distances of a filter's survivors, so that few are measured. The filter fills its codes."""

    def __init__(
        self, queries: KernelRows, centering: Centering, best: RunningTopK, scratch: Scratch
    ) -> None:
        self._queries, self._centering, self._best, self._scratch = queries, centering, best, scratch
        self._count, self._features = queries.values.shape
        self.query_codes = Codes.blank(self._count, self._features, 0, scratch, "queries' codes")
        self._waiting = scratch.array(
            "waiting", (WAITING_PER_NEIGHBOR * best.k * self._count + 4 * BATCH, 2), np.int64
        )
        self._waiting_count = self.in_vain = 0

    def row_codes(self, rows: int) -> Codes:
        return Codes.blank(rows, self._features, current_cpu().products.bias, self._scratch, "rows' codes")

    def begin(self, train: KernelRows, numbers: Integers) -> None:
        """Start on the piece whose codes were last filled."""
        uppers, self.in_vain = upper_bounds(self._centering, self._best), 0
        self._piece: tuple[KernelRows, Integers, RunningTopK] | None = train, numbers, uppers

    def limits(self) -> Floats:
        """Each query's limit, tightened by the pairs that wait. No row beyond it can be in the result."""
        assert self._piece is not None
        return np.minimum(self._best.limits(), self._centering.farthest(self._piece[2].limits()))

    def offer(self, survivors: Survivors, limits: Floats) -> tuple[int, int]:
        """Look at survivors. Returns how many of them may be within `limits`, and how many are not."""
        assert self._piece is not None
        _, numbers, uppers = self._piece
        codes, reaches = (self.query_codes, self.row_codes(len(numbers))), self._centering.reach(limits)
        batch = np.zeros(BATCH, np.uint64), np.zeros(BATCH, np.uint64), np.empty((2, BATCH))
        record = passed = seen = 0
        while record < len(survivors):
            if self._waiting_count + BATCH > len(self._waiting) and 2 * self._thin() > len(self._waiting):
                self._settle()
            room = self._waiting[self._waiting_count :]
            record, added, looked = looker(current_cpu())(
                survivors, record, *codes, numbers, reaches, uppers, room, *batch
            )
            self._waiting_count += added
            passed, seen = passed + added, seen + looked
        return passed, seen - passed

    def end(self) -> None:
        self._thin()
        self._settle()
        self._piece = None

    def _thin(self) -> int:
        """Drop the waiting pairs that the limits have overtaken. Returns how many stay."""
        reaches = self._centering.reach(self.limits())
        self._waiting_count = keep_within(self._waiting[: self._waiting_count], reaches)
        return self._waiting_count

    def _settle(self) -> None:
        """Give the waiting pairs their true distances. `in_vain` counts those that were beyond the limits."""
        assert self._piece is not None
        train, numbers, _ = self._piece
        pairs, self._waiting_count = self._waiting[: self._waiting_count], 0
        pairs[:, 0].sort()  # A query's row is then read once.
        pairs[:, 1] = 1
        metric = self._centering.metric
        self.in_vain += refine(pairs, self._queries, train, numbers, metric, self.limits(), self._best)[1]


@bare_kernel
def keep_within(waiting: Survivors, reaches: Floats) -> int:
    """Move the waiting pairs whose left sides are within reach to the front. Returns their number."""
    passed = 0
    for pair in range(len(waiting)):
        head, lower = waiting[pair, 0], waiting[pair, 1]
        waiting[passed, 0], waiting[passed, 1] = head, lower
        passed += np.int64(lower).view(np.float64) <= reaches[head >> 32]
    return passed


@functools.cache
def looker(cpu: CpuKind) -> Callable[..., tuple[int, int, int]]:
    products: Any = code_products(cpu)

    @bare_kernel
    def look(
        survivors: Survivors,
        record: int,
        queries: Codes,
        train: Codes,
        numbers: Integers,
        reaches: Floats,
        uppers: RunningTopK,
        waiting: Survivors,
        query_rows: Positions,
        train_rows: Positions,
        sides: Floats,
    ) -> tuple[int, int, int]:
        """Add the pairs within reach to `waiting`, each with its left side's bits in place of a mask.

        Returns the next record, the pairs that were added to `waiting`, and the pairs that were seen.
        """
        added = seen = 0
        while record < len(survivors) and added + BATCH <= len(waiting):
            record, count = unpack_pairs(survivors, record, len(numbers), query_rows, train_rows)
            for pair in range(count):
                ahead = np.uint64(min(pair + PAIRS_AHEAD, count - 1))
                for byte in range(0, _PREFETCHED_BYTES, 64):
                    prefetch(queries.words, query_rows[ahead], byte)
                prefetch(queries.facts, query_rows[pair], 0)
                sides[0, pair] = products(queries.words, query_rows[pair], train.words, train_rows[pair])
            for pair in range(count):
                query, row = query_rows[pair], train_rows[pair]
                whole = np.int32(np.int64(sides[0, pair] - train.bias * queries.facts[query, CODE_SUM]))
                product = queries.facts[query, STEP] * train.facts[row, STEP] * whole
                square = queries.facts[query, SQUARE] + train.facts[row, SQUARE] - 2 * product
                length = np.sqrt(max(square, 0.0))
                residual = queries.facts[query, MISS] + train.facts[row, MISS]
                sides[0, pair], sides[1, pair] = length - residual, length + residual
            passed = np.uint64(0)
            for pair in range(count):
                query, lower = query_rows[pair], sides[0, pair]
                query_rows[passed], train_rows[passed] = query, train_rows[pair]
                sides[0, passed], sides[1, passed] = lower, sides[1, pair]
                passed += np.uint64(lower <= reaches[query])
            for place in range(passed):
                for byte in range(0, 128, 64):
                    prefetch(uppers.distances, query_rows[place], byte)
                    prefetch(uppers.indices, query_rows[place], byte)
            for place in range(passed):
                asking, met = np.int64(query_rows[place]), np.int64(train_rows[place])
                admit(uppers, int(asking), sides[1, place], numbers[met])
                waiting[added, 0] = asking << 32 | met
                waiting[added, 1] = np.float64(sides[0, place]).view(np.int64)
                added += 1
            seen += count
        return record, added, seen

    return look
