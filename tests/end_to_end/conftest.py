import uuid
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tileknn
from tests.commands import chunks
from tests.end_to_end.deaths import plain_file_system, warm_s3_clients
from tests.end_to_end.servers import s3_server


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    for name, rows in (("train", 40_000), ("query", 1024)):
        tileknn.import_data(
            rng.integers(0, 4, (rows, 32), np.uint8),
            label=rng.integers(0, 5, rows),
            output=folder / f"{name}.zarr",
        )
    expected = tileknn.predict(folder / "train.zarr", folder / "query.zarr", output=folder / "expected.zarr")
    return folder, expected.summary["scores"]


@pytest.fixture
def job(inputs, here):
    """A job of thousands of short tasks, so that there is time to break it. Its paths are relative."""
    folder, scores = inputs
    for name in ("train.zarr", "query.zarr"):
        Path(name).symlink_to(folder / name)
    return SimpleNamespace(
        plain="predict train.zarr query.zarr -o out.zarr",
        line="predict train.zarr query.zarr -o out.zarr --block-rows 128 --span-rows 400",
        expected=chunks(folder / "expected.zarr"),
        scores=scores,
        receipts=lambda: _found(here, "receipts", ".done"),
        partials=lambda: _found(here, "partials", ".topk"),
    )


def _found(here, folder, suffix):
    try:
        return sorted(here.glob(f".out.*.tileknn/*/*/{folder}/*{suffix}"))
    except FileNotFoundError:  # Removed while being listed.
        return []


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with warm_s3_clients(), s3_server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture
def prefix(server):
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture
def place(kind, here, request):
    """An empty folder of the test's `kind`: on a disk, on a plain one that can do less, or on S3."""
    if kind == "s3":
        yield request.getfixturevalue("prefix")
        return
    (here / "out").mkdir()
    with plain_file_system() if kind == "plain" else nullcontext():
        yield str(here / "out")
