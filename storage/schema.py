"""A table's schema says what becomes of each column, and why. It is resolved once, for the training rows."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# A key is text of any number of values, which is only ever tested for equality.
Kind = Literal["number", "category", "date", "key", "left out"]

# What the rows are read for. To be imported, they also keep what a query may need. `dedup` leaves nothing
# out unasked, whether it looks for rows that are equal or for near ones. A description asks nothing.
# To validate is to search, with folds that follow a shared id.
Purpose = Literal["search", "validate", "import", "equal", "near", "describe"]


SHARED_ID = "an id that rows share"  # Why a column is left out. Stores keep these words.
ID_WITH_FEW_VALUES = "it is an id with few values"  # Why one is a category, unless `--features` names it.


def name_key(name: object) -> str:
    """A column's name without what people vary by accident: spaces, letter case, Unicode form. Commas go
    too, since a list of names cannot hold them."""
    return "".join(unicodedata.normalize("NFC", str(name)).casefold().replace(",", " ").split())


class Verdict(NamedTuple):
    """What becomes of one column."""

    kind: Kind
    reason: str
    values: tuple[str, ...] = ()  # Of a category, or of a spare: a column that is left out but stored.
    is_doubt: bool = False  # If so, the user is asked, and `kind` is only what is suggested.


DECLARED_CATEGORY = Verdict("category", "named in `--categorical`")


@dataclass(frozen=True)
class Schema:
    """The verdicts on a table's columns, by name or position. A column without one is a number."""

    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    purpose: Purpose = "search"
    matches_gaps: bool = False  # Whether a missing number equals another, and makes no bad row.

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Schema":
        verdicts = {name: Verdict(*one) for name, one in stored["verdicts"].items()}
        verdicts = {name: one._replace(values=tuple(one.values)) for name, one in verdicts.items()}
        return Schema(**{**stored, "verdicts": verdicts})

    @property
    def compares_all(self) -> bool:
        return self.purpose in ("equal", "near")

    @property
    def categories(self) -> dict[str, tuple[str, ...]]:
        """The columns that are read as categories, spares included, with the values that are known."""
        return {
            name: one.values for name, one in self.verdicts.items() if one.kind == "category" or one.values
        }

    @property
    def declared_categories(self) -> list[str]:
        return [name for name, one in self.verdicts.items() if one.reason == DECLARED_CATEGORY.reason]

    @property
    def left_out(self) -> dict[str, str]:
        return {name: one.reason for name, one in self.verdicts.items() if one.kind == "left out"}
