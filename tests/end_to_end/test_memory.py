"""`--memory` is a ceiling on the peak that the kernel reports."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

from benchmarks.ceiling import save_rows, validation
from benchmarks.process import tileknn
from tests.commands import refusal

pytestmark = pytest.mark.usefixtures("here")


def within_the_least(line):
    """Run under the least ceiling that the refusal names. Returns that ceiling."""
    ceiling = int(re.search(r"--memory (\d+)MB", refusal(f"{line} --memory 1MB"))[1]) * 10**6
    assert tileknn(*line.split(), "--memory", ceiling).peak <= ceiling
    return ceiling


def write_rows(path, rows, width):
    values = np.lib.format.open_memmap(path, "w+", np.float32, (rows, width))
    for start in range(0, rows, 2**15):
        values[start : start + 2**15] = np.random.default_rng(start).random(
            (min(2**15, rows - start), width), np.float32
        )
    return values


def test_features_larger_than_the_ceiling():
    size = write_rows("large.npy", 600_000, 256).nbytes
    write_rows("small.npy", 100, 256)
    np.save("labels.npy", np.arange(600_000) % 7)
    assert within_the_least("import large.npy --label labels.npy -o large.zarr") < size
    assert within_the_least("predict large.zarr small.npy --scale standard -o few.csv") < size
    assert within_the_least("search small.npy large.zarr --metric cosine -o many.zarr") < size


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "width"), [(40_000, 128), (1000, 4096)])
def test_learning_weights_from_the_largest_samples(rows, width):
    np.save("targets.npy", write_rows("rows.npy", rows, width)[:, 0])
    write_rows("query.npy", 10, width)
    within_the_least("predict rows.npy query.npy --target targets.npy --column-weights auto -o out.csv")


@pytest.mark.slow
def test_a_result_larger_than_the_ceiling():
    write_rows("train.npy", 500, 4)
    write_rows("query.npy", 200_000, 4)
    assert within_the_least("search train.npy query.npy -k 200 -o out.zarr") < 200_000 * 200 * 16
    within_the_least("export out.zarr -o out.parquet")


@pytest.mark.slow
def test_a_store_in_tall_column_chunks():
    values = write_rows("rows.npy", 600_000, 256)
    array = zarr.create_array(
        "tall.zarr", shape=values.shape, dtype=values.dtype, chunks=(600_000, 4), compressors=None
    )
    array[...] = values
    np.save("query.npy", values[[5, 599_999]])
    assert (
        tileknn("search", "tall.zarr", "query.npy", "-k", 1, "-o", "out.zarr", "--memory", "600MB").peak
        <= 6e8
    )
    assert zarr.open_array("out.zarr/indices", mode="r")[:, 0].tolist() == [5, 599_999]


@pytest.mark.slow
def test_very_many_equal_rows():
    np.save("rows.npy", np.ones((4000, 4), np.float32))
    within_the_least("search rows.npy --radius 0 -o out.zarr")


@pytest.mark.parametrize(
    ("line", "width"),
    [('{"v":[%s]}\n', 200_000), ("%s\n", 100_000)],
)
@pytest.mark.slow
def test_wide_lines_are_refused_at_once_with_a_ceiling_that_works(line, width):
    Path("rows").mkdir()
    for name in "ab":
        rows = np.random.default_rng(0).random((2, width)).round(6).tolist()
        Path(f"rows/{name}.txt").write_text("".join(line % ",".join(map(str, row)) for row in rows))
    within_the_least("import rows -o out.zarr")


@pytest.mark.slow
def test_what_is_only_read_whole_is_refused_with_a_ceiling_that_works():
    rows = pd.DataFrame(np.random.default_rng(0).random((400_000, 20))).add_prefix("c")
    rows.to_feather("rows.arrow", chunksize=len(rows), compression="uncompressed")
    assert "smaller batches" in refusal("import rows.arrow -o out.zarr --memory 1MB")
    within_the_least("import rows.arrow -o out.zarr")


def test_long_ids():
    ids = [f"{row:02000}" for row in range(30_000)]
    pd.DataFrame({"id": ids, "x": np.arange(30_000.0)}).to_parquet("rows.parquet")
    assert (
        tileknn(
            *[
                "search",
                "rows.parquet",
                "--id",
                "id",
                "-k",
                "20",
                "--rows",
                ":10000",
                "-o",
                "out.parquet",
                "--memory",
                "500MB",
            ]
        ).peak
        <= 5e8
    )


def test_many_folds_of_many_classes(here):
    options = "--folds 30 --scale none --scoring macro_f1 --class-weight balanced --sample 3000"
    assert validation(30_000, 2, 30_000, options, 1)(here, 1).is_kept


def test_classes_that_need_more_are_refused_before_the_search(here):
    save_rows(here, "rows", 200_000, 1, classes=200_000)
    message = refusal("cv rows.npy --label rows-labels.npy --memory 470MB -o out.zarr")
    assert int(re.search(r"--memory (\d+)MB", message)[1]) > 500
