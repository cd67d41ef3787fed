"""The bounds of cells, at their limits, and the scan that rests on them."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.pipeline.kernels.samples import (
    EUCLIDEAN,
    FILTERED,
    IN_TREES,
    SEEDS,
    SPOILERS,
    assert_right,
    by_name,
    examples,
    hostile,
)
from tileknn.pipeline.kernels.cells import cell_scan
from tileknn.pipeline.kernels.cells.boxes import Boxes
from tileknn.pipeline.kernels.cells.cell_scan import Cells, CellScan
from tileknn.pipeline.kernels.cells.centers import Centers
from tileknn.pipeline.kernels.cells.checks import check_words
from tileknn.pipeline.kernels.cells.partition import QUERY_BITS, Askers, points_of
from tileknn.pipeline.kernels.distance import pairwise as true_distances
from tileknn.pipeline.kernels.finds import NearestFinds
from tileknn.pipeline.kernels.metric import L2
from tileknn.pipeline.kernels.scan import rows_seen
from tileknn.pipeline.kernels.tags import Tagger
from tileknn.pipeline.kernels.topk import TopK, merge

AROUND_CENTERS = [one for one in FILTERED if one.definition.filter_bound.norm == L2]
KINDS = [(Boxes, metric) for metric in IN_TREES] + [(Centers, metric) for metric in AROUND_CENTERS]
every_kind = pytest.mark.parametrize(("kind", "metric"), KINDS, ids=lambda one: by_name(one) or one.__name__)


class Stored:
    """Rows in their cells, which notes how many are read."""

    def __init__(self, train, partition, metric, homes=None, for_trees=False):
        points = points_of(train, metric)
        self.homes = partition.homes(points) if homes is None else homes
        self.numbers = np.argsort(self.homes, kind="stable")
        self.rows, self.metric, self.rows_read = train[self.numbers], metric, 0
        starts = np.append(0, np.bincount(self.homes, minlength=partition.count).cumsum())
        bounds = np.stack(
            [partition.bounds(points[self.homes == cell], cell) for cell in range(partition.count)]
        )
        self.cells = Cells(partition, starts, bounds, for_trees)

    def read(self, batches):
        for runs in batches:
            places = np.concatenate([np.arange(*run) for run in runs])
            self.rows_read += len(places)
            yield self.rows[places], self.numbers[places]

    def search(self, queries, k, span=None, seed=None, slab_rows=10**6):
        so_far = TopK.empty(len(queries), k) if seed is None else TopK(*map(np.copy, seed))
        self.finds = NearestFinds(queries, self.metric, Tagger(), so_far, rows_seen(seed))
        CellScan(self.finds, self.cells, self.read, slab_rows).search(*span or (0, len(self.rows)))
        return self.finds.result()


def fitted(kind, sample, metric, cells):
    return kind.fitted(points_of(sample, metric), cells)


@every_kind
@examples(60)
@given(st.sampled_from(sorted(SPOILERS)), SEEDS, st.sampled_from([1, 2, 3, 9]), st.booleans())
def test_no_bound_rules_out_a_row_that_is_exactly_at_the_limit(
    kind, metric, spoiler, seed, features, at_random
):
    """Wherever the rows were put, and however far outside the query is."""
    train, queries = hostile(spoiler, seed, 120, 24, features)
    random = np.random.default_rng(seed)
    queries[1::6] *= 1e-3 if spoiler == "huge" else 1e3
    partition = fitted(kind, train[:60], metric, 12)
    stored = Stored(train, partition, metric, random.integers(0, partition.count, 120) if at_random else None)
    distances, points = true_distances(queries, train, metric), points_of(queries, metric)
    homes, nowhere = partition.homes(points), np.zeros(len(queries), np.int64)
    find = partition.pair_finder(stored.cells.bounds, Askers(points, homes, nowhere, nowhere), metric)
    room = np.empty(len(queries) * partition.count, np.int64)
    for cell in np.unique(stored.homes).tolist():
        limits = np.ascontiguousarray(distances[:, stored.homes == cell].min(axis=1))
        asking = room[: find(limits, cell, cell + 1, room)] - (cell << QUERY_BITS)
        assert sorted(asking) == list(range(len(queries)))


@every_kind
@examples(25)
@given(
    st.sampled_from(sorted(SPOILERS)), SEEDS, st.sampled_from([2, 9]), st.sampled_from([1, 4, 40]), st.data()
)
def test_any_cells_and_any_spans_give_the_oracles_answer(kind, metric, spoiler, seed, features, k, data):
    """The sample may be of other rows, which leaves empty cells and huge ones. With homes drawn at random,
    copies of a row lie in many cells."""
    train, queries = hostile(spoiler, seed, 150, 20, features)
    sample = data.draw(st.sampled_from([train, queries, hostile("normal", seed, 50, 1, features)[0]]))
    partition = fitted(kind, sample, metric, data.draw(st.sampled_from([1, 5, 20])))
    homes = (
        np.random.default_rng(seed).integers(0, partition.count, 150) if data.draw(st.booleans()) else None
    )
    stored = Stored(train, partition, metric, homes, for_trees=data.draw(st.booleans()))
    cuts, slab_rows = (
        sorted(data.draw(st.sets(st.integers(1, 149), max_size=3))),
        data.draw(st.sampled_from([7, 200])),
    )
    tracks = []
    for span in pairwise([0, *cuts, 150]):
        seed = tracks.pop() if tracks and data.draw(st.booleans()) else None
        tracks.append(stored.search(queries, k, span, seed, slab_rows))
    found = tracks.pop()
    for track in tracks:
        found = merge(found, track)
    assert_right(found, train, queries, metric)


@every_kind
def test_ties_on_the_borders_of_cells_go_to_the_earlier_row(kind, metric):
    grid = np.stack(np.meshgrid(*[np.arange(1.0, 13)] * 2), axis=-1).reshape(-1, 2)
    train = np.random.default_rng(0).permutation(np.concatenate([grid, grid[::3]]))
    stored = Stored(train, fitted(kind, train, metric, 30), metric)
    queries = np.concatenate([grid, grid + 0.5])
    assert_right(stored.search(queries, 3), train, queries, metric)


@pytest.mark.parametrize(
    ("kind", "features", "for_trees"), [(Boxes, 2, True), (Boxes, 2, False), (Centers, 24, False)]
)
def test_many_queries_take_the_fast_paths_within_cells(kind, features, for_trees, monkeypatch):
    monkeypatch.setattr(cell_scan, "LEAST_PAIRS", 1)
    monkeypatch.setattr(cell_scan, "PAIRS_A_QUERY", 1)
    random = np.random.default_rng(1)
    rows = np.rint(3 * random.standard_normal((6, features)))[random.integers(0, 6, 9000)]
    rows = rows + np.rint(8 * random.standard_normal(rows.shape)) / 8
    stored = Stored(rows, fitted(kind, rows[:500], EUCLIDEAN, 8), EUCLIDEAN, for_trees=for_trees)
    distances, indices = stored.search(rows, 5, slab_rows=4000)
    assert stored.finds.paths - {"plain scan"}
    assert_right((distances[::30], indices[::30]), rows, rows[::30], EUCLIDEAN)


@pytest.mark.parametrize("kind", [Boxes, Centers])
def test_pairs_that_find_no_room_are_listed_again_for_fewer_cells(kind, monkeypatch):
    monkeypatch.setattr(cell_scan, "LEAST_PAIRS", 1)
    monkeypatch.setattr(cell_scan, "PAIRS_A_QUERY", 1)
    rows = np.random.default_rng(0).standard_normal((400, 9))
    stored = Stored(rows, fitted(kind, rows, EUCLIDEAN, 20), EUCLIDEAN)
    assert_right(stored.search(rows[:30], 5), rows, rows[:30], EUCLIDEAN)


@pytest.mark.parametrize(("kind", "features"), [(Boxes, 3), (Centers, 30)])
def test_a_cell_that_no_query_can_use_is_not_read(kind, features):
    random = np.random.default_rng(2)
    clusters = random.integers(0, 20, 4000)
    rows = (
        10 * random.standard_normal((20, features))[clusters] + random.standard_normal((4000, features)) / 4
    )
    stored, queries = (
        Stored(rows, fitted(kind, rows[:2000], EUCLIDEAN, 60), EUCLIDEAN),
        rows[clusters == 7][:50],
    )
    assert_right(stored.search(queries, 5), rows, queries, EUCLIDEAN)
    assert stored.rows_read < len(rows) / 5


@pytest.mark.parametrize(("dtype", "width"), [("u1", 3), ("?", 9), ("f2", 8), ("f4", 7), ("i8", 20)])
def test_a_check_word_shows_any_flipped_bit_and_any_other_place(dtype, width):
    rows, numbers, runs = np.zeros((1, width), dtype), np.array([0]), np.array([[0, 1]])
    others = [0, check_words(rows, numbers + 1, runs)[0], check_words(rows, numbers, runs + 1)[0]]
    for bit in range(8 * rows.nbytes):
        flipped = np.packbits(np.arange(8 * rows.nbytes) == bit).view(dtype).reshape(1, width)
        others.append(check_words(flipped, numbers, runs)[0])
    assert check_words(rows, numbers, runs)[0] not in others
