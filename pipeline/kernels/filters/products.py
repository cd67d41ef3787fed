"""Two filters for the euclidean norm, and so for cosine, that get distances from inner products.

Each replaces a row's z (see `centering`) by a nearby vector v, with |z - v| <= r. By the triangle inequality
a pair within reach R has |v_q - v_x| <= A + r_x, where A = R + r_q. Squared and sorted by who knows what:

    (|v_x|^2 - r_x^2)  -  2 A r_x  -  2 v_q.v_x   <=   A^2 - |v_q|^2.

Since 2 A r_x <= A^2 + r_x^2 and 2 |v_q.v_x| <= |v_q|^2 + |v_x|^2, an error of a few roundings in each term is
covered by moving each of the four squares a share `slack` in the pair's favor.

Under inner products the filters test the same form, with the sides that `inner_products` gives.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.cpus import current_cpu
from tileknn.pipeline.kernels.codegen.tiles import QUERY_TERMS, tiles_for
from tileknn.pipeline.kernels.costs import BATCH_VALUES, FEWEST_CHECKED_FEATURES
from tileknn.pipeline.kernels.filters.centering import FLOAT32_ROUNDING, SUM_SLACK, Batch, Centering, Vectors
from tileknn.pipeline.kernels.filters.inner_products import ProductSides, lengths_above
from tileknn.pipeline.kernels.filters.quantizing import CODE_SUM, FACTS, MISS, SQUARE, STEP, quantize
from tileknn.pipeline.kernels.filters.refine import Survivors
from tileknn.pipeline.kernels.filters.second_look import SecondLook
from tileknn.pipeline.kernels.filters.tile_runner import TileRunner
from tileknn.pipeline.kernels.rows import Floats, KernelRows
from tileknn.pipeline.kernels.scratch import Scratch

# No term of the test is rounded more than 6 times, and no square is needed more than twice to bound them.
TEST_SLACK = 32 * FLOAT32_ROUNDING
_BLAS_PANEL = 64
_BLAS_QUERIES = 512
_SEGMENT_FEATURES = 2048


class _LengthSides:
    """Computes both sides of the test: base + widening * residual - 2 v_q.v_x <= limit.

    Widenings and residuals have one row, for the one check at the end.
    """

    def __init__(self, queries: KernelRows, centering: Centering) -> None:
        self.queries, self.query_centering = queries, centering

    def meet_queries(self, squares: Floats, residuals: Floats, slack: float) -> None:
        self._squares, self._residuals, self._slack = squares, residuals, slack

    def watch(self, count: int, batches: Iterator[Batch]) -> Iterator[Batch]:
        return batches

    def of_rows(self, squares: Floats, residuals: Floats) -> tuple[Vectors, Vectors]:
        """The bases and the residuals of the rows that were last watched."""
        bases = squares * (1 - self._slack) - residuals * residuals * (1 + self._slack)
        with np.errstate(under="ignore"):
            return bases.astype(np.float32), residuals[None].astype(np.float32)

    def of_queries(self, limits: Floats, ties_lose: NDArray[np.bool_]) -> tuple[Vectors, Vectors]:
        """The test's limits and widenings."""
        widened = self.query_centering.reach(limits) + self._residuals
        sides = widened * widened * (1 + self._slack) - self._squares * (1 - self._slack)
        with np.errstate(under="ignore"):
            return sides.astype(np.float32), (-2 * widened[None]).astype(np.float32)


def _sides(
    queries: KernelRows, centering: Centering, checked_features: list[int]
) -> _LengthSides | ProductSides:
    if centering.metric.definition.negated_product:
        return ProductSides(queries, centering, checked_features)
    return _LengthSides(queries, centering)


class QuantizedFilter:
    """The 8-bit filter for the L2 norm.

    v is the quantized row, so inner products are exact in int32. It also fills the codes of `look`.
    """

    def __init__(
        self, queries: KernelRows, centering: Centering, scratch: Scratch, look: SecondLook | None = None
    ) -> None:
        cpu = current_cpu()
        is_long = centering.width >= FEWEST_CHECKED_FEATURES
        is_checked = is_long and centering.metric.definition.negated_product
        tile = tiles_for(cpu).checked_products if is_checked else tiles_for(cpu).scaled_products
        self.name, self.panel_rows = f"8-bit filter ({cpu.name})", tile.width
        self._centering, self._scratch, self._look = centering, scratch, look
        count = len(queries.values)
        self._runner = TileRunner(tile, count, centering.width, scratch)
        facts, errors = np.empty((count, FACTS)), np.empty(count)
        self._sides = sides = _sides(queries, centering, self._runner.checked_features)
        self._directions = sides.directions if isinstance(sides, ProductSides) and is_checked else None
        unprojected = look.query_codes.put if look else None
        batches = sides.query_centering.batches(sides.queries, errors, scratch, unprojected)
        for which, vectors in sides.watch(count, batches):
            quantize(vectors, 0, self._runner.query_codes[which], facts[which])
        sides.meet_queries(facts[:, SQUARE].copy(), facts[:, MISS] + errors, TEST_SLACK)
        codes, terms = self._runner.query_codes.view(f"i{tile.code_bytes}"), self._runner.query_terms
        sums = [codes[:, :stop].sum(axis=1) for stop in self._runner.checked_features[:-1]]
        terms[0::QUERY_TERMS] = -tile.bias * np.array([*sums, facts[:, CODE_SUM]])
        terms[3::QUERY_TERMS] = (-2 * facts[:, STEP]).astype(np.float32).view(np.int32)

    def load(self, train: KernelRows) -> None:
        count = len(train.values)
        facts, errors = np.empty((count, FACTS)), np.empty(count)
        unprojected = self._look.row_codes(count).put if self._look else None
        batches = self._centering.batches(train, errors, self._scratch, unprojected)
        for which, vectors, codes in self._runner.filling(count, self._sides.watch(count, batches)):
            quantize(vectors, self._runner.tile.bias, codes, facts[which])
        bases, residuals = self._sides.of_rows(facts[:, SQUARE], facts[:, MISS] + errors)
        steps = facts[:, STEP].astype(np.float32)
        self._runner.put_row_terms(*(term for each in residuals for term in (bases, each, steps)))
        if self._directions:
            self._runner.put_lengths(lengths_above(train))

    def survivors(
        self, panels: NDArray[np.intp], limits: Floats, ties_lose: NDArray[np.bool_]
    ) -> Iterator[Survivors]:
        terms = self._runner.query_terms.view(np.float32)
        terms[1::QUERY_TERMS], terms[2::QUERY_TERMS] = self._sides.of_queries(limits, ties_lose)
        if self._directions:
            self._runner.require_lengths(self._directions.shortest(limits, ties_lose))
        return self._runner.survivors(panels)


class BlasFilter:
    """The filter by float32 matrix products, where v is the float32 vector itself and r its error.

    A float32 inner product of n terms, in any order, is off by at most 1.01 n roundings of |v_q| |v_x|.
    Wide rows are summed in s segments of at most m features, so that no term is rounded more than m + s
    times, and that takes the place of n. It costs each squared length 1.01 (m + s) roundings of slack, and
    its own computation as many again.
    """

    name = "float32 BLAS filter"
    panel_rows = _BLAS_PANEL

    def __init__(self, queries: KernelRows, centering: Centering, scratch: Scratch) -> None:
        self._centering, self._scratch = centering, scratch
        roundings = min(centering.width, _SEGMENT_FEATURES) + len(_segments(centering.width))
        slack = 2 * SUM_SLACK * roundings * FLOAT32_ROUNDING + TEST_SLACK
        self._sides = sides = _sides(queries, centering, [centering.width])
        count = len(queries.values)
        self._queries, errors = np.empty((count, centering.width), np.float32), np.empty(count)
        for which, batch in sides.watch(count, sides.query_centering.batches(sides.queries, errors, scratch)):
            self._queries[which] = batch
        sides.meet_queries(_squared_lengths(self._queries), errors, slack)

    def _rows(self, count: int) -> Vectors:
        return self._scratch.array("panels", (count, self._centering.width), np.float32)

    def load(self, train: KernelRows) -> None:
        count = len(train.values)
        padded = -(-count // _BLAS_PANEL) * _BLAS_PANEL
        vectors = self._rows(padded)
        errors = np.zeros(padded)
        batches = self._centering.batches(train, errors[:count], self._scratch)
        for which, batch in self._sides.watch(padded, batches):
            vectors[which] = batch
        vectors[count:] = 0
        bases, (residuals,) = self._sides.of_rows(_squared_lengths(vectors), errors)
        self._row_terms = bases, residuals

    def survivors(
        self, panels: NDArray[np.intp], limits: Floats, ties_lose: NDArray[np.bool_]
    ) -> Iterator[Survivors]:
        sides, (widenings,) = self._sides.of_queries(limits, ties_lose)
        width = self._centering.width
        loaded = self._rows(len(self._row_terms[0])).reshape(-1, _BLAS_PANEL, width)
        group = max(1, BATCH_VALUES // (_BLAS_PANEL * max(width, _BLAS_QUERIES)))
        records = self._scratch.array("survivors", (_BLAS_QUERIES * group, 2), np.int64)
        for start in range(0, len(panels), group):
            chosen = panels[start : start + group]
            train = self._scratch.array("centered", (len(chosen), _BLAS_PANEL, width), np.float32)
            np.take(loaded, chosen, axis=0, out=train, mode="clip")  # The default mode copies twice.
            for first in range(0, len(self._queries), _BLAS_QUERIES):
                queries = self._queries[first : first + _BLAS_QUERIES]
                products = self._products(queries, train.reshape(-1, width))
                found = _test_products(products, first, chosen, sides, widenings, *self._row_terms, records)
                yield records[:found]

    def _products(self, queries: Vectors, train: Vectors) -> Vectors:
        first, *others = _segments(self._centering.width)
        products = self._scratch.array("products", (len(queries), len(train)), np.float32)
        with np.errstate(all="ignore"):
            np.matmul(queries[:, first], train[:, first].T, out=products)
            for segment in others:
                products += np.matmul(queries[:, segment], train[:, segment].T)
        return products


def _segments(features: int) -> list[slice]:
    return [slice(start, start + _SEGMENT_FEATURES) for start in range(0, features, _SEGMENT_FEATURES)]


def _squared_lengths(vectors: Vectors) -> Floats:
    squares = np.zeros(len(vectors))
    with np.errstate(all="ignore"):
        for segment in _segments(vectors.shape[1]):
            squares += np.vecdot(vectors[:, segment], vectors[:, segment])
    return squares


@bare_kernel
def _test_products(
    products: Vectors,
    first: int,
    chosen: NDArray[np.intp],
    limits: Vectors,
    widenings: Vectors,
    bases: Vectors,
    residuals: Vectors,
    records: Survivors,
) -> int:
    found = 0
    for query in range(len(products)):
        limit, widening = limits[first + query], widenings[first + query]
        for slot in range(len(chosen)):
            start, mask = chosen[slot] * _BLAS_PANEL, 0
            for lane in range(_BLAS_PANEL):
                row, product = np.uint64(start + lane), products[query, np.uint64(slot * _BLAS_PANEL + lane)]
                mask |= (bases[row] + widening * residuals[row] - (product + product) <= limit) << lane
            records[found, 0], records[found, 1] = (first + query) << 32 | start, mask
            found += mask != 0
    return found
