import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.commands import TILEKNN, cli, names, summary, write_blobs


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
