"""The command line. It imports nothing heavy until a command runs."""

import gc
import importlib
import inspect
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Annotated, Any

import typer

from tileknn.errors import InputError, TileknnError
from tileknn.jobs.cli.parsing import FlagGroup, TextCommand
from tileknn.jobs.cluster import slurm
from tileknn.jobs.exit_codes import Terminated, exit_code, failure, log_warnings
from tileknn.jobs.settings.options import OPTIONS, OUTPUT, options_of, spelled
from tileknn.jobs.settings.spelling import on_command_line, respelled
from tileknn.jobs.summary import Info, JobName, Summary
from tileknn.jobs.text import printable
from tileknn.version import __version__

app = typer.Typer(
    cls=FlagGroup,
    help="Exact k-nearest-neighbor search, classification and regression on data larger than RAM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Command = Callable[..., Summary | Info]
Train = Annotated[str, typer.Argument(metavar="TRAIN", help="A file, folder, glob, URL, dataset or model.")]
Query = Annotated[str | None, typer.Argument(metavar="QUERY", help="The rows to answer, given like TRAIN.")]
Stored = Annotated[
    str, typer.Argument(metavar="RESULT", help="A .zarr result of search, predict, cv, dedup or outliers.")
]
File = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file if it came from elsewhere.")]

_SPELLINGS = {
    "output": ["--output", "-o"],
    "k": ["-k", "--k"],
    "p": ["-p", "--p"],
    "header": ["--header/--no-header"],
}
# For `--help`: the options that have a panel apart from their group's. The first panel comes first.
_MAIN = "Main options"
_PANELS = {
    **dict.fromkeys(("output", "label", "target", "id", "k", "radius", "metric"), _MAIN),
    **dict.fromkeys(("header", "separator", "decimal", "encoding", "na_is_text"), "Text files"),
    **dict.fromkeys(("min_accuracy", "max_rmse", "max_unanswered", "max_drift"), "Gates"),
}
_OWN_HELP = {
    ("import", "output"): "The dataset to write: a .zarr.",
    ("delete", "dry_run"): "Count the rows that would go, and write nothing.",
    **dict.fromkeys(
        (("import", "keep"), ("fit", "keep")),
        "Columns to store beside the rows, for a later --where or --keep. It changes no feature.",
    ),
    ("fit", "output"): "The model to write: a .zarr.",
    ("dedup", "radius"): "A row at most this far from an earlier kept one is a duplicate (0).",
    ("outliers", "k"): "Neighbors (20).",
    ("cv", "k"): "Numbers of neighbors to try (ten, from 1 to 51).",
    ("cv", "weights"): "Those to try, of uniform, distance (1/d) and softmax (uniform,distance).",
    ("cv", "scale"): "Those to try, of none, standard and minmax (for a table of numbers: none,standard).",
}


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _settings_parameters(name: str) -> list[inspect.Parameter]:
    """Declare a command's options to Typer. Values stay text for `Settings` to parse, or None if absent."""
    parameters = []
    for key, option in sorted(options_of(name).items(), key=lambda one: _PANELS.get(one[0]) != _MAIN):
        if option.metavar != "":
            flags = _SPELLINGS.get(key, [spelled(key)])
            text, panel = _OWN_HELP.get((name, key), option.help), _PANELS.get(key, option.group)
            declared = typer.Option(*flags, metavar=option.metavar or " ", help=text, rich_help_panel=panel)
            kind: Any = bool | None if option.metavar is None else str | None
            parameters.append(_keyword(key, Annotated[kind, declared], False if key == "quiet" else None))
    return parameters


def command(name: str) -> Callable[[Command], Command]:
    """Register a function that returns a summary. If it takes `**options`, those are its settings."""

    def register(function: Command) -> Command:
        parameters = list(inspect.signature(function).parameters.values())
        if has_settings := parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
            parameters[-1:] = _settings_parameters(name)
        as_json = typer.Option(
            "--json", metavar=" ", help="Print one JSON summary on stdout.", rich_help_panel=OUTPUT
        )

        def run(context: typer.Context, as_json: bool, **arguments: Any) -> None:
            raise typer.Exit(_conclude(function, arguments, context.meta["repeated"], as_json=as_json))

        parameters += [
            _keyword("as_json", Annotated[bool, as_json], False),
            _keyword("context", typer.Context, None),
        ]
        run.__annotations__ = {}
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        epilog = "Defaults stand in parentheses." if has_settings else None
        app.command(name, cls=TextCommand, help=function.__doc__, epilog=epilog)(run)
        return function

    return register


def _terminate(_number: int, _frame: FrameType | None) -> None:
    raise Terminated


def _finish_starting(function: Command) -> None:
    """Import what the command needs, and turn on the garbage collector if `main` has turned it off.

    Imports leave many objects and little garbage. Once they are frozen, no collection passes over them.
    """
    if gc.isenabled():
        return
    if function in (_search, _predict, _dedup, _outliers, _cv, _fit):
        for module in ("api", "commands.query"):
            importlib.import_module(f"tileknn.jobs.{module}")
    gc.freeze()
    gc.enable()


def _conclude(function: Command, arguments: dict[str, Any], repeated: list[str], *, as_json: bool) -> int:
    """Run a command, tell how it went, and return the exit code."""
    from tileknn.jobs.cli.display import show

    try:
        _finish_starting(function)
        if repeated:
            raise InputError(f"`{repeated[0]}` is given twice. Give it once; a list takes commas, as in A,B.")
        summary = function(**arguments)
    except (TileknnError, OSError, KeyboardInterrupt) as raised:
        summary = failure(raised)
    summary = respelled(summary, on_command_line)
    if error := summary.get("error"):
        print(f"error: {printable(error)}", file=sys.stderr)
    if as_json:
        print(json.dumps(summary))
    elif not error:
        show(summary)
    return exit_code(summary)


def _perform(name: JobName, train: Any, query: str | None, options: dict[str, Any]) -> Summary:
    if name not in ("cv", "delete") and options["output"] is None and not options["dry_run"]:
        raise InputError(f"{name} needs somewhere to write: add `-o OUT`.")
    from tileknn.jobs.api import perform

    log_warnings(summary := perform(name, train, query, options).summary)
    return summary


@command("demo")
def _demo(
    folder: Annotated[
        str, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write.")
    ] = "tileknn-demo",
) -> Summary:
    """Classify handwritten digits that need no download, and write a report."""
    from tileknn.jobs.commands.demo import demo

    return demo(folder)


@command("import")
def _import(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help="Files, folders, globs or URLs.")],
    **options: Any,
) -> Summary:
    """Stream files into a chunked, checksummed dataset."""
    return _perform("import", sources, None, options)


@command("delete")
def _delete(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A dataset that was imported with --id.")],
    ids: Annotated[str, typer.Argument(metavar="IDS", help="A file of ids, or FILE/COLUMN.")],
    **options: Any,
) -> Summary:
    """Remove the rows of these ids, and erase their values. Other rows keep their positions."""
    return _perform("delete", dataset, ids, options)


@command("search")
def _search(train: Train, query: Query = None, **options: Any) -> Summary:
    """Find the k nearest rows, or all within a radius. Without QUERY: each row among all the others."""
    return _perform("search", train, query, options)


@command("predict")
def _predict(train: Train, query: Query = None, **options: Any) -> Summary:
    """Classify (--label) or regress (--target). If QUERY carries the truth, score it too."""
    return _perform("predict", train, query, options)


@command("dedup")
def _dedup(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder, glob, URL or dataset.")],
    **options: Any,
) -> Summary:
    """Keep each row unless an earlier kept row is within --radius."""
    return _perform("dedup", data, None, options)


@command("outliers")
def _outliers(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder, glob, URL, dataset or model.")],
    query: Annotated[str | None, typer.Argument(metavar="QUERY", help="Other rows, given like DATA.")] = None,
    **options: Any,
) -> Summary:
    """Score QUERY's rows by the local outlier factor. Without QUERY: each row among all the others."""
    return _perform("outliers", data, query, options)


@command("cv")
def _cv(train: Train, **options: Any) -> Summary:
    """Cross-validate a grid and name the best setting.

    -k, --metric, --weights and --scale take comma lists.
    """
    return _perform("cv", train, None, options)


@command("fit")
def _fit(train: Train, **options: Any) -> Summary:
    """Keep rows, settings and fitted transforms together as a model."""
    return _perform("fit", train, None, options)


@command("run")
def _run(
    job: Annotated[str, typer.Argument(metavar="JOB.toml", help="A command's inputs and options.")],
    quiet: Annotated[bool, typer.Option("--quiet", help=OPTIONS["quiet"].help)] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help=OPTIONS["dry_run"].help)] = False,
    accept: Annotated[
        list[str] | None, typer.Option("--accept", metavar="FILE", help="Release this input's held output.")
    ] = None,
    rescore: Annotated[
        bool,
        typer.Option("--rescore", help="Score finished files again, with the present model and settings."),
    ] = False,
) -> Summary:
    """Run a job from a file, for cron, Airflow or SLURM."""
    from tileknn.jobs.commands.run.job import run_job_file

    return run_job_file(job, quiet=quiet, dry_run=dry_run, accept=accept or (), rescore=rescore)


@command("export")
def _export(result: Stored, **options: Any) -> Summary:
    """Write a stored result as CSV, Parquet, .ivecs, .ibin or SciPy CSR .npz."""
    from tileknn.jobs.commands.export import export

    return export(result, options)


@command("report")
def _report(result: Stored, output: File, overwrite: Overwrite = False) -> Summary:
    """Write one self-contained HTML page about a stored result."""
    from tileknn.jobs.commands.report import report

    return report(result, output, overwrite=overwrite)


@command("info")
def _info(
    path: Annotated[str, typer.Argument(metavar="PATH", help="Any input or output.")],
    verify: Annotated[bool, typer.Option("--verify", help="Read and check every chunk.")] = False,
    **options: Any,
) -> Info:
    """Show what a dataset, model, result or source holds."""
    from tileknn.jobs.commands.info import info

    return info(path, options, verify=verify)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tileknn {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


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
