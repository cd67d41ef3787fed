"""Cross-validation beside GridSearchCV, and the estimators beside scikit-learn's."""

import argparse
import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree
from sklearn import neighbors
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV, PredefinedSplit

import tileknn
from benchmarks import process
from benchmarks.workloads import fashion_file, points

KS, WEIGHTS = [1, 3, 5, 8, 10, 15, 20, 30, 50], ["uniform", "distance"]


def medians(repeats: int, *contenders: Callable[[], object]) -> list[float]:
    """Warm, and in turns."""

    def timed(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    turns = [list(map(timed, contenders)) for _ in range(repeats + 1)]
    return list(map(statistics.median, zip(*turns[1:], strict=True)))


def grid(folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    part, whole, rows = folder / "part.zarr", folder / "whole.zarr", len(images) // 3
    tileknn.import_data(images[:rows], label=labels[:rows], output=part)
    tileknn.import_data(images, label=labels, output=whole)
    outputs = (folder / f"{number}.zarr" for number in itertools.count())

    def validate(train: Path = part, **more: object) -> tileknn.Result:
        return tileknn.cross_validate(
            train, k=KS, weights=WEIGHTS, ties="lowest", output=next(outputs), **more
        )

    ours, single = medians(7, validate, lambda: tileknn.search(part, k=KS[-1], output=next(outputs)))
    result, floats = validate(), images[:rows].astype(np.float32)
    peer = GridSearchCV(
        neighbors.KNeighborsClassifier(),
        {"n_neighbors": KS, "weights": WEIGHTS},
        cv=PredefinedSplit(result.fold),
        n_jobs=2,
        refit=False,
    )
    started = time.perf_counter()
    peer.fit(floats, labels[:rows])
    theirs = time.perf_counter() - started
    means = {(row["k"], row["weights"]): row["mean"] for row in result.summary["results"]}
    scores = zip(peer.cv_results_["params"], peer.cv_results_["mean_test_score"], strict=True)
    gap = max(abs(means[cell["n_neighbors"], cell["weights"]] - score) for cell, score in scores)
    assert gap < 0.005
    (both,) = medians(3, lambda: validate(whole, metric=["euclidean", "manhattan"]))
    print(f"cv of {len(means)} settings on {rows:,} rows: {ours:.2f} s")
    print(
        f"  GridSearchCV, one run: {theirs:.1f} s, {theirs / ours:.0f}× that; the mean scores differ by at "
        f"most {gap:.1g}"
    )
    print(f"  one search at k = {KS[-1]}: {single:.2f} s; cv takes {ours / single:.2f}× that")
    print(f"cv of {2 * len(means)} settings (euclidean and manhattan) on {len(images):,} rows: {both:.1f} s")


def under_a_ceiling(folder: Path, cut: int) -> None:
    """Wide rows, since the time grows with the square of their number."""
    rows, width, ceiling = 150_000 // cut, 4096, 600 * 10**6
    rng, labels = np.random.default_rng(0), np.arange(rows) % 10
    values = np.lib.format.open_memmap(folder / "wide.npy", "w+", np.float32, (rows, width))
    mixing = rng.standard_normal((24, width), np.float32)
    for start in range(0, rows, 5000):
        classes = labels[start : start + 5000, None].astype(np.float32)
        values[start : start + 5000] = (
            rng.standard_normal((len(classes), 24), np.float32) + classes
        ) @ mixing
    np.save(folder / "labels.npy", labels)
    run = process.tileknn("cv", folder / "wide.npy", "--label", folder / "labels.npy", "--memory", ceiling)
    print(
        f"cv on {values.nbytes / 1e9:.2f} GB under --memory {ceiling // 10**6}MB: peak {run.peak / 1e6:.0f} "
        f"MB, {run.seconds:.0f} s"
    )


def estimators(folder: Path, images: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> None:
    rows, species = load_iris(return_X_y=True)
    kinds = (tileknn.KNeighborsClassifier, neighbors.KNeighborsClassifier)
    ours, theirs = medians(
        300, *(lambda kind=kind: kind().fit(rows, species).predict(rows) for kind in kinds)
    )
    print(
        f"Iris fit and predict: {ours * 1e3:.2f} ms, scikit-learn {theirs * 1e3:.2f} ms, "
        f"{ours / theirs:.1f}× its time"
    )
    tileknn.import_data(queries, output=folder / "queries.zarr")
    outputs = (folder / f"predicted-{number}.zarr" for number in itertools.count())
    estimator, job = medians(
        7,
        lambda: tileknn.KNeighborsClassifier().fit(images, labels).predict(queries),
        lambda: tileknn.predict(folder / "whole.zarr", folder / "queries.zarr", output=next(outputs)),
    )
    print(f"Fashion-MNIST fit and predict: {estimator:.2f} s, the predict job {job:.2f} s")
    helping = statistics.median(
        process.measure(sys.executable, "-m", "tileknn", "--help").seconds for _ in range(9)
    )
    print(f"tileknn --help: {helping:.2f} s")


def fitted(cut: int) -> None:
    """Batches for an estimator that is fitted already. scikit-learn has its best settings for each."""
    rows, asked = np.split(points(cut, 1_100_000)[0], [1_000_000 // cut])
    ours = tileknn.NearestNeighbors(10, n_jobs=2).fit(rows)
    peers = [neighbors.NearestNeighbors(n_neighbors=10, leaf_size=size).fit(rows) for size in (10, 30)]
    peers += [copy.copy(peer).set_params(n_jobs=2) for peer in peers]
    for queries, repeats, target in ((asked[:100], 51, 0.5), (asked, 3, 2)):
        queries = queries[cKDTree(queries).indices]  # In which order a tree is fastest.
        assert np.array_equal(ours.kneighbors(queries)[1], peers[0].kneighbors(queries)[1])
        own, *theirs = medians(repeats, *(partial(one.kneighbors, queries) for one in (ours, *peers)))
        print(
            f"kneighbors of {len(queries):,} queries, fitted on {len(rows):,} × 3: {own * 1e3:.2f} ms, "
            f"scikit-learn {min(theirs) * 1e3:.2f} ms, {min(theirs) / own:.1f}× as fast (target {target}×)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a hundredth of the rows, to see that it works")
    parser.add_argument("--only", choices=["races", "ceiling"])
    options = parser.parse_args()
    cut = 100 if options.tiny else 1
    with process.scratch(6e9 / cut) as folder:
        if options.only != "ceiling":
            fitted(cut)
            names = "train-images", "train-labels", "t10k-images"
            images, labels, queries = (fashion_file(name, cut) for name in names)
            grid(folder, images, labels)
            estimators(folder, images, labels, queries)
        if options.only != "races":
            under_a_ceiling(folder, cut)


if __name__ == "__main__":
    main()
