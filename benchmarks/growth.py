"""How a self-search with text ids grows from one million rows to ten, under a memory ceiling."""

import shutil
import statistics
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet
import zarr

from benchmarks import process
from benchmarks.answers import ASKED, is_exact
from benchmarks.timing import CORES, ROOT, Report, environment
from benchmarks.workloads import Array, points

CEILING_GB = 0.7  # Too little for one tree of either size, so that both go through cells.
ROWS = (1_000_000, 10_000_000)
# The most that ten times the rows may multiply the time by.
TARGET = 13
_WARM_UP_ROWS = 10_000

# Searches each store in turn, and gives the figures of the last. Start-up would flatter the ratio.
_SCRIPT = f"""
import functools, json, pathlib, sys
import tileknn
from benchmarks.contender import timed

for store in sys.argv[2:]:
    job = functools.partial(tileknn.search, store, k=10, memory="{CEILING_GB}GB", workers={CORES})
    seconds, result = timed(job, pathlib.Path(sys.argv[1]))
print(json.dumps(result.summary | {{"seconds": seconds}}))
"""


def _ids(numbers: Array) -> pa.Array:
    digits = pyarrow.compute.utf8_lpad(pa.array(numbers).cast(pa.string()), 8, "0")
    return pyarrow.compute.binary_join_element_wise("row", digits, "-")


def _import(rows: Array, store: Path) -> Path:
    source, columns = store.with_suffix(".parquet"), dict(zip("xyz", rows.T, strict=True))
    pyarrow.parquet.write_table(pa.table({"id": _ids(np.arange(len(rows))), **columns}), source)
    process.tileknn("import", source, "--id", "id", "-o", store)
    source.unlink()
    return store


def _is_right(output: Path, rows: Array) -> bool:
    result = zarr.open_group(output, mode="r")
    distances, indices, ids = (
        np.array([result[name][query] for query in ASKED]) for name in ("distances", "indices", "neighbor_id")
    )
    named = ids.ravel().tolist() == _ids(indices.ravel()).to_pylist()
    return named and is_exact(distances, indices, rows, None, "euclidean")


def measure(cut: int, folder: Path, runs: int) -> Report:
    """The two sizes in turns, each run in a process of its own, whose peak is reported."""
    (rows, _), output = points(cut, max(ROWS)), folder / "result.zarr"
    few = _import(rows[:_WARM_UP_ROWS], folder / "few.zarr")
    stores = {count // cut: _import(rows[: count // cut], folder / f"{count}.zarr") for count in ROWS}
    measured: dict[int, list[process.Measured]] = {count: [] for count in stores}
    exact = dict.fromkeys(stores, True)
    for run in range(runs):
        for count, store in stores.items():
            command = sys.executable, "-c", _SCRIPT, output, few, store
            measured[count].append(process.measure(*command, cwd=ROOT, env=environment()))
            if run == 0:
                exact[count] = _is_right(output, rows[:count])
            shutil.rmtree(output)
    small, large = sizes = [
        {
            "rows": count,
            "seconds": statistics.median(run.summary["seconds"] for run in done),
            "peak": max(run.peak for run in done),
            "kernels": done[-1].summary["kernels"],
            "cells": done[-1].summary.get("cells"),
            "exact": exact[count],
        }
        for count, done in measured.items()
    ]
    return {"sizes": sizes, "ratio": large["seconds"] / small["seconds"], "target": TARGET}
