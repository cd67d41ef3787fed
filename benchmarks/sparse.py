"""TF-IDF of Debian's package descriptions beside sparse_dot_topn and scikit-learn; many rows; uneven rows.

tileknn is timed warm, from store to store, and the peers in memory. They take turns, on two cores.
"""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import zarr
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import tileknn
from benchmarks import process, sentences, timing
from benchmarks.contender import timed
from tests.oracle import nearest

K = 10
_QUERY_STEP = 6
_TERMS = {"words": {}, "trigrams": {"analyzer": "char_wb", "ngram_range": (3, 3)}}
_MANY_ROWS, _MANY_QUERIES, _HASHED_WIDTH, _ROW_TERMS = 10_000_000, 1_000, 2**24, 20
_CHECKED_QUERIES = 8


def _is_exact(distances: Any, indices: Any, train: Any, queries: Any) -> bool:
    """Some queries against the oracle, on the dense twins of the rows that a product shortlists."""
    units = normalize(train.astype(np.float64))
    for query in np.unique(np.linspace(0, queries.shape[0] - 1, _CHECKED_QUERIES).astype(int)):
        products = (units @ normalize(queries[[query]].astype(np.float64)).T).toarray().ravel()
        rows = np.flatnonzero(products >= np.sort(products)[-K] - 1e-9)
        found = [
            nearest(train[[row]].toarray(), queries[[query]].toarray(), 1, "cosine")[0].item() for row in rows
        ]
        order = np.argsort(found, kind="stable")[:K]
        if (rows[order].tolist(), np.take(found, order).tolist()) != (
            indices[query].tolist(),
            distances[query].tolist(),
        ):
            return False
    return True


def _seconds(work: Callable[[], Any]) -> float:
    time.sleep(0.3)  # Another's idle threads spin for a while.
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _top_products(train: Any, queries: Any, k: int) -> Callable[[], Any]:
    """The peer's search of unit rows, with its index built beforehand."""
    from sparse_dot_topn import sp_matmul_topn

    return partial(sp_matmul_topn, queries, train.T.tocsr(), k, sort=True, n_threads=timing.CORES)


def text(folder: Path, cut: int, runs: int) -> bool:
    if not (lines := sentences.texts()[::cut]) or not importlib.util.find_spec("sparse_dot_topn"):
        print("Skipped the text: it needs `apt-cache dumpavail`, and sparse_dot_topn of the `bench` extra.")
        return True
    print("| TF-IDF | Training × queries × features | tileknn | sparse_dot_topn | Ratio (1×) ", end="")
    print("| scikit-learn | Ratio (3×) | Exact |\n" + "| --- " * 8 + "|")
    are_exact = []
    for name, options in _TERMS.items():
        train = TfidfVectorizer(dtype=np.float32, **options).fit_transform(lines)
        train = train[np.diff(train.indptr) > 0]
        queries, stores = (
            train[::_QUERY_STEP],
            [folder / f"{name}-{part}.zarr" for part in ("train", "queries")],
        )
        for rows, store in zip((train, queries), stores, strict=True):
            tileknn.import_data(rows, output=store)
        search = partial(tileknn.search, *stores, k=K, metric="cosine", workers=timing.CORES)
        peer = NearestNeighbors(n_neighbors=K, metric="cosine", n_jobs=timing.CORES).fit(train)
        ours, theirs, scikit = timing.medians_in_turns(
            runs,
            partial(lambda job: timed(job, folder / "near.zarr")[0], search),
            partial(_seconds, _top_products(train, queries, K)),
            partial(_seconds, partial(peer.kneighbors, queries)),
        )
        found = search(output=folder / "near.zarr")
        are_exact.append(_is_exact(found.distances, found.indices, train, queries))
        shape = f"{train.shape[0]:,} × {queries.shape[0]:,} × {train.shape[1]:,}"
        ratios = (f"{seconds:.2f} s | **{seconds / ours:.1f}×**" for seconds in (theirs, scikit))
        cells = name, shape, f"{ours:.2f} s", *ratios, "yes" if are_exact[-1] else "NO"
        print(f"| {' | '.join(cells)} |", flush=True)
    return all(are_exact)


def _hashed_text(rows: int, seed: int, terms: int = _ROW_TERMS) -> Any:
    """Terms whose frequencies fall as Zipf's law has it."""
    random, count = np.random.default_rng(seed), rows * terms
    ranks = np.exp2(24 * random.random(count, np.float32)).astype(np.uint32)
    columns = (ranks * np.uint32(2_654_435_761) % np.uint32(_HASHED_WIDTH)).astype(np.int32)
    parts = np.log1p(ranks, dtype=np.float32), columns, np.arange(rows + 1) * terms
    return scipy.sparse.csr_array(parts, shape=(rows, _HASHED_WIDTH))


def many(folder: Path, cut: int, runs: int) -> bool:
    """Whole processes, run once."""
    train, queries = _hashed_text(_MANY_ROWS // cut, 0), _hashed_text(_MANY_QUERIES, 1)
    for name, rows in (("train", train), ("queries", queries)):
        scipy.sparse.save_npz(folder / f"{name}.npz", rows, compressed=False)
    options = "--memory", "1GB", "--workers", timing.CORES, "-o"
    searching = "search", folder / "train.zarr", folder / "queries.npz", "-k", K, "--metric", "cosine"
    jobs = {
        "import": ("import", folder / "train.npz", *options, folder / "train.zarr"),
        f"search for {_MANY_QUERIES:,} queries": (*searching, *options, folder / "near.zarr"),
    }
    size = (folder / "train.npz").stat().st_size / 1e9
    print(f"\n| {train.shape[0]:,} × 2²⁴ ({size:.1f} GB), --memory 1GB | Time | Peak |\n| --- | --- | --- |")
    for name, arguments in jobs.items():
        done = process.tileknn(*arguments)
        print(f"| {name} | {done.seconds:.1f} s | {done.peak / 1e6:,.0f} MB |", flush=True)
    found = zarr.open_group(folder / "near.zarr", mode="r")
    for rows in (train, queries):
        rows.sum_duplicates()
    is_exact = _is_exact(found["distances"][:2], found["indices"][:2], train, queries[:2])
    print(f"\nExact: {'yes' if is_exact else 'NO'}")
    return is_exact


def uneven(folder: Path, cut: int, runs: int) -> bool:
    """Short texts and books among themselves, in two orders."""
    parts = _hashed_text(50_000 // cut, 0), _hashed_text(500 // cut, 1, 1000 * _ROW_TERMS)
    rows = scipy.sparse.vstack(parts, format="csr")
    rows.sum_duplicates()
    orders = {"long rows last": rows, "shuffled": rows[np.random.default_rng(0).permutation(rows.shape[0])]}
    print(f"\n| {rows.shape[0]:,} rows, {rows.nnz:,} nonzeros | Time | Peak | sparse_dot_topn | Exact |")
    print("| --- " * 5 + "|")
    line = "search", folder / "rows.npz", "-k", K, "--metric", "cosine", "--memory", "1GB", "--include-self"
    are_exact, has_peer = [], importlib.util.find_spec("sparse_dot_topn")
    for name, ordered in orders.items():
        scipy.sparse.save_npz(folder / "rows.npz", ordered, compressed=False)
        done, theirs, units = [], [], scipy.sparse.csr_matrix(normalize(ordered))
        for run in range(runs):
            done.append(process.tileknn(*line, "-o", folder / f"{name}-{run}.zarr"))
            theirs += [_seconds(_top_products(units, units, K + 1))] if has_peer else []
        found = zarr.open_group(folder / f"{name}-0.zarr", mode="r")
        are_exact.append(
            _is_exact(found["distances"][:2, :K], found["indices"][:2, :K], ordered, ordered[:2])
        )
        seconds, peak = statistics.median(one.seconds for one in done), max(one.peak for one in done)
        peer = f"{statistics.median(theirs):.1f} s" if theirs else "not installed"
        cells = name, f"{seconds:.1f} s", f"{peak / 1e6:,.0f} MB", peer, "yes" if are_exact[-1] else "NO"
        print(f"| {' | '.join(cells)} |", flush=True)
    return all(are_exact)


def main() -> int:
    parts = {part.__name__: part for part in (text, many, uneven)}
    parser = timing.option_parser("sparse", __doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    timing.hold_to_cores()
    are_exact = []
    for name in options.only:
        with process.scratch(4e9 / options.cut) as folder:
            are_exact.append(parts[name](folder, options.cut, options.runs))
    return 0 if all(are_exact) else 1


if __name__ == "__main__":
    sys.exit(main())
