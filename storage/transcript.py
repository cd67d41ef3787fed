"""A staging task's batches without their features, saved in files for the client that joins them in order."""

import io
import json
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from tileknn.errors import RunError
from tileknn.storage.readers.source import BadRow, Batch
from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT
from tileknn.storage.workspace.folder import Folder

FILE_BYTES = 2**21


class Transcript:
    """Writes batches to files: each as a line of JSON, with its texts, and then its numbers as in .npy."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        self._files, self._content = list[str](), io.BytesIO()

    def add(self, batch: Batch) -> None:
        assert isinstance(batch.features, np.ndarray)
        arrays = {"features": batch.features, **batch.columns}
        texts = {name: values.tolist() if values.dtype == TEXT else None for name, values in arrays.items()}
        record = [batch.source, texts, batch.bad_rows, list(batch.texts.items())]
        line = json.dumps(record, ensure_ascii=False, separators=(",", ":"), default=int)
        self._content.write(line.encode(errors="surrogatepass") + b"\n")
        for name in arrays:
            if texts[name] is None:
                np.save(self._content, arrays[name])
        if self._content.tell() >= FILE_BYTES:
            self._save()

    def _save(self) -> None:
        content, self._content = self._content.getvalue(), io.BytesIO()
        # Named by content, since two copies of a task may cut the same rows into different batches.
        self._files.append(f"{self._name}-{xxhash.xxh3_128_hexdigest(content)}.columns")
        self._folder.save_arrays(self._files[-1], {"content": np.frombuffer(content, np.uint8)})

    def finish(self) -> list[str]:
        """Save the last batches, and return the names of all files in order."""
        if self._content.tell():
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
            source, texts, bad_rows, meanings = json.loads(line.decode(errors="surrogatepass"))
            arrays = {
                name: np.load(stream) if values is None else np.array(values, TEXT)
                for name, values in texts.items()
            }
            features = arrays.pop("features")
            yield Batch(features, arrays, [BadRow(*bad) for bad in bad_rows], dict(meanings), source)
