"""The tile generator: a few queries against one panel of training rows, with all totals in registers.

A panel holds, for each word of codes, that word of `width` training rows side by side. So a lane is a
training row, a query's word is broadcast over all lanes, and nothing is ever summed across lanes. The totals
never reach memory: a test turns them into one bit a pair, set if the pair may belong to the top k.
"""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils
from numba.types import UniTuple, int64

from tileknn.pipeline.kernels.codegen.compiler import ARRAY, operation
from tileknn.pipeline.kernels.codegen.cpus import CpuKind, Step, largest_gaps, unequal_bytes
from tileknn.pipeline.kernels.codegen.simd import (
    FLOAT32,
    INT8,
    INT16,
    INT64,
    Builder,
    Value,
    apply,
    broadcast,
    constant,
    join,
    load,
    recast,
    shaped,
)
from tileknn.pipeline.kernels.costs import CHECKS

# Terms are 32 bits each, integer or float as the test reads them. A query's first is where its totals start.
QUERY_TERMS, ROW_TERMS = 4, 3

# Given totals, a query's terms and the rows' terms, says which lanes to keep.
Test = Callable[[Builder, Value, list[Value], list[Value]], Value]


def _sum_test(builder: Builder, total: Value, query: list[Value], row: list[Value]) -> Value:
    """Test whether total + base <= limit."""
    if total.type != row[0].type:
        total = builder.trunc(total, row[0].type)
    return builder.icmp_signed("<=", builder.add(total, row[0]), query[1])


def _largest_test(builder: Builder, total: Value, query: list[Value], row: list[Value]) -> Value:
    """Test whether the largest byte + base <= limit."""
    for shift in (16, 8):
        moved = builder.lshr(total, constant(total, shift))
        largest = apply(builder, "umax", recast(builder, total, INT8), recast(builder, moved, INT8))
        total = builder.bitcast(largest, total.type)
    return _sum_test(builder, builder.and_(total, constant(total, 0xFF)), query, row)


def _whole_product_test(builder: Builder, total: Value, query: list[Value], row: list[Value]) -> Value:
    """Test whether base - 2 total <= limit."""
    return builder.icmp_signed("<=", builder.sub(row[0], builder.add(total, total)), query[1])


def _scaled_product_test(builder: Builder, total: Value, query: list[Value], row: list[Value]) -> Value:
    """Test whether base + widening * residual + factor * step * total <= limit, in float32."""
    floats = shaped(total, FLOAT32)
    limit, widening, factor = (builder.bitcast(term, floats) for term in query[1:])
    base, residual, step = (builder.bitcast(term, floats) for term in row)
    product = builder.fmul(builder.sitofp(total, floats), step)
    score = apply(builder, "fmuladd", factor, product, apply(builder, "fmuladd", widening, residual, base))
    return builder.fcmp_ordered("<=", score, limit)


def _count_test(builder: Builder, total: Value, query: list[Value], row: list[Value]) -> Value:
    """Test whether total <= limit + (query's bits + row's) * factor / 2^16, rounded down, in 16 bits."""
    own, limit, factor, other = (builder.trunc(term, total.type) for term in (*query[:3], row[0]))
    wide = row[0].type
    product = builder.mul(builder.zext(builder.add(own, other), wide), builder.zext(factor, wide))
    share = builder.trunc(builder.lshr(product, constant(product, 16)), total.type)
    return builder.icmp_signed("<=", total, builder.add(limit, share))


class Tile(NamedTuple):
    """The shape and the instructions of one inner loop: `height` queries against a panel."""

    name: str
    step: Step
    test: Test
    word_bytes: int
    lanes: int
    height: int  # Queries.
    vectors: int
    code_bytes: int = 1
    bias: int = 0
    # For totals of one byte: after so many words at most, they are emptied into totals of 16 bits.
    run_words: int = 0
    # The test is made after each of so many equal shares of the words, each time with terms of its own, and
    # the tile ends as soon as no pair passes.
    checks: int = 1

    @property
    def width(self) -> int:
        """The number of training rows in a panel: at most 64, the bits of a mask."""
        return self.vectors * self.lanes

    def __repr__(self) -> str:
        return self.name


class Tiles(NamedTuple):
    """The tiles of one kind of CPU."""

    whole_products: Tile
    scaled_products: Tile
    differences: Tile
    largest: Tile
    differing_bits: Tile
    differing_bytes: Tile

    @property
    def checked_products(self) -> Tile:
        return self.scaled_products._replace(name=f"checked {self.scaled_products.name}", checks=CHECKS)


@functools.cache
def tiles_for(cpu: CpuKind) -> Tiles:
    def tile(name: str, step: Step, test: Test, word_bytes: int, height: int, *codes: int) -> Tile:
        lanes = cpu.vector_bytes // word_bytes
        vectors = min(cpu.registers // 8, 64 // lanes)
        return Tile(f"{name} {cpu.name}", step, test, word_bytes, lanes, height, vectors, *codes)

    # A step of one instruction needs no spare registers, which leaves room for a sixth query.
    step, code_bytes, bias = cpu.products
    height = 6 if code_bytes == 1 else 5
    return Tiles(
        tile("whole products", step, _whole_product_test, 4, height, code_bytes, bias),
        tile("scaled products", step, _scaled_product_test, 4, height, code_bytes, bias),
        tile("differences", cpu.differences.step, _sum_test, cpu.differences.word_bytes, 5),
        tile("largest", largest_gaps, _largest_test, 4, 5),
        tile("differing bits", cpu.bit_counts.step, _count_test, 1, 5, 1, 0, 255 // cpu.bit_counts.bits),
        tile("differing bytes", unequal_bytes, _count_test, 1, 5, 1, 0, 255),
    )


def emit_tile(
    builder: Builder,
    tile: Tile,
    queries: Value,
    query_terms: Value,
    panel: Value,
    row_terms: Value,
    words: Value,
    first_check: Value,
) -> list[Value]:
    """Emit one tile and return a mask a query. The four pointers lead to its first query and its panel."""

    def query_term(terms: Value, query: int, term: int) -> Value:
        place = INT64(query * tile.checks * QUERY_TERMS + term)
        return broadcast(builder, load(builder, terms, place), tile.lanes)

    def new_total(query: int) -> Value:
        start = query_term(query_terms, query, 0) if starts_biased else vector(None)
        return cgutils.alloca_once_value(builder, start)

    starts_biased = tile.bias and tile.checks == 1
    vector = ir.VectorType(ir.IntType(8 * tile.word_bytes), tile.lanes)
    totals = [[new_total(query) for _ in range(tile.vectors)] for query in range(tile.height)]
    query_rows = [builder.gep(queries, [builder.mul(words, INT64(query))]) for query in range(tile.height)]

    def add_words(start: Value, stop: Value) -> None:
        with cgutils.for_range(builder, stop, start) as loop:
            line = builder.gep(panel, [builder.mul(loop.index, INT64(tile.width))])
            train = [load(builder, line, INT64(n * tile.lanes), tile.lanes) for n in range(tile.vectors)]
            for query_row, query_totals in zip(query_rows, totals, strict=True):
                word = broadcast(builder, load(builder, query_row, loop.index), tile.lanes)
                for total, codes in zip(query_totals, train, strict=True):
                    builder.store(tile.step(builder, builder.load(total), codes, word), total)

    def test(check: Value) -> list[Value]:
        of_queries = builder.gep(query_terms, [builder.mul(check, INT64(QUERY_TERMS))])
        of_rows = builder.gep(row_terms, [builder.mul(check, INT64(ROW_TERMS * tile.width))])
        masks = []
        for query, query_totals in enumerate(totals):
            terms = [query_term(of_queries, query, term) for term in range(QUERY_TERMS)]
            passed = []
            for n, total in enumerate(map(builder.load, query_totals)):
                offsets = [INT64(term * tile.width + n * tile.lanes) for term in range(ROW_TERMS)]
                row = [load(builder, of_rows, offset, tile.lanes) for offset in offsets]
                total = builder.add(total, terms[0]) if tile.bias and not starts_biased else total
                passed.append(tile.test(builder, total, terms, row))
            mask = builder.bitcast(join(builder, passed), ir.IntType(tile.width))
            masks.append(builder.zext(mask, INT64) if tile.width < 64 else mask)
        return masks

    if tile.checks > 1:
        return _until_none_passes(builder, tile, words, first_check, add_words, test)
    if tile.run_words:
        totals = _in_runs(builder, tile, totals, words, add_words)
    else:
        add_words(INT64(0), words)
    return test(INT64(0))


def _until_none_passes(
    builder: Builder,
    tile: Tile,
    words: Value,
    first_check: Value,
    add_words: Callable[[Value, Value], None],
    test: Callable[[Value], list[Value]],
) -> list[Value]:
    """Add words and test by turns, from that check on. Returns the last test's masks."""
    next_check, done = (cgutils.alloca_once_value(builder, value) for value in (first_check, INT64(0)))
    again, end = builder.append_basic_block("check"), builder.append_basic_block("checked")
    builder.branch(again)
    builder.position_at_end(again)
    check = builder.load(next_check)
    following = builder.add(check, INT64(1))
    stop = builder.udiv(builder.mul(words, following), INT64(tile.checks))
    add_words(builder.load(done), stop)
    masks = test(check)
    builder.store(following, next_check)
    builder.store(stop, done)
    some_pass = builder.icmp_signed("!=", functools.reduce(builder.or_, masks), INT64(0))
    builder.cbranch(
        builder.and_(some_pass, builder.icmp_signed("<", following, INT64(tile.checks))), again, end
    )
    builder.position_at_end(end)
    return masks


def _in_runs(
    builder: Builder,
    tile: Tile,
    totals: list[list[Value]],
    words: Value,
    add_words: Callable[[Value, Value], None],
) -> list[list[Value]]:
    """Add all words, and empty the byte totals into wider ones before they overflow. Returns those."""
    wide = ir.VectorType(INT16, tile.lanes)
    sums = [[cgutils.alloca_once_value(builder, wide(None)) for _ in own] for own in totals]
    with cgutils.for_range_slice(builder, INT64(0), words, INT64(tile.run_words)) as (start, _):
        add_words(start, apply(builder, "smin", builder.add(start, INT64(tile.run_words)), words))
        for total, grand in zip(chain(*totals), chain(*sums), strict=True):
            count = builder.load(total)
            builder.store(builder.add(builder.load(grand), builder.zext(count, wide)), grand)
            builder.store(count.type(None), total)
    return sums


def tile_operation(tile: Tile) -> Any:
    """An operation `(query words, query terms, query, panels, row terms, panel, check)` for the masks."""

    @operation(UniTuple(int64, tile.height), ARRAY, ARRAY, int64, ARRAY, ARRAY, int64, int64)
    def masks(builder: Builder, *arguments: Any) -> list[Value]:
        queries, query_terms, query, panels, row_terms, panel, check = arguments
        pointers = queries.row(query), query_terms.row(query), panels.row(panel), row_terms.row(panel)
        return emit_tile(builder, tile, *pointers, queries.shape[1], check)

    return masks
