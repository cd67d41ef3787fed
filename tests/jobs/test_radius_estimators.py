"""The estimators that vote within a radius, and a radius for each query."""

import numpy as np
import pytest
import zarr
from scipy.sparse import csr_array
from sklearn import neighbors

import tileknn
from tests import oracle
from tests.cells import force_cells, force_codes
from tests.commands import blobs
from tests.jobs.questions import tied
from tileknn import InputError, NearestNeighbors, RadiusNeighborsClassifier, RadiusNeighborsRegressor
from tileknn.jobs.estimators import kept, voters
from tileknn.pipeline.kernels import running_pairs

ROWS, LABELS = blobs(300)
LABELS = np.unique(LABELS, return_inverse=True)[1]
QUERIES = np.vstack([blobs(60, seed=1)[0], ROWS[:3], ROWS[:2] + 100])  # With copies, and two outliers.


def both(name, y, **options):
    return [getattr(library, name)(1.5, **options).fit(ROWS, y) for library in (tileknn, neighbors)]


@pytest.mark.filterwarnings("ignore:Outlier label")
@pytest.mark.parametrize("options", [{}, {"weights": "distance", "p": 1}])
@pytest.mark.parametrize(
    ("y", "label"),
    [
        (LABELS, "most_frequent"),
        (LABELS, 1),
        (LABELS, -1),
        (LABELS, [7]),
        (np.array(["cat", "dog", "eel"])[LABELS % 3], "?"),
        (np.array(["cat", "dog", "eel"], object)[LABELS % 3], "most_frequent"),
        (np.column_stack([LABELS, ROWS[:, 0] > 0]), [-1, 0]),
        (np.column_stack([LABELS, ROWS[:, 0] > 0]), "most_frequent"),
    ],
)
def test_the_classifier_stands_in(y, label, options):
    ours, theirs = both("RadiusNeighborsClassifier", y, outlier_label=label, **options)
    assert ours.outlier_label_ == theirs.outlier_label_
    for queries in (QUERIES, None):
        np.testing.assert_array_equal(ours.predict(queries), theirs.predict(queries), strict=True)
        shares = (one.predict_proba(queries) for one in (ours, theirs))
        np.testing.assert_allclose(*(np.hstack(one) if y.ndim == 2 else one for one in shares))


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("y", [ROWS[:, 0], ROWS[:, :1], ROWS[:, :2]], ids=["flat", "column", "two"])
def test_the_regressor_stands_in(y, weights):
    predictions = []
    for one in both("RadiusNeighborsRegressor", y, weights=weights):
        with pytest.warns(UserWarning, match="no neighbors within specified radius"):
            predictions.append(one.predict(QUERIES))
    np.testing.assert_allclose(*predictions, strict=True)


def test_an_outlier_needs_a_label_that_suits_the_classes():
    for method in ("predict", "predict_proba"):
        with pytest.raises(InputError, match="for 2 of the queries, such as row 63"):
            getattr(RadiusNeighborsClassifier(20).fit(ROWS, LABELS), method)(QUERIES)
    with pytest.warns(UserWarning, match="Outlier label -1 is not in training classes"):
        RadiusNeighborsClassifier(outlier_label=-1).fit(ROWS, LABELS).predict_proba(QUERIES)
    assert RadiusNeighborsClassifier(outlier_label=-1).fit(ROWS, np.uint8(LABELS)).predict(QUERIES)[-1] == -1
    for label, error in (("none", TypeError), ([[1]], TypeError), ([1, 2], InputError)):
        with pytest.raises(error, match="outlier_label"):
            RadiusNeighborsClassifier(outlier_label=label).fit(ROWS, LABELS)


@pytest.mark.parametrize("weights", ["distance", "softmax"])
def test_an_infinite_radius_votes_with_the_bits_of_all_neighbors_in_any_batches(
    weights, monkeypatch, tmp_path
):
    monkeypatch.setattr(kept, "_MOST_PAIRS_AT_ONCE", 30_000)
    monkeypatch.setattr(voters, "_VOTES_AT_ONCE", 2000)
    fitted = RadiusNeighborsRegressor(np.inf, weights=weights).fit(ROWS, ROWS[:, 0])
    for queries in (QUERIES, None, zarr.create_array(tmp_path / "queries.zarr", data=QUERIES)):
        every = tileknn.KNeighborsRegressor(len(ROWS) - (queries is None), weights=weights)
        assert np.array_equal(fitted.predict(queries), every.fit(ROWS, ROWS[:, 0]).predict(queries))


@pytest.mark.filterwarnings("ignore:Outlier label")
@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_batches_keep_to_the_ceiling_when_the_queries_enter_dense_rows(form, monkeypatch):
    """So does a grid for a plot, which begins in an empty corner."""
    queries, held = form(np.vstack([ROWS[:40] + 100, ROWS])), []
    expected = RadiusNeighborsClassifier(30, outlier_label=-1).fit(ROWS, LABELS).predict_proba(queries)
    vote = voters._vote_on_lists
    monkeypatch.setattr(
        voters, "_vote_on_lists", lambda *all_: held.append(len(all_[-1].indices)) or vote(*all_)
    )
    monkeypatch.setattr(kept, "_PAIR_BYTES", 27_500)  # So 1GB has room for 20,000.
    fitted = RadiusNeighborsClassifier(30, outlier_label=-1, memory="1GB").fit(form(ROWS), LABELS)
    assert np.array_equal(fitted.predict_proba(queries), expected)
    assert sum(held) > 60_000 and max(held) <= 20_000


def assert_within(found, distances, radii):
    order = np.argsort(distances, kind="stable")
    distances = np.take_along_axis(distances, order, 1)
    is_near = distances <= radii[:, None]
    for lists, right in zip(found, (distances, order), strict=True):
        assert list(map(len, lists)) == is_near.sum(axis=1).tolist()
        assert np.array_equal(np.concatenate(lists), right[is_near])


def own_radii(distances):
    """Each is a distance that the query has, so rows lie right on it. A few are 0 or infinite."""
    radii = np.sort(distances)[np.arange(len(distances)), np.arange(len(distances)) % 9]
    radii[1::50], radii[2::50] = 0, np.inf
    return radii


@pytest.mark.parametrize(
    ("way", "features"), [("scan", 3), ("tree", 2), ("job", 60), ("cells", 3), ("codes", 60), ("sparse", 900)]
)
def test_each_query_has_its_own_radius(way, features, monkeypatch):
    rows = (
        tied(12_000 if way == "tree" else 4500, features)
        if features < 60
        else np.random.default_rng(0).normal(size=(4500, features))
    )
    rows, form = (rows * (rows > 2.3), csr_array) if way == "sparse" else (rows, np.array)
    monkeypatch.setattr(running_pairs, "pair_places", lambda queries: 4000)  # One query alone overflows them.
    if way != "scan":
        monkeypatch.setattr(kept, "_MOST_SCANNED_PAIRS", 0)
    if way == "cells":
        force_cells(monkeypatch.setattr, piece_bytes=2**20)
    if way == "codes":
        force_codes(monkeypatch.setattr)
    train, queries = rows[200:], rows[:200]
    distances, fitted = oracle.all_distances(train, queries), NearestNeighbors().fit(form(train))
    for _ in range(2):  # The second search has the index, if there is one.
        assert_within(
            fitted.radius_neighbors(form(queries), own_radii(distances)), distances, own_radii(distances)
        )
    assert fitted._training._searcher._held or way not in ("tree", "codes")
    distances = oracle.all_distances(rows[:600], rows[:600])
    np.fill_diagonal(distances, np.nan)
    found = fitted.fit(form(rows[:600])).radius_neighbors(radius=own_radii(distances))
    assert_within(found, distances, own_radii(distances))


def test_one_large_radius_is_not_taken_for_an_absurd_number_of_pairs():
    rows, radii = np.random.default_rng(0).random((40_000, 2)), np.full(40_000, 1e-9)
    radii[7], fitted = np.inf, NearestNeighbors().fit(rows)
    assert fitted.radius_neighbors_graph(rows, radii).nnz == 2 * len(rows) - 1
    with pytest.raises(InputError, match=r"radius=inf would give about 1,600,000,000 pairs.* about 100\.$"):
        fitted.radius_neighbors(rows, np.inf)


@pytest.mark.parametrize(
    ("radius", "words"),
    [
        ([1, 2], "2 values, but there are 65 queries"),
        (np.nan, "must be a number"),
        ("far", "must be a number"),
        (np.ones((65, 1)), "must be a number"),
        (np.arange(65) - 1, "is -1, but no minkowski distance is below 0"),
    ],
)
def test_a_bad_radius_is_refused(radius, words):
    with pytest.raises(InputError, match=words):
        NearestNeighbors().fit(ROWS).radius_neighbors(QUERIES, radius)
