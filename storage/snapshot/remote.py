"""The digest of files on a server. It never rests on an ETag alone: some servers give every file the same
one, and others give a new one to the same bytes."""

from collections.abc import Sequence

import xxhash

from tileknn.storage.location import FileEntry, Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.store.manifest import digest_of

LARGEST_READ = 2**25  # Up to this cost, an input is always known by all its bytes.
_SAMPLES, _SAMPLE_BYTES = 3, 2**16


def remote_digest(location: Location, entries: Sequence[FileEntry], *, is_small: bool) -> str:
    """The digest of a file or a Zarr store. Where each ETag is an MD5, release 0.2.0 gave the same."""

    def tag_of(entry: FileEntry) -> str:
        return (location / entry.name if entry.name else location).content_tag(entry)

    is_object = not location.is_web and not entries[0].name
    if is_object and not is_small and entries[0].has_digest_tag:
        return digest_of([entries[0].size, entries[0].stamp, _sample(location, entries[0].size)])
    if is_small or is_object:
        tags = list(map_ahead(tag_of, entries, threads=8) if entries[1:] else map(tag_of, entries))
    elif not location.is_web and _has_content_tags(location, entries):
        tags = [entry.stamp for entry in entries]
    else:  # It is too large to read twice, and stamps tell two inputs apart only together with their URLs.
        return digest_of([str(location), entries])
    files = [(entry.name, entry.size, tag) for entry, tag in zip(entries, tags, strict=True)]
    return digest_of([str(location) if location.is_web else None, files])


def _sample(file: Location, size: int) -> str:
    """A digest of the start, the middle and the end of a file."""
    starts = (max(0, size - _SAMPLE_BYTES) * step // (_SAMPLES - 1) for step in range(_SAMPLES))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read(start, start + _SAMPLE_BYTES) for start in starts))


def _has_content_tags(store: Location, entries: Sequence[FileEntry]) -> bool:
    """Whether a store's ETags follow its bytes: all look like digests, none is shared by files of two sizes,
    and that of the smallest file is found to be its MD5."""
    if not all(entry.has_digest_tag for entry in entries):
        return False
    if len({entry.stamp for entry in entries}) != len({(entry.stamp, entry.size) for entry in entries}):
        return False
    smallest = min(entries, key=lambda entry: entry.size or LARGEST_READ)
    return (store / smallest.name).content_tag(smallest) == smallest.stamp
