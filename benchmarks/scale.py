"""Larger than RAM, ten times the rows, a tight ceiling, and a second worker.

All on uniform float32 rows of 128 features, euclidean, k = 10, from store to store.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import zarr
from distributed import Client

import tileknn as library
from benchmarks.process import Measured, scratch, tileknn
from tests.oracle import nearest
from tileknn.jobs.cluster.connection import local_cluster

WIDTH, K, CEILING = 128, 10, "1GB"
ROW_BYTES = 4 * WIDTH
PIECE_ROWS, PIECES_IN_FILE = 2**18, 24
CHECKED_QUERIES = 32


def pieces(rows: int, seed: int) -> Iterator[np.ndarray]:
    for start in range(0, rows, PIECE_ROWS):
        yield np.random.default_rng([seed, start]).random((min(PIECE_ROWS, rows - start), WIDTH), np.float32)


def make(store: Path, rows: int, seed: int, look: Callable[[np.ndarray], None] = lambda _: None) -> int:
    """Import a file at a time, so that the disk never holds the rows twice. Returns the imports' peak."""
    source, waiting, peak = store.with_suffix(".fbin"), pieces(rows, seed), 0
    for start in range(0, rows, PIECE_ROWS * PIECES_IN_FILE):
        with source.open("wb") as file:
            np.array([min(rows - start, PIECE_ROWS * PIECES_IN_FILE), WIDTH], "<u4").tofile(file)
            for _, piece in zip(range(PIECES_IN_FILE), waiting, strict=False):
                look(piece)
                piece.tofile(file)
        peak = max(
            peak,
            tileknn("import", source, "-o", store, "--memory", CEILING, *["--append"] * bool(start)).peak,
        )
    source.unlink()
    os.sync()
    return peak


def search(train: Path, query: Path, *options: object) -> Measured:
    shutil.rmtree(train.with_name("out.zarr"), ignore_errors=True)
    return tileknn("search", train, query, "-k", K, "-o", train.with_name("out.zarr"), *options)


def larger_than_memory(folder: Path, rows: int, queries: int) -> None:
    make(folder / "query.zarr", queries, 1)
    sample, candidates, seen = next(pieces(queries, 1))[:CHECKED_QUERIES], {}, 0

    def keep_candidates(piece: np.ndarray) -> None:
        """The oracle would take hours on all rows. It gets each piece's 4k nearest by a float64 product."""
        nonlocal seen
        wide = piece.astype(np.float64)
        scores = np.einsum("ij,ij->i", wide, wide) - 2 * sample @ wide.T
        near = np.unique(np.argpartition(scores, min(4 * K, len(piece) - 1))[:, : 4 * K])
        candidates.update(zip(seen + near, piece[near], strict=True))
        seen += len(piece)

    import_peak = make(folder / "train.zarr", rows, 0, keep_candidates)
    run = search(folder / "train.zarr", folder / "query.zarr", "--memory", CEILING)
    distances, places = nearest(list(candidates.values()), sample, K)
    found = zarr.open_group(folder / "out.zarr", mode="r")
    assert np.array_equal(found["indices"][:CHECKED_QUERIES], np.array(list(candidates))[places])
    assert np.array_equal(found["distances"][:CHECKED_QUERIES], distances)
    print(
        f"{rows:,} training rows ({rows * ROW_BYTES / 1e9:.1f} GB) × {queries:,} queries under --memory "
        f"{CEILING}: "
        f"{run.seconds:.0f} s, peak {run.peak / 1e6:.0f} MB (import: {import_peak / 1e6:.0f} MB). "
        f"{len(sample)} queries equal the oracle's.\n"
    )


def growth(folder: Path, rows: int, queries: int, repeats: int) -> None:
    cases = {
        "Base": ("train", "query", "--memory", CEILING),
        "10× the training rows": ("train10", "query", "--memory", CEILING),
        "10× the queries": ("train", "query10", "--memory", CEILING),
        "10× the training rows, no ceiling": ("train10", "query"),
    }
    search(folder / "train.zarr", folder / "query.zarr")  # Compiles.
    runs: dict[str, list[Measured]] = {title: [] for title in cases}
    for _ in range(repeats):
        for title, (train, query, *options) in cases.items():
            runs[title].append(search(folder / f"{train}.zarr", folder / f"{query}.zarr", *options))
    seconds = {title: statistics.median(run.summary["seconds"] for run in runs[title]) for title in cases}
    print(
        f"| Base: {rows:,} × {queries:,}, --memory {CEILING} | Seconds | Of the base | Peak |\n| --- | --- "
        "| --- | --- |"
    )
    for title in cases:
        peak = max(run.peak for run in runs[title]) / 1e6
        print(f"| {title} | {seconds[title]:.2f} | {seconds[title] / seconds['Base']:.1f}× | {peak:.0f} MB |")
    speed = seconds["10× the training rows, no ceiling"] / seconds["10× the training rows"]
    print(
        f"\nWith {10 * rows * ROW_BYTES / 1e9:.1f} GB under {CEILING}: {speed:.0%} of the speed with no "
        "ceiling.\n"
    )


def second_worker(folder: Path, rows: int, queries: int, repeats: int) -> None:
    print(f"| Queries among {rows:,} rows | One worker | Two workers | Ratio |\n| --- | --- | --- | --- |")
    with local_cluster(1) as one, local_cluster(2) as two, Client(one) as first, Client(two) as second:

        def timed(client: Client, count: int) -> tuple[float, float]:
            """Seconds, and the cores that the workers used meanwhile."""
            shutil.rmtree(folder / "out.zarr", ignore_errors=True)
            options = {"k": K, "rows": (0, count), "output": folder / "out.zarr", "client": client}
            before = sum(client.run(time.process_time).values())
            result = library.search(folder / "train10.zarr", folder / "query.zarr", **options)
            seconds = result.summary["seconds"]
            return seconds, (sum(client.run(time.process_time).values()) - before) / seconds

        for client in (first, second):  # Loads the kernels.
            timed(client, 100)
        for count, runs in ((queries, repeats), (100, 5 * repeats)):  # Short runs are noisier.
            medians = np.median([(timed(first, count), timed(second, count)) for _ in range(runs)], axis=0)
            cells = " | ".join(f"{seconds:.2f} s on {cores:.2f} cores" for seconds, cores in medians)
            print(f"| {count:,} | {cells} | {medians[0, 0] / medians[1, 0]:.2f}× |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a few rows and one run, to see that it works")
    parser.add_argument("--only", choices=["large", "growth", "workers"])
    parser.add_argument("--rows", type=int, default=800_000, help="of the base; the workers get ten times it")
    options = parser.parse_args()
    rows, queries, repeats = (2000, 200, 1) if options.tiny else (options.rows, 10_000, 3)
    if options.only in (None, "large"):
        size = min(30.8e9, shutil.disk_usage(tempfile.gettempdir()).free - 8e9)
        with scratch(1e8 if options.tiny else 10e9) as folder:
            larger_than_memory(
                folder, rows if options.tiny else int(size / ROW_BYTES) // 10**6 * 10**6, queries // 10
            )
    if options.only == "large":
        return
    with scratch(20 * rows * ROW_BYTES) as folder:
        for seed, (name, count) in enumerate(
            {"train": rows, "train10": 10 * rows, "query": queries, "query10": 10 * queries}.items()
        ):
            make(folder / f"{name}.zarr", count, seed)
        if options.only != "workers":
            growth(folder, rows, queries, repeats)
        if options.only != "growth":
            second_worker(folder, 10 * rows, queries, repeats)


if __name__ == "__main__":
    main()
