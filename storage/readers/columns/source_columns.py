"""A source's columns, and how a name or a position finds one."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from urllib.parse import unquote

from tileknn.errors import InputError
from tileknn.storage.layout import Hint
from tileknn.storage.location import Location, redact
from tileknn.storage.schema import name_key
from tileknn.storage.wording import list_some

# What pandas calls a column that had no name, usually an index that it wrote itself.
_NAMELESS = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
NAMELESS = "nameless or a row index"
IN_FOLDER_NAME = "in a folder's name"
TAGS = "a list, but not of numbers"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def as_position(reference: object) -> int | None:
    """The position that a reference to a column spells, if it spells one."""
    text = str(reference).strip()
    return int(text) if re.fullmatch(r"[+-]?[0-9]{1,18}", text) else None


class SourceColumns:
    """A source's columns as its reader reports them, found by name or position."""

    def __init__(
        self,
        source: str,
        count: int,
        names: Sequence[str] | None = None,
        lists: Collection[int] = (),
        non_numeric: Mapping[int, str] | None = None,
        hints: Mapping[int, Hint] | None = None,
        folder_cells: Mapping[str, str] | None = None,
    ) -> None:
        """Describe the columns of `source`. Names past `count` are those of a pandas index, which has no
        position. `lists` hold a list of numbers in each row. `non_numeric` says what each column without
        numbers holds instead. A table gives `hints` for the columns that its types or its first rows do not
        show to be plain numbers. `folder_cells` are further columns, without a position, that have one
        text in every row."""
        self.folder_cells = dict(enumerate((folder_cells or {}).values(), len(names or ())))
        if folder_cells:
            names = [*(names or ()), *folder_cells]
            hints = {**(hints or {}), **dict.fromkeys(self.folder_cells, "text")}
        self.hints = hints
        self.source, self.count, self.lists, self.non_numeric = source, count, lists, non_numeric or {}
        self.names = None if names is None else [name.strip() for name in names]
        # The columns that are no features unless --features names them, and why.
        self.unfit: dict[int, str] = {}
        self.not_imported: Mapping[str, str] = {}  # For a dataset: what its import left out, and why.
        self.are_sparse = self.are_genes = False  # The second: whether they are anndata's `var`.
        self._by_key: dict[str, list[int]] = defaultdict(list)
        for at, name in enumerate(self.names or ()):
            self._by_key[name_key(name)].append(at)
            if at >= count or _NAMELESS.fullmatch(name):
                self.unfit[at] = IN_FOLDER_NAME if at in self.folder_cells else NAMELESS

    def is_row_index(self, at: int) -> bool:
        """Whether a nameless column stands where programs write their index, or is named as they do."""
        is_first = all(self.unfit.get(before) == NAMELESS for before in range(at))
        return at >= self.count or is_first or self.name(at).startswith(("__", "Unnamed: 0"))

    def name(self, at: int) -> str:
        """The name of a column, or else its position as text: what `find` takes for it."""
        if self.names and self.names[at]:
            return self.names[at]
        return str(at - self.count if str(at) in self._by_key else at)

    def title(self, at: int) -> str:
        return repr(self.names[at]) if self.names and self.names[at] else str(at)

    def describe(self) -> str:
        """A sentence for a user who named a column that is not there."""
        if self.names is None:
            return f"Its columns have no names: give a position from 0 to {self.count - 1}, or back from -1."
        return f"Its columns are {list_some(map(self.title, range(len(self.names))))}."

    def import_again(self, **options: str) -> str:
        """For a dataset: the command that makes it anew, with these options too."""
        raise NotImplementedError

    def named(self, name: object, ignored: Collection[int | None] = ()) -> int | None:
        found = [at for at in self._by_key.get(name_key(name), ()) if at not in ignored]
        if len(found) > 1:
            found = [at for at in found if self.name(at) == str(name).strip()] or found
        if len(found) > 1:
            raise InputError(
                f"{self.source}: columns {list_some(map(str, found))} (from 0) are all named {name!r}. "
                "Rename them, or leave all but one out by position with `--drop`."
            )
        return found[0] if found else None

    def position(self, reference: object) -> int | None:
        """The position that `reference` spells, unless it is a column's name: a name wins."""
        return as_position(reference) if self.named(reference) is None else None

    def at(self, position: int) -> int | None:
        return position % self.count if -self.count <= position < self.count else None

    def has(self, reference: object) -> bool:
        return self.find(reference) is not None

    def find(self, reference: object) -> int | None:
        position = self.position(reference)
        return self.named(reference) if position is None else self.at(position)

    def require(self, reference: object, option: str) -> int:
        at = self.find(reference)
        if at is None:
            raise InputError(
                f"{self.source} has no column {redact(str(reference))!r} for `{option}`. {self.describe()}"
            )
        return at


def is_partition(name: str) -> bool:
    return name.find("=") > 0


def folder_cells(file: Location | None, own_names: Sequence[str] | None = ()) -> dict[str, str]:
    """The text of each column that folders such as `region=3/` just above a file give it, outermost first.
    A column of its own wins, and a table without names gets none."""
    found: dict[str, str] = {}
    while file is not None and own_names is not None and is_partition((file := file.parent).name):
        name, value = map(unquote, file.name.split("=", 1))
        if name_key(name) not in map(name_key, [*own_names, *found]):
            found = {name: "" if value == _HIVE_NULL else value} | found
    return found
