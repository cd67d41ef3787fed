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


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (JOB + "bad-rows = 'skip'\nbad_rows = 'fail'", "sets 'bad_rows' twice"),
        (JOB + "command = 'predikt'", "Did you mean 'predict'"),
        (JOB.replace('"model.zarr"', "3"), "must be a path in quotes"),
        (JOB + "min_files = -1", "must be a whole number, at least 0"),
        (JOB.replace('query = "inbox/*.csv"', "command = 'search'"), "there is no query"),
        (JOB.replace("{stem}", "all") + "report = '{stem}.html'", "the output needs it too"),
        (JOB + "proba = 'yes'", "must be true or false"),
        (JOB + "report = ''", "must be a path or a URL"),
        (JOB + "min_accuracy = 'high'", "must be a number from 0 to 1"),
        (JOB + "drop = []", "must be at least one value"),
        (JOB + "rows = [5, 2]", "must be START:STOP"),
        ("command = 'cv'\ntrain = 'train.csv'\nfolds = 1", "from 2 to 1000, or loo"),
    ],
)
def test_a_faulty_key_is_named(job, message):
    Path("site/job.toml").write_text(job)
    assert message in refusal("run site/job.toml")


def test_a_missing_job_file_and_rescoring_without_an_inbox_are_refused():
    assert "Check the path" in refusal("run site/other.toml")
    Path("site/job.toml").write_text(JOB.replace("{stem}", "all"))
    assert "apply to an inbox" in refusal("run site/job.toml --rescore")


def test_the_errors_of_several_files_are_pooled():
    cli("fit site/train.csv --target price --drop kind -o site/model.zarr --overwrite")
    for seed in (1, 2):
        write_blobs(f"site/inbox/{seed}.csv", 10 * seed, seed)
    pooled = summary("run site/job.toml")["scores"]
    whole = summary("predict site/model.zarr site/inbox/*.csv -o all.csv")["scores"]
    assert pooled == pytest.approx({name: whole[name] for name in ("mae", "rmse", "rows")})


def test_a_changed_file_of_truth_has_its_inbox_scored_again():
    write_blobs("site/inbox/a.csv", 20, seed=1)
    Path("site/job.toml").write_text(JOB + 'truth = "truth.csv"\n')
    kinds = pd.read_csv("site/inbox/a.csv")["kind"]
    for truth in (kinds, kinds[::-1]):
        truth.to_csv("site/truth.csv", index=False)
        assert counts() == (1, 0, 0) and counts() == (0, 1, 0)
