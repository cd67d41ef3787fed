"""The whole `tileknn predict` command on Fashion-MNIST, beside a scikit-learn script that does the same."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import tileknn
from benchmarks.timing import CORES, RUNS, environment
from benchmarks.workloads import fashion_file

_SCRIPT = """
import numpy as np
from sklearn.metrics import classification_report
from sklearn.neighbors import KNeighborsClassifier

train, queries = np.load("train.npz"), np.load("t10k.npz")
model = KNeighborsClassifier(5, algorithm="brute").fit(train["rows"].astype(np.float32), train["labels"])
predicted = model.predict(queries["rows"].astype(np.float32))
np.savetxt("script.csv", predicted, fmt="%d")
print(classification_report(queries["labels"], predicted, zero_division=0))
"""


def measure(cut: int, folder: Path) -> dict[str, Any]:
    """Seconds from start to exit. The first run of tileknn finds its compile cache empty."""
    for name in ("train", "t10k"):
        rows, labels = fashion_file(f"{name}-images", cut), fashion_file(f"{name}-labels", cut)
        np.savez(folder / f"{name}.npz", rows=rows, labels=labels)
        tileknn.import_data(rows, output=str(folder / f"{name}.zarr"), label=labels)
    variables = environment() | {"NUMBA_CACHE_DIR": str(folder / "compiled")}

    def timed(*command: str) -> float:
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
        return time.perf_counter() - start

    predict = [str(Path(sys.executable).with_name("tileknn")), "predict", "train.zarr", "t10k.zarr"]
    runs: dict[str, list[float]] = {"tileknn": [], "scikit-learn": []}
    for run in range(1 + RUNS):
        runs["tileknn"].append(timed(*predict, "-o", f"out-{run}.csv", "-k", "5", "--workers", str(CORES)))
        runs["scikit-learn"].append(timed(sys.executable, "-c", _SCRIPT))
    return {name: {"first": first, "warm": statistics.median(rest)} for name, (first, *rest) in runs.items()}
