"""Times tileknn from store to store: `python -m benchmarks.contender FOLDER METRIC K CORES`.

FOLDER holds train.npy and queries.npy. Each line of input asks for one search, and each line of output gives
its seconds and its paths. The answer is left in FOLDER/tileknn.npz.
"""

import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np

import tileknn


def main(folder: Path, metric: str, k: int, cores: int) -> None:
    train, queries, output = (str(folder / f"{name}.zarr") for name in ("train", "queries", "result"))
    tileknn.import_data(str(folder / "train.npy"), output=train)
    tileknn.import_data(str(folder / "queries.npy"), output=queries)
    for _ in sys.stdin:
        start = time.perf_counter()
        result = tileknn.search(train, queries, output=output, k=k, metric=metric, workers=cores)
        seconds = time.perf_counter() - start
        np.savez(folder / "tileknn.npz", distances=result.distances, indices=result.indices)
        paths = sorted(result.summary["kernels"])
        shutil.rmtree(output)  # A finished output would not be computed again.
        print(json.dumps([seconds, paths]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
