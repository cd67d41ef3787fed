"""What holds on every kind of store: disks, shared volumes, S3 with each known quirk, and Azure."""

import io
import json
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

from tests.commands import cli, refusal, summary, wait_for, write_blobs
from tests.end_to_end.conftest import AZURE_QUIRKS, S3_QUIRKS, VOLUMES
from tests.end_to_end.deaths import after_a_lease, dying, exit_code, small_chunks
from tests.end_to_end.store_model import FIRST, MORE, OTHER, check_tidy, files_under, stored_rows
from tileknn.errors import InputChangedError, OutputLockedError
from tileknn.storage.location import Location
from tileknn.storage.store.group import open_store
from tileknn.storage.workspace import commit, lock

KINDS = ["disk", *VOLUMES, "s3", *(pytest.param(kind, marks=pytest.mark.slow) for kind in S3_QUIRKS)]
KINDS += [pytest.param(kind, marks=pytest.mark.azure) for kind in ("azure", *AZURE_QUIRKS)]
pytestmark = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def chunks_of_eight_rows():
    with small_chunks():
        yield


def upload(path, place):
    (Location.of(place) / path).write(Path(path).read_bytes())


def has_lease(kind):
    return kind not in ("disk", "no chmod")


def test_import_append_and_overwrite_change_only_their_own_name(kind, place):
    FIRST.run(f"{place}/run1.zarr")
    before, rows = files_under(f"{place}/run1.zarr"), ()
    for write in (FIRST, MORE, OTHER):
        write.run(f"{place}/run[1].zarr")
        assert stored_rows(f"{place}/run[1].zarr") == (rows := write.after(rows))
    assert files_under(f"{place}/run1.zarr") == before
    assert {name.partition("/")[0] for name in files_under(place)} == {"run1.zarr", "run[1].zarr"}


def test_files_are_known_by_their_bytes(kind, place):
    """All have one size, and may be written within one second."""
    for number, name in enumerate(("a.npy", "b.npy")):
        np.save(name, np.arange(6.0).reshape(3, 2) ** (number + 1))
        upload(name, place)
    for name in ("a.npy", "b.npy"):
        cli(f"search {place}/{name} -k 1 -o near.csv --overwrite")
        cli(f"search {name} -k 1 -o expected.csv --overwrite")
        assert Path("near.csv").read_text() == Path("expected.csv").read_text()
    cli(f"import {place}/a.npy -o all.zarr")
    assert summary(f"import {place}/*.npy --append -o all.zarr")["rows"] == 6
    upload("b.npy", place)
    again = summary(f"import {place}/*.npy --append -o all.zarr")
    assert again["already_done"] and not again.get("warnings")
    assert summary(f"search {place}/b.npy -k 1 -o near.csv")["already_done"]
    np.save("b.npy", np.ones((3, 2)))
    upload("b.npy", place)
    assert "--overwrite" in refusal(f"search {place}/b.npy -k 1 -o near.csv")


def test_a_table_from_another_programs_store(kind, place):
    write_blobs("rows.csv", 30)
    upload("rows.csv", place)
    for folder in (".", place):
        zarr.create_array(f"{folder}/theirs.zarr", data=np.arange(30.0).reshape(10, 3), chunks=(5, 3))
        line = f"predict {folder}/*.csv {folder}/theirs.zarr --label kind -o {folder}/scored/a.csv"
        cli(f"{line} -k 1")
        cli(f"{line} --overwrite")
    assert Location.of(f"{place}/scored/a.csv").read() == Path("scored/a.csv").read_bytes()
    assert summary(line)["already_done"]
    assert "did not write" in refusal(f"search rows.csv --label kind -o {place}/theirs.zarr --overwrite")


def test_a_reader_never_gets_the_rows_of_another_version(kind, place):
    """Their metadata have one size."""
    FIRST.run(url := f"{place}/data.zarr")
    reader = open_store(Location.of(url))
    FIRST._replace(rows=tuple((1, *row[1:]) for row in FIRST.rows)).run(url)
    with pytest.raises(InputChangedError):
        reader.whole("features")


def test_a_second_writer_and_a_dry_run_leave_a_commit_alone(kind, place):
    FIRST.run(url := f"{place}/data.zarr")
    with dying(lambda: MORE.run(url), commit.Commit, "_write_root", signal.SIGSTOP) as child:
        before = files_under(place)
        with pytest.raises(OutputLockedError):
            MORE.run(url)
        assert MORE.run(url, dry_run=True).summary["status"] == "planned" and files_under(place) == before
        assert child.wake() == 0
    assert stored_rows(url) == FIRST.rows + MORE.rows


def test_a_run_that_is_killed_holds_nothing_on_its_machine_and_one_lease_elsewhere(kind, place):
    FIRST.run(url := f"{place}/data.zarr")
    dying(lambda: MORE.run(url), commit.Commit, "_write_root")
    with mock.patch.object(lock, "_machine", lambda: "another"):
        assert stored_rows(url) == FIRST.rows
        if has_lease(kind):
            with pytest.raises(OutputLockedError):
                MORE.run(url)
    dying(lambda: MORE.run(url), commit.Commit, "_settle")
    assert stored_rows(url) == FIRST.rows + MORE.rows
    with mock.patch.object(lock, "_machine", lambda: "another"), after_a_lease():
        OTHER.run(url)
    assert stored_rows(url) == OTHER.rows
    check_tidy(place, "data.zarr")


def test_a_frozen_run_is_taken_over_only_where_it_has_a_lease(kind, place):
    FIRST.run(url := f"{place}/data.zarr")
    with dying(lambda: MORE.run(url), commit.Commit, "_write_root", signal.SIGSTOP) as child:
        with after_a_lease():
            code = exit_code(lambda: OTHER.run(url))
        assert (code, child.wake()) == ((0, 75) if has_lease(kind) else (75, 0))
    assert stored_rows(url) == (OTHER.rows if has_lease(kind) else FIRST.rows + MORE.rows)


def test_a_living_run_keeps_its_hold(kind, place, monkeypatch):
    workspace = Location.of(place) / "workspace"
    monkeypatch.setattr(lock, "_RENEWALS_IN_A_LEASE", 600)

    def expiry():
        return json.loads((workspace / "lease-1").read())["expires_ms"]

    with lock.locked(workspace, "it") as held:
        if has_lease(kind):
            first = expiry()
            wait_for(lambda: expiry() > first, 10)
        with after_a_lease():  # It was silent for too long, but nobody came.
            held.confirm()
            with pytest.raises(OutputLockedError), lock.locked(workspace, "it"):
                pass
    assert not files_under(place)


def test_a_folder_of_parts_is_replaced_through_a_kill(kind, place):
    np.save("rows.npy", np.arange(20.0).reshape(10, 2) ** 2)
    line, folder = (
        f"search rows.npy -o {place}/near.parquet/ --overwrite",
        Location.of(f"{place}/near.parquet"),
    )
    cli(f"{line} -k 1")
    dying(
        lambda: cli(f"{line} -k 2"), commit.Commit, "_move" if kind in ("disk", *VOLUMES) else "_settle_parts"
    )
    cli(f"{line} -k 2")
    cli("search rows.npy -k 2 -o near.parquet")
    assert folder.names() == ["_tileknn.json", "part-00000.parquet"]
    found = pq.read_table(io.BytesIO((folder / "part-00000.parquet").read()))
    assert found.equals(pq.read_table("near.parquet")) and summary(f"{line} -k 2")["already_done"]
