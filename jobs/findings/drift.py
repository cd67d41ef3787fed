"""Measure how far a batch's columns have drifted from the training set's, and put that into words."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tileknn.jobs.findings.label_checks import respelled
from tileknn.jobs.text import some_of
from tileknn.pipeline.encoding import Category
from tileknn.pipeline.engine.engine import Engine
from tileknn.pipeline.engine.tally import Tally
from tileknn.pipeline.predict.drift import (
    NOTABLE_SHIFT,
    UNUSUAL_QUANTILE,
    Change,
    Columns,
    Shifts,
    category_shift,
    column_shifts,
    gap_shifts,
)
from tileknn.pipeline.prepare.prepared import Prepared
from tileknn.pipeline.prepare.profile import profile
from tileknn.pipeline.prepare.reduce import Passes
from tileknn.pipeline.prepare.value_counts import count_gaps, count_values
from tileknn.pipeline.statistics import Statistics
from tileknn.pipeline.view import NO_METRIC, View
from tileknn.storage.readers.columns.categories import category_text, hashed_texts
from tileknn.storage.rows import Array
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.findings import ColumnDrift, Drift, Findings
from tileknn.storage.wording import list_some, quoted
from tileknn.storage.workspace.folder import Folder

_COLUMNS_LISTED, _MOVED_LISTED = 20, 1000
_NEW_UNIT = 7  # A tenfold change may measure as less in a small batch.


class Measured(NamedTuple):
    """The statistics of a batch's numbers, and the counts of its categories' values and of its gaps."""

    numbers: Columns
    value_counts: list[Array]
    gap_counts: Array | None  # Where numbers are imputed.


def measure_batch(
    engine: Engine, folder: Folder, prepared: Prepared, batch: View, rows: tuple[int, int]
) -> Measured:
    """Measure these rows of the queries, which `batch` shows as they are searched."""
    stored = replace(batch, metric=NO_METRIC, screens=(), transform=None, encoding=None)
    numbers = replace(stored, encoding=prepared.number_view.encoding)
    passes = Passes(engine, folder, "query", rows)
    found = profile(passes, "profile", numbers, census=True)
    counts = count_values(passes, stored, _categories(prepared, batch.dataset))
    gaps = count_gaps(passes, stored, prepared.numbers) if prepared.training.imputes else None
    return Measured(found.columns(stored), counts, gaps)


def _categories(prepared: Prepared, batch: Dataset) -> tuple[Category, ...]:
    training = prepared.training
    return training.encoding.for_queries(training.dataset.layout, batch.layout).categories


def describe_drift(
    summary: Findings, prepared: Prepared, batch: Dataset, measured: Measured, tally: Tally, *, scaled: bool
) -> None:
    """Add to the summary the columns that have drifted most, and the share of rows that are far off."""
    layout = prepared.training.dataset.layout
    found = column_shifts(
        prepared.columns, measured.numbers, one_unit=layout.feature_names is None and not scaled
    )

    def name_of(number: int) -> str:
        return layout.name(int(prepared.numbers[number]))

    before, now = prepared.statistics, measured.numbers.statistics
    missing, changes = _gap_drift(prepared, measured)
    shifts = np.maximum(found.shift, missing)
    order = np.argsort(-shifts, kind="stable")[:_MOVED_LISTED].tolist()
    training_std, std = before.std, now.std
    columns: list[ColumnDrift] = [
        {
            "name": name_of(column),
            "shift": float(shifts[column]),
            "change": changes.get(column) or _change_in_words(found, now, column),
            "training_mean": float(before.mean[column]),
            "training_std": float(training_std[column]),
            "mean": float(now.mean[column]),
            "std": float(std[column]),
        }
        for column in order
    ]
    categories = list(_category_drift(prepared, measured.value_counts))
    columns = sorted(columns + categories, key=lambda column: -column["shift"])
    moved = [column["name"] for column in columns[:_MOVED_LISTED] if column["shift"] > NOTABLE_SHIFT]
    drift: Drift = {"largest": columns[0]["shift"], "moved": moved, "columns": columns[:_COLUMNS_LISTED]}
    summary["drift"] = drift
    is_rescaled = (found.change == Change.UNIT) & (np.abs(found.direction) >= np.log2(_NEW_UNIT))
    rescaled = [at for at in order if is_rescaled[at] and found.shift[at] > NOTABLE_SHIFT][:_COLUMNS_LISTED]
    if rescaled:
        drift["new_units"] = {name_of(at): _change_in_words(found, now, at) for at in rescaled}
    if categories:
        summary["unseen"] = drift["unseen"] = {
            one["name"]: one["unseen"] for one in categories if one["unseen"]
        }
        _warn_of_unseen(summary, prepared, batch)
    if moved:
        most = columns[0]
        remedy = "Check its source"
        if "mean" in most:
            remedy = (
                f"It averages {most['mean']:.4g} ± {most['std']:.3g}, against {most['training_mean']:.4g} ± "
                f"{most['training_std']:.3g} in training. Check its unit and source"
            )
        noun, subject = ("column", "it") if len(moved) == 1 else ("columns", repr(moved[0]))
        summary["warnings"].append(
            f"Drift in {noun} {some_of(moved)}: {subject} {most['change']}. {remedy}, or fit again on "
            "recent rows."
        )
    unusual, rows = tally.get("unusual", np.zeros(2, np.int64)).tolist()
    if rows:
        drift["far_share"] = unusual / rows
        # Ten times the expected share, and more rows than chance gives a small batch.
        if unusual > max(3, 10 * (1 - UNUSUAL_QUANTILE) * rows):
            summary["warnings"].append(
                f"Drift in neighbor distances: {unusual / rows:.0%} of the rows are farther from their "
                f"neighbors than {UNUSUAL_QUANTILE:.0%} of the training rows are. They may be of a kind "
                "that training never saw."
            )


def _gap_drift(prepared: Prepared, measured: Measured) -> tuple[Array, dict[int, str]]:
    """Give each number the shift in its share of missing values, and words for those that have moved."""
    if measured.gap_counts is None:
        return np.zeros(len(prepared.numbers)), {}
    before, training_rows = prepared.gap_counts, float(prepared.statistics.rows)
    now, rows = measured.gap_counts, measured.numbers.rows
    shifts = gap_shifts(before, training_rows, now, rows)
    return shifts, {
        at: f"is missing in {now[at] / rows:.0%} of the rows, against {before[at] / training_rows:.0%} before"
        for at in np.flatnonzero(shifts > NOTABLE_SHIFT).tolist()
    }


def _category_drift(prepared: Prepared, batch_counts: list[Array]) -> Iterator[ColumnDrift]:
    layout, categories = prepared.training.dataset.layout, prepared.training.encoding.categories
    for category, listed, counted in zip(categories, prepared.value_counts, batch_counts, strict=True):
        seen = listed > 0
        before, now = np.append(listed[seen], 0), np.append(counted[seen], counted[~seen].sum())
        shares = before / before.sum(), now / max(1, now.sum())
        most, shift = int((shares[1] - shares[0]).argmax()), category_shift(before, now, len(categories))
        value, what = "(never seen)", "has a value that training never saw"
        if most < len(before) - 1:
            texts = hashed_texts(layout.categories[category.column])
            value = category_text(float(category.codes[seen[:-1]][most]), texts) or "(missing)"
            what = f"is {value!r}"
        change = f"{what} in {shares[1][most]:.0%} of the rows, against {shares[0][most]:.0%} before"
        yield {
            "name": layout.name(category.column),
            "shift": shift,
            "change": change if shift > NOTABLE_SHIFT else "",
            "value": value,
            "training_share": float(shares[0][most]),
            "share": float(shares[1][most]),
            "unseen": int(now[-1]),
        }


def _warn_of_unseen(summary: Findings, prepared: Prepared, batch: Dataset) -> None:
    layout, found = prepared.training.dataset.layout, []
    for category in _categories(prepared, batch):
        at, values = category.column, set(batch.layout.categories.get(category.column, ()))
        summary["warnings"] += respelled(f"Column {layout.title(at)}", category.respelled)
        if rows := summary["unseen"].get(layout.name(at)):
            new = sorted(values - set(layout.categories[at]) - category.respelled.keys())
            example = f" (such as {quoted(new[-1]) if new[-1] else 'a missing one'})" if new else ""
            found.append(f"{rows:,} in column {layout.title(at)}{example}")
    if found:
        summary["warnings"].append(
            f"Rows with a value that training never saw, which matches none: {list_some(found)}. Check the "
            "spelling, or fit again on recent rows."
        )


def _change_in_words(found: Shifts, batch: Statistics, column: int) -> str:
    """What a column has done, to follow its name. Empty if it has not moved."""
    if found.shift[column] <= NOTABLE_SHIFT:
        return ""
    change, upward = found.change[column], found.direction[column] > 0
    if change == Change.COLLAPSE:
        nearly = "" if batch.low[column] == batch.high[column] else "nearly "
        return f"is {found.value[column] + 0.0:.6g} in {nearly}every row"
    if change == Change.UNIT:
        factor = float(f"{2 ** min(abs(found.direction[column]), 1000):.2g}")
        return f"has values about {factor:,g} times {'larger' if upward else 'smaller'}"
    if change == Change.SPREAD:
        return f"varies {'more' if upward else 'less'}"
    return f"has moved {'up' if upward else 'down'}"
