"""Where an option that the user did not name gets its value."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tileknn.errors import InputError
from tileknn.jobs.inputs.input import Input, names_a_file
from tileknn.jobs.settings.options import INPUT, MODEL, OPTIONS, Settings, options_of, role_text
from tileknn.pipeline.predict.scores import CLASS_SCORES, TARGET_SCORES
from tileknn.storage.layout import Layout, is_kept
from tileknn.storage.schema import name_key
from tileknn.storage.store.group import ResultStore, Store
from tileknn.storage.store.manifest import VALUES_IN_MEMORY, DatasetManifest, ModelManifest, ResultManifest

if TYPE_CHECKING:
    from tileknn.pipeline.prepare.steps import Step

Defaults = dict[str, Any]  # Values by option, as `Settings.over` takes them.

COLUMN_OPTIONS = ("features", "drop", "categorical", "impute")
TEXT_OPTIONS = ("header", "separator", "decimal", "encoding")
SCORINGS = {"label": CLASS_SCORES, "target": TARGET_SCORES}  # The first is the default.

_CV_K = (1, 3, 5, 7, 9, 11, 15, 21, 31, 51)
# `cv` and `outliers` have a k of their own. And a model's bad training rows do not excuse a bad query.
_NOT_FROM_MODEL = {
    "cv": ("k", "weights"),
    "outliers": ("k", "bad_rows"),
    **dict.fromkeys(("search", "predict", "dedup"), ("bad_rows",)),
}


def resolve(
    command: str, given: Settings, search: ResultStore | None, store: Store | None, train: Input | None
) -> Settings:
    """Give each option the first value that one of these has: the user, the search of `--from`, the model,
    the dataset, the table's columns, the command, the option table.

    `store` is TRAIN if that is a dataset or a model. Without `train`, only as much is resolved as it takes
    to open it.
    """
    settings = given.over(_of_search(search, given)).over(_of_model(command, store))
    settings = settings.over(kept_in(store)) if command == "fit" else settings
    if train is None:
        return settings
    settings = settings.over(as_imported(store, ["impute"]))
    settings = settings.over(_of_table(command, settings, train.layout))
    return settings.over(_of_command(command, settings, train))


def _of_search(search: ResultStore | None, given: Settings) -> Defaults:
    if search is None:
        return {}
    stored = _without_values(search.settings)
    shared = options_of("search").keys() & options_of("predict").keys() - {"label", "target", "keep"}
    defaults = {name: value for name, value in stored.items() if name in shared}
    if "features" in defaults:
        return defaults
    # What was no feature then is none now.
    outcomes = (stored[role] for role in ("label", "target") if role in stored)
    apart = [*stored.get("drop", ()), *(name for name in outcomes if not names_a_file(name))]
    now = list(map(role_text, (given.label, given.target, given.id, given.group)))
    return defaults | {"drop": [name for name in apart if name_key(name) not in map(name_key, now)] or None}


def _of_model(command: str, store: Store | None) -> Defaults:
    if store is None or not isinstance(store.manifest, ModelManifest):
        return {}
    stored = asdict(store.manifest.model_settings) | as_imported(store, ["bad_rows"])
    taken = options_of(command).keys() - _NOT_FROM_MODEL.get(command, ())
    return {name: value for name, value in stored.items() if name in taken}


def kept_in(given: Any) -> Defaults:
    """The columns that a dataset or a model keeps, which one that is made from it keeps too."""
    roles = (
        given.manifest.roles
        if isinstance(given, Store) and isinstance(given.manifest, DatasetManifest)
        else {}
    )
    return {"keep": [name for role, name in roles.items() if is_kept(role)] or None}


def as_imported(store: Store | None, names: Iterable[str]) -> Defaults:
    """The values that these options had when a dataset's or a model's files were read."""
    return {} if store is None else {name: getattr(store.manifest.reading, name) for name in names}


def _of_table(command: str, settings: Settings, layout: Layout) -> Defaults:
    """Numbers are scaled where they stand beside categories, and where a table's weights are learned, so that
    those can be compared. On any other table, `cv` tries both."""
    if not settings.may_scale:
        return {}
    if layout.categories or (layout.is_table and settings.column_weights == "auto"):
        return {"scale": "standard"}
    if command == "cv" and layout.is_table and not leaves_one_row_out(settings, layout):
        return {"scale": ("none", "standard")}
    return {}


def _of_command(command: str, settings: Settings, train: Input) -> Defaults:
    if command == "dedup":
        return {"k": 1, "radius": 0}
    if command == "outliers":
        return {"k": 20}
    if command != "cv":
        return {}
    is_signed = any(metric.definition.signed for metric in settings.metrics)
    return {
        "k": _CV_K,
        "weights": "uniform" if is_signed else ("uniform", "distance"),
        "scoring": SCORINGS[outcome_role(settings, train)][0],
    }


def _roles_in_force(settings: Settings, layout: Layout, *rivals: str) -> list[str]:
    """Those of the rival roles that are named now, or else those that the dataset was imported with."""
    named = [role for role in rivals if getattr(settings, role) is not None]
    return named or [role for role in rivals if role in layout.roles]


def outcome_role(settings: Settings, train: Input) -> str:
    """Which role is predicted, label or target. It is never guessed: it was named now, or at the import."""
    if len(roles := _roles_in_force(settings, train.layout, "label", "target")) != 1:
        raise InputError(
            f"Say what to predict from {train.source.name}: `--label X` for classes, or `--target X` for "
            "numbers."
        )
    return roles[0]


def steps_of(settings: Settings, train: Input) -> tuple["Step", ...]:
    """The steps of the transform, under the first of the settings where they are a grid."""
    from tileknn.pipeline.prepare.steps import LearnWeights, Weigh, steps_for  # It loads Numba.

    weighing: Step | None = None
    if isinstance(settings.column_weights, dict):
        weighing = Weigh(settings.column_weights)
    elif settings.column_weights is not None:
        weighing = LearnWeights(outcome_role(settings, train), settings.metrics[0])
    return steps_for(settings.scale[0], settings.min_variance, settings.pca, weighing)


def fold_role(settings: Settings, layout: Layout) -> str | None:
    """Which role decides a row's fold in `cv`: group, time or neither."""
    if len(roles := _roles_in_force(settings, layout, "group", "time")) > 1:
        raise InputError(
            "`--time` and `--group` exclude each other in cv: folds are cut by time or dealt out by group. "
            "Name just one of them."
        )
    return roles[0] if roles else None


def leaves_one_row_out(settings: Settings, layout: Layout) -> bool:
    return settings.folds == "loo" and fold_role(settings, layout) is None


def settings_as_read(manifest: ResultManifest) -> Settings:
    """Settings that read a finished job's inputs once more."""
    stored = _without_values({**manifest.settings, **asdict(manifest.reading)})
    return Settings().over(
        {name: stored.get(name) for name, one in OPTIONS.items() if one.group in (INPUT, MODEL)}
    )


def _without_values(stored: Mapping[str, Any]) -> Defaults:
    """Leave out what is unset, and the roles that were given as values in memory, which no manifest keeps."""
    return {name: value for name, value in stored.items() if value not in (None, VALUES_IN_MEMORY)}
