"""What a staging task has read besides the features, kept in files for whoever joins the tasks' work."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tileknn.errors import RunError
from tileknn.storage.readers.source import BadRow, Batch, Source
from tileknn.storage.rows import Array
from tileknn.storage.store.chunks import TEXT, as_bytes
from tileknn.storage.workspace.folder import Folder

FILE_BYTES = 2**21


class Excerpt(NamedTuple):
    """One batch of a section, without most of its features. Each section ends with one that has no batch."""

    section: int  # Among those of its task.
    name: str
    warnings: tuple[str, ...]
    batch: Batch | None


class Transcript:
    """Excerpts on their way into files. A file is named after its content, which depends on the batches."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name, self._files = folder, name, list[str]()
        self._lines, self._numbers, self._held = list[bytes](), list[Array](), 0

    def add(self, excerpt: Excerpt) -> None:
        described = None
        if (batch := excerpt.batch) is not None:
            assert isinstance(batch.features, np.ndarray)
            features = self._describe(batch.features)
            columns = {role: self._describe(values) for role, values in batch.columns.items()}
            described = features, columns, batch.bad_rows, list(batch.texts.items())
        line = json.dumps([*excerpt[:-1], described], ensure_ascii=False, separators=(",", ":"), default=int)
        self._lines.append(line.encode(errors="surrogatepass"))
        self._held += len(self._lines[-1])
        if self._held >= FILE_BYTES:
            self._save()

    def _describe(self, values: Array) -> Any:
        if values.dtype == TEXT:
            return {"texts": values.tolist()}
        self._numbers.append(as_bytes(values.copy()))
        self._held += values.nbytes
        return {"dtype": values.dtype.str, "shape": values.shape}

    def _save(self) -> None:
        lines = np.frombuffer(b"\n".join(self._lines), np.uint8)
        numbers = np.concatenate([np.empty(0, np.uint8), *self._numbers])
        digest = xxhash.xxh3_128(lines.data)
        digest.update(numbers.data)
        self._files.append(f"{self._name}-{digest.hexdigest()}.columns")
        self._folder.save_arrays(self._files[-1], {"lines": lines, "numbers": numbers})
        self._lines, self._numbers, self._held = [], [], 0

    def finish(self) -> list[str]:
        """The names of its files, in order."""
        if self._lines:
            self._save()
        return self._files


def read_transcript(folder: Folder, files: Iterable[str]) -> Iterator[Excerpt]:
    for file in files:
        if (saved := folder.load_arrays(file)) is None:
            raise RunError(f"Checkpoint {file} is damaged.")
        yield from _excerpts(saved["lines"].tobytes(), saved["numbers"])


def _excerpts(lines: bytes, numbers: Array) -> Iterator[Excerpt]:
    def restore(described: Any) -> Array:
        nonlocal numbers
        if "texts" in described:
            return np.array(described["texts"], TEXT)
        values = np.empty(described["shape"], described["dtype"])
        as_bytes(values)[:], numbers = numbers[: values.nbytes], numbers[values.nbytes :]
        return values

    for line in lines.split(b"\n"):
        section, name, warnings, described = json.loads(line.decode(errors="surrogatepass"))
        batch = None
        if described is not None:
            features, columns, bad_rows, texts = described
            batch = Batch(
                restore(features),
                {role: restore(values) for role, values in columns.items()},
                [BadRow(*bad) for bad in bad_rows],
                dict(texts),
            )
        yield Excerpt(section, name, tuple(warnings), batch)


class _Replayed(Source):
    def __init__(self, excerpts: Iterator[Excerpt]) -> None:
        first = next(excerpts)
        self.name, self._excerpts = first.name, chain([first], excerpts)

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        for excerpt in self._excerpts:
            self.warnings = excerpt.warnings
            if excerpt.batch is not None:
                yield excerpt.batch


def replayed(excerpts: Iterable[Excerpt]) -> Iterator[Source]:
    """The sections of one task, as `Source.joined` takes them."""
    return (_Replayed(group) for _, group in groupby(excerpts, lambda excerpt: excerpt.section))
