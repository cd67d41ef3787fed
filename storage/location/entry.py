"""What a store says of a file or folder."""

from typing import Literal, NamedTuple

Kind = Literal["file", "folder"]


class FileEntry(NamedTuple):
    """One file of a listing."""

    name: str  # Relative to the listed folder, with forward slashes; empty for a lone file.
    size: int
    stamp: str  # Its ETag, or else the time when it was last written. Empty if the server gives neither.
    is_tagged: bool = False  # Whether the stamp is an ETag.
    # On a disk, its inode and change time. These also move with a `chmod`, but no tool can put them back.
    # Windows gives no change time.
    inode: int = 0
    changed_ns: int = 0
