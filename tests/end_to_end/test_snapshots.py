"""A job answers from one version of its inputs, and knows them again by their content."""

import io
import os
import shutil
import subprocess
import tarfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
import scipy.sparse
import zarr

import tileknn
from tests.commands import names, process, refusal, summary
from tests.end_to_end.deaths import small_chunks
from tests.oracle import nearest
from tileknn.errors import InputChangedError
from tileknn.jobs.inputs import input as inputs
from tileknn.storage.snapshot import files
from tileknn.storage.snapshot.checked_rows import CheckedRows
from tileknn.storage.store.chunks import ChunkAppender, ChunkedRows
from tileknn.storage.store.group import PinnedRows

pytestmark = pytest.mark.usefixtures("here")

ROWS, OTHER, QUERIES = (
    np.random.default_rng(seed).normal(size=(size, 3)) for seed, size in enumerate([40, 40, 6])
)
SLOWLY = {"k": 3, "workers": 1, "span_rows": 8, "quiet": True}


def search(train, **options):
    return tileknn.search(train, QUERIES, **SLOWLY, **options)


def is_answer(result, rows=ROWS):
    return np.array_equal(result.indices, nearest(rows, QUERIES, 3, "euclidean")[1])


@contextmanager
def meanwhile(action, owner, method="read", call=3):
    """`action` happens just before that call of the method."""
    original, calls = getattr(owner, method), []

    def hooked(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call:
            action()
        return original(*arguments, **keywords)

    with mock.patch.object(owner, method, hooked):
        yield
    assert len(calls) >= call


def ours(url, rows, **options):
    with small_chunks(16):
        return tileknn.import_data(rows, output=url, quiet=True, **options)


def theirs(url, rows, **options):
    return zarr.create_array(url, data=rows, chunks=(8, 3), compressors=None, **options)


def every_file(path):
    return (
        [Path(path)] if Path(path).is_file() else [file for file in Path(path).rglob("*") if file.is_file()]
    )


def chmod(path):
    for file in every_file(path):
        file.chmod(0o640)


def touch(path, seconds=1_700_000_000):
    for file in every_file(path):
        os.utime(file, (seconds, seconds))


def copy_over(path):
    """`cp -p`, and the copy takes its place."""
    for file in every_file(path):
        os.replace(shutil.copy2(file, "copy"), file)


MAKERS = {"rows.npy": np.save, "ours.zarr": ours, "theirs.zarr": theirs}


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Large inputs are known by way of the index."""
    if request.param == "large":
        monkeypatch.setattr(files, "_SMALL_BYTES", 0)


@pytest.mark.parametrize("harmless", [chmod, touch, copy_over])
@pytest.mark.parametrize("name", MAKERS)
def test_new_permissions_times_or_inodes_are_no_change(name, harmless, size):
    MAKERS[name](name, ROWS)
    search(name, output="out.zarr")
    harmless(name)
    assert search(name, output="out.zarr").summary["already_done"]


@pytest.mark.parametrize("harmless", [chmod, touch, copy_over])
@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("output", [None, "out.zarr"])
def test_nor_are_they_during_a_job(output, name, harmless):
    MAKERS[name](name, ROWS)
    with meanwhile(lambda: harmless(name), CheckedRows if name == "theirs.zarr" else ChunkedRows):
        assert is_answer(search(name, output=output))


@pytest.mark.parametrize("harmless", [chmod, copy_over])
def test_nor_while_a_file_is_staged(harmless):
    np.save("rows.npy", ROWS)
    with meanwhile(lambda: harmless("rows.npy"), inputs, "stage", 1):
        assert np.array_equal(tileknn.import_data("rows.npy", output="out.zarr").features, ROWS)


def test_a_file_that_was_something_else_while_it_was_staged_is_an_error():
    np.save("rows.npy", ROWS)
    with (
        meanwhile(lambda: np.save("rows.npy", OTHER), inputs, "stage", 1),
        meanwhile(lambda: np.save("rows.npy", ROWS), ChunkAppender, "finish", 1),
    ):
        assert "changed while" in refusal("import rows.npy -o out.zarr")
    assert names() == ["rows.npy"]


def test_three_large_files_of_one_size_and_time_are_three_inputs():
    for number in range(3):
        rows = np.lib.format.open_memmap(f"{number}.npy", "w+", np.uint8, (40_000, 1000))
        rows[20_000] = number
        del rows
        touch(f"{number}.npy")
    for number in range(3):
        done = summary(f"import {number}.npy -o all.zarr {'--append' * bool(number)}")
        assert done["rows"] == 40_000 * (number + 1) and not done["warnings"]
    assert zarr.open_array("all.zarr/features", mode="r")[20_000::40_000, 0].tolist() == [0, 1, 2]
    with mock.patch.object(files, "_hash", wraps=files._hash) as hashing:
        assert summary("import 2.npy --append -o all.zarr")["already_done"]
    assert not any(call.args[0] for call in hashing.call_args_list)


@pytest.mark.parametrize("name", ["rows.npy", "theirs.zarr"])
def test_a_rewrite_that_puts_the_times_back_is_a_change(name, size):
    for rows in (ROWS, OTHER):
        np.save(name, rows) if name == "rows.npy" else theirs(name, rows, overwrite=True)
        touch(name)
        assert is_answer(search(name, output="out.zarr", overwrite=True), rows)


def test_a_large_file_that_release_0_1_0_appended_is_not_appended_again():
    """It knew them by their times, which no archive of its stores could keep."""
    archive = subprocess.run(
        ["git", "archive", "410a9ea"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as release:
        release.extractall("release", filter="data")
    for name in ("a.npy", "b.npy"):
        np.lib.format.open_memmap(name, "w+", np.uint8, (34_000, 1000)).flush()
    shutil.copy("a.npy", "c.npy")
    np.load("c.npy", "r+")[20_000] = 1
    shutil.copystat("b.npy", "c.npy")
    append = "import b.npy --append -o two.zarr"
    np.save("few.npy", np.ones((2, 1000), np.uint8))
    for line in ["import few.npy -o two.zarr", append]:
        process(line, env=os.environ | {"PYTHONPATH": "release/src"})
    assert zarr.open_group("two.zarr", mode="r").attrs["tileknn"]["format_version"] == 1
    assert summary(append)["already_done"]
    assert summary("import c.npy --append -o two.zarr")["rows"] == 2 + 2 * 34_000


def test_a_refused_append_is_no_change():
    ours("ours.zarr", ROWS)

    def append():
        with pytest.raises(tileknn.InputError, match="NaN"):
            ours("ours.zarr", np.vstack([OTHER, ROWS * np.nan]), append=True)

    with meanwhile(append, PinnedRows):
        assert is_answer(search("ours.zarr", output="out.zarr"))
    assert search("ours.zarr", output="out.zarr").summary["already_done"]


def test_a_file_that_arrives_while_a_folder_is_opened_is_new_on_the_next_run():
    Path("inbox").mkdir()
    np.save("inbox/a.npy", ROWS)
    with meanwhile(lambda: np.save("inbox/b.npy", OTHER), inputs, "open_source", 1):
        assert summary("import inbox -o all.zarr")["rows"] == 40
    assert summary("import inbox -o all.zarr --overwrite")["rows"] == 80


@pytest.mark.parametrize(
    ("kind", "output"), [("disk", None), ("disk", "out.zarr"), ("plain", None), ("s3", None)]
)
def test_a_job_goes_on_through_an_append_and_stops_at_an_overwrite(kind, output, place):
    ours(url := f"{place}/train.zarr", ROWS.astype(np.float32))
    with meanwhile(lambda: ours(url, QUERIES, append=True), PinnedRows):  # It also widens the dtype.
        assert is_answer(search(url, output=output), ROWS.astype(np.float32))
    other = np.vstack([OTHER, QUERIES])
    with meanwhile(lambda: ours(url, other, overwrite=True), PinnedRows), pytest.raises(InputChangedError):
        search(url, output=output, overwrite=output is not None)


def test_an_append_that_makes_the_dataset_sparse_stops_the_job():
    ours("train.zarr", ROWS)
    append = partial(ours, "train.zarr", scipy.sparse.csr_array(OTHER), append=True)
    with meanwhile(append, PinnedRows), pytest.raises(InputChangedError):
        search("train.zarr", output="out.zarr")
    assert is_answer(search("train.zarr", output="out.zarr"), np.vstack([ROWS, OTHER]))


@pytest.mark.parametrize("output", [None, "out.zarr"])
@pytest.mark.parametrize("given", ["path", "array"])
@pytest.mark.parametrize("kind", ["disk", "s3"])
def test_another_programs_store_that_changes_stops_the_job(kind, given, output, place):
    array = theirs(url := f"{place}/train.zarr", ROWS)
    train = url if given == "path" else array
    with meanwhile(lambda: array.__setitem__(..., OTHER), CheckedRows), pytest.raises(InputChangedError):
        search(train, output=output)
    array[...] = ROWS
    resumed = search(train, output=output)
    assert is_answer(resumed) and bool(resumed.summary["blocks"]["reused"]) == bool(output)


def test_a_zarr_array_is_read_and_watched_with_its_own_storage_options(prefix, monkeypatch):
    array = theirs(
        f"{prefix}/train.zarr", ROWS, storage_options={"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    )
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": "http://127.0.0.1:9"})  # The default.
    assert is_answer(search(array, output="out.zarr"))
    assert search(array, output="out.zarr").summary["already_done"]
    with meanwhile(lambda: array.__setitem__(..., OTHER), CheckedRows), pytest.raises(InputChangedError):
        search(array)
    assert is_answer(search(array, output="out.zarr", overwrite=True), OTHER)


def test_a_reader_on_s3_keeps_its_classes_when_an_append_adds_one(prefix):
    store = ours(url := f"{prefix}/train.zarr", ROWS, label=["a"] * 40).store
    ours(url, OTHER, label=["b"] * 40, append=True)
    assert store.whole("classes").tolist() == ["a"]


def point(link, target):
    Path(link).unlink(missing_ok=True)
    Path(link).symlink_to(target)


@pytest.mark.parametrize(("make", "reader"), [(ours, PinnedRows), (theirs, CheckedRows)])
def test_a_link_that_is_turned_away_and_back_leaves_no_rows_of_the_other_data(make, reader):
    for name, rows in (("a.zarr", ROWS), ("b.zarr", OTHER)):
        make(name, rows)
        touch(name)  # As after unpacking an archive.
    point("current.zarr", "a.zarr")
    with meanwhile(lambda: point("current.zarr", "b.zarr"), reader), pytest.raises(InputChangedError):
        search("current.zarr", output="out.zarr")
    point("current.zarr", "a.zarr")
    resumed = search("current.zarr", output="out.zarr")
    assert is_answer(resumed) and resumed.summary["blocks"]["reused"]


@pytest.mark.parametrize("line", ["export near.zarr -o near.csv", "report near.zarr -o near.html"])
@pytest.mark.parametrize("kind", ["disk", "plain"])
def test_a_result_that_is_overwritten_while_it_is_read_is_an_error(kind, line, place):
    search(ROWS, output="near.zarr")
    with meanwhile(lambda: search(OTHER, output="near.zarr", overwrite=True), PinnedRows, call=2):
        assert "changed while" in refusal(line)
    assert names() == ["near.zarr", "out"]
