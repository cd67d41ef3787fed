"""The `tileknn` program: it runs a command, and tells how that went. It imports nothing heavy until then."""

import gc
import importlib
import io
import json
import logging
import os
import signal
import sys
from types import FrameType
from typing import Any, cast

from tileknn.errors import InputError, TileknnError
from tileknn.jobs.cli.parsing import make_app
from tileknn.jobs.cluster import slurm
from tileknn.jobs.exit_codes import Terminated, exit_code, failure, log_warnings
from tileknn.jobs.settings.options import options_of
from tileknn.jobs.settings.spelling import on_command_line, respelled
from tileknn.jobs.summary import Info, JobName, Summary
from tileknn.jobs.text import printable


def _perform(name: str, arguments: list[Any], options: dict[str, Any]) -> Summary | Info:
    """Run a command, importing no other."""
    if name == "demo":
        from tileknn.jobs.commands.demo import demo

        return demo(options["output"] or "tileknn-demo")
    if name == "run":
        from tileknn.jobs.commands.run.job import run_job_file

        return run_job_file(*arguments, **options)
    if name == "info":
        from tileknn.jobs.commands.info import info

        return info(arguments[0], verify=options.pop("verify"), options=options)
    if name not in ("cv", "delete") and options["output"] is None and not options.get("dry_run"):
        raise InputError(f"{name} needs somewhere to write: add `-o OUT`.")
    if name == "report":
        from tileknn.jobs.commands.report import report

        return report(arguments[0], options["output"], overwrite=options["overwrite"])
    if name == "export":
        from tileknn.jobs.commands.export import export

        return export(arguments[0], options)
    from tileknn.jobs.commands.perform import perform

    train, query, *_ = *arguments, None
    log_warnings(summary := perform(cast(JobName, name), train, query, options).summary)
    return summary


def _finish_starting(name: str) -> None:
    """Import what the command needs, and turn on the garbage collector if `main` has turned it off.

    Imports leave many objects and little garbage. Once they are frozen, no collection passes over them.
    """
    if gc.isenabled():
        return
    if "metric" in options_of(name):  # It searches.
        for module in ("api", "commands.query"):
            importlib.import_module(f"tileknn.jobs.{module}")
    gc.freeze()
    gc.enable()


def _conclude(name: str, arguments: list[Any], options: dict[str, Any], repeated: list[str]) -> int:
    """Run a command, tell how it went, and return the exit code."""
    from tileknn.jobs.display.plain import print_paragraphs
    from tileknn.jobs.display.summaries import describe

    as_json = options.pop("json")
    try:
        _finish_starting(name)
        if repeated:
            raise InputError(f"`{repeated[0]}` is given twice. Give it once; a list takes commas, as in A,B.")
        summary = _perform(name, arguments, options)
    except (TileknnError, OSError, KeyboardInterrupt) as raised:
        summary = failure(raised)
    summary = respelled(summary, on_command_line)
    if error := summary.get("error"):
        print(f"error: {printable(error)}", file=sys.stderr)
    if as_json:
        print(json.dumps(summary))
    elif not error:
        print_paragraphs(describe(summary))
    return exit_code(summary)


app = make_app(_conclude)


def _terminate(_number: int, _frame: FrameType | None) -> None:
    raise Terminated


def main() -> None:
    gc.disable()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A scheduler's locale may lack a label's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("tileknn").addHandler(handler)
    signal.signal(signal.SIGTERM, _terminate)
    if cores := slurm.cores():  # Arrow and BLAS would start a thread for each core of the node.
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    # On Windows, Typer would expand a glob even in quotes, where it is meant as one input.
    try:
        app(prog_name="tileknn", windows_expand_args=False)
    finally:
        gc.freeze()  # Python would otherwise collect several times over on its way out.
