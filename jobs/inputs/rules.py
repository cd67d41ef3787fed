"""When an option cannot apply. It is then refused, since to ignore it would hide a mistake."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tileknn.errors import InputError
from tileknn.jobs.inputs.defaults import SCORINGS, fold_role, leaves_one_row_out, steps_of
from tileknn.jobs.inputs.input import Input, is_lazy, names_a_file
from tileknn.jobs.settings.options import WITH_BITS, Settings, options_of, spelled
from tileknn.jobs.settings.parsers import names_parts
from tileknn.pipeline.kernels.metric import Metric
from tileknn.storage.layout import Layout
from tileknn.storage.map import Map
from tileknn.storage.readers.files.listing import is_name, is_table
from tileknn.storage.readers.files.paths import FilePart, is_glob
from tileknn.storage.readers.formats import DELIMITED, HDF5, JSON_LINES, WORKBOOK, ZARR, InputFormat
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import Manifest, ModelManifest
from tileknn.storage.writers.export import GRAPH_WRITERS, SEPARATORS
from tileknn.storage.writers.graph import NO_FLAT_IVECS


class Usage(NamedTuple):
    """A command with its settings, and with its inputs once they are open."""

    command: str
    settings: Settings
    has_query: bool = False
    inputs: Sequence[Input] = ()  # TRAIN, and then QUERY.
    outcome: str | None = None  # The role that is predicted: label or target.
    manifest: Manifest | None = None  # TRAIN's, if tileknn wrote it.
    option: str = ""  # The option for which a rule is being tried.

    @property
    def layout(self) -> Layout:
        return self.inputs[0].layout

    def writes(self, *suffixes: str) -> bool:
        return (self.settings.output or "").lower().rstrip("/").endswith(suffixes)

    def repeats_stored(self) -> bool:
        """Whether the option only says again what TRAIN was made with."""
        stored = {} if self.manifest is None else self.manifest.settings
        return bool(stored.get(self.option) == self.settings.identity(self.command)[self.option])

    def may_read(self, is_wanted: Callable[[Any], bool]) -> bool:
        """Whether such a file or object is among the inputs, or may be when the same command runs again."""
        parts = (part for one in self.inputs for part in one.listing.all_parts())
        paths = (path for one in self.inputs for path in one.paths or ())
        return any(map(is_wanted, parts)) or any(map(is_glob, paths)) or self.settings.in_inbox

    def metric_that(self, trait: str) -> Metric | None:
        """The first of the metrics whose definition has this trait."""
        return next((one for one in self.settings.metrics if getattr(one.definition, trait)), None)


class Rule(NamedTuple):
    """A case in which some options are refused.

    `message` may hold `{command}`, `{option}`, `{settings}`, `{outcome}`, `{remedy}`, and `{found}` for what
    `finds` returned.
    """

    options: str  # Their names. The rule is tried for each that the user has named.
    finds: Callable[[Usage], object]  # Returns something true if the option cannot apply.
    message: str
    also_inherited: bool = False  # Whether it is also tried for a value from a model or another default.


def _exclusive(first: str, second: str) -> Rule:
    message = f"`{spelled(first)}` and `{spelled(second)}` exclude each other. Keep one."
    return Rule(first, lambda use: use.settings.asks_for(second), message)


def _only_with(options: str, what: str, is_there: Callable[[Usage], object]) -> Rule:
    message = f"`{{option}}` does nothing without {what}. Add that, or remove `{{option}}`."
    return Rule(options, lambda use: not is_there(use), message)


def _not_under(options: str, trait: str, reason: str) -> Rule:
    message = f"`{{option}}` does not apply to `--metric {{found.name}}`, {reason}. {{remedy}}."
    return Rule(options, lambda use: use.metric_that(trait), message, also_inherited=True)


def _for_reading(options: str, kind: str, is_read: Callable[[Any], bool]) -> Rule:
    def finds(use: Usage) -> bool:
        # A dataset or a model remembers the form of its text for later files.
        makes_store = use.command in ("import", "fit") or use.settings.save_model is not None
        is_remembered = makes_store and use.option != "missing_chunks"
        return not (is_remembered or use.repeats_stored() or use.may_read(is_read))

    return Rule(options, finds, f"`{{option}}` applies only to {kind}, and this job reads none. Remove it.")


def _not_lazily(options: str, remedy: str) -> Rule:
    message = f"`{{option}}` does not apply with compute=False, {remedy}."
    return Rule(options, lambda use: use.settings.is_lazy, message)


def _is_lazy_with_file(use: Usage) -> bool:
    given = getattr(use.settings, use.option)
    is_file = names_a_file(str(given)) if is_name(given) else isinstance(given, os.PathLike)
    return use.settings.is_lazy and is_file


def _is_in(*formats: InputFormat) -> Callable[[Any], bool]:
    return lambda part: isinstance(part, FilePart) and part.format in formats


def _writes_a_file(use: Usage) -> bool:
    return bool(use.settings.output or use.settings.save_model or use.settings.side_files)


def _writes_no_text(use: Usage) -> bool:
    paths = (use.settings.output, use.settings.neighbors)
    return not any(path and path.lower().endswith(tuple(SEPARATORS)) for path in paths)


def _searches_model_alone(use: Usage) -> bool:
    return isinstance(use.manifest, ModelManifest) and use.command not in ("fit", "cv") and not use.has_query


def _lacks_groups(use: Usage) -> tuple[str, str] | None:
    """The first input without groups, and the option that names them."""
    named = zip(use.inputs, ("--group", "--query-group"), strict=False)
    return next(((one.source.name, flag) for one, flag in named if "group" not in one.layout.roles), None)


def _draws_nothing(use: Usage) -> bool:
    is_fixed = use.settings.folds == "loo" or fold_role(use.settings, use.layout) == "time"
    return is_fixed and use.settings.sample is None


def _is_refitted(use: Usage) -> bool:
    return use.command == "cv" and leaves_one_row_out(use.settings, use.layout)


def _refitted_option(use: Usage) -> str | None:
    """The option of a step that each row's fold would have to fit, if there is one."""
    scalings = (replace(use.settings, scale=(scale,)) for scale in use.settings.scale if _is_refitted(use))
    return next((step.option for one in scalings for step in steps_of(one, use.inputs[0]) if step.fits), None)


def _kept_coordinates(use: Usage, pixels_of: Map) -> list[str]:
    return [name for name in use.settings.own_keep if name in (*pixels_of.axes, *pixels_of.coordinates)]


def _learns(use: Usage) -> bool:
    return use.settings.column_weights == "auto"


_NOT_OWN_NEAREST = (
    "does not apply to `--metric {found.name}`, under which a row need not be its own nearest. Use cosine or "
    "euclidean."
)
_VOTE_OPTIONS = "weights temperature ties class_weight coverage min_confidence max_distance_quantile"
_FOR_CLASSES = "`{option}` applies to classes (`--label`), not to `--target`. Remove it."
_USE_K_FOLDS = "would have to be fitted again for every row. Use k folds instead, such as `--folds 10`."

# These hold whatever the inputs are, so they are tried before any is opened.
_BEFORE_OPENING = (
    _not_lazily(
        "output overwrite update report neighbors raw_text scratch",
        "which writes no file. Remove it, and save the dataset with its `to_zarr`",
    ),
    _not_lazily(
        "min_accuracy max_rmse max_unanswered max_drift",
        "since no task sees all the rows. Remove it, and judge the dataset's arrays",
    ),
    _not_lazily("cluster client worker_wait", "since Dask's own scheduler runs the graph. Remove it"),
    _not_lazily("radius", "since its lists have unknown lengths. Use `-k`, and mask the distances beyond it"),
    _not_lazily("rows", "which computes only the chunks that are asked for. Slice the dataset"),
    _not_lazily("keep", "since a kept column's type shows only in all of its rows. Assign it to the dataset"),
    _not_lazily("from_ dry_run", "which always builds the graph of a search. Remove one of them"),
    Rule(
        "truth query_id query_group",
        _is_lazy_with_file,
        "With compute=False, `{option}` takes no file. Give its values, or the name of a variable of QUERY.",
    ),
    _exclusive("label", "target"),
    _exclusive("folds", "holdout"),
    _exclusive("cluster", "client"),
    _exclusive("append", "overwrite"),
    _exclusive("upsert", "overwrite"),
    _exclusive("upsert", "append"),
    _exclusive("update", "overwrite"),
    Rule(
        "keep",
        lambda use: use.command == "search" and use.writes(*GRAPH_WRITERS),
        "`--keep` needs an output with columns. Write .csv, .parquet or .zarr.",
    ),
    Rule(
        "keep",
        lambda use: use.command != "search" and not use.settings.neighbors and use.settings.neighbor_keep,
        "`--keep neighbor.{found[0]}` needs a table of neighbors, as search writes, and predict with "
        "`--neighbors`. Remove it.",
    ),
    Rule(
        "where",
        lambda use: use.settings.save_model,
        "A model does not remember `--where`. Remove `--save-model`, fit the model apart, and give the "
        "condition to each job that uses it.",
    ),
    Rule("radius", lambda use: use.command == "search" and use.writes(".ivecs"), NO_FLAT_IVECS),
    Rule(
        "update",
        lambda use: not use.writes(".zarr"),
        "`--update` needs a .zarr output, since a table holds too little. Export it afterwards.",
    ),
    Rule(
        "include_self",
        lambda use: use.has_query,
        "`--include-self` is for a search without a QUERY. Remove one of them.",
    ),
    _only_with("max_drift query_id query_group truth", "a QUERY", lambda use: use.has_query),
    _only_with("overwrite", "an `--output`", _writes_a_file),
    _only_with(
        "proba",
        "an `--output`",
        lambda use: use.settings.output or use.settings.returns_arrays or use.settings.dry_run,
    ),
    Rule("raw_text", _writes_no_text, "`--raw-text` applies only to a .csv or .tsv output. Remove it."),
    Rule(
        "scratch",
        lambda use: use.settings.output,
        "`--scratch` is for a job without an output, since any other works beside its output. Remove it.",
    ),
    Rule(
        "cluster workers",
        lambda use: use.command == "export" and not names_parts(use.settings.output),
        "A single file is written by one process. To use `{option}`, end the name with .parquet/.",
    ),
    Rule(
        "workers",
        lambda use: use.settings.is_remote,
        "`--workers` sizes threads or `--cluster local`, and not a cluster that runs already. Remove it.",
    ),
    _only_with("worker_wait", "`--cluster`", lambda use: use.settings.is_shared),
)

# These need the inputs' columns, or the defaults that a model or a stored search brings.
_ONCE_RESOLVED = (
    Rule(
        " ".join(options_of("info")),
        lambda use: use.command == "info" and use.manifest is not None and not use.repeats_stored(),
        "`{option}` does not apply to what tileknn wrote, which info describes as it is. Remove it.",
    ),
    _for_reading("separator", "CSV files", _is_in(DELIMITED)),
    _for_reading("header", "CSV files and workbooks", _is_in(DELIMITED, WORKBOOK)),
    _for_reading("encoding", "text files", _is_in(DELIMITED, JSON_LINES)),
    _for_reading("decimal na_is_text", "tables", lambda part: is_table(part) and not isinstance(part, Store)),
    _for_reading(
        "missing_chunks",
        "other programs' Zarr and HDF5",
        lambda part: _is_in(ZARR, HDF5)(part) or is_lazy(part),
    ),
    Rule(
        "feature_dim",
        lambda use: not (use.repeats_stored() or any(one.is_cube for one in use.inputs)),
        "`--feature-dim` applies to an array with the axis {settings.feature_dim!r}, or to a dataset with "
        "one variable a feature, and this job reads neither. Check the name, or remove it.",
    ),
    Rule(
        "keep",
        lambda use: (found := use.inputs and use.inputs[-1].source.map) and _kept_coordinates(use, found),
        "`--keep {found[0]}` names a coordinate, which the result has in any case. Remove it.",
    ),
    Rule(
        "impute",
        lambda use: _searches_model_alone(use) and not use.repeats_stored(),
        "`--impute` fills only a QUERY here, since a model's rows stay as they were fitted. Remove it, or "
        "fit a new model.",
    ),
    Rule(
        "block_rows span_rows",
        lambda use: (
            use.settings.from_ is not None
            and use.settings.max_distance_quantile is None
            and not use.settings.coverage
        ),
        "`{option}` sizes the tasks of a search, and with `--from` there is none. Remove it.",
    ),
    Rule(
        "group",
        lambda use: "among" in options_of(use.command) and not (use.settings.among or use.settings.coverage),
        "`--group` does nothing without `--among`. Add that, or remove `--group` and, if it "
        "names a column that is no feature, leave that out with `--drop`.",
    ),
    Rule(
        "among",
        lambda use: use.command == "dedup" and use.settings.among != "same_group",
        "dedup takes only `--among same-group`. For near rows of other groups, search with `--radius`.",
    ),
    _only_with("query_group", "`--among`", lambda use: use.settings.among),
    Rule(
        "among",
        lambda use: use.settings.from_ is None and _lacks_groups(use),
        "`--among` needs the groups of {found[0]}. Name them with `{found[1]}`.",
    ),
    Rule(
        "coverage",
        lambda use: use.settings.among and "group" not in use.layout.roles,
        "`--coverage` needs TRAIN's groups, as the neighbors go by them. Name them with `--group`.",
        also_inherited=True,
    ),
    _only_with("p", "`--metric minkowski`", lambda use: "minkowski" in use.settings.metric),
    Rule(
        "packed_bits",
        lambda use: set(use.settings.metric) - set(WITH_BITS),
        f"`--packed-bits` applies only to `--metric {WITH_BITS[0]}` or {WITH_BITS[1]}. Use one of those, or "
        "remove it.",
    ),
    _not_under(
        "scale column_weights pca min_variance",
        "untransformed",
        "which takes {found.definition.untransformed} as they are",
    ),
    Rule(
        "column_weights",
        lambda use: _learns(use) and use.layout.roles.keys().isdisjoint(("label", "target")),
        "`--column-weights auto` learns from the training rows' labels or targets. Name them with "
        "`--label X` or `--target X`.",
    ),
    Rule(
        "column_weights",
        lambda use: _learns(use) and use.metric_that("signed"),
        "`--column-weights auto` " + _NOT_OWN_NEAREST,
    ),
    Rule(
        "radius",
        lambda use: (use.settings.radius or 0) < 0 and not use.metric_that("signed"),
        "`--radius` is {settings.radius:g}, but no {settings.metric[0]} distance is below 0.",
    ),
    Rule("include_self", lambda use: use.metric_that("signed"), "`--include-self` " + _NOT_OWN_NEAREST),
    Rule(
        "metric",
        lambda use: use.command in ("dedup", "outliers") and use.metric_that("signed"),
        "{command} " + _NOT_OWN_NEAREST,
        also_inherited=True,
    ),
    _only_with("temperature", "`--weights softmax`", lambda use: "softmax" in use.settings.weights),
    Rule(
        "weights",
        lambda use: "distance" in use.settings.weights and use.metric_that("signed"),
        "`--weights distance` does not apply to `--metric {found.name}`, whose distances may be negative, so "
        "that 1/d is no weight. Use `--weights softmax` or uniform.",
        also_inherited=True,
    ),
    _not_under("max_distance_quantile", "signed", "under which a long row seems near to everything"),
    Rule(
        "class_weight proba min_confidence min_accuracy",
        lambda use: use.outcome == "target",
        _FOR_CLASSES,
        also_inherited=True,
    ),
    Rule("ties", lambda use: use.outcome == "target", _FOR_CLASSES),
    _only_with(_VOTE_OPTIONS, "`--label X` or `--target X`", lambda use: use.outcome),
    Rule(
        "max_rmse",
        lambda use: use.outcome == "label",
        "`--max-rmse` applies to numbers (`--target`). For classes, use `--min-accuracy`.",
    ),
    Rule(
        "scoring",
        lambda use: use.settings.scoring not in (fit := SCORINGS[use.outcome or ""]) and ", ".join(fit),
        "`--scoring {settings.scoring}` does not apply to `--{outcome}`. Use one of {found}.",
    ),
    Rule(
        "seed",
        _draws_nothing,
        "`--seed` does nothing with `--folds loo` or `--time`, which leave no fold to chance. Remove it.",
    ),
    Rule(
        "folds",
        lambda use: use.settings.folds == "loo" and fold_role(use.settings, use.layout) == "time",
        "`--folds loo` would train on later rows, which `--time` rules out. Use k folds, such as "
        "`--folds 5`, or `--holdout`.",
    ),
    Rule(
        "folds",
        lambda use: _is_refitted(use) and (use.layout.categories or use.settings.impute != "none"),
        "With `--folds loo`, categories and `--impute` " + _USE_K_FOLDS,
    ),
    Rule(
        "scale column_weights pca min_variance",
        _refitted_option,
        "With `--folds loo`, {found} " + _USE_K_FOLDS,
        also_inherited=True,
    ),
)


def check_given(usage: Usage) -> None:
    """Refuse the options that cannot apply to any input."""
    _check(_BEFORE_OPENING, usage)


def check_resolved(usage: Usage, only: str | None = None) -> None:
    """Refuse the options that cannot apply beside the resolved ones, or to these inputs. With `only`, try
    just the rules that are about that option alone."""
    _check((rule for rule in _ONCE_RESOLVED if only in (None, rule.options)), usage)


def _check(rules: Iterable[Rule], usage: Usage) -> None:
    settings, taken = usage.settings, options_of(usage.command).keys()
    named = taken & (settings.given | settings.inherited)
    for rule in rules:
        for name in filter(named.__contains__, rule.options.split()):
            is_asked = settings.asks_for(name, or_inherits=rule.also_inherited)
            if is_asked and (found := rule.finds(usage._replace(option=name))):
                is_own = name in settings.given
                remedy = "Remove it" if is_own else "It is the model's, so fit another model without it"
                facts = {"option": spelled(name), "settings": settings, "outcome": usage.outcome}
                raise InputError(
                    rule.message.format(found=found, remedy=remedy, command=usage.command, **facts)
                )
