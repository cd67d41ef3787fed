from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.decomposition import PCA
from sklearn.feature_selection import VarianceThreshold
from sklearn.model_selection import LeaveOneOut, PredefinedSplit, cross_val_predict, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import tileknn
from tests.commands import blobs, chunks, cli, names, refusal, summary, write_blobs
from tileknn.errors import InputError
from tileknn.storage.limits import MAX_GROUPS_LEFT_OUT

SCALERS = {"none": [], "standard": [StandardScaler()], "minmax": [MinMaxScaler()]}
PEER_SCORINGS = {
    "macro_f1": "f1_macro",
    "rmse": "neg_root_mean_squared_error",
    "mae": "neg_mean_absolute_error",
}


@pytest.mark.parametrize("scoring", ["accuracy", "balanced_accuracy", "macro_f1", "rmse", "mae", "r2"])
def test_fold_scores_equal_a_scikit_learn_pipelines(scoring):
    rows, labels = blobs(160)
    regress = scoring in ("rmse", "mae", "r2")
    rows, y = rows * [1, 3, 0.2, 8], rows.sum(axis=1) if regress else labels
    grid = {"k": [1, 6], "metric": ["l1", "cosine"], "scale": list(SCALERS), "folds": 3}
    outcome = {"target": y} if regress else {"label": y, "ties": "lowest"}
    result = tileknn.cross_validate(rows, scoring=scoring, **grid, **outcome)
    split, kind = PredefinedSplit(result.fold), KNeighborsRegressor if regress else KNeighborsClassifier

    def peer(row):
        return make_pipeline(
            *SCALERS[row["scale"]], kind(row["k"], weights=row["weights"], metric=row["metric"])
        )

    assert len(result.summary["results"]) == 24
    for row in result.summary["results"]:
        expected = cross_val_score(peer(row), rows, y, cv=split, scoring=PEER_SCORINGS.get(scoring, scoring))
        expected *= -1 if scoring in ("rmse", "mae") else 1
        assert row["folds"] == pytest.approx(expected, rel=1e-9)
        assert (row["mean"], row["std"]) == pytest.approx((expected.mean(), expected.std()))
    means, best = [row["mean"] for row in result.summary["results"]], result.summary["best"]
    assert best["mean"] == (min if scoring in ("rmse", "mae") else max)(means)
    assert result.prediction == pytest.approx(cross_val_predict(peer(best), rows, y, cv=split))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"scale": "standard"}, [StandardScaler()]),
        ({"scale": "minmax"}, [MinMaxScaler()]),
        ({"pca": 2}, [PCA(2)]),
        (
            {"min_variance": 0.5, "scale": "standard", "pca": 3},
            [VarianceThreshold(0.5), StandardScaler(), PCA(3)],
        ),
    ],
)
def test_no_transform_sees_a_validation_row(options, steps):
    rows, labels = blobs(90, 5)
    rows[:, 0] *= 0.01
    rows[0, 0] = 1000  # Seen or not, this one value decides every statistic of its column.
    result = tileknn.cross_validate(rows, label=labels, k=3, weights="uniform", **options)
    for fold in range(5):
        inside = result.fold == fold
        transform = make_pipeline(*steps).fit(rows[~inside])
        peer = KNeighborsClassifier(3, algorithm="kd_tree").fit(
            transform.transform(rows[~inside]), labels[~inside]
        )
        assert result.distances[inside] == pytest.approx(
            peer.kneighbors(transform.transform(rows[inside]))[0]
        )


def test_folds_are_stratified_seeded_and_validate_each_row_once():
    labels = np.repeat([0, 1, 2], [70_001, 503, 17])
    rows = np.random.default_rng(0).random((len(labels), 2))
    folds = [tileknn.cross_validate(rows, label=labels, k=1, seed=seed) for seed in (0, 0, 1)]
    counts = pd.crosstab(labels, folds[0].fold).to_numpy()
    assert counts.shape == (3, 5) and np.ptp(counts, axis=1).max() <= 1 and np.ptp(counts.sum(axis=0)) <= 1
    assert folds[0].summary["scores"]["rows"] == len(labels)
    assert (folds[0].fold[folds[0].indices[:, 0]] != folds[0].fold).all()
    assert np.array_equal(folds[0].fold, folds[1].fold) and (folds[0].fold != folds[2].fold).mean() > 0.7


def test_leaking_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), 5)
    rows, labels = (
        rng.normal(size=(100, 8))[groups] + rng.normal(0, 1e-3, (500, 8)),
        rng.integers(0, 2, 100)[groups],
    )
    assert tileknn.cross_validate(rows, label=labels, k=1).summary["best"]["mean"] == 1
    result = tileknn.cross_validate(rows, label=labels, k=1, group=groups)
    assert 0.35 < result.summary["best"]["mean"] < 0.65
    assert not np.ptp(result.fold.reshape(100, 5), axis=1).any() and np.ptp(np.bincount(result.fold)) <= 5


def test_leave_one_out_is_by_position():
    rows, labels = blobs(40)
    result = tileknn.cross_validate(rows, label=labels, k=3, weights="distance", folds="loo")
    expected = cross_val_predict(KNeighborsClassifier(3, weights="distance"), rows, labels, cv=LeaveOneOut())
    assert (
        np.array_equal(result.prediction, expected)
        and result.summary["best"]["mean"] == (expected == labels).mean()
    )
    twins = tileknn.cross_validate([1, 1, 1, 7], label=[0, 1, 1, 1], k=1, folds="loo")
    assert twins.indices.ravel().tolist() == [1, 0, 0, 0]


def test_holdout_and_sample():
    rows, labels = blobs(1000)
    result = tileknn.cross_validate(rows, label=labels, holdout=0.25, sample=400)
    assert np.bincount(result.fold + 1).tolist() == [600, 100, 300]
    assert np.array_equal(result.status == "ok", result.fold == 0)
    assert (result.fold[result.indices[result.fold == 0]] == 1).all()
    assert len(result.summary["best"]["folds"]) == 1 and result.summary["best"]["standard_error"] > 0


def test_bad_rows_are_in_no_fold():
    rows, labels = blobs(60)
    rows[7, 1] = np.nan
    result = tileknn.cross_validate(rows, label=labels, scale="standard", bad_rows="skip")
    assert np.flatnonzero(result.fold < 0).tolist() == [7] and result.status[7] == "NaN or infinity"
    assert 7 not in result.indices


def test_stored_bytes_ignore_chunking_and_plan(here):
    rows, labels = blobs(900, 6)
    for name, shape, plan in (
        ("a", (900, 6), {}),
        ("b", (37, 4), {"workers": 3, "block_rows": 1, "span_rows": 250}),
    ):
        zarr.create_array(f"{name}.zarr", data=rows, chunks=shape)
        tileknn.cross_validate(
            f"{name}.zarr", label=labels, scale="standard", pca=3, output=f"cv-{name}.zarr", **plan
        )
    assert chunks("cv-a.zarr") == chunks("cv-b.zarr")


def test_default_grid_plateau_table_and_saved_model(here):
    write_blobs("rows.csv", 150)
    done = summary("cv rows.csv --label kind --save-model model.zarr")
    assert {(row["weights"], row["scale"]) for row in done["results"]} == {
        (w, s) for w in ("uniform", "distance") for s in ("none", "standard")
    }
    best = done["best"]
    near = [
        row["k"]
        for row in done["results"]
        if (row["weights"], row["scale"]) == (best["weights"], best["scale"])
        and row["mean"] >= best["mean"] - np.std(best["folds"], ddof=1) / 5**0.5
    ]
    assert done["within_one_standard_error"]["k"] == max(near)
    stored = summary("info model.zarr")["settings"]
    assert all(stored[name] == best[name] for name in ("k", "metric", "weights", "scale"))
    assert f"Best: -k {best['k']} " in cli("cv rows.csv --label kind --save-model model.zarr").stdout
    assert names() == ["model.zarr", "rows.csv"]
    for ks, is_shown in (("1,3", True), ("3", False)):
        printed = cli(f"cv rows.csv --label kind -k {ks} --report {ks}.html").stdout
        assert ("Largest k" in printed) == ("Largest k" in Path(f"{ks}.html").read_text("utf-8")) == is_shown


def _troubled(trouble):
    rows, labels = blobs(200)
    return {
        "none": (rows, labels, {"k": 5}),
        "edge of the grid": (rows, labels, {"k": [2, 25]}),
        "fewer rows than": (rows, np.append(labels[2:], [9, 9]), {}),
        "Identical rows": (np.vstack([rows, rows]), np.tile(labels, 2), {}),
        "dominates": (rows * [1, 1, 1000, 1], labels, {}),
        "imbalanced": (rows, np.arange(200) % 20 == 0, {}),
        "contrast": (np.random.default_rng(0).normal(size=(200, 500)), labels, {}),
    }[trouble]


@pytest.mark.parametrize(
    "trouble",
    ["edge of the grid", "fewer rows than", "Identical rows", "dominates", "imbalanced", "contrast"],
)
def test_warnings(trouble):
    rows, labels, options = _troubled(trouble)
    assert any(
        trouble in warning
        for warning in tileknn.cross_validate(rows, label=labels, **options).summary["warnings"]
    )


def test_roc_auc_needs_no_balance():
    rows, labels, _ = _troubled("imbalanced")
    found = tileknn.cross_validate(rows, label=labels, k=5, scoring="roc_auc")
    assert not any("imbalanced" in warning for warning in found.summary["warnings"])


def test_sound_data_gets_no_warning():
    rows, labels, options = _troubled("none")
    assert tileknn.cross_validate(rows, label=labels, **options).summary["warnings"] == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--folds loo --scale standard", "k folds"),
        ("--folds 30", "too few rows"),
        ("-k 17", "only 16 training rows"),
        ("--scoring rmse", "accuracy"),
        ("--time b --folds loo", "--time rules out"),
        ("--time b --group a", "--time and --group exclude each other"),
        ("--time b --folds 20", "too few different times"),
        ("--time b -k 6", "fewer --folds"),
        ("--time b --features a,b", "both the --time and a feature"),
        ("--scoring roc_auc --folds 20", "only one class"),
    ],
)
def test_refusals(here, options, expected):
    write_blobs("rows.csv", 20)
    assert expected in refusal(f"cv rows.csv --label kind {options}")


@pytest.mark.parametrize(
    ("groups", "message"), [(1, "only one group. Check"), (MAX_GROUPS_LEFT_OUT + 1, "groups. Use k folds")]
)
def test_one_group_at_a_time_needs_neither_too_few_nor_too_many(groups, message):
    rows, labels = blobs(2 * MAX_GROUPS_LEFT_OUT)
    with pytest.raises(InputError, match=message):
        tileknn.cross_validate(rows, label=labels, group=np.arange(len(rows)) % groups, folds="loo")
