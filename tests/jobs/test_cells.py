"""Cells change the time of a job, and not a byte of its output."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tileknn
from tests.cells import force_cells
from tests.commands import cli, contents, refusal, summary
from tests.oracle import nearest
from tileknn.pipeline.cells import arranging
from tileknn.pipeline.search.sink import Sink
from tileknn.storage.store.chunks import ChunkedRows


@pytest.fixture
def tables(here):
    """With ties, copies, text ids, a category, gaps and zero rows."""
    random = np.random.default_rng(0)
    for name, rows in (("train", 1500), ("query", 400)):
        table = pd.DataFrame(np.rint(4 * random.standard_normal((rows, 3))) / 2, columns=list("abc"))
        table = table.assign(name=[f"{name}-é{n}" for n in range(rows)], y=random.choice(list("pqr"), rows))
        table = table.assign(t=random.standard_normal(rows), g=random.integers(0, 40, rows))
        table = table.assign(color=random.choice(["red", "blue"], rows))
        table.loc[::97, "a"] = np.nan
        table.to_parquet(f"{name}.parquet")


COMMON = "--id name --bad-rows skip"
JOBS = [
    f"search train.parquet {COMMON} --features a,b,c -k 4",
    f"search train.parquet {COMMON} --features a,b,c --rows 100:900 --metric cosine",
    f"search train.parquet query.parquet {COMMON} --features a,b,c --span-rows 400 --block-rows 64",
    f"predict train.parquet query.parquet {COMMON} --features a,b,color --label y --proba --impute median",
    f"predict train.parquet query.parquet {COMMON} --target t --pca 2 --max-distance-quantile 0.9",
    f"cv train.parquet {COMMON} --features a,b,c --label y --group g --folds 2 -k 1,5 --scale none,standard",
    f"cv train.parquet {COMMON} --features a,b,c --target t --folds loo -k 3",
]


@pytest.mark.parametrize("job", JOBS)
def test_a_job_writes_the_same_bytes_with_cells(tables, monkeypatch, job):
    assert "cells" not in summary(f"{job} -o plain.zarr")
    for kind, arranged_queries in (("boxes", True), ("centers", False)):
        force_cells(monkeypatch.setattr, kind, arranged_queries=arranged_queries, piece_bytes=2**15)
        assert summary(f"{job} -o {kind}.zarr")["cells"]["count"] > 1
        assert contents(f"{kind}.zarr") == contents("plain.zarr")


@pytest.mark.parametrize("dtype", ["u1", "?", "f2", "f4", "i8"])
@pytest.mark.parametrize("arranged_queries", [True, False])
def test_rows_in_memory_are_arranged_in_memory(monkeypatch, dtype, arranged_queries):
    force_cells(monkeypatch.setattr, arranged_queries=arranged_queries)
    monkeypatch.setattr(ChunkedRows, "write", None)
    rows = np.random.default_rng(1).integers(0, 2 if dtype == "?" else 9, (700, 5)).astype(dtype)
    found = tileknn.search(rows, rows[:300], k=3, metric="manhattan")
    assert found.summary["cells"]["count"] > 1
    distances, indices = nearest(rows, rows[:300], 3, "manhattan")
    assert np.array_equal(found.indices, indices) and np.array_equal(found.distances, distances)


def test_too_few_usable_rows_end_as_without_cells(here, monkeypatch):
    rows = np.random.default_rng(2).random((50, 2))
    np.save("few.npy", np.where(np.arange(50)[:, None] < 3, rows, np.nan))
    np.save("none.npy", rows * np.nan)
    np.save("rows.npy", rows)
    lines = [f"search {name}.npy rows.npy -k 4 --bad-rows skip" for name in ("few", "none")]
    expected = list(map(refusal, lines))
    force_cells(monkeypatch.setattr)
    assert list(map(refusal, lines)) == expected


@pytest.mark.parametrize("kind", ["boxes", "centers"])
def test_a_model_keeps_its_cells_and_answers_as_one_without(tables, monkeypatch, kind):
    fit = f"fit train.parquet {COMMON} --features a,b,color --label y"
    questions = [
        "query.parquet --bad-rows skip",
        "query.parquet --bad-rows skip -k 200",
        "--metric manhattan -k 2",
    ]

    def answers_of(model):
        for number, question in enumerate(questions):
            command = "predict" if "query" in question else "search"
            used = "cells" in summary(f"{command} {model} {question} -o {model}{number}.csv")
            yield used, Path(f"{model}{number}.csv").read_bytes()

    cli(f"{fit} -o plain.zarr")
    with monkeypatch.context() as forced:
        force_cells(forced.setattr, kind)
        assert summary(f"{fit} -o arranged.zarr")["cells"]["bytes"] > 0
        cli(f"{fit} -o again.zarr --workers 1 --memory 500MB")
    assert contents("again.zarr") == contents("arranged.zarr")
    monkeypatch.setattr(arranging, "arrange", None)
    (used, arranged), (_, plain) = (
        zip(*answers_of(name), strict=True) for name in ("arranged.zarr", "plain.zarr")
    )
    assert arranged == plain and used == (True, True, False)
    stored = xr.open_zarr("arranged.zarr", consolidated=False).load()
    assert sorted(stored["cell_origins"].values[:, 0]) == np.flatnonzero(stored["status_code"] == 0).tolist()
    assert np.array_equal(
        stored["typical_distance"], xr.open_zarr("plain.zarr", consolidated=False)["typical_distance"]
    )


@pytest.mark.parametrize("array", ["cell_rows", "cell_origins"])
@pytest.mark.parametrize("damage", ["flipped", "zeroed", "cut", "missing"])
def test_damage_to_a_models_cells_is_an_error(here, monkeypatch, array, damage):
    np.save("rows.npy", np.random.default_rng(3).random((600, 2)))
    with monkeypatch.context() as forced:
        force_cells(forced.setattr)
        cli("fit rows.npy -o model.zarr")
    chunk = Path(f"model.zarr/{array}/c.1.0")
    content = chunk.read_bytes()
    changed = {
        "flipped": bytes([content[0] ^ 1]) + content[1:],
        "zeroed": bytes(len(content)),
        "cut": content[:99],
    }
    chunk.unlink() if damage == "missing" else chunk.write_bytes(changed[damage])
    assert "estore it from a copy" in refusal("search model.zarr rows.npy -o near.zarr")


def test_damaged_checkpoints_are_made_anew_and_whole_ones_are_kept(tables, monkeypatch):
    job = f"{JOBS[2]} --workers 1"
    cli(f"{job} -o plain.zarr")
    force_cells(monkeypatch.setattr)

    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupted(name):
        with monkeypatch.context() as stopping:
            stopping.setattr(Sink, "write_block", interrupt)
            cli(f"{job} -o {name}", 130)
        return [file for file in Path().glob(f".{name}*/**/routes/**/*") if file.is_file()]

    files = interrupted("damaged.zarr")
    assert {".piece", ".done", ".0"} <= {file.suffix for file in files}
    for number, file in enumerate(files[::2]):
        file.unlink() if number % 3 == 0 else file.write_bytes(bytes(file.stat().st_size // (number % 3)))
    cli(f"{job} -o damaged.zarr --memory 600MB")
    interrupted("whole.zarr")
    monkeypatch.setattr(arranging.RowSource, "read", None)
    blocks = summary(f"{job} -o whole.zarr")["blocks"]
    assert blocks["reused"] == blocks["total"]
    assert contents("damaged.zarr") == contents("whole.zarr") == contents("plain.zarr")
