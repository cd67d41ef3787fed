"""The metrics that measure no norm of a difference, in every job, and what each refuses."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn import neighbors

import tileknn
from tests.cells import force_cells
from tests.commands import chunks, cli, contents, refusal, summary, write_table
from tests.oracle import nearest, outlier_factors


def assert_is_the_oracles(result, train, queries, metric, form=None):
    distances, indices = nearest(train, queries, result.indices.shape[1], metric, form=form)
    assert np.array_equal(result.indices, indices) and result.distances.tobytes() == distances.tobytes()


def warnings_of(line):
    return " ".join(summary(line)["warnings"])


@pytest.fixture
def towns(here):
    """Around the date line, where the plane is most wrong."""
    random = np.random.default_rng(0)
    lat, lon = random.uniform(-80, 80, 400), (random.normal(0, 20, 400) + 360) % 360 - 180
    table = pd.DataFrame({"lat": lat, "lon": lon, "zone": np.where(lat > 0, "north", "south")})
    table[:300].to_parquet("towns.parquet")
    table[300:].to_parquet("asked.parquet")
    return np.split(table[["lat", "lon"]].to_numpy(), [300])


def test_the_nearest_place_may_lie_across_the_date_line(here):
    write_table("geo.csv", name=["east", "west"], lat=[0, 0], lon=[-179.9, 170])
    write_table("geo_q.csv", name=["q"], lat=[0], lon=[179.9])
    found = tileknn.search("geo.csv", "geo_q.csv", id="name", k=1, metric="haversine")
    assert found.indices.tolist() == [[0]] and found.distances[0, 0] == pytest.approx(22.239, abs=1e-3)
    assert found.summary["warnings"] == []


@pytest.mark.slow
def test_places_serve_every_job(towns):
    checked = summary("cv towns.parquet --label zone --metric haversine --save-model m.zarr --report cv.html")
    assert {row["scale"] for row in checked["results"]} == {"none"} and checked["best"]["mean"] > 0.9
    found = tileknn.predict("m.zarr", "asked.parquet", k=3, report="predict.html")
    assert_is_the_oracles(found, *towns, "haversine")
    assert found.summary["drift"]["moved"] == [] and found.summary["warnings"] == []
    assert all("haversine" in Path(page).read_text("utf-8") for page in ("cv.html", "predict.html"))


@pytest.mark.parametrize("kind", ["boxes", "centers"])
@pytest.mark.slow
def test_places_give_the_same_bytes_with_cells(towns, monkeypatch, kind):
    job = "search towns.parquet --drop zone --metric haversine"
    cli(f"{job} -o plain.zarr")
    force_cells(monkeypatch.setattr, kind)
    assert summary(f"{job} -o cells.zarr")["cells"]["count"] > 1
    assert contents("cells.zarr") == contents("plain.zarr")
    cli("fit towns.parquet --drop zone --metric haversine -o model.zarr")
    assert_is_the_oracles(tileknn.search("model.zarr", "asked.parquet"), *towns, "haversine")


@pytest.mark.parametrize(
    ("columns", "options", "complaint", "remedy"),
    [
        ({}, "--scale standard", "--scale does not apply to --metric haversine", ""),
        ({}, "--pca 1", "--pca does not apply", ""),
        ({}, "--min-variance 0", "--min-variance does not apply", ""),
        ({}, "--impute median", "--impute does not apply", "--impute none"),
        ({}, "--categorical lon", "t.csv is a category", ""),
        ({"height": [5, 6, 8]}, "", "takes two features, latitude and then longitude", "--features lat,lon"),
        ({"lat": [1, 120, 3]}, "", "row 1 (counting from 0), column 'lat': 120", "--bad-rows skip"),
        ({"lon": [1, 2, -999]}, "", "is no longitude", "--bad-rows skip"),
    ],
)
def test_what_is_no_place_is_refused_with_a_remedy(here, columns, options, complaint, remedy):
    write_table("t.csv", **{"lat": [1, 2, 3], "lon": [4, 5, 7]} | columns)
    message = refusal(f"search t.csv -o o.csv -k 1 --metric haversine {options}")
    assert complaint in message and remedy in message
    cli(f"search t.csv -o o.csv -k 1 --metric haversine {remedy}")


def test_a_longitude_that_comes_first_is_refused_by_its_name(here):
    write_table("t.csv", Longitude=[10, 80], Latitude=[60, 60])
    assert "--features Latitude,Longitude" in refusal("search t.csv -o o.csv -k 1 --metric haversine")
    found = tileknn.search("t.csv", k=1, metric="haversine", features=["Latitude", "Longitude"])
    assert found.distances[0, 0] == nearest([[60, 10]], [[60, 80]], 1, "haversine")[0][0, 0]


def test_a_scaled_model_is_no_globe(towns):
    cli("fit towns.parquet --label zone --scale standard -o m.zarr")
    assert "fit another model" in refusal("predict m.zarr asked.parquet -o o.csv --metric haversine")


def test_places_out_of_range_can_be_skipped():
    rows = np.array([[0, 0], [95, 0], [90, 360], [1, 1], [0, -361]])
    found = tileknn.search(rows, k=2, metric="haversine", bad_rows="skip")
    assert found.indices.tolist() == [[3, 2], [-1, -1], [3, 0], [0, 2], [-1, -1]]
    assert found.status[1] == "coordinate out of range"
    assert found.summary["skipped_training_rows"]["rows"] == [1, 4]


@pytest.mark.parametrize(
    ("names", "hint"),
    [
        (("lat", "lon"), "use --metric haversine."),
        (("pickup_lng", "pickup_lat"), "haversine --features pickup_lat,pickup_lng."),
        (("decimalLatitude", "LONGITUDE"), "use --metric haversine."),
        (("lat", "lon", "depth"), None),  # Haversine would drop the depth.
        (("latency", "longest"), None),
        (("lat", "height"), None),
    ],
)
def test_columns_named_like_coordinates_get_a_hint(here, names, hint):
    write_table("t.csv", **{name: np.roll([1, 2, 4], at) for at, name in enumerate(names)})
    warnings = warnings_of("search t.csv -o o.csv -k 1")
    assert hint in warnings if hint else "haversine" not in warnings


def test_the_estimators_take_places_in_radians(towns):
    train, queries = map(np.radians, towns)
    ours, theirs = (
        kind(n_neighbors=4, metric="haversine").fit(train).kneighbors(queries)
        for kind in (tileknn.NearestNeighbors, neighbors.NearestNeighbors)
    )
    assert np.array_equal(ours[1], theirs[1]) and ours[0] == pytest.approx(theirs[0], rel=1e-11)
    poles = np.radians([[90, 0], [-90, 360]]).astype(np.float32)
    assert tileknn.NearestNeighbors(1, metric="haversine").fit(poles).kneighbors()[0] == pytest.approx(np.pi)
    with pytest.raises(tileknn.InputError, match="in radians"):
        tileknn.NearestNeighbors(metric="haversine").fit(towns[0]).kneighbors()


@pytest.fixture
def items(here):
    """Rows of many lengths, most of whose products are 0."""
    random = np.random.default_rng(0)
    kinds = random.integers(0, 3, 260)
    rows = np.eye(12)[4 * kinds + random.integers(0, 4, 260)] * random.lognormal(size=(260, 1))
    rows[::9] = 0
    table = pd.DataFrame(rows).add_prefix("f").assign(kind=kinds)
    table[:200].to_parquet("items.parquet")
    table[200:].to_parquet("asked.parquet")
    return rows[:200], rows[200:]


def test_the_largest_product_comes_first_and_a_row_need_not_be_its_own_nearest():
    found = tileknn.search([[1, 0], [3, 0], [-2, 5], [9, 9]], k=3, metric="ip")
    assert found.indices.tolist() == [[3, 1, 2], [3, 0, 2], [3, 0, 1], [1, 2, 0]]
    assert found.distances[0].tolist() == [-9, -3, 2]
    assert tileknn.search([1, 2, 3, 4], k=1, metric="ip").indices.ravel().tolist() == [3, 3, 3, 2]


@pytest.mark.slow
def test_inner_products_serve_every_job_and_zero_is_no_sign_of_a_copy(items):
    checked = summary("cv items.parquet --label kind --metric ip -k 1,3 --save-model m.zarr --report cv.html")
    assert {(row["scale"], row["weights"]) for row in checked["results"]} == {("none", "uniform")}
    found = tileknn.predict("m.zarr", "asked.parquet", k=3, weights="softmax", report="predict.html")
    assert_is_the_oracles(found, *items, "ip")
    assert found.summary["scores"]["accuracy"] > 0.85 and not found.distances[:, 0].all()
    assert not [one for one in checked["warnings"] + found.summary["warnings"] if "duplicate" in one]


def test_categories_do_not_switch_scaling_on_for_inner_products(here):
    write_table("t.csv", size=[1, 2, 3] * 4, color=["red", "blue"] * 6)
    found = tileknn.search("t.csv", k=1, metric="ip")
    assert found.summary["features"]["categories"] == ["color"] and found.distances[0, 0] == -4


@pytest.mark.parametrize(
    "job", ["predict items.parquet asked.parquet", "fit items.parquet", "cv items.parquet"]
)
def test_inverse_distance_is_no_weight_for_inner_products(items, job):
    assert "--weights softmax" in refusal(f"{job} --label kind --metric ip --weights distance -o o.zarr")


def test_a_models_votes_are_checked_only_where_they_are_cast(items):
    cli("fit items.parquet --label kind --weights distance -o m.zarr")
    cli("search m.zarr asked.parquet --metric ip -o found.csv")
    job = "predict m.zarr asked.parquet --metric ip -o voted.csv"
    assert "--weights distance does not apply" in refusal(job)
    assert "--max-distance-quantile does" in refusal(f"{job} --weights uniform --max-distance-quantile 0.9")
    cli(f"{job} --weights uniform")


def test_the_estimators_take_inner_products():
    rows, labels = [[1.0, 0], [5, 1], [0, 2]], ["a", "b", "c"]
    assert tileknn.KNeighborsClassifier(1, metric="ip").fit(rows, labels).predict(rows).tolist() == list(
        "bbc"
    )
    with pytest.raises(tileknn.InputError, match="softmax"):
        tileknn.KNeighborsClassifier(1, metric="ip", weights="distance").fit(rows, labels)


@pytest.fixture
def codes(here):
    """Noisy copies of three codes, as flags and packed."""
    random = np.random.default_rng(0)
    kinds = random.integers(0, 3, 260)
    bits = (random.random((3, 72)) < 0.5)[kinds] ^ (random.random((260, 72)) < 0.1)
    for name, part in (("codes", slice(200)), ("asked", slice(200, None))):
        np.savez(f"{name}.npz", x=np.packbits(bits[part], axis=1), kind=kinds[part])
    return bits[:200], bits[200:]


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.slow
def test_packed_bits_serve_every_job_and_a_model_remembers_them(codes, metric):
    job = f"cv codes.npz --label kind --metric {metric} --packed-bits -k 1,3"
    assert summary(f"{job} --save-model m.zarr --report cv.html")["best"]["mean"] == 1
    found = tileknn.predict("m.zarr", "asked.npz", k=4, report="predict.html")
    assert_is_the_oracles(found, *codes, metric)
    assert found.summary["scores"]["accuracy"] == 1 and found.summary["warnings"] == []
    assert "packed-bits" in Path("predict.html").read_text("utf-8")
    packed = [np.packbits(bits, axis=1) for bits in codes]
    assert_is_the_oracles(tileknn.search("m.zarr", "asked.npz", metric="manhattan"), *packed, "manhattan")
    bytewise = tileknn.search("m.zarr", "asked.npz", packed_bits=False)
    assert_is_the_oracles(bytewise, *packed, metric)
    assert "use packed_bits=True" in bytewise.summary["warnings"][-1]


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_the_estimators_count_as_scikit_learn_does(codes, metric):
    ours, theirs = (
        kind(n_neighbors=4, metric=metric, algorithm="brute").fit(codes[0]).kneighbors(codes[1])[0]
        for kind in (tileknn.NearestNeighbors, neighbors.NearestNeighbors)
    )
    assert np.array_equal(ours, theirs)


def test_a_category_is_one_feature_under_hamming_and_a_member_of_a_set_under_jaccard(here):
    write_table("t.csv", cap=["flat", "bell", ""] * 4, spots=[0, 7, 7] * 4, odor=["none", "foul", "foul"] * 4)
    write_table("q.csv", cap=["flat", "knob", ""], spots=[7, 7, 7], odor=["none", "foul", "foul"])
    hamming, jaccard = (tileknn.search("t.csv", "q.csv", k=1, metric=name) for name in ("hamming", "jaccard"))
    assert hamming.indices.ravel().tolist() == jaccard.indices.ravel().tolist() == [0, 1, 2]
    assert hamming.distances.ravel().tolist() == jaccard.distances.ravel().tolist() == [1 / 3, 1 / 3, 0]
    checked = summary("cv t.csv --target spots --metric hamming,euclidean -k 1 --folds 2")
    assert {(row["scale"], row["mean"]) for row in checked["results"]} == {("none", 0)}


@pytest.mark.parametrize(
    ("column", "options", "complaint"),
    [
        ([1, 2, 3], "--metric hamming --scale minmax", "--scale does not apply to --metric hamming"),
        ([1, 2, 3], "--metric jaccard --pca 1", "--pca does not apply to --metric jaccard"),
        ([1, 2, 3], "--packed-bits", "applies only to --metric hamming or jaccard"),
        ([1, 256, 3], "--metric hamming --packed-bits", "row 1 (counting from 0), column 'b': 256"),
        ([1, 2, 0.5], "--metric jaccard --packed-bits", "0.5 is no byte"),
        ([1, 2, 3], "--metric hamming --packed-bits --impute median", "--impute does not apply"),
        ([1, 2, 3], "--metric hamming --packed-bits --categorical b", "t.csv is a category"),
    ],
)
def test_what_makes_no_sense_for_bits_is_refused(here, column, options, complaint):
    write_table("t.csv", a=[-128, 255, 0], b=column)
    assert complaint in refusal(f"search t.csv -o o.csv -k 1 {options}")


@pytest.mark.slow
def test_a_cluster_writes_the_same_bytes_through_checkpoints(here):
    rows = np.random.default_rng(0).integers(-90, 90, (3000, 16), np.int8)
    np.save("wide.npy", rows)
    np.save("narrow.npy", rows[:, :2])
    jobs = [
        ("wide.npy", {"metric": name, "packed_bits": name != "ip"}) for name in ("ip", "hamming", "jaccard")
    ]
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        for train, options in [*jobs, ("narrow.npy", {"metric": "haversine"})]:
            tileknn.search(train, output="here.zarr", overwrite=True, **options)
            plan = {"client": client, "span_rows": 700, "block_rows": 1000}
            tileknn.search(train, output="there.zarr", overwrite=True, **plan, **options)
            assert chunks("there.zarr") == chunks("here.zarr")


@pytest.mark.parametrize("metric", ["correlation", "sqeuclidean"])
def test_correlation_and_sqeuclidean_are_scipys_in_a_model_that_older_releases_refuse(here, metric):
    train, queries = np.split(np.random.default_rng(0).normal(5, 1, (330, 12)), [300])
    tileknn.fit(train, metric=metric, output="model.zarr")
    found = tileknn.search("model.zarr", queries, output="near.zarr")
    assert_is_the_oracles(found, train, queries, metric)
    assert found.distances == pytest.approx(np.sort(cdist(queries, train, metric))[:, :5])
    assert [summary(f"info {name}.zarr")["format_version"] for name in ("model", "near")] == [3, 3]


def test_whole_numbers_that_differ_by_an_offset_are_duplicates_under_correlation():
    rows = np.array([[1, 2, 7], [3, 2, 1], [10**15 + 1, 10**15 + 2, 10**15 + 7], [2, 4, 14]])
    found = tileknn.dedup(rows, metric="correlation")
    assert found.duplicate_of.tolist() == [-1, -1, 0, 0] and "hashes" in found.summary["kernels"]


@pytest.mark.parametrize("form", [np.array, csr_array])
def test_a_constant_row_is_bad_under_correlation(here, form):
    rows = form([[1, 2, 1], [0.1, 0.1, 0.1], [0, 0, 0], [3, 0, 1], [2, 5, 0.0]])
    with pytest.raises(tileknn.InputError, match=r"row 1 .* is a constant row, which has no correlation"):
        tileknn.search(rows, k=1, metric="correlation")
    found = tileknn.search(rows, k=2, metric="correlation", bad_rows="skip")
    assert found.status.tolist() == ["ok", "constant row", "constant row", "ok", "ok"]
    tileknn.fit(rows, k=1, metric="correlation", bad_rows="skip", output="model.zarr")
    assert set(tileknn.search("model.zarr", rows, k=3, metric="euclidean").indices.ravel()) == {0, 3, 4}


def test_cv_compares_cosine_and_correlation_on_the_rows_that_both_take():
    rows, labels = np.random.default_rng(0).normal(size=(60, 4)), np.arange(60) % 2
    rows[:3] = [[0], [1], [2]]
    options = {"label": labels, "k": 3, "scale": "none", "bad_rows": "skip"}
    found = tileknn.cross_validate(rows, metric=["cosine", "correlation"], **options)
    assert (found.status != "ok").sum() == 3 and set(found.status[:3]) == {"constant row"}


def test_outliers_under_correlation_are_the_oracles():
    rows = np.random.default_rng(0).normal(size=(80, 5))
    scores, _ = outlier_factors(rows, k=5, metric="correlation")
    assert np.array_equal(tileknn.outliers(rows, k=5, metric="correlation").score, scores)


def test_sparse_rows_too_wide_to_fill_are_refused_under_correlation():
    with pytest.raises(tileknn.InputError, match=r'metric="correlation" needs the rows of .* dense'):
        tileknn.search(csr_array(([1.0, 2], [0, 5], [0, 1, 2]), (2, 10**8)), k=1, metric="correlation")
