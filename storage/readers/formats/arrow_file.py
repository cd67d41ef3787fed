"""Arrow's own files (Feather) and streams, of which Hugging Face's saved datasets are made.

Arrow reads a record batch only whole, and tells its rows only then.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import IO, Any

import pyarrow as pa

from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.arrays.raw_array import check_room
from tileknn.storage.readers.content.compression import damaged, naming_damage
from tileknn.storage.readers.formats.arrow_stream import ARROW_DAMAGE, BatchSource, plain_column
from tileknn.storage.readers.source import STREAM_BYTES, Request, Section

# One as stored and unpacked; the one before, of which our batch may be a view; what the allocator keeps.
_BATCHES_HELD = 6
_COUNTED_BYTES = 2**22  # A file up to this size is read through, to count its rows.


class _BoundedFile:
    """A file that refuses a read too large for the memory, and notes whether one met its end."""

    closed = met_end = False
    last_size = 0

    def __init__(self, file: IO[bytes], owner: "ArrowFile") -> None:
        self._file, self._owner, self.seek, self.tell = file, owner, file.seek, file.tell

    def read(self, size: int = -1) -> bytes:
        size = min(size, self._owner.size - self._file.tell())  # A damaged file may ask for any number.
        self.last_size, self.met_end = size, size <= 0
        self._owner.check_memory(size)
        return self._file.read(max(0, size))


class ArrowFile:
    """The record batches of a file or a stream. Each pass opens it anew."""

    def __init__(self, location: Location, memory: int) -> None:
        self.location, self.size, self._memory = location, location.size(), memory
        self.position = 0  # How far the last pass has come, in bytes.
        with self._open(None) as (reader, _):
            self.schema: pa.Schema = reader.schema
            self.batch_count: int | None = getattr(reader, "num_record_batches", None)

    def check_memory(self, batch_bytes: int) -> None:
        remedy = "write smaller batches, as with `pyarrow.feather.write_feather(table, path, chunksize=1000)`"
        check_room(f"A record batch of {self.location}", _BATCHES_HELD * batch_bytes, self._memory, remedy)

    @contextmanager
    def _open(self, fields: list[int] | None) -> Iterator[tuple[Any, _BoundedFile]]:
        with self.location.open() as file, naming_damage(str(self.location), ARROW_DAMAGE, "Arrow file"):
            opener = pa.ipc.open_file if file.read(6) == b"ARROW1" else pa.ipc.open_stream
            file.seek(0)
            reads = _BoundedFile(file, self)
            options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
            try:
                yield opener(pa.PythonFile(reads, "r"), options=options), reads
            except OSError:  # Arrow makes one of our refusal too, which would pass for damage.
                self.check_memory(reads.last_size)
                raise

    def read(self, fields: Sequence[int]) -> Iterator[list[pa.Array]]:
        stored = sorted(set(fields))
        places = {at: place for place, at in enumerate(stored)}
        with self._open(stored) as (reader, reads):
            batches = reader if self.batch_count is None else map(reader.get_batch, range(self.batch_count))
            for batch in batches:
                batch.validate(full=True)  # Arrow takes a file's word for its offsets.
                self.check_memory(batch.get_total_buffer_size())
                self.position = reads.tell()
                yield [plain_column(batch.column(places[at])) for at in fields]
            if self.batch_count is None and reads.met_end:  # Arrow omits the mark only when it is stopped.
                raise InputError(
                    f"{self.location} lacks the mark that ends an Arrow stream, so it is cut off or still "
                    "being written. Get it again. If it is whole, save it with "
                    "`pyarrow.feather.write_feather(pyarrow.ipc.open_stream(path).read_all(), new_path)`."
                )
            # Arrow takes any four zeros for that mark.
            if self.batch_count is None and (left := self.size - reads.tell()):
                raise damaged(str(self.location), f"its stream ends {left:,} bytes before the file does")

    def count_from_headers(self) -> int | None:
        if self.batch_count is None or not self.location.is_local:
            return None
        from pyarrow.dataset import IpcFileFormat

        with self._open(None), pa.OSFile(self.location.url) as file:
            return int(IpcFileFormat().make_fragment(file).count_rows())


class ArrowSource(BatchSource):
    """The rows of an Arrow file or stream."""

    def __init__(self, location: Location, request: Request) -> None:
        file = ArrowFile(location, request.memory * 3 // 4)
        if not len(file.schema):
            raise InputError(f"{location} has no columns. Check the step that wrote it.")
        self._size, self._counted, self._batch_bytes = file.size, 0, 0
        self._first: list[pa.Array] = []
        with closing(file.read(range(len(file.schema)))) as batches:  # type: ignore[type-var]
            for arrays in batches:
                self._first = self._first if self._counted else arrays
                self._counted += len(arrays[0])
                held = sum(array.get_total_buffer_size() for array in arrays)
                self._batch_bytes = max(self._batch_bytes, held)
                if self._counted and file.size > _COUNTED_BYTES:
                    self._counted = self._counted * file.size // file.position
                    self.rows = file.count_from_headers()
                    break
            else:
                self.rows = self._counted
        super().__init__(str(location), file, self.rows, request, location)
        self._first = []

    def _head(self, field: int) -> Iterator[pa.Array]:
        yield from self._first[field : field + 1]
        yield from super()._head(field)

    def estimate_rows(self) -> int:
        return self._counted if self.rows is None else self.rows

    def count_rows(self) -> int:
        return sum(len(first) for (first,) in self._read([0])) if self.rows is None else self.rows

    def sections(self) -> list[Section]:
        return [Section(0, self.rows, self._size, STREAM_BYTES + 2 * _BATCHES_HELD * self._batch_bytes)]
