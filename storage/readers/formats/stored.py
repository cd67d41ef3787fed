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
        self.dataset = self._whole = Dataset.from_store(store, self.name)
        if store.manifest.unsettled and self._whole.deleted:
            self.dataset = self._whole = as_erased(self._whole)
        self.rows, stored, imported = len(self.dataset), self.dataset.layout, store.settings
        columns = _StoredColumns(self.name, stored, store)
        if not stored.features_were_named:
            self.warnings = check_vector(
                self.name, stored.vector_names, request.like, is_column=not stored.array_path
            )
        has_none_to_spare = request.like is not None and request.like.width == stored.width
        self._stored_roles, others = {role: role for role in stored.roles if not is_kept(role)}, {}
        self.dataset = _with_kept(self._whole, columns, request)
        for role, name in request.roles.items():
            if is_kept(role):
                continue
            is_feature, optional = columns.named(name) is not None, role in request.optional
            if not is_feature and (held := _stored_role(role, name, optional, stored, imported)):
                self._stored_roles[role] = held
            elif not (optional and has_none_to_spare):
                others[role] = name
        # What the import did is not done a second time.
        features = None if list(request.features or ()) == imported.get("features") else request.features
        absent = set(map(name_key, stored.left_out)) - set(map(name_key, map(stored.name, stored.categories)))
        absent |= set(map(name_key, imported.get("drop") or ()))
        drop = tuple(name for name in request.drop if name_key(name) not in absent)
        expects_ids = request.expects_ids and "id" not in self._stored_roles
        request = _with_stored_schema(
            replace(request, roles=others, features=features, drop=drop, expects_ids=expects_ids),
            stored,
            imported,
        )
        self._request, self._chosen = request, resolve_columns(columns, request)
        layout, whole = self._chosen.layout(stored.dtype, request.like), self._chosen.is_whole
        self._texts = hashed_texts(chain.from_iterable(stored.categories.values()))
        places = (self._chosen.whole or self._chosen).features
        inherited = _renumbered(stored.categories, places)
        # Where the rows to match have numbers, a category's words are bad rows.
        self._not_categories = [
            index for index in inherited if request.like and index not in layout.categories
        ]
        categories = dict(layout.categories)
        if request.like is None:
            named = {index: values for index, values in categories.items() if index not in inherited}
            categories = dict(sorted((inherited | named).items()))
        used = {stored.name(at) for at in (*places, *self._chosen.roles.values())} if stored.left_out else ()
        has_new_outcome = stored.is_table and not layout.roles.keys().isdisjoint(("label", "target"))
        was_chosen = imported.get("features") or imported.get("categorical")
        self.layout = replace(
            stored,
            width=layout.width,
            feature_names=layout.feature_names,
            source_columns=stored.source_columns or layout.source_columns,
            image_shape=stored.image_shape if whole else None,
            positions=stored.positions
            if whole or layout.feature_names
            else tuple(int(stored.name(at)) for at in places),
            categories=categories,
            left_out={name: why for name, why in stored.left_out.items() if name not in used}
            | layout.left_out,
            coded=_renumbered(stored.coded, places),
            # Another label or target may have a copy among the features.
            hints=dict.fromkeys(range(layout.width), "stored")
            if has_new_outcome and not was_chosen
            else None,
            roles={**{role: stored.roles[held] for role, held in self._stored_roles.items()}, **layout.roles}
            | {role: name for role, name in self.dataset.layout.roles.items() if is_kept(role)},
            kept_types=self.dataset.layout.kept_types,
        )
        self.in_place = (
            self.dataset.features if whole and not layout.roles and not self._not_categories else None
        )
        moved = {role: held for role, held in self._stored_roles.items() if role != held}
        if moved.get("prefer", "label") != "label":  # Any other column serves as it is stored.
            preferred = self._whole.columns[moved.pop("prefer")]
            self.dataset = replace(self.dataset, columns={**self.dataset.columns, "prefer": preferred})
        self.as_it_is = self.in_place is not None and not moved
        if request.like is None and categories != stored.categories:
            self.as_it_is = False

    def batches(self, *, with_features: bool = True) -> Iterator[Batch]:
        return self.batches_between(0, len(self.dataset), with_features=with_features)

    def batches_between(self, first: int, last: int, *, with_features: bool = True) -> Iterator[Batch]:
        dataset, chosen = self.dataset, self._chosen
        step = min(dataset.features.chunk_rows, 2**16)
        for start, stop in ranges_to_read(dataset.features, first, last, step):
            held = {
                role: role_values(self._whole, one, start, stop) for role, one in self._stored_roles.items()
            }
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
        """Flag the faults of stored columns that now serve as roles, or as numbers in place of words."""
        screen = Screen(self._request)

        def locate(at: int | str, row: int) -> str:
            layout = self._whole.layout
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
                if role == "label" and self._whole.layout.untyped:
                    texts = screen.without_markers(texts, place)
                checked = screen.check_role(role, texts, None, place)
                batch.columns[role] = np.where(good, checked, gap_of(checked.dtype))
        for index in self._not_categories if self._request.surveyed is None else ():
            assert batch.features is not None
            words = np.isin(dense(batch.features.take([index], axis=1))[:, 0], list(self._texts))
            screen.flag(words & good, NOT_A_NUMBER, partial(locate, self._chosen.features[index]))
        return screen.finish(batch)


def _with_kept(dataset: Dataset, features: SourceColumns, request: Request) -> Dataset:
    """The dataset with the kept columns that are asked for. Any of its columns can be one, where it lies."""
    layout, longest = dataset.layout, dataset.longest_text
    roles = {role: name for role, name in layout.roles.items() if not is_kept(role)}
    columns, types = (
        {role: rows for role, rows in dataset.columns.items() if not is_kept(role)},
        dict[str, str](),
    )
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


def _with_stored_schema(request: Request, stored: Layout, imported: Mapping[str, Any]) -> Request:
    """Have the request leave out a dataset's spare columns, unless they are asked for."""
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
