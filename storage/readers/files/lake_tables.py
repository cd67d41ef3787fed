"""Refuses the Parquet files of Delta and Iceberg tables, however they were named. Those tables keep the files
of overwritten and deleted rows, and only a log says which are live."""

import re
from collections.abc import Iterable
from contextlib import suppress

from tileknn.errors import InputError, RefusedError
from tileknn.storage.location import Location

LAKE_MARKS = frozenset({"_delta_log", "metadata"})  # The folders that may hold a log.
# A partition, or the random prefix that is written in place of one.
_WITHIN_DELTA = r".+=.*|[0-9A-Za-z]{2}|_change_data|_delta_log"
_WITHIN_ICEBERG = r".+=.*|[01]{4,8}|[\w-]{6}|[0-9a-f]{8}"


def refuse_lake_tables(folders: Iterable[Location]) -> None:
    """Raise if one of these folders is a Delta or Iceberg table, or holds some of its data."""
    folders = list(dict.fromkeys(folders))
    for root in _with_parents(folders, _WITHIN_DELTA):
        if "=" in root.name and not root.is_local:  # Remote partitions are too many to ask.
            continue
        if _names_matching(root / "_delta_log", r"\d{20}\..+"):
            rows = f"deltalake.DeltaTable({str(root)!r}).to_pyarrow_dataset()"
            raise _refusal(root, "a Delta", "deltalake", rows)
    for root in (one.parent for one in _with_parents(folders, _WITHIN_ICEBERG) if one.name == "data"):
        if versions := _names_matching(root / "metadata", r".+\.metadata\.json(\.gz)?"):
            newest = max(versions, key=lambda name: list(map(int, re.findall(r"\d+", name)[:1])))
            table = f"pyiceberg.table.StaticTable.from_metadata({str(root / 'metadata' / newest)!r})"
            rows = f"{table}.scan().to_arrow_batch_reader()"
            raise _refusal(root, "an Iceberg", "pyiceberg.table", rows)


def _with_parents(folders: Iterable[Location], within: str) -> list[Location]:
    """These folders, and the parent of each whose name shows that it lies `within` a table, and so on up."""
    found: dict[Location, None] = {}
    for folder in folders:
        for above in (folder, *folder.ancestors()):
            found[above] = None
            if not re.fullmatch(within, above.name):
                break
    return list(found)


def _names_matching(folder: Location, pattern: str) -> list[str]:
    with suppress(RefusedError, PermissionError):  # Access may end at the file itself.
        return [name for name in folder.names() if re.fullmatch(pattern, name)]
    return []


def _refusal(root: Location, kind: str, module: str, rows: str) -> InputError:
    saving = f"pyarrow.dataset.write_dataset({rows}, 'live', format='parquet')"
    return InputError(
        f"{root} is {kind} table, whose files also hold overwritten and deleted rows. Save its live rows as "
        f'plain Parquet, in the folder live, with: python -c "import {module}, pyarrow.dataset; {saving}"'
    )
