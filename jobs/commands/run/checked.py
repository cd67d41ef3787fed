"""Which files of an inbox were found done, so that later runs need not read them or their outputs.

A mark is a digest of the stamps of an input and of all that was written for it. On a disk those include the
inode and the change time, which no write escapes. Marks only save time: without them the files are read.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tileknn.storage.location import FileEntry, Location
from tileknn.storage.store.manifest import digest_of


def input_stamps(locations: Iterable[Location]) -> str | None:
    """Digest the files' stamps. None if a change could leave them the same: without a change time, or
    within one tick of its clock."""
    now, listed = time.time(), _listed(locations)
    for entry in (entry for entries in listed.values() for entry in entries):
        tick = 0.02 if entry.changed_ns % 10**9 else 2.0
        if not entry.changed_ns or abs(now - entry.changed_ns / 1e9) <= tick:
            return None
    return digest_of(listed) if all(listed.values()) else None


def mark_of(inputs: str | None, outputs: Iterable[Location]) -> str | None:
    """Digest `inputs`, from `input_stamps`, with the outputs' stamps. None if any stamp is lacking."""
    if inputs is None:
        return None
    listed = _listed(outputs)
    has_stamps = all(entry.stamp for entries in listed.values() for entry in entries)
    return digest_of([inputs, listed]) if has_stamps else None


def _listed(locations: Iterable[Location]) -> dict[str, list[FileEntry]]:
    listed: dict[str, list[FileEntry]] = {}
    for location in locations:
        listed[str(location)] = []
        with suppress(FileNotFoundError, NotADirectoryError):
            listed[str(location)] = list(location.files())
    return listed


def read_marks(path: Path) -> set[str]:
    with suppress(OSError, ValueError):
        return set(path.read_text("ascii").split())
    return set()


def write_marks(path: Path, marks: set[str]) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        Location.of(path).write("".join(f"{mark}\n" for mark in sorted(marks)).encode())
