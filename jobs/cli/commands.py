"""The commands: one record each, from which the parser, `--help`, completion and the manual are made."""

from collections.abc import Mapping
from typing import NamedTuple

from tileknn.jobs.settings.options import (
    INPUT,
    MODEL,
    OPTIONS,
    OUTPUT,
    RESOURCES,
    VALIDATION,
    Option,
    options_of,
    spelled,
)
from tileknn.jobs.settings.parsers import as_given

ABOUT = "Exact k-nearest-neighbor search, classification and regression on data larger than RAM."


class Argument(NamedTuple):
    """A positional argument of a command."""

    name: str
    help: str
    is_optional: bool = False
    takes_many: bool = False

    @property
    def usage(self) -> str:
        return f"[{self.name}]" if self.is_optional else self.name + "..." * self.takes_many


class Command(NamedTuple):
    """What a command does, and how it is typed. It takes the options that the option table gives it."""

    does: str  # Its first sentence stands in the list of commands.
    arguments: tuple[Argument, ...]
    example: str  # What follows the command's name.
    common: str  # The options that most uses need, in the order in which they are shown.
    own_help: Mapping[str, str] = {}  # For options that mean something else here than the table says.
    own_options: Mapping[str, Option] = {}  # Those that the table does not give it.


def _own(metavar: str | None, text: str) -> Option:
    return Option(OUTPUT, "", metavar, as_given, text)


_ROWS = "A file, folder, glob, URL, dataset or model."
_TRAIN, _DATA = Argument("TRAIN", _ROWS), Argument("DATA", _ROWS)
_QUERY = Argument("QUERY", "The rows to answer, given like TRAIN.", is_optional=True)
_RESULT = Argument("RESULT", "A .zarr result of search, predict, cv, dedup or outliers.")
_STORED_KEEP = "Columns to store beside the rows, for a later --where or --keep. It changes no feature."

# What the example of `run` reads as job.toml.
JOB_FILE = """\
command = "predict"
model = "model.zarr"
query = "inbox/*.csv"
output = "scored/{stem}.parquet"  # One for each file, so a repeat scores only new ones.
max_drift = 1.5
"""

# The examples work in this order, given the tables train.csv, new.csv and gone.txt, and an inbox.
COMMANDS = {
    "demo": Command(
        "Classify handwritten digits that need no download, and write a report.",
        (),
        "-o tileknn-demo",
        "output",
        own_options={"output": _own("FOLDER", "Where to write (tileknn-demo).")},
    ),
    "predict": Command(
        "Classify (--label) or regress (--target). If QUERY carries the truth, score it too.",
        (_TRAIN, _QUERY),
        "train.csv new.csv --label species --id sample -k 7 -o scored.csv",
        "output label target id k metric weights keep proba report memory",
    ),
    "search": Command(
        "Find the k nearest rows, or all within a radius. Without QUERY: each row among all the others.",
        (_TRAIN, _QUERY),
        "train.csv new.csv --id sample --drop species -k 10 -o near.zarr",
        "output k radius metric id features drop where memory",
    ),
    "cv": Command(
        "Cross-validate a grid and name the best setting. -k, --metric, --weights and --scale take comma "
        "lists.",
        (_TRAIN,),
        "train.csv --label species --id sample -k 1,5,15 --metric euclidean,manhattan",
        "label target id k metric folds group time scoring save_model report",
        {
            "k": "Numbers of neighbors to try (ten, from 1 to 51).",
            "weights": "Those to try, of uniform, distance (1/d) and softmax (uniform,distance).",
            "scale": "Those to try, of none, standard and minmax (for a table of numbers: none,standard).",
        },
    ),
    "fit": Command(
        "Keep rows, settings and fitted transforms together as a model.",
        (_TRAIN,),
        "train.csv --label species --id sample -k 7 -o model.zarr",
        "output label target id k metric weights scale",
        {"output": "The model to write: a .zarr.", "keep": _STORED_KEEP},
    ),
    "dedup": Command(
        "Keep each row unless an earlier kept row is within --radius.",
        (_DATA._replace(help="A file, folder, glob, URL or dataset."),),
        "train.csv --id sample --drop species --radius 0.1 -o duplicates.csv",
        "output radius metric id features drop prefer report",
        {"radius": "A row at most this far from an earlier kept one is a duplicate (0)."},
    ),
    "outliers": Command(
        "Score rows by the local outlier factor. Without QUERY: each row among all the others.",
        (_DATA, _QUERY._replace(help="Other rows to score, given like DATA.")),
        "train.csv --id sample --drop species -o outliers.csv",
        "output k metric id features drop scale report",
        {"k": "Neighbors (20)."},
    ),
    "import": Command(
        "Stream files into a chunked, checksummed dataset.",
        (Argument("SOURCE", "Files, folders, globs or URLs.", takes_many=True),),
        "train.csv --label species --id sample -o rows.zarr",
        "output label target id keep append upsert",
        {"output": "The dataset to write: a .zarr.", "keep": _STORED_KEEP},
    ),
    "delete": Command(
        "Remove the rows of these ids, and erase their values. Other rows keep their positions.",
        (
            Argument("DATASET", "A dataset that was imported with --id."),
            Argument("IDS", "A file of ids, or FILE/COLUMN."),
        ),
        "rows.zarr gone.txt",
        "dry_run",
        {"dry_run": "Count the rows that would go, and write nothing."},
    ),
    "run": Command(
        "Run a job from a file, for cron, Airflow or SLURM. Its keys are a command's arguments and options.",
        (Argument("JOB.toml", "The job file. Paths in it are relative to its folder."),),
        "job.toml",
        "dry_run quiet accept rescore",
        own_options={
            "dry_run": OPTIONS["dry_run"],
            "quiet": OPTIONS["quiet"],
            "accept": _own("FILE", "Release this input's held output. It may be given several times."),
            "rescore": _own(None, "Score finished files again, with the present model and settings."),
        },
    ),
    "export": Command(
        "Write a stored result as CSV, Parquet, .ivecs, .ibin or SciPy CSR .npz.",
        (_RESULT,),
        "near.zarr -o near.parquet",
        "output overwrite",
    ),
    "report": Command(
        "Write one self-contained HTML page about a stored result.",
        (_RESULT,),
        "near.zarr -o near.html",
        "output overwrite",
        own_options={
            "output": _own("FILE", "The page to write: a .html."),
            "overwrite": _own(None, "Replace the file if it came from elsewhere."),
        },
    ),
    "info": Command(
        "Show what a dataset, model, result or source holds.",
        (Argument("PATH", "Any input or output."),),
        "model.zarr --verify",
        "verify",
        own_options={"verify": _own(None, "Read and check every chunk.")},
    ),
}

_COMMON, _TEXT_FILES, _GATES = "Common options", "Text files", "Gates"
_SECTIONS = (_COMMON, INPUT, _TEXT_FILES, MODEL, VALIDATION, OUTPUT, _GATES, RESOURCES)
# The options that are shown apart from their group.
_SECTION_OF = {
    **dict.fromkeys(("header", "separator", "decimal", "encoding", "na_is_text"), _TEXT_FILES),
    **dict.fromkeys(("min_accuracy", "max_rmse", "max_unanswered", "max_drift"), _GATES),
}
_FLAGS = {
    "output": ("-o", "--output"),
    "k": ("-k", "--k"),
    "p": ("-p", "--p"),
    "header": ("--header/--no-header",),
}


def flags_of(option: str) -> tuple[str, ...]:
    """The ways to type an option."""
    return _FLAGS.get(option, (spelled(option),))


def option_sections(name: str) -> dict[str, dict[str, Option]]:
    """All that a command takes on the command line, under the titles and in the order of its help."""
    command = COMMANDS[name]
    options = {key: option for key, option in options_of(name).items() if option.metavar != ""}
    options |= {**command.own_options, "json": _own(None, "Print one JSON summary on stdout.")}
    options |= {key: options[key]._replace(help=text) for key, text in command.own_help.items()}
    sections: dict[str, dict[str, Option]] = {title: {} for title in _SECTIONS}
    sections[_COMMON] = {key: options.pop(key) for key in command.common.split()}
    for key, option in options.items():
        sections[_SECTION_OF.get(key, option.group)][key] = option
    return {title: section for title, section in sections.items() if section}
