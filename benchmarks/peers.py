"""Times one peer in a process of its own: `python -m benchmarks.peers PEER FOLDER METRIC K CORES`.

FOLDER holds train.npy and, unless the rows are searched for among themselves, queries.npy. Each line of input
is a number of queries to answer. Each line of output gives the seconds to prepare and to search, and the
neighbors are left in FOLDER/PEER.npy.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

Array = NDArray[Any]
Search = Callable[[Array], Array]
Settings = dict[str, Any]

_POWERS = {"euclidean": 2, "cosine": 2, "manhattan": 1, "chebyshev": np.inf}
_WARM_UP_ROWS = _CHECKED_ROWS = 20_000


def _faiss(faiss: Any, train: Array, metric: str, k: int, cores: int) -> Search:
    faiss.omp_set_num_threads(cores)
    faiss.cvar.distance_compute_blas_threshold = 1  # Also for a small share of the queries.
    kinds = {
        "euclidean": faiss.METRIC_L2,
        "cosine": faiss.METRIC_INNER_PRODUCT,
        "ip": faiss.METRIC_INNER_PRODUCT,
        "manhattan": faiss.METRIC_L1,
        "chebyshev": faiss.METRIC_Linf,
    }
    # `faiss.knn` searches the rows where they are, which an index would copy.
    return lambda queries: faiss.knn(queries, train, k, metric=kinds[metric])[1]


def _binary(faiss: Any, train: Array, metric: str, k: int, cores: int) -> Search:
    faiss.omp_set_num_threads(cores)
    index = faiss.IndexBinaryFlat(8 * train.shape[1])
    index.add(train)
    return lambda queries: index.search(queries, k)[1]


def _hnsw(faiss: Any, train: Array, metric: str, k: int, cores: int) -> Search:
    faiss.omp_set_num_threads(cores)
    index = faiss.IndexHNSWFlat(train.shape[1], 16, {"euclidean": faiss.METRIC_L2}[metric])
    index.hnsw.efConstruction, index.hnsw.efSearch = 40, 2 * k
    index.add(train)
    return lambda queries: index.search(queries, k)[1]


def _descent(pynndescent: Any, train: Array, metric: str, k: int, cores: int) -> Search:
    """For self-search only: building the graph is all the work."""
    graph = pynndescent.NNDescent(train, metric, n_neighbors=k, n_jobs=cores, random_state=0).neighbor_graph
    return lambda queries: graph[0][: len(queries)]


def _scikit(neighbors: Any, train: Array, metric: str, k: int, cores: int, **settings: Any) -> Search:
    # On unit rows the euclidean order is the cosine order, and it has the faster code.
    metric = "euclidean" if metric == "cosine" else metric
    model = neighbors.NearestNeighbors(n_neighbors=k, metric=metric, n_jobs=cores, **settings).fit(train)
    return lambda queries: model.kneighbors(queries)[1]


def _ball_tree(neighbors: Any, train: Array, metric: str, k: int, cores: int, **settings: Any) -> Search:
    search = _scikit(neighbors, np.radians(train), metric, k, cores, algorithm="ball_tree", **settings)
    return lambda queries: search(np.radians(queries))


def _tree(spatial: Any, train: Array, metric: str, k: int, cores: int, **settings: Any) -> Search:
    tree = spatial.cKDTree(train, **settings)
    return lambda queries: tree.query(queries, k, p=_POWERS[metric], workers=cores)[1]


def _pykdtree(kdtree: Any, train: Array, metric: str, k: int, cores: int, **settings: Any) -> Search:
    """For euclidean only. It takes every core that the process may use."""
    tree = kdtree.KDTree(train, **settings)
    return lambda queries: tree.query(queries, k)[1].astype(np.int64)


class Peer(NamedTuple):
    """Another library's search. It is timed with the fastest of its `settings`."""

    module: str
    build: Callable[..., Search]
    settings: tuple[Settings, ...] = ({},)
    dtype: type = np.float32
    exact: bool = True
    # Whether it can be timed on some of the queries.
    divisible: bool = True
    # Whether its queries are put in a tree's order first, which makes a tree up to several times faster.
    in_tree_order: bool = False


_BRUTE = ({"algorithm": "brute"},)
_SCIKIT_TREES = tuple({"algorithm": "kd_tree", "leaf_size": size} for size in (10, 30, 100))
_BALL_TREES = tuple({"leaf_size": size} for size in (10, 30, 100))
_PYKDTREES = tuple({"leafsize": size} for size in (8, 16, 32, 64))
_SCIPY_TREES = tuple(
    {"leafsize": size, "balanced_tree": balanced, "compact_nodes": compact}
    for size in (16, 48)
    for balanced, compact in ((False, False), (False, True), (True, True))
)

PEERS = {
    "faiss": Peer("faiss", _faiss),
    "IndexBinaryFlat": Peer("faiss", _binary, dtype=np.uint8),
    "sklearnex": Peer("sklearnex.neighbors", _scikit, _BRUTE),
    "scikit-learn": Peer("sklearn.neighbors", _scikit, _BRUTE),
    "KDTree": Peer("sklearn.neighbors", _scikit, _SCIKIT_TREES, np.float64, in_tree_order=True),
    "BallTree": Peer("sklearn.neighbors", _ball_tree, _BALL_TREES, np.float64, in_tree_order=True),
    "cKDTree": Peer("scipy.spatial", _tree, _SCIPY_TREES, np.float64, in_tree_order=True),
    "pykdtree": Peer("pykdtree.kdtree", _pykdtree, _PYKDTREES, np.float64, in_tree_order=True),
    "HNSW": Peer("faiss", _hnsw, exact=False),
    "PyNNDescent": Peer("pynndescent", _descent, exact=False, divisible=False),
}


def _run(prepare: Callable[[], Search], queries: Array) -> tuple[float, float, Array]:
    start = time.perf_counter()
    search = prepare()
    prepared = time.perf_counter()
    found = search(queries)
    return prepared - start, time.perf_counter() - prepared, found


def fastest_settings(
    prepare: Callable[..., Search], choices: tuple[Settings, ...], queries: Array
) -> Settings:
    """The settings with which building and answering all the queries should take least, by a trial."""
    trial = queries[: max(2000, len(queries) // 100)]

    def estimate(settings: Settings) -> float:
        building, searching, _ = _run(partial(prepare, **settings), trial)
        return building + searching * len(queries) / len(trial)

    return min(choices, key=estimate) if len(choices) > 1 else choices[0]


def _others(found: Array) -> Array:
    """A self-search's neighbors without each row itself, or without the last where the row is not there."""
    own = found == np.arange(len(found))[:, None]
    return np.take_along_axis(found, np.argsort(own, axis=1, kind="stable")[:, :-1], axis=1)


def main(name: str, folder: Path, metric: str, k: int, cores: int) -> None:
    peer, self_search = PEERS[name], not (folder / "queries.npy").exists()
    train = np.load(folder / "train.npy").astype(peer.dtype, copy=False)
    queries = train if self_search else np.load(folder / "queries.npy").astype(peer.dtype, copy=False)
    if metric == "cosine":  # Off the clock, in the peer's favor.
        for rows in (train, queries):
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    module, arguments = importlib.import_module(peer.module), (metric, k + self_search, cores)
    if not peer.exact:  # These are timed once, and PyNNDescent has to compile first.
        peer.build(module, train[:_WARM_UP_ROWS].copy(), *arguments)(queries[:1])
    prepare = partial(peer.build, module, train, *arguments)
    timed = queries[cKDTree(queries).indices] if peer.in_tree_order else queries  # Off the clock too.
    settings = fastest_settings(prepare, peer.settings, timed)
    for line in sys.stdin:
        *seconds, found = _run(partial(prepare, **settings), timed[: int(line)])
        if peer.in_tree_order:  # The answers are checked in the rows' own order.
            found = prepare(**settings)(queries[: min(int(line), _CHECKED_ROWS)])
        np.save(folder / f"{name}.npy", _others(found) if self_search else found)
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
