"""Our own dataset or model as a source, for when its columns are picked anew or it joins others."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.marks import as_typed
from tileknn.storage.layout import ROLES, Layout, is_kept
from tileknn.storage.readers.arrays.axes import CELLS_BY_GENES
from tileknn.storage.readers.bad_rows import MISSING, NOT_A_NUMBER, Screen
from tileknn.storage.readers.columns.categories import category_text, hashed_texts
from tileknn.storage.readers.columns.matching import check_vector
from tileknn.storage.readers.columns.selection import resolve_columns
from tileknn.storage.readers.columns.source_columns import IN_FOLDER_NAME, SourceColumns, as_position
from tileknn.storage.readers.columns.stored_text import feature_text, role_text, role_values
from tileknn.storage.readers.source import BadRow, Batch, Request, Source
from tileknn.storage.rows import Array
from tileknn.storage.schema import DECLARED_CATEGORY, Verdict, name_key
from tileknn.storage.sparse_matrix import dense
from tileknn.storage.sparse_rows import ranges_to_read
from tileknn.storage.store.dataset import DELETED, DELETED_TEXT, Dataset
from tileknn.storage.store.deletion import as_erased
from tileknn.storage.store.group import Store
from tileknn.storage.store.import_command import import_command
from tileknn.storage.store.result_columns import gap_of
from tileknn.storage.wording import list_some


class _StoredColumns(SourceColumns):
    """A dataset's features."""

    def __init__(self, source: str, layout: Layout, store: Store) -> None:
        super().__init__(source, layout.width, layout.feature_names)
        imported, self._store = store.settings, store
        self.unfit, self._roles = {}, layout.roles  # The import chose them all as features.
        self.not_imported, self._kept = layout.left_out, layout.kept_names
        self.are_sparse, self.are_genes = layout.is_sparse, layout.dimensions == CELLS_BY_GENES
        self._were_moved = (
            (layout.feature_names and not all(map(is_kept, layout.roles)))
            or set(layout.left_out.values()) - {IN_FOLDER_NAME}
            or any(imported.get(option) for option in ("features", "drop"))
            or any(as_position(imported.get(role)) is not None for role in ROLES)
        )

    def at(self, position: int) -> int | None:
        if self._were_moved:  # The same position would mean one column here, and another in a query file.
            raise InputError(
                f"The import of {self.source} took columns out, so the position {position} is ambiguous. "
                f"Give a name, or give this option to: {self.import_again()}"
            )
        return super().at(position)

    def require(self, reference: object, option: str) -> int:
        lost = [name for name in self.not_imported if name_key(name) == name_key(reference)]
        if not lost or self.has(reference) or option[2:] not in (*ROLES, "features"):
            return super().require(reference, option)
        used = (name for name in map(self.name, range(self.count)) if name not in self.not_imported)
        again = self.import_again(**{option[2:]: (*used, lost[0]) if option == "--features" else lost[0]})
        raise InputError(
            f"{self.source} has no column {lost[0]!r} for `{option}`: it was left out, as "
            f"{self.not_imported[lost[0]]}. To keep it: {again}"
        )

    def import_again(self, **options: str | tuple[str, ...]) -> str:
        return import_command(self._store, **options)

    def describe(self) -> str:
        options = {role: [name] for role, name in self._roles.items() if not is_kept(role)} | {
            "keep": self._kept
        }
        held = ", ".join(f"`--{role} {as_typed(*names)}`" for role, names in options.items() if names)
        left_out = list_some(f"{name!r} ({reason})" for name, reason in self.not_imported.items())
        held = held or "no `--label`, `--target`, `--id` or `--group`"
        left_out = left_out and f" The import left out {left_out}."
        return f"{super().describe()} It was imported with {held}.{left_out}"


class StoredSource(Source):
    """The rows of a dataset or a model. `as_it_is` says that the request changes nothing about them."""

    def __init__(self, store: Store, request: Request) -> None:
        self.name = str(store.location or f"the {store.kind}")
        if store.kind not in ("dataset", "model"):
            raise InputError(
                f"{self.name} is the result of {store.kind}, not a dataset or a model. Check the path."
            )
        self.dataset = self._original = Dataset.from_store(store, self.name)
        if store.manifest.unsettled and self._original.deleted:
            self.dataset = self._original = as_erased(self._original)
        self.rows, stored, imported = len(self.dataset), self.dataset.layout, store.settings
        columns = _StoredColumns(self.name, stored, store)
        if not stored.features_were_named:
            self.warnings = check_vector(
                self.name, stored.vector_names, request.like, is_column=not stored.array_path
            )
        self.dataset = _with_kept(self._original, columns, request)
        self._stored_roles, others = _split_roles(columns, request, stored, imported)
        request = _beyond_the_import(request, stored, imported)
        expects_ids = request.expects_ids and "id" not in self._stored_roles
        request = replace(request, roles=others, expects_ids=expects_ids)
        self._request, self._chosen = request, resolve_columns(columns, request)
        self._texts = hashed_texts(chain.from_iterable(stored.categories.values()))
        # Where the rows to match have numbers, a category's words are bad rows.
        self._not_categories = [
            index
            for index in _renumbered(stored.categories, (self._chosen.narrowed_from or self._chosen).features)
            if request.like and index not in request.like.categories
        ]
        self.layout = self._chosen_layout(stored, imported)
        if self._chosen.is_whole and not self._chosen.role_names and not self._not_categories:
            self.in_place = self.dataset.features
        moved = {role: held for role, held in self._stored_roles.items() if role != held}
        if moved.get("prefer", "label") != "label":  # Any other column serves as it is stored.
            preferred = self._original.columns[moved.pop("prefer")]
            self.dataset = replace(self.dataset, columns={**self.dataset.columns, "prefer": preferred})
        has_new_categories = request.like is None and self.layout.categories != stored.categories
        self.as_it_is = self.in_place is not None and not moved and not has_new_categories

    def _chosen_layout(self, stored: Layout, imported: Mapping[str, Any]) -> Layout:
        """The stored layout, narrowed to the chosen features and given the chosen roles."""
        chosen, like = self._chosen, self._request.like
        layout, places = chosen.layout(stored.dtype, like), (chosen.narrowed_from or chosen).features
        categories = dict(layout.categories)
        if like is None:
            categories = dict(sorted((categories | _renumbered(stored.categories, places)).items()))
        positions = stored.positions
        if not (chosen.is_whole or layout.feature_names):
            positions = tuple(int(stored.name(at)) for at in places)
        used = {stored.name(at) for at in (*places, *chosen.roles.values())} if stored.left_out else ()
        left_out = {name: why for name, why in stored.left_out.items() if name not in used}
        # Another label or target may have a copy among the features, which the survey must look for.
        has_new_outcome = stored.is_table and not layout.roles.keys().isdisjoint(("label", "target"))
        needs_survey = has_new_outcome and not (imported.get("features") or imported.get("categorical"))
        roles = {role: stored.roles[held] for role, held in self._stored_roles.items()}
        kept = {role: name for role, name in self.dataset.layout.roles.items() if is_kept(role)}
        return replace(
            stored,
            width=layout.width,
            feature_names=layout.feature_names,
            source_columns=stored.source_columns or layout.source_columns,
            image_shape=stored.image_shape if chosen.is_whole else None,
            positions=positions,
            categories=categories,
            left_out=left_out | layout.left_out,
            coded=_renumbered(stored.coded, places),
            hints=dict.fromkeys(range(layout.width), "stored") if needs_survey else None,
            roles={**roles, **layout.roles, **kept},
            kept_types=self.dataset.layout.kept_types,
        )

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        return self.batches_between(0, len(self.dataset), with_features=with_features)

    def batches_between(self, first: int, last: int, *, with_features: bool = True) -> Iterator[Batch]:
        dataset, chosen = self.dataset, self._chosen
        step = min(dataset.features.chunk_rows, 2**16)
        for start, stop in ranges_to_read(dataset.features, first, last, step):
            stored = self._stored_roles.items()
            held = {role: role_values(self._original, one, start, stop) for role, one in stored}
            kept = {role: rows.read(start, stop) for role, rows in dataset.columns.items() if is_kept(role)}
            batch = Batch(None, held | kept)
            if with_features:
                values = dataset.features.read(start, stop)
                batch.features = values.take(chosen.features, axis=1) if self.in_place is None else values
                batch.columns |= {
                    role: self._as_role(dense(values.take([at], axis=1))[:, 0], at)
                    for role, at in chosen.roles.items()
                }
                batch.texts = self._texts
            if "status" in dataset.columns:
                codes = dataset.columns["status"].read(start, stop)
                batch.bad_rows = [
                    BadRow(
                        row,
                        DELETED_TEXT if codes[row] == DELETED else dataset.statuses[codes[row]],
                        f"{self.name}, row {start + row}",
                    )
                    for row in np.flatnonzero(codes).tolist()
                ]
            yield self._with_numeric_target(self._screened(batch, start))

    def _with_numeric_target(self, batch: Batch) -> Batch:
        if "target" in batch.columns:
            try:
                batch.columns["target"] = batch.columns["target"].astype(np.float64)
            except ValueError as error:
                raise InputError(
                    f"`--target` needs numbers, but {self.name} has text there ({error})."
                ) from None
        return batch

    def _as_role(self, values: Array, at: int) -> Array:
        if at not in self.dataset.layout.categories:
            return values
        return np.array([category_text(code, self._texts) for code in values.tolist()], object)

    def _screened(self, batch: Batch, start: int) -> Batch:
        """Flag the bad rows that show only now: where a column takes on a role, or words must be numbers."""
        screen = Screen(self._request)

        def locate(at: int | str, row: int) -> str:
            layout = self._original.layout
            column = layout.title(at) if isinstance(at, int) else repr(layout.roles[at])
            return f"{self.name}, row {start + row}, column {column}"

        good = np.ones(batch.rows, bool)
        good[[bad.position for bad in batch.bad_rows]] = False
        for role, at in self._chosen.roles.items():
            values = batch.columns[role]
            if self._request.requires(role):
                lacking = values == "" if values.dtype == object else np.isnan(values)
                screen.flag(lacking & good, MISSING, partial(locate, at))
        for role, held in self._stored_roles.items():
            # Text that takes on a role is checked as it would be in a file. A bad row may hold anything.
            if held not in (role, "label") and batch.columns[role].dtype == object:
                texts, place = np.where(good, batch.columns[role], "0"), partial(locate, held)
                if role == "label" and self._original.layout.untyped:
                    texts = screen.without_markers(texts, place)
                checked = screen.check_role(role, texts, None, place)
                batch.columns[role] = np.where(good, checked, gap_of(checked.dtype))
        for index in self._not_categories if self._request.surveyed is None else ():
            assert batch.features is not None
            words = np.isin(dense(batch.features.take([index], axis=1))[:, 0], list(self._texts))
            screen.flag(words & good, NOT_A_NUMBER, partial(locate, self._chosen.features[index]))
        return screen.finish(batch)


def _with_kept(dataset: Dataset, features: SourceColumns, request: Request) -> Dataset:
    """The dataset with just the kept columns that are asked for. A feature or a role's column can be one too,
    and is then read in place as text."""
    layout, longest = dataset.layout, dataset.longest_text
    roles = {role: name for role, name in layout.roles.items() if not is_kept(role)}
    columns = {role: rows for role, rows in dataset.columns.items() if not is_kept(role)}
    types: dict[str, str] = {}
    # A kept column has the text as it was typed, so it goes before a feature of its name.
    by_name = {
        name_key(name): role for role, name in sorted(layout.roles.items(), key=lambda one: is_kept(one[0]))
    }
    for role, reference in request.roles.items():
        if not is_kept(role):
            continue
        held = by_name.get(name_key(reference))
        if held is None and not features.has(reference) and name_key(reference) in roles:
            held = name_key(reference)
        if held is None:
            at = features.require(reference, request.option(role))
            roles[role], columns[role] = layout.name(at), feature_text(dataset, at)
            longest = max(longest, *(len(value.encode()) for value in layout.categories.get(at, ())), 0)
        else:
            roles[role], columns[role] = layout.roles[held], role_text(dataset, held)
            types |= {role: layout.kept_types[held]} if held in layout.kept_types else {}
    layout = replace(layout, roles=roles, kept_types=types)
    return replace(dataset, layout=layout, columns=columns, longest_text=longest)


def _renumbered(facts: Mapping[int, Any], places: Iterable[int]) -> dict[int, Any]:
    return {index: facts[at] for index, at in enumerate(places) if at in facts} if facts else {}


def _split_roles(
    features: SourceColumns, request: Request, stored: Layout, imported: Mapping[str, Any]
) -> tuple[dict[str, str], dict[str, Any]]:
    """The roles that stored columns fill, each with the role that it was stored under; and those that must
    be looked for among the features. Kept columns are in neither."""
    has_none_to_spare = request.like is not None and request.like.width == stored.width
    held_roles, others = {role: role for role in stored.roles if not is_kept(role)}, {}
    for role, name in request.roles.items():
        if is_kept(role):
            continue
        is_feature, optional = features.named(name) is not None, role in request.optional
        if not is_feature and (held := _stored_role(role, name, optional, stored, imported)):
            held_roles[role] = held
        elif not (optional and has_none_to_spare):
            others[role] = name
    return held_roles, others


def _beyond_the_import(request: Request, stored: Layout, imported: Mapping[str, Any]) -> Request:
    """The request without what the import has done already. It leaves out the dataset's spare columns,
    unless they are asked for."""
    features = None if list(request.features or ()) == imported.get("features") else request.features
    absent = set(map(name_key, stored.left_out)) - set(map(name_key, map(stored.name, stored.categories)))
    absent |= set(map(name_key, imported.get("drop") or ()))
    drop = tuple(name for name in request.drop if name_key(name) not in absent)
    request = replace(request, features=features, drop=drop)
    if (schema := request.schema) is None:
        return request
    done = imported.get("categorical") or ()
    verdicts = {
        name: one for name, one in schema.verdicts.items() if one != DECLARED_CATEGORY or name not in done
    }
    asked = {name_key(name) for name in (*verdicts, *request.drop)}
    spares = {
        name: Verdict("left out", stored.left_out[name])
        for name in map(stored.name, stored.categories)
        if name in stored.left_out and name_key(name) not in asked
    }
    return replace(request, schema=replace(schema, verdicts=spares | verdicts))


def _stored_role(
    role: str, name: object, optional: bool, stored: Layout, imported: Mapping[str, Any]
) -> str | None:
    """The role under which the import stored the column that `name` means."""
    if role in stored.roles:
        spellings = (stored.roles[role], imported.get(role), role, f"{role}s")
        if optional or name_key(name) in map(name_key, spellings):
            return role
    return next((other for other, held in stored.roles.items() if name_key(held) == name_key(name)), None)
