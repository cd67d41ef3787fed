"""What a cross-validation warns of, each with its remedy."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tileknn.jobs.settings.options import Settings
from tileknn.jobs.text import some_of
from tileknn.marks import as_typed
from tileknn.pipeline.kernels.distance import pairwise
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.prepare.profile import Profile
from tileknn.pipeline.scrambling import spread_sample
from tileknn.pipeline.validate.folds import Folds
from tileknn.pipeline.view import View
from tileknn.storage.readers.columns.names import is_named_like_id
from tileknn.storage.schema import name_key
from tileknn.storage.store.findings import SettingScore

_IMBALANCE = 5
_LEAST_CONTRAST = 0.1


@dataclass(frozen=True)
class Evidence:
    """What a finished cross-validation has seen."""

    settings: Settings
    best: SettingScore
    profile: Profile
    folds: Folds
    outcomes: Outcomes
    duplicates: int  # Validated rows at distance 0 from a training row.
    space: View  # As the best setting sees the rows.


def advise(evidence: Evidence) -> list[str]:
    checks = (_edge_of_grid, _roles_and_ids, _rare_classes, _duplicates, _imbalance, _lost_contrast)
    return [warning for check in checks for warning in check(evidence)]


def _edge_of_grid(evidence: Evidence) -> Iterator[str]:
    k, grid = evidence.best["k"], evidence.settings.k
    tried = (k, 2 * k, 4 * k) if k == grid[-1] else (1, max(1, k // 2), k)
    beyond = sorted({min(one, evidence.folds.fewest_training_rows) for one in tried})
    if len(grid) > 1 and k > 1 and k in (grid[0], grid[-1]) and len(beyond) > 1:
        yield (
            f"The best k, {k}, is at the edge of the grid, so a better one may lie beyond. "
            f"Try `-k {','.join(map(str, beyond))}`."
        )


def _roles_and_ids(evidence: Evidence) -> Iterator[str]:
    """Say which of the groups, times and ids the folds have followed, and which they have not."""
    settings, layout, by = evidence.settings, evidence.space.dataset.layout, evidence.folds.scheme.by
    if {"group", "time"} <= layout.roles.keys():
        leak = "a group may straddle them" if by == "time" else "they train on later rows too"
        yield f"The dataset has both groups and times. The folds follow `--{by}` alone, so {leak}."
    if by == "id" or "group" in settings.inherited:
        shared = "an `--id`" if by == "id" else f"the id in column {settings.group!r}"
        yield f"Rows that share {shared} were kept in one fold."
    # An id with few values is a category, which suits shops. With patients, it gives the answer away.
    declared = set(map(name_key, settings.categorical))
    guessed = [name for name in map(layout.name, layout.categories) if name_key(name) not in declared]
    ids = [name for name in guessed if is_named_like_id(name) and name not in layout.left_out]
    if ids and not by and not settings.features:
        yield (
            f"Column {ids[0]!r} is an id with few values, so it is a category, and rows that share one "
            f"straddle the folds. If new rows will have other ids, use `--group {as_typed(ids[0])}`."
        )


def _rare_classes(evidence: Evidence) -> Iterator[str]:
    counts, folds = evidence.folds.class_counts, max(2, evidence.folds.scheme.validated)
    rare = [name for name, count in zip(evidence.outcomes.names, counts, strict=False) if 0 < count < folds]
    if rare and not (evidence.settings.folds == "loo" and evidence.folds.scheme.by):
        yield (
            f"Classes with fewer rows than the {folds} folds: {some_of(rare)}. Some folds never test them. "
            "Use fewer `--folds`, or merge or drop those classes."
        )


def _duplicates(evidence: Evidence) -> Iterator[str]:
    other = "" if evidence.folds.scheme.by == "time" else ", or keep them together with `--group`"
    if evidence.duplicates:
        yield (
            f"Identical rows straddle folds: {evidence.duplicates} validated rows have a duplicate among "
            f"their training rows, which flatters small k. Remove the duplicates{other}."
        )


def _imbalance(evidence: Evidence) -> Iterator[str]:
    counts, settings = evidence.profile.class_counts, evidence.settings
    present = np.flatnonzero(counts)
    is_balanced = settings.class_weight == "balanced" and settings.scoring != "accuracy"
    heeded = is_balanced or settings.scoring == "roc_auc"  # That ranks the rows, whoever wins the vote.
    if len(present) > 1 and not heeded and counts.max() >= _IMBALANCE * counts[present].min():
        most, least, names = counts.argmax(), present[counts[present].argmin()], evidence.outcomes.names
        yield (
            f"The classes are imbalanced: {names[most]!r} has {counts[most]} rows and {names[least]!r} has "
            f"{counts[least]}. Use `--class-weight balanced` and `--scoring balanced_accuracy`. "
            "The shares of a balanced vote are no probabilities."
        )


def _lost_contrast(evidence: Evidence) -> Iterator[str]:
    space = evidence.space
    if space.metric.definition.signed:  # Its distances have no natural zero to measure their spread from.
        return
    if space.sparse:  # Most pairs share nothing, which says nothing of the nearest.
        return
    rows = spread_sample(len(space.dataset), min(100, max(8, 2**20 // space.width)))
    sample = space.gather(rows, max(1, 2**22 // space.row_bytes)).array
    distances = pairwise(sample, sample, space.metric)[np.triu_indices(len(sample), 1)]
    if len(distances) < 10 or not distances.any():
        return
    distances /= distances.max()
    if (contrast := distances.std() / distances.mean()) < _LEAST_CONTRAST:
        yield (
            f"Distances have lost their contrast: their standard deviation is {contrast:.1%} of their mean, "
            "so the nearest rows are barely nearer than any others (the curse of dimensionality). Use "
            "`--pca`, or choose fewer `--features`."
        )
