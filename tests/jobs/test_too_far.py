"""A query is too far by the distances of distinct training rows, however often the table repeats them."""

import numpy as np
import pytest
import xarray

import tileknn
from tests import oracle

pytestmark = pytest.mark.usefixtures("here")


def normal(rows, seed):
    return np.random.default_rng(seed).normal(size=(rows, 4))


def typical(rows, **options):
    tileknn.fit(rows, output="model.zarr", overwrite=True, **options)
    return xarray.open_zarr("model.zarr", consolidated=False)["typical_distance"].values


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("copies", [(1,), (3,), (1, 2, 50)])
def test_the_typical_distances_are_the_oracles_past_the_copies(copies, metric):
    counts = np.resize(copies, 12)
    rows = np.repeat(normal(12, 0), counts, axis=0)
    lists = oracle.lists(rows, k=len(rows) - 1, metric=metric)
    firsts = (lists[at] for at in counts.cumsum() - counts)
    expected = [distances[distances > 0][:5].mean() for distances, _ in firsts]
    np.testing.assert_allclose(typical(rows, k=5, metric=metric), sorted(expected))


@pytest.mark.parametrize(("copies", "of_outer"), [(1, 1), (3, 3), (6, 6), (1, 40)])
def test_ordinary_queries_are_seldom_withheld_and_show_no_drift_but_strange_ones_do(copies, of_outer):
    rows, queries = normal(3000, 0), normal(2000, 1)
    rows = np.repeat(rows, np.where(rows[:, 0] > 2, of_outer, copies), axis=0)
    job = {"label": rows[:, 1] > 0, "max_distance_quantile": 0.95}
    model = tileknn.fit(rows, **job)
    found = tileknn.predict(model, queries)
    assert (found.status != "ok").mean() == pytest.approx(0.05, abs=0.025)
    assert not any("neighbor distances" in warning for warning in found.summary["warnings"])
    np.testing.assert_array_equal(tileknn.predict(rows, queries, **job, coverage=0.9).status, found.status)
    strange = tileknn.predict(model, queries[:50] + 9)
    assert (strange.status == "unknown: too far").all()
    assert any("neighbor distances" in warning for warning in strange.summary["warnings"])


@pytest.mark.parametrize("rows", [np.ones((9, 1)), np.repeat([[1.0], [5.0]], 4200, axis=0)])
def test_where_no_row_can_be_measured_alone_any_other_value_is_too_far(rows):
    found = tileknn.predict(rows, [[1.0], [1.5]], target=rows[:, 0], max_distance_quantile=0.99)
    assert found.status.tolist() == ["ok", "unknown: too far"]
