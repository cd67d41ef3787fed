"""Every path collects all rows within a radius, and keeps a query from its own group, as the oracle does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import oracle
from tests.pipeline.kernels.samples import hostile
from tileknn.pipeline.kernels import costs, scan
from tileknn.pipeline.kernels.filters import chooser, interface
from tileknn.pipeline.kernels.filters.copies import worth_searching
from tileknn.pipeline.kernels.finds import FindsWithin, NearestFinds
from tileknn.pipeline.kernels.kdtree import KDTreeSearch
from tileknn.pipeline.kernels.metric import Metric
from tileknn.pipeline.kernels.rows import kernel_rows
from tileknn.pipeline.kernels.running_topk import RunningTopK
from tileknn.pipeline.kernels.tags import Tagger
from tileknn.pipeline.kernels.thinning import thin
from tileknn.pipeline.kernels.topk import TopK

EUCLIDEAN = Metric("euclidean")
slow = pytest.mark.slow


def rows_for(path, rows=3000, queries=200):
    """With ties, and a row that many are copies of."""
    random = np.random.default_rng(0)
    if path == "projection":
        every = np.rint(4 * random.standard_normal((rows + queries, 8))) @ random.standard_normal((8, 200))
    else:
        width = {"plain scan": 20, "KD-tree": 2}.get(path, 40)
        every = np.rint(random.standard_normal((rows + queries, width)) * (12 if width == 2 else 2))
        every = every + 20 if path == "8-bit exact" else every + 0.5
    every[random.random(len(every)) < (0.02 if path == "projection" else 0.2)] = every[0]
    return every[:rows], every[rows:][: 3 if path == "plain scan" else None]


PATHS = [(path, "euclidean") for path in ("plain scan", "KD-tree", "8-bit filter", "projection")]
PATHS += [
    pytest.param(*one, marks=slow)
    for one in [("8-bit exact", "euclidean"), ("8-bit filter", "manhattan"), ("projection", "cosine")]
]


@pytest.fixture
def eager(monkeypatch):
    """Small scans take the paths of large ones."""
    monkeypatch.setattr(scan, "_SETUP_NANOSECONDS", 0)
    monkeypatch.setattr(scan, "SEEDED_SETUP_NANOSECONDS", 0)
    monkeypatch.setattr(chooser, "_FITTING_NANOSECONDS", 0)
    monkeypatch.setattr(chooser, "_share_passing", lambda *_: 0.0)  # A projection wins on any CPU.


def search(finds, train, groups):
    numbers = finds.tagger.tagged(np.arange(len(train)), groups)
    slabs = [(train[part], numbers[part]) for part in (slice(2000), slice(2000, None))]
    finds.scan(slice(None), slabs, len(train) * (1 if len(finds.queries) < 10 else 100))


@pytest.mark.usefixtures("eager")
def test_the_pairs_that_a_trees_trial_meets_are_not_listed_twice(monkeypatch):
    monkeypatch.setattr(
        scan.TreeChooser, "add", lambda self, *slab: self._search.add(*slab[:2], self._best, 1e9)
    )
    (train, queries), batches = rows_for("KD-tree"), []
    search(FindsWithin(queries, EUCLIDEAN, Tagger(), 2.0, batches.append), train, None)
    within = oracle.all_distances(train, queries, "euclidean") <= 2
    assert sum(len(batch.indices) for batch in batches) == within.sum()


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(("path", "metric"), PATHS)
def test_all_rows_within_a_radius_on_each_path(path, metric, monkeypatch):
    """The copies overflow the room for pairs."""
    monkeypatch.setattr(costs, "LEAST_PAIR_PLACES", 100)
    train, queries = rows_for(path)
    distances = oracle.all_distances(train, queries, metric)
    groups = np.arange(len(train)) % 3, np.arange(len(queries)) % 5
    if path == "KD-tree":
        monkeypatch.setattr(
            scan.TreeChooser, "add", lambda self, *slab: self._search.add(*slab[:2], self._best)
        )
    paths = set()
    for radius, tagger in (
        (0, Tagger()),
        (np.sort(distances[distances > 0])[len(queries)], Tagger(groups[1])),
    ):
        batches = []
        finds = FindsWithin(queries, Metric(metric), tagger, radius, batches.append)
        search(finds, train, groups[0])
        allowed = (distances <= radius) & ((groups[0] != groups[1][:, None]) | (not tagger.tags.mask))
        found = [pair for batch in batches for pair in zip(*map(np.ndarray.tolist, batch), strict=True)]
        assert sorted(found) == list(zip(*np.nonzero(allowed), distances[allowed], strict=True))
        paths |= finds.paths
    assert any(one.startswith(path) for one in paths), paths


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(("path", "metric"), PATHS)
def test_the_nearest_of_other_groups_on_each_path(path, metric, monkeypatch):
    """The first copies are all of one group, so the later ones must not be dropped."""
    train, queries = rows_for(path)
    groups = np.where(np.arange(len(train)) < 1500, 0, np.arange(len(train)) % 7), np.arange(len(queries)) % 3
    if path == "KD-tree":
        monkeypatch.setattr(
            scan.TreeChooser, "add", lambda self, *slab: self._search.add(*slab[:2], self._best)
        )
    finds = NearestFinds(queries, Metric(metric), Tagger(groups[1]), TopK.empty(len(queries), 6), 1000)
    search(finds, train, groups[0])
    expected = oracle.lists(train, queries, metric, k=6, among="other-groups", groups=groups)
    for found, right in zip(finds.result(), oracle.padded(expected, 6), strict=True):
        assert np.array_equal(found, right)
    assert any(one.startswith(path) for one in finds.paths), finds.paths


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 90)), min_size=1, max_size=6),
    st.integers(1, 40),
    st.randoms(),
)
def test_copies_are_dropped_only_if_no_query_may_need_them(runs, k, random):
    groups = np.repeat(*np.array(runs).T)
    order = np.array(random.sample(range(len(groups)), len(groups)))
    tagger, zeros = Tagger(np.arange(4)), np.zeros((len(groups), 2))
    numbers, rows = tagger.tagged(order, groups[order]), kernel_rows(zeros, zeros.dtype, EUCLIDEAN)
    needed = [np.flatnonzero(groups != own)[:k].tolist() for own in range(4)]
    kept = order[worth_searching(rows, numbers, k, tagger.tags.mask)]
    assert set().union(*needed) <= set(kept) and len(kept) <= max(3 * k, 3)
    best = RunningTopK.start(4, k, None, tagger.tags)
    numbers.flags.writeable = False
    KDTreeSearch(kernel_rows(np.ones((4, 2)), zeros.dtype, EUCLIDEAN), EUCLIDEAN).add(rows, numbers, best)
    assert [row[row >= 0].tolist() for row in tagger.untagged(best.result().indices)] == needed


@pytest.mark.usefixtures("eager")
def test_rows_of_the_own_group_get_no_true_distance(monkeypatch):
    """Though they are all nearer than any other."""
    train, queries = hostile("normal", 0, 4000, 300, 40)
    groups, refined, refine = (np.arange(4000) % 2, np.arange(300) % 2), [], interface.refine
    train, queries = train + 3 * groups[0][:, None], queries + 3 * groups[1][:, None]
    monkeypatch.setattr(
        interface, "refine", lambda *given: refined.append(sum(done := refine(*given))) or done
    )
    finds = NearestFinds(queries, EUCLIDEAN, Tagger(groups[1]), TopK.empty(300, 3))
    search(finds, train, groups[0])
    assert 0 < sum(refined) < 4000 * 300 / 10 and "plain scan" not in finds.paths


def test_a_tree_passes_over_the_nodes_of_the_own_group():
    points = np.random.default_rng(0).random((20_000, 2))
    tagger, rows = Tagger(np.zeros(100, int)), kernel_rows(points, points.dtype, EUCLIDEAN)
    numbers = tagger.tagged(np.arange(len(points)), (points[:, 0] > 0.95).astype(int))
    numbers.flags.writeable = False
    best = RunningTopK.start(100, 3, None, tagger.tags)
    # Its own group fills some 400 leaves.
    assert KDTreeSearch(rows.between(0, 100), EUCLIDEAN).add(rows, numbers, best, most_visits=80)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 700), st.sampled_from([0, 0.5, 1, 2**0.5, 9]))
def test_thinning_is_the_oracles(seed, count, radius):
    rows = np.rint(4 * np.random.default_rng(seed).standard_normal((count, 2))) / 2
    thin(rows, np.arange(count), None, EUCLIDEAN, nearest := TopK.empty(count, 1, radius))
    distances, indices = oracle.duplicates(rows, radius)
    assert np.array_equal(nearest.indices[:, 0], indices)
    assert np.array_equal(nearest.distances[indices >= 0, 0], distances[indices >= 0])
