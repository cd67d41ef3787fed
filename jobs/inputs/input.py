"""A job's TRAIN or QUERY: opened, fingerprinted, and staged if it cannot be read in place."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tileknn.errors import InputChangedError, InputError
from tileknn.jobs.inputs.ingest import Ingest
from tileknn.jobs.result import Result
from tileknn.pipeline.engine.engine import Engine, Observer
from tileknn.storage.layout import Layout
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.anndata_layout import OBS_NAMES
from tileknn.storage.readers.columns.resolution import resolve_schema
from tileknn.storage.readers.files.listing import Listing, is_arrow_frame
from tileknn.storage.readers.files.paths import find, is_stored, table_columns
from tileknn.storage.readers.formats.in_memory import is_instance
from tileknn.storage.readers.formats.stored import StoredSource
from tileknn.storage.readers.open_source import open_source
from tileknn.storage.readers.some_rows import LiveRows, WantedRows
from tileknn.storage.readers.source import Batch, Request, Source
from tileknn.storage.rows import Rows
from tileknn.storage.schema import Schema
from tileknn.storage.snapshot.checked_rows import CheckedRows
from tileknn.storage.snapshot.files import format_1_fingerprint
from tileknn.storage.snapshot.index import keep_note, recall_note
from tileknn.storage.snapshot.rows import RowDigest, of_features
from tileknn.storage.snapshot.snapshot import Snapshot
from tileknn.storage.sparse_rows import FeatureRows, SparseRows, arrays_of
from tileknn.storage.staging import sample, sketch, stage, staged_layout
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.group import PinnedRows, Store, open_store
from tileknn.storage.store.manifest import InputRecord, Manifest, Origin, digest_of
from tileknn.storage.workspace.folder import DiskFolder, Folder, MemoryFolder
from tileknn.version import __version__

EVERY_ROW = (0, None)
_SECTIONS = "sections"  # The folder for the checkpoints of the tasks that stage an input.


def is_lazy(given: Any) -> bool:
    """Whether `given` is an array that may be larger than memory."""
    if is_instance(given, "anndata", "AnnData"):
        return bool(given.isbacked) or (not given.is_view and is_lazy(given.X))
    return type(given).__module__.partition(".")[0] in ("dask", "h5py", "xarray", "zarr")


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | Location)


def names_a_file(text: str) -> bool:
    location = Location.of(text)
    if "." not in text:
        return False
    return bool((location.exists() if location.is_local else find(location)) or table_columns(location))


def _unwrapped(given: Any) -> Any:
    """Take a lone path out of its list, and replace a job's result by its location or its store."""
    if (
        isinstance(given, list | tuple)
        and given
        and all(_is_path(one) or isinstance(one, Result) for one in given)
    ):
        return _unwrapped(given[0]) if len(given) == 1 else list(map(_unwrapped, given))
    if not isinstance(given, Result):
        return given
    if given.store is None:
        raise InputError("That result holds no rows to search. Pass a dataset or a model.")
    return given.store.location or given.store


def opened(given: Any) -> Any:
    """Open a store of ours that is given alone, so that its settings and its rows are of one version.
    Anything else is returned as it is."""
    given = _unwrapped(given)
    if _is_path(given) and is_stored(Location.of(given)):
        return open_store(Location.of(given))
    return given


class Input:
    """One of a job's inputs: its files as they were when the job began, and the source that reads them."""

    def __init__(
        self, given: Any, request: Request, name: str, rows: tuple[int, int | None] = EVERY_ROW
    ) -> None:
        """Open `given`. Its `name` is "train", "query" or "source". Only `rows` will be used."""
        # Readers of tables and datasets take every text for a column's name.
        files = {
            role: Location.of(text)
            for role, text in request.roles.items()
            if isinstance(text, str) and role not in request.optional and names_a_file(text)
        }
        self.name, self.given = name, opened(given)
        self.store = self.given if isinstance(self.given, Store) else None
        with_files = replace(request, roles={**request.roles, **files})
        self.request, self.listing = with_files, Listing.of(self.given, with_files)
        self.snapshot, self.locations = Snapshot(self.listing), self.listing.locations()
        self._notes: list[tuple[Any, Any]] = []
        self.source, self.schema = self._open()
        names = (self.layout.feature_names or (), self.layout.roles.values(), request.features or ())
        self.snapshot.set_columns(itertools.chain(*names))
        if not self.stored:
            self.source.in_place = self.snapshot.checked(self.source.in_place)
        self.is_cube = self.source.map is not None
        if rows != EVERY_ROW and self.is_cube:
            raise InputError(
                f"`--rows` would leave no map of {self.source.name}. Cut the cube, as with xarray's `isel`."
            )
        if rows != EVERY_ROW and self.source.in_place is None:
            self.source = WantedRows(
                open_source(self.listing, replace(with_files, skip_bad_rows=True)), rows, request
            )
        stores = (part.manifest for part in self.listing.parts if isinstance(part, Store))
        deleted = sum(one.summary.get("deleted_rows", 0) for one in stores) if name == "source" else 0
        if deleted or (self.is_cube and request.only_samples):
            self.source = LiveRows(self.source, deleted)
        if self.source.name == "the array":
            self.source.name = f"the {name} array"
        self._row_digest: str | None = None
        self.sample: Dataset | None = None

    def _open(self) -> tuple[Source, Schema | None]:
        """Open the source by its schema, which for training rows must first be resolved."""
        request, open_with = self.request, functools.partial(open_source, self.listing)
        source, declared = open_with(request), request.schema
        is_plain = source.layout.hints is None and not (source.layout.left_out or source.layout.unused_ids)
        if declared is None or request.like is not None or (is_plain and not declared.verdicts):
            return source, declared
        resolve = functools.partial(resolve_schema, open_with, request, source, len(self.listing.parts))
        if (schema := Schema.from_json(self.recalled("schema", lambda: vars(resolve())))) == declared:
            return source, schema
        keep_missing = request.keep_missing or schema.matches_gaps
        return open_with(replace(request, schema=schema, keep_missing=keep_missing)), schema

    def recalled(self, question: Any, find: Callable[[], Any]) -> Any:
        """The answer to a question that takes a pass over the rows. A large input's is remembered."""
        if (key := self._note_key(question)) is not None and (noted := recall_note(key)) is not None:
            return noted
        self._notes.append((question, answer := find()))
        return answer

    def _note_key(self, question: Any) -> list[Any] | None:
        if (digest := self.snapshot.digest_if_worth_notes()) is None:
            return None
        return [
            __version__,
            digest,
            self.listing.inner_paths(),
            repr(replace(self.request, memory=0)),
            question,
        ]

    def remember(self) -> None:
        """Identify the input, and spare later jobs the reading that this and its survey took."""
        self.snapshot.identify(remember=True)
        for question, answer in self._notes:
            if (key := self._note_key(question)) is not None:
                self.snapshot.confirm(just_read=True)
                keep_note(key, answer)

    @property
    def paths(self) -> list[Location] | None:
        """The paths as given, with globs and folders not expanded. None if the rows come from memory."""
        parts = self.given if isinstance(self.given, list | tuple) else [self.given]
        parts = [part.location if isinstance(part, Store) else part for part in parts]
        return list(map(Location.of, parts)) if all(map(_is_path, parts)) else None

    @property
    def layout(self) -> Layout:
        return self.source.layout

    @property
    def stored(self) -> StoredSource | None:
        """The source, if it is a dataset or model of ours that serves as it is."""
        return self.source if isinstance(self.source, StoredSource) and self.source.as_it_is else None

    @functools.cached_property
    def in_memory(self) -> bool:
        parts = self.listing.parts
        return not self.locations and not any(
            is_lazy(one) or (is_arrow_frame(one) and one.on_disk) for one in parts
        )

    @property
    def reads_files_in_place(self) -> bool:
        """Whether the features are read where they lie, in a place that other processes can reach."""
        features = self.source.in_place
        return isinstance(
            features.values if isinstance(features, SparseRows) else features, PinnedRows | CheckedRows
        )

    @functools.cached_property
    def ingest(self) -> Ingest | None:
        """The tasks that would read this input. None if it is small, or can only be read in one pass."""
        return Ingest.of(self.source, self.listing, self.snapshot, self.request.memory)

    def takes_tasks_to_identify(self) -> bool:
        """Whether only its rows can identify it, and tasks can read those."""
        if self.ingest is None:
            return False
        self.snapshot.identify(remember=True)
        return self.snapshot.digest() is None

    def identify_rows(self, engine: Engine | None, folder: Folder) -> None:
        """Read all rows for their digest: by tasks that work in `folder`, or without an engine here."""
        ingest = self.ingest
        self._row_digest = RowDigest.of(self.source) if ingest is None else ingest.identify(engine, folder)

    @property
    def task_count(self) -> int:
        """The tasks that stage it."""
        return 1 if self.ingest is None else len(self.ingest.shares)

    @functools.cached_property
    def fingerprint(self) -> str:
        """The digest of the content, wherever that lies."""
        self.snapshot.identify(remember=False)
        if (digest := self.snapshot.digest()) is not None:
            return digest
        if self._row_digest is None:
            self.identify_rows(None, MemoryFolder())
        return digest_of([self._row_digest, self.store and self.store.settings])

    @property
    def has_obs_names(self) -> bool:
        """Whether its ids are anndata's `obs_names`."""
        return self.layout.roles.get("id") == OBS_NAMES and bool(self.layout.array_path)

    def identity(self) -> list[Any]:
        """What a run's digest takes of this input: its content, and which arrays and roles are read."""
        # Release 0.2.0 did not read `obs_names`, and its outputs stay done. The content covers them.
        roles = self.layout.roles.keys() - ({"id"} if self.has_obs_names else set())
        read = [self.fingerprint, self.listing.inner_paths(), sorted(roles)]
        return read if self.source.map is None else [*read, self.source.map.digest()]

    def features_digest(self) -> str:
        """A digest of the features alone, which no other column or its role changes."""
        _, layout, parts = self.fingerprint, self.layout, self.listing.parts
        content = self.snapshot.digest(parts) or of_features(self._row_digest or "")
        columns = [
            layout.width,
            layout.feature_names,
            layout.positions,
            layout.array_path,
            [*layout.categories],
        ]
        return digest_of([content, self.listing.inner_paths()[: len(parts)], columns])

    def record(self) -> InputRecord:
        """What a manifest records of this input: no credentials, and enough to find the rows again."""
        return InputRecord(None if self.paths is None else tuple(map(str, self.paths)), self.fingerprint)

    def is_as_recorded(self, manifest: Manifest) -> bool:
        """Whether an output was made from this content."""
        if (recorded := manifest.inputs.get(self.name)) is None:
            return False
        if manifest.format_version > 1:
            return recorded.fingerprint == self.fingerprint
        if not self.snapshot.has_stamps or not self.locations:
            return False
        fingerprint, by_content = format_1_fingerprint(self.locations)
        return recorded.fingerprint == fingerprint and (by_content or recorded.paths == self.record().paths)

    def take_sample(self) -> None:
        """Read the first rows, so that the sketch has their classes and the lengths of their texts."""
        self.sample = None if self.stored else sample(self.source)

    def sketch(self) -> Dataset:
        if self.stored:
            return self.stored.dataset.sketch()
        return sketch(self.source, self.sample, with_features=self.source.in_place is None)

    def checkpoint_bytes(self, earlier: FeatureRows | None = None) -> int:
        """The bytes that staging has on disk until it is done. It extends the features `earlier`."""
        if self.ingest is None or isinstance(earlier, SparseRows):
            return 0
        return self.ingest.checkpoint_bytes(self.sketch(), earlier)

    def dataset(self, engine: Engine, working: Folder, *, has_output: bool) -> Dataset:
        """The rows as a dataset, staged if need be. If other processes run the tasks, none of it stays in
        memory. Otherwise rows that come from memory go to the disk only for a job that has an output."""
        shared, folder = engine.is_shared, working / self.name
        if self.stored:
            dataset = self.stored.dataset
            if shared and self.in_memory:
                return Dataset.from_store(_make_store(dataset, dataset.arrays(), folder), dataset.name)
            return dataset
        in_place = None if shared and not self.reads_files_in_place else self.source.in_place
        stays_in_memory = self.in_memory and not shared and not has_output
        if stays_in_memory or (in_place is not None and not self.layout.roles):
            return stage(self.source, MemoryFolder(), with_features=in_place is None)
        if (earlier := folder.earlier_store()) is not None:
            if earlier.features is not None:
                return Dataset.from_store(earlier, self.source.name)
            if in_place is not None:
                return Dataset.from_store(earlier, self.source.name, in_place)
        engine.observer.begin(f"reading {self.name}", self.source.estimate_rows())
        dataset = self.stage(engine, working, with_features=in_place is None)
        left = {} if in_place is None else arrays_of(in_place)
        _make_store(
            dataset, {name: rows for name, rows in dataset.arrays().items() if name not in left}, folder
        )
        working.remove(_SECTIONS)
        return dataset

    def stage(
        self,
        engine: Engine,
        working: Folder,
        *,
        with_features: bool = True,
        earlier: Dataset | None = None,
    ) -> Dataset:
        """Copy the rows into this input's folder in `working`, and make sure that they were the snapshot's.
        Tasks do that where they can, and go on from where an earlier run's stopped."""
        folder = working / self.name
        self.snapshot.identify(remember=False)
        if not self.snapshot.has_stamps:
            _ = self.fingerprint  # Only a second reading can show that the first was of one version.
        is_dense = not staged_layout(self.source, earlier).is_sparse
        try:
            if self.ingest is not None and is_dense and isinstance(folder, DiskFolder):
                dataset, is_unchanged = self.ingest.stage(engine, folder, working / _SECTIONS, earlier)
            else:
                dataset, is_unchanged = self._stage_in_one_pass(
                    folder, engine.observer, with_features, earlier
                )
        except (InputError, FileNotFoundError):  # A file that is being written looks damaged.
            self.snapshot.confirm(just_read=True)
            raise
        self.snapshot.confirm(just_read=True)
        if not is_unchanged:
            raise InputChangedError(self.source.name)
        return dataset

    def _stage_in_one_pass(
        self, folder: Folder, observer: Observer, with_features: bool, earlier: Dataset | None
    ) -> tuple[Dataset, bool]:
        """Stage in this process. Also returns whether the rows still have their digest, if they have one."""
        read = RowDigest(self.layout) if self._row_digest and with_features and not self.in_memory else None

        def on_batch(batch: Batch) -> None:
            observer.advance(batch.rows)
            if read is not None:
                read.add(batch)

        folder.clear()
        dataset = stage(self.source, folder, with_features=with_features, earlier=earlier, on_batch=on_batch)
        return dataset, read is None or read.hexdigest() == self._row_digest


def _make_store(dataset: Dataset, arrays: Mapping[str, Rows], folder: Folder) -> Store:
    return folder.make_store(dataset.manifest(Origin(), {"rows": len(dataset)}), arrays)
