"""A staging task's batches without their features, saved in files for the client that joins them in order."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from tileknn.errors import RunError
from tileknn.storage.readers.source import BadRow, Batch
from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT, as_bytes
from tileknn.storage.workspace.folder import Folder

FILE_BYTES = 2**21


class Transcript:
    """Writes batches to files: each as a line of JSON, followed by the bytes of its arrays of numbers."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        self._files, self._content = list[str](), bytearray()

    def add(self, batch: Batch) -> None:
        assert isinstance(batch.features, np.ndarray)
        arrays = {"features": batch.features, **batch.columns}
        described = {
            name: values.tolist()
            if values.dtype == TEXT
            else {"shape": values.shape, "dtype": values.dtype.str}
            for name, values in arrays.items()
        }
        record = [batch.source, described, batch.bad_rows, list(batch.texts.items())]
        line = json.dumps(record, ensure_ascii=False, separators=(",", ":"), default=int)
        self._content += line.encode(errors="surrogatepass") + b"\n"
        self._content += b"".join(values.tobytes() for values in arrays.values() if values.dtype != TEXT)
        if len(self._content) >= FILE_BYTES:
            self._save()

    def _save(self) -> None:
        # Named by content, since two copies of a task may cut the same rows into different batches.
        self._files.append(f"{self._name}-{xxhash.xxh3_128_hexdigest(self._content)}.columns")
        self._folder.save_arrays(self._files[-1], {"content": np.frombuffer(self._content, np.uint8)})
        self._content = bytearray()

    def finish(self) -> list[str]:
        """Save the last batches, and return the names of all files in order."""
        if self._content:
            self._save()
        return self._files


def load_checkpoint(folder: Folder, name: str) -> Array:
    """The array in a file that a finished task has saved."""
    if (saved := folder.load_arrays(name)) is None:
        raise RunError(f"Checkpoint {name} is damaged.")
    return saved["content"]


def read_transcript(folder: Folder, files: Iterable[str]) -> Iterator[Batch]:
    for file in files:
        stream = io.BytesIO(load_checkpoint(folder, file).data)
        while line := stream.readline():
            source, described, bad_rows, texts = json.loads(line.decode(errors="surrogatepass"))
            arrays = {name: _read_array(stream, one) for name, one in described.items()}
            yield Batch(
                arrays.pop("features"), arrays, [BadRow(*bad) for bad in bad_rows], dict(texts), source
            )


def _read_array(stream: io.BytesIO, described: Any) -> Array:
    if isinstance(described, list):
        return np.array(described, TEXT)
    values = np.empty(**described)
    stream.readinto(as_bytes(values).data)
    return values
