import math

import numpy as np
import pytest

from tileknn.pipeline.ordered_math import exp_negative, project
from tileknn.pipeline.statistics import Statistics


def test_the_exponential_is_within_two_roundings():
    values = np.append(np.random.default_rng(0).uniform(0, 700, 2000), [0, 1e-300, 0.3465])
    assert exp_negative(values) == pytest.approx([math.exp(-value) for value in values], rel=5e-16, abs=0)
    assert exp_negative(np.array([0, 746, np.inf])).tolist() == [1, 0, 0]


@pytest.mark.parametrize("shape", [(0, 3, 2), (1, 1, 1), (9, 23, 37), (6, 9, 8), (101, 130, 3)])
def test_a_projection_is_the_plain_sum_in_column_order(shape):
    rng = np.random.default_rng(0)
    values, basis = rng.normal(size=shape[:2]), rng.normal(size=shape[1:])
    expected = np.cumsum(values[:, :, None] * basis, axis=1)[:, -1]
    assert np.array_equal(project(values, basis), expected)


def test_joined_statistics_keep_their_precision_under_a_large_offset():
    small = np.random.default_rng(0).integers(0, 100, (500, 3))
    joined = Statistics.of(small[:123] + 2.0**30).joined(Statistics.of(small[123:] + 2.0**30))
    assert joined.std == pytest.approx(small.std(axis=0), rel=1e-8)
    assert joined.mean - 2.0**30 == pytest.approx(small.mean(axis=0), abs=1e-6)
