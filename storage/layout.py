"""What the rows of a source or a dataset look like."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

ROLES = ("label", "target", "id", "group", "time")
JOB_ROLES = (*ROLES, "prefer")  # With the one that no dataset stores.
_KEPT = "kept_"  # A column that is only copied to the output has the role kept_0, kept_1 and so on.
# How labels and ids in text are taken. `clean` trims and normalizes labels, takes a text file's `NA` for
# missing and its whole ids for numbers; `na_is_text` keeps that `NA`; `as_typed` is format version 1.
TextRule = Literal["clean", "na_is_text", "as_typed"]

# How a cell of text among the features becomes a number, its code.
#   label  As typed, like a label in a text file: `1.10` is not `1.1`, and `NA` is missing.
#   text   The same, but `NA` is a value.
#   value  Numbers by their value, and more words for missing. Stores of format version 2 have this.
#   exact  Just as it is, spaces and all. `dedup` compares typed columns so.
#   key    As a label, and then made small, since it stands among the numbers.
#   check  A key's second half: the same under another hash. In a typed column it is an `exact check`.
#   date   The days since 1970, or infinity for what is no date.
Coding = Literal["label", "text", "exact", "value", "key", "check", "exact check", "date"]

# What a table's types or first rows show of a feature that may be no plain number: that it may hold text,
# that it is a typed category, that it has no name, or that an import has settled its kind.
Hint = Literal["text", "category", "nameless", "stored"]


def kept_roles(references: Iterable[Any]) -> dict[str, Any]:
    return {f"{_KEPT}{number}": reference for number, reference in enumerate(references)}


def kept_name(reference: object) -> str:
    """What a kept column is called, which may be given as FILE/COLUMN."""
    return str(reference).rpartition("/")[2]


def is_kept(role: str) -> bool:
    return role.startswith(_KEPT)


def is_staged_as_text(role: str) -> bool:
    """Whether a role's cells may be anything, or missing. They are staged as text, which loses nothing."""
    return is_kept(role) or role == "prefer"


@dataclass(frozen=True)
class Layout:
    """The features' number, type and names, and the other columns that come with them."""

    width: int
    dtype: np.dtype[Any]
    feature_names: tuple[str, ...] | None = None  # Only names that the source itself gives.
    image_shape: tuple[int, ...] | None = None  # A row's shape before it was flattened.
    roles: Mapping[str, str] = field(default_factory=dict)  # The roles found → the column's name.
    class_names: tuple[str, ...] | None = None  # Display names of the integer labels 0, 1, 2…
    untyped: bool = False  # The format has only text, so the label "7" may stand for a number.
    untyped_ids: bool = False  # The same of the ids, which may come from another file. It is not stored.
    kept_types: Mapping[str, str] = field(default_factory=dict)  # By role, as Arrow spells them.
    text_rule: TextRule = "clean"
    array_path: str = ""  # The features' path, where they are one array of a container.
    vector_columns: tuple[str, ...] = ()  # The features' columns in a table, where one holds a vector a row.
    features_were_named: bool = False  # Whether the user chose that array or those columns.
    dimensions: tuple[str, ...] | None = None  # The names of that array's axes, the rows' first.
    source_columns: int | None = None  # How many the source had, where options gave positions among them.
    positions: tuple[int, ...] | None = None  # The features' among the source's columns, if not 0, 1, 2…
    # The features that are categories, by index, and the values that they take, where those are known.
    categories: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    categories_by_value: bool = False  # Whether `1.10` is `1.1` there, as in stores of format version 2.
    # The features that are numbers made from text, by index.
    coded: Mapping[int, Literal["date", "key", "check"]] = field(default_factory=dict)
    # The columns that are no features though nobody said so, and why. A dataset may hold some as spares.
    left_out: dict[str, str] = field(default_factory=dict)
    hints: Mapping[int, Hint] | None = None  # For the survey, while a table is open.
    # The same, for columns with an id's name that are no features and have no role.
    unused_ids: tuple[str, ...] = field(default=(), compare=False)
    row_nonzeros: int | None = None  # If the features are sparse: about how many a row has.

    def name(self, index: int) -> str:
        """What the user calls a feature: its name, or else the position that --drop takes."""
        if self.feature_names:
            return self.feature_names[index]
        return str(self.positions[index] if self.positions else index)

    def title(self, index: int) -> str:
        """A feature's name as a message gives it."""
        return repr(self.name(index)) if self.feature_names else self.name(index)

    def without_checks(self) -> "Layout":
        """The layout without the keys' second halves, which stand last, so that each column comes once."""
        coded = {index: kind for index, kind in self.coded.items() if kind != "check"}
        width = self.width - len(self.coded) + len(coded)
        names, positions = self.feature_names, self.positions
        names, positions = names and names[:width], positions and positions[:width]
        return replace(self, width=width, feature_names=names, positions=positions, coded=coded)

    @property
    def kept_names(self) -> list[str]:
        return [name for role, name in self.roles.items() if is_kept(role)]

    @property
    def vector_names(self) -> tuple[str, ...]:
        """What the source calls the features as a whole: the path of an array, or the columns of a vector."""
        return (self.array_path,) if self.array_path else self.vector_columns

    @property
    def is_sparse(self) -> bool:
        return self.row_nonzeros is not None

    @property
    def is_table(self) -> bool:
        """Whether the features are columns that may each have a unit of their own."""
        return self.has_table_names or bool(self.categories) or (self.untyped and self.image_shape is None)

    @property
    def has_table_names(self) -> bool:
        """Whether the features have names, and are a table's columns rather than an array's."""
        return self.feature_names is not None and self.dimensions is None


def widened(layout: Layout, later: Layout) -> Layout:
    """The layout that holds later rows too: in the wider type, and sparse if either is."""
    nonzeros = [one.row_nonzeros for one in (layout, later) if one.row_nonzeros is not None]
    dtype = np.result_type(layout.dtype, later.dtype)
    return replace(layout, dtype=dtype, row_nonzeros=max(nonzeros, default=None))


def query_option(role: str) -> str:
    """The option that names a query's own column of this role."""
    return f"--query-{role}" if role in ("id", "group") else "--truth"
