"""What the page of `outliers` shows: the rows that score highest, and where they stand among the others."""

from typing import Any

import numpy as np

from tileknn.jobs.report import plots
from tileknn.jobs.report.examples import ShownRow, row_names, show_features
from tileknn.jobs.report.sample import Selected, select_outliers
from tileknn.jobs.report.scatter import scatter
from tileknn.pipeline.predict.result_rows import OUTLIER_SCORE
from tileknn.storage.rows import take
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import ResultStore


def panels(result: ResultStore, train: Dataset | None, query: Dataset | None) -> dict[str, Any]:
    found, shown = select_outliers(result), dict[str, Any]()
    if found.searched:
        shown["highest"] = _highest(result, train, query, found)
        shown["scores"] = plots.outlier_plot(found.sample["score"], OUTLIER_SCORE)
        if query is not None:
            # The highest scores are too few to be in a sample, and are the ones to see.
            others = found.sample["position"][~np.isin(found.sample["position"], found.notable_positions)]
            shown["scatter"] = scatter(
                result, query, {"position": np.append(found.notable_positions, others)}
            )
    width = None if train is None else train.layout.width
    return {"selected": found, "panels": shown, "width": width, "limit": OUTLIER_SCORE}


def _highest(
    result: ResultStore, train: Dataset | None, query: Dataset | None, found: Selected
) -> tuple[list[ShownRow], list[str]]:
    """The rows with the highest scores, and the names of the columns whose values they show."""
    positions = found.notable_positions
    scores, distances = (take(result.arrays[name], positions).tolist() for name in ("score", "distance"))
    ids = take(result.arrays["id"], positions) if "id" in result.arrays else None
    rows = list(map(ShownRow, row_names(ids, positions), scores, distances))
    if train is None or query is None:
        return rows, []
    return rows, show_features(result, rows, train, query, positions, positions[:0])
