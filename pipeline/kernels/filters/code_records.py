"""The form in which a model keeps rows in 8 bits. It is the same for every CPU.

A record has a row's codes plus 128, filled up with the code 0 to a multiple of 64 bytes, and then its
facts: its step and its r as float32, and |v|^2 as float64 (see `quantizing`). The r of a row that is left out
is NaN, with which it passes no test. Codes and facts share a record, so no two writers can leave one each.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileknn.pipeline.kernels.codegen.compiler import bare_kernel
from tileknn.pipeline.kernels.codegen.cpus import current_cpu
from tileknn.pipeline.kernels.costs import RECORD_FACT_BYTES, code_record_bytes
from tileknn.pipeline.kernels.filters import projection
from tileknn.pipeline.kernels.filters.blas_check import blas_keeps_float32
from tileknn.pipeline.kernels.filters.centering import Centering, Vectors
from tileknn.pipeline.kernels.filters.quantizing import FACTS, MISS, SQUARE, STEP, quantize
from tileknn.pipeline.kernels.filters.second_look import Codes, widen_misses
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import Floats, KernelRows, frozen, spaced
from tileknn.pipeline.kernels.scratch import Scratch

Records = NDArray[np.uint8]

_BIAS = 128
_CENTERED_ROWS, _TRIED_QUERIES = 1024, 256
# On any CPU, a second look takes roughly as long as a tile does for so many features of a pair.
_LOOK_FEATURES = 6000
_MOST_PROJECTED_COST = 0.8
_ROUNDS = 12  # Of the fit of a basis, which serves many searches.


def fit_centering(sample: KernelRows, metric: Metric, near_share: float, *, projects: bool) -> Centering:
    """Fit a centering to a sample. It has a basis if one would shorten a search in which that share of the
    rows are a query's neighbors."""
    centering = Centering.around(sample, metric, _CENTERED_ROWS)
    if not projects or len(sample.values) < 4 * _TRIED_QUERIES or not blas_keeps_float32():
        return centering
    with np.errstate(all="ignore"):
        vectors = centering.vectors(sample, Scratch())[0]
        return replace(centering, basis=_best_basis(vectors, near_share))


def _best_basis(vectors: Vectors, near_share: float) -> Vectors | None:
    is_asked = np.zeros(len(vectors), bool)
    is_asked[spaced(len(vectors), _TRIED_QUERIES)] = True
    queries, rows = vectors[is_asked], vectors[~is_asked]
    # On average a scan's limits are those of three times as many neighbors.
    rank = 3 * near_share * len(rows)
    whole = min(math.ceil(rank), len(rows))
    limits = np.partition(_squared_distances(queries, rows), whole - 1, axis=1)[:, whole - 1 : whole]
    best, least = None, _MOST_PROJECTED_COST * vectors.shape[1]
    for basis in projection.bases(rows, 2, _ROUNDS):
        passing = (_squared_distances(queries @ basis, rows @ basis) <= limits).mean() - whole / len(rows)
        # The share that passes in vain falls more slowly than the rank of the limit does.
        if (cost := basis.shape[1] + _LOOK_FEATURES * passing * (rank / whole) ** 0.6) < least:
            best, least = basis, cost
    return best


def _squared_distances(a: Vectors, b: Vectors) -> Vectors:
    squares: Vectors = np.vecdot(a, a)[:, None] + np.vecdot(b, b) - 2 * (a @ b.T)
    return squares


def quantize_rows(
    centering: Centering, rows: KernelRows, bias: int, codes: NDArray[Any], scratch: Scratch
) -> Floats:
    """Write the rows' codes, and return their facts with r as the `MISS`. Without a basis, it is the r of a
    second look."""
    facts, errors = np.empty((len(rows.values), FACTS)), np.empty(len(rows.values))
    for which, vectors in centering.batches(rows, errors, scratch):
        quantize(vectors, bias, codes[which], facts[which])
    if centering.basis is None:
        widen_misses(facts)
    else:
        facts[:, MISS] += errors
    return facts


def blank_records(rows: int, width: int) -> Records:
    """The records of rows that are all left out."""
    records = np.full((rows, code_record_bytes(width)), _BIAS, np.uint8)
    records.view(np.float32)[:, -4:] = 0, np.nan, 0, 0
    return records


def make_records(centering: Centering, rows: KernelRows, scratch: Scratch) -> Records:
    records = blank_records(len(rows.values), centering.width)
    facts = quantize_rows(centering, rows, _BIAS, records, scratch)
    singles = records.view(np.float32)
    singles[:, -4], records.view(np.float64)[:, -1] = facts[:, STEP], facts[:, SQUARE]
    singles[:, -3] = np.nextafter(facts[:, MISS].astype(np.float32), np.float32(np.inf))
    return records


def read_records(records: Records, scratch: Scratch, name: str) -> Codes:
    """The records as this CPU multiplies them. They hold until others are read under that name."""
    records, (_, code_bytes, bias) = frozen(records), current_cpu().products
    facts = scratch.array(f"{name}, facts", (len(records), FACTS), np.float64)
    _unpack_facts(records.view(np.float32), records.view(np.float64), facts)
    if (code_bytes, bias) != (1, _BIAS):
        codes = records[:, :-RECORD_FACT_BYTES]
        own = scratch.array(name, codes.shape, f"u{code_bytes}")
        records = frozen(np.subtract(codes, _BIAS - bias, out=own, dtype=own.dtype))
    return Codes(records.view(np.uint32), facts, bias)


@bare_kernel
def _unpack_facts(singles: NDArray[np.float32], doubles: Floats, facts: Floats) -> None:
    for row in range(len(facts)):
        facts[row, STEP], facts[row, MISS] = singles[row, -4], singles[row, -3]
        facts[row, SQUARE] = doubles[row, -1]
