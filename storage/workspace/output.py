"""An output's life: claimed by one run, built in a hidden workspace beside it, committed whole.

.NAME.tileknn/         the lock or lease, and what a commit under way needs
.NAME.tileknn/RUN/     one run's staged inputs, checkpoints and unfinished output
.NAME.tileknn.json     beside a table or report: its manifest and digest
"""

import errno
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, BinaryIO, TypeVar

from tileknn.errors import (
    DamagedChunkError,
    InputError,
    OutputExistsError,
    RunError,
    SetupError,
    is_disk_full,
)
from tileknn.storage.location import Location
from tileknn.storage.store.group import open_store
from tileknn.storage.store.manifest import Manifest, check_version, digest_of, manifest_from_json
from tileknn.storage.store.metadata import is_our_file, read_manifest
from tileknn.storage.store.parts import (
    PARTS_RECORD,
    UNFINISHED,
    file_digest,
    holds_parts,
    is_file_of_parts,
    parts_entry,
    table_names,
)
from tileknn.storage.workspace.commit import Commit, has_unfinished_commit
from tileknn.storage.workspace.folder import DiskFolder
from tileknn.storage.workspace.lock import Lock, locked

Written = TypeVar("Written", bound=Manifest)

# What runs leave in a workspace.
_LEFTOVER = re.compile(r"[0-9a-f]{32}(-raw)?|intent-[0-9a-f]{32}\..*")
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


@dataclass(frozen=True)
class Output:
    """The place of a store, a file or a folder of parts that a job writes. Only a `Claim` changes it."""

    location: Location
    is_store: bool  # Rather than a single file.
    suffix: str
    is_parts: bool = False  # Whether the table is a folder of Parquet parts.

    @staticmethod
    def at(named: Location, *, is_store: bool, is_parts: bool = False) -> "Output":
        """The output of this name. Of a link, the target is written, and the link's own suffix counts."""
        is_link = named.is_local and os.path.islink(named.url)
        location = named.resolved() if is_link else named
        return Output(location, is_store, os.path.splitext(named.name)[1].lower(), is_parts)

    @property
    def is_folder(self) -> bool:
        return self.is_store or self.is_parts

    @property
    def workspace(self) -> Location:
        return self.location.parent / f".{self.location.name}.tileknn"

    @property
    def record(self) -> Location:
        return self.location.parent / f".{self.location.name}.tileknn.json"

    def keep_apart_from(self, inputs: Iterable[Location]) -> None:
        """Refuse an output that lies in a store, or that holds or lies in one of the inputs."""
        if read_manifest(self.location.parent) is not None:
            raise InputError(
                f"The output {self.location} would alter the store {self.location.parent}. Choose another "
                "output."
            )
        for location in inputs:
            if self.location.contains(location) or location.contains(self.location):
                raise InputError(
                    f"The output {self.location} would overwrite or alter the input {location}. "
                    "Choose another output."
                )

    def keep_out_of(self, patterns: Iterable[Location]) -> None:
        """Refuse an output in an input's folder or glob, which the next run would take for input."""
        steps = self.location.folded.split("/")
        for pattern in patterns:
            wanted = pattern.folded.split("/")
            matches = len(steps) >= len(wanted) and all(
                step == one or fnmatchcase(step, one) for step, one in zip(steps, wanted, strict=False)
            )
            matches |= "**" in wanted and fnmatchcase(
                self.location.folded, pattern.folded.replace("**/", "*")
            )
            if pattern.contains(self.location) or (matches and not pattern.exists()):  # Or else it is a name.
                raise InputError(
                    f"The output {self.location} lies among the input {pattern}. Choose another folder."
                )

    def manifest(self) -> Manifest | None:
        """What the finished output came from, if it is ours and, for a file, unaltered."""
        if self.is_store:
            return read_manifest(self.location)
        if not self.is_parts:
            entry = self.file_entry()
        elif (entry := parts_entry(self.location)) is not None:
            check_version(entry, str(self.location))
        return None if entry is None else manifest_from_json(entry)

    def recorded_manifest(self) -> Manifest | None:
        """What the last run to write this file or folder of parts recorded, without a look at the content."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, LookupError):
            record = json.loads((self.location / PARTS_RECORD if self.is_parts else self.record).read())
            return manifest_from_json(record if self.is_parts else record["files"][0])
        return None

    def file_entry(self) -> dict[str, Any] | None:
        """What the record beside a file says of it, if it is unaltered."""
        with suppress(FileNotFoundError, IsADirectoryError, json.JSONDecodeError, UnicodeError, KeyError):
            entries = {entry["digest"]: dict(entry) for entry in json.loads(self.record.read())["files"]}
            check_version(entry := entries[file_digest(self.location)], str(self.location))
            return entry
        return None

    def is_a(self, kind: str) -> bool:
        return (manifest := self.manifest()) is not None and manifest.kind == kind

    def finished(self, wanted: tuple[str, str] | None, *, overwrite: bool) -> Manifest | None:
        """The manifest if the output is of the `wanted` kind and run, or None if it may be written."""
        if not self.location.exists():
            return None
        manifest = self.manifest()
        if manifest is not None and (manifest.kind, manifest.run) == wanted:
            try:
                if self.is_store:
                    open_store(self.location).verify()
                return manifest
            except DamagedChunkError as error:
                if not overwrite:
                    raise DamagedChunkError(f"{error} Add `--overwrite` to make it again.") from None
        if not self._is_free(manifest) and not overwrite:
            raise OutputExistsError(
                f"{self.location} exists, and did not come from these inputs and settings. "
                "Add `--overwrite` to replace it, or choose another output."
            )
        return None

    def _is_free(self, manifest: Manifest | None) -> bool:
        """Whether the place holds nothing worth keeping. Raises if it may never be replaced."""
        place = self.location
        if manifest is None and place.is_folder():
            if self.is_folder and not place.holds_files():
                return True
            if self.is_store and has_unfinished_commit(self.workspace):
                return True
            if self.is_store or not holds_parts(place):
                raise InputError(
                    f"{place} is a folder that tileknn did not write, so it is never replaced. "
                    "Choose another output."
                )
            if not self.is_parts:
                raise InputError(
                    f"{place} is a folder of parts. To write one again, end the name with a slash; "
                    "for a single file, choose another output."
                )
        elif manifest is None and self.is_folder:
            needs = "parts need" if self.is_parts else "a store is"
            raise InputError(f"{place} is a file, and {needs} a folder. Move it, or choose another output.")
        if added := self._additions(manifest):
            raise InputError(
                f"{place} holds {added[0]}, which tileknn did not write, so it is not replaced. "
                "Move that out of it."
            )
        return self.is_parts and (place / UNFINISHED).exists()

    def _additions(self, manifest: Manifest | None) -> list[str]:
        """What others have put into a folder of ours, and would no longer match the rows. Hidden files are
        simply left where they are."""
        if self.is_parts:
            return [name for name in table_names(self.location) if not is_file_of_parts(name)]
        if manifest is None or not self.is_store:
            return []
        names = (name for name in self.location.names() if name not in manifest.arrays)
        shown = (name for name in names if not name.startswith(".") and not is_our_file(name, ()))
        return [name for name in shown if (self.location / name).holds_files()]

    def check_replaceable(self, kind: str = "report", *, overwrite: bool) -> None:
        """Raise unless this file may be replaced, as an earlier one of its kind always may."""
        self.finished(None, overwrite=overwrite or self.is_a(kind))

    @contextmanager
    def claim(self) -> Iterator["Claim"]:
        """Hold the output against other runs, and first see to what a dead one left half done."""
        with ExitStack() as stack:
            try:
                lock = stack.enter_context(locked(self.workspace, self.location))
            except OSError as error:
                if error.errno not in _NOT_WRITABLE:
                    raise
                raise InputError(
                    f"Cannot write {self.location}: {error.strerror}. Choose another output."
                ) from None
            claim = Claim(self, lock)
            try:
                claim.recover()
                yield claim
            except (OSError, InputError, RunError) as error:
                with suppress(OSError, InputError, RunError):
                    lock.confirm()  # A run that has taken over removes this one's files. Then say that.
                    if is_disk_full(error):
                        claim.recover()
                raise


@dataclass(frozen=True)
class Claim:
    """The right to write an output and its workspace, which one run has at a time."""

    output: Output
    _lock: Lock

    @property
    def commit(self) -> Commit:
        return Commit(self.output.location, self.output.workspace, self._lock)

    def recover(self) -> None:
        """Finish or undo a commit that was left half done."""
        try:
            self.commit.recover(is_store=self.output.is_store)
        except OSError as error:
            if not is_disk_full(error):
                raise
            self.clear()  # Or else what a dead run left would stand in the way of every later one.
            self.commit.recover(is_store=self.output.is_store)
        if self.output.is_parts:
            self.commit.recover_parts()

    def begin(self, run: str) -> DiskFolder:
        """The run's own folder, with what it left before. What other runs left would only fill the disk.

        It is named after the run, so that a worker left over from another one writes elsewhere.
        """
        if not self._lock.is_exclusive and self.output.is_folder and self.output.manifest() is not None:
            raise SetupError(
                f"{self.output.location} is on a store without conditional writes, where two runs that "
                "change it could lose each other's rows. Write to a new name instead."
            )
        self.clear(but=run)
        return DiskFolder(self.output.workspace) / run

    @contextmanager
    def temporary(self) -> Iterator[DiskFolder]:
        """A folder for work that comes before the run has its name."""
        folder = DiskFolder(self.output.workspace) / uuid.uuid4().hex
        try:
            yield folder
        finally:
            with suppress(OSError):  # Or else `clear` removes it.
                folder.location.remove()

    def has_checkpoints(self, run: str) -> bool:
        folder = self.output.workspace / run
        return folder.exists() and any(entry.name.endswith((".topk", ".done")) for entry in folder.files())

    def clear(self, but: str = "") -> None:
        """Remove what this run and any earlier ones have left in the workspace."""
        if names := set(filter(_LEFTOVER.fullmatch, self.output.workspace.names())) - {but}:
            self._lock.confirm()
        for name in sorted(names):
            with suppress(OSError):  # A leftover worker may still be writing there.
                (self.output.workspace / name).remove()

    def write_file(self, write: Callable[[BinaryIO], Written]) -> Written:
        """Commit the file that `write` fills. That returns the manifest to remember beside it."""
        output, commit = self.output, self.commit
        with commit.transit() as folder:
            built, record = folder / "file", folder / "record"
            with built.create() as stream:
                manifest = write(stream)
            entry = manifest.to_json() | {"digest": file_digest(built)}
            if (found := output.file_entry()) is not None and digest_of(found) == digest_of(entry):
                return manifest
            # The old file stays known too, since it is still there until the move.
            earlier = [found] if found is not None and found["digest"] != entry["digest"] else []
            record.write(json.dumps({"files": [entry, *earlier]}).encode())
            commit.move_file(record, output.record)
            commit.move_file(built, output.location)
        return manifest
