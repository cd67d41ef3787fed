"""When cells are chosen, and what a plan says of them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tileknn
from benchmarks.ceiling import DISK_FACTOR, folder_bytes
from tests.cells import force_cells
from tests.commands import cli, summary
from tests.oracle import nearest
from tileknn.pipeline.cells.forecast import Forecast
from tileknn.pipeline.engine.executor import Threads
from tileknn.pipeline.planner import Planner
from tileknn.storage.rows import ranges
from tileknn.storage.store.chunks import ChunkedRows
from tileknn.storage.store.model import CELL_PREFIX

pytestmark = pytest.mark.usefixtures("here")


def clustered(rows, features, clusters):
    random = np.random.default_rng(0)
    centers = 4 * random.standard_normal((clusters, features), np.float32)
    return centers[random.integers(0, clusters, rows)] + random.standard_normal((rows, features), np.float32)


def planned_cells(line):
    return summary(f"{line} --dry-run")["plan"].get("cells")


def test_a_sample_decides():
    np.save("clusters.npy", clustered(400_000, 40, 30))
    np.save("one.npy", clustered(400_000, 40, 1))
    np.save("few.npy", clustered(100, 40, 30))
    for command in ("search", "fit -o model.zarr", "search --scale standard --metric cosine"):
        assert 0.85 < planned_cells(f"{command} clusters.npy")["skipped"] < 0.99
        assert planned_cells(f"{command} one.npy") is None
    assert planned_cells("search clusters.npy few.npy") is None
    assert "cells are expected to skip 9" in cli("search clusters.npy --dry-run").stdout


def test_rows_in_memory_are_not_copied_beyond_the_ceiling():
    rows = clustered(400_000, 40, 30)
    assert "cells" in tileknn.search(rows, dry_run=True, memory="2GB").summary["plan"]
    assert "cells" not in tileknn.search(rows, dry_run=True, memory="600MB").summary["plan"]
    assert "cells" in tileknn.search(rows, dry_run=True, memory="600MB", output="near.zarr").summary["plan"]


def test_a_batch_reads_only_the_cells_of_a_model_that_are_near_it(monkeypatch):
    rows = np.random.default_rng(1).random((300_000, 3))
    np.save("rows.npy", rows)
    np.save("batch.npy", batch := rows[:20] + 1e-3)
    planned, fitted = (
        planned_cells("fit rows.npy -o model.zarr"),
        summary("fit rows.npy -o model.zarr")["cells"],
    )
    assert (
        planned["bytes"]
        == fitted["bytes"]
        == pytest.approx(folder_bytes("model.zarr") - rows.nbytes, rel=0.5)
    )
    assert planned_cells("search model.zarr batch.npy")["skipped"] > 0.95
    read, read_runs, read_whole = [], ChunkedRows.read_runs, ChunkedRows.read
    monkeypatch.setattr(ChunkedRows, "read_runs", lambda *given: read.append(read_runs(*given)) or read[-1])
    monkeypatch.setattr(ChunkedRows, "read", lambda *given: read.append(read_whole(*given)) or read[-1])
    found = tileknn.search("model.zarr", batch)
    assert sum(part.nbytes for part in read) < rows.nbytes / 3 and found.summary["cells"]["skipped"] > 0.99
    distances, indices = nearest(rows, batch, 5, "euclidean")
    assert np.array_equal(found.indices, indices) and np.array_equal(found.distances, distances)


@pytest.fixture
def table(here):
    rows = pd.DataFrame(np.random.default_rng(2).random((6000, 3)), columns=list("abc"))
    rows.assign(name=[f"{row:x>20}" for row in range(6000)], kind=np.arange(6000) % 3).to_parquet(
        "rows.parquet"
    )


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    "line",
    [
        "search rows.parquet --id name --drop kind",
        "predict rows.parquet rows.parquet --id name --label kind",
        "cv rows.parquet --id name --label kind -k 10 --weights uniform --scale none --folds 2",
        "cv rows.parquet --drop name --label kind -k 1 --scale none --sample 300 --save-model out/model.zarr",
    ],
)
def test_the_disk_is_as_planned(line, monkeypatch):
    force_cells(monkeypatch.setattr, piece_bytes=2**18, most_slices=64)
    monkeypatch.setattr("tileknn.pipeline.planner.FEWEST_MODEL_ROWS", 0)
    Path("out").mkdir()
    planned, seen, leave = summary(f"{line} -o out/a.zarr --dry-run")["plan"], [], Threads.leave
    monkeypatch.setattr(Threads, "leave", lambda *given: seen.append(folder_bytes("out")) or leave(*given))
    assert summary(f"{line} -o out/a.zarr")["cells"]["bytes"] == pytest.approx(
        planned["cells"]["bytes"], rel=0.1
    )
    assert planned["bytes_to_write"] / 2 <= max(seen) <= DISK_FACTOR * planned["bytes_to_write"]


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    "line", ["search rows.parquet --drop kind", "cv rows.parquet --label kind --scale none -k 3"]
)
def test_each_id_is_read_for_the_neighbors_once(line, monkeypatch):
    monkeypatch.setattr("tileknn.storage.workspace.folder.chunk_rows_for", lambda *_: 8)
    force_cells(monkeypatch.setattr, piece_bytes=2**16, most_slices=64)
    rows_read, read = [], ChunkedRows.read

    def counting(array, start, stop):
        if array.location.name == "id" and array.location.parent.name == "train":
            rows_read.append(array.chunk_rows * len(ranges(start, stop, array.chunk_rows)))
        return read(array, start, stop)

    monkeypatch.setattr(ChunkedRows, "read", counting)
    cli(f"{line} --id name -o out.zarr")
    # Once more as the queries' own, by each of five folds.
    assert 6000 <= sum(rows_read) <= 6000 * (2.1 if "search" in line else 6.1)


@pytest.mark.usefixtures("table")
def test_the_labels_behind_predictions_are_read_once(monkeypatch):
    line = "predict rows.parquet rows.parquet --id name --label kind --weights distance --rows 9:"
    cli(f"{line} -o plain.zarr --neighbors plain.csv")
    force_cells(monkeypatch.setattr, piece_bytes=2**16, most_slices=64)
    rows_read, read = [], ChunkedRows.read

    def counting(array, start, stop):
        if array.location.name == "label_code" and array.location.parent.name == "train":
            rows_read.append(stop - start)
        return read(array, start, stop)

    monkeypatch.setattr(ChunkedRows, "read", counting)
    cli(f"{line} -o alone.zarr")
    alone = sum(rows_read)
    cli(f"{line} -o joined.zarr --neighbors joined.csv")
    assert sum(rows_read) - 2 * alone == 6000
    assert Path("joined.csv").read_bytes() == Path("plain.csv").read_bytes()


@pytest.mark.parametrize(
    ("width", "share", "is_kept"), [(16, 0.2, True), (784, 0.2, False), (784, 0.01, True)]
)
def test_a_model_keeps_only_cells_that_beat_a_projection(width, share, is_kept, monkeypatch):
    monkeypatch.setattr("tileknn.pipeline.planner.FEWEST_MODEL_ROWS", 0)
    monkeypatch.setattr("tileknn.pipeline.planner.cell_counts", lambda *_: {"centers": 8})
    monkeypatch.setattr(Planner, "_trial", lambda *_: [Forecast("centers", 8, share, 10.0)])
    tileknn.fit(np.random.default_rng(0).random((400, width), np.float32), output="model.zarr")
    assert any(name.startswith(CELL_PREFIX) for name in summary("info model.zarr")["arrays"]) == is_kept
