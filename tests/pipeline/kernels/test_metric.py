"""The table of metrics, and that a new row of it is right without any further work."""

import math
import subprocess
import sys

import numpy as np
import pytest

import tileknn
from tests import oracle
from tests.pipeline.kernels.samples import assert_right, scan
from tileknn.pipeline.kernels import distance
from tileknn.pipeline.kernels.codegen import sums
from tileknn.pipeline.kernels.metric import METRICS, Metric, MetricDefinition

# The squared distance of unit vectors. A norm's bound would drop its neighbors, and an offset move them.
TOY = MetricDefinition(
    lambda p: distance.MANHATTAN._replace(terms=sums.squares), lambda features: 1e100, unit_rows=True
)
ROWS, QUERIES = 20_000, 300
POPULATIONS = {
    "floats": lambda random, rows: random.normal(size=(rows, 50)) + 3,
    "signed bytes": lambda random, rows: random.integers(-20, 100, (rows, 64), np.int8),
    "few features": lambda random, rows: random.normal(size=(rows, 2)),
}


@pytest.fixture(params=POPULATIONS)
def toy_search(request, monkeypatch):
    monkeypatch.setitem(METRICS, "toy", TOY)
    definition = oracle.of_differences(lambda d, p: oracle.ordered_sum(d * d), oracle.unit_rows)
    monkeypatch.setitem(oracle.DISTANCES, "toy", definition)
    values = POPULATIONS[request.param](np.random.default_rng(0), ROWS + QUERIES)
    return values[:ROWS], values[ROWS:]


def test_a_new_metric_is_right_at_a_size_where_others_take_fast_paths(toy_search):
    train, queries = toy_search
    assert scan(train, queries, 5, Metric("euclidean"), expected_rows=ROWS).paths != {"plain scan"}
    search = scan(train, queries, 5, Metric("toy"), expected_rows=ROWS)
    assert search.paths == {"plain scan"}
    assert_right([part[::20] for part in search.result()], train, queries[::20], Metric("toy"))


def test_a_new_metric_serves_a_whole_job(toy_search):
    train, queries = toy_search
    found = tileknn.search(train, queries, k=5, metric="toy")
    assert_right([found.distances[::20], found.indices[::20]], train, queries[::20], Metric("toy"))


def test_the_oracle_defines_every_metric():
    assert oracle.DISTANCES.keys() == METRICS.keys()
    assert oracle.FORMS.keys() == {(name, form) for name in METRICS for form in METRICS[name].forms}


@pytest.mark.parametrize(
    ("name", "p", "expected"),
    [
        ("minkowski", 1, Metric("manhattan")),
        ("minkowski", 2.0, Metric("euclidean")),
        ("minkowski", math.inf, Metric("chebyshev")),
        ("minkowski", 2.5, Metric("minkowski", 2.5)),
        ("cosine", 1, Metric("cosine")),
    ],
)
def test_the_same_distance_is_the_same_metric(name, p, expected):
    assert Metric.named(name, p) == expected


def test_the_table_is_light_to_import():
    code = "import sys, tileknn.pipeline.kernels.metric; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
