"""An output is known by a digest of all that its job reads: the options and the content of the inputs."""

from tileknn.jobs.inputs.job import Job
from tileknn.storage.store.manifest import Origin, digest_of
from tileknn.storage.workspace.output import Output
from tileknn.storage.writers.export import SEPARATORS

# A release that computes anything differently changes this, so that it takes no earlier output for done.
_ANSWER_VERSION = 2
# Options that came after that count only where they are set, so that the outputs from before stay done.
_LATER_OPTIONS = {
    "import": "keep",
    "fit": "keep coverage",
    **dict.fromkeys(("search", "cv"), "where"),
    "predict": "where coverage",
    "dedup": "prefer among where",
}


def origin_of(job: Job, output: Output | None) -> Origin:
    settings, later = (
        job.identity(),
        ["column_weights", "feature_dim", *_LATER_OPTIONS.get(job.command, "").split()],
    )
    settings = {name: value for name, value in settings.items() if value is not None or name not in later}
    for one in job.inputs:
        one.remember()
    run = digest_of([_ANSWER_VERSION, job.command, settings, [one.identity() for one in job.inputs]])
    if output is not None:
        run = export_run(run, output, raw_text=job.settings.raw_text)
    return Origin(settings=settings, inputs={one.name: one.record() for one in job.inputs}, run=run)


def export_run(run: str, output: Output, *, raw_text: bool) -> str:
    """The digest by which a file is known. Only in text tables does `raw_text` make another output."""
    return f"{run}-raw" if raw_text and output.suffix in SEPARATORS else run


def job_digest(run: str) -> str:
    """The digest that an output shares with its side files, whatever their formats."""
    return run.removesuffix("-raw")
