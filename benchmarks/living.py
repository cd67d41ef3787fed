"""What it costs to correct, delete and filter the rows of a dataset of 1,000,000 × 128.

Each is timed warm, on two cores, in turns with what it spares: an import, a fresh search, or no filter.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tileknn
from benchmarks import process, timing
from benchmarks.contender import timed

ROWS, WIDTH, CHANGED, QUERIES = 1_000_000, 128, 100, 10_000


def _seconds(job: Callable[..., Any], *inputs: Any, **options: Any) -> float:
    start = time.perf_counter()
    job(*inputs, **options)
    return time.perf_counter() - start


def _line(work: str, ours: float, beside: str, theirs: float, target: float) -> None:
    print(
        f"| {work} | {ours:.2f} s | {beside} | {theirs:.2f} s | **{ours / theirs:.2f}** ({target}) |",
        flush=True,
    )


def _write(path: Path, numbers: np.ndarray, seed: int) -> Path:
    """A Parquet file of these rows, with a text id, a coin's toss and one of a hundred days."""
    random = np.random.default_rng(seed)
    vectors = pa.FixedSizeListArray.from_arrays(
        random.standard_normal(len(numbers) * WIDTH, np.float32), WIDTH
    )
    columns = {"id": [f"doc-{number}" for number in numbers], "vector": vectors}
    columns |= {
        "coin": random.integers(0, 2, len(numbers)),
        "day": np.arange(len(numbers)) * 100 // len(numbers),
    }
    pq.write_table(pa.table(columns), path, row_group_size=2**16)
    return path


def _import(source: Path, **options: Any) -> tileknn.Result:
    return tileknn.import_data(source, id="id", features="vector", workers=timing.CORES, **options)


def changes(folder: Path, rows: int, runs: int) -> None:
    source, data = _write(folder / "rows.parquet", np.arange(rows), 0), folder / "rows.zarr"
    _import(source, output=data)
    random, seeds = np.random.default_rng(0), count(1)
    scattered = iter(random.permutation(rows // 2)[: 10 * runs * CHANGED].reshape(-1, CHANGED))
    together = iter(np.arange(rows // 2, rows // 2 + 10 * runs * CHANGED).reshape(-1, CHANGED))

    def upsert(numbers: Any) -> float:
        changed = _write(folder / "changed.parquet", next(numbers), next(seeds))
        return _seconds(tileknn.import_data, changed, upsert=True, output=data)

    def delete(numbers: Any) -> float:
        return _seconds(tileknn.delete, data, [f"doc-{number}" for number in next(numbers)])

    jobs = {
        f"{job.__name__.capitalize()} {CHANGED} rows, {where}": partial(job, numbers)
        for where, numbers in (("stored together", together), ("scattered", scattered))
        for job in (upsert, delete)
    }
    whole, *times = timing.medians_in_turns(
        runs, lambda: timed(partial(_import, source), folder / "again.zarr")[0], *jobs.values()
    )
    for work, seconds in zip(jobs, times, strict=True):
        _line(work, seconds, "An import from Parquet", whole, 0.1)


def update(folder: Path, rows: int, runs: int) -> None:
    """The fresh run is long, so it is the search that is then updated, and each is timed once."""
    _import(_write(folder / "rows.parquet", np.arange(rows), 0), output=(data := folder / "rows.zarr"))
    search = partial(tileknn.search, data, k=10, workers=timing.CORES)
    search(rows=":100")
    fresh = _seconds(search, output=folder / "graph.zarr")
    changed = np.random.default_rng(0).choice(rows, rows // 100, replace=False)
    tileknn.import_data(_write(folder / "changed.parquet", changed, 1), upsert=True, output=data)
    ours = _seconds(search, output=folder / "graph.zarr", update=True)
    some, found = slice(rows - 1000, rows + 1000), search(output=folder / "graph.zarr")
    assert (found.indices[some] == search(rows=some).indices).all()
    _line("`--update` of a self-search, after 1% of the rows were replaced", ours, "A fresh run", fresh, 0.2)


def where(folder: Path, rows: int, runs: int) -> None:
    source = _write(folder / "rows.parquet", np.arange(rows), 0)
    _import(source, keep="coin,day", output=(data := folder / "rows.zarr"))
    queries = np.random.default_rng(1).standard_normal((max(100, QUERIES * rows // ROWS), WIDTH), np.float32)
    tileknn.import_data(queries, id=np.arange(len(queries)), output=(asked := folder / "queries.zarr"))

    def search(condition: str | None) -> float:
        job = partial(tileknn.search, data, asked, k=10, where=condition, workers=timing.CORES)
        return timed(job, folder / "near.zarr")[0]

    plain, half, few = timing.medians_in_turns(
        runs, *(partial(search, one) for one in (None, "coin == 1", "day == 40"))
    )
    _line(f"`--where` that passes half the rows, {len(queries):,} queries", half, "No filter", plain, 0.7)
    _line("The same with 1% of them, stored together", few, "No filter", plain, 0.1)


def main() -> None:
    parts = {part.__name__: part for part in (changes, update, where)}
    parser = timing.option_parser("living", __doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    timing.hold_to_cores()
    print("| Work | tileknn | Beside | Its time | Of that (at most) |\n| --- | --- | --- | --- | --- |")
    for name in options.only:
        with process.scratch(3e9 / options.cut) as folder:
            parts[name](folder, ROWS // options.cut, options.runs)


if __name__ == "__main__":
    main()
