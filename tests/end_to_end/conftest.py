from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tileknn
from tests.commands import chunks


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
        return sorted(here.glob(f".out.*.tileknn/*/{folder}/*{suffix}"))
    except FileNotFoundError:  # Removed while being listed.
        return []
