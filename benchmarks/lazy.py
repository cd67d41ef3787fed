"""What `compute=False` costs: a graph that is built and computed on Dask's threads, in turns with the job.

The job is given the queries as a NumPy array, which is its fastest way.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.array
import numpy as np

import tileknn
from benchmarks import process, timing

TARGET = 1.3


class Case(NamedTuple):
    title: str
    rows: int
    queries: int
    width: int
    chunks: tuple[int, ...]  # The rows of QUERY's chunks, for each line.
    store: Callable[..., tileknn.Result] | None = None
    clusters: int = 0


CASES = {
    "plain": Case("In memory", 100_000, 100_000, 128, (10_000, 100_000, 1_000, 100)),
    "stored": Case("A dataset", 1_000_000, 10_000, 128, (10_000, 500), tileknn.import_data),
    "codes": Case("A model with codes", 1_000_000, 10_000, 128, (10_000, 500), tileknn.fit),
    "clusters": Case("Clusters in memory", 500_000, 100_000, 64, (25_000, 1_000), clusters=300),
    "cells": Case("A model with cells", 500_000, 100_000, 64, (25_000, 1_000), tileknn.fit, 300),
    "points": Case("Points in memory", 1_000_000, 2_000_000, 3, (500_000, 10_000)),
}


def _rows(case: Case, count: int, seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    rows = random.standard_normal((count, case.width), np.float32)
    if case.clusters:
        centers = 5 * np.random.default_rng(0).standard_normal((case.clusters, case.width), np.float32)
        rows += centers[random.integers(0, case.clusters, count)]
    return rows


def race(case: Case, folder: Path, cut: int, runs: int) -> None:
    train: Any = _rows(case, case.rows // cut, 1)
    queries, found = _rows(case, case.queries // cut, 2), {}
    if case.store is not None:
        train = case.store(train, output=folder / "train.zarr", workers=timing.CORES)
    search = partial(tileknn.search, train, k=10, workers=timing.CORES)

    def job() -> float:
        start, result = time.perf_counter(), search(queries)
        found["job"] = result.indices, result.distances, result.summary["route"]
        return time.perf_counter() - start

    def graph(chunked: dask.array.Array) -> float:
        start, result = time.perf_counter(), search(chunked, compute=False).compute(num_workers=timing.CORES)
        found[chunked.name] = result.indices.values, result.distances.values
        return time.perf_counter() - start

    search(queries[:5000])
    chunkings = [dask.array.from_array(queries, (max(1, rows // cut), -1)) for rows in case.chunks]
    theirs, *ours = timing.medians_in_turns(runs, job, *(partial(graph, one) for one in chunkings))
    for chunked, seconds in zip(chunkings, ours, strict=True):
        is_same = all(map(np.array_equal, found[chunked.name], found["job"]))
        print(
            f"| {case.title} | {case.rows // cut:,} × {len(queries):,} × {case.width} | {found['job'][2]} "
            f"| {chunked.chunksize[0]:,} | {theirs:.2f} s | {seconds:.2f} s | **{seconds / theirs:.2f}** "
            f"| {'yes' if is_same else 'NO'} |",
            flush=True,
        )


def main() -> None:
    parser = timing.option_parser("lazy", __doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    options = parser.parse_args()
    timing.hold_to_cores()
    print(f"The target for the first line is a ratio of at most {TARGET}.\n")
    print("| TRAIN | Rows × queries × features | The job's route | Chunk | Job | Graph | Ratio | Same bits |")
    print("| --- " * 8 + "|")
    for name in options.only:
        with process.scratch(2e9 / options.cut) as folder:
            race(CASES[name], folder, options.cut, options.runs)


if __name__ == "__main__":
    main()
