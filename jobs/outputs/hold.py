"""Where an output waits when its gate trips, and how it is released.

Whoever holds the claim on an output's usual place may also write its held one. A held output is committed
like any other, and is removed only once its input has another output.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from shutil import copyfileobj
from typing import BinaryIO

from tileknn.storage.store.manifest import Manifest
from tileknn.storage.store.metadata import read_version, write_metadata
from tileknn.storage.workspace.output import Claim, Output


@dataclass(frozen=True)
class Hold:
    """The places of one held output and of the files beside it, by kind."""

    output: Output
    beside: Mapping[str, Output]

    @contextmanager
    def claim(self) -> Iterator[Claim]:
        with self.output.claim() as claim:
            if self.output.manifest() is None:  # A kill during its removal may have left some files.
                self.output.location.remove()
            yield claim

    def is_used(self) -> bool:
        return any(
            place.exists() for one in self._outputs for place in (one.location, one.record, one.workspace)
        )

    def clear(self) -> None:
        for output in self._outputs if self.is_used() else ():
            with output.claim() as claim:
                output.location.remove()
                output.record.remove()
                claim.clear()

    @property
    def _outputs(self) -> list[Output]:
        return [self.output, *self.beside.values()]

    def release(self, manifest: Manifest, claim: Claim, beside: Mapping[str, Output]) -> None:
        """Put the held output, whose manifest this is, in its usual place, marked as accepted."""
        for kind, held in self.beside.items():
            if (described := held.manifest()) is not None:
                with beside[kind].claim() as side_claim:
                    _copy_file(held, described, side_claim)
        accepted = replace(manifest, summary=manifest.summary | {"accepted": True})
        (_copy_store if self.output.is_store else _copy_file)(self.output, accepted, claim)
        self.clear()


def _copy_file(held: Output, manifest: Manifest, claim: Claim) -> None:
    def write(stream: BinaryIO) -> Manifest:
        with held.location.open() as source:
            copyfileobj(source, stream, 2**22)
        return manifest

    claim.write_file(write)
    claim.clear()


def _copy_store(held: Output, manifest: Manifest, claim: Claim) -> None:
    claim.clear()
    built, copies = claim.begin(manifest.run) / "result", {}
    for name, rows in read_version(held.location).arrays.items():
        copies[name] = replace(rows, location=(built / name).location, spare_names=False)
        for chunk, copy in zip(rows.chunk_files(), copies[name].chunk_files(), strict=True):
            chunk.copy_to(copy, is_unseen=True)
    write_metadata(built.location, replace(manifest, unsettled=()), copies)
    claim.commit.replace_with(built.location)
    claim.clear()
