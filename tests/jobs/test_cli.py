import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress

import numpy as np
import pytest

from tests.commands import TILEKNN, blobs, cli, names, summary, write_blobs, write_table
from tileknn.jobs.cli.commands import COMMANDS
from tileknn.jobs.settings.options import options_of, spelled


def printed_and_imported(command):
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", *TILEKNN[1:], *command.split()],
        capture_output=True,
        text=True,
        check=True,
    )
    return shown.stdout, {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    printed, imported = printed_and_imported("predict --help")
    assert "--metric" in printed and "typer" in imported
    assert not imported & {"numpy", "numba", "dask", "zarr", "pyarrow", "sklearn"}


def section(title, shown):
    return textwrap.dedent(re.search(rf"^{title}:\n((?:  .*\n)+)", shown, re.MULTILINE)[1])


def test_the_examples_of_the_help_work(here):
    (here / "inbox").mkdir()
    for seed, name in enumerate(("train.csv", "new.csv", "inbox/monday.csv")):
        values, labels = blobs(60, 2, seed=seed)
        write_table(name, sample=np.arange(60), length=values[:, 0], width=values[:, 1], species=labels)
    (here / "gone.txt").write_text("3\n4\n")
    (here / "job.toml").write_text(section("job.toml", cli("run --help").stdout))
    examples = [section("Example", cli(f"{name} --help").stdout).strip() for name in COMMANDS]
    for name, example in zip(COMMANDS, examples, strict=True):
        assert example.startswith(f"tileknn {name} ")
        assert summary(example.removeprefix("tileknn "))["status"] == "ok"
    assert names("scored")[-1] == "monday.parquet"
    assert set(section("Examples", cli("--help").stdout).splitlines()) <= {"tileknn demo", *examples}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_each_option_once_and_the_common_ones_first(name):
    shown = cli(f"{name} -h").stdout.partition("Common options:")[2]
    flags = re.findall(r"^  (?:-o, )?(--?[a-z-]+)", shown, re.MULTILINE)
    common = list(map(spelled, COMMANDS[name].common.split()))
    assert flags[: len(common)] == common and len(set(flags)) == len(flags)
    assert set(flags) >= {spelled(key) for key in options_of(name) if key != "client"}


@pytest.mark.skipif(shutil.which("bash") is None, reason="It needs bash.")
@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("tileknn de", "demo dedup delete"),
        ("tileknn predict a.csv --max-d", "--max-distance-quantile --max-drift"),
        ("tileknn cv a.csv --scale none,s", "none,standard"),
        ("tileknn search a.csv --among s", "same-group"),
        ("tileknn search --metric ha", "hamming haversine"),
        ("tileknn search a.csv -o ''", ""),  # Then bash offers files.
    ],
)
def test_bash_completes_a_line_and_imports_nothing_heavy(here, line, offered):
    (here / "tileknn").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tileknn "$@"\n')
    (here / "tileknn").chmod(0o755)
    script = (
        f'eval "$(./tileknn --show-completion; true)"; COMP_WORDS=({line}); COMP_CWORD={line.count(" ")}; '
        "PYTHONPROFILEIMPORTTIME=1 _tileknn_completion ./tileknn; echo ${COMPREPLY[*]}"
    )
    shown = subprocess.run(["bash", "--norc", "-c", script], capture_output=True, text=True, check=True)
    assert shown.stdout.strip() == offered
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "typer" in imported and not imported & {"numpy", "numba", "dask", "pydantic"}


def test_a_search_loads_neither_converters_nor_tables(here):
    write_blobs("rows.csv", 50)
    _, imported = printed_and_imported("search rows.csv --label kind -o out.zarr")
    assert "numba" in imported and not imported & {"pydantic", "rich.table"}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [("search", "Missing argument"), ("import -o a.zarr", "Missing argument"), ("fit a b", "extra argument")],
)
def test_too_few_or_too_many_arguments_are_refused(line, complaint):
    assert complaint in cli(line, 2).stderr


def test_an_import_does_not_wait_for_the_compiler(here):
    (here / "rows.csv").write_text("x,plan,y\n1,a,yes\n2,b,no\n")
    _, imported = printed_and_imported("import rows.csv --label y -o rows.zarr")
    assert "pyarrow" in imported and "numba" not in imported


def test_one_of_a_thing_is_no_plural(here):
    (here / "row.csv").write_text("x,plan\n1,a\n")
    shown = cli("import row.csv -o row.zarr")
    assert "1 number (x) and 1 category (plan)\nWrote row.zarr: 1 row (" in shown.stdout
    assert "of 1 row," in shown.stderr


def test_demo(here):
    assert summary("demo")["scores"]["accuracy"] > 0.95
    assert "report.html" in names("tileknn-demo") and summary("demo")["already_done"]


def test_a_terminal_gets_a_bar(here):
    write_blobs("rows.csv", 50)
    screen, terminal = pty.openpty()
    command = [*TILEKNN, *["predict", "rows.csv", "rows.csv", "--label", "kind", "-o", "out.csv"]]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as running:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # How Linux says that the terminal has closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert running.returncode == 0 and "━" in shown.decode() and "of 50 rows" in shown.decode()


def test_of_many_classes_only_the_worst_are_shown(here):
    (here / "rows.csv").write_text("x,kind\n" + "".join(f"{row / 2},c{row // 2}\n" for row in range(80)))
    shown = cli("predict rows.csv rows.csv --label kind -k 1 -o out.csv").stdout
    assert "The 30 classes with the lowest F1, of 40" in shown and shown.count("1.0000") == 3 * 30
