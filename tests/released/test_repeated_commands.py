"""What release 0.2.0 has finished stays finished."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.commands import chunks, cli, contents, summary
from tileknn.jobs.outputs.files import output_at

# Commands of which the archive has no output, and the runs that 0.2.0 names in what they write.
RUNS = {
    "search table.zarr query.csv --among same-group --rows 2:9 -o a.zarr": {
        "a.zarr": "8a6490f3d8a9034fd40bf90e5fd25e4b"
    },
    "search table.zarr --radius 300 -k 2 --include-self -o a.npz": {
        "a.npz": "84f0df1d2e63ad0f85fdae19fa235c81"
    },
    "search images.npy --group digits.npy --among other-groups -o a.parquet/": {
        "a.parquet/": "781241522b4d5dc15a611b90bb8d2b34"
    },
    "search table.zarr --update -o a.zarr": {"a.zarr": "aa76f95e3e18c7c8f24c2b8247cbed8b"},
    "predict train.csv query.csv --label species --id sample --keep site -o a.csv --neighbors b.csv": {
        "a.csv": "3742ef1a3292f1b1ea6651c02b31b682",
        "b.csv": "3742ef1a3292f1b1ea6651c02b31b682",
    },
    "predict images.npy images.npy --label digits.npy --truth digits.npy --max-drift 1 -o a.zarr": {
        "a.zarr": "9468b362952c552ed3a79e3565e006f6"
    },
    "cv train.csv --target mass --id sample --group site -k 1,3 -o a.csv --save-model b.zarr": {
        "a.csv": "a8b93bd1efe1629b18bb6e52d210d88b",
        "b.zarr": "be15f54bbad3d5c5af1304a82df17ced",
    },
    "dedup train.csv --id sample --radius 0.5 --raw-text -o a.csv": {
        "a.csv": "062bcbc9c53985ca3574f044b5b5ff33-raw"
    },
}


@pytest.fixture(autouse=True)
def released(here):
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(here, filter="data")
    return json.loads(Path("index.json").read_text())


def test_its_answers_and_exports_are_already_done(released):
    before = contents("answers")
    lines = [f"{question} -o answers/{number}.zarr" for number, question in enumerate(released["questions"])]
    lines += [f"export {table.stem}.zarr -o {table}" for table in Path("answers").glob("*.csv")]
    for line in lines:
        assert summary(line)["already_done"], line
    assert contents("answers") == before


@pytest.mark.parametrize(("line", "runs"), RUNS.items(), ids=RUNS)
def test_a_command_names_its_run_as_it_did(line, runs):
    cli(line)
    assert {path: output_at(path, line.split()[0]).manifest().run for path in runs} == runs


@pytest.mark.parametrize(
    ("options", "output"), [("-k 3", "search"), ("--radius 300 --among other-groups", "radius")]
)
def test_its_searches_can_be_updated(options, output):
    line = f"search table.zarr {options}"
    assert summary(f"{line} --update -o {output}.zarr")["already_done"]
    cli("import query.csv --append -o table.zarr")
    cli(f"{line} --update -o {output}.zarr")
    cli(f"{line} -o fresh.zarr")
    assert chunks(f"{output}.zarr") == chunks("fresh.zarr")


def test_a_rescore_with_the_same_model_passes_over_its_inbox():
    before = contents("scored")
    assert summary("run job.toml --rescore")["skipped"] == 1 and contents("scored") == before
