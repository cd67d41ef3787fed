"""Run the examples of a page in the working directory, as a reader would, from the top down.

| Block | What happens to it |
| --- | --- |
| `python` | It is run. The blocks of a page share their variables. |
| `sh` | It is run. A command must exit 0, unless its line ends in a comment such as `# exits 2`. |
| `toml` | It is saved under the name in its first line. |
| `cron` | Its command is run, with no environment. |
| `text` | It must be what the block before it printed, warnings included. `...` stands for any text. |

A block is passed over if `<!-- not run: the reason -->` stands on the line above it.
"""

import doctest
import io
import logging
import re
import shlex
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import matplotlib

from tests.commands import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(r"(<!-- not run[^\n]*\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Times, kernels and planned sizes depend on the machine, and the widths of columns follow from them.
_VARYING = re.compile(r"\(\d+\.\d s.*\)$|\b[\d.]+ (?:[kMG]B|bytes)\b", re.MULTILINE)
_FOLDER_SHOWN = "/data"


class Output(NamedTuple):
    """What an example printed, beside what the page shows and where it does so."""

    printed: str
    shown: str
    span: tuple[int, int]

    @property
    def is_current(self) -> bool:
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        shown, printed = (_VARYING.sub("~", text) for text in (self.shown, self.printed))
        return doctest.OutputChecker().check_output(shown, printed, flags)


def run_page(text: str) -> Iterator[Output]:
    """Run every example, and give each output that the page shows."""
    matplotlib.use("agg")  # No example opens a window.
    variables, printed = {}, ""
    for block in _BLOCK.finditer(text):
        is_exempt, language, code = block.groups()
        if is_exempt:
            continue
        if language == "text":
            printed = printed.replace(str(Path.cwd()), _FOLDER_SHOWN)
            yield Output(re.sub(" +\n", "\n", printed), code, block.span(3))
        elif language == "python":
            with _capturing("%(message)s") as output:
                exec(code, variables)
            printed = output.getvalue()
        elif language == "sh":
            printed = _run_shell(code)
        elif language == "toml":
            Path(code.split()[1]).write_text(code)
        elif language == "cron":
            _run_cron(code)
        else:
            raise ValueError(f"A block of {language} cannot be run. Mark it as not run.")


@contextmanager
def _capturing(warning_format: str) -> Iterator[io.StringIO]:
    handler = logging.StreamHandler(output := io.StringIO())
    handler.setFormatter(logging.Formatter(warning_format))
    logging.getLogger("tileknn").addHandler(handler)
    try:
        with redirect_stdout(output):
            yield output
    finally:
        logging.getLogger("tileknn").removeHandler(handler)


def _run_shell(script: str) -> str:
    """Run a script, and return what it printed. Lines of progress are left out."""
    lines = script.replace("\\\n", " ").splitlines()
    if not any(line.startswith("tileknn ") for line in lines):
        return _sh(script)
    return "".join(_run_ours(line) if line.startswith("tileknn ") else _sh(line) for line in lines)


def _run_ours(line: str) -> str:
    """Run a command of ours in this process, which saves seconds for each."""
    exits = re.search(r"# exits (\d+)", line)
    with _capturing("warning: %(message)s") as warnings:
        result = cli(shlex.join(shlex.split(line, comments=True)[1:]), int(exits[1]) if exits else 0)
    return warnings.getvalue() + "".join(re.findall("^error: .*\n", result.stderr, re.M)) + result.stdout


def _sh(script: str) -> str:
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def _run_cron(entry: str) -> None:
    command = entry.split(maxsplit=5)[5].replace("/opt/tileknn/bin", sysconfig.get_path("scripts"))
    log = Path("job.log.jsonl")
    runs = len(log.read_text().splitlines())
    subprocess.run(
        ["env", "-i", "sh", "-c", command.replace("/srv/scoring", str(Path.cwd()))], check=True, cwd="/"
    )
    assert len(log.read_text().splitlines()) == runs + 1
