"""Every option, declared once for the command line, job files, the Python functions and the estimators."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

from tileknn.errors import InputError
from tileknn.jobs.settings import parsers
from tileknn.jobs.settings.parsers import Parser, as_given, flag, list_of, number, one_of, whole
from tileknn.pipeline.kernels.metric import METRICS, PACKED_BITS, RADIANS, Metric
from tileknn.storage.limits import MAX_NEIGHBORS
from tileknn.storage.store.manifest import NEIGHBOR_PREFIX
from tileknn.storage.wording import suggestion

_EVERY = "import search predict fit cv dedup outliers"
_READING = f"{_EVERY} info"
_SEARCHING = "search predict fit cv dedup outliers"
_VOTING = "predict fit cv"
_QUERYING = "search predict"

# The first three shape the answer; the others only say how and where it is computed.
INPUT, MODEL, VALIDATION = "Input", "Neighbors and votes", "Validation"
OUTPUT, RESOURCES = "Output", "Resources"


class Option(NamedTuple):
    """How an option is typed, parsed and explained, and which commands take it."""

    group: str
    commands: str
    metavar: str | None  # None for a flag; empty if there is no command-line form.
    parse: Parser
    help: str


def _option(default: Any, *option: Any) -> Any:
    return field(default=default, metadata={"option": Option(*option)})


def _metric(value: Any) -> Any:
    aliases = {alias: name for name, metric in METRICS.items() for alias in metric.aliases}
    return one_of(*METRICS, aliases=aliases)(value)


def _counts(value: Any) -> Any:
    return tuple(sorted(list_of(whole(1, MAX_NEIGHBORS))(value)))


def _neighbors_file(value: Any) -> Any:
    if str(value).strip().isdigit():
        raise ValueError("a file to write. For the number of neighbors, use `-k`")
    return parsers.path(value)


WITH_BITS = [name for name, metric in METRICS.items() if PACKED_BITS in metric.forms]
_scoring = one_of(
    *("accuracy", "balanced_accuracy", "macro_f1", "roc_auc", "rmse", "mae", "r2"),
    aliases={"f1_macro": "macro_f1", "f1": "macro_f1", "auc": "roc_auc", "roc_auc_ovr": "roc_auc"},
)
_power = number("a number, at least 1", lambda p: p >= 1)
_finite = number("a number", math.isfinite)
_among = one_of("same_group", "other_groups", aliases={"other_group": "other_groups"})
_positive = number("a number above 0", lambda value: 0 < value < math.inf)
_coverage = number("a share above 0, and at most 0.999", lambda value: 0 < value <= 0.999)
_fraction = number("a fraction between 0 and 1", lambda value: 1e-6 <= value <= 1 - 1e-6)


@dataclass(frozen=True, eq=False)
class Settings:
    """The options of one job, parsed. `k`, `metric`, `weights` and `scale` are tuples, which hold several
    values only for `cv`."""

    # fmt: off
    label: Any = _option(None, INPUT, _READING, "X", as_given,
        "The classes: a column's name or position, an array in the group, a file, or FILE/COLUMN.")
    target: Any = _option(None, INPUT, _READING, "X", as_given,
        "The numbers to regress, given like --label.")
    id: Any = _option(None, INPUT, _READING, "X", as_given,
        "Row ids, carried to the output.")
    group: Any = _option(None, INPUT, _READING.replace(" outliers", ""), "X", as_given,
        "Groups that must not straddle folds, or that --among and --coverage go by.")
    time: Any = _option(None, INPUT, "import fit cv info", "X", as_given,
        "Numbers, dates or ISO date text. cv validates each fold on rows later than all that it trains on.")
    prefer: Any = _option(None, INPUT, "dedup", "X", as_given,
        "Numbers or dates, given like --label. Rows are decided from the highest down, and not in row order.")
    truth: Any = _option(None, INPUT, "predict", "X", as_given,
        "QUERY's true labels or targets, if not in a column named like TRAIN's.")
    query_id: Any = _option(None, INPUT, f"{_QUERYING} outliers", "X", as_given,
        "QUERY's ids, if not in a column named like TRAIN's.")
    query_group: Any = _option(None, INPUT, _QUERYING, "X", as_given,
        "QUERY's groups, if not in a column named like TRAIN's.")
    features: tuple[str, ...] | None = _option(None, INPUT, _READING, "A,B", list_of(str),
        "The feature columns, or the array in a group (all that have no other role).")
    feature_dim: str | None = _option(None, INPUT, _READING, "NAME", parsers.text,
        "The axis of a named array that holds the features, such as band. Its other axes hold the rows, and "
        "a .zarr result is a map with those.")
    drop: tuple[str, ...] = _option((), INPUT, _READING, "A,B", list_of(str),
        "Columns to ignore.")
    keep: tuple[str, ...] = _option((), INPUT, _EVERY, "A,B", list_of(str),
        "Columns of QUERY, or else of TRAIN, to copy to the output; neighbor.A is each neighbor's A. It "
        "changes no feature.")
    categorical: tuple[str, ...] = _option((), INPUT, _READING, "A,B", list_of(str),
        "Columns that are categories though they hold numbers. Text of few values is one without it.")
    impute: str = _option("none", INPUT, _READING, "median", one_of("none", "median"),
        "Fill a missing number with its column's training median (none: the row is bad).")
    rows: tuple[int, int | None] = _option((0, None), INPUT, _QUERYING, "START:STOP", parsers.row_range,
        "Only these query rows, counting from 0.")
    bad_rows: str = _option("fail", INPUT, _READING, "fail|skip", one_of("fail", "skip"),
        "What NaN, infinity, an empty cell, a ragged row or a row that the metric cannot take does (fail).")
    missing_chunks: str = _option("fail", INPUT, _READING, "fail|fill", one_of("fail", "fill"),
        "What an absent chunk in another program's Zarr store means (fail).")
    header: bool | None = _option(None, INPUT, _READING, None, flag,
        "Whether a text table's first line names its columns (told from the file).")
    separator: str | None = _option(None, INPUT, _READING, "CHAR", str,
        "Between a text table's cells: a character, tab or space (told from the file).")
    decimal: str | None = _option(None, INPUT, _READING, "point|comma", str,
        "A text table's decimal mark (told from the file).")
    encoding: str | None = _option(None, INPUT, _READING + " delete", "NAME", str,
        "The encoding of text files without a byte-order mark (utf-8).")
    na_is_text: bool = _option(False, INPUT, _READING, None, flag,
        "NA, N/A, NaN, null and ? in a text file's labels and categories are values, and not missing.")

    k: tuple[int, ...] = _option((5,), MODEL, "search predict fit cv outliers", "N", _counts,
        "Neighbors (5).")
    radius: float | None = _option(None, MODEL, "search dedup", "R", _finite,
        "Every row at most this far away; with -k, at most k of them.")
    among: str | None = _option(None, MODEL, f"{_QUERYING} dedup", "WHICH", _among,
        "Which training rows may be neighbors, by --group: same-group or other-groups (all).")
    where: str | None = _option(None, MODEL, "search predict cv dedup outliers", "CONDITION", parsers.text,
        "Only training rows that meet this may be neighbors, as in \"year >= 2024 and lang == 'de'\".")
    include_self: bool = _option(False, MODEL, "search", None, flag,
        "Without QUERY: each row is its own first neighbor, and k others follow.")
    metric: tuple[str, ...] = _option(("euclidean",), MODEL, _SEARCHING, "NAME", list_of(_metric),
        f"One of {', '.join(METRICS)} (euclidean).")
    p: float = _option(2.0, MODEL, _SEARCHING, "P", _power,
        "Minkowski's power, at least 1 (2).")
    packed_bits: bool = _option(False, MODEL, _SEARCHING, None, flag,
        f"For {' and '.join(WITH_BITS)}: each value is a byte that holds eight features.")
    weights: tuple[str, ...] = _option(("uniform",), MODEL, _VOTING, "NAME",
        list_of(one_of("uniform", "distance", "softmax")),
        "uniform (default), distance (1/d) or softmax (exp(-d/T)).")
    temperature: float = _option(1.0, MODEL, _VOTING, "T", _positive,
        "The T of softmax weights (1).")
    ties: str = _option("nearest", MODEL, _VOTING, "nearest|lowest", one_of("nearest", "lowest"),
        "A tied vote goes to the class with the nearest neighbor (default), or to the lowest label.")
    class_weight: str = _option("none", MODEL, _VOTING, "balanced", one_of("none", "balanced"),
        "Divide each vote by its class's share of the training rows. The shares are then no probabilities.")
    scale: tuple[str, ...] = _option(("none",), MODEL, _SEARCHING, "NAME",
        list_of(one_of("none", "standard", "minmax")),
        "Scale the numbers: none, standard or minmax (on a table, chosen by a trial or by its categories).")
    column_weights: dict[str, float] | str | None = _option(None, MODEL, _SEARCHING, "A=W,B=W|auto",
        parsers.column_weights,
        "Multiply these columns by these numbers, after scaling (1). auto learns them all.")
    min_variance: float | None = _option(None, MODEL, _SEARCHING, "V", parsers.not_negative,
        "Keep only the columns whose variance is above V.")
    pca: int | None = _option(None, MODEL, _SEARCHING, "N", whole(1),
        "Project onto the first N principal components.")
    proba: bool = _option(False, MODEL, "predict cv", None, flag,
        "Add every class's share of the vote. With a truth, predict gives their ROC AUC.")
    coverage: float | None = _option(None, MODEL, "predict fit", "SHARE", _coverage,
        "Add an interval, or a set of classes, that holds the truth for this share of the rows, such as 0.9.")
    min_confidence: float | None = _option(None, MODEL, "predict fit", "SHARE", parsers.share,
        "Give no label where the winner has less of the vote than this.")
    max_distance_quantile: float | None = _option(None, MODEL, "predict fit", "Q", parsers.share,
        "Give no label where the neighbors are farther than this quantile of the training set's own.")

    folds: int | str = _option(5, VALIDATION, "cv", "N|loo", parsers.folds,
        "Folds (5), or leave one row or group out at a time.")
    holdout: float | None = _option(None, VALIDATION, "cv", "FRACTION", _fraction,
        "Validate once, on this share of the rows.")
    sample: int | None = _option(None, VALIDATION, "cv", "N", whole(2),
        "Use only N rows, for a quick look.")
    seed: int = _option(0, VALIDATION, "cv", "N", whole(0),
        "Seeds the folds and the sample (0).")
    scoring: str | None = _option(None, VALIDATION, "cv", "NAME", _scoring,
        "accuracy (default), balanced_accuracy, macro_f1, roc_auc; for --target: rmse (default), mae, r2.")

    output: str | None = _option(None, OUTPUT, _EVERY + " export", "OUT", parsers.path,
        "Where to write. The suffix picks the format; .parquet/ makes a folder of parts.")
    overwrite: bool = _option(False, OUTPUT, _EVERY + " export", None, flag,
        "Replace an output made from other inputs or settings, once the new one is whole.")
    append: bool = _option(False, OUTPUT, "import", None, flag,
        "Add to an existing dataset the files that it has not taken in yet.")
    upsert: bool = _option(False, OUTPUT, "import", None, flag,
        "As --append, but a row replaces the one that has its id.")
    update: bool = _option(False, OUTPUT, "search", None, flag,
        "Rows were appended, replaced or deleted since OUT was made: search only what that changes.")
    from_: Any = _option(None, OUTPUT, "predict", "RESULT", as_given,
        "Vote with the neighbors of this stored search, and search nothing.")
    save_model: str | None = _option(None, OUTPUT, "cv", "MODEL", parsers.path,
        "Fit the best setting and keep it here.")
    report: str | None = _option(None, OUTPUT, "search predict cv dedup outliers", "FILE", parsers.path,
        "Also write an HTML report.")
    neighbors: str | None = _option(None, OUTPUT, "predict", "FILE", _neighbors_file,
        "Also write a table of each row's neighbors, with their weights and their labels or targets.")
    raw_text: bool = _option(False, OUTPUT, "search predict cv dedup outliers export", None, flag,
        "In CSV, leave text that a spreadsheet would run as a formula as it is.")
    min_accuracy: float | None = _option(None, OUTPUT, "predict", "SHARE", parsers.share,
        "Exit 3 if the accuracy is lower, with unanswered rows counted as wrong.")
    max_rmse: float | None = _option(None, OUTPUT, "predict", "X", parsers.not_negative,
        "Exit 3 if a regression's root mean squared error is higher.")
    max_unanswered: float | None = _option(None, OUTPUT, _QUERYING, "SHARE", parsers.share,
        "Exit 3 if a larger share of the rows gets no answer.")
    max_drift: float | None = _option(None, OUTPUT, _QUERYING, "SHIFT", parsers.not_negative,
        "Exit 3 if a column drifts by more: a move in standard deviations, a new unit or a collapse.")
    dry_run: bool = _option(False, OUTPUT, _EVERY + " delete", None, flag,
        "Print the plan and write nothing.")
    quiet: bool | None = _option(True, OUTPUT, _EVERY + " export", None, flag,
        "Show no progress. From Python, by default only a long job in a notebook shows any.")

    memory: int | None = _option(None, RESOURCES, _EVERY + " export delete", "SIZE", parsers.size,
        "Ceiling on a process's peak resident memory (half of what the machine allows).")
    workers: int | None = _option(None, RESOURCES, _EVERY + " export", "N", whole(1, 4096),
        "Threads here, or processes of a local cluster (all cores).")
    cluster: str | None = _option(None, RESOURCES, _EVERY + " export", "WHERE", parsers.path,
        "Run on dask.distributed: local, a scheduler's address, or a scheduler file.")
    client: Any = _option(None, RESOURCES, _EVERY, "", as_given,
        "A dask.distributed client to run on.")
    worker_wait: float = _option(600.0, RESOURCES, _EVERY + " export", "SECONDS", parsers.not_negative,
        "How long a cluster may have no workers before the run fails (600).")
    scratch: str | None = _option(None, RESOURCES, _EVERY, "FOLDER", parsers.path,
        "Where a job without an output keeps its working files (the temporary folder).")
    block_rows: int | None = _option(None, RESOURCES, _SEARCHING, "N", whole(1),
        "Queries in a task, in whole result chunks (planned).")
    span_rows: int | None = _option(None, RESOURCES, _SEARCHING, "N", whole(1),
        "Training rows in a task (planned).")
    # fmt: on

    given: frozenset[str] = frozenset()  # The options that the user named.
    inherited: frozenset[str] = frozenset()  # Those that have taken a default by `over`.
    # For the estimators: every column is a number and a feature, and no option could say otherwise.
    every_column: bool = False
    radians: bool = False  # For them too: angles are in radians, and so are the distances between places.
    radii: Any = None  # For them too: an array with the radius of each query. `radius` is then the largest.
    pair_limit: int | None = None  # For them too: the most pairs within the radius that they can hold.
    in_inbox: bool = False  # Whether the job is one file of an inbox, whose options serve all of its files.
    returns_arrays: bool = False  # Whether the caller gets the result's arrays, and not just its summary.
    is_lazy: bool = False  # Whether those are Dask arrays, as under `compute=False`.

    @staticmethod
    def parse(command: str, options: Mapping[str, Any]) -> "Settings":
        """Parse the options that a caller gave to a command. None stands for an option's default."""
        known = options_of(command)
        for name in options:
            if name not in known:
                if name in OPTIONS:
                    remedy = "For their number, use `-k`" if name == "neighbors" else "Remove it"
                    raise InputError(f"`{spelled(name)}` does not apply to {command}. {remedy}.")
                raise InputError(f"Unknown option {name!r} for {command}.{name_hint(name, known)}")
        values = _parsed(options)
        settings = Settings(**values, given=frozenset(values))
        for name in GRID:
            if command != "cv" and len(getattr(settings, name)) > 1:
                raise InputError(f"{command} takes one value for `{spelled(name)}`. Compare several with cv.")
        return settings

    @property
    def side_files(self) -> dict[str, str]:
        """The paths of the files that are to be written beside the output, by option."""
        return {name: path for name in SIDE_FILES if (path := getattr(self, name)) is not None}

    @property
    def extends(self) -> bool:
        """Whether an import adds to the dataset that is there."""
        return self.append or self.upsert

    @property
    def own_keep(self) -> list[str]:
        """The columns of `--keep` that are those of the output's own rows."""
        return [one for one in self.keep if not one.lower().startswith(NEIGHBOR_PREFIX)]

    @property
    def neighbor_keep(self) -> list[str]:
        """The training rows' columns that `--keep` names as neighbor.A."""
        return [one[len(NEIGHBOR_PREFIX) :] for one in self.keep if one not in self.own_keep]

    @property
    def is_shared(self) -> bool:
        """Whether the job's tasks run in other processes."""
        return self.client is not None or self.cluster is not None

    @property
    def is_remote(self) -> bool:
        """Whether the job runs on a cluster that it does not start itself."""
        return self.client is not None or self.cluster not in (None, "local")

    @property
    def metrics(self) -> list[Metric]:
        form = PACKED_BITS if self.packed_bits else RADIANS if self.radians else None
        return [Metric.named(name, self.p, form) for name in self.metric]

    @property
    def format_version(self) -> int:
        """The first version of the stores' format whose readers know these metrics."""
        return max(METRICS[name].format_version for name in self.metric)

    @property
    def may_scale(self) -> bool:
        """Whether a default may switch scaling on."""
        return not any(metric.definition.untransformed or metric.definition.signed for metric in self.metrics)

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        """These settings with `defaults` for the options that are neither given nor inherited yet. A
        default is written as a user would give it, and None is no default."""
        settled = self.given | self.inherited
        values = _parsed({name: value for name, value in defaults.items() if name not in settled})
        return replace(self, **values, inherited=self.inherited.union(values)) if values else self

    def asks_for(self, name: str, *, or_inherits: bool = False) -> bool:
        """Whether the user named an option, other than to leave it off, as `--scale none` does."""
        default = getattr(Settings, name)
        is_off = (default is False or default in _OFF) and getattr(self, name) == default
        return not is_off and (name in self.given or (or_inherits and name in self.inherited))

    def identity(self, command: str) -> dict[str, Any]:
        """All that shapes the answer, as JSON, with defaults spelled out."""
        names = [
            name for name, option in options_of(command).items() if option.group in (INPUT, MODEL, VALIDATION)
        ]
        return {name: _plain(name, getattr(self, name), command) for name in names}


OPTIONS: dict[str, Option] = {one.name: one.metadata["option"] for one in fields(Settings) if one.metadata}
SIDE_FILES = ("report", "neighbors")
GRID = ("k", "metric", "weights", "scale")
_OFF = ("none", ("none",), "fail")
_ROLES = ("label", "target", "id", "group", "time", "prefer", "truth", "query_id", "query_group")


@cache
def options_of(command: str) -> dict[str, Option]:
    return {name: option for name, option in OPTIONS.items() if command in option.commands.split()}


def spelled(name: str) -> str:
    return f"-{name}" if len(name) == 1 else "--" + name.removesuffix("_").replace("_", "-")


def name_hint(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name that was probably meant, or else lists them all."""
    meant = "k" if name == "n_neighbors" else name
    return suggestion(meant, known) or f" Known: {', '.join(known)}."


def _parsed(options: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in options.items():
        try:
            if value is not None:
                values[name] = OPTIONS[name].parse(value)
        except ValueError as error:
            raise InputError(f"`{spelled(name)}` is {value!r}, but must be {error}.") from None
    return values


def role_text(value: Any) -> str | None:
    """A role as a manifest records it. Files and values are covered by the input's fingerprint."""
    from tileknn.storage.location import redact  # `--help` is spared these.
    from tileknn.storage.store.manifest import VALUES_IN_MEMORY

    if isinstance(value, str | Integral | os.PathLike):
        return redact(str(value)).removeprefix("./")
    return None if value is None else VALUES_IN_MEMORY


def _plain(name: str, value: Any, command: str) -> Any:
    if name in _ROLES:
        return role_text(value)
    if name in GRID and command != "cv":
        return value[0]
    return (list(value) or None) if isinstance(value, tuple) else "inf" if value == math.inf else value
