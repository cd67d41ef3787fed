"""A dataset takes in each file once."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import cli, contents, refusal, summary, write_blobs, write_table
from tileknn.storage.store import repeats

pytestmark = pytest.mark.usefixtures("here")
APPEND = "import lab/*.csv --append -o data.zarr"


@pytest.fixture
def dataset(here):
    write_blobs("lab/0.csv", 1000)
    cli("import lab/*.csv --label kind -o data.zarr")


@pytest.mark.parametrize("line", [APPEND, "run job.toml"])
def test_a_glob_appends_each_file_once(dataset, line):
    job = 'command = "import"\nsource = "lab/*.csv"\nappend = true\noutput = "data.zarr"\n'
    Path("job.toml").write_text(job)
    for night, name in enumerate("bca", 1):
        write_blobs(f"lab/{name}.csv", 100, night)
        assert summary(line)["warnings"] == [] and summary("info data.zarr")["rows"] == 1000 + 100 * night
    before = contents("data.zarr")
    shutil.copy("lab/a.csv", "lab/copy.csv")
    Path("lab/b.csv").rename("lab/renamed.csv")
    assert summary(line)["warnings"] == []
    for file in Path("lab").iterdir():
        file.unlink()
    assert "Nothing is new" in cli(line).stdout and contents("data.zarr") == before
    Path("job.toml").write_text(job + "min_files = 2")
    for seeds, code in (([4], 3), ([5, 6], 0)):
        for seed in seeds:
            write_blobs(f"lab/{seed}.csv", 5, seed)
        cli("run job.toml", code)
    assert "does not exist" in refusal(APPEND.replace("lab", "lob"))


def test_a_changed_file_is_never_doubled_in_silence(dataset):
    before, rows = contents("data.zarr"), Path("lab/0.csv").read_text()
    Path("lab/0.csv").write_text(rows + "1,2,3,x\n")
    assert "repeats at least 1,000" in refusal(APPEND) and contents("data.zarr") == before
    write_blobs("lab/0.csv", 10, seed=1)
    done = summary(APPEND)
    assert done["appended"] == 10 and "has changed" in done["warnings"][0]
    Path("lab").rename("moved")
    Path("moved/0.csv").write_text(Path("moved/0.csv").read_text() + "1,2,3,x\n")
    assert "at least 10 rows" in summary(APPEND.replace("lab", "moved"))["warnings"][0]


def test_arrays_of_one_file_and_files_of_labels():
    np.savez("both.npz", first=np.eye(3), second=2 * np.eye(3))
    cli("import both.npz/first -o arrays.zarr")
    assert summary("import both.npz/first both.npz/second --append -o arrays.zarr")["appended"] == 3
    for night in (1, 2):
        np.save(f"x{night}.npy", night * np.eye(3))
    np.save("y.npy", np.arange(3))
    cli("import x1.npy --label y.npy -o data.zarr")
    lines = (f"import x{night}.npy --label y.npy --append -o data.zarr" for night in (2, 1, 2))
    assert [summary(line)["appended"] for line in lines] == [3, 0, 0]


@pytest.mark.parametrize("ids", [[1, 2, 3, 4], list("abcd")])
def test_ids_that_are_already_there_are_named(ids):
    write_table("lab/0.csv", name=ids[:3], x=[1, 2, 3])
    cli("import lab/0.csv --id name -o data.zarr")
    write_table("lab/1.csv", name=ids[1:], x=[4, 5, 6])
    (warning,) = summary(APPEND)["warnings"]
    assert warning.startswith("2 ids of") and f"'{ids[1]}', '{ids[2]}'" in warning


VALUES = st.lists(st.integers(0, 5), max_size=12)


@given(VALUES, VALUES)
def test_repeats_equal_the_naive_ones(earlier, new):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryFile() as file:
        patch.setattr(repeats, "_END_ROWS", 4)
        keys = repeats.RowKeys([repeats.row_keys(np.array(earlier, np.uint8).reshape(-1, 1))], file)
        overlap = keys.overlap([repeats.row_keys(np.array(new[:4], float).reshape(-1, 1))])
    is_whole = len(new) > 1 and bytes(new[:4]) in bytes(earlier)
    assert overlap == (sum(name in earlier for name in new[:4]), is_whole)


def test_shards_that_share_their_labels_are_not_doubled_when_the_oldest_is_gone():
    def save(day):
        np.save(f"x{day}.npy", np.random.default_rng(day).random((20, 3)))
        np.save(f"y{day}.npy", np.arange(20) % 2)

    list(map(save, range(3)))
    cli(line := "import x*.npy --label y*.npy -o data.zarr")
    save(3)
    for name in ("x0.npy", "y0.npy"):
        Path(name).unlink()
    assert "repeats at least 40 of the rows" in refusal(f"{line} --append")
