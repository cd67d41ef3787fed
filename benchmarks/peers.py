"""Times one peer in a process of its own: `python -m benchmarks.peers PEER FOLDER METRIC K CORES`.

FOLDER holds train.npy and queries.npy. Each line of input is a number of queries to answer. Each line of
output gives the seconds to prepare and to search, and the neighbors are left in FOLDER/PEER.npy.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Search = Callable[[Array], Array]

MODULES = {
    "faiss": "faiss",
    "sklearnex": "sklearnex.neighbors",
    "scikit-learn": "sklearn.neighbors",
    "cKDTree": "scipy.spatial",
}


def _faiss(faiss: Any, train: Array, metric: str, k: int, cores: int) -> Search:
    faiss.omp_set_num_threads(cores)
    faiss.cvar.distance_compute_blas_threshold = 1  # Also for a small share of the queries.
    kinds = {
        "euclidean": faiss.METRIC_L2,
        "cosine": faiss.METRIC_INNER_PRODUCT,
        "manhattan": faiss.METRIC_L1,
        "chebyshev": faiss.METRIC_Linf,
    }
    # `faiss.knn` searches the rows where they are, which an index would copy.
    return lambda queries: faiss.knn(queries, train, k, metric=kinds[metric])[1]


def _scikit(neighbors: Any, train: Array, metric: str, k: int, cores: int) -> Search:
    # On unit rows the euclidean order is the cosine order, and it has the faster code.
    metric = "euclidean" if metric == "cosine" else metric
    model = neighbors.NearestNeighbors(n_neighbors=k, algorithm="brute", metric=metric, n_jobs=cores).fit(
        train
    )
    return lambda queries: model.kneighbors(queries)[1]


def _tree(spatial: Any, train: Array, metric: str, k: int, cores: int) -> Search:
    tree = spatial.cKDTree(train, balanced_tree=False, compact_nodes=False)
    return lambda queries: tree.query(queries, k, workers=cores)[1]


def main(peer: str, folder: Path, metric: str, k: int, cores: int) -> None:
    build = {"faiss": _faiss, "cKDTree": _tree}.get(peer, _scikit)
    prepare = partial(build, importlib.import_module(MODULES[peer]))
    dtype = np.float64 if peer == "cKDTree" else np.float32
    train, queries = (
        np.load(folder / f"{name}.npy").astype(dtype, copy=False) for name in ("train", "queries")
    )
    if metric == "cosine":  # Off the clock, in the peer's favor.
        for rows in (train, queries):
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    for line in sys.stdin:
        start = time.perf_counter()
        search = prepare(train, metric, k, cores)
        prepared = time.perf_counter()
        found = search(queries[: int(line)])
        seconds = [prepared - start, time.perf_counter() - prepared]
        np.save(folder / f"{peer}.npy", found)
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
