"""The one distance: against the oracle, against exact arithmetic, and on the cases where others go wrong."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import all_distances
from tests.pipeline.kernels.samples import (
    COSINE,
    EUCLIDEAN,
    EVERY_METRIC,
    SEEDS,
    SPOILERS,
    assert_right,
    assert_same,
    by_name,
    examples,
    hostile,
    never_constant,
    plain,
    scan,
)
from tileknn.pipeline.kernels.distance import pairwise
from tileknn.pipeline.kernels.metric import Metric

FRACTIONAL = [Metric("minkowski", p) for p in (1.01, 2.5, 700.5)]
UNSIGNED = [metric for metric in EVERY_METRIC if not metric.definition.signed]
DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]


@pytest.mark.parametrize("metric", EVERY_METRIC + FRACTIONAL, ids=by_name)
@examples(60)
@given(
    st.sampled_from(list(SPOILERS)),
    SEEDS,
    st.integers(1, 40),
    st.integers(1, 7),
    st.integers(1, 35),
    st.integers(1, 50),
)
def test_plain_scan_has_the_oracles_bits(metric, kind, seed, rows, queries, features, k):
    train, queries = hostile(kind, seed, rows, queries, features)
    if metric.definition.centered_rows:
        train, queries = never_constant(train), never_constant(queries)
    assert_right(plain(train, queries, k, metric), train, queries, metric)
    assert (pairwise(queries, train, metric) == all_distances(train, queries, metric.name, metric.p)).all()


# For arrays of `Decimal`.
TEXTBOOK = {
    "euclidean": lambda a, b, p: sum((a - b) ** 2).sqrt(),
    "sqeuclidean": lambda a, b, p: sum((a - b) ** 2),
    "manhattan": lambda a, b, p: sum(abs(a - b)),
    "chebyshev": lambda a, b, p: max(abs(a - b)),
    "cosine": lambda a, b, p: 1 - sum(a * b) / (sum(a * a) * sum(b * b)).sqrt(),
    "correlation": lambda a, b, p: TEXTBOOK["cosine"](a - sum(a) / len(a), b - sum(b) / len(b), p),
    "minkowski": lambda a, b, p: sum(abs(a - b) ** p) ** (1 / p),
    "ip": lambda a, b, p: -sum(a * b),
    "hamming": lambda a, b, p: sum(a != b) / len(a),
    "jaccard": lambda a, b, p: sum((a != 0) != (b != 0)) / sum((a != 0) | (b != 0)),
}


def exact_distance(a, b, metric):
    with localcontext(prec=60, Emax=10**9, Emin=-(10**9)):
        a, b = (np.array([Decimal(x) for x in row]) for row in (a, b))
        return float(TEXTBOOK[metric.name](a, b, Decimal(metric.p)))


@pytest.mark.parametrize("metric", EVERY_METRIC + FRACTIONAL, ids=by_name)
@pytest.mark.parametrize("magnitude", [1e-320, 1e-200, 1e-136, 1e-3, 1.0, 1e3, 1e100, "largest"])
def test_distances_are_right_at_any_magnitude(metric, magnitude):
    magnitude = metric.definition.largest_magnitude(19) if magnitude == "largest" else magnitude
    rows = np.random.default_rng(0).uniform(-1, 1, (5, 19))
    rows[0], rows[1] = 1, -1
    rows[:2, 0] *= -1  # Or they would be constant.
    rows *= magnitude
    expected = [exact_distance(rows[0], row, metric) for row in rows[1:]]
    np.testing.assert_allclose(pairwise(rows[:1], rows[1:], metric)[0], expected, rtol=2e-13, atol=5e-324)


@pytest.mark.parametrize("metric", FRACTIONAL, ids=by_name)
def test_a_fractional_p_orders_the_near_ties_of_small_integers_as_the_oracle_does(metric):
    train, queries = np.split(np.random.default_rng(0).integers(0, 10, (700, 9)), [500])
    distances = all_distances(train, queries, metric.name, metric.p)
    assert (pairwise(queries, train, metric) == distances).all()
    nearest = np.sort(distances)[:, :9], np.argsort(distances, kind="stable")[:, :9]
    assert_same(plain(train, queries, 9, metric), nearest)


@pytest.mark.parametrize("metric", UNSIGNED + FRACTIONAL[:1], ids=by_name)
def test_each_row_is_its_own_nearest_at_exactly_zero(metric):
    rows = np.random.default_rng(0).standard_normal((300, 128)).clip(0)
    distances, indices = scan(rows, rows, 1, metric).result()
    assert (indices[:, 0] == np.arange(300)).all()
    assert not distances.any()


@pytest.mark.parametrize("expected_rows", [0, 10**9])
def test_the_same_values_in_any_dtypes_give_the_same_bits(expected_rows):
    bits = np.random.default_rng(0).integers(0, 2, (640, 16))
    train, queries = bits[:600], bits[600:]
    expected = plain(train, queries, 5, EUCLIDEAN)
    assert_right(expected, train, queries, EUCLIDEAN)
    for first in DTYPES:
        for second in DTYPES:
            search = scan(train.astype(first), queries.astype(second), 5, EUCLIDEAN, 250, expected_rows)
            assert_same(search.result(), expected)


def _offset_rows():
    train = np.full((3, 128), 10_000, np.float32)
    train[:, 0] += [3, 1, 0]
    return train, np.full((1000, 128), 10_000, np.float32)


def _one_apart_in_200_million():
    train = np.full((2, 3072), 255, np.uint8)
    train[:, -1] = [1, 0]
    return train, np.zeros((8, 3072), np.uint8)


CASES = {
    "float32 cancellation": (*_offset_rows(), [2, 1, 0], [0, 1, 3]),
    "float64 cancellation": (1.7e9 + np.array([[3.0], [1], [0]]), np.array([[1.7e9]]), [2, 1, 0], [0, 1, 3]),
    "ties by row": (np.array([[1], [1], [1], [1], [0]]), np.array([[0]]), [4, 0, 1], [0, 1, 1]),
    "uint8 wraparound": (np.uint8([[16], [3]]), np.zeros((8, 1), np.uint8), [1, 0], [3, 16]),
    "int8 wraparound": (np.int8([[127], [3]]), np.full((8, 1), -128, np.int8), [1, 0], [131, 255]),
    "float32 too coarse": (*_one_apart_in_200_million(), [1, 0], np.sqrt([199_691_775, 199_691_776])),
    "large integers": (np.array([[2**53], [2**53 - 1]]), np.array([[2**53 - 3]]), [1, 0], [2, 3]),
    # The sums are 1 + 2^-52 and 1, so an order by sums would put the second row first.
    "two sums with one root": (np.array([[1, 2.0**-26], [1, 0]]), np.zeros((20, 2)), [0, 1], [1, 1]),
}


@pytest.mark.parametrize("expected_rows", [0, 10**9])
@pytest.mark.parametrize("case", CASES)
def test_known_answers(case, expected_rows):
    train, queries, rows, distances = CASES[case]
    found = scan(train, queries, len(rows), EUCLIDEAN, expected_rows=expected_rows).result()
    assert (found.indices == rows).all()
    assert (found.distances == distances).all()


def test_whole_roots_are_exact_where_they_can_be():
    assert pairwise(np.zeros((1, 3)), np.array([[3, 4, 5]]), Metric("minkowski", 3)) == 6


def test_cosine_resolves_tiny_angles():
    angle = pairwise(np.array([[1.0, 0]]), np.array([[1e300, 1e288]]), COSINE)
    np.testing.assert_allclose(angle, 0.5e-24, rtol=1e-12)


@pytest.mark.parametrize("metric", [EUCLIDEAN, COSINE], ids=by_name)
def test_a_million_features(metric):
    rows = np.random.default_rng(0).integers(0, 2, (7, 1_000_000), np.uint8) * np.uint8(255)
    assert_right(scan(rows[:3], rows[3:], 2, metric).result(), rows[:3], rows[3:], metric)
