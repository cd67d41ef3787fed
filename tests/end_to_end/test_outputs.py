"""Outputs on full, read-only and remote volumes, behind links, and after runs that died."""

import os
import signal
import subprocess
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import s3fs
import zarr

import tileknn
from tests.commands import cli, contents, names, refusal, summary, write_blobs
from tests.end_to_end.deaths import Child, after_a_lease, dying, small_chunks
from tests.end_to_end.store_model import FIRST, MORE, OTHER, files_under, stored_rows
from tests.end_to_end.store_proxy import error
from tileknn.errors import RunError, SetupError
from tileknn.jobs.cluster import machine
from tileknn.storage.location import Location
from tileknn.storage.workspace import commit, lock
from tileknn.storage.workspace.folder import DiskFolder

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def volume(here):
    """A volume of 2 MB of its own."""
    (folder := here / "volume").mkdir()
    try:
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], check=True, capture_output=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot mount a tmpfs: {getattr(error, 'stderr', error)}")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(file):
    with suppress(OSError), open(file, "wb", buffering=0) as stream:
        while stream.write(bytes(4096)):
            pass


def free_bytes(folder):
    return os.statvfs(folder).f_bavail * os.statvfs(folder).f_frsize


@pytest.mark.parametrize("kind", ["disk", "plain"])
def test_an_append_that_fills_the_volume_leaves_it_as_it_was(kind, place, volume):
    """Each size runs out of room at a later step."""
    rows, url = np.ones((1, 2**14), np.uint8), f"{volume}/data.zarr"
    with small_chunks(1):
        tileknn.import_data(rows, output=url)
        for spare in range(0, 200_000, 4096):
            fill(volume / "filler")
            os.truncate(volume / "filler", (volume / "filler").stat().st_size - spare)
            before = contents(url), free_bytes(volume)
            try:
                tileknn.import_data(np.vstack([rows * 2, rows * 3]), output=url, append=True)
                break
            except RunError as error:
                assert "Free some space" in str(error)
            if summary(f"info {url} --verify")["rows"] == 1:
                assert (contents(url), free_bytes(volume)) == before and names(volume) == [
                    "data.zarr",
                    "filler",
                ]
    assert spare and zarr.open_array(f"{url}/features", mode="r")[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("step", ["_in_place", "_write_root", "_settle"])
def test_what_a_dead_append_left_on_a_full_volume_makes_room_for_the_next(step, volume):
    rows, url = np.ones((3, 2**14), np.uint8), f"{volume}/data.zarr"
    with small_chunks(2):
        tileknn.import_data(rows, output=url)
        dying(
            lambda: tileknn.import_data(np.repeat(rows, 20, 0), output=url, append=True), commit.Commit, step
        )
        fill(volume / "filler")
        if step == "_settle":  # The rows are in, and what it left is only a few small files.
            assert "Free some space" in cli(f"import {url} -o {volume}/other.zarr", 1).stderr
            (volume / "filler").unlink()
        done = tileknn.import_data(rows[:1] * 2, output=url, append=True)
    assert done.summary["rows"] == (64 if step == "_settle" else 4)
    assert done.features[:, 0].tolist() == [1] * (done.summary["rows"] - 1) + [2]
    assert ".data.zarr.tileknn" not in names(volume)


def test_a_search_on_a_full_volume_resumes(volume):
    np.save("rows.npy", np.random.default_rng(0).normal(size=(2000, 2)))
    line = "search rows.npy -k 10 --block-rows 256 -o {}/near.csv"
    (volume / "filler").write_bytes(bytes(1_400_000))
    assert "Free some space" in cli(line.format(volume), 1).stderr and "near.csv" not in names(volume)
    (volume / "filler").unlink()
    assert summary(line.format(volume))["blocks"]["reused"]
    cli(line.format("."))
    assert (volume / "near.csv").read_bytes() == Path("near.csv").read_bytes()


def test_a_read_only_folder_is_bad_usage(volume):
    write_blobs("rows.csv", 20)
    write_blobs("more.csv", 20, seed=1)
    cli(f"import rows.csv --label kind -o {volume}/data.zarr")
    cli("search rows.csv --label kind -o near.zarr")
    subprocess.run(["mount", "-o", "remount,ro", volume], check=True)
    for line in (
        f"import more.csv --append -o {volume}/data.zarr",
        f"search rows.csv --label kind -o {volume}/new/near.csv",
        f"search rows.csv --label kind -o other.zarr --report {volume}/near.html",
        f"export near.zarr -o {volume}/near.csv",
        f"report near.zarr -o {volume}/near.html",
    ):
        assert "Read-only" in refusal(line)
    cli(f"search {volume}/data.zarr -o found.zarr")


@pytest.mark.parametrize("kind", ["disk", "plain"])
@pytest.mark.parametrize("write", [MORE, OTHER])
def test_a_link_stays_a_link_and_its_target_is_written(kind, write, place):
    FIRST.run(f"{place}/data.zarr")
    Path("current.zarr").symlink_to(f"{place}/data.zarr")
    write.run("current.zarr")
    assert stored_rows(f"{place}/data.zarr") == write.after(FIRST.rows)
    assert Path("current.zarr").is_symlink() and names() == ["current.zarr", "out"]


@pytest.mark.parametrize(
    "line",
    [
        "import rows.npy -o out/new/data.zarr",
        "import rows.npy --append -o out/data.zarr",
        "import other.npy --append -o out/data.zarr",
        "fit rows.npy -o out/model.zarr",
        "search rows.npy -o out/near.csv --report out/near.html",
        "cv rows.npy --label labels.npy -o out/cv.zarr --save-model out/model.zarr",
    ],
)
def test_a_dry_run_writes_nothing_even_after_a_death(line):
    np.save("rows.npy", np.eye(20))
    np.save("labels.npy", np.arange(20) % 2)
    np.save("first.npy", 2 * np.eye(20))
    np.save("other.npy", 3 * np.eye(20))
    cli("import first.npy -o out/data.zarr")
    dying(lambda: cli("import rows.npy --append -o out/data.zarr"), commit.Commit, "_settle")
    with mock.patch("tileknn.storage.snapshot.files._SMALL_BYTES", 0):
        cli(f"{line} --dry-run")
        child = Child(lambda: cli(f"{line} --dry-run"))
    assert (child.code, child.changes) == (0, 0)


def test_a_model_that_was_swapped_out_never_comes_back():
    np.save("old.npy", np.eye(8))
    np.save("new.npy", np.eye(8) * 2)
    cli("fit old.npy -o model.zarr")
    line, exchange = "fit new.npy -o model.zarr --overwrite", commit._exchange
    with mock.patch.object(commit, "_exchange", lambda *paths: exchange(*paths) and os._exit(9)):
        assert Child(lambda: cli(line)).code == 9
    os.rename("model.zarr", "moved.zarr")
    cli(line)
    assert contents("model.zarr") == contents("moved.zarr") and names() == [
        "model.zarr",
        "moved.zarr",
        "new.npy",
        "old.npy",
    ]


@pytest.mark.parametrize("kind", ["plain", "s3"])
def test_a_built_store_that_has_lost_a_chunk_never_replaces_a_whole_one(kind, place):
    FIRST.run(url := f"{place}/data.zarr")
    replace_with = commit.Commit.replace_with

    def after_a_loss(self, built):
        (built / "features/c.0.0").remove_file()
        replace_with(self, built)

    with mock.patch.object(commit.Commit, "replace_with", after_a_loss), pytest.raises(RunError):
        OTHER.run(url)
    assert stored_rows(url) == FIRST.rows


def test_a_model_that_a_kill_left_half_copied_on_s3_is_made_again(prefix):
    write_blobs("rows.csv", 20)
    line = f"cv rows.csv --label kind -k 1 --folds 2 --save-model {prefix}/model.zarr"
    dying(lambda: cli(line), commit.Commit, "_write_root")
    cli(line)
    assert summary(f"info {prefix}/model.zarr --verify")["rows"] == 20


def test_a_store_that_someone_puts_where_a_run_died_is_left_alone(server, prefix):
    dying(lambda: FIRST.run(f"{prefix}/data.zarr"), commit.Commit, "_write_root")
    url = f"{prefix}/data.zarr"
    Location.of(url).remove()
    zarr.create_group(url).create_array("features", data=np.eye(2), chunk_key_encoding={"name": "v2"})
    before = files_under(url)
    with pytest.raises(tileknn.InputError, match="did not write"):
        FIRST.run(url)
    assert files_under(url) == before


@contextmanager
def intercepting(watch):
    """`watch(method, parameters)` sees each request to S3 first."""
    call = s3fs.S3FileSystem._call_s3

    async def watched(self, method, *arguments, **parameters):
        watch(method, parameters)
        return await call(self, method, *arguments, **parameters)

    with mock.patch.object(s3fs.S3FileSystem, "_call_s3", watched):
        yield


@pytest.mark.parametrize("conditions", ["ignored", "not implemented"])
def test_without_conditional_writes_a_store_can_be_made_and_never_changed(conditions, s3_proxy, prefix):
    def older_server(request):
        given = [
            request.headers.pop(name) for name in ("if-match", "if-none-match") if name in request.headers
        ]
        return error(501, "NotImplemented") if given and conditions != "ignored" else request.send()

    s3_proxy.quirk = older_server
    FIRST.run(url := f"{prefix}/data.zarr")
    for write in (MORE, OTHER):
        with pytest.raises(SetupError, match="conditional writes"):
            write.run(url)
    with lock.locked(Location.of(prefix) / "workspace", "it") as held, after_a_lease():
        held.confirm()
    assert stored_rows(url) == FIRST.rows


def test_an_append_on_s3_costs_what_it_adds(prefix):
    def cost(chunks):
        rows, sent = np.ones((8 * chunks + 3, 4096), np.uint8), []
        tileknn.import_data(rows, output=(url := f"{prefix}/{chunks}.zarr"))
        with intercepting(lambda *request: sent.append(request)):
            assert tileknn.import_data(rows[:8] * 2, output=url, append=True).summary["rows"] == len(rows) + 8
        requests = Counter()
        for method, parameters in sent:
            # How often a lease is renewed and read depends on the clock.
            if not parameters.get("Key", "").endswith("/lease-1"):
                requests.update({method: 1, "bytes sent": len(parameters.get("Body", b""))})
        metadata_bytes = (Location.of(url) / "zarr.json").size()  # It is written up to three times.
        return requests.pop("bytes sent") - 3 * metadata_bytes, requests

    with small_chunks():
        (few_sent, few), (many_sent, many) = cost(1), cost(60)
    # A server that drops emptied folders in its own time is asked about them more or less often.
    looks = [sum(map(one.pop, ("head_object", "list_objects_v2"))) for one in (few, many)]
    assert many == few and looks[1] - looks[0] < 30
    assert max(few_sent, many_sent) < 2 * 8 * 4096 + 5000  # Two chunks, and the arrays' metadata.


def test_the_next_job_removes_what_a_dead_one_left_in_scratch_and_no_more(monkeypatch):
    np.save("rows.npy", np.eye(8))
    for name in ("scratch", "precious"):
        Path(name).mkdir()
    Path("precious/file").touch()
    Path(f"scratch/tileknn-job-{'0' * 32}").symlink_to("../precious")
    before = names("scratch")

    def job():
        return tileknn.search("rows.npy", scratch="scratch")

    job()
    with dying(job, DiskFolder, "make_store", signal.SIGSTOP) as living:
        dying(job, DiskFolder, "make_store")
        assert len(names("scratch")) == 3
        job()
        assert len(names("scratch")) == 2 and living.wake() == 0
    assert names("scratch") == before and names("precious") == ["file"]


def test_a_proc_without_the_peak_still_gives_one():
    read_text = Path.read_text

    def older_kernel(path, *arguments, **keywords):
        return read_text(path, *arguments, **keywords).replace("VmHWM", "Other")

    with mock.patch.object(Path, "read_text", older_kernel):
        assert machine.peak_memory() > 10**7 and tileknn.import_data(np.eye(2)).summary["peak_memory"] > 10**7
