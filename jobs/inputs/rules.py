"""When an option cannot apply. It is then refused, since to ignore it would hide a mistake."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tileknn.errors import InputError
from tileknn.jobs.inputs.defaults import SCORINGS, fold_role, leaves_one_row_out
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.settings.options import WITH_BITS, Settings, options_of, spelled
from tileknn.pipeline.kernels.metric import METRICS, Metric
from tileknn.storage.layout import Layout
from tileknn.storage.writers.export import GRAPH_WRITERS
from tileknn.storage.writers.graph import NO_FLAT_IVECS


class Usage(NamedTuple):
    """A command with its settings, and with its inputs once they are open."""

    command: str
    settings: Settings
    has_query: bool = False
    inputs: Sequence[Input] = ()  # TRAIN, and then QUERY.
    outcome: str | None = None  # The role that is predicted: label or target.

    @property
    def layout(self) -> Layout:
        return self.inputs[0].layout

    def writes(self, *suffixes: str) -> bool:
        return (self.settings.output or "").lower().rstrip("/").endswith(suffixes)

    def metric_that(self, trait: str) -> Metric | None:
        """The first of the metrics whose definition has this trait."""
        return next((one for one in self.settings.metrics if getattr(one.definition, trait)), None)

    def without_groups(self, part: str) -> str | None:
        """The name of that input, if `--among` needs its groups and it has none."""
        lacking = (one for one in self.inputs if one.part == part and "group" not in one.layout.roles)
        return next((one.source.name for one in lacking if self.settings.from_ is None), None)


class Rule(NamedTuple):
    """A case in which some options are refused.

    `message` may hold `{option}`, `{settings}`, `{outcome}`, `{remedy}`, and `{found}` for what `finds`
    returned.
    """

    options: str  # Their names. The rule is tried for each that the user has named.
    finds: Callable[[Usage], object]  # Returns something true if the option cannot apply.
    message: str
    also_inherited: bool = False  # Whether it is also tried for a value from a model or another default.


def _exclusive(first: str, second: str) -> Rule:
    message = f"`{spelled(first)}` and `{spelled(second)}` exclude each other. Keep one."
    return Rule(first, lambda use: use.settings.asks_for(second), message)


def _is_refitted(use: Usage) -> bool:
    return use.command == "cv" and leaves_one_row_out(use.settings, use.layout)


_NOT_OWN_NEAREST = (
    "does not apply to `--metric {found.name}`, under which a row need not be its own nearest. Use cosine or "
    "euclidean."
)
_USE_K_FOLDS = "would have to be fitted again for every row. Use k folds instead, such as `--folds 10`."

# These hold whatever the inputs are, so they are tried before any is opened.
_BEFORE_OPENING = (
    _exclusive("label", "target"),
    _exclusive("folds", "holdout"),
    _exclusive("cluster", "client"),
    _exclusive("append", "overwrite"),
    _exclusive("update", "overwrite"),
    Rule(
        "keep",
        lambda use: use.command == "search" and use.writes(*GRAPH_WRITERS),
        "`--keep` needs an output with columns. Write .csv, .parquet or .zarr.",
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
    Rule(
        "max_drift query_id query_group truth",
        lambda use: not use.has_query,
        "`{option}` needs a QUERY. Give one, or remove the option.",
    ),
)

# These need the inputs' columns, or the defaults that a model or a stored search brings.
_ONCE_RESOLVED = (
    Rule(
        "group",
        lambda use: use.command in ("search", "predict") and use.settings.among is None,
        "`--group` does nothing in a search without `--among`. Add that, or remove `--group` and, if it "
        "names a column that is no feature, leave that out with `--drop`.",
    ),
    Rule(
        "group",
        lambda use: use.command == "dedup",
        "`--group` does nothing in dedup, which compares rows across groups. Remove it and, if it names a "
        "column that is no feature, leave that out with `--drop`.",
    ),
    Rule(
        "query_group",
        lambda use: use.settings.among is None,
        "`--query-group` does nothing without `--among`. Add that, or remove it.",
    ),
    Rule(
        "among",
        lambda use: use.without_groups("train"),
        "`--among` needs the groups of {found}. Name them with `--group`.",
    ),
    Rule(
        "among",
        lambda use: use.without_groups("query"),
        "`--among` needs the groups of {found}. Name them with `--query-group`.",
    ),
    Rule(
        "p",
        lambda use: not any(METRICS[name].takes_p for name in use.settings.metric),
        "`-p` applies only to `--metric minkowski`. Add that, or remove `-p`.",
    ),
    Rule(
        "packed_bits",
        lambda use: set(use.settings.metric) - set(WITH_BITS),
        f"`--packed-bits` applies only to `--metric {WITH_BITS[0]}` or {WITH_BITS[1]}. Use one of those, or "
        "remove it.",
    ),
    Rule(
        "scale pca min_variance",
        lambda use: use.metric_that("untransformed"),
        "`{option}` does not apply to `--metric {found.name}`, which takes {found.definition.untransformed} "
        "as they are. {remedy}.",
        also_inherited=True,
    ),
    Rule(
        "radius",
        lambda use: (use.settings.radius or 0) < 0 and not use.metric_that("signed"),
        "`--radius` is {settings.radius:g}, but no {settings.metric[0]} distance is below 0.",
    ),
    Rule("include_self", lambda use: use.metric_that("signed"), "`--include-self` " + _NOT_OWN_NEAREST),
    Rule(
        "metric",
        lambda use: use.command == "dedup" and use.metric_that("signed"),
        "dedup " + _NOT_OWN_NEAREST,
        also_inherited=True,
    ),
    Rule(
        "temperature",
        lambda use: "softmax" not in use.settings.weights,
        "`--temperature` applies only to `--weights softmax`. Add that, or remove it.",
    ),
    Rule(
        "weights",
        lambda use: "distance" in use.settings.weights and use.metric_that("signed"),
        "`--weights distance` does not apply to `--metric {found.name}`, whose distances may be negative, so "
        "that 1/d is no weight. Use `--weights softmax` or uniform.",
        also_inherited=True,
    ),
    Rule(
        "max_distance_quantile",
        lambda use: use.metric_that("signed"),
        "`{option}` does not apply to `--metric {found.name}`, under which a long row seems near to "
        "everything. {remedy}.",
        also_inherited=True,
    ),
    Rule(
        "class_weight proba min_confidence min_accuracy",
        lambda use: use.outcome == "target",
        "`{option}` applies to classes (`--label`), not to `--target`. Remove it.",
        also_inherited=True,
    ),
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
        "scale pca min_variance",
        _is_refitted,
        "With `--folds loo`, `--scale`, `--pca` and `--min-variance` " + _USE_K_FOLDS,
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
    settings, taken = usage.settings, options_of(usage.command)
    for rule in rules:
        for name in filter(taken.__contains__, rule.options.split()):
            if settings.asks_for(name, or_inherits=rule.also_inherited) and (found := rule.finds(usage)):
                is_own = name in settings.given
                remedy = "Remove it" if is_own else "It is the model's, so fit another model without it"
                facts = {"option": spelled(name), "settings": settings, "outcome": usage.outcome}
                raise InputError(rule.message.format(found=found, remedy=remedy, **facts))
