"""Spells the options that a message advises for a table's columns, without undoing any that the user gave."""

import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tileknn.marks import as_typed
from tileknn.storage.layout import Layout
from tileknn.storage.schema import ID_WITH_FEW_VALUES, SHARED_ID, Schema, name_key


class FixedStore(NamedTuple):
    """A store whose columns no option can change: a model, or a dataset that is appended to."""

    kind: str
    location: object  # None if it is in memory, as only Python's can be.

    def copy_without(self, dropped: Sequence[str]) -> str:
        """The command that makes another store of its rows and options, without those columns."""
        if self.location is None:
            return f"tileknn.fit(model, `--drop {as_typed(*dropped)}`)"
        command, path = "fit" if self.kind == "model" else "import", str(self.location)
        return shlex.join(["tileknn", command, path, "--drop", shell_list(dropped), "-o", "NEW.zarr"])


def shell_list(names: Iterable[str]) -> str:
    """Join names into one option's value. A name is found without its commas, which would cut it in two."""
    return ",".join(name.replace(",", "") for name in names)


def dropping(schema: Schema, dropped: Sequence[str], categories: Iterable[str] = ()) -> str:
    """The options that leave out the `dropped` columns, and add `categories` to the declared ones."""
    declared, gone = schema.declared_categories, set(map(name_key, dropped))
    kept = [name for name in (*declared, *categories) if name_key(name) not in gone]
    options = [f"`--drop {as_typed(*dropped)}`"] if dropped else []
    if kept and kept != declared:
        options.insert(0, f"`--categorical {as_typed(*kept)}`")
    elif declared and not kept:
        options.append("and no `--categorical`")
    return " ".join(options)


def naming_the_features(schema: Schema, layout: Layout, categories: Sequence[str]) -> str:
    """The options that declare a doubtful column to be a number, which only `--features` can. Naming the
    features turns the guesses off, so the guessed categories and group are spelled out too."""
    features = [name for name in map(layout.name, range(layout.width)) if name not in schema.left_out]
    options = [f"`--features {as_typed(*features)}`"]
    ids = [name for name, one in schema.verdicts.items() if one.reason == ID_WITH_FEW_VALUES]
    if ids or categories:
        options.append(f"`--categorical {as_typed(*schema.declared_categories, *ids, *categories)}`")
    shared = [name for name, reason in schema.left_out.items() if reason == SHARED_ID]
    if shared and schema.purpose == "validate" and layout.roles.keys().isdisjoint(("group", "time")):
        options.append(f"`--group {as_typed(shared[0])}`")
    return f"{' '.join(options)}, and take out of the features what only numbers the rows"
