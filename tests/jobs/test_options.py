"""Every option of every command changes something or is refused. The cases come from the option table."""

import contextlib
import functools
import io
import json
import shutil
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster

import tileknn
from tests.commands import cli, names, refusal, summary, write_blobs
from tileknn.errors import TileknnError
from tileknn.jobs.commands.export import export
from tileknn.jobs.commands.info import info
from tileknn.jobs.commands.perform import perform
from tileknn.jobs.exit_codes import exit_code, failure
from tileknn.jobs.settings.options import INPUT, OPTIONS, Settings, options_of, spelled
from tileknn.pipeline.engine.executor import Threads
from tileknn.storage.store.manifest import ModelSettings, ReadingSettings

COMMANDS = "import search predict fit cv dedup outliers delete export info"

# A job is its options, and the keys `train`, `query` (TRAIN again, unless it is set) and `earlier`, which is
# copied to the output first. The features are named, so that a role must do more than take its column away.
PLAIN = {"train": "../rows.csv", "features": "a,b,c", "output": "out.zarr", "workers": 1, "k": 4}
OF_COMMAND = {
    "predict": {"label": "y"},
    "fit": {"label": "y"},
    "cv": {"label": "y", "weights": "uniform", "scale": "none", "folds": 2},
    "dedup": {"radius": 1.5},
    "delete": {"train": "out.zarr", "query": "../rows.csv/key", "earlier": "../named.zarr"},
    "export": {"train": "../near.zarr", "output": "out.parquet/"},
}
ARRAY = {"train": "../bytes.npy", "features": None, "label": "../labels.npy"}
REGRESSION = {"label": None, "target": "price"}


def sample(value, **beside):
    """A value to try, and what the job needs for the option to have any effect."""
    return value, beside


# By option, or by command and option.
SAMPLES = {
    "label": sample("y", label=None, train="../gaps.csv", features="b,c", bad_rows="skip"),
    "target": sample("price", label=None, train="../gaps.csv", features="b,c", bad_rows="skip"),
    ("info", "label"): sample("y"),
    ("info", "target"): sample("price"),
    "id": sample("key"),
    "group": sample("shop"),
    "time": sample("day"),
    "prefer": sample("price"),
    "truth": sample("y2"),
    "query_id": sample("key"),
    "query_group": sample("day", group="shop", among="other-groups"),
    "features": sample("a,b"),
    "feature_dim": sample("band", **ARRAY | {"train": "../cube.zarr", "label": "kind"}),
    "drop": sample("b"),
    "keep": sample("shop"),
    "categorical": sample("c"),
    "impute": sample("median", train="../gaps.csv", bad_rows="skip"),
    ("info", "impute"): sample("median", train="../gaps.csv"),
    "rows": sample("3:9"),
    "bad_rows": sample("skip", train="../gaps.csv"),
    "missing_chunks": sample("fill", **ARRAY | {"train": "../holed.zarr"}),
    "header": sample(True, train="../numbered.csv", features=None, label="3"),
    "separator": sample("~", train="../tildes.csv"),
    "decimal": sample("comma", train="../commas.csv"),
    "encoding": sample("cp1252", train="../western.csv", id="key"),
    "na_is_text": sample(True, train="../regions.csv", label="y"),
    "k": sample(2),
    "radius": sample(0.5),
    "among": sample("other-groups", group="shop"),
    ("dedup", "among"): sample("same-group", group="shop"),
    "where": sample("day >= 3"),
    "include_self": sample(True, query=None),
    "metric": sample("manhattan"),
    "p": sample(1, metric="minkowski"),
    "packed_bits": sample(True, **ARRAY, metric="hamming"),
    "weights": sample("distance"),
    "temperature": sample(0.1, weights="softmax"),
    "ties": sample("lowest"),
    "class_weight": sample("balanced"),
    "scale": sample("minmax"),
    "column_weights": sample("a=0.1,b=3"),
    "min_variance": sample(2),
    "pca": sample(1),
    "proba": sample(True),
    "coverage": sample(0.9),
    "min_confidence": sample(0.9),
    "max_distance_quantile": sample(0.1),
    "folds": sample(3),
    "holdout": sample(0.3, folds=None),
    "sample": sample(40),
    "seed": sample(1),
    "scoring": sample("macro_f1"),
    "output": sample("other.zarr"),
    ("export", "output"): sample("other.csv", workers=None),
    "overwrite": sample(True, earlier="../near.zarr"),
    ("export", "overwrite"): sample(True, earlier="../parts.parquet"),
    "append": sample(True, train="../shifted.csv", earlier="../dataset.zarr"),
    "upsert": sample(True, train="../shifted.csv", earlier="../named.zarr"),
    ("delete", "encoding"): sample("cp1252", query="../western.csv/key"),
    "update": sample(True, train="../grown.zarr", query=None, earlier="../stale.zarr"),
    "from_": sample("../near.zarr"),
    "save_model": sample("model.zarr"),
    "report": sample("report.html"),
    "neighbors": sample("neighbors.csv"),
    "raw_text": sample(True, id="key", output="out.csv", workers=None),
    "min_accuracy": sample(1),
    "max_rmse": sample(0, **REGRESSION),
    "max_unanswered": sample(0, query="../gaps.csv", bad_rows="skip"),
    "max_drift": sample(0.1, query="../shifted.csv"),
    "dry_run": sample(True),
    "quiet": sample(False),
    "memory": sample("777MB"),
    "workers": sample(3),
    "cluster": sample("../working.json", workers=None),
    "client": sample("a client", workers=None),
    "worker_wait": sample(0.01, cluster="../empty.json", workers=None, worker_wait=0),
    "scratch": sample("scratch", output=None),
    "block_rows": sample(32),
    "span_rows": sample(50),
}


class Context(NamedTuple):
    """A job, and the options to try on it. Each must change something, unless it is listed here."""

    commands: str
    job: dict
    tried: str  # Options, or the names of their groups.
    refused: str = ""
    moot: str = ""  # Other data in the same place would need them, or they repeat what is stored.


TEXT = "header separator decimal encoding na_is_text"
FOR_CLASSES = "ties class_weight proba min_confidence min_accuracy"
VOTES = "weights temperature ties class_weight coverage min_confidence max_distance_quantile"
TRANSFORMS = "scale min_variance pca"
CONTEXTS = {
    "plain": Context("import fit cv outliers export info", {}, " ".join(OPTIONS)),
    "few ids": Context("delete", {}, " ".join(OPTIONS), moot="memory"),
    "no --among": Context("search predict dedup", {}, " ".join(OPTIONS), refused="group"),
    "--among": Context("search predict", {"among": "other-groups"}, "group"),
    "dedup --among": Context("dedup", {"among": "same-group"}, "group"),
    "no groups": Context("search predict dedup", {"group": None}, "among", refused="among"),
    "no QUERY": Context(
        "search", {"query": None}, "query_id query_group max_drift rows", "query_id query_group max_drift"
    ),
    "regression": Context(
        "predict fit cv", REGRESSION, f"{VOTES} {FOR_CLASSES} scoring", f"{FOR_CLASSES} scoring"
    ),
    "classes": Context("predict", {"label": "y", "target": None}, "max_rmse", "max_rmse"),
    "no outcome": Context("fit", {"label": None, "weights": None}, VOTES, VOTES),
    "other metric": Context("search fit", {"metric": "euclidean"}, "p packed_bits", "p packed_bits"),
    "other weights": Context("predict cv", {"weights": "uniform"}, "temperature", "temperature"),
    "array": Context(
        "search cv dedup info", ARRAY | {"id": None}, f"{TEXT} missing_chunks", f"{TEXT} missing_chunks"
    ),
    "table": Context(
        "import fit predict", {"train": "../rows.csv", "label": "y"}, "missing_chunks", "missing_chunks"
    ),
    "Parquet": Context(
        "search",
        {"train": "../rows.parquet", "label": None},
        TEXT,
        refused="header separator encoding",
        moot="decimal na_is_text",
    ),
    "glob": Context("search", ARRAY | {"train": "../byte*.npy", "label": None, "id": None}, TEXT, moot=TEXT),
    "text QUERY": Context("search", {"train": "../dataset.zarr", "query": "../tildes.csv"}, "separator"),
    "dataset": Context(
        "search cv",
        {"train": "../western.zarr", "features": None, "label": "y", "id": None},
        f"{TEXT} missing_chunks drop categorical column_weights {TRANSFORMS}",
        refused="header separator decimal na_is_text missing_chunks",
        moot="encoding",
    ),
    "model": Context(
        "predict dedup",
        {"train": "../model.zarr", "query": "../rows.csv", "features": None, "label": None},
        f"features drop categorical k metric column_weights {TRANSFORMS} {VOTES}",
        refused=f"features drop categorical column_weights {TRANSFORMS}",
    ),
    "model and QUERY": Context("search", {"train": "../model.zarr", "query": "../gaps.csv"}, "impute"),
    "model alone": Context("search dedup", {"train": "../model.zarr", "query": None}, "impute", "impute"),
    "info on a store": Context(
        "info",
        {"train": "../western.zarr", "features": None, "label": None, "id": None},
        INPUT,
        refused=" ".join(options_of("info").keys() - {"label", "encoding"}),
        moot="label encoding",
    ),
    "--from": Context(
        "predict",
        {"from_": "../near.zarr", "train": "../rows.csv"},
        f"k metric column_weights {TRANSFORMS} {VOTES} rows impute block_rows span_rows",
        refused=f"metric column_weights {TRANSFORMS} rows impute block_rows span_rows",
    ),
    "loo": Context(
        "cv",
        {"folds": "loo"},
        f"seed holdout time column_weights {TRANSFORMS}",
        f"seed holdout time {TRANSFORMS}",
    ),
    "a sample by time": Context("cv", {"time": "day", "sample": 60}, "seed"),
    "by time": Context("cv", {"time": "day"}, "seed group", "seed group"),
    "no output": Context(
        "search cv",
        {"output": None, "earlier": None},
        "overwrite update raw_text proba",
        "overwrite update raw_text proba",
    ),
    "a store as output": Context(
        "search dedup", {"output": "out.zarr"}, "raw_text scratch", "raw_text scratch"
    ),
    "a graph as output": Context("search", {"output": "out.ivecs"}, "keep radius", "keep radius"),
    "a single file": Context(
        "export",
        {"output": "out.npz", "workers": None},
        "cluster workers raw_text",
        "cluster workers raw_text",
    ),
    "threads": Context("import export", {"cluster": None, "worker_wait": None}, "worker_wait", "worker_wait"),
    "a running cluster": Context(
        "search", {"cluster": "../working.json", "workers": None}, "workers client", "workers client"
    ),
}


def job_of(command, changes):
    job = PLAIN | OF_COMMAND.get(command, {}) | changes
    return {key: value for key, value in job.items() if key in options_of(command) or key not in OPTIONS}


def cases():
    for title, context in CONTEXTS.items():
        for command in context.commands.split():
            for name, option in options_of(command).items():
                if name in context.tried.split() or option.group == context.tried:
                    yield pytest.param(command, name, context, id=f"{command} {spelled(name)}, {title}")


def write_inputs():
    rng, count = np.random.default_rng(0), 130
    rows = pd.DataFrame(
        {
            "key": [f"=é{number}" for number in rng.permutation(count)],
            "a": rng.normal(size=count).round(3),
            "b": rng.normal(scale=3, size=count).round(3),
            "c": rng.integers(0, 3, count),
            "y": rng.choice(list("ppqr"), count),
            "y2": rng.choice(list("pq"), count),
            "price": rng.normal(size=count),
            "shop": rng.integers(0, 6, count),
            "day": rng.integers(0, 9, count),
        }
    )
    rows.to_csv("rows.csv", index=False)
    rows.to_parquet("rows.parquet")
    rows.to_csv("tildes.csv", index=False, sep="~")
    rows.to_csv("western.csv", index=False, encoding="cp1252")
    rows.assign(a=rows.a + 5).to_csv("shifted.csv", index=False)
    rows.assign(y=rows.y.replace("r", "NA")).to_csv("regions.csv", index=False)
    rows[["a", "b", "c", "shop"]].to_csv("numbered.csv", index=False, header=["0.4", "7.1", "2", "1"])
    ambiguous = rows.assign(a=rng.uniform(1, 9, count), b=rng.uniform(1, 9, count), price=1)
    ambiguous.to_csv("commas.csv", index=False, sep="\t", decimal=",", float_format="%.3f")
    gaps = {name: rows[name].where(rows.index != at) for at, name in enumerate(("a", "y", "price"))}
    rows.assign(**gaps).to_csv("gaps.csv", index=False)
    np.save("bytes.npy", values := rng.integers(0, 4, (count, 3), np.uint8))
    np.save("labels.npy", rng.integers(0, 3, count))
    zarr.create_array("holed.zarr", shape=values.shape, chunks=(10, 3), dtype="f8")[10:] = values[10:]

    cube = {
        "values": (("band", "y", "x"), rng.normal(size=(3, 13, 10))),
        "kind": (("y", "x"), values[:, 0].reshape(13, 10)),
    }
    xr.Dataset(cube).to_zarr("cube.zarr", consolidated=False)

    read = {"features": "a,b,c", "label": "y"}
    tileknn.import_data("rows.csv", **read, output="dataset.zarr")
    tileknn.import_data("western.csv", **read, encoding="cp1252", output="western.zarr")
    tileknn.import_data("rows.csv", **read, id="key", output="named.zarr")
    tileknn.fit("rows.csv", **read, output="model.zarr")
    tileknn.search("rows.csv", "rows.csv", features="a,b,c", id="key", k=4, output="near.zarr")
    tileknn.search("bytes.npy", output="parts.parquet/")
    tileknn.import_data("rows.csv", **read, output="grown.zarr")
    tileknn.search("grown.zarr", features="a,b,c", k=4, output="stale.zarr")
    tileknn.import_data("shifted.csv", append=True, output="grown.zarr")


def run(command, job, client):
    options = {name: value for name, value in job.items() if name in options_of(command)}
    if "client" in options:
        options["client"] = client
    try:
        if command == "export":
            return export(job["train"], options)
        if command == "info":
            return info(job["train"], options, verify=True)
        query = (
            job.get("query", job["train"]) if command in ("search", "predict", "outliers", "delete") else None
        )
        return perform(command, job["train"], query, options).summary
    except TileknnError as error:
        return failure(error)


def written():
    """The files here. A manifest repeats the options, used or not, so it is no evidence."""
    paths = (path for path in Path().rglob("*") if not str(path).startswith("."))
    has_manifest = ("zarr.json", "report.html")
    return {
        str(path): path.is_file() and path.name not in has_manifest and path.read_bytes() for path in paths
    }


@pytest.fixture(scope="module")
def observe(tmp_path_factory):
    """A function that runs a job in an empty folder, and returns all that can be seen of it."""
    root = tmp_path_factory.mktemp("options")
    with contextlib.chdir(root):
        write_inputs()
    local = {"host": "127.0.0.1", "protocol": "tcp", "processes": False, "dashboard_address": "127.0.0.1:0"}

    @functools.cache
    def observed(command, text):
        job, folder, progress = json.loads(text), root / "job", io.StringIO()
        shutil.rmtree(folder, ignore_errors=True)  # Summaries name it, so all jobs have the same.
        folder.mkdir()
        threads = mock.patch.object(Threads, "__init__", autospec=True, side_effect=Threads.__init__)
        with contextlib.chdir(folder), contextlib.redirect_stderr(progress), threads as started:
            if job.get("earlier"):
                shutil.copytree(job["earlier"], job.get("output", job["train"]))
            found = run(command, job, client)
            if command == "fit" and Path("out.zarr").exists():  # Its rules for votes show only in use.
                run("predict", {"train": "out.zarr", "query": job["train"], "output": "votes.zarr"}, client)
            return {
                "code": exit_code(found),
                "summary": {key: found[key] for key in found.keys() - {"seconds", "peak_memory"}},
                "files": written(),
                "shows progress": "%" in progress.getvalue(),
                "threads": [call.args[1:] for call in started.call_args_list],
            }

    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **local) as working,
        LocalCluster(n_workers=0, **local) as empty,
        Client(working, set_as_default=False) as client,
    ):
        for name, cluster in (("working", working), ("empty", empty)):
            (root / f"{name}.json").write_text(json.dumps({"address": cluster.scheduler_address}))
        yield lambda command, job: observed(command, json.dumps(job, sort_keys=True))


@pytest.mark.parametrize(("command", "name", "context"), list(cases()))
def test_an_option_changes_something_or_is_refused(observe, command, name, context):
    value, beside = SAMPLES.get((command, name)) or SAMPLES[name]
    job = job_of(command, beside | context.job)
    given = observe(command, job | {name: value})
    error = given["summary"].get("error", "")
    if name in context.refused.split():
        assert given["code"] == 2 and (spelled(name) in error or "other columns" in error), error
        assert not given["files"]
        return
    assert not error or name == "worker_wait"
    if name in context.moot.split():
        assert given == observe(command, job)
    else:
        assert given != observe(command, job)


@pytest.mark.parametrize("command", COMMANDS.split())
def test_the_same_job_looks_the_same_twice(observe, command):
    """Otherwise any option would seem to change something."""
    job = job_of(command, {})
    assert observe(command, job) == observe(command, job | {"once more": True})
    assert observe(command, job)["code"] == 0


def test_every_command_and_option_is_tried():
    tried = {tuple(case.values[:2]) for case in cases()}
    assert tried == {(command, name) for name, one in OPTIONS.items() for command in one.commands.split()}


def test_stores_keep_their_settings_under_the_names_of_the_options():
    """A renamed option would be lost from them, or change their format."""
    for record, command in ((ReadingSettings, "import"), (ModelSettings, "fit")):
        assert {one.name for one in fields(record)} <= Settings().identity(command).keys()


def test_defaults_come_from_the_search_the_model_the_dataset_and_the_table_in_turn(here):
    write_blobs("rows.csv", 40, b=lambda b: np.where(b > 1, "high", "low"))
    cli("import rows.csv --label kind --impute median -o table.zarr")
    cli("fit table.zarr -k 3 --metric manhattan --weights distance --scale minmax -o fitted.zarr")
    cli("search fitted.zarr rows.csv -k 7 --metric chebyshev -o found.zarr")

    def resolved(line):
        cli(f"{line} -o out.zarr --overwrite")
        settings = summary("info out.zarr")["settings"]
        return [settings[name] for name in ("k", "metric", "weights", "scale", "impute")]

    assert resolved("predict table.zarr rows.csv") == [5, "euclidean", "uniform", "standard", "median"]
    assert resolved("predict fitted.zarr rows.csv") == [3, "manhattan", "distance", "minmax", "median"]
    line = "predict fitted.zarr rows.csv --from found.zarr"
    assert resolved(line) == [7, "chebyshev", "distance", "minmax", "median"]
    assert resolved(f"{line} -k 2 --weights uniform") == [2, "chebyshev", "uniform", "minmax", "median"]
    k, *others = resolved("cv fitted.zarr --folds 2")
    assert k[:3] == [1, 3, 5] and others == [["manhattan"], ["uniform", "distance"], ["minmax"], "median"]


def test_an_option_that_is_left_off_is_never_refused():
    rows = np.arange(12.0).reshape(6, 2)
    off = {"overwrite": False, "raw_text": False, "missing_chunks": "fail", "class_weight": "none"}
    assert len(tileknn.predict(rows, rows, target=rows[:, 0], **off).prediction) == 6


def test_the_options_of_cv_alone_do_not_stop_its_model(here):
    write_blobs("rows.csv", 40)
    cli("cv rows.csv --label kind -k 3 --scratch work --overwrite --save-model model.zarr")
    assert names() == ["model.zarr", "rows.csv", "work"]


def test_the_options_of_an_inbox_serve_all_of_its_files(here):
    write_blobs("rows.csv", 40)
    cli("fit rows.csv --label kind -o model.zarr")
    Path("in").mkdir()
    pd.read_csv("rows.csv").to_parquet("in/first.parquet")
    job = 'model = "model.zarr"\nquery = "in/*"\nreport = "out/{stem}.html"\n'
    job += 'separator = ";"\nraw_text = true\n'
    Path("job.toml").write_text(job + 'output = "out/{stem}.parquet"')
    assert "raw_text" in refusal("run job.toml")
    Path("job.toml").write_text(job + 'output = "out/{stem}.csv"')
    cli("run job.toml")
    Path("out/first.html").unlink()
    cli("run job.toml")
    assert {"first.csv", "first.html"} <= set(names("out"))
