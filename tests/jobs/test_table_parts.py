"""A table written as a folder of Parquet parts."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import tileknn
from tests.commands import cli, contents, names, refusal, summary, write_blobs
from tests.jobs.sections import short_parts

SEARCH = "search rows.csv --label kind"


@pytest.fixture(autouse=True)
def rows(here):
    write_blobs("rows.csv", 40)
    with short_parts():
        yield


@pytest.mark.parametrize(
    "line",
    [
        "search rows.csv --label kind -k 3 --rows 5:38 --keep price",
        "predict rows.csv rows.csv --label kind --proba",
        pytest.param("cv rows.csv --label kind --folds 2", marks=pytest.mark.slow),
    ],
)
def test_the_parts_hold_the_table_of_a_single_file(line):
    cli(f"{line} -o out.zarr")
    cli(f"{line} -o job.parquet/ --workers 2")
    cli("export out.zarr -o one.parquet")
    cli("export out.zarr -o parts.parquet/ --workers 1")
    assert len(names("parts.parquet")) > 3 and contents("parts.parquet") == contents("job.parquet")
    assert pq.read_table("parts.parquet").equals(pq.read_table("one.parquet"))
    pd.testing.assert_frame_equal(pd.read_parquet("parts.parquet"), pd.read_parquet("one.parquet"))
    for name in ("parts.parquet", "parts.parquet/"):
        assert summary(f"info {name}") | {"path": ""} == summary("info one.parquet") | {"path": ""}
    assert summary(f"{line} -o parts.parquet/")["already_done"]
    assert summary("export out.zarr -o job.parquet/")["already_done"]
    assert not list(Path().glob(".*.tileknn"))


def test_a_result_reads_its_arrays_from_the_parts():
    expected = tileknn.search("rows.csv", label="kind")
    found = tileknn.search("rows.csv", label="kind", output="out.parquet/")
    assert np.array_equal(found.indices, expected.indices) and np.array_equal(
        found.distances, expected.distances
    )


def test_a_table_without_rows_has_its_columns():
    tileknn.search(np.eye(3), np.empty((0, 3)), k=1, output="out.parquet/")
    assert pq.read_table("out.parquet").column_names == ["id", "rank", "neighbor", "distance"]


@pytest.mark.parametrize("hidden", [None, ".notes", "_SUCCESS"])
def test_overwriting_leaves_none_of_the_old_parts(hidden):
    cli(f"{SEARCH} -k 4 -o out.parquet/")
    cli(f"{SEARCH} -k 1 -o expected.parquet/")
    for folder in ("out.parquet", "expected.parquet") if hidden else ():
        Path(folder, hidden).write_text("mine")
    assert "--overwrite" in refusal(f"{SEARCH} -k 1 -o out.parquet/")
    cli(f"{SEARCH} -k 1 -o out.parquet/ --overwrite")
    assert contents("out.parquet") == contents("expected.parquet")


@pytest.mark.parametrize("harm", [os.remove, lambda file: Path(file).write_text("other")])
def test_an_altered_folder_is_not_taken_for_finished(harm):
    cli(line := f"{SEARCH} -o out.parquet/")
    whole = contents("out.parquet")
    harm("out.parquet/part-00001.parquet")
    assert "--overwrite" in refusal(line)
    cli(f"{line} --overwrite")
    assert contents("out.parquet") == whole


def test_what_is_not_ours_is_never_replaced():
    cli(f"{SEARCH} -o added.parquet/")
    cli(f"{SEARCH} -o file.parquet")
    Path("theirs.parquet").mkdir()
    Path("theirs.parquet/part-00000.parquet").write_text("mine")
    Path("added.parquet/more.parquet").write_text("mine")
    before = contents(".")
    for output, message in {
        "theirs.parquet/": "did not write, so it is never replaced",
        "added.parquet/": "holds more.parquet",
        "added.parquet": "end the name with a slash",
        "file.parquet/": "is a file",
    }.items():
        assert message in refusal(f"{SEARCH} -o {output} --overwrite")
    assert contents(".") == before


def test_an_inbox_cannot_have_parts():
    Path("job.toml").write_text('train = "rows.csv"\nquery = "in/*.csv"\noutput = "out/{stem}.parquet/"\n')
    assert "folder of parts" in refusal("run job.toml")


def test_a_folder_that_lacks_a_part_is_never_read():
    cli(f"{SEARCH} -o out.parquet/")
    cli("import out.parquet/part-00000.parquet --features distance -o a.zarr")
    Path("out.parquet/part-00001.parquet").unlink()
    for line in (
        "info out.parquet",
        "info out.parquet --verify",
        "import out.parquet --features distance -o b.zarr",
        "import out.parquet --features distance --append -o a.zarr",
        "search out.parquet/part-*.parquet --features distance -o b.zarr",
    ):
        assert "it lacks part-00001.parquet" in refusal(line)
    assert summary("info out.parquet/part-00000.parquet --features distance --verify")["verified"]
    Path("out.parquet/_tileknn.json").unlink()
    assert summary("info out.parquet --features distance --verify")["verified"]


def test_a_folder_with_another_part_is_not_verified():
    cli(f"{SEARCH} -o out.parquet/")
    Path("out.parquet/part-00001.parquet").write_bytes(Path("out.parquet/part-00000.parquet").read_bytes())
    assert "a part was altered or added" in refusal("info out.parquet --verify")
