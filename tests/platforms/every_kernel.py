"""A short run of every kernel, on whichever CPU this is.

    python -m tests.platforms.every_kernel PART FOLDER

Searches are checked against the oracle here. It prints a digest of each answer, for another CPU's to be
compared with, and what did the work. The data leads a scan down each of its paths.
"""

import contextlib
import gc
import hashlib
import json
import platform
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numba.core.registry import CPUDispatcher

import tileknn
from tests import oracle
from tests.cells import force_cells
from tests.commands import chunks, cli, write_table
from tests.jobs.questions import assert_flat
from tests.pipeline.kernels.samples import EUCLIDEAN, EVERY_METRIC, EXACT_ON_BYTES, assert_right, scan
from tileknn.pipeline.kernels.codegen.cpus import current_cpu
from tileknn.pipeline.kernels.kdtree_index import TreeIndex
from tileknn.pipeline.kernels.metric import PACKED_BITS, RADIANS, Metric
from tileknn.pipeline.kernels.topk import TopK, merge

ROOT = Path(__file__).resolve().parents[2]
CHECKED_QUERIES = 20


def noise(rows, features, seed=0):
    """Whole numbers and a division are the same on every CPU, unlike the logarithms of normal numbers."""
    return np.random.default_rng(seed).integers(-(2**20), 2**20, (rows, features)) / 2**20


def digest(*parts):
    return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()


class Case(NamedTuple):
    name: str
    queries: int  # So many of the rows, and the others are searched.
    rows: np.ndarray
    metric: Metric = EUCLIDEAN
    k: int = 3


def scan_cases():
    for metric in {metric.name: metric for metric in reversed(EVERY_METRIC)}.values():
        yield Case("fractions", 100, noise(1500, 67), metric)
    for metric in EXACT_ON_BYTES:
        yield Case("small whole numbers", 100, np.floor(128 * noise(1500, 131)) + 128, metric)
    for name in ("hamming", "jaccard"):
        yield Case("packed bits", 100, np.floor(128 * noise(1500, 67)), Metric(name, form=PACKED_BITS))
    yield Case("many lengths", 100, noise(1500, 131) * noise(1500, 1, 1), Metric("ip"))
    yield Case("few values", 100, np.floor(4 * noise(3000, 67)) / 4, Metric("hamming"))
    yield Case("places", 2000, noise(20_000, 2) * [90, 180], Metric("haversine"))
    yield Case("places in radians", 9, noise(500, 2), Metric("haversine", form=RADIANS), k=400)
    yield Case("one query", 1, noise(500, 67))
    yield Case("many neighbors", 100, noise(1500, 67), k=100)
    yield Case("two features", 10_000, noise(60_000, 2))
    yield Case("float16", 100, noise(1500, 67).astype(np.float16))
    rows = noise(30_000, 40)
    for queries in (60, 500):  # Only many queries get a filter for each cluster.
        yield Case(f"{queries} in tight clusters", queries, 0.03 * rows + np.sign(rows[:, :1]) * rows[0])
    rows = noise(7000, 400)
    yield Case("correlated", 3000, 1e-3 * rows + sum(rows[:, [n]] * rows[n] for n in range(3)))


def scans(paths):
    for name, count, rows, metric, k in scan_cases():
        train, queries = rows[count:], rows[:count]
        search = scan(train, queries, k, metric)
        found = search.result()
        assert_right([part[:CHECKED_QUERIES] for part in found], train, queries[:CHECKED_QUERIES], metric)
        paths |= search.paths
        yield f"{name}, {metric.name}", digest(*found)

    train, queries = noise(200, 5), noise(9, 5, 1)
    first, second = (scan(half, queries, 3, EUCLIDEAN).result() for half in (train[:100], train[100:]))
    found = merge(first, TopK(second.distances, second.indices + 100))
    assert_right(found, train, queries, EUCLIDEAN)
    yield "merged halves", digest(*found)


def searches():
    rows = noise(2000, 2)
    yield "several spans", rows[30:], rows[:30], {"span_rows": 200}
    # Cells would not pay for so few rows.
    for kind, rows in (("boxes", noise(3000, 2)), ("centers", noise(9000, 40))):
        force_cells(setattr, kind, piece_bytes=2**20)
        yield kind, rows[1000:], rows[:1000], {}
        yield f"{kind}, few queries", rows[3:], rows[:3], {}


def jobs(paths):
    cli("demo")
    assert "Accuracy" in Path("tileknn-demo/report.html").read_text("utf-8")
    yield "demo", digest(*chunks("tileknn-demo/predictions.zarr").values())

    a, b, c = noise(3, 300)
    gaps = np.where(c > 0.9, "", b.astype(str))
    write_table(
        "table.csv", a=a, b=gaps, color=np.where(c > 0, "red", "blue"), kind=np.where(a > b, "x", "y")
    )
    options = "--label kind --impute median --scale standard --pca 2 --weights distance"
    for line in ("predict table.csv table.csv -o predict.zarr", "cv table.csv -k 1,5 -o cv.zarr"):
        cli(f"{line} {options}")
        yield line, digest(*chunks(line.split()[-1]).values())

    rows = noise(1700, 67)
    groups = np.arange(1700) % 3
    found = tileknn.search(rows, radius=5.4, group=groups, among="other-groups")
    assert_flat(found, oracle.lists(rows, radius=5.4, among="other-groups", groups=(groups, groups)))
    yield "a radius among other groups", digest(found.distances, found.indices)
    yield "duplicates", digest(tileknn.dedup(rows[:200], radius=6).duplicate_of)
    yield "copies", digest(tileknn.dedup(rows[np.arange(300) % 200]).duplicate_of)
    hashes = np.random.default_rng(0).integers(0, 256, (8000, 8), np.uint8)[np.arange(8192) % 8000]
    near = {"metric": "hamming", "packed_bits": True, "radius": 1 / 64}
    for found in (tileknn.search(hashes, hashes, **near), tileknn.dedup(hashes, **near)):
        assert "substrings" in found.summary["kernels"]
    yield "duplicates by substrings", digest(found.duplicate_of)

    rows = noise(5000, 2)
    fitted = tileknn.NearestNeighbors(3).fit(rows)
    for _ in range(2):  # The second search is of the tree that it keeps.
        assert_right(found := fitted.kneighbors(rows[:9] / 2), rows, rows[:9] / 2, EUCLIDEAN)
    yield "a kept tree", digest(*found)
    numbers = np.arange(len(rows))
    tree = TreeIndex(rows, numbers, rows.dtype, EUCLIDEAN, 4, lambda tasks: [task() for task in tasks])
    found = tree.nearest(rows, 3, numbers)
    right = oracle.nearest(rows, rows[:CHECKED_QUERIES], 4, "euclidean")
    assert all(np.array_equal(a[:CHECKED_QUERIES], b[:, 1:]) for a, b in zip(found, right, strict=True))
    yield "one tree", digest(found.distances, found.indices)

    rows = noise(22_000, 200).astype(np.float32)
    rows[:400] = rows[0] + rows[:400] / 64  # So many are near that the likeliest are measured first.
    model = tileknn.fit(rows, k=3, output="coded.zarr")
    queries = rows[[0, 1, 2, -1]]  # The neighbors of the last lie far apart, and are read alone.
    found = tileknn.search(model, queries)
    assert_right((found.distances, found.indices), rows, queries, EUCLIDEAN)
    paths.update(found.summary["kernels"])
    yield "a model's codes", digest(found.distances, found.indices)

    for name, train, queries, options in searches():
        found = tileknn.search(train, queries, k=3, **options)
        some = found.distances[:CHECKED_QUERIES], found.indices[:CHECKED_QUERIES]
        assert_right(some, train, queries[:CHECKED_QUERIES], EUCLIDEAN)
        paths.update(found.summary["kernels"])
        yield name, digest(found.distances, found.indices)


def sparse_jobs(paths):
    """Most pairs share no column. The rows are too wide to be filled."""
    dense = noise(60, 203)
    dense[np.abs(dense) < 0.97 * np.abs(dense).max(axis=1, keepdims=True)] = 0
    dense = np.pad(dense, ((0, 0), (0, 1000)))
    dense[2] = noise(1, 1203, 1)  # Long enough for the others to be spliced into it.
    rows = scipy.sparse.csr_array(dense)
    rows.resize(60, 2**17 + 3)
    for metric in ("cosine", "chebyshev"):
        found = tileknn.search(rows, rows[:4], k=9, metric=metric)
        right = oracle.nearest(rows.toarray(), rows[:4].toarray(), 9, metric)
        assert np.array_equal(found.distances, right[0]) and np.array_equal(found.indices, right[1])
        paths.update(found.summary["kernels"])
        yield metric, digest(found.distances, found.indices)
    tileknn.fit(rows[:, :203], metric="cosine", output="model.zarr")
    yield "a model", digest(*chunks("model.zarr").values())


PARTS = {"scans": scans, "jobs": jobs, "sparse": sparse_jobs}


def kernels_run():
    """Each by its file and the line of its decorator."""
    codes = (
        one.py_func.__code__ for one in gc.get_objects() if type(one) is CPUDispatcher and one.signatures
    )
    places = ((Path(code.co_filename).resolve(), code.co_firstlineno) for code in codes)
    return sorted({f"{file.relative_to(ROOT)}:{line}" for file, line in places if file.is_relative_to(ROOT)})


if __name__ == "__main__":
    part, folder = sys.argv[1:]
    paths = set()
    with contextlib.chdir(folder):
        answers = dict(PARTS[part](paths))
    facts = {"machine": platform.machine(), "cpu": current_cpu().name, "paths": sorted(paths)}
    print(json.dumps(facts | {"kernels": kernels_run(), "answers": answers}))
