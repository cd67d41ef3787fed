"""The manual's examples run, and the manual keeps up with the options."""

import doctest
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from benchmarks.workloads import FASHION
from tests.commands import blobs, cli
from tileknn.jobs import api, estimators
from tileknn.jobs.settings.options import OPTIONS, spelled

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"(<!-- not run[^\n]*\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture
def users_files(here):
    """What the examples take a user to have."""
    rows, labels = blobs(120)
    species = np.array(["adelie", "gentoo", "chinstrap"])[labels]
    table = pd.DataFrame(rows, columns=list("abcd")).assign(
        species=species, sample=[f"s{n}" for n in range(120)]
    )
    for folder in ("inbox", "shards"):
        (here / folder).mkdir()
    table.to_csv("train.csv", index=False)
    table.to_parquet("inbox/monday.parquet")
    table.drop(columns="species").to_csv("new.csv", index=False)
    table[5:9].assign(a=0).to_csv("corrections.csv", index=False)
    table.drop(columns="sample").to_csv("query.csv", index=False)
    for name in ("train", "new", "embeddings"):
        np.save(name, rows)
    np.savez("shards/1.npz", x=rows, y=labels)
    Path("labels.txt").write_text("\n".join(species))
    with h5py.File("data.h5", "w") as file:
        file["train"], file["test"] = rows, rows[:9]
    with h5py.File("cells.h5ad", "w") as file:
        file["obsm/X_pca"], file["obs/cell_type"] = rows, labels


def run_shell(script):
    """Commands of ours run in this process, which saves seconds for each."""
    variables, printed = {}, ""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(re.sub(r"\$(\w+)", lambda name: variables[name[1]], line), comments=True)
        if words[0] == "tileknn":
            printed += cli(shlex.join(words[1:])).stdout
        else:
            name, value = words[0].split("=")
            variables[name] = value
    return printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page, users_files, here):
    text, printed = page.read_text(), ""
    for exempt, language, code in EXAMPLE.findall(text):
        if exempt or (str(FASHION) in code and not FASHION.exists()):
            continue
        if language == "python":
            exec(code, {})
        elif language == "toml":
            Path(code.split()[1]).write_text(code)
        elif language == "sh" and "tileknn " in code:
            printed = run_shell(code)
        elif language == "text" and printed:
            assert code in re.sub(" +\n", "\n", printed)
        elif language == "cron":
            command = code.split(maxsplit=5)[5].replace("/opt/tileknn/bin", sysconfig.get_path("scripts"))
            runs = len(Path("job.log.jsonl").read_text().splitlines())
            subprocess.run(
                ["env", "-i", "sh", "-c", command.replace("/srv/scoring", str(here))], check=True, cwd="/"
            )
            assert len(Path("job.log.jsonl").read_text().splitlines()) == runs + 1
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists(), target


def test_every_option_is_in_the_manual():
    manual = (ROOT / "docs/reference/commands.md").read_text()
    assert [
        name for name, option in OPTIONS.items() if option.metavar != "" and f"{spelled(name)}" not in manual
    ] == []


@pytest.mark.parametrize("module", [api, estimators])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
