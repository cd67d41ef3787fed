"""The tasks that stage a source in sections.

A task writes the chunks of features that lie wholly among its rows. Its share of a chunk that straddles two
tasks is saved as an edge, and the other columns as a transcript, since their codes and types depend on all
earlier rows. Nothing is written before it is known to be of the snapshot, so any copy of a task, however
late, writes the same bytes.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import call
from typing import TypedDict

import numpy as np

from tileknn.errors import InputChangedError
from tileknn.storage.location import FileEntry, Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.readers.source import Batch, Source
from tileknn.storage.rows import Array, ranges
from tileknn.storage.snapshot.rows import RowDigest
from tileknn.storage.snapshot.snapshot import Snapshot
from tileknn.storage.store.chunks import TEXT, ChunkAppender, ChunkedRows, chunk_rows_for, row_bytes
from tileknn.storage.transcript import Transcript, load_checkpoint
from tileknn.storage.workspace.folder import Folder

HELD_BYTES = 2**23  # Of rows that wait to be confirmed.

Stamps = dict[Location, FileEntry]


class StagingReceipt(TypedDict):
    """The proof that a task is done."""

    rows: int
    chunks: str  # The checksums of those that it wrote.
    transcript: list[str]
    digests: list[str]  # Of what it read, step by step, if the source is known by its rows.
    warnings: list[str]


def edges_of(start: int, stop: int, chunk_rows: int) -> list[tuple[int, int]]:
    """The rows of a range that fill no whole chunk."""
    return [(first, last) for first, last in ranges(start, stop, chunk_rows) if last - first < chunk_rows]


def _edge_name(start: int, stop: int) -> str:
    return f"{start}-{stop}.edge"


class FeatureWriter(ChunkAppender):
    """Appends features to chunks that others write too. Rows that fill no chunk go to `folder` as edges."""

    def __init__(self, features: ChunkedRows, folder: Folder, start: int) -> None:
        super().__init__(features, start)
        self._folder, self.checksums = folder, list[str]()

    def _write(self, start: int, rows: Array) -> None:
        if len(rows) == self._array.chunk_rows:
            self.checksums.append(self._array.write(start, rows))
        else:
            self._folder.save_arrays(_edge_name(start, start + len(rows)), {"content": rows})

    def finish(self) -> ChunkedRows:
        self._flush()  # The chunks keep their size, since more rows may follow.
        return self._array


def mend_seam(features: ChunkedRows, folder: Folder, edges: Sequence[tuple[int, int]]) -> None:
    """Write the chunk that these edges make."""
    start, stop = edges[0][0], edges[-1][1]
    receipt = f"seam-{start}-{stop}.done"
    if folder.load_json(receipt) != features.stored_digest(start, stop):
        rows = np.concatenate([load_checkpoint(folder, _edge_name(*edge)) for edge in edges])
        folder.save_json(receipt, features.write(start, rows))


@dataclass(frozen=True)
class StagingTask:
    """Reads some consecutive sections, and writes their rows from row `start` of the features on."""

    name: str  # Of its checkpoints.
    openers: Sequence[Callable[[], Source]]  # One for each section.
    stamps: Sequence[Stamps]  # Those that each section's files had in the snapshot.
    folder: Folder
    categories: Sequence[int]  # The features that the transcript holds too.
    features: ChunkedRows | None  # None if the rows are only to be identified.
    start: int
    rows: int | None
    digests: Sequence[str] | None  # What reading must give, if the source is known by its rows.
    snapshot: Snapshot | None  # In the process that took it, it can tell a `chmod` or a copy from a change.

    @property
    def _receipt_name(self) -> str:
        return f"{self.name}-{self.start}.done"

    def earlier_receipt(self) -> StagingReceipt | None:
        """An earlier run's receipt, if its files are still whole. A power cut takes what was never synced."""
        receipt: StagingReceipt | None = self.folder.load_json(self._receipt_name)
        if receipt is None or self.features is None:
            return receipt
        start, stop, step = self.start, self.start + receipt["rows"], self.features.chunk_rows
        files = [*receipt["transcript"], *(_edge_name(*edge) for edge in edges_of(start, stop, step))]
        is_whole = self.features.stored_digest(start + -start % step, stop - stop % step) == receipt["chunks"]
        return receipt if is_whole and all(map(self.folder.load_arrays, files)) else None

    def run(self) -> tuple[StagingReceipt, bool]:
        """Do the work, unless an earlier run has. Returns the receipt, and whether it is that run's."""
        if (receipt := self.earlier_receipt()) is not None:
            return receipt, True
        batches = self.read(serial=True)
        while True:
            try:
                next(batches)
            except StopIteration as end:
                return end.value, False

    def read(self, *, serial: bool) -> Generator[Batch, None, StagingReceipt]:
        """Do the work, and yield the transcript's batches as they come. Unless `serial`, other threads read
        ahead and write behind."""
        receipt = StagingReceipt(rows=0, chunks="", transcript=[], digests=[], warnings=[])
        writer = None if self.features is None else FeatureWriter(self.features, self.folder, self.start)
        transcript = Transcript(self.folder, self.name)

        def write(batch: Batch) -> Batch:
            assert isinstance(batch.features, np.ndarray)
            if writer is not None:
                writer.add(batch.features)
            codes = batch.features[:, self.categories].astype(np.float64)
            transcript.add(
                batch := replace(batch, features=codes, texts=batch.texts if self.categories else {})
            )
            return batch

        batches = self._batches(receipt, serial)
        yield from map(write, batches) if serial else map_ahead(write, batches, threads=1)
        if writer is not None:
            writer.finish()
            receipt["chunks"] = "".join(writer.checksums)
        receipt["transcript"] = transcript.finish()
        self.folder.save_json(self._receipt_name, receipt)
        return receipt

    def count(self) -> int:
        """Count its rows, which must be known before any later task can know where to write."""
        note = f"{self.name}.count"
        if (rows := self.folder.load_json(note)) is None:
            rows = 0
            for opener, stamps in zip(self.openers, self.stamps, strict=True):
                rows += opener().count_rows()
                self._confirm(stamps)
            self.folder.save_json(note, rows)
        return int(rows)

    def _batches(self, receipt: StagingReceipt, serial: bool) -> Iterator[Batch]:
        """The checked batches of all sections. Their rows, digests and warnings are added to `receipt`."""
        sources = map(call, self.openers) if serial else map_ahead(call, self.openers, threads=1)
        for source, stamps in zip(sources, self.stamps, strict=True):
            batches = self._confirmed(source.batches(), stamps)
            if self.features is None or self.digests is not None:
                batches = self._digested(source, batches, receipt["digests"])
            for batch in batches:
                receipt["rows"] += batch.rows
                if self.rows is not None and receipt["rows"] > self.rows:  # Those are another task's.
                    raise InputChangedError(source.name)
                yield replace(batch, source=source.name)
            receipt["warnings"] += source.warnings
        if self.rows not in (None, receipt["rows"]):
            raise InputChangedError(source.name)

    def _confirmed(self, batches: Iterable[Batch], stamps: Stamps) -> Iterator[Batch]:
        """Hold each batch back until its files are seen to be unchanged. A look at a remote file's stamp
        takes longer than a small batch, so several share one."""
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

    def _confirm(self, stamps: Stamps) -> None:
        if (now := stamps_of(stamps)) != stamps:
            if self.snapshot is None:
                raise InputChangedError(next(iter(stamps)))
            self.snapshot.confirm(just_read=True)
            stamps.update(now)

    def _digested(self, source: Source, batches: Iterable[Batch], digests: list[str]) -> Iterator[Batch]:
        """Hold rows back until the digest of their step is known. Steps do not depend on the batches."""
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
                held.append(batch.between(first - start, last - start))
                digest.add(held[-1])
                if last % step == 0:
                    yield from release()
            start += batch.rows
        yield from release()


def stamps_of(files: Iterable[Location]) -> Stamps:
    return {file: file.entry() for file in files}
