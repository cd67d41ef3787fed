"""What a store says of a file or folder."""

import re
from typing import Literal, NamedTuple

Kind = Literal["file", "folder"]

_DIGEST = re.compile(r'"?([0-9a-f]{32})(-\d+)?"?')


class FileEntry(NamedTuple):
    """One file of a listing."""

    name: str  # Relative to the listed folder, with forward slashes; empty for a lone file.
    size: int
    stamp: str  # Its ETag, or else the time when it was last written. Empty if the server gives neither.
    is_tagged: bool = False  # Whether the stamp is an ETag.
    # On a disk, its inode and change time. These also move with a `chmod`, but no tool can put them back.
    # Windows gives no change time. Beside an ETag, it is the server's time of writing, in whole seconds.
    inode: int = 0
    changed_ns: int = 0

    @property
    def has_digest_tag(self) -> bool:
        """Whether its ETag looks like a digest of the bytes, as S3's does. A row of zeros does not."""
        digest = _DIGEST.fullmatch(self.stamp)
        return self.is_tagged and digest is not None and len(set(digest[1])) > 4
