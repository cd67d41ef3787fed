"""The stage that scores a prediction's shares of the vote, which takes all of its rows at once."""

import math
from functools import partial as bind

from tileknn.jobs.plan.disk_use import PlannedResult
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.jobs.stages.search import Ready
from tileknn.pipeline.search.sink import Answered
from tileknn.pipeline.search.sizes import column_bytes
from tileknn.pipeline.validate.roc_auc import area_bytes, result_area
from tileknn.storage.workspace.folder import Folder


def area_stage(
    result: PlannedResult, first_row: int, ready: Stage[Ready], search: Stage[Answered]
) -> Stage[float | None] | None:
    """The stage for the area under the ROC curve, if the result has the shares of classes and their truth."""
    builder = result.builder
    if not {"proba", "correct"} <= builder.columns.keys():
        return None
    chunk_rows, classes = builder.chunk_rows(result.rows), builder.training.class_count
    task_bytes = area_bytes(result.rows, chunk_rows, builder.k, classes + builder.queries.class_count, 1)
    task_bytes += 16 * chunk_rows * classes + column_bytes(builder.queries, builder.training)

    def score(run: Run, _: Folder) -> float | None:
        predictor = run[ready].builder.predictor
        assert predictor is not None and predictor.truth is not None
        task = bind(result_area, run[search].arrays, predictor.truth, first_row)
        (area,) = run.engine.map([task], task_bytes)
        return None if math.isnan(area) else area

    return Stage("score", "Measure the area under the ROC curve", score, Needs, task_bytes=task_bytes)
