"""The stage that calibrates `--coverage`, for `predict` and for `fit`."""

from collections.abc import Callable
from typing import TypeVar

from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import voting_of
from tileknn.jobs.plan.needs import search_needs
from tileknn.jobs.plan.planning import Planning
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.pipeline.predict.answers import Predictor
from tileknn.pipeline.predict.coverage import Calibration, Coverage
from tileknn.pipeline.prepare.calibration import calibrate, calibration_search
from tileknn.pipeline.prepare.prepared import Prepared
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.pipeline.search.question import require_rows
from tileknn.storage.rows import Array
from tileknn.storage.store.model import ModelIndexes
from tileknn.storage.workspace.folder import Folder

T = TypeVar("T")


def calibration_stage(
    planning: Planning,
    training: TrainingSet,
    prepared_by: Callable[[Run], tuple[Prepared, ModelIndexes]],
    outcome: Callable[[Run, Calibration, Coverage], T],
) -> Stage[T]:
    """The stage that scores training rows, unless a model has their scores. It hands them to `outcome`."""
    job, settings, stored = planning.job, planning.job.settings, _stored(planning.job, training)
    k, has_groups = settings.k[0], "group" in training.dataset.columns
    if planning.knows_rows(job.train) and not has_groups:
        require_rows(k, training.dataset.good_rows, training.dataset.name, exclude_self=True)
    others = "other groups" if has_groups else "the others"
    others = "others of their group" if settings.among == "same_group" else others

    def predictor(training: TrainingSet, class_counts: Array | None) -> Predictor:
        assert training.outcomes is not None
        voting = voting_of(settings, settings.weights[0], training.outcomes, class_counts)
        return Predictor(training.outcomes, voting)

    def measure(run: Run, folder: Folder) -> Calibration:
        prepared, indexes = prepared_by(run)
        counts = prepared.class_counts if settings.class_weight == "balanced" else None
        voter = predictor(prepared.training, counts)
        sample = calibration_search(prepared.view, k, settings.among, voter, indexes)
        calibration, typical = calibrate(run.engine, sample, folder, by_class=job.outcome == "label")
        prepared.keep_typical_distances(typical)
        return calibration

    def run(run: Run, folder: Folder) -> T:
        assert settings.coverage is not None
        calibration = stored or measure(run, folder)
        classes = training.dataset.class_count * (job.outcome == "label")
        rows = f"training rows that can be predicted from {others}"
        return outcome(run, calibration, calibration.coverage(settings.coverage, classes, rows))

    if stored is not None:
        return Stage("calibrate", "Take the model's calibration", run)
    sample = calibration_search(
        training.sketch, k, settings.among, predictor(training, None), training.indexes
    )
    search = planning.planner.without_cells(sample.question, sample.sink)

    def needs() -> Needs:
        return search_needs(search.work, planning)._replace(figures=None)

    does = f"Predict up to {len(sample.question):,} training rows from {others}, and rank their errors"
    return Stage("calibrate", does, run, needs, task_bytes=search.least_task_bytes)


def _stored(job: Job, training: TrainingSet) -> Calibration | None:
    """The model's calibration, if the job finds the same neighbors and holds the same vote."""
    if job.model is None or job.model.settings.coverage is None or not training.searches_as_its_model:
        return None
    now, then = job.settings, job.model.settings
    is_same = now.weights[0] == then.weights and now.temperature == then.temperature
    is_same &= now.class_weight == then.class_weight
    meets_same_rows = now.where is None and now.among != "same_group"
    return Calibration.from_arrays(job.model.arrays) if is_same and meets_same_rows else None
