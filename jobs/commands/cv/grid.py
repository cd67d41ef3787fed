"""The settings that `cv` tries, and how it splits the rows."""

from dataclasses import replace

from tileknn.errors import InputError
from tileknn.jobs.inputs.defaults import fold_role
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.settings.options import GRID, Settings
from tileknn.pipeline.kernels.metric import METRICS
from tileknn.pipeline.validate.folds import Folds, FoldScheme
from tileknn.storage.store.findings import SettingScore


def scheme_of(job: Job) -> FoldScheme:
    settings, role = job.settings, fold_role(job.settings, job.train.layout)
    folds = None if settings.folds == "loo" else int(settings.folds)
    return FoldScheme(folds, settings.holdout, settings.sample, settings.seed, role)


def settings_to_fit(given: Settings, best: SettingScore) -> Settings:
    """The options of the `fit` that `--save-model` runs, from those that `cv` was given."""
    # These were meant for the validation, or for settings that have lost, and `fit` would refuse them.
    unused = {"scratch", "keep"}
    unused |= set() if METRICS[best["metric"]].takes_p else {"p"}
    unused |= set() if best["weights"] == "softmax" else {"temperature"}
    return replace(
        given,
        k=(best["k"],),
        metric=(best["metric"],),
        weights=(best["weights"],),
        scale=(best["scale"],),
        output=given.save_model,
        report=None,
        proba=False,
        keep=(),
        # The best setting goes before a model's own.
        given=(given.given | set(GRID)) - unused,
    )


def usable_k(settings: Settings, folds: Folds, name: str) -> tuple[int, ...]:
    """The values of k to try. The default grid shrinks to fit the folds; one that was asked for must fit."""
    most, scheme = folds.fewest_training_rows, folds.scheme
    ks = tuple(k for k in settings.k if "k" in settings.given or k <= max(1, most // 2))
    if ks[-1] > most:
        other = "fewer `--folds`" if scheme.by == "time" else "more `--folds`"
        raise InputError(
            f"k is {ks[-1]}, but a fold of {name} leaves only {most} training rows. Use `-k {most}` or less, "
            f"or {'a smaller `--holdout`' if scheme.holdout else other}."
        )
    return ks
