"""One tree of all rows, built by branches and searched under guessed limits, gives the oracle's bits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import oracle
from tests.pipeline.kernels.samples import (
    EUCLIDEAN,
    IN_TREES,
    SEEDS,
    SPOILERS,
    assert_right,
    assert_same,
    by_name,
    examples,
    hostile,
)
from tileknn.pipeline.kernels import kdtree_index
from tileknn.pipeline.kernels.kdtree_index import TreeIndex


def last_first(tasks):
    for task in reversed(list(tasks)):
        task()


def index_of(train, metric, k):
    return TreeIndex(train, np.arange(len(train)), train.dtype, metric, k, last_first)


@pytest.fixture
def served(monkeypatch):
    """For each search, the number of queries that a guess has served."""
    counts, sweep = [], kdtree_index.sweep_tree
    monkeypatch.setattr(kdtree_index, "sweep_tree", lambda *given: counts.append(sweep(*given)))
    return counts


@pytest.mark.parametrize(
    "metric",
    [one if one == EUCLIDEAN else pytest.param(one, marks=pytest.mark.slow) for one in IN_TREES],
    ids=by_name,
)
@examples(60)
@given(
    st.sampled_from(list(SPOILERS)),
    SEEDS,
    st.integers(50, 2000),
    st.sampled_from([1, 2, 3, 7, 8]),
    st.sampled_from([1, 7, 16, 32, 50]),
)
def test_every_neighbor_and_every_tie_is_kept(metric, kind, seed, rows, features, k):
    train, queries = hostile(kind, seed, rows, 150, features)
    assert_right(index_of(train, metric, k).nearest(queries, k), train, queries, metric)


@pytest.mark.parametrize("scale", [1, 0.1, 1e-160, 5e-324])
@pytest.mark.parametrize("blur", [0, 1e-15, 1e-6])
def test_rows_at_the_guess_and_rows_that_share_a_rank_come_in_the_one_order(served, scale, blur):
    """On a lattice, each query's k-th distance is the guess, and several rows lie at it or very near."""
    random = np.random.default_rng(0)
    train = random.permutation(np.indices((25, 25)).reshape(2, -1).T)
    train = (train + blur * random.standard_normal(train.shape)) * scale
    assert_right(index_of(train, EUCLIDEAN, 7).nearest(train, 7), train, train, EUCLIDEAN)
    assert served[0] > 400 or scale < 1e-100


@pytest.mark.parametrize("own", [np.arange(900), np.arange(300, 500), np.arange(0, 900, 7), np.arange(3)])
@pytest.mark.parametrize("copies", [1, 3, 90])
def test_a_row_is_not_its_own_neighbor_even_if_its_copies_crowd_it_out(own, copies):
    train = np.tile(np.random.default_rng(0).random((900 // copies, 2)), (copies, 1))
    distances, indices = oracle.padded(oracle.lists(train, k=4), 4)
    assert_same(index_of(train, EUCLIDEAN, 5).nearest(train[own], 4, own), (distances[own], indices[own]))


def test_a_branch_that_runs_out_of_nodes_is_still_right():
    train = np.zeros((3000, 1))
    train[::3, 0] = -(1.4 ** np.arange(1000))
    assert_right(index_of(train, EUCLIDEAN, 3).nearest(train[:400], 3), train, train[:400], EUCLIDEAN)
