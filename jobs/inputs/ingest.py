"""Staging as tasks: how a source's sections are shared out, resumed, and joined in order.

Whatever a task could not do, the client does itself when its turn comes. So errors are met in the order of
the rows, and a source that only the client can reach is still staged.
"""

import functools
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise, takewhile
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from tileknn.jobs.text import warn
from tileknn.pipeline.engine.engine import Engine
from tileknn.storage.location import FileEntry, Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.readers import source as sources
from tileknn.storage.readers.files.listing import Listing
from tileknn.storage.readers.open_source import without_empty_text
from tileknn.storage.readers.source import Batch, Section, Source
from tileknn.storage.rows import Rows, ranges
from tileknn.storage.snapshot.rows import RowDigest, of_features
from tileknn.storage.snapshot.snapshot import Snapshot
from tileknn.storage.sparse_rows import SparseRows
from tileknn.storage.staging import stage_columns, staged_layout, unlisted_categories
from tileknn.storage.staging_tasks import (
    HELD_BYTES,
    FeatureWriter,
    SectionReader,
    StagingReceipt,
    StagingTask,
    edges_of,
    mend_seam,
    stamps_of,
)
from tileknn.storage.store.chunks import CHUNK_BYTES, ChunkedRows, chunk_rows_for, row_bytes
from tileknn.storage.store.dataset import Dataset
from tileknn.storage.store.manifest import digest_of
from tileknn.storage.transcript import FILE_BYTES, read_transcript, replayed
from tileknn.storage.workspace.folder import DiskFolder, Folder, MemoryFolder

T = TypeVar("T")

_WRITING_BYTES = 3 * CHUNK_BYTES + 4 * FILE_BYTES + HELD_BYTES  # What a task holds besides its reader.
_LEAST_READER_BYTES = 2**25
_CLIENT_SHARE = 1 / 6  # Of the memory, for joining the sections beside the tasks.
_MOST_FILES = 256  # In a task, however small they are.
# A text file's own reader keeps so many threads busy. Counting rows first adds a quarter to the work.
_FEW_THREADS = 4
_PROBE_ROWS = 256


@dataclass(frozen=True)
class Crew:
    """What runs the tasks that read a source or write a table, and where they keep their checkpoints."""

    engine: Engine
    folder: Folder
    shared: bool  # Whether the tasks run in other processes.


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
        """What the tasks keep on disk until all of them are done."""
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

    @functools.cached_property
    def probe(self) -> bytes:
        """What opens a few rows of the parts that are no files, and their digests. A Dask array may rest on
        a Zarr store that a worker cannot see, and Zarr would then give it fill values without a word."""
        lazy, probes = [one for share in self.shares for one in share if not self.files[one.part]], []
        for section in dict.fromkeys([lazy[0], lazy[len(lazy) // 2], lazy[-1]] if lazy else []):
            head = section._replace(rows=min(section.rows or 0, _PROBE_ROWS))
            opener = self.source.opener(head, min(section.memory, self.memory), serial=True)
            probes.append((opener, RowDigest.of(opener())))
        return bytes(cloudpickle.dumps(probes))

    def identify(self, crew: Crew | None) -> str:
        """The digest of the rows. Without a crew, this process reads them all."""
        reading, digest = _Reading(self, crew), RowDigest(self.source.layout)
        with closing(reading.sections([None] * len(self.shares), None, 0)) as sections:
            for batch in self.source.joined(sections):
                digest.add(batch)
        self.digests, self._columns_digest = reading.digests, digest.hexdigest()
        features = digest_of([of_features(one) for section in self.digests for one in section])
        return f"{features}-{digest_of([self._columns_digest, self.digests])}"

    def stage(self, folder: DiskFolder, crew: Crew, earlier: Dataset | None) -> tuple[Dataset, bool]:
        """The dataset, and whether the columns that no task reads were still as `identify` found them."""
        layout, reading = staged_layout(self.source, earlier), _Reading(self, crew)
        features = folder.array(
            "features", (0, layout.width), layout.dtype, chunk_rows_for((layout.width,), layout.dtype)
        )
        digest = None if self._columns_digest is None else RowDigest(self.source.layout)
        start, edges = 0, list[tuple[int, int]]()
        if earlier is not None:
            assert not isinstance(earlier.features, SparseRows)
            features, edges = _start_with(earlier.features, features, crew.folder)
            start = len(earlier)

        def batches(sections: Iterable[Source]) -> Iterator[Batch]:
            for batch in self.source.joined(sections):
                crew.engine.observer.advance(batch.rows)
                if digest is not None:
                    digest.add(batch)
                yield batch

        def finish() -> Rows:
            rows, seams = reading.stop, defaultdict(list)
            for edge in edges + reading.edges:
                seams[edge[0] // features.chunk_rows].append(edge)
            whole = replace(
                features, shape=(rows, layout.width), chunk_rows=max(1, min(rows, features.chunk_rows))
            )
            tasks = (functools.partial(mend_seam, whole, crew.folder, one) for one in seams.values())
            for _ in crew.engine.map(tasks, _WRITING_BYTES):
                pass
            return whole

        # After an error, no task may still be writing when the workspace is cleared.
        with closing(reading.sections(reading.counts(), features, start)) as sections:
            dataset = stage_columns(self.source, folder, batches(sections), finish, earlier)
        _release_arrow_memory()
        self.reused = reading.reused
        return dataset, digest is None or digest.hexdigest() == self._columns_digest


def _rows(share: Sequence[Section]) -> int | None:
    counts = [section.rows for section in share]
    return None if None in counts else sum(filter(None, counts))


def _start_with(
    earlier: Rows, features: ChunkedRows, folder: Folder
) -> tuple[ChunkedRows, list[tuple[int, int]]]:
    """The array that extends another, and the edge at which that one ends. Whole chunks that stay as they
    are, are neither read nor written."""
    start, stop = 0, earlier.shape[0]
    if isinstance(earlier, ChunkedRows) and earlier.has_chunks_like(features):
        start = earlier.whole_chunks * earlier.chunk_rows
        features = replace(features, known=earlier.digest_so_far())
    writer = FeatureWriter(features, folder, start)
    for first, last in ranges(start, stop, features.chunk_rows):
        writer.add(earlier.read(first, last))
    writer.finish()
    return features, edges_of(start, stop, features.chunk_rows)


class _Reading:
    """One pass over all sections."""

    def __init__(self, ingest: Ingest, crew: Crew | None) -> None:
        self._ingest, self._crew = ingest, crew
        self._folder = MemoryFolder() if crew is None else crew.folder
        self._is_shared = crew is not None and crew.shared
        # The stamps are those of the snapshot, since that still holds after they were taken.
        self._stamps: list[dict[Location, FileEntry]] = list(map_ahead(stamps_of, ingest.files, threads=8))
        ingest.snapshot.confirm(just_read=True)
        self._workers, self._memory = (0, ingest.memory) if crew is None else self._size(crew)
        self.stop = self.reused = 0
        self.edges, self.digests = list[tuple[int, int]](), list[list[str]]()

    def _size(self, crew: Crew) -> tuple[int, int]:
        """How many tasks run at once, none if the client is better off alone; and the memory of a reader."""
        ingest, capacity = self._ingest, crew.engine.capacity()
        wanted = min(ingest.memory, max(section.memory for share in ingest.shares for section in share))
        if crew.shared:
            workers, spare = capacity.share(1)
            memory = min(wanted, spare - _WRITING_BYTES)
            return (workers, memory) if memory >= min(wanted, _LEAST_READER_BYTES) else (0, ingest.memory)
        spare = int((capacity.spare_bytes - capacity.held_bytes) * (1 - _CLIENT_SHARE))
        workers = min(capacity.threads, spare // (wanted + _WRITING_BYTES))
        return (workers, wanted) if workers > 1 else (0, ingest.memory)

    @property
    def _task_bytes(self) -> int:
        task_bytes = self._memory + _WRITING_BYTES
        return task_bytes if self._is_shared else int(task_bytes / (1 - _CLIENT_SHARE))

    def counts(self) -> list[int | None]:
        """Each task's rows. Where no task could count them, staging them in turn will."""
        shares = self._ingest.shares
        counts = list(map(_rows, shares))
        unknown = [at for at, rows in enumerate(counts) if rows is None]
        if not self._is_shared and self._workers <= _FEW_THREADS:
            return counts
        with closing(self._attempts(StagingTask.count, ((at, {}) for at in unknown))) as counted:
            for at, rows in zip(unknown, takewhile(lambda rows: rows is not None, counted), strict=False):
                counts[at] = rows
        return counts

    def sections(
        self, counts: Sequence[int | None], features: ChunkedRows | None, start: int
    ) -> Generator[Source]:
        """Without `features`, nothing is written, so no task waits for another's count."""
        self.stop, at = start, 0
        while at < len(counts):
            known = takewhile(
                lambda rows: rows is not None or features is None, counts[at:] if self._workers else ()
            )
            starts = list(accumulate((rows or 0 for rows in known), initial=self.stop))[:-1]
            places = (
                (number, {"features": features, "start": first, "rows": counts[number]})
                for number, first in enumerate(starts, at)
            )
            with closing(self._attempts(_resume_or_run, places)) as results:
                for result in results:
                    if result is not None:
                        yield from self._replay(features, *result)
                    elif self._is_shared:
                        yield from self._read_here(at, features, counts[at])
                    else:  # The other tasks must first give back their memory.
                        break
                    at += 1
            if at < len(counts):
                yield from self._read_here(at, features, counts[at])
                at += 1

    def _read_here(self, number: int, features: ChunkedRows | None, rows: int | None) -> Iterator[Source]:
        task = self._task(number, {"features": features, "start": self.stop, "rows": rows}, is_alone=True)
        if (receipt := task.earlier_receipt()) is not None:
            yield from self._replay(features, receipt, True)
            return
        receipt = StagingReceipt(rows=0, chunks="", transcript=[], digests=[])
        with closing(task.read(receipt, serial=False)) as excerpts:
            yield from replayed(excerpts)
        self._note(features, receipt)
        if self._is_shared and not self._ingest.has_told:
            self._ingest.has_told = True
            name = self._ingest.source.name
            warn(f"A worker could not read {name}, so this process reads those rows itself.")

    def _replay(
        self, features: ChunkedRows | None, receipt: StagingReceipt, is_reused: bool
    ) -> Iterator[Source]:
        yield from replayed(read_transcript(self._folder, receipt["transcript"]))
        self.reused += is_reused
        self._note(features, receipt)

    def _note(self, features: ChunkedRows | None, receipt: StagingReceipt) -> None:
        self.digests.append(receipt["digests"])
        start, self.stop = self.stop, self.stop + receipt["rows"]
        if features is not None:
            self.edges += edges_of(start, self.stop, features.chunk_rows)
            return
        for file in receipt["transcript"]:
            self._folder.remove(file)

    def _task(self, number: int, place: dict[str, Any], *, is_alone: bool) -> StagingTask:
        ingest, memory = self._ingest, self._ingest.memory if is_alone else self._memory
        source, share = ingest.source, ingest.shares[number]
        return StagingTask(
            digest_of([[(one.part, one.start, one.rows) for one in share], repr(source.layout)]),
            [
                SectionReader(source.opener(one, memory, serial=not is_alone), self._stamps[one.part])
                for one in share
            ],
            self._folder,
            unlisted_categories(source.layout),
            digests=ingest.digests[number] if ingest.digests else None,
            snapshot=None if self._is_shared and not is_alone else ingest.snapshot,
            **place,
        )

    def _attempts(
        self, work: Callable[[StagingTask], T], places: Iterable[tuple[int, dict[str, Any]]]
    ) -> Generator[T | None]:
        """The work's result for each task, or None where it failed."""

        def attempt(number: int, place: dict[str, Any]) -> Callable[[], T | None]:
            try:
                call = functools.partial(work, self._task(number, place, is_alone=False))
                if not self._is_shared:
                    return functools.partial(or_none, call)
                # As bytes, so that a worker which lacks a module of the caller's only declines the task.
                return functools.partial(or_none, _run_pickled, cloudpickle.dumps(call), self._ingest.probe)
            except Exception:  # Such as an open file in a Dask graph.
                return functools.partial(_decline)

        if self._crew is not None and self._workers:
            yield from self._crew.engine.map((attempt(*place) for place in places), self._task_bytes)


def _resume_or_run(task: StagingTask) -> tuple[StagingReceipt, bool]:
    """Its receipt, and whether that was there before."""
    if (receipt := task.earlier_receipt()) is not None:
        return receipt, True
    receipt = StagingReceipt(rows=0, chunks="", transcript=[], digests=[])
    for _ in task.read(receipt, serial=True):
        pass
    return receipt, False


def or_none(call: Callable[..., T], *arguments: Any) -> T | None:
    """None for any failure. The client then does the work itself, and meets the error again if it is real."""
    with suppress(Exception):
        return call(*arguments)
    return None


def _decline() -> None:
    pass


def _run_pickled(call: bytes, probe: bytes) -> Any:
    result = pickle.loads(call)() if _reads_alike(probe) else None
    _release_arrow_memory()
    return result


def _release_arrow_memory() -> None:
    """Arrow keeps what it has freed, and the search that follows has planned to use it."""
    if (arrow := sys.modules.get("pyarrow")) is not None:
        arrow.default_memory_pool().release_unused()


@functools.lru_cache(maxsize=4)
def _reads_alike(probe: bytes) -> bool:
    return all(RowDigest.of(opener()) == digest for opener, digest in pickle.loads(probe))
