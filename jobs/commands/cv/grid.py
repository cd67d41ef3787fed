"""The settings that `cv` tries, and how it splits the rows."""

from dataclasses import replace

from tileknn.errors import InputError
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.predict.scores import CLASS_SCORES, TARGET_SCORES
from tileknn.pipeline.prepare.steps import steps_for
from tileknn.pipeline.validate.folds import Folds, FoldScheme
from tileknn.storage.layout import Layout

_DEFAULT_K = (1, 3, 5, 7, 9, 11, 15, 21, 31, 51)


def scheme_of(settings: Settings, layout: Layout) -> FoldScheme:
    """Where a dataset has both groups and times, the one that is named now decides."""
    folds = None if settings.folds == "loo" else int(settings.folds)
    held = [role for role in ("group", "time") if role in layout.roles]
    by = [role for role in held if getattr(settings, role) is not None] or held
    if len(by) > 1:
        raise InputError(
            "`--time` and `--group` exclude each other in cv: folds are cut by time or dealt out by group. "
            "Name just one of them."
        )
    if by == ["time"] and folds is None:
        raise InputError(
            "`--folds loo` would train on later rows, which `--time` rules out. Use k folds, such as "
            "`--folds 5`, or `--holdout`."
        )
    return FoldScheme(folds, settings.holdout, settings.sample, settings.seed, by[0] if by else None)


def with_default_grid(settings: Settings, layout: Layout, outcome: str, *, from_model: bool) -> Settings:
    """The grid to try. One that cannot be validated is refused."""
    leave_one_out = scheme_of(settings, layout).leave_one_out
    scorings = CLASS_SCORES if outcome == "label" else TARGET_SCORES
    is_table = layout.has_table_names or (layout.untyped and layout.image_shape is None)
    grid = replace(settings, k=_DEFAULT_K, weights=("uniform", "distance"), scoring=scorings[0])
    if is_table and not leave_one_out and not from_model and not layout.categories and settings.may_scale:
        grid = replace(grid, scale=("none", "standard"))
    if any(metric.definition.signed for metric in settings.metrics):
        grid = replace(grid, weights=("uniform",))
    settings = settings.over(grid)
    settings.check_pairs()
    settings.check_votes()
    if settings.scoring not in scorings:
        raise InputError(
            f"`--scoring {settings.scoring}` does not apply to `--{outcome}`. Use one of "
            f"{', '.join(scorings)}."
        )
    if leave_one_out and (layout.categories or settings.impute != "none"):
        raise InputError(
            "With `--folds loo`, categories and `--impute` would have to be fitted again for every row. Use "
            "k folds instead, such as `--folds 10`."
        )
    if leave_one_out and any(
        steps_for(scale, settings.min_variance, settings.pca) for scale in settings.scale
    ):
        raise InputError(
            "With `--folds loo`, `--scale`, `--pca` and `--min-variance` would have to be fitted again for "
            "every row. Use k folds instead, such as `--folds 10`."
        )
    return replace(settings, k=tuple(sorted(settings.k)))


def usable_k(settings: Settings, folds: Folds, name: str) -> tuple[int, ...]:
    """The default grid shrinks to fit; a grid that was asked for must fit."""
    most, scheme = folds.fewest_training_rows, folds.scheme
    ks = tuple(k for k in settings.k if "k" in settings.given or k <= max(1, most // 2))
    if ks[-1] > most:
        other = (
            "a smaller `--holdout`"
            if scheme.holdout
            else f"{'fewer' if scheme.by == 'time' else 'more'} `--folds`"
        )
        raise InputError(
            f"k is {ks[-1]}, but a fold of {name} leaves only {most} training rows. Use `-k {most}` or less, "
            f"or {other}."
        )
    return ks
