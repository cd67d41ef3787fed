"""What Windows and macOS do otherwise than Linux, played on Linux."""

import builtins
import errno
import fcntl
import ntpath
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tileknn
from tests.commands import cli, contents, names, refusal, summary, write_blobs
from tests.end_to_end.deaths import plain_file_system
from tileknn.jobs.cli import app
from tileknn.storage import location
from tileknn.storage.location import Location, systems
from tileknn.storage.snapshot import files

pytestmark = pytest.mark.usefixtures("here")


def is_open(path):
    """Whether this process has that file open, or one in that folder."""
    path, targets = os.path.abspath(path), []
    for descriptor in os.scandir("/proc/self/fd"):
        with suppress(OSError):
            targets.append(os.readlink(descriptor))
    return any(f"{target}/".startswith(f"{path}/") for target in targets)


@pytest.fixture
def windows(monkeypatch):
    """Its disks: a wildcard is no valid name, a folder cannot be opened, and what is open stays put."""

    def refusing(module, name, number, refuses):
        real = getattr(module, name)

        def played(*arguments, **keywords):
            if refuses(*(os.fspath(one) for one in arguments if isinstance(one, str | Path))):
                raise OSError(number, os.strerror(number), arguments[0])
            return real(*arguments, **keywords)

        monkeypatch.setattr(module, name, played)

    for module, name in ((builtins, "open"), (os, "stat"), (os, "lstat"), (os, "listdir")):
        refusing(module, name, errno.EINVAL, lambda path="", *_: "*" in path or "?" in path)
    refusing(builtins, "open", errno.EACCES, lambda path="", *_: os.path.isdir(path))
    for name in ("rename", "replace", "remove"):
        refusing(os, name, errno.EACCES, lambda *paths: any(map(is_open, paths)))
    monkeypatch.setattr(systems, "WINDOWS", True)
    with plain_file_system():
        yield


@pytest.fixture
def macos(monkeypatch):
    monkeypatch.setattr(systems, "MACOS", True)


def test_a_users_day_under_the_rules_of_windows(request):
    for number in range(3):
        write_blobs(f"parts/{number}.csv", 40, seed=number)

    def day(folder):
        Path(folder).mkdir()
        cli(f"import 'parts/[01]*.csv' --label kind -o {folder}/rows.zarr")
        cli(f"import parts/2.csv -o {folder}/rows.zarr --append")
        for output in ("out.zarr", "out.csv"):
            for k in (1, 3):
                cli(f"predict {folder}/rows.zarr 'parts/?.csv' -k {k} -o {folder}/{output} --overwrite")
        assert names(folder) == [".out.csv.tileknn.json", "out.csv", "out.zarr", "rows.zarr"]
        return {name: one for name, one in contents(folder).items() if not name.endswith(".json")}

    on_linux = day("linux")
    request.getfixturevalue("windows")
    assert day("windows") == on_linux
    os.remove("windows/out.csv")
    Path("windows/out.csv").mkdir()
    assert "is a folder" in refusal("predict windows/rows.zarr parts/0.csv -o windows/out.csv")


@pytest.mark.parametrize("change", [lambda file: file.write(b"new"), Location.remove, Location.remove_file])
def test_windows_waits_for_a_reader_but_not_for_ever(windows, monkeypatch, change):
    (file := Location.of("file")).write(b"old")
    with file.open() as reader:
        with monkeypatch.context() as patch, pytest.raises(PermissionError):
            patch.setattr(systems, "_WAITS", (0, 0))
            change(file)
        assert contents(".") == {"file": b"old"}
        threading.Timer(0.05, reader.close).start()
        change(file)
    assert b"old" not in contents(".").values()


def test_without_change_times_a_rewritten_input_is_still_noticed(monkeypatch):
    stat = os.stat

    def with_time_of_creation(*arguments, **keywords):
        status = stat(*arguments, **keywords)
        return os.stat_result(tuple(status), {"st_mtime_ns": status.st_mtime_ns, "st_ctime_ns": 10**18 + 1})

    def digest():
        files.identify([found := files.Files(Location.of("rows"), is_folder=False)], remember=True)
        return found.digest

    monkeypatch.setattr(systems, "WINDOWS", True)
    monkeypatch.setattr(files, "_SMALL_BYTES", 0)
    digests = set()
    for content in (b"old", b"new"):
        Path("rows").write_bytes(content)
        os.utime("rows", (1, 1))  # As a copy or an unpacked archive keeps it.
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", with_time_of_creation)
            digests.add(digest())
    assert len(digests) == 2


@pytest.mark.parametrize(
    "typed", [r"C:\data\a.csv", "C:/data/a.csv", "C://data/a.csv", "file:///C:/data/a.csv"]
)
def test_a_path_of_windows_has_one_spelling(monkeypatch, typed):
    monkeypatch.setattr(systems, "WINDOWS", True)
    for module in (location, systems):
        monkeypatch.setattr(module, "os", SimpleNamespace(path=ntpath, sep="\\", fspath=os.fspath))
    file, drive = Location.of(typed), Location.of("C:\\")
    assert file.is_local and file == drive / "data" / "a.csv" and file.parent.parent == drive == drive.parent
    assert file.relative_to(drive) == "data/a.csv" and drive.contains(file) and not file.contains(drive)
    assert str(Location.of(r"\\server\share\a.zarr" + "\\")) == "//server/share/a.zarr"


def test_a_quoted_glob_reaches_the_command_whole_on_windows(monkeypatch, capsys):
    import typer.core

    for name in ("a", "b"):
        write_blobs(f"{name}.csv", 20)
    monkeypatch.setattr(typer.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["tileknn", "info", "*.csv", "--json"])
    monkeypatch.setattr(app.signal, "signal", lambda *_: None)
    monkeypatch.setattr(app.logging.getLogger("tileknn"), "handlers", [])
    with pytest.raises(SystemExit) as ended:
        app.main()
    assert ended.value.code == 0, capsys.readouterr().err


@pytest.mark.parametrize("spelling", ["CAFÉ.csv", "cafe\u0301.csv"])
def test_another_spelling_of_an_input_is_not_overwritten(spelling):
    write_blobs("café.csv", 20)
    line = f"search café.csv --label kind -o {spelling} --overwrite"
    os.link("café.csv", spelling)  # One file under both names, as on a disk that ignores case.
    assert "would overwrite or alter the input" in refusal(line)
    os.remove(spelling)
    Path(spelling).touch()
    cli(line)


def test_outputs_that_differ_only_in_case_are_one_on_macos(macos):
    for name in ("train", "inbox/Monday", "inbox/monday"):
        write_blobs(f"{name}.csv", 20)
    assert "lies among the input" in refusal("search 'inbox/*.csv' --label kind -o Inbox/near.CSV")
    job = 'train = "train.csv"\nlabel = "kind"\nquery = "inbox/*.csv"\noutput = "scored/{stem}.csv"\n'
    Path("job.toml").write_text(job)
    assert ["would share" in one["error"] for one in summary("run job.toml", 2)["files"]] == [True, True]


def test_macos_empties_the_drives_cache_before_an_old_output_goes(macos, monkeypatch):
    flushed = []
    tileknn.import_data(np.eye(2), output="rows.zarr")
    old = contents("rows.zarr")
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: flushed.append((command, contents("rows.zarr"))))
    tileknn.import_data(np.eye(3), output="rows.zarr", overwrite=True)
    assert flushed[0] == (51, old)


@pytest.mark.parametrize("output", ["out.zarr", "out.csv", "out.parquet/"])
def test_a_new_output_is_synced_before_it_shows_and_its_folder_after(monkeypatch, output):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda file: synced.add((os.fstat(file).st_ino, os.path.exists(output))))
    tileknn.search(np.eye(5), k=1, output=output)
    assert {(path.stat().st_ino, False) for path in (Path(output), *Path(output).rglob("*"))} <= synced
    assert (Path().stat().st_ino, True) in synced


def test_a_share_that_cannot_sync(monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", refuse)
    for size in (2, 3):
        tileknn.import_data(np.eye(size), output="rows.zarr", overwrite=True)
    assert summary("info rows.zarr --verify")["rows"] == 3
