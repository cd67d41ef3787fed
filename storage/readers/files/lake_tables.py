"""Refuses the Parquet files of Delta and Iceberg tables, however they were named. Those tables keep the files
of overwritten and deleted rows, and only a log says which are live."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from tileknn.errors import InputError, RefusedError
from tileknn.storage.location import Location

LAKE_MARKS = frozenset({"_delta_log", "metadata"})  # The folders that may hold a log.
# A partition, or the random prefix that Delta writes in place of one.
_WITHIN_TABLE = re.compile(r".+=.*|[0-9A-Za-z]{2}|_change_data|_delta_log")
_SAVING = "import {module}, pyarrow.dataset; pyarrow.dataset.write_dataset({rows}, 'live', format='parquet')"


def refuse_lake_tables(folders: Iterable[Location]) -> None:
    """Raise if one of these folders is a Delta or Iceberg table, or holds some of its data."""
    folders = list(dict.fromkeys(folders))
    for root in dict.fromkeys(root for folder in folders for root in _possible_roots(folder)):
        if _holds(root / "_delta_log", r"\d{20}\..+"):
            rows = f"deltalake.DeltaTable({str(root)!r}).to_pyarrow_dataset()"
            raise _refusal(root, "a Delta", _SAVING.format(module="deltalake", rows=rows))
    for root in dict.fromkeys(root for folder in folders for root in _above_data(folder)):
        if versions := _holds(root / "metadata", r".+\.metadata\.json(\.gz)?"):
            newest = max(versions, key=lambda name: list(map(int, re.findall(r"\d+", name)[:1])))
            table = f"pyiceberg.table.StaticTable.from_metadata({str(root / 'metadata' / newest)!r})"
            rows = f"{table}.scan().to_arrow_batch_reader()"
            raise _refusal(root, "an Iceberg", _SAVING.format(module="pyiceberg.table", rows=rows))


def _possible_roots(folder: Location) -> Iterator[Location]:
    """The folders at or above this that may hold a Delta log. Remote partitions are too many to ask."""
    for above in (folder, *folder.ancestors()):
        if "=" not in above.name or above.is_local:
            yield above
        if not _WITHIN_TABLE.fullmatch(above.name):
            return


def _above_data(folder: Location) -> Iterator[Location]:
    """The folder that may hold Iceberg's `metadata`: it is above `data`, its partitions and hash prefixes."""
    for above in (folder, *folder.ancestors()):
        if above.name == "data":
            yield above.parent
        if not re.fullmatch(r".+=.*|[01]{4,8}|[\w-]{6}|[0-9a-f]{8}", above.name):
            return


def _holds(folder: Location, pattern: str) -> list[str]:
    with suppress(RefusedError, PermissionError):  # Access may end at the file itself.
        return [name for name in folder.names() if re.fullmatch(pattern, name)]
    return []


def _refusal(root: Location, kind: str, code: str) -> InputError:
    return InputError(
        f"{root} is {kind} table, whose files also hold overwritten and deleted rows. Save its live rows as "
        f'plain Parquet, in the folder live, with: python -c "{code}"'
    )
