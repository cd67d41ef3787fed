"""A table that is a folder of Parquet parts: the names in it, and what it says of itself.

part-00000.parquet ...   the rows, in order
_tileknn.json            the manifest, and each part's digest; readers of Parquet pass over such a name
UNFINISHED.parquet       only while the folder is changed in place; no Parquet, so that every reader stops
"""

import json
import re
from contextlib import suppress
from typing import Any

import xxhash

from tileknn.errors import InputError
from tileknn.storage.location import PARTIAL_SUFFIX, Location
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.wording import list_some

PARTS_RECORD, UNFINISHED = "_tileknn.json", "UNFINISHED.parquet"
PART_NAME = re.compile(r"part-\d{5,}\.parquet")


def part_name(number: int, parts: int) -> str:
    """The name of a part. All have as many digits, so that they sort in the order of the rows."""
    return f"part-{number:0{max(5, len(str(parts - 1)))}}.parquet"


def is_file_of_parts(name: str) -> bool:
    name = PARTIAL_SUFFIX.sub("", name)
    return name in (PARTS_RECORD, UNFINISHED) or PART_NAME.fullmatch(name) is not None


def holds_parts(folder: Location) -> bool:
    """Whether tileknn wrote this folder, whole or not."""
    return (folder / PARTS_RECORD).exists() or (folder / UNFINISHED).exists()


def table_names(folder: Location) -> list[str]:
    """The names in a folder that a reader of Parquet takes for parts of the table."""
    return [name for name in folder.names() if not name.startswith((".", "_"))]


def refuse_incomplete(folder: Location) -> None:
    """Raise if tileknn wrote this folder, and some of its parts are not there."""
    if (folder / UNFINISHED).is_visible():
        raise InputError(f"{folder} is unfinished. If no run is writing it, the same command resumes it.")
    if not (folder / PARTS_RECORD).is_visible():
        return
    try:
        written = dict(json.loads((folder / PARTS_RECORD).read())["parts"])
    except (ValueError, KeyError, TypeError):
        raise not_as_written(folder, f"its {PARTS_RECORD} cannot be read") from None
    if lost := sorted(written.keys() - set(folder.names())):
        raise not_as_written(folder, f"it lacks {list_some(lost)}")


def not_as_written(folder: Location, fault: str) -> InputError:
    return InputError(
        f"{folder} is not as tileknn wrote it: {fault}. Copy or make the folder again, or to read it as it "
        f"is, delete its {PARTS_RECORD}."
    )


def parts_entry(folder: Location) -> dict[str, Any] | None:
    """The manifest as JSON, if the folder holds just the parts that it was written with."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError):
        entry = dict(json.loads((folder / PARTS_RECORD).read()))
        if (names := table_names(folder)) == sorted(entry["parts"]):
            digests = map_ahead(file_digest, (folder / name for name in names), threads=4)
            return entry if dict(zip(names, digests, strict=True)) == entry["parts"] else None
    return None


def file_digest(file: Location) -> str:
    digest = xxhash.xxh3_128()
    with file.open() as stream:
        while content := stream.read(2**22):
            digest.update(content)
    return digest.hexdigest()
