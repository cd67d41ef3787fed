"""Times tileknn from store to store: `python -m benchmarks.contender NAME FOLDER METRIC K CORES [FLAG...]`.

FOLDER holds train.npy and, unless the rows are searched for among themselves, queries.npy. Each line of input
asks for one search, and each line of output gives its figures. The stores and the first answer are left in
FOLDER/NAME. With `fit` a model is searched.
"""

import json
import logging
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numba.core import event

import tileknn


def timed(job: Any, output: Path) -> tuple[float, Any]:
    """The seconds and the result of `job(output=...)`. A run that had to compile is repeated."""
    for _ in range(3):
        shutil.rmtree(output, ignore_errors=True)  # A finished output would not be computed again.
        with event.install_recorder("numba:compile") as compiled:
            start = time.perf_counter()
            result = job(output=str(output))
            seconds = time.perf_counter() - start
        if not compiled.buffer:
            return seconds, result
    raise RuntimeError(f"Every run that wrote {output} compiled something, so none was warm.")


def main(name: str, folder: Path, metric: str, k: int, cores: int, fit: bool) -> None:
    own, options = folder / name, {"k": k, "metric": metric, "workers": cores}
    own.mkdir()
    files = [file for file in (folder / "train.npy", folder / "queries.npy") if file.exists()]
    stores = [str(own / f"{file.stem}.zarr") for file in files]
    for file, store in zip(files, stores, strict=True):
        tileknn.import_data(str(file), output=store)
    # A search that is timed only once should find the libraries loaded.
    inputs = [np.load(file, mmap_mode="r") for file in files]
    few = [np.array(rows[: max(len(rows) // 10, 2 * k)]) for rows in inputs]
    tileknn.search(*few, output=str(own / "result.zarr"), **options)
    del inputs, few
    figures: dict[str, Any] = {}
    if fit:
        figures["fit_seconds"], _ = timed(partial(tileknn.fit, stores[0], **options), own / "model.zarr")
        stores[0] = str(own / "model.zarr")
    for run, _ in enumerate(sys.stdin):
        seconds, result = timed(partial(tileknn.search, *stores, **options), own / "result.zarr")
        answer = {"distances": result.distances, "indices": result.indices}
        if run == 0:
            np.savez(own / "answer.npz", **answer)
        digest = "".join(xxhash.xxh3_64_hexdigest(np.ascontiguousarray(part)) for part in answer.values())
        figures |= {"seconds": seconds, "digest": digest, "summary": result.summary}
        del answer, result
        shutil.rmtree(own / "result.zarr")  # Or the next one is timed while this is flushed to the disk.
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    logging.getLogger("tileknn").setLevel(logging.ERROR)  # Some rows are badly scaled on purpose.
    name, folder, metric, k, cores, *flags = sys.argv[1:]
    main(name, Path(folder), metric, int(k), int(cores), "fit" in flags)
