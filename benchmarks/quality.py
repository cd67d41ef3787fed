"""`--column-weights auto` beside plain neighbors and boosted trees, on held-out rows of public tables."""

import argparse
import json
import logging
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import tileknn
from benchmarks.public_tables import TABLES, Frame, Table, split
from benchmarks.workloads import Array

PARTS = ("tables", "chance", "time")
# These were first measured once the constants were final. The others had been measured once before.
_UNSEEN = (
    Table("modeldata", "wa_churn", "label", "churn"),
    Table("modeldata", "hotel_rates", "target", "avg_price_per_room", ("arrival_date",)),
    Table("ISLR", "College", "target", "Outstate"),
)
_MOST_VALIDATED = 5000  # The rows on which `cv` chooses k and the vote.


def row_scores(table: Table, predicted: Array, truth: Array) -> Array:
    """A score for each row, whose mean is the accuracy or R²."""
    if table.role == "label":
        return (np.asarray(predicted, str) == np.asarray(truth, str)).astype(float)
    return 1 - (predicted - truth) ** 2 / truth.var()


def by_neighbors(table: Table, train: Frame, test: Frame, **more: Any) -> tuple[Array, bool]:
    """The rows' scores under the setting that `cv` likes best, and whether any weights were kept."""
    options = table.options(train) | more
    sample = _MOST_VALIDATED if len(train) > _MOST_VALIDATED else None
    best = tileknn.cross_validate(train, folds=3, sample=sample, **options).summary["best"]
    chosen = {name: best[name] for name in ("k", "weights", "scale")}
    result = tileknn.predict(train, test.drop(columns=table.outcome), **options, **chosen)
    is_weighted = any(weight != 1 for weight in result.summary.get("column_weights", {}).values())
    return row_scores(table, result.prediction[:], test[table.outcome].to_numpy()), is_weighted


def by_trees(table: Table, train: Frame, test: Frame) -> Array:
    """The rows' scores under scikit-learn's boosted trees, with their defaults and their own categories."""
    import pandas as pd

    features = pd.concat([train, test]).drop(columns=table.outcome)
    features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
    kind = HistGradientBoostingClassifier if table.role == "label" else HistGradientBoostingRegressor
    trees = kind(random_state=0).fit(features[: len(train)], train[table.outcome])
    return row_scores(table, trees.predict(features[len(train) :]), test[table.outcome].to_numpy())


def measure(table: Table, splits: int) -> dict[str, Any]:
    """The mean scores over the splits, and the standard error of one split's gain from the weights."""
    frame, found = table.load(), []
    for seed in range(splits):
        train, test = split(frame, seed)
        plain, _ = by_neighbors(table, train, test)
        auto, is_weighted = by_neighbors(table, train, test, column_weights="auto")
        error = (auto - plain).std(ddof=1) / len(test) ** 0.5
        found.append((plain.mean(), auto.mean(), by_trees(table, train, test).mean(), error, is_weighted))
    names = ("plain", "auto", "trees", "error", "kept")
    return {"shape": frame.shape, **dict(zip(names, np.mean(found, axis=0).tolist(), strict=True))}


def compare(tables: list[Table], splits: int, saved: Path | None) -> None:
    figures = json.loads(saved.read_text()) if saved and saved.exists() else {}
    print("| Table | Rows × columns | Score | Plain | `auto` | Boosted trees | Gap closed | Weights kept |")
    print("| --- " * 8 + "|")
    closed = {}
    for table in tables:
        if table.name not in figures:
            figures[table.name] = measure(table, splits)
        if saved:
            saved.write_text(json.dumps(figures))
        one = figures[table.name]
        gain, gap = one["auto"] - one["plain"], one["trees"] - one["plain"]
        if gap >= 0.01:  # A share of less would be noise.
            closed[table] = gain / gap
        cells = (
            table.name + " (tuned on)" * table.tuned_on,
            f"{one['shape'][0]:,} × {one['shape'][1] - 1}",
            "accuracy" if table.role == "label" else "R²",
            f"{one['plain']:.3f}",
            f"{one['auto']:.3f} ± {one['error']:.3f}",
            f"{one['trees']:.3f}",
            f"{closed[table]:.0%}" if table in closed else "no gap",
            f"{round(one['kept'] * splits)} of {splits}",
        )
        print("|", " | ".join(cells), "|", flush=True)
    for title, least in (("all tables", True), ("those not tuned on", False)):
        if shares := [min(share, 1) for table, share in closed.items() if table.tuned_on <= least]:
            print(f"Gap closed on {title}, each at most 100%: {statistics.fmean(shares):.0%} (target: 50%)")
    own = [figures[table.name] for table in tables]
    worst = min((one["auto"] - one["plain"]) / (one["error"] or 1) for one in own)
    print(f"The least gain over plain: {worst:+.1f} standard errors (target: at least -1)")


def on_random_labels(tables: list[Table]) -> None:
    """Cross-validate with shuffled labels, whose balanced accuracy is chance unless something leaks."""
    print("\n| Shuffled labels | Balanced accuracy | Chance | Weights kept |\n| --- | --- | --- | --- |")
    for table in (one for one in tables if one.role == "label"):
        frame = table.load()
        frame[table.outcome] = np.random.default_rng(0).permutation(frame[table.outcome].to_numpy())
        options = table.options(frame) | {"k": 5, "weights": "uniform", "scoring": "balanced_accuracy"}
        found = tileknn.cross_validate(frame, folds=3, column_weights="auto", **options).summary
        kept = "no" if set(found["column_weights"].values()) == {1} else "in some fold"
        chance = 1 / frame[table.outcome].nunique()
        print(f"| {table.name} | {found['best']['mean']:.3f} | {chance:.3f} | {kept} |", flush=True)


def learning_time(sizes: list[int]) -> None:
    """Time the stage that fits the transform, as the difference that `auto` makes to a one-row `predict`."""
    print("\n| Rows × 20 columns | Seconds that `auto` adds, the median of 3 |\n| --- | --- |")
    for rows in sizes:
        values = np.random.default_rng(0).standard_normal((rows, 20), np.float32)
        with tempfile.TemporaryDirectory() as folder:
            train = Path(folder) / "rows.zarr"
            tileknn.import_data(values, target=values[:, 0] * values[:, 1] + values[:, 2], output=train)
            added = [
                _seconds(train, values[:1], "auto") - _seconds(train, values[:1], None) for _ in range(3)
            ]
        print(f"| {rows:,} | {statistics.median(added):.1f} |", flush=True)


def _seconds(train: Path, query: Array, column_weights: str | None) -> float:
    started = time.perf_counter()
    tileknn.predict(train, query, scale="standard", column_weights=column_weights)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--json", type=Path, help="Keep each table's figures here, and reuse those it has.")
    parser.add_argument("--tiny", action="store_true", help="Only see that it runs.")
    options = parser.parse_args()
    logging.getLogger("tileknn").setLevel(logging.ERROR)  # Its advice would bury the figures.
    tables = [
        table for table in TABLES + _UNSEEN if not options.tiny or table.name in ("concrete", "attrition")
    ]
    if "tables" in options.only:
        compare(tables, 1 if options.tiny else options.splits, options.json)
    if "chance" in options.only:
        on_random_labels(tables)
    if "time" in options.only:
        learning_time([1000] if options.tiny else [10_000, 100_000, 1_000_000, 10_000_000])


if __name__ == "__main__":
    main()
