"""The promise: one answer, whatever the plan."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from tests import oracle
from tests.commands import chunks
from tests.pipeline.kernels.samples import never_constant
from tileknn.pipeline.kernels import kdtree_choice, scan
from tileknn.pipeline.kernels.filters import chooser
from tileknn.pipeline.kernels.metric import L2, METRICS
from tileknn.pipeline.view import View

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "float32",
    "float64",
]
METRICS_AND_P = [(name, 3 if definition.takes_p else None) for name, definition in METRICS.items()]


def suited(rows, metric):
    """Rows that the metric takes, with as much as can be kept of these."""
    if metric == "jaccard":
        return rows * (rows > np.median(rows))
    if METRICS[metric].centered_rows:
        return never_constant(rows)
    if METRICS[metric].pole is None:
        return rows
    return np.fmod(rows[:, [0, -1]].astype(np.float64), [90, 360]).astype(rows.dtype)


@st.composite
def searches(draw, metrics=METRICS_AND_P):
    """Few distinct values, so ties and duplicates abound; maybe far from zero, tiny or huge."""
    rng, dtype = np.random.default_rng(draw(st.integers(0, 2**32))), np.dtype(draw(st.sampled_from(DTYPES)))
    rows, width = draw(st.integers(2, 300)), draw(st.sampled_from([1, 2, 5, 17, 70]))
    values = rng.integers(0, 2 if dtype.kind == "b" else 4, (rows + draw(st.integers(1, 200)), width))
    values[~values.any(axis=1), 0] = 1
    if dtype.kind in "iu":
        values = values + draw(st.sampled_from([0, min(np.iinfo(dtype).max, 2**53) - 4]))
    elif dtype.kind == "f":
        scales = {2: [1, 2.0**-20], 4: [1, 0.1, 1e-40, 1e30], 8: [1, 0.1, 1e-200, 1e140]}[dtype.itemsize]
        values = (values + draw(st.sampled_from([0, 1000]))) * draw(st.sampled_from(scales))
    values = values.astype(dtype)
    metric, p = draw(st.sampled_from(metrics))
    values = suited(values, metric)
    return (
        values[:rows],
        values[rows:],
        {"k": draw(st.integers(1, min(rows - 1, 20))), "metric": metric, "p": p},
    )


plans = st.fixed_dictionaries(
    {
        "workers": st.integers(1, 4),
        "block_rows": st.none() | st.integers(1, 200),
        "span_rows": st.none() | st.integers(20, 200),
    }
)


def _tight_clusters(rng, rows):
    return rng.normal(size=24) * rng.choice([-1, 1], (rows, 1)) + 0.01 * rng.normal(size=(rows, 24))


def _mostly_copies(rng, rows):
    return np.where(rng.random((rows, 1)) < 0.9, rng.normal(size=17), rng.normal(size=(rows, 17)))


ROWS, QUERIES = 3200, 500
# Each invites other fast paths.
POPULATIONS = {
    "one feature": lambda rng, rows: rng.integers(1, 2000, (rows, 1)) / 8,
    "whole numbers": lambda rng, rows: rng.integers(-2, 3, (rows, 70)),
    "correlated": lambda rng, rows: rng.integers(1, 30, (rows, 3)) @ rng.normal(size=(3, 200)),
    "tight clusters": _tight_clusters,
    "sorted by class": lambda rng, rows: (
        rng.normal(size=(rows, 40)) + rng.normal(size=(rows, 40))[np.arange(rows) // 200]
    ),
    "mostly copies": _mostly_copies,
    "along a curve": lambda rng, rows: np.sin(rng.integers(1, 2000, (rows, 1)) / 999 * rng.normal(size=11)),
}


@st.composite
def larger_searches(draw, population):
    """Enough rows for every filter to have its turn."""
    values = population(np.random.default_rng(draw(st.integers(0, 2**32))), ROWS + QUERIES)
    values = values.astype(draw(st.sampled_from(["float32", "float64"])))
    return values[:ROWS], values[ROWS:], {"k": draw(st.sampled_from([3, 1, 15, 40]))}


larger_plans = st.fixed_dictionaries(
    {
        "workers": st.integers(1, 2),
        "block_rows": st.none() | st.integers(QUERIES // 2, QUERIES),
        "span_rows": st.none() | st.integers(ROWS // 3, ROWS),
    }
)


def claimed_paths(definition):
    bound, counts = definition.filter_bound, definition.count_bound
    claims = {
        "plain scan": True,
        "KD-tree": definition.kdtree,
        "tree on trial": definition.kdtree,
        "8-bit filter": bound or definition.negated_product,
        "clusters + 8-bit filter": bound,
        "rows scattered": True,
        "second look": bound and bound.norm == L2 and bound.distance,
        "8-bit exact": bound and bound.exact_on_bytes,
        "float32 BLAS filter": (bound and bound.norm == L2) or definition.negated_product,
        "projection + 8-bit filter": bound and bound.projects,
        "copies dropped": bound.drops_copies if bound else definition.negated_product or counts,
        "bit counts": counts,
        "byte counts": counts and not counts.packed,
    }
    return {path for path, claimed in claims.items() if claimed}


@pytest.mark.parametrize(("metric", "p"), METRICS_AND_P)
def test_search_equals_the_oracle_under_any_plan_and_on_every_path(metric, p, monkeypatch):
    reached, worth_searching = set(), chooser.worth_searching
    add_by_tree = kdtree_choice.KDTreeSearch.add

    def watch_copies(*given):
        if not (kept := worth_searching(*given)).all():
            reached.add("copies dropped")
        return kept

    def watch(owner, name, path):
        watched = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: reached.add(path) or watched(*given))

    def watch_trees(search, train, numbers, best, most_visits=math.inf):
        if (searched := add_by_tree(search, train, numbers, best, most_visits)) and most_visits < math.inf:
            reached.add("tree on trial")
        return searched

    def equals_the_oracle(search, plan):
        (train, queries), options = (suited(rows, metric) for rows in search[:2]), search[2]
        found = tileknn.search(train, queries, k=options["k"], metric=metric, p=p, **plan)
        reached.update(path.split(" (")[0] for path in found.summary["kernels"])
        checked = slice(None, None, 1 if len(train) < ROWS else 25)
        distances, indices = oracle.nearest(train, queries[checked], options["k"], metric, p)
        assert np.array_equal(found.indices[checked], indices)
        assert found.distances[checked].tobytes() == distances.tobytes()

    def holds_for(searches, plans, examples):
        @given(searches, plans)
        @settings(max_examples=examples)
        def check(search, plan):
            equals_the_oracle(search, plan)

        check()

    monkeypatch.setattr(chooser, "worth_searching", watch_copies)
    monkeypatch.setattr(kdtree_choice.KDTreeSearch, "add", watch_trees)
    watch(chooser, "SecondLook", "second look")
    watch(chooser, "scattered", "rows scattered")
    holds_for(searches([(metric, p)]), plans, 24)
    # With nothing charged for setting them up, the fast paths take searches that the oracle can follow.
    monkeypatch.setattr(scan, "_SETUP_NANOSECONDS", 0)
    monkeypatch.setattr(chooser, "_FITTING_NANOSECONDS", 0)
    monkeypatch.setattr(kdtree_choice, "_WORTH_A_SAMPLE", 0)
    for population in POPULATIONS.values():
        holds_for(larger_searches(population), larger_plans, 2)
        # In one task, so that no path depends on the luck of the plans.
        rows = population(np.random.default_rng(0), ROWS + QUERIES).astype(np.float32)
        equals_the_oracle((rows[:ROWS], rows[ROWS:], {"k": 2}), {"workers": 1})
    # What a conversion leaves of these rows may or may not invite them.
    unsure = {"tree on trial", "rows scattered"} if METRICS[metric].conversion else set()
    assert reached - unsure == claimed_paths(METRICS[metric]) - unsure


@given(searches(), plans)
@settings(max_examples=30)
def test_search_without_a_query_leaves_out_only_the_row_itself(search, plan):
    train, _, options = search
    distances = oracle.all_distances(train, train, options["metric"], options["p"])
    np.fill_diagonal(distances, np.inf)
    expected = np.argsort(distances, axis=1, kind="stable")[:, : options["k"]]
    assert np.array_equal(tileknn.search(train, **options, **plan).indices, expected)


@given(
    searches(),
    st.lists(st.tuples(plans, st.integers(15, 300), st.integers(8, 70)), min_size=2, max_size=2),
    st.sampled_from(["none", "standard"]),
)
@settings(max_examples=12)
def test_stored_bytes_ignore_chunking_and_plan(search, variants, scale):
    train, queries, options = search
    labels, stored, definition = np.arange(len(train)) % 3, [], METRICS[options["metric"]]
    for plan, chunk_rows, chunk_columns in variants:
        with tempfile.TemporaryDirectory() as folder:
            paths = [str(Path(folder, name)) for name in ("train.zarr", "query.zarr", "out.zarr")]
            for path, values in zip(paths, (train, queries), strict=False):
                zarr.create_array(
                    path, data=values, chunks=(chunk_rows, chunk_columns), config={"write_empty_chunks": True}
                )
            voting = {"label": labels, "weights": "softmax", "proba": True, "bad_rows": "skip"}
            tileknn.predict(
                *paths[:2],
                output=paths[2],
                scale="none" if definition.unit_rows or definition.untransformed else scale,
                **voting,
                **options,
                **plan,
            )
            stored.append(chunks(paths[2]))
    assert stored[0] == stored[1]


def naive_vote(distances, labels, weights, ties, shares):
    raw = [1.0] * len(labels)
    if weights == "distance":
        raw = [float(d == 0) for d in distances] if distances[0] == 0 else [1 / d for d in distances]
    elif weights == "softmax":
        raw = [math.exp(-d / 2) for d in distances]
    totals = {
        label: sum(w for w, other in zip(raw, labels, strict=True) if other == label) / shares[label]
        for label in labels
    }
    tied = [label for label in labels if math.isclose(totals[label], max(totals.values()), rel_tol=1e-14)]
    winner = tied[0] if ties == "nearest" else min(tied)
    return winner, totals[winner] / sum(totals.values())


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("ties", ["nearest", "lowest"])
@pytest.mark.parametrize("weights", ["uniform", "distance", "softmax"])
def test_votes_equal_a_naive_count(weights, ties, class_weight):
    rng = np.random.default_rng(1)
    train, queries = rng.integers(0, 5, (80, 3)), rng.integers(0, 5, (150, 3))
    labels = rng.choice(["pear", "apple", "fig", "Zest"], 80, p=[0.5, 0.2, 0.2, 0.1])
    options = {
        "weights": weights,
        "ties": ties,
        "class_weight": class_weight,
        "temperature": 2 if weights == "softmax" else None,
    }
    result = tileknn.predict(train, queries, label=labels, k=6, proba=True, **options)
    shares = {label: (labels == label).mean() if class_weight else 1 for label in labels}
    expected = [
        naive_vote(d, labels[i].tolist(), weights, ties, shares)
        for d, i in zip(*oracle.nearest(train, queries, 6), strict=True)
    ]
    assert result.prediction.tolist() == [winner for winner, _ in expected]
    assert result.confidence == pytest.approx([share for _, share in expected], rel=1e-13)
    assert result.classes.tolist() == sorted(set(labels))
    assert np.array_equal(result.proba.max(axis=1), result.confidence)
    assert result.proba.sum(axis=1) == pytest.approx(1)


def test_distance_weights_survive_subnormal_distances():
    result = tileknn.predict([[1e-320], [-3e-320]], [[0.0]], target=[0.0, 4.0], k=2, weights="distance")
    assert result.prediction == pytest.approx([1.0])


def test_cancellation():
    train = np.full((3, 128), 10_000, np.float32)
    train[:, 0] += [3, 1, 0]
    found = tileknn.search(train, np.full((1000, 128), 10_000, np.float32), k=3)
    assert (found.indices == [2, 1, 0]).all() and (found.distances == [0, 1, 3]).all()
    found = tileknn.search(1.7e9 + np.array([3.0, 1, 0]), [1.7e9], k=1)
    assert (found.indices.tolist(), found.distances.tolist()) == ([[2]], [[0]])


@pytest.mark.parametrize(("metric", "p"), [one for one in METRICS_AND_P if not METRICS[one[0]].signed])
def test_each_row_is_at_exactly_zero_from_itself(metric, p):
    rows = suited(np.random.default_rng(0).normal(size=(1000, 128)), metric)
    found = tileknn.search(rows, rows, k=1, metric=metric, p=p)
    assert np.array_equal(found.indices[:, 0], np.arange(1000)) and not found.distances.any()


def test_ties_give_the_same_bytes_for_any_threads_batch_or_dtype(tmp_path):
    bits = np.random.default_rng(0).integers(0, 2, (3200, 16))
    stored = []
    for number, dtype in enumerate(["bool", "uint8", "int64", "float32", "float64"]):
        rows, output = bits.astype(dtype), tmp_path / f"{dtype}.zarr"
        tileknn.search(
            rows[:3000],
            rows[3000:],
            output=output,
            workers=1 + number,
            block_rows=1 + 50 * number,
            span_rows=700,
        )
        stored.append(chunks(output))
    assert all(one == stored[0] for one in stored)


def test_small_cases():
    assert tileknn.search([1, 1, 1, 1, 0], [0], k=3).indices.tolist() == [[4, 0, 1]]
    assert tileknn.search([1, 1, 1, 7], k=1).indices.ravel().tolist() == [1, 0, 0, 0]
    for dtype in (np.uint8, np.int8):
        found = tileknn.search(np.array([16, 3], dtype), np.array([0], dtype), k=2)
        assert (found.indices.tolist(), found.distances.tolist()) == ([[1, 0]], [[3, 16]])
    for labels in (["a", "b"], ["z", "b"]):
        assert tileknn.predict([10, 1], [0], label=labels, k=2).prediction.tolist() == ["b"]


def test_squared_distances_that_float32_cannot_tell_apart():
    train = np.full((2, 3072), 255, np.uint8)
    train[:, 0] = [1, 0]
    found = tileknn.search(train, np.zeros((1, 3072), np.uint8), k=2)
    assert found.indices.tolist() == [[1, 0]]
    assert found.distances.tolist() == [[math.sqrt(199_691_775), math.sqrt(199_691_776)]]


def test_worked_examples():
    labels = list("AAABBBB")
    winners = [
        tileknn.predict([2, 3, 4, 10, 11, 12, 14], [6], label=labels, k=k).prediction[0] for k in range(1, 8)
    ]
    assert winners == list("AAAAAAB")
    points = [(2.2, 1.4), (2.4, 2.3), (1.1, 3.4), (8.3, 7.3), (9.2, 8.3), (10.2, 11.1), (11.2, 9.3)]
    found = tileknn.search(points, [(4.6, 3.4)], k=7)
    assert found.indices.tolist() == [[1, 0, 2, 3, 4, 6, 5]]
    assert found.distances[0, 0] == pytest.approx(2.45967478)
    assert tileknn.predict(points, [(4.6, 3.4)], label=labels, k=3).prediction.tolist() == ["A"]


def test_many_queries_among_few_rows_are_read_many_at_a_time(monkeypatch):
    slabs, prepare = [], View._prepare
    monkeypatch.setattr(View, "_prepare", lambda *given: slabs.append(1) or prepare(*given))
    assert not tileknn.search([[0.0], [9.0]], np.zeros((20_000, 1)), k=1).indices.any()
    assert len(slabs) < 20
