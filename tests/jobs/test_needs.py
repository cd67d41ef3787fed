"""What jobs need of memory and disk, in small: what they hold, what they write, and what they foresee."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tileknn
from tests.commands import blobs, chunks, refusal, summary
from tileknn.jobs.commands.cv import searches as validation
from tileknn.pipeline.validate import fold_scores

pytestmark = pytest.mark.usefixtures("here")


def most_allocated(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_frame_goes_to_the_workspace_of_an_output():
    frame = pd.DataFrame(np.random.default_rng(0).random((200_000, 100)))
    expected = tileknn.search(frame, frame[:5]).indices
    assert not any(Path().iterdir())
    allocated = most_allocated(lambda: tileknn.search(frame, frame[:5], output="out.zarr", memory="470MB"))
    assert allocated < frame.memory_usage().sum() / 2
    assert (tileknn.search(frame, frame[:5], output="out.zarr").indices == expected).all()


@pytest.mark.slow
def test_long_labels_are_not_held():
    labels = np.array([f"{row:x>4000}" for row in range(40_000)], object)
    frame = pd.DataFrame({"x": np.arange(40_000.0), "y": labels})
    for part in range(40):
        frame[1000 * part : 1000 * part + 1000].to_parquet(f"part-{part:02}.parquet")
    allocated = most_allocated(lambda: tileknn.import_data("part-*.parquet", label="y", output="rows.zarr"))
    assert allocated < 40_000 * 4000 / 2


def test_long_labels_keep_their_codes_through_an_append():
    first, second = [7, 8, 7], ["b" * 99, "7", "a" * 99, "b" * 99, "c"]
    tileknn.import_data(np.zeros((3, 1)), label=first, output="rows.zarr")
    for _ in range(2):
        rows = np.random.default_rng(_).random((5, 1))
        grown = tileknn.import_data(rows, label=second, output="rows.zarr", append=True)
    assert grown.classes.tolist() == ["7", "8", "b" * 99, "a" * 99, "c"]
    assert grown.classes[grown.label_code].tolist() == ["7", "8", "7", *second, *second]


@pytest.mark.parametrize("scoring", ["accuracy", "macro_f1"])
def test_rounds_never_show_in_a_validation(scoring, monkeypatch):
    values, labels = blobs(200, classes=7)
    options = {"k": [1, 5], "scale": ["none", "standard"], "scoring": scoring, "class_weight": "balanced"}
    together = tileknn.cross_validate(values, label=labels, output="together.zarr", **options)
    monkeypatch.setattr(validation, "_ROUND_BYTES", 1)
    monkeypatch.setattr(fold_scores, "_COUNTS_BYTES", 1)
    apart = tileknn.cross_validate(values, label=labels, output="apart.zarr", **options)
    assert apart.summary["results"] == together.summary["results"]
    assert chunks("apart.zarr") == chunks("together.zarr")


def test_a_parquet_footer_that_cannot_fit_is_refused_in_the_plan():
    np.save("rows.npy", np.zeros((20_000, 1)))
    np.save("labels.npy", np.arange(20_000))
    line = "predict rows.npy rows.npy --label labels.npy --proba --memory 1GB --dry-run -o"
    assert summary(f"{line} out.csv")["status"] == "planned"
    assert "The least that works" in refusal(f"{line} out.parquet")
