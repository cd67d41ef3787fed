"""Haversine: against the oracle, against exact arithmetic, and each bound at its limit."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.pipeline.kernels.samples import (
    SEEDS,
    assert_right,
    assert_same,
    examples,
    plain,
    scan,
    true_distances,
)
from tests.pipeline.kernels.test_cells import Stored, fitted
from tests.pipeline.kernels.test_filters import assert_drops_no_neighbor, float_filter
from tests.pipeline.kernels.test_kdtree import through_trees
from tileknn.pipeline.kernels.cells.boxes import Boxes
from tileknn.pipeline.kernels.cells.centers import Centers
from tileknn.pipeline.kernels.cells.partition import Askers, points_of
from tileknn.pipeline.kernels.distance import pairwise
from tileknn.pipeline.kernels.metric import RADIANS, Metric
from tileknn.pipeline.kernels.topk import TopK

pytestmark = pytest.mark.slow

HAVERSINE, IN_RADIANS = Metric("haversine"), Metric("haversine", form=RADIANS)
PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494")
both_forms = pytest.mark.parametrize("metric", [HAVERSINE, IN_RADIANS], ids=["degrees", "radians"])


def _around(*centers):
    def draw(random, count):
        spread = 10.0 ** -random.integers(0, 15)
        return random.choice(centers, count) + spread * random.standard_normal((count, 2))

    return draw


PLACES = {
    "anywhere": lambda random, count: random.uniform(-1, 1, (count, 2)) * [90, 360],
    "a grid": lambda random, count: random.integers([-6, -24], [7, 25], (count, 2)) * 15.0,
    "a town": _around([48.85, 2.35]),
    "the poles": _around([90, 0], [90, 130], [-90, -20]),
    "the date line": _around([-17, 180], [-17, -180]),
    "antipodes": _around([40, -3], [-40, 177]),
    "right angles apart": _around([0, 45], [0, 135], [45, -45], [-45, -45]),
    "tiny": lambda random, count: random.standard_normal((count, 2)) * 10.0 ** -random.integers(140, 322),
}
KINDS = st.sampled_from(list(PLACES))


def places(kind, seed, rows, queries, metric=HAVERSINE, dtype=np.float64):
    with np.errstate(under="ignore"):
        values = np.clip(PLACES[kind](np.random.default_rng(seed), rows + queries), [-90, -360], [90, 360])
        values = (np.radians(values) if metric.form else values).astype(dtype)
    values[rows::5] = values[0]
    return values[:rows], values[rows:]


def _sine(angle):
    term = total = angle
    for power in range(3, 160, 2):
        term *= -angle * angle / (power * (power - 1))
        total += term
    return total


def is_arc(arc, margin, a, b, unit):
    """By the textbook's formula in 60 digits, the true arc is within the margin."""
    with localcontext(prec=60):
        (north, east), (other_north, other_east) = ([Decimal(x) * unit for x in place] for place in (a, b))
        cosines = _sine(PI / 2 - north) * _sine(PI / 2 - other_north)
        true = _sine((north - other_north) / 2) ** 2 + cosines * _sine((east - other_east) / 2) ** 2
        low, high = max(Decimal(arc) - Decimal(margin), Decimal(0)), min(Decimal(arc) + Decimal(margin), PI)
        tiny = Decimal("1e-50")
        return _sine(low / 2) ** 2 - tiny <= true <= _sine(high / 2) ** 2 + tiny


@both_forms
@pytest.mark.parametrize("kind", PLACES)
def test_distances_are_right_to_ten_nanometres(metric, kind):
    radius, unit = (1, 1) if metric.form else (6371.0088, PI / 180)
    for seed in range(6):
        train, queries = places(kind, seed, 8, 2, metric)
        for (query, row), distance in np.ndenumerate(pairwise(queries, train, metric)):
            assert is_arc(distance / radius, 1e-11 / 6371, queries[query], train[row], unit)


def test_one_place_has_many_names():
    names = np.array([[0, 180], [0, -180], [90, 17], [90, -101.5], [33.5, -10.25], [33.5, 349.75]])
    assert not np.diagonal(pairwise(names[::2], names[1::2], HAVERSINE)).any()
    assert pairwise(names[:1], np.zeros((1, 2)), HAVERSINE) == 6371.0088 * np.pi


@both_forms
@examples(60)
@given(KINDS, SEEDS, st.integers(1, 40), st.integers(1, 9), st.sampled_from(["f8", "f4", "f2"]))
def test_the_plain_scan_has_the_oracles_bits(metric, kind, seed, rows, k, dtype):
    train, queries = places(kind, seed, rows, 7, metric, dtype)
    assert_right(plain(train, queries, k, metric), train, queries, metric)
    assert pairwise(queries, train, metric).tobytes() == true_distances(queries, train, metric).tobytes()


@both_forms
@examples(40)
@given(KINDS, SEEDS)
def test_no_ceiling_drops_a_row_that_is_exactly_at_the_limit(metric, kind, seed):
    """Each query's limit is the distance of some row, which must then push a later one out."""
    train, queries = places(kind, seed, 200, 30, metric)
    distances = true_distances(queries, train, metric)
    limits = distances[:, :1]
    seeded = TopK(np.tile(limits, 200), np.full((30, 200), 10**6))
    nearest, indices = np.sort(distances), np.argsort(distances, kind="stable")
    expected = np.minimum(nearest, limits), np.where(nearest <= limits, indices, 10**6)
    assert_same(through_trees(train, queries, 200, metric, 1, seeded), expected)


@both_forms
@pytest.mark.parametrize("path", ["8-bit", "blas"])
@examples(40)
@given(KINDS, SEEDS)
def test_a_filter_drops_no_neighbor(metric, path, kind, seed):
    train, queries = places(kind, seed, 150, 13, metric)
    assert_drops_no_neighbor(float_filter(path, train, queries, metric), train, queries, metric)


@pytest.mark.parametrize("partition", [Boxes, Centers])
@examples(30)
@given(KINDS, SEEDS, st.sampled_from([1, 4, 40]))
def test_cells_give_the_oracles_answer(partition, kind, seed, k):
    train, queries = places(kind, seed, 150, 20)
    stored = Stored(train, fitted(partition, train, HAVERSINE, 12), HAVERSINE)
    assert_right(stored.search(queries, k), train, queries, HAVERSINE)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_many_places_get_a_tree(dtype):
    train, queries = places("anywhere", 0, 60_000, 10_000, dtype=dtype)
    search = scan(train, queries, 5, HAVERSINE, 30_000)
    assert search.paths == {"KD-tree"}
    assert_right([part[:10] for part in search.result()], train, queries[:10], HAVERSINE)


@pytest.mark.parametrize("longitude", [95, 126.87, 170])
def test_a_box_beyond_a_right_angle_is_not_ruled_out(longitude):
    """Its nearest corner lies inside the sphere."""
    train, queries = np.array([[0, longitude], [0, -longitude]]), np.zeros((1, 2))
    partition, zero = fitted(Boxes, train, HAVERSINE, 1), np.zeros(1, np.int64)
    askers = Askers(points_of(queries, HAVERSINE), zero - 1, zero, zero)  # At home in no cell.
    find = partition.pair_finder(Stored(train, partition, HAVERSINE).cells.bounds, askers, HAVERSINE)
    assert find(pairwise(queries, train, HAVERSINE).min(axis=1), 0, 1, np.empty(1, np.int64)) == 1
