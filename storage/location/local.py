"""Files and folders on a disk."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from tileknn.errors import is_disk_full
from tileknn.storage.location.entry import FileEntry, Kind
from tileknn.storage.location.systems import change_time, open_to_read, patiently

PARTIAL_SUFFIX = re.compile(r"\.[0-9a-f]{12}\.partial$")  # Of a file that is being written.


@dataclass(frozen=True)
class LocalPath:
    """An absolute path. The methods of `Location` say what these promise."""

    path: str

    def check_writable(self) -> None:
        """Only an attempt shows whether a disk may be written."""

    def kind(self) -> Kind | None:
        if os.path.isdir(self.path):
            return "folder"
        return "file" if os.path.lexists(self.path) else None

    def entry(self) -> FileEntry:
        return _entry(self.path, "")

    def files(self) -> Iterator[FileEntry]:
        return _files(self.path, "")

    def names(self) -> list[str]:
        return patiently(os.listdir, self.path)

    def open(self) -> BinaryIO:
        return open_to_read(self.path)

    def read(self, start: int, stop: int | None) -> bytes:
        with self.open() as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def create(self) -> BinaryIO:
        return open(self.path, "wb")

    def write(self, *buffers: bytes | memoryview) -> None:
        with _replacing(self.path) as partial, open(partial, "wb") as file:
            file.writelines(buffers)

    def write_if(self, content: bytes, stamp: str | None) -> bool:
        assert stamp is None
        try:
            with open(self.path, "xb") as file:
                file.write(content)
        except FileExistsError:
            return False
        except OSError as error:
            if is_disk_full(error):
                with suppress(FileNotFoundError):
                    os.remove(self.path)
            raise
        return True

    def copy_to(self, target: str) -> None:
        with _replacing(target) as partial:
            try:
                os.link(self.path, partial)
            except OSError:
                # In this order, a copy can be called off by removing the source and then the partial file.
                with open(partial, "wb") as copy, self.open() as source:
                    shutil.copyfileobj(source, copy)
                    copy.flush()
                    os.fsync(copy.fileno())

    def remove_file(self) -> None:
        patiently(os.remove, self.path)

    def remove(self) -> None:
        if os.path.isdir(self.path) and not os.path.islink(self.path):
            patiently(shutil.rmtree, self.path)
        else:
            self.remove_file()


@contextmanager
def _replacing(path: str) -> Iterator[str]:
    """The path of a file that takes this one's place when the block ends."""
    partial = f"{path}.{uuid.uuid4().hex[:12]}.partial"
    try:
        yield partial
        patiently(os.replace, partial, path)
    finally:
        with suppress(OSError):
            os.remove(partial)


def _files(path: str, name: str) -> Iterator[FileEntry]:
    if os.path.isdir(path):
        for child in sorted(os.listdir(path)):
            yield from _files(os.path.join(path, child), f"{name}/{child}" if name else child)
    else:
        yield _entry(path, name)


def _entry(path: str, name: str) -> FileEntry:
    status = patiently(os.stat, path)
    return FileEntry(name, status.st_size, str(status.st_mtime_ns), False, status.st_ino, change_time(status))
