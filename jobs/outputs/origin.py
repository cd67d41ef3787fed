"""What a job's output comes from, and whether an output that is there already came from just that."""

from tileknn.jobs.inputs.job import Job
from tileknn.jobs.outputs.files import export_run
from tileknn.jobs.outputs.format_1 import were_read_alike
from tileknn.storage.readers.columns.source_columns import IN_FOLDER_NAME, NAMELESS
from tileknn.storage.store.manifest import Manifest, Origin, digest_of
from tileknn.storage.workspace.output import Output

# A release that computes anything differently changes this, so that it takes no earlier checkpoint.
_CHECKPOINT_VERSION = 2


def origin_of(job: Job, output: Output | None) -> Origin:
    settings = job.identity()
    for one in job.inputs:
        one.remember()
    identities = [one.identity() for one in job.inputs]
    run = digest_of([_CHECKPOINT_VERSION, job.command, settings, identities])
    if output is not None:
        run = export_run(run, output, raw_text=job.settings.raw_text)
    return Origin(settings=settings, inputs={one.part: one.record() for one in job.inputs}, run=run)


def is_same_run(job: Job, origin: Origin, output: Output, manifest: Manifest) -> bool:
    if manifest.format_version > 1:
        return manifest.run == origin.run
    # Version 1 took these columns for features.
    if any(set(one.layout.left_out.values()) - {NAMELESS, IN_FOLDER_NAME} for one in job.inputs):
        return False
    # An option that came later makes no difference, unless the user names it.
    settings = {
        name: one
        for name, one in origin.settings.items()
        if name in {*manifest.settings, *job.settings.given} - {"na_is_text"}
    }
    if digest_of(settings) != digest_of(manifest.settings) or manifest.inputs.keys() != origin.inputs.keys():
        return False
    if not all(one.is_as_recorded(manifest) for one in job.inputs):
        return False
    identities = [
        digest_of(
            [manifest.inputs[one.part].fingerprint, one.listing.inner_paths(), sorted(one.layout.roles)]
        )
        for one in job.inputs
    ]
    run = digest_of([1, {"kind": job.command, "settings": settings}, identities])
    if manifest.run != export_run(run, output, raw_text=job.settings.raw_text):
        return False
    is_text = output.location.name.lower().endswith((".csv", ".tsv", ".ivecs", ".npz"))
    return were_read_alike(job, manifest, keeps_types=not is_text)
