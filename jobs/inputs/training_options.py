"""What the options say of a training set: how it is prepared, and how it votes."""

from dataclasses import replace

import numpy as np

from tileknn.jobs.inputs.defaults import steps_of
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.settings.options import Settings
from tileknn.pipeline.condition import parse_condition
from tileknn.pipeline.outcomes import Outcomes
from tileknn.pipeline.predict.vote import Voting
from tileknn.pipeline.prepare.selection import with_selection
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.view import SELECTED
from tileknn.storage.rows import Array
from tileknn.storage.store.dataset import Dataset


def training_set(job: Job, dataset: Dataset) -> TrainingSet:
    """The job's training set of these rows, under the first of the settings where they are a grid."""
    settings, model = job.settings, job.model
    return TrainingSet(
        dataset,
        settings.metrics[0],
        settings.k[0],
        settings.bad_rows == "skip",
        steps_of(settings, job.train),
        job.outcome,
        model=model and replace(model, indexes=job.indexes),
        imputes=settings.impute == "median",
    )


def selecting(job: Job, dataset: Dataset) -> Dataset:
    """The training rows, with the column that tells which meet `--where`, if that is given."""
    if job.settings.where is None or SELECTED in dataset.columns:
        return dataset
    condition = parse_condition(job.settings.where)
    return with_selection(dataset, condition, {name: job.copied_role(name) for name in condition.columns})


def voting_of(settings: Settings, weights: str, outcomes: Outcomes, class_counts: Array | None) -> Voting:
    """Describe the vote that the settings ask for. `class_counts` are needed only to balance the classes."""
    divisors = None if outcomes.classes is None else np.ones(len(outcomes.classes))
    if divisors is not None and class_counts is not None and settings.class_weight == "balanced":
        divisors = np.maximum(class_counts, 1.0)
    return Voting(weights, settings.temperature, settings.ties, divisors)
