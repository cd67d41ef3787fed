"""Which of an import's files a dataset has taken in already, and which are new to it."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from tileknn.errors import InputError
from tileknn.jobs.inputs.input import Input
from tileknn.storage.location import Location
from tileknn.storage.readers.files.listing import is_table
from tileknn.storage.readers.files.paths import FilePart
from tileknn.storage.readers.formats.stored import StoredSource
from tileknn.storage.readers.source import Batch, Request
from tileknn.storage.rows import Array, ranges
from tileknn.storage.snapshot.files import format_1_fingerprint
from tileknn.storage.sparse_rows import ranges_to_read
from tileknn.storage.store.dataset import DELETED, Dataset
from tileknn.storage.store.group import Store
from tileknn.storage.store.import_command import import_command
from tileknn.storage.store.labels import label_text
from tileknn.storage.store.manifest import DatasetManifest, Manifest, TakenFile, digest_of
from tileknn.storage.store.repeats import RepeatedRows, RowKeys, row_keys


class SourceFile(NamedTuple):
    """What a dataset remembers as one file. If labels or ids lie in other files, it is the whole import."""

    paths: list[Location]
    locations: list[Location]  # All that is read for it.
    fingerprint: str
    by_etags: str  # Its fingerprint in release 0.2.0, which knew a remote file by its size and ETag.

    @property
    def name(self) -> str:
        return str(self.paths[0])

    def record(self, start: int, stop: int) -> TakenFile:
        return TakenFile(path=self.name, start=start, stop=stop)


def source_files(source: Input, request: Request) -> list[SourceFile]:
    """The files that an import takes in. There are none if anything comes from memory."""
    listing = source.listing
    places = list(map(_path, listing.all_parts()))
    if source.paths is None or None in places:
        return []
    paths = list(filter(None, places))[: len(listing.parts)]
    layout = source.request.like or source.layout
    implied = layout.array_path if layout.features_were_named else ""  # For a file that names no array.

    def fingerprint(content: str, parts: list[Any]) -> str:
        """A digest of the content, and of which array or sheet is meant."""
        arrays = [[part.inner or implied, request.features] for part in parts if not is_table(part)]
        sheets = [
            part.inner for part in parts if isinstance(part, FilePart) and is_table(part) and part.inner
        ]
        return digest_of([content, arrays, *sheets])

    def source_file(paths: list[Location], locations: list[Location], content: str, part: Any) -> SourceFile:
        """Describe one part of the source, or all of it if `part` is None."""
        earlier = source.snapshot.digest(None if part is None else [part], by_etags=True) or content
        parts = listing.parts if part is None else [part]
        return SourceFile(paths, locations, fingerprint(content, parts), fingerprint(earlier, parts))

    if len(paths) == 1 or any(listing.role_parts.values()):
        return [source_file(paths, source.locations, source.fingerprint, None)]
    source.snapshot.identify(remember=False)
    return [
        source_file(
            [path],
            list(listing.files_of(part)) or [path],
            source.snapshot.digest([part]) or Input(path, request, "source").fingerprint,
            part,
        )
        for part, path in zip(listing.parts, paths, strict=True)
    ]


def _path(part: Any) -> Location | None:
    if isinstance(part, FilePart):
        return part.location / part.inner if part.inner else part.location
    return part.location if isinstance(part, Store) else None


class Intake:
    """Sorts the files of an append. The `new` ones are to be read. The `known` ones are in the dataset
    already, though an earlier release has recorded them in another way, or not at all."""

    def __init__(self, dataset: Store, files: list[SourceFile], request: Request, *, upserts: bool) -> None:
        assert isinstance(dataset.manifest, DatasetManifest)
        self.dataset, self._manifest, self._request = dataset, dataset.manifest, request
        self.upserts = upserts
        self.new: list[SourceFile] = []
        self.known: dict[str, TakenFile] = {}
        self.warnings: list[str] = []
        self._keys: dict[tuple[int, int, bool], RowKeys] = {}
        taken, seen = self._manifest.taken_in, set[str]()
        in_order, present = sorted(taken.values(), key=lambda one: one["stop"]), {one.name for one in files}
        self._by_path = {one["path"]: one for one in in_order}
        self._records = Counter((one["path"], one["start"]) for one in in_order)
        self._moved = {Location.of(one["path"]).name: one for one in in_order if one["path"] not in present}
        unseen = [file for file in files if not self.has_taken(self._manifest, file)]
        if upserts and len(files) == 1 and not unseen:
            self._warn_if_superseded(files[0])
        was_whole_import = bool(unseen) and self._is_in_sources(files)
        with ExitStack() as self._stack:
            for file in unseen:
                if file.fingerprint in seen:
                    continue
                seen.add(file.fingerprint)
                if file.fingerprint in taken:
                    self.new.append(file)
                elif was_whole_import or self._is_in_sources([file]) or self._is_among_untracked_rows(file):
                    self.known[file.fingerprint] = file.record(0, self._manifest.untracked_rows)
                elif (earlier := self._taken_by_etags(file)) is not None:
                    self.known[file.fingerprint] = file.record(earlier["start"], earlier["stop"])
                else:
                    if not upserts:  # To an upsert, a file that has grown or been mended is the usual case.
                        self._check_not_changed(file)
                    self.new.append(file)

    def has_taken(self, manifest: Manifest | None, file: SourceFile) -> bool:
        """Whether the file is to be passed over. An upsert takes it again if an append of it repeated ids, or
        if it has had other content in between."""
        taken = manifest.taken_in if isinstance(manifest, DatasetManifest) else {}
        if (record := taken.get(file.fingerprint)) is None or not self.upserts:
            return record is not None
        has_changed_back = (
            record["path"] == file.name and self._by_path.get(file.name, record)["stop"] > record["stop"]
        )
        return not (record.get("repeats_ids") or has_changed_back)

    def _warn_if_superseded(self, file: SourceFile) -> None:
        record, dataset = self._manifest.taken_in[file.fingerprint], Dataset.from_store(self.dataset, "")
        chunks = ranges(record["start"], record["stop"], 2**18)
        if any((dataset.status_codes(*chunk) == DELETED).any() for chunk in chunks):
            self.warnings.append(
                f"{file.name} was taken in before, so it is passed over, though rows from then have since "
                "been replaced or deleted. To bring some back, put just those in a file of their own."
            )

    def taken_again(self, files: list[SourceFile]) -> list[tuple[int, int]]:
        """List the ranges of rows that earlier appends have made of these files."""
        records = filter(None, (self._manifest.taken_in.get(file.fingerprint) for file in files))
        return sorted({(one["start"], one["stop"]) for one in records})

    def _is_in_sources(self, files: list[SourceFile]) -> bool:
        if not self._manifest.sources:
            return False
        locations = dict.fromkeys(location for file in files for location in file.locations)
        return format_1_fingerprint(locations)[0] in self._manifest.sources

    def _is_among_untracked_rows(self, file: SourceFile) -> bool:
        """Whether the rows that format version 1 imported include all of the file's, in the same order."""
        if not (rows := self._manifest.untracked_rows):
            return False
        overlap = self._overlap(file, 0, rows)
        # Rows with other ids or labels are other rows, whatever their features.
        if overlap.is_whole and (
            not self._manifest.roles or self._overlap(file, 0, rows, with_roles=True).is_whole
        ):
            self.warnings.append(
                f"{file.name} is passed over: the dataset has all its rows, in the same order, from before "
                "it remembered its files."
            )
            return True
        if overlap.rows and self._manifest.deleted and not self.upserts:
            raise InputError(
                f"{file.name} repeats rows from before {self.dataset.location} remembered its files, and so "
                "could bring back some that were deleted. Nothing is appended. Move it away, and put any new "
                "rows in a file of their own."
            )
        self._warn_of(file, overlap)
        return False

    def _taken_by_etags(self, file: SourceFile) -> TakenFile | None:
        """Find the record that release 0.2.0 made of the file by its ETags, if it has the same rows still."""
        if (earlier := self._manifest.taken_in.get(file.by_etags)) is None:
            return None
        # Once a file has a record of today's kind too, another fingerprint means other content.
        if self._records[file.name, earlier["start"]] > (earlier["path"] == file.name):
            return None
        rows, with_roles = (earlier["start"], earlier["stop"]), bool(self._manifest.roles)
        return earlier if self._overlap(file, *rows, with_roles=with_roles).is_whole else None

    def _check_not_changed(self, file: SourceFile) -> None:
        """Refuse a file that has grown or been mended, which would be doubled. New rows may reuse a name."""
        earlier = self._by_path.get(file.name)
        if earlier is None and len(file.paths) > 1:  # Files that go as one are named by their first.
            folder = file.paths[0].parent
            beside = (one for path, one in self._by_path.items() if Location.of(path).parent == folder)
            earlier = max(beside, key=lambda one: one["stop"], default=None)
        if earlier is not None:
            if rows := self._overlap(file, earlier["start"], earlier["stop"]).rows:
                upsert = "replace rows by their ids with `--upsert`, " * ("id" in self._manifest.roles)
                raise InputError(
                    f"{file.name} has changed since {self.dataset.location} took it in, and repeats at least "
                    f"{rows:,} of the rows from then, so nothing is appended. Move it away and put only the "
                    f"new rows in a file of another name, {upsert}or import all again: "
                    + import_command(self.dataset)
                )
            self.warnings.append(
                f"{file.name} has changed since the dataset took it in. Its rows are all different, so they "
                "are appended, and the earlier ones stay."
            )
        elif (earlier := self._moved.get(file.paths[0].name)) is not None:
            self._warn_of(file, self._overlap(file, earlier["start"], earlier["stop"]))

    def _warn_of(self, file: SourceFile, overlap: RepeatedRows) -> None:
        if overlap.rows and not self.upserts:
            self.warnings.append(
                f"{file.name} has at least {overlap.rows:,} rows with the features of rows in the dataset, "
                "which may now be there twice. If so, leave the wrong files out of this command: "
                + import_command(self.dataset, [file.name])
            )

    def _overlap(self, file: SourceFile, start: int, stop: int, *, with_roles: bool = False) -> RepeatedRows:
        """Compare a file with a range of the dataset's rows: by their features, or by their roles too."""
        if (wanted := (start, stop, with_roles)) not in self._keys:
            spill = cast(BinaryIO, self._stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
            source = StoredSource(self.dataset, Request())
            features = source.dataset.features
            cuts = ranges_to_read(features, start, stop, features.chunk_rows)
            stored = (
                source.batches_between(start, stop)
                if with_roles
                else (Batch(features.read(*rows)) for rows in cuts)
            )
            self._keys[wanted] = RowKeys(_keys_of(stored, with_roles), spill)
        batches = Input(file.paths, self._request, "source").source.batches()
        return self._keys[wanted].overlap(_keys_of(batches, with_roles))


def _keys_of(batches: Iterable[Batch], with_roles: bool) -> Iterator[Array]:
    for batch in batches:
        assert batch.features is not None
        keys = row_keys(batch.features)
        if with_roles:
            texts = (map(label_text, batch.columns[role].tolist()) for role in sorted(batch.columns))
            roles = np.fromiter(map(hash, zip(*texts, strict=True)), np.int64).view(np.uint64)
            roles[[bad.position for bad in batch.bad_rows]] = 0  # A dataset does not keep all of theirs.
            keys += roles
        yield keys
