"""A forecast says how many cells some rows get, and what those would skip. Light to import: no Numba."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from tileknn.pipeline.kernels.metric import L2
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows, take
from tileknn.storage.workspace.checkpoints import Range

if TYPE_CHECKING:
    from tileknn.pipeline.kernels.cells.partition import Partition

Kind = Literal["boxes", "centers", "bundles"]

SAMPLE_VALUES = 2**21
_BOUND_VALUES = 2**18  # Of all cells. Every task has them.
_BOX_ROWS, _CENTER_ROWS = 1024, 3072  # In a cell: enough to pay for a read, and for a filter's setup.
_BUNDLE_ROWS, _MODEL_BUNDLE_ROWS = 1024, 16
_ROWS_PER_NEIGHBOR = 16
_MOST_BOXES, _MOST_CENTERS, FEWEST_CELLS = 2**15, 512, 16
SAMPLED_A_CELL = {"boxes": 16, "centers": 32}
_TRIAL_ROWS = 2048
_SAMPLED_GROUPS = 2**14
TREE_DIMENSIONS = 6


class Forecast(NamedTuple):
    """What one kind of cells is expected to do."""

    kind: Kind
    cells: int
    share: float  # Of the pairs, that no bound rules out.
    dimension: float  # How many the rows have around a query, whatever their features.

    @property
    def for_trees(self) -> bool:
        return self.kind == "boxes" and self.dimension <= TREE_DIMENSIONS


def cell_counts(training: View, k: int) -> dict[Kind, int]:
    """The most cells of each kind that these rows can have. None is listed that the metric rules out."""
    counts: dict[Kind, int] = {}
    if training.sparse:
        return counts
    rows, width, metric = len(training.dataset), training.width, training.metric
    sampled, bound = SAMPLE_VALUES // (16 * width), metric.definition.filter_bound
    if metric.definition.kdtree:
        fitting = rows // max(_BOX_ROWS, _ROWS_PER_NEIGHBOR * k)
        counts["boxes"] = min(fitting, sampled, _BOUND_VALUES // (2 * width), _MOST_BOXES)
    if bound is not None and bound.norm == L2:
        counts["centers"] = min(rows // max(_CENTER_ROWS, _ROWS_PER_NEIGHBOR * k), sampled, _MOST_CENTERS)
    return {kind: count for kind, count in counts.items() if count >= FEWEST_CELLS}


def sample_rows(forecast: Forecast, width: int) -> int:
    """The rows of the sample to which the partition is fitted."""
    return min(SAMPLED_A_CELL[forecast.kind] * forecast.cells, SAMPLE_VALUES // width)


def trial_rows(counts: Mapping[Kind, int], width: int) -> int:
    return min(max(_TRIAL_ROWS, SAMPLED_A_CELL["centers"] * counts.get("centers", 0)), SAMPLE_VALUES // width)


def fit_partition(kind: Kind, sample: Array, cells: int) -> "Partition":
    from tileknn.pipeline.kernels.cells.boxes import Boxes
    from tileknn.pipeline.kernels.cells.centers import Centers

    return Boxes.fitted(sample, cells) if kind == "boxes" else Centers.fitted(sample, cells)


def partition_of(arrays: Mapping[str, Array]) -> "Partition":
    from tileknn.pipeline.kernels.cells.boxes import Boxes
    from tileknn.pipeline.kernels.cells.centers import Centers

    return Centers(arrays["centers"]) if "centers" in arrays else Boxes(arrays["nodes"], arrays["cuts"])


def share_of_own_group(question: Question) -> float:
    """The share of the pairs whose query and training row are of one group, judged from a sample."""
    queries, training = question.queries.groups, question.training.groups
    assert queries is not None and training is not None
    asked = question.query_rows.rows(Range(0, 1))[0] + spread_sample(len(question), _SAMPLED_GROUPS - 1)
    own, theirs = comparable(
        take(queries, asked), take(training, spread_sample(training.shape[0], _SAMPLED_GROUPS))
    )
    theirs = np.sort(theirs)
    alike = int((theirs.searchsorted(own, "right") - theirs.searchsorted(own)).sum())
    return min(1, (alike + 1) / (len(own) * len(theirs)))


def comparable(first: Array, second: Array) -> tuple[Array, Array]:
    """Two samples of groups in one type. A dry run has them as they were read, and not yet as numbers."""
    return (first, second) if first.dtype == second.dtype else (first.astype(str), second.astype(str))


def bundles_forecast(training: View, share: float) -> Forecast:
    """The forecast for a search within groups, in which that share of the pairs is of one group."""
    cells = max(1, min(len(training.dataset) // _BUNDLE_ROWS, _MOST_BOXES))
    return Forecast("bundles", cells, share, training.row_values)


def model_bundle_count(rows: int) -> int:
    """The bundles of a model. They are many, so that large groups seldom share one."""
    return max(1, min(rows // _MODEL_BUNDLE_ROWS, _MOST_BOXES))


def model_bundles_forecast(training: View, bundles: Mapping[str, Rows]) -> Forecast:
    """The forecast for a search in a model's bundles, by queries whose groups are as common as its own."""
    share = float(bundles["share"].read(0, 1)[0])
    return Forecast("bundles", bundles["starts"].shape[0] - 1, share, training.row_values)


def model_forecast(model_cells: Mapping[str, Rows]) -> Forecast:
    """The forecast that a model has stored with its cells."""
    kind: Kind = "centers" if "centers" in model_cells else "boxes"
    return Forecast(kind, model_cells["bounds"].shape[0], *model_cells["forecast"].read(0, 2).tolist())
