"""Which of a source's columns are the features, and which have a role.

A reader describes its columns as `SourceColumns`, and reads the positions that `resolve_columns` chooses.
The rules are the same for every format, and nothing here reads a file.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import numpy as np

from tileknn.errors import InputError
from tileknn.marks import in_quotes
from tileknn.storage.layout import Coding, Hint, Layout, is_kept
from tileknn.storage.limits import MAX_FEATURES
from tileknn.storage.readers.columns.names import is_named_like_id
from tileknn.storage.readers.columns.source_columns import NAMELESS, SourceColumns, as_position
from tileknn.storage.readers.columns.verdicts import ID
from tileknn.storage.readers.source import Request
from tileknn.storage.schema import SHARED_ID, Schema, name_key
from tileknn.storage.wording import list_some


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
    whole: "ChosenColumns | None" = None  # The choice of which this is the part that a survey reads.
    were_named: bool = False  # Whether `--features` chose them.
    other_vector: tuple[str, ...] = ()  # The warning, if their vector is not named as the training rows' was.

    def narrowed(self, codings: Mapping[int, Coding | None]) -> "ChosenColumns":
        coded = {index: coding for index, coding in enumerate(codings.values()) if coding is not None}
        return replace(
            self,
            features=[self.features[index] for index in codings],
            roles={role: at for role, at in self.roles.items() if role in ("label", "target")},
            categories=dict.fromkeys(coded, ()),
            codings=coded,
            whole=self,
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
        if self.whole is not None:
            return self.whole.layout(dtype, like, list_width)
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
            coded={index: one for index, one in self.codings.items() if one == "date" or one == "key"},
            hints=self._hints() if is_plain else None,
            unused_ids=self.unused_ids,
        )

    def _hints(self) -> dict[int, Hint] | None:
        if (hints := self.columns.hints) is None:
            return None
        nameless = (at for at, reason in self.columns.unfit.items() if reason == NAMELESS)
        hints = {**hints, **dict.fromkeys(nameless, "nameless")}
        return {index: hints[at] for index, at in enumerate(self.features) if at in hints}


def resolve_columns(columns: SourceColumns, request: Request) -> ChosenColumns:
    """Decide what each column is for: by the schema, or in a query or a later file by `request.like`."""
    like, schema = request.like, request.schema or Schema()
    _check_few_enough_to_list(columns, request)
    roles, guessed = _find_roles(columns, request)
    if like is None:
        _check_references(columns, request)
        unasked = {
            name: why for name, why in schema.left_out.items() if why == SHARED_ID or not request.features
        }
        left_out = {columns.require(name, "--drop"): reason for name, reason in unasked.items()}
        unused = [name for name in unasked if name not in schema.categories]
    else:
        left_out, spares = {}, set(map(like.name, like.categories))
        unused = [name for name, why in like.left_out.items() if why != NAMELESS and name not in spares]
    request = replace(request, drop=(*request.drop, *unused))
    trained = like.feature_names if like and columns.names is not None else None
    # A table with a list column and no training name has its features in the list.
    if trained and (not columns.lists or any(map(columns.has, trained))):
        features = _match_names(columns, trained, request)
    elif vector := _trained_vector(columns, like):
        features = vector
    elif listed := _listed_columns(columns, request, roles, guessed):
        features, guessed = listed
    else:
        unfit = _unfit_columns(columns, request)
        remaining = partial(_remaining_columns, columns, request, guessed=guessed, unfit=unfit)
        # A column that `--keep` copies is a feature too, unless a query has it to spare.
        not_kept = {role: at for role, at in roles.items() if not is_kept(role)}
        features, guessed = remaining(not_kept)
        if like and not_kept != roles and len(features) != like.width:
            features, guessed = remaining(roles)
        features, ids = _one_list(columns, features, roles, request)
        dropped = set(map(columns.find, request.drop)) if unfit else set()
        left_out |= {at: reason for at, reason in unfit.items() if at not in dropped} | dict.fromkeys(ids, ID)
    has_vector = columns.names is not None and any(at in features for at in columns.lists)
    other_vector = check_vector(columns.source, [*map(columns.name, features)] if has_vector else [], like)
    # An optional role that falls on a feature is one that this query lacks. Only an id can be both.
    roles = {
        role: at
        for role, at in roles.items()
        if role == "id" or role not in request.optional or at not in features
    }
    certain = {at for role, at in roles.items() if not is_kept(role)}
    for role, position in guessed.items():
        at = columns.at(position)
        if at is not None and at not in certain and at not in features:
            roles[role] = at
    _check_choice(columns, features, roles, request)
    if request.expects_ids and "id" not in roles:
        _check_ids_are_absent(columns, request, {*features, *roles.values()})
    used = {at for role, at in roles.items() if not is_kept(role)}
    left_out = {at: reason for at, reason in left_out.items() if at not in used}
    names = {
        role: columns.name(at) if columns.names else str(request.roles[role]) for role, at in roles.items()
    }
    references = (*request.roles.values(), *(request.features or ()), *request.drop)
    by_position = not like and any(columns.position(one) is not None for one in references)
    count = columns.count if by_position else like.source_columns if like else None
    chosen = ChosenColumns(
        columns, features, roles, names, left_out, count, *_read_as_text(columns, request, features)
    )
    if like is None and columns.hints is not None and schema.purpose in ("validate", "import"):
        taken = {*features, *used, *columns.lists, *map(columns.find, request.drop)}
        unused_ids = (columns.name(at) for at in range(columns.count) if at not in taken)
        chosen = replace(chosen, unused_ids=tuple(filter(is_named_like_id, unused_ids)))
    chosen = replace(chosen, were_named=bool(request.features), other_vector=other_vector)
    return chosen if request.surveyed is None else chosen.narrowed(request.surveyed)


def _trained_vector(columns: SourceColumns, like: Layout | None) -> list[int]:
    """The columns that are named as the training rows' vector was, if all are there."""
    found = [columns.named(name) for name in like.vector_names] if like and columns.lists else []
    present = [at for at in found if at is not None]
    return present if present == found and any(at in columns.lists for at in present) else []


def check_vector(
    source: str, names: Sequence[str], like: Layout | None, *, is_column: bool = True
) -> tuple[str, ...]:
    """Compare what a source calls its vector with what the rows to match do. Another name gives a warning,
    or an error where the user chose the column: another embedding may well have the same length."""
    trained = like.vector_names if like and names else ()
    if not like or not trained or list(map(name_key, names)) == list(map(name_key, trained)):
        return ()
    fault = (
        f"{source} has {list_some(map(repr, names))}, but the rows that it must match were read from "
        f"{list_some(map(repr, trained))}."
    )
    if is_column and like.vector_columns and like.features_were_named:
        raise InputError(f"{fault} If they mean the same, rename the column.")
    return (f"{fault} They are taken to mean the same.",)


def _unfit_columns(columns: SourceColumns, request: Request) -> dict[int, str]:
    """The row indexes, tags, and the columns in folders' names, which often say only when rows were saved."""
    if request.like is not None or request.schema is None:
        return columns.unfit
    compares_all = request.schema.purpose == "equal" or (request.schema.compares_all and not columns.lists)
    categories = set(map(name_key, request.schema.categories))

    def stays_out(at: int) -> bool:
        if columns.unfit[at] != NAMELESS:
            return not compares_all and name_key(columns.name(at)) not in categories
        return columns.is_row_index(at) or bool(columns.lists)  # Any other nameless column is a doubt.

    return {at: reason for at, reason in columns.unfit.items() if stays_out(at)}


def _read_as_text(
    columns: SourceColumns, request: Request, features: Sequence[int]
) -> tuple[dict[int, tuple[str, ...]], dict[int, Coding]]:
    """The categories with their values, and the coding of each feature that is read as text, by index."""
    categories, codings = dict[int, tuple[str, ...]](), dict[int, Coding]()
    if request.like is not None:
        categories, codings = dict.fromkeys(request.like.categories, ()), dict(request.like.coded)
    for name, verdict in request.schema.verdicts.items() if request.schema and request.like is None else ():
        at = columns.require(name, "--categorical")
        if verdict.kind == "date" or verdict.kind == "key":
            codings[features.index(at)] = verdict.kind
        elif at in features and (verdict.kind == "category" or verdict.values):
            categories[features.index(at)] = verdict.values
        elif verdict.kind == "category":
            raise InputError(
                f"{columns.source}: column {columns.title(at)} is `--categorical`, but it is no feature. "
                "Take it out of `--categorical`, or check `--features`, `--drop` and the roles."
            )
    if categories and any(at in features for at in columns.lists):
        raise InputError(
            f"{columns.source}: a list column cannot be joined to categories. Choose one or the other with "
            "`--features`."
        )
    return dict(sorted(categories.items())), codings | dict.fromkeys(categories, request.category_coding)


def _check_few_enough_to_list(columns: SourceColumns, request: Request) -> None:
    """Refuse to take a column out of very many, since all the others would have to be listed."""
    named = [*request.drop, *(one for role, one in request.roles.items() if role not in request.optional)]
    if columns.count > MAX_FEATURES and not request.features and any(map(columns.has, named)):
        raise InputError(
            f"{columns.source} has {columns.count:,} columns, and some can be taken out only of up to "
            f"{MAX_FEATURES:,}. Save the features alone, and give labels and the like as files of their own."
        )


def _check_ids_are_absent(columns: SourceColumns, request: Request, used: set[int]) -> None:
    """Refuse a query whose ids may only have been renamed: positions would join to the wrong rows."""
    assert request.like is not None
    wanted, taken = request.like.roles["id"], {*used, *map(columns.named, request.drop)}
    taken |= columns.folder_cells.keys()
    same = [name for name in columns.not_imported if name_key(name) == name_key(wanted)]
    if lost := same or list(filter(is_named_like_id, columns.not_imported)):
        raise InputError(
            f"{columns.source} lacks the id column {wanted!r}, and its import left out {lost[0]!r}. Import "
            f"it again: {columns.import_again(id=lost[0])}"
        )
    if columns.names and (spare := [at for at in range(len(columns.names)) if at not in taken]):
        likely = max(
            spare, key=lambda at: SequenceMatcher(None, name_key(columns.name(at)), name_key(wanted)).ratio()
        )
        raise InputError(
            f"{columns.source} lacks the id column {wanted!r}, and has "
            f"{list_some(map(columns.title, spare))} to spare. Say which holds its ids, as in "
            f"`--query-id {in_quotes(columns.name(likely))}`; or, for positions as ids, give it only the "
            "training columns."
        )


def _find_roles(columns: SourceColumns, request: Request) -> tuple[dict[str, int], dict[str, int]]:
    """The roles that are certain; and the optional ones that only a training column's position gives."""
    like, roles, guessed = request.like, {}, {}
    for role, reference in request.roles.items():
        if like and role in like.roles and columns.names is not None and as_position(reference) is not None:
            # The position was the training column's, and this table's columns may stand elsewhere.
            name = like.roles[role]
            if as_position(name) is None or (like.feature_names and columns.named(name) is not None):
                reference = name
        if role not in request.optional:
            roles[role] = columns.require(reference, request.option(role))
        elif (at := columns.named(reference)) is not None:
            roles[role] = at
        elif (position := as_position(reference)) is not None:
            guessed[role] = position
    return roles, guessed


def _check_references(columns: SourceColumns, request: Request) -> None:
    """Refuse training rows that lack a column that an option names."""
    for reference in request.features or ():
        columns.require(reference, "--features")
    names_are_the_querys = request.drop_is_shared and columns.names is None
    for reference in request.drop:
        if not names_are_the_querys or as_position(reference) is not None:
            columns.require(reference, "--drop")


def _match_names(columns: SourceColumns, wanted: Sequence[str], request: Request) -> Sequence[int]:
    names, ignored = columns.names or [], set()
    if len(set(names)) < len(names):  # Positions in --drop are how one of two namesakes is chosen.
        ignored = {columns.find(one) for one in request.drop if as_position(one) is not None}
    found = [columns.named(name, ignored) for name in wanted]
    if lacking := [name for name, at in zip(wanted, found, strict=True) if at is None]:
        missing = list(map(repr, lacking))
        if columns.are_genes:
            raise InputError(
                f"{columns.source} lacks {len(missing):,} of the {len(wanted):,} training genes: "
                f"{list_some(missing, 5)}. If they go by other names, rename them. Or else train on the "
                "shared ones, `train[:, train.var_names.isin(query.var_names)]`. If they were measured and "
                'never seen, add them as zeros with `anndata.concat([query, train[:0]], join="outer")`.'
            )
        drop = f", or leave them out of the training rows with {request.dropping(lacking)}"
        raise InputError(
            f"{columns.source} lacks the training column{'s' * (len(missing) > 1)} {list_some(missing)}. "
            f"{columns.describe()} Add or rename columns{drop * (len(lacking) < min(len(wanted), 100))}."
        )
    return [at for at in found if at is not None]


def _listed_columns(
    columns: SourceColumns, request: Request, roles: dict[str, int], guessed: dict[str, int]
) -> tuple[Sequence[int], dict[str, int]] | None:
    """The columns that --features names, and the positions of the `guessed` roles. None in a query that lacks
    one of them, or in which they may have moved."""
    like, references, drop = request.like, request.features or (), request.drop
    positions = [at for at in map(columns.position, references) if at is not None]
    if positions and like and like.source_columns and columns.count < like.source_columns:
        truth = guessed.get("label", guessed.get("target"))
        if truth in (-1, columns.count) and columns.count == like.source_columns - 1:
            references, drop = _moved_up(columns, references), _moved_up(columns, drop)
            guessed = {role: at + (at < 0) for role, at in guessed.items() if at != truth}
        elif columns.count != like.width and (guessed or set(positions) != set(range(len(references)))):
            return None
    if not references or not all(map(columns.has, references)):
        return None
    listed = list(dict.fromkeys(columns.require(one, "--features") for one in references))
    if like and len(listed) < len(set(references)):
        return None
    # An id among the features, where the other columns are just enough to be the features instead.
    is_own_id = like and like.roles.get("id") != str(request.roles.get("id")) and roles.get("id") in listed
    if positions and like and is_own_id and columns.count - len(roles) == like.width:
        raise _unclear_positions(columns)
    return _without(listed, set(map(columns.find, drop))), guessed


def _moved_up(columns: SourceColumns, references: Sequence[str]) -> tuple[str, ...]:
    """The references to the same columns, once the last one is gone."""
    pairs = zip(references, map(columns.position, references), strict=True)
    return tuple(str(at + 1) if at is not None and at < -1 else one for one, at in pairs)


def _unclear_positions(columns: SourceColumns) -> InputError:
    return InputError(
        f"{columns.source} has other columns than the rows that it must match, so the positions given for "
        "those may mean other columns here. Give it the same columns in the same order, or only the "
        "features (with ids in a file of their own), or give both files a header."
    )


def _remaining_columns(
    columns: SourceColumns,
    request: Request,
    roles: dict[str, int],
    guessed: dict[str, int],
    unfit: Collection[int],
) -> tuple[Sequence[int], dict[str, int]]:
    """The columns that nothing else claims, and the positions of the `guessed` roles that are there."""
    width = request.like.width if request.like and not columns.lists else None
    taken = {*unfit, *roles.values(), *map(columns.named, request.drop)}
    free = _without(range(columns.count), taken)
    if folders := [at for at in columns.folder_cells if at not in taken]:
        free = [*free, *folders]
    if len(free) == width and (request.optional or not roles):
        return free, guessed  # No column to spare, so the training set's positions do not apply.
    positions = {*guessed.values(), *(at for at in map(columns.position, request.drop) if at is not None)}
    truth = guessed.get("label", guessed.get("target"))
    expected = request.like.source_columns if request.like else None
    if truth in (-1, columns.count):
        # Only a last column can go missing and leave the others where they were, counted from the start.
        others = {at + (at < 0) for at in positions - {truth}}
        if len(_without(free, set(map(columns.at, others)))) == width:
            positions, guessed = others, {role: at + (at < 0) for role, at in guessed.items() if at != truth}
            expected = expected and expected - 1
    claimed = set(map(columns.at, positions))
    if width is not None and (None in claimed or len(claimed) < len(positions)):
        return free, {}  # Some other column is missing, and nothing shows which. The width is refused.
    features = _without(free, claimed)
    if expected and columns.count != expected and len(features) == width:
        # A column that is gone may have stood anywhere. One that is new moves those counted past it.
        new = [at for at in taken - claimed if at is not None and at < columns.count]
        moved = (one < at if at >= 0 else one > columns.count + at for at in positions for one in new)
        if (positions and columns.count < expected) or any(moved):
            raise _unclear_positions(columns)
    return features, guessed


def _without(positions: Sequence[int], taken: set[int | None]) -> Sequence[int]:
    # An array's million columns stay a range where nothing is taken.
    return [at for at in positions if at not in taken] if taken - {None} else positions


def _one_list(
    columns: SourceColumns, features: Sequence[int], roles: dict[str, int], request: Request
) -> tuple[Sequence[int], list[int]]:
    """The features, and the ids that are left out beside a list column.

    An embedding is never joined to other columns unasked. So it must be alone, but for ids and kept columns.
    """
    embeddings = [at for at in sorted(columns.lists) if at in features]
    if not embeddings or len(features) == 1:
        return features, []
    if request.like and len(embeddings) == 1:
        return embeddings, []
    others = [at for at in features if at != embeddings[0] and at not in roles.values()]
    may_leave_out = request.schema is not None and request.schema.purpose != "equal"
    ids = [
        at for at in others if may_leave_out and at not in embeddings and is_named_like_id(columns.name(at))
    ]
    if others == ids:
        return embeddings[:1], ids
    raise InputError(
        f"{columns.source} has the list column {columns.title(embeddings[0])}, and also "
        f"{list_some(columns.title(at) for at in others if at not in ids)}. Say which are the features, "
        f"as in `--features {in_quotes(columns.name(embeddings[0]))}`."
    )


def _check_choice(
    columns: SourceColumns, features: Sequence[int], roles: dict[str, int], request: Request
) -> None:
    source, held = columns.source, columns.non_numeric
    for role, at in roles.items():
        if role != "id" and not is_kept(role) and at in features:
            raise InputError(
                f"{source}: column {columns.title(at)} is both the `--{role}` and a feature. "
                "Take it out of `--features`."
            )
        if role == "target" and (at in held or at in columns.lists):
            raise InputError(
                f"{source}: the `--target` column {columns.title(at)} holds {held.get(at, 'lists')}, not "
                "numbers. For classes, use `--label`."
            )
    if not features:
        raise InputError(
            f"{source} has no column left to be a feature. Check `--drop`, `--features` and `--separator`."
        )
    if columns.names is not None:
        ((name, count),) = Counter(map(columns.name, features)).most_common(1)
        if count > 1:
            columns.named(name)  # Which refuses namesakes.
    if request.schema is not None and not any(at in features for at in columns.lists):
        return
    if text := [at for at in features if at in held] if held else []:
        found = list_some(f"{columns.title(at)} ({held[at]})" for at in text)
        raise InputError(
            f"{source}: features must be numbers, and "
            + (f"column {found} is not. " if len(text) == 1 else f"columns {found} are not. ")
            + f"Leave them out with {request.dropping(map(columns.name, text[:100]))}, choose columns with "
            "`--features`, or give one a role with `--label` or `--id`."
        )
