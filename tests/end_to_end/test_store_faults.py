"""Stores that refuse, fail or mislead, and kinds of URL that tileknn has no use of."""

import datetime
import email.utils
import itertools
import os
import signal
import time
from types import SimpleNamespace
from unittest import mock

import fsspec
import numpy as np
import psutil
import pytest
import s3fs
import zarr

from tests.commands import cli, process, refusal, summary, wait_for, write_blobs
from tests.end_to_end import store_proxy
from tests.end_to_end.deaths import KILLED, Child, after_a_lease, exit_code, small_chunks
from tests.end_to_end.servers import AZURE_ACCOUNT, AZURE_KEY, azure_connection
from tests.end_to_end.store_model import FIRST, MORE, OTHER, check_tidy, stored_rows
from tests.end_to_end.web_server import serving
from tileknn.errors import InputError, RefusedError, RunError, SetupError
from tileknn.storage.location import Location, drivers, redact, retries, web, with_retries
from tileknn.storage.snapshot import files
from tileknn.storage.store.manifest import digest_of
from tileknn.storage.workspace import lock
from tileknn.storage.workspace.output import Output
from tileknn.storage.workspace.scratch import scratch_folder

pytestmark = pytest.mark.usefixtures("here")
LOOKS_REAL = "d41d8cd98f00b204e9800998ecf8427e"


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, which take no time."""
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=(waits := []).append))
    return waits


def digest(url, *, is_folder=False):
    files.identify([found := files.Files(Location.of(url), is_folder=is_folder)], remember=True)
    return found.digest


def known_by_etags():
    """Meanwhile remote files are known as release 0.2.0 knew them."""
    return mock.patch.object(
        files, "remote_digest", lambda _, entries, **__: digest_of([None, [entry[:3] for entry in entries]])
    )


def test_a_rejected_checksum_names_its_cure(s3_proxy, prefix, monkeypatch):
    s3_proxy.quirk = store_proxy.no_checksums()
    np.save("rows.npy", np.eye(3))
    message = refusal(line := f"import rows.npy -o {prefix}/data.zarr")
    assert "400 InvalidArgument (The server says no)" in message
    monkeypatch.setenv(*message.split()[-1].rstrip(".").split("="))
    s3fs.S3FileSystem.clear_instance_cache()
    assert summary(line)["rows"] == 3


def test_a_bucket_that_does_not_exist_is_named(s3_proxy):
    s3_proxy.quirk = lambda request: store_proxy.error(404, "NoSuchBucket")
    np.save("rows.npy", np.eye(3))
    assert "bucket or folder does not exist" in refusal("import rows.npy -o s3://absent/data.zarr")


@pytest.mark.parametrize(("answer", "error"), [(200, RunError), (400, SetupError)])
def test_a_lease_that_is_not_renewed_is_loud(s3_proxy, prefix, answer, error, caplog, monkeypatch):
    def drop_renewals(request):
        if "if-match" not in request.headers:
            return request.send()
        return store_proxy.Answer(200, {}) if answer == 200 else store_proxy.error(400, "InvalidRequest")

    s3_proxy.quirk = drop_renewals
    monkeypatch.setattr(lock, "_RENEWALS_IN_A_LEASE", 1200)
    with lock.locked(Location.of(prefix), "it") as held:
        wait_for(lambda: "The lease was not renewed" in caplog.text, 10)
        with after_a_lease(), pytest.raises(error, match="lease-1"):
            held.confirm()


def test_a_lease_that_cannot_be_read_is_not_taken_for_dead(s3_proxy, prefix):
    with lock.locked(Location.of(prefix), "it"):
        denied = store_proxy.error(403, "AccessDenied")
        s3_proxy.quirk = lambda request: denied if request.key.endswith("lease-1") else request.send()
        with pytest.raises(RefusedError), lock.locked(Location.of(prefix), "it"):
            pass
        assert Location.of(prefix).names() == ["lease-1"]


def test_files_are_read_without_the_right_to_list(s3_proxy, prefix):
    write_blobs("rows.csv", 20)
    for line in ("import rows.csv --label kind -o {}/a.zarr", "search rows.csv --label kind -o {}/a.parquet"):
        cli(line.format(prefix))
    Location.of(f"{prefix}/a.csv").write(Location.of("rows.csv").read())
    s3_proxy.quirk = store_proxy.no_listing()
    for name in ("a.csv --label kind", "a.zarr", "a.parquet --features distance"):
        assert summary(f"search {prefix}/{name} -k 1 -o near.csv --overwrite")["status"] == "ok"
    assert "access denied" in refusal(f"info {prefix}/*.csv")


@pytest.mark.parametrize("tag", [LOOKS_REAL, "0" * 32])
def test_large_inputs_that_share_an_etag_are_told_apart(s3_proxy, prefix, tag, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_READ", 1000)
    for number in range(2):
        Location.of(f"{prefix}/{number}.bin").write(bytes(10**5), bytes([number]), bytes(10**5))
        zarr.create_array(f"{prefix}/{number}.zarr", data=np.full((4, 2), number + 1), compressors=None)
    s3_proxy.quirk = store_proxy.one_etag(tag)
    assert digest(f"{prefix}/0.bin") != digest(f"{prefix}/1.bin")
    assert digest(f"{prefix}/0.zarr", is_folder=True) != digest(f"{prefix}/1.zarr", is_folder=True)


def test_a_large_object_is_read_once_for_its_digest_and_only_if_its_etag_is_none(
    s3_proxy, prefix, monkeypatch
):
    for name in ("LARGEST_READ", "_SMALL_BYTES"):
        monkeypatch.setattr(files, name, 1000)
    monkeypatch.setattr(files, "_wait_for_the_clock", list)

    def bytes_read(url, quirk):
        answers = []
        s3_proxy.quirk = lambda request: answers.append(quirk(request)) or answers[-1]
        digest(url)
        return sum(len(answer.body) for answer in answers)

    Location.of(url := f"{prefix}/a.bin").write(bytes(10**6))
    assert 0 < bytes_read(url, store_proxy.Request.send) < 10**6 / 4
    assert [bytes_read(url, store_proxy.one_etag()) for _ in range(2)] == [10**6, 0]


@pytest.mark.parametrize("largest", [1000, files.LARGEST_READ])
def test_what_an_earlier_release_knew_by_etags_is_not_appended_again(prefix, largest, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_READ", largest)
    for number in range(2):
        write_blobs(f"{number}.csv", 20, seed=number)
    Location.of(f"{prefix}/0.csv").write(Location.of("0.csv").read())
    zarr.create_array(f"{prefix}/theirs.zarr", data=np.eye(3))
    kept = [f"search {prefix}/theirs.zarr -k 1 -o a.csv"]
    kept += [f"search {prefix}/0.csv --label kind -o b.csv"] * (largest > 1000)
    with known_by_etags():
        for line in (*kept, f"import {prefix}/0.csv --label kind -o all.zarr"):
            cli(line)
    append = f"import {prefix}/*.csv --append -o all.zarr"
    assert all(summary(line)["already_done"] for line in (*kept, append))
    Location.of(f"{prefix}/1.csv").write(Location.of("1.csv").read())
    assert summary(append)["rows"] == 40 and summary(append)["already_done"]


@pytest.mark.parametrize("output", ["scored/{stem}.csv", "scored/{stem}.zarr"])
def test_an_inbox_keeps_the_outputs_that_an_earlier_release_knew_by_etags(here, s3_proxy, prefix, output):
    def deliver(rows):
        np.save("a.npy", rows)
        Location.of(f"{prefix}/a.npy").write(Location.of("a.npy").read())

    s3_proxy.quirk = store_proxy.one_etag()
    deliver(np.eye(8))
    np.save("train.npy", np.eye(8))
    (here / "job.toml").write_text(
        f'command = "search"\ntrain = "train.npy"\nquery = "{prefix}/*.npy"\noutput = "{output}"'
    )
    time.sleep(1)
    with known_by_etags():
        assert summary("run job.toml")["done"] == 1
    (here / ".job.toml.checked").unlink(missing_ok=True)
    assert summary("run job.toml")["done"] == 0
    deliver(2 * np.eye(8))
    assert summary("run job.toml")["done"] == 1


def test_a_web_server_with_one_etag(here):
    with serving(here) as server:
        server.tag = f'"{LOOKS_REAL}"'
        for number in (1, 2):
            np.save("a.npy", np.eye(3) * number)
            cli(f"import {server.url}/a.npy -o out.zarr --overwrite")
            assert zarr.open_array("out.zarr/features", mode="r")[0, 0] == number


@pytest.mark.parametrize(
    ("habits", "held", "most"),
    [("ranges tags", 2**22, 12), ("ranges", 2**22, 12), ("ranges tags", 2**20, 30)],
)
def test_an_h5ad_on_the_web_takes_few_requests(here, habits, held, most, monkeypatch):
    import anndata

    monkeypatch.setattr(web, "_HELD_BYTES", held)
    cells = anndata.AnnData(rows := np.random.default_rng(0).random((2400, 200), np.float32))
    cells.obs["kind"] = np.arange(2400) % 3
    cells.write_h5ad("a.h5ad")
    with serving(here, habits) as server:
        cli(f"import {server.url}/a.h5ad --label kind -o out.zarr")
    assert np.array_equal(zarr.open_array("out.zarr/features", mode="r")[:], rows)
    assert len(server.requests) <= most


def test_retry_after_is_obeyed(here, waits, caplog):
    (here / "a").write_bytes(b"rows")
    in_a_minute = email.utils.formatdate(time.time() + 60, usegmt=True)
    with serving(here) as server:
        for server.retry_after in ("45", in_a_minute):
            server.fault = lambda *_, faults=[None, 429]: faults.pop()
            assert Location.of(f"{server.url}/a").read() == b"rows"
        assert waits[0] == 45 and 50 < waits[1] <= 60 and "asks to wait 45 s" in caplog.text
        server.fault, server.retry_after = lambda *_: 503, "86400"
        with pytest.raises(RunError, match="wait 86,400 s"):
            Location.of(f"{server.url}/a").read()
    assert len(waits) == 2


def test_s3_is_left_alone_for_as_long_as_it_asks(s3_proxy, prefix, waits):
    fsspec.config.conf["s3"]["config_kwargs"] = {"retries": {"total_max_attempts": 1}}  # botocore's own.
    busy = store_proxy.error(429, "Busy", **{"retry-after": "30"})
    s3_proxy.quirk = lambda request: request.send() if waits else busy
    (file := Location.of(f"{prefix}/a")).write(b"rows")
    assert waits == [30] and file.read() == b"rows" and file.read(4, 8) == b""


def test_googles_refusal_is_not_retried(waits):
    with pytest.raises(RefusedError):
        with_retries(mock.Mock(side_effect=OSError("Forbidden: b/bucket/o\nNo right")), "it")
    assert not waits


@pytest.mark.parametrize("scheme", ["sftp", "ssh", "webdav", "dav"])
def test_a_scheme_that_is_not_read_is_refused_by_name(scheme):
    message = refusal(f"info {scheme}://me:hunter2@127.0.0.1:9/a.csv")
    assert f"does not read {scheme}://" in message and "hunter2" not in message


@pytest.mark.parametrize("scheme", ["ftp", "smb", "sftp"])
@pytest.mark.parametrize("option", ["-o {}/a.zarr", "-o {}/a.csv --dry-run", "-o a.csv --report {}/a.html"])
def test_a_scheme_that_is_not_written_is_refused_by_name(scheme, option):
    np.save("rows.npy", np.eye(8))
    assert f" {scheme}://. " in refusal(f"search rows.npy {option.format(f'{scheme}://127.0.0.1:9/out')}")
    with (
        pytest.raises(InputError, match=f"nothing to {scheme}://"),
        scratch_folder(f"{scheme}://127.0.0.1:9/out"),
    ):
        pass


def test_a_driver_that_looks_before_it_creates_is_not_trusted(here):
    FIRST.run(url := f"memory://{here.name}/data.zarr")
    with pytest.raises(SetupError, match="conditional writes"):
        MORE.run(url)
    assert stored_rows(url) == FIRST.rows


def test_azures_container_is_no_secret():
    for scheme in ("abfs", "abfss", "az"):
        assert redact(url := f"{scheme}://rows@me.dfs.core.windows.net/a.csv") == url
        assert redact(f"{scheme}://me:hunter2@rows/a.csv?sig=hunter2") == f"{scheme}://rows/a.csv"
    assert redact("https://token@host/a.csv") == "https://host/a.csv"


@pytest.mark.parametrize(
    ("system", "options", "locks"),
    [
        ("lustre", "rw,flock", True),
        ("lustre", "rw,localflock", False),
        ("nfs4", "rw,local_lock=none", True),
        ("nfs", "rw,nolock,local_lock=all", False),
        ("gpfs", "rw", False),
        ("fuse.sshfs", "rw", False),
    ],
)
def test_flock_is_trusted_only_where_it_holds_on_every_node(here, system, options, locks, monkeypatch):
    mounts = [
        ("/", "ext4", "rw"),
        (str(here), "autofs", "rw"),
        (str(here), system, options),
        (f"{here}/w", "xfs", "rw"),
    ]
    listed = [SimpleNamespace(mountpoint=place, fstype=kind, opts=opts) for place, kind, opts in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    with lock.locked(Location.of("work"), "it"):
        assert os.listdir("work") == ["lock" if locks else "lease-1"]


@pytest.mark.azure
@small_chunks()
def test_a_copy_that_fails_on_azure_is_never_committed(azure_proxy, container, waits):
    FIRST.run(url := f"{container}/data.zarr")
    azure_proxy.quirk = store_proxy.pending_copies("failed")
    with pytest.raises(RunError, match="the copy ended as failed"):
        MORE.run(url)
    assert stored_rows(url) == FIRST.rows


@pytest.mark.azure
@pytest.mark.parametrize("write", [MORE, OTHER], ids=["append", "overwrite"])
@small_chunks()
def test_a_kill_while_a_copy_is_pending_on_azure_loses_nothing(azurite, azure_proxy, container, write):
    """Such a copy has emptied its target, and never ends once the next run has removed its source."""
    from azure.storage.blob import ContainerClient

    blobs = ContainerClient.from_connection_string(azure_connection(azurite), "tests")
    dies_waiting = SimpleNamespace(
        monotonic=time.monotonic, sleep=lambda _: signal.raise_signal(signal.SIGKILL)
    )

    def is_killed(url, passed):
        numbers = itertools.count()

        def quirk(request):
            is_root = request.key.endswith("data.zarr/zarr.json")
            if "x-ms-copy-source" not in request.headers or (next(numbers) < passed and not is_root):
                return request.send()
            blobs.upload_blob(request.key.partition("/tests/")[2], b"", overwrite=True)
            return store_proxy.Answer(202, {"x-ms-copy-status": "pending"})

        with mock.patch.object(azure_proxy, "quirk", quirk), mock.patch.object(drivers, "time", dies_waiting):
            return Child(lambda: write.run(url)).code == KILLED

    for passed in range(0, 40, 4):
        FIRST.run(url := f"{container}/{passed}/data.zarr")
        if not is_killed(url, passed):
            break
        assert stored_rows(url) in (FIRST.rows, write.after(FIRST.rows))
        write.run(url)
        assert stored_rows(url) == write.after(FIRST.rows)
        check_tidy(f"{container}/{passed}", "data.zarr")
    assert passed and stored_rows(url) == write.after(FIRST.rows)


@pytest.mark.azure
@pytest.mark.parametrize("size", [0, 10, 25])
def test_a_file_on_azure_is_replaced_in_one_step(azure_proxy, container, size, monkeypatch):
    monkeypatch.setattr(drivers, "_BLOCK_BYTES", 10)
    (source := Location.of(f"{container}/new")).write(content := bytes(range(size)))
    (target := Location.of(f"{container}/old")).write(b"old")
    azure_proxy.quirk = store_proxy.pending_copies("failed")
    for place in (target, Location.of(f"{container}/absent")):
        source.copy_to(place)
        assert place.read() == content


@pytest.mark.azure
def test_a_commit_that_reaches_azure_after_a_takeover_fails(azure_proxy, container, waits):
    FIRST.run(url := f"{container}/data.zarr")

    def take_over_first(request):
        if request.method == "PUT" and request.key.endswith("/data.zarr/zarr.json"):
            azure_proxy.quirk = store_proxy.Request.send
            with after_a_lease(), Output.at(Location.of(url), is_store=True).claim():
                pass
        return request.send()

    azure_proxy.quirk = take_over_first
    assert exit_code(lambda: MORE.run(url)) == 75 and stored_rows(url) == FIRST.rows


@pytest.mark.azure
def test_azure_heeds_each_condition(container):
    file = Location.of(f"{container}/a")
    assert file.write_if(b"1", None) and not file.write_if(b"2", None)
    old = file.entry().stamp
    assert file.write_if(b"3", old) and not file.write_if(b"4", old)
    file.remove_if(old)
    assert file.read() == b"3"
    file.remove_if(file.entry().stamp)
    assert not file.write_if(b"5", old) and not file.exists()


@pytest.mark.azure
def test_azure_with_a_token_that_may_only_read(azurite, container, waits, monkeypatch):
    from azure.storage.blob import generate_container_sas

    write_blobs("rows.csv", 20)
    cli(f"import rows.csv --label kind -o {container}/a.zarr")
    Location.of(f"{container}/a.csv").write(Location.of("rows.csv").read())
    tomorrow = datetime.datetime.now(datetime.UTC) + datetime.timedelta(1)
    token = generate_container_sas(AZURE_ACCOUNT, "tests", AZURE_KEY, permission="r", expiry=tomorrow)
    connection = f"BlobEndpoint={azurite}/{AZURE_ACCOUNT};SharedAccessSignature={token}"
    monkeypatch.setitem(fsspec.config.conf, "abfs", {"connection_string": connection})
    for name in ("a.csv --label kind", "a.zarr"):
        assert summary(f"search {container}/{name} -k 1 -o near.csv --overwrite")["status"] == "ok"
    assert "access denied" in refusal(f"import rows.csv --label kind -o {container}/b.zarr")
    assert not waits


@pytest.mark.azure
def test_a_process_and_its_workers_on_azure_end_in_silence(azurite, container):
    np.save("rows.npy", np.eye(8))
    cli(f"import rows.npy -o {container}/a.zarr")
    env = os.environ | {"AZURE_STORAGE_CONNECTION_STRING": azure_connection(azurite)}
    for number, where in enumerate(("", "--cluster local --workers 1")):
        line = f"search {container}/a.zarr -o {container}/{number}.zarr --quiet {where}"
        assert process(line, env=env)[1] == ""
        assert summary(f"info {container}/{number}.zarr --verify")["rows"] == 8
