"""Sparse rows in every job: the dense twin's answer, in time and memory that follow the nonzeros."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import tileknn
from tests import oracle
from tests.commands import chunks, contents, refusal, summary
from tileknn.errors import InputError
from tileknn.pipeline.stages import leaves as decide
from tileknn.storage import sparse_rows
from tileknn.storage.sparse_matrix import SparseMatrix
from tileknn.storage.sparse_rows import SparseRows, pieces_to_hold

pytestmark = pytest.mark.usefixtures("here")
INVERTED = ["inverted index"]


def texts(rows, width=3001, seed=0, terms=5):
    """Some terms are common and most are rare. Some rows are copies."""
    random = np.random.default_rng(seed)
    columns = (width ** random.random((rows, terms))).astype(int) * 1237 % width
    values = random.integers(1, 40, columns.shape) / np.float32(8)
    columns[::7], values[::7] = columns[3], values[3]
    parts = values.astype(np.float32).ravel(), columns.ravel(), np.arange(rows + 1) * terms
    return scipy.sparse.csr_array(parts, (rows, width))


TRAIN, QUERIES = texts(400), texts(60, seed=1)
LABELS = np.arange(400) % 3


def assert_twins(job, *matrices, names=("distances", "indices"), **options):
    found, twin = job(*matrices, **options), job(*(one.toarray() for one in matrices), **options)
    for name in names:
        np.testing.assert_array_equal(getattr(found, name), getattr(twin, name), strict=True)
    return found, twin


def assert_nearest(found, train, queries, metric="euclidean"):
    distances, indices = oracle.nearest(train.toarray(), queries.toarray(), found.indices.shape[1], metric)
    assert np.array_equal(found.indices, indices) and np.array_equal(found.distances, distances)


@pytest.mark.parametrize("plan", [{}, {"block_rows": 1, "span_rows": 70, "workers": 2}])
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "ip"])
def test_search(metric, plan):
    found = tileknn.search(TRAIN, QUERIES, k=7, metric=metric, **plan)
    assert_nearest(found, TRAIN, QUERIES, metric)
    assert found.summary["kernels"] == INVERTED


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["manhattan", "chebyshev", "hamming", "jaccard"])
@pytest.mark.parametrize("width", [40, 20_001])
def test_other_metrics(metric, width):
    train, queries = texts(150, width), texts(20, width, 1)
    assert_nearest(tileknn.search(train, queries, k=4, metric=metric), train, queries, metric)


def test_dense_and_sparse_meet_either_way():
    for train, queries in ((TRAIN, QUERIES.toarray()), (TRAIN.toarray(), QUERIES)):
        assert_nearest(tileknn.search(train, queries, k=3), TRAIN, QUERIES)


def test_rows_that_are_mostly_full_or_narrow_are_filled():
    for rows in (texts(300, 200, terms=300), texts(300, 9)):
        assert assert_twins(tileknn.search, rows, k=3)[0].summary["kernels"] != INVERTED
    places = scipy.sparse.csr_array([[0, 10.0], [0, 0], [50, 0]])
    assert_twins(tileknn.search, places, k=1, metric="haversine")


@pytest.mark.parametrize(
    "options", [{"scale": "standard"}, {"scale": "minmax", "pca": 3}, {"min_variance": 0.02}]
)
def test_transforms_fill_a_slab_at_a_time(options):
    assert_twins(tileknn.search, texts(300, 101), texts(30, 101, 1), k=3, **options)
    (name,) = list(options)[-1:]
    with pytest.raises(InputError, match=f"{name}= needs the rows .* 16,777,216 features"):
        tileknn.search(texts(20, 2**24), k=1, **options)


def test_gaps_are_imputed():
    rows = texts(100, 101)
    rows.data[::11] = np.nan
    assert_twins(tileknn.search, rows, k=2, impute="median")


def test_bad_rows():
    train, queries = TRAIN.tolil(), QUERIES.tolil()
    train[5], train[9, 77], queries[2] = 0, np.inf, 0
    train, queries = train.tocsr(), queries.tocsr()
    with pytest.raises(InputError, match=r"row 9 \(counting from 0\), column 77: inf is not a finite"):
        tileknn.search(train, k=1)
    with pytest.raises(InputError, match=r"row 2 \(counting from 0\) is a zero vector"):
        tileknn.search(TRAIN, queries, metric="cosine")
    options = {"names": ("distances", "indices", "status"), "metric": "cosine", "bad_rows": "skip"}
    found, _ = assert_twins(tileknn.search, train, queries, **options)
    assert found.summary["skipped_training_rows"]["rows"] == [5, 9]
    with pytest.raises(InputError, match=r"row 0 .* is so large that euclidean distances would overflow"):
        tileknn.search(TRAIN.astype(float) * 1e300, k=1)


def test_rows_without_any_nonzero():
    found = tileknn.search(scipy.sparse.csr_array((4, 5000)), k=2, output="near.zarr")
    assert found.indices.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1]] and not found.distances.any()
    tileknn.import_data(scipy.sparse.csr_array((4, 5000)), output="empty.zarr")
    assert tileknn.search("empty.zarr", k=2).indices.tolist() == found.indices.tolist()
    assert tileknn.search(TRAIN, TRAIN[:0]).indices.shape == (0, 5)


@pytest.mark.parametrize("among", ["same-group", "other-groups"])
def test_groups(among):
    for groups in (np.arange(400) % 50, np.arange(400) // 300):
        assert_twins(tileknn.search, TRAIN, k=9, metric="cosine", group=groups, among=among)


def test_a_radius_and_a_dry_run():
    names = ("distances", "indices", "offsets")
    found, _ = assert_twins(tileknn.search, TRAIN, names=names, radius=0.6, metric="cosine")
    plan = tileknn.search(TRAIN, radius=0.6, metric="cosine", dry_run=True).summary["plan"]
    assert plan["pairs"] == pytest.approx(len(found.indices), rel=0.2)


@pytest.mark.parametrize("output", [None, "dedup.zarr"])
def test_dedup_over_many_leaves(monkeypatch, output):
    monkeypatch.setattr(decide, "_MOST_LEAF_ROWS", 64)
    found = tileknn.dedup(TRAIN, radius=0.3, metric="cosine", output=output)
    distances, indices = oracle.duplicates(TRAIN.toarray(), 0.3, "cosine")
    np.testing.assert_array_equal(found.duplicate_of, indices)
    np.testing.assert_array_equal(found.distance, distances)


@pytest.fixture
def uneven(monkeypatch):
    """Long rows stand together, with a bad one among them, and few of them fit a plan."""
    monkeypatch.setattr(sparse_rows, "_CHUNK_NONZEROS", 64)
    monkeypatch.setattr(decide, "_MOST_LEAF_ROWS", 64)
    rows = scipy.sparse.vstack([TRAIN[:200], texts(50, seed=2, terms=150), TRAIN[200:]], format="csr")
    rows.data[rows.indptr[210]] = np.nan
    rows.sum_duplicates()
    held = SparseRows.of(SparseMatrix(rows.indptr, rows.indices, rows.data, rows.shape[1]))
    assert len(pieces_to_hold(held, np.arange(192, 256))) > 2
    return rows


@pytest.mark.parametrize(
    "options",
    [
        {"k": 5},
        {"k": 5, "among": "other-groups", "group": np.arange(450) % 9},
        {"radius": 0.7},
        {"k": 5, "scale": "standard"},
    ],
)
def test_long_rows_that_stand_together_are_searched_in_parts(uneven, options):
    plan = {"block_rows": 64, "span_rows": 130}
    assert_twins(tileknn.search, uneven, metric="cosine", bad_rows="skip", **options, **plan)


def test_long_rows_that_stand_together_are_deduplicated_in_parts(uneven, monkeypatch):
    options = {"radius": 0.6, "metric": "cosine", "bad_rows": "skip"}
    found, _ = assert_twins(tileknn.dedup, uneven, names=("duplicate_of", "distance"), **options)
    assert (found.duplicate_of[240:250] >= 200).any()

    def stop_at_row_320(leaves, leaf, searches, decide_leaf=decide._Leaves.decide):
        if leaf.start == 320:
            raise KeyboardInterrupt
        return decide_leaf(leaves, leaf, searches)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(decide._Leaves, "decide", stop_at_row_320)
        tileknn.dedup(uneven, output="dedup.zarr", **options)
    resumed = tileknn.dedup(uneven, output="dedup.zarr", **options)
    np.testing.assert_array_equal(resumed.duplicate_of, found.duplicate_of)
    assert resumed.summary["blocks"]["reused"] >= 5


@pytest.mark.parametrize(
    "options", [{"metric": "cosine,euclidean"}, {"folds": "loo"}, {"scale": "none,minmax"}]
)
def test_cv(options):
    rows = texts(120, 301)
    found, twin = assert_twins(
        tileknn.cross_validate, rows, names=["prediction"], label=LABELS[:120], k="1,5", **options
    )
    assert found.summary["results"] == twin.summary["results"]


def test_a_model_of_hashed_text_follows_the_nonzeros():
    train, queries = texts(400, 2**24), texts(30, 2**24, 1)
    scipy.sparse.save_npz("train.npz", train)
    scipy.sparse.save_npz("queries.npz", queries.tocsc())
    np.save("labels.npy", LABELS)
    assert summary("info train.npz")["nonzeros_per_row"] == 5
    summary("cv train.npz --label labels.npy --metric cosine -k 3 --save-model model.zarr --memory 600MB")
    told = summary("predict model.zarr queries.npz -o out.zarr --report report.html --memory 600MB")
    assert told["kernels"] == INVERTED and told["drift"]["moved"] == []
    assert sum(map(len, contents("model.zarr").values())) < 12e6
    train.sum_duplicates()
    facts = summary("info model.zarr --verify")
    assert (facts["features"], facts["nonzeros"]) == (2**24, train.nnz)
    stored = xarray.open_zarr("model.zarr")
    parts = tuple(stored[f"features_{name}"].values for name in ("values", "columns", "starts"))
    assert (scipy.sparse.csr_array(parts, train.shape) != train).nnz == 0
    found = tileknn.search(train, queries, k=3, metric="cosine")
    assert np.array_equal(xarray.open_zarr("out.zarr")["distances"], found.distances)


def test_a_model_has_its_twins_statistics():
    for name, rows in (
        ("sparse", TRAIN - texts(400, seed=5)),
        ("dense", (TRAIN - texts(400, seed=5)).toarray()),
    ):
        tileknn.fit(rows, label=LABELS, output=f"{name}.zarr")
    ours, twin = map(xarray.open_zarr, ("sparse.zarr", "dense.zarr"))
    for name in ("mean", "spread", "low", "high", "nonzero", "log_sum", "log_squares"):
        np.testing.assert_allclose(ours[f"feature_{name}"], twin[f"feature_{name}"], 1e-12, 1e-12)
    assert np.array_equal(ours["typical_distance"], twin["typical_distance"])
    assert tileknn.predict("sparse.zarr", 100 * TRAIN).summary["drift"]["moved"]


def test_appends_equal_one_import_and_update_a_search():
    rows = texts(70_000, terms=4)
    tileknn.import_data(rows, output="whole.zarr")
    tileknn.import_data(rows[:66_000], output="grown.zarr")
    tileknn.search("grown.zarr", QUERIES, output="near.zarr")
    tileknn.import_data(rows[66_000:69_900], output="grown.zarr", append=True)
    tileknn.import_data(rows[69_900:].toarray(), output="grown.zarr", append=True)
    assert chunks("grown.zarr") == chunks("whole.zarr")
    whole, grown = (xarray.open_zarr(f"{name}.zarr").attrs["tileknn"] for name in ("whole", "grown"))
    assert whole["sparse"] == grown["sparse"]
    tileknn.search("grown.zarr", QUERIES, output="near.zarr", update=True)
    tileknn.search("grown.zarr", QUERIES, output="fresh.zarr")
    assert contents("near.zarr") == contents("fresh.zarr")


def test_sparse_rows_make_a_dense_dataset_sparse():
    np.save("first.npy", TRAIN[:100].toarray())
    scipy.sparse.save_npz("second.npz", TRAIN[100:].astype(float))
    summary("import first.npy -o grown.zarr")
    assert summary("import second.npz -o grown.zarr --append --dry-run")["plan"]["bytes_to_write"] > 0
    summary("import second.npz -o grown.zarr --append")
    summary("import first.npy second.npz -o joined.zarr")
    assert (
        chunks("grown.zarr") == chunks("joined.zarr")
        and "features" not in summary("info grown.zarr")["arrays"]
    )
    assert_nearest(tileknn.search("grown.zarr", QUERIES), TRAIN, QUERIES)
    scipy.sparse.save_npz("second.npz", scipy.sparse.vstack([TRAIN[100:], QUERIES]))
    assert "repeats at least 300 of the rows" in refusal("import second.npz -o grown.zarr --append")


def test_the_same_values_in_other_places_are_another_job():
    tileknn.search(scipy.sparse.csr_array(np.eye(3, 99)), k=1, output="near.zarr")
    regrouped = scipy.sparse.csr_array((np.ones(3), np.arange(3), [0, 2, 2, 3]), (3, 99))
    for other in (np.eye(3, 99, 1), regrouped):
        with pytest.raises(InputError, match="overwrite"):
            tileknn.search(scipy.sparse.csr_array(other), k=1, output="near.zarr")


@pytest.mark.filterwarnings("ignore")
def test_cells_are_matched_by_gene_name():
    genes = pd.DataFrame(index=[f"G{at}" for at in range(3001)])
    train = anndata.AnnData(TRAIN, pd.DataFrame({"kind": LABELS}, list(map(str, range(400)))), genes)
    query = anndata.AnnData(QUERIES, var=genes)[:, np.random.default_rng(0).permutation(3001)].copy()
    query.write_h5ad("query.h5ad")
    tileknn.import_data("query.h5ad", output="query.zarr")
    for given in ("query.h5ad", "query.zarr"):
        assert_nearest(tileknn.predict(train, given, label="kind"), TRAIN, QUERIES)
    query = query[:, 312:]
    with pytest.raises(InputError, match="lacks 312 of the 3,001 training genes") as caught:
        tileknn.predict(train, query, label="kind")
    shared, filled = (
        eval(code, {"train": train, "query": query, "anndata": anndata})
        for code in str(caught.value).split("`")[1::2]
    )
    assert tileknn.predict(shared, query, label="kind").summary["features"]["count"] == 3001 - 312
    assert tileknn.predict(train, filled, label="kind").summary["rows"] == 60


def test_the_estimators_follow_scikit_learns_encoder():
    table = np.random.default_rng(0).integers(0, [3, 40, 300], (400, 3))
    shares = [
        make_pipeline(OneHotEncoder(sparse_output=sparse), tileknn.KNeighborsClassifier())
        .fit(table, LABELS)
        .predict_proba(table[:50])
        for sparse in (True, False)
    ]
    assert np.array_equal(*shares)


def test_the_estimators_take_cells_in_memory_by_gene_name():
    rows, genes = texts(60, 101), pd.DataFrame(index=[f"gene {number}" for number in range(101)])
    cells = anndata.AnnData(scipy.sparse.csr_matrix(rows), var=genes)
    found = tileknn.NearestNeighbors(3).fit(cells).kneighbors(cells[:5, ::-1].copy())
    right = tileknn.NearestNeighbors(3).fit(rows).kneighbors(rows[:5])
    assert all(map(np.array_equal, found, right))


@pytest.mark.parametrize(
    ("width", "options", "cause"),
    [
        (30_000, {"pca": 5, "memory": "2GB"}, "pca= needs"),
        (2**18, {"categorical": "3"}, "categorical= needs"),
    ],
)
def test_a_refusal_names_the_option_that_was_given(width, options, cause):
    with pytest.raises(InputError, match=cause):
        tileknn.search(texts(20_000, width), **options)


def test_rows_of_the_wrong_form_are_told_the_right_one():
    rows = texts(20, 2**20)
    with pytest.raises(InputError, match="as a sparse matrix"):
        tileknn.search(rows, rows[:2].toarray())
    scipy.sparse.save_npz("row.npz", scipy.sparse.coo_array(np.arange(5.0)))
    assert "has 1 dimensions" in refusal("search row.npz -o out.csv")
