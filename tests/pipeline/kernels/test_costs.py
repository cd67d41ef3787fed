"""The memory ceiling rests on `costs`. Kernels allocate nothing, so NumPy's allocations are all there is."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from tests.pipeline.kernels.samples import (
    COSINE,
    EUCLIDEAN,
    MANHATTAN,
    drifting,
    hostile,
    hostile_bytes,
    scan,
)
from tileknn.pipeline.kernels.costs import costs
from tileknn.pipeline.kernels.metric import PACKED_BITS, Metric


def _partly_copies():
    train, queries = hostile("tight clusters", 0, 60_000, 100, 40, np.float32)
    train[::8] = train[0]
    return train, queries


def _bytes_and_then_not():
    train, queries = (rows.astype(np.float32) for rows in hostile_bytes(range(256), 0, 2000, 20_000, 200))
    train[-1, -1] = 0.5
    return train, queries


WORK = {
    "many queries": (lambda: hostile("tight clusters", 0, 700, 20_000, 40, np.float32), EUCLIDEAN, 1, None),
    "clusters": (lambda: hostile("tight clusters", 0, 2000, 8000, 300), MANHATTAN, 1, 1000),
    "many rows": (_partly_copies, EUCLIDEAN, 3, None),
    "large k": (lambda: hostile("normal", 0, 3000, 500, 20), MANHATTAN, 2000, None),
    "projection": (lambda: hostile("low rank", 0, 3000, 2000, 784), EUCLIDEAN, 3, 2000),
    "widest projection": (lambda: hostile("low rank", 0, 2000, 200, 4096, np.float32), MANHATTAN, 1, 128),
    "bytes": (lambda: hostile_bytes(range(256), 0, 40_000, 50, 500), EUCLIDEAN, 3, None),
    "bytes and then not": (_bytes_and_then_not, EUCLIDEAN, 1, 1000),
    "conversion": (
        lambda: [rows.astype(np.float16) for rows in hostile("normal", 0, 30_000, 50, 200)],
        COSINE,
        3,
        None,
    ),
    "rescued cosine": (lambda: hostile("tiny", 0, 20_000, 40, 200), COSINE, 3, None),
    "tree": (lambda: hostile("normal", 0, 300_000, 50_000, 3, np.float32), EUCLIDEAN, 1, None),
    "wide tree": (lambda: drifting("sorted by time", 0, 40_000, 3000, 100), EUCLIDEAN, 1, None),
    "places": (lambda: hostile("normal", 0, 300_000, 50_000, 2, np.float32), Metric("haversine"), 1, None),
    "products": (lambda: hostile("outliers", 0, 30_000, 5000, 100, np.float32), Metric("ip"), 1, None),
    "checked products": (lambda: hostile_bytes(range(256), 0, 30_000, 2000, 128), Metric("ip"), 1, None),
    "unequal values": (lambda: hostile("ties", 0, 30_000, 3000, 300), Metric("hamming"), 1, None),
    "sets": (lambda: hostile_bytes((0, 1), 0, 30_000, 3000, 1000), Metric("jaccard"), 1, None),
    "packed bits": (
        lambda: [rows.astype(np.int16) for rows in hostile_bytes(range(256), 0, 60_000, 3000, 300)],
        Metric("jaccard", form=PACKED_BITS),
        1,
        None,
    ),
    "tree without filters": (
        lambda: drifting("random walk", 0, 600, 40, 3000),
        Metric("minkowski", 3),
        1,
        None,
    ),
    "second look": (lambda: hostile("ties", 0, 700, 8000, 192, np.float32), COSINE, 30, None),
    "scattered": (lambda: drifting("random walk", 0, 60_000, 40, 100), MANHATTAN, 1, None),
    "minkowski": (lambda: hostile("normal", 0, 100_000, 3, 12), Metric("minkowski", 3), 3, None),
    "widest filter": (lambda: hostile("copies", 0, 20, 40, 2**17, np.float32), EUCLIDEAN, 1, 4),
    "a million features": (lambda: hostile("ties", 0, 2, 4, 10**6, np.float32), COSINE, 1, 1),
}


SLOW = ("places", "products", "checked products", "unequal values", "sets", "packed bits")


@pytest.mark.parametrize(
    "work", [pytest.param(one, marks=[pytest.mark.slow] * (one in SLOW)) for one in WORK]
)
def test_a_scan_stays_within_its_costs(work):
    make, metric, k, slab = WORK[work]
    train, queries = make()
    scan(train, queries, k, metric, slab).result()  # What the compiler allocates is not the scan's.
    tracemalloc.start()
    try:
        scan(train, queries, k, metric, slab).result()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    stated = costs(train.shape[1], queries.dtype, train.dtype, metric, k)
    rows = slab or len(train)
    bound = stated.fixed_bytes + len(queries) * stated.query_row_bytes + rows * stated.train_row_bytes
    assert peak <= bound


def test_planning_does_not_import_numba():
    code = "import sys, tileknn.pipeline.kernels.costs; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
