"""Exit 0 of an inbox job means that every file has a whole, checked output, and nothing else was touched."""

import gzip
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tileknn
from tests.commands import chunks, cli, contents, names, refusal, start, summary, wait_for, write_blobs
from tileknn.jobs.commands.run import delivery
from tileknn.storage.location import Location
from tileknn.storage.workspace.output import Output


@pytest.fixture(autouse=True)
def site(here):
    write_blobs("train.csv", 200)
    cli("fit train.csv --label kind -o model.zarr")
    Path("inbox").mkdir()


def write_job(output="scored/{stem}.csv", query="inbox/*", **keys):
    keys = {"train": "model.zarr", "query": query, "output": output, "max_drift": 1, "quiet": True} | keys
    Path("job.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))


def deliver(name, seed=1, rows=40, *, cents=False):
    write_blobs(f"inbox/{name}", rows, seed, **({"price": lambda dollars: dollars * 100} if cents else {}))


def run(code=0, options=""):
    done = summary(f"run job.toml {options}", code)
    return done["done"], done["skipped"], done["failed"], done["held"]


def shown(folder="scored"):
    return [name for name in names(folder) if name[0] not in "._"] if Path(folder).exists() else []


def retrain(k):
    cli(f"fit train.csv --label kind -k {k} -o model.zarr --overwrite")


def model_of(output):
    return summary(f"info {output}")["inputs"]["train"]["fingerprint"]


def last_log():
    return json.loads(Path("job.log.jsonl").read_text().splitlines()[-1])


def stop_when(condition, number, options=""):
    with start(f"run job.toml {options}") as running:
        wait_for(lambda: condition() or running.poll() is not None)
        running.send_signal(number)
        running.communicate()
    assert running.returncode in (-number, 128 + number)


def test_a_fortnight_of_accidents(caplog):
    write_job(min_files=1)
    assert run(3) == (0, 0, 0, 0) and "min_files" in last_log()["gates"][0]  # 1: nothing came.
    write_job()

    deliver("02.csv", 2)
    assert run() == (1, 0, 0, 0)
    first = Path("scored/02.csv").read_bytes()

    # 3: prices in cents, and the scheduler stops the run just after that file.
    deliver("03.csv", 3, cents=True)
    for number in range(20):
        deliver(f"03x{number}.csv", 100 + number)
    stop_when(Path("scored/_held/03.csv").exists, signal.SIGTERM)
    assert run(3)[2:] == (0, 1) and "03.csv" not in shown() and len(shown()) == 21

    deliver("04.csv", 4)  # Nobody has looked yet.
    assert run(3) == (1, 21, 0, 1)
    assert [Path(one["input"]).name for one in last_log()["files"]] == ["03.csv", "04.csv"]

    deliver("03.csv", 3)  # 5: sent again.
    assert run() == (1, 22, 0, 0) and names("scored/_held") == []

    Path("inbox/06.csv").touch()
    Path("inbox/06-quiet.csv").write_text("a,b,price,kind\n")
    assert run(2) == (1, 23, 1, 0) and "06.csv is empty" in last_log()["files"][1]["error"]

    Path("inbox/06.csv").unlink()  # 7: strays.
    np.save("inbox/02.npy", np.eye(2))
    np.save("inbox/stray.npy", np.eye(2))
    Path("inbox/folder").mkdir()
    deliver("07.csv", 7)
    assert run(2) == (1, 24, 3, 0)
    for stray in ("02.npy", "stray.npy", "folder"):
        Location.of(f"inbox/{stray}").remove()

    deliver("08.csv", 8, cents=True)  # This time the prices did rise.
    assert run(3) == (1, 25, 0, 1)
    assert run(0, "--accept inbox/08.csv") == (1, 25, 0, 0)

    caplog.clear()  # 9: a quiet night.
    before = contents("scored")
    assert run() == (0, 26, 0, 0) and caplog.messages == [] and contents("scored") == before
    assert (last_log()["files"], last_log()["warnings"]) == ([], [])

    old = model_of("scored/02.csv")  # 10: a new model.
    retrain(1)
    new = summary("info model.zarr")["fingerprint"]
    deliver("10.csv", 10)
    assert run() == (1, 26, 0, 0) and Path("scored/02.csv").read_bytes() == first
    assert model_of("scored/02.csv") == old != new == model_of("scored/10.csv")

    Path("scored/04.csv").unlink()  # 11: someone tidies up, and someone edits.
    Path("scored/07.csv").write_text("mine")
    assert run(2) == (1, 25, 1, 0) and "edited" in last_log()["files"][1]["error"]
    assert Path("scored/07.csv").read_text() == "mine"
    Path("scored/07.csv").unlink()

    deliver("02.csv", 2, cents=True)  # 12: a good file is replaced by a bad one, and then put back.
    assert run(3) == (2, 25, 0, 1) and Path("scored/02.csv").read_bytes() == first
    deliver("02.csv", 2)
    assert run() == (0, 27, 0, 0) and names("scored/_held") == []

    # 13: everything again, and the power fails. What was accepted is another output now.
    stop_when(lambda: Path("scored/02.csv").read_bytes() != first, signal.SIGKILL, "--rescore")
    done, skipped, _, held = run(3, "--rescore")
    assert done > 1 and skipped >= 4 and held == 1

    Path("inbox/08.csv").unlink()  # 14: withdrawn.
    assert run() == (0, 26, 0, 0)
    assert {model_of(f"scored/{name}") for name in names("inbox")} == {new}
    cli("predict model.zarr inbox/02.csv -o direct.csv")
    assert Path("direct.csv").read_bytes() == Path("scored/02.csv").read_bytes()


def moments(monkeypatch, options, code):
    """Copies of the site before each rename and removal of a run: what a kill at that moment leaves."""
    copies, copying = [], threading.RLock()
    keep = Path.cwd().with_name(f"{Path.cwd().name}-{time.monotonic_ns()}")

    def watched(change):
        def copy_first(path, *more, **keywords):
            with copying:
                if ".tileknn/" not in str([path, *more][-1]) and not str(path).endswith(".partial"):
                    copies.append(shutil.copytree(".", keep / str(len(copies))))
                return change(path, *more, **keywords)

        return copy_first

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "remove", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        run(code, options)
    assert len(copies) > 2
    return copies


@pytest.mark.parametrize("suffix", ["csv", "zarr"])
def test_no_kill_turns_green_or_loses_what_was_accepted(suffix, monkeypatch):
    write_job(f"scored/{{stem}}.{suffix}")
    deliver("a.csv", cents=True)
    holding = moments(monkeypatch, "", 3)
    read = (lambda path: Path(path).read_bytes()) if suffix == "csv" else chunks
    held = read(f"scored/_held/a.{suffix}")
    retrain(1)
    accepting = moments(monkeypatch, "--accept a.csv", 0)
    for site in holding:
        monkeypatch.chdir(site)
        assert shown() == [] and run(3)[3] == 1 and shown() == []
    for site in accepting:
        monkeypatch.chdir(site)
        assert run(0 if shown() else 3)[0] == 0
        run(0, "--accept a.csv")
        assert run() == (0, 1, 0, 0) and read(f"scored/a.{suffix}") == held and shown("scored/_held") == []


def test_held_neighbors_that_have_their_outputs_name():
    write_job(neighbors="why/{stem}.csv")
    deliver("a.csv", cents=True)
    assert run(3) == (1, 0, 0, 1) and shown("scored/_held/neighbors") == ["a.csv"]
    run(0, "--accept inbox/a.csv")
    assert [summary(f"info {one}/a.csv")["kind"] for one in ("scored", "why")] == ["predict", "neighbors"]


@pytest.mark.parametrize("suffix", ["parquet", "zarr"])
def test_a_held_output_and_its_report(suffix):
    write_job(f"scored/{{stem}}.{suffix}", report="pages/{stem}.html")
    deliver("a.csv", cents=True)
    assert run(0, "--dry-run") == (1, 0, 0, 0) and not Path("scored").exists()
    assert "1 to do, 0 already done" in cli("run job.toml --dry-run").stdout
    assert "no held output" in summary("run job.toml --accept a.csv", 2)["files"][0]["error"]
    assert "not in the inbox" in refusal("run job.toml --accept b.csv")
    assert "a.csv is held: Column 'price'" in cli("run job.toml", 3).stdout
    assert shown() == shown("pages") == [] and shown("scored/_held") == ["a.html", f"a.{suffix}"]
    page = Path("scored/_held/a.html").read_text()
    assert page.index("past --max-drift 1") < page.index('class="headlines"')

    retrain(1)
    before = contents("scored")
    run(3, "--dry-run")
    run(0, "--dry-run --accept a.csv")
    assert run(3) == (0, 0, 0, 1) and contents("scored") == before
    run(0, "--accept inbox/a.csv")
    assert Path("pages/a.html").read_text() == page and names("scored/_held") == []
    assert summary(f"info scored/a.{suffix} --verify")["accepted"]
    Path(".job.toml.checked").unlink()
    assert run() == (0, 1, 0, 0)

    deliver("a.csv", 2, cents=True)  # Other content is not accepted, and cannot be unseen.
    run(2, "--accept a.csv")
    assert run(3) == (1, 0, 0, 1)
    write_job(f"scored/{{stem}}.{suffix}", report="pages/{stem}.html", max_drift=1e9)
    assert run() == (1, 0, 0, 0) and "tripped" not in Path("pages/a.html").read_text()
    Path("pages/a.html").unlink()
    write_job(f"scored/{{stem}}.{suffix}", report="pages/{stem}.html")
    assert run() == (0, 1, 0, 0) and shown("pages") == ["a.html"]
    assert run(3, "--rescore") == (1, 0, 0, 1) and run(3) == (0, 0, 0, 1)


@pytest.mark.parametrize(("key", "side"), [("neighbors", "why/a.csv"), ("report", "why/a.html")])
def test_an_outdated_side_file_counts_as_missing_unless_a_kill_left_it(key, side):
    with_side = {key: side.replace("/a.", "/{stem}.")}
    deliver("a.csv")
    write_job(**with_side)
    run()
    retrain(1)
    write_job()
    run(0, "--rescore")
    write_job(**with_side)
    retrain(3)
    delivered, outdated = contents("scored"), Path(side).read_bytes()
    assert run() == (0, 1, 0, 0) and contents("scored") == delivered and Path(side).read_bytes() == outdated

    shutil.copytree(".", killed := Path.cwd().with_name(f"{Path.cwd().name}-killed"))
    (killed / "scored/.a.csv.tileknn").mkdir()
    assert summary(f"run {killed}/job.toml")["done"] == 1
    assert model_of(killed / side) == model_of(killed / "scored/a.csv") != model_of("scored/a.csv")

    retrain(1)  # The model that made the output can make its side file.
    Path(".job.toml.checked").unlink(missing_ok=True)
    assert run() == (0, 1, 0, 0) and contents("scored") == delivered
    assert model_of(side) == model_of("scored/a.csv")


def test_an_outdated_side_file_is_not_released():
    deliver("a.csv", cents=True)
    write_job(neighbors="why/{stem}.csv")
    run(3)
    retrain(1)
    write_job()
    run(3, "--rescore")
    write_job(neighbors="why/{stem}.csv")
    assert run(0, "--accept a.csv") == (1, 0, 0, 0) and shown() == ["a.csv"] and shown("why") == []


def test_finished_files_are_not_read_yet_damage_shows(monkeypatch):
    write_job("scored/{stem}.zarr")
    deliver("a.csv")
    time.sleep(0.05)  # Past the tick of the disk's clock.
    run()
    before = contents("scored")
    os.rename("model.zarr", "away.zarr")
    with monkeypatch.context() as patch:
        patch.setattr(delivery.Delivery, "settle", None)
        assert run() == (0, 1, 0, 0)
    os.chmod("inbox/a.csv", 0o600)
    assert run() == (0, 1, 0, 0)
    os.rename("away.zarr", "model.zarr")
    chunk = Path("scored/a.zarr/distances/c.0.0")
    times = chunk.stat()
    chunk.write_bytes(bytes(times.st_size))
    os.utime(chunk, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert run() == (1, 0, 0, 0) and contents("scored") == before


def test_a_file_that_another_run_holds():
    write_job()
    deliver("a.csv", cents=True)
    deliver("b.csv")
    with Output.at(Location.of("scored/a.csv"), is_store=False).claim():
        assert run(75) == (1, 0, 1, 0)
    assert run(3) == (1, 1, 0, 1)


def test_partitions_are_told_apart_by_their_folders():
    for day in (1, 2):
        deliver(f"dt={day}/data.csv", day, cents=day == 2)
    Path("inbox/dt=3").mkdir()
    write_job(query="inbox/dt=*/data.csv")
    assert "{parent}" in summary("run job.toml", 2)["files"][0]["error"]
    write_job("scored/{parent}/{stem}.csv", "inbox/dt=*/data.csv")
    assert run(3) == (2, 0, 0, 1)
    assert sorted(name for name in contents("scored") if name.endswith(".csv")) == [
        "_held/dt=2/data.csv",
        "dt=1/data.csv",
    ]
    assert "may be" in refusal("run job.toml --accept data.csv")
    assert run(0, "--accept dt=2/data.csv") == (1, 1, 0, 0)
    write_job("scored/{parent}.csv", report="{stem}.html")
    assert "needs it too" in refusal("run job.toml")


def test_warnings_name_their_file_and_scores_by_class_do_not_pile_up(caplog):
    write_job(max_drift=1e9)
    deliver("a.csv", cents=True)
    deliver("b.csv")
    done = summary("run job.toml")
    assert caplog.messages and all("a.csv: " in message for message in caplog.messages)
    assert "per_class" not in json.dumps(done) and done["scores"]["rows"] == 80
    write_job("all.csv", "inbox/a.csv", max_drift=1e9)
    for is_new in (True, False):
        caplog.clear()
        run()
        assert bool(caplog.messages) == is_new and all("a.csv: " in one for one in caplog.messages)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((f"a.{suffix}", b"") for suffix in ("csv", "parquet", "npy", "fvecs", "h5", "csv.gz", "dat")),
        ("a.csv", b"\xef\xbb\xbf\r\n"),
        ("a.csv.gz", gzip.compress(b"", mtime=0)),
    ],
)
def test_a_file_with_nothing_in_it_is_bad(name, content):
    write_job()
    Path("inbox", name).write_bytes(content)
    assert run(2) == (0, 0, 1, 0) and shown() == []


def far_batch(near, far, **more):
    """Rows of the training set itself, and then ones that are far from all."""
    rows = pd.read_csv("train.csv")[: near + far]
    rows.loc[near:, "a"] += 1000
    rows.assign(**more).to_csv("batch.csv", index=False)


def test_unanswered_rows_flatter_no_gate():
    line = "predict model.zarr batch.csv -k 1 --max-distance-quantile 0.99 --overwrite -o out.zarr"
    far_batch(1, 199)
    done = summary(f"{line} --min-accuracy 0.9", 3)
    assert done["scores"]["accuracy"] == 1 and "0.0050" in done["gates"][0]
    far_batch(190, 10)
    cli(f"{line} --min-accuracy 0.95 --max-unanswered 0.05")
    assert len(summary(f"{line} --min-accuracy 0.951 --max-unanswered 0.049", 3)["gates"]) == 2
    far_batch(190, 10, kind=lambda rows: rows["kind"].mask(rows.index >= 190))
    cli(f"{line} --min-accuracy 1")
    far_batch(190, 10, a=lambda rows: rows["a"].mask(rows.index >= 190))
    cli(f"{line} --min-accuracy 1 --bad-rows skip", 3)
    far_batch(0, 5)
    assert "No row got an answer" in summary(line, 3)["gates"][0] and Path("out.zarr").exists()
    done = tileknn.predict("model.zarr", "batch.csv", max_distance_quantile=0.99)
    assert done.summary["status"] == "gate_tripped"
    assert "--min-accuracy" in refusal(f"{line} --max-rmse 1")


def test_the_gate_of_a_regression():
    def gates(queries, truth, limit):
        options = {"k": 1, "max_distance_quantile": 1, "max_rmse": limit, "truth": truth}
        return tileknn.predict(np.arange(9.0), queries, target=np.arange(9.0), **options).summary.get("gates")

    assert gates([1, 2], [2, 3], 1) is None and "is above" in gates([1, 2], [2, 3], 0.99)[0]
    assert gates([1, 2, 3, 100], [1, 2, 3, 100], 46) is None  # The withheld 8 is off by 92.
    assert "withheld" in gates([1, 2, 3, 100], [1, 2, 3, 100], 45.9)[0]
    assert "cannot be met" in gates([1, 100, 100], [1, 8, 8], 5)[0]
    assert "cannot be met" in gates([1, 2], None, 5)[0]


def test_gates_head_a_report_however_it_came_about():
    write_blobs("batch.csv", 60, 1)
    line = "predict model.zarr batch.csv --report page.html -o"
    for output in ("out.zarr", "out.csv"):
        cli(f"{line} {output}")
        assert 'id="gates"' not in Path("page.html").read_text()
        cli(f"{line} {output} --min-accuracy 1", 3)
        assert "below --min-accuracy 1" in Path("page.html").read_text()
    cli("predict model.zarr batch.csv -o gated.zarr --min-accuracy 1", 3)
    cli("report gated.zarr -o later.html")
    assert "below --min-accuracy 1" in Path("later.html").read_text()
    assert all(name in cli("info out.csv").stdout for name in ("model.zarr", "batch.csv"))
