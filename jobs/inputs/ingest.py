"""Staging as tasks: how a source's sections are shared out, resumed, and joined in order.

Whatever a task could not do, the client does itself when its turn comes. So errors are met in the order of
the rows, and a source that only the client can reach is still staged.
"""

import pickle
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import accumulate, count, groupby, pairwise, starmap, takewhile
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from tileknn.jobs.text import warn
from tileknn.pipeline.engine.engine import Engine
from tileknn.storage.location import Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.readers import source as sources
from tileknn.storage.readers.files.listing import Listing
from tileknn.storage.readers.open_source import without_empty_text
from tileknn.storage.readers.source import Batch, Section, Source
from tileknn.storage.rows import Rows
from tileknn.storage.snapshot.rows import RowDigest, of_features
from tileknn.storage.snapshot.snapshot import Snapshot
from tileknn.storage.sparse_rows import DENSE_NAME, SparseRows
from tileknn.storage.staging import DatasetWriter, staged_layout, unlisted_categories
from tileknn.storage.staging_tasks import (
    HELD_BYTES,
    FeatureWriter,
    StagingReceipt,
    StagingTask,
    edges_of,
    mend_seam,
    stamps_of,
)
from tileknn.storage.store.chunks import CHUNK_BYTES, ChunkedRows, chunk_rows_for, row_bytes
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.manifest import digest_of
from tileknn.storage.transcript import FILE_BYTES, read_transcript
from tileknn.storage.workspace.folder import DiskFolder, Folder

T = TypeVar("T")

_WRITING_BYTES = 3 * CHUNK_BYTES + 4 * FILE_BYTES + HELD_BYTES  # What a task holds besides its reader.
_LEAST_READER_BYTES = 2**25
_CLIENT_SHARE = 1 / 6  # Of the memory, for joining the sections beside the tasks.
_MOST_FILES = 256  # In a task, however small they are.
# A text file's own reader keeps so many threads busy. Counting rows first adds a quarter to the work.
_FEW_THREADS = 4
_PROBE_ROWS = 256


@dataclass
class Ingest:
    """A source that is large enough to be read by several tasks, each of which has a `share` of sections."""

    source: Source
    files: list[list[Location]]  # Of each part.
    snapshot: Snapshot
    memory: int  # Of a reader that has the process to itself.
    shares: list[list[Section]]
    digests: list[list[str]] = field(default_factory=list)  # Of each task, once `identify` has found them.
    reused: int = 0  # The tasks that `stage` found done.
    has_told: bool = False  # That the client reads what a worker could not.
    _columns_digest: str | None = None

    @staticmethod
    def of(source: Source, listing: Listing, snapshot: Snapshot, memory: int) -> "Ingest | None":
        # Where a task's nonzeros go is not known before the earlier ones are read.
        if source.layout.is_sparse:
            return None
        # A store's stamps are a whole listing, which is too long to compare after each read.
        if not snapshot.has_stamps or any(any(listing.files_of(part).values()) for part in listing.parts):
            return None
        shares, size, ample = list[list[Section]](), 0, sources.SECTION_BYTES // 2
        for section in source.sections():
            if not shares or size >= ample or len(shares[-1]) == _MOST_FILES:
                shares.append([])
                size = 0
            shares[-1].append(section)
            size += section.size
        if len(shares) < 2:
            return None
        files = [list(listing.files_of(part)) for part in without_empty_text(listing.parts)[0]]
        return Ingest(source, files, snapshot, memory, shares)

    def checkpoint_bytes(self, sketch: Dataset, earlier: Rows | None) -> int:
        """The bytes that the tasks have on disk until all of them are done."""
        features, layout = sketch.features, sketch.layout
        dtype = np.result_type(features.dtype, (earlier or features).dtype)
        step, counts = chunk_rows_for((layout.width,), dtype), list(map(_rows, self.shares))
        first_row = 0 if earlier is None else earlier.shape[0]
        if None in counts:
            edge_rows = min(len(sketch), len(counts) * step)
        else:
            starts = accumulate(filter(None, counts), initial=first_row)
            edges = (edge for rows in pairwise(starts) for edge in edges_of(*rows, step))
            edge_rows = sum(stop - start for start, stop in edges)
        cells = sum(8 if role == "target" else max(8, sketch.longest_text + 3) for role in layout.roles)
        cells += 8 * len(unlisted_categories(self.source.layout))
        return (edge_rows + first_row % step) * row_bytes((layout.width,), dtype) + len(sketch) * cells

    @cached_property
    def probe(self) -> bytes:
        """A pickled check that a worker reads some rows of the parts that are no files as the client does.

        A Dask array may rest on a Zarr store that a worker cannot see, and Zarr would then give fill values.
        """
        lazy, probes = [one for share in self.shares for one in share if not self.files[one.part]], []
        for section in dict.fromkeys([lazy[0], lazy[len(lazy) // 2], lazy[-1]] if lazy else []):
            head = section._replace(rows=min(section.rows or 0, _PROBE_ROWS))
            opener = self.source.opener(head, min(section.memory, self.memory), serial=True)
            probes.append((opener, RowDigest.of(opener())))
        return bytes(cloudpickle.dumps(probes))

    def identify(self, engine: Engine | None, working: Folder) -> str:
        """Compute the digest of the rows. Without an engine, this process reads them all."""
        reading, digest = _Reading(self, engine, working), RowDigest(self.source.layout)
        with closing(reading.batches([None] * len(self.shares))) as batches:
            for batch in self.source.joined(batches):
                digest.add(batch)
        self.digests, self._columns_digest = reading.digests, digest.hexdigest()
        features = digest_of([of_features(one) for section in self.digests for one in section])
        return f"{features}-{digest_of([self._columns_digest, self.digests])}"

    def stage(
        self, engine: Engine, folder: DiskFolder, working: Folder, earlier: Dataset | None
    ) -> tuple[Dataset, bool]:
        """Write the dataset. Also returns whether the columns that no task reads were as `identify` found."""
        layout, start = staged_layout(self.source, earlier), 0
        chunk_rows = chunk_rows_for((layout.width,), layout.dtype)
        features = folder.array(DENSE_NAME, (0, layout.width), layout.dtype, chunk_rows)
        if earlier is not None:
            assert not isinstance(earlier.features, SparseRows)
            (copy := FeatureWriter(features, working, 0)).start_with(earlier.features)
            features, start = copy.finish(), len(earlier)
        reading = _Reading(self, engine, working, features, start)
        writer = DatasetWriter(self.source, folder, earlier)
        digest = None if self._columns_digest is None else RowDigest(self.source.layout)
        # After an error, no task may still be writing when the workspace is cleared.
        with closing(reading.batches(reading.counts())) as batches:
            for batch in self.source.joined(batches):
                assert isinstance(batch.features, np.ndarray)
                writer.list_values(batch.features, batch)
                writer.add(batch)
                engine.observer.advance(batch.rows)
                if digest is not None:
                    digest.add(batch)
        features = features.with_length(reading.starts[-1])
        edges = (edge for rows in pairwise([0, *reading.starts]) for edge in edges_of(*rows, chunk_rows))
        seams = (list(seam) for _, seam in groupby(edges, lambda edge: edge[0] // chunk_rows))
        engine.run((partial(mend_seam, features, working, seam) for seam in seams), _WRITING_BYTES)
        _release_arrow_memory()
        self.reused = reading.reused
        return writer.finish(features), digest is None or digest.hexdigest() == self._columns_digest


def _rows(share: Sequence[Section]) -> int | None:
    counts = [section.rows for section in share]
    return None if None in counts else sum(filter(None, counts))


class _Reading:
    """One pass over all sections, which writes `features` from row `start` on, or else only identifies."""

    def __init__(
        self,
        ingest: Ingest,
        engine: Engine | None,
        folder: Folder,
        features: ChunkedRows | None = None,
        start: int = 0,
    ) -> None:
        self._ingest, self._engine, self._folder, self._features = ingest, engine, folder, features
        self._is_shared = engine is not None and engine.is_shared
        # The stamps are those of the snapshot, since that still holds after they were taken.
        self._stamps = list(map_ahead(stamps_of, ingest.files, threads=8))
        ingest.snapshot.confirm(just_read=True)
        self._workers, self._memory = (0, ingest.memory) if engine is None else self._size(engine)
        self.starts = [start]  # The first row of each finished task, and of the next.
        self.digests, self.reused = list[list[str]](), 0

    def _size(self, engine: Engine) -> tuple[int, int]:
        """Choose how many tasks run at once (none if the client is better off alone), and their memory."""
        ingest, capacity = self._ingest, engine.capacity()
        wanted = min(ingest.memory, max(section.memory for share in ingest.shares for section in share))
        if engine.is_shared:
            workers, spare = capacity.share(1)
            memory = min(wanted, spare - _WRITING_BYTES)
            return (workers, memory) if memory >= min(wanted, _LEAST_READER_BYTES) else (0, ingest.memory)
        spare = int((capacity.spare_bytes - capacity.held_bytes) * (1 - _CLIENT_SHARE))
        workers = min(capacity.threads, spare // (wanted + _WRITING_BYTES))
        return (workers, wanted) if workers > 1 else (0, ingest.memory)

    def counts(self) -> list[int | None]:
        """The number of rows of each task. None where that will only show when the task has been run."""
        shares = self._ingest.shares
        counts = list(map(_rows, shares))
        unknown = [at for at, rows in enumerate(counts) if rows is None]
        if not self._is_shared and self._workers <= _FEW_THREADS:
            return counts
        with closing(self._attempts(StagingTask.count, ((at, 0, None) for at in unknown))) as counted:
            for at, rows in zip(unknown, takewhile(lambda rows: rows is not None, counted), strict=False):
                counts[at] = rows
        return counts

    def batches(self, counts: Sequence[int | None]) -> Generator[Batch]:
        """The transcripts of all tasks, in order. A task that writes must wait for the counts before it."""
        at = 0
        while at < len(counts):
            later = counts[at:] if self._workers else []
            known = list(takewhile(lambda rows: rows is not None or self._features is None, later))
            starts = accumulate((rows or 0 for rows in known), initial=self.starts[-1])
            with closing(self._attempts(StagingTask.run, zip(count(at), starts, known))) as results:
                for result in results:
                    if result is not None:
                        yield from self._replay(*result)
                    elif self._is_shared:
                        yield from self._read_here(at, counts[at])
                    else:  # The other tasks must first give back their memory.
                        break
                    at += 1
            if at < len(counts):
                yield from self._read_here(at, counts[at])
                at += 1

    def _read_here(self, number: int, rows: int | None) -> Iterator[Batch]:
        task, ingest = self._task(number, self.starts[-1], rows, is_alone=True), self._ingest
        if (receipt := task.earlier_receipt()) is not None:
            yield from self._replay(receipt, True)
            return
        self._note((yield from task.read(serial=False)))
        if self._is_shared and not ingest.has_told:
            ingest.has_told = True
            warn(f"A worker could not read {ingest.source.name}, so this process reads those rows itself.")

    def _replay(self, receipt: StagingReceipt, is_reused: bool) -> Iterator[Batch]:
        yield from read_transcript(self._folder, receipt["transcript"])
        self.reused += is_reused
        self._note(receipt)

    def _note(self, receipt: StagingReceipt) -> None:
        self.digests.append(receipt["digests"])
        self.starts.append(self.starts[-1] + receipt["rows"])
        self._ingest.source.warn(*receipt["warnings"])
        for file in receipt["transcript"] if self._features is None else ():
            self._folder.remove(file)

    def _task(self, number: int, start: int, rows: int | None, *, is_alone: bool) -> StagingTask:
        ingest, memory = self._ingest, self._ingest.memory if is_alone else self._memory
        source, share = ingest.source, ingest.shares[number]
        return StagingTask(
            digest_of([repr(source.layout), *((one.part, one.start, one.rows) for one in share)]),
            [source.opener(section, memory, serial=not is_alone) for section in share],
            [self._stamps[section.part] for section in share],
            self._folder,
            unlisted_categories(source.layout),
            self._features,
            start,
            rows,
            digests=ingest.digests[number] if ingest.digests else None,
            snapshot=None if self._is_shared and not is_alone else ingest.snapshot,
        )

    def _attempts(
        self, work: Callable[[StagingTask], T], tasks: Iterable[tuple[int, int, int | None]]
    ) -> Generator[T | None]:
        """The work's result for each task (its number, first row and rows), or None where it failed."""

        def attempt(number: int, start: int, rows: int | None) -> Callable[[], T | None]:
            try:
                call = partial(work, self._task(number, start, rows, is_alone=False))
                if not self._is_shared:
                    return partial(or_none, call)
                # As bytes, so that a worker which lacks a module of the caller's only declines the task.
                return partial(or_none, _run_pickled, cloudpickle.dumps(call), self._ingest.probe)
            except Exception:  # Such as an open file in a Dask graph.
                return lambda: None

        if self._engine is not None and self._workers:
            task_bytes = (self._memory + _WRITING_BYTES) / (1 if self._is_shared else 1 - _CLIENT_SHARE)
            yield from self._engine.map(starmap(attempt, tasks), int(task_bytes))


def or_none(call: Callable[..., T], *arguments: Any) -> T | None:
    """Call, and return None if that fails. The client then does the work itself, and meets any real error."""
    with suppress(Exception):
        return call(*arguments)
    return None


def _run_pickled(call: bytes, probe: bytes) -> Any:
    result = pickle.loads(call)() if _reads_alike(probe) else None
    _release_arrow_memory()
    return result


def _release_arrow_memory() -> None:
    """Have Arrow give back what it has freed, since the search that follows has planned to use it."""
    if (arrow := sys.modules.get("pyarrow")) is not None:
        arrow.default_memory_pool().release_unused()


@lru_cache(maxsize=4)
def _reads_alike(probe: bytes) -> bool:
    return all(RowDigest.of(opener()) == digest for opener, digest in pickle.loads(probe))
