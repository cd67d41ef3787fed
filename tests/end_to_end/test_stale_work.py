"""Work that an earlier job left behind never shows in a later one: its result is a fresh run's, or exit 2."""

import bisect
import random
import shlex
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from typer.testing import CliRunner

import tileknn
from tests import oracle
from tests.commands import chunks, cli, contents, names, refusal, summary, write_blobs
from tests.end_to_end.deaths import KILLED, Child
from tests.jobs.questions import tied, write_tables
from tileknn.jobs.cli.app import app

pytestmark = pytest.mark.usefixtures("here")
TABLE = "--id name --features a,b,c --label y"
NEIGHBORS = "--neighbors out/near.csv"


class Job(NamedTuple):
    """A command, and a way to vary it. Each writes only into the folder `out`."""

    line: str  # With {} where it varies.
    usual: str = "-k 3"
    other: str = "-k 4"

    def __call__(self, options="", *, varied=False):
        return f"{self.line.format(self.other if varied else self.usual)} --workers 1 {options}"

    @property
    def can_update(self):
        return self.line.startswith("search")


JOBS = {
    "nearest": Job("search rows.zarr {} --block-rows 64 --span-rows 100 -o out/a.zarr"),
    "within": Job("search rows.zarr {} --block-rows 64 -o out/a.zarr", "--radius 1", "--radius 1.5"),
    "nearest within": Job("search rows.zarr --radius 1 {} --block-rows 64 -o out/a.zarr"),
    "predict": Job(f"predict rows.zarr query.parquet {{}} -o out/a.zarr {NEIGHBORS} --report out/page.html"),
    "predict a table": Job(f"predict rows.zarr query.parquet {{}} -o out/a.csv {NEIGHBORS}"),
    "vote": Job(f"predict rows.zarr --from near.zarr {{}} -o out/a.zarr {NEIGHBORS}"),
    "dedup": Job("dedup rows.zarr {} -o out/a.zarr", "--radius 1", "--radius 0.5"),
    "cv": Job("cv rows.zarr {} --folds 2 --scale none -o out/a.zarr --save-model out/model.zarr"),
    "fit": Job("fit rows.zarr {} --scale standard -o out/a.zarr"),
    "import": Job(f"import {{}} {TABLE} -o out/a.zarr", "train.parquet", "query.parquet"),
}
KILLED_JOBS = [
    (name, flag) for name, job in JOBS.items() for flag in ("", "--overwrite", *["--update"] * job.can_update)
]


def exit_code(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False).exit_code


def visible(files):
    return {name: content for name, content in files.items() if not name.startswith(".")}


def delete_outputs():
    """As `rm -r out/*` does, which leaves the hidden files."""
    for path in Path("out").glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


class Site:
    """A working folder whose dataset has grown since `job` last ran. It can be put back into a saved state,
    at the same path, since manifests name their inputs."""

    def __init__(self, job, flag, monkeypatch):
        self._saved, self._fresh = Path("saved").absolute(), {}
        self._folder = Path("site").absolute()
        (self._folder / "out").mkdir(parents=True)
        monkeypatch.chdir(self._folder)
        write_tables([("train", 150), ("query", 40), ("more", 20), ("most", 9)])
        cli(f"import train.parquet {TABLE} -o rows.zarr")
        self._search_for_votes(job)
        if flag:
            cli(job(varied=job is JOBS["import"]))
        self._grow(job, "more")
        shutil.copytree(".", self._saved / "start")
        self._grow(job, "most")
        shutil.copytree(".", self._saved / "grown")
        self.killed = job(flag)
        self.restore()
        cli(self.killed)  # It warms the children.
        self.restore()
        self.changes = Child(partial(cli, self.killed)).changes

    def _grow(self, job, table):
        cli(f"import {table}.parquet --append -o rows.zarr")
        self._search_for_votes(job)

    def _search_for_votes(self, job):
        if job is JOBS["vote"]:
            cli("search rows.zarr -k 5 -o near.zarr --overwrite")

    def _copy(self, state, *folders):
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
            if (saved := self._saved / state / folder).exists():
                shutil.copytree(saved, folder)

    def restore(self):
        self._copy("start", "rows.zarr", "near.zarr", "out")

    def append(self):
        self._copy("grown", "rows.zarr", "near.zarr")

    def kill(self, at):
        self.restore()
        assert Child(partial(cli, self.killed), at).code == KILLED

    def fresh(self, line, *, grown=False):
        """The files that the line writes into an empty folder."""
        if (line, grown) not in self._fresh:
            self.append() if grown else self.restore()
            shutil.rmtree("out")
            Path("out").mkdir()
            cli(line)
            self._fresh[line, grown] = contents("out")
        return self._fresh[line, grown]


class Sequel(NamedTuple):
    """What follows a kill."""

    line: str
    flag: str = ""
    deletes: bool = False  # First the outputs are deleted,
    appends: bool = False  # or the dataset grows again.
    may_refuse: bool = False


def sequels(job, flag):
    other_job = JOBS["within" if job is JOBS["nearest"] else "nearest"]
    found = [
        Sequel(job(), flag),
        Sequel(job(), may_refuse=bool(flag)),
        Sequel(job(), "--overwrite"),
        Sequel(job(), deletes=True),
        Sequel(job(varied=True), may_refuse=True),
        Sequel(job(varied=True), "--overwrite"),
        Sequel(job(), appends=True, may_refuse=True),
        Sequel(job(), "--overwrite", appends=True),
        Sequel(other_job(), "--overwrite"),
    ]
    if job.can_update:
        found += [
            Sequel(job(), "--update"),
            Sequel(job(), "--update", deletes=True),
            Sequel(job(), "--update", appends=True),
            Sequel(job(varied=True), "--update", may_refuse=True),
        ]
    return found


def check_sequel(site, at, sequel):
    expected, story = (
        site.fresh(sequel.line, grown=sequel.appends),
        f"{site.killed}, killed at {at}; {sequel}",
    )
    site.kill(at)
    if sequel.deletes:
        delete_outputs()
    if sequel.appends:
        site.append()
    before = visible(contents("out"))
    if (code := exit_code(f"{sequel.line} {sequel.flag}")) == 2 and sequel.may_refuse:
        assert visible(contents("out")) == before, story
        code = exit_code(f"{sequel.line} --overwrite")
    assert code == 0, story
    found = contents("out")
    # Another job's files are not this one's to remove, but its own workspaces are.
    own = {name.split("/")[0] for name in visible(expected)}
    own |= {f".{name}.tileknn" for name in own}
    assert {name: found[name] for name in found if name.split("/")[0] in own} == visible(expected), story
    assert summary(sequel.line)["already_done"] and visible(contents("out")) == visible(found), story


def check_sample(name, flag, kills, monkeypatch):
    site, pick = Site(JOBS[name], flag, monkeypatch), random.Random(f"{name} {flag} {kills}")
    for number, sequel in enumerate(pick.sample(sequels(JOBS[name], flag), kills)):
        check_sequel(site, int((number + pick.random()) / kills * site.changes), sequel)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("nearest", "--update"),
        ("nearest within", "--overwrite"),
        ("predict a table", "--overwrite"),
        ("vote", ""),
        ("dedup", "--overwrite"),
    ],
)
def test_any_command_after_a_kill_gives_a_fresh_runs_files_or_is_refused(name, flag, monkeypatch):
    check_sample(name, flag, 2, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flag"), KILLED_JOBS)
def test_more_kills_of_every_job(name, flag, monkeypatch):
    check_sample(name, flag, 4, monkeypatch)


@pytest.mark.parametrize(
    ("flag", "sequel"),
    [
        ("--update", Sequel(JOBS["within"](), "--overwrite")),
        ("--update", Sequel(JOBS["within"](), deletes=True)),
        ("--overwrite", Sequel(JOBS["within"](), "--update")),
    ],
    ids=["update, then overwrite", "update, then delete", "overwrite, then update"],
)
def test_an_update_and_a_whole_search_of_a_radius_do_not_share_their_pairs(flag, sequel, monkeypatch):
    site = Site(JOBS["within"], flag, monkeypatch)
    for fifth in range(1, 5):
        check_sequel(site, site.changes * fifth // 5, sequel)


def test_a_killed_rescore_leaves_the_files_of_one_model():
    write_blobs("train.csv", 60)
    write_blobs("inbox/monday.csv", 20, seed=1)
    keys = 'train = "model.zarr"\nquery = "inbox/*.csv"\nworkers = 1\n'
    Path("job.toml").write_text(keys + 'output = "out/{stem}.csv"\nneighbors = "out/{stem}-near.csv"\n')
    cli("fit train.csv --label kind -k 1 -o model.zarr")
    cli("run job.toml")
    shutil.copytree("out", "old")
    cli("fit train.csv --label kind -k 4 -o model.zarr --overwrite")
    rescore = partial(cli, "run job.toml --rescore")
    changes = Child(rescore).changes
    old, new = visible(contents("old")), visible(contents("out"))
    assert all(old[name] != new[name] for name in ("monday.csv", "monday-near.csv"))

    def left_by_a_kill(at):
        shutil.rmtree("out")
        shutil.copytree("old", "out")
        Child(rescore, at)
        return visible(contents("out"))

    first_commit = bisect.bisect(range(changes), False, key=lambda at: left_by_a_kill(at) != old)
    for at in (first_commit, (first_commit + changes) // 2):
        left_by_a_kill(at)
        cli("run job.toml")
        assert visible(contents("out")) in (old, new), at
        rescore()
        assert visible(contents("out")) == new, at


def same_or_refused(line, flag):
    """`line` with `flag` gives a fresh run's arrays or is refused, and `--overwrite` then gives them."""
    cli(f"{line} -o fresh.zarr")
    code = exit_code(f"{line} {flag} -o out.zarr")
    assert code == 2 or (code == 0 and chunks("out.zarr") == chunks("fresh.zarr"))
    cli(f"{line} --overwrite -o out.zarr")
    assert chunks("out.zarr") == chunks("fresh.zarr")


class TestARoleFileThatIsRewritten:
    """Its path, and so the command line, stays the same."""

    @pytest.fixture(autouse=True)
    def files(self, here):
        for name, rows in (("rows", 120), ("query", 40)):
            np.save(f"{name}.npy", tied(rows, seed=rows))
            np.save(f"{name}-groups.npy", np.arange(rows) % 3)
            np.save(f"{name}-targets.npy", np.arange(rows) / 2)
        cli("import rows.npy -o rows.zarr")

    @staticmethod
    def rewrite(file):
        values = np.load(file)
        np.save(file, values // 2 if "groups" in file else np.where(values % 2 == 0, np.nan, values))

    @pytest.mark.parametrize("question", ["-k 4", "--radius 1.5"])
    @pytest.mark.parametrize(
        "file",
        [
            "rows-groups.npy",
            "query-groups.npy",
        ],
    )
    def test_groups_before_an_update(self, file, question):
        groups = "--among same-group --group rows-groups.npy --query-group query-groups.npy"
        cli(f"{(line := f'search rows.zarr query.npy {question} {groups}')} -o out.zarr")
        self.rewrite(file)
        same_or_refused(line, "--update")

    def test_targets_before_an_update(self):
        """Rows without one are bad, and so no neighbors."""
        cli(f"{(line := 'search rows.zarr --target rows-targets.npy --bad-rows skip')} -o out.zarr")
        self.rewrite("rows-targets.npy")
        same_or_refused(line, "--update")

    @pytest.mark.parametrize("repeats_groups", [True, False])
    @pytest.mark.parametrize("file", ["rows-groups.npy", "query-groups.npy"])
    def test_groups_before_a_vote(self, file, repeats_groups):
        groups = "--among same-group --group rows-groups.npy --query-group query-groups.npy"
        cli(f"search rows.npy query.npy {groups} -o near.zarr")
        self.rewrite(file)
        line = "predict rows.npy query.npy --target rows-targets.npy"
        cli(f"{line} {groups} -o fresh.zarr")
        code = exit_code(f"{line} {groups * repeats_groups} --from near.zarr -o out.zarr")
        assert code == 2 or (code == 0 and chunks("out.zarr") == chunks("fresh.zarr"))

    def test_targets_before_a_vote(self):
        options = "rows.npy query.npy --target rows-targets.npy --bad-rows skip"
        cli(f"search {options} -o near.zarr")
        cli(f"predict {options} --from near.zarr -o out.zarr")
        self.rewrite("rows-targets.npy")
        same_or_refused(f"predict {options}", "--from near.zarr --overwrite")


def test_a_vote_is_refused_if_only_a_late_bad_row_differs():
    np.save("rows.npy", np.arange(1300.0)[:, None])
    for name, last_gap in (("then", 1200), ("now", 1201)):
        np.save(f"{name}.npy", np.where(np.isin(np.arange(1300), [*range(1100), last_gap]), np.nan, 7.0))
    cli("search rows.npy rows.npy --target then.npy --bad-rows skip -o near.zarr")
    cli("predict rows.npy rows.npy --target then.npy --from near.zarr -o same.csv")
    refusal("predict rows.npy rows.npy --target now.npy --from near.zarr -o other.csv")
    assert "other.csv" not in names()


@pytest.mark.parametrize("metric", ["hamming", "cosine"])
def test_a_model_takes_the_largest_values_that_its_metric_takes(metric):
    rows = np.random.default_rng(0).integers(1, 4, (40, 4)) * 4e307
    model = tileknn.fit(rows, metric=metric, output="model.zarr")
    found = tileknn.search(model, rows[:9])
    np.testing.assert_equal((found.distances, found.indices), oracle.nearest(rows, rows[:9], 5, metric))


def test_the_zero_rows_that_a_cosine_model_left_out_stay_out_under_another_metric():
    rows = np.random.default_rng(0).random((40, 3)) + 1
    rows[:10] = 0
    model = tileknn.fit(rows, metric="cosine", bad_rows="skip", output="model.zarr")
    found = tileknn.search(model, queries := np.full((1, 3), 0.1), metric="euclidean")
    distances, indices = oracle.nearest(rows[10:], queries, 5)
    np.testing.assert_equal((found.distances, found.indices), (distances, indices + 10))
    assert found.summary["skipped_training_rows"]["count"] == 10
