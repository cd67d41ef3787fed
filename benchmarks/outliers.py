"""`outliers` beside scikit-learn's `LocalOutlierFactor`, and on ten million rows under a ceiling of 1 GB."""

import time
from pathlib import Path

import numpy as np
from sklearn.neighbors import LocalOutlierFactor

import tileknn
from benchmarks import process, timing

ROWS, WIDTH = 200_000, 64
MANY_ROWS, FEW_COLUMNS, CEILING = 10_000_000, 3, 10**9


def race(folder: Path, cut: int, runs: int) -> None:
    """scikit-learn takes long, so it is timed once. At this width its brute force is its fastest way."""
    rows = np.random.default_rng(0).standard_normal((ROWS // cut, WIDTH), np.float32)
    tileknn.outliers(rows[:20_000], workers=timing.CORES)
    results = [tileknn.outliers(rows, workers=timing.CORES) for _ in range(runs)]
    ours, start = np.median([one.summary["seconds"] for one in results]), time.perf_counter()
    scores = -LocalOutlierFactor(algorithm="brute", n_jobs=timing.CORES).fit(rows).negative_outlier_factor_
    theirs, same = time.perf_counter() - start, np.isclose(results[0].score, scores, rtol=1e-5).mean()
    print(
        f"{len(rows):,} × {WIDTH}: {ours:.1f} s, and scikit-learn {theirs:.1f} s: {theirs / ours:.1f}×. "
        f"{same:.2%} of the scores agree to its float32."
    )


def ceiling(folder: Path, cut: int, runs: int) -> None:
    rows = np.random.default_rng(0).standard_normal((MANY_ROWS // cut, FEW_COLUMNS), np.float32)
    np.save(source := folder / "rows.npy", rows)
    options = "--memory", CEILING, "--workers", timing.CORES, "-o", folder / "scores.parquet"
    run = process.tileknn("outliers", source, *options)
    print(
        f"{len(rows):,} × {FEW_COLUMNS} under {CEILING / 1e6:,.0f} MB: {run.seconds:.0f} s, with a peak of "
        f"{run.peak / 1e6:.0f} MB, on the route {run.summary['route']!r}."
    )


def main() -> None:
    parts = {part.__name__: part for part in (race, ceiling)}
    parser = timing.option_parser("outliers", __doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    timing.hold_to_cores()
    for name in options.only:
        with process.scratch(12e9 / options.cut) as folder:
            parts[name](folder, options.cut, options.runs)


if __name__ == "__main__":
    main()
