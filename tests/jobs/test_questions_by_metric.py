"""Radii, groups and duplicates under every metric, at a size where the fast paths run."""

import numpy as np
import pytest

import tileknn
from tests import oracle
from tests.cells import force_cells
from tests.jobs.questions import assert_flat, assert_padded, tied
from tileknn.pipeline.kernels.metric import METRICS
from tileknn.pipeline.stages import leaves as decide


@pytest.mark.slow
@pytest.mark.parametrize("metric", [name for name, one in METRICS.items() if not one.takes_p])
def test_each_question_is_answered_as_by_the_oracle(metric, monkeypatch):
    definition, random = METRICS[metric], np.random.default_rng(0)
    rows = (
        tied(3000, 2) * 15 if definition.pole else np.rint(tied(3000, 130) / 3) + 0.5 * (metric != "jaccard")
    )
    rows[random.random(len(rows)) < 0.1] = rows[0]
    train, queries, groups = rows[600:], rows[:600], (np.arange(2400) % 3, np.arange(600) % 4)
    among = {"among": "other-groups", "group": groups[0], "query_group": groups[1], "metric": metric}
    expected = {"among": "other-groups", "groups": groups}
    radius = np.quantile(oracle.all_distances(train, queries[:20], metric), 0.02, method="lower")
    found = tileknn.search(train, queries, radius=radius, block_rows=600, **among)
    assert_flat(found, oracle.lists(train, queries, metric, radius=radius, **expected))
    assert found.summary["kernels"] != ["plain scan"]
    nearest = oracle.lists(train, queries, metric, k=4, **expected)
    assert_padded(tileknn.search(train, queries, k=4, block_rows=600, **among), nearest)
    assert len(tileknn.search(train, queries[:50], radius=1e308, metric=metric).indices) == 50 * len(train)
    if definition.kdtree:
        force_cells(monkeypatch.setattr, piece_bytes=2**20)
        assert_padded(tileknn.search(train, queries, k=4, **among), nearest)
    if not definition.signed:
        monkeypatch.setattr(decide, "_MOST_LEAF_ROWS", 512)
        found = tileknn.dedup(train[:1100], radius=radius, metric=metric)
        assert np.array_equal(found.duplicate_of, oracle.duplicates(train[:1100], radius, metric)[1])


def test_what_needs_a_row_to_be_its_own_nearest_is_refused_under_ip():
    for job, options in ((tileknn.dedup, {}), (tileknn.search, {"include_self": True})):
        with pytest.raises(tileknn.InputError, match="need not be its own nearest"):
            job(tied(9), metric="ip", **options)
