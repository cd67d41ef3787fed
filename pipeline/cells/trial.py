"""The planner's trial: it fits cells to a sample, and sees how many pairs their bounds rule out."""

from collections.abc import Mapping

import numpy as np

from tileknn.errors import InputError
from tileknn.pipeline.cells.forecast import (
    FEWEST_CELLS,
    SAMPLED_A_CELL,
    TREE_DIMENSIONS,
    Forecast,
    Kind,
    fit_partition,
    trial_rows,
)
from tileknn.pipeline.kernels.cells.partition import QUERY_BITS, Askers, Partition, points_of
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.scan import Scan
from tileknn.pipeline.query_rows import QueryRows
from tileknn.pipeline.sampling import quick_sample
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.search.question import Question
from tileknn.pipeline.view import View
from tileknn.storage.rows import Array, power_of_two_below

_Sample = tuple[Array, Array | None]  # Usable rows, and their groups.

_TRIAL_QUERIES, _TRIAL_NEIGHBORS = 128, 8
_MOST_CROWDED_OUT = 0.05
_LEEWAY = 1.25  # For chance, and for ties among the distances.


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


def _trial_sample(view: View, query_rows: QueryRows | None, size: int) -> _Sample:
    few = quick_sample(view, query_rows, size)
    slab = few.gather(np.arange(len(few.dataset)), power_of_two_below(2**23 // view.row_bytes))
    return slab.array, few.groups_of(slab)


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
    tried = min(cells, max(FEWEST_CELLS, len(sample) // SAMPLED_A_CELL[kind]))
    share = _share_left(fit_partition(kind, points, tried), points, asked, np.minimum(limits, radius), metric)
    # With few dimensions, a query needs about as many small cells as large ones.
    share *= (tried / cells) ** max(0, 1 - dimension / (2 * TREE_DIMENSIONS))
    # Rounded, so that a model does not keep the last bits of this CPU's logarithm.
    return Forecast(kind, cells, float(f"{share:.2g}"), round(dimension, 1))


def _limits(sample: Array, asked: Array, metric: Metric, rank: float) -> tuple[Array, float, Array]:
    """Each query's distance to its neighbor of that rank, the rows' dimension, and each one's nearest few.

    A rank below 1 is scaled: in d dimensions, the r-th neighbor is about r^(1/d) away.
    """
    whole = min(max(1, round(rank)), len(sample) // 2)
    scan = Scan(asked, max(whole, _TRIAL_NEIGHBORS), metric, expected_rows=0)
    scan.add(sample, np.arange(len(sample)))
    distances, indices = scan.result()
    growth = _growth(distances[distances[:, 0] > 0, :_TRIAL_NEIGHBORS])
    with np.errstate(under="ignore"):
        limits = distances[:, whole - 1] * min(1, rank / whole) ** growth
    squared = (bound := metric.definition.filter_bound) is not None and bound.squared
    dimension = min(float(sample.shape[1]), (1 + squared) / max(growth, 1e-9))
    return limits, dimension, indices[:, :_TRIAL_NEIGHBORS]


def _growth(nearest: Array) -> float:
    """The power of the rank by which these distances grow, which is 1/d in d dimensions.

    There, the steps in their logarithm, each times its rank, are exponential with that mean. But one long
    step out of a small cluster would pass for few dimensions too, so the other steps must bear it out.
    """
    if not len(nearest):
        return 1.0
    ranks = np.arange(1, _TRIAL_NEIGHBORS)
    steps = np.sort(np.diff(np.log(nearest)) * ranks)
    # The longest of n such steps is 1 + 1/2 + … + 1/n times their mean.
    by_others = steps[:, :-1].sum(axis=1).mean() / (len(ranks) - (1 / ranks).sum())
    return float(min(steps.mean(), _LEEWAY * by_others))


def _share_left(partition: Partition, points: Array, asked: Array, limits: Array, metric: Metric) -> float:
    homes = partition.homes(points)
    sizes = np.bincount(homes, minlength=partition.count)
    members = np.split(points[np.argsort(homes, kind="stable")], sizes.cumsum()[:-1])
    bounds = np.stack([partition.bounds(points_in, cell) for cell, points_in in enumerate(members)])
    own = partition.homes(asked)
    pairs = np.empty(len(asked) * partition.count, np.int64)
    find = partition.pair_finder(bounds, Askers(asked, own, own, own + 1), metric)
    others = pairs[: find(limits, 0, partition.count, pairs)] >> QUERY_BITS
    return float(sizes[own].sum() + sizes[others].sum()) / (len(asked) * len(points))
