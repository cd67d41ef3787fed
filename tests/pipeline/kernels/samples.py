"""Hostile rows, and ways to force one path, shared by the kernel tests."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.oracle import all_distances, nearest
from tileknn.pipeline.kernels.metric import METRICS, Metric
from tileknn.pipeline.kernels.scan import Scan

EUCLIDEAN, COSINE, MANHATTAN, CHEBYSHEV = map(Metric, ("euclidean", "cosine", "manhattan", "chebyshev"))
# Of those that take rows of any numbers. Places have tests of their own.
EVERY_METRIC = [
    Metric(name, p)
    for name, definition in METRICS.items()
    if definition.pole is None
    for p in ((3, 200) if definition.takes_p else (2.0,))
]
# To the bounds, correlation is cosine on other rows.
_BOUNDED = [metric for metric in EVERY_METRIC if not metric.definition.centered_rows]
FILTERED = [metric for metric in _BOUNDED if metric.definition.filter_bound]
PROJECTED = [metric for metric in FILTERED if metric.definition.filter_bound.projects]
EXACT_ON_BYTES = [metric for metric in FILTERED if metric.exact_on_bytes]
IN_TREES = [metric for metric in _BOUNDED if metric.definition.kdtree]


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def by_name(value):
    if isinstance(value, Metric):
        return f"{value.name}{value.p}" if value.definition.takes_p else value.name
    return None


def _some(random, rows, share):
    return random.random((len(rows), 1)) < share


def _low_rank(random, rows):
    return rows[:, :3] @ random.standard_normal((rows[:, :3].shape[1], rows.shape[1])) + 1e-3 * rows


def _on_a_line(random, rows):
    """Rounding errors then point along the differences, where the triangle inequality is tight."""
    return rows[:, :1] * np.where(np.arange(rows.shape[1]) == 0, 0, 1) + np.where(
        np.arange(rows.shape[1]) == 0, 200, 0
    ) * np.sign(rows)


def _farthest_first(random, rows):
    return rows * np.linspace(1000, 1, len(rows))[:, None]


# Each turns normal rows into hostile ones.
SPOILERS = {
    "normal": lambda random, rows: rows,
    "ties": lambda random, rows: np.rint(rows) + 0.25,
    "near ties": lambda random, rows: (
        np.rint(rows[:1]) + np.sign(rows) + 1e-7 * random.standard_normal(rows.shape)
    ),
    "tight clusters": lambda random, rows: (
        rows * 10.0 ** -random.integers(2, 9) + np.where(_some(random, rows, 0.5), 1, -1) * rows[0]
    ),
    "one huge column": lambda random, rows: rows * np.r_[1e7, np.ones(rows.shape[1] - 1)],
    "outliers": lambda random, rows: np.where(
        _some(random, rows, 0.1), rows * 10.0 ** random.integers(3, 30), rows
    ),
    "any magnitude": lambda random, rows: rows * 10.0 ** random.integers(-300, 140, (len(rows), 1)),
    "large offset": lambda random, rows: rows + 10.0 ** random.integers(4, 16),
    "tiny": lambda random, rows: rows * 1e-200,
    "subnormals": lambda random, rows: np.rint(rows * 5) * 5e-324,
    "float32 subnormals": lambda random, rows: rows * 1e-43,
    "huge": lambda random, rows: rows * 1e150,
    "all equal": lambda random, rows: np.tile(rows[0], (len(rows), 1)),
    "copies": lambda random, rows: rows[random.integers(0, 2, len(rows))],
    "low rank": _low_rank,
    "on a line": _on_a_line,
    "farthest first": _farthest_first,
}


def hostile(kind, seed, rows, queries, features, dtype=np.float64):
    """Training rows and queries from one population. No row is zero, and some queries are training rows."""
    random = np.random.default_rng(seed)
    with np.errstate(under="ignore"):
        values = SPOILERS[kind](random, random.standard_normal((rows + queries, features)))
        values = (np.clip(values, -1e38, 1e38) if dtype == np.float32 else values).astype(dtype)
    values[~values.any(axis=1), 0] = np.finfo(dtype).smallest_subnormal
    values[rows::5] = values[random.integers(0, rows, len(values[rows::5]))]
    return values[:rows], values[rows:]


def never_constant(rows):
    """The same rows, with at least two features, and another first value in those that are constant."""
    rows = np.tile(rows, 2 if rows.shape[1] == 1 else 1)
    is_constant = (rows == rows[:, :1]).all(axis=1)
    rows[is_constant, 0] = rows[is_constant, 0] == 0
    return rows


def drifting(kind, seed, rows, queries, features):
    """Training rows that move as they go, and queries from all along them."""
    random = np.random.default_rng(seed)
    values = random.standard_normal((rows + queries, features))
    if kind == "sorted by time":
        values[:, 0] = 1.7e9 + 60 * np.arange(len(values))
    else:
        values = values.cumsum(axis=0)
    asked = random.choice(len(values), queries, replace=False)
    return np.delete(values, asked, axis=0), values[asked]


def hostile_bytes(levels, seed, rows, queries, features):
    values = np.random.default_rng(seed).choice(np.array(levels, np.uint8), (rows + queries, features))
    values[rows::5] = values[0]
    return values[:rows], values[rows:]


SEEDS = st.integers(0, 2**32)
BYTE_LEVELS = st.sampled_from([(0, 1), (0, 255), (127, 128), (254, 255), (255,), tuple(range(256))])


def scan(train, queries, k, metric, slab=None, expected_rows=10**9):
    """By default the scan expects so many rows that every path is worth its preparation."""
    search = Scan(queries, k, metric, expected_rows=expected_rows)
    slab = slab or max(1, len(train))
    for start in range(0, len(train), slab):
        search.add(train[start : start + slab], np.arange(start, min(start + slab, len(train))))
    return search


def plain(train, queries, k, metric):
    return scan(train, queries, k, metric, expected_rows=0).result()


def assert_same(found, expected):
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_array_equal(found[0], expected[0])


def assert_right(found, train, queries, metric):
    assert_same(found, nearest(train, queries, found[0].shape[1], metric.name, metric.p, metric.form))


def true_distances(queries, train, metric):
    return all_distances(train, queries, metric.name, metric.p, metric.form)
