"""The two promises of a centering, on which every float filter builds, against exact arithmetic."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import all_distances
from tests.pipeline.kernels.samples import (
    CHEBYSHEV,
    EUCLIDEAN,
    FILTERED,
    MANHATTAN,
    SEEDS,
    SPOILERS,
    by_name,
    examples,
    hostile,
)
from tileknn.pipeline.kernels.filters import projection
from tileknn.pipeline.kernels.filters.centering import Centering
from tileknn.pipeline.kernels.rows import kernel_rows
from tileknn.pipeline.kernels.scratch import Scratch

exactly = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


def norm_is_at_most(vector, order, bound):
    if order == 2:
        return sum(vector * vector) <= Fraction(bound) ** 2
    return (sum if order == 1 else max)(abs(vector)) <= Fraction(bound)


def images(centering, rows):
    moved = (exactly(rows) - exactly(centering.center)) * Fraction(centering.gain)
    return np.clip(moved, -(2**40), 2**40)


@pytest.mark.parametrize("metric", [EUCLIDEAN, MANHATTAN, CHEBYSHEV], ids=by_name)
@examples(40)
@given(st.sampled_from(list(SPOILERS)), SEEDS, st.booleans())
def test_a_vector_is_within_its_error_of_the_exact_one(metric, kind, seed, projected):
    sample, rows = hostile(kind, seed, 20, 2, 48)
    centering = Centering.around(kernel_rows(sample, sample.dtype, metric), metric)
    expected = images(centering, rows)
    if projected:
        other, _ = hostile("low rank", 0, 200, 0, 48, np.float32)
        centering = replace(centering, basis=next(projection.bases(other, centering.order)))
        expected = expected @ exactly(centering.basis)
    vectors, errors = centering.vectors(kernel_rows(rows, rows.dtype, metric), Scratch())
    for miss, error in zip(exactly(vectors) - expected, errors, strict=True):
        assert norm_is_at_most(miss, centering.order, error)


@pytest.mark.parametrize("metric", FILTERED, ids=by_name)
@pytest.mark.parametrize("kind", SPOILERS)
def test_a_pair_is_within_the_reach_of_its_own_true_distance(metric, kind):
    train, queries = hostile(kind, 0, 12, 2, 9)
    limits = all_distances(train, queries, metric.name, metric.p)[1]
    train, queries = (kernel_rows(rows, rows.dtype, metric) for rows in (train, queries))
    centering = Centering.around(train, metric)
    train, queries = (rows.values * rows.scales[:, None] for rows in (train, queries))
    for gap, reach in zip(
        images(centering, train) - images(centering, queries[1]), centering.reach(limits), strict=True
    ):
        assert norm_is_at_most(gap, centering.order, reach)


def test_the_error_covers_what_underflows():
    centering, row = Centering(EUCLIDEAN, np.zeros(3), 1.0), np.full((1, 3), 1e-30)
    vectors, errors = centering.vectors(kernel_rows(row, row.dtype, EUCLIDEAN), Scratch())
    assert norm_is_at_most((exactly(vectors) - exactly(row))[0], 2, errors[0])
