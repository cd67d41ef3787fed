import pickle
import sys

import dask.array
import numpy as np
import pytest
import zarr
from sklearn import neighbors
from sklearn.cluster import DBSCAN
from sklearn.manifold import Isomap
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from tests.commands import blobs
from tileknn import KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer, NearestNeighbors


@parametrize_with_checks(
    [KNeighborsClassifier(), KNeighborsRegressor(), KNeighborsTransformer(), NearestNeighbors()]
)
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


@pytest.mark.parametrize(
    "name", ["KNeighborsClassifier", "KNeighborsRegressor", "KNeighborsTransformer", "NearestNeighbors"]
)
def test_they_take_all_of_scikit_learns_parameters(name):
    assert getattr(neighbors, name)().get_params().items() <= globals()[name]().get_params().items()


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
