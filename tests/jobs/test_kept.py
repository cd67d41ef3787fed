"""A fitted estimator keeps an index, and answers from it with the bits of a job."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone

from tests import oracle
from tests.pipeline.kernels.samples import never_constant
from tileknn import InputError, KNeighborsClassifier, NearestNeighbors
from tileknn.pipeline.kernels.kdtree_index import TreeIndex

ROWS = np.random.default_rng(0).integers(1, 40, (5000, 3)) / 4  # Full of ties.
QUERIES = ROWS[:30] + 0.125


@pytest.fixture
def built(monkeypatch):
    """The dtype and the largest k of each tree that is built."""
    trees, build = [], TreeIndex.__init__

    def watch(self, rows, numbers, dtype, metric, k, run):
        trees.append((dtype.name, k))
        build(self, rows, numbers, dtype, metric, k, run)

    monkeypatch.setattr(TreeIndex, "__init__", watch)
    return trees


def assert_nearest(fitted, rows, queries, k, metric="euclidean"):
    for ours, right in zip(
        fitted.kneighbors(queries, k), oracle.nearest(rows, queries, k, metric), strict=True
    ):
        assert np.array_equal(ours, right)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_second_search_builds_the_tree_for_all_later_ones(built, metric):
    fitted = NearestNeighbors(metric=metric).fit(ROWS)
    for k, trees in ((5, 0), (5, 1), (2, 1), (5, 1)):
        assert_nearest(fitted, ROWS, QUERIES, k, metric)
        assert len(built) == trees


def test_a_tree_that_cannot_serve_is_replaced(built):
    rows = np.repeat(ROWS[:50], 200, axis=0).astype(np.float32)
    fitted = NearestNeighbors().fit(rows)
    for queries, k in ((rows[:9], 2), (rows[:9], 2), (QUERIES + 1e-9, 2), (rows[:9], 40), (QUERIES, 3)):
        assert_nearest(fitted, rows, queries, k)
    assert built == [("float32", 2), ("float64", 2), ("float64", 40)]


def test_other_parameters_and_another_fit_drop_the_tree():
    fitted = NearestNeighbors().fit(ROWS)
    for _ in range(2):
        assert_nearest(fitted, ROWS, QUERIES, 5)
    assert_nearest(fitted.set_params(p=1), ROWS, QUERIES, 5, "manhattan")
    assert_nearest(fitted.set_params(p=2), ROWS, QUERIES, 5)
    assert_nearest(fitted, ROWS, QUERIES, 5)
    assert_nearest(fitted.fit(ROWS[::-1]), ROWS[::-1], QUERIES, 5)


def test_threads_share_one_tree_and_copies_have_none(built):
    fitted, queries = KNeighborsClassifier(n_jobs=2).fit(ROWS, ROWS[:, 0] > 5), np.tile(ROWS, (2, 1)) + 0.1
    size, first = len(pickle.dumps(fitted)), fitted.predict_proba(queries)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(one, first) for one in pool.map(fitted.predict_proba, [queries] * 6))
    assert len(built) == 1
    assert len(pickle.dumps(fitted)) == size
    for copy in (pickle.loads(pickle.dumps(fitted)), clone(fitted).fit(ROWS, ROWS[:, 0] > 5)):
        assert np.array_equal(copy.predict_proba(queries), first)


@pytest.mark.parametrize(
    ("metric", "queries", "k"),
    [
        ("correlation", np.zeros((1, 3)), 5),
        ("euclidean", QUERIES * 1e200, 5),
        ("euclidean", QUERIES, np.int64(5001)),
    ],
)
def test_bad_searches_are_refused_in_the_same_words(built, metric, queries, k):
    fitted, errors = NearestNeighbors(metric=metric).fit(never_constant(ROWS)), set()
    for _ in range(3):
        with pytest.raises(InputError) as refusal:
            fitted.kneighbors(queries, k)
        errors.add(str(refusal.value))
        fitted.kneighbors(never_constant(QUERIES))
    assert built
    assert len(errors) == 1


def test_no_tree_is_kept_that_the_ceiling_has_no_room_for(built):
    rows = np.random.default_rng(0).random((600_000, 3))
    fitted = NearestNeighbors(memory="500MB").fit(rows)
    for _ in range(2):
        assert_nearest(fitted, rows, rows[:1], 5)
    assert not built
