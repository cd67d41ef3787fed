"""What is known of large inputs without reading them again, saved in the user's cache.

As in git's index, a file's digest holds while its path, inode, size and times stay the same. The cache only
saves time: where it is lost or cannot be written, the files are read again.
"""

import functools
import json
import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from tileknn.storage.location import Location
from tileknn.storage.store.manifest import digest_of

_LIFE_SECONDS = 90 * 24 * 3600


def _file(key: Any) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "tileknn", "digests", f"{digest_of(key)}.json")


def recall_note(key: Any) -> Any:
    """What was noted under this key; None if nothing was."""
    with suppress(OSError, ValueError):
        return json.loads(_file(key).read_bytes())
    return None


def keep_note(key: Any, value: Any) -> None:
    if (file := _file(key)).is_absolute():  # It is not, where there is no home.
        with suppress(OSError):
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            Location.of(file).write(json.dumps(value).encode())


def _folder(location: Location) -> str:
    """The folder as it prints: a URL's signature changes from job to job."""
    return str(location.parent)


class DigestIndex:
    """The remembered digests: one note of them for each folder of inputs."""

    def __init__(self) -> None:
        self._entries = functools.cache(lambda folder: recall_note(folder) or {})
        self._new: dict[str, dict[str, list[str]]] = defaultdict(dict)

    def get(self, location: Location, stamps: str) -> str | None:
        known = self._entries(_folder(location)).get(location.name)
        return known[1] if known and known[0] == stamps else None

    def put(self, location: Location, stamps: str, digest: str) -> None:
        self._new[_folder(location)][location.name] = [stamps, digest]

    def save(self) -> None:
        """Write the new digests, and forget files that are gone and notes that are old."""
        with suppress(OSError):
            for folder, new in self._new.items():
                known = self._entries(folder)
                if Location(folder).is_local:
                    known = {name: known[name] for name in os.listdir(folder) if name in known}
                keep_note(folder, known | new)
            for file in _file("").parent.iterdir() if self._new else ():
                if file.stat().st_mtime < time.time() - _LIFE_SECONDS:
                    file.unlink()
