"""Transforms, saved models, drift and the honest unknown."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import xarray
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tileknn
from tests.commands import blobs, cli, refusal, summary, write_blobs


def test_a_moved_model_needs_no_options_and_searches_its_transformed_space(here):
    (rows, labels), queries = blobs(300, 6), blobs(40, 6, seed=1)[0]
    options = {
        "label": labels,
        "k": 7,
        "metric": "l1",
        "weights": "distance",
        "scale": "standard",
        "pca": 3,
        "class_weight": "balanced",
    }
    tileknn.fit(rows, output="first/model.zarr", **options)
    shutil.move("first/model.zarr", "moved.zarr")
    from_model, direct = tileknn.predict("moved.zarr", queries), tileknn.predict(rows, queries, **options)
    assert from_model.confidence.tobytes() == direct.confidence.tobytes()
    assert np.array_equal(
        tileknn.predict(tileknn.fit(rows, **options), queries).confidence, direct.confidence
    )
    peer = make_pipeline(StandardScaler(), PCA(3)).fit(rows)
    distances, indices = (
        NearestNeighbors(n_neighbors=2, p=1).fit(peer.transform(rows)).kneighbors(peer.transform(queries))
    )
    found = tileknn.search("moved.zarr", queries, k=2)
    assert np.array_equal(found.indices, indices) and found.distances == pytest.approx(distances)
    assert xarray.open_zarr("moved.zarr")["basis"].shape == (6, 3)
    assert "fit a new model" in refusal("search moved.zarr --scale minmax -o out.zarr")


@pytest.mark.parametrize("scale", ["standard", "minmax"])
def test_a_constant_column_scales_to_zero_and_magnitudes_do_not_matter(scale):
    rows = np.array([[0.1, 1], [0.1, 2], [0.1, 4]])
    expected = tileknn.search(rows[:, 1:], [[2.5]], k=3, scale=scale).distances
    for factor in (1, 2.0**-700, 2.0**700):
        found = tileknn.search(rows * factor, np.array([[99, 2.5]]) * factor, k=3, scale=scale)
        assert np.array_equal(found.distances, expected)


def test_a_changed_unit_is_named_and_gates_exit_3(here):
    write_blobs("train.csv", 300)
    write_blobs("same.csv", 100, seed=1)
    write_blobs("cents.csv", 100, seed=1, price=lambda dollars: dollars * 100)
    cli("fit train.csv --label kind -o model.zarr")
    assert (
        summary("predict model.zarr same.csv -o same.parquet --max-drift 0.5 --min-accuracy 0.5")["warnings"]
        == []
    )
    for train in ("model.zarr", "train.csv --label kind"):
        done = summary(f"predict {train} cents.csv -o out.csv --overwrite")
        assert done["drift"]["moved"] == ["price"] and "'price'" in done["warnings"][0]
    done = summary("predict model.zarr cents.csv -o gated.csv --max-drift 1", 3)
    assert (
        done["status"] == "gate_tripped" and done["drift"]["far_share"] == 1 and (here / "gated.csv").exists()
    )
    assert summary("predict model.zarr same.csv -o same.parquet --min-accuracy 0.99", 3)["already_done"]


@pytest.mark.parametrize("batch", [1, 5, 50, 3000])
def test_the_same_distribution_is_no_drift(batch):
    rng = np.random.default_rng(batch)

    def draw(rows):
        return np.hstack([rng.normal(size=(rows, 30)), rng.random((rows, 30)) < 0.01, np.zeros((rows, 1))])

    assert tileknn.search(tileknn.fit(draw(2000)), draw(batch)).summary["warnings"] == []


def test_a_class_that_training_never_saw_is_unknown_by_distance_though_its_vote_is_unanimous():
    rows, labels = blobs(400, classes=2)
    queries = [[50.0] * 4, [-1.0] * 4]
    by_vote = tileknn.predict(rows, queries, label=labels, min_confidence=0.9)
    assert by_vote.status.tolist() == ["ok", "ok"]
    by_distance = tileknn.predict(
        tileknn.fit(rows, label=labels, max_distance_quantile=0.99), queries, truth=[7, 0]
    )
    assert by_distance.status.tolist() == ["unknown: too far", "ok"]
    assert by_distance.prediction.tolist() == [-1, 0] and by_distance.summary["scores"]["rows"] == 1


def test_a_split_vote_gets_no_label():
    result = tileknn.predict([0, 1, 2], [0.4, 5], label=["a", "b", "b"], k=2, min_confidence=0.6)
    assert result.status.tolist() == ["unknown: split vote", "ok"] and result.prediction.tolist() == ["", "b"]


def test_a_model_outlives_the_options_that_it_was_made_with(here):
    rows, labels = blobs(60)
    expected = tileknn.predict(tileknn.fit(rows, label=labels, k=3, output="model.zarr"), rows).confidence
    metadata = json.loads(Path("model.zarr/zarr.json").read_text())
    manifest = metadata["attributes"]["tileknn"]
    manifest["settings"]["an_option_that_is_gone"] = 1
    del manifest["checksum"]
    manifest["checksum"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    Path("model.zarr/zarr.json").write_text(json.dumps(metadata))
    assert np.array_equal(tileknn.predict("model.zarr", rows).confidence, expected)
    assert tileknn.fit("model.zarr").store.manifest.model_settings.k == 3


def test_cross_validating_a_model_saves_the_best_setting_and_not_the_models_own(here):
    rows, labels = blobs(200)
    tileknn.fit(rows, label=labels, k=2, weights="softmax", output="model.zarr")
    best = tileknn.cross_validate("model.zarr", save_model="best.zarr").summary["best"]
    saved = summary("info best.zarr")["settings"]
    assert (saved["k"], saved["weights"]) == (best["k"], best["weights"])


def test_cv_of_a_model_saves_the_power_and_temperature_that_it_validated(here):
    rows, labels = blobs(60)
    tileknn.fit(rows, label=labels, metric="minkowski", p=4, weights="softmax", output="old.zarr")
    cli("cv old.zarr -p 3 --weights softmax --temperature 7 --save-model new.zarr")
    settings = summary("info new.zarr")["settings"]
    assert (settings["p"], settings["temperature"]) == (3, 7)
