"""Attacks on each bound. A query's limit is set to the true distance of some row, which must then survive."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import all_distances
from tests.pipeline.kernels.samples import (
    BYTE_LEVELS,
    EUCLIDEAN,
    EXACT_ON_BYTES,
    FILTERED,
    MANHATTAN,
    PROJECTED,
    SEEDS,
    SPOILERS,
    by_name,
    examples,
    hostile,
    hostile_bytes,
    true_distances,
)
from tileknn.pipeline.kernels.costs import MOST_FILTERED_FEATURES
from tileknn.pipeline.kernels.filters import projection
from tileknn.pipeline.kernels.filters.centering import Centering
from tileknn.pipeline.kernels.filters.clustered import ClusteredFilter, tight_clusters
from tileknn.pipeline.kernels.filters.exact_bytes import ByteFilter
from tileknn.pipeline.kernels.filters.grid import GridFilter
from tileknn.pipeline.kernels.filters.products import BlasFilter, QuantizedFilter
from tileknn.pipeline.kernels.metric import L2, Metric
from tileknn.pipeline.kernels.rows import kernel_rows
from tileknn.pipeline.kernels.scratch import Scratch

FLOAT_FILTERS = [("8-bit", metric) for metric in FILTERED] + [
    ("blas", metric) for metric in FILTERED if metric.definition.filter_bound.norm == L2
]


def float_filter(kind, train, queries, metric, sample=None):
    """Loaded with `train`."""
    train, queries, scratch = (
        kernel_rows(train, train.dtype, metric),
        kernel_rows(queries, train.dtype, metric),
        Scratch(),
    )
    sample = train.between(0, 40) if sample is None else train.take(np.array(sample))
    centering = Centering.around(sample, metric)
    if kind == "projection":
        # A bound must hold for a basis that was fitted to other rows altogether.
        other, _ = hostile("low rank", 0, 200, 0, len(centering.center), np.float32)
        centering = replace(centering, basis=list(projection.bases(other, centering.order))[-1])
    if kind == "blas":
        made = BlasFilter(queries, centering, scratch)
    elif centering.order == 2:
        made = QuantizedFilter(queries, centering, scratch)
    else:
        made = GridFilter(queries, centering, sample, scratch)
    made.load(train)
    return made


def byte_filter(train, queries, metric):
    made = ByteFilter(kernel_rows(queries, queries.dtype, metric), metric.definition.filter_bound, Scratch())
    made.load(kernel_rows(train, train.dtype, metric))
    return made


def passing(made, rows, limits, ties_lose=False):
    """Queries × rows: whether the pair survives."""
    panels = np.arange(-(-rows // made.panel_rows))
    passed = np.zeros((len(limits), len(panels) * made.panel_rows + 64), bool)
    for batch in made.survivors(panels, limits, np.full(len(limits), ties_lose)):
        record, bit = np.nonzero(batch[:, 1:] >> np.arange(64) & 1)
        passed[batch[record, 0] >> 32, (batch[record, 0] & 0xFFFFFFFF) + bit] = True
    return passed[:, :rows]


def tight_limits(distances):
    ordered = np.sort(distances)
    yield np.full(len(distances), np.inf)
    for rank in sorted({0, 1, 2, 5, ordered.shape[1] // 3, ordered.shape[1] - 1}):
        yield ordered[:, min(rank, ordered.shape[1] - 1)].copy()


def assert_drops_no_neighbor(made, train, queries, metric):
    distances = true_distances(queries, train, metric)
    for limits in tight_limits(distances):
        assert passing(made, len(train), limits)[distances <= limits[:, None]].all()


def assert_is_exact(made, train, queries, metric):
    distances = true_distances(queries, train, metric)
    for exact in tight_limits(distances):
        # A seed from rows that were not bytes may put a limit anywhere.
        for limits in (exact, np.nextafter(exact, np.inf), exact * (1 - 2.0**-52), exact + 0.5):
            assert (passing(made, len(train), limits) == (distances <= limits[:, None])).all()
            assert (passing(made, len(train), limits, True) == (distances < limits[:, None])).all()


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize(
    ("kind", "metric"), FLOAT_FILTERS + [("projection", metric) for metric in PROJECTED], ids=by_name
)
@examples(8)
@given(
    SEEDS,
    st.integers(1, 150),
    st.integers(1, 20),
    st.sampled_from([1, 2, 3, 9, 48, 67, 200]),
    st.sampled_from([np.float64, np.float32]),
)
def test_a_float_filter_drops_no_neighbor(kind, metric, spoiler, seed, rows, queries, features, dtype):
    features = max(features, 48) if kind == "projection" else features
    train, queries = hostile(spoiler, seed, rows, queries, features, dtype)
    assert_drops_no_neighbor(float_filter(kind, train, queries, metric), train, queries, metric)


@pytest.mark.parametrize("metric", [*FILTERED, Metric("haversine")], ids=by_name)
def test_tight_clusters_are_found_under_every_bound(metric):
    homes = np.arange(120) % 3
    rows = np.array([[10, 40], [-30, 5], [60, -70]])[homes] + np.random.default_rng(0).normal(
        0, 1e-4, (120, 2)
    )
    limits, queries = (
        np.sort(true_distances(rows, rows, metric))[:, 30],
        kernel_rows(rows, rows.dtype, metric),
    )
    clusters = tight_clusters(queries, limits, metric, metric.definition.filter_bound)
    assert sorted(homes[members].tolist() for members in clusters) == [[0] * 40, [1] * 40, [2] * 40]


@pytest.mark.parametrize("metric", FILTERED, ids=by_name)
@examples(25)
@given(SEEDS, st.sampled_from(list(SPOILERS)), st.integers(1, 300), st.sampled_from([3, 67, 5000]))
def test_a_filter_for_each_of_any_clusters_drops_no_neighbor(metric, seed, spoiler, rows, features):
    train, queries = hostile(spoiler, seed, rows, 9, features)
    clusters, scratch = np.split(np.random.default_rng(seed).permutation(9), [1, 4]), Scratch()

    def build(members):
        centering = Centering.around(members, metric)
        if centering.order == 2:
            return QuantizedFilter(members, centering, scratch)
        return GridFilter(members, centering, members, scratch)

    made = ClusteredFilter(kernel_rows(queries, train.dtype, metric), clusters, build)
    made.load(kernel_rows(train, train.dtype, metric))
    assert_drops_no_neighbor(made, train, queries, metric)


@pytest.mark.parametrize("metric", PROJECTED, ids=by_name)
@examples(15)
@given(SEEDS)
def test_a_projection_that_loses_nothing_drops_no_neighbor(metric, seed):
    """Rows along one direction of the basis keep their whole distance, so only the slack protects them."""
    random = np.random.default_rng(seed)
    other, _ = hostile("low rank", 0, 200, 0, 60, np.float32)
    basis = list(projection.bases(other, Centering(metric, other[0], 1.0).order))[-1].astype(np.float64)
    used = basis[:, basis.any(axis=0)]
    rows = np.outer(random.uniform(1, 2, 120), used[:, 0]) + used[:, -1]
    train, queries = rows[:100], rows[100:]
    assert_drops_no_neighbor(float_filter("projection", train, queries, metric), train, queries, metric)


@pytest.mark.parametrize("order", [1, 2, np.inf])
@pytest.mark.parametrize("spoiler", ["low rank", "copies", "one huge column", "all equal", "on a line"])
def test_no_basis_lengthens_anything(order, spoiler):
    sample, _ = hostile(spoiler, 0, 300, 0, 200, np.float32)
    with np.errstate(all="ignore"):
        norms = [
            np.linalg.norm(basis.T.astype(np.float64), order) for basis in projection.bases(sample, order)
        ]
    assert norms
    assert all(norm <= 1 for norm in norms)


@pytest.mark.parametrize(("kind", "metric"), FLOAT_FILTERS, ids=by_name)
@pytest.mark.parametrize("spoiler", ["normal", "large offset", "tiny", "huge", "outliers"])
def test_a_float_filter_drops_most_rows(kind, metric, spoiler):
    train, queries = hostile(spoiler, 1, 1000, 20, 50)
    distances = all_distances(train, queries, metric.name, metric.p)
    limits = np.sort(distances)[:, 5].copy()
    in_vain = passing(float_filter(kind, train, queries, metric), 1000, limits) & (
        distances > limits[:, None]
    )
    assert np.median(in_vain.mean(axis=1)) < 0.14


@pytest.mark.parametrize("metric", EXACT_ON_BYTES, ids=by_name)
@examples(40)
@given(BYTE_LEVELS, SEEDS, st.integers(1, 150), st.integers(1, 14), st.integers(1, 140))
def test_the_byte_filter_is_exact(metric, levels, seed, rows, queries, features):
    train, queries = hostile_bytes(levels, seed, rows, queries, features)
    assert_is_exact(byte_filter(train, queries, metric), train, queries, metric)


def extreme_bytes(features):
    rows = np.repeat(np.uint8([0, 255, 255, 0, 128, 1]), features).reshape(6, features)
    rows[2:4, 0] = 7
    return rows


def test_the_byte_filter_is_exact_at_its_widest():
    rows = extreme_bytes(2**31 // 255**2)
    assert_is_exact(byte_filter(rows, rows, EUCLIDEAN), rows, rows, EUCLIDEAN)


@pytest.mark.parametrize(
    ("kind", "metric"), [("8-bit", EUCLIDEAN), ("8-bit", MANHATTAN), ("blas", EUCLIDEAN)], ids=by_name
)
def test_a_float_filter_does_not_overflow_at_its_widest(kind, metric):
    rows = extreme_bytes(MOST_FILTERED_FEATURES).astype(np.float32)
    assert_drops_no_neighbor(float_filter(kind, rows, rows, metric), rows, rows, metric)


def test_a_flood_of_survivors_comes_in_batches_and_none_is_lost():
    train, queries = hostile_bytes((0, 1), 0, 6400, 700, 4)
    made = byte_filter(train, queries, EUCLIDEAN)
    batches = made.survivors(np.arange(6400 // made.panel_rows), np.full(700, np.inf), np.zeros(700, bool))
    counts = [np.bitwise_count(batch[:, 1].view(np.uint64)).sum() for batch in batches]
    assert len(counts) > 1
    assert sum(counts) == 6400 * 700


def test_the_blas_filter_tells_wide_rows_apart():
    train, queries = hostile("normal", 0, 200, 4, 40_000, np.float32)
    distances = true_distances(queries, train, EUCLIDEAN)
    limits = np.sort(distances)[:, 5].copy()
    assert passing(float_filter("blas", train, queries, EUCLIDEAN), 200, limits).mean() < 0.05


@pytest.mark.parametrize("features", [2048, 2049, 60_000])
@examples(3)
@given(SEEDS)
def test_the_blas_filter_allows_for_roundings_that_all_point_one_way(features, seed):
    """A long sum of equal terms is rounded in the same direction again and again."""
    levels = np.random.default_rng(seed).uniform(-1, 1, (12, 1))
    rows = np.repeat(levels, features, axis=1).astype(np.float32)
    assert_drops_no_neighbor(float_filter("blas", rows, rows, EUCLIDEAN), rows, rows, EUCLIDEAN)
