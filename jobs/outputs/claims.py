"""The places that a job writes, and its claims on them."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from tileknn.jobs.inputs.job import Job
from tileknn.jobs.outputs.files import checked_output
from tileknn.jobs.outputs.hold import Hold
from tileknn.storage.workspace.output import Claim, Output


def places_of(job: Job) -> tuple[Output | None, dict[str, Output]]:
    """The job's output, and its side files by kind. None may lie on another, or among the inputs."""
    settings, taken = job.settings, [location for one in job.inputs for location in one.locations]
    places: dict[str, Output] = {}
    for kind, path in ({job.command: settings.output} | settings.side_files).items():
        if (place := checked_output(path, kind, taken)) is not None:
            place.keep_out_of(path for one in job.inputs for path in one.paths or ())
            places[kind] = place
            taken.append(place.location)
    if "report" in places:
        places["report"].check_replaceable(overwrite=settings.overwrite)
    return places.pop(job.command, None), places


@dataclass(frozen=True)
class Claims:
    """The claims on a job's output and side files, which last as long as `stack`."""

    stack: ExitStack
    output: Claim | None
    beside: Mapping[str, Claim]
    hold: Hold | None = None  # Where they go instead if a gate trips.

    @staticmethod
    def take(
        stack: ExitStack, output: Claim | None, beside: Mapping[str, Output], hold: Hold | None
    ) -> "Claims":
        claims = {kind: stack.enter_context(file.claim()) for kind, file in beside.items()}
        for claim in claims.values():
            claim.clear()
        return Claims(stack, output, claims, hold)

    def decided(self, *, trips: bool) -> "Claims":
        """Claim the held places instead if a gate trips, and otherwise clear what was held before."""
        if (hold := self.hold) is None:
            return self
        if trips:
            return Claims.take(self.stack, self.stack.enter_context(hold.claim()), hold.beside, None)
        hold.clear()
        return self
