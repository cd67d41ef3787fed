"""What jobs need of memory and disk, in small: what they hold, what they write, and what they foresee."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tileknn
from benchmarks.ceiling import DISK_FACTOR, folder_bytes
from tests.commands import blobs, chunks, refusal, summary
from tileknn.jobs.commands.cv import job as validation
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.search.schedule import Schedule
from tileknn.pipeline.validate import fold_scores
from tileknn.storage.workspace.output import Claim

pytestmark = pytest.mark.usefixtures("here")


def most_allocated(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "line",
    [
        "search rows.npy few.npy -k 200 --span-rows 500 --block-rows 128 --workers 2 -o out/near.zarr",
        "search rows.parquet --id name --drop kind -k 5 -o out/near.csv",
        "search rows.npy -k 20 -o out/near.parquet",
        "predict rows.parquet rows.parquet --id name --label kind --proba -o out/kinds.csv",
        "cv rows.parquet --drop name --label kind -k 20 --pca 2 -o out/cv.zarr --save-model out/model.zarr",
        "cv rows.parquet --label name --drop kind -k 1 --folds 2 --scale none -o out/cv.csv",
        "fit rows.parquet --id name --label kind -o out/model.zarr",
        "import rows.parquet --label name --drop kind -o out/rows.zarr",
        "search few.npy -o out/old.csv --overwrite",
    ],
)
def test_the_disk_is_as_planned(line, monkeypatch):
    values, labels = blobs(4000, classes=30)
    np.save("rows.npy", values)
    np.save("few.npy", values[:500])
    names = [f"{row:x>100}" for row in range(4000)]
    pd.DataFrame(values, columns=list("abcd")).assign(name=names, kind=labels).to_parquet("rows.parquet")
    Path("out").mkdir()
    if "--overwrite" in line:
        Path("out/old.csv").write_bytes(bytes(10**6))
    planned, seen = summary(f"{line} --dry-run")["plan"]["bytes_to_write"], []

    def looking(action):
        return lambda *given, **named: seen.append(folder_bytes("out")) or action(*given, **named)

    monkeypatch.setattr(Schedule, "note", looking(Schedule.note))
    monkeypatch.setattr(Threads, "leave", looking(Threads.leave))
    monkeypatch.setattr(Claim, "clear", looking(Claim.clear))
    summary(line)
    assert planned / 2 <= max(seen) <= DISK_FACTOR * planned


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
