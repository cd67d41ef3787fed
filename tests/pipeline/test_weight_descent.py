"""The descent that learns column weights."""

import numpy as np
import pytest
import xxhash

from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.prepare import weight_descent
from tileknn.pipeline.prepare.weight_descent import LabeledRows, learned_logs
from tileknn.pipeline.scrambling import scramble


@pytest.mark.parametrize("kind", [int, float])
def test_the_slopes_are_those_of_the_error(kind):
    rng = np.random.default_rng(0)
    distances, votes, truths = rng.random((6, 9)), rng.integers(0, 3, (6, 9)), rng.integers(0, 4, 6)

    def log_error(distances):
        shares = np.exp(-distances) / np.exp(-distances).sum(axis=1, keepdims=True)
        meaning = np.eye(4) if kind is int else np.arange(4.0)[:, None]
        return np.log((((shares[:, :, None] * meaning[votes]).sum(axis=1) - meaning[truths]) ** 2).sum())

    nudges = 1e-6 * np.eye(distances.size).reshape(-1, *distances.shape)
    expected = [(log_error(distances + one) - log_error(distances - one)) / 2e-6 for one in nudges]
    found = weight_descent._slopes(distances, votes.astype(kind), truths.astype(kind))
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-8)


def test_the_weights_have_the_same_bits_on_every_machine():
    rows = (scramble(np.arange(9000), 0) % 1000).reshape(-1, 10) / 999
    targets = rows[:, 0] * rows[:, 1]
    logs = [
        learned_logs(LabeledRows(rows, np.arange(10), outcomes, np.arange(900)), Metric("euclidean"))
        for outcomes in (targets, (4 * targets).astype(int))
    ]
    assert xxhash.xxh64_hexdigest(np.array(logs).tobytes()) == "b562df3027809c0e"
