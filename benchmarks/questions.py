"""Radii, duplicates and tables beside their peers, and groups and updates beside an ordinary search.

tileknn is timed warm, from store to store. Each pair of contenders takes turns, on two cores.
"""

import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

import tileknn
from benchmarks import process, sentences, timing
from benchmarks.contender import timed
from benchmarks.workloads import points
from tests.commands import contents

Job = Callable[[], float]
RADIUS = 0.05
GROUP_ROWS = 100


def _ours(function: Any, output: Path, *inputs: Path, **options: Any) -> Job:
    return lambda: timed(partial(function, *inputs, workers=timing.CORES, **options), output)[0]


def _line(work: str, ours: float, beside: str, theirs: float, verdict: str) -> None:
    print(f"| {work} | {ours:.2f} s | {beside} | {theirs:.2f} s | {verdict} |", flush=True)


def radius(folder: Path, cut: int, runs: int) -> None:
    if reason := sentences.missing():
        print(f"| Skipped the radius: {reason} | | | | |")
        return
    import faiss

    rows, found = sentences.embeddings()[::cut], []
    tileknn.import_data(rows, output=(data := folder / "rows.zarr"))
    faiss.omp_set_num_threads(timing.CORES)
    index = faiss.IndexFlatIP(rows.shape[1])
    index.add(units := rows / np.linalg.norm(rows, axis=1, keepdims=True))

    def peer() -> float:
        start = time.perf_counter()
        found.append(len(index.range_search(units, 1 - RADIUS)[2]) - len(rows))
        return time.perf_counter() - start

    options = {"metric": "cosine", "radius": RADIUS}
    ours, dedup = timing.medians_in_turns(
        runs,
        *(
            _ours(job, folder / f"{job.__name__}.zarr", data, **options)
            for job in (tileknn.search, tileknn.dedup)
        ),
    )
    theirs = peer()
    pairs = tileknn.search(data, output=folder / "search.zarr", **options).summary["pairs"]
    assert abs(pairs - found[0]) <= pairs / 1000, "They differ by more than float32 explains."
    _line(
        f"All {pairs:,} pairs within cosine {RADIUS}, {len(rows):,} sentences",
        ours,
        "FAISS's `range_search`",
        theirs,
        f"**{theirs / ours:.1f}×** (12×)",
    )
    _line("`dedup` of the same", dedup, "The same", theirs, f"{theirs / dedup:.1f}×")


def pairs(folder: Path, cut: int, runs: int) -> None:
    """About 50 for each row. cKDTree has its queries in its own order, and gives no distances."""
    rows, reach = points(cut, 100_000)[0], 0.0503 * cut ** (1 / 3)
    tileknn.import_data(rows, output=(data := folder / "rows.zarr"))
    ordered, found = rows[cKDTree(rows).indices], []

    def lists() -> float:
        start = time.perf_counter()
        tree = cKDTree(rows, balanced_tree=False)
        each = tree.query_ball_point(ordered, reach, workers=timing.CORES, return_sorted=False)
        seconds = time.perf_counter() - start
        found.append(sum(map(len, each)) - len(rows))
        return seconds

    def bare_pairs() -> float:
        start = time.perf_counter()
        cKDTree(rows, balanced_tree=False).query_pairs(reach, output_type="ndarray")
        return time.perf_counter() - start

    job = _ours(tileknn.search, output := folder / "near.zarr", data, radius=reach)
    ours, theirs, bare = timing.medians_in_turns(runs, job, lists, bare_pairs)
    assert tileknn.search(data, output=output, radius=reach).summary["pairs"] == found[0]
    work = f"All {found[0]:,} pairs within a radius, {len(rows):,} × 3"
    _line(work, ours, "cKDTree's `query_ball_point`", theirs, f"**{theirs / ours:.2f}×** (1×)")
    _line("The same", ours, "Its `query_pairs`: each pair once, in no order", bare, f"{bare / ours:.2f}×")


def groups(folder: Path, cut: int, runs: int) -> None:
    """Each group is a tight cluster, so that all close rows are excluded. Its rows are scattered."""
    random, count = np.random.default_rng(0), 100_000 // cut
    group = random.permutation(count) // GROUP_ROWS
    rows = random.standard_normal((count // GROUP_ROWS, 128), np.float32)[group]
    rows += 0.5 * random.standard_normal(rows.shape, np.float32)
    tileknn.import_data(rows, group=group, output=(data := folder / "rows.zarr"))
    jobs = (
        _ours(tileknn.search, folder / "near.zarr", data, k=10, among=among)
        for among in (None, "other-groups", "same-group")
    )
    plain, others, same = timing.medians_in_turns(runs, *jobs)
    work = f"{count:,} × 128 in groups of {GROUP_ROWS}"
    _line(
        f"`--among other-groups`, {work}",
        others,
        "Without `--among`",
        plain,
        f"**{others / plain:.2f}** of it (1.3)",
    )
    _line("`--among same-group`", same, "The same", plain, f"{same / plain:.2f} of it")


def update(folder: Path, cut: int, runs: int) -> None:
    """The fresh run is long, and so is timed once."""
    random, count, data = np.random.default_rng(0), 500_000 // cut, folder / "rows.zarr"
    tileknn.import_data(random.standard_normal((count, 128), np.float32), output=data)
    search = partial(tileknn.search, data, k=10, workers=timing.CORES)
    search(output=folder / "old.zarr")
    tileknn.import_data(random.standard_normal((count // 100, 128), np.float32), output=data, append=True)

    def updated(output: str) -> Any:
        shutil.copytree(folder / "old.zarr", output)
        return search(output=output, update=True)

    (ours,) = timing.medians_in_turns(
        runs, lambda: timed(updated, folder / "updated.zarr")[1].summary["seconds"]
    )
    fresh = timed(search, folder / "fresh.zarr")[0]
    assert contents(folder / "updated.zarr") == contents(folder / "fresh.zarr")
    _line(
        f"`--update` after 1% more rows, {count:,} × 128",
        ours,
        "A fresh run, with the same bytes",
        fresh,
        f"**{ours / fresh:.3f}** of it (0.1)",
    )


def copies(folder: Path, cut: int, runs: int) -> None:
    jobs = []
    for count in (4_000_000 // cut, 400_000 // cut):
        tileknn.import_data(np.ones((count, 16), np.float32), output=(data := folder / f"{count}.zarr"))
        jobs.append(_ours(tileknn.dedup, folder / "dedup.zarr", data))
    many, few = timing.medians_in_turns(runs, *jobs)
    _line(
        f"`dedup` of {4_000_000 // cut:,} copies of one row",
        many,
        "A tenth of them",
        few,
        f"{many / few:.1f} times it",
    )


def _seconds(work: Callable[[], object]) -> Job:
    def job() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return job


def exact(folder: Path, cut: int, runs: int) -> None:
    """A tenth of the rows are copies."""
    import pandas as pd

    for count, width in ((1_000_000 // cut, 16), (200_000 // cut, 256)):
        random = np.random.default_rng(0)
        rows = random.standard_normal((count, width), np.float32)
        rows[random.integers(0, count, count // 10)] = rows[random.integers(0, count, count // 10)]
        tileknn.import_data(rows, output=(data := folder / f"{width}.zarr"))
        table, output = pd.DataFrame(rows), folder / "dedup.zarr"
        ours, theirs = timing.medians_in_turns(
            runs, _ours(tileknn.dedup, output, data), _seconds(table.duplicated)
        )
        assert np.array_equal(tileknn.dedup(data, output=output).keep, ~table.duplicated())
        work = f"`dedup` at radius 0, {count:,} × {width}"
        _line(work, ours, "pandas' `duplicated`", theirs, f"**{theirs / ours:.1f}×** (1×)")


def hashes(folder: Path, cut: int, runs: int) -> None:
    """A tenth of the hashes are others with up to two bits flipped. FAISS's time includes its index."""
    import faiss

    random, count, found = np.random.default_rng(0), 400_000 // cut, []
    words = random.integers(0, 2**64, count, np.uint64)
    flips = np.bitwise_xor(*(np.uint64(1) << random.integers(0, 64, (2, count // 10), np.uint64)))
    words[random.integers(0, count, len(flips))] = words[random.integers(0, count, len(flips))] ^ flips
    tileknn.import_data(rows := words.view(np.uint8).reshape(-1, 8), output=(data := folder / "rows.zarr"))
    faiss.omp_set_num_threads(timing.CORES)

    def peer() -> None:
        (index := faiss.IndexBinaryMultiHash(64, 4, 16)).add(rows)
        found.append(len(index.range_search(rows, 4)[2]) - count)

    options = {"metric": "hamming", "packed_bits": True, "radius": 3 / 64}
    jobs = (tileknn.search, tileknn.dedup)
    ours, dedup, theirs = timing.medians_in_turns(
        runs, *(_ours(job, folder / f"{job.__name__}.zarr", data, **options) for job in jobs), _seconds(peer)
    )
    assert tileknn.search(data, output=folder / "search.zarr", **options).summary["pairs"] == found[0]
    work = f"All {found[0]:,} pairs within 3 bits, {count:,} hashes of 64"
    _line(work, ours, "FAISS's `IndexBinaryMultiHash`", theirs, f"**{theirs / ours:.1f}×** (2×)")
    _line("`dedup` of the same", dedup, "The same", theirs, f"**{theirs / dedup:.1f}×** (2×)")


def table(folder: Path, cut: int, runs: int) -> None:
    """The search is of points, so that writing its table is most of the work."""
    import polars as pl

    count, k = 240_000 // cut, 10
    rows = np.random.default_rng(0).random((count, 3), np.float32)
    ids = pl.Series([f"item-{row:08d}" for row in range(count)])
    tileknn.import_data(rows, id=ids.to_list(), output=(data := folder / "rows.zarr"))

    def peer() -> None:
        found = tileknn.search(rows, k=k, workers=timing.CORES)
        lines = {"id": ids.gather(np.arange(count).repeat(k)), "rank": np.tile(np.arange(1, k + 1), count)}
        lines |= {"neighbor": ids.gather(found.indices.ravel()), "distance": found.distances.ravel()}
        pl.DataFrame(lines).write_csv(folder / "theirs.csv")

    def fresh(job: Job, name: str) -> float:
        (folder / name).unlink(missing_ok=True)
        return job()

    search = _seconds(partial(tileknn.search, data, k=k, workers=timing.CORES, output=folder / "ours.csv"))
    jobs = partial(fresh, search, "ours.csv"), partial(fresh, _seconds(peer), "theirs.csv")
    for job in jobs:  # So that both are warm.
        job()
    ours, theirs = timing.medians_in_turns(runs, *jobs)
    assert pl.read_csv(folder / "ours.csv").equals(pl.read_csv(folder / "theirs.csv"))
    work = f"{count * k:,} lines with text ids, to CSV"
    _line(work, ours, "Our search in memory, and polars", theirs, f"**{theirs / ours:.2f}×** (0.5×)")


def main() -> None:
    parts = {part.__name__: part for part in (radius, pairs, groups, update, copies, exact, hashes, table)}
    parser = timing.option_parser("questions", __doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    timing.hold_to_cores()
    print("| Work | tileknn | Beside | Its time | Ratio (target) |\n| --- | --- | --- | --- | --- |")
    for name in options.only:
        with process.scratch(1e9) as folder:
            parts[name](folder, options.cut, options.runs)


if __name__ == "__main__":
    main()
