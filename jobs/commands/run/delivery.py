"""One file of an inbox: whether its output is done, held or due, and what follows from that."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tileknn.errors import InputError, OutputExistsError, TileknnError
from tileknn.jobs.commands.perform import perform
from tileknn.jobs.commands.run.checked import input_stamps, mark_of
from tileknn.jobs.exit_codes import TRIPPED
from tileknn.jobs.inputs.job import Job, open_job
from tileknn.jobs.outputs.files import output_at
from tileknn.jobs.outputs.gates import judged
from tileknn.jobs.outputs.hold import Hold
from tileknn.jobs.outputs.origin import job_digest, origin_of
from tileknn.jobs.settings.job_file import PLACEHOLDER, JobFile
from tileknn.jobs.settings.options import Settings
from tileknn.jobs.summary import Summary
from tileknn.storage.location import Location
from tileknn.storage.readers.columns.source_columns import folder_cells
from tileknn.storage.readers.files.listing import Listing
from tileknn.storage.readers.files.paths import SeparateFile
from tileknn.storage.readers.source import Request
from tileknn.storage.snapshot.files import format_1_fingerprint
from tileknn.storage.snapshot.snapshot import Snapshot
from tileknn.storage.store.group import ResultStore, open_store
from tileknn.storage.store.manifest import Manifest
from tileknn.storage.store.metadata import METADATA
from tileknn.storage.workspace.output import Output

_HELD = "_held"
_SUFFIX = re.compile(r"(\.[^.]*)?(\.(gz|bz2|xz|zst|lz4|zip))?$", re.IGNORECASE)


def filled_in(template: str, file: Location) -> str:
    """The path that the job's `output`, `report` or `neighbors` gives for this file."""
    names = {"{stem}": _SUFFIX.sub("", file.name, count=1), "{parent}": file.parent.name}
    return PLACEHOLDER.sub(lambda placeholder: names[placeholder[0]], template)


def _split(template: str) -> tuple[str, str]:
    """The folder that all files' paths share, with its slash, and the rest."""
    fixed = PLACEHOLDER.split(template)[0]
    cut = max(fixed.rfind("/"), fixed.rfind("\\")) + 1
    return template[:cut], template[cut:]


def _held_templates(templates: dict[str, str]) -> dict[str, str]:
    """The templates of the paths in `_held/`. A side file named like the output gets its own folder."""
    folder, output_name = _split(templates["output"])
    held = {}
    for key, template in templates.items():
        name = _split(template)[1]
        clashes = key != "output" and name.lower() == output_name.lower()
        held[key] = f"{folder}{_HELD}/{key}/{name}" if clashes else f"{folder}{_HELD}/{name}"
    return held


def _outdated(beside: Mapping[str, Output], output: Manifest) -> list[str]:
    """The kinds of those side files that another job wrote than the one that made this output."""
    return [
        kind
        for kind, file in beside.items()
        if (side := file.manifest()) and side.kind == kind and job_digest(side.run) != job_digest(output.run)
    ]


class Delivery:
    """A file of an inbox, with the places of its output and of the files beside that."""

    def __init__(self, job: JobFile, settings: Settings, found: SeparateFile) -> None:
        self._job, self._settings = job, replace(settings, in_inbox=True)
        self.file, self.query = found
        templates = {key: str(job.options[key]) for key in ("output", *settings.side_files)}
        self._paths = {key: filled_in(one, self.file) for key, one in templates.items()}
        held = {key: filled_in(one, self.file) for key, one in _held_templates(templates).items()}
        self.output, self._beside = self._outputs(self._paths)
        self._hold = Hold(*self._outputs(held))
        self._role_files: list[Location] = []
        for name in (settings.truth, settings.query_id, settings.query_group):
            if isinstance(name, str) and (role_file := Location.of(name)).exists():
                self._role_files.append(role_file)
        self._stamps: str | None = None

    def _outputs(self, paths: dict[str, str]) -> tuple[Output, dict[str, Output]]:
        beside = {kind: output_at(paths[kind], kind) for kind in self._settings.side_files}
        return output_at(paths["output"], self._job.command), beside

    def first_mark(self) -> str | None:
        """The mark of the files as they are now. Take it before any of them is read."""
        self._stamps = input_stamps([self.file, *self._role_files])
        return self.mark()

    def mark(self) -> str | None:
        """Digest the input's stamps from `first_mark` with the outputs' present ones. None if it is held."""
        if self._hold.output.location.exists():
            return None
        output = self.output
        places = [output.location] if output.is_store else [output.location, output.record]
        places += [file.location for file in self._beside.values()]
        return mark_of(self._stamps and f"{self._job.command} {self.query} {self._stamps}", places)

    def passed_over(self) -> Summary:
        return Summary(status="ok", already_done=True, output=str(self.output.location))

    def settle(self, *, accept: bool, rescore: bool, shares_output: bool) -> Summary:
        """Do whatever is needed for the file to have a whole output, in its usual place or held."""
        done = self._whole_output(self.output, self._beside)
        held = self._whole_output(self._hold.output, self._hold.beside)
        is_accepted = done is not None and done.summary.get("accepted", False)
        if done is not None and held is not None and is_accepted and done.run == held.run:
            held = None  # Its release was cut short.
        if accept and (held is not None or not is_accepted):
            return self._accept(held)
        if shares_output and (rescore or (done is None and held is None)):
            raise InputError(
                f"{self.query} would share the output {self.output.location} with another file. Rename one, "
                "or tell them apart in the output with {parent} and {stem}."
            )
        if held is not None and not rescore:
            # A drift gate that came after the output has no drift to judge.
            settings = self._settings if "drift" in held.summary else replace(self._settings, max_drift=None)
            if gates := judged(self._job.command, held.summary, settings).get("gates"):
                place, warnings = str(self._hold.output.location), [*gates, self._way_out]
                return Summary(status=TRIPPED, held=True, output=place, gates=gates, warnings=warnings)
        if done is None or held is not None or (rescore and not accept):
            return self._score() | (Summary() if done is None and held is None else Summary(rescored=True))
        if not self._settings.dry_run:
            self._tidy(done, may_clear_hold=not shares_output)
        return self.passed_over()

    def _whole_output(self, output: Output, beside: Mapping[str, Output]) -> Manifest | None:
        """Get the output's manifest, if it is undamaged and any model made it from the file as it is now."""
        manifest = output.manifest()
        if manifest is None or manifest.kind != self._job.command:
            return None
        if not (self._is_as_recorded(manifest) or self._is_recorded_by_etag(manifest, output)):
            return None
        # A run that was killed between its commits has left the files of two models, and its workspace.
        if _outdated(beside, manifest) and self.output.workspace.exists():
            return None
        try:
            if output.is_store:
                open_store(output.location).verify()
        except InputError:
            return None
        return manifest

    def _is_as_recorded(self, manifest: Manifest) -> bool:
        """Whether the output came from the file as it is now. The model is opened only if need be."""
        if (recorded := manifest.inputs.get("query")) is None:
            return False
        if self._role_files or (manifest.format_version > 1 and self._digest is None):
            return self._opened_job().inputs[-1].is_as_recorded(manifest)
        if manifest.format_version > 1:
            # The digest of a job that reads a partition also covers the partition's value.
            return recorded.fingerprint == self._digest or (
                bool(folder_cells(self.file)) and self._opened_job().inputs[-1].is_as_recorded(manifest)
            )
        fingerprint, by_content = format_1_fingerprint([self.file])
        return recorded.fingerprint == fingerprint and (by_content or recorded.paths == (str(self.file),))

    def _is_recorded_by_etag(self, manifest: Manifest, output: Output) -> bool:
        """Whether release 0.2.0, which knew a remote file by its ETag, made the output from this one. An ETag
        alone proves nothing, so the file must also be where it was, and older than the output."""
        recorded = manifest.inputs.get("query")
        if self.file.is_local or self._role_files or not recorded or recorded.paths != (str(self.file),):
            return False
        if recorded.fingerprint != self._snapshot.digest(by_etags=True):
            return False
        made = (output.location / METADATA if output.is_store else output.location).entry().changed_ns
        # A server's times are in whole seconds.
        return all(0 < entry.changed_ns <= made - 10**9 for entry in self.file.files())

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(Listing.of(self.query, Request()))

    @functools.cached_property
    def _digest(self) -> str | None:
        self._snapshot.identify(remember=False)
        return self._snapshot.digest()

    def _opened_job(self) -> Job:
        return open_job(self._job.command, self._settings, self._job.train, self.query)

    def _score(self) -> Summary:
        job, output, options = self._job, self.output, self._job.options | self._paths
        is_altered = not output.is_store and output.record.exists() and output.manifest() is None
        try:
            summary = perform(
                job.command, job.train, self.query, options, hold=self._hold, in_inbox=True
            ).summary
        except OutputExistsError:
            if is_altered:
                raise InputError(
                    f"{output.location} is damaged or was edited. Delete it, and the file is scored again."
                ) from None
            raise
        if summary.get("already_done"):
            return self.passed_over()
        if summary.get("held"):
            summary["warnings"].append(self._way_out)
        return summary

    @property
    def _way_out(self) -> str:
        return (
            f"Its output is held in {self._hold.output.location}. Replace or remove the file, release the "
            "output with `--accept`, or try a new model with `--rescore`."
        )

    def _accept(self, held: Manifest | None) -> Summary:
        if held is None:
            raise InputError(
                f"{self.query} has no held output of its present content to accept. Run the job without "
                "`--accept` first."
            )
        summary = Summary(status="ok", accepted=True, output=str(self.output.location))
        if self._settings.dry_run:
            return summary | {"status": "planned"}
        overwrite = self._settings.overwrite
        with self.output.claim() as claim:
            if (now := self._hold.output.manifest()) is None or now.run != held.run:
                raise InputError(f"Another run has changed what is held of {self.query}. Look at it again.")
            self.output.check_replaceable(held.kind, overwrite=overwrite)
            for kind, file in self._beside.items():
                file.check_replaceable(kind, overwrite=overwrite)
            for kind in _outdated(self._hold.beside, held):
                self._hold.beside[kind].location.remove()
            self._hold.release(held, claim, self._beside)
        return summary

    def _tidy(self, done: Manifest, *, may_clear_hold: bool) -> None:
        """Tidy up around an output that is done. Remove what a kill left or what is held of older content,
        and make any report or file of neighbors that is missing or outdated."""
        is_stale = may_clear_hold and self._hold.is_used()
        if is_stale or done.unsettled or self.output.workspace.exists():
            seen = self._hold.output.manifest()
            with self.output.claim() as claim:
                if is_stale and self._hold.output.manifest() == seen:
                    self._hold.clear()
                claim.clear()
        missing = {kind: file for kind, file in self._beside.items() if not file.location.exists()}
        missing |= {kind: self._beside[kind] for kind in _outdated(self._beside, done)}
        if self.output.is_store and "report" in missing:
            from tileknn.jobs.outputs.report import write_report

            with missing.pop("report").claim() as claim:
                write_report(ResultStore.of(open_store(self.output.location)), claim, None)
        if missing:
            self._make_again(done, missing.keys())

    def _make_again(self, done: Manifest, kinds: Iterable[str]) -> None:
        """Run the job again for just these side files, if the model that made the output is still there."""
        from tileknn.jobs.commands.choose_scale import with_chosen_scale  # It loads Numba.

        try:
            job = with_chosen_scale(self._opened_job())
        except TileknnError:
            return
        if origin_of(job, self.output).run == done.run:
            paths = dict.fromkeys(self._paths) | {kind: self._paths[kind] for kind in kinds}
            options = self._job.options | paths | {"overwrite": True}
            perform(self._job.command, self._job.train, self.query, options, in_inbox=True)
