import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import all_distances, nearest
from tests.pipeline.kernels.samples import (
    BYTE_LEVELS,
    EUCLIDEAN,
    IN_TREES,
    MANHATTAN,
    SEEDS,
    SPOILERS,
    assert_right,
    assert_same,
    by_name,
    drifting,
    examples,
    hostile,
    hostile_bytes,
    plain,
    scan,
)
from tileknn.pipeline.kernels.kdtree import KDTreeSearch
from tileknn.pipeline.kernels.kdtree_build import CHILDREN, START, STOP, build_tree
from tileknn.pipeline.kernels.kdtree_choice import intrinsic_dimension
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import contiguous, kernel_rows
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.scan import Scan
from tileknn.pipeline.kernels.topk import TopK


def through_trees(train, queries, k, metric, slabs, seed=None):
    search = KDTreeSearch(kernel_rows(queries, train.dtype, metric), metric)
    best = RunningTopK.start(len(queries), k, seed)
    for rows in np.array_split(np.random.default_rng(0).permutation(len(train)), slabs):
        search.add(kernel_rows(train[rows], train.dtype, metric), contiguous(rows, rows.dtype), best)
    return best.result()


@pytest.mark.parametrize("metric", IN_TREES, ids=by_name)
@examples(50)
@given(
    st.sampled_from(list(SPOILERS)),
    SEEDS,
    st.integers(3, 2000),
    st.sampled_from([1, 3, 7, 8, 21]),
    st.sampled_from([1, 7, 16, 50, 70]),
    st.integers(1, 3),
    st.sampled_from([np.float64, np.float32]),
)
def test_the_tree_keeps_every_neighbor_and_every_tie(metric, kind, seed, rows, features, k, slabs, dtype):
    train, queries = hostile(kind, seed, rows, 24, features, dtype)
    assert_right(through_trees(train, queries, k, metric, slabs), train, queries, metric)


def test_a_lopsided_tree_is_still_right():
    """Nearly every row sits at its column's maximum, so each split peels off a single one."""
    train = np.zeros((600, 1))
    train[::2, 0] = -(2.0 ** np.arange(300))
    assert_right(through_trees(train, train, 3, EUCLIDEAN, 1), train, train, EUCLIDEAN)


@pytest.mark.parametrize("metric", [*IN_TREES, Metric("minkowski", 1.5)], ids=by_name)
@examples(12)
@given(SEEDS, st.sampled_from([2, 9, 40]), st.sampled_from([1, 1e-160, 1e100]))
def test_a_row_at_the_limit_is_found_whatever_the_order_of_summation(metric, seed, features, scale):
    """The totals of permuted rows differ only by rounding, and each box of copies is a point."""
    random = np.random.default_rng(seed)
    row = random.uniform(1, 2, features) * scale
    train = np.repeat(random.permuted(np.tile(row, (12, 1)), axis=1), 70, axis=0)
    queries = np.full((1, features), 0.1 * scale)
    for limit in np.unique(all_distances(train, queries, metric.name, metric.p)):
        # Only rows within the limit can push these out.
        seeded = TopK(np.full((1, 840), limit), np.full((1, 840), 10**6))
        distances, indices = nearest(train, queries, 840, metric.name, metric.p)
        expected = np.minimum(distances, limit), np.where(distances <= limit, indices, 10**6)
        assert_same(through_trees(train, queries, 840, metric, 1, seeded), expected)


@examples(20)
@given(BYTE_LEVELS, SEEDS, st.integers(1, 10), st.sampled_from([1, 9, 70]))
def test_rows_of_bytes_that_search_themselves(levels, seed, features, k):
    train, _ = hostile_bytes(levels, seed, 400, 0, features)
    assert_right(through_trees(train, train, k, MANHATTAN, 1), train, train, MANHATTAN)


def test_a_tree_keeps_only_k_copies_of_a_common_row():
    train, _ = hostile("normal", 0, 20_000, 0, 3)
    train[np.arange(20_000) % 10 > 0] = train[1]
    numbers = contiguous(np.arange(20_000), np.dtype(np.int64))
    nodes = build_tree(kernel_rows(train, train.dtype, EUCLIDEAN), numbers, False, 5).nodes
    leaves = nodes[nodes[:, CHILDREN] == 0]
    assert (leaves[:, STOP] - leaves[:, START]).sum() == 2000 + 5


@pytest.mark.parametrize("k", [3, 40])
@pytest.mark.parametrize(("most_visits", "searched"), [(1, False), (1000, True)])
def test_a_trial_leaves_no_trace(k, most_visits, searched):
    train, queries = hostile("normal", 0, 900, 100, 3)
    search = KDTreeSearch(kernel_rows(queries, train.dtype, EUCLIDEAN), EUCLIDEAN)
    best, numbers = RunningTopK.start(100, k, None), contiguous(np.arange(900), np.dtype(np.int64))
    assert search.add(kernel_rows(train, train.dtype, EUCLIDEAN), numbers, best, most_visits) == searched
    assert_same(best.result(), plain(train[: 900 * searched], queries, k, EUCLIDEAN))


@pytest.mark.parametrize("dimension", [1, 2, 4])
def test_the_intrinsic_dimension_is_that_of_a_curled_sheet(dimension):
    random = np.random.default_rng(0)
    rows = 1e6 + np.sin(random.random((5000, dimension)) @ random.normal(size=(dimension, 100)))
    found = intrinsic_dimension(kernel_rows(rows, rows.dtype, EUCLIDEAN))
    assert found == pytest.approx(dimension, rel=0.3)


@pytest.mark.parametrize("metric", IN_TREES, ids=by_name)
@pytest.mark.parametrize("kind", ["sorted by time", "random walk"])
def test_many_columns_of_few_directions_get_a_tree(kind, metric):
    train, queries = drifting(kind, 0, 40_000, 4000, 16)
    search = scan(train, queries, 5, metric)
    assert search.paths == {"KD-tree"} or (metric.definition.unit_rows and kind == "sorted by time")
    assert_right([part[:10] for part in search.result()], train, queries[:10], metric)


@pytest.mark.parametrize(("directions", "has_tree"), [(4, True), (8, False)])
def test_few_training_rows_get_a_tree_where_a_filter_would_barely_warm_up(directions, has_tree):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(22_000, directions)) @ np.linalg.qr(rng.normal(size=(8, 8)))[0][:directions]
    scan = Scan(rows[2000:], 5, Metric("euclidean"), expected_rows=2000)
    scan.add(rows[:2000], np.arange(2000))
    assert ("KD-tree" in scan.paths) == has_tree


def test_the_tree_gives_way_to_the_filters_and_comes_back_as_the_rows_change():
    walk, queries = drifting("random walk", 0, 60_000, 4000, 16)
    noise = 100 * hostile("normal", 0, 30_000, 0, 16)[0]
    train, taken = np.concatenate([noise, walk]), []
    search = scan(train[:0], queries, 5, EUCLIDEAN)
    for rows in np.split(np.arange(len(train)), 3):
        search.paths.clear()
        search.add(train[rows], rows)
        taken.append(search.paths == {"KD-tree"})
    assert taken == [False, True, True]
    assert_right([part[:10] for part in search.result()], train, queries[:10], EUCLIDEAN)
