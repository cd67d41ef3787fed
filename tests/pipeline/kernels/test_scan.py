"""The choice of path, and that it never shows in the result."""

import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.pipeline.kernels.samples import (
    BYTE_LEVELS,
    EUCLIDEAN,
    EXACT_ON_BYTES,
    FILTERED,
    MANHATTAN,
    PROJECTED,
    SEEDS,
    SPOILERS,
    assert_right,
    assert_same,
    by_name,
    examples,
    hostile,
    hostile_bytes,
    plain,
    scan,
)
from tileknn.pipeline.kernels.filters import interface, second_look
from tileknn.pipeline.kernels.filters.blas_check import blas_keeps_float32
from tileknn.pipeline.kernels.filters.row_order import drifts, scattered
from tileknn.pipeline.kernels.finds import NearestFinds
from tileknn.pipeline.kernels.rows import kernel_rows
from tileknn.pipeline.kernels.scan import Scan
from tileknn.pipeline.kernels.tags import Tagger
from tileknn.pipeline.kernels.topk import TopK


def paths(search):
    return {path.split(" (")[0] for path in search.paths}


@pytest.mark.parametrize("metric", FILTERED, ids=by_name)
@examples(40)
@given(
    st.sampled_from(list(SPOILERS)),
    SEEDS,
    st.sampled_from([2, 17, 64, 192]),
    st.sampled_from([1, 10, 70]),
    st.sampled_from([97, 1000, 3000]),
    st.sampled_from([np.float32, np.float64]),
)
def test_hostile_floats_get_the_plain_answer(metric, kind, seed, features, k, slab, dtype):
    train, queries = hostile(kind, seed, 3000, 60, features, dtype)
    assert_same(scan(train, queries, k, metric, slab).result(), plain(train, queries, k, metric))


@pytest.mark.parametrize("metric", EXACT_ON_BYTES, ids=by_name)
@examples(25)
@given(BYTE_LEVELS, SEEDS, st.integers(1, 200), st.sampled_from([1, 10, 70]), st.sampled_from([50, 700]))
def test_bytes_get_the_oracles_answer(metric, levels, seed, features, k, slab):
    train, queries = hostile_bytes(levels, seed, 700, 25, features)
    assert_right(scan(train, queries, k, metric, slab).result(), train, queries, metric)


@pytest.mark.parametrize("metric", FILTERED, ids=by_name)
def test_forty_thousand_features_of_255(metric):
    rows = np.full((90, 40_000), 255, np.uint8)
    rows[::3] = 0
    rows[np.arange(90), np.arange(90) % 7] = np.arange(90) + 1
    search = scan(rows, rows[:40], 70, metric)
    assert_same(search.result(), plain(rows, rows[:40], 70, metric))
    assert paths(search) <= {"8-bit exact", "8-bit filter"}


@pytest.mark.parametrize("metric", PROJECTED, ids=by_name)
def test_correlated_features_are_projected(metric):
    train, queries = hostile("low rank", 0, 4000, 3000, 400, np.float32)
    search = scan(train, queries, 3, metric)
    assert "projection + 8-bit filter" in paths(search)
    assert_same([part[:200] for part in search.result()], plain(train, queries[:200], 3, metric))


def _clusters(spread, queries=60):
    """By default the queries are too few for a filter for each cluster."""
    train, queries = hostile("normal", 0, 30_000, queries, 40)
    return [rows * spread + np.sign(rows[:, :1]) * train[0] for rows in (train, queries)]


@pytest.mark.parametrize(
    ("make", "metric", "expected"),
    [
        (lambda: hostile("normal", 0, 4000, 500, 200), EUCLIDEAN, {"8-bit filter"}),
        (lambda: hostile_bytes(range(256), 0, 4000, 500, 200), EUCLIDEAN, {"8-bit exact"}),
        (
            lambda: [np.rint(9 * rows) for rows in hostile("normal", 0, 900, 99, 50)],
            MANHATTAN,
            {"8-bit exact"},
        ),
        (lambda: hostile("normal", 0, 100_000, 20_000, 1), EUCLIDEAN, {"KD-tree"}),
        (lambda: hostile("normal", 0, 4000, 1, 200), EUCLIDEAN, {"plain scan"}),
        (lambda: _clusters(0.03), EUCLIDEAN, {"8-bit filter", "float32 BLAS filter"}),
        (lambda: _clusters(1e-9), MANHATTAN, {"8-bit filter", "plain scan"}),
        (lambda: _clusters(1e-9, 500), EUCLIDEAN, {"8-bit filter", "clusters + 8-bit filter"}),
        (lambda: _clusters(1e-4, 500), MANHATTAN, {"8-bit filter", "clusters + 8-bit filter"}),
    ],
    ids=["noise", "bytes", "whole floats", "one feature", "one query", "tight", "too tight", "L2", "L1"],
)
def test_the_path_follows_the_data(make, metric, expected):
    train, queries = make()
    search = scan(train, queries, 5, metric)
    assert paths(search) == expected
    assert_right([part[:10] for part in search.result()], train, queries[:10], metric)


@pytest.mark.parametrize(("kind", "path"), [("normal", "float32 BLAS filter"), ("low rank", "8-bit filter")])
def test_a_probe_chooses_the_first_filter_of_very_wide_rows(kind, path):
    train, queries = hostile(kind, 0, 256, 150, 12_000, np.float32)
    search = scan(train, queries, 3, EUCLIDEAN, slab=64)
    assert paths(search) == {"plain scan", path}
    assert_right([part[:3] for part in search.result()], train, queries[:3], EUCLIDEAN)


def _nan_eigenvectors(matrix):
    return np.ones(len(matrix)), np.full_like(matrix, np.nan)


def _no_convergence(matrix):
    raise np.linalg.LinAlgError("Eigenvalues did not converge")


@pytest.mark.parametrize("eigh", [_nan_eigenvectors, _no_convergence])
def test_a_projection_whose_fit_breaks_down_is_not_used(eigh, monkeypatch):
    train, queries = hostile("low rank", 0, 4000, 3000, 400, np.float32)
    monkeypatch.setattr(np.linalg, "eigh", eigh)
    search = scan(train, queries, 3, EUCLIDEAN)
    assert_same([part[:200] for part in search.result()], plain(train, queries[:200], 3, EUCLIDEAN))
    assert "projection + 8-bit filter" not in paths(search)


@pytest.fixture(params=[(16, 0), (13, 0), (16, 10**6)], ids=["bfloat16", "TF32", "bfloat16 when large"])
def coarse_blas(request, monkeypatch):
    """Matrix products drop the lowest bits of their float32 operands."""
    (lost_bits, least_terms), matmul = request.param, np.matmul

    def coarse(a, b, **options):
        if a.size * b.shape[1] >= least_terms:
            a, b = ((each.view(np.int32) & -(1 << lost_bits)).view(np.float32) for each in (a, b))
        return matmul(a, b, **options)

    monkeypatch.setattr(np, "matmul", coarse)
    blas_keeps_float32.cache_clear()
    yield
    blas_keeps_float32.cache_clear()


@pytest.mark.parametrize(
    "make",
    [lambda: _clusters(0.03), lambda: hostile("low rank", 0, 4000, 3000, 400, np.float32)],
    ids=["BLAS filter", "projection"],
)
def test_a_blas_that_computes_below_float32_is_not_used(make, coarse_blas):
    train, queries = make()
    search = scan(train, queries, 5, EUCLIDEAN)
    assert_same([part[:200] for part in search.result()], plain(train, queries[:200], 5, EUCLIDEAN))
    assert paths(search) <= {"8-bit filter", "plain scan"}


def test_a_small_job_takes_the_plain_scan():
    rows, _ = hostile("normal", 0, 150, 0, 4)
    assert scan(rows, rows, 5, EUCLIDEAN, expected_rows=150).paths == {"plain scan"}


@pytest.fixture
def refined(monkeypatch):
    """The numbers of pairs that got the true distance after passing a filter."""
    counts, refine = [], interface.refine

    def counting(*arguments):
        counts.extend(outcome := refine(*arguments))
        return outcome

    monkeypatch.setattr(interface, "refine", counting)
    monkeypatch.setattr(second_look, "refine", counting)
    return counts


@pytest.mark.parametrize("kind", ["all equal", "copies", "farthest first", "outliers", "large offset"])
def test_hostile_rows_do_not_defeat_the_filters(kind, refined):
    train, queries = hostile(kind, 0, 50_000, 200, 40)
    search = scan(train, queries, 5, EUCLIDEAN)
    assert sum(refined) < 0.2 * 50_000 * 200
    assert "plain scan" not in search.paths or kind in ("all equal", "copies")
    assert_right([part[:5] for part in search.result()], train, queries[:5], EUCLIDEAN)


def test_a_seed_sets_the_limits_from_the_start(refined):
    train, queries = hostile("normal", 0, 2000, 100, 40)
    seed = plain(train, queries, 5, EUCLIDEAN)
    search = Scan(queries, 5, EUCLIDEAN, seed, expected_rows=10**9)
    search.add(train + 10, np.arange(2000, 4000))
    assert_same(search.result(), seed)
    assert refined and not sum(refined)


def test_slabs_may_be_empty_short_read_only_reused_and_of_changing_kinds():
    train, queries = (rows.astype(np.float32) for rows in hostile_bytes(range(256), 0, 1500, 50, 70))
    train[900, 3] += 0.5  # From here on the floats are no longer bytes.
    queries[0] = np.rint(train[900])
    numbers = 2**40 + 3 * np.arange(1500)
    search, buffer = Scan(queries, 8, EUCLIDEAN, expected_rows=10**9), np.empty((600, 70), np.float32)
    for rows in np.split(np.arange(1500), [0, 3, 600, 600, 1200]):
        buffer[: len(rows)] = train[rows]
        slab = buffer[: len(rows)]
        slab.flags.writeable = False
        search.add(slab, numbers[rows])
        buffer[:] = np.nan
    distances, indices = search.result()
    assert_right((distances, (indices - 2**40) // 3), train, queries, EUCLIDEAN)
    assert paths(search) == {"8-bit exact", "8-bit filter"}


def test_no_queries_give_an_empty_result():
    assert scan(np.ones((9, 3)), np.ones((0, 3)), 2, EUCLIDEAN).result().indices.shape == (0, 2)


def test_other_threads_run_during_a_scan():
    train, queries = hostile("normal", 0, 4000, 3000, 200)
    plain(train[:9], queries[:9], 5, EUCLIDEAN)
    worker = threading.Thread(target=plain, args=(train, queries, 5, EUCLIDEAN))
    worker.start()
    turns = 0
    while worker.is_alive():
        turns += 1
        time.sleep(1e-3)
    assert turns > 8


@pytest.mark.parametrize("features", [2, 40])
def test_copies_may_come_in_any_order(features):
    train, queries = hostile("copies", 0, 5000, 300, features)
    rows = np.random.default_rng(0).permutation(5000)
    search = Scan(queries, 5, EUCLIDEAN, expected_rows=10**9)
    search.add(train[rows], rows)
    assert_same(search.result(), plain(train, queries, 5, EUCLIDEAN))


@pytest.mark.parametrize("metric", [EUCLIDEAN, MANHATTAN], ids=by_name)
@pytest.mark.parametrize("extent", [30, 200])
def test_the_filter_follows_rows_that_drift(metric, extent, refined):
    train, _ = hostile("normal", 0, 60_000, 0, 40, np.float32)
    train += np.linspace(0, extent, 60_000, dtype=np.float32)[:, None]
    queries = train[::300] + np.float32(0.5)
    search = scan(train, queries, 5, metric, 20_000)
    assert paths(search) == {"8-bit filter"}
    assert sum(refined) < 0.02 * 60_000 * 200
    assert_same(search.result(), plain(train, queries, 5, metric))


def test_rows_drift_if_they_are_sorted_by_class_and_not_if_shuffled():
    rows, _ = hostile("normal", 0, 5000, 0, 30)
    rows += np.repeat(rows[:10], 500, axis=0)
    assert drifts(kernel_rows(rows, rows.dtype, EUCLIDEAN))
    assert not drifts(kernel_rows(np.random.default_rng(0).permutation(rows), rows.dtype, EUCLIDEAN))


@given(st.integers(1, 3000))
def test_scattering_takes_each_position_once(count):
    assert sorted(scattered(count)) == list(range(count))


@pytest.mark.parametrize("features", [3, 50, 200])
def test_a_short_scan_under_tight_limits_takes_one_stage(features, refined):
    """Its seed holds only limits, which stay wherever no row is nearer."""
    train, queries = hostile("normal", 0, 3000, 600, features)
    distances, indices = plain(train, queries, 4, EUCLIDEAN)
    limit = np.median(distances)
    seed = TopK(np.full((600, 4), limit), np.full((600, 4), -1))
    search = NearestFinds(queries, EUCLIDEAN, Tagger(), seed, seen_rows=10**5)
    search.scan(slice(None), [(train, np.arange(3000))], 3000)
    assert_same(search.result(), (np.minimum(distances, limit), np.where(distances < limit, indices, -1)))
    assert len(refined) <= 2
