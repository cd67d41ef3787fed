"""What the report of a long result costs. Run `python -m benchmarks.reports`.

The result is a real one, of 16 features, 1,000 text labels and k = 5. Each figure is of a whole process.
"""

import argparse
import statistics
import sys

import numpy as np

from benchmarks.process import measure, scratch, tileknn

FEATURES, CLASSES, TRAINING_ROWS, QUERIES = 16, 1000, 5000, 10**7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="10,000 rows and one run, to see that it works")
    queries, runs = (10_000, 1) if parser.parse_args().tiny else (QUERIES, 3)
    random, names = np.random.default_rng(0), np.array([f"kind {number}" for number in range(CLASSES)])
    centers = random.standard_normal((CLASSES, FEATURES), np.float32)
    with scratch(400 * queries) as folder:
        for name, rows in (("train", TRAINING_ROWS), ("query", queries)):
            classes = np.arange(rows) % CLASSES
            noise = random.standard_normal((rows, FEATURES), np.float32)
            np.save(folder / "rows.npy", centers[classes] + noise / 2)
            np.save(folder / "labels.npy", names[classes])
            tileknn("import", "rows.npy", "--label", "labels.npy", "-o", f"{name}.zarr", cwd=folder)
        tileknn("predict", "train.zarr", "query.zarr", "-k", 5, "-o", "scored.zarr", cwd=folder)
        line = sys.executable, "-m", "tileknn", "report", "scored.zarr", "-o"
        made = [measure(*line, f"{run}.html", cwd=folder) for run in range(runs)]
        seconds, peak = statistics.median(one.seconds for one in made), max(one.peak for one in made)
        page = (folder / "0.html").stat().st_size
    print("| Rows | Time | Peak | Page |\n| --- | --- | --- | --- |")
    print(f"| {queries:,} | {seconds:.1f} s | {peak / 1e6:,.0f} MB | {page / 1e6:.1f} MB |")


if __name__ == "__main__":
    main()
