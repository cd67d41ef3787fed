"""Bad input exits 2 with one message, and nothing is lost or left behind."""

import re
from pathlib import Path

import numpy as np
import pytest
import zarr

import tileknn
from tests.commands import cli, contents, names, refusal, summary


@pytest.fixture(autouse=True)
def files(here):
    arrays = {
        "x": np.eye(6, 2) + 1,
        "y": np.arange(6),
        "short": np.arange(4),
        "wide": np.ones((2, 3)),
        "empty": np.ones((0, 2)),
        "nan": [[0, 1], [1, np.nan]],
        "inf": [[np.inf, 1]],
        "zero": [[0, 0]],
        "huge": [[1, 1e200]],
        "beyond": [[1, 2**53 + 1]],
    }
    for name, values in arrays.items():
        np.save(f"{name}.npy", values)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    for name in ("nan", "beyond"):
        zarr.create_array(f"{name}.zarr", data=np.array(arrays[name]))
    zarr.create_array("lost.zarr", data=np.array([5, 6, 1, 2]), chunks=(2,))
    Path("lost.zarr/c/0").unlink()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("search x.npy nan.npy", r"nan.npy, row 1, column 1: NaN.*--bad-rows skip"),
        ("search x.npy nan.zarr", r"nan.zarr, row 1.*column 1.*--bad-rows skip"),
        ("search nan.zarr x.npy -k 1", r"nan.zarr, row 1.*column 1"),
        ("search x.npy inf.npy", r"row 0, column 0: NaN or infinity"),
        ("search x.npy zero.npy --metric cosine", r"row 0.*zero vector"),
        ("search x.npy huge.npy", r"column 1.*overflow"),
        ("search x.npy beyond.zarr", r"2\^53"),
        ("search empty.npy x.npy", r"empty.npy has no usable rows"),
        ("import empty.npy", r"no rows"),
        ("search x.npy wide.npy", r"has 3 features, but .* have 2"),
        ("predict x.npy x.npy --label short.npy", r"6 rows.*4 values"),
        ("predict x.npy x.npy", r"--label X.*--target X"),
        ("predict x.npy x.npy --label y.npy --target y.npy", r"exclude each other"),
        ("predict x.npy x.npy --target y.npy --proba", r"--proba applies to classes"),
        ("search x.npy x.npy -k 7", r"k is 7.*6 usable rows"),
        ("search x.npy -k 6", r"only 5 others"),
        ("search x.npy -k 0", r"-k is '0'"),
        ("search x.npy -k 1,3", r"one value for -k"),
        ("search x.npy --metric canberra", r"one of euclidean"),
        ("search x.npy --metric minkowski -p 0.5", r"at least 1"),
        ("search x.npy -p 3", r"without --metric minkowski"),
        ("search x.npy --pca 3", r"only 2 features"),
        ("search x.npy --memory lots", r"a size"),
        ("search x.npy --cluster sched.json", r"scheduler file"),
        ("search cut.npy", r"cut.npy"),
        ("search xx.zarr", r"xx.zarr does not exist"),
        ("search lost.zarr -k 1", r"c/0.*--missing-chunks fill"),
    ],
)
def test_bad_input(line, expected):
    before = contents("."), names()
    assert re.search(expected, refusal(f"{line} -o out.zarr"))
    assert (contents("."), names()) == before


def test_missing_chunks_are_filled_only_on_request():
    assert tileknn.search("lost.zarr", [0], k=2, missing_chunks="fill").distances.tolist() == [[0, 0]]


def test_a_ceiling_too_small_names_the_least_that_works():
    least = int(re.search(r"--memory (\d+)MB", refusal("search x.npy -o out.zarr --memory 10MB"))[1])
    assert f"{least}MB." in refusal(f"search x.npy -o out.zarr --memory {least - 1}MB")
    cli(f"search x.npy -o out.zarr --memory {least}MB")


def test_a_chunk_too_large_for_the_ceiling_names_the_least_that_works():
    zarr.create_array("tall.zarr", shape=(10**6, 100), chunks=(10**6, 100), dtype="float32")
    line = "search tall.zarr --dry-run --memory"
    least = re.search(r"--memory (\d+MB)", refusal(f"{line} 600MB"))[1]
    cli(f"{line} {least}")


def test_inputs_and_others_folders_are_never_overwritten(here):
    cli("import x.npy -o data.zarr")
    (here / "link.zarr").symlink_to("data.zarr")
    (here / "notes.zarr").mkdir()
    (here / "notes.zarr/thesis.txt").write_text("years of work")
    before = contents(here)
    for output in ("data.zarr", "link.zarr", "data.zarr/inner.zarr"):
        assert "alter the" in refusal(f"search data.zarr -o {output} --overwrite")
    for output in ("notes.zarr", "nan.zarr"):
        assert "did not write" in refusal(f"search data.zarr -o {output} --overwrite")
    for output in ("out.xlsx", "out.csv --report page.zarr"):
        assert "must end in" in refusal(f"search data.zarr -o {output}")
    assert contents(here) == before


def test_python_keywords_are_checked():
    with pytest.raises(tileknn.InputError, match="Did you mean 'metric'"):
        tileknn.search("x.npy", metirc="cosine")
    with pytest.raises(ValueError, match="folds= does not apply to search"):
        tileknn.search("x.npy", folds=3)


def test_json_reports_an_error_too():
    assert "does not exist" in summary("info nowhere.zarr", 2)["error"]
