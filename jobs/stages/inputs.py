"""The stages that bring a job's inputs into a form that tasks can search."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from tileknn.errors import InputError
from tileknn.jobs.inputs.input import Input
from tileknn.jobs.inputs.job import Job
from tileknn.jobs.inputs.training_options import selecting
from tileknn.jobs.plan.disk_use import staged_bytes
from tileknn.jobs.plan.stage import Needs, Run, Stage
from tileknn.pipeline.prepare.groups import group_numbers
from tileknn.pipeline.prepare.reduce import pass_tasks
from tileknn.pipeline.prepare.selection import select, selecting_bytes
from tileknn.pipeline.prepare.steps import PrincipalComponents
from tileknn.pipeline.prepare.training_set import TrainingSet
from tileknn.storage.wording import counted, quoted
from tileknn.storage.workspace.folder import Folder

T = TypeVar("T")
_PCA_ADVICE = (
    "`--pca` needs memory for each pair of features. Leave it out, or reduce the rows first, such as with "
    "scikit-learn's TruncatedSVD."
)


def read_stages(job: Job) -> list[Stage[Any]]:
    """Stage each input, unless it can be read in place, and work out what `--among` and `--where` go by."""
    stages: list[Stage[Any]] = [_read_stage(job, one) for one in job.inputs]
    if job.settings.among is not None:
        disk = partial(Needs, lasting_disk=8 * sum(one.source.estimate_rows() for one in job.inputs))
        run = partial(_number_groups, job)
        stages.append(Stage("number groups", "Give each group a number", run, disk, is_staging=True))
    return stages if job.settings.where is None else [*stages, _select_stage(job)]


def _select_stage(job: Job) -> Stage[None]:
    settings, sketch = job.settings, selecting(job, job.train.sketch())

    def run(run: Run, folder: Folder) -> None:
        dataset, count = select(run.engine, selecting(job, run.datasets["train"]), folder)
        is_full = job.command != "cv" and settings.radius is None and settings.among is None
        is_own_query = job.query is None or job.command == "outliers"
        if count < (needed := settings.k[0] + is_own_query if is_full else 1):
            remedy = "Check the condition" + ", or use a smaller `-k`" * (count > is_own_query)
            raise InputError(
                f"`--where` is met by {counted(count, 'row')} of {dataset.name}, and the job needs at least "
                f"{needed}. {remedy}."
            )
        run.datasets["train"] = dataset

    does = f"Find the rows that meet {quoted(str(settings.where))}"
    needs = partial(Needs, lasting_disk=len(sketch))
    return Stage("select", does, run, needs, task_bytes=selecting_bytes(sketch), is_staging=True)


def _read_stage(job: Job, source: Input) -> Stage[None]:
    def read(run: Run, folder: Folder) -> None:
        has_output = run.claims.output is not None
        run.datasets[source.name] = source.dataset(run.engine, folder, has_output=has_output)

    def needs() -> Needs:
        copied = source.sketch().feature_bytes * (source.source.in_place is None)
        return Needs(source.task_count, staged_bytes(job.settings, source), source.checkpoint_bytes(), copied)

    name = source.source.name
    does = f"Copy {name} into chunks" if source.source.in_place is None else f"Read {name} where it is"
    return Stage(f"read {source.name}", does, read, needs, is_staging=True)


def _number_groups(job: Job, run: Run, folder: Folder) -> None:
    grouped = {name: one for name, one in run.datasets.items() if "group" in one.columns}
    bundles = job.indexes.bundles if "train" in grouped else None
    numbers = group_numbers(run.engine, list(grouped.values()), folder, bundles)
    for (name, dataset), own in zip(grouped.items(), numbers, strict=True):
        run.datasets[name] = replace(dataset, columns={**dataset.columns, "group": own})


def prepare_stage(
    training: TrainingSet, run: Callable[[Run, Folder], T], folds: Sequence[TrainingSet] = ()
) -> Stage[T]:
    """The stage that checks the training rows and fits what needs them. `folds` are fitted later, alike."""
    fitted = ["medians"] * training.imputes + ["categories"] * bool(training.dataset.layout.categories)
    fitted += [step.fits for step in training.steps if step.fits]
    does = "Check the training rows"
    if training.model is not None:
        does = "Load the model"
    elif fitted:
        does += f", and fit their {', '.join(fitted)}"
    sets = [training, *folds]
    has_pca = any(isinstance(step, PrincipalComponents) for one in sets for step in one.steps)
    return Stage(
        "prepare",
        does,
        run,
        lambda: Needs(pass_tasks(training.raw), training.checkpoint_bytes),
        task_bytes=max(1, *(one.task_bytes for one in sets)),
        memory_advice=_PCA_ADVICE * has_pca,
    )
