"""What earlier releases stored still opens, answers and grows. `record.py` makes the archives."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

from tests.commands import chunks, cli, contents, summary

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def released(request, here):
    with tarfile.open(request.param) as archive:
        archive.extractall(here, filter="data")
    return json.loads(Path("index.json").read_text())


of_version_1 = pytest.mark.parametrize("released", ARCHIVES[:1], indirect=True, ids=["format-1"])
of_version_2 = pytest.mark.parametrize("released", ARCHIVES[1:2], indirect=True, ids=["format-2"])


def arrays(path):
    return {name: array[...] for name, array in zarr.open_group(path, mode="r").arrays()}


def stored_summary(path):
    return zarr.open_group(path, mode="r").attrs["tileknn"]["summary"]


def reverse_rows(file):
    if file.suffix == ".npy":
        np.save(file, np.load(file)[::-1])
    elif file.suffix == ".parquet":
        pd.read_parquet(file)[::-1].to_parquet(file, index=False)
    else:
        lines, header = file.read_bytes().splitlines(keepends=True), int(file.name != "comma.csv")
        file.write_bytes(b"".join(lines[:header] + lines[header:][::-1]))


def test_every_store_opens_whole(released):
    kinds = set()
    for path, names in released["stores"].items():
        facts = summary(f"info {path} --verify")
        shapes = {name: list(values.shape) for name, values in arrays(path).items()}
        assert {name: one["shape"] for name, one in facts["arrays"].items()} == shapes
        assert sorted(shapes) == names and facts["verified_chunks"] >= len(names)
        kinds.add(facts["kind"])
    assert kinds - {"dedup", "outliers"} == {"dataset", "model", "search", "predict", "cv"}


def test_tables_and_reports_are_still_known(released):
    known = {name: summary(f"info {name}")["kind"] for name in ("scored.csv", "near.parquet", "scored.html")}
    assert known == {"scored.csv": "predict", "near.parquet": "search", "scored.html": "report"}


def test_models_and_datasets_give_the_same_answers(released):
    for number, question in enumerate(released["questions"]):
        now, then = summary(f"{question} -o {number}.zarr"), stored_summary(f"answers/{number}.zarr")
        assert chunks(f"{number}.zarr") == chunks(f"answers/{number}.zarr"), question
        if "roc_auc" not in then.get("scores", {}):  # It came with 0.3.0.
            now.get("scores", {}).pop("roc_auc", None)
        for key in ("scores", "statuses", "results", "skipped_training_rows"):
            assert now.get(key) == then.get(key), question


def test_results_export_and_report(released):
    for expected in Path("answers").glob("*.csv"):
        cli(f"export {expected.stem}.zarr -o again-{expected.name}")
        assert Path(f"again-{expected.name}").read_bytes() == expected.read_bytes()
    for name in ("classes", "numbers", "cv"):
        cli(f"report {name}.zarr -o {name}.html")
        assert "Settings" in Path(f"{name}.html").read_text()


@pytest.mark.parametrize(
    ("dataset", "source"),
    [
        ("table", "train.csv"),
        ("targets", "train.csv"),
        ("skipped", "dirty.csv --bad-rows skip"),
        ("comma", "comma.csv"),
        ("images", "images.npy --label digits.npy"),
        ("long", "long.parquet"),
    ],
)
def test_datasets_take_appends(released, dataset, source):
    before = arrays(f"{dataset}.zarr")
    line = f"import {source} --append -o {dataset}.zarr"
    again = summary(line)
    assert again["appended"] == 0 and again["warnings"] == []
    for name in filter(Path.exists, map(Path, source.split())):
        reverse_rows(name)
    done = summary(line)
    assert done["appended"] == len(before["features"]) and "twice" in done["warnings"][-1]
    cli(f"info {dataset}.zarr --verify")
    for name, values in arrays(f"{dataset}.zarr").items():
        twice = before[name] if name == "classes" else np.concatenate([before[name], before[name][::-1]])
        np.testing.assert_array_equal(values, twice, strict=True)


def test_an_append_keeps_whole_chunks_and_is_not_repeated(released):
    before = arrays("grown.zarr")["features"]
    assert summary("import more.npy --append -o grown.zarr")["already_done"]
    np.save("new.npy", np.array([[1, 2]], np.uint8))
    cli("import new.npy --append -o grown.zarr")
    assert np.array_equal(arrays("grown.zarr")["features"], np.vstack([before, [[1, 2]]]))


@of_version_2
@pytest.mark.parametrize("copy", ["", "fit mixed-model.zarr", "import mixed-model.zarr"])
def test_a_stores_categories_are_still_compared_by_value(released, copy):
    rows, store = pd.read_csv("query.csv"), "copy.zarr" if copy else "mixed-model.zarr"
    rows.assign(site=rows["site"].map("0{}.00".format)).to_csv("respelled.csv", index=False)
    if copy:
        cli(f"{copy} -o {store}")
    plain = summary(f"search {store} query.csv --impute median -o query.zarr")
    respelled = summary(f"search {store} respelled.csv --impute median -o respelled.zarr")
    assert chunks("respelled.zarr") == chunks("query.zarr")
    assert respelled["features"] == plain["features"] and "site" in plain["features"]["categories"]
    if copy.startswith("import"):
        for name in ("query", "respelled"):
            cli(f"import {name}.csv --append -o {store}")
        features = arrays(store)["features"][-2 * len(rows) :]
        np.testing.assert_array_equal(*np.split(features, 2))
    assert summary(f"info {store} --verify")["format_version"] == 2


def test_a_finished_job_stays_finished_or_is_refused_if_it_is_of_format_1(released):
    is_version_1 = summary("info table.zarr")["format_version"] == 1
    for line in released["stored"]:
        # These two datasets have been changed since their first import.
        if line.startswith(("run", "import grown.npy")) or line.endswith("site -o living.zarr"):
            continue
        if is_version_1 and "--append" not in line:
            assert "--overwrite" in cli(line, 2).stderr, line
        else:
            assert summary(line)["already_done"], line
    assert summary("run job.toml")["skipped"] == 1


def test_an_inboxs_outputs_outlast_a_new_model_and_new_gates(released):
    before = contents("scored")
    cli("fit table.zarr -k 1 -o scaled-model.zarr --overwrite")
    Path("job.toml").write_text(Path("job.toml").read_text() + "min_accuracy = 1")
    assert summary("run job.toml")["skipped"] == 1 and contents("scored") == before
    assert summary("info scored/monday.csv")["inputs"]["train"]["paths"][0].endswith("scaled-model.zarr")


@of_version_1
def test_a_glob_of_files_that_a_dataset_never_knew_apart(released):
    header, *lines = Path("train.csv").read_bytes().splitlines(keepends=True)
    Path("lab").mkdir()
    for name, rows in (("1", lines[:40]), ("2", lines[40:])):
        Path(f"lab/{name}.csv").write_bytes(b"".join([header, *rows]))
    shutil.copy("query.csv", "lab/0.csv")
    done = summary("import lab/*.csv --append -o table.zarr")
    assert done["rows"] == 120 and sum("passed over" in one for one in done["warnings"]) == 2
    done = summary("import lab/*.csv train.csv --append -o table.zarr")
    assert done["rows"] == 120 and done["warnings"] == []


@of_version_1
@pytest.mark.parametrize(
    ("dataset", "column", "change"),
    [
        ("table", "sample", "9{}"),
        ("table", "species", "new {}"),
        ("table", "site", "9{}"),
        ("targets", "mass", "1{}"),
    ],
)
def test_old_features_with_other_roles_are_new_rows(released, dataset, column, change):
    rows = pd.read_csv("train.csv", dtype=str, keep_default_na=False)
    Path("lab").mkdir()
    rows[:40].to_csv("lab/old.csv", index=False)
    rows[40:].assign(**{column: rows[column][40:].map(change.format)}).to_csv("lab/new.csv", index=False)
    nights = [summary(f"import lab/*.csv --append -o {dataset}.zarr") for _ in range(2)]
    assert [night["appended"] for night in nights] == [len(rows) - 40, 0]
    features = arrays(f"{dataset}.zarr")["features"]
    assert np.array_equal(features[len(rows) :], features[40 : len(rows)])


@of_version_1
@pytest.mark.parametrize(
    ("dataset", "source"),
    [("targets", "train.csv"), ("skipped", "dirty.csv --bad-rows skip"), ("long", "long.parquet")],
)
def test_the_same_rows_in_other_bytes_are_not_doubled(released, dataset, source):
    file = Path(source.split()[0])
    if file.suffix == ".csv":
        file.write_bytes(file.read_bytes() + b"\n")
    else:
        pd.read_parquet(file).to_parquet(file, row_group_size=1000)
    done = summary(f"import {source} --append -o {dataset}.zarr")
    assert done["appended"] == 0 and "passed over" in done["warnings"][0]


@of_version_1
def test_a_store_reads_later_files_as_it_read_its_own(released):
    Path("more.csv").write_text("a,b,c,mass,species,sample,site\n1,1,1,1,NA,1,1\n1,1,1,1, gentoo,2,1\n")
    cli("import more.csv --append -o table.zarr")
    cli("fit table.zarr -k 1 -o again.zarr")
    assert sorted(arrays("again.zarr")["classes"]) == [" gentoo", "NA", "adélie", "gentoo"]
    assert summary("predict again.zarr more.csv -o more.zarr")["scores"]["accuracy"] == 0.5


@of_version_1
def test_a_file_that_it_does_not_remember_brings_no_deleted_row_back(released):
    pd.read_csv("train.csv")[:9].to_csv("first.csv", index=False)
    pd.read_csv("train.csv")[:1].to_csv("gone.csv", index=False)
    cli("delete targets.zarr gone.csv")
    assert "bring back" in cli("import first.csv --append -o targets.zarr", 2).stderr


def test_rows_can_be_deleted_and_corrected(released):
    table = pd.read_csv("train.csv")
    table[:3].to_csv("gone.csv", index=False)
    (changed := table[5:7].assign(mass=1.0)).to_csv("changed.csv", index=False)
    assert summary("delete targets.zarr gone.csv")["deleted"] == 3
    assert (
        summary("import changed.csv --upsert -o targets.zarr").items()
        >= {"replaced": 2, "warnings": []}.items()
    )
    assert summary("import train.csv --append -o targets.zarr")["appended"] == 0
    cli("info targets.zarr --verify")
    cli("import targets.zarr -o live.zarr")
    live, expected = arrays("live.zarr"), pd.concat([table.drop([0, 1, 2, 5, 6]), changed])
    assert (live["id"].tolist(), live["target"].tolist()) == (
        expected["sample"].tolist(),
        expected.mass.tolist(),
    )
