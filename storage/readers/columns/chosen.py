"""The columns that were chosen as a source's features and roles, and the layout that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.marks import in_quotes
from tileknn.storage.layout import Coding, Hint, Layout
from tileknn.storage.limits import MAX_FEATURES
from tileknn.storage.readers.columns.source_columns import NAMELESS, SourceColumns


@dataclass(frozen=True)
class ChosenColumns:
    """The positions of the features and of each role, among a source's columns."""

    columns: SourceColumns
    features: Sequence[int]
    roles: dict[str, int]
    role_names: dict[str, str]  # By which a query or a later file finds each role.
    left_out: dict[int, str]  # The columns that the user did not ask to leave out, and why they are.
    source_columns: int | None  # As in `Layout`.
    categories: Mapping[int, tuple[str, ...]]  # By index among `features`, as in `Layout`.
    codings: Mapping[int, Coding]  # The same for all features that are read as text.
    unused_ids: tuple[str, ...] = ()  # As in `Layout`.
    narrowed_from: "ChosenColumns | None" = None  # The full choice, if a survey reads only this part.
    were_named: bool = False  # Whether `--features` chose them.
    other_vector: tuple[str, ...] = ()  # The warning, if their vector is not named as the training rows' was.

    def narrowed(self, codings: Mapping[int, Coding | None]) -> "ChosenColumns":
        """The part of this choice that a survey reads: these features, and the label or target."""
        coded = {index: coding for index, coding in enumerate(codings.values()) if coding is not None}
        return replace(
            self,
            features=[self.features[index] for index in codings],
            roles={role: at for role, at in self.roles.items() if role in ("label", "target")},
            categories=dict.fromkeys(coded, ()),
            codings=coded,
            narrowed_from=self,
        )

    def with_checks(self) -> "ChosenColumns":
        """The same choice, with each key's column read once more at the end, as its check."""
        keys = [self.features[index] for index, coding in self.codings.items() if coding == "key"]
        checks: dict[int, Coding] = {len(self.features) + place: "check" for place in range(len(keys))}
        return (
            replace(self, features=[*self.features, *keys], codings={**self.codings, **checks})
            if keys
            else self
        )

    @property
    def is_whole(self) -> bool:
        """Whether the features are all the columns, in their order."""
        every = range(self.columns.count)
        return self.features == every or (len(self.features) == len(every) and self.features == list(every))

    @property
    def warnings(self) -> tuple[str, ...]:
        columns = self.columns
        nameless = [at for at, reason in self.left_out.items() if reason == NAMELESS]
        return self.other_vector + tuple(
            f"{columns.source}: column {columns.title(at)} is {NAMELESS}, so it is no feature. "
            f"To use it for ids, pass `--id {in_quotes(columns.name(at))}`."
            for at in nameless[:3]
        )

    def layout(self, dtype: np.dtype[Any], like: Layout | None, list_width: int | None = None) -> Layout:
        """The layout of these columns. `list_width` is a row's width, if list columns are among them."""
        if self.narrowed_from is not None:
            return self.narrowed_from.layout(dtype, like, list_width)
        columns = self.columns
        width = len(self.features) if list_width is None else list_width
        if width > MAX_FEATURES and not columns.are_sparse:
            raise InputError(
                f"{columns.source} has {width:,} features, and the limit is {MAX_FEATURES:,}. "
                "Choose some with `--features`."
            )
        if like and width != like.width:
            raise InputError(
                f"{columns.source} has {width:,} features, but the rows that it must match have "
                f"{like.width:,}. Check the path. Without names on both sides, columns are matched by "
                "position: give the others a role (`--label`, `--id`) or leave them out with `--drop`."
            )
        names, is_plain = None, list_width is None
        if columns.names is not None and is_plain:
            names = (like and like.feature_names) or tuple(map(columns.name, self.features))
        vectors = tuple(map(columns.name, self.features)) if columns.names and not is_plain else ()
        return Layout(
            width,
            dtype,
            names,
            roles=self.role_names,
            vector_columns=vectors,
            features_were_named=self.were_named and bool(vectors),
            source_columns=self.source_columns,
            positions=tuple(self.features) if is_plain and names is None and not self.is_whole else None,
            categories=self.categories,
            left_out={columns.name(at): reason for at, reason in sorted(self.left_out.items())},
            categories_by_value=like is not None and like.categories_by_value,
            coded={
                at: one for at, one in self.codings.items() if one == "date" or one == "key" or one == "check"
            },
            hints=self._hints() if is_plain else None,
            unused_ids=self.unused_ids,
        )

    def _hints(self) -> dict[int, Hint] | None:
        if (hints := self.columns.hints) is None:
            return None
        nameless = (at for at, reason in self.columns.unfit.items() if reason == NAMELESS)
        hints = {**hints, **dict.fromkeys(nameless, "nameless")}
        return {index: hints[at] for index, at in enumerate(self.features) if at in hints}
