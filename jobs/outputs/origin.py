"""An output is known by a digest of all that its job reads: the options and the content of the inputs."""

from tileknn.jobs.inputs.job import Job
from tileknn.jobs.outputs.files import export_run
from tileknn.storage.store.manifest import Origin, digest_of
from tileknn.storage.workspace.output import Output

# A release that computes anything differently changes this, so that it takes no earlier output for done.
_ANSWER_VERSION = 2


def origin_of(job: Job, output: Output | None) -> Origin:
    settings = job.identity()
    for one in job.inputs:
        one.remember()
    run = digest_of([_ANSWER_VERSION, job.command, settings, [one.identity() for one in job.inputs]])
    if output is not None:
        run = export_run(run, output, raw_text=job.settings.raw_text)
    return Origin(settings=settings, inputs={one.name: one.record() for one in job.inputs}, run=run)


def job_digest(run: str) -> str:
    """The digest that an output shares with its side files, whatever their formats."""
    return run.removesuffix("-raw")
