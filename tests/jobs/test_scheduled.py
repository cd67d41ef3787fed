import json
import os
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.commands import cli, names, process, refusal, summary, write_blobs

JOB = """
train = "model.zarr"
query = "inbox/*.csv"
output = "scored/{stem}.parquet"
"""


@pytest.fixture(autouse=True)
def site(here):
    write_blobs("site/train.csv", 200)
    cli("fit site/train.csv --label kind -o site/model.zarr")
    Path("site/job.toml").write_text(JOB)
    Path("site/inbox").mkdir()


def log():
    return [json.loads(line) for line in Path("site/job.log.jsonl").read_text().splitlines()]


def counts(code=0):
    done = summary("run site/job.toml", code)
    return done["done"], done["skipped"], done["failed"]


def test_each_new_or_changed_file_is_scored_once_and_a_bad_one_stops_no_other():
    assert counts() == (0, 0, 0)
    write_blobs("site/inbox/a.csv", 20, seed=1)
    write_blobs("site/inbox/c.1.csv", 30, seed=2)
    assert counts() == (2, 0, 0)
    assert counts() == (0, 2, 0)
    write_blobs("site/inbox/c.1.csv", 31, seed=2)
    Path("site/inbox/b.csv").write_text("a,b\n1,2\n")
    assert counts(2) == (1, 1, 1)
    assert (
        len(pd.read_parquet("site/scored/c.1.parquet")) == 31 and not Path("site/scored/b.parquet").exists()
    )
    lines = log()
    assert [line["rows"] for line in lines] == [0, 50, 0, 31]
    assert lines[1].keys() >= {"inputs", "settings", "rows", "seconds", "peak_memory", "scores", "warnings"}
    assert "price" in lines[3]["files"][0]["error"]
    assert "b.csv failed" in cli("run site/job.toml", 2).stdout


def test_it_runs_with_no_environment_no_terminal_and_no_home(here):
    write_blobs("site/inbox/a.csv", 20, seed=1)
    Path("site/job.toml").write_text(JOB + 'report = "scored/{stem}.html"\n')
    kept = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("OPENBLAS") or sys.platform == "win32"
    }
    process(f"run {here}/site/job.toml", env=kept | {"HOME": "/proc/none"}, cwd="/")
    assert [name for name in names("site/scored") if name[0] != "."] == ["a.html", "a.parquet"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (JOB + 'metirc = "cosine"', "Did you mean 'metric'"),
        (JOB + "k = 0", "'k' is 0"),
        (JOB + "folds = 3", "does not apply to predict"),
        (JOB + "k = ", "not valid TOML"),
        (JOB.replace("inbox", "inbx"), "inbx does not exist"),
        ('train = "model.zarr"', "needs the key query"),
    ],
)
def test_mistakes_in_the_file(text, expected):
    Path("site/job.toml").write_text(text)
    assert expected in refusal("run site/job.toml")


def test_the_log_is_valid_json_with_an_infinite_setting():
    Path("site/job.toml").write_text(JOB + 'metric = "minkowski"\np = inf')
    assert counts() == (0, 0, 0) and log()[0]["settings"]["p"] == "inf"


def test_other_commands_and_two_files_with_one_name():
    Path("site/cv.toml").write_text(
        'command = "cv"\ntrain = "train.csv"\nlabel = "kind"\nk = [1, 3]\nlog = "logs/cv.jsonl"'
    )
    assert "Best: -k" in cli("run site/cv.toml").stdout and Path("site/logs/cv.jsonl").exists()
    Path("site/job.toml").write_text(JOB.replace("*.csv", "*"))
    for name in ("a.csv", "a.txt", "b.csv"):
        write_blobs(f"site/inbox/{name}", 5)
    assert counts(2) == (1, 0, 2)


def test_an_inbox_with_brackets_in_its_name(here):
    write_blobs("train.csv", 30)
    Path("in[1]").mkdir()
    job = 'command = "predict"\ntrain = "train.csv"\nlabel = "kind"\nquery = "{}"\noutput = "{}/{{stem}}.csv"'
    Path("job.toml").write_text(job.format("in[1]", "out"))
    cli("run job.toml")
    Path("job.toml").write_text(job.format("in[1]/*.csv", "in[1]"))
    assert "lies among the input" in refusal("run job.toml")
