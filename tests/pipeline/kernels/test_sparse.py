"""Sparse rows: the bits of the dense twin, and the inverted index at its limits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import oracle
from tests.pipeline.kernels.samples import (
    EVERY_METRIC,
    SEEDS,
    SPOILERS,
    assert_right,
    by_name,
    examples,
    hostile,
)
from tileknn.pipeline.kernels.finds import FindsWithin, NearestFinds
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.sparse.inverted import INVERTED_INDEX
from tileknn.pipeline.kernels.sparse.splice import LOPSIDED
from tileknn.pipeline.kernels.tags import Tagger
from tileknn.pipeline.kernels.topk import TopK
from tileknn.storage.sparse_matrix import SparseMatrix

QUICK = [Metric(name) for name in ("cosine", "euclidean", "ip")]
METRICS = [
    pytest.param(metric, id=by_name(metric), marks=() if metric in QUICK else pytest.mark.slow)
    for metric in (*EVERY_METRIC, Metric("minkowski", 2.5))
    if metric.definition.skips_zeros
]
KINDS = st.sampled_from([*SPOILERS, "counts", "flags", "unit length"])


def thinned(kind, seed, rows, queries, features, density, metric):
    """Hostile rows, most of whose values are 0. Some queries are training rows."""
    random = np.random.default_rng(seed)
    values = np.vstack(hostile(kind if kind in SPOILERS else "normal", seed, rows, queries, features))
    values = {"counts": np.rint(2 * values), "flags": np.ones_like(values)}.get(kind, values)
    values = np.where(random.random(values.shape) < density * 2 * random.random(features), values, 0)
    if metric.definition.unit_rows or kind == "unit length":
        empty = ~values.any(axis=1)
        values[empty, random.integers(0, features, empty.sum())] = 1
    if kind == "unit length":
        values /= np.linalg.norm(values, axis=1, keepdims=True)
    values[rows::5] = values[random.integers(0, rows, len(values[rows::5]))]
    return values[:rows], values[rows:]


def slabs_of(train, size, order=None, tagger=None, groups=None):
    order = np.arange(len(train)) if order is None else order
    for rows in np.split(order, range(size, len(order), size)):
        yield SparseMatrix.of(train[rows]), rows if tagger is None else tagger.tagged(rows, groups[rows])


def search(train, queries, k, metric, slab=10**9, order=None):
    finds = NearestFinds(SparseMatrix.of(queries), metric, Tagger(), TopK.empty(len(queries), k))
    finds.scan(slice(None), slabs_of(train, slab, order), len(train))
    return finds


@pytest.mark.parametrize("metric", METRICS)
@examples(120)
@given(
    KINDS,
    SEEDS,
    st.sampled_from([1, 7, 8, 9, 43, 200]),
    st.sampled_from([0.01, 0.05, 0.3]),
    st.sampled_from([1, 3, 40]),
    st.sampled_from([11, 1000]),
    st.booleans(),
)
def test_the_bits_of_the_dense_twin(metric, kind, seed, features, density, k, slab, shuffled):
    train, queries = thinned(kind, seed, 90, 70, features, density, metric)
    order = np.random.default_rng(seed).permutation(len(train)) if shuffled else None
    assert_right(search(train, queries, k, metric, slab, order).result(), train, queries, metric)


@pytest.mark.parametrize("metric", [one for one in METRICS if one.values[0].name != "minkowski"])
@examples(40)
@given(KINDS, SEEDS, st.sampled_from([0.02, 0.2]), st.floats(0, 1))
def test_a_radius_on_a_tie_among_other_groups(metric, kind, seed, density, share):
    train, queries = thinned(kind, seed, 60, 20, 37, density, metric)
    groups = np.arange(60) % 3, np.arange(20) % 4
    radius = np.quantile(oracle.all_distances(train, queries, metric.name), share, method="nearest")
    found, tagger = [], Tagger(groups[1])
    finds = FindsWithin(
        SparseMatrix.of(queries), metric, tagger, radius, lambda pairs: found.extend(zip(*pairs, strict=True))
    )
    finds.scan(slice(None), slabs_of(train, 25, None, tagger, groups[0]), len(train))
    lists = oracle.lists(train, queries, metric.name, radius=radius, among="other-groups", groups=groups)
    pairs = [
        (query, *pair) for query, (near, rows) in enumerate(lists) for pair in zip(rows, near, strict=True)
    ]
    assert sorted(found) == sorted(pairs)


def test_without_a_bound_every_pair_is_measured():
    metric = Metric("chebyshev")
    train, queries = thinned("normal", 0, 90, 70, 43, 0.3, metric)
    assert_right((finds := search(train, queries, 3, metric, slab=40)).result(), train, queries, metric)
    assert finds.paths == {"plain scan"}


@pytest.mark.parametrize("metric", QUICK, ids=by_name)
def test_rows_that_share_no_term(metric):
    """Under cosine only rounding orders them, and under inner products only their numbers."""
    random, values = np.random.default_rng(0), np.zeros((320, 64))
    values[:300, :32], values[300:, 32:] = random.random((300, 32)), random.random((20, 32))
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    train, queries = (part[:, np.arange(64) * 27 % 64] for part in np.split(values, [300]))
    finds = search(train, queries, 5, metric, slab=100)
    assert_right(found := finds.result(), train, queries, metric)
    assert finds.paths == {INVERTED_INDEX}
    assert (found.indices == np.arange(5)).all() == (metric.name == "ip")


@pytest.mark.parametrize("metric", QUICK[:2], ids=by_name)
@pytest.mark.parametrize("width", [13, 205, 2000])
def test_the_order_of_disjoint_rows_of_any_length(metric, width):
    """Some are too long for a panel. Each column is either the queries' or the training rows'."""
    random = np.random.default_rng(width)
    values = random.random((230, width)) * (random.random((230, width)) < random.random((230, 1)))
    is_asked = np.r_[True, False, random.random(width - 2) < 0.5]
    values[:, :2], values[:200, is_asked], values[200:, ~is_asked] = 0.3, 0, 0
    train, queries = np.split(values / np.linalg.norm(values, axis=1, keepdims=True), [200])
    assert_right(search(train, queries, 3, metric).result(), train, queries, metric)


@pytest.mark.parametrize("metric", METRICS)
@examples(60)
@given(
    st.sampled_from(list(SPOILERS)),
    SEEDS,
    st.sampled_from([64, 135, 1000, 2051]),
    st.sampled_from([0.2, 1]),
    st.sampled_from([slice(None), slice(3, None, 8), slice(None, 12), slice(-12, None)]),
    st.sampled_from([slice(None), slice(3, None, 8), slice(200, -200)]),
)
def test_short_rows_meet_far_longer_ones(metric, kind, seed, features, density, short_place, long_place):
    """Either kind may keep to one lane, or to a stretch of columns that the other lacks."""
    random, columns = np.random.default_rng(seed), np.arange(features)
    values = np.vstack(hostile(kind, seed, 14, 10, features))
    is_set = np.zeros(values.shape, bool)
    is_set[::3, long_place] = random.random(is_set[::3, long_place].shape) < density
    for row in is_set:
        row[random.choice(columns[short_place], random.integers(0, features // LOPSIDED + 1))] = True
    values = np.where(is_set, values, 0)
    if metric.definition.unit_rows:
        values[~values.any(axis=1), 0] = 1
    train, queries = np.split(values, [14])
    assert_right(search(train, queries, 14, metric, slab=9).result(), train, queries, metric)


def test_products_that_cancel():
    """The true sum, in its lanes, is positive where the overlap in column order is 0 or less."""
    train, queries = np.zeros((3, 16)), np.ones((1, 16))
    train[1, [0, 1, 8]], train[2, [0, 1, 8, 9]] = (2.0**60, 1, -(2.0**60)), (2.0**60, 2, -(2.0**60), -1.5)
    found = search(train, queries, 2, Metric("ip")).result()
    assert (found.indices.tolist(), found.distances.tolist()) == ([[1, 2]], [[-1, -0.5]])


def test_the_last_columns_of_the_widest_rows():
    width, starts = 2**31 - 1, np.arange(4) * 2
    columns = np.int32([0, width - 1, width - 9, width - 1, 5, 13])
    rows = SparseMatrix(starts, columns, np.float32([3, 1, 4, 1, 2, 2]), width)
    finds = NearestFinds(rows[:1], Metric("euclidean"), Tagger(), TopK.empty(1, 3))
    finds.scan(slice(None), [(rows, np.arange(3))], 3)
    assert [part.tolist() for part in finds.result()] == [[[0, 18**0.5, 5]], [[0, 2, 1]]]
