"""The tasks that stage a source in sections.

A task writes the chunks of features that lie wholly among its rows. Its share of a chunk that straddles two
tasks is saved as an edge, and the other columns as a transcript, since their codes and types depend on all
earlier rows. Nothing is written before it is known to be of the snapshot, so any copy of a task, however
late, writes the same bytes.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import call
from typing import NamedTuple, TypedDict

import numpy as np

from tileknn.errors import InputChangedError, RunError
from tileknn.storage.location import FileEntry, Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.readers.source import Batch, Source
from tileknn.storage.rows import Array, ranges
from tileknn.storage.snapshot.rows import RowDigest
from tileknn.storage.snapshot.snapshot import Snapshot
from tileknn.storage.store.chunks import TEXT, ChunkedRows, chunk_rows_for, row_bytes
from tileknn.storage.transcript import Excerpt, Transcript
from tileknn.storage.workspace.folder import Folder

HELD_BYTES = 2**23  # Of rows that wait to be confirmed.


class StagingReceipt(TypedDict):
    """The proof that a task is done."""

    rows: int
    chunks: str  # The checksums of those that it wrote.
    transcript: list[str]
    digests: list[str]  # Of what it read, step by step, if the source is known by its rows.


class SectionReader(NamedTuple):
    """What opens a section, and the stamps that its files had in the snapshot."""

    open: Callable[[], Source]
    stamps: dict[Location, FileEntry]


def edges_of(start: int, stop: int, chunk_rows: int) -> list[tuple[int, int]]:
    """The rows of a range that fill no whole chunk."""
    return [(first, last) for first, last in ranges(start, stop, chunk_rows) if last - first < chunk_rows]


def _edge_name(start: int, stop: int) -> str:
    return f"{start}-{stop}.edge"


class FeatureWriter:
    """Writes consecutive rows of features, from any row on, as whole chunks and as edges."""

    def __init__(self, features: ChunkedRows, folder: Folder, start: int) -> None:
        self._features, self._folder = features, folder
        self._chunk = np.empty((features.chunk_rows, *features.shape[1:]), features.dtype)
        self._written = self._next = start
        self._checksums = list[str]()

    def add(self, values: Array) -> None:
        start, chunk_rows = self._next, len(self._chunk)
        for first, last in ranges(start, start + len(values), chunk_rows):
            rows, self._next = values[first - start : last - start], last
            if len(rows) < chunk_rows or rows.dtype != self._chunk.dtype:
                self._chunk[first - self._written : last - self._written] = rows
                rows = self._chunk[: last - self._written]
            if last % chunk_rows == 0:
                self._write(rows)

    def _write(self, rows: Array) -> None:
        if len(rows) == len(self._chunk):
            self._checksums.append(self._features.write(self._written, rows))
        elif len(rows):
            self._folder.save_arrays(_edge_name(self._written, self._next), {"rows": rows})
        self._written = self._next

    def finish(self) -> str:
        """The checksums of the whole chunks."""
        self._write(self._chunk[: self._next - self._written])
        return "".join(self._checksums)


def mend_seam(features: ChunkedRows, folder: Folder, edges: Sequence[tuple[int, int]]) -> None:
    """Write the chunk that these edges make."""
    start, stop = edges[0][0], edges[-1][1]
    receipt = f"seam-{start}-{stop}.done"
    if folder.load_json(receipt) == features.stored_digest(start, stop):
        return
    rows = []
    for edge in edges:
        if (saved := folder.load_arrays(_edge_name(*edge))) is None:
            raise RunError(f"Checkpoint {_edge_name(*edge)} is damaged.")
        rows.append(saved["rows"])
    folder.save_json(receipt, features.write(start, np.concatenate(rows)))


@dataclass(frozen=True)
class StagingTask:
    """Reads some consecutive sections."""

    name: str  # Of its checkpoints.
    readers: Sequence[SectionReader]
    folder: Folder
    categories: Sequence[int]  # The features that the transcript holds too.
    features: ChunkedRows | None = None  # None if the rows are only to be identified.
    start: int = 0
    rows: int | None = None
    # What reading must give, if the source is known by its rows.
    digests: Sequence[str] | None = None
    # In the process that took it, the snapshot can tell a `chmod` or a copy from a change.
    snapshot: Snapshot | None = None

    @property
    def _receipt_name(self) -> str:
        return f"{self.name}-{self.start}.done"

    def earlier_receipt(self) -> StagingReceipt | None:
        """If all that it stands for is still whole. A power cut takes what was never synced."""
        receipt: StagingReceipt | None = self.folder.load_json(self._receipt_name)
        if receipt is None or self.features is None:
            return receipt
        start, stop, step = self.start, self.start + receipt["rows"], self.features.chunk_rows
        files = [*receipt["transcript"], *(_edge_name(*edge) for edge in edges_of(start, stop, step))]
        is_whole = self.features.stored_digest(start + -start % step, stop - stop % step) == receipt["chunks"]
        return receipt if is_whole and all(map(self.folder.load_arrays, files)) else None

    def read(self, receipt: StagingReceipt, *, serial: bool) -> Generator[Excerpt]:
        """Do the work, and fill in `receipt`. Unless `serial`, other threads read ahead and write behind."""
        writer = None if self.features is None else FeatureWriter(self.features, self.folder, self.start)
        transcript = Transcript(self.folder, self.name)

        def keep(excerpt: Excerpt) -> Excerpt:
            if (batch := excerpt.batch) is not None:
                assert isinstance(batch.features, np.ndarray)
                receipt["rows"] += batch.rows
                if self.rows is not None and receipt["rows"] > self.rows:  # Those are another task's.
                    raise InputChangedError(excerpt.name)
                if writer is not None:
                    writer.add(batch.features)
                codes = batch.features[:, self.categories].astype(np.float64)
                batch = replace(batch, features=codes, texts=batch.texts if self.categories else {})
            transcript.add(excerpt := excerpt._replace(batch=batch))
            return excerpt

        excerpts = self._excerpts(receipt["digests"], serial)
        for excerpt in map(keep, excerpts) if serial else map_ahead(keep, excerpts, threads=1):
            yield excerpt
        if self.rows not in (None, receipt["rows"]):
            raise InputChangedError(excerpt.name)
        receipt["chunks"], receipt["transcript"] = (
            "" if writer is None else writer.finish(),
            transcript.finish(),
        )
        self.folder.save_json(self._receipt_name, receipt)

    def count(self) -> int:
        """Its rows, which must be known before any later task can know where to write."""
        note = f"{self.name}.count"
        if (rows := self.folder.load_json(note)) is None:
            rows = 0
            for reader in self.readers:
                rows += reader.open().count_rows()
                self._confirm(reader.stamps)
            self.folder.save_json(note, rows)
        return int(rows)

    def _excerpts(self, digests: list[str], serial: bool) -> Iterator[Excerpt]:
        openers = [reader.open for reader in self.readers]
        sources = map(call, openers) if serial else map_ahead(call, openers, threads=1)
        for number, (reader, source) in enumerate(zip(self.readers, sources, strict=True)):
            batches = self._confirmed(source.batches(), reader.stamps)
            if self.features is None or self.digests is not None:
                batches = self._digested(source, batches, digests)
            for batch in batches:
                yield Excerpt(number, source.name, (), batch)
            yield Excerpt(number, source.name, source.warnings, None)

    def _confirmed(self, batches: Iterable[Batch], stamps: dict[Location, FileEntry]) -> Iterator[Batch]:
        """A look at a remote file's stamp takes longer than a small batch, so several share one."""
        most_bytes = 0 if all(file.is_local for file in stamps) else HELD_BYTES
        held, held_bytes = list[Batch](), 0
        for batch in batches:
            assert batch.features is not None
            held.append(batch)
            held_bytes += batch.features.nbytes + row_bytes((batch.rows, len(batch.columns)), TEXT)
            if held_bytes >= most_bytes:
                self._confirm(stamps)
                yield from held
                held, held_bytes = [], 0
        self._confirm(stamps)
        yield from held

    def _confirm(self, stamps: dict[Location, FileEntry]) -> None:
        if (now := stamps_of(stamps)) != stamps:
            if self.snapshot is None:
                raise InputChangedError(next(iter(stamps)))
            self.snapshot.confirm(just_read=True)
            stamps.update(now)

    def _digested(self, source: Source, batches: Iterable[Batch], digests: list[str]) -> Iterator[Batch]:
        """Rows are held back until the digest of their step is known. Steps do not depend on the batches."""
        layout, start, held = source.layout, 0, list[Batch]()
        digest, step = RowDigest(layout), chunk_rows_for((layout.width,), layout.dtype)

        def release() -> Iterator[Batch]:
            digests.append(digest.hexdigest())
            if self.digests is not None and digests[-1] not in self.digests[len(digests) - 1 :][:1]:
                raise InputChangedError(source.name)
            yield from held
            held.clear()

        for batch in batches:
            for first, last in ranges(start, start + batch.rows, step):
                held.append(batch.part(first - start, last - start))
                digest.add(held[-1])
                if last % step == 0:
                    yield from release()
            start += batch.rows
        yield from release()


def stamps_of(files: Iterable[Location]) -> dict[Location, FileEntry]:
    return {file: file.entry() for file in files}
