"""What the options say of a training set: how it is prepared, what it predicts, and how it votes."""

from dataclasses import replace

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.inputs.requests import how_read
from tileknn.jobs.settings.options import Settings, spelled
from tileknn.jobs.settings.stored import with_model_defaults
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.vote import Voting
from tileknn.pipeline.prepare.steps import steps_for
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.storage.layout import Layout
from tileknn.storage.rows import Array
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.model import Model

_TRANSFORM_OPTIONS = ("scale", "min_variance", "pca")


def training_set(
    settings: Settings, dataset: Dataset, outcome: str | None, model: Model | None = None
) -> TrainingSet:
    """Under the first of the settings, where they are a grid."""
    return TrainingSet(
        dataset,
        settings.metrics[0],
        settings.k[0],
        settings.bad_rows == "skip",
        steps_for(settings.scale[0], settings.min_variance, settings.pca),
        outcome,
        model=model,
        imputes=settings.impute == "median",
    )


def with_table_defaults(settings: Settings, train: Input) -> Settings:
    """Numbers are scaled where they stand beside categories, and imputed if they were imported for that."""
    defaults = replace(settings, impute=how_read(train.store).impute)
    if train.layout.categories and Model.of(train.store) is None and settings.may_scale:
        defaults = replace(defaults, scale=("standard",))
    return settings.over(defaults)


def outcome_role(settings: Settings, layout: Layout, name: str) -> str:
    """Which role is predicted, label or target. It is never guessed: it was named now, or at the import."""
    named = [role for role in ("label", "target") if getattr(settings, role) is not None]
    roles = named or [role for role in ("label", "target") if role in layout.roles]
    if len(roles) != 1:
        raise InputError(
            f"Say what to predict from {name}: `--label X` for classes, or `--target X` for numbers."
        )
    class_options = {"class_weight": settings.class_weight != "none", "proba": settings.proba}
    class_options |= {
        option: getattr(settings, option) is not None for option in ("min_confidence", "min_accuracy")
    }
    if roles == ["target"] and any(class_options.values()):
        option = next(option for option, used in class_options.items() if used)
        raise InputError(f"`{spelled(option)}` applies to classes (`--label`), not to `--target`. Remove it.")
    if roles == ["label"] and settings.max_rmse is not None:
        raise InputError("`--max-rmse` applies to numbers (`--target`). For classes, use `--min-accuracy`.")
    return roles[0]


def voting_of(settings: Settings, weights: str, outcomes: Outcomes, class_counts: Array | None) -> Voting:
    """`class_counts` are needed only to balance the classes."""
    divisors = None if outcomes.classes is None else np.ones(len(outcomes.classes))
    if divisors is not None and class_counts is not None and settings.class_weight == "balanced":
        divisors = np.maximum(class_counts, 1.0)
    return Voting(weights, settings.temperature, settings.ties, divisors)


def with_model_settings(settings: Settings, train: Input, model: Model | None) -> Settings:
    """For a job that uses a model as it is. Its transform cannot be changed without fitting again."""
    settings = with_table_defaults(settings, train)
    if model is None:
        return settings
    wanted, own = (with_model_defaults(one, model) for one in (settings, Settings()))
    changed = [name for name in _TRANSFORM_OPTIONS if getattr(wanted, name) != getattr(own, name)]
    if changed or train.stored is None:
        what = f"`{spelled(changed[0])}`" if changed else "columns"
        raise InputError(
            f"{train.source.name} is a model, fitted with other {what}. Leave that out, or fit a new model."
        )
    return replace(wanted, bad_rows=settings.bad_rows)  # A bad query row is no more allowed than before.
