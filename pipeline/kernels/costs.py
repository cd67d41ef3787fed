"""What a scan costs in memory and time, for the planner. Light to import: no Numba."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from tileknn.pipeline.kernels.metric import L0, L2, FilterBound, Metric, Norm

if TYPE_CHECKING:
    from tileknn.storage.sparse_rows import Nonzeros

# 127^2 times this still fits in an int32.
MOST_FILTERED_FEATURES = 2**17
# The bits of two such rows together still count in 16 bits.
MOST_COUNTED_FEATURES = 2**14
_MOST_SUBSTRINGS, _SHORTEST_SUBSTRING = 16, 10
_PROJECTED_FEATURES = range(48, 4097)
PROJECTED_WIDTHS = (16, 32, 64, 96, 128, 192)
_MOST_TREE_FEATURES = 10
_SURELY_TREE_FEATURES = 6
_USUAL_TREE_ROWS = 300_000
# Such rows often get a tree, which each block builds for itself.
NARROW_FEATURES = 32
# A filter takes at most this many rows at once, and encodes them in batches of about this many values.
PIECE_ROWS = 2**16
BATCH_VALUES = 2**19
# In the sample to which a projection is fitted.
FITTED_VALUES = 2**20
# Room for the pairs that wait for their true distance after a second look.
WAITING_PER_NEIGHBOR = 4
# Stored codes. A step of the sieve takes at most so many queries through so many rows.
SIFTED_QUERIES, SIFTED_ROWS = 120, 256
FEWEST_PROJECTED_QUERIES = 128  # For fewer, reading the projected codes takes longer than they save.
RECORD_FACT_BYTES = 16
LEAST_PAIR_PLACES, PAIR_PLACES_A_QUERY = 2**18, 16
# Inner products of so many features are checked this often on their way, and given up once they are hopeless.
FEWEST_CHECKED_FEATURES, CHECKS = 128, 8
PLACE_LANES, MOST_WITHOUT_QUEUE = 8, 32
# Sparse rows. Bytes for a nonzero of a query, with its index, and of a training row.
_INDEXED_BYTES, _STREAMED_BYTES = 112, 40
_SPARSE_BLOCK_ROWS, _SPARSE_SLAB_NONZEROS = 2**13, 2**22  # A block's sums stay in cache.
_ALWAYS_DENSE_FEATURES = 64


@dataclass(frozen=True)
class Costs:
    """The memory and time of a scan.

    It allocates at most fixed_bytes + queries × query_row_bytes + slab rows × train_row_bytes.
    """

    query_row_bytes: int
    train_row_bytes: int
    fixed_bytes: int
    block_rows: int  # The most queries that a block gains from.
    slab_rows: int  # The slab at which a scan is fastest.
    pair_seconds: float  # Roughly, for one query and one training row on one core.
    split_training: bool  # Whether workers had better share the training rows than the queries.


def fits_tree(features: int, metric: Metric) -> bool:
    """Whether the features are so few that a tree may pay whatever the rows are."""
    return metric.definition.kdtree and features <= _MOST_TREE_FEATURES


def filter_bound(features: int, metric: Metric) -> FilterBound | None:
    """The bound under which filters may run, or None if they may not."""
    return metric.definition.filter_bound if features <= MOST_FILTERED_FEATURES else None


def filter_norm(features: int, metric: Metric) -> Norm | None:
    """The norm in which this metric's filters work, or None if it has no filters."""
    if metric.definition.negated_product and features <= MOST_FILTERED_FEATURES:
        return L2
    if (counts := metric.definition.count_bound) is not None:
        return L0 if features * (8 if counts.packed else 1) <= MOST_COUNTED_FEATURES else None
    return bound.norm if (bound := filter_bound(features, metric)) else None


def fits_byte_filter(features: int, bound: FilterBound) -> bool:
    """Whether integers give the distance of two rows of bytes, and its largest total is an int32."""
    return bound.exact_on_bytes and features * bound.norm.largest_byte_term < 2**31


def fits_projection(features: int, bound: FilterBound) -> bool:
    return bound.projects and features in _PROJECTED_FEATURES


def fits_second_look(features: int, dtype: np.dtype[Any], bound: FilterBound, k: int) -> bool:
    """Whether a second look can pay: rows are long enough, and k is small enough for pairs to wait."""
    return (
        bound.norm == L2 and bound.distance is not None and dtype != np.uint8 and features >= 192 and k <= 128
    )


def fits_substrings(columns: int, metric: Metric, limit: float) -> bool:
    """Whether an index of substrings may pay within this limit: it has few of them, and they are long."""
    if (counts := metric.definition.count_bound) is None or counts.of_union:
        return False
    features = columns * (8 if counts.packed else 1)
    most = min(_MOST_SUBSTRINGS, features // _SHORTEST_SUBSTRING)
    return features <= MOST_COUNTED_FEATURES and 0 <= limit * features < most


def place_count(k: int) -> int:
    """The length of a query's running top k: whole vectors for a small k, and otherwise k and a queue.

    Sorting a queue costs its length a row, and merging it k over its length.
    """
    return k + (-k % PLACE_LANES if k <= MOST_WITHOUT_QUEUE else 8 * round(k**0.5 / 5))


def pair_places(queries: int) -> int:
    """How many pairs within a radius a block of queries can hold at once."""
    return max(LEAST_PAIR_PLACES, PAIR_PLACES_A_QUERY * queries)


def code_record_bytes(features: int) -> int:
    """The bytes of a row's stored codes, which fill whole vectors of any CPU, and of its facts."""
    return features + -features % 64 + RECORD_FACT_BYTES


def waiting_places(queries: int, k: int) -> int:
    """How many pairs can wait in a sieve for their floats."""
    return queries * (8 * k + 256) + 2 * SIFTED_QUERIES * SIFTED_ROWS


def working_dtype(query_dtype: DTypeLike, train_dtype: DTypeLike) -> np.dtype[Any]:
    """The narrowest of the kernels' three dtypes that holds both exactly."""
    for dtype in (np.uint8, np.float32):
        if np.can_cast(query_dtype, dtype) and np.can_cast(train_dtype, dtype):
            return np.dtype(dtype)
    return np.dtype(np.float64)


def costs(features: int, query_dtype: DTypeLike, train_dtype: DTypeLike, metric: Metric, k: int) -> Costs:
    """The costs of a scan of dense rows. The bytes hold for every path and CPU, so they add up all paths'."""
    dtype, converting = working_dtype(query_dtype, train_dtype), 0
    if (conversion := metric.definition.conversion) is not None:
        dtype, converting = np.dtype(conversion.dtype), conversion.working_bytes * features
        features = conversion.width(features)
    bound, few = filter_bound(features, metric), fits_tree(features, metric)
    norm = filter_norm(features, metric)
    filtered, sure_tree = norm is not None, few and features <= _SURELY_TREE_FEATURES
    exact = bound is not None and dtype == np.uint8 and fits_byte_filter(features, bound)

    # Bytes for each value of a row.
    narrowed = 1 if metric.definition.byte_offsets else 0
    rescued = 8 if metric.definition.unit_rows and dtype == np.float64 else 0
    codes = 2 if filtered else 0
    blas = 4 if norm == L2 and not exact else 0
    converted = 0 if np.dtype(train_dtype) == dtype and conversion is None else dtype.itemsize
    # A slab scattered or without its surplus copies, or its tree.
    copied = dtype.itemsize + 1
    clustered = dtype.itemsize if bound is not None and not exact else 0  # Queries and a batch, as picked.
    query_value = dtype.itemsize + narrowed + rescued + codes + blas + clustered
    train_value = converted + narrowed + rescued + max(codes, blas) + copied
    beside = converting + (64 * CHECKS if metric.definition.negated_product else 0)
    query_values, train_values = query_value * features + beside, train_value * features + beside

    if fits_substrings(features, metric, 0):
        train_values += 12 * _MOST_SUBSTRINGS  # In each table, a place and at most one slot.

    places = 16 * place_count(k)
    fixed = 2**20 + places + 40 * features
    projected = 0
    if filtered:
        # Survivors, products and BLAS's own buffers; a batch and a last panel; the centering's sample.
        fixed += 7 * 2**20 + (10 + clustered) * max(BATCH_VALUES, 64 * features)
        fixed += 56 * max(min(256 * features, FITTED_VALUES // 8), 2 * features)
    elif metric.definition.kdtree:
        fixed += 2**20 + 64 * features  # The sample that decides on a tree, and its first boxes.
    if bound is not None and fits_projection(features, bound):
        widest = min(PROJECTED_WIDTHS[-1], features // 2)
        projected = 2 * widest
        fixed += (dtype.itemsize + 16) * min(2048 * features, FITTED_VALUES) + 40 * features * widest

    looked_row = looked_query = 0
    if bound is not None and fits_second_look(features, dtype, bound, k):
        looked_row = 2 * features + 96
        looked_query = looked_row + places + (16 * WAITING_PER_NEIGHBOR + 24) * k

    return Costs(
        query_row_bytes=query_values + projected + looked_query + places + 16 * k + 256,
        train_row_bytes=train_values + looked_row + (80 if few else 160),
        fixed_bytes=fixed,
        block_rows=2**19 if sure_tree else 2**17 if features <= NARROW_FEATURES else 2**15,
        slab_rows=2**20 if few else min(max(1, 2**16 // features) * 64, 2**20),
        pair_seconds=1e-9 * _pair_nanoseconds(features, metric, k),
        split_training=sure_tree,
    )


def tree_row_nanoseconds(features: int) -> float:
    """The time of sorting one row into a tree."""
    return 35 + 4 * features


def tree_visit_nanoseconds(features: int, metric: Metric, vector_bytes: int = 64) -> float:
    """The time of one query's visit to one node. The planner does not know the CPU's `vector_bytes`."""
    return 45 + 60 * metric.cost.vector_instructions * features / vector_bytes


def tree_visits(dimension: float, k: int) -> float:
    """The number of nodes that a query visits among rows that fill so many dimensions."""
    return float(3 + 0.11 * (10 + k) * 1.55 ** min(dimension, 100))


def tree_nanoseconds(dimension: float, features: int, metric: Metric, k: int) -> float:
    """The time of one query's search in a tree of rows that fill so many dimensions."""
    return tree_visits(dimension, k) * tree_visit_nanoseconds(features, metric)


def _pair_nanoseconds(features: int, metric: Metric, k: int) -> float:
    if fits_tree(features, metric) and features <= _SURELY_TREE_FEATURES:
        return tree_nanoseconds(features, features, metric, k) / _USUAL_TREE_ROWS
    return scan_pair_nanoseconds(features, metric, k)


def scan_pair_nanoseconds(features: int, metric: Metric, k: int) -> float:
    """The time of one pair in a scan without a tree."""
    if (norm := filter_norm(features, metric)) is None:
        return metric.cost.pair_nanoseconds + features * metric.cost.feature_nanoseconds
    return 0.1 + 0.002 * k + features * norm.feature_nanoseconds


def sparse_costs(features: int, queries: "Nonzeros", train: "Nonzeros", metric: Metric, k: int) -> Costs:
    """The costs of a scan of rows that stay sparse. The bytes include the rows themselves."""
    places = 16 * place_count(k)
    packed = sum(16 * min(features, 16 * rows.longest) for rows in (queries, train))
    laid_out = sum(16 * min(features, 8 * rows.longest) for rows in (queries, train))
    excess = _INDEXED_BYTES * queries.excess + _STREAMED_BYTES * train.excess
    return Costs(
        query_row_bytes=_INDEXED_BYTES * queries.allowance + places + 16 * k + 256,
        train_row_bytes=_STREAMED_BYTES * train.allowance + 128,
        fixed_bytes=2**21 + packed + laid_out + excess,
        block_rows=_SPARSE_BLOCK_ROWS,
        slab_rows=min(max(1, _SPARSE_SLAB_NONZEROS // train.allowance), 2**19),
        pair_seconds=1e-9 * _sparse_pair_nanoseconds(features, train.mean, metric),
        split_training=False,
    )


def merge_nanoseconds(nonzeros: float, metric: Metric) -> float:
    """The time of the true distance of two sparse rows with about so many nonzeros each."""
    return 20 + nonzeros * (5 + 4 * metric.cost.feature_nanoseconds)


def _sparse_pair_nanoseconds(features: int, nonzeros: float, metric: Metric) -> float:
    if metric.definition.overlap is None:
        return merge_nanoseconds(nonzeros, metric)
    # Some columns are far commoner than others, so two rows share more than chance would have them.
    return 0.1 + nonzeros * (0.08 + 3 * nonzeros / features)


def is_faster_sparse(features: int, nonzeros: float, metric: Metric) -> bool:
    """Whether rows with about so many nonzeros are searched faster as they are than filled."""
    if not metric.definition.skips_zeros or features <= _ALWAYS_DENSE_FEATURES:
        return False
    # Wide rows of a few large values blur the dense filters.
    filled = _pair_nanoseconds(features, metric, 1) * min(1 + features / 256, 8)
    return _sparse_pair_nanoseconds(features, nonzeros, metric) < filled
