"""Attacks on both sides of the second look's bound, with every pair let through to it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import all_distances
from tests.pipeline.kernels.samples import (
    COSINE,
    FILTERED,
    SEEDS,
    SPOILERS,
    assert_right,
    by_name,
    examples,
    hostile,
)
from tileknn.pipeline.kernels.filters import second_look
from tileknn.pipeline.kernels.filters.centering import UNDERFLOW, Centering
from tileknn.pipeline.kernels.filters.products import QuantizedFilter
from tileknn.pipeline.kernels.metric import L2
from tileknn.pipeline.kernels.rows import frozen, kernel_rows
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.scratch import Scratch

LOOKED_AT = [
    metric for metric in FILTERED if (bound := metric.definition.filter_bound).norm == L2 and bound.distance
]


def look_at_all(train, queries, k, metric, pieces):
    """The result, and the limits that each piece had reached before any of its rows had to be read."""
    train, queries = (kernel_rows(rows, train.dtype, metric) for rows in (train, queries))
    count, sample, scratch, limits = len(queries.values), train.between(0, 40), Scratch(), []
    centering = Centering.around(sample, metric)
    best = RunningTopK.start(count, k, None)
    look = second_look.SecondLook(queries, centering, best, scratch)
    filling = QuantizedFilter(queries, centering, scratch, look)
    for rows in np.array_split(np.arange(len(train.values)), pieces):
        filling.load(train.take(rows))
        look.begin(train.take(rows), frozen(rows))
        for start in range(0, len(rows), 64):
            look.offer(np.c_[np.arange(count) << 32 | start, np.full(count, -1)], look.limits())
        limits.append(look.limits())
        look.end()
    return best.result(), limits


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("metric", LOOKED_AT, ids=by_name)
@examples(5)
@given(
    SEEDS,
    st.integers(3, 400),
    st.sampled_from([1, 2, 67, 200]),
    st.sampled_from([1, 4, 40]),
    st.sampled_from([np.float64, np.float32]),
    st.integers(1, 3),
)
def test_no_neighbor_is_dropped_and_no_limit_is_too_low(
    metric, spoiler, seed, rows, features, k, dtype, pieces
):
    train, queries = hostile(spoiler, seed, rows, 12, features, dtype)
    found, limits = look_at_all(train, queries, k, metric, pieces)
    assert_right(found, train, queries, metric)
    assert (np.array(limits) >= found.distances[:, -1]).all()


@pytest.mark.parametrize("metric", LOOKED_AT, ids=by_name)
def test_rows_that_are_clipped_alike_give_no_limit(metric):
    train, queries = hostile("normal", 0, 100, 5, 8)
    train, queries = 1 + 1e-15 * train, 1 + 1e-15 * queries
    train[60:, 0], queries[:, 0] = np.linspace(2, 3, 40), 5
    assert_right(look_at_all(train, queries, 3, metric, 1)[0], train, queries, metric)


@pytest.mark.parametrize("metric", LOOKED_AT, ids=by_name)
def test_a_limit_survives_the_way_to_a_length_and_back(metric):
    limits = np.r_[0, 5e-324, 10.0 ** np.arange(-320, 150, 0.7), np.inf]
    for gain in (2.0**-1022, 2.0**-30, 1.0, 2.0**500, 2.0**1023):
        centering = Centering(metric, np.zeros(1), gain)
        lengths = centering.reach(limits)
        assert (centering.farthest(np.maximum(lengths, UNDERFLOW)) >= limits).all()


def test_few_rows_get_the_true_distance(monkeypatch):
    refined, refine = [], second_look.refine
    monkeypatch.setattr(second_look, "refine", lambda *given: refined.append(len(given[0])) or refine(*given))
    train, queries = hostile("normal", 0, 3000, 50, 200)
    found, (limits,) = look_at_all(train, queries, 10, COSINE, 1)
    assert_right(found, train, queries, COSINE)
    assert sum(refined) < 5 * 10 * 50
    assert (limits < 1.05 * np.sort(all_distances(train, queries, "cosine", 2))[:, 9]).all()
