"""Attacks on the search through stored codes, whose centering has never seen the queries."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import all_distances
from tests.pipeline.kernels.samples import COSINE, SEEDS, SPOILERS, assert_right, by_name, examples, hostile
from tests.pipeline.kernels.test_second_look import LOOKED_AT
from tileknn.pipeline.kernels.filters.centering import UNDERFLOW, Centering
from tileknn.pipeline.kernels.filters.code_records import fit_centering, make_records, read_records
from tileknn.pipeline.kernels.filters.refine import refine
from tileknn.pipeline.kernels.filters.sieve import Piece, Sieve
from tileknn.pipeline.kernels.rows import frozen, kernel_rows
from tileknn.pipeline.kernels.running_pairs import RunningPairs
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.scratch import Scratch
from tileknn.pipeline.kernels.tags import NO_TAGS


def sift_all(train, queries, metric, best, settle, projects):
    """Two pieces. Any orthonormal columns are a basis, and the first half of the features are such."""
    full = fit_centering(train.between(0, 40), metric, 0.1, projects=False)
    width = train.values.shape[1]
    tested = (
        replace(full, basis=np.eye(width, width // 2, dtype=np.float32)) if projects and width > 1 else full
    )
    sieve, scratch = Sieve(queries, tested, best, settle), Scratch()
    for rows in np.array_split(np.arange(len(train.values)), 2):
        codes = {
            one.width: read_records(make_records(one, train.take(rows), scratch), scratch, str(one.width))
            for one in (full, tested)
        }
        assert not len(sieve.sift(Piece(codes[tested.width], codes[width], rows, rows), lambda: False))
    sieve.settle()
    return sieve


def sifted(train, queries, k, metric, *, projects=False):
    """The k nearest, and the number of true distances that they took."""
    train, queries = (kernel_rows(rows, train.dtype, metric) for rows in (train, queries))
    best, numbers = RunningTopK.start(len(queries.values), k, None), frozen(np.arange(len(train.values)))

    def settle(heads):
        refine(np.c_[heads, np.ones_like(heads)], queries, train, numbers, metric, best.limits(), best)

    settled = sift_all(train, queries, metric, best, settle, projects).settled
    return best.result(), settled


CASES = (
    SEEDS,
    st.integers(3, 700),
    st.sampled_from([1, 2, 67, 200]),
    st.sampled_from([np.float64, np.float32]),
)


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("metric", LOOKED_AT, ids=by_name)
@examples(4)
@given(*CASES, st.sampled_from([1, 4, 40]), st.booleans(), st.none() | st.sampled_from(list(SPOILERS)))
def test_no_neighbor_is_dropped(metric, spoiler, seed, rows, features, dtype, k, projects, strangers):
    train, queries = hostile(spoiler, seed, rows, 13, features, dtype)
    if strangers is not None:
        queries[::2] = hostile(strangers, seed + 1, 1, 7, features, dtype)[1]
    assert_right(sifted(train, queries, k, metric, projects=projects)[0], train, queries, metric)


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("metric", LOOKED_AT, ids=by_name)
@examples(3)
@given(*CASES, st.booleans())
def test_a_pair_exactly_at_the_limit_passes(metric, spoiler, seed, rows, features, dtype, projects):
    train, queries = hostile(spoiler, seed, rows, 7, features, dtype)
    distances, passed = all_distances(train, queries, metric.name, 2), []
    best = RunningPairs.start(7, radius := np.sort(distances, axis=None)[seed % distances.size], NO_TAGS)
    sift_all(
        *(kernel_rows(one, dtype, metric) for one in (train, queries)), metric, best, passed.extend, projects
    )
    assert {query << 32 | row for query, row in np.argwhere(distances <= radius)} <= set(passed)
    assert len(set(passed)) == len(passed)


@pytest.mark.parametrize("metric", LOOKED_AT, ids=by_name)
def test_the_reach_of_an_upper_bound_is_at_most_what_the_kernel_takes(metric):
    uppers = np.r_[UNDERFLOW, 2.0 ** np.arange(-50, 44, 0.37)]
    for gain in (2.0**-500, 2.0**-30, 1.0, 2.0**500, 2.0**1023):
        centering = Centering(metric, np.zeros(1), gain)
        floor, limits = 2 * centering.reach(centering.farthest(np.zeros(1))), centering.farthest(uppers)
        assert (centering.reach(limits) <= uppers * (1 + 2.0**-20) + floor)[limits < np.inf].all()


def test_more_pairs_than_can_wait_are_settled_on_the_way():
    train, queries = hostile("near ties", 0, 2000, 250, 3)
    train = train[0] + 1e-9 * train
    train[:40] *= -np.arange(40)[:, None] - 1  # The centering is fitted to these.
    found, settled = sifted(train, queries, 2, COSINE)
    assert_right(found, train, queries, COSINE)
    assert settled > 200 * 1900


def test_few_rows_get_the_true_distance():
    train, queries = hostile("normal", 0, 3000, 50, 200)
    found, settled = sifted(train, queries, 10, COSINE)
    assert_right(found, train, queries, COSINE)
    assert settled < 4 * 10 * 50
