"""A forecast says what cells would skip. It tries the same partitions and bounds on a sample."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.kernels.metric import L2, Metric
from tileknn.pipeline.query_rows import QueryRows, spread_sample
from tileknn.pipeline.sampling import rows_at
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, Rows, RunRows, power_of_two_below, take
from tileknn.storage.sparse_rows import feature_row_bytes
from tileknn.storage.workspace.checkpoints import Range

if TYPE_CHECKING:
    from tileknn.pipeline.kernels.cells.partition import Partition

Kind = Literal["boxes", "centers", "bundles"]
_Sample = tuple[Array, Array | None]  # Usable rows, and their groups.

SAMPLE_VALUES = 2**21
_BOUND_VALUES = 2**18  # Of all cells. Every task has them.
_BOX_ROWS, _CENTER_ROWS = 1024, 3072  # In a cell: enough to pay for a read, and for a filter's setup.
_BUNDLE_ROWS, _MODEL_BUNDLE_ROWS = 1024, 16
_ROWS_PER_NEIGHBOR = 16
_MOST_BOXES, _MOST_CENTERS, FEWEST_CELLS = 2**15, 512, 16
_SAMPLED_A_CELL = {"boxes": 16, "centers": 32}
_TRIAL_ROWS, _TRIAL_QUERIES, _TRIAL_NEIGHBORS = 2048, 128, 8
# Of others' arrays a trial reads only so many runs, so that a job which cells do not help loses little by it.
_WINDOWS, _WINDOW_BYTES = 16, 2**21
_SAMPLED_GROUPS, _MOST_CROWDED_OUT = 2**14, 0.05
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
    return min(_SAMPLED_A_CELL[forecast.kind] * forecast.cells, SAMPLE_VALUES // width)


def trial_rows(counts: Mapping[Kind, int], width: int) -> int:
    return min(
        max(_TRIAL_ROWS, _SAMPLED_A_CELL["centers"] * counts.get("centers", 0)), SAMPLE_VALUES // width
    )


def fit_partition(kind: Kind, sample: Array, cells: int) -> "Partition":
    from tileknn.pipeline.kernels.cells.boxes import Boxes
    from tileknn.pipeline.kernels.cells.centers import Centers

    return Boxes.fitted(sample, cells) if kind == "boxes" else Centers.fitted(sample, cells)


def partition_of(arrays: Mapping[str, Array]) -> "Partition":
    from tileknn.pipeline.kernels.cells.boxes import Boxes
    from tileknn.pipeline.kernels.cells.centers import Centers

    return Centers(arrays["centers"]) if "centers" in arrays else Boxes(arrays["nodes"], arrays["cuts"])


def quick_sample(view: View, query_rows: QueryRows | None, size: int) -> View:
    """About so many rows of the view, or of these queries, in memory, without a pass over all of them."""
    pick = _spread_positions if isinstance(view.dataset.features, RunRows) else _window_positions
    return rows_at(view, pick(view, query_rows, size))


def _spread_positions(view: View, query_rows: QueryRows | None, size: int) -> Array:
    if query_rows is not None:
        places = spread_sample(len(query_rows), size).tolist()
        return np.concatenate([query_rows.rows(Range(place, place + 1)) for place in places])
    positions = spread_sample(len(view.dataset), size)
    return positions if view.mask is None else positions[view.mask.holds(take(view.mask.folds, positions))]


def _window_positions(view: View, query_rows: QueryRows | None, size: int) -> Array:
    count = len(view.dataset if query_rows is None else query_rows)
    windows, features = min(_WINDOWS, count), view.dataset.features
    length = min(
        count // windows,
        max(size // windows * 2, _WINDOW_BYTES // feature_row_bytes(features)),
    )
    found = []
    for start in (np.arange(windows) * count // windows).tolist():
        window = Range(start, start + length)
        rows = view.positions(*window) if query_rows is None else query_rows.rows(window)
        found.append(rows[spread_sample(len(rows), -(-size // windows))])
    return np.concatenate(found)


def _trial_sample(view: View, query_rows: QueryRows | None, size: int) -> _Sample:
    few = quick_sample(view, query_rows, size)
    slab = few.gather(np.arange(len(few.dataset)), power_of_two_below(2**23 // view.row_bytes))
    return slab.array, few.groups_of(slab)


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


def try_cells(question: Question, counts: Mapping[Kind, int], rows: int) -> list[Forecast]:
    """A forecast for each kind in `counts`. The question's rows may be a sample of so many `rows`."""
    found, training, near = list[Forecast](), question.training, question.list_length / rows
    for kind, cells in counts.items():
        try:
            sample, asked = _trial_sample(training, None, trial_rows({kind: cells}, training.width)), None
            if not question.exclude_self:
                asked = _trial_sample(question.queries, question.query_rows, _TRIAL_QUERIES)
        except InputError:  # The search reads with checksums, and so can tell a bad row from a damaged chunk.
            return []
        if (one := _try_kind(kind, cells, sample, asked, training.metric, near, question.radius)) is None:
            return []
        found.append(one)
        if one.for_trees and one.share < 1 / FEWEST_CELLS:
            break
    return found


def _try_kind(
    kind: Kind,
    cells: int,
    training: _Sample,
    queries: _Sample | None,
    metric: Metric,
    near: float,
    radius: float,
) -> Forecast | None:
    """Try one kind of cells, where the share `near` of the rows are neighbors. None rules out all cells."""
    from tileknn.pipeline.kernels.cells.partition import points_of

    (sample, groups), (asked, asked_groups) = training, queries or training
    if queries is None:
        own = spread_sample(len(sample), min(_TRIAL_QUERIES, len(sample) // 8 + 1))
        asked, sample = sample[own], np.delete(sample, own, axis=0)
        asked_groups, groups = (None, None) if groups is None else (groups[own], np.delete(groups, own))
    if len(sample) < 4 * FEWEST_CELLS or not len(asked):
        return None
    limits, dimension, nearest = _limits(sample, asked, metric, near * len(sample))
    if groups is not None and asked_groups is not None:
        # A query among only its own group finds no limit at home, and would search cell after cell.
        is_crowded_out = (groups[nearest] == asked_groups[:, None]).all(axis=1) & (limits < radius)
        if is_crowded_out.mean() > _MOST_CROWDED_OUT and dimension <= TREE_DIMENSIONS:
            return None
    points, asked = points_of(sample, metric), points_of(asked, metric)
    tried = min(cells, max(FEWEST_CELLS, len(sample) // _SAMPLED_A_CELL[kind]))
    share = _share_left(fit_partition(kind, points, tried), points, asked, np.minimum(limits, radius), metric)
    # With few dimensions, a query needs about as many small cells as large ones.
    share *= (tried / cells) ** max(0, 1 - dimension / (2 * TREE_DIMENSIONS))
    # Rounded, so that a model does not keep the last bits of this CPU's logarithm.
    return Forecast(kind, cells, float(f"{share:.2g}"), round(dimension, 1))


def _limits(sample: Array, asked: Array, metric: Metric, rank: float) -> tuple[Array, float, Array]:
    """Each query's distance to its neighbor of that rank, the rows' dimension, and each one's nearest few.

    A rank below 1 is scaled: in d dimensions, the r-th neighbor is about r^(1/d) away.
    """
    from tileknn.pipeline.kernels.scan import Scan

    whole = min(max(1, round(rank)), len(sample) // 2)
    scan = Scan(asked, max(whole, _TRIAL_NEIGHBORS), metric, expected_rows=0)
    scan.add(sample, np.arange(len(sample)))
    distances, indices = scan.result()
    nearest = distances[distances[:, 0] > 0, :_TRIAL_NEIGHBORS]
    growth = float((np.log(nearest[:, -1:]) - np.log(nearest[:, :-1])).mean()) if len(nearest) else 1.0
    with np.errstate(under="ignore"):
        limits = distances[:, whole - 1] * min(1, rank / whole) ** growth
    squared = (bound := metric.definition.filter_bound) is not None and bound.squared
    return (
        limits,
        min(float(sample.shape[1]), (1 + squared) / max(growth, 1e-9)),
        indices[:, :_TRIAL_NEIGHBORS],
    )


def _share_left(partition: "Partition", points: Array, asked: Array, limits: Array, metric: Metric) -> float:
    from tileknn.pipeline.kernels.cells.partition import QUERY_BITS, Askers

    homes = partition.homes(points)
    sizes = np.bincount(homes, minlength=partition.count)
    members = np.split(points[np.argsort(homes, kind="stable")], sizes.cumsum()[:-1])
    bounds = np.stack([partition.bounds(points_in, cell) for cell, points_in in enumerate(members)])
    own = partition.homes(asked)
    pairs = np.empty(len(asked) * partition.count, np.int64)
    find = partition.pair_finder(bounds, Askers(asked, own, own, own + 1), metric)
    others = pairs[: find(limits, 0, partition.count, pairs)] >> QUERY_BITS
    return float(sizes[own].sum() + sizes[others].sum()) / (len(asked) * len(points))
