"""Hive's partitions: columns whose values stand in the names of a file's folders, as in `region=3/`."""

from collections.abc import Sequence
from urllib.parse import unquote

from tileknn.storage.location import Location
from tileknn.storage.readers.columns.source_columns import name_key

_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_partition(name: str) -> bool:
    return name.find("=") > 0


def folder_cells(file: Location | None, own_names: Sequence[str] | None = ()) -> dict[str, str]:
    """The text of each column that the folders just above a file give it, outermost first. A column of its
    own wins, and a table without names gets none."""
    found: dict[str, str] = {}
    while file is not None and own_names is not None and is_partition((file := file.parent).name):
        name, value = map(unquote, file.name.split("=", 1))
        if name_key(name) not in map(name_key, [*own_names, *found]):
            found = {name: "" if value == _NULL else value} | found
    return found
