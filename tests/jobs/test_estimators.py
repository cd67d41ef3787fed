import inspect
import pickle
import sys

import dask.array
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import Client
from sklearn import neighbors
from sklearn.cluster import DBSCAN
from sklearn.exceptions import NotFittedError
from sklearn.manifold import Isomap
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import tileknn
from tests import oracle
from tests.commands import blobs
from tileknn import (
    InputError,
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    NearestNeighbors,
)
from tileknn.jobs import estimators

KINDS = [getattr(tileknn, name) for name in estimators.__all__]
every_kind = pytest.mark.parametrize("kind", KINDS)


@parametrize_with_checks([kind() for kind in KINDS] + [KNeighborsRegressor(metric="precomputed")])
@pytest.mark.filterwarnings("default")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "options", [{}, {"weights": "distance", "p": 1}, {"metric": "cosine"}, {"p": 3, "n_jobs": -1}]
)
def test_they_stand_in_for_scikit_learns(options):
    (rows, labels), queries = blobs(120), blobs(50, seed=1)[0]
    ours, theirs = (
        kind(4, **options).fit(rows, labels)
        for kind in (KNeighborsClassifier, neighbors.KNeighborsClassifier)
    )
    assert np.array_equal(pickle.loads(pickle.dumps(ours)).predict(queries), theirs.predict(queries))
    assert ours.predict_proba(queries) == pytest.approx(theirs.predict_proba(queries))
    assert np.array_equal(ours.kneighbors(return_distance=False), theirs.kneighbors(return_distance=False))
    for mode in ("connectivity", "distance"):
        assert ours.kneighbors_graph(queries, 2, mode).toarray() == pytest.approx(
            theirs.kneighbors_graph(queries, 2, mode).toarray()
        )
    ours, theirs = (
        kind(4, **options).fit(rows, rows[:, :2])
        for kind in (KNeighborsRegressor, neighbors.KNeighborsRegressor)
    )
    assert ours.predict(queries) == pytest.approx(theirs.predict(queries))


@every_kind
def test_they_have_scikit_learns_parameters_and_pass_for_its_classes(kind):
    theirs = getattr(neighbors, kind.__name__)
    assert theirs().get_params().items() <= kind().get_params().items()
    assert isinstance(kind(), theirs)  # As imbalanced-learn requires.
    rows, labels = blobs(30)
    assert kind().fit(rows, labels)._fit_X is rows  # cleanlab reads it.


@every_kind
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"p": 1},
        {"p": np.inf},
        {"p": 3},
        {"p": None, "metric_params": {"p": 1.5}},
        *({"metric": name} for name in ("l2", "cityblock", "infinity", "sqeuclidean", "correlation")),
    ],
    ids=str,
)
def test_the_fitted_attributes_are_scikit_learns(kind, options):
    rows, labels = blobs(30)
    frame = pd.DataFrame(rows).add_prefix("x")
    ours, theirs = (one(**options).fit(frame, labels) for one in (kind, getattr(neighbors, kind.__name__)))
    for name in (name for name in vars(theirs) if name.endswith("_")):
        np.testing.assert_equal(getattr(ours, name), getattr(theirs, name))
        assert f"`{name}`" in kind.__doc__
    again = kind(metric=ours.effective_metric_, metric_params=ours.effective_metric_params_).fit(
        frame, labels
    )
    assert again.effective_metric_params_ == ours.effective_metric_params_


@every_kind
def test_every_parameter_of_an_estimator_and_of_its_own_methods_is_documented(kind):
    methods = (getattr(kind, name) for name in dir(kind) if not name.startswith("_"))
    for one in (kind, *(one for one in methods if getattr(one, "__module__", "").startswith("tileknn"))):
        for name in inspect.signature(one).parameters.keys() - {"self"}:
            assert f"`{name}`" in one.__doc__


@pytest.mark.parametrize("is_sparse", [False, True])
def test_precomputed_distances_give_the_answers_of_the_rows(is_sparse):
    """imbalanced-learn's SMOTEN sets that metric. The rows are full of ties."""
    train, queries = np.split(np.random.default_rng(0).integers(0, 4, (130, 3)), [100])
    matrices = [oracle.all_distances(train, rows) for rows in (train, queries)]
    if is_sparse:
        matrices = [KNeighborsTransformer(60).fit(train).transform(rows) for rows in (train, queries)]
    plain, picking = NearestNeighbors().fit(train), NearestNeighbors(metric="precomputed").fit(matrices[0])
    for rows, matrix in ((queries, matrices[1]), (None, None)):
        np.testing.assert_equal(picking.kneighbors(matrix), plain.kneighbors(rows))
        graphs = (
            one.radius_neighbors_graph(X, mode="distance") for one, X in ((picking, matrix), (plain, rows))
        )
        assert_same_graph(*graphs)
    with pytest.raises(InputError, match="has only 6" if is_sparse else "a column for each training row"):
        picking.kneighbors(n_neighbors=70) if is_sparse else picking.fit(matrices[1])


def test_an_estimator_without_its_training_rows_asks_to_be_fitted():
    """So it is after a fit that failed, and for a pickle of release 0.2.0, which had the bare array."""
    rows, labels = blobs(30)
    fitted = KNeighborsClassifier().fit(rows, labels)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        fitted.fit(rows[:20], labels)
    for state in ({}, {"_training": rows}):
        vars(fitted).update(state)
        with pytest.raises(NotFittedError):
            fitted.predict(rows)


def test_a_dask_client_serves_clones_pickles_and_a_grid_search():
    (rows, labels), grid = blobs(90), {"n_neighbors": [1, 6]}
    expected = GridSearchCV(KNeighborsClassifier(), grid, cv=2).fit(rows, labels)
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, processes=False, **loopback) as client:
        scheduler, given = client.cluster.scheduler, KNeighborsClassifier(cluster=client)
        found = GridSearchCV(given, grid, cv=2, error_score="raise").fit(rows, labels)
        assert np.array_equal(*(one.cv_results_["mean_test_score"] for one in (found, expected)))
        assert found.best_estimator_.cluster is given.cluster is client
        assert (tasks := scheduler.n_tasks) > 0
        copy = pickle.loads(pickle.dumps(found.best_estimator_))
        assert np.array_equal(copy.predict(rows), expected.predict(rows)) and scheduler.n_tasks > tasks
    assert np.array_equal(pickle.loads(pickle.dumps(found)).predict(rows), expected.predict(rows))


def test_pipeline_and_grid_search():
    rows, labels = blobs(90)
    scores = [
        GridSearchCV(make_pipeline(StandardScaler(), kind()), {"kneighborsclassifier__n_neighbors": [1, 6]})
        .fit(rows, labels)
        .cv_results_["mean_test_score"]
        for kind in (KNeighborsClassifier, neighbors.KNeighborsClassifier)
    ]
    assert np.array_equal(*scores)


def test_arrays_in_memory_never_touch_the_disk():
    rows, labels = blobs(3000)
    KNeighborsClassifier().fit(rows, labels).predict(rows)  # Kernels are cached on first use.
    writes, watching = [], [True]

    def watch(event, arguments):
        if watching and (event == "os.mkdir" or (event == "open" and "r" not in (arguments[1] or ""))):
            writes.append(arguments[0])

    sys.addaudithook(watch)
    KNeighborsClassifier().fit(rows, labels).predict(rows)
    watching.clear()
    assert writes == []


def test_zarr_and_dask_inputs_are_not_loaded_whole(tmp_path, monkeypatch):
    rows, labels = blobs(500)
    expected = KNeighborsClassifier().fit(rows, labels).predict(rows)
    lazy = [
        zarr.create_array(tmp_path / "x.zarr", data=rows, chunks=(50, 4)),
        dask.array.from_array(rows, chunks=50),
    ]
    for source in lazy:
        monkeypatch.setattr(type(source), "__array__", lambda *_, **__: pytest.fail("loaded whole"))
        fitted = pickle.loads(
            pickle.dumps(
                KNeighborsClassifier().fit(
                    source, dask.array.from_array(labels) if source is lazy[0] else labels
                )
            )
        )
        assert np.array_equal(fitted.predict(source), expected)


def assert_same_graph(ours, theirs):
    assert np.array_equal(ours.indptr, theirs.indptr) and np.array_equal(ours.indices, theirs.indices)
    assert ours.shape == theirs.shape and ours.data == pytest.approx(theirs.data)


@pytest.mark.parametrize("queries", [None, blobs(50, seed=1)[0]], ids=["itself", "queries"])
def test_the_radius_methods_stand_in(queries):
    ours, theirs = (
        kind(radius=1.2).fit(blobs(120)[0]) for kind in (NearestNeighbors, neighbors.NearestNeighbors)
    )
    for found, right in zip(
        *(one.radius_neighbors(queries, sort_results=True) for one in (ours, theirs)), strict=True
    ):
        assert found.dtype == object and list(map(list, found)) == [pytest.approx(list(one)) for one in right]
    assert_same_graph(*(one.radius_neighbors_graph(queries, 2, "distance", True) for one in (ours, theirs)))
    assert not (ours.radius_neighbors_graph(queries) != theirs.radius_neighbors_graph(queries)).nnz


def test_isomap_and_dbscan_give_what_they_give_with_scikit_learns():
    rows, kinds = blobs(150)[0], (KNeighborsTransformer, neighbors.KNeighborsTransformer)
    for mode in ("distance", "connectivity"):
        assert_same_graph(*(kind(mode=mode).fit(rows).transform(rows[:40] + 0.1) for kind in kinds))
    isomap = Isomap(n_neighbors=10, metric="precomputed", eigen_solver="dense")
    ours, theirs = (make_pipeline(kind(n_neighbors=10), isomap).fit_transform(rows) for kind in kinds)
    assert ours == pytest.approx(theirs)
    graph = NearestNeighbors(radius=1).fit(rows).radius_neighbors_graph(rows, mode="distance")
    clusters = DBSCAN(1, metric="precomputed").fit_predict(graph)
    assert np.array_equal(clusters, DBSCAN(1).fit_predict(rows)) and len(set(clusters)) > 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Its own, of its dependencies.
def test_scanpy_gives_what_it_gives_with_scikit_learns():
    scanpy = pytest.importorskip("scanpy")
    cells = [scanpy.AnnData(blobs(200, 8)[0]) for _ in range(2)]
    for own, kind in zip(cells, (KNeighborsTransformer, neighbors.KNeighborsTransformer), strict=True):
        scanpy.pp.neighbors(own, use_rep="X", method="gauss", transformer=kind(n_neighbors=15))
    for name in ("distances", "connectivities"):
        assert cells[0].obsp[name].toarray() == pytest.approx(cells[1].obsp[name].toarray())


def test_what_an_estimator_cannot_do_is_refused():
    rows = np.eye(3)
    with pytest.raises(ValueError, match="takes only p, not w"):
        NearestNeighbors(metric_params={"w": 1}).fit(rows)
    with pytest.raises(ValueError, match="only n_samples = 3"):
        NearestNeighbors(3).fit(rows).kneighbors()
    with pytest.raises(ValueError, match="must be 'connectivity' or 'distance'"):
        KNeighborsTransformer(mode="weights").fit(rows)
    with pytest.raises(InputError, match=r"row 1 .* is a constant row, which has no correlation distance"):
        NearestNeighbors(1, metric="correlation").fit([[1, 2], [3, 3]]).kneighbors([[0, 1]])
